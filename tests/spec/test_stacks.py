"""A constraints folder that adds up cuda/, packages/ and one of stacks/."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from builder import api
from builder.spec.init import standalone_files
from builder.spec.load import packaged_constraints
from builder.spec.project import Project
from tests.helpers.cli import gpubake
from tests.helpers.subjects import image, report, write_folder

THIRD = {
    "stacks/third/stack.toml": """
        [stack]
        name = "third"
        release = "1.0"
        requires = ["third=={release}"]

        [[image.layers]]
        name = "third"
        packages = "third"
    """,
    "stacks/third/releases/1.0.toml": 'matrix = [{ cuda = "13.0", arch = "amd64" }]',
    "packages/kernels.toml": """
        image.caches.kernels = { variables = { KERNELS_DIR = "kernels" }, used-by = "kernels" }
        image.layers = [{ name = "tiny", packages = "kernels", before = "libraries" }]
        rules = [{ id = "bad-kernels", forbid = "kernels==2", reason = "it is broken" }]
    """,
}


@pytest.fixture
def checkout(tmp_path, index):
    """A copy of the shipped constraints with a third stack, whose wheels are on the index."""
    shutil.copytree(packaged_constraints(), tmp_path / "constraints")
    write_folder(tmp_path / "constraints", THIRD)
    index.add("third", "1.0", requires=["kernels"])
    for name, version in (("kernels", "1"), ("kernels", "2"), ("uv", "1"), ("cuda-toolkit", "13.0.3")):
        index.add(name, version)
    for name in ("nvidia-cuda-cuobjdump", "nvidia-cuda-nvdisasm"):
        index.add(name, "13.2")
    return tmp_path


def test_a_third_stack_is_data_alone(checkout):
    result = gpubake("-C", checkout, "render", "--stack", "third", "--all")
    assert (result.exit_code, result.stdout) == (0, f"{checkout}/dockerfiles/third-v1.0-cu130/Dockerfile\n")
    resolution = api.resolve(checkout, stack="third", arch="amd64", offline=True)
    assert resolution.path == checkout / "constraints/locks/third-v1.0-cu130-amd64.toml"
    assert resolution.packages["kernels"].version == "1"

    text = (checkout / "dockerfiles/third-v1.0-cu130/Dockerfile").read_text()
    assert 'KERNELS_DIR="/root/.cache/kernels"' in text
    assert text.index("AS layer-tiny") < text.index("AS layer-third")
    assert [word for word in ("sglang", "vllm", "flashinfer", "triton") if word in text.lower()] == []
    targets = gpubake("-C", checkout, "lock", "--stack", "third", "--all", "--check", "--json")
    assert [lock["path"] for lock in json.loads(targets.stdout)["locks"]] == [str(resolution.path)]


@pytest.mark.parametrize("parent", [None, "gpubake:vllm"])
def test_vllm_is_locked_and_has_no_word_of_sglang(tmp_path, index, parent):
    if parent:
        assert gpubake("-C", tmp_path, "init", "--stack", "vllm").exit_code == 0
        assert f'extends = "{parent}"' in (tmp_path / "constraints/own.toml").read_text()
    result = gpubake("-C", tmp_path, "render", "--stack", "vllm", "--arch", "amd64", "--stdout")
    assert (result.exit_code, index.requests) == (0, [])
    assert "vllm" in result.stdout and "sgl" not in result.stdout.lower()


def test_no_file_of_a_committed_vllm_dockerfile_names_sglang():
    files = [path for path in Path(__file__).parents[2].glob("dockerfiles/vllm-*/**/*") if path.is_file()]
    assert {"amd64", "arm64"} <= {path.parent.name for path in files}
    assert [path for path in files if "sglang" in path.read_text().lower()] == []


@pytest.mark.parametrize("full", [False, True])
def test_a_stack_that_the_project_lacks_is_refused(tmp_path, full):
    gpubake("-C", tmp_path, "init", *["--full"] * full)
    result = gpubake("-C", tmp_path, "targets", "--stack", "vlm")
    assert result.exit_code == 2
    assert ("did you mean vllm?" if full else "only stack is sglang") in result.stderr


def test_a_flat_copy_keeps_its_lock(tmp_path):
    """Projects from before stacks/ are flat, and their locks record the order of indexes and components."""
    shipped = Project(packaged_constraints().parent)
    write_folder(tmp_path / "constraints", standalone_files(shipped.spec))
    (tmp_path / "constraints/locks").mkdir()
    shutil.copy(shipped.constraints / "locks/v0.5.22-cu130-amd64.toml", tmp_path / "constraints/locks")
    assert gpubake("-C", tmp_path, "lock", "--arch", "amd64", "--check").exit_code == 0
    assert Project(tmp_path).spec.image == shipped.spec.image
    assert list(shipped.spec.indexes) == ["pytorch", "sglang", "flashinfer", "flashinfer-jit"]


def test_a_project_adds_to_an_inherited_layer_and_places_its_own(tmp_path):
    own = """extends = "gpubake:sglang"
        image.layers = [{ name = "torch", packages = "a" }, { name = "my", packages = "b", before = "torch" }]
    """
    write_folder(tmp_path, {"constraints/own.toml": own})
    mine, torch = Project(tmp_path).spec.image.layers[2:4]
    assert (mine.name, torch.packages[0], torch.packages[-1]) == ("my", "torch", "a")


@pytest.mark.parametrize(("goal", "rest"), [("image", ""), ("lock", "--all")])
def test_make_passes_the_stack(goal, rest):
    command = ["make", "--dry-run", goal, "STACK=vllm"]
    root = packaged_constraints().parent
    printed = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout
    assert f"gpubake {goal} --stack 'vllm' {rest}" in printed


def test_check_takes_the_stack_from_an_images_labels(tmp_path):
    lock = min(packaged_constraints().glob("locks/vllm-*-amd64.toml")).read_text()
    labels = {"gpubake.lock": "/etc/gpubake/lock.toml", "org.opencontainers.image.title": "vllm"}
    subject = image(tmp_path, {"/etc/gpubake/lock.toml": lock}, labels=labels)
    assert report(subject, "--only", "lock", project=tmp_path)["target"].startswith("vllm ")
    (tmp_path / "serve.sh").write_text("vllm serve model")
    refused = gpubake("-C", tmp_path, "check", subject, "--static", "--recipe", tmp_path / "serve.sh")
    assert (refused.exit_code, "pass --stack vllm" in refused.stderr) == (2, True)
