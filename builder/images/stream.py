"""Archives as streams: read front to back, compressed or not, in bounded memory."""

import contextlib
import functools
import gzip
import hashlib
import lzma
import tarfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, cast

import zstandard
from isal import igzip, isal_zlib

from builder.errors import BadInput

CHUNK = 2**21
_CHUNKS_AHEAD = 8
MAX_RATIO = 200
MIN_UNPACK_LIMIT = 2**30
"""An archive may unpack to this much, or to MAX_RATIO times its size. A GPU image packs about 3 to 1."""
_MAX_HEADER_BYTES = 64 * 2**20
_MAX_PATH = 4096

_UNPACKERS = {
    b"\x1f\x8b": igzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda raw: zstandard.ZstdDecompressor().stream_reader(
        raw, CHUNK, read_across_frames=True
    ),
}
_DAMAGE: tuple[Any, ...] = (
    tarfile.TarError,
    EOFError,
    gzip.BadGzipFile,
    isal_zlib.error,
    lzma.LZMAError,
    zstandard.ZstdError,
)


class ForwardStream:
    """A read-only file over chunks, for tarfile and the decompressors. It seeks forward only."""

    def __init__(self, chunks: Iterable[bytes], name: str) -> None:
        self.name = name
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")
        self._position = 0

    @classmethod
    def of(cls, file: IO[bytes], name: str) -> "ForwardStream":
        return cls(iter(functools.partial(file.read, CHUNK), b""), name)

    def pieces(self, size: int) -> Iterator[memoryview]:
        """Yields the next `size` bytes, or as many as there are, without a copy."""
        while size > 0:
            self._rest = self._rest or memoryview(next(self._chunks, b""))
            piece, self._rest = self._rest[:size], self._rest[size:]
            if not piece:
                return
            size -= len(piece)
            self._position += len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        if size > _MAX_HEADER_BYTES:
            raise tarfile.ReadError(f"it has a header of more than {_MAX_HEADER_BYTES // 2**20} MiB")
        return b"".join(self.pieces(size))

    def readinto(self, buffer: memoryview) -> int:
        piece = next(self.pieces(len(buffer)), b"")
        buffer[: len(piece)] = piece
        return len(piece)

    def peek(self, size: int) -> bytes:
        while len(self._rest) < size and (more := next(self._chunks, None)):
            self._rest = memoryview(bytes(self._rest) + more)
        return bytes(self._rest[:size])

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("its members overlap")
        for _ in self.pieces(position - self._position):
            pass

    def drain(self) -> None:
        self.seek(2**63)

    def substream(self, size: int, name: str) -> "ForwardStream":
        """Returns the next `size` bytes, as a stream of their own."""
        return ForwardStream(cast(Iterator[bytes], self.pieces(size)), name)

    def checked(self, digest: str) -> "ForwardStream":
        """Returns a stream of the same bytes, which raises at their end unless they have this digest."""

        def chunks() -> Iterator[Any]:
            checksum = hashlib.sha256()
            for piece in self.pieces(2**63):
                checksum.update(piece)
                yield piece
            if f"sha256:{checksum.hexdigest()}" != digest:
                raise BadInput(f"{self.name} is damaged: its bytes do not match its digest")

        return ForwardStream(chunks(), self.name)


def is_compressed(start: bytes) -> bool:
    return start.startswith(tuple(_UNPACKERS))


def is_tar(start: bytes) -> bool:
    """Returns whether a file starts like a tar. An empty one is all zeros."""
    return start[257:262] == b"ustar" or start[:512] == bytes(512)


def unpacked(packed: ForwardStream) -> ForwardStream:
    start = packed.peek(8)
    unpack: Any = next((opener for magic, opener in _UNPACKERS.items() if start.startswith(magic)), None)
    return ForwardStream(_unpack(unpack(packed), packed), packed.name) if unpack else packed


def _unpack(reader: IO[bytes], packed: ForwardStream) -> Iterator[bytes]:
    total = 0
    for chunk in read_ahead(reader.read):
        total += len(chunk)
        if total > max(MIN_UNPACK_LIMIT, MAX_RATIO * packed.tell()):
            raise BadInput(
                f"{packed.name} unpacks to more than {MAX_RATIO} times its size, "
                "and is refused as a decompression bomb"
            )
        yield chunk


def read_ahead(read: Callable[[int], bytes]) -> Generator[bytes, None, None]:
    """Yields chunks while another thread reads the next few."""
    pool = ThreadPoolExecutor(1)
    try:
        pending = deque(pool.submit(read, CHUNK) for _ in range(_CHUNKS_AHEAD))
        while chunk := pending.popleft().result():
            pending.append(pool.submit(read, CHUNK))
            yield chunk
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Gives one clear error for the many ways in which an archive can be broken."""
    try:
        yield
    except (*_DAMAGE, RecursionError, ValueError) as error:
        raise BadInput(f"{name} is damaged or cut short: {error}") from None


def members(stream: ForwardStream) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Yields each member with its absolute path, with `stream` at the member's first byte."""
    if stream.peek(1):
        with tarfile.open(fileobj=cast(Any, stream), mode="r:", errors="backslashreplace") as archive:
            while member := archive.next():
                cast(Any, archive).members.clear()
                yield member_path(member.name, stream.name), member
    stream.drain()


def member_path(name: str, archive: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise BadInput(f"{archive} holds the path {name[:200]!r}, which climbs out of its folder with `..`")
    if len(name) > _MAX_PATH:
        raise BadInput(f"{archive} holds a path of more than {_MAX_PATH} characters")
    return "/" + "/".join(parts)
