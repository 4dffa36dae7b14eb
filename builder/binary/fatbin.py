"""Which GPUs the code in a fatbin runs on. NVIDIA does not document the layout."""

import re
import struct
from collections.abc import Iterable

from builder.binary.reader import ByteReader, Malformed

START = b"\x50\xed\x55\xba\1\0\x10\0"
"""The magic number, and the version and header size that nvcc writes."""

_MAGIC = int.from_bytes(START[:4], "little")
_CONTAINER = struct.Struct("<I2xHQ")  # magic, header size, body size
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, header size, payload size, SM, flags
_PREFIXES = {1: "compute", 2: "sm"}
_THIS_SM_ONLY, _THIS_FAMILY_ONLY = 0x100000, 0x200000
_CODE = re.compile(r"(sm|compute)_(\d+)([af]?)")


def read_fatbins(reader: ByteReader, start: int, size: int) -> frozenset[str]:
    """Returns nvcc's names for the code in one section: sm_90a for a cubin, compute_120 for PTX."""
    found = set()
    position, end = start, start + size
    while position + _CONTAINER.size <= end:
        magic, header, body = _CONTAINER.unpack(reader.read(position, _CONTAINER.size))
        if magic != _MAGIC:
            position = _after_padding(reader, position, end)
            continue
        entry, position = position + header, position + header + body
        if header < _CONTAINER.size or position > end:
            raise Malformed("a fatbin runs past its section")
        while entry + _ENTRY.size <= position:
            kind, header, payload, sm, flags = _ENTRY.unpack(reader.read(entry, _ENTRY.size))
            if header < _ENTRY.size:
                raise Malformed("a fatbin entry is shorter than its header")
            if kind in _PREFIXES:
                suffix = "a" if flags & _THIS_SM_ONLY else "f" if flags & _THIS_FAMILY_ONLY else ""
                found.add(f"{_PREFIXES[kind]}_{sm}{suffix}")
            entry += header + payload
    return frozenset(found)


def _after_padding(reader: ByteReader, position: int, end: int) -> int:
    """Returns the position after the linker's zero padding or, if there is none, `end`."""
    chunk = reader.read(position, min(4096, end - position))
    zeros = len(chunk) - len(chunk.lstrip(b"\0"))
    return position + zeros if zeros else end


def runs_on(codes: Iterable[str], sm: int) -> bool:
    """Whether a GPU of compute capability `sm` can run any of `codes`."""
    for match in filter(None, map(_CODE.fullmatch, codes)):
        kind, built, suffix = match[1], int(match[2]), match[3]
        if suffix == "a":
            fits = built == sm
        elif suffix == "f" or kind == "sm":
            fits = built <= sm and built // 10 == sm // 10
        else:
            fits = built <= sm
        if fits:
            return True
    return False


def in_order(codes: Iterable[str]) -> list[str]:
    """Returns the names sorted: cubins before PTX, the oldest GPU first."""
    return sorted(set(codes), key=lambda code: (code[0] != "s", int(re.sub(r"\D", "", code)), code))
