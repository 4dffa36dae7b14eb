"""`gpubake diagnose`: the cause of a ticket, and the other faults of the environment that it shows."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from builder.checks.report import first_few
from builder.checks.rules.context import RuleContext
from builder.checks.rules.judge import judge
from builder.findings import Finding, has_errors
from builder.inventory.diff import Difference, compare
from builder.inventory.harmless import shareable_line
from builder.inventory.model import Inventory
from builder.spec.model import Spec
from builder.tickets.clues import read_clues, with_clues, with_proofs
from builder.tickets.paste.model import Paste, public_url
from builder.tickets.paste.read import empty_paste
from builder.tickets.paste.sections import is_said_to_work
from builder.tickets.paste_checks import command_to_ask, has_uncertain_build, machine_findings, open_questions
from builder.tickets.symptoms.ranking import find_cause
from builder.tickets.symptoms.ticket import Cause, Ticket
from builder.tickets.symptoms.wording import find_sightings, symptoms_of
from builder.tickets.wheel_finder import WheelFinder, infer_target

log = logging.getLogger(__name__)

_MOST_OTHERS, _MOST_QUOTES, _QUOTE_END = 8, 6, 120
_ASK_BY_CHECK = {
    "driver": "nvidia-smi",
    "jit": "nvcc --version",
    "user": "id",
    "host": "",
    "offline": "",
    "lock": "",
}
_URL = re.compile(r"(?<![\w+.-])[a-z][\w+.-]{0,20}://[^\s'\"]+", re.I)


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    paste: Paste
    cuda: str | None
    cause: Cause | None
    findings: tuple[Finding, ...]
    """The cause's finding comes first."""
    guesses: tuple[str, ...]
    ask: str | None
    """A command for the customer to run, whose output would answer the open questions."""
    differences: tuple[Difference, ...] = ()
    """From each other environment in the ticket to the one that it is about."""

    @property
    def verdict(self) -> Literal["broken", "cannot-tell", "suspect", "coherent"]:
        if has_errors(self.findings):
            return "broken"
        severities = {finding.severity for finding in self.findings}
        if self.ask or "skipped" in severities:
            return "cannot-tell"
        return "suspect" if "warning" in severities else "coherent"

    @property
    def environment(self) -> dict[str, str | None]:
        inventory = self.paste.inventory
        keys = ("arch", "cuda", "python", "toolkit", "glibc", "gpu", "driver")
        return {key: getattr(inventory, key) for key in keys} | {"cuda": self.cuda}

    @property
    def evidence(self) -> dict[int, str]:
        """The lines that support the cause, by number. Each is shareable, and cut to a readable length."""
        wanted = list(dict.fromkeys(self.cause.lines if self.cause else ()))[:_MOST_QUOTES]
        lines = (line for line in self.paste.lines if line.number in wanted)
        texts = {line.number: shareable_line(" ".join(line.text.split())) for line in lines}
        cut = rf"(?<=^.{{{_QUOTE_END}}}).{{6,}}(?=.{{{_QUOTE_END}}}$)"
        return {number: re.sub(cut, " ... ", text, count=1) for number, text in texts.items()}

    def to_json(self) -> dict[str, Any]:
        paste, cause = self.paste, self.cause
        return {
            "verdict": self.verdict,
            "cause": cause
            and {
                **cause.finding.to_json(),
                "sure": cause.sure,
                "evidence": [{"line": number, "text": text} for number, text in self.evidence.items()],
                "candidates": list(cause.candidates),
                "symptom": cause.symptom,
            },
            "findings": [finding.to_json() for finding in self.findings],
            "ask": self.ask,
            "environment": self.environment,
            "guesses": list(self.guesses),
            "formats": list(paste.formats),
            "images": list(paste.images),
            "packages": [{"name": p.name, "version": p.version} for p in paste.inventory.packages.values()],
            "unread_lines": list(paste.unread),
            "differences": [difference.to_json() for difference in self.differences],
        }


def diagnose(spec: Spec, paste: Paste, *, offline: bool = False) -> Diagnosis:
    """Returns the ticket's cause and findings, the guesses behind them, and what to ask the customer next."""
    # With no credentials in the lines, a finding can name any of their addresses.
    lines = (each._replace(text=_URL.sub(lambda url: public_url(url[0]), each.text)) for each in paste.lines)
    paste, finder = replace(paste, lines=tuple(lines)), WheelFinder(spec, offline=offline)
    sightings = list(find_sightings(paste.lines, symptoms_of(spec)))
    clues = read_clues(
        paste, spec, sightings, (n for names in finder.shipped_modules.values() for n in names)
    )
    if paste.is_empty and not (sightings or clues.errors or clues.versions or clues.facts or clues.commands):
        raise empty_paste(paste)
    proved = with_proofs(paste.inventory, clues, sightings)
    inventory, guesses = _with_facts(with_clues(proved, clues, spec), finder)
    context = RuleContext(inventory, spec, None)
    judged = [*_judged(inventory, proved, paste, spec), *machine_findings(context)]
    ticket = Ticket(paste, clues, context, finder)
    cause, findings = find_cause(ticket, sightings, judged)
    differences = [_difference(other, paste, spec) for other in paste.others[:_MOST_OTHERS]]
    findings += [*paste.findings(), *_of_others(paste, differences, finder)]
    for index, error in finder.failed_indexes.items():
        message = f"the index {index} did not answer, so only the shipped facts about its wheels were used"
        findings.append(Finding(check="rules", severity="skipped", message=message, why=error.message))
    if unread := sorted(ticket.releases.unread):
        message = (
            f"the releases of {first_few(unread)} could not be read, so the error was not looked up there"
        )
        findings.append(Finding(check="imports", severity="skipped", message=message))
    command = command_to_ask(paste, findings)
    questions = list(open_questions(paste, context, command))
    is_open = (has_uncertain_build(findings) and not inventory.complete) or any(
        command in each.fix for each in questions
    )
    ask = command if is_open else None
    if cause and cause.sure == "likely" and not cause.ask and not inventory.complete:
        cause = replace(cause, ask=_ASK_BY_CHECK.get(cause.finding.check, command))
    if cause and (cause.symptom or cause.ask or clues.errors):
        ask = cause.ask or None
    explained = {*(cause.lines if cause else ()), *clues.shown_at.values()}
    return Diagnosis(
        paste=replace(
            paste, inventory=inventory, unread=tuple(n for n in paste.unread if n not in explained)
        ),
        cuda=context.cuda,
        cause=cause,
        findings=(*findings, *questions),
        guesses=(*paste.guesses, *clues.guesses, *guesses),
        ask=ask,
        differences=tuple(differences),
    )


def _judged(inventory: Inventory, stated: Inventory, paste: Paste, spec: Spec) -> Iterator[Finding]:
    """Yields the findings. One is only a warning if it rests on a clue, or on a paste that may be two."""
    findings = judge(inventory, spec)
    proved = findings
    if inventory.packages.keys() != stated.packages.keys() or any(
        getattr(inventory, key) != getattr(stated, key) for key in ("cuda", "gpu", "arch", "python", "driver")
    ):
        proved = judge(replace(stated, packages={n: inventory.packages[n] for n in stated.packages}), spec)
    errors = {(each.check, each.packages) for each in proved if each.severity == "error"}
    for finding in findings:
        mixed = any(name in finding.packages or spec.component_of(name) for name in paste.repeated)
        doubtful = finding.severity == "error" and (mixed or (finding.check, finding.packages) not in errors)
        yield replace(finding, severity="warning") if doubtful else finding


def _difference(other: Paste, paste: Paste, spec: Spec) -> Difference:
    before = replace(other.inventory, source=other.label or "the earlier list")
    return compare(before, replace(paste.inventory, source=paste.label or "the last list"), spec)


def _of_others(paste: Paste, differences: Sequence[Difference], finder: WheelFinder) -> Iterator[Finding]:
    """Yields a warning for each other environment, and its errors unless it is said to work."""
    if len(paste.others) > len(differences):
        message = (
            f"{len(paste.others) - len(differences)} more environments are in the paste, and were not judged"
        )
        yield Finding(
            check="rules", severity="skipped", message=message, fix="give each in a file of its own"
        )
    for other, difference in zip(paste.others, differences, strict=False):
        changes = [each for each in (*difference.gpu_stack, *difference.packages) if each.kind != "not-shown"]
        listed = first_few(
            f"{each.name} {each.after or 'absent'} against {each.before or 'absent'}" for each in changes
        )
        yield Finding(
            check="rules",
            severity="warning",
            message=f"the paste holds two environments, and {difference.after!r} is judged here"
            + (f". It differs from {difference.before!r}: {listed}" if listed else ""),
            packages=tuple(each.name for each in changes),
            fix="`gpubake bisect` finds the change that matters, given each in a file of its own",
        )
        if not is_said_to_work(other.label):
            for finding in judge(_with_facts(other.inventory, finder)[0], finder.spec):
                if finding.severity == "error":
                    yield replace(finding, message=f"in {difference.before!r}, {finding.message}")


def _with_facts(inventory: Inventory, finder: WheelFinder) -> tuple[Inventory, list[str]]:
    """Returns the inventory with its wheels' requirements filled in, and the guesses that this took."""
    if all(package.requires is not None for package in inventory.packages.values()):
        return inventory, []
    if not finder.offline:
        log.info("Reading the published wheels of %d packages", len(inventory.packages))
    target, guesses = infer_target(inventory, finder)
    described = finder.with_facts(inventory, target)
    read = any(package.requires is not None for package in described.packages.values())
    return described, guesses if read else []
