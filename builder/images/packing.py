"""A layer's bytes: its tar headers, and compressing it into the cache. They are the same on every host."""

import hashlib
import struct
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import deflate
import zstandard
from isal import isal_zlib

from builder.engine.buildx import Compression
from builder.images import blob_cache
from builder.registry.manifest import Descriptor
from builder.spec.fields import Table

LAYER = "application/vnd.oci.image.layer.v1.tar"

# The host's zlib may be zlib-ng, and ISA-L's output depends on the CPU. libdeflate's is the same everywhere.
_GZIP_LEVEL = 1
_MEMBER_BYTES = 2**21
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"
_USTAR = struct.Struct("100s8s8s8s12s12s8sc100s8s80x155s12x")
VERSIONS = (deflate.__version__, zstandard.ZSTD_VERSION)


class StoredLayer(Table):
    blob: Descriptor
    diff_id: str


def tar_header(member: tarfile.TarInfo) -> bytes:
    """Returns the header of a member that root owns. tarfile is slow, so it writes only the unusual ones."""
    name = member.name + "/" * member.isdir()
    cut = name.find("/", len(name) - 101, -1) if len(name) > 100 else None
    plain = (name + member.linkname).isascii() and len(member.linkname) <= 100
    if not (plain and (cut is None or 0 < cut <= 155) and member.size < 8**11 and 0 <= member.mtime < 8**11):
        return member.tobuf(tarfile.PAX_FORMAT, "utf-8")
    folder, name = (name[:cut], name[cut + 1 :]) if cut else ("", name)
    numbers = b"%07o 0000000 0000000 %011o %011o" % (member.mode & 0o7777, member.size, int(member.mtime))
    link = member.linkname.encode()
    header = _USTAR.pack(
        name.encode(), *numbers.split(), b" " * 8, member.type, link, b"ustar\00000", folder.encode()
    )
    checksum = isal_zlib.adler32(header, 0) & 0xFFFF  # Its low half is the sum of the bytes.
    return b"%s%06o\0%s" % (header[:148], checksum, header[155:])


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
