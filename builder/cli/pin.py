"""gpubake pin"""

import sys
from pathlib import Path

import click

from builder.cli.options import current_project, json_option, print_json
from builder.cli.report import print_findings
from builder.deploy.pins.image_files import read_files
from builder.deploy.pins.pin import Pinner, check_pins
from builder.findings import has_errors
from builder.registry.reference import Reference
from builder.spec.target import parse_arch

from_option = click.option(
    "--from",
    "replacing",
    metavar="NAME[:TAG]",
    help="With --to: the image to replace. With a tag, it becomes exactly REF.",
)
key_option = click.option(
    "--key", "keys", metavar="NAME", multiple=True, help="One more YAML key that holds an image."
)
enroot_version_option = click.option(
    "--enroot-version",
    type=click.IntRange(3, 4),
    metavar="3|4",
    help="The cluster's enroot. For 3, scripts get NAME:sha256:… in place of TAG@sha256:….",
)


@click.command("pin")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--to", metavar="REF", help="Bump this image to REF's version; each mention keeps its variant.")
@from_option
@click.option("--update", is_flag=True, help="Also follow tags that are pinned already.")
@click.option("--check", is_flag=True, help="Change nothing; fail on a pin that is missing or out of date.")
@click.option("--arch", "arches", metavar="ARCH", multiple=True, help="With --check: what images must have.")
@key_option
@click.option("--enroot", is_flag=True, help="Change nothing; print each image as enroot 3 spells it.")
@enroot_version_option
@click.option("--dry-run", is_flag=True, help="Show the changes, and make none.")
@json_option
def command(
    files: tuple[Path, ...],
    to: str | None,
    replacing: str | None,
    update: bool,
    check: bool,
    arches: tuple[str, ...],
    keys: tuple[str, ...],
    enroot: bool,
    enroot_version: int | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Pin images by digest in recipes, manifests, Helm values, CI files, scripts and Dockerfiles."""
    if check and (to or update or enroot):
        raise click.UsageError("--check cannot be combined with --to, --update or --enroot")
    if (replacing and not to) or (arches and not check):
        raise click.UsageError("--from goes with --to, and --arch with --check")
    spec = current_project().spec
    keys = (*spec.publish.image_keys, *keys)
    if check:
        needed = [parse_arch(arch) for each in arches for arch in each.split(",")]
        gpu_arches = {name: gpu.arch for name, gpu in spec.gpus.items()}
        result = check_pins(read_files(files, keys), gpu_arches, needed)
    else:
        new, old = (None if text is None else Reference.parse(text) for text in (to, replacing))
        result = Pinner(new, old, enroot_version, update).pin(files, keys, write=not (enroot or dry_run))

    changed = [each for each in result.pins if each.before != each.after]
    if as_json:
        findings = [finding.to_json() for finding in result.findings]
        print_json({"images": [each.to_json() for each in result.pins], "findings": findings})
    else:
        lines = [f"{each.place}: {f'{each.before} -> ' if to else ''}{each.after}" for each in changed]
        for line in dict.fromkeys(each.reference.enroot for each in result.pins) if enroot else lines:
            click.echo(line)
        if result.findings:
            print_findings(result.findings, err=not check)
        if not enroot:
            outcome = "checked" if check else f"read, {len(changed)} {'to change' if dry_run else 'changed'}"
            click.echo(f"image references: {len(result.pins)} {outcome}", err=True)
    sys.exit(has_errors(result.findings))
