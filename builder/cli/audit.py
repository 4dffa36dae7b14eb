"""gpubake audit"""

import sys
from pathlib import Path

import click

from builder.checks.report import printable, tally
from builder.cli.options import current_project, json_option, print_json, target_options
from builder.cli.report import print_findings
from builder.errors import CannotRun
from builder.findings import has_errors
from builder.release.audit import audit_subject
from builder.release.osv import Scanner
from builder.spec.select import Choice

database_option = click.option(
    "--database",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Read OSV advisories from this folder, and do not ask OSV's service.",
)


@click.command("audit")
@click.argument("subject", metavar="[LOCK|IMAGE]", required=False)
@target_options
@database_option
@click.option("--fix", is_flag=True, help="Apply every repair that the constraints allow to the lock.")
@click.option("--offline", is_flag=True, help="Ask no index for the repairs; use what is cached.")
@json_option
def command(
    subject: str | None, choice: Choice, database: Path | None, fix: bool, offline: bool, as_json: bool
) -> None:
    """Find known vulnerabilities, and the smallest change of the lock that clears each.

    The default is the target's lock. It exits 1 for a vulnerability, and 3 if a package was not looked up.
    """
    if offline and not database:
        raise click.UsageError("--offline needs --database")
    result = audit_subject(current_project(), subject, choice, Scanner(database), fix=fix, offline=offline)
    if as_json:
        print_json(result.to_json())
    else:
        print_findings(result.findings)
        if result.changes:
            click.echo("\n  ".join([f"{result.subject}: written; build the image again", *result.changes]))
        counts = f"looked up {result.looked_up} of {result.total} packages"
        clean = "none found" if result.complete else "incomplete"
        verdict = tally(result.findings).replace("no errors", clean)
        click.echo(f"{printable(result.subject)}: {counts}; {verdict}")
    sys.exit(1 if has_errors(result.findings) else 0 if result.complete else CannotRun.exit_code)
