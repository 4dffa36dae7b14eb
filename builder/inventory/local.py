"""An image in an engine's store. It is read in one pass, with no copy on disk."""

import contextlib
from collections.abc import Iterator
from typing import Any

from docker.errors import NotFound

from builder.engine.engine import LABEL, Engine
from builder.inventory.image import SMALL_LAYER_BYTES, Image, settings
from builder.inventory.layer import Layer
from builder.inventory.layer_cache import keep_listing, kept_image, read_layer
from builder.inventory.layout import find_image
from builder.inventory.store import StreamedStore
from builder.inventory.stream import CHUNK, Stream, members
from builder.inventory.tree import MAX_KEPT_BYTES
from builder.spec.embedded import LABEL_LOCK, LOCK_PATH


class LocalImage(Image):
    def __init__(self, engine: Engine, name: str, inspected: dict[str, Any]) -> None:
        self._engine, self._name, self._id = engine, name, str(inspected["Id"])
        super().__init__(
            digest=self._id,
            arch=inspected.get("Architecture"),
            tags=() if name in self._id else (name,),
            **settings(inspected.get("Config"), name),
        )

    def read_layers(self, *, binaries: bool) -> Iterator[Layer]:
        if kept := kept_image(self._id, binaries=binaries):
            self.layers, layers = kept
            yield from layers
            return
        with self._engine.errors(f"read {self._name}"):
            if not self._engine.containerd_store:
                yield read_layer(self._id, self._exported, binaries=binaries)
                return
            saved = Stream(self._engine.client.api.get_image(self._id, CHUNK), self._name)
            stored = find_image(StreamedStore(saved, binaries=binaries), self.arch, str(self.arch))
        self.layers = stored.layers
        keep_listing(self._id, stored.layers)
        yield from stored.read_layers(binaries=binaries)

    @contextlib.contextmanager
    def _exported(self) -> Iterator[Stream]:
        """All layers as one. To save them, the classic store would first write each to its own disk."""
        with self._container() as container:
            yield Stream(self._engine.client.api.export(container, CHUNK), self._name)

    def top_lock(self) -> str | None:
        api = self._engine.client.api
        with self._engine.errors(f"read {self._name}"):
            top = next(
                (step for step in self._engine.client.images.get(self._id).history() if step["Size"]), None
            )
            if LABEL_LOCK not in self.labels or not top or not _is_ours(top):
                return None
            with self._container() as container, contextlib.suppress(NotFound):
                chunks, _ = api.get_archive(container, LOCK_PATH)
                return _first_text(Stream(chunks, self._name))
        return None

    @contextlib.contextmanager
    def runnable(self, engine: Engine) -> Iterator[str]:
        yield self._id

    @contextlib.contextmanager
    def _container(self) -> Iterator[str]:
        """It is never started, so it needs no emulation."""
        api = self._engine.client.api
        container = api.create_container(
            self._id, ["none"], labels={LABEL: "1"}, network_disabled=True, platform=f"linux/{self.arch}"
        )["Id"]
        try:
            yield container
        finally:
            api.remove_container(container, v=True, force=True)


def _is_ours(step: dict[str, Any]) -> bool:
    """An engine does not list a layer's files. Only gpubake's own builds copy /out at time zero."""
    return bool(
        "COPY /out/ /" in step["CreatedBy"] and step["Created"] == 0 and step["Size"] <= SMALL_LAYER_BYTES
    )


def _first_text(stream: Stream) -> str | None:
    for _, member in members(stream):
        return stream.read(member.size).decode(errors="replace") if member.size <= MAX_KEPT_BYTES else None
    return None
