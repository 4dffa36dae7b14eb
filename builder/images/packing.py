"""Compressing a layer's tar into the blob cache. The same tar gives the same bytes on every host."""

import hashlib
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import deflate
import zstandard

from builder.engine.buildx import Compression
from builder.images import blob_cache
from builder.registry.manifest import Descriptor
from builder.spec.fields import Table

LAYER = "application/vnd.oci.image.layer.v1.tar"

# The host's zlib may be zlib-ng, and ISA-L's output depends on the CPU. libdeflate's is the same everywhere.
_GZIP_LEVEL = 1
_MEMBER_BYTES = 2**21
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"
VERSIONS = (deflate.__version__, zstandard.ZSTD_VERSION)


class StoredLayer(Table):
    blob: Descriptor
    diff_id: str


class Packer:
    """gzip members may follow each other, so deflated data goes into a gzip layer as it is."""

    def __init__(self, file: BinaryIO, compression: Compression) -> None:
        self._file, self.compression = file, compression
        self._zstd = zstandard.ZstdCompressor().compressobj() if compression == "zstd" else None
        self._pending = bytearray()
        self._plain, self._packed = hashlib.sha256(), hashlib.sha256()
        self.layer: StoredLayer
        """Set once the stream has ended."""

    def write(self, data: bytes | memoryview) -> None:
        self._pending += data
        while len(self._pending) >= _MEMBER_BYTES:
            self._compress(_MEMBER_BYTES)

    def splice(
        self, inflate: Callable[[Callable[[bytes], None]], Iterable[bytes]], crc: int
    ) -> Iterator[bytes]:
        """Adds a deflate stream, and yields its content. `inflate` yields that and passes the stream on."""
        self._compress(len(self._pending))
        self._store(_GZIP_HEADER)
        size = 0
        for piece in inflate(self._store):
            self._plain.update(piece)
            size += len(piece)
            yield piece
        self._store(struct.pack("<II", crc, size % 2**32))

    def end(self) -> None:
        self._compress(len(self._pending))
        if self._zstd:
            self._store(self._zstd.flush())
        digest, size = f"sha256:{self._packed.hexdigest()}", self._file.tell()
        blob = Descriptor(media_type=f"{LAYER}+{self.compression}", digest=digest, size=size)
        self.layer = StoredLayer(blob=blob, diff_id=f"sha256:{self._plain.hexdigest()}")

    def _compress(self, size: int) -> None:
        if data := bytes(self._pending[:size]):
            del self._pending[:size]
            self._plain.update(data)
            self._store(self._zstd.compress(data) if self._zstd else deflate.gzip_compress(data, _GZIP_LEVEL))

    def _store(self, data: bytes | bytearray) -> None:
        self._packed.update(data)
        self._file.write(data)


@contextmanager
def packing(compression: Compression) -> Iterator[Packer]:
    """Yields a Packer. After the block, its `layer` is in the cache."""
    with blob_cache.new_file() as draft:
        with draft.open("wb") as file:
            packer = Packer(file, compression)
            yield packer
            packer.end()
        blob_cache.keep(draft, packer.layer.blob.digest)
