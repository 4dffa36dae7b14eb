"""The files that an index or a folder offers for one package."""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from builder.errors import BadInput
from builder.files import write_atomic
from builder.index.http import Http, WrongAnswer
from builder.index.settings import index_cache_dir

_ACCEPT = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"
_MAX_PAGE_BYTES = 256 * 2**20
_SAFE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+!-]*")


@dataclass(frozen=True, slots=True, eq=False)
class IndexFile:
    """A wheel or an sdist. Parsing is left until it is asked for: a page can list tens of thousands."""

    index: str
    name: str
    version: Version
    tags: str | None
    """A wheel's tags as its file name gives them. None for an sdist."""
    location: str | Path
    """The page that lists it, or its path."""
    entry: dict[str, Any]
    """Its entry in the JSON form of the simple API."""

    @property
    def filename(self) -> str:
        return str(self.entry["filename"])

    @property
    def url(self) -> str:
        if isinstance(self.location, Path):
            return self.location.absolute().as_uri()
        return urljoin(self.location, str(self.entry.get("url"))).partition("#")[0]

    @property
    def sha256(self) -> str | None:
        """The hash that the index lists, if any."""
        digest = str((self.entry.get("hashes") or {}).get("sha256")).lower()
        return digest if re.fullmatch(r"[0-9a-f]{64}", digest) else None

    @property
    def size(self) -> int | None:
        return self.entry.get("size")

    @property
    def yanked(self) -> bool:
        return self.entry.get("yanked") not in (None, False)

    @property
    def requires_python(self) -> str:
        return self.entry.get("requires-python") or ""

    @property
    def uploaded(self) -> datetime | None:
        try:
            moment = datetime.fromisoformat(self.entry.get("upload-time") or "")
        except ValueError:
            return None
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def parse_filename(filename: str) -> tuple[str, Version, str | None] | None:
    """Name, version and tags. None for anything else, wheel variants and old formats included."""
    if filename.endswith(".whl"):
        stem, *tags = filename.removesuffix(".whl").rsplit("-", 3)
        identity = _wheel_stem(stem) if len(tags) == 3 else None
        return identity and (*identity, "-".join(tags))
    if filename.endswith((".tar.gz", ".zip")):
        name, _, version = filename.removesuffix(".tar.gz").removesuffix(".zip").rpartition("-")
        identity = _identity(name, version)
        return identity and (*identity, None)
    return None


@cache
def _wheel_stem(stem: str) -> tuple[str, Version] | None:
    match = re.fullmatch(r"([^-]+)-([^-]+)(-\d[^-]*)?", stem)
    return _identity(match[1], match[2]) if match and _SAFE_NAME.fullmatch(stem) else None


def _identity(name: str, version: str) -> tuple[str, Version] | None:
    try:
        return canonicalize_name(name), Version(version)
    except InvalidVersion:
        return None


def local_file(index: str, path: Path) -> IndexFile | None:
    parsed = parse_filename(path.name)
    return parsed and IndexFile(index, *parsed, path, {"filename": path.name})


def list_folder(index: str, folder: Path) -> list[IndexFile]:
    """Every wheel and sdist in a folder, at any depth."""
    if not folder.is_dir():
        raise BadInput(f"the index {index} is the folder {folder}, which does not exist")
    return [file for path in sorted(folder.rglob("*")) if (file := local_file(index, path))]


def list_page(http: Http, index: str, url: str, package: str) -> list[IndexFile]:
    """Asks the index every time, since a page can change. The last answer is kept for --offline."""
    page_url = f"{url.rstrip('/')}/{package}/"
    kept = index_cache_dir() / "pages-1" / hashlib.sha256(page_url.encode()).hexdigest()
    page = _kept(kept) if http.offline else None
    if page is None:
        page = http.attempt(
            f"the page for {package} on the index {index}", lambda: _ask(http, page_url, kept)
        )
    location, entries = page
    return [
        IndexFile(index, *parsed, location, entry)
        for entry in entries
        if (parsed := parse_filename(entry["filename"])) and parsed[0] == package
    ]


def _kept(path: Path) -> tuple[str, list[dict[str, Any]]] | None:
    try:
        location, _, body = path.read_bytes().partition(b"\n")
        return location.decode(), _entries(body)
    except (OSError, ValueError, WrongAnswer):
        return None


def _ask(http: Http, url: str, kept: Path) -> tuple[str, list[dict[str, Any]]]:
    with http.get(url, stream=True, Accept=_ACCEPT) as response:
        if response.status_code == 404:
            body = b'{"files": []}'
        else:
            response.raise_for_status()
            body = response.raw.read(_MAX_PAGE_BYTES + 1, decode_content=True)
            if len(body) > _MAX_PAGE_BYTES:
                raise WrongAnswer(f"it is larger than the limit of {_MAX_PAGE_BYTES // 2**20} MiB")
            response.raw.read(1)  # Raises if the body was shorter than announced.
            if "json" not in response.headers.get("Content-Type", ""):
                body = _html_as_json(body, response.url)
    entries = _entries(body)
    write_atomic(kept, response.url.encode() + b"\n" + body)
    return response.url, entries


def _entries(body: bytes) -> list[dict[str, Any]]:
    try:
        return [entry for entry in json.loads(body)["files"] if isinstance(entry["filename"], str)]
    except (ValueError, LookupError, TypeError):
        raise WrongAnswer("the answer is not a package index's page") from None


def _html_as_json(body: bytes, url: str) -> bytes:
    from pypi_simple import ProjectPage, UnsupportedRepoVersionError  # Slow to import.

    try:
        packages = ProjectPage.from_html("", body, url).packages
    except UnsupportedRepoVersionError as error:
        raise WrongAnswer(str(error)) from None
    files = [
        {
            "filename": package.filename,
            "url": package.url,
            "hashes": package.digests,
            "requires-python": package.requires_python,
            "yanked": package.is_yanked,
        }
        for package in packages
    ]
    return json.dumps({"files": files}).encode()
