"""Choosing the one cause of a ticket.

Every explanation is a candidate. The one with the best `Standing` wins. Within a standing, a failed install
comes before what then fails to import, and an earlier error before a later one. Of two explanations of one
line, the one with the stronger `Basis` wins, and then the one whose wording is narrower.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum, auto
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from builder.findings import Finding
from builder.inventory.builds import base_name
from builder.spec.fields import name_of
from builder.spec.load import packaged_constraints
from builder.spec.symptoms import PLACEHOLDER, Reasoning
from builder.tickets.clues import install_commands
from builder.tickets.symptoms import binaries, installing, names
from builder.tickets.symptoms.ticket import Basis, Cause, Ticket
from builder.tickets.symptoms.wording import NAME, Sighting, fill

_REASONING: dict[Reasoning, Callable[[Cause, Sighting, Ticket], Cause | None]] = {
    "module": names.explain_module,
    "name": names.explain_name,
    "argument": names.explain_argument,
    "package": names.explain_package,
    "library": binaries.explain_library,
    "library-version": binaries.explain_library_version,
    "symbol": binaries.explain_symbol,
    "compiler-target": binaries.explain_compiler_target,
    "gpu-code": binaries.explain_gpu_code,
    "driver": binaries.explain_driver,
    "conflict": installing.explain_conflict,
    "no-wheel": installing.explain_no_wheel,
    "image-tag": installing.explain_image_tag,
}
_LOADING = ("linkage", "symbols", "gpu-arch", "driver")
_CRASH = re.compile(r"segmentation fault|sigsegv|core dumped|terminate called|ImportError|OSError", re.I)
_API_ERROR = re.compile(r"(?:Import|Attribute|Type|ModuleNotFound)Error", re.I)
_MOST_FACTS, _MOST_SYMPTOMS, _MOST_CANDIDATES, _LONGEST_NOTE = 12, 4, 3, 3


class Standing(IntEnum):
    """How directly an explanation accounts for the ticket's failure, the best first."""

    ERROR = auto()
    """An error line that says what is wrong."""
    MISSING_MODULE = auto()
    """It often follows from another error."""
    WARNING = auto()
    """A `warning` symptom, or a warning that a binary did not load, before a vague error or none."""
    LIST = auto()
    """A fault of the package list that the error points to, or any if there is no error."""
    VAGUE_ERROR = auto()
    TRACEBACK = auto()
    """Only the shape of a traceback."""
    NOTE = auto()
    """Any other warning. It is never the cause."""


class _Candidate(NamedTuple):
    standing: Standing
    cause: Cause
    narrowness: int = 0

    def rank(self) -> tuple[int, ...]:
        is_install = self.cause.finding.check == "install"
        return self.standing, not is_install, *self.cause.lines[:1], self.cause.basis, -self.narrowness


def find_cause(
    ticket: Ticket, sightings: Sequence[Sighting], judged: Sequence[Finding]
) -> tuple[Cause | None, list[Finding]]:
    """Returns the cause, and all findings with the cause's first."""
    candidates = list(_from_symptoms(ticket, sightings, judged))
    vague = [each.cause for each in candidates if each.standing is Standing.VAGUE_ERROR]
    not_loaded = [each.lines[0] for each in vague if each.finding.check in (*_LOADING, "imports")]
    if listed := _from_list(ticket, judged, not_loaded):
        candidates.append(_Candidate(Standing.LIST, listed))
    if not any(each.cause.basis < Basis.WORDED and each.standing is Standing.ERROR for each in candidates):
        call = names.failed_import(ticket)
        standing = Standing.ERROR if call and call.basis < Basis.WORDED else Standing.TRACEBACK
        candidates += [_Candidate(standing, call)] if call else []
    candidates.sort(key=_Candidate.rank)
    cause = candidates[0].cause if candidates and candidates[0].standing < Standing.NOTE else None
    findings, explained = ([cause.finding], {*cause.lines}) if cause else ([], set())
    for other in candidates[bool(cause) : _MOST_SYMPTOMS]:
        if explained.isdisjoint(other.cause.lines[:1]):
            if other.standing <= Standing.WARNING:
                findings.append(other.cause.finding)
            elif other.standing is Standing.NOTE:
                findings.append(replace(other.cause.finding, severity="note"))
        explained.update(other.cause.lines[:1])
    findings += filter(None, (_beside(cause, each, ticket) for each in judged))
    findings = [_unless_there(each, ticket) for each in dict.fromkeys(findings)]
    if cause:
        cause = replace(cause, finding=findings[0], candidates=cause.candidates[:_MOST_CANDIDATES])
    return cause, findings


def _from_symptoms(
    ticket: Ticket, sightings: Sequence[Sighting], judged: Sequence[Finding]
) -> Iterator[_Candidate]:
    unexplained = {*ticket.clues.errors} - {each.line for each in sightings}
    warnings_count = not unexplained or any(each.symptom.vague and not each.in_warning for each in sightings)
    facts = sorted((e for e in sightings if e.symptom.reasoning), key=lambda e: (e.in_warning, e.line))
    for sighting in (*facts[:_MOST_FACTS], *(each for each in sightings if not each.symptom.reasoning)):
        symptom, cause = sighting.symptom, _as_worded(sighting, ticket)
        # Programs try optional imports by the dozen, and those are not worth a search of the index.
        if cause and symptom.reasoning and not (sighting.in_warning and symptom.check == "imports"):
            cause = _REASONING[symptom.reasoning](cause, sighting, ticket)
        if cause is None:
            continue
        cause = _confirmed(cause, sighting, ticket, judged)
        if sighting.in_warning and not symptom.warning:
            matters = symptom.check in _LOADING and not (sighting.is_ignored or symptom.vague)
            standing = Standing.WARNING if warnings_count and matters else Standing.NOTE
            cause = replace(cause, finding=replace(cause.finding, severity="warning"))
        elif symptom.vague:
            standing = Standing.VAGUE_ERROR
        elif sighting.in_warning:
            standing = Standing.WARNING
        else:
            is_absent = symptom.reasoning == "module" and cause.basis is Basis.WORDED
            standing = Standing.MISSING_MODULE if is_absent else Standing.ERROR
        is_limited = bool(symptom.also or symptom.installed or symptom.rule)
        yield _Candidate(standing, cause, 1000 * is_limited + sighting.length)


def _confirmed(cause: Cause, sighting: Sighting, ticket: Ticket, judged: Sequence[Finding]) -> Cause:
    """Returns the cause with the list's finding, if the list holds the fault that the wording speaks of."""
    symptom, blamed = sighting.symptom, {*cause.finding.packages}
    is_pair = len(blamed) > 1 and not symptom.reasoning and symptom.check != "install"
    for ruled in judged:
        if (ruled.rule or "") == symptom.rule or (is_pair and {*ruled.packages} == blamed):
            message = ruled.message if len(ruled.packages) > 1 else cause.finding.message
            cause = replace(cause, finding=replace(ruled, severity=cause.finding.severity, message=message))
            proved = cause.finding.severity == "error" and not sighting.in_warning
            basis = Basis.PROVED if proved else Basis.READ
            return cause.refined(lines=ticket.lines_of(*ruled.packages), basis=basis)
    return cause


def _as_worded(sighting: Sighting, ticket: Ticket) -> Cause | None:
    """Returns the cause as the symptom's own texts give it, if the ticket shows what it is limited to."""
    symptom, context = sighting.symptom, ticket.context
    known = {key: getattr(context, key) for key in ("release", "arch", "cuda", "gpu", "python", "features")}
    is_installed = not symptom.installed or any(map(ticket.meets, symptom.installed))
    if not (symptom.when.holds(**known) and is_installed):
        return None
    owner = ticket.owner_of(sighting.values.get("file", "")) or ticket.culprit(sighting.line)
    values = dict(ticket.values) | ({"package": owner} if owner else {}) | dict(sighting.values)
    if "package" in values:
        values["package"] = canonicalize_name(values["package"])
        values["installed"] = ticket.named(values["package"])
    named = (fill(text, values) for text in symptom.packages)
    packages = tuple(dict.fromkeys(canonicalize_name(name) for name in named if NAME.fullmatch(name)))
    used = [name for name, _ in PLACEHOLDER.findall(symptom.cause) if name not in sighting.values]
    # A project vouches for its own symptoms. The packaged ones have met other people's software.
    place = ticket.spec.places.get(("symptoms", sighting.name))
    is_own = place and not Path(place.project, place.file).resolve().is_relative_to(packaged_constraints())
    return Cause(
        finding=Finding(
            check=symptom.check,
            severity="error" if symptom.sure == "certain" else "warning",
            message=fill(symptom.cause, values),
            packages=packages,
            why=fill(symptom.why, values),
            fix=fill(symptom.fix, values, quote=True),
        ),
        lines=sighting.lines + ticket.lines_of(*packages, *used, "gpu" if symptom.when.gpu else None),
        basis=Basis.PROVED if is_own else Basis.WORDED,
        candidates=tuple(fill(text, values) for text in symptom.candidates),
        ask=fill(symptom.ask, values, quote=True),
        symptom=sighting.name,
    )


def _from_list(ticket: Ticket, judged: Sequence[Finding], not_loaded: list[int]) -> Cause | None:
    """Returns the finding about the packages that accounts for the ticket, if one does."""
    spec, lead, errors = ticket.spec, ticket.framework, ticket.clues.errors[-20:]
    crashes = [*(n for n in errors if _CRASH.search(ticket.text(n))), *not_loaded]
    only_list = not errors and len(ticket.paste.unread) <= _LONGEST_NOTE
    all_read = only_list and {*ticket.paste.unread} <= {*ticket.clues.shown_at.values()}
    for finding in sorted(judged, key=lambda each: each.severity != "error"):
        if finding.severity not in ("error", "warning") or not finding.packages:
            continue
        name, lines = finding.packages[0], ticket.lines_of(*finding.packages[:3])
        is_error = finding.severity == "error"
        is_runtime = base_name(name) == spec.support.runtime
        on_gpu = is_runtime or bool(spec.component_of(name))
        if is_error and not errors and (on_gpu or only_list or finding.check != "rules"):
            if finding.check == "linkage" and not (ticket.inventory.cuda or ticket.package(lead).version):
                sides = (f"{name} is the wrong build", f"the other packages are, if {lead} is for its CUDA")
                return Cause(finding, lines, Basis.READ, candidates=sides)
            return Cause(finding, lines, Basis.PROVED)
        misbuilt = on_gpu and (is_error or is_runtime or finding.check == "linkage")
        if misbuilt and (crashes or all_read):
            return Cause(finding, (*crashes[-1:], *lines), Basis.READ)
        for n in errors if finding.check == "rules" and name != spec.stack.name else ():
            involved = (*islice(ticket.traced(n), 2), *canonicalize_name(ticket.text(n)).split())
            if _API_ERROR.search(ticket.text(n)) and name in involved:
                return Cause(finding, (n, *lines), Basis.READ)
    return None


def _beside(cause: Cause | None, finding: Finding, ticket: Ticket) -> Finding | None:
    """Returns a finding of the package list as it stands beside the cause, or None if it repeats it."""
    if cause is None:
        about_other = ticket.clues.errors or (ticket.paste.unread and not finding.rule)
        if about_other and (finding.check, finding.severity) == ("rules", "warning"):
            return replace(finding, severity="note", why="nothing in the ticket points to it", fix="")
    elif finding.severity != "skipped" and finding.packages:
        if finding.check == cause.finding.check and {*finding.packages} <= {*cause.finding.packages}:
            return None
        if cause.finding.check == "install" and finding.packages[0] in cause.finding.packages:
            return replace(finding, fix=cause.finding.fix)  # Its own fix would be the install that failed.
    return finding


def _unless_there(finding: Finding, ticket: Ticket) -> Finding:
    """Replaces a fix that the ticket has tried, or that would install only what is there already."""
    tried = {command.key: command.line for command in ticket.clues.commands}
    for command in install_commands(finding.fix.partition(". Or ")[0]):
        wanted = [str(each) for each in command.requirements]
        there = wanted and all(map(ticket.meets, wanted))
        if wanted and command.key in tried:
            reason = f"line {tried[command.key]} tried the usual install"
        elif there and not command.indexes and "--force-reinstall" not in finding.fix:
            reason = f"{ticket.named(name_of(wanted[0]))} is there already"
        else:
            continue
        return replace(finding, fix=f"{reason}; `gpubake reproduce --fix` solves the whole environment")
    return finding
