"""A zip archive, read at offsets so that it can lie on a server.

One target's wheels list some 70,000 members, and zipfile takes five times as long over them as this does.
It still checks each member's size and CRC-32. ISA-L inflates, at two to three times zlib's speed.
"""

import struct
from copy import copy
from typing import IO, cast
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipExtFile, ZipInfo

import msgspec
from isal import igzip_lib
from msgspec.structs import replace

from builder.binary.reader import ByteReader, Malformed

_END = struct.Struct("<4s8xII2x")  # The directory's size and offset.
_END_64 = struct.Struct("<4s36xQQ4s16x")  # The same, and the signature of the locator that follows.
_ENTRY = struct.Struct("<I4xHH4xIIIHHH8xI")
_ENTRY_SIGNATURE = 0x02014B50
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAX_COMMENT_BYTES = 2**16 - 1
_IN_ZIP64_FIELD = 2**32 - 1
_ENCRYPTED, _UTF8 = 0x41, 0x800

# A request costs about as much as half a megabyte does, so a member is read in few and growing steps.
_FIRST_STEP, _LATER_STEP = 384 * 2**10, 3 * 2**19
_HEADER_ALLOWANCE = 2**10


class Member(msgspec.Struct, frozen=True, gc=False, array_like=True):
    filename: str
    crc: int
    file_size: int
    compress_size: int
    offset: int
    method: int
    flags: int


class Archive:
    """Damage raises BadZipFile, or what zipfile raises for a member that does not decompress."""

    def __init__(self, reader: ByteReader, verified: bool = True) -> None:
        """`verified` says whether its bytes are known to have the hash that they should have."""
        self._reader, self.size, self.verified = reader, reader.size, verified
        try:
            self.members = _members(*_directory(reader))
            """Its files, without its folders."""
        except (Malformed, struct.error, UnicodeDecodeError) as error:
            raise BadZipFile(f"its directory cannot be read: {error}") from None

    def open(self, member: Member) -> IO[bytes]:
        if member.flags & _ENCRYPTED:
            raise BadZipFile(f"its member {member.filename} is encrypted")
        info = ZipInfo(member.filename)
        info.CRC, info.compress_type = member.crc, member.method
        info.file_size, info.compress_size = member.file_size, member.compress_size
        source = _CompressedBytes(self._reader, member)
        if member.method != ZIP_DEFLATED:
            return cast(IO[bytes], ZipExtFile(source, "r", info))
        info.compress_type, info.compress_size = ZIP_STORED, member.file_size
        return cast(IO[bytes], ZipExtFile(_InflatedBytes(source, member), "r", info))

    def read(self, member: Member) -> bytes:
        with self.open(member) as stream:
            return stream.read(member.file_size + 1)

    def read_all(self, members: list[Member]) -> dict[str, bytes]:
        """Returns the members by name. Those that lie close together are fetched in one request."""
        runs: list[list[Member]] = []
        for member in sorted(members, key=lambda each: each.offset):
            if not runs or member.offset > _end_of(runs[-1][-1]) + _FIRST_STEP:
                runs.append([])
            runs[-1].append(member)
        found: dict[str, bytes] = {}
        for run in runs:
            start, near = run[0].offset, copy(self)
            data = self._reader.pread(min(self.size, _end_of(run[-1])) - start, start)
            near._reader = ByteReader.of(data)
            found |= {each.filename: near.read(replace(each, offset=each.offset - start)) for each in run}
        return found


def _end_of(member: Member) -> int:
    return member.offset + _HEADER_ALLOWANCE + member.compress_size


def _directory(reader: ByteReader) -> tuple[bytes, int]:
    """Returns the central directory, and the length of whatever precedes the archive in its file."""
    start = max(0, reader.size - _END_64.size - _END.size - _MAX_COMMENT_BYTES)
    tail = reader.read(start, reader.size - start)
    end = tail.rfind(b"PK\5\6", 0, max(0, len(tail) - _END.size + 4))
    if end < 0:
        raise BadZipFile("it is not a zip file")
    _, size, offset = _END.unpack_from(tail, end)
    if end >= _END_64.size:
        signature, size_64, offset_64, locator = _END_64.unpack_from(tail, end - _END_64.size)
        if (signature, locator) == (b"PK\6\6", b"PK\6\7"):
            end, size, offset = end - _END_64.size, size_64, offset_64
    position = start + end - size
    if position < offset:
        raise Malformed("it lies outside the file")
    return reader.read(position, size), position - offset


def _members(directory: bytes, prefix: int) -> list[Member]:
    members, position = [], 0
    while position < len(directory):
        signature, flags, method, crc, packed, size, name_size, extra_size, comment_size, offset = (
            _ENTRY.unpack_from(directory, position)
        )
        if signature != _ENTRY_SIGNATURE:
            raise Malformed("an entry has no signature")
        extra = position + _ENTRY.size + name_size
        encoded = directory[position + _ENTRY.size : extra]
        name = encoded.decode() if encoded.isascii() or flags & _UTF8 else encoded.decode("cp437")
        if _IN_ZIP64_FIELD in (size, packed, offset):
            size, packed, offset = _widened(directory[extra : extra + extra_size], size, packed, offset)
        if name[-1:] != "/":
            members.append(Member(name, crc, size, packed, offset + prefix, method, flags))
        position = extra + extra_size + comment_size
    return members


def _widened(extra: bytes, *numbers: int) -> list[int]:
    """Returns the numbers, with those that did not fit in 32 bits taken from the ZIP64 field."""
    while True:
        kind, size = struct.unpack_from("<HH", extra)
        if kind == 1:
            wide = list(struct.unpack_from(f"<{numbers.count(_IN_ZIP64_FIELD)}Q", extra[4 : 4 + size]))
            return [wide.pop(0) if number == _IN_ZIP64_FIELD else number for number in numbers]
        extra = extra[4 + size :]


class _CompressedBytes:
    """One member's bytes as they lie in the archive. It reads ahead, but not far beyond the member."""

    def __init__(self, reader: ByteReader, member: Member) -> None:
        self._reader, self._position, self._end = reader, member.offset, _end_of(member)
        self._step = _FIRST_STEP
        self._ahead = memoryview(b"")
        header = self.read(_LOCAL_HEADER.size)
        if len(header) < _LOCAL_HEADER.size or not header.startswith(b"PK\3\4"):
            raise BadZipFile(f"its member {member.filename} is not where the directory says")
        _, name_size, extra_size = _LOCAL_HEADER.unpack(header)
        name = member.filename.encode("utf-8" if member.flags & _UTF8 else "cp437")
        if self.read(name_size + extra_size)[:name_size] != name:
            raise BadZipFile(f"its member {member.filename} has another name in its header")
        self._end = member.offset + _LOCAL_HEADER.size + name_size + extra_size + member.compress_size

    def read(self, size: int) -> bytes:
        data, self._ahead = bytes(self._ahead[:size]), self._ahead[size:]
        if missing := size - len(data):
            wanted = max(missing, min(self._step, self._end - self._position))
            length = min(wanted, self._reader.size - self._position)
            fetched = memoryview(self._reader.pread(length, self._position) if length > 0 else b"")
            self._position, self._step = self._position + len(fetched), _LATER_STEP
            data, self._ahead = data + fetched[:missing], fetched[missing:]
        return data


class _InflatedBytes:
    def __init__(self, source: _CompressedBytes, member: Member) -> None:
        self._source = source
        self._left = member.compress_size
        self._inflater = igzip_lib.IgzipDecompressor()

    def read(self, size: int) -> bytes:
        """Returns up to `size` bytes, and none only at the end."""
        while not self._inflater.eof:
            hungry = self._inflater.needs_input
            packed = self._source.read(min(size, self._left)) if hungry else b""
            self._left -= len(packed)
            try:
                data: bytes = self._inflater.decompress(packed, size)
            except igzip_lib.IsalError as error:  # type: ignore[misc]  # Its stub is wrong.
                raise BadZipFile(f"a member does not inflate: {error}") from None
            if data or (hungry and not packed):
                return data
        return b""
