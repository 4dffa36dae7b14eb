"""gpubake image"""

from typing import Any, get_args

import click

from builder.build.options import DEFAULT_VIA, BuildOptions, Via
from builder.build.pipeline import ImageOptions, make_image
from builder.cli.options import all_of, current_project, json_option, lock_options, print_json, target_options
from builder.cli.report import print_report
from builder.engine.buildx import Compression
from builder.errors import Refused
from builder.resolve.options import LockOptions
from builder.spec.select import Choice

building_options = all_of(
    click.option(
        "--via",
        type=click.Choice(get_args(Via)),
        default=DEFAULT_VIA,
        help="Write the layers here, straight from the wheels, or build the whole Dockerfile on a builder.",
    ),
    click.option(
        "--compression",
        type=click.Choice(get_args(Compression), case_sensitive=False),
        default="gzip",
        help="Every runtime reads gzip.",
    ),
    click.option("--no-cache", is_flag=True, help="Build every layer again."),
    click.option("--refresh-system", is_flag=True, help="Install the Debian packages again, with updates."),
    click.option(
        "--secret",
        "secrets",
        metavar="id=NAME,src=FILE",
        multiple=True,
        help="A secret for the project's steps, as for buildx. By default, the variable NAME.",
    ),
)


def build_options(given: dict[str, Any], names_system: bool, **more: Any) -> BuildOptions:
    if names_system and given["refresh_system"]:
        raise click.UsageError("--refresh-system builds a system image, and --system names one")
    same = {
        name: given[name] for name in ("via", "compression", "no_cache", "secrets", "cache_from", "cache_to")
    }
    return BuildOptions(fresh_system=given["refresh_system"], **same, **more)


@click.command("image")
@target_options
@lock_options
@click.option("--tag", metavar="NAME[:TAG]", help="What to call the image if it passes its checks.")
@click.option(
    "--output",
    metavar="KIND:PATH",
    help="Write oci:DIR, oci-archive:FILE or squashfs:FILE, and not to an engine.",
)
@click.option(
    "--push", metavar="REPOSITORY", help="Push it by digest. A tag needs the whole gate to have run."
)
@click.option("--system", metavar="REF|oci:DIR", help="Build on this system image, and so need no engine.")
@building_options
@click.option("--builder", metavar="NAME", help="The buildx builder to use.")
@click.option("--cache-from", metavar="CACHE", multiple=True, help="A build cache to import, as for buildx.")
@click.option("--cache-to", metavar="CACHE", multiple=True, help="A build cache to export, as for buildx.")
@json_option
def command(
    choice: Choice, options: LockOptions, output: str | None, push: str | None, as_json: bool, **given: Any
) -> None:
    """Lock if needed, render, build and check one image.

    The last line of output is NAME@sha256:..., or the image's ID in Docker's classic image store.
    An image that fails a check gets no name.
    """
    system = given["system"]
    build = build_options(given, bool(system), bootstrap=True, system=system, builder=given["builder"])
    wanted = ImageOptions(lock=options, build=build, tag=given["tag"], output=output, push=push)
    result = make_image(current_project(), choice, wanted)
    print_report(result.report, err=True)
    click.echo(f"Dockerfile: {result.dockerfile}\nrecord: {result.record}", err=True)
    if result.tag:
        click.echo(f"tag: {result.tag}", err=True)
    elif result.report.ok:
        click.echo(
            "no tag: some checks did not run here; run this again on a machine where they can", err=True
        )
    if result.tag and not result.has_digest:
        click.echo(f"image ID: {result.digest}; this engine's image store keeps no digest", err=True)
    if as_json:
        print_json(result.to_json())
    elif result.report.ok:
        click.echo(result.reference)
    if not result.report.ok:
        left = (
            "nothing was written or pushed"
            if output or push
            else f"to look inside, its ID is {result.digest}"
        )
        raise Refused(f"{result.lock.target} failed its checks, and is left untagged", details=[left])
