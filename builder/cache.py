"""The disk cache, for everything that can be fetched or worked out again. One rule holds for every entry.

- Ownership: all of it lies in `store()`, a folder that gpubake can prove it made. `clean` removes that whole.
- Versions: an entry is the file `entries/NAME-VERSION/HASH-OF-KEY`. Other versions are never read.
- Locking: an entry is written whole and renamed into place, so reading needs no lock. Slow work takes
  `Cache.lock`, which makes a second run wait for the result of the first.
- Corruption: an entry that fails its checksum, or cannot be decoded, is a miss.
- Eviction: at most once a day, a write removes what has been unused for `MAX_AGE`, and then the least
  recently used entries beyond `MAX_BYTES`. An entry that is locked, or was used in the last day, stays.
"""

import functools
import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from builder import owned
from builder.errors import DiskError
from builder.files import cache_dir, exclusive, try_lock, write_atomic

log = logging.getLogger(__name__)

T = TypeVar("T")

STORE = "gpubake-store"
FOLDER = "entries"
DAY = 24 * 3600
MAX_AGE = 90 * DAY
MAX_BYTES = 30 * 10**9

_CRC_BYTES = 4
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}")
_DAMAGED = "The cache entry %s is damaged, and is ignored"


def store(root: Callable[[], Path] = cache_dir) -> Path:
    """Returns the folder for all that gpubake keeps in `root`, which may hold a user's files too."""
    return owned.claim(root() / STORE)


def key_of(*inputs: object) -> str:
    """Returns a key that changes with any of `inputs`, which must be JSON values."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


class Cache(Generic[T]):
    """Values of one type, by key. They are stored as JSON, unless a subclass encodes them otherwise.

    Raise `version` when what an entry means changes.
    """

    def __init__(
        self, name: str, model: type[T], *, version: int = 1, root: Callable[[], Path] = cache_dir
    ) -> None:
        self.name, self.model, self.version, self.root = name, model, version, root

    @property
    def folder(self) -> Path:
        return store(self.root) / f"{FOLDER}/{self.name}-{self.version}"

    def path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(key.encode()).hexdigest()

    def get(self, key: str) -> T | None:
        path = self.path(key)
        try:
            with path.open("rb", buffering=0) as stream:
                crc, data = stream.read(_CRC_BYTES), stream.read()
        except OSError:
            return None
        with suppress(ValueError):
            if crc == _crc(data):
                _mark_used(path)
                return self.decode(data)
        log.warning(_DAMAGED, path)
        return None

    def put(self, key: str, value: T) -> None:
        """Stores `value`. A cache that cannot be written costs only time, so that is a warning."""
        data, path = self.encode(value), self.path(key)
        try:
            if not write_atomic(path, _crc(data) + data):
                _mark_used(path)
        except DiskError as error:
            _warn_once(f"Nothing is cached in {self.folder}: {error.message.rpartition(': ')[2]}")
        _evict_daily(self.folder.parent)

    def lock(self, key: str, what: str) -> AbstractContextManager[None]:
        """Makes other runs wait for this key. Their log says that another run is working on `what`."""
        return exclusive(_lock_of(self.path(key)), what)

    def encode(self, value: T) -> bytes:
        return self._json.dump_json(value, by_alias=True)

    def decode(self, data: bytes) -> T:
        """Raises ValueError if `data` is not a value."""
        return self._json.validate_json(data)

    @functools.cached_property
    def _json(self) -> TypeAdapter[T]:
        return TypeAdapter(self.model)


class FileCache:
    """Whole files under their own names. The key is a file's sha256, which is also its checksum."""

    def __init__(self, name: str, *, root: Callable[[], Path] = cache_dir) -> None:
        self.name, self.root = name, root

    @property
    def folder(self) -> Path:
        return store(self.root) / FOLDER / f"{self.name}-1"

    def get(self, sha256: str, filename: str, *, trust_unchanged: bool = False) -> Path | None:
        """With `trust_unchanged`, a file that still has the time stamp zero is not hashed again."""
        path = self.folder / sha256 / filename
        try:
            with path.open("rb") as stream:
                trusted = trust_unchanged and path.stat().st_mtime == 0
                found = sha256 if trusted else hashlib.file_digest(stream, "sha256").hexdigest()
        except OSError:
            return None
        if found != sha256:
            log.warning(_DAMAGED, path)
            return None
        _mark_used(path.parent)
        return path

    def put(self, sha256: str, draft: Path) -> Path:
        """Moves a file from a `scratch` folder of the same root into the cache, and returns its new path."""
        (self.folder / sha256).mkdir(parents=True, exist_ok=True)
        path = draft.replace(self.folder / sha256 / draft.name)
        _evict_daily(self.folder.parent)
        return path


@contextmanager
def scratch(root: Callable[[], Path] = cache_dir) -> Iterator[Path]:
    """Yields an empty folder on the cache's disk, for this block alone. /tmp is often in memory.

    The folder lies in a locked slot. The next run to take a killed run's slot removes what was left there.
    """
    for number in itertools.count():
        slot = store(root).resolve() / FOLDER / "scratch-1" / key_of(number)
        with try_lock(_lock_of(slot)) as taken:
            if taken:
                shutil.rmtree(slot, ignore_errors=True)
                folder = slot / uuid.uuid4().hex  # BuildKit remembers a context's files by its path.
                folder.mkdir(parents=True)
                try:
                    yield folder
                finally:
                    shutil.rmtree(slot, ignore_errors=True)
                return


def evict(entries: Path, *, max_age: float = MAX_AGE, max_bytes: int = MAX_BYTES) -> None:
    """Applies the rule of eviction to a cache's `entries` folder."""
    now, total = time.time(), 0
    # A lock may be there without its entry.
    paths = {path.with_suffix("") for path in entries.glob("*/*") if _ENTRY_NAME.fullmatch(path.stem)}
    used = {path: max(_last_used(path), _last_used(_lock_of(path))) for path in paths}
    for path in sorted(used, key=used.__getitem__, reverse=True):
        with suppress(OSError, DiskError):
            total += sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())
            idle = now - used[path]
            if idle > max_age or (idle > DAY and total > max_bytes):
                _remove_unless_locked(path)


def _evict_daily(entries: Path) -> None:
    stamp = entries / "evicted"
    if time.time() - _last_used(stamp) > DAY:
        with suppress(OSError):
            stamp.touch()
            evict(entries)


def _remove_unless_locked(path: Path) -> None:
    with try_lock(_lock_of(path)) as taken:
        if taken:
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
            _lock_of(path).unlink()


def _lock_of(path: Path) -> Path:
    return path.with_suffix(".lock")


def _crc(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CRC_BYTES)


def _last_used(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _mark_used(path: Path) -> None:
    with suppress(OSError):  # A read-only cache still answers.
        os.utime(path)


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


class OncePerKey:
    """Computes each key's result once, and remembers failures too. A second caller waits for the first."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Future[Any]] = {}

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        result: Future[T] | None = self._results.get(key)
        if result is None:
            mine: Future[T] = Future()
            result = self._results.setdefault(key, mine)
            if result is mine:
                try:
                    mine.set_result(compute())
                except BaseException as error:
                    mine.set_exception(error)
        while not result.done():
            # A signal that lands just before a wait begins is not acted on until that wait ends.
            wait([result], timeout=0.2)
        return result.result()
