"""Made-up tickets, each with the one cause that it must get."""

import json

import pytest

from builder.tickets.diagnose import diagnose
from builder.tickets.paste.read import parse_paste
from tests.helpers import pastes
from tests.helpers.cli import gpubake

NO_LIBRARY = "ImportError: {}: cannot open shared object file: No such file or directory"
HEALTHY = (
    "GPU 0: NVIDIA H100\nDriver Version: 580.65\nPyTorch: 2.9.1+cu128\nsglang: 0.5.9\nsgl_kernel: 0.3.21\n"
)


def traceback(*paths):
    frames = "".join(f'  File "/v/lib/python3.11/site-packages/{each}", line 1, in f\n' for each in paths)
    return f"Traceback (most recent call last):\n{frames}"


@pytest.fixture
def ticket(spec):
    return lambda text: diagnose(spec, parse_paste(text, "ticket", spec), offline=True)


CAUSES = {
    "a build for another CUDA": (
        "torch==2.11.0+cu130\n"
        + traceback("nixl/_api.py", "mooncake/a.py")
        + NO_LIBRARY.format("libcublas.so.12"),
        "mooncake-transfer-engine is a CUDA 12 build, in a CUDA 13.0",
        "pip install mooncake-transfer-engine-cuda13",
    ),
    "the library, and not the loader's summary": (
        "ImportError: Could not load any common_ops library!\n- " + NO_LIBRARY.format("libnuma.so.1"),
        "system library libnuma.so.1",
        "apt-get install -y libnuma1",
    ),
    "the list, behind a vague error": (
        "torch==2.9.1+cu130\nsgl-kernel==0.3.21\nImportError: Could not load any common_ops library!",
        "sgl-kernel 0.3.21 is probably a CUDA 12 build",
        "whl/cu130",
    ),
    "a warning, behind a vague error": (
        "WARNING " + NO_LIBRARY.format("libcuda.so.1") + "\nRuntimeError: Failed to infer device type",
        "driver's libraries are not there",
        "--gpus all",
    ),
    "a kernel for another torch": (
        "We run sgl_kernel 0.2.5 with PyTorch 2.8.0; torch 2.7.1 works.\n"
        "ImportError: /v/site-packages/sgl_kernel/ops.so: undefined symbol: _ZN3c104cuda9SetDeviceEa",
        "sgl-kernel 0.2.5 was built for torch==2.7.*, and torch 2.8.0 is installed",
        "keep torch, and install sgl-kernel>=0.3.2",
    ),
    "an old NCCL": (
        "libtorch_cuda.so: undefined symbol: ncclCommShrink",
        "lacks ncclCommShrink",
        "nvidia-nccl",
    ),
    "glibc": (
        "/lib/libm.so.6: version `GLIBC_2.38' not found (required by /v/site-packages/tvm_ffi/core.so)",
        "apache-tvm-ffi needs glibc 2.38",
        "glibc 2.38 or later",
    ),
    "no code for the GPU": (
        "Our B300s have torch 2.8.0+cu128.\nCUDA error: no kernel image is available for execution",
        "torch 2.8.0+cu128 has no code for sm_103",
        "+cu129",
    ),
    "an old driver": (
        "sglang==0.5.22\ntorch==2.14.1+cu130\n"
        "The NVIDIA driver on your system is too old (found version 12080).",
        "(CUDA 12.8) is too old for CUDA 13.0",
        "580 or later. Or keep it: sglang 0.5.10 is solved for CUDA 12.8",
    ),
    "the narrower wording": (
        "a.c:1:10: fatal error: Python.h: No such file or directory",
        "Python's",
        "-dev",
    ),
    "versions in the error": (
        "RuntimeError: flashinfer-jit-cache version (0.5.1+cu129) does not match flashinfer version (0.5.3).",
        "flashinfer-python 0.5.3, flashinfer-jit-cache 0.5.1+cu129",
        "version 0.5.3 of flashinfer-jit-cache",
    ),
    "a module, by its wheel": (
        "image: lmsysorg/sglang:v0.5.22\nModuleNotFoundError: No module named 'zmq'",
        "lacks the package pyzmq",
        "pip install 'pyzmq'",
    ),
    "a module that nobody knows": (
        "No module named 'acme'",
        "lacks the module acme",
        "the package that provides",
    ),
    "a name": (
        "sglang==0.5.22\ntransformers==4.40.0\n"
        + traceback("sglang/a.py")
        + "ImportError: cannot import name 'Mixer' from 'transformers'",
        "transformers 4.40.0 is not a version that sglang 0.5.22 works with",
        "transformers==",
    ),
    "top-level code that fails in another package": (
        'File "acme/hub.py", line 3, in <module>\nFile "parts/layer.py", line 9, in __init__\nValueError: no',
        "acme cannot be imported with parts",
        "version of parts",
    ),
    "a conflict outside the GPU stack": (
        "No solution found when resolving: Because sglang==0.5.9 depends on b==1,\n"
        "we can conclude that a==2 depends on b==1. And because a==2 depends on b>=3, we can conclude",
        "sglang 0.5.9 needs b==1; a 2 needs b>=3",
        "agree on b",
    ),
    "a checkout": ("ImportError: cannot import name 'A' from 'acme' (unknown location)", "folder", "another"),
    "a conflict keeps the CUDA": (
        "$ uv pip install sglang acme --torch-backend=cu128\n"
        "  x No solution found when resolving dependencies:\n"
        "Because sglang==0.5.22 depends on torch==2.14.1 and acme==1.0 depends\non torch<2.9, we",
        "sglang 0.5.22 needs torch==2.14.1; acme 1.0 needs torch<2.9",
        "--release 0.5.10 --cuda 12.8",
    ),
    "another index": (
        "ERROR: No matching distribution found for torch==2.9.1+cu130",
        "is not on the index that was asked",
        "whl/cu130",
    ),
    "a failed install, before the import": (
        "No module named 'torch'\nERROR: Package 'a' requires a different Python: 3.9.2 not in '>=3.10'",
        "Python 3.9.2 is not one",
        "3.12",
    ),
    "a silent fallback": (
        "pip install sglang\nSuccessfully installed numpy-2.0 sglang-0.4.10\nNo module named 'torch'",
        "fell back to sglang 0.4.10",
        "gpubake export",
    ),
    "the CUDA that is wanted": (
        "We need CUDA 13.\nnvidia-cuda-runtime-cu12==12.8.90\nnvidia-nccl-cu12==2.27.5\ncupy-cuda13x==13.6.0",
        "is another major's runtime, in a CUDA 13 environment",
        "nvidia-cuda-runtime-cu12",
    ),
    "a tag": (
        "docker pull lmsysorg/sglang:0.5.9-cu130\nmanifest unknown",
        "spelt 0.5.9",
        "sglang:v0.5.9-cu130",
    ),
    "a mount": ("OSError: [Errno 30] Read-only file system: '/.triton'", "may not use /.triton", "writable"),
    "a rule that a machine limits": (
        "4xGB200, mooncake 0.3.8\nRuntimeError: CUDA error: invalid argument",
        "gb200-mooncake",
        "0.3.7.post2",
    ),
    "a list alone": ("torch==2.8.0\nsgl-kernel==0.3.20", "needs torch==2.9.*", "torch==2.9.*"),
}


@pytest.mark.parametrize("kind", CAUSES)
def test_the_cause(ticket, kind):
    text, message, fix = CAUSES[kind]
    diagnosis = ticket(text)
    assert diagnosis.findings[0] == diagnosis.cause.finding
    assert message in diagnosis.cause.finding.message
    assert fix in diagnosis.cause.finding.fix
    assert diagnosis.evidence


@pytest.mark.parametrize("journey", ["crlf", "quoted", "job and step", "rank", "bold", "blank lines"])
def test_the_way_that_a_ticket_took_changes_no_cause(ticket, journey):
    text = CAUSES["a build for another CUDA"][0]
    assert ticket(pastes.JOURNEYS[journey](text)).cause.finding == ticket(text).cause.finding


@pytest.mark.parametrize(
    "story",
    [
        traceback("sglang/model.py") + "KeyError: 'lm_head.weight'",
        traceback("sglang/model.py") + "AttributeError: 'Config' object has no attribute 'rope'",
        traceback("sglang/a.py") + "ImportError: cannot import name 'b' from 'sglang.c'",
        "Ignore import error when loading a model: No module named 'vllm'\nThe answers are wrong.",
        "WARNING " + NO_LIBRARY.format("libamd_smi.so") + "\ntorch.OutOfMemoryError: CUDA out of memory",
        "RuntimeError: CUDA error: invalid argument\nWe use mooncake-transfer-engine 0.3.8.",
        "It was faster before, with torch 2.8.0 on CUDA 12.6.",
    ],
)
def test_a_sound_environment_gets_no_cause_and_no_alarm(ticket, story):
    diagnosis = ticket(HEALTHY + story)
    assert diagnosis.cause is None
    assert {finding.severity for finding in diagnosis.findings} <= {"skipped", "note"}


def test_a_version_that_the_error_does_not_point_to_gets_no_advice(ticket):
    diagnosis = ticket("sglang: 0.5.22\nflashinfer_python: 0.7.2\nKeyError: 'lm_head.weight'")
    (note,) = (each for each in diagnosis.findings if each.severity != "skipped")
    assert (note.severity, note.packages[0], note.fix) == ("note", "flashinfer-python", "")


def test_the_symptom_outranks_an_error_that_does_not_explain_it(ticket):
    diagnosis = ticket(pastes.FREEZE + "KeyError: 'getpwuid(): uid not found: 4242'")
    assert [each.check for each in diagnosis.findings if each.severity == "error"][:2] == ["user", "cudart"]


def test_too_little_evidence_gives_the_candidates_and_one_command(ticket):
    diagnosis = ticket(NO_LIBRARY.format("libnvrtc.so.12"))
    assert (len(diagnosis.cause.candidates), "torch.version.cuda" in diagnosis.ask) == (2, True)
    assert ticket(pastes.PIP_LIST).cause.sure == "likely"


def test_what_a_sentence_suggests_is_never_an_error(ticket):
    diagnosis = ticket("We have torch 2.8.0 and sgl-kernel 0.3.20 here.")
    assert (diagnosis.verdict, diagnosis.findings[0].packages) == ("cannot-tell", ("torch", "sgl-kernel"))


def test_a_fix_is_not_the_command_that_was_tried(ticket):
    assert "line 1 tried" in ticket("pip install pyzmq\nNo module named 'zmq'").cause.finding.fix


def test_two_machines_are_compared_and_the_broken_one_is_judged(ticket):
    diagnosis = ticket("Fails:\ntorch==2.8.0\nsgl-kernel==0.3.20\nWorks:\ntorch==2.9.1\nsgl-kernel==0.3.20")
    (change,) = diagnosis.differences[0].gpu_stack
    assert (change.before, change.after, diagnosis.cause.sure) == ("2.9.1", "2.8.0", "certain")


@pytest.mark.parametrize(
    ("gpu", "driver", "message"),
    [
        ("B200", "550.54", "b200 needs driver 570 or later"),
        ("H100", "550.54", "by minor version compatibility"),
        ("A100", "470.10", "which needs 525 or later"),
        ("H100", "570.86", None),
    ],
)
def test_a_driver_is_judged_by_nvidias_tables(ticket, gpu, driver, message):
    findings = ticket(f"GPU 0: NVIDIA {gpu}\nDriver Version: {driver}\nPyTorch: 2.8.0+cu128").findings
    assert [message in each.message for each in findings if each.check == "driver"] == [True] * bool(message)


def test_a_projects_own_symptom_opens_the_report_without_the_tickets_secrets(tmp_path):
    (tmp_path / "constraints").mkdir()
    (tmp_path / "constraints/own.toml").write_text(
        'extends = "gpubake:sglang"\n[symptoms.licence]\nlines = "licence of {part} expired"\n'
        'check = "host"\ncause = "{part} is out of date"\nfix = "renew {part}"\n'
    )
    text = "Hello,\nthe licence of acme expired (https://me:hunter2@a.test/x, HF_TOKEN=hunter2)"
    text += """ GITHUB_PAT=hunter2 --api-keys hunter2 --env A=hunter2 Args(pw='a hunter2')"""
    text += """ {"k": ["a", "hunter2"]} --tp 8"""
    result = gpubake("-C", tmp_path, "diagnose", "--offline", "-", input=text)
    assert result.stdout.startswith("cause (certain): acme is out of date [host]\n  line 2: the licence")
    cause = json.loads(gpubake("-C", tmp_path, "diagnose", "--offline", "--json", "-", input=text).stdout)[
        "cause"
    ]
    assert (result.exit_code, cause["fix"], cause["symptom"]) == (1, "renew acme", "licence")
    assert "hunter2" not in f"{result.stdout}{cause}"
    assert cause["evidence"][0]["text"].endswith("--tp 8")


@pytest.mark.parametrize("journey", ["error log", "worker log", "stern", "stream", "job and step", "host"])
def test_a_list_is_as_good_as_its_rows(ticket, journey):
    text = "numpy==2.0\ntorch==2.8.0\nsgl-kernel==0.3.20\n"
    found = ticket(pastes.JOURNEYS[journey](text)).cause
    assert (found.sure, found.finding) == ("certain", ticket(text).cause.finding)
