"""`docker buildx`, through python-on-whales: one build, and the builder's cache."""

import fcntl
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

from builder import progress
from builder.engine import supervisor
from builder.engine.build_log import BuildLog
from builder.engine.engine import Engine
from builder.errors import redact

if TYPE_CHECKING:
    from python_on_whales.components.buildx.cli_wrapper import BuildxCLI

Compression = Literal["zstd", "gzip"]

# Otherwise buildx looks for a git checkout around the context, and may label the image with it.
_SETTINGS = ("BUILDX_GIT_INFO=false", "BUILDX_GIT_LABELS=false", "BUILDX_METADATA_PROVENANCE=disabled")


@dataclass(frozen=True, kw_only=True)
class BuildRequest:
    """The arguments of one `docker buildx build`."""

    context: Path
    platform: str
    output: Mapping[str, str] = field(default_factory=dict)
    """The exporter and its attributes."""
    args: Mapping[str, str] = field(default_factory=dict)
    stages: Mapping[str, str] = field(default_factory=dict)
    """Stages to replace by an image, such as docker-image://NAME@DIGEST."""
    secrets: Mapping[str, bytes | Path] = field(default_factory=dict, repr=False)
    labels: Mapping[str, str] = field(default_factory=dict)
    builder: str | None = None
    network: str | None = None
    cache_from: tuple[str, ...] = ()
    cache_to: tuple[str, ...] = ()
    no_cache: bool = False

    @property
    def arch(self) -> str:
        return self.platform.partition("/")[2]


def exporter(kind: str, compression: Compression, **attributes: str) -> dict[str, str]:
    """Returns an --output. All use the same encoding, so that an image has one digest wherever it goes."""
    # Unforced, a layer would keep whatever compression the build cache first saw it in.
    encoding = {"oci-mediatypes": "true", "compression": compression, "force-compression": "true"}
    return {"type": kind, **encoding, **{key.replace("_", "-"): value for key, value in attributes.items()}}


def store_exporter(engine: Engine, compression: Compression, builder: str | None = None) -> dict[str, str]:
    """Returns the --output that leaves an unnamed image in the engine's store."""
    if not engine.builder(builder).in_engine:
        return exporter("docker", compression)
    return exporter("image", compression) if engine.containerd_store else {"type": "docker"}


def run_build(engine: Engine, build: BuildRequest, *, doing: str, log_file: Path | None = None) -> str:
    """Runs a build. Returns the ID of an image in the engine, the digest of an exported image, or "".

    `doing` completes "cannot ...".
    """
    from python_on_whales.exceptions import DockerException

    with (
        progress.bar(doing[0].upper() + doing[1:]) as bar,
        tempfile.TemporaryDirectory(prefix="gpubake-") as scratch,
    ):
        log, metadata = BuildLog(bar), Path(scratch, "metadata.json")
        try:
            with _buildx(engine) as buildx, _secret_options(build.secrets, Path(scratch)) as secrets:
                for line in _build(buildx, _with_plain_paths(build, Path(scratch)), secrets, metadata):
                    log.read(redact(line.rstrip()))
        except DockerException:
            raise log.failure(engine, doing, log_file) from None
        finally:
            if log_file:
                with suppress(OSError):  # A full disk must not hide why the build failed.
                    log_file.parent.mkdir(parents=True, exist_ok=True)
                    log_file.write_text("".join(f"{line}\n" for line in log.lines), encoding="utf-8")
        results = json.loads(metadata.read_bytes())
    digest = str(results.get("containerimage.digest", ""))
    if build.output["type"] not in ("image", "docker"):
        return digest
    # containerd knows an image by its manifest, and the classic store by its configuration.
    image_id = digest if engine.containerd_store else str(results.get("containerimage.config.digest", digest))
    engine.remember(image_id)
    return image_id


def prune(engine: Engine, filters: dict[str, str], builder: str | None = None) -> None:
    """Removes every record of the build cache that matches the filters."""
    from python_on_whales.exceptions import DockerException

    try:
        with _buildx(engine, *([f"BUILDX_BUILDER={builder}"] if builder else [])) as buildx:
            buildx.prune(all=True, filters=filters)
    except DockerException as error:
        raise engine.failure("prune the build cache", error.stdout or "") from None


@contextmanager
def _buildx(engine: Engine, *settings: str) -> Iterator["BuildxCLI"]:
    """Yields a client whose commands are killed when the block is left, or when this process dies."""
    from python_on_whales import DockerClient  # Slow to import, and an unchanged image needs no build.

    with tempfile.NamedTemporaryFile(prefix="gpubake-") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        supervised = [sys.executable, "-I", "-S", supervisor.__file__, lock.name]
        yield DockerClient(client_call=[*supervised, "env", *_SETTINGS, *settings, *engine.command]).buildx


def _build(buildx: "BuildxCLI", build: BuildRequest, secrets: list[str], metadata: Path) -> Iterator[str]:
    """Yields BuildKit's output. python-on-whales takes one --cache-to, so each further one is a rerun."""
    # An inline cache is part of the image, so it goes with the last export.
    caches: Sequence[str | None] = sorted(build.cache_to, key=lambda each: "type=inline" in each)
    for rerun, cache_to in enumerate(caches or [None]):
        lines = buildx.build(
            build.context.resolve(),
            platforms=[build.platform],
            output=dict(map(_csv_field, build.output.items())),
            build_args={"SOURCE_DATE_EPOCH": "0", **build.args},
            build_contexts=dict(build.stages),
            secrets=secrets,
            labels=dict(build.labels),
            builder=build.builder,
            network=build.network,
            cache=bool(rerun) or not build.no_cache,
            cache_from=[_cache_source(each) for each in build.cache_from],
            cache_to=cache_to,
            metadata_file=metadata,
            provenance=False,
            sbom=False,
            progress="plain",
            stream_logs=True,
        )
        yield from cast(Iterator[str], lines)


def _with_plain_paths(build: BuildRequest, scratch: Path) -> BuildRequest:
    """Returns `build` with a link for each layout, because buildx cuts a layout's path at any : or @."""
    stages = dict(build.stages)
    for number, (name, source) in enumerate(build.stages.items()):
        if source.startswith("oci-layout://"):
            folder, _, digest = source.removeprefix("oci-layout://").rpartition("@")
            (scratch / f"layout-{number}").symlink_to(Path(folder).resolve())
            stages[name] = f"oci-layout://{scratch}/layout-{number}@{digest}"
    return replace(build, stages=stages)


def _csv_field(pair: tuple[str, str]) -> tuple[str, str]:
    """Quotes KEY=VALUE as a whole, because buildx reads --output as CSV and a path may hold a comma."""
    key, value = pair
    return f'"{key}', value.replace('"', '""') + '"'


def _cache_source(text: str) -> dict[str, str]:
    """Returns a --cache-from in the form that python-on-whales takes several of."""
    key, equals, rest = text.partition("=")
    return {key: rest} if equals else {"type": "registry", "ref": text}


@contextmanager
def _secret_options(secrets: Mapping[str, bytes | Path], scratch: Path) -> Iterator[list[str]]:
    """Yields a --secret for each. On Linux the files have no name, so a kill leaves none on disk."""
    with ExitStack() as files:
        options = []
        for name, content in secrets.items():
            descriptor, path = tempfile.mkstemp(dir=scratch)
            stream = files.enter_context(os.fdopen(descriptor, "wb"))
            if Path("/proc/self/fd").is_dir():
                Path(path).unlink()
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
            stream.write(content.read_bytes() if isinstance(content, Path) else content)
            stream.flush()
            options.append(f"id={name},src={path}")
        yield options
