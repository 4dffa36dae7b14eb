"""Confirming both ends, searching the changes between them, and putting the answer into words and a rule."""

import logging
import re
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import tomlkit

from builder.checks.report import first_few
from builder.errors import BadInput, redact
from builder.inventory.diff import Change, compare, value_changes
from builder.inventory.harmless import shareable_line
from builder.spec.environment import parsed
from builder.spec.fields import covers
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.tickets.bisect.changes import Group, ImagePair, Outside, group_changes
from builder.tickets.bisect.command import FIRST_ABORT_STATUS, SKIP_STATUS, Aborted, Command, Run, Runner
from builder.tickets.bisect.ends import open_ends
from builder.tickets.bisect.search import Applied, Smallest, Verdict, search
from builder.tickets.bisect.steps import StepImages
from builder.tickets.environment import STANDARD_INPUT
from builder.tickets.reproduce.plan import ReproduceOptions

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass(frozen=True)
class Answer:
    outcome: Literal["found", "outside", "inconclusive", "good-fails", "bad-passes", "aborted"]
    summary: str
    evidence: Run | None = None
    """The run that the summary speaks of."""
    outside: Outside = field(default_factory=Outside)
    culprits: Sequence[Sequence[Change]] = ()
    """The groups of changes that the failure needs. Those of one group were never tried apart."""
    along: Sequence[Change] = ()
    """The changes that the culprits require, and that pass without them."""
    rule: str | None = None
    notes: Sequence[str] = ()
    changes: Sequence[Change] = ()
    """Every change of a package from GOOD to BAD, if they were searched."""
    steps: Sequence[dict[str, Any]] = ()

    def to_json(self, good: str, bad: str) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "good": good,
            "bad": bad,
            "outcome": self.outcome,
            "summary": self.summary,
            "culprits": [asdict(c) | {"group": n} for n, group in enumerate(self.culprits) for c in group],
            "along": list(map(asdict, self.along)),
            "output": self.evidence.output if self.evidence else [],
            "rule": self.rule,
            "outside": asdict(self.outside),
            "notes": self.notes,
            "changes": list(map(asdict, self.changes)),
            "runs": self.steps,
        }


def bisect(project: Project, good: str, bad: str, command: Command, options: ReproduceOptions) -> Answer:
    """Returns the smallest change of packages from `good` to `bad` that makes `command` fail, or why not.

    `options` say how a paste becomes an image. Their architecture and base hold for images and locks too.
    """
    if good == bad:
        raise BadInput(f"GOOD and BAD are both {'standard input' if good == STANDARD_INPUT else good}")
    with ExitStack() as opened:
        old, new = open_ends(project, (good, bad), options, opened)
        if old.arch != new.arch:
            raise BadInput(f"{good} is for {old.arch}, and {bad} is for {new.arch}")
        runner = Runner(command, old, new)
        bisection = _Bisection(runner, project.spec)
        try:
            answer = bisection.answer()
            runner.forget()
        except Aborted as aborted:
            answer = _aborted(*aborted.args)
    notes = [*answer.notes, *(f"{end.name}: {caveat}" for end in (old, new) for caveat in end.caveats)]
    return replace(answer, notes=notes, changes=bisection.searched, steps=runner.steps)


class _Bisection:
    def __init__(self, runner: Runner, spec: Spec) -> None:
        self.runner, self.spec, self.good, self.bad = runner, spec, runner.good, runner.bad
        self.searched: list[Change] = []

    def answer(self) -> Answer:
        passing = self.runner.run("good", lambda: self.good.image)
        if passing.verdict != "good":
            return Answer("good-fails", f"The command does not pass on GOOD ({passing.ending}).", passing)
        failing = self.runner.run("bad", lambda: self.bad.image)
        if failing.verdict == "skip":
            return Answer("inconclusive", f"The command cannot test BAD (exit {SKIP_STATUS}).", failing)
        if failing.verdict == "good":
            return self._bad_passes(failing)
        pair = ImagePair(self.good.subject, self.bad.subject, self.spec)
        if pair.obstacle and pair.versions_differ:
            note = "`gpubake reproduce GOOD --base REF` rebuilds GOOD's packages on a base with BAD's Python"
            return Answer("inconclusive", f"{pair.obstacle}.", outside=self._outside(pair), notes=[note])
        if pair.obstacle or not pair.changes:
            summary = "The difference lies outside the packages: both ends have the same ones."
            return Answer("outside", summary, failing, self._outside(pair))
        return self._search(pair, failing)

    def _search(self, pair: ImagePair, failing: Run) -> Answer:
        groups = group_changes(pair, split=self.runner.command.split)
        log.info("Changed packages: %d. Groups that can move apart: %d", len(pair.changes), len(groups))
        self.searched = list(pair.changes.values())
        runs: dict[Applied, Run] = {}
        with StepImages(self.good, self.bad, groups) as images:

            def test(applied: Applied) -> Verdict:
                names = sorted(change.name for number in applied for change in groups[number].changes)
                runs[applied] = self.runner.run("mixed", lambda: images.build(applied), names)
                return runs[applied].verdict

            smallest = search([group.needs for group in groups], test)
        if smallest:
            return self._found(groups, smallest, runs[smallest.applied], failing)
        everything = runs.get(frozenset(range(len(groups))))
        if everything and everything.verdict == "good":
            summary = "The difference lies outside the packages: GOOD passes with all of BAD's."
            return Answer("outside", summary, failing, self._outside(pair))
        summary = "No set of changes was seen to fail, because the command skipped those that might."
        return Answer("inconclusive", summary, [*runs.values()][-1])

    def _found(self, groups: list[Group], smallest: Smallest, run: Run, failing: Run) -> Answer:
        culprits = [groups[number].changes for number in smallest.culprits]
        others = sorted(smallest.applied.difference(smallest.culprits))
        along = [change for number in others for change in groups[number].changes]
        if not smallest.proven:
            summary = f"These changes fail ({run.ending}). Fewer may too, but the command skipped those."
            return Answer("inconclusive", summary, run, culprits=culprits, along=along)
        named = [f"{c.name} {c.after}" if c.after else f"no {c.name}" for group in culprits for c in group]
        command = shareable_line(redact(self.runner.command.text))
        rule = rule_for(culprits, f"with {first_few(named)}, this fails: {command}")
        subject = "This change makes" if len(named) == 1 else f"These {len(named)} changes together make"
        notes = list(self._notes(culprits, run, failing))
        notes += [] if rule else [_without_rule(group[0]) for group in culprits]
        summary = f"{subject} the command fail ({run.ending})."
        return Answer("found", summary, run, culprits=culprits, along=along, rule=rule, notes=notes)

    def _notes(self, culprits: Sequence[Sequence[Change]], run: Run, failing: Run) -> Iterator[str]:
        if not run.is_like(failing):
            ending = ": ".join([failing.ending, *failing.output[-1:]])
            yield (
                f"BAD itself ends otherwise ({ending}), so this may be another fault; "
                f"let the command exit {SKIP_STATUS} on any failure but the one that you seek"
            )
        for group in culprits:
            if len(group) > 1 and not self.runner.command.split:
                yield f"{first_few(c.name for c in group)} were only tried together; --split tries them apart"

    def _bad_passes(self, run: Run) -> Answer:
        """Of a paste only the packages ran, so the answer shows what it says of its machine and variables."""
        summary = "The command passes on BAD too."
        if not self.bad.stated:
            return Answer("bad-passes", summary, run)
        summary += " Only its packages were rebuilt, so the difference may lie outside the packages."
        stated = compare(self.good.stated or self.good.subject.inventory, self.bad.stated, self.spec)
        return Answer("bad-passes", summary, run, Outside(stated.platform, stated.environment))

    def _outside(self, pair: ImagePair) -> Outside:
        outside, ends = pair.outside(), (self.good, self.bad)
        old, new = ({"user": end.user or "root", "working folder": end.workdir} for end in ends)
        return replace(outside, platform=(*outside.platform, *value_changes(old, old, new)))


def _aborted(run: Run) -> Answer:
    number = (run.status or 0) - FIRST_ABORT_STATUS
    cause = next((f", as after {each.name}" for each in signal.Signals if each == number), "")
    summary = f"The command exited with {run.status}{cause}. A status of {FIRST_ABORT_STATUS} or more aborts."
    crash = "if a crash is the fault that you seek, end the command with `|| exit 1`"
    return Answer("aborted", summary, run, notes=[crash, "the same bisect goes on from this run"])


def _without_rule(change: Change) -> str:
    if change.after is None:
        return f'a rule cannot add a package; add "{change.name}" to `requires` under [stack]'
    return f"no rule on versions can tell GOOD's {change.name} from BAD's; pass GOOD's wheel with --wheel"


def rule_for(culprits: Sequence[Sequence[Change]], reason: str) -> str | None:
    """Returns a rule as TOML, or None if no rule on versions can tell BAD from GOOD.

    Each culprit is a group of changes that move together. The fault needs all the groups, so it is enough to
    keep one package of one group from changing. Of two groups, only the two together are refused.
    """
    leads = [lead for group in culprits if (lead := next(filter(_avoiding, group), None))]
    if not leads:
        return None
    words = "-".join(f"{change.name}-{change.after}" for change in leads[:2])
    rule: dict[str, Any] = {"id": re.sub(r"[^a-z0-9.]+", "-", f"bisect-{words}".lower())}
    first, last = leads[0], leads[:2][-1]
    if first is not last:
        rule["pair"] = tomlkit.inline_table()
        rule["pair"].update({"of": f"{first.name}=={first.after}", "with": _avoiding(last)})
    elif _covers_good(first):
        rule["pin"] = _avoiding(first)
    else:
        rule["forbid"] = f"{first.name}=={first.after}"
    return tomlkit.dumps({"rules": [rule | {"reason": reason, "optional": True}]})


def _avoiding(change: Change) -> str | None:
    """Returns a requirement that allows GOOD's version and not BAD's, or None if there is none."""
    new, old = parsed(change.after or ""), parsed(change.before or "")
    if new is None or new == old:
        return None
    return f"{change.name}=={old}" if _covers_good(change) else f"{change.name}!={new}"


def _covers_good(change: Change) -> bool:
    """Returns whether ==BAD matches GOOD's version too, as ==1.0 matches 1.0+cu130."""
    old = parsed(change.before or "")
    return old is not None and covers(f"{change.name}=={change.after}", change.name, old)
