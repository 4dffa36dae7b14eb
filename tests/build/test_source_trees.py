"""Images of the small stack with sglang from a source tree."""

import json

import pytest

from tests.helpers.stack import RELEASE, SERVER
from tests.helpers.stack_probe import layers, python
from tests.helpers.trees import BACKEND, Tree, pyproject

pytestmark = [pytest.mark.engine, pytest.mark.slow]

_REQUIRES = ["torch==2.14.1", "sglang-kernel==0.4.9", "tinydep"]
_INIT = "import torch, sgl_kernel\nline = {!r}\ndef main(): pass\n"


@pytest.fixture
def checkout(stack, tmp_path):
    stack.index.add("backend", "1", files={"backend.py": BACKEND})
    stack.index.add("setuptools-scm", "9")
    files = {
        "python/pyproject.toml": pyproject("sglang", None, _REQUIRES),
        "python/sglang/__init__.py": _INIT.format("first"),
        "python/sglang/launch_server.py": SERVER,
        "python/sglang/old.py": "",
    }
    tree = Tree(tmp_path / "checkout", files)
    tree.commit(tag=f"v{RELEASE}")
    return tree


def image(stack, *arguments):
    result = stack.run("image", "--json", "--gpu", "none", *arguments)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["digest"]


def test_a_changed_line_shows_in_the_image_and_changes_only_its_last_layers(stack, engine, checkout):
    code = "import sglang, importlib.util as u; print(sglang.line, u.find_spec('backend'))"
    first = image(stack, "--source", checkout.root)
    commit = checkout.commit({"python/sglang/__init__.py": _INIT.format("second")})
    second = image(stack, "--source", f"{checkout.url}@main")
    assert [python(engine, each, code) for each in (first, second)] == ["first None", "second None"]
    assert layers(engine, first)[:-2] == layers(engine, second)[:-2]
    labels = engine.image(second)["Config"]["Labels"]
    assert labels["gpubake.source.sglang"] == labels["org.opencontainers.image.revision"] == commit
    assert [log.name.endswith("-build-sglang.log") for log in stack.folder.glob("build/logs/v*")] == [True]

    said = stack.run("reproduce", second, "--no-build", "--json")
    assert f"built from commit {commit[:12]}" in json.loads(said.stdout)["missing"][0]["reason"]
    again = json.loads(stack.run("reproduce", second, "--source", checkout.root, "--json").stdout)
    assert python(engine, again["digest"], code) == "second None"


def test_an_editable_image_imports_from_the_mounted_checkout(stack, engine, checkout):
    stack.write("more.toml", "")
    action = {"package": "sglang", "env": {"FLAVOUR": "it's $HOME"}}
    stack.set("more.toml", "rules", [{"id": "flavour", "reason": "a test", "tree-build": action}])
    built = image(stack, "--source", checkout.root, "--editable")
    checkout.write({"python/sglang/__init__.py": _INIT.format("edited"), "python/sglang/new.py": ""})
    (checkout.root / "python/sglang/old.py").unlink()
    code = "import sglang.generated, importlib.util as u\n"
    code += "found = [bool(u.find_spec(f'sglang.{name}')) for name in ('old', 'new')]\n"
    code += "print(sglang.line, sglang.generated.flavour, *found)"
    mount = engine.image(built)["Config"]["Labels"]["gpubake.editable.sglang"]

    def output(folder=None):
        volume = [f"--volume={folder}:{mount}:ro"] if folder else []
        script = 'python -c "$0" 2>&1 | tail -1'
        return engine.docker(
            "run", "--rm", "--network=none", *volume, built, "sh", "-c", script, code, doing="run"
        )

    assert output().strip() == "first it's $HOME True False"
    assert output(checkout.root).strip() == "edited it's $HOME False True"
    assert f"mount the root of its checkout at {mount}" in output(checkout.root / "python")


def test_a_back_end_is_asked_for_what_the_files_do_not_say(stack, engine, checkout):
    text = pyproject("sglang", None).replace("dependencies = []\n", "")
    text = text.replace('["version"]', '["version", "dependencies"]')
    checkout.write({"python/pyproject.toml": f"{text}[tool]\ncomputed = {json.dumps(_REQUIRES)}\n"})
    result = stack.run("lock", "--json", "--gpu", "none", "--source", checkout.root)
    assert result.exit_code == 0, result.stderr
    packages = {each["name"]: each for each in json.loads(result.stdout)["packages"]}
    assert packages["tinydep"]["why"] == ["sglang: tinydep"]
    assert packages["sglang"]["version"].startswith(f"{RELEASE}+0.g")


def test_a_release_is_tagged_by_its_commit_and_can_be_verified(stack, checkout, registry):
    checkout.commit({f"python/sglang/a{number}.py": f"name = 'a{number}'" for number in range(70)})
    image(stack, "--source", checkout.root)  # The release takes bytecode from this one.
    commit = checkout.commit({"python/sglang/new.py": ""})
    options = ["--repository", f"{registry.host}/sglang", "--arch", "amd64", "--source", checkout.root]
    assert "is not released" in stack.run("release", *options, "--editable").stderr
    assert "--source is commit" in stack.run("release", *options, "--revision", "0" * 8).stderr
    released = stack.run("release", *options)
    assert (released.exit_code, commit[:8] in released.stdout) == (0, True), released.stderr
    for archive in checkout.root.parent.rglob("source-*.tar"):
        archive.unlink()
    verify = ["release", "--verify", released.stdout.split()[0]]
    assert "pass them with --source" in stack.run(*verify).stderr
    assert "is reproduced" in stack.run(*verify, "--source", checkout.root).stdout
