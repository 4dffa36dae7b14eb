"""Writing and reading squashfs files, with the real squashfs-tools."""

import json
import os
import subprocess
import tarfile
from io import BytesIO

import pytest

from builder.build.outputs import Output
from builder.errors import BadInput, CannotRun
from builder.files import sha256_of
from builder.images.stored import StoredImage, pack
from builder.images.stream import ForwardStream
from builder.inventory.opening import open_subject
from builder.spec.target import host_arch
from tests.helpers.programs import program, put_on_path

pytestmark = pytest.mark.slow

ODD = 'a b/x"y\\z #é' + "n" * 120
SETTINGS = {
    "Env": ["PATH=/usr/bin:/bin", "PLAIN=a b$c", "ODD='${HOME}'\n$(false)"],
    "Labels": {"org.example.note": "two\nlines"},
    "WorkingDir": "/",
    "Entrypoint": ["sh", "-c", 'printf "%s|" "$PWD" "$ODD" "$@"', "it's"],
    "Cmd": ["a b", "$c"],
}


@pytest.fixture(autouse=True)
def _tools(monkeypatch):
    put_on_path(monkeypatch, "mksquashfs", "squashfs-tools")


def stored(*layers):
    """Each layer is a list of (path, content), where a tuple is a link's type and target."""
    image = StoredImage(json.dumps({"architecture": "amd64", "rootfs": {"diff_ids": []}}).encode(), ())
    for layer in layers:
        with tarfile.open(fileobj=(data := BytesIO()), mode="w") as archive:
            for path, content in layer:
                member = tarfile.TarInfo(path)
                if isinstance(content, tuple):
                    (member.type, member.linkname), content = content, b""
                member.size, member.mtime, member.uid = len(content), 1234, 7
                archive.addfile(member, BytesIO(content))
        image = image.with_layer(pack(ForwardStream([data.getvalue()], "layer"), "gzip"), "test")
    return image.with_settings(SETTINGS)


def written(path, image):
    Output.parse(f"squashfs:{path}").write(image, "")
    return path


def test_it_holds_what_a_container_sees_and_reads_back(tmp_path):
    lower = [
        ("usr/lib/kept", b"kept"),
        ("lib", (tarfile.SYMTYPE, "usr/lib")),
        ("original", b"linked"),
        *((name, (tarfile.LNKTYPE, "original")) for name in ("hard one", "hard two")),
        ("emptied/old", b"old"),
        ("replaced", b"old"),
        ("fifo", (tarfile.FIFOTYPE, "")),
    ]
    upper = [
        (".wh.original", b""),
        ("emptied/.wh..wh..opq", b""),
        ("emptied/new", b"new"),
        ("lib/through", b"link"),
        ("replaced", b"first"),
        ("replaced", b"second"),
        (ODD, bytes(300_000) + b"end"),
    ]
    image = stored(lower, upper)
    path = written(tmp_path / "a.sqsh", image)
    assert path.read_bytes() == written(tmp_path / "b.sqsh", image).read_bytes()

    subprocess.run(["unsquashfs", "-d", root := tmp_path / "root", path], check=True, capture_output=True)
    files = {str(each.relative_to(root)): each for each in root.rglob("*") if not each.is_dir()}
    assert {name: each.read_bytes() for name, each in files.items() if not name.startswith(("etc", "."))} == {
        "usr/lib/kept": b"kept",
        "usr/lib/through": b"link",
        "hard one": b"linked",
        "hard two": b"linked",
        "emptied/new": b"new",
        "replaced": b"second",
        ODD: bytes(300_000) + b"end",
    }
    assert files["hard one"].samefile(files["hard two"]) and files["replaced"].stat().st_mtime == 1234

    def started(*arguments):
        return subprocess.check_output(["sh", root / "etc/rc", *arguments], text=True)

    assert started() == "/|'${HOME}'\n$(false)|a b|$c|" and started("own").endswith(")|own|")
    assert (root / "etc/profile.d/00-image-path.sh").read_text() == "export PATH=/usr/bin:/bin\n"
    with open_subject(str(path)) as subject:
        assert subject.env == {"PATH": "/usr/bin:/bin", "PLAIN": "a b$c"}
        assert subject.labels == {"org.example.note": "two lines"}
        assert subject.image.entrypoint == SETTINGS["Entrypoint"]
        assert subject.tree.real("/lib/through") == "/usr/lib/through"
        for name in ("hard two", "replaced", ODD):
            assert subject.tree.sha256(f"/{name}") == sha256_of(files[name])


def test_only_its_own_file_is_replaced(tmp_path):
    path = written(written(tmp_path / "a.sqsh", stored([("one", b"1")])), stored([("two", b"2")]))
    subprocess.run(["unsquashfs", "-d", tmp_path / "root", path], check=True, capture_output=True)
    assert (tmp_path / "root/two").exists()
    subprocess.run(["mksquashfs", tmp_path / "root", tmp_path / "exported"], check=True, capture_output=True)
    (tmp_path / "notes").write_text("mine")
    for name in ("exported", "notes", "root"):
        with pytest.raises(BadInput, match="is not gpubake's own"):
            Output.parse(f"squashfs:{tmp_path / name}")


def test_a_failure_leaves_no_file_and_a_damaged_one_is_refused(tmp_path, monkeypatch):
    image = stored([("big", os.urandom(2**21))])
    whole = written(tmp_path / "whole.sqsh", image).read_bytes()
    for number, data in enumerate((whole[: len(whole) // 2], whole[:100])):
        (path := tmp_path / f"{number}.sqsh").write_bytes(data)
        with pytest.raises(BadInput, match="cannot read"), open_subject(str(path)) as subject:
            subject.tree.exists("/big")

    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    with pytest.raises(CannotRun, match="apt install squashfs-tools"):
        Output.parse(f"squashfs:{tmp_path}/out/a.sqsh")
    (tool := tmp_path / "bin/mksquashfs").write_text('#!/bin/sh\n[ "$2" ] && : >"$2"; echo no room; exit 1')
    tool.chmod(0o755)
    with pytest.raises(CannotRun, match="no room"):
        written(tmp_path / "out/a.sqsh", image)
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.engine
def test_the_small_stack_is_checked_compared_and_started_from_its_file(stack, engine, tmp_path):
    path, archive = tmp_path / "app.sqsh", tmp_path / "app.tar"
    for output in (f"squashfs:{path}", f"oci-archive:{archive}"):
        built = stack.run("image", "--arch", host_arch(), "--gpu", "none", "--output", output)
        assert built.exit_code == 0, built.stderr
    ours, theirs = (json.loads(stack.run("check", each, "--json").stdout) for each in (path, archive))
    assert ours["checks"] == theirs["checks"] and ours["checks"]["serve"] == "passed", ours["findings"]
    assert "Packages: 0 different" in stack.run("diff", archive, path).stdout

    code = "import os, sglang; print(sglang.__version__, os.environ['VIRTUAL_ENV'])"
    apptainer = [program("apptainer"), "--silent", "run", "--userns", "--no-privs", "--contain", "--cleanenv"]
    subprocess.run(["unsquashfs", "-d", root := tmp_path / "root", path], check=True, capture_output=True)
    done = subprocess.run([*apptainer, root, "python", "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["0.5.22", "/opt/sglang"], done.stderr

    stack.break_import()
    before = path.read_bytes()
    assert (
        stack.run("image", "--arch", host_arch(), "--gpu", "none", "--output", f"squashfs:{path}").exit_code
        == 1
    )
    assert path.read_bytes() == before
