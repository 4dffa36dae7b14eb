"""Confirming both ends, searching the changes between them, and putting the answer into words."""

import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from builder.cache import Cache, key_of, scratch
from builder.checks.report import first_few
from builder.engine.engine import Engine
from builder.errors import BadInput, redact
from builder.files import write_atomic
from builder.host.bases_lock import BasesLock
from builder.host.connect import connect
from builder.inventory.diff import Change, compare, value_changes
from builder.inventory.harmless import shareable_line
from builder.spec.model import Spec
from builder.spec.target import parse_arch
from builder.tickets.bisect.changes import Group, ImagePair, Outside, group_changes
from builder.tickets.bisect.command import (
    FIRST_ABORT_STATUS,
    SKIP_STATUS,
    Aborted,
    Command,
    Journal,
    Run,
    Runner,
)
from builder.tickets.bisect.ends import End, EndImages
from builder.tickets.bisect.result import Answer, Bisection, rule_for
from builder.tickets.bisect.search import Applied, Smallest, Verdict, search
from builder.tickets.bisect.steps import StepImages
from builder.tickets.environment import STANDARD_INPUT, open_environment
from builder.tickets.paste.read import MAX_PASTE_BYTES
from builder.tickets.reproduce.reproduce import ReproduceOptions

log = logging.getLogger(__name__)

_LOGS = Cache("bisect-logs", str)


@dataclass(frozen=True, kw_only=True)
class BisectOptions:
    split: bool = False
    """Whether to move packages one by one, even where that breaks a requirement."""
    restart: bool = False
    """Whether to forget the runs of an interrupted search."""
    reproduce: ReproduceOptions = field(default_factory=ReproduceOptions)
    """How a paste becomes an image. Its architecture and base hold for images and locks too."""


def bisect(
    spec: Spec, bases: BasesLock, good: str, bad: str, command: Command, options: BisectOptions
) -> Bisection:
    """Returns the smallest change of packages from `good` to `bad` that makes `command` fail, or why not."""
    if good == bad:
        raise BadInput(f"GOOD and BAD are both {'standard input' if good == STANDARD_INPUT else good}")
    logs = _LOGS.path(key_of(good, bad))
    with _open_ends(spec, bases, (good, bad), options.reproduce, logs) as (engine, old, new):
        if old.arch != new.arch:
            raise BadInput(f"{good} is for {old.arch}, and {bad} is for {new.arch}")
        key = key_of(engine.host, old.image, new.image, command.checksum())
        runner = Runner(engine, command, Journal(key, restart=options.restart))
        pair = ImagePair(old.subject, new.subject, spec)
        try:
            answer = _Bisect(spec, old, new, pair, runner, options.split).answer()
            runner.journal.clear()
        except Aborted:
            answer = _aborted(runner.steps[-1].run)
        caveats = [f"{end.name}: {caveat}" for end in (old, new) for caveat in end.caveats]
        searched = any(step.image == "mixed" for step in runner.steps)
        return Bisection(
            good=good,
            bad=bad,
            answer=replace(answer, notes=(*answer.notes, *caveats)),
            changes=tuple(each.change for each in pair.changes.values()) if searched else (),
            steps=tuple(runner.steps),
        )


@contextmanager
def _open_ends(
    spec: Spec, bases: BasesLock, names: Sequence[str], options: ReproduceOptions, logs: Path
) -> Iterator[tuple[Engine, End, End]]:
    arch = parse_arch(options.choice.arch) if options.choice.arch else None
    with ExitStack() as opened:
        work = opened.enter_context(scratch())
        paths = [_saved_input(work) if name == STANDARD_INPUT else name for name in names]
        # Both are read first, so that a mistake in the second costs no build.
        environments = [opened.enter_context(open_environment(path, spec, arch=arch)) for path in paths]
        images = EndImages(connect(), spec, bases, replace(options, build=False), work, logs)
        good, bad = map(opened.enter_context, map(images.open, names, paths, environments))
        yield images.engine, good, bad


def _saved_input(folder: Path) -> str:
    """Returns a file that holds standard input, which has to be read more than once."""
    path = folder / "standard-input"
    write_atomic(path, sys.stdin.buffer.read(MAX_PASTE_BYTES + 1))
    return str(path)


@dataclass(frozen=True)
class _Bisect:
    spec: Spec
    good: End
    bad: End
    pair: ImagePair
    runner: Runner
    split: bool

    def answer(self) -> Answer:
        passing = self.runner.on_end("good", self.good)
        if passing.verdict != "good":
            summary = f"The command does not pass on GOOD ({passing.ending})."
            return Answer(outcome="good-fails", summary=summary, evidence=passing)
        failing = self.runner.on_end("bad", self.bad)
        if failing.verdict == "skip":
            summary = f"The command cannot test BAD (exit {SKIP_STATUS})."
            return Answer(outcome="inconclusive", summary=summary, evidence=failing)
        if failing.verdict == "good":
            return self._bad_passes(failing)
        if self.pair.obstacle and self.pair.versions_differ:
            summary = f"{self.pair.obstacle}."
            note = "`gpubake reproduce GOOD --base REF` rebuilds GOOD's packages on a base with BAD's Python"
            return Answer(outcome="inconclusive", summary=summary, outside=self._outside(), notes=(note,))
        if self.pair.obstacle or not self.pair.changes:
            summary = "The difference lies outside the packages: both ends have the same ones."
            return Answer(outcome="outside", summary=summary, evidence=failing, outside=self._outside())
        inventories = self.good.subject.inventory, self.bad.subject.inventory
        groups = group_changes(self.pair.changes, *inventories, self.spec, split=self.split)
        return self._search(groups, failing)

    def _search(self, groups: list[Group], failing: Run) -> Answer:
        log.info("Changed packages: %d. Groups that can move apart: %d", len(self.pair.changes), len(groups))
        runs: dict[Applied, Run] = {}
        with StepImages(self.runner.engine, self.good, self.bad, groups) as images:

            def test(applied: Applied) -> Verdict:
                names = [change.name for number in applied for change in _changes(groups[number])]
                runs[applied] = self.runner.on_mixed(self.good, names, lambda: images.build(applied))
                return runs[applied].verdict

            smallest = search([group.needs for group in groups], test)
        if smallest:
            return self._found(groups, smallest, runs[smallest.applied], failing)
        everything = runs.get(frozenset(range(len(groups))))
        if everything and everything.verdict == "good":
            summary = "The difference lies outside the packages: GOOD passes with all of BAD's."
            return Answer(outcome="outside", summary=summary, evidence=failing, outside=self._outside())
        summary = "No set of changes was seen to fail, because the command skipped those that might."
        return Answer(outcome="inconclusive", summary=summary, evidence=self.runner.steps[-1].run)

    def _found(self, groups: list[Group], smallest: Smallest, run: Run, failing: Run) -> Answer:
        culprits = tuple(_changes(groups[number]) for number in smallest.culprits)
        others = sorted(smallest.applied.difference(smallest.culprits))
        along = tuple(change for number in others for change in _changes(groups[number]))
        answer = Answer(outcome="found", summary="", culprits=culprits, along=along, evidence=run)
        if not smallest.proven:
            summary = f"These changes fail ({run.ending}). Fewer may too, but the command skipped those."
            return replace(answer, outcome="inconclusive", summary=summary)
        named = first_few(_described(change) for group in culprits for change in group)
        command = shareable_line(redact(self.runner.command.text))
        rule = rule_for(culprits, f"with {named}, this fails: {command}")
        count = sum(map(len, culprits))
        subject = "This change makes" if count == 1 else f"These {count} changes together make"
        notes = tuple(self._notes(culprits, run, failing, has_rule=rule is not None))
        return replace(answer, summary=f"{subject} the command fail ({run.ending}).", rule=rule, notes=notes)

    def _notes(
        self, culprits: Sequence[Sequence[Change]], run: Run, failing: Run, *, has_rule: bool
    ) -> Iterator[str]:
        if not run.is_like(failing):
            ending = ": ".join([failing.ending, *failing.output[-1:]])
            yield (
                f"BAD itself ends otherwise ({ending}), so this may be another fault; "
                f"let the command exit {SKIP_STATUS} on any failure but the one that you seek"
            )
        for group in culprits:
            if len(group) > 1 and not self.split:
                yield f"{first_few(c.name for c in group)} were only tried together; --split tries them apart"
        if not has_rule:
            yield from map(_without_rule, (group[0] for group in culprits))

    def _bad_passes(self, run: Run) -> Answer:
        summary = "The command passes on BAD too."
        if not self.bad.stated:
            return Answer(outcome="bad-passes", summary=summary, evidence=run)
        summary += " Only its packages were rebuilt, so the difference may lie outside the packages."
        return Answer(outcome="bad-passes", summary=summary, evidence=run, outside=self._stated_outside())

    def _outside(self) -> Outside:
        outside = self.pair.outside()
        old, new = (
            {"user": end.user or "root", "working folder": end.workdir} for end in (self.good, self.bad)
        )
        return replace(outside, platform=(*outside.platform, *value_changes(old, old, new)))

    def _stated_outside(self) -> Outside:
        """Returns what the pastes themselves say of their machines and variables."""
        old, new = (end.stated or end.subject.inventory for end in (self.good, self.bad))
        stated = compare(old, new, self.spec)
        return Outside(platform=stated.platform, environment=stated.environment)


def _aborted(run: Run) -> Answer:
    number = (run.status or 0) - FIRST_ABORT_STATUS
    cause = next((f", as after {each.name}" for each in signal.Signals if each == number), "")
    notes = (
        "if a crash is the fault that you seek, end the command with `|| exit 1`",
        "the same bisect goes on from this run",
    )
    summary = f"The command exited with {run.status}{cause}. A status of {FIRST_ABORT_STATUS} or more aborts."
    return Answer(outcome="aborted", summary=summary, evidence=run, notes=notes)


def _changes(group: Group) -> tuple[Change, ...]:
    return tuple(each.change for each in group.changes)


def _described(change: Change) -> str:
    return f"{change.name} {change.after}" if change.after else f"no {change.name}"


def _without_rule(change: Change) -> str:
    if change.after is None:
        return f'a rule cannot add a package; add "{change.name}" to `requires` under [stack]'
    return f"no rule on versions can tell GOOD's {change.name} from BAD's; pass GOOD's wheel with --wheel"
