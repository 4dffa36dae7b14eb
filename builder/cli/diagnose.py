import sys

import click

from builder.checks.report import printable, tally
from builder.cli.options import current_project, json_option, print_json
from builder.cli.report import print_findings
from builder.tickets.diagnose import Diagnosis, diagnose
from builder.tickets.environment import read_paste_or_lock
from builder.tickets.symptoms.ticket import ASK_TO_COLLECT

_TITLES = {"arch": "", "cuda": "CUDA ", "python": "Python ", "gpu": "GPU "}
_CAUSE_COLOURS = {"certain": "red", "likely": "yellow"}
_VERDICTS = {
    "broken": ("broken", "red"),
    "cannot-tell": ("cannot tell", "yellow"),
    "suspect": ("suspect", "yellow"),
    "coherent": ("coherent, as far as a list can show", "green"),
}


@click.command("diagnose")
@click.argument("file", metavar="FILE|-")
@click.option("--offline", is_flag=True, help="Ask no index; use the shipped rules and wheel facts.")
@json_option
def command(file: str, offline: bool, as_json: bool) -> None:
    """Name the cause of a ticket, from its error lines, lists, logs and reports."""
    spec = current_project().spec
    diagnosis = diagnose(spec, read_paste_or_lock(file, spec, allow_empty=True), offline=offline)
    if as_json:
        print_json(diagnosis.to_json())
    else:
        _print(diagnosis)
    sys.exit(diagnosis.verdict == "broken")


def _print_cause(diagnosis: Diagnosis) -> None:
    cause = diagnosis.cause
    if cause is None:
        click.echo(f"{click.style('cause:', bold=True)} none found in the environment\n")
        return
    finding = cause.finding
    label = click.style(f"cause ({cause.sure}):", fg=_CAUSE_COLOURS[cause.sure], bold=True)
    click.echo(f"{label} {printable(finding.message)} [{finding.check}]")
    rows = [(f"line {number}", text) for number, text in diagnosis.evidence.items()]
    rows += [("or" if number else "either", text) for number, text in enumerate(cause.candidates)]
    rows += [row for row in (("why", finding.why), ("fix", finding.fix), ("ask", cause.ask)) if row[1]]
    width = max((len(name) for name, _ in rows), default=0) + 2
    for name, text in rows:
        click.echo(f"  {name + ':':{width}}{printable(text)}")
    click.echo()


def _print(diagnosis: Diagnosis) -> None:
    paste, cause = diagnosis.paste, diagnosis.cause
    _print_cause(diagnosis)
    count, unread = len(paste.inventory.packages), paste.unread
    lines = ", ".join(map(str, unread[:8])) + (", ..." if len(unread) > 8 else "")
    click.echo(
        f"read: {count} package{'s' * (count != 1)} from {' and '.join(paste.formats) or 'a description'}; "
        f"{len(unread)} line{'s' * (len(unread) != 1)} not understood{f' ({lines})' if unread else ''}"
    )
    known = [f"{_TITLES.get(key, f'{key} ')}{value}" for key, value in diagnosis.environment.items() if value]
    click.echo(f"environment: {printable(', '.join(known)) or 'not shown'}")
    for guess in diagnosis.guesses:
        click.echo(f"guess: {printable(guess)}")
    click.echo()
    for difference in diagnosis.differences:
        from builder.cli.diff import print_difference  # Slow to import, and seldom needed.

        click.echo(printable(f"From {difference.before!r} to {difference.after!r}:"))
        print_difference(difference)
        click.echo()
    print_findings(diagnosis.findings[1:] if cause else diagnosis.findings)
    verdict, colour = _VERDICTS[diagnosis.verdict]
    click.echo(f"{click.style(verdict, fg=colour, bold=True)}: {tally(diagnosis.findings)}")
    if diagnosis.ask:
        how = "  (write the script with `gpubake collect > collect.py`)" * (diagnosis.ask == ASK_TO_COLLECT)
        click.echo(f"ask the customer to run: {printable(diagnosis.ask)}{how}")
