"""Writes layers side by side, straight from their wheels, and keeps each by a checksum of its inputs."""

import hashlib
import logging
import marshal
import os
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import (
    FIRST_COMPLETED,
    FIRST_EXCEPTION,
    CancelledError,
    Future,
    ThreadPoolExecutor,
    wait,
)
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import zstandard

from builder import progress
from builder.cache import Cache, key_of
from builder.engine.buildx import Compression
from builder.errors import BadInput
from builder.files import code_checksum
from builder.images import blob_cache
from builder.images.packing import VERSIONS, StoredLayer
from builder.index.downloads import Delivery
from builder.index.prefetch import Prefetcher
from builder.layers import finish
from builder.layers.files import LayerFiles, writing_tar
from builder.layers.recipe import PATCHER, Recipe
from builder.layers.tools import Tools
from builder.layers.wheel import File, open_wheel
from builder.spec.fields import Table
from builder.spec.lock import LockedFile

log = logging.getLogger(__name__)

Fetch = Callable[[LockedFile, Delivery], Path]
"""Returns a wheel that has its locked hash."""

_DOWNLOADS = 4
"""With more at a time, the lowest layer would get its wheels later, and so would an engine that layer."""
_NICENESS = 5
"""Of the writer's threads. An engine unpacks one layer at a time and cannot catch up, so it goes first."""


class WrittenLayer(Table):
    layer: StoredLayer
    patched: tuple[dict[str, str], ...] = ()
    """The entries for the image's description."""


_Layers = list[Future[WrittenLayer]]


class _BytecodeCache(Cache[dict[str, bytes]]):
    def encode(self, value: dict[str, bytes]) -> bytes:
        return zstandard.compress(marshal.dumps(value, 2), level=-3)

    def decode(self, data: bytes) -> dict[str, bytes]:
        return dict(marshal.loads(zstandard.decompress(data)))


_WRITTEN = Cache("written-layers", WrittenLayer)
BYTECODE = _BytecodeCache("bytecode", dict[str, bytes])


def writer_version() -> str:
    """Returns a checksum of the code that decides a layer's bytes."""
    return key_of(code_checksum("layers/*.py", "images/packing.py"), VERSIONS)


class Writer:
    """Use it in a `with` block. Leaving the block stops unfinished layers, and the finished ones are kept."""

    def __init__(self, tools: Tools, fetch: Fetch, compression: Compression, *, fresh: bool = False) -> None:
        """With `fresh`, no layer or bytecode is taken from the cache."""
        self._tools, self._fetch, self._compression, self._fresh = tools, fetch, compression, fresh
        self._version = key_of(writer_version(), tools.identity)
        self._cores = len(os.sched_getaffinity(0))
        # One more layer than cores. It downloads, and its compilers take any time that the others leave.
        self._layers = ThreadPoolExecutor(self._cores + 1, initializer=os.nice, initargs=(_NICENESS,))
        self._compilers = ThreadPoolExecutor(self._cores)
        self._downloads = Prefetcher(_DOWNLOADS)
        self._started: dict[str, Future[WrittenLayer]] = {}
        self._stopped_by: BaseException | None = None

    def __enter__(self) -> "Writer":
        self._downloads.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped_by = CancelledError()
        self._downloads.__exit__()
        for pool in (self._compilers, self._layers):
            pool.shutdown(cancel_futures=True)

    def has(self, recipe: Recipe) -> bool:
        return self._cached(self._key(recipe)) is not None

    def start(self, recipe: Recipe) -> Future[WrittenLayer]:
        if (key := self._key(recipe)) not in self._started:
            self._started[key] = self._layers.submit(self._ensure, recipe, key, [*self._started.values()])
            self._started[key].add_done_callback(self._stop_if_failed)
        return self._started[key]

    def _key(self, recipe: Recipe) -> str:
        return key_of(self._version, self._compression, recipe.checksum)

    def _cached(self, key: str) -> WrittenLayer | None:
        kept = None if self._fresh else _WRITTEN.get(key)
        return kept if kept and blob_cache.find(kept.layer.blob) else None

    def _ensure(self, recipe: Recipe, key: str, lower: _Layers) -> WrittenLayer:
        with _WRITTEN.lock(key, f"the layer {recipe.name}"):
            if kept := self._cached(key):
                return kept
            started = time.monotonic()
            try:
                with blob_cache.new_file() as scratch, ExitStack() as opened:
                    written = self._write(recipe, self._wheels(recipe, scratch.parent, opened), lower)
            except finish.CannotFinish as error:
                raise BadInput(f"cannot write {recipe.name}: {error}") from None
            _WRITTEN.put(key, written)
        seconds, size = time.monotonic() - started, written.layer.blob.size / 1e6
        log.info("  %s: done in %.1fs, %.0f MB", recipe.name, seconds, size)
        return written

    def _wait_for_a_core(self, lower: _Layers, turn: Future[None]) -> None:
        """An engine unpacks from the bottom up, so the lowest layers and their compilers get the cores."""
        while (busy := [each for each in lower if not each.done()]) and (
            not turn.done() or len(busy) >= self._cores
        ):
            self._go_on()
            wait(busy, timeout=0.1, return_when=FIRST_COMPLETED)

    def _wheels(self, recipe: Recipe, scratch: Path, opened: ExitStack) -> dict[str, zipfile.ZipFile]:
        """Returns the layer's wheels and its donors, by hash."""
        files = recipe.downloads
        delivery = Delivery(None if recipe.keep_wheels else scratch, self._go_on)
        paths: dict[str, Future[Path]] = {sha256: Future() for sha256 in files}

        def download(file: LockedFile) -> None:
            try:
                paths[file.sha256].set_result(self._fetch(file, delivery))
            except Exception as error:
                paths[file.sha256].set_exception(error)

        for file in sorted(files.values(), key=lambda each: -each.size):
            self._downloads.start(partial(download, file))
        pending = set(paths.values())
        while pending:  # A stalled download must not keep the writer from stopping.
            self._go_on()
            done, pending = wait(pending, timeout=0.2, return_when=FIRST_EXCEPTION)
            for each in done:
                each.result()
        return {sha256: opened.enter_context(open_wheel(path.result())) for sha256, path in paths.items()}

    def _write(self, recipe: Recipe, wheels: dict[str, zipfile.ZipFile], lower: _Layers) -> WrittenLayer:
        files, site = LayerFiles(), recipe.site
        for path, content in self._tools.venv(site) if recipe.venv else ():
            files.entries[path] = File(content) if isinstance(content, bytes) else content or 0o755
        patched = files.follow(recipe, wheels, self._tools.command(PATCHER) if recipe.runtimes else ())
        turn = self._compilers.submit(lambda: None)  # It is done when no earlier batch is left waiting.
        bytecode = self._compilers.map(partial(self._compile, files), finish.source_batches(files, site))
        self._wait_for_a_core(lower, turn)
        records = set(finish.record_paths(files, site))
        total = sum(each.size for each in files.entries.values() if isinstance(each, File))
        with writing_tar(files, self._compression) as tar, progress.bar(recipe.name, total, "bytes") as bar:
            for path in sorted(files.entries.keys() - records):
                self._go_on()
                bar.advance(tar.add(path))
            for compiled in bytecode:
                for path, code in compiled.items():
                    tar.add(path, File(code))
            finish.update_records(files, site)
            for path in sorted(records):
                tar.add(path)
        return WrittenLayer(layer=tar.layer, patched=tuple(patched))

    def _compile(self, files: LayerFiles, batch: list[str]) -> dict[str, bytes]:
        sources = [(path, files.read(path)) for path in batch]
        key = key_of(self._version, [(path, hashlib.sha256(source).hexdigest()) for path, source in sources])
        if (compiled := None if self._fresh else BYTECODE.get(key)) is None:
            compiled = finish.compile_batch(self._tools.command("python3"), sources)
            BYTECODE.put(key, compiled)
        return compiled

    def _go_on(self) -> None:
        if self._stopped_by:
            raise self._stopped_by

    def _stop_if_failed(self, layer: Future[WrittenLayer]) -> None:
        """Makes every other layer end with the error of the first that fails."""
        self._stopped_by = self._stopped_by or (None if layer.cancelled() else layer.exception())
