"""Clocks, meters and the result of one row."""

import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from builder.errors import CannotRun, GpubakeError

log = logging.getLogger("builder.benchmarks")

GPUBAKE = (sys.executable, "-m", "builder")


@dataclass(frozen=True)
class Figure:
    work: str
    ours: float
    unit: str
    peer: float | None = None
    peer_name: str = ""
    limit: float | None = None
    """The most that the ratio may be or, with no peer, the figure itself."""

    @property
    def ratio(self) -> float | None:
        return self.ours / self.peer if self.peer else None

    @property
    def met(self) -> bool | None:
        return None if self.limit is None else (self.ours if self.ratio is None else self.ratio) <= self.limit


@dataclass
class Results:
    show: Callable[[Figure], None]
    missed: bool = False
    unmeasured: list[str] = field(default_factory=list)

    def report(self, figure: Figure) -> None:
        self.missed |= figure.met is False
        self.show(figure)

    @contextmanager
    def attempt(self, work: str) -> Iterator[None]:
        """Logs and notes a failure of the block, so that the other rows go on."""
        log.info("Starting %s", work)
        try:
            yield
        except Exception as error:
            log.error("Failed: %s: %s", work, error, exc_info=not isinstance(error, GpubakeError))
            self.unmeasured.append(work)


@dataclass
class Usage:
    seconds: float = 0
    cpu: float = 0
    """The processor seconds of a command, on all cores."""
    received: int = 0
    """Bytes that came in over any network interface, for the whole machine."""
    memory: int = 0
    """The peak resident bytes of a command and its child processes together."""
    disk: int = 0
    """The peak growth of a file system, for the whole machine."""


@contextmanager
def measured(disk: Path | None = None, uncounted: Path | None = None) -> Iterator[Usage]:
    """Meters the file system of `disk`, if given, less the files below `uncounted`."""
    usage, before = Usage(), _used(disk, uncounted)

    def sample() -> None:
        usage.disk = max(usage.disk, _used(disk, uncounted) - before)

    with _sampling(sample, 0.25):
        received, started = _received(), time.perf_counter()
        yield usage
        usage.seconds, usage.received = time.perf_counter() - started, _received() - received


def run(
    command: Sequence[str | Path],
    env: Mapping[str, str] | None = None,
    fine: Sequence[int] = (0,),
    *,
    shown: bool = False,
) -> Usage:
    """With `shown`, the command's output goes to standard error."""

    def sample() -> None:
        own = _status(process.pid, "VmHWM")
        usage.memory = max(usage.memory, own, sum(_status(pid, "VmRSS") for pid in _family(process.pid)))

    with tempfile.TemporaryFile() as said, measured() as usage:
        output = sys.stderr if shown else said
        process = subprocess.Popen(command, env={**os.environ, **(env or {})}, stdout=output, stderr=output)
        try:
            with _sampling(sample, 0.1):
                _, status, resources = os.wait4(process.pid, 0)
        except BaseException:
            process.terminate()
            process.wait()
            raise
        process.returncode = os.waitstatus_to_exitcode(status)
        usage.cpu = resources.ru_utime + resources.ru_stime
        if process.returncode not in fine:
            said.seek(0)
            tail = said.read().decode(errors="replace").splitlines()[-15:]
            raise CannotRun(f"{' '.join(map(str, command))} failed", details=tail)
    return usage


def median(usages: Sequence[Usage]) -> Usage:
    return sorted(usages, key=lambda usage: usage.seconds)[len(usages) // 2]


@contextmanager
def _sampling(sample: Callable[[], None], seconds: float) -> Iterator[None]:
    """Calls `sample` at this interval during the block, and once at its end."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            with suppress(FileNotFoundError):  # A file was moved meanwhile, which spoils only this sample.
                sample()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    sample()


def _used(disk: Path | None, uncounted: Path | None) -> int:
    def apart() -> int:
        return sum(path.stat().st_blocks * 512 for path in uncounted.rglob("*")) if uncounted else 0

    # A walk misses a file that moves from a folder still to come into one already seen. A second one sees it.
    return shutil.disk_usage(disk).used - max(apart(), apart()) if disk else 0


def _family(pid: int) -> Iterator[int]:
    """Yields a process and its descendants. One that has forked and not yet run its program is left out."""
    yield pid
    with suppress(OSError):
        own = Path(f"/proc/{pid}/cmdline").read_bytes()
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                for child in (thread / "children").read_text().split():
                    if Path(f"/proc/{child}/cmdline").read_bytes() != own:
                        yield from _family(int(child))


def _status(pid: int, name: str) -> int:
    with suppress(OSError):
        if found := re.search(rf"{name}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0


def _received() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()[2:]
    return sum(int(line.partition(":")[2].split()[0]) for line in lines)
