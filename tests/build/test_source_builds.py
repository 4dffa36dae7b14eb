"""An sdist and a git commit, each built in its own stage against the locked torch."""

import json
import shutil
import subprocess

import pytest

from builder.build.jobs import Jobs
from builder.engine.buildx import BuildRequest, run_build, store_exporter
from tests.helpers.registry import closed_port
from tests.helpers.runs import wait_for_server
from tests.helpers.stack_probe import python
from tests.helpers.trees import BACKEND, Tree, make_sdist, pyproject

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


def test_an_sdist_and_a_commit_are_built_against_the_locked_torch(stack, engine, repository, tmp_path):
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


def computed(name, requires):
    """The files of a package whose dependencies only its back end knows."""
    text = pyproject(name).replace("dependencies = []", 'dynamic = ["dependencies"]')
    return {"pyproject.toml": f"{text}[tool]\ncomputed = {json.dumps(requires)}", f"{name}/__init__.py": ""}


def test_sources_with_no_rule_are_built_and_only_their_own_inputs_repeat_that(
    stack, engine, tmp_path, monkeypatch
):
    stack.index.add("backend", "1", files={"backend.py": BACKEND})
    for name in ("told", "unrelated"):
        stack.index.add(name, "1")
    linked = stack.index.url.replace("simple", "files") + stack.index.add("linked", "1").name
    make_sdist(stack.index.folder, "fromsdist", "1", computed("fromsdist", ["told"]), dynamic=True)
    repository = Tree(
        tmp_path / "git", {"a/pyproject.toml": pyproject("fromgit"), "a/fromgit/__init__.py": ""}
    )
    repository.commit()
    own = Tree(stack.folder, {"pyproject.toml": pyproject("own"), "own/__init__.py": "line = 1"})
    stack.require("fromsdist", f"fromgit @ {repository.url}#subdirectory=a", f"linked @ {linked}", "own @ .")
    result = stack.run("image", "--json", "--gpu", "none")
    assert result.exit_code == 0, result.stderr
    code = "import fromsdist, fromgit, linked, told, own; print(own.line)"
    assert python(engine, json.loads(result.stdout)["digest"], code) == "1"

    stack.require("unrelated")
    own.write({"own/__init__.py": "line = 2"})
    run, job = [], Jobs.job
    monkeypatch.setattr(Jobs, "job", lambda *arguments: run.append(arguments[-1]) or job(*arguments))
    assert python(engine, stack.build(engine, gpu="none").digest, code) == "2"
    assert run == ["build-own"]


def test_a_failing_build_says_what_to_do(stack):
    stack.index.add("backend", "1", files={"backend.py": "raise OSError('no' + 'where')"})
    make_sdist(stack.index.folder, "broken", "1")
    stack.require("broken")
    result = stack.run("image", "--gpu", "none")
    assert result.exit_code == 2 and "nowhere" in result.stderr and "tree-build" in result.stderr


def test_the_rendered_dockerfile_fetches_its_sources_itself(stack, engine, repository):
    stack.index.add("backend", "1", files={"backend.py": BACKEND})
    stack.index.add("tinybackend", "1.0", files={"tinybackend.py": _BACKEND})
    files = stack.index.url.replace("simple", "files")
    make_sdist(stack.index.folder, "fromsdist", "1")
    archive, wheel = make_sdist(stack.index.folder, "fromurl", "1"), stack.index.add("linked", "1")
    url, commit = repository
    stack.write("more.toml", "")
    build = {
        "package": "fromgit==1.0",
        "git": url,
        "commit": commit,
        "requires": [],
        "build-requires": "tinybackend",
    }
    stack.set("more.toml", "rules", [{"id": "git", "reason": "a test", "build": build}])
    stack.require("fromsdist", "fromgit", f"fromurl @ {files}{archive.name}", f"linked @ {files}{wheel.name}")
    assert stack.run("render", "--arch", engine.arch, "--gpu", "none").exit_code == 0
    (folder,) = stack.folder.glob("dockerfiles/*")
    mirrors = f"export PIP_INDEX_URL={stack.index.url} UV_DEFAULT_INDEX={stack.index.url}"
    request = BuildRequest(
        context=folder,
        platform=f"linux/{engine.arch}",
        output=store_exporter(engine, "gzip"),
        network="host",
        secrets={"mirrors": mirrors.encode()},
    )
    built = run_build(engine, request, doing="build the rendered Dockerfile")
    assert (
        python(engine, built, "import fromsdist, fromurl, linked, fromgit; print(fromgit.seen[2])")
        == "locked"
    )
