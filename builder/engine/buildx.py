"""One run of BuildKit, with live progress. It returns the digest of what was built."""

import csv
import io
import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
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
    show_cached: bool = True


def exporter(kind: str, compression: Compression, **attributes: str) -> dict[str, str]:
    """Every exporter gets the same encoding, so that an image has one digest wherever it goes."""
    # Unforced, a layer would keep whatever compression the build cache first saw it in.
    encoding = {"oci-mediatypes": "true", "compression": compression, "force-compression": "true"}
    return {"type": kind, **encoding, **{key.replace("_", "-"): value for key, value in attributes.items()}}


def run_build(engine: Engine, build: Build, *, doing: str, log_file: Path | None = None) -> str:
    """`doing` completes "cannot ...". The digest is empty for an exporter that makes no image."""
    progress = Progress(build.show_cached)
    with tempfile.TemporaryDirectory(prefix="gpubake-") as scratch:
        metadata = Path(scratch, "metadata.json")
        secrets, descriptors = _secrets(build.secrets, Path(scratch))
        command = [*engine.command, *_arguments(build), *secrets, f"--metadata-file={metadata}", "--", "."]
        try:
            status = _run(command, build.context, progress)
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
    if build.output["type"] in ("image", "docker") and "push" not in build.output:
        engine.remember(digest)
    return digest


def native_arches(engine: Engine, builder: str | None) -> list[str]:
    """The architectures that the builder's nodes run without emulation."""
    if builder is None:
        return [engine.arch]
    said = engine.docker("buildx", "inspect", "--bootstrap", builder, doing=f"inspect the builder {builder}")
    return re.findall(r"^Platforms:\s*linux/(\w+)", said, re.M) or [engine.arch]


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


def _run(command: list[str], folder: Path, progress: Progress) -> int:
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
            for line in process.stdout or ():
                progress.read(redact(line.rstrip()))
            return process.wait()
        except BaseException:
            # `docker` and its buildx plugin are two processes. BuildKit cancels once they have gone.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
