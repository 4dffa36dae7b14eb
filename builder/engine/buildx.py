"""`docker buildx`, through python-on-whales: one build, and the builder's cache."""

import fcntl
import json
import logging
import os
import re
import sys
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

from builder import progress
from builder.engine import supervisor
from builder.engine.engine import Engine
from builder.errors import DiskError, EngineError, NetworkError, redact
from builder.files import write_atomic

if TYPE_CHECKING:
    from python_on_whales.components.buildx.cli_wrapper import BuildxCLI

log = logging.getLogger(__name__)

Compression = Literal["zstd", "gzip"]

# Otherwise buildx looks for a git checkout around the context, and may label the image with it.
_SETTINGS = ("BUILDX_GIT_INFO=false", "BUILDX_GIT_LABELS=false", "BUILDX_METADATA_PROVENANCE=disabled")
_QUIET_SECONDS = 10
_LINE = re.compile(r"#(\d+) (?:\d+\.\d+ )?(.*)")
_STEP = re.compile(r"\[(?:linux/\S+ )?(\S+) +\d+/\d+\] (RUN|ADD)|exporting to (?!client)")
_WRONG_BYTES = re.compile(r"hash mismatch|do not match the hashes|computed checksum did NOT match", re.I)
_NETWORK = re.compile(
    r"failed to (fetch|download|push|do request)|Could not fetch URL|push access denied", re.I
)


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
        output, metadata = _BuildLog(bar), Path(scratch, "metadata.json")
        try:
            _build(engine, build, metadata, output.read)
        except DockerException:
            raise output.failure(engine, doing, log_file) from None
        finally:
            if log_file:
                with suppress(DiskError):  # A full disk must not hide why the build failed.
                    write_atomic(log_file, "".join(f"{line}\n" for line in output.lines))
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


def _build(engine: Engine, build: BuildRequest, metadata: Path, read: Callable[[str], None]) -> None:
    """Passes each line of output to `read`. python-on-whales takes one --cache-to, so others are reruns."""
    stages = dict(build.stages)
    for number, (name, source) in enumerate(build.stages.items()):
        if source.startswith("oci-layout://"):  # It gets a link, because buildx cuts its path at any : or @.
            folder, _, digest = source.removeprefix("oci-layout://").rpartition("@")
            (link := metadata.with_name(f"layout-{number}")).symlink_to(Path(folder).resolve())
            stages[name] = f"oci-layout://{link}@{digest}"
    # An inline cache is part of the image, so it goes with the last export.
    caches: Sequence[str | None] = sorted(build.cache_to, key=lambda each: "type=inline" in each)
    with _buildx(engine) as buildx, ExitStack() as files:
        secrets = {name: files.enter_context(_secret_file(each)) for name, each in build.secrets.items()}
        for rerun, cache_to in enumerate(caches or [None]):
            lines = buildx.build(
                build.context.resolve(),
                platforms=[build.platform],
                output=dict(map(_csv_field, build.output.items())),
                build_args={"SOURCE_DATE_EPOCH": "0", **build.args},
                build_contexts=dict(stages),
                secrets=[f"id={name},src={path}" for name, path in secrets.items()],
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
            for line in cast(Iterator[str], lines):
                read(line)


def _csv_field(pair: tuple[str, str]) -> tuple[str, str]:
    """Quotes KEY=VALUE as a whole, because buildx reads --output as CSV and a path may hold a comma."""
    key, value = pair
    return f'"{key}', value.replace('"', '""') + '"'


def _cache_source(text: str) -> dict[str, str]:
    """Returns a --cache-from in the form that python-on-whales takes several of."""
    key, equals, rest = text.partition("=")
    return {key: rest} if equals else {"type": "registry", "ref": text}


@contextmanager
def _secret_file(content: bytes | Path) -> Iterator[str]:
    """Yields the path of a temporary file. On Linux the file has no name, so a kill leaves none on disk."""
    nameless = Path("/proc/self/fd").is_dir()
    with (tempfile.TemporaryFile if nameless else tempfile.NamedTemporaryFile)() as file:
        file.write(content.read_bytes() if isinstance(content, Path) else content)
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}" if nameless else file.name


class _BuildLog:
    """Reads BuildKit's plain output: for progress while it runs, and for the cause when it fails."""

    def __init__(self, bar: progress.Bar) -> None:
        self._bar = bar
        self._finished: set[str] = set()
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._said: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=40))
        self._failed: str | None = None
        self._shown, self._last = time.monotonic(), ""

    def read(self, line: str) -> None:
        self.lines.append(line := redact(line.rstrip()))
        if not (match := _LINE.fullmatch(line)):
            return
        number, text = match.groups()
        if step := _STEP.match(text):
            if number not in self._names and not step[1]:
                self._show("export", "compressing layers")  # BuildKit says nothing more until it is done.
            self._names.setdefault(number, step[1] or "export")
            self._bar.update(total=len(self._names))
            return
        name = self._names.get(number)
        if text.startswith("ERROR: ") and not line.split()[1][0].isdigit():
            self._failed = self._failed or number
        elif text == "CACHED" or text.startswith("DONE "):
            if name:
                self._finished.add(number)
                self._show(name, "cached" if text == "CACHED" else f"done in {text.split()[1]}")
        elif text.startswith("unpacking to ") and not text.endswith("done"):
            self._show("export", "unpacking")
        elif text not in ("", "...", "CANCELED"):
            self._said[number].append(text)
            if time.monotonic() - self._shown > _QUIET_SECONDS:
                self._show(name, text.strip()[:90])
        self._bar.update(done=len(self._finished), detail=name)

    def failure(self, engine: Engine, doing: str, log_file: Path | None) -> Exception:
        """Returns the error for a failed build, with the output of the step that failed."""
        name = self._names.get(self._failed or "")
        said = list(self._said[self._failed]) if self._failed else []
        last = [line for line in self.lines if line.startswith("ERROR")][-1:] or self.lines[-5:]
        # The closing error quotes a failed step's whole script, which says less than the step's output.
        output = "\n".join(said if name and name != "export" and said else [line[-500:] for line in last])
        error = engine.failure(f"{doing} (at {name})" if name else doing, output)
        details = [*error.details, *([f"the whole log is in {log_file}"] if log_file else [])]
        if type(error) is EngineError and not error.ways_out and _WRONG_BYTES.search(output):
            message = f"cannot {doing}: an index served a file that does not have the lock's hash"
            return NetworkError(message, details=details, ways_out=["try again", "use another mirror"])
        kind = NetworkError if type(error) is EngineError and _NETWORK.search(output) else type(error)
        return kind(error.message, details=details, ways_out=error.ways_out)

    def _show(self, name: str | None, text: str) -> None:
        line = f"{name}: {text}" if name else text
        # BuildKit repeats a step's last line when another build shares the step.
        if line != self._last:
            self._shown, self._last = time.monotonic(), line
            log.info("  %s", line)
