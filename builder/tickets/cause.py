"""Choosing the one cause of a ticket among its symptoms and its environment's findings."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from packaging.utils import canonicalize_name

from builder.findings import Finding
from builder.inventory.builds import base_name
from builder.spec.symptoms import Reasoning
from builder.tickets.clues import install_commands
from builder.tickets.paste.lines import Line
from builder.tickets.symptoms.calls import call_fault
from builder.tickets.symptoms.hardware import explain_driver, explain_gpu_code
from builder.tickets.symptoms.installing import (
    explain_conflict,
    explain_image_tag,
    explain_no_wheel,
    silent_faults,
)
from builder.tickets.symptoms.loading import (
    explain_library,
    explain_module,
    explain_name,
    explain_package,
    explain_symbol,
    import_time_fault,
)
from builder.tickets.symptoms.model import Cause, Sighting
from builder.tickets.symptoms.sightings import applies, stated_cause
from builder.tickets.symptoms.ticket import Ticket

_REASONING: dict[Reasoning, Callable[[Cause, Sighting, Ticket], Cause | None]] = {
    "library": explain_library,
    "symbol": explain_symbol,
    "module": explain_module,
    "name": explain_name,
    "package": explain_package,
    "gpu-code": explain_gpu_code,
    "driver": explain_driver,
    "conflict": explain_conflict,
    "no-wheel": explain_no_wheel,
    "image-tag": explain_image_tag,
}
_LOADING = ("linkage", "imports", "driver")
_MOST_SYMPTOMS = 4
_NATIVE_ERROR = re.compile(
    r"segmentation fault|sigsegv|core dumped|terminate called|ImportError|OSError", re.I
)
_API_ERROR = re.compile(r"(?:Import|Attribute|Type|ModuleNotFound)Error", re.I)
_LONGEST_NOTE = 3


def find_cause(
    ticket: Ticket, sightings: Sequence[Sighting], judged: Sequence[Finding]
) -> tuple[Cause | None, list[Finding]]:
    """Returns the cause, and all findings with the cause's first.

    A symptom explains the error, and so outranks a finding that only the package list gives.
    """
    seen = list(_explained(ticket, sightings, judged))
    counted = _counted(seen, ticket)
    silent = list(silent_faults(ticket))
    # A silent fault is behind a missing module or a vague error.
    vague = not counted or counted[0][0].symptom.vague
    causes = [cause for _, cause in counted]
    first_is_effect = vague or counted[0][0].symptom.reasoning == "module"
    cause = next(iter([*silent, *causes] if first_is_effect else causes), None)
    if (
        cause
        and cause.sure == "likely"
        and any(c.lines[0] == cause.lines[0] and c.sure == "certain" for c in causes)
    ):
        cause = replace(cause, finding=replace(cause.finding, severity="error"), has_rivals=True)
    if cause is None or (vague and not silent and cause.finding.check in _LOADING):
        listed = _from_list(ticket, judged, failed_to_load=cause is not None)
        cause = replace(listed, lines=cause.lines + listed.lines) if cause and listed else listed or cause
    cause = cause or call_fault(ticket) or import_time_fault(ticket)
    if cause is None:
        judged = [_demote_if_unrelated(each, ticket) for each in judged]
    findings = [cause.finding] if cause else []
    for sighting, other in sorted(seen, key=_rank)[:_MOST_SYMPTOMS]:
        if not (cause and (other.lines[0] in cause.lines or sighting.symptom.vague)):
            findings.append(replace(other.finding, severity="note") if sighting.in_warning else other.finding)
    findings += [each.finding for each in silent]
    findings += [
        _with_install_fix(cause, each) for each in judged if not (cause and _is_same(cause.finding, each))
    ]
    findings = [_without_repeat(each, ticket) for each in dict.fromkeys(findings)]
    return (replace(cause, finding=findings[0]) if cause else None), findings


def _explained(
    ticket: Ticket, sightings: Sequence[Sighting], judged: Sequence[Finding]
) -> Iterator[tuple[Sighting, Cause]]:
    for sighting in sightings:
        symptom = sighting.symptom
        cause = stated_cause(sighting, ticket) if applies(symptom, ticket) else None
        if cause and symptom.reasoning:
            cause = _REASONING[symptom.reasoning](cause, sighting, ticket)
        if cause is None:
            continue
        if ruled := next((each for each in judged if each.rule and each.rule == symptom.rule), None):
            message = ruled.message if len(ruled.packages) > 1 else cause.finding.message
            ruled = replace(ruled, severity=cause.finding.severity, message=message)
            cause = replace(cause.refined(lines=ticket.lines_of(*ruled.packages)), finding=ruled)
        yield sighting, cause


def _counted(seen: list[tuple[Sighting, Cause]], ticket: Ticket) -> list[tuple[Sighting, Cause]]:
    """Returns the symptoms that may be the cause, the best first.

    After a warning the program went on. So a warning counts only before a failure that says little itself,
    or if a binary or the driver did not load and the ticket shows no other error.
    """
    failures = [pair for pair in seen if not pair[0].in_warning]
    warnings = [pair for pair in seen if pair[0].in_warning and not pair[0].is_ignored]
    if failures and all(sighting.symptom.vague for sighting, _ in failures):
        failures += [pair for pair in warnings if pair[0].symptom.reasoning not in ("module", "name")]
    elif failures and {*min(failures, key=_rank)[1].finding.packages} <= {ticket.framework}:
        # The failure names no package, and a warning of the same kind does.
        check = min(failures, key=_rank)[1].finding.check
        named = [pair for pair in warnings if pair[1].finding.check == check and pair[1].finding.packages]
        return [*sorted(named, key=_rank), *sorted(failures, key=_rank)]
    elif not failures and {*ticket.clues.errors} <= {sighting.line for sighting, _ in seen}:
        failures = [
            (sighting, replace(cause, finding=replace(cause.finding, severity="warning")))
            for sighting, cause in warnings
            if cause.finding.check in ("symbols", "linkage", "gpu-arch", "driver")
            and not (sighting.symptom.vague and sighting.symptom.reasoning == "library")
        ]
    return sorted(failures, key=_rank)


def _rank(pair: tuple[Sighting, Cause]) -> tuple[int, ...]:
    """Returns a sort key, lowest first. Of two errors alike, the earlier is the reason for the later."""
    sighting, cause = pair
    symptom = sighting.symptom
    narrow = bool(symptom.also or symptom.installed or symptom.rule)
    return (
        symptom.vague,
        symptom.check != "install",  # What failed to install then fails to import.
        symptom.warning,
        not narrow and cause.sure != "certain",
        sighting.line,
        not narrow,
        -sighting.length,
    )


def _from_list(ticket: Ticket, judged: Sequence[Finding], *, failed_to_load: bool) -> Cause | None:
    """Returns the finding about the packages that accounts for the ticket, if one does."""
    spec, lead = ticket.spec, ticket.framework
    errors = [number for number in ticket.clues.errors[-20:] if number in ticket.lines]
    only_list = not errors and len(ticket.paste.unread) <= _LONGEST_NOTE
    native = [n for n in errors if _NATIVE_ERROR.search(ticket.lines[n].text)]
    api = [n for n in errors if _API_ERROR.search(ticket.lines[n].text)]
    involved = {name for n in api for name in islice(ticket.frames(n, imports=True), 2)}
    for finding in sorted(judged, key=lambda each: each.severity != "error"):
        if finding.severity not in ("error", "warning") or not finding.packages:
            continue
        name, lines = finding.packages[0], ticket.lines_of(*finding.packages[:3])
        certain = finding.severity == "error"
        on_gpu = bool(spec.component_of(name)) or base_name(name) == spec.support.runtime
        misbuilt = certain or finding.check == "linkage"
        if certain and not errors and (on_gpu or only_list or finding.check != "rules"):
            undecided = finding.check == "linkage" and not (
                ticket.inventory.cuda or ticket.package(lead).version
            )
            sides = (f"{name} is the wrong build", f"the other packages are, if {lead} is for its CUDA")
            return Cause(finding=finding, lines=lines, has_rivals=undecided, candidates=sides * undecided)
        if on_gpu and misbuilt and (failed_to_load or native or (only_list and not ticket.paste.unread)):
            return Cause(finding=finding, lines=(*native[-1:], *lines))
        named = any(canonicalize_name(name) in canonicalize_name(ticket.lines[n].text).split() for n in api)
        if finding.check == "rules" and (named or (name in involved and name != spec.stack.name)):
            return Cause(finding=finding, lines=(api[-1], *lines))
    return None


def _demote_if_unrelated(finding: Finding, ticket: Ticket) -> Finding:
    """Returns a warning about versions as a note with no fix, if the ticket is about something else."""
    about_other = ticket.clues.errors or (ticket.paste.unread and not finding.rule)
    if about_other and (finding.check, finding.severity) == ("rules", "warning"):
        return replace(finding, severity="note", why="nothing in the ticket points to it", fix="")
    return finding


def _is_same(cause: Finding, finding: Finding) -> bool:
    if finding.severity == "skipped" or not finding.packages:
        return False
    return finding.check == cause.check and set(finding.packages) <= set(cause.packages)


def _with_install_fix(cause: Cause | None, finding: Finding) -> Finding:
    """Returns the finding with the cause's fix, if it would install the package whose install failed."""
    failed = cause and cause.finding.check == "install" and finding.severity != "skipped"
    if cause and failed and set(finding.packages[:1]) & set(cause.finding.packages):
        return replace(finding, fix=cause.finding.fix)
    return finding


def _without_repeat(finding: Finding, ticket: Ticket) -> Finding:
    tried = {command.key: command.line for command in ticket.clues.commands}
    advised = (command.key for command in install_commands(Line(0, "", finding.fix)))
    if line := next((tried[key] for key in advised if key in tried and key[0]), None):
        fix = f"line {line} tried the usual install; `gpubake reproduce --fix` solves the whole environment"
        return replace(finding, fix=fix)
    return finding
