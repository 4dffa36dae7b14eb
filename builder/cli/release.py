"""gpubake release"""

import re
import sys
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from builder.cli.audit import database_option
from builder.cli.image import build_options, building_options
from builder.cli.options import current_project, json_option, lock_options, print_json, target_options
from builder.cli.report import print_findings, print_report
from builder.findings import Finding
from builder.host.connect import Connection
from builder.registry.reference import Reference
from builder.release.join import join
from builder.release.osv import Scanner
from builder.release.provenance import Signer
from builder.release.publish import Machine, Release
from builder.release.record import read_parts, require_passed
from builder.release.release import ReleaseBuild
from builder.release.verify import verify
from builder.resolve.options import LockOptions, parse_date
from builder.spec.fields import ARCHES, Arch
from builder.spec.select import Choice
from builder.spec.target import parse_arch

_FOLDER = click.Path(file_okay=False, path_type=Path)
_TAGGING = {"force", "templates", "day", "previous", "mirror_base", "sign"}
_FOR_JOIN = {"parts", "repository", "output", "contexts", "dry_run", "as_json", "audit", "database"}
_FOR_JOIN |= {*_TAGGING, *Choice.__dataclass_fields__}
_FOR_VERIFY = {"verified", "arch", "base", "wheels", "sources", "contexts", "builders", "as_json"}


@click.command("release")
@click.option("--repository", metavar="REPO", help="Where to push, such as registry.example/team/sglang.")
@target_options
@lock_options
@click.option("--revision", metavar="SHA", help="The commit of the --wheel. Gives nightly tags.")
@click.option("--date", "day", metavar="DATE", help="The nightly's date. By default today, in UTC.")
@click.option(
    "--tag", "templates", metavar="TEMPLATE", multiple=True, help="Use this tag, not the usual ones."
)
@click.option("--force", is_flag=True, help="Move release tags that exist already.")
@click.option("--dry-run", is_flag=True, help="Show the plan; build and push nothing.")
@click.option(
    "--no-tag",
    is_flag=True,
    help="Build, push and run the checks that can run here; leave the parts for --join.",
)
@click.option(
    "--join",
    "parts",
    metavar="PATH",
    multiple=True,
    type=click.Path(path_type=Path),
    help="Build nothing; check and tag the parts in this file or folder.",
)
@click.option("--verify", "verified", metavar="REF", help="Rebuild a released image, and compare.")
@click.option(
    "--context", "contexts", metavar="[ARCH=]NAME", multiple=True, help="The Docker context to use."
)
@click.option(
    "--builder", "builders", metavar="[ARCH=]NAME", multiple=True, help="The buildx builder to use."
)
@click.option(
    "--system",
    "systems",
    metavar="[ARCH=]REF",
    multiple=True,
    help="Build on this system image, in a registry or as oci:DIR. With --no-tag, no engine is needed.",
)
@click.option("--cache-from", metavar="REPO", multiple=True, help="Import the build cache from here.")
@click.option("--cache-to", metavar="REPO", multiple=True, help="Export the build cache to here.")
@building_options
@click.option("--mirror-base", is_flag=True, help="Copy the base into the repository too.")
@click.option(
    "--bootstrap-base", "bootstrap", is_flag=True, help="If no registry has the base, make a stand-in."
)
@click.option("--previous", metavar="REF", help="The image that the notes compare with.")
@click.option("--audit", is_flag=True, help="Set no tag if an image has a known vulnerability.")
@database_option
@click.option("--sign", metavar="KEY|keyless", help="Have cosign sign and attest, before any tag is set.")
@click.option("--output", metavar="DIR", type=_FOLDER, help="For records, SBOMs and notes: build/release.")
@json_option
def command(choice: Choice, options: LockOptions, as_json: bool, dry_run: bool, **given: Any) -> None:
    """Build every architecture, push by digest, check those digests, and only then move tags."""
    _refuse_unused_options()
    project, machines = current_project(), _machines(given)
    if given["verified"] is not None:
        reference = Reference.parse(given["verified"])
        _print_verified(*verify(project, reference, machines, choice, options.wheels), as_json)
        return

    if not given["repository"]:
        raise click.UsageError("--repository is needed; with make, pass REPOSITORY=")
    if given["database"] and not given["audit"]:
        raise click.UsageError("--database has no effect without --audit")
    release = Release(
        project=project,
        machines=machines,
        repository=Reference.parse(given["repository"]),
        output=given["output"] or project.build / "release",
        day=(parse_date(given["day"]) if given["day"] else datetime.now(UTC)).date(),
        force=given["force"],
        mirror_base=given["mirror_base"],
        previous=Reference.parse(given["previous"]) if given["previous"] else None,
        templates=given["templates"],
        scanner=Scanner(given["database"]) if given["audit"] else None,
        signer=Signer(given["sign"]) if given["sign"] is not None else None,
    )
    if given["parts"]:
        join(release, choice, read_parts(given["parts"]), dry_run=dry_run)
    else:
        build = build_options(given, bool(given["systems"]), bootstrap=given["bootstrap"])
        revision = given["revision"] and given["revision"].strip().lower()
        images = ReleaseBuild(release, choice, options, revision, tag=not given["no_tag"])
        if dry_run:
            _print_plan(release, images.plan(), as_json)
            return
        images.make(build)
    _print_released(release, as_json, dry_run=dry_run, no_tag=given["no_tag"])


def _refuse_unused_options() -> None:
    """Raises for an option that --verify, --join or --no-tag would ignore."""
    context = click.get_current_context()
    flags = {str(each.name): each.opts[0] for each in context.command.params}
    typed = {name for name in flags if context.get_parameter_source(name) == ParameterSource.COMMANDLINE}
    modes = {"verified": typed - _FOR_VERIFY, "parts": typed - _FOR_JOIN, "no_tag": typed & _TAGGING}
    for mode, unused in modes.items():
        if mode in typed and unused:
            raise click.UsageError(f"{flags[min(unused)]} has no effect with {flags[mode]}")


def _machines(given: dict[str, Any]) -> dict[Arch, Machine]:
    contexts, builders, systems = (_by_arch(given[name]) for name in ("contexts", "builders", "systems"))
    connection = cache(lambda context: Connection(context=context))
    return {a: Machine(connection(contexts[a]), contexts[a], builders[a], systems[a]) for a in ARCHES}


def _by_arch(values: tuple[str, ...]) -> dict[Arch, str | None]:
    found: dict[Arch | None, str] = {}
    for value in values:
        pair = re.fullmatch(r"(\w+)=(.*)", value)
        arch, name = (parse_arch(pair[1]), pair[2]) if pair else (None, value)
        if found.setdefault(arch, name) != name:
            whom = arch or "every architecture"
            raise click.UsageError(
                f"both {found[arch]} and {name} are given for {whom}; write ARCH= before each"
            )
    return {arch: found.get(arch, found.get(None)) for arch in ARCHES}


def _print_plan(release: Release, plan: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json({"repository": release.repository.name, "plan": plan})
        return
    for family in plan:
        click.echo(family["family"])
        for image in family["images"]:
            facts = [f"lock {image['lock'][:19]}" if image["lock"] else "to be locked first"]
            facts += [f"{kind} {image[kind]}" for kind in ("context", "builder") if image[kind]]
            click.echo(f"  build, push by digest and check {image['platform']} ({', '.join(facts)})")
        for tag in family["tags"]:
            fate = "stays" if tag["fixed"] and not release.force else "may move"
            state = f"is {tag['digest']} now, and {fate}" if tag["digest"] else "new"
            click.echo(f"  tag {release.repository.tagged(tag['tag'])} ({state})")


def _print_released(release: Release, as_json: bool, *, dry_run: bool, no_tag: bool) -> None:
    parts = release.parts.values()
    for report in release.reports:
        print_report(report, err=True)
    if as_json:
        print_json(release.to_json())
    require_passed(parts, allow_skips=no_tag)
    if dry_run:
        click.echo("These would be tagged:", err=True)
    elif release.records:
        click.echo(f"Records, SBOMs and notes are in {release.output}", err=True)
        if not release.mirror_base:
            click.echo("A base's tag can vanish. --mirror-base keeps a copy beside the release.", err=True)
    else:
        for part in (each for each in parts if each.unchecked):
            needed = f"the join runs them, on an engine that runs {part.target.arch} images"
            click.echo(f"{part.target.name} lacks some checks; {needed}.", err=True)
        click.echo(f"No tag was moved. Pass the parts in {release.output} to `release --join`.", err=True)
    if not as_json:
        click.echo("\n".join([each.reference for each in release.records] or [p.reference for p in parts]))


def _print_verified(images: list[dict[str, str]], findings: list[Finding], as_json: bool) -> None:
    if as_json:
        print_json({"images": images, "findings": [finding.to_json() for finding in findings]})
    else:
        print_findings(findings)
        for each in images:
            verdict = (
                "is reproduced" if each["rebuilt"] == each["digest"] else f"was rebuilt as {each['rebuilt']}"
            )
            click.echo(f"{each['arch']}: {each['digest']} {verdict}")
    sys.exit(any(each["rebuilt"] != each["digest"] for each in images))
