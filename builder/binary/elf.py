"""What the loader and the GPU driver see in an ELF file.

Only the tables that matter are read, each in one piece: a stack has over a million dynamic symbols, and
parsing them as objects would take minutes.
"""

import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from builder.binary.compat import SECTION as COMPAT_SECTION
from builder.binary.compat import CompatNote, read_compat_note
from builder.binary.fatbin import read_fatbins
from builder.binary.reader import ByteReader, Malformed

MAGIC = b"\x7fELF"

_MACHINES = {3: "i386", 21: "ppc64le", 22: "s390x", 40: "arm", 62: "amd64", 183: "arm64", 243: "riscv64"}
_ET_EXEC, _ET_DYN = 2, 3
_PT_LOAD, _PT_DYNAMIC, _PT_INTERP = 1, 2, 3
_PF_X = 1
_DT_NEEDED, _DT_STRTAB, _DT_STRSZ, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 1, 5, 10, 14, 15, 29
_SHT_NOBITS, _SHT_DYNSYM = 8, 11
_SHT_VERDEF, _SHT_VERNEED, _SHT_VERSYM = 0x6FFFFFFD, 0x6FFFFFFE, 0x6FFFFFFF
_STB_LOCAL, _STB_GLOBAL = 0, 1
_VER_FLG_WEAK = 2

_MAX_NAME = 65536
_MAX_RECORDS = 65536
_MAX_SYMBOLS = 2_000_000

_HEADER = struct.Struct("<16xH14xQQ8xHxxHH")  # type, phoff, shoff, phnum, shnum, shstrndx
_SEGMENT = struct.Struct("<IIQQ8xQ16x")
_SECTION = struct.Struct("<II16xQQ24x")
_SYMBOL = struct.Struct("<IBxH16x")  # name, info, section


@dataclass(frozen=True, kw_only=True, slots=True)
class Elf:
    machine: str
    """amd64, arm64, or another CPU's name. For another CPU, no other field is filled in."""
    interpreter: str | None = None
    soname: str | None = None
    needed: tuple[str, ...] = ()
    rpath: tuple[str, ...] = ()
    runpath: tuple[str, ...] = ()
    versions_needed: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each library, the symbol versions that it must define."""
    versions: tuple[str, ...] = ()
    imports: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Undefined symbols that are not weak, by the library that their version names, or by ""."""
    exports: bytes | None = None
    """The fingerprint of each defined symbol, or None without a symbol table. A collision can hide a
    missing symbol, about once in 50,000, and can never invent one."""
    gpu_code: tuple[str, ...] = ()
    compat: CompatNote | None = None
    """The hosts that a libcuda says it supports."""
    damage: str | None = None
    """Why the file cannot be loaded at all."""

    def exported(self) -> frozenset[int]:
        return frozenset(memoryview(self.exports or b"").cast("I"))


def fingerprint(symbol: str) -> int:
    return zlib.crc32(symbol.encode())


class _Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    size: int


class _Section(NamedTuple):
    name: int
    type: int
    offset: int
    size: int


def read_elf(reader: ByteReader) -> Elf | None:
    """Returns the facts of a program or shared library, and None for other files. Damage raises nothing."""
    start = reader.read(0, min(reader.size, 20))
    if len(start) < 20 or not start.startswith(MAGIC):
        return None
    kind, number = struct.unpack_from(">HH" if start[5] == 2 else "<HH", start, 16)
    if kind not in (_ET_EXEC, _ET_DYN) or number not in _MACHINES:
        return None
    machine = _MACHINES[number]
    if machine not in ("amd64", "arm64"):
        return Elf(machine=machine)
    if start[4:6] != b"\2\1":
        return Elf(machine=f"{machine} (32-bit or big-endian)")
    try:
        return _read(reader, machine)
    except Malformed as error:
        return Elf(machine=machine, damage=str(error))
    except struct.error:
        return Elf(machine=machine, damage="one of its tables is cut short")


def read_needed(reader: ByteReader) -> tuple[str, ...]:
    """Returns only the libraries that a 64-bit file links, quickly. Other or damaged files link none."""
    try:
        if reader.read(0, 6) != MAGIC + b"\2\1":
            return ()
        segments = _segments(reader)
        table = next((reader.read(s.offset, s.size) for s in segments if s.type == _PT_DYNAMIC), b"")
        dynamic = list(_dynamic_entries(table))
        strings = _Strings(_string_table(reader, segments, dict(dynamic)))
        return tuple(strings.text(value) for tag, value in dynamic if tag == _DT_NEEDED)
    except (Malformed, struct.error):
        return ()


def landmarks(reader: ByteReader) -> tuple[tuple[int, int], list[range]]:
    """Returns where the section headers and the dynamic table start, and the places that may hold data."""
    _, _, shoff, _, _, _ = _HEADER.unpack(reader.read(0, _HEADER.size))
    segments = _segments(reader)
    # An older linker puts read-only data with the code, in the file's first segment.
    data = (s for s in segments if s.type == _PT_LOAD and not (s.flags & _PF_X and s.offset))
    dynamic = next((s.offset for s in segments if s.type == _PT_DYNAMIC), 0)
    return (shoff, dynamic), [range(s.offset, s.offset + s.size) for s in data]


def _segments(reader: ByteReader) -> list[_Segment]:
    _, phoff, _, phnum, _, _ = _HEADER.unpack(reader.read(0, _HEADER.size))
    return [_Segment(*row) for row in _SEGMENT.iter_unpack(reader.read(phoff, phnum * _SEGMENT.size))]


def _read(reader: ByteReader, machine: str) -> Elf:
    _, _, shoff, _, shnum, shstrndx = _HEADER.unpack(reader.read(0, _HEADER.size))
    segments = _segments(reader)
    if any(s.type == _PT_LOAD and s.size and s.offset + s.size > reader.size for s in segments):
        raise Malformed("it is cut short")
    # The loader never reads sections, so a file that has lost them still works.
    table = reader.read(shoff, shnum * _SECTION.size) if shoff + shnum * _SECTION.size <= reader.size else b""
    sections = [_Section(*row) for row in _SECTION.iter_unpack(table)]

    def segment(kind: int) -> bytes:
        return next((reader.read(s.offset, s.size) for s in segments if s.type == kind and s.size), b"")

    def section(kind: int) -> bytes:
        return next((reader.read(s.offset, s.size) for s in sections if s.type == kind), b"")

    dynamic = list(_dynamic_entries(segment(_PT_DYNAMIC)))
    strings = _Strings(_string_table(reader, segments, dict(dynamic)))

    def named(tag: int) -> tuple[str, ...]:
        return tuple(strings.text(value) for each, value in dynamic if each == tag)

    def folders(tag: int) -> tuple[str, ...]:
        return tuple(folder for text in named(tag) for folder in text.split(":"))

    versions_needed: dict[str, list[str]] = {}
    library_of: dict[int, str] = {}
    for library, version, index, weak in _needed_versions(section(_SHT_VERNEED), strings):
        library_of[index] = library
        if not weak:
            versions_needed.setdefault(library, []).append(version)
    symbols = section(_SHT_DYNSYM)
    imports, exports = _symbols(symbols, section(_SHT_VERSYM), library_of, strings)
    names = (
        reader.read(sections[shstrndx].offset, sections[shstrndx].size) if shstrndx < len(sections) else b""
    )

    def section_named(name: bytes) -> _Section | None:
        return next(
            (s for s in sections if s.type != _SHT_NOBITS and names.startswith(name + b"\0", s.name)), None
        )

    note = section_named(COMPAT_SECTION)
    return Elf(
        machine=machine,
        interpreter=segment(_PT_INTERP)[:_MAX_NAME].partition(b"\0")[0].decode(errors="replace") or None,
        soname=next(iter(named(_DT_SONAME)), None),
        needed=named(_DT_NEEDED),
        rpath=folders(_DT_RPATH),
        runpath=folders(_DT_RUNPATH),
        versions_needed={library: tuple(names) for library, names in versions_needed.items()},
        versions=tuple(_defined_versions(section(_SHT_VERDEF), strings)),
        imports=imports,
        exports=exports if symbols else None,
        gpu_code=_gpu_code(reader, section_named(b".nv_fatbin")),
        compat=read_compat_note(reader.read(note.offset, note.size)) if note else None,
    )


class _Strings:
    """A string table. Names may overlap, so their total length is capped."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._budget = 16 * len(data) + _MAX_NAME

    def raw(self, offset: int) -> bytes:
        end = self._data.find(0, offset, offset + _MAX_NAME) if offset < len(self._data) else -1
        self._budget -= end - offset
        if end < 0 or self._budget < 0:
            raise Malformed("its names do not fit its string table")
        return self._data[offset:end]

    def text(self, offset: int) -> str:
        return self.raw(offset).decode(errors="replace")


def _dynamic_entries(data: bytes) -> Iterator[tuple[int, int]]:
    for tag, value in struct.iter_unpack("<QQ", data[: min(len(data) // 16, _MAX_RECORDS) * 16]):
        if tag == 0:
            return
        yield tag, value


def _string_table(reader: ByteReader, segments: list[_Segment], dynamic: dict[int, int]) -> bytes:
    if _DT_STRTAB not in dynamic:
        return b""
    address = dynamic[_DT_STRTAB]
    for each in segments:
        if each.type == _PT_LOAD and each.address <= address < each.address + each.size:
            return reader.read(each.offset + address - each.address, dynamic.get(_DT_STRSZ, 0))
    raise Malformed("its string table is in no segment")


def _chain(data: bytes, position: int, layout: str) -> Iterator[tuple[int, ...]]:
    """Yields the position and the fields of each record in a linked list. The last field is the link."""
    while data:
        *fields, distance = struct.unpack_from(layout, data, position)
        yield position, *fields
        if not distance:
            return
        position += distance


def _needed_versions(data: bytes, strings: _Strings) -> Iterator[tuple[str, str, int, bool]]:
    count = 0
    for position, library, first in _chain(data, 0, "<4xIII"):
        name = strings.text(library)
        for _, flags, index, version in _chain(data, position + first, "<4xHHII"):
            if (count := count + 1) > _MAX_RECORDS:
                raise Malformed("it needs too many symbol versions")
            yield name, strings.text(version), index, bool(flags & _VER_FLG_WEAK)


def _defined_versions(data: bytes, strings: _Strings) -> Iterator[str]:
    for position, first in _chain(data[: 64 * _MAX_RECORDS], 0, "<12xII"):
        yield strings.text(struct.unpack_from("<I", data, position + first)[0])


def _symbols(
    table: bytes, versym: bytes, library_of: dict[int, str], strings: _Strings
) -> tuple[dict[str, tuple[str, ...]], bytes]:
    if len(table) > _MAX_SYMBOLS * _SYMBOL.size:
        raise Malformed(f"it has more than {_MAX_SYMBOLS:,} dynamic symbols")
    imports: dict[str, list[str]] = {}
    exports = set()
    for number, (name, info, section) in enumerate(_SYMBOL.iter_unpack(table)):
        if section:
            if info >> 4 != _STB_LOCAL:
                exports.add(zlib.crc32(strings.raw(name)))
        elif name and info >> 4 == _STB_GLOBAL:
            index = int.from_bytes(versym[2 * number : 2 * number + 2], "little") & 0x7FFF
            imports.setdefault(library_of.get(index, ""), []).append(strings.text(name))
    packed = struct.pack(f"={len(exports)}I", *sorted(exports))
    return {library: tuple(names) for library, names in imports.items()}, packed


def _gpu_code(reader: ByteReader, section: _Section | None) -> tuple[str, ...]:
    try:
        return tuple(sorted(read_fatbins(reader, section.offset, section.size))) if section else ()
    except Malformed:
        return ()  # A layout that this reader does not know is no fault of the file.
