import json
import shutil
from dataclasses import replace

import pytest

from builder.build.options import BuildOptions
from builder.build.outputs import push
from builder.inventory.diff import Change, compare
from builder.registry.client import Registry
from builder.registry.reference import Reference
from builder.spec.load import packaged_constraints
from builder.tickets.paste.read import read_paste
from tests.helpers import pastes
from tests.helpers.cli import gpubake
from tests.helpers.subjects import SITE, image, package, write_folder
from tests.helpers.wheels import make_wheel

OLD, NEW, ARM = (
    packaged_constraints() / "locks" / f"{name}.toml"
    for name in ("v0.5.21-cu130-amd64", "v0.5.22-cu130-amd64", "v0.5.22-cu130-arm64")
)


@pytest.fixture
def diff(tmp_path):
    """A side that holds a line break is a paste."""

    def run(*arguments):
        named = []
        for number, each in enumerate(arguments):
            if "\n" in str(each):
                (tmp_path / f"{number}.txt").write_text(each)
            named.append(tmp_path / f"{number}.txt" if "\n" in str(each) else each)
        return gpubake("-C", tmp_path, "diff", *named)

    return run


def rows(result, section):
    return [tuple(change.values()) for change in json.loads(result.stdout)[section]]


def test_a_release_bump_leads_with_the_gpu_stack(diff):
    lines = diff(OLD, NEW).stdout.splitlines()
    assert [line.split() for line in lines[:6]] == [
        ["GPU", "stack"],
        ["torch", "2.13.0", "->", "2.14.1"],
        ["flashinfer-python", "0.6.18", "->", "0.7.1"],
        ["sglang-kernel", "0.4.7", "->", "0.4.9"],
        ["sgl-deep-gemm", "0.2.0", "->", "0.2.2"],
        ["mooncake-transfer-engine-cuda13", "0.3.13", "->", "0.3.13.post1"],
    ]
    assert any("MiB of wheels" in line for line in lines)
    assert ["SGLANG_HACK_FLASHMLA_BACKEND", "tilelang", "->", "auto"] in map(str.split, lines)


def test_a_lock_is_the_same_as_itself(diff):
    answer = json.loads(diff(NEW, NEW, "--json").stdout)
    assert (answer["gpu_stack"], answer["packages"], answer["platform"], answer["pull_bytes"]) == (
        [],
        [],
        [],
        0,
    )


def test_another_cpu_is_said_once(diff):
    result = diff(NEW, ARM, "--json")
    assert rows(result, "gpu_stack") == []
    assert rows(result, "platform")[0] == ("CPU", "amd64", "arm64", "changed")


def test_another_cuda_moves_the_driver_floor(diff):
    platform = rows(diff("torch==2.9.1+cu128\n", "torch==2.9.1+cu130\n", "--json"), "platform")
    assert platform == [("CUDA", "12.8", "13.0", "changed"), ("driver floor", "525", "580", "changed")]


def test_a_row_that_a_paste_lacks_is_not_shown_rather_than_removed(diff, tmp_path):
    for name, version in (("kept", "1.0"), ("older", "1.0"), ("extra", "1.0")):
        shutil.unpack_archive(make_wheel(tmp_path, name, version), tmp_path / "site-packages", "zip")
    result = diff(tmp_path / "site-packages", "Kept==1.0.0\nolder==0.9\nnew==2.0\n", "--json")
    assert rows(result, "packages") == [
        ("extra", "1.0", None, "not-shown"),
        ("new", None, "2.0", "added"),
        ("older", "1.0", "0.9", "downgraded"),
    ]


def test_markdown_keeps_text_as_text_and_secrets_out(diff):
    other = pastes.INSPECT.replace("HF_TOKEN=hunter2", "API_KEY=hunter3").replace("12.9.1", "12.8.0")
    other = other.replace("API_KEY", "<i>|`x")
    markdown = diff(pastes.INSPECT, other, "--markdown").stdout
    assert "| `CUDA_VERSION` | `12.9.1` | `12.8.0` | changed |" in markdown
    assert "| `<i>\\|'x` |  | `(hidden)` | added |" in markdown
    assert "none was compared" in markdown
    assert "hunter" not in markdown


@pytest.mark.parametrize("output", [(), ("--json",), ("--markdown",)])
def test_only_harmless_values_are_shown_and_the_others_still_differ(diff, tmp_path, output):
    secrets = {
        "GITHUB_PAT": "hunter{}",
        "SGLANG_API_KEYS": "hunter{},b",
        "ALERTS": "https://hooks.example/services/hunter{}",
        "DOOR": "7391739{}",
    }
    env = secrets | {"SAME": "hunter0", "NCCL_SOCKET_IFNAME": "eth{}", "HF_HOME": "/shared/hf{}"}
    sides = [image(tmp_path, package("a", "1"), env={k: v.format(n) for k, v in env.items()}) for n in (1, 2)]
    shown = diff(*sides, *output).stdout
    assert all(word in shown for word in (*secrets, "eth1", "eth2", "/shared/hf2"))
    assert not any(word in shown for word in ("hunter", "7391739", "SAME"))


FILES = {"app/__init__.py": "x = 1", "app/core.py": "y = 1"}


@pytest.fixture(params=["folder", "image"])
def side(request, tmp_path_factory):
    make = {"folder": write_folder, "image": image}[request.param]
    return lambda files: make(tmp_path_factory.mktemp("side"), package("other", "1.0") | files)


@pytest.mark.parametrize(
    ("path", "text"), [("app/core.py", "y = 2"), ("app/core.py", None), ("app/more/new.py", "z = 1")]
)
def test_an_edited_package_is_not_the_same(diff, side, path, text):
    files = package("app", "1.0", FILES)
    edited = {name: data for name, data in (files | {f"{SITE}/{path}": text}).items() if data}
    result = diff(side(files), side(edited), "--json")
    assert rows(result, "packages") == [("app", "1.0", f"1.0 ({path})", "edited")]
    assert json.loads(result.stdout)["unchanged"] == 1
    assert rows(diff(side(edited), side(edited), "--json"), "packages") == []


def test_another_wheel_of_one_version_is_rebuilt(diff, side):
    sides = (side(package("app", "1.0", FILES | {"app/core.py": text})) for text in ("y = 1", "y = 2"))
    assert rows(diff(*sides, "--json"), "packages") == [("app", "1.0", "1.0 (app/core.py)", "rebuilt")]


def test_two_installs_of_one_wheel_are_the_same(diff, side, tmp_path):
    files = package("app", "1.0", FILES)
    record = f"{SITE}/app-1.0.dist-info/RECORD"
    by_pip = {
        record: files[record]
        + b"../../../bin/app,sha256=AAAA,9\napp-1.0.dist-info/INSTALLER,sha256=AAAA,3\n",
        "/opt/venv/bin/app": "#!python3",
        f"{SITE}/app-1.0.dist-info/INSTALLER": "pip",
        f"{SITE}/app/__pycache__/core.cpython-311.pyc": "bytecode",
    }
    elsewhere = package("app", "1.0", FILES, site="/srv/lib/python3.11/site-packages")
    result = diff(side(files | by_pip), write_folder(tmp_path / "theirs", elsewhere), "--json")
    assert rows(result, "packages") == [("other", "1.0", None, "removed")]


def test_an_edit_shows_across_pythons_where_the_wheels_differ_anyway(diff, tmp_path):
    old = package("app", "1.0", FILES | {"app/ops.311.so": "1"})
    site = SITE.replace("3.11", "3.12")
    new = package("app", "1.0", FILES | {"app/ops.312.so": "2"}, site=site, tag="cp312-cp312-linux_x86_64")
    assert rows(diff(image(tmp_path, old), image(tmp_path, new), "--json"), "packages") == []
    result = diff(image(tmp_path, old), image(tmp_path, new, {f"{site}/app/core.py": "y = 2"}), "--json")
    assert rows(result, "packages") == [("app", "1.0", "1.0 (app/core.py)", "edited")]


def test_an_edit_to_an_editable_installs_source_shows(diff, tmp_path):
    origin = json.dumps({"url": "file:///src/app", "dir_info": {"editable": True}})
    files = package("app", "1.0", {"app.pth": "/src/app"}) | {
        f"{SITE}/app-1.0.dist-info/direct_url.json": origin
    }
    sides = (image(tmp_path, files, {"/src/app/core.py": text}) for text in ("y = 1", "y = 2"))
    assert rows(diff(*sides, "--json"), "packages") == [("app", "1.0", "1.0 (core.py)", "edited")]


def test_a_side_with_no_package_is_refused(diff, tmp_path):
    folder = write_folder(tmp_path / "empty", {"notes.txt": "nothing"})
    for empty in (folder, image(tmp_path, {"/etc/hostname": "a"}), "Python: 3.11.2\n"):
        for result in (diff(empty, NEW), diff(NEW, empty, "--json")):
            assert (result.exit_code, result.stdout) == (2, "")
            assert "no Python package was found in" in result.stderr


def test_a_report_is_compared_on_the_variables_that_it_shows(spec):
    report = read_paste("a==1.0\nCUDA_CACHE_PATH=~/.cache/nv\nNCCL_DEBUG=INFO", "ticket", spec).inventory
    image = replace(report, kind="image", env={"CUDA_CACHE_PATH": "/root/.cache/nv", "HF_HOME": "/cache"})
    assert compare(report, image, spec).environment == (Change("NCCL_DEBUG", "INFO", None, "removed"),)


def test_a_mistyped_file_is_not_looked_for_in_a_registry(diff):
    result = diff(NEW, "frezee.txt")
    assert (result.exit_code, result.stderr) == (2, "error: frezee.txt does not exist\n")


@pytest.mark.engine
@pytest.mark.slow
def test_two_gpubake_images_are_compared_by_their_last_layers(engine, stack, registry, monkeypatch):

    def pushed():
        built = stack.build(engine, engine.arch, BuildOptions(load=False), gpu="none")
        push(built, repository := Reference.parse(f"{registry.host}/stack"))
        return str(repository.at(built.digest))

    before = pushed()
    stack.index.add("tinydep", "2.0")
    stack.require("tinydep>=2")
    after = pushed()
    opened, open_blob = [], Registry.open_blob

    def counting(self, reference, descriptor):
        opened.append(descriptor.size)
        return open_blob(self, reference, descriptor)

    monkeypatch.setattr(Registry, "open_blob", counting)
    result = stack.run("diff", f"docker://{before}", f"docker://{after}", "--json")
    assert rows(result, "packages") == [("tinydep", "1.0", "2.0", "upgraded")]
    answer = json.loads(result.stdout)
    assert (answer["pull_of"], 0 < answer["pull_bytes"] < 2**20) == ("layers", True)
    assert 0 < sum(opened) < 2**16
