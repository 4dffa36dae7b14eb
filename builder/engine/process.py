"""Running the host's programs."""

import os
import shutil
import signal
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from builder.errors import CannotRun, DiskError, EngineError

_SHOWN_LINES = 8


def failure(
    doing: str, output: str, error: type[CannotRun] = EngineError, ways_out: Iterable[str] = ()
) -> CannotRun:
    """Returns the error for a program that failed, with the end of what it said."""
    details = [line.strip() for line in output.splitlines() if line.strip()][-_SHOWN_LINES:]
    if any(sign in output.lower() for sign in ("no space left on device", "enough free space")):
        ways_out = ["free some space", "run `gpubake clean --images`"]
        return DiskError(f"cannot {doing}: the disk is full", details=details, ways_out=ways_out)
    return error(f"cannot {doing}", details=details, ways_out=ways_out)


def require_program(name: str, purpose: str, install: str) -> None:
    """Raises unless an optional program is on PATH. `install` says how to get it."""
    if not shutil.which(name):
        raise CannotRun(
            f"{purpose} needs {name}, which is not on PATH", ways_out=[f"install it, as with {install}"]
        )


def run(
    command: Sequence[str | Path],
    *,
    doing: str,
    error: type[CannotRun] = EngineError,
    ways_out: Iterable[str] = (),
    cwd: Path | None = None,
) -> str:
    """Returns the command's standard output. `doing` completes "cannot ..." if it fails."""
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
