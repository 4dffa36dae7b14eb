"""gpubake diff, and the report that it shares with gpubake bump"""

import logging
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from builder.bump.diff import diff
from builder.bump.report import Report
from builder.checks.report import printable, tally
from builder.cli.options import chosen_stack, current_project, json_option, print_json
from builder.cli.report import print_findings
from builder.errors import BadInput
from builder.findings import has_errors
from builder.inventory.diff import Difference
from builder.inventory.model import Inventory
from builder.spec.load import stacks_in
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.target import parse_arch

log = logging.getLogger(__name__)

_COLOURS = {"added": "green", "removed": "red", "downgraded": "yellow"}

arch_option = click.option(
    "--arch", metavar="amd64|arm64", help="Which image of a multi-architecture reference."
)


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option(
    "--recipe",
    "recipes",
    metavar="FILE",
    multiple=True,
    type=click.Path(path_type=Path),
    help="Say which of this recipe's flags, variables and companions do not suit B.",
)
@arch_option
@click.option("--offline", is_flag=True, help="Ask no index for a wheel; use what is cached or shipped.")
@click.option("--markdown", is_flag=True, help="Print the result as Markdown.")
@json_option
def command(
    a: str, b: str, recipes: tuple[Path, ...], arch: str | None, offline: bool, markdown: bool, as_json: bool
) -> None:
    """Compare any two of: an image, a folder, a lock, a paste, a wheel, NAME==VERSION."""
    if markdown and as_json:
        raise BadInput("--markdown and --json cannot go together")
    spec, chosen = spec_for(b), parse_arch(arch) if arch else None
    result = diff(spec, (a, b), partial(_read_list, spec), recipes=recipes, arch=chosen, offline=offline)
    print_report(report := Report([result]), markdown=markdown, as_json=as_json)
    sys.exit(has_errors(report.all_findings))


def spec_for(new: str) -> Spec:
    """Returns the project's constraints. Without --stack, a name like vllm-openai:v1 chooses the stack."""
    project = current_project()
    named = [stack for stack in stacks_in(project.constraints) if stack in Path(new).name.lower()]
    return (Project(project.root, named[0]) if len(named) == 1 and not chosen_stack() else project).spec


def _read_list(spec: Spec, name: str) -> Inventory:
    """Reads a lock or a paste. `docker inspect` shows no package, and is compared on what it does show."""
    from builder.tickets.environment import read_paste_or_lock  # Slow to import, and images do not need it.

    paste = read_paste_or_lock(name, spec)
    if paste.unread:
        log.warning("%s: lines not understood: %d", paste.inventory.source, len(paste.unread))
    if not paste.inventory.packages and "docker inspect" not in paste.formats:
        message = f"no Python package was found in {paste.inventory.source}"
        raise BadInput(message, ways_out=["add the output of `python -m pip freeze`"])
    return paste.inventory


def print_report(report: Report, *, markdown: bool, as_json: bool) -> None:
    if as_json:
        return print_json(report.to_json())
    if markdown:
        return click.echo(report.markdown(), nl=False)
    for each in report.comparisons:
        _print_rows("Images", [(*row, "") for row in each.identity()])
        if each.difference:
            print_difference(each.difference)
        if each.modules:
            moved = sum(map(bool, each.modules.values()))
            click.echo(f"Modules: {len(each.modules)} gone, of which {moved} plainly moved (see --json).")
        if each.difference and (each.defaults or report.all_findings or report.changes):
            click.echo()
        if each.defaults:
            _print_rows(each.defaults_title(), list(each.default_rows()))
    print_findings(report.grouped_findings())
    _print_rows("Changed" if report.written else "To change", [(*row, "") for row in report.changes])
    for line in report.totals():
        click.echo(line)
    if report.verdicts:
        outcome = "; no file was changed" if report.pins and not report.written else ""
        click.secho(tally(report.all_findings) + outcome, bold=True)
    return None


def print_difference(difference: Difference) -> None:
    for title, changes in difference.sections.items():
        remarks = ("" if c.kind in ("upgraded", "changed") else c.kind.replace("-", " ") for c in changes)
        _print_rows(title, [(c.name, c.before, c.after, r) for c, r in zip(changes, remarks, strict=True)])
    click.echo(difference.summary)


def _print_rows(title: str, rows: Sequence[tuple[str, str | None, str | None, str]]) -> None:
    if rows:
        click.secho(printable(title), bold=True)
        names = min(48, max(len(row[0]) for row in rows))
        values = min(24, max(len(row[1] or "-") for row in rows))
        for name, before, after, remark in rows:
            text = printable(f"  {name:{names}}  {before or '-':{values}}  ->  {after or '-'}")
            click.echo(text + click.style(printable(f"  ({remark})") * bool(remark), fg=_COLOURS.get(remark)))
        click.echo()
