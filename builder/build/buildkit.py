"""Calling BuildKit: handing it stored images, and taking back the image that it builds."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from builder.build.caches import beside
from builder.build.options import BuildOptions
from builder.cache import scratch
from builder.engine.buildx import BuildRequest, Compression, exporter, run_build, store_exporter
from builder.engine.engine import Engine
from builder.engine.ledger import OWN_NAMES
from builder.images import loading, transfer
from builder.images.stored import StoredImage, as_layout, fetch
from builder.registry.manifest import Manifest, blob_path


@dataclass(frozen=True, kw_only=True)
class Job:
    request: BuildRequest
    """Its output, builder and caches are filled in."""
    images: Mapping[str, StoredImage]
    """The stages that these images replace."""
    doing: str
    log_file: Path
    cache_suffix: str = ""
    """Names a build cache of its own beside the user's, since an export replaces all that a cache held."""


@dataclass(frozen=True)
class BuildKit:
    engine: Engine
    options: BuildOptions

    @property
    def version(self) -> str:
        return self.engine.builder(self.options.builder).buildkit

    @property
    def in_engine(self) -> bool:
        return self.engine.builder(self.options.builder).in_engine

    def files(self, job: Job, into: Path) -> None:
        """Writes the files of the job's last stage into a folder."""
        self._run(job, {"type": "local", "dest": str(into)})

    def into_engine(self, job: Job) -> str:
        """Returns the ID of the image that the engine's own builder leaves in the engine."""
        return self._run(job, store_exporter(self.engine, self.options.compression, self.options.builder))

    def image(self, job: Job, compression: Compression, below: StoredImage | None = None) -> StoredImage:
        """Returns the built image. Its layers from `below` are not sent back, and keep their blobs."""
        engine, known = self.engine, below.layers if below else []
        if engine.builder(self.options.builder).classic:
            with engine.errors("list the images"):
                before = engine.client.api.images(quiet=True)
            image_id = self.into_engine(job)
            try:
                built = transfer.from_engine(engine, image_id, job.request.arch, known)
            finally:
                if image_id not in before:
                    engine.remove_image(image_id)
        else:
            with as_layout(below) if below else scratch() as layout:
                digest = self._run(job, exporter("oci", compression, dest=str(layout), tar="false"))
                manifest = Manifest.parse(blob_path(layout, digest).read_bytes(), "BuildKit's image")
                built = StoredImage.of(
                    fetch(manifest, lambda blob: blob_path(layout, blob.digest).open("rb"))
                )
        # BuildKit uses whichever compressed copy of a layer its cache met first, which would vary the digest.
        return built.compressed(compression, known)

    def _run(self, job: Job, output: Mapping[str, str]) -> str:
        options = self.options
        with ExitStack() as handed:
            stages = {name: handed.enter_context(self._handed(image)) for name, image in job.images.items()}
            request = replace(
                job.request,
                output=output,
                stages={**job.request.stages, **stages},
                builder=options.builder,
                cache_from=beside(options.cache_from, job.cache_suffix),
                cache_to=beside(options.cache_to, job.cache_suffix),
            )
            return run_build(self.engine, request, doing=job.doing, log_file=job.log_file)

    @contextmanager
    def _handed(self, image: StoredImage) -> Iterator[str]:
        """Yields the image as a --build-context. A classic image store's builder reads no OCI layout."""
        if not self.engine.builder(self.options.builder).classic:
            with as_layout(image) as layout:
                yield f"oci-layout://{layout}@{image.digest}"
            return
        with loading.loaded(self.engine, image) as image_id:
            # A tag that spells out the ID cannot move.
            self.engine.tag(image_id, name := f"{OWN_NAMES}handed:{image_id.removeprefix('sha256:')}")
            yield f"docker-image://{name}"
