"""The note in which a forward-compatibility libcuda lists the hosts that it supports.

NVIDIA's container toolkit reads the same note, in cmd/nvidia-cdi-hook/cudacompat/cuda-elf-header.go.
"""

import json
import struct
from dataclasses import dataclass

SECTION = b".note.cuda.fwd_compatibility"

# NVML's brand numbers, under the names that NVIDIA_REQUIRE_CUDA uses.
_BRANDS = {
    1: "quadro",
    2: "tesla",
    4: "grid",
    5: "geforce",
    7: "vapps",
    8: "vpc",
    9: "vcs",
    10: "vws",
    11: "cloudgaming",
    12: "quadrortx",
    13: "nvidiartx",
    14: "nvidia",
}


@dataclass(frozen=True, slots=True)
class CompatNote:
    branches: tuple[int, ...]
    """The branches of the host's driver. Empty if the note lists none."""
    brands: tuple[str, ...]
    """The brands of GPU. Empty if the note lists none."""


def read_compat_note(section: bytes) -> CompatNote | None:
    """Parses the note. Returns None for an unknown format."""
    try:
        name_size, size = struct.unpack_from("<II", section)
        start = 12 + name_size + -name_size % 4
        note = {key.lower(): v for key, v in json.loads(section[start : start + size].strip(b"\0")).items()}
        if note["format"] != 1:
            return None
        brands = tuple(_BRANDS.get(number, str(number)) for number in map(int, note.get("device", ())))
        return CompatNote(tuple(map(int, note.get("driver", ()))), brands)
    except (struct.error, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None
