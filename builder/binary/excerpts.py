"""Reads a large ELF file as it goes by, with no copy on disk.

Only the file's end says where its tables and its GPU code are. So the likely places are kept, and `read_elf`
gets either the file's true bytes or `NotKept`.
"""

import re
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from builder.binary.elf import Elf, landmarks, read_elf
from builder.binary.fatbin import START, read_fatbins
from builder.binary.reader import ByteReader, Malformed

_FATBIN = re.compile(re.escape(START))
_EDGE_SHARE, _MAX_EDGE = 10, 48 * 2**20
"""A linker puts the symbols at the start of a file, and patchelf moves them to its end."""
_NEAR = 2**16
_MAX_HEADERS = 2**14


class NotKept(Exception):
    """The file has an unusual layout, and must be read from a whole copy."""


def read_passing_elf(pieces: Iterable[memoryview], size: int) -> Elf | None:
    """Returns what `read_elf` would. Pieces may be left over."""
    excerpts = _Excerpts(pieces, size)
    excerpts.take()
    return read_elf(ByteReader(size, excerpts.pread))


class _Excerpts:
    def __init__(self, pieces: Iterable[memoryview], size: int) -> None:
        self._pieces, self._size = iter(pieces), size
        self._position = self._end = 0
        """How far the search for fatbins has come, and where the last piece ends."""
        edge = min(size // _EDGE_SHARE, _MAX_EDGE)
        self._wanted = [range(edge), range(size - edge, size)]
        self._kept: dict[int, memoryview] = {}
        self._recent: deque[tuple[int, memoryview]] = deque(maxlen=2)
        self._headers: dict[int, bytes] = {}

    def take(self) -> None:
        """Lets the file go by. Whatever starts like a fatbin is walked, which keeps its headers."""
        ahead = ByteReader(self._size, self._read_ahead)
        try:
            tables, data = landmarks(ahead)
        except Malformed:
            raise NotKept from None
        self._wanted += [range(offset - _NEAR, offset + _NEAR) for offset in tables]
        while self._position < self._end or self._advance():
            start, piece = self._recent[-1]
            searched = len(self._headers) < _MAX_HEADERS and _overlaps(data, start, self._end)
            found = searched and _FATBIN.search(piece, max(0, self._position - start))
            self._position = start + found.end() if found else self._end
            if found:
                with suppress(Malformed, NotKept):
                    read_fatbins(ahead, start + found.start(), self._size - start - found.start())

    def pread(self, length: int, offset: int) -> bytes:
        header = self._headers.get(offset, b"")
        return header[:length] if len(header) >= length else _cut(self._kept.items(), length, offset)

    def _read_ahead(self, length: int, offset: int) -> bytes:
        if len(self._headers) >= _MAX_HEADERS:
            raise NotKept
        while self._end < offset + length and self._advance():
            pass
        self._position = max(self._position, offset)
        self._headers[offset] = _cut(self._recent, length, offset)
        return self._headers[offset]

    def _advance(self) -> bool:
        if not (piece := next(self._pieces, None)):
            return False
        start, self._end = self._end, self._end + len(piece)
        self._recent.append((start, piece))
        if _overlaps(self._wanted, start, self._end):
            self._kept[start] = piece
        return True


def _overlaps(places: Iterable[range], start: int, end: int) -> bool:
    return any(each.start < end and start < each.stop for each in places)


def _cut(pieces: Iterable[tuple[int, memoryview]], length: int, offset: int) -> bytes:
    end = offset + length
    data = b"".join(piece[max(0, offset - start) : end - start] for start, piece in pieces if start < end)
    if len(data) < length:
        raise NotKept
    return data
