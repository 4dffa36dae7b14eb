"""python -m benchmarks.unchecked PROJECT ARCH BASE SYSTEM engine|cache

All that `image` does before its checks, in a process of its own, whose memory and cores can be told apart.
"""

import logging
import sys
from pathlib import Path

from builder.build.options import BuildOptions
from builder.build.pipeline import build_lock
from builder.cli.main import collect_garbage_rarely
from builder.host.connect import Connection
from builder.resolve.locks import ensure_lock
from builder.spec.project import Project
from builder.spec.select import NO_GPU, Choice, select_target

if __name__ == "__main__":
    collect_garbage_rarely()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X", level=logging.INFO)
    folder, arch, base, system, into = sys.argv[1:]
    project = Project(Path(folder))
    lock = ensure_lock(project, select_target(project.spec, Choice(arch=arch, gpu=NO_GPU))).lock
    build_lock(project, lock, Connection(), BuildOptions(base=base, system=system, load=into == "engine"))
