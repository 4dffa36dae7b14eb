"""The BuildKit jobs of one image: each with its Dockerfile, its context folder and its secrets."""

import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from builder.build.buildkit import BuildKit, Job
from builder.build.caches import require_usable
from builder.build.options import BuildOptions
from builder.build.secrets import index_secrets, uses_loopback
from builder.cache import scratch
from builder.dockerfile.context import Context
from builder.dockerfile.model import Stage
from builder.engine.buildx import BuildRequest
from builder.engine.network import build_network
from builder.files import write_atomic
from builder.host import emulation
from builder.host.connect import Connection
from builder.images.stored import StoredImage
from builder.index.indexes import Indexes
from builder.resolve.sources.reader import fetch
from builder.spec.lock import Lock, LockedFile


@dataclass(frozen=True, kw_only=True)
class Jobs:
    connection: Connection
    lock: Lock
    indexes: Indexes
    context: Context
    options: BuildOptions
    logs: Path
    labels: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, bytes | Path] = field(default_factory=dict, repr=False)
    """Those of the project's steps."""

    def buildkit(self, needed_for: str) -> BuildKit:
        engine = self.connection.needed_for(needed_for)
        require_usable(engine, self.options)
        emulation.require_for_build(engine, self.options.builder, self.lock.target.arch)
        return BuildKit(engine, self.options)

    @contextmanager
    def job(
        self,
        stages: tuple[Stage, ...],
        images: Mapping[str, StoredImage],
        given: Collection[LockedFile],
        part: str = "",
    ) -> Iterator[Job]:
        """Yields the job of building these stages. `part` names a job that does not make the image."""
        target, context, builder = self.lock.target, self.context, self.options.builder
        with scratch() as folder:
            context.write(folder)
            write_atomic(folder / "Dockerfile", str(replace(context.dockerfile, stages=stages)))
            for name, file in context.files.items():
                if file in given:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(fetch(self.indexes, file), folder / name)
            loopback = uses_loopback(self.indexes, self.lock)
            request = BuildRequest(
                context=folder,
                platform=target.platform,
                secrets={**self.secrets, **index_secrets(self.indexes, self.lock)},
                labels=self.labels,
                network=build_network(self.connection.engine, builder, loopback=loopback),
                no_cache=self.options.no_cache,
            )
            yield Job(
                request=request,
                images=images,
                doing=f"build {target}",
                log_file=self.logs / ("-".join(filter(None, [target.name, part])) + ".log"),
                cache_suffix=part,
            )
