"""One run of BuildKit, with live progress. It returns the digest of what was built."""

import csv
import io
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from builder.engine.build_progress import Progress
from builder.engine.engine import Engine
from builder.errors import redact

Compression = Literal["zstd", "gzip"]


@dataclass(frozen=True, kw_only=True)
class Build:
    context: Path
    platform: str
    output: Mapping[str, str]
    """The exporter and its attributes."""
    args: Mapping[str, str] = field(default_factory=dict)
    stages: Mapping[str, str] = field(default_factory=dict)
    """Stages to replace by an image, such as docker-image://NAME@DIGEST."""
    secrets: Mapping[str, bytes | Path] = field(default_factory=dict, repr=False)
    labels: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None
    builder: str | None = None
    network: str | None = None
    cache_from: tuple[str, ...] = ()
    cache_to: tuple[str, ...] = ()
    no_cache: bool = False
    uncached: tuple[str, ...] = ()
    """Stages to build again, although the others may come from the cache."""
    show_cached: bool = True
    shown: frozenset[str] | None = None
    """The stages whose progress is logged. By default all, and the export."""


class Cancel:
    """Lets one thread end the builds that others run, and any that they start later."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[int] = set()
        self._set = False

    def set(self) -> None:
        with self._lock:
            self._set = True
            for pid in self._running:
                _kill(pid)

    @contextmanager
    def covering(self, pid: int) -> Iterator[None]:
        with self._lock:
            self._running.add(pid)
            if self._set:
                _kill(pid)
        try:
            yield
        finally:
            with self._lock:
                self._running.remove(pid)


def exporter(kind: str, compression: Compression, **attributes: str) -> dict[str, str]:
    """Every exporter gets the same encoding, so that an image has one digest wherever it goes."""
    # Unforced, a layer would keep whatever compression the build cache first saw it in.
    encoding = {"oci-mediatypes": "true", "compression": compression, "force-compression": "true"}
    return {"type": kind, **encoding, **{key.replace("_", "-"): value for key, value in attributes.items()}}


def run_build(
    engine: Engine, build: Build, *, doing: str, log_file: Path | None = None, cancel: Cancel | None = None
) -> str:
    """`doing` completes "cannot ...". The digest is empty for an exporter that makes no image."""
    progress = Progress(build.show_cached, build.shown)
    with tempfile.TemporaryDirectory(prefix="gpubake-") as scratch:
        metadata = Path(scratch, "metadata.json")
        secrets, descriptors = _secrets(build.secrets, Path(scratch))
        command = [*engine.command, *_arguments(build), *secrets, f"--metadata-file={metadata}", "--", "."]
        try:
            status = _run(command, build.context, progress, cancel or Cancel())
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
            if log_file:
                with suppress(OSError):  # A full disk must not hide why the build failed.
                    log_file.parent.mkdir(parents=True, exist_ok=True)
                    log_file.write_text("".join(f"{line}\n" for line in progress.lines), encoding="utf-8")
        if status:
            raise progress.failure(engine, doing, log_file)
        digest = str(json.loads(metadata.read_bytes()).get("containerimage.digest", ""))
    if build.output["type"] in ("image", "docker") and not build.output.keys() & {"push", "store"}:
        engine.remember(digest)
    return digest


def native_arches(engine: Engine, builder: str | None) -> list[str]:
    """The architectures that the builder's nodes run without emulation."""
    if builder is None:
        return [engine.arch]
    return re.findall(r"^Platforms:\s*linux/(\w+)", engine.inspect_builder(builder), re.M) or [engine.arch]


def _arguments(build: Build) -> list[str]:
    output = io.StringIO()
    csv.writer(output, lineterminator="").writerow(f"{key}={value}" for key, value in build.output.items())
    return [
        *("buildx", "build", "--progress=plain", "--provenance=false", "--sbom=false"),
        f"--platform={build.platform}",
        f"--output={output.getvalue()}",
        *(f"--build-arg={k}={v}" for k, v in {"SOURCE_DATE_EPOCH": "0", **build.args}.items()),
        *(f"--build-context={name}={source}" for name, source in build.stages.items()),
        *(f"--label={name}={value}" for name, value in build.labels.items()),
        *(f"--cache-from={cache}" for cache in build.cache_from),
        *(f"--cache-to={cache}" for cache in build.cache_to),
        *([f"--target={build.target}"] if build.target else []),
        *([f"--builder={build.builder}"] if build.builder else []),
        *([f"--network={build.network}"] if build.network else []),
        *(["--no-cache"] if build.no_cache else []),
        *(f"--no-cache-filter={stage}" for stage in build.uncached),
    ]


def _secrets(secrets: Mapping[str, bytes | Path], scratch: Path) -> tuple[list[str], list[int]]:
    """Options for the secrets, and the open files behind them. No name is left on disk if we are killed."""
    options, descriptors = [], []
    for name, content in secrets.items():
        descriptor, path = tempfile.mkstemp(dir=scratch)
        descriptors.append(descriptor)
        if Path("/proc/self/fd").is_dir():
            Path(path).unlink()
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        with os.fdopen(descriptor, "wb", closefd=False) as stream:
            stream.write(content.read_bytes() if isinstance(content, Path) else content)
        options.append(f"--secret=id={name},src={path}")
    return options, descriptors


def _run(command: list[str], folder: Path, progress: Progress, cancel: Cancel) -> int:
    environment = {**os.environ, "BUILDX_GIT_INFO": "false", "BUILDX_METADATA_PROVENANCE": "disabled"}
    environment.pop("BUILDX_GIT_LABELS", None)
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        process_group=0,
    ) as process:
        try:
            with cancel.covering(process.pid):
                for line in process.stdout or ():
                    progress.read(redact(line.rstrip()))
            return process.wait()
        except BaseException:
            _kill(process.pid)
            raise


def _kill(pid: int) -> None:
    """`docker` and its buildx plugin are two processes. BuildKit cancels once they have gone."""
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
