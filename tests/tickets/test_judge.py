from dataclasses import replace

import pytest

from builder.checks.rules.judge import judge
from builder.inventory.model import Installed, Inventory, from_lock
from builder.spec.load import packaged_constraints
from builder.spec.lock import read_lock
from builder.spec.rules import Replace, Rule
from builder.tickets.wheel_finder import WheelFinder, locked_packages

LOCKS = sorted((packaged_constraints() / "locks").glob("*.toml"))


def environment(*rows, kind="paste", **facts):
    """Each row is "name version", then the requirements, separated by "|"."""
    packages = {}
    for row in rows:
        head, *requires = row.split("|")
        name, version = head.split()
        packages[name] = Installed(name=name, version=version, requires=tuple(requires) or None)
    return Inventory(source="test", kind=kind, packages=packages, **{"complete": False, **facts})


@pytest.fixture
def verdicts(spec):
    return lambda *rows, **facts: [
        (each.severity, each.check, *each.packages) for each in judge(environment(*rows, **facts), spec)
    ]


@pytest.mark.parametrize("path", LOCKS, ids=lambda path: path.stem)
def test_no_committed_lock_raises_an_alarm(spec, path):
    lock = read_lock(path)
    packages = locked_packages(lock, WheelFinder(spec, offline=True))
    assert packages["torch"].requires
    findings = judge(replace(from_lock(lock), packages=packages), spec)
    # A wheel that bundles another major's runtime is rightly a warning, and a lock cannot avoid it.
    assert [f for f in findings if f.severity == "error" or not packages[f.packages[0]].own_runtime] == []


def test_two_runtimes_are_one_error_that_names_both(spec):
    rows = ("torch 2.11.0+cu130", "nvidia-cuda-runtime 13.0.96", "nvidia-cuda-runtime-cu12 12.8.90")
    (finding,) = judge(environment(*rows), spec)
    assert (finding.severity, finding.check) == ("error", "cudart")
    assert finding.packages == ("nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12")
    assert finding.fix.endswith("pip uninstall -y nvidia-cuda-runtime-cu12")
    assert "one-cuda-major" in finding.why


def test_the_stray_runtime_is_the_one_that_torch_does_not_use(spec):
    rows = ("torch 2.9.1+cu128", "nvidia-cuda-runtime 13.0.96", "nvidia-cuda-runtime-cu12 12.8.90")
    assert judge(environment(*rows), spec)[0].fix.endswith("pip uninstall -y nvidia-cuda-runtime")


def test_one_runtime_of_the_wrong_major(verdicts):
    stray = [("error", "cudart", "nvidia-cuda-runtime-cu12")]
    assert verdicts("torch 2.11.0+cu130", "nvidia-cuda-runtime-cu12 12.8.90") == stray
    others = ("cupy-cuda13x 13.6.0", "nixl-cu13 1.0", "nvidia-nccl-cu13 2.28.9")
    assert verdicts(*others, "nvidia-cuda-runtime-cu12 12.8.90") == stray


def test_a_version_number_is_no_guide_to_cuda(verdicts):
    assert not verdicts(
        "torch 2.9.1+cu128",
        "nvidia-ml-py 13.580.82",
        "nvidia-curand-cu12 10.3.9.90",
        "nvidia-cusolver-cu12 11.7.3.90",
        "nvidia-cuda-runtime 0.0.1.dev5",
    )


def test_twins_that_can_live_together_are_fine(verdicts):
    cutlass = ("nvidia-cutlass-dsl-libs-cu12 4.8.0", "nvidia-cutlass-dsl-libs-cu13 4.8.0")
    assert not verdicts("torch 2.11.0+cu130", *cutlass, "nixl-cu12 1.0", "nixl-cu13 1.0")
    assert verdicts("torch 2.11.0+cu130", "nixl-cu12 1.0") == [("error", "linkage", "nixl-cu12")]


@pytest.mark.parametrize(
    ("stray", "twin"),
    [
        ("nvidia-nccl-cu12", "nvidia-nccl-cu13"),
        ("mooncake-transfer-engine", "mooncake-transfer-engine-cuda13"),
    ],
)
def test_twins_that_share_files_are_never_told_to_uninstall(spec, stray, twin):
    (finding,) = judge(environment("torch 2.11.0+cu130", f"{stray} 2.1", f"{twin} 2.1"), spec)
    assert (finding.severity, finding.check, finding.packages) == ("error", "files", (stray, twin))
    assert finding.fix == f"pip install --force-reinstall --no-deps {twin}==2.1"


@pytest.mark.parametrize(
    ("row", "severity"),
    [
        ("flashinfer-jit-cache 0.6.9+cu129", "error"),
        ("cupy-cuda12x 13.6.0", "error"),
        ("mooncake-transfer-engine 0.3.9", "error"),
        ("sgl-kernel 0.3.20", "warning"),
        ("sglang-kernel 0.4.2", None),
        ("sgl-kernel 0.3.20+cu130", None),
    ],
)
def test_a_build_for_another_cuda(verdicts, row, severity):
    torch = "torch 2.9.1+cu130" if row.startswith("sgl-") else "torch 2.11.0+cu130"
    assert verdicts(torch, row) == ([(severity, "linkage", row.split()[0])] if severity else [])


def test_a_private_runtime_cannot_be_seen_in_a_list(verdicts):
    rows = ("torch 2.11.0+cu130", "mooncake-transfer-engine 0.3.7.post2")
    assert verdicts(*rows, arch="arm64")[0][0] == "warning"
    assert verdicts(*rows, arch="amd64")[0][0] == "error"


def test_a_private_runtime_covers_only_the_locked_wheel(spec):
    inventory = from_lock(read_lock(next(path for path in LOCKS if "gb200" in path.stem)))
    other = Installed(name="mooncake-transfer-engine", version="0.3.9", cuda=12)
    findings = judge(replace(inventory, packages={**inventory.packages, other.name: other}), spec)
    assert (findings[0].severity, findings[0].check) == ("error", "linkage")


def test_torch_without_cuda(verdicts):
    assert verdicts("torch 2.9.1", arch="arm64", gpu="gh200") == [("error", "linkage", "torch")]
    assert verdicts("torch 2.9.1+cpu") == [("warning", "linkage", "torch")]
    assert verdicts("torch 2.9.1", arch="amd64", gpu="h100") == []


def test_a_known_bad_version_is_certain_only_in_the_rules_scope(verdicts):
    assert verdicts("torch 2.9.1+cu130", "sglang-kernel 0.4.1+cu130") == [("error", "rules", "sglang-kernel")]
    assert verdicts("torch 2.9.1+cu129", "sglang-kernel 0.4.1+cu129") == []
    assert verdicts("sglang 0.5.22", "ai-dynamo 1.5.0") == [("error", "rules", "ai-dynamo")]
    assert verdicts("sglang 0.5.21", "ai-dynamo 1.5.0") == []
    assert verdicts("ai-dynamo 1.5.0") == [("warning", "rules", "ai-dynamo")]
    assert verdicts("ai-dynamo 1.5.0", complete=True) == []


def test_an_advisory_pin_is_never_an_error(verdicts):
    rows = ("nvidia-cuda-runtime 13.0.96", "nvidia-cuda-nvcc 13.5.37")
    assert verdicts(*rows) == [("warning", "rules", "nvidia-cuda-nvcc")]


def test_packages_that_move_together(verdicts):
    assert not verdicts("flashinfer-python 0.6.9", "flashinfer-jit-cache 0.6.9+cu130")
    assert verdicts("flashinfer-python 0.6.9", "flashinfer-cubin 0.6.8") == [
        ("error", "rules", "flashinfer-python", "flashinfer-cubin")
    ]


def test_a_pair_holds_whatever_the_release(verdicts):
    assert verdicts("sgl-kernel 0.2.8", "torch 2.8.0") == [("error", "rules", "torch", "sgl-kernel")]
    assert verdicts("sgl-kernel 0.2.8", "torch 2.7.1") == verdicts("sgl-kernel 0.2.8") == []
    assert verdicts("sgl-kernel 0.2.8", "torch 2.8.0a0+34c6371d24")[0][0] == "warning"
    cudnn = ("torch 2.9.1+cu128", "nvidia-cudnn-cu12 9.10.2.21")
    assert verdicts(*cudnn, "sglang 0.5.6") == [("error", "rules", "nvidia-cudnn-cu12", "torch")]
    assert verdicts(*cudnn, "vllm 0.15.0") == [("warning", "rules", "nvidia-cudnn-cu12", "torch")]


def test_requirements(verdicts):
    assert verdicts("a 1|b>=2", "b 1") == [("error", "rules", "b", "a")]
    assert verdicts("a 1|b>=2") == []
    assert verdicts("a 1|b>=2", complete=True) == [("error", "rules", "b", "a")]
    assert verdicts("a 1|b==1|c>=2|not a requirement", "b 1+cu130", "c 1.1build1") == []


def test_markers_and_extras(verdicts):
    rows = ("a 1|b>=2; python_version < '3.11'|b>=3; extra == 'x'", "b 1")
    assert verdicts(*rows) == verdicts(*rows, python="3.12") == []
    assert verdicts(*rows, python="3.10") == verdicts(*rows, "c 1|a[x]") == [("error", "rules", "b", "a")]


def test_overrides_and_drops_are_honoured(verdicts):
    sglang = "sglang 0.5.22|cuda-tile==1.6.0rc5"
    assert verdicts(sglang, "cuda-tile 1.6.0") == verdicts(sglang, "cuda-tile 1.6.0rc5") == []
    assert verdicts(sglang, "cuda-tile 1.5.0") == [("error", "rules", "cuda-tile", "sglang")]
    assert verdicts("nixl 1.0|nixl-cu12==1.0", "nixl-cu13 1.0", complete=True) == []


def test_replacements_are_honoured(spec):
    rule = Rule(id="headless", reason="no display", replace=Replace(name="b", with_="b-headless"))
    ruled = replace(spec, rules=(rule,), places={("rules", "headless"): "here"})
    assert judge(environment("a 1|b>=2", "b-headless 2", complete=True), ruled) == []
    assert judge(environment("a 1|b>=2", "b-headless 1", complete=True), ruled)[0].packages == (
        "b-headless",
        "a",
    )


def test_a_raised_nvidia_library_is_only_a_warning(verdicts):
    torch = "torch 2.11.0|nvidia-nccl-cu13==2.28.9"
    assert verdicts(torch, "nvidia-nccl-cu13 2.30.7")[0][0] == "warning"
    assert verdicts(torch, "nvidia-nccl-cu13 2.27.7")[0][0] == "error"


def test_a_release_knows_the_torch_that_its_kernels_do_not_declare(verdicts):
    assert verdicts("sglang 0.5.7", "torch 2.8.0+cu128") == [("warning", "rules", "torch", "sglang")]


def test_a_finding_names_the_rule_that_it_rests_on(spec):
    (found,) = judge(environment("sglang 0.5.22", "ai-dynamo 1.5.0"), spec)
    (rule,) = (rule for rule in spec.rules if rule.id == found.rule)
    assert any(each.startswith("ai-dynamo") for each in (*rule.forbid, *rule.pin))
    assert found.to_json()["rule"] == rule.id
    assert "rule" not in replace(found, rule=None).to_json()
