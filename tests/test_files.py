"""Users' files as they are really saved, through each command that reads them."""

import codecs
import os
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from builder.deploy.reader.reading import load
from builder.files import decode, write_atomic
from builder.spec.project import Project
from builder.tickets.environment import read_paste_or_lock
from tests.helpers.cli import gpubake
from tests.helpers.registries import put_image

saved_as = pytest.mark.parametrize(
    ("mark", "encoding"),
    [(codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be"), (b"", "cp1252")],
    ids=["powershell", "big-endian", "cp1252"],
)


def requires(project):
    return tomllib.loads((project / "constraints/own.toml").read_text())["stack"]["requires"]


@given(st.text().filter(lambda text: not text.startswith("\ufeff")))
def test_utf_8_is_never_taken_for_another_encoding(text):
    assert decode(text.encode(), "file", "replace") == (text, "utf-8")


@saved_as
def test_requirements_and_their_includes(tmp_path, mark, encoding):
    (tmp_path / "a.txt").write_bytes(mark + "# café\r\napp==1\r\n-r b.txt\r\n".encode(encoding))
    (tmp_path / "b.txt").write_bytes(mark + "lib==2  # naïve\r\n".encode(encoding))
    assert gpubake("init", tmp_path, "--from", tmp_path / "a.txt").exit_code == 0
    assert requires(tmp_path) == ["app==1", "lib==2"]


@saved_as
def test_a_ticket_and_a_recipe(tmp_path, mark, encoding):
    (tmp_path / "file").write_bytes(mark + "# café\r\ntorch==2.9.1\r\n".encode(encoding))
    paste = read_paste_or_lock(str(tmp_path / "file"), Project(tmp_path).spec)
    assert paste.inventory.packages["torch"].version == "2.9.1"
    assert load(tmp_path / "file").value.endswith("\ntorch==2.9.1\n")


@saved_as
@pytest.mark.parametrize(("name", "line"), [("a.yaml", "image: {}"), ("a.sh", "docker run {}")])
def test_pin_changes_no_other_byte(registry, tmp_path, mark, encoding, name, line):
    image = f"{registry.host}/encodings/app:1"
    digest, text = put_image(image), f"# café\n{line}  # naïve\n"
    (tmp_path / name).write_bytes(mark + text.format(image).encode(encoding))
    assert gpubake("pin", tmp_path / name).exit_code == 0
    assert (tmp_path / name).read_bytes() == mark + text.format(f"{image}@{digest}").encode(encoding)


def test_an_endless_file_meets_the_limit(tmp_path):
    result = gpubake("init", tmp_path, "--from", "/dev/zero")
    assert (result.exit_code, "limit of 16 MiB" in result.stderr) == (2, True)


def test_a_pipe_is_read_and_its_includes_start_at_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "more.txt").write_text("lib==2")
    reader, writer = os.pipe()
    os.write(writer, b"app==1\n-r more.txt\n")
    os.close(writer)
    with os.fdopen(reader, "rb"):
        assert gpubake("init", "--from", f"/dev/fd/{reader}").exit_code == 0
    assert requires(tmp_path) == ["app==1", "lib==2"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_rewritten_file_keeps_its_owner_group_and_mode(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    os.chown(path, 1234, 5678)
    path.chmod(0o2750)
    assert write_atomic(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o7777) == (1234, 5678, 0o2750)
