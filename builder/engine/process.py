"""Running the host's programs, and taking turns with other runs of gpubake."""

import logging
import os
import shutil
import signal
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from builder.errors import CannotRun, DiskError, EngineError

log = logging.getLogger(__name__)

_SHOWN_LINES = 8


def failure(
    doing: str, output: str, error: type[CannotRun] = EngineError, ways_out: Iterable[str] = ()
) -> CannotRun:
    """The error for a program that failed, with the end of what it said."""
    details = [line.strip() for line in output.splitlines() if line.strip()][-_SHOWN_LINES:]
    if any(sign in output.lower() for sign in ("no space left on device", "enough free space")):
        ways_out = ["free some space", "run `gpubake clean --images`"]
        return DiskError(f"cannot {doing}: the disk is full", details=details, ways_out=ways_out)
    return error(f"cannot {doing}", details=details, ways_out=ways_out)


def run(
    command: Sequence[str | Path],
    *,
    doing: str,
    error: type[CannotRun] = EngineError,
    ways_out: Iterable[str] = (),
    cwd: Path | None = None,
) -> str:
    """The command's standard output. `doing` completes "cannot ..." if it fails."""
    try:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env={**os.environ, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            process_group=0,
        )
    except OSError as problem:
        raise failure(doing, f"{command[0]}: {problem.strerror}", error, ways_out) from None
    with process:
        try:
            output, complaints = process.communicate()
        except BaseException:
            with suppress(ProcessLookupError):  # apt and docker work through helpers, which must go too.
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        raise failure(doing, complaints or output, error, ways_out)
    return output


@contextmanager
def exclusive(path: Path, what: str) -> Iterator[None]:
    """One run at a time. The kernel lets go of the lock if its holder is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        log.info("Waiting for another run of gpubake, which is working on %s", what)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def draft_of(folder: Path) -> Iterator[Path]:
    """An empty folder that becomes `folder` if the block succeeds. The caller holds a lock on it."""
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
