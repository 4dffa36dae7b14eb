"""Making findings, and the report on one subject as JSON, JUnit XML and Markdown."""

import re
from collections import Counter
from collections.abc import Iterable, Sized
from dataclasses import dataclass, replace
from typing import Any
from xml.etree import ElementTree

from builder.findings import Finding, Severity, has_errors

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "skipped", "note")


@dataclass(frozen=True)
class Reporter:
    """Makes the findings of one check. Unknown and repeated names are left out of `packages` and `files`."""

    check: str

    def __call__(
        self,
        severity: Severity,
        message: str,
        why: str = "",
        fix: str = "",
        packages: Iterable[str | None] = (),
        files: Iterable[str | None] = (),
        *,
        rule: str | None = None,
        expected: bool = False,
    ) -> Finding:
        names, paths = (tuple(dict.fromkeys(filter(None, each))) for each in (packages, files))
        found = Finding(check=self.check, severity=severity, message=message, why=why, fix=fix)
        return replace(found, packages=names, files=paths, rule=rule, expected=expected)


@dataclass(frozen=True, kw_only=True)
class Report:
    subject: str
    digest: str | None
    """None for a folder."""
    target: str
    inferred: bool
    """Whether the target was inferred from the contents."""
    checks: tuple[str, ...]
    """The checks that were asked for."""
    findings: tuple[Finding, ...]
    left: tuple[str, ...] = ()
    """The deep checks that were left for `check` or `release`."""
    cached: bool = False
    """Whether this is an earlier run's result."""

    @property
    def ok(self) -> bool:
        return not has_errors(self.findings)

    def of(self, check: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.check == check]

    def result(self, check: str) -> str:
        """Returns error, warning, skipped or passed. A check of which any part did not run has not passed."""
        found = {finding.severity for finding in self.of(check)}
        return next((severity for severity in SEVERITIES[:3] if severity in found), "passed")

    def to_json(self) -> dict[str, Any]:
        return {
            "subject": self.subject,
            "digest": self.digest,
            "target": self.target,
            "inferred": self.inferred,
            "ok": self.ok,
            "checks": {check: self.result(check) for check in self.checks},
            "left": list(self.left),
            "findings": [finding.to_json() for finding in self.findings],
        }


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def tally(findings: Iterable[Finding]) -> str:
    """Returns the number of findings of each severity, as in "2 errors, 1 warning, 3 skipped"."""
    counts = Counter(finding.severity for finding in findings)
    parts = [
        f"{counts[severity]} {severity}{'s' * (counts[severity] > 1 and severity != 'skipped')}"
        for severity in SEVERITIES
        if counts[severity]
    ]
    return ", ".join(parts if counts["error"] else ["no errors", *parts])


def printable(text: str) -> str:
    """Returns the text with control characters escaped. Names in an image may hold escape sequences."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def first_few(items: Iterable[str], limit: int = 3) -> str:
    """Returns the first items, joined by commas, and how many more there are."""
    listed = list(items)
    more = len(listed) - limit
    return ", ".join(listed[:limit]) + (f" and {more} more" if more > 0 else "")


def count_files(files: Sized) -> str:
    return f"{len(files)} file{'s' * (len(files) != 1)}"


def details(finding: Finding) -> list[tuple[str, str]]:
    """Returns the labelled lines that follow a finding's message."""
    rows = (
        ("in", first_few(finding.packages, 6)),
        ("file" if len(finding.files) == 1 else "files", first_few(finding.files).replace(", /", "\n/")),
        ("why", finding.why),
        ("fix", finding.fix),
    )
    return [(label, printable(text)) for label, text in rows if text]


def junit(report: Report) -> str:
    """Returns JUnit XML with one test case for each check."""
    results = [report.result(check) for check in report.checks]
    root = ElementTree.Element("testsuites")
    name = printable(f"gpubake check {report.subject}")
    suite = ElementTree.SubElement(root, "testsuite", name=name, tests=str(len(results)))
    failures, skipped = str(results.count("error")), str(results.count("skipped"))
    suite.attrib.update(failures=failures, errors="0", skipped=skipped)
    for check, result in zip(report.checks, results, strict=True):
        case = ElementTree.SubElement(suite, "testcase", classname="gpubake.check", name=check)
        findings, lines = worst_first(report.of(check)), []
        for finding in findings:
            lines.append(f"{finding.severity}: {printable(finding.message)}")
            lines += [f"  {label}: {text}" for label, text in details(finding)]
        if tag := {"error": "failure", "skipped": "skipped"}.get(result):
            ElementTree.SubElement(case, tag, message=printable(findings[0].message)).text = "\n".join(lines)
        elif findings:
            ElementTree.SubElement(case, "system-out").text = "\n".join(lines)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def markdown(report: Report) -> str:
    lines = [f"## {_escaped(report.subject)}: {tally(report.findings)}", ""]
    lines += [f"Target{' (inferred)' * report.inferred}: {_escaped(report.target)}", ""]
    lines += ["| Check | Result |", "|---|---|"]
    lines += [f"| {check} | {report.result(check)} |" for check in report.checks]
    lines += [""] * bool(report.findings)
    return "\n".join([*lines, *markdown_list(report.findings)]) + "\n"


def markdown_list(findings: Iterable[Finding]) -> list[str]:
    lines = []
    for finding in worst_first(findings):
        lines.append(f"- **{finding.severity}** `{finding.check}`: {_escaped(finding.message)}")
        lines += [f"  - {label}: {_escaped(text)}" for label, text in details(finding)]
    return lines


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$@]", r"\\\g<0>", printable(text).replace("\n", "; "))
