"""torch, torchaudio and torchvision come from one build, by the rule that ships with gpubake."""

import tomllib

import pytest
import tomlkit

from builder.spec.load import packaged_constraints
from tests.helpers.index import LocalIndex
from tests.helpers.project import AMD64, linking
from tests.helpers.wheels import make_wheel

FAMILY = ("torch", "torchaudio", "torchvision")


@pytest.fixture
def pytorch(project, index, tmp_path, monkeypatch):
    """The main index has the build for CUDA 12.8. The fallback is for the target's CUDA, and empty."""
    rules = [
        rule
        for path in packaged_constraints().rglob("*.toml")
        for rule in tomllib.loads(path.read_text()).get("rules", ())
        if "same-build" in rule
    ]
    project.write("shipped.toml", tomlkit.dumps({"rules": rules}))
    project.rule("runtime", 'when = { cuda = "12.9" }', 'pin = "runtime==12.9"')
    project.declare(
        FAMILY,
        f"""
        [cuda."12.9"]
        driver = 525
        [indexes.pytorch]
        url = "http://127.0.0.1:1/whl/{{cuda}}"
        packages = {list(FAMILY)}
        fallback = true
        """,
    )
    for version in ("12.8", "12.9"):
        index.add("runtime", version)
    index.add("torch", "2", requires=["runtime==12.8"])
    for name in FAMILY[1:]:
        index.add(name, "2", requires=["torch==2"], files=linking(12, f"{name}/ops.so"), tag=AMD64)
    with LocalIndex(tmp_path / "pytorch") as fallback:
        monkeypatch.setenv("GPUBAKE_INDEX_PYTORCH", fallback.url)
        fallback.add("torch", "2+cu129", requires=["runtime==12.9"])
        yield fallback


def family(project, *options):
    packages = project.lock(*options)["packages"]
    return [(each["version"], each["index"]) for each in packages if each["name"] in FAMILY]


def test_the_family_follows_torch(project, pytorch):
    pytorch.add("torchaudio", "2+cu129", requires=["torch==2"])
    pytorch.add("torchvision", "2", requires=["torch==2"])  # A wheel there may lack its index's tag.
    assert family(project, "--cuda", "12.9") == [("2+cu129", "pytorch")] * 2 + [("2", "pytorch")]
    pytorch.requests.clear()
    assert family(project, "--cuda", "12.8") == [("2", "pypi")] * 3
    assert pytorch.requests == []


def test_a_mix_is_refused(project, pytorch):
    pytorch.add("torchvision", "2+cu129")
    refusal = project.refusal("--cuda", "12.9", "--require", "torch==2+cu129")
    assert "build of torch, torchaudio, torchvision" in refusal and "torch-one-build" in refusal


def test_the_refusal_names_a_fallback_that_did_not_answer(project, pytorch):
    pytorch.add("torchvision", "2+cu129")
    pytorch.intercept = lambda request: "torchaudio" in request.path and request.answer(403)
    assert "the index pytorch may have another torchaudio" in project.refusal("--cuda", "12.9")


def test_a_supplied_wheel_binds_the_others_only_by_a_cuda_tag(project, pytorch, tmp_path):
    for name in FAMILY[1:]:
        pytorch.add(name, "2+cu128")
    for version, others in (("2+ours", ("2", "pypi")), ("2+cu128", ("2+cu128", "pytorch"))):
        wheel = make_wheel(tmp_path, "torch", version)
        assert family(project, "--cuda", "12.8", "--wheel", wheel) == [(version, "supplied"), others, others]
