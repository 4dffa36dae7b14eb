"""gpubake install"""

from pathlib import Path

import click

from builder.build.install import install
from builder.cli.options import current_project, json_option, lock_options, print_json, target_options
from builder.cli.report import print_report
from builder.errors import Refused
from builder.resolve.options import LockOptions
from builder.spec.select import Choice


@click.command("install")
@click.argument("folder", type=click.Path(path_type=Path))
@target_options
@lock_options
@json_option
def command(folder: Path, choice: Choice, options: LockOptions, as_json: bool) -> None:
    """Make or update the venv FOLDER from the lock, and run the static checks on it.

    Packages that the lock lacks are removed. It needs no engine.
    """
    result = install(current_project(), folder, choice, options)
    print_report(result.report, err=True)
    installed, removed = result.changes.installed, result.changes.removed
    if as_json:
        print_json(result.to_json())
    else:
        if len(installed) < len(result.lock.packages) or removed:
            for sign, names in (("-", removed), ("+", installed)):
                click.echo("".join(f" {sign} {name}\n" for name in names), nl=False)
        unchanged = len(result.lock.packages) - len(installed)
        click.echo(
            f"{result.folder}: {len(installed)} installed, {len(removed)} removed, {unchanged} unchanged"
        )
    if not result.report.ok:
        raise Refused(f"{result.folder} failed its checks")
