"""`gpubake diagnose`: the cause of a ticket, and the other faults of the environment that it shows."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any, Literal

from packaging.version import Version

from builder.checks.report import first_few
from builder.checks.rules.context import RuleContext
from builder.checks.rules.judge import judge
from builder.checks.rules.requirements import edges
from builder.findings import Finding, has_errors
from builder.inventory.builds import (
    base_name,
    cuda_of_driver,
    driver_floor,
    first_driver,
    framework_name,
    major_of,
    with_version,
)
from builder.inventory.diff import Difference, compare
from builder.inventory.harmless import shareable_line
from builder.inventory.model import Inventory
from builder.spec.environment import parsed
from builder.spec.model import Spec
from builder.tickets.clues import Clues
from builder.tickets.paste.model import UNLISTED, Paste, public_url
from builder.tickets.paste.read import empty_paste
from builder.tickets.paste.sections import is_said_to_work
from builder.tickets.symptoms.ranking import find_cause
from builder.tickets.symptoms.ticket import ASK_FOR_LIST, ASK_TO_COLLECT, Cause, Ticket
from builder.tickets.symptoms.wording import find_sightings, symptoms_of
from builder.tickets.wheel_finder import WheelFinder, infer_target

log = logging.getLogger(__name__)

_MOST_OTHERS, _MOST_QUOTES, _QUOTE_END = 8, 6, 120
# Nobody filters a list and leaves this many rows, so asking for the list again would bring nothing new.
_LONG_LIST = 50
_ASK_BY_CHECK = {"driver": "nvidia-smi", "jit": "nvcc --version", "user": "id"}
_NOTHING_TO_ASK = ("host", "offline", "lock")
_URL = re.compile(r"(?<![\w+.-])[a-z][\w+.-]{0,20}://[^\s'\"]+", re.I)


@dataclass(frozen=True)
class Diagnosis:
    paste: Paste
    cuda: str | None
    cause: Cause | None
    findings: tuple[Finding, ...]
    """The cause's finding comes first."""
    guesses: tuple[str, ...]
    ask: str | None
    """A command for the customer to run, whose output would answer the open questions."""
    differences: Sequence[Difference]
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
    clues = Clues(paste, spec, sightings, chain.from_iterable(finder.shipped_modules.values()))
    if paste.is_empty and not (sightings or clues.errors or clues.versions or clues.facts or clues.commands):
        raise empty_paste(paste)
    proved = clues.with_proofs(paste.inventory, sightings)
    inventory, guesses = _with_facts(clues.with_guesses(proved), finder)
    ticket = Ticket(paste, clues, RuleContext(inventory, spec, None), finder)
    cause, findings = find_cause(ticket, sightings, [*_judged(ticket, proved), *_machine_findings(ticket)])
    differences = [_difference(other, paste, spec) for other in paste.others[:_MOST_OTHERS]]
    findings += [*paste.findings(), *_of_others(paste, differences, finder), *_unanswered(ticket)]
    # Only a package's files show which build of its version is installed.
    uncertain_build = any((each.severity, each.check) == ("warning", "linkage") for each in findings)
    is_long = len(paste.inventory.packages) >= _LONG_LIST
    command = ASK_TO_COLLECT if uncertain_build or is_long else ASK_FOR_LIST
    questions = list(_open_questions(ticket, f"ask for the output of: {command}"))
    is_open = (uncertain_build and not inventory.complete) or any(command in each.fix for each in questions)
    ask = command if is_open else None
    if cause and cause.sure == "likely" and not (cause.ask or inventory.complete):
        check = cause.finding.check
        cause = replace(cause, ask="" if check in _NOTHING_TO_ASK else _ASK_BY_CHECK.get(check, command))
    if cause and (cause.symptom or cause.ask or clues.errors):
        ask = cause.ask or None
    explained = {*(cause.lines if cause else ()), *clues.shown_at.values()}
    unread = tuple(number for number in paste.unread if number not in explained)
    paste = replace(paste, inventory=inventory, unread=unread)
    guessed = (*paste.guesses, *clues.guesses, *guesses)
    return Diagnosis(paste, ticket.context.cuda, cause, (*findings, *questions), guessed, ask, differences)


def _judged(ticket: Ticket, stated: Inventory) -> Iterator[Finding]:
    """Yields the findings. One is only a warning if it rests on a clue, or on a paste that may be two."""
    inventory, spec, paste = ticket.inventory, ticket.spec, ticket.paste
    findings = proved = judge(inventory, spec)
    facts = attrgetter("cuda", "gpu", "arch", "python", "driver")
    if inventory.packages.keys() != stated.packages.keys() or facts(inventory) != facts(stated):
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
    if more := len(paste.others) - len(differences):
        message = f"{more} more environments are in the paste, and were not judged"
        yield _skipped("rules", message, fix="give each in a file of its own")
    for other, difference in zip(paste.others, differences, strict=False):
        changes = [each for each in (*difference.gpu_stack, *difference.packages) if each.kind != "not-shown"]
        listed = first_few(f"{c.name} {c.after or 'absent'} against {c.before or 'absent'}" for c in changes)
        message = f"the paste holds two environments, and {difference.after!r} is judged here"
        message += f". It differs from {difference.before!r}: {listed}" if listed else ""
        fix = "`gpubake bisect` finds the change that matters, given each in a file of its own"
        names = tuple(each.name for each in changes)
        yield Finding(check="rules", severity="warning", message=message, packages=names, fix=fix)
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


def _machine_findings(ticket: Ticket) -> Iterator[Finding]:
    """Yields a warning for a toolkit, driver or GPU that does not suit the packages' CUDA.

    None is an error, because a list cannot show which nvcc is used, or a compatibility libcuda.
    """
    inventory, spec, cuda = ticket.inventory, ticket.spec, ticket.context.cuda
    if cuda is None:
        return
    lead, gpu = inventory.packages.get(framework_name(spec) or ""), spec.gpus.get(inventory.gpu or "")
    warning = partial(Finding, severity="warning", packages=(lead.name,) if lead else ())
    nvcc = parsed(ticket.package(spec.support.compiler).version)
    toolkit = inventory.toolkit or (f"{nvcc.major}.{nvcc.minor}" if nvcc and nvcc.major else None)
    if toolkit and major_of(toolkit) != major_of(cuda):
        beside = f"{with_version(lead)}, a CUDA {cuda} build" if lead else f"CUDA {cuda} packages"
        why = "kernels compiled at run time would be built with one CUDA major and loaded beside another"
        fix = f"install a CUDA {major_of(cuda)} toolkit, and point CUDA_HOME at it"
        message = f"the CUDA toolkit is {toolkit}, beside {beside}"
        yield warning(check="cudart", message=message, why=why, fix=fix)
    if fault := _driver_fault(inventory, spec, cuda):
        message, why, least = fault
        yield warning(check="driver", message=message, why=why, fix=f"upgrade the driver to {least} or later")
    if gpu and not gpu.runs(cuda):
        message = f"{inventory.gpu} needs CUDA {gpu.first_cuda} or later, and this is CUDA {cuda}"
        why = f"builds for an older CUDA have no code of their own for sm_{gpu.sm}"
        fix = f"install builds for CUDA {gpu.first_cuda} or later"
        yield warning(check="gpu-arch", message=message, why=why, fix=fix)


def _driver_fault(inventory: Inventory, spec: Spec, cuda: str) -> tuple[str, str, int] | None:
    """Returns what is wrong, why, and the least driver that does, by the same tables as `check --driver`."""
    driver, gpu = inventory.driver, spec.gpus.get(inventory.gpu or "")
    if not (version := parsed(driver or "")):
        return None
    floor, has = driver_floor(cuda, spec) or 0, cuda_of_driver(spec, version.major)
    gpu_floor = (first_driver(spec, gpu.first_cuda) if gpu else None) or 0
    if version.major < gpu_floor:
        message = f"{inventory.gpu} needs driver {gpu_floor} or later, and the host has {driver}"
        why = "the kernel's driver must know the GPU, and no library replaces it"
        return message, why, max(floor, gpu_floor)
    if version.major < floor:
        why = "CUDA will not start, unless NVIDIA's forward-compatibility package is in use"
        if gpu and gpu.brand == "geforce":
            why = "CUDA will not start, and a GeForce has no forward compatibility"
        return f"driver {driver} is too old for CUDA {cuda}, which needs {floor} or later", why, floor
    if has and Version(has) < Version(cuda) and version.major <= (newest := max(map(int, spec.drivers))):
        message = f"driver {driver} is for CUDA {has}, and runs CUDA {cuda} by minor version compatibility"
        why = f"machine code runs, but PTX from a toolkit newer than {has} does not load"
        return message, f"{why}, and newer calls fail", first_driver(spec, cuda) or newest
    return None


def _skipped(check: str, message: str, *packages: str, why: str = "", fix: str = "") -> Finding:
    return Finding(check=check, severity="skipped", message=message, packages=packages, why=why, fix=fix)


def _unanswered(ticket: Ticket) -> Iterator[Finding]:
    """Yields what the indexes were asked and did not tell."""
    for index, error in ticket.finder.failed_indexes.items():
        message = f"the index {index} did not answer, so only the shipped facts about its wheels were used"
        yield _skipped("rules", message, why=error.message)
    if names := first_few(sorted(ticket.releases.unread)):
        message = f"the releases of {names} could not be read, so the error was not looked up there"
        yield _skipped("imports", message)


def _open_questions(ticket: Ticket, fix: str) -> Iterator[Finding]:
    """Yields a skipped finding for each thing that the paste shows too little to judge."""
    context, packages, images = ticket.context, ticket.inventory.packages, ticket.paste.images
    if not packages:
        if images:
            moved = "" if "@" in images[0] else " (a tag, which may have moved since)"
            fix = f"read the image itself{moved}: gpubake reproduce {images[0]}"
        yield _skipped("rules", "cannot tell: there is no package list", fix=fix)
        return
    if unread := sorted(name for name, package in packages.items() if package.requires is None):
        yield _skipped("rules", f"no wheel is available to read the requirements of {first_few(unread, 4)}")
    if _is_unfiltered(ticket):
        return
    lead = framework_name(ticket.spec)
    if lead and lead not in packages and not context.is_absent(lead):
        message = f"cannot tell which CUDA {lead} was built for: it is not shown"
        yield _skipped("linkage", message, lead, fix=fix)
    for rule, _ in context.rules:
        listed = [ticket.named(name) for name in rule.together if name in packages]
        # Of twins for each CUDA major, only one is expected.
        expected = (name for name in rule.together if base_name(name) == name)
        hidden = [name for name in expected if name not in packages and not context.is_absent(name)]
        if listed and hidden:
            message = f"cannot tell whether {listed[0]} matches what is not shown: {', '.join(hidden)}"
            yield _skipped("rules", message, *hidden, fix=fix)
    message = "the list may be partial, so a stray CUDA runtime or a gap may not show"
    yield _skipped("cudart", message, fix=fix)


def _is_unfiltered(ticket: Ticket) -> bool:
    """Whether the paste is complete, or is a list that shows everything its packages require."""
    if ticket.inventory.complete:
        return True
    lead = ticket.package(framework_name(ticket.spec) or ticket.spec.stack.name)
    if not lead.requires or {"pip freeze", "pip list", "conda list"}.isdisjoint(ticket.paste.formats):
        return False
    return {edge.name for edge in edges(ticket.context)} - UNLISTED <= ticket.inventory.packages.keys()
