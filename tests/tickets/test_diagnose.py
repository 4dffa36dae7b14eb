import json

import pytest

from builder.spec.load import packaged_constraints
from builder.spec.lock import read_lock
from tests.helpers import pastes
from tests.helpers.cli import gpubake
from tests.helpers.registry import closed_port
from tests.helpers.wheels import shared_library


@pytest.fixture
def diagnose(tmp_path):
    def run(text, *options):
        result = gpubake("-C", tmp_path, "diagnose", "-", "--json", *options, input=text)
        answer = json.loads(result.stdout)
        assert result.exit_code == (answer["verdict"] == "broken")
        return answer

    return run


def about(answer, severity):
    return [(f["check"], *f["packages"]) for f in answer["findings"] if f["severity"] == severity]


def test_a_filtered_list_shows_the_misfit_and_asks_for_torch(diagnose):
    answer = diagnose(pastes.PIP_LIST, "--offline")
    assert about(answer, "error") == [("linkage", "flashinfer-jit-cache")]
    assert ("linkage", "torch") in about(answer, "skipped")
    assert answer["findings"][0]["fix"].endswith(
        "'flashinfer-jit-cache==0.6.9' --index-url https://flashinfer.ai/whl/cu130"
    )
    assert answer["ask"] == "python -m pip list"


def test_an_untagged_kernel_is_likely_and_only_its_files_can_settle_it(diagnose):
    answer = diagnose(pastes.CHECK_ENV, "--offline")
    assert (about(answer, "error"), about(answer, "warning")) == ([], [("linkage", "sgl-kernel")])
    assert not any("flashinfer-jit-cache" in finding["packages"] for finding in answer["findings"])
    assert (answer["environment"]["arch"], answer["ask"]) == ("arm64", "python collect.py")


def test_a_report_that_shows_too_little_is_never_called_coherent(diagnose):
    answer = diagnose(pastes.COLLECT_ENV, "--offline")
    assert (answer["verdict"], about(answer, "warning")) == ("cannot-tell", [("cudart", "torch")])
    assert ("rules", "flashinfer-cubin", "flashinfer-jit-cache") in about(answer, "skipped")


def test_docker_inspect_points_at_the_digest_and_warns_of_nightlies(diagnose):
    answer = diagnose(pastes.INSPECT, "--offline")
    warning, question = answer["findings"]
    assert "nightlies vanish" in warning["message"]
    assert question["fix"].endswith(f"gpubake reproduce {pastes.DIGEST}")
    assert answer["verdict"] == "cannot-tell"


def test_two_lists_in_one_paste_are_not_one_broken_environment(diagnose):
    before = "torch==2.9.1+cu128\nnvidia-cuda-runtime-cu12==12.8.90\n"
    answer = diagnose(
        f"Before:\n{before}After:\ntorch==2.11.0+cu130\nnvidia-cuda-runtime==13.0.96", "--offline"
    )
    assert (about(answer, "error"), ("rules", "torch") in about(answer, "warning")) == ([], True)


def test_an_old_driver_and_a_gpu_too_new(diagnose):
    answer = diagnose("GPU 0: NVIDIA B300\nDriver Version: 520.61\nPyTorch: 2.8.0+cu128", "--offline")
    assert about(answer, "warning") == [("driver", "torch"), ("gpu-arch", "torch")]


@pytest.mark.parametrize("arch", ["amd64", "arm64"])
def test_the_shipped_facts_judge_a_whole_freeze_offline(diagnose, index, arch):
    lock = read_lock(packaged_constraints() / "locks" / f"v0.5.22-cu130-{arch}.toml")
    freeze = "".join(f"{p.name}=={p.version}\n" for p in lock.packages if p.name not in ("pip", "setuptools"))
    answer = diagnose(freeze, "--offline")
    assert (answer["verdict"], answer["findings"]) == ("coherent", [])
    assert answer["guesses"][0].startswith(f"the CPU is {arch}")
    older = diagnose(freeze.replace(f"torch=={lock.package('torch').version}", "torch==2.13.0"), "--offline")
    assert any(row[:2] == ("rules", "torch") and "sglang" in row for row in about(older, "error"))
    assert index.requests == []


def test_with_an_index_the_real_wheels_speak_for_unknown_packages(diagnose, index):
    files = {"server/_ops.so": shared_library(needed=("libcudart.so.12",))}
    index.add("server", "1.0", files=files, requires=["helper>=2"], tag="py3-none-manylinux_2_28_x86_64")
    index.add("helper", "1.0")
    text = "server==1.0\nhelper==1.0\nnvidia-cuda-runtime==13.0.96\n"
    assert about(diagnose(text, "--offline"), "error") == []
    assert about(diagnose(text), "error") == [("linkage", "server"), ("rules", "helper", "server")]
    # A report does not show whether `server` was built from a checkout.
    report = diagnose(text.replace("==", ": "))
    assert (about(report, "error"), len(about(report, "warning"))) == ([], 2)


def test_an_index_that_does_not_answer_is_said_and_not_fatal(diagnose, monkeypatch):
    monkeypatch.setenv("GPUBAKE_INDEX_PYPI", f"http://127.0.0.1:{closed_port()}/simple")
    answer = diagnose(pastes.FREEZE)
    assert ("cudart", "nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12") in about(answer, "error")
    assert any("the index pypi did not answer" in finding["message"] for finding in answer["findings"])


def test_the_terminal_says_what_was_not_understood_and_what_to_ask(tmp_path):
    (tmp_path / "ticket.txt").write_text("Hello!\n" + pastes.PIP_LIST, encoding="utf-8-sig")
    output = gpubake("-C", tmp_path, "diagnose", "--offline", tmp_path / "ticket.txt").stdout
    assert "8 packages from pip list; 1 line not understood (1)" in output
    assert output.endswith("ask the customer to run: python -m pip list\n")


@pytest.mark.parametrize("command", [["diagnose"], ["reproduce", "--no-build"], ["diff", "-"]])
def test_a_huge_paste_is_refused_with_its_limit(tmp_path, command):
    (tmp_path / "huge.txt").write_bytes(b"torch==2.9.1\n" * 1000)
    with (tmp_path / "huge.txt").open("r+b") as file:
        file.truncate(100 * 10**6)
    result = gpubake("-C", tmp_path, *command, tmp_path / "huge.txt", input="a==1.0")
    assert (result.exit_code, "limit of 8 MiB" in result.stderr) == (2, True)
