"""vLLM's error lines, behind the prefixes that its processes print."""

import pytest

from builder.spec.load import load_spec, packaged_constraints
from builder.tickets.diagnose import diagnose
from builder.tickets.paste.read import parse_paste

CAUSES = {
    "RuntimeError: Failed to infer device type, please set the environment variable "
    "`VLLM_LOGGING_LEVEL=DEBUG` to turn on verbose logging to help debug the issue.": "found no GPU",
    "ValueError: vLLM's model runner requires Triton.": "turned Triton off",
    "ImportError: vllm.vllm_flash_attn requires the CUDA flash attention extensions "
    "(_vllm_fa2_C or _vllm_fa3_C).": "FlashAttention extensions",
    "ImportError: Please install vllm[audio] for audio support": "extra audio",
    "RuntimeError: NIXL is not available": "needs NIXL",
    "RuntimeError: NIXL >= 1.5.0 is required, but nixl-cu13==1.3.0 is installed": "nixl-cu13 is 1.3.0",
    "RuntimeError: Insufficient space in /dev/shm for the queue: 160 MiB required, 64 MiB free.": "too small",
}


@pytest.fixture(scope="module")
def vllm():
    return load_spec(packaged_constraints(), "vllm")


@pytest.mark.parametrize("line", CAUSES, ids=CAUSES.values())
def test_the_cause(vllm, line):
    paste = parse_paste(f"(EngineCore pid=71) ERROR 01-05 10:00:00 [core.py:90] {line}\n", "ticket", vllm)
    assert CAUSES[line] in diagnose(vllm, paste, offline=True).cause.finding.message
