"""Installing a wheel without unpacking it: pypa's installer says where each member goes."""

import io
import os
import posixpath
import stat
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import deflate
import installer
from installer.destinations import WheelDestination
from installer.records import RecordEntry, parse_record_file
from installer.sources import WheelContentElement, WheelFile
from installer.utils import Scheme, fix_shebang
from isal import igzip_lib

from builder.errors import BadInput
from builder.images.stream import CHUNK, MAX_RATIO, MIN_UNPACK_LIMIT
from builder.layers.finish import Site, launchers

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_UTF8 = 0x800
_WHITEOUT = ".wh."


@dataclass(frozen=True)
class Member:
    """One file, still in its wheel. Reading it checks its size and its CRC."""

    archive: zipfile.ZipFile
    info: zipfile.ZipInfo

    @property
    def is_deflated(self) -> bool:
        return self.info.compress_type == zipfile.ZIP_DEFLATED

    def read(self) -> bytes:
        return b"".join(self.pieces())

    def pieces(self, on_deflated: Callable[[bytes], None] = lambda _: None) -> Iterator[bytes]:
        """Yields the content. `on_deflated` gets the deflate stream, which must end where the zip says."""
        size = crc = 0
        with _refusing(str(self.archive.filename)):
            for piece in self._inflated(on_deflated) if self.is_deflated else self._unpacked():
                size, crc = size + len(piece), deflate.crc32(piece, crc)
                if size > self.info.file_size:
                    break
                yield piece
            if (size, crc) != (self.info.file_size, self.info.CRC):
                raise ValueError(f"{self.info.filename} does not have the size and CRC that it states")

    def _unpacked(self) -> Iterator[bytes]:
        if self.info.compress_type == zipfile.ZIP_STORED and self.info.compress_size != self.info.file_size:
            raise ValueError(f"{self.info.filename} states two sizes")
        with self.archive.open(self.info) as stream:
            yield from iter(lambda: stream.read(CHUNK), b"")

    def _inflated(self, on_deflated: Callable[[bytes], None]) -> Iterator[bytes]:
        info, file = self.info, cast(BinaryIO, self.archive.fp).fileno()
        name = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8 else "cp437")
        header = os.pread(file, _LOCAL_HEADER.size + len(name), info.header_offset)
        signature, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
        if (signature, name_size, header[_LOCAL_HEADER.size :]) != (b"PK\3\4", len(name), name):
            raise ValueError(f"{info.filename} is not where the zip's directory says")
        position = info.header_offset + len(header) + extra_size
        end, inflater = position + info.compress_size, igzip_lib.IgzipDecompressor()
        while not inflater.eof:
            packed = b""
            if inflater.needs_input:
                packed = os.pread(file, min(CHUNK // 4, end - position), position)
                position += len(packed)
                on_deflated(packed)
            hungry = inflater.needs_input and not packed
            if piece := inflater.decompress(packed, min(CHUNK, info.file_size + 1)):
                yield piece
            elif hungry:
                break
        if not inflater.eof or inflater.unused_data or position != end:
            raise ValueError(f"the data of {info.filename} does not end where the zip's directory says")


@dataclass(frozen=True)
class File:
    content: Member | bytes
    executable: bool = False

    def read(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else self.content.read()

    def pieces(self) -> Iterable[bytes]:
        return [self.content] if isinstance(self.content, bytes) else self.content.pieces()

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.info.file_size


@dataclass(frozen=True)
class Installed:
    """A wheel's files, by their paths in the image."""

    files: dict[str, File]
    record: str
    """The path of its RECORD, which is not among `files`."""
    rows: dict[str, list[str]]
    """Each file's hash and size, as the wheel states them."""


def open_wheel(path: Path) -> zipfile.ZipFile:
    """Returns the archive, unless a name leaves its folder or repeats, or it would unpack to too much."""
    with _refusing(str(path)):
        archive = zipfile.ZipFile(path)
        seen = set()
        for info in archive.infolist():
            name = _checked(info.orig_filename)
            if name in seen and not info.is_dir():
                raise ValueError(f"it holds {name} twice")
            seen.add(name)
        if sum(i.file_size for i in archive.infolist()) > max(
            MIN_UNPACK_LIMIT, MAX_RATIO * path.stat().st_size
        ):
            raise ValueError(f"it unpacks to more than {MAX_RATIO} times its size")
        return archive


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    with _refusing(str(archive.filename)):
        return Member(archive, archive.getinfo(name)).read()


def install(archive: zipfile.ZipFile, site: Site) -> Installed:
    with _refusing(str(archive.filename)):
        source = _Source(archive)
        destination = _Destination(site, source.dist_info_dir.rsplit("-", 2)[0])
        installer.install(source, destination, {})
    record = f"{site.site_packages}/{source.dist_info_dir}/RECORD"
    rows = {path: source.stated.get(_name(file), ["", ""]) for path, file in destination.files.items()}
    return Installed(destination.files, record, rows | {record: ["", ""]})


def _name(file: File) -> str:
    return "" if isinstance(file.content, bytes) else file.content.info.filename


class _Source(WheelFile):
    """Hands installer each Member in place of a stream, so that nothing is inflated yet."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        super().__init__(archive)
        rows = parse_record_file(self.read_dist_info("RECORD").splitlines())
        self.stated = {path: rest for path, *rest in rows}

    @property
    def data_dir(self) -> str:
        """Many wheels spell the name in their folders differently from the name of their file."""
        return self.dist_info_dir.removesuffix(".dist-info") + ".data"

    def get_contents(self) -> Iterator[WheelContentElement]:
        for info in self._zipfile.infolist():
            if not info.is_dir() and "__pycache__" not in info.filename.split("/"):
                mode = info.external_attr >> 16
                executable = bool(mode & 0o111) and not stat.S_ISLNK(mode)
                yield (info.filename, "", ""), cast(BinaryIO, Member(self._zipfile, info)), executable


class _Destination(WheelDestination):
    def __init__(self, site: Site, distribution: str) -> None:
        python = site.site_packages.split("/")[-2]
        self._site = site
        self._folders = {
            "purelib": site.site_packages,
            "platlib": site.site_packages,
            "scripts": f"{site.venv}/bin",
            "headers": f"{site.venv}/include/site/{python}/{distribution.lower().replace('_', '-')}",
            "data": site.venv,
        }
        self.files: dict[str, File] = {}

    def write_script(self, name: str, module: str, attr: str, section: str) -> RecordEntry:
        for path, script in launchers(self._site, _checked(name), module, attr).items():
            self.files[path] = File(script, True)
        return RecordEntry(name, None, None)

    def write_file(self, scheme: Scheme, path: Any, stream: BinaryIO, is_executable: bool) -> RecordEntry:
        content: Member | bytes = cast(Member, stream)
        place = f"{self._folders[scheme]}/{posixpath.normpath(path)}"
        if scheme == "scripts" and isinstance(content, Member):
            with fix_shebang(io.BytesIO(content.read()), self._site.python) as script:
                content, is_executable = script.read(), True
        elif place in self.files:
            raise ValueError(f"two of its files are installed as {place}")
        self.files[place] = File(content, is_executable)
        return RecordEntry(path, None, None)

    def finalize_installation(self, scheme: Scheme, record_file_path: str, records: Iterable[Any]) -> None:
        """RECORD is written with the layer, when the hashes are known."""


def _checked(name: str) -> str:
    parts = name.split("/")
    if name.startswith("/") or ".." in parts or "\0" in name or posixpath.normpath(name) == ".":
        raise ValueError(f"its path {name[:200]!r} leaves the folder that it is installed in")
    if _WHITEOUT in name and any(part.startswith(_WHITEOUT) for part in parts):
        raise ValueError(f"its path {name[:200]!r} would remove a file of the image")
    return posixpath.normpath(name)


@contextmanager
def _refusing(wheel: str) -> Iterator[None]:
    """zipfile, ISA-L and installer each have many errors for a broken wheel, assertions among them."""
    try:
        yield
    except (BadInput, OSError):
        raise
    except Exception as error:
        cause = error.args[-1] if error.args else "its entry points cannot be read"
        raise BadInput(f"{Path(wheel).name} is not a valid wheel: {cause}") from None
