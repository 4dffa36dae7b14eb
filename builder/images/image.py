"""An image, wherever it is stored, and how to read one from a registry or an engine."""

import contextlib
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field, ValidationError

from builder.errors import BadInput
from builder.images.layer import Layer, merge_layers
from builder.images.layer_cache import read_layer
from builder.images.stream import ForwardStream
from builder.registry.manifest import variables
from builder.registry.reference import Reference
from builder.spec.embedded import LABEL_STEPS, LOCK_PATH
from builder.spec.target import parse_arch

if TYPE_CHECKING:
    from builder.engine.engine import Engine

log = logging.getLogger(__name__)

SMALL_LAYER_BYTES = 16 * 2**20
ROOM_PER_STORED_BYTE = 4
"""An engine keeps a layer both packed and unpacked."""


class _RuntimeConfig(BaseModel):
    env: list[str] | None = Field(None, alias="Env")
    labels: dict[str, str] | None = Field(None, alias="Labels")
    entrypoint: list[str] | None = Field(None, alias="Entrypoint")


@dataclass(kw_only=True)
class ImageReader(ABC):
    digest: str | None
    """The digest of its manifest or, if it has none, of its configuration."""
    arch: str | None
    env: dict[str, str]
    labels: dict[str, str]
    entrypoint: list[str] = field(default_factory=list)
    tags: tuple[str, ...] = ()
    layers: tuple[tuple[str, int], ...] = ()
    """Each layer's digest and stored size, where they are known without reading it."""

    @abstractmethod
    def read_layers(self, *, binaries: bool) -> Iterator[Layer]:
        """Returns the layers, lowest first."""

    @abstractmethod
    def archives(self, folder: str, wanted: Callable[[Layer], bool]) -> Generator[ForwardStream, None, None]:
        """Yields tar archives that hold the files of `folder`: the folder itself, or the `wanted` layers."""

    def top_lock(self) -> str | None:
        """Returns the embedded lock, if it lies in a small top layer."""
        return None

    @abstractmethod
    def runnable(self, engine: "Engine") -> contextlib.AbstractContextManager[str]:
        """Yields a name that `engine` can run. An image that had to be pulled or loaded is removed after."""


def runtime_config(config: Any, name: str) -> dict[str, Any]:
    """Returns the `env`, `labels` and `entrypoint` of an image's configuration."""
    try:
        found = _RuntimeConfig.model_validate(config or {})
    except ValidationError:
        raise BadInput(f"{name} has a configuration that is not an image's") from None
    return {"env": variables(found.env), "labels": found.labels or {}, "entrypoint": found.entrypoint or []}


def parse_json(data: bytes, name: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{name} is not JSON: {error}") from None


def lock_in(layer: Layer) -> str | None:
    return merge_layers([layer]).text(LOCK_PATH)


def _commands(history: Any, layers: int) -> list[str]:
    """Returns the command that made each layer, or empty strings if the history does not fit the layers."""
    steps = (each for each in history if isinstance(each, dict)) if isinstance(history, list) else ()
    found = [str(each.get("created_by", "")) for each in steps if not each.get("empty_layer")]
    return found if len(found) == layers else [""] * layers


class RegistryImage(ImageReader):
    def __init__(
        self, reference: Reference, arch: str | None, preferred: str, mirrors: Sequence[str] = ()
    ) -> None:
        """From a multi-arch index it takes `arch`. Without one, it takes `preferred` if that is offered."""
        from builder.registry.client import Registry  # Slow to import, and folders do not need it.

        self._registry = Registry(mirrors=mirrors)
        arch = arch or (preferred if preferred in self._registry.architectures(reference) else None)
        self._remote = remote = self._registry.image(reference, arch)
        self.commands = _commands(remote.config.get("history"), len(remote.manifest.layers))
        super().__init__(
            digest=remote.manifest.digest,
            arch=remote.arch,
            tags=(str(reference),) if reference.tag else (),
            layers=tuple((layer.digest, layer.size) for layer in remote.manifest.layers),
            **runtime_config(remote.config.get("config"), str(reference)),
        )

    def read_layers(self, *, binaries: bool) -> Iterator[Layer]:
        return (self._layer(number, binaries) for number in range(len(self.layers)))

    def archives(self, folder: str, wanted: Callable[[Layer], bool]) -> Generator[ForwardStream, None, None]:
        for number in reversed(range(len(self.layers))):
            if wanted(self._layer(number, False)):
                with self.open_layer(number) as stream:
                    yield stream

    def top_lock(self) -> str | None:
        return self._lock_at(len(self.layers) - 1) if self.layers else None

    def built_lock(self) -> str | None:
        """Returns the embedded lock from the top layer or, under a project's own steps, from a lower one."""
        if LABEL_STEPS not in self.labels:
            return self.top_lock()
        return next(filter(None, map(self._lock_at, reversed(range(len(self.layers))))), None)

    def _lock_at(self, number: int) -> str | None:
        return lock_in(self._layer(number, False)) if self.layers[number][1] <= SMALL_LAYER_BYTES else None

    def _layer(self, number: int, binaries: bool) -> Layer:
        return read_layer(self.layers[number][0], lambda: self.open_layer(number), binaries=binaries)

    @contextlib.contextmanager
    def open_layer(self, number: int) -> Iterator[ForwardStream]:
        descriptor = self._remote.manifest.layers[number]
        if descriptor.size > SMALL_LAYER_BYTES:
            log.info("Reading layer %d of %d (%d MB)", number + 1, len(self.layers), descriptor.size / 1e6)
        with self._registry.open_blob(self._remote.reference, descriptor) as blob:
            yield ForwardStream.of(blob, f"layer {descriptor.digest[:19]} of {self._remote.reference.name}")

    @contextlib.contextmanager
    def runnable(self, engine: "Engine") -> Iterator[str]:
        from builder.host.base import temporarily_pulled

        reference = self._remote.reference
        if known := next((name for name in (str(reference), str(self.digest)) if engine.image(name)), None):
            yield known
            return
        engine.require_disk(ROOM_PER_STORED_BYTE * sum(size for _, size in self.layers))
        log.info("Pulling %s to run it", reference)
        with temporarily_pulled(engine, reference, parse_arch(str(self.arch))) as name:
            yield name
