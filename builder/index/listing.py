"""The files that an index or a folder offers for one package.

One target's pages list some hundred thousand files. So they are decoded by msgspec, and an entry gets no
further attention until its tags are known to fit.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from urllib.parse import urljoin

import msgspec
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from builder.errors import BadInput
from builder.files import write_atomic
from builder.index.http import Http, WrongAnswer
from builder.index.settings import index_cache_dir

_ACCEPT = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"
_MAX_PAGE_BYTES = 256 * 2**20
_SHA256 = re.compile(r"[0-9a-f]{64}")
_WHEEL = re.compile(r"([A-Za-z0-9][\w.]*)-([\w.+!]+)(?:-\d[\w.]*)?-([\w.]+-[\w.]+-[\w.]+)\.whl", re.ASCII)
_SDIST = re.compile(r"([A-Za-z0-9][\w.-]*)-([\w.+!]+?)\.(?:tar\.gz|zip)", re.ASCII)


class _Hashes(msgspec.Struct, frozen=True, gc=False):
    sha256: str = ""


class Entry(msgspec.Struct, frozen=True, gc=False, rename="kebab"):
    """A file, as the JSON form of the simple API describes it."""

    filename: str
    url: str = ""
    hashes: _Hashes = _Hashes()
    size: int | None = None
    yanked: bool | str | None = False
    requires_python: str | None = None
    upload_time: str | None = None


class _Body(msgspec.Struct):
    files: list[Entry]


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
    entry: Entry

    @property
    def filename(self) -> str:
        return self.entry.filename

    @property
    def url(self) -> str:
        if isinstance(self.location, Path):
            return self.location.absolute().as_uri()
        return urljoin(self.location, self.entry.url).partition("#")[0]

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
        return self.entry.yanked not in (None, False)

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


@dataclass(frozen=True)
class Page:
    index: str
    package: str
    url: str
    entries: list[Entry]

    def files(self, may_fit: Callable[[str], bool] | None = None) -> Iterator[IndexFile]:
        """`may_fit` is given what follows the version in a wheel's name, and spares parsing the others."""
        entries = self.entries
        if may_fit:
            entries = [entry for entry in entries if may_fit(entry.filename.split("-", 2)[-1])]
        for entry in entries:
            if (parsed := parse_filename(entry.filename)) and parsed[0] == self.package:
                yield IndexFile(self.index, *parsed, self.url, entry)


def parse_filename(filename: str) -> tuple[str, Version, str | None] | None:
    """Name, version and tags. None for anything else, wheel variants and old formats included."""
    match = _WHEEL.fullmatch(filename) or _SDIST.fullmatch(filename)
    if match is None:
        return None
    try:
        return _normal(match[1]), Version(match[2]), match[3] if match.re is _WHEEL else None
    except InvalidVersion:
        return None


_normal = cache(canonicalize_name)


def local_file(index: str, path: Path) -> IndexFile | None:
    parsed = parse_filename(path.name)
    return parsed and IndexFile(index, *parsed, path, Entry(path.name))


def list_folder(index: str, folder: Path) -> dict[str, list[IndexFile]]:
    """Every wheel and sdist in a folder, at any depth, by package."""
    if not folder.is_dir():
        raise BadInput(f"the index {index} is the folder {folder}, which does not exist")
    found: dict[str, list[IndexFile]] = {}
    for path in sorted(folder.rglob("*")):
        if file := local_file(index, path):
            found.setdefault(file.name, []).append(file)
    return found


def read_page(http: Http, index: str, url: str, package: str) -> Page:
    """Asks the index every time, since a page can change. The last answer is kept for --offline."""
    address = f"{url.rstrip('/')}/{package}/"
    kept = index_cache_dir() / "pages-1" / hashlib.sha256(address.encode()).hexdigest()
    page = _kept(kept) if http.offline else None
    if page is None:
        page = http.attempt(f"the page for {package} on the index {index}", lambda: _ask(http, address, kept))
    return Page(index, package, *page)


def _kept(path: Path) -> tuple[str, list[Entry]] | None:
    try:
        location, _, body = path.read_bytes().partition(b"\n")
        return location.decode(), _entries(body)
    except (OSError, ValueError, WrongAnswer):
        return None


def _ask(http: Http, url: str, kept: Path) -> tuple[str, list[Entry]]:
    with http.get(url, stream=True, Accept=_ACCEPT) as response:
        if response.status_code == 404:
            body = b'{"files": []}'
        else:
            response.raise_for_status()
            body = b""
            for chunk in response.raw.stream(_MAX_PAGE_BYTES // 16, decode_content=True):
                body += chunk
                if len(body) > _MAX_PAGE_BYTES:
                    raise WrongAnswer(f"it is larger than the limit of {_MAX_PAGE_BYTES // 2**20} MiB")
            if "json" not in response.headers.get("Content-Type", ""):
                body = _html_as_json(body, response.url)
    entries = _entries(body)
    write_atomic(kept, response.url.encode() + b"\n" + body)
    return response.url, entries


def _entries(body: bytes) -> list[Entry]:
    try:
        return msgspec.json.decode(body, type=_Body).files
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise WrongAnswer(f"the answer is not a package index's page ({error})") from None


def _html_as_json(body: bytes, url: str) -> bytes:
    from pypi_simple import ProjectPage, UnsupportedRepoVersionError  # Slow to import.

    try:
        packages = ProjectPage.from_html("", body, url).packages
    except UnsupportedRepoVersionError as error:
        raise WrongAnswer(str(error)) from None
    entries = [
        Entry(
            filename=package.filename,
            url=package.url,
            hashes=_Hashes(package.digests.get("sha256", "")),
            yanked=package.is_yanked,
            requires_python=package.requires_python,
        )
        for package in packages
    ]
    return msgspec.json.encode(_Body(entries))
