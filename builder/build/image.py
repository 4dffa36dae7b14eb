"""From a lock to an image. It runs no check and moves no tag."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from builder.build.assembly import Assembly, explaining_failure
from builder.build.bases import base_for, lent_tools, system_for, tools_arch
from builder.build.jobs import Jobs
from builder.build.options import BuildOptions, BuildResult
from builder.build.secrets import fetched_in_build, step_secrets
from builder.build.system import SystemImage, SystemImages
from builder.cache import Cache, key_of
from builder.dockerfile.context import STACK, STEPS, Context
from builder.dockerfile.layers import BUILT
from builder.dockerfile.model import Copy, Stage
from builder.dockerfile.render import IMAGE, render
from builder.dockerfile.sources import TOOLCHAIN, metadata_stage, toolchain_packages
from builder.dockerfile.system import SYSTEM, TOOLS
from builder.errors import BadInput, EngineError
from builder.files import code_checksum
from builder.host.bases_lock import BasesLock
from builder.host.connect import Connection
from builder.images import loading, transfer
from builder.images.stored import StoredImage, cached_manifest, is_whole
from builder.index.indexes import Indexes
from builder.layers.recipe import PATCHER
from builder.layers.tools import tools_of
from builder.layers.writer import Writer, writer_version
from builder.registry.client import Registry
from builder.registry.manifest import Descriptor
from builder.registry.reference import Reference
from builder.spec import embedded
from builder.spec.fields import Table
from builder.spec.lock import Lock, LockedPackage
from builder.spec.model import Spec
from builder.spec.select import declared_base
from builder.spec.target import Base

log = logging.getLogger(__name__)


class _Built(Table):
    buildkit: str
    manifest: Descriptor | None = None
    image_id: str = ""
    """Set in place of `manifest` for an image that only the engine has."""


_BUILDS = Cache("builds", _Built, version=2)


def build_image(
    spec: Spec, lock: Lock, connection: Connection, options: BuildOptions, *, bases: BasesLock, logs: Path
) -> BuildResult:
    """Returns the built image. The same lock and system image give the same digest."""
    engine = connection.engine if options.load else None
    build = _Build(spec, lock, connection, options, bases, logs)
    how = (options.via, options.compression, options.builder)
    code = (code_checksum("build/assembly.py"), writer_version())
    key = key_of(build.context.checksum, build.labels, how, code)
    with _BUILDS.lock(key, "the same image"), loading.Loader(engine) if engine else nullcontext() as loader:
        built = None if options.no_cache or options.cache_to else _BUILDS.get(key)
        reused = bool(
            built
            and (is_whole(built.manifest) if built.manifest else engine and engine.image(built.image_id))
        )
        if not (built and reused):
            log.info("Building %s from %d packages", lock.target, len(lock.packages))
            built = build.from_wheels(loader) if options.via == "wheels" else build.by_dockerfile()
            _BUILDS.put(key, built)
        image = StoredImage.of(cached_manifest(built.manifest)) if built.manifest else None
        digest = built.image_id if image is None else loader.finish(image) if loader else image.digest
    return BuildResult(
        digest=digest,
        image=image,
        system=build.system,
        buildkit=built.buildkit,
        labels=build.labels,
        reused=reused,
    )


def export_metadata(
    spec: Spec,
    lock: Lock,
    package: LockedPackage,
    options: BuildOptions,
    into: Path,
    *,
    bases: BasesLock,
    logs: Path,
) -> None:
    """Writes the answers of a package's build back end into a folder. No image is made."""
    build = _Build(spec, lock, Connection(), options, bases, logs)
    asking, jobs = metadata_stage(build.context.dockerfile, package), build.jobs
    with explaining_failure(package):
        if options.via == "wheels":
            with build.assembly() as assembly, assembly.files_of(asking, BUILT, [package]) as folder:
                shutil.copytree(folder, into, dirs_exist_ok=True)
            return
        stages = [asking if each.name == asking.name else each for each in build.context.dockerfile.stages]
        output = Stage("output", "scratch", (Copy(f"{BUILT}/", "/", stage=asking.name),))
        with jobs.job((*stages, output), build.apt_stages(), lock.files, asking.name) as job:
            jobs.buildkit(f"the metadata of {package.name}").files(job, into)


def context_checksum(spec: Spec, lock: Lock) -> str:
    """Returns a checksum of the lock and of all that shapes its Dockerfile. It needs no engine."""
    return _context(spec, lock, Indexes(spec, lock.target), None).checksum


def _context(spec: Spec, lock: Lock, indexes: Indexes, system: SystemImage | None) -> Context:
    pinned, digest = (system.base, system.digest) if system else (None, None)
    return render(
        spec,
        [lock],
        _any_base(spec, lock),
        lambda file: not fetched_in_build(indexes, file),
        pinned_base=pinned,
        system_digest=digest,
    )


def _any_base(spec: Spec, lock: Lock) -> Base:
    """Any base will do for the Dockerfile, since the stages that use it are passed in ready-made."""
    return declared_base(spec, lock.target) or spec.bases[spec.stack.base]


@dataclass(frozen=True)
class _Build:
    spec: Spec
    lock: Lock
    connection: Connection
    options: BuildOptions
    bases: BasesLock
    logs: Path

    @cached_property
    def system(self) -> SystemImage:
        system = system_for(self.connection, self.spec, self.lock.target, self.options, self.bases, self.logs)
        if self.lock.private_runtimes and system.packages and PATCHER not in system.packages:
            raise BadInput(
                f"a private runtime needs {PATCHER}, which the system image lacks",
                ways_out=[f'add "{PATCHER}" to `packages` under [image] in constraints/'],
            )
        return system

    @cached_property
    def indexes(self) -> Indexes:
        return Indexes(self.spec, self.lock.target)

    @cached_property
    def context(self) -> Context:
        return _context(self.spec, self.lock, self.indexes, self.system)

    @property
    def labels(self) -> dict[str, str]:
        own = {embedded.LABEL_LOCK_CHECKSUM: self.lock.checksum, embedded.LABEL_SYSTEM: self.system.digest}
        return {**own, **self.options.labels}

    @cached_property
    def jobs(self) -> Jobs:
        return Jobs(
            connection=self.connection,
            lock=self.lock,
            indexes=self.indexes,
            context=self.context,
            options=self.options,
            logs=self.logs,
            labels=self.labels,
            secrets=step_secrets(self.spec.image, self.lock.target, self.options.secrets),
        )

    @contextmanager
    def assembly(self) -> Iterator[Assembly]:
        options, jobs = self.options, self.jobs
        systems: dict[str, Callable[[], StoredImage]] = {
            SYSTEM: self._system,
            TOOLCHAIN: cache(self._toolchain),
        }
        with Writer(
            tools_of(self._tools()), self.indexes.fetch, options.compression, fresh=options.no_cache
        ) as writer:
            yield Assembly(jobs, writer, systems)

    def from_wheels(self, loader: loading.Loader | None) -> _Built:
        has_steps = any(stage.name == STACK for stage in self.context.dockerfile.stages)
        if has_steps:
            self.jobs.buildkit("[[image.steps]]")  # A missing engine shows now, and not after the layers.

        registry, pushed = Registry(), set[str]()

        def send(lower: StoredImage) -> None:
            """In a registry, no manifest names these layers yet."""
            if loader:
                loader.start(lower)
            elif self.options.repository:
                blobs = [each for each in lower.blobs if each.digest not in pushed]
                transfer.push_blobs(registry, blobs, Reference.parse(self.options.repository))
                pushed.update(each.digest for each in blobs)

        with self.assembly() as assembly:
            image = assembly.image(STACK if has_steps else IMAGE, send)
        if has_steps:
            if loader:
                loader.wait()
            return self._on_builder({STACK: image}, image, whole=False)
        image = image.with_settings({"Labels": image.labels | self.labels})
        return _Built(buildkit=assembly.buildkit, manifest=image.manifest.descriptor)

    def by_dockerfile(self) -> _Built:
        stages = self.apt_stages()
        return self._on_builder(stages, stages[SYSTEM], whole=True)

    def apt_stages(self) -> dict[str, StoredImage]:
        stages = {SYSTEM: self._system(), TOOLS: self._tools()}
        return stages | ({TOOLCHAIN: self._toolchain()} if self._toolchain_packages else {})

    def _on_builder(self, images: dict[str, StoredImage], below: StoredImage, *, whole: bool) -> _Built:
        """Has BuildKit build the Dockerfile, with these images in place of their stages."""
        buildkit, target = self.jobs.buildkit("--via dockerfile"), self.lock.target
        engine, stages = buildkit.engine, self.context.dockerfile.stages
        # BuildKit follows even a replaced stage's COPY --from, and would ask a registry for the base.
        stages = tuple(Stage(each.name, "scratch") if each.name in images else each for each in stages)
        try:
            with self.jobs.job(stages, images, self.lock.files if whole else ()) as job:
                if not (self.options.load and buildkit.in_engine):
                    image = buildkit.image(job, self.options.compression, below)
                    return _Built(buildkit=buildkit.version, manifest=image.manifest.descriptor)
                image_id = buildkit.into_engine(job)
        except EngineError as error:
            if f"(at {STEPS})" in error.message:
                raise BadInput(f"one of [[image.steps]] failed for {target}", details=error.details) from None
            raise
        loading.unpack(engine, image_id, target.arch)
        return _Built(buildkit=buildkit.version, image_id=image_id)

    def _system(self) -> StoredImage:
        return self.system.image(self.lock.target.arch).compressed(self.options.compression)

    def _tools(self) -> StoredImage:
        """Returns the system image whose Python installs the wheels."""
        target = self.lock.target
        tools = self.system.image(arch := tools_arch(self.connection, target, self.options), target.arch)
        if tools.arch == arch:
            return tools
        if lent := lent_tools(self.connection, self.spec, target, self.options, self.bases, self.logs):
            return lent.image(arch)
        log.warning("The system image has no Python for %s, so wheels are installed under emulation", arch)
        return tools

    @property
    def _toolchain_packages(self) -> list[str]:
        return toolchain_packages([self.lock], _any_base(self.spec, self.lock))

    def _toolchain(self) -> StoredImage:
        """Returns the system image with the Debian packages that source trees are built with."""
        target, options = self.lock.target, self.options
        typed = options.base or (self.system.base if options.system else None)
        base, image = (
            base_for(self.connection, self.spec, self.bases, target, typed),
            self.spec.image_for(target),
        )
        image = image.model_copy(update={"packages": (*image.packages, *self._toolchain_packages)})
        systems = SystemImages(
            self.connection, target.arch, replace(options, repository=None), self.bases, self.logs
        )
        return systems.ensure(image, base).image(target.arch)
