"""An sdist and a git commit, each built in its own stage against the locked torch."""

import shutil
import subprocess

import pytest

from builder.build import image as build
from tests.helpers.registry import closed_port
from tests.helpers.runs import wait_for_server
from tests.helpers.stack_probe import python

pytestmark = [pytest.mark.engine, pytest.mark.slow]

FLAVOUR = 'it\'s "$HOME"\nEOF\n`id` \\'
_PYPROJECT = '[build-system]\nrequires = ["tinybackend"]\nbuild-backend = "tinybackend"\n'
_BACKEND = """
import os, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    import torch
    name, note = open("NAME").read().split()
    info = f"{name}-1.0.dist-info"
    files = {
        f"{name}.py": f"seen = {(torch.__version__, os.environ.get('FLAVOUR'), note)!r}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\\nName: {name}\\nVersion: 1.0\\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(f"{folder}/{name}-1.0-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return f"{name}-1.0-py3-none-any.whl"
"""


def source_tree(folder, name, note):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pyproject.toml").write_text(_PYPROJECT)
    (folder / "NAME").write_text(f"{name} {note}")
    return folder


@pytest.fixture
def repository(tmp_path):
    """A repository's URL, and a commit that is no longer its newest."""
    folder, port = tmp_path / "served/fromgit", closed_port()
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for note in ("locked", "newer"):
        source_tree(folder, "fromgit", note)
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", note]):
            subprocess.run([*git, *arguments], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD~"], text=True).strip()
    daemon = subprocess.check_output(["git", "--exec-path"], text=True).strip() + "/git-daemon"
    serve = [daemon, "--export-all", "--listen=127.0.0.1", f"--port={port}", f"--base-path={folder.parent}"]
    with subprocess.Popen(serve, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for_server(server, port)
            yield f"git://127.0.0.1:{port}/fromgit", commit
        finally:
            server.kill()


def test_an_sdist_and_a_commit_are_built_against_the_locked_torch(
    stack, engine, repository, tmp_path, monkeypatch
):
    monkeypatch.setattr(build, "_PRUNE_ABOVE_BYTES", -1)  # Though these stages read the layers below them.
    source_tree(tmp_path / "sdist/fromsdist-1.0", "fromsdist", "released")
    shutil.make_archive(stack.index.folder / "fromsdist-1.0", "gztar", tmp_path / "sdist")
    stack.index.add("tinybackend", "1.0", files={"tinybackend.py": _BACKEND})
    url, commit = repository
    common = {"build-requires": ["tinybackend"], "requires": ["torch"]}
    recipes = [
        {"package": "fromsdist==1.0", "env": {"FLAVOUR": FLAVOUR}, **common},
        {"package": "fromgit==1.0", "git": url, "commit": commit, **common},
    ]
    stack.write("more.toml", "")
    stack.set(
        "more.toml", "rules", [{"id": f"r{n}", "reason": "a test", "build": r} for n, r in enumerate(recipes)]
    )
    stack.require("fromsdist", "fromgit")
    built = stack.build(engine, engine.arch)
    code = "import fromsdist, fromgit, importlib.util as u, shutil\n"
    code += "print([fromsdist.seen, fromgit.seen, u.find_spec('tinybackend'), shutil.which('uv')])"
    expected = [("2.14.1+cu130", FLAVOUR, "released"), ("2.14.1+cu130", None, "locked"), None, None]
    assert python(engine, built.digest, code) == str(expected)
