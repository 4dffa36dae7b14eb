"""gpubake image"""

from typing import get_args

import click

from builder.build.options import DEFAULT_VIA, BuildOptions, Via
from builder.build.pipeline import ImageOptions, make_image
from builder.cli.options import (
    current_project,
    json_option,
    lock_options,
    print_json,
    secret_option,
    target_options,
)
from builder.cli.report import print_report
from builder.engine.buildx import Compression
from builder.errors import Refused
from builder.resolve.options import LockOptions
from builder.spec.select import Choice

via_option = click.option(
    "--via",
    type=click.Choice(get_args(Via)),
    default=DEFAULT_VIA,
    help="Write the layers here, straight from the wheels, or build the whole Dockerfile on a builder.",
)
compression_option = click.option(
    "--compression",
    type=click.Choice(get_args(Compression), case_sensitive=False),
    default="gzip",
    help="Every runtime reads gzip.",
)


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
@via_option
@compression_option
@click.option("--builder", metavar="NAME", help="The buildx builder to use.")
@click.option("--cache-from", metavar="CACHE", multiple=True, help="A build cache to import, as for buildx.")
@click.option("--cache-to", metavar="CACHE", multiple=True, help="A build cache to export, as for buildx.")
@click.option("--no-cache", is_flag=True, help="Install every wheel again.")
@click.option("--refresh-system", is_flag=True, help="Install the Debian packages again, with their updates.")
@secret_option
@json_option
def command(
    choice: Choice,
    options: LockOptions,
    tag: str | None,
    output: str | None,
    push: str | None,
    system: str | None,
    via: Via,
    compression: Compression,
    builder: str | None,
    cache_from: tuple[str, ...],
    cache_to: tuple[str, ...],
    no_cache: bool,
    refresh_system: bool,
    secrets: tuple[str, ...],
    as_json: bool,
) -> None:
    """Lock if needed, render, build and check one image.

    The last line of output is NAME@sha256:..., or the image's ID in Docker's classic image store.
    An image that fails a check gets no name.
    """
    if system and refresh_system:
        raise click.UsageError("--refresh-system builds a system image, and --system names one")
    build = BuildOptions(
        bootstrap=True,
        system=system,
        via=via,
        compression=compression,
        builder=builder,
        cache_from=cache_from,
        cache_to=cache_to,
        no_cache=no_cache,
        secrets=secrets,
        fresh_system=refresh_system,
    )
    wanted = ImageOptions(lock=options, build=build, tag=tag, output=output, push=push)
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
        raise Refused(
            f"{result.lock.target} failed its checks, and is left untagged",
            details=[
                "nothing was written or pushed"
                if output or push
                else f"to look inside, its ID is {result.digest}"
            ],
        )
