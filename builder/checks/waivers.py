"""Findings that the constraints accept, each for a reason: waived faults and expected skips."""

import datetime
from collections.abc import Iterable
from dataclasses import replace

from builder.findings import Finding
from builder.images.tree import globs
from builder.spec.checks import Skip, Waiver
from builder.spec.target import Target


def waive(finding: Finding, waivers: Iterable[Waiver], target: Target, today: datetime.date) -> Finding:
    """Returns the finding as a note if a waiver in force covers it, and otherwise with its own severity."""
    fitting = [waiver for waiver in waivers if waiver.when.matches(target) and _covers(waiver, finding)]
    if not fitting or finding.severity not in ("error", "warning"):
        return finding
    waiver = max(fitting, key=lambda each: each.expires)
    if waiver.expires < today:
        return replace(finding, message=f"{finding.message} (its waiver expired on {waiver.expires})")
    message = f"{finding.message} ({finding.severity} waived until {waiver.expires}: {waiver.reason})"
    return replace(finding, severity="note", message=message)


def expect(finding: Finding, skips: Iterable[Skip], target: Target) -> Finding:
    """Marks a skipped finding as expected if an entry of `skips` covers it, and adds the reason."""
    for skip in skips if finding.severity == "skipped" else ():
        if skip.when.matches(target) and _covers(skip, finding):
            return replace(finding, expected=True, message=f"{finding.message} (expected: {skip.reason})")
    return finding


def _covers(waiver: Skip, finding: Finding) -> bool:
    pattern = globs(glob if glob.startswith("/") else f"*/{glob}" for glob in waiver.files)
    return (
        waiver.check == finding.check
        and waiver.package in (None, *finding.packages)
        and (waiver.message or "") in finding.message
        and (not waiver.files or (bool(finding.files) and all(map(pattern.match, finding.files))))
    )
