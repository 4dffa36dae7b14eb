import sys
from pathlib import Path
from typing import Any

import click

from builder.checks.report import printable, tally
from builder.cli.diff import print_difference
from builder.cli.options import current_project, json_option, print_json, source_option
from builder.cli.report import print_findings
from builder.findings import has_errors
from builder.resolve.options import LockOptions, parse_date
from builder.spec.select import Choice
from builder.tickets.reproduce.plan import ALLOW_URLS, ReproduceOptions
from builder.tickets.reproduce.reproduce import Reproduction, reproduce


@click.command("reproduce")
@click.argument("source", metavar="FILE|IMAGE")
@click.option("--fix", is_flag=True, help="Make the smallest change that leaves it coherent.")
@click.option("--no-build", is_flag=True, help="Stop at the Dockerfile.")
@click.option("-o", "--output", metavar="DIR", type=click.Path(path_type=Path), help="The project to write.")
@click.option("--as-of", metavar="DATE", help="The date of packages that are not listed.")
@click.option("--arch", metavar="amd64|arm64", help="Their CPU architecture.")
@click.option("--cuda", metavar="X.Y", help="Their CUDA version.")
@click.option("--python", metavar="X.Y", help="Their Python version.")
@click.option("--base", metavar="REF", help="The base image.")
@click.option(
    "--wheel",
    "wheels",
    metavar="FILE",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="A private wheel of theirs, or a folder of them.",
)
@source_option
@click.option(ALLOW_URLS, is_flag=True, help="Fetch the wheels and the image that the paste names.")
@click.option("--offline", is_flag=True, help="Ask no index; use what is cached.")
@json_option
def command(source: str, no_build: bool, as_of: str | None, as_json: bool, **options: Any) -> None:
    """Rebuild a paste, an image or a folder exactly as broken as it was."""
    choice = Choice(**{name: options.pop(name) for name in ("arch", "cuda", "python", "base")})
    project = current_project()
    if options["sources"]:
        from builder.build.sources import with_sources

        offline = LockOptions(offline=options["offline"])
        options["sources"] = with_sources(project, choice, offline, options["sources"])[1].sources
    date = parse_date(as_of) if as_of else None
    asked = ReproduceOptions(choice=choice, build=not no_build, as_of=date, **options)
    result = reproduce(project.spec, source, project.build / "reproduce", asked)
    if as_json:
        print_json(result.to_json())
    else:
        _print(result)
    sys.exit(has_errors(result.findings))


def _print(result: Reproduction) -> None:
    target, count = result.lock.target, len(result.lock.packages)
    click.echo(f"target: {target.arch}, CUDA {target.cuda}, Python {target.python}; {count} packages")
    for caveat in result.caveats:
        click.echo(printable(caveat))
    if result.repair and result.repair.commands:
        _heading("The smallest repair")
        print_difference(result.repair.difference)
        _heading("For the customer to run")
        click.echo("\n".join(f"  {line}" for line in result.repair.commands))
    elif result.repair:
        click.echo("no change of packages is called for")
    _heading(f"Asked for -> {'built' if result.reference else 'locked'}")
    print_difference(result.difference)
    click.echo()
    print_findings(result.findings)
    click.echo(f"{tally(result.findings)}\nproject: {result.folder}")
    click.echo(f"image: {result.reference}" if result.reference else f"Dockerfile: {result.dockerfile}")


def _heading(text: str) -> None:
    click.secho(f"\n== {text} ==", bold=True)
