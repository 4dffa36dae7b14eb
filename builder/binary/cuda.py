"""Which CUDA major a library's name belongs to."""

import re

# How far each toolkit library's soname lags behind the CUDA major. cuRAND is absent: its soname never moves.
_LAG = {
    "cudart": 0,
    "cublas": 0,
    "cublasLt": 0,
    "cupti": 0,
    "nvrtc": 0,
    "nvJitLink": 0,
    "nvfatbin": 0,
    "nvjpeg": 0,
    "nppc": 0,
    "cufft": 1,
    "cufftw": 1,
}
# Older majors shared sonames, so the lag says nothing about them.
_FIRST_LAGGING_MAJOR = 12

# auditwheel and its kin put a hash before the suffix: libcudart-1a2b3c4d.so.12, libcudart.1a2b3c4d.so.13.
_NAME = re.compile(r"lib(?P<stem>[A-Za-z]+)(?P<hash>[-.][0-9a-z]+)*\.so\.(?P<version>\d+)(\.\d+)*")


def cuda_major(library: str) -> int | None:
    """The CUDA major of a toolkit library's soname or file name, renamed or not. None for any other name."""
    match = _NAME.fullmatch(library)
    if not match or match["stem"] not in _LAG:
        return None
    lag = _LAG[match["stem"]]
    major = int(match["version"]) + lag
    return None if lag and major < _FIRST_LAGGING_MAJOR else major


def is_renamed(library: str) -> bool:
    """Whether this is a private copy of a toolkit library, which nothing can load by the usual name."""
    match = _NAME.fullmatch(library)
    return bool(match and match["hash"])


def runtime_major(package: str, version: str) -> int | None:
    """Returns the CUDA major of a runtime or toolkit package, and None for any other package."""
    if match := re.fullmatch(r"nvidia-cuda-runtime-cu(\d\d)", package):
        return int(match[1])
    match = re.match(r"\d\d\b", version)
    return int(match[0]) if match and package in ("nvidia-cuda-runtime", "cuda-toolkit") else None
