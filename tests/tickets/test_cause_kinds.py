"""Made-up tickets whose cause no single error line names."""

import pytest

from builder.tickets.diagnose import diagnose
from builder.tickets.paste.read import parse_paste

KEYWORD = "TypeError: Wrapper.plan() got an unexpected keyword argument 'window'"


def frame(path, source, function="f"):
    return f'  File "/v/lib/python3.11/site-packages/{path}", line 1, in {function}\n    {source}\n'


WRAPPER = frame("sglang/layers/flashinfer_backend.py", "wrapper.plan(")

BLAMED = {
    "the calling line": (frame("vllm/a.py", "x = xgrammar.plan(window=1)") + KEYWORD, "xgrammar is not"),
    "the calling file": (WRAPPER + KEYWORD, "flashinfer-python is not a version that sglang"),
    "a build, by its command": ("pip install flash_attn\nNo module named 'torch'", "isolated environment"),
    "a build, by its log": ("error: metadata-generation-failed\nNo module named 'torch'", "isolated"),
    "an owner in the prose": (
        "Mooncake fails in our CUDA 13 image, because libcudart.so.12 is missing.",
        "mooncake-transfer-engine is a CUDA 12 build",
    ),
    "a build on Windows": ("error: cannot copy build\\lib.win-amd64-cpython-312\\a.py", "Windows"),
    "a link that may not be made": ("ln: failed to create symbolic link '/a/b': Permission denied", "/a/b"),
    "a pod that forbids root": ("container has runAsNonRoot and image will run as root", "numeric user"),
    "NVML, with no reason": ("Error: Failed to initialize NVML", "sees no GPU"),
    "an index, in prose": ("The acme wheel is not available on PyPI.", "index has no wheel"),
    "Triton's own kernel": ("Triton Error [CUDA]: no kernel image is available for execution", "cached"),
    "a driver's warning alone": ("a.py:1: UserWarning: Found no NVIDIA driver on your system.", "driver"),
    "another tvm-ffi's headers": ('a.h(5): error: identifier "TVM_FFI_CHECK" is undefined', "apache-tvm-ffi"),
    "a least version": ("ImportError: This mode requires triton>=3.1", "needs triton 3.1 or later"),
    "a toolkit behind a misleading error": (
        "WARNING SM 12.x requires CUDA >= 12.9\nRuntimeError: FlashInfer requires GPUs with sm75 or higher",
        "toolkit is too old for this GPU",
    ),
    "a name that the toolkit lacks": ('a.cu(3): error: identifier "CUtensorMap" is undefined', "toolkit"),
}
SOUND = {
    "the pinned version": "sglang==0.5.22\nflashinfer-python==0.7.1\n" + WRAPPER + KEYWORD,
    "an error in prose": "We get a KeyError when the weights load.",
    "a setting's bound": "RuntimeError: the kernel requires head_dim >= 64",
    "an optional library": "WARNING libnuma.so not found, so no binding\nThe answers are wrong.",
    "a call within a package": frame("sglang/a.py", "self.plan(") + KEYWORD,
    "a layer's attribute": frame("sglang/a.py", "layer.scale")
    + frame("torch/nn/modules/module.py", "raise AttributeError(", "__getattr__")
    + "AttributeError: 'Linear' object has no attribute 'scale'",
    "the user's own call": 'File "/home/a/run.py", line 1, in f\n  flashinfer.plan(\n' + KEYWORD,
}


def cause_of(text, spec):
    return diagnose(spec, parse_paste(text, "ticket", spec), offline=True).cause


@pytest.mark.parametrize("kind", BLAMED)
def test_the_cause(spec, kind):
    text, message = BLAMED[kind]
    assert message in cause_of(text, spec).finding.message


@pytest.mark.parametrize("kind", SOUND)
def test_a_bug_in_the_code_gets_no_cause(spec, kind):
    assert cause_of(SOUND[kind], spec) is None


def test_a_call_that_does_not_fit_is_a_candidate_with_a_command(spec):
    diagnosis = diagnose(spec, parse_paste(WRAPPER + KEYWORD, "ticket", spec), offline=True)
    assert (diagnosis.cause.sure, diagnosis.cause.candidates[1]) == ("likely", "a bug in sglang")
    assert "pip check" in diagnosis.ask
