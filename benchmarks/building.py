"""Builds, against a hand-written Dockerfile. One build serves every row that can share it."""

import logging
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import tomlkit

from benchmarks import peer
from benchmarks.baking import first_start
from benchmarks.measure import GPUBAKE, Figure, Usage, measured, median, run
from benchmarks.sources import SourceRebuilds
from builder.build.bases import base_for
from builder.build.options import BuildOptions, SystemImage
from builder.build.pipeline import build_lock
from builder.build.system import SystemImages
from builder.engine import containers
from builder.engine.buildx import cache_records, drop_records
from builder.errors import BadInput, CannotRun
from builder.host.bases_lock import BasesLock
from builder.host.bootstrap import stand_in
from builder.host.connect import connect
from builder.images.blobs import open_content_store
from builder.images.layer_cache import LAYERS
from builder.index.indexes import Indexes
from builder.resolve.locks import ensure_lock
from builder.spec.fields import ARCHES, Arch
from builder.spec.lock import Lock
from builder.spec.project import Project
from builder.spec.select import NO_GPU, Choice, select_target

log = logging.getLogger("builder.benchmarks")

ROWS = ("cold", "zstd", "bump", "noop", "cross", "disk", "static", "gate", "size", "baked", "edit", "source")
KEPT_PEER = "localhost/gpubake/peer"
_RELEASED_BYTES = 4_289_423_606
"""The layers of the default amd64 image as gpubake 0.1.2 built it, on the bootstrapped base."""
_STEPS = """
[[image.steps]]
copy = { from = "motd", to = "/etc/motd" }
[[image.steps]]
run = "update-ca-certificates"
"""
_READ_ALL = ["sh", "-c", "find / -xdev -type f -print0 | xargs -0 sha256sum >/dev/null"]


@contextmanager
def _forgetting_layers() -> Iterator[None]:
    """Removes what the block adds to the cache of scanned layers, so that the next row reads them too."""
    folder = LAYERS.folder
    before = set(folder.rglob("*"))
    yield
    for path in filter(Path.is_file, set(folder.rglob("*")) - before):
        path.unlink()


class Building:
    def __init__(self, source: Project, scratch: Path, base: str | None, keep_peer: bool) -> None:
        self.source, self.scratch, self.keep_peer = source, scratch, keep_peer
        self.engine = connect()
        if not self.engine.containerd_store:
            raise CannotRun("the build rows need an engine with the containerd image store")
        suite = source.spec.bases[source.spec.stack.base].bootstrap
        if not (base or suite):
            raise BadInput(
                "the default base cannot be bootstrapped", ways_out=["pass a local one with --base"]
            )
        self.base = base or stand_in(self.engine, str(suite), self.engine.arch)[0]
        self.disk = self.engine.info["DockerRootDir"] if self.engine.is_local else None
        self.lock = self._lock(self.engine.arch)
        self.seen: dict[str, Usage] = {}
        self.pushed: dict[str, int] = {}
        self.workload: list[Figure] = []

    def figures(self, rows: Collection[str], runs: int, checkout: Path | None) -> Iterator[Figure]:
        """One full image at a time: ours, the other architecture's, then the peer's."""
        seen, bumps = self.seen, self._bumps() if "bump" in rows else {}
        sources = SourceRebuilds(self, checkout) if "source" in rows else None
        self._ours(rows, bumps, sources, runs)
        cold = seen["cold"]
        yield from self.workload
        if "disk" in rows:
            yield Figure("Peak disk for one cold build", cold.disk / 1e9, "GB", limit=30)
        if "static" in rows:
            yield Figure(
                "Static checks of the image",
                seen["static"].seconds,
                "s",
                seen["sha256sum"].seconds,
                "sha256sum",
                1,
            )
            yield Figure("  peak memory", seen["static"].memory / 1e9, "GB", limit=1)
        if "noop" in rows:
            yield Figure(
                "image, with nothing changed", seen["noop"].seconds, "s", cold.seconds, "a cold build", 0.02
            )
        if "cross" in rows:
            other = next(arch for arch in ARCHES if arch != self.engine.arch)
            yield Figure(
                f"Cold build for {other}",
                self._cold(self._lock(other)).seconds,
                "s",
                cold.seconds,
                f"the {self.engine.arch} build",
                1.2,
            )
        if "zstd" in rows:
            with self._cold_project() as (project, images):
                usage = self._peer(project, images, self.lock, peer.ZSTD_EXPORT, cold=True)
            yield Figure("Cold build", cold.seconds, "s", usage.seconds, f"{peer.NAME} with zstd")
        if "cold" in rows or bumps:
            yield from self._against_peer(bumps)
        if "cold" in rows:
            yield from self._cold_in_turns(runs)
        if sources:
            yield from sources.against_peers()

    def _cold_in_turns(self, runs: int) -> Iterator[Figure]:
        """One build can take a fifth longer than the next, so the medians decide."""
        ours, theirs = [self.seen["cold"]], [self.seen["peer"]]
        for number in range(runs):
            if number:
                ours.append(self._cold(self.lock))
                with self._cold_project() as (project, images):
                    theirs.append(self._peer(project, images, self.lock, peer.DEFAULT_EXPORT, cold=True))
            yield Figure(
                f"Cold build, run {number + 1}", ours[-1].seconds, "s", theirs[-1].seconds, peer.NAME
            )
        yield Figure("Cold build, median", median(ours).seconds, "s", median(theirs).seconds, peer.NAME, 0.75)
        if self.disk:
            mine, other = (max(usage.disk for usage in side) / 1e9 for side in (ours, theirs))
            yield Figure("  highest peak disk", mine, "GB", other, peer.NAME)

    def _ours(
        self, rows: Collection[str], bumps: dict[str, Lock], sources: SourceRebuilds | None, runs: int
    ) -> None:
        self.system(self.lock)
        with self._cold_project() as (project, images):
            with measured(self.disk) as self.seen["cold"]:
                images.append(self._build(project, self.lock, cold=True))
            gpubake = [*GPUBAKE, "-C", project.root]
            if "static" in rows:  # Before `image`, which would leave what it read in the cache.
                with _forgetting_layers():
                    self.seen["static"] = run(
                        [*gpubake, "check", "--static", "--fresh", images[0]], fine=(0, 1)
                    )
                job = containers.ContainerConfig(
                    image=images[0], arch=self.engine.arch, command=_READ_ALL, seconds=3600
                )
                with measured() as self.seen["sha256sum"]:
                    if containers.run(self.engine, job).status != 0:
                        raise CannotRun("sha256sum could not read the image")
            tag = f"localhost/gpubake/{project.root.name}:{self.lock.target.name}"
            again = [*gpubake, "image", "--base", self.base, "--gpu", NO_GPU, "--tag", tag]
            if "noop" in rows or "gate" in rows:  # It finds the image built, and so only checks it.
                gate, cold = run(again).seconds, self.seen["cold"].seconds
                self.workload.append(Figure("The gate inside `image`", gate, "s", cold, "a cold build", 0.5))
            if "size" in rows:
                size, released = self._to_push(images[0], ()) / 1e6, _RELEASED_BYTES / 1e6
                self.workload.append(
                    Figure("Size of the default image", size, "MB", released, "0.1.2's", 1.03)
                )
            if "noop" in rows:
                self.seen["noop"] = sorted((run(again) for _ in range(3)), key=lambda usage: usage.seconds)[1]
            before = self._blobs(images[0]) if bumps else {}
            for name, lock in bumps.items():
                with measured() as self.seen[name]:
                    images.append(self._build(project, lock, cold=False))
                self.pushed[name] = self._to_push(images[-1], before)
            if sources:
                sources.time_ours(project, runs)
            if "edit" in rows:
                self.workload.append(self._edit(project, images))
            if "baked" in rows:
                lock = self._baking_lock(project)
                images.append(self._build(project, lock, cold=False))
                self.workload.append(first_start(self.engine, project.spec, lock, images[-1]))

    def _edit(self, project: Project, images: list[str]) -> Figure:
        """Copies a file and runs a script after it. The second build, with the file edited, is timed."""
        path = project.root / project.spec.places["image",].file
        plain = path.read_text()
        path.write_text(plain + _STEPS)
        for text in ("first", "second"):
            (project.root / "motd").write_text(text)
            with measured() as usage:
                images.append(self._build(Project(project.root), self.lock, cold=False))
        path.write_text(plain)
        cold = self.seen["cold"].seconds
        return Figure(
            "Rebuild after an edit to a copied file", usage.seconds, "s", cold, "a cold build", 0.05
        )

    def _baking_lock(self, project: Project) -> Lock:
        spec, arch = project.spec, self.engine.arch
        gpu = next(name for name, gpu in spec.gpus.items() if gpu.fits(arch, spec.stack.cuda))
        features = tuple(name for name, feature in spec.features.items() if feature.bakes)
        return ensure_lock(project, select_target(spec, Choice(arch=arch, gpu=gpu, features=features))).lock

    def _cold(self, lock: Lock) -> Usage:
        self.system(lock)
        with self._cold_project() as (project, images), measured(self.disk) as usage:
            images.append(self._build(project, lock, cold=True))
        return usage

    def _build(self, project: Project, lock: Lock, *, cold: bool) -> str:
        return build_lock(project, lock, self.engine, BuildOptions(base=self.base, no_cache=cold)).digest

    def _against_peer(self, bumps: dict[str, Lock]) -> Iterator[Figure]:
        with self._cold_project() as (project, images):
            self.seen["peer"] = self._peer(project, images, self.lock, peer.DEFAULT_EXPORT, cold=True)
            if bumps:
                # Whatever is bumped, the peer rebuilds its one layer, so once is enough. Its old image and
                # layer are no use to it, and go first to make room; uv's cache stays.
                before = self._blobs(images[0])
                self.engine.remove_image(images.pop())
                records = cache_records(self.engine).items()
                venv = project.spec.image.venv
                drop_records(
                    self.engine,
                    [name for name, text in records if venv in text and "cached mount" not in text],
                )
                usage = self._peer(
                    project, images, next(iter(bumps.values())), peer.DEFAULT_EXPORT, cold=False
                )
                pushed = self._to_push(images[-1], before)
                for name in bumps:
                    yield Figure(
                        f"Rebuild after a bump of {name}",
                        self.seen[name].seconds,
                        "s",
                        usage.seconds,
                        peer.NAME,
                        0.2,
                    )
                    yield Figure(
                        "  bytes to push", self.pushed[name] / 1e6, "MB", pushed / 1e6, peer.NAME, 0.05
                    )
            if self.keep_peer:
                self.engine.client.api.tag(images.pop(), KEPT_PEER, "latest")
                log.info("Kept the peer's image as %s", KEPT_PEER)

    def _peer(
        self, project: Project, images: list[str], lock: Lock, export: dict[str, str], *, cold: bool
    ) -> Usage:
        system = self.system(lock)
        log.info("Building the %s", peer.NAME)
        with measured(self.disk) as usage:
            images.append(peer.build_peer(project, lock, self.engine, system, export, cold=cold))
        return usage

    @contextmanager
    def _cold_project(self) -> Iterator[tuple[Project, list[str]]]:
        """The project with a venv path never used before, so that no layer of it is in the engine.

        The images that are added to the list go afterwards, with the build cache that came with them.
        """
        name = f"bench-{uuid.uuid4().hex[:8]}"
        folder = self.scratch / name
        shutil.copytree(self.source.constraints, folder / "constraints")
        path = folder / self.source.spec.places["image",].file
        document = tomlkit.parse(path.read_text()).unwrap()
        document["image"]["venv"] = f"/opt/{name}"
        path.write_text(tomlkit.dumps(document))
        images: list[str] = []
        before = cache_records(self.engine)
        try:
            yield Project(folder), images
        finally:
            for image in images:
                self.engine.remove_image(image)
            drop_records(self.engine, cache_records(self.engine).keys() - before.keys())

    def _lock(self, arch: Arch) -> Lock:
        return ensure_lock(self.source, select_target(self.source.spec, Choice(arch=arch, gpu=NO_GPU))).lock

    def system(self, lock: Lock) -> SystemImage:
        """Outside every clock: both sides start from it."""
        spec, bases = self.source.spec, BasesLock.of(self.source)
        base = base_for(self.engine, spec, bases, lock.target, self.base)
        systems = SystemImages(self.engine, lock.target.arch, BuildOptions())
        return systems.ensure(spec.image, base, bases, self.source.build / "logs")

    def _bumps(self) -> dict[str, Lock]:
        """The lock with one package alone at another version: the stack's own, and then Mooncake."""
        spec, lock = self.source.spec, self.lock
        indexes, bumps = Indexes(spec, lock.target), {}
        for package in lock.packages:
            if package.name == spec.stack.name or spec.component_of(package.name) == "mooncake":
                others = [
                    file for file in indexes.files(package.name) if str(file.version) != package.version
                ]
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

    def _to_push(self, image: str, present: Collection[str]) -> int:
        return sum(size for blob, size in self._blobs(image).items() if blob not in present)

    def _blobs(self, image: str) -> dict[str, int]:
        """What a registry would store."""
        with open_content_store(self.engine, image, self.engine.arch) as blobs:
            if blobs is None:
                raise CannotRun("the engine does not show the image's blobs")
            manifest = blobs.manifest
        parts = filter(None, (manifest.descriptor, manifest.content.config, *manifest.layers))
        return {each.digest: each.size for each in parts}
