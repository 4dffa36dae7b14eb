"""From a built image to a .sqsh. Both sides stream into the same mksquashfs, with the same options."""

import logging
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from benchmarks.measure import measured
from benchmarks.workspace import Workspace
from builder.build.options import BuildOptions
from builder.build.outputs import Output
from builder.build.pipeline import build_lock
from builder.engine.containers import unstarted
from builder.errors import CannotRun
from builder.host.connect import Connection
from builder.images.squashfs import OPTIONS
from builder.spec.lock import Lock
from tests.helpers.programs import program

log = logging.getLogger("builder.benchmarks")


def ours(space: Workspace, lock: Lock) -> float:
    """Returns the seconds to write the image that the workspace's cache holds."""
    options = BuildOptions(base=space.base, system=space.system_reference, load=False)
    with _file(space) as path, measured() as usage:
        if not (built := build_lock(space.project, lock, Connection(), options)).reused:
            raise CannotRun("the timed build made another image than the one that is written")
        Output.parse(f"squashfs:{path}").write(built.stored, "")
    return usage.seconds


def peer(space: Workspace, image: str) -> float:
    """Returns the seconds of `docker export | mksquashfs -tar`. `enroot import` would unpack in between."""
    engine = space.engine
    with _file(space) as path, measured() as usage, unstarted(engine, image, space.arch) as container:
        with subprocess.Popen([*engine.command, "export", container], stdout=subprocess.PIPE) as export:
            command = ["mksquashfs", "-", str(path), "-tar", *OPTIONS, "-no-progress"]
            subprocess.run(command, stdin=export.stdout, check=True)
        if export.returncode:
            raise CannotRun("docker could not export the peer's image")
    return usage.seconds


@contextmanager
def _file(space: Workspace) -> Iterator[Path]:
    """Yields a path that is removed afterwards, with squashfs-tools on PATH."""
    tools, path = Path(program("mksquashfs", "squashfs-tools")).parent, space.folder / "image.sqsh"
    with mock.patch.dict(os.environ, PATH=f"{tools}:{os.environ['PATH']}"):
        yield path
    log.info("The file has %.0f MB", path.stat().st_size / 1e6)
    path.unlink()
