"""python -m benchmarks [ROW...]"""

import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import click

from benchmarks import building
from benchmarks.measure import Figure
from benchmarks.scaling import scaling
from benchmarks.solving import Solving
from builder.errors import GpubakeError
from builder.spec.project import Project

_SOLVING = ("solve", "upgrade", "matrix")
ROWS = (*_SOLVING, "scaling", *building.ROWS)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("rows", nargs=-1, type=click.Choice(ROWS))
@click.option(
    "-C",
    "directory",
    default=".",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The project.",
)
@click.option("--base", metavar="REF", help="A local base. By default, one made from the Debian mirror.")
@click.option(
    "--runs", default=3, type=click.IntRange(1), help="How often to repeat cold and the quick rows."
)
@click.option("--keep-peer", is_flag=True, help=f"Leave the peer's image as {building.KEPT_PEER}.")
@click.option(
    "--source",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The git repository for the source row. By default, one made from the stack's wheel.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
def main(
    rows: tuple[str, ...],
    directory: Path,
    base: str | None,
    runs: int,
    keep_peer: bool,
    source: Path | None,
    as_json: bool,
) -> None:
    """Runs gpubake and its peers side by side, and exits 1 if a row misses its limit.

    Disk and network are metered for the whole machine, so it should be doing nothing else. The build rows
    need about 50 GB free.

    \b
    solve    one target from empty caches, with and without wheel facts, against uv pip compile
    upgrade  lock --upgrade with a warm cache
    matrix   every committed target from empty caches
    scaling  ten times the packages, rules and files
    cold     a cold build, against a hand-written Dockerfile
    zstd     the same, with that Dockerfile exported as zstd too
    bump     a rebuild after one package changes: time and bytes to push
    noop     `image` with nothing changed
    cross    the other architecture, against this one
    disk     the peak disk of a cold build
    static   the static checks, against sha256sum
    gate     all checks of `image`, against a cold build
    size     the default image, against that of gpubake 0.1.2
    baked    the first start with baked kernels, against empty caches
    edit     a rebuild after an edit to a copied file, against a cold build
    source   a rebuild from a new commit, against two Dockerfiles that copy the tree
    """
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    for name in (
        "builder.benchmarks",
        "builder.engine",
        "builder.build.image",
        "builder.build.system",
    ):
        logging.getLogger(name).setLevel(logging.INFO)
    if not as_json:
        click.echo("| Work | gpubake | Peer | Ratio | Limit | Met |\n|---|---|---|---|---|---|")
    missed = False
    try:
        with tempfile.TemporaryDirectory(prefix="gpubake-bench-") as scratch:
            for figure in _figures(
                rows or ROWS, Project(directory), Path(scratch), base, runs, keep_peer, source
            ):
                missed |= figure.met is False
                data = {**asdict(figure), "ratio": figure.ratio, "met": figure.met}
                click.echo(json.dumps(data) if as_json else _line(figure))
    except GpubakeError as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(error.exit_code)
    sys.exit(int(missed))


def _figures(
    rows: tuple[str, ...],
    project: Project,
    scratch: Path,
    base: str | None,
    runs: int,
    keep_peer: bool,
    source: Path | None,
) -> Iterator[Figure]:
    for row in (row for row in _SOLVING if row in rows):
        yield from getattr(Solving(project, scratch, runs), row)()
    if "scaling" in rows:
        yield from scaling(scratch, runs)
    if set(rows) & set(building.ROWS):
        yield from building.Building(project, scratch, base, keep_peer).figures(rows, runs, source)


def _line(figure: Figure) -> str:
    def amount(value: float) -> str:
        return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {figure.unit}"

    peer = f"{amount(figure.peer)}, {figure.peer_name}" if figure.peer else ""
    ratio = "" if figure.ratio is None else f"{figure.ratio:.3g}x"
    limit = "" if figure.limit is None else f"{figure.limit:g}{'x' if peer else ' ' + figure.unit}"
    met = {True: "yes", False: "NO", None: ""}[figure.met]
    return f"| {figure.work} | {amount(figure.ours)} | {peer} | {ratio} | {limit} | {met} |"


if __name__ == "__main__":
    main()
