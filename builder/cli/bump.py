"""gpubake bump"""

import sys
from pathlib import Path

import click

from builder.bump.bump import bump
from builder.cli.diff import arch_option, print_report, spec_for
from builder.cli.options import json_option
from builder.cli.pin import enroot_version_option, from_option, key_option
from builder.deploy.pins.pin import Pinner
from builder.errors import BadInput
from builder.findings import has_errors
from builder.registry.reference import Reference
from builder.spec.target import parse_arch


@click.command("bump")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--to", metavar="REF", required=True, help="The new image. Each mention keeps its variant.")
@from_option
@click.option("--dry-run", is_flag=True, help="Report, and change nothing.")
@click.option("--force", is_flag=True, help="Change the files and exit 0 in spite of errors.")
@arch_option
@key_option
@enroot_version_option
@click.option("--markdown", is_flag=True, help="Print the text of a pull request.")
@json_option
def command(
    files: tuple[Path, ...],
    to: str,
    replacing: str | None,
    dry_run: bool,
    force: bool,
    arch: str | None,
    keys: tuple[str, ...],
    enroot_version: int | None,
    markdown: bool,
    as_json: bool,
) -> None:
    """Try recipes against a new image, say what will break and change, and edit their pins."""
    if markdown and as_json:
        raise BadInput("--markdown and --json cannot go together")
    spec, new, chosen = spec_for(to), Reference.parse(to), parse_arch(arch) if arch else None
    pinner = Pinner(new, None if replacing is None else Reference.parse(replacing), enroot_version)
    report = bump(spec, files, pinner, keys=keys, arch=chosen, force=force, write=not dry_run)
    print_report(report, markdown=markdown, as_json=as_json)
    sys.exit(has_errors(report.all_findings) and not force)
