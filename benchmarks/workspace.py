"""Where one cold build runs: an empty cache and an engine of its own, which have only the system image."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest import mock

from benchmarks.measure import GPUBAKE
from builder.build.options import BuildOptions, BuildResult
from builder.build.pipeline import build_lock
from builder.build.system import SystemImage, open_system
from builder.engine.buildx import prune
from builder.engine.engine import Engine
from builder.errors import CannotRun
from builder.host.connect import connect
from builder.images import loading, transfer
from builder.images.local import open_content_store
from builder.registry.reference import Reference
from builder.spec.fields import Arch
from builder.spec.lock import Lock
from builder.spec.project import Project
from builder.spec.select import NO_GPU
from tests.helpers.engine import throwaway_cache
from tests.helpers.registry import LocalRegistry

SYSTEM_NAME = "localhost/gpubake/bench-system:latest"
"""The system image in a workspace's engine."""


@dataclass(frozen=True)
class Workspace:
    folder: Path
    arch: Arch
    base: str
    system_reference: str
    system: SystemImage

    @property
    def project(self) -> Project:
        """A copy of the project, read afresh."""
        return Project(self.folder / "project")

    @cached_property
    def engine(self) -> Engine:
        return connect()

    @property
    def without_engine(self) -> dict[str, str]:
        """The variables under which a command finds no engine, and starts none."""
        return {"GPUBAKE_ENGINE": "system", "DOCKER_HOST": f"unix://{self.folder}/no-engine"}

    def unchecked(self, into: str) -> list[str | Path]:
        """Returns the command that builds the image into the "engine" or the "cache"."""
        arguments = (self.project.root, self.arch, self.base, self.system_reference, into)
        return [sys.executable, "-m", "benchmarks.unchecked", *arguments]

    def image(self, *options: str) -> list[str | Path]:
        """Returns the `gpubake image` command for the same image."""
        target = ("--base", self.base, "--system", self.system_reference, "--gpu", NO_GPU)
        return [*GPUBAKE, "-C", self.project.root, "image", *target, *options]

    def build(self, lock: Lock, system: str | None = None) -> BuildResult:
        options = BuildOptions(base=self.base, bootstrap=True, system=system or self.system_reference)
        return build_lock(self.project, lock, self.engine, options)

    @contextmanager
    def repository(self) -> Iterator[tuple[str, Path]]:
        """Yields a repository on loopback that has only the system image, and the folder that stores it."""
        with LocalRegistry(self.folder / "registry") as registry:
            transfer.push(self.system.manifest, Reference.parse(name := f"{registry.host}/bench"))
            yield name, registry.storage
        shutil.rmtree(registry.folder)

    def blobs(self, image: str) -> dict[str, int]:
        """Returns the size of each blob that a registry would store."""
        with open_content_store(self.engine, image, self.arch) as blobs:
            if blobs is None:
                raise CannotRun("the engine does not show the image's blobs")
            manifest = blobs.manifest
        parts = filter(None, (manifest.descriptor, manifest.content.config, *manifest.layers))
        return {each.digest: each.size for each in parts}

    def drop_installs(self) -> None:
        """Removes a peer's installed packages from the build cache, to make room. uv and its cache stay."""
        listed = self.engine.docker("buildx", "du", "--verbose", doing="list the build cache")
        records, venv = re.split(r"^ID:\s*", listed, flags=re.M)[1:], self.project.spec.image.venv
        if ids := [each.split()[0] for each in records if venv in each and "cached mount" not in each]:
            prune(self.engine, {"id": "|".join(ids)})


@contextmanager
def workspace(source: Project, arch: Arch, base: str, system: str, *, engine: bool) -> Iterator[Workspace]:
    """Yields a workspace that this process and its commands use. It goes afterwards, with all in it."""
    with throwaway_cache(shared=("apt", "bases")) as folder:
        caches = dict.fromkeys(("GPUBAKE_CACHE_DIR", "GPUBAKE_INDEX_CACHE_DIR"), str(folder))
        with mock.patch.dict(os.environ, caches, GPUBAKE_ENGINE="private"):
            shutil.copytree(source.constraints, folder / "project/constraints")
            space = Workspace(folder, arch, base, system, open_system(system, arch))
            if engine:
                space.engine.tag(loading.load(space.engine, space.system.image(arch)), SYSTEM_NAME)
            os.sync()  # Or the next build would pay for the writes and deletions of the last.
            yield space
