"""The user's command: running it on the ends and the steps, and remembering runs until the search ends."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from builder import progress
from builder.cache import Cache, key_of
from builder.checks.report import first_few
from builder.engine import containers
from builder.errors import BadInput, EngineError, redact
from builder.inventory.harmless import shareable_line
from builder.spec.fields import Table
from builder.tickets.bisect.ends import End
from builder.tickets.bisect.search import Verdict

log = logging.getLogger(__name__)

SKIP_STATUS = 125
FIRST_ABORT_STATUS = 128
DEFAULT_SECONDS = 600
MOUNTS = "/mnt"

_SHOWN_LINES = 8
_SHOWN_COLUMNS = 300
ImageKind = Literal["good", "bad", "mixed"]


class Run(Table):
    status: int | None
    """None if it ran out of time."""
    output: tuple[str, ...]
    """Its last lines."""

    @property
    def verdict(self) -> Verdict:
        return "good" if self.status == 0 else "skip" if self.status == SKIP_STATUS else "bad"

    @property
    def ending(self) -> str:
        return "timed out" if self.status is None else f"exit {self.status}"

    def is_like(self, other: "Run") -> bool:
        """Returns whether both ended with the same status and last line, numbers and paths aside."""
        mine, others = (re.sub(r"\S*[\d/]\S*", "", "".join(run.output[-1:])) for run in (self, other))
        return (self.status, mine) == (other.status, others)


_JOURNALS = Cache("bisect-runs", dict[str, Run])


@dataclass(frozen=True, kw_only=True)
class Command:
    text: str
    """For `sh -c`."""
    seconds: float
    gpus: str | None
    env: Mapping[str, str]
    mounts: Mapping[str, Path]
    split: bool
    """Whether to try it on packages one by one, even where that breaks a requirement."""
    restart: bool
    """Whether to forget the runs of an interrupted search."""

    def __post_init__(self) -> None:
        if not self.text.strip():
            raise BadInput("--run is empty", ways_out=["give a command that exits 0 on GOOD and 1 on BAD"])
        if self.gpus:
            containers.gpu_requests(self.gpus)  # Refused now, and not after the ends are built.


def parse_env(pairs: Iterable[str]) -> dict[str, str]:
    found = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise BadInput(f"--env {name!r} is not NAME=VALUE")
        found[name] = value
    return found


def parse_mounts(texts: Iterable[str]) -> dict[str, Path]:
    """Returns the path on this machine for each mount point. Each text is PATH or PATH:/MOUNT/POINT."""
    found: dict[str, Path] = {}
    for text in texts:
        source, colon, target = text.partition(":/")
        path = Path(source).expanduser().resolve()
        if not source or not path.exists():
            raise BadInput(f"--mount {text}: {source!r} does not exist")
        target = f"/{target}" if colon else f"{MOUNTS}/{Path(source).name or path.name}"
        if ":" in target:
            raise BadInput(f"--mount {text} has options, and takes none: a mount is always read-only")
        if found.setdefault(target, path) != path:
            raise BadInput(f"two mounts would be at {target}", ways_out=["name a place, as PATH:/PLACE"])
    return found


class Aborted(Exception):
    """The command asked to stop the search. The argument is that run."""


class Runner:
    """The runs of one search. They are kept on disk until it ends, so that an interrupted search resumes."""

    def __init__(self, command: Command, good: End, bad: End) -> None:
        self.command, self.good, self.bad = command, good, bad
        self.steps: list[dict[str, Any]] = []
        """Each run so far, as --json shows it."""
        mounted = {target: _stamps(path) for target, path in command.mounts.items()}
        settings = key_of(command.text, command.seconds, command.gpus, dict(command.env), mounted)
        self._key = key_of(good.engine.host, good.image, bad.image, settings)
        self._journal = {} if command.restart else _JOURNALS.get(self._key) or {}

    def run(self, kind: ImageKind, image: Callable[[], str], applied: Sequence[str] = ()) -> Run:
        """Returns the run on `image()`. A mixed image is GOOD with the `applied` packages from BAD."""
        key, title = " ".join([kind, *applied]), f"Run {len(self.steps) + 1}"
        run = kept = self._journal.get(key)
        if run is None:
            built = image()
            with progress.bar(title):
                run = self._in_container(built, self.bad if kind == "bad" else self.good)
        verdict = "abort" if (run.status or 0) >= FIRST_ABORT_STATUS else run.verdict
        step = {"image": kind, "applied": applied, "verdict": verdict, "resumed": kept is not None}
        self.steps.append(step | run.model_dump())
        what = f"GOOD with BAD's {first_few(applied)}" if applied else kind.upper()
        word = {"good": "passes", "bad": "fails", "skip": "skipped"}.get(verdict, verdict)
        if verdict != "abort":
            self._journal[key] = run
            _JOURNALS.put(self._key, self._journal)
        log.info("%s, %s: %s (%s%s)", title, what, word, run.ending, ", from the last search" if kept else "")
        if verdict == "abort":
            raise Aborted(run)
        return run

    def forget(self) -> None:
        _JOURNALS.put(self._key, {})

    def _in_container(self, image: str, end: End) -> Run:
        config = containers.ContainerConfig(
            image=image,
            arch=end.arch,
            command=["sh", "-c", f"exec 2>&1; {self.command.text}"],
            seconds=self.command.seconds,
            env=self.command.env,
            user=end.user or None,
            scratch=["/dev/shm"],  # Docker's 64 MB are too few for NCCL and for data loaders.
            binds=self.command.mounts,
            gpus=self.command.gpus,
        )
        try:
            done = containers.run(end.engine, config)
        except EngineError as error:
            if not self.command.gpus or error.ways_out:
                raise
            ways = ["install the NVIDIA Container Toolkit on the engine's machine", "leave out --gpus"]
            raise EngineError(f"{error.message} with GPUs", details=error.details, ways_out=ways) from None
        lines = [line for line in (done.stdout + done.stderr).splitlines() if line.strip()][-_SHOWN_LINES:]
        shown = (shareable_line(redact(line))[:_SHOWN_COLUMNS] for line in lines)
        return Run(status=done.status, output=tuple(shown))


def _stamps(path: Path) -> list[tuple[str, int, int]]:
    files = filter(Path.is_file, (path, *sorted(path.rglob("*"))))
    return [(str(each), each.stat().st_size, each.stat().st_mtime_ns) for each in files]
