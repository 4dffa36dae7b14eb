"""Whole files, cached by their sha256: for a build, or for a lock on an index with no hashes or no ranges."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from builder import progress
from builder.cache import FileCache, scratch
from builder.errors import BadInput
from builder.index.listing import IndexFile
from builder.index.settings import index_cache_dir
from builder.index.transport import BadResponse, IndexTransport

log = logging.getLogger(__name__)

_DOWNLOADS = FileCache("downloads", root=index_cache_dir)
_CHUNK = 2**20


def cached_file(sha256: str, filename: str) -> Path | None:
    """Returns the file's path, if the cache holds it undamaged."""
    return _DOWNLOADS.get(sha256, filename)


@dataclass(frozen=True)
class Delivery:
    """How a build wants a file."""

    folder: Path | None = None
    """Where the file goes in place of the cache."""
    between_reads: Callable[[], None] = lambda: None
    """It may raise, which stops the download."""


CACHED = Delivery()


def download(
    transport: IndexTransport, file: IndexFile, sha256: str | None, delivery: Delivery = CACHED
) -> Path:
    """Returns the file's path, in the cache as SHA256/FILENAME. It must match `sha256`, if that is given."""
    if sha256 and (path := cached_file(sha256, file.filename)):
        return path

    def fetch() -> Path:
        with transport.get(file.url, {"Accept-Encoding": "identity"}) as response:
            response.raise_for_status()
            if not sha256 and response.raw.length_remaining is None and not response.raw.chunked:
                log.warning("%s came with no hash and no length, so it may be cut short", file.filename)
            return _store(response.raw, file.filename, response.raw.length_remaining, sha256, delivery)

    if not isinstance(file.location, Path):
        return transport.transfer(f"{file.filename} from the index {file.index}", fetch)
    try:
        with file.location.open("rb") as stream:
            return _store(stream, file.filename, file.location.stat().st_size, sha256, delivery)
    except BadResponse as error:
        raise BadInput(f"{file.location} has changed: {error}") from None


def _store(stream: Any, filename: str, size: int | None, expected: str | None, delivery: Delivery) -> Path:
    checksum = hashlib.sha256()
    place = nullcontext(delivery.folder) if delivery.folder else scratch(index_cache_dir)
    with place as folder, progress.bar(filename, size, "bytes") as bar:
        with (folder / filename).open("wb") as output:
            while chunk := stream.read(_CHUNK):
                delivery.between_reads()
                checksum.update(chunk)
                bar.advance(output.write(chunk))
        found = checksum.hexdigest()
        with (folder / filename).open("rb") as written:
            if not expected and written.read(64).lstrip().startswith(b"<"):
                raise BadResponse("the answer is a web page, such as one to log in")
        if expected and found != expected:
            raise BadResponse(f"its sha256 is {found}, and should be {expected}")
        return folder / filename if delivery.folder else _DOWNLOADS.put(found, folder / filename)


def keep(sha256: str, draft: Path) -> Path:
    """Moves a file from a `scratch(index_cache_dir)` folder into the cache, and returns its new path."""
    return _DOWNLOADS.put(sha256, draft)
