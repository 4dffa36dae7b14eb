"""`install`, against `uv pip sync` of the same lock. Both have warm caches on the disk of their venvs."""

import os
import shutil
import sys
from collections.abc import Iterator

import uv

from benchmarks.building import bumped_locks
from benchmarks.measure import Figure, Usage, median, run
from benchmarks.solving import uv_settings
from builder.cache import scratch
from builder.dockerfile.context import requirements
from builder.resolve.locks import ensure_lock
from builder.spec.lock import Lock
from builder.spec.project import Project
from builder.spec.select import NO_GPU, Choice, select_target

PEER = "uv pip sync"
_UNCHECKED = """\
import sys
from pathlib import Path
from builder.build.install import install_lock
from builder.build.venv import Venv
from builder.spec.lock import read_lock
from builder.spec.project import Project
project, lock, venv = map(Path, sys.argv[1:])
install_lock(Project(project), read_lock(lock), Venv.at(venv))
"""


def installing(project: Project, runs: int) -> Iterator[Figure]:
    lock = ensure_lock(project, select_target(project.spec, Choice(gpu=NO_GPU))).lock
    bumped = bumped_locks(project.spec, lock)[project.spec.stack.name]
    with scratch() as folder:
        venv, listing = folder / "venv", folder / "listing"

        def ours(each: Lock) -> Usage:
            listing.write_text(each.text)
            return run([sys.executable, "-c", _UNCHECKED, project.root, listing, venv])

        def peer(each: Lock) -> Usage:
            listing.write_text(requirements(each.packages))
            command = [uv.find_uv_bin(), "pip", "sync", "--compile-bytecode", "--no-config", "--python", venv]
            return run([*command, listing], uv_settings(folder))

        def turn(side):
            run([sys.executable, "-m", "venv", "--without-pip", venv])
            os.sync()
            usages = side(lock), side(bumped)
            shutil.rmtree(venv)
            return usages

        rounds = [(*turn(ours), *turn(peer)) for _ in range(1 + runs)][1:]  # The first warms the caches.
    full, update, peer_full, peer_update = (median(each).seconds for each in zip(*rounds, strict=True))
    yield Figure("Install into an empty venv", full, "s", peer_full, PEER, 1)
    yield Figure(
        f"Update that venv after a bump of {project.spec.stack.name}", update, "s", peer_update, PEER, 2
    )
