"""Reading /etc/ld.so.cache."""

import struct

_MAGIC = b"glibc-ld.so.cache1.1"
_HEADER = struct.Struct("<20xI24x")  # number of entries
_ENTRY = struct.Struct("<4xII4xQ")  # name, path, hardware capabilities


def read_ld_cache(data: bytes) -> dict[str, list[str]]:
    """Each soname's paths, in the loader's order. Like the loader, this ignores a cache it cannot read."""
    # Before glibc 2.32, a table in an older format came first.
    data = data[data.find(_MAGIC) :] if _MAGIC in data else b""
    if len(data) < _HEADER.size:
        return {}
    end = _HEADER.size + _HEADER.unpack_from(data)[0] * _ENTRY.size
    if end > len(data):
        return {}

    def text(offset: int) -> str:
        return data[offset : offset + 4096].partition(b"\0")[0].decode(errors="replace")

    paths: dict[str, list[str]] = {}
    for name, path, capabilities in _ENTRY.iter_unpack(data[_HEADER.size : end]):
        if not capabilities:  # A variant for some CPUs always has a plain twin.
            paths.setdefault(text(name), []).append(text(path))
    return paths
