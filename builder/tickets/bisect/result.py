"""What a bisect found, and the rule that keeps those changes out of later locks."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import tomlkit

from builder.inventory.diff import Change
from builder.spec.environment import parsed
from builder.spec.fields import covers
from builder.tickets.bisect.changes import Outside
from builder.tickets.bisect.command import Run, Step

FORMAT = 1

Outcome = Literal["found", "outside", "inconclusive", "good-fails", "bad-passes", "aborted"]


@dataclass(frozen=True, kw_only=True)
class Answer:
    outcome: Outcome
    summary: str
    culprits: tuple[tuple[Change, ...], ...] = ()
    """The groups of changes that the failure needs. Those of one group were never tried apart."""
    along: tuple[Change, ...] = ()
    """The changes that the culprits require, and that pass without them."""
    evidence: Run | None = None
    """The run that the summary speaks of."""
    rule: str | None = None
    outside: Outside = field(default_factory=Outside)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Bisection:
    good: str
    bad: str
    answer: Answer
    changes: tuple[Change, ...]
    """Every change of a package from GOOD to BAD."""
    steps: tuple[Step, ...]

    def to_json(self) -> dict[str, Any]:
        answer = self.answer
        return {
            "format": FORMAT,
            "good": self.good,
            "bad": self.bad,
            "outcome": answer.outcome,
            "summary": answer.summary,
            "culprits": [
                asdict(change) | {"group": number}
                for number, group in enumerate(answer.culprits)
                for change in group
            ],
            "along": list(map(asdict, answer.along)),
            "output": answer.evidence.output if answer.evidence else [],
            "rule": answer.rule,
            "outside": asdict(answer.outside),
            "notes": answer.notes,
            "changes": list(map(asdict, self.changes)),
            "runs": [step.to_json() for step in self.steps],
        }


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
