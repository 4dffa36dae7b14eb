"""Reading users' files, writing files atomically, and locking against other runs."""

import hashlib
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs
import webencodings

from builder.errors import BadInput, DiskError

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 16 * 2**20

_SLIPS = {
    "\xa0": "replace the no-break space with a plain one",
    "[\u2018\u2019\u201c\u201d]": "replace the curly quotes with straight ones",
    "^```": "remove the Markdown fence",
    r"\r.": "save it with Unix or Windows line endings",
}


def cache_dir() -> Path:
    """Returns the folder for everything that can be fetched or built again."""
    return Path(os.environ.get("GPUBAKE_CACHE_DIR") or platformdirs.user_cache_dir("gpubake"))


def decode(data: bytes, name: str, errors: str = "strict") -> tuple[str, str]:
    """Returns a file's text and encoding: UTF-8, unless a byte-order mark says UTF-16. The mark is dropped.

    `errors` is as for `bytes.decode`. "replace" suits a file that is searched or whose lines are validated:
    a stray byte then spoils only its word. "strict" suits text that is passed on.
    """
    try:
        text, encoding = webencodings.decode(data, "utf-8", errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(
            f"{name}:{line}: this is not {error.encoding.upper()} text", ways_out=["save it as UTF-8"]
        ) from None
    return text, encoding.codec_info.name


def _read_at_most(stream: BinaryIO, name: str, limit: int) -> bytes:
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise BadInput(f"{name} is larger than the limit of {limit // 2**20} MiB")
    return data


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """Reads a file, a pipe or a device once, and refuses one that gives more than `limit` bytes."""
    try:
        with path.open("rb") as stream:
            return _read_at_most(stream, str(path), limit)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def read_stream(stream: BinaryIO, name: str, limit: int = MAX_TEXT_BYTES, errors: str = "strict") -> str:
    return decode(_read_at_most(stream, name, limit), name, errors)[0]


def read_text(path: Path, limit: int = MAX_TEXT_BYTES, errors: str = "strict") -> str:
    """Returns a file's text. Line endings are left as they are."""
    return decode(read_bytes(path, limit), str(path), errors)[0]


def typing_slips(lines: str) -> list[str]:
    """Returns advice on undoing what a chat window or a word processor did to lines that do not parse."""
    return [advice for pattern, advice in _SLIPS.items() if re.search(pattern, lines, re.MULTILINE)]


def sha256_of(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def code_checksum(*patterns: str) -> str:
    """Returns a checksum of gpubake's own source files, for the cache key of what they work out."""
    package = Path(__file__).parent
    checksum = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in package.glob(pattern)):
        if path.is_file() and path.suffix != ".pyc":
            checksum.update(path.read_bytes())
    return checksum.hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields an unused path beside `path`. The file made there replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomic(path: Path, content: str | bytes) -> bool:
    """Replaces `path` whole or not at all, keeping its mode and owner. Returns whether it changed."""
    data = content.encode() if isinstance(content, str) else content
    path = path.resolve()
    try:
        exists = path.exists()
        if exists and path.read_bytes() == data:
            return False
        with replacing(path) as draft:
            draft.write_bytes(data)
            if exists:
                before = path.stat()
                with suppress(OSError):  # A member of the group may set the group, and only root the owner.
                    os.chown(draft, -1, before.st_gid)
                    os.chown(draft, before.st_uid, -1)
                draft.chmod(before.st_mode)
    except OSError as error:
        raise DiskError(f"cannot write {path}: {error.strerror}") from None
    return True


@contextmanager
def draft_of(folder: Path) -> Iterator[Path]:
    """Yields an empty folder that becomes `folder` if the block succeeds. The caller must hold a lock."""
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def try_lock(path: Path, timeout: float = 0) -> Iterator[bool]:
    """Yields whether the lock was taken within `timeout` seconds. A negative timeout waits for ever.

    The kernel releases the lock if its holder is killed.
    """
    import filelock  # Slow to import.

    lock = filelock.FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=timeout)
    except filelock.Timeout:
        pass
    except OSError as error:
        raise DiskError(f"cannot write {path}: {error.strerror}") from None
    try:
        yield lock.is_locked
    finally:
        lock.release()


@contextmanager
def exclusive(path: Path, what: str) -> Iterator[None]:
    """Lets one run at a time into the block. A run that has to wait says so, and names `what`."""
    with try_lock(path, timeout=1) as taken:
        if taken:
            yield
            return
    log.info("Waiting for another run of gpubake, which is working on %s", what)
    with try_lock(path, timeout=-1):
        yield
