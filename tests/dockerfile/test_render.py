import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from builder.dockerfile.layout import plan_layers
from builder.errors import BadInput
from builder.spec.embedded import parse_image_file
from builder.spec.lock import Lock, LockedClash, read_lock
from builder.spec.project import Project
from tests.helpers.cli import gpubake

ROOT = Path(__file__).parents[2]
FAMILY = "dockerfiles/v0.5.22-cu130"


@pytest.fixture(scope="module")
def shipped():
    return Project(ROOT).spec.image, read_lock(ROOT / "constraints/locks/v0.5.22-cu130-amd64.toml")


def homes(image, lock):
    return {package.name: layer.name for layer in plan_layers(image, lock) for package in layer.packages}


def test_the_committed_dockerfiles_are_fresh():
    result = gpubake("-C", ROOT, "render", "--all", "--check")
    assert result.exit_code == 0, result.stderr


def test_every_committed_step_parses_and_every_mounted_file_is_there():
    for path in ROOT.glob("dockerfiles/*/Dockerfile"):
        text = path.read_text()
        bodies = re.findall(r"<<'EOF'[^\n]*\n(.*?)^EOF$", text, re.S | re.M)
        bodies += re.findall(r"^    ((?:layer|install|apt-get) .*?[^\\]\n)", text, re.S | re.M)
        assert len(bodies) > 10 and text.count("\n") < 230
        subprocess.run(["sh", "-n"], input="".join(bodies), text=True, check=True)
        mounted = set(re.findall(r"source=\$\{TARGETARCH\}/([^,]+)", text))
        assert mounted == {each.name for each in path.parent.glob("a*64/*")}


def test_each_package_is_in_one_layer_and_what_changes_most_is_on_top(shipped):
    image, lock = shipped
    plan = plan_layers(image, lock)
    assert sorted(p.name for layer in plan for p in layer.packages) == sorted(p.name for p in lock.packages)
    assert [[p.name for p in layer.packages] for layer in plan[-2:]] == [
        ["mooncake-transfer-engine-cuda13"],
        ["sglang"],
    ]
    assert homes(image, lock)["nvidia-cusparselt-cu13"] == "cudnn-nccl"
    assert homes(image, lock)["nvidia-cusparse"] == "cuda"


def test_other_packages_coming_and_going_move_nothing(shipped):
    image, lock = shipped
    fewer = Lock(**{**dict(lock), "packages": lock.packages[::3]})
    assert homes(image, fewer).items() <= homes(image, lock).items()


def test_a_loser_never_shares_its_winners_layer(shipped):
    image, lock = shipped
    clash = LockedClash(winner="numpy", losers=("scipy", "torch"), paths=("x.py",), rule="r")
    found = homes(image, Lock(**{**dict(lock), "clashes": (clash,)}))
    assert (found["numpy"], found["scipy"], found["torch"]) == ("numerics", "numerics_scipy", "torch")


def test_rendering_one_architecture_keeps_the_other(unbuilt_stack):
    for arch in ("arm64", "amd64"):
        assert unbuilt_stack.run("render", "--arch", arch, "--gpu", "none").exit_code == 0
    folder = unbuilt_stack.folder / FAMILY
    assert "--platform linux/amd64,linux/arm64" in (folder / "Dockerfile").read_text()
    for arch in ("arm64", "amd64"):
        assert parse_image_file((folder / arch / "image.json").read_text()).target.arch == arch
        assert (folder / arch / "lock.toml").read_text() == unbuilt_stack.lock(arch, gpu="none").text


def test_check_names_what_is_stale_or_missing(unbuilt_stack):
    stack, folder = unbuilt_stack, unbuilt_stack.folder / FAMILY
    assert stack.run("render", "--all", "--check").exit_code == 1
    assert not (stack.folder / "dockerfiles").exists()
    assert len(json.loads(stack.run("render", "--all", "--json").stdout)["dockerfiles"]) == 2
    (folder / "Dockerfile").write_bytes((folder / "Dockerfile").read_bytes().replace(b"\n", b"\r\n"))
    assert stack.run("render", "--all", "--check").exit_code == 0

    (folder / "amd64/torch.txt").write_text("torch\n")
    (folder / "amd64/cuda.txt").unlink()
    (folder / "NOTES.md").write_text("mine")
    result = stack.run("render", "--all", "--check")
    assert result.exit_code == 1
    for said in ("torch.txt is stale", "cuda.txt is missing"):
        assert said in result.stderr
    stack.run("render", "--all")
    assert stack.run("render", "--all", "--check").exit_code == 0
    assert (folder / "NOTES.md").read_text() == "mine"


def test_stdout_and_one_off_locks_leave_dockerfiles_alone(unbuilt_stack):
    printed = unbuilt_stack.run("render", "--stdout").stdout
    assert printed.startswith("# Written by") and "FROM cache-keys AS image" in printed
    assert "build/one-off" in unbuilt_stack.run("render", "--require", "tinydep==1.0").stdout
    assert not (unbuilt_stack.folder / "dockerfiles").exists()


@pytest.mark.parametrize(
    "flags", [("--all", "--arch", "arm64"), ("--all", "--stdout"), ("--check", "--stdout")]
)
def test_flags_that_contradict_are_refused(unbuilt_stack, flags):
    assert unbuilt_stack.run("render", *flags).exit_code == 2


def test_no_mirror_address_or_password_is_rendered(unbuilt_stack):
    stack = unbuilt_stack
    url = stack.index.url.replace("://", "://me:hunter2@")
    stack.write("more.toml", f'[indexes.extra]\nurl = "{url}"\npackages = "tinydep"\n')
    stack.run("render", "--arch", "amd64")
    texts = [path.read_text() for path in (stack.folder / FAMILY).rglob("*") if path.is_file()]
    assert not any("hunter2" in text for text in texts)
    assert sum(text.count(stack.index.url) for text in texts) == 1  # Only as the declared index.


def test_a_lock_with_no_installer_is_refused_clearly(unbuilt_stack):
    next(unbuilt_stack.index.folder.glob("uv-*")).unlink()
    result = unbuilt_stack.run("render")
    assert result.exit_code == 2 and "names no installer" in result.stderr


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("venv", "/opt/my venv"),
        ("venv", "/opt/../etc"),
        ("layers", [{"name": "a"}, {"name": "b"}]),
        ("env", {"A B": "c"}),
    ],
)
def test_a_bad_layout_is_refused_with_its_place(unbuilt_stack, key, value):
    unbuilt_stack.set("image.toml", "image", key, value)
    result = unbuilt_stack.run("render")
    assert result.exit_code == 2 and re.search(r"constraints/image.toml:\d+", result.stderr)


def test_render_imports_no_docker_client():
    code = "import sys, builder.cli.render; print({'docker'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("text", "said"), [('{"format": 2}', "format 2"), ("{", "not JSON"), ("{}", "target")]
)
def test_a_newer_or_damaged_description_is_refused(text, said):
    with pytest.raises(BadInput, match=said):
        parse_image_file(text)


def test_an_image_with_no_toolkit_still_loads_the_runtime_by_name(unbuilt_stack):
    unbuilt_stack.set("platforms.toml", "cuda", "13.0", "toolkit", [])
    text = unbuilt_stack.run("render", "--stdout", "--arch", "amd64").stdout
    assert 'site-packages/nvidia/cu13/lib"' in text.partition("LD_LIBRARY_PATH=")[2].splitlines()[0]
    assert "CUDA_HOME" not in text
