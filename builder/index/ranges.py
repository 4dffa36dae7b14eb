"""A wheel on an index, read by ranges. Each answer is read to its end, so its connection is used again."""

import hashlib
import re

from builder.binary.reader import ByteReader
from builder.index.archive import Archive
from builder.index.listing import IndexFile
from builder.index.transport import BadResponse, IndexTransport

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)", re.IGNORECASE)
_WHOLE_BYTES = 640 * 2**10
_MIN_TAIL_BYTES, _MAX_TAIL_BYTES = 72 * 2**10, 2**19


class NoRanges(Exception):
    """The server ignores ranges, or does not tell a file's size."""


def remote_archive(transport: IndexTransport, file: IndexFile) -> Archive:
    """Fetches the wheel's end, where its directory and its METADATA usually are.

    If that is all of the wheel, it is checked against its hash.
    """
    url = file.url
    size = file.size if file.size and file.size > 0 else _ask(transport, url, 0, 1)[1]
    if size is None:
        raise NoRanges
    # A small wheel with libraries is taken whole, as they will be read.
    whole = size <= _WHOLE_BYTES and not file.filename.endswith("-any.whl")
    start = 0 if whole else size - min(size, _MIN_TAIL_BYTES + size // 36, _MAX_TAIL_BYTES)
    tail = _fetch(transport, url, start, size)  # Some CDNs refuse a range that counts from the end.
    if start == 0 and (found := hashlib.sha256(tail).hexdigest()) != file.sha256:
        raise BadResponse(f"its sha256 is {found}, and should be {file.sha256}")

    def pread(length: int, offset: int) -> bytes:
        nonlocal start, tail
        end = offset + length
        if end <= start:
            return _fetch(transport, url, offset, end)
        if offset < start:
            # A long directory. METADATA lies before RECORD, which is about half as long as the directory.
            earlier = max(0, offset - min(length, _MAX_TAIL_BYTES))
            start, tail = earlier, _fetch(transport, url, earlier, start) + tail
        return tail[offset - start : end - start]

    return Archive(ByteReader(size, pread), verified=start == 0)


def _fetch(transport: IndexTransport, url: str, start: int, end: int) -> bytes:
    """Returns the bytes from `start` to before `end`. A server may send less than was asked for at a time."""
    parts = []
    while start < end:
        parts.append(_ask(transport, url, start, end)[0])
        start += len(parts[-1])
    return b"".join(parts)


def _ask(transport: IndexTransport, url: str, start: int, end: int) -> tuple[bytes, int | None]:
    """Returns as many of the wanted bytes as one answer has, and the file's size if that is told."""
    with transport.get(url, {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}) as response:
        response.raise_for_status()
        if "Content-Range" not in response.headers:
            raise NoRanges
        match = _CONTENT_RANGE.fullmatch(response.headers["Content-Range"].strip())
        if not match or int(match[1]) != start or int(match[2]) < start:
            raise BadResponse("it answered with another range than the one asked for")
        length = min(int(match[2]) + 1, end) - start
        if len(data := response.raw.read(length)) < length:
            raise EOFError
    return data, None if match[3] == "*" else int(match[3])
