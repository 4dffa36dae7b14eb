"""Reads an image in a registry from the top, and only the layers that show its packages and their sources."""

import hashlib
import re
import tarfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import msgspec
import zstandard

from builder.cache import Cache, OncePerKey, key_of
from builder.errors import BadInput
from builder.files import code_checksum
from builder.images.image import SMALL_LAYER_BYTES, RegistryImage, lock_in
from builder.images.layer import Layer, list_layer, merge_layers, scan_file
from builder.images.stream import ForwardStream, members, reading, unpacked
from builder.images.tree import MAX_KEPT_BYTES, FileNode, Tree, globs
from builder.inventory.builds import framework_name
from builder.inventory.model import Inventory
from builder.inventory.subject import ImageOrFolder
from builder.spec.embedded import LABEL_LOCK, LOCK_PATH
from builder.spec.lock import Lock, parse_lock
from builder.spec.model import Spec
from builder.surface.flags import top_module
from builder.surface.kept import kept
from builder.surface.source import folder_of

T = TypeVar("T")

_SAMPLE_BYTES = _MAX_HASHED_BYTES = 4 * 2**20
_MAX_KEPT_PER_LAYER = 2**30
_RUN = re.compile(r"(RUN |\|\d+ |/bin/(ba)?sh -c (?!#\(nop\)))")
_INSTALLS = re.compile(
    r"\b(pip\d?|uv|\w*conda|\w*mamba|python[\d.]*|make|git|patch|venv)\b|\.(sh|py|whl)\b|-packages"
)


class _Skims(Cache[Layer]):
    def encode(self, value: Layer) -> bytes:
        return zstandard.compress(msgspec.msgpack.encode(value), level=1)

    def decode(self, data: bytes) -> Layer:
        entries: list[Any] = msgspec.msgpack.decode(zstandard.decompress(data))
        return [(path, node if isinstance(node, str) else FileNode(**node)) for path, node in entries]


_SKIMS = _Skims("skimmed-layers", Layer)


class SkimmedImage(ImageOrFolder):
    """No binary is parsed, and the sources of the stack and its companions are kept as they pass."""

    def __init__(self, name: str, image: RegistryImage, spec: Spec, once: OncePerKey) -> None:
        """`once` is shared by the images of one run, so that a layer of two images is fetched once."""
        super().__init__(name, image, binaries=False)
        self.bytes_read = 0
        self._image, self._spec, self._once = image, spec, once
        sources = spec.support.recipe
        self._top = top_module(sources) if sources.parser else spec.stack.name
        tops = [self._top, *(module.partition(".")[0] for module in sources.companions.values())]
        self._patterns = [*sources.variables, *(f"{top}/*.py" for top in tops)]
        self._key = key_of(self._patterns, code_checksum("bump/skim.py", "images/layer.py"))
        threading.Thread(target=self._read_ahead, daemon=True).start()

    def _read_ahead(self) -> None:
        """Reads the image while the other side is being read. A failure is raised again for whoever asks."""
        with suppress(Exception):
            if not self.untouched_lock():
                self._kept(Inventory, "inventory", self._read_inventory)

    def _kept(self, model: type[T], what: str, read: Callable[[], T]) -> T:
        key = key_of(what, self.digest, self._key)
        return self._once.get(key, lambda: kept(model, key, read))

    def untouched_lock(self) -> Lock | None:
        text = self._kept(str, "lock", self._top_lock)
        return parse_lock(text, f"{self.name}:{LOCK_PATH}") if text else None

    def _top_lock(self) -> str:
        is_small = self.layers and self.layers[-1][1] <= SMALL_LAYER_BYTES
        return (lock_in(self._layer(len(self.layers) - 1)) if is_small else None) or ""

    @cached_property
    def inventory(self) -> Inventory:
        return replace(self._kept(Inventory, "inventory", self._read_inventory), source=self.name)

    def _read_inventory(self) -> Inventory:
        return replace(self._seen(self._layers()).inventory, env={}, hidden={})

    @cached_property
    def tree(self) -> Tree:
        return merge_layers(self._layers())

    def _seen(self, layers: list[Layer]) -> ImageOrFolder:
        """Returns the image as these layers alone show it."""
        seen = ImageOrFolder(self.name, self._image)
        seen.tree = merge_layers(layers)
        return seen

    def _layers(self) -> list[Layer]:
        """Returns the layers that have to be read, lowest first."""
        layers: list[Layer] = []
        numbers, prefix = list(range(len(self.layers))), None
        while numbers and prefix is None:
            layers.insert(0, self._layer(numbers.pop()))
            prefix = self._environment_with_source(layers)
        # gpubake's own layers may lie in any order, so beneath a project's steps all of them are read.
        locked, is_ours = self.untouched_lock(), LABEL_LOCK in self.labels
        while numbers and not locked and (is_ours or not _starts_venv(layers[0], prefix)):
            number = numbers.pop()
            if is_ours or self._may_install(number, layers):
                layers.insert(0, self._layer(number))
        return layers

    def _environment_with_source(self, layers: list[Layer]) -> str | None:
        """Returns the prefix that the stack is installed in, if the lowest layer brought its source."""
        paths, stack = {path for path, _ in layers[0]}, self._spec.stack.name
        if not any(path.endswith(f"/{self._top}/__init__.py") for path in paths):
            return None
        seen = self._seen(layers)
        folder = folder_of(seen, stack, self._top) if stack in seen.distributions else None
        # A layer that only patches files has few of them, and so is unlikely to have the parser's too.
        parsers = [each.partition(":")[0].split(".")[1:] for each in self._spec.support.recipe.parser]
        files = {"/".join([str(folder), *parts]) + ".py" for parts in parsers}
        is_whole = f"{folder}/__init__.py" in paths and (not files or files & paths)
        return seen.environment.prefix if is_whole else None

    def _may_install(self, number: int, above: list[Layer]) -> bool:
        """Returns whether a layer below the stack's source may hold packages, or more of that source."""
        (digest, size), command = self.layers[number], self._image.commands[number]
        if size <= _SAMPLE_BYTES or _INSTALLS.search(command):
            return True
        if _RUN.match(command):
            return False
        # Nothing says how it was made. Above the framework's layer, passing it over could hide an upgrade.
        framework = f"-packages/{framework_name(self._spec)}-"
        is_above = not any(framework in path for layer in above for path, _ in layer)
        if is_above and self._requires_framework(above):
            return True
        return kept(bool, key_of("sample", digest, self._top), lambda: self._sample(number))

    def _requires_framework(self, layers: list[Layer]) -> bool:
        own = re.compile(rf".*/{self._spec.stack.name.replace('-', '_')}-[^/]*-info/METADATA")
        texts = (getattr(node, "data", b"") for layer in layers for path, node in layer if own.match(path))
        return f"Requires-Dist: {framework_name(self._spec)}".encode() in (next(texts, None) or b"")

    def _sample(self, number: int) -> bool:
        """Returns whether the start of a layer has Python packages or the stack's files."""
        with self._image.open_layer(number) as packed:
            start = ForwardStream([packed.read(_SAMPLE_BYTES)], packed.name)
            self.bytes_read += packed.tell()
        with suppress(BadInput), reading(start.name):  # The sample ends in the middle of the archive.
            return any(re.search(f"-packages/|/{self._top}/", path) for path, _ in members(unpacked(start)))
        return False

    def _layer(self, number: int) -> Layer:
        digest, size = self.layers[number]

        def read() -> Layer:
            if (layer := _SKIMS.get(key := key_of(digest, self._key))) is None:
                with self._image.open_layer(number) as packed:
                    _SKIMS.put(key, layer := _skim(packed, self._patterns))
                self.bytes_read += size
            return layer

        return self._once.get(digest, read)


def _starts_venv(layer: Layer, prefix: str | None) -> bool:
    """Returns whether a layer made the environment, which sees no packages from below."""
    configs = (getattr(node, "data", None) for path, node in layer if path == f"{prefix}/pyvenv.cfg")
    config = next(configs, None)
    return config is not None and b"system-site-packages = true" not in config


def _skim(packed: ForwardStream, patterns: list[str]) -> Layer:
    """Returns a layer's files, with the bytes of metadata and of sources. A large file gets no hash."""
    installed, checked_out = globs(patterns), globs(f"*/{pattern}" for pattern in patterns)

    def scan(path: str, member: tarfile.TarInfo, stream: ForwardStream) -> FileNode:
        _, in_site, rest = path.rpartition("-packages/")
        if member.size <= MAX_KEPT_BYTES and (installed if in_site else checked_out).match(rest):
            data = stream.read(member.size)
            return FileNode("file", member.size, member.mode, "", data, hashlib.sha256(data).hexdigest())
        if member.size <= (MAX_KEPT_BYTES if "-info/" in path else _MAX_HASHED_BYTES):
            return scan_file(path, member, stream, None)
        return FileNode("file", member.size, member.mode)

    return list_layer(packed, scan, _MAX_KEPT_PER_LAYER)
