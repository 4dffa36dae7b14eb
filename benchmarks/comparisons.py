"""The build rows and their limits. Each figure is reported as soon as all its measurements are in."""

import json
import logging
import statistics
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from benchmarks import peer
from benchmarks.measure import Figure
from builder.files import write_atomic

log = logging.getLogger("builder.benchmarks")


@dataclass(frozen=True)
class Comparison:
    row: str
    work: str
    ours: tuple[str, ...]
    """The names of the measurements that add up to gpubake's side."""
    theirs: tuple[str, ...] = ()
    limit: float | None = None
    unit: str = "s"
    peer_name: str = peer.NAME

    @property
    def needs(self) -> tuple[str, ...]:
        return (*self.ours, *self.theirs)


_COLD, _PEER, _OWN = ("cold",), ("peer",), "a cold build"
_COMPARISONS = (
    Comparison("cold", "Cold build, until the image can run", _COLD, _PEER, 0.4),
    Comparison("gate", "Cold build and the whole gate", ("cold", "gate"), _PEER, 0.65),
    Comparison("gate", "The gate alone", ("gate",), _COLD, peer_name=_OWN),
    Comparison("push", "Cold build into a registry, no engine", ("push",), ("peer", "peer push"), 0.25),
    Comparison("squashfs", "Cold build to a .sqsh", ("writer", "squashfs"), ("peer", "peer squashfs"), 0.5),
    Comparison("disk", "Peak disk with an engine", ("cold disk",), limit=23, unit="GB"),
    Comparison("disk", "Peak disk with no engine", ("push disk",), limit=8, unit="GB"),
    Comparison("memory", "Peak memory of the writer", ("writer memory",), limit=1.5, unit="GB"),
    Comparison("size", "Compressed size", ("size",), ("peer size",), 1.05, "MB"),
    Comparison("cores", "The writer on one core", ("one core",), ("two cores",), peer_name="two cores"),
    Comparison("noop", "image, with nothing changed", ("noop",), _COLD, 0.02, peer_name=_OWN),
    Comparison("edit", "Rebuild after an edit to a copied file", ("edit",), _COLD, 0.05, peer_name=_OWN),
    Comparison("static", "Static checks of the image", ("static",), ("sha256sum",), 1, peer_name="sha256sum"),
    Comparison("static", "Peak memory of the static checks", ("static memory",), limit=1, unit="GB"),
    Comparison("cross", "Cold build for the other architecture", ("cross",), _COLD, 1.2, peer_name=_OWN),
    Comparison("zstd", "Cold build", _COLD, ("peer zstd",), peer_name=f"{peer.NAME} with zstd"),
    Comparison("source", "Rebuild from a new commit", ("source",), ("peer source",), 0.1),
    Comparison(
        "source",
        "Rebuild from a new commit",
        ("source",),
        ("peer careful source",),
        peer_name="one that installs dependencies first",
    ),
)
_REPEATED = {"cold", "cold disk", "gate", "writer", "writer memory", "push", "push disk", "peer", "peer push"}


def comparisons(rows: Collection[str], bumped: Collection[str], stack: str) -> list[Comparison]:
    found = [each for each in _COMPARISONS if each.row in rows]
    for name in bumped:
        work, limit = f"Rebuild after a bump of {name}", 0.04 if name == stack else 0.2
        sent = f"Bytes to push after a bump of {name}"
        found.append(Comparison("bump", work, (f"bump {name}",), ("peer bump",), limit))
        found.append(Comparison("bump", sent, (f"bump {name} size",), ("peer bump size",), 0.05, "MB"))
    return found


class Measurements:
    """One build can take a fifth longer than the next, so the median counts. Of peaks, the highest does."""

    def __init__(
        self, asked: list[Comparison], runs: int, report: Callable[[Figure], None], peer_file: Path | None
    ) -> None:
        self.pending, self._runs, self._report, self._peer_file = asked, runs, report, peer_file
        self._values: dict[str, list[float]] = {}
        if peer_file and peer_file.exists():
            self._values = json.loads(peer_file.read_bytes())
            log.info("Taken from %s, and not measured again: %s", peer_file, self._values)

    def lacks(self, *names: str) -> bool:
        """Returns whether a figure still waits for one of these measurements."""
        return any(name in each.needs and not self._has(name) for each in self.pending for name in names)

    def add(self, name: str, value: float) -> None:
        log.info("Measured %s: %.2f", name, value)
        self._values.setdefault(name, []).append(value)
        if self._peer_file:
            theirs = {name: values for name, values in self._values.items() if name.startswith("peer")}
            write_atomic(self._peer_file, json.dumps(theirs))
        self._report_those(self._has)

    def finish(self) -> None:
        """Reports the figures that have fewer runs than were asked for."""
        self._report_those(self._values.__contains__)

    def _has(self, name: str) -> bool:
        return len(self._values.get(name, ())) >= (self._runs if name in _REPEATED else 1)

    def _report_those(self, known: Callable[[str], bool]) -> None:
        for each in [each for each in self.pending if all(map(known, each.needs))]:
            self.pending.remove(each)
            typical = max if each.unit == "GB" else statistics.median
            ours, theirs = (sum(typical(self._values[n]) for n in side) for side in (each.ours, each.theirs))
            peer_name = each.peer_name if theirs else ""
            self._report(Figure(each.work, ours, each.unit, theirs or None, peer_name, each.limit))
