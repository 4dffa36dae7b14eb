"""One run of BuildKit, with live progress. It returns the digest of what was built."""

import csv
import io
import json
import logging
import os
import re
import signal
import subprocess
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from builder.engine.engine import Engine
from builder.errors import EngineError, NetworkError, redact

log = logging.getLogger(__name__)

Compression = Literal["zstd", "gzip"]

_QUIET_SECONDS = 10
_LINE = re.compile(r"#(\d+) (?:\d+\.\d+ )?(.*)")
_STEP = re.compile(r"\[(?:linux/\S+ )?(\S+) +\d+/\d+\] (RUN|ADD)|exporting to (?!client)")
_WRONG_BYTES = re.compile(r"hash mismatch|do not match the hashes|computed checksum did NOT match", re.I)
_NETWORK = re.compile(
    r"failed to (fetch|download|push|do request)|Could not fetch URL|push access denied", re.I
)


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
    progress = _Progress(build.show_cached)
    with tempfile.TemporaryDirectory(prefix="gpubake-") as scratch:
        metadata = Path(scratch, "metadata.json")
        secrets, descriptors = _secrets(build.secrets, Path(scratch))
        command = [*engine.command, *_arguments(build), *secrets, f"--metadata-file={metadata}", "--", "."]
        try:
            # python-on-whales keeps the process to itself, and so cannot cancel a build when we are stopped.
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


def cache_records(engine: Engine) -> dict[str, str]:
    """Each record of the default builder's cache, by its ID, as `buildx du` describes it."""
    listed = engine.docker("buildx", "du", "--verbose", doing="list the build cache")
    return {record.split()[0]: record for record in re.split(r"^ID:\s*", listed, flags=re.M)[1:]}


def drop_records(engine: Engine, ids: Collection[str]) -> None:
    """Those that a running build uses stay."""
    from python_on_whales import DockerException  # Slow to import.

    if ids:
        try:
            engine.whales.buildx.prune(all=True, filters={"id": "|".join(ids)})
        except DockerException as error:
            raise engine.failure("prune the build cache", error.stderr or "") from None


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


def _run(command: list[str], folder: Path, progress: "_Progress") -> int:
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


class _Progress:
    """Turns BuildKit's plain output into a line for each step, and a sign of life in between."""

    def __init__(self, show_cached: bool) -> None:
        self._show_cached = show_cached
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._said: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=40))
        self._failed: str | None = None
        self._shown = time.monotonic()

    def read(self, line: str) -> None:
        self.lines.append(line)
        if not (match := _LINE.fullmatch(line)):
            return
        number, text = match.groups()
        if step := _STEP.match(text):
            if number not in self._names and not step[1]:
                self._show("export: compressing layers")  # BuildKit says nothing more until it is done.
            self._names.setdefault(number, step[1] or "export")
            return
        name = self._names.get(number)
        if text.startswith("ERROR: ") and not match.string.split()[1][0].isdigit():
            self._failed = self._failed or number
        elif text == "CACHED":
            if name and self._show_cached:
                self._show(f"{name}: cached")
        elif text.startswith("DONE "):
            if name:
                self._show(f"{name}: done in {text.split()[1]}")
        elif text.startswith("unpacking to ") and not text.endswith("done"):
            self._show("export: unpacking")
        elif text not in ("", "...", "CANCELED"):
            self._said[number].append(text)
            if time.monotonic() - self._shown > _QUIET_SECONDS:
                self._show(f"{name}: {text.strip()[:90]}" if name else text[:100])

    def failure(self, engine: Engine, doing: str, log_file: Path | None) -> Exception:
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

    def _show(self, text: str) -> None:
        self._shown = time.monotonic()
        log.info("  %s", text)
