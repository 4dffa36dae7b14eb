"""The user's command: running it on the ends and the steps, and remembering runs until the search ends."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from builder import progress
from builder.cache import Cache, key_of
from builder.checks.report import first_few
from builder.engine import containers
from builder.engine.engine import Engine
from builder.errors import BadInput, EngineError, redact
from builder.inventory.harmless import shareable_line
from builder.spec.fields import Arch, Table
from builder.tickets.bisect.ends import End
from builder.tickets.bisect.search import Verdict

log = logging.getLogger(__name__)

SKIP_STATUS = 125
FIRST_ABORT_STATUS = 128
DEFAULT_SECONDS = 600
MOUNTS = "/mnt"

_SHOWN_LINES = 8
_SHOWN_COLUMNS = 300


class Run(Table):
    status: int | None
    """None if it ran out of time."""
    output: tuple[str, ...]
    """Its last lines."""

    @property
    def aborts(self) -> bool:
        return self.status is not None and self.status >= FIRST_ABORT_STATUS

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


@dataclass(frozen=True, kw_only=True)
class Command:
    text: str
    """For `sh -c`."""
    seconds: float = DEFAULT_SECONDS
    gpus: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    mounts: Mapping[str, Path] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.text.strip():
            raise BadInput("--run is empty", ways_out=["give a command that exits 0 on GOOD and 1 on BAD"])
        if self.gpus:
            containers.gpu_requests(self.gpus)  # Refused now, and not after the ends are built.

    def run(self, engine: Engine, image: str, arch: Arch, user: str) -> Run:
        config = containers.ContainerConfig(
            image=image,
            arch=arch,
            command=["sh", "-c", f"exec 2>&1; {self.text}"],
            seconds=self.seconds,
            env=self.env,
            user=user or None,
            scratch=["/dev/shm"],  # Docker's 64 MB are too few for NCCL and for data loaders.
            binds=self.mounts,
            gpus=self.gpus,
        )
        try:
            done = containers.run(engine, config)
        except EngineError as error:
            if not self.gpus or error.ways_out:
                raise
            ways_out = ["install the NVIDIA Container Toolkit on the engine's machine", "leave out --gpus"]
            raise EngineError(
                f"{error.message} with GPUs", details=error.details, ways_out=ways_out
            ) from None
        lines = [line for line in (done.stdout + done.stderr).splitlines() if line.strip()][-_SHOWN_LINES:]
        shown = (shareable_line(redact(line))[:_SHOWN_COLUMNS] for line in lines)
        return Run(status=done.status, output=tuple(shown))

    def checksum(self) -> str:
        """Returns a key that changes with the command, its settings, or a file that is mounted."""
        mounted = {target: list(_stamps(path)) for target, path in self.mounts.items()}
        return key_of(self.text, self.seconds, self.gpus, dict(self.env), mounted)


_JOURNALS = Cache("bisect-runs", dict[str, Run])


class Journal:
    """The runs of one search. They are kept on disk until it ends, so that an interrupted search resumes."""

    def __init__(self, key: str, *, restart: bool) -> None:
        self._key = key
        self._runs = {} if restart else _JOURNALS.get(key) or {}

    def get(self, step: str) -> Run | None:
        return self._runs.get(step)

    def add(self, step: str, run: Run) -> None:
        self._runs[step] = run
        _JOURNALS.put(self._key, self._runs)

    def clear(self) -> None:
        _JOURNALS.put(self._key, {})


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


def _stamps(path: Path) -> Iterator[tuple[str, int, int]]:
    for each in (path, *sorted(path.rglob("*"))):
        if each.is_file():
            yield str(each), each.stat().st_size, each.stat().st_mtime_ns


@dataclass(frozen=True, kw_only=True)
class Step:
    image: Literal["good", "bad", "mixed"]
    applied: tuple[str, ...] = ()
    """The packages that a mixed image has from BAD."""
    run: Run
    resumed: bool = False
    """Whether an interrupted search had run it already."""

    def to_json(self) -> dict[str, Any]:
        verdict = "abort" if self.run.aborts else self.run.verdict
        step = {"image": self.image, "applied": self.applied, "verdict": verdict, "resumed": self.resumed}
        return step | self.run.model_dump()


class Aborted(Exception):
    """The command asked to stop the search. Its run is the runner's last step."""


@dataclass(frozen=True)
class Runner:
    engine: Engine
    command: Command
    journal: Journal
    steps: list[Step] = field(default_factory=list)

    def on_end(self, side: Literal["good", "bad"], end: End) -> Run:
        return self._run(side, (), end, lambda: end.image)

    def on_mixed(self, good: End, applied: Sequence[str], build: Callable[[], str]) -> Run:
        """`build` returns the image of GOOD with the `applied` packages from BAD."""
        return self._run("mixed", tuple(sorted(applied)), good, build)

    def _run(
        self,
        kind: Literal["good", "bad", "mixed"],
        applied: tuple[str, ...],
        end: End,
        image: Callable[[], str],
    ) -> Run:
        key, title = " ".join([kind, *applied]), f"Run {len(self.steps) + 1}"
        run = kept = self.journal.get(key)
        if run is None:
            built = image()
            with progress.bar(title):
                run = self.command.run(self.engine, built, end.arch, end.user)
            if not run.aborts:
                self.journal.add(key, run)
        self.steps.append(Step(image=kind, applied=applied, run=run, resumed=kept is not None))
        what = f"GOOD with BAD's {first_few(applied)}" if applied else kind.upper()
        word = "abort" if run.aborts else {"good": "passes", "bad": "fails", "skip": "skipped"}[run.verdict]
        log.info("%s, %s: %s (%s%s)", title, what, word, run.ending, ", from the last search" if kept else "")
        if run.aborts:
            raise Aborted
        return run
