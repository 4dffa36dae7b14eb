"""Calling BuildKit for one image: once if it is small, and otherwise in passes that save disk."""

import logging
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from builder.dockerfile.layers import INSTALLER
from builder.engine.build_cache import cache_records, drop_records
from builder.engine.buildx import Build, run_build
from builder.engine.containers import unstarted
from builder.engine.engine import Engine
from builder.engine.registry_push import push_by_digest
from builder.errors import CannotRun
from builder.spec.lock import Lock
from builder.spec.project import Project
from builder.workflows.build_options import BuildOptions

log = logging.getLogger(__name__)

_NO_OUTPUT = {"type": "cacheonly"}
_STAGED_COPY = re.compile(r"mount / from exec .*^install-wheels .*^layer seal$", re.S | re.M)


@dataclass(frozen=True)
class Passes:
    """`single` and `staged` give the same digest. An image that is loaded can run when they return."""

    project: Project
    lock: Lock
    engine: Engine
    build: Build
    options: BuildOptions

    def single(self) -> str:
        return self._export(self.build, "")

    def staged(self) -> str:
        """Layers are made first and exported after, so that their staged copies can go meanwhile."""
        self._run(replace(self.build, output=_NO_OUTPUT), "")
        again = replace(self.build, no_cache=False, show_cached=False)
        with _meanwhile(lambda: self._drop_staged_copies(again)):
            return self._export(again, "-export")

    def _export(self, build: Build, log_suffix: str) -> str:
        def run(output: Mapping[str, str]) -> str:
            return self._run(replace(build, output=output), log_suffix)

        engine, options, arch = self.engine, self.options, self.lock.target.arch
        if options.push_to:
            return push_by_digest(engine, options.builder, options.push_to, options.compression, run)
        digest = run(build.output)
        # The engine leaves another architecture's image packed until its first container.
        if options.loads and arch != engine.arch:
            with engine.errors("unpack the image"), unstarted(engine, digest, arch):
                log.info("  export: unpacked")
        return digest

    def _run(self, build: Build, log_suffix: str) -> str:
        target = self.lock.target
        log_file = self.project.build / "logs" / f"{target.name}{log_suffix}.log"
        return run_build(self.engine, build, doing=f"build {target}", log_file=log_file)

    def _drop_staged_copies(self, build: Build) -> None:
        """Each layer is cached twice: where it was installed, and as copied into the image. One is enough."""
        records = cache_records(self.engine)
        drop_records(self.engine, [name for name, record in records.items() if _STAGED_COPY.search(record)])
        # A prune also costs BuildKit the installer's stage. Left so, every layer would later miss the cache.
        self._run(replace(build, output=_NO_OUTPUT, target=INSTALLER), "-installer")


@contextmanager
def _meanwhile(work: Callable[[], None]) -> Iterator[None]:
    """For work that only saves room or time: its failure is none, and an interrupt does not wait for it."""

    def run() -> None:
        with suppress(CannotRun, OSError):
            work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    yield
    thread.join()
