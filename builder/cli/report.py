"""Printing findings, for every command that has some."""

import shutil
import textwrap
from collections.abc import Iterable
from dataclasses import replace

import click

from builder.checks.report import Report, details, printable, tally, worst_first
from builder.findings import Finding

_COLOURS = {"error": "red", "warning": "yellow", "skipped": "magenta", "note": "cyan", "passed": "green"}
_WIDEST = 120


def print_findings(findings: Iterable[Finding], *, err: bool = False) -> None:
    """Prints the findings, worst first, each followed by an empty line."""
    checks: dict[Finding, list[str]] = {}
    for finding in worst_first(findings):
        checks.setdefault(replace(finding, check=""), []).append(finding.check)
    for finding, names in checks.items():
        label = f"{finding.severity} [{', '.join(names)}]"
        headline = _wrapped(f"{label} ", printable(finding.message), 2).removeprefix(label)
        click.echo(click.style(label, fg=_COLOURS[finding.severity], bold=True) + headline, err=err)
        for name, text in details(finding):
            # A fix is often a command, which must survive being copied.
            line = f"  {name + ':':7}"
            click.echo(line + text if name == "fix" else _wrapped(line, text, len(line)), err=err)
        click.echo(err=err)


def print_report(report: Report, *, err: bool = False) -> None:
    """Prints the findings, a row for each check, and the totals."""
    print_findings(report.findings, err=err)
    for check in report.checks:
        result, found = report.result(check), report.of(check)
        counts = tally(found).removeprefix("no errors, ") if found else ""
        click.echo(f"  {check:10}{click.style(result.ljust(9), fg=_COLOURS[result])}{counts}", err=err)
    inferred = ", inferred from its contents" if report.inferred else ""
    click.echo(f"\ntarget: {printable(report.target)}{inferred}", err=err)
    if report.left:
        click.echo(f"left for `gpubake check` or `gpubake release`: {', '.join(report.left)}", err=err)
    verdict = click.style(tally(report.findings), fg="green" if report.ok else "red", bold=True)
    cached = " (cached)" if report.cached else ""
    click.echo(f"{printable(report.subject)}: {verdict}{cached}", err=err)


def _wrapped(label: str, text: str, indent: int) -> str:
    width = min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)
    return "\n".join(
        textwrap.fill(
            line or " ",
            width,
            initial_indent=" " * indent if number else label,
            subsequent_indent=" " * indent,
            break_long_words=False,
            break_on_hyphens=False,
            drop_whitespace=bool(line),
        )
        for number, line in enumerate(text.split("\n"))
    )
