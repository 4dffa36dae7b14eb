"""gpubake check"""

import sys
from pathlib import Path
from typing import Any

import click

from builder.checks.check import check
from builder.checks.options import CheckOptions
from builder.checks.report import junit, markdown
from builder.cli.options import current_project, json_option, print_json, target_options
from builder.cli.report import print_report
from builder.errors import Refused
from builder.files import write_atomic
from builder.spec.checks import CHECKS

_RECIPE_HELP = "Look for what this script or manifest uses."
_PATH = click.Path(path_type=Path)
_OUTPUT = click.Path(dir_okay=False, allow_dash=True, path_type=Path)


@click.command("check")
@click.argument("subject", metavar="IMAGE|DIR")
@target_options
@click.option("--driver", metavar="N", help="The host's driver, such as 580 or 580.65.06.")
@click.option("--only", metavar="ID[,ID]", multiple=True, help=f"Some of: {', '.join(CHECKS)}.")
@click.option("--static", is_flag=True, help="Only read the files; run no container.")
@click.option("--gpus", is_flag=True, help="Launch a kernel on this host's GPU, and serve on it.")
@click.option("--model", metavar="DIR", type=_PATH, help="Serve these weights.")
@click.option("--recipe", "recipes", metavar="FILE", multiple=True, type=_PATH, help=_RECIPE_HELP)
@click.option("--fresh", is_flag=True, help="Check again, even if this image's result is cached.")
@json_option
@click.option("--junit", "junit_path", type=_OUTPUT, help="Write JUnit XML to this file, or to - for stdout.")
@click.option("--markdown", "markdown_path", type=_OUTPUT, help="Write Markdown to this file, or to -.")
def command(
    subject: str,
    static: bool,
    recipes: tuple[Path, ...],
    as_json: bool,
    junit_path: Path | None,
    markdown_path: Path | None,
    **options: Any,
) -> None:
    """Find what would break on a GPU, without a GPU.

    The subject is a local or remote image, an OCI layout, a `docker save` archive, a root file system, a venv
    or a site-packages folder. What the options leave open of the target is inferred from its contents.
    """
    on_stdout = as_json + [junit_path, markdown_path].count(Path("-"))
    if on_stdout > 1:
        raise click.UsageError("only one of --json, --junit and --markdown can go to stdout")
    for name in ("gpus", "model"):
        if static and options[name]:
            raise click.UsageError(f"--{name} runs a container, and --static runs none")
    spec, of_recipes = current_project().spec, None
    if recipes:
        from builder.deploy.recipes.check import recipe_check  # Its parsers are slow to import.

        of_recipes = recipe_check(recipes, spec)
    asked = CheckOptions(**options, recipes=of_recipes, depth="static" if static else "full")
    report = check(spec, subject, asked)
    if as_json:
        print_json(report.to_json())
    elif not on_stdout:
        print_report(report)
    for path, render in ((junit_path, junit), (markdown_path, markdown)):
        if path == Path("-"):
            click.echo(render(report), nl=False)
        elif path:
            write_atomic(path, render(report))
    if not report.ok:
        sys.exit(Refused.exit_code)
