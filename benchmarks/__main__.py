"""python -m benchmarks [ROW...]"""

import json
import logging
import signal
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import click

from benchmarks import building
from benchmarks.bumping import bumping
from benchmarks.installing import installing
from benchmarks.measure import Figure, Results
from benchmarks.scaling import scaling
from benchmarks.solving import Solving
from builder.spec.project import Project
from tests.helpers.registry import LocalRegistry

_SOLVING = ("solve", "upgrade", "matrix")
ROWS = (*_SOLVING, "scaling", "install", "recipes", *building.ROWS)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("rows", nargs=-1, type=click.Choice(ROWS))
@click.option(
    "-C",
    "directory",
    default=".",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The project.",
)
@click.option("--base", metavar="REF", help="The base. By default, the one that `image` takes.")
@click.option(
    "--runs", default=3, type=click.IntRange(1), help="How often to repeat cold builds and quick rows."
)
@click.option(
    "--peer",
    "peer_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A file that keeps the Dockerfile's measurements. Those that it has are not taken again.",
)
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
    peer_file: Path | None,
    source: Path | None,
    as_json: bool,
) -> None:
    """Runs gpubake and its peers side by side, and exits 1 if a row misses its limit or fails.

    Disk and network are metered for the whole machine, so it should be doing nothing else. The build rows
    need root, for engines of their own, and about 50 GB free beside the cache folder.

    \b
    solve    one target from empty caches, with and without wheel facts, against uv pip compile
    upgrade  lock --upgrade with a warm cache
    matrix   every committed target from empty caches
    scaling  ten times the packages, rules and files
    install  a venv from warm caches, and its update, against uv pip sync
    recipes  `bump` between two images, against docker pull of both, and again with 50 recipes
    cold     a cold build until the image can run, against a hand-written Dockerfile
    gate     that build and all checks of `image`, against the same unchecked Dockerfile
    push     a cold build into a registry with no engine, against that Dockerfile's build and push
    squashfs a cold build to a .sqsh, against that Dockerfile, its export and mksquashfs
    bump     a rebuild after one package changes: time and bytes to push
    disk     the peak disk of a cold build, with an engine and without
    memory   the peak memory of the writer
    size     the compressed image, against that Dockerfile's
    cores    the writer on one core, against two
    noop     `image` with nothing changed
    static   the static checks, against sha256sum
    cross    the other architecture, against this one
    zstd     a cold build, against that Dockerfile exported as zstd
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

    def show(figure: Figure) -> None:
        data = {**asdict(figure), "ratio": figure.ratio, "met": figure.met}
        click.echo(json.dumps(data) if as_json else _line(figure))

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So the workspace is removed then too.
    rows, project, results = rows or ROWS, Project(directory), Results(show)
    with tempfile.TemporaryDirectory(prefix="gpubake-bench-") as folder:
        scratch = Path(folder)
        for row in (row for row in (*_SOLVING, "scaling") if row in rows):
            with results.attempt(row):
                solving = row in _SOLVING
                figures = (
                    getattr(Solving(project, scratch, runs), row)() if solving else scaling(scratch, runs)
                )
                for figure in figures:
                    results.report(figure)
        if "install" in rows:
            with results.attempt("install"):
                for figure in installing(project, runs):
                    results.report(figure)
        if "recipes" in rows:
            with results.attempt("recipes"):
                for figure in bumping(project, scratch, runs):
                    results.report(figure)
        if set(rows) & set(building.ROWS):
            with results.attempt("the build rows"), LocalRegistry(scratch / "systems") as registry:
                builds = building.Building(project, base, registry.host, results)
                builds.measure(rows, runs, scratch, source, peer_file)
    for work in results.unmeasured:
        click.echo(f"error: not measured: {work}", err=True)
    sys.exit(int(results.missed or bool(results.unmeasured)))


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
