"""What a feature adds to a target, and to its Dockerfile."""

import pytest

from builder.errors import BadInput
from builder.spec.select import Choice, select_target
from tests.helpers.stack import SITE


def test_upstream_brings_its_features_programs_and_paths(unbuilt_stack):
    stack = unbuilt_stack
    for name in ("nixl", "nixl-cu13", "sglang-router", "av"):
        stack.index.add(name, "1.0")
    lock = stack.lock("amd64", features=("upstream",))
    assert lock.target.name == "v0.5.22-cu130-upstream-amd64"
    assert {"nixl", "nixl-cu13", "sglang-router", "av"} <= {package.name for package in lock.packages}
    assert stack.lock("amd64", features=("nixl,upstream",)) == lock

    text = " ".join(stack.run("render", "--stdout", "--arch", "amd64", "--with", "upstream").stdout.split())
    text = text.replace("\\ ", "")
    system, _, rest = text.partition(" AS tools ")
    assert (" ffmpeg " in system, " ffmpeg " in rest) == (True, False)
    assert f"layer link /sgl-workspace/sglang/python/sglang {SITE}/sglang" in rest
    assert 'SGLANG_BUILD_COMMIT="v0.5.22"' in rest
    assert "WORKDIR /sgl-workspace/sglang" in rest
    assert "ffmpeg" not in stack.run("render", "--stdout", "--arch", "amd64").stdout


def test_each_gpu_has_its_own_baked_image_and_one_must_be_named(unbuilt_stack):
    spec, baked = unbuilt_stack.project.spec, {"arch": "amd64", "features": ("baked-kernels",)}
    target = select_target(spec, Choice(gpu="b200", **baked))
    assert (target.name, target.as_locked().gpu) == ("v0.5.22-cu130-b200-baked-kernels-amd64", "b200")
    with pytest.raises(BadInput, match="baked for one GPU"):
        select_target(spec, Choice(**baked))


def test_baking_nothing_is_refused(unbuilt_stack):
    unbuilt_stack.set("smoke.toml", "smoke", "baked", {})
    result = unbuilt_stack.run("render", "--stdout", "--gpu", "h100", "--with", "baked-kernels")
    assert (result.exit_code, "nothing to bake" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("includes", "said"),
    [("routr", "unknown feature routr; did you mean router"), ("upstream", "includes itself")],
)
def test_a_feature_includes_only_other_declared_features(unbuilt_stack, includes, said):
    unbuilt_stack.set("stack.toml", "features", "nixl", "includes", [includes])
    with pytest.raises(BadInput, match=said):
        _ = unbuilt_stack.project.spec


def test_efa_swaps_mooncake_and_says_what_debians_libfabric_lacks(unbuilt_stack):
    stack, efa = unbuilt_stack, "mooncake-transfer-engine-efa-cuda13"
    stack.add_mooncake(efa, "0.3.13.post1", 13)
    result = stack.run("lock", "--arch", "amd64", "--with", "efa")
    assert "1.18 or later" in result.stdout + result.stderr
    for features, name in ((("efa",), efa), ((), "mooncake-transfer-engine-cuda13")):
        assert [p.name for p in stack.lock("amd64", features=features).packages if "moon" in p.name] == [name]
    text = stack.run("render", "--stdout", "--arch", "amd64", "--with", "efa").stdout
    assert ("libfabric1" in text, 'MOONCAKE_PROTOCOL="efa"' in text) == (True, True)
