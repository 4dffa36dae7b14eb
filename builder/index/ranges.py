"""A wheel on an index, read by ranges. Each answer is read to its end, so its connection is used again."""

import hashlib
import re

import requests

from builder.binary.reader import ByteReader
from builder.index.listing import IndexFile
from builder.index.transport import BadResponse, IndexTransport

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)", re.IGNORECASE)
_WHOLE_BYTES = 640 * 2**10
_MIN_TAIL_BYTES, _MAX_TAIL_BYTES = 72 * 2**10, 2**19


class NoRanges(Exception):
    """The server ignores ranges, or does not tell a file's size."""


def remote_reader(transport: IndexTransport, file: IndexFile) -> tuple[ByteReader, bool]:
    """Returns a reader that has fetched the wheel's end, where its directory and its METADATA usually are.

    Also returns whether that was all of the wheel, in which case it has been checked against its hash.
    """
    url = file.url
    size = file.size if file.size and file.size > 0 else _size(transport, url)
    start = size - _tail_bytes(file, size)
    tail = _fetch(transport, url, start, size)  # Some CDNs refuse a range that counts from the end.
    verified = start == 0
    if verified and (found := hashlib.sha256(tail).hexdigest()) != file.sha256:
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

    return ByteReader(size, pread), verified


def _tail_bytes(file: IndexFile, size: int) -> int:
    """Returns how much to fetch first. A small wheel with libraries is taken whole, as they will be read."""
    if size <= _WHOLE_BYTES and not file.filename.endswith("-any.whl"):
        return size
    return min(size, _MIN_TAIL_BYTES + size // 36, _MAX_TAIL_BYTES)


def _size(transport: IndexTransport, url: str) -> int:
    with _request(transport, url, 0, 1) as response:
        _, total = _answered_range(response, 0, 1)
        response.raw.read(1)
    if total is None:
        raise NoRanges
    return total


def _fetch(transport: IndexTransport, url: str, start: int, end: int) -> bytes:
    """Returns the bytes from `start` to before `end`. A server may send less than was asked for at a time."""
    parts = []
    while start < end:
        with _request(transport, url, start, end) as response:
            length, _ = _answered_range(response, start, end)
            parts.append(response.raw.read(length))
        if len(parts[-1]) < length:
            raise EOFError
        start += length
    return b"".join(parts)


def _request(transport: IndexTransport, url: str, start: int, end: int) -> requests.Response:
    return transport.get(url, {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"})


def _answered_range(response: requests.Response, start: int, end: int) -> tuple[int, int | None]:
    """Returns how many of the wanted bytes the body starts with, and the file's size if it is told."""
    response.raise_for_status()
    if "Content-Range" not in response.headers:
        raise NoRanges
    match = _CONTENT_RANGE.fullmatch(response.headers["Content-Range"].strip())
    if not match or int(match[1]) != start or int(match[2]) < start:
        raise BadResponse("it answered with another range than the one asked for")
    return min(int(match[2]) + 1, end) - start, None if match[3] == "*" else int(match[3])
