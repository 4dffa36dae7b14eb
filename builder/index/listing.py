"""The files that an index or a folder offers, and what their names say."""

import logging
import os
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Annotated, TypeVar
from urllib.parse import urljoin

import msgspec
from packaging.utils import canonicalize_name
from packaging.version import Version

from builder.address import quotable_folder
from builder.cache import Cache, key_of
from builder.errors import BadInput, NetworkError
from builder.files import sha256_of
from builder.index.settings import index_cache_dir
from builder.spec.environment import parsed

log = logging.getLogger(__name__)

T = TypeVar("T")

_SHA256 = re.compile(r"[0-9a-f]{64}")
_WHEEL = re.compile(r"([A-Za-z0-9][\w.]*)-([\w.+!]+)(?:-\d[\w.]*)?-([\w.]+-[\w.]+-[\w.]+)\.whl", re.ASCII)
_SDIST = re.compile(r"([A-Za-z0-9][\w.-]*)-([\w.+!]+?)\.(?:tar\.gz|zip)", re.ASCII)

_HASHES = Cache("file-hashes", str, root=index_cache_dir)
_HASHED_EACH_TIME_BYTES = 2**20


class PackedCache(Cache[T]):
    """Stores msgspec's structs as msgpack."""

    def encode(self, value: T) -> bytes:
        return msgspec.msgpack.encode(value)

    def decode(self, data: bytes) -> T:
        try:
            return msgspec.msgpack.decode(data, type=self.model)
        except msgspec.DecodeError as error:
            raise ValueError(error) from None


class Hashes(msgspec.Struct, frozen=True, gc=False):
    sha256: str = ""


class PageEntry(msgspec.Struct, frozen=True, gc=False, rename="kebab"):
    """A file, as the JSON form of the simple API describes it."""

    filename: str
    url: str = ""
    hashes: Hashes = Hashes()
    # Pages are cached as msgpack, whose integers have 64 bits.
    size: Annotated[int, msgspec.Meta(ge=-1, le=2**63 - 1)] | None = None
    yanked: bool | str | None = False
    requires_python: str | None = None
    upload_time: str | None = None


@dataclass(frozen=True, slots=True)
class IndexFile:
    """A wheel or an sdist."""

    index: str
    name: str
    version: Version
    tags: str | None
    """A wheel's tags as its file name gives them. None for an sdist."""
    location: str | Path
    """The page that lists it, or its path."""
    entry: PageEntry

    @property
    def filename(self) -> str:
        return self.entry.filename

    @property
    def url(self) -> str:
        if isinstance(self.location, Path):
            return self.location.absolute().as_uri()
        try:
            return urljoin(self.location, self.entry.url).partition("#")[0]
        except ValueError:
            raise NetworkError(f"the index {self.index} gives {self.filename} no valid URL") from None

    @property
    def sha256(self) -> str | None:
        """The hash that the index lists, if any."""
        digest = self.entry.hashes.sha256.lower()
        return digest if _SHA256.fullmatch(digest) else None

    @property
    def size(self) -> int | None:
        return self.entry.size

    @property
    def yanked(self) -> bool:
        return bool(self.entry.yanked)

    @property
    def requires_python(self) -> str:
        return self.entry.requires_python or ""

    @property
    def uploaded(self) -> datetime | None:
        try:
            moment = datetime.fromisoformat(self.entry.upload_time or "")
        except ValueError:
            return None
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def parse_filename(filename: str) -> tuple[str, Version, str | None] | None:
    """Returns name, version and tags. None unless it is a plain wheel or an sdist."""
    match = _WHEEL.fullmatch(filename) or _SDIST.fullmatch(filename)
    if match is None or (version := parsed(match[2])) is None:
        return None
    return _canonical_name(match[1]), version, match[3] if match.re is _WHEEL else None


_canonical_name = cache(canonicalize_name)


def version_text(filename: str) -> str:
    """Returns the version in a file's name, unparsed. It is much faster than `parse_filename`."""
    if filename.endswith(".whl"):
        return filename.partition("-")[2].partition("-")[0]
    match = _SDIST.fullmatch(filename)
    return match[2] if match else ""


@cache
def public_version(text: str) -> Version | None:
    return parsed(text.partition("+")[0])


def local_file(index: str, path: Path) -> IndexFile | None:
    parts = parse_filename(path.name)
    return parts and IndexFile(index, *parts, path, PageEntry(path.name))


def local_sha256(path: Path) -> str:
    """Returns a file's hash. A large file's is cached until it is written to, which changes its ctime."""
    try:
        status = path.stat()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if status.st_size <= _HASHED_EACH_TIME_BYTES:
        return sha256_of(path)
    key = key_of(str(path.absolute()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if not (sha256 := _HASHES.get(key)):
        _HASHES.put(key, sha256 := sha256_of(path))
    return sha256


def list_folder(index: str, folder: Path) -> dict[str, list[IndexFile]]:
    """Returns every wheel and sdist in a folder, at any depth, by package."""
    if not folder.is_dir():
        raise BadInput(f"the index {index} is the folder {quotable_folder(folder)}, which does not exist")

    def unreadable(error: OSError) -> None:
        log.warning("the index %s may have more files in %s: %s", index, error.filename, error.strerror)

    found: dict[str, list[IndexFile]] = {}
    walk = os.walk(folder, onerror=unreadable)
    for path in sorted(Path(parent, name) for parent, _, names in walk for name in names):
        if file := local_file(index, path):
            found.setdefault(file.name, []).append(file)
    return found
