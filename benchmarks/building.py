"""Builds, against a hand-written Dockerfile. One build serves every row that can share it."""

import os
import shutil
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

from benchmarks import peer, squashfs
from benchmarks.baking import first_start
from benchmarks.comparisons import Measurements, comparisons
from benchmarks.measure import GPUBAKE, Results, measured, median, run
from benchmarks.sources import SourceRebuilds
from benchmarks.workspace import Workspace, workspace
from builder.build.bases import system_for
from builder.build.options import BuildOptions
from builder.engine import containers
from builder.errors import BadInput, CannotRun
from builder.host import private
from builder.host.bases_lock import BasesLock
from builder.host.connect import Connection
from builder.images import transfer
from builder.images.layer_cache import LAYERS
from builder.index.indexes import Indexes
from builder.registry.reference import Reference
from builder.resolve.locks import ensure_lock
from builder.spec.fields import ARCHES, Arch
from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import NO_GPU, Choice, select_target
from builder.spec.target import host_arch

ROWS = (
    *("cold", "gate", "push", "bump", "disk", "memory", "size", "cores", "squashfs"),
    *("noop", "edit", "static", "cross", "zstd", "baked", "source"),
)
_STEPS = """
[[image.steps]]
copy = { from = "motd", to = "/etc/motd" }
[[image.steps]]
run = "if command -v update-ca-certificates; then update-ca-certificates; fi"
"""
_READ_ALL = ["sh", "-c", "find / -xdev -type f -print0 | xargs -0 sha256sum >/dev/null"]


class Building:
    def __init__(self, source: Project, base: str | None, registry: str, results: Results) -> None:
        """`registry` is an empty one, which hands the system images to the workspaces."""
        if reason := private.why_unavailable():
            raise CannotRun(f"the build rows start engines of their own, but {reason}")
        self.source, self.results = source, results
        self.base = base or source.spec.bases[source.spec.stack.base].reference
        self.lock = self._lock(host_arch())
        self._systems, self._environment = Reference.parse(f"{registry}/system"), dict(os.environ)

    def measure(
        self, rows: Collection[str], runs: int, scratch: Path, checkout: Path | None, peer_file: Path | None
    ) -> None:
        """Runs the builds in turns. Each has its own workspace, so one full image is on disk at a time."""
        attempt, self.bumps, self.sources = self.results.attempt, {}, None
        if "bump" in rows:
            with attempt("bump"):
                self.bumps = bumped_locks(self.source.spec, self.lock)
        if "source" in rows:
            with attempt("source"):
                self.sources = SourceRebuilds(self.source, self.lock, scratch, checkout, runs)
        asked = comparisons(rows, self.bumps, self.source.spec.stack.name)
        self.seen = seen = Measurements(asked, runs, self.results.report, peer_file)
        for number in range(runs):
            once = () if number else rows
            if seen.lacks("cold", "cold disk", "size") or {"bump", "static", "baked", "source"} & {*once}:
                with attempt("the cold build"), self._workspace(self.lock) as space:
                    self._with_engine(space, once)
            if seen.lacks("push", "push disk"):
                with attempt("the build into a registry"), self._workspace(self.lock, engine=False) as space:
                    self._into_registry(space)
            if seen.lacks("writer", "writer memory"):
                with attempt("the writer"), self._workspace(self.lock, engine=False) as space:
                    self._writer(space)
                    if seen.lacks("squashfs"):
                        seen.add("squashfs", squashfs.ours(space, self.lock))
            if seen.lacks("peer", "peer push", "peer size", "peer bump", "peer bump size", "peer squashfs"):
                with attempt("the peer"), self._workspace(self.lock) as space:
                    self._peer(space)
        self._further_builds()
        seen.finish()
        self.results.unmeasured += [each.work for each in seen.pending]

    def _with_engine(self, space: Workspace, rows: Collection[str]) -> None:
        attempt, seen = self.results.attempt, self.seen
        with measured(space.folder) as usage:
            run(space.unchecked("engine"), shown=True)
        seen.add("cold", usage.seconds)
        seen.add("cold disk", usage.disk / 1e9)
        if not (built := space.build(self.lock)).reused:
            raise CannotRun("the timed build made another image than the one that the other rows use")
        if seen.lacks("gate", "noop"):
            with attempt("gate"):  # `image` finds the image built, and so only checks it.
                seen.add("gate", run(space.image(), shown=True).seconds)
                if "noop" in rows:
                    seen.add("noop", median([run(space.image()) for _ in range(3)]).seconds)
        if "size" in rows:
            with attempt("size"):
                seen.add("size", _megabytes(space.blobs(built.digest)))
        for name, lock in self.bumps.items() if "bump" in rows else ():
            with attempt(f"the bump of {name}"):
                with measured() as usage:
                    bumped = space.build(lock).digest
                seen.add(f"bump {name}", usage.seconds)
                seen.add(f"bump {name} size", _megabytes(space.blobs(bumped), space.blobs(built.digest)))
        if "edit" in rows:
            with attempt("edit"):
                self._edit(space)
        if self.sources and "source" in rows:
            with attempt("source"):
                seen.add("source", self.sources.ours(space))
        if "baked" in rows:
            with attempt("baked"):
                lock = self._baking_lock(space.project)
                image = space.build(lock, self._system(lock)).digest
                self.results.report(first_start(space.engine, space.project.spec, lock, image))
        if "static" in rows:
            with attempt("static"):
                self._static(space, built.digest)

    def _into_registry(self, space: Workspace) -> None:
        with space.repository() as (repository, storage), measured(space.folder, storage) as usage:
            run(space.image("--push", repository), space.without_engine, shown=True)
        self.seen.add("push", usage.seconds)
        self.seen.add("push disk", usage.disk / 1e9)

    def _writer(self, space: Workspace) -> None:
        usage = run(space.unchecked("cache"), space.without_engine, shown=True)
        self.seen.add("writer", usage.seconds)
        self.seen.add("writer processor", usage.cpu)
        self.seen.add("writer memory", usage.memory / 1e9)
        if len(os.sched_getaffinity(0)) == 2:
            self.seen.add("two cores", usage.seconds)

    def _peer(self, space: Workspace) -> None:
        seen, engine = self.seen, space.engine
        with measured(space.folder) as usage:
            image = peer.build_peer(space, self.lock)
        seen.add("peer", usage.seconds)
        seen.add("peer disk", usage.disk / 1e9)
        seen.add("peer size", _megabytes(before := space.blobs(image)))
        if seen.lacks("peer squashfs"):
            with self.results.attempt("the peer's squashfs"):
                seen.add("peer squashfs", squashfs.peer(space, image))
        if seen.lacks("peer push"):
            with self.results.attempt("the peer's push"), space.repository() as (repository, _):
                engine.tag(image, name := f"{repository}:peer")
                with measured() as usage:
                    engine.docker("push", "--quiet", name, doing=f"push the {peer.NAME}'s image")
                seen.add("peer push", usage.seconds)
        if seen.lacks("peer bump", "peer bump size"):
            # Whatever is bumped, the peer rebuilds its one layer, so once is enough.
            engine.client.api.remove_image(image, force=True)
            space.drop_installs()
            with measured() as usage:
                image = peer.build_peer(space, next(iter(self.bumps.values())))
            seen.add("peer bump", usage.seconds)
            seen.add("peer bump size", _megabytes(space.blobs(image), before))

    def _further_builds(self) -> None:
        """Runs the builds that serve one row each."""
        attempt, seen, cores = self.results.attempt, self.seen, sorted(os.sched_getaffinity(0))
        for name, count in (("one core", 1), ("two cores", 2)):
            if seen.lacks(name) and count <= len(cores):
                with attempt(name), self._workspace(self.lock, engine=False) as space:
                    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores[:count]))]
                    seen.add(name, run([*pinned, *space.unchecked("cache")], space.without_engine).seconds)
        if seen.lacks("cross"):
            other = next(arch for arch in ARCHES if arch != self.lock.target.arch)
            with attempt("cross"), self._workspace(self._lock(other)) as space:
                seen.add("cross", run(space.unchecked("engine"), shown=True).seconds)
        if seen.lacks("peer zstd"):
            with attempt("zstd"), self._workspace(self.lock) as space:
                with measured() as usage:
                    peer.build_peer(space, self.lock, peer.ZSTD_EXPORT)
                seen.add("peer zstd", usage.seconds)
        if self.sources and self.sources.trees and seen.lacks("peer source", "peer careful source"):
            with attempt("the peers of source"), self._workspace(self.lock) as space:
                for name, seconds in self.sources.peers(space):
                    seen.add(name, seconds)

    def _static(self, space: Workspace, image: str) -> None:
        """Both sides read every file, so the facts that the writer gathered are removed first."""
        shutil.rmtree(LAYERS.folder)
        usage = run([*GPUBAKE, "-C", space.project.root, "check", "--static", "--fresh", image], fine=(0, 1))
        self.seen.add("static", usage.seconds)
        self.seen.add("static memory", usage.memory / 1e9)
        job = containers.ContainerConfig(image=image, arch=space.arch, command=_READ_ALL, seconds=3600)
        with measured() as usage:
            if containers.run(space.engine, job).status != 0:
                raise CannotRun("sha256sum could not read the image")
        self.seen.add("sha256sum", usage.seconds)

    def _edit(self, space: Workspace) -> None:
        """Copies a file and runs a script after it. The second build, with the file edited, is timed."""
        project = space.project
        path = project.root / project.spec.places["image",].file
        plain = path.read_text()
        path.write_text(plain + _STEPS)
        try:
            for text in ("first", "second"):
                (project.root / "motd").write_text(text)
                with measured() as usage:
                    space.build(self.lock)
        finally:
            path.write_text(plain)
        self.seen.add("edit", usage.seconds)

    def _workspace(self, lock: Lock, *, engine: bool = True) -> AbstractContextManager[Workspace]:
        return workspace(self.source, lock.target.arch, self.base, self._system(lock), engine=engine)

    def _system(self, lock: Lock) -> str:
        """Returns a reference to the system image. It is built as by `image`, in the user's own cache."""
        project, options = self.source, BuildOptions(base=self.base, bootstrap=True)
        with mock.patch.dict(os.environ, self._environment, clear=True):
            bases, logs = BasesLock.of(project), project.build / "logs"
            system = system_for(Connection(), project.spec, lock.target, options, bases, logs)
            transfer.push(system.manifest, self._systems)
        return str(self._systems.at(system.digest))

    def _lock(self, arch: Arch) -> Lock:
        return ensure_lock(self.source, select_target(self.source.spec, Choice(arch=arch, gpu=NO_GPU))).lock

    def _baking_lock(self, project: Project) -> Lock:
        spec, arch = project.spec, self.lock.target.arch
        gpu = next(name for name, gpu in spec.gpus.items() if gpu.fits(arch, spec.stack.cuda))
        features = tuple(name for name, feature in spec.features.items() if feature.bakes)
        return ensure_lock(project, select_target(spec, Choice(arch=arch, gpu=gpu, features=features))).lock


def bumped_locks(spec: Spec, lock: Lock) -> dict[str, Lock]:
    """The lock with one package alone at another version: the stack's own, and then Mooncake."""
    indexes, bumps = Indexes(spec, lock.target), {}
    for package in lock.packages:
        if package.name == spec.stack.name or spec.component_of(package.name) == "mooncake":
            others = [file for file in indexes.files(package.name) if str(file.version) != package.version]
            if not others:
                raise BadInput(f"the index has no other version of {package.name} to bump to")
            sha256, size = indexes.client.identify(others[0])
            changed = {
                "version": str(others[0].version),
                "filename": others[0].filename,
                "sha256": sha256,
                "size": size,
            }
            packages = tuple(
                each.model_copy(update=changed) if each is package else each for each in lock.packages
            )
            fields = {name: getattr(lock, name) for name in Lock.model_fields} | {"packages": packages}
            bumps[spec.component_of(package.name) or package.name] = Lock(**fields)
    return bumps


def _megabytes(blobs: dict[str, int], present: Collection[str] = ()) -> float:
    return sum(size for blob, size in blobs.items() if blob not in present) / 1e6
