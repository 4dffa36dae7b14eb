"""An image in an engine's store. It is read as a stream, with no copy on disk.

`docker save` sends every layer, wanted or not, and slowly. So containerd's folder of blobs is mounted
read-only in a container that never starts, and the wanted ones are copied from there.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from docker.errors import APIError, NotFound
from docker.types import Mount

from builder.engine.containers import unstarted
from builder.engine.engine import CONTAINERD_BLOBS, OWN_CONTAINERD, SYSTEM_CONTAINERD, Engine
from builder.images.image import SMALL_LAYER_BYTES, ImageReader, runtime_config
from builder.images.layer import Layer
from builder.images.layer_cache import IMAGES, LayerSizes, cached_image, read_layer
from builder.images.layout import find_image
from builder.images.store import MAX_DOCUMENT_BYTES, StreamedLayout
from builder.images.stream import CHUNK, ForwardStream, members, read_ahead, reading
from builder.images.tree import MAX_KEPT_BYTES
from builder.registry.manifest import Manifest
from builder.spec.embedded import LABEL_LOCK, LOCK_PATH, WRITTEN_LAYER

_MOUNT = "/gpubake-blobs"


@contextlib.contextmanager
def open_file(engine: Engine, container: str, path: str, name: str) -> Iterator[ForwardStream]:
    """Yields one file of a container. The engine sends it in a tar, and locks the container meanwhile."""
    chunks, _ = engine.client.api.get_archive(container, path, CHUNK)
    archive = ForwardStream(chunks, name)
    with reading(name):
        for _, member in members(archive):
            yield archive.substream(member.size, name)
            archive.drain()
            return
        raise EOFError("the engine sent nothing")


@dataclass(frozen=True)
class ContentStore:
    engine: Engine
    container: str
    image: str
    arch: str

    @cached_property
    def manifest(self) -> Manifest:
        found = self._manifest(self.image)
        own = found.platforms.get(self.arch)
        return self._manifest(own.digest) if own else found

    @contextlib.contextmanager
    def open(self, digest: str) -> Iterator[ForwardStream]:
        path = f"{_MOUNT}/{digest.replace(':', '/')}"
        with (
            open_file(self.engine, self.container, path, f"the engine's blob {digest[:19]}") as file,
            contextlib.closing(read_ahead(file.checked(digest).read)) as chunks,
        ):
            yield ForwardStream(chunks, file.name)

    def _manifest(self, digest: str) -> Manifest:
        with self.open(digest) as blob:
            return Manifest.parse(blob.read(MAX_DOCUMENT_BYTES), blob.name)


@contextlib.contextmanager
def open_content_store(engine: Engine, image: str, arch: str) -> Iterator[ContentStore | None]:
    """Yields the store that holds the image with this ID, or None if containerd's folder cannot be read."""
    for root in (f"{engine.info['DockerRootDir']}/{OWN_CONTAINERD}", SYSTEM_CONTAINERD):
        with contextlib.ExitStack() as opened:
            try:
                mount = Mount(_MOUNT, f"{root}/{CONTAINERD_BLOBS}", "bind", read_only=True)
                container = opened.enter_context(unstarted(engine, image, arch, [mount]))
                blobs = ContentStore(engine, container, image, arch)
                usable = not blobs.manifest.is_index
            except APIError:
                continue
            yield blobs if usable else None
            return
    yield None


class LocalImage(ImageReader):
    def __init__(self, engine: Engine, name: str, inspected: dict[str, Any]) -> None:
        self._engine, self._name, self._id = engine, name, str(inspected["Id"])
        super().__init__(
            digest=self._id,
            arch=inspected.get("Architecture"),
            tags=() if name in self._id else (name,),
            **runtime_config(inspected.get("Config"), name),
        )

    def read_layers(self, *, binaries: bool) -> Iterator[Layer]:
        with self._engine.errors(f"read {self._name}"):
            cached = cached_image(self._id, binaries=binaries)
            if not (cached or self._engine.containerd_store):
                return iter([read_layer(self._id, self._exported, binaries=binaries)])
            self.layers, layers = cached or self._by_blobs(binaries) or self._saved(binaries)
        if not cached:
            IMAGES.put(self._id, self.layers)
        return iter(layers)

    def _by_blobs(self, binaries: bool) -> tuple[LayerSizes, list[Layer]] | None:
        with open_content_store(self._engine, self._id, str(self.arch)) as blobs:
            if blobs is None:
                return None
            sizes = tuple((each.digest, each.size) for each in blobs.manifest.layers)
            return sizes, [read_layer(d, partial(blobs.open, d), binaries=binaries) for d, _ in sizes]

    def _saved(self, binaries: bool) -> tuple[LayerSizes, list[Layer]]:
        saved = ForwardStream(self._engine.client.api.get_image(self._id, CHUNK), self._name)
        stored = find_image(StreamedLayout(saved, binaries=binaries), self.arch, str(self.arch))
        return stored.layers, list(stored.read_layers(binaries=binaries))

    @contextlib.contextmanager
    def _exported(self) -> Iterator[ForwardStream]:
        """Yields all layers merged. `docker save` on the classic store would first copy each to disk."""
        with self._container() as container:
            yield ForwardStream(self._engine.client.api.export(container, CHUNK), self._name)

    def archives(self, folder: str, wanted: Callable[[Layer], bool]) -> Generator[ForwardStream, None, None]:
        with self._engine.errors(f"read {self._name}"), self._container() as container:
            chunks, _ = self._engine.client.api.get_archive(container, folder, CHUNK)
            with contextlib.closing(chunks):
                yield ForwardStream(chunks, self._name)

    def top_lock(self) -> str | None:
        with self._engine.errors(f"read {self._name}"):
            top = next(
                (step for step in self._engine.client.images.get(self._id).history() if step["Size"]), None
            )
            if LABEL_LOCK not in self.labels or not top or not _is_lock_layer(top):
                return None
            with (
                self._container() as container,
                contextlib.suppress(NotFound),
                open_file(self._engine, container, LOCK_PATH, self._name) as file,
            ):
                data = file.read(MAX_KEPT_BYTES + 1)
                return data.decode(errors="replace") if len(data) <= MAX_KEPT_BYTES else None
        return None

    @contextlib.contextmanager
    def runnable(self, engine: Engine) -> Iterator[str]:
        yield self._id

    def _container(self) -> contextlib.AbstractContextManager[str]:
        return unstarted(self._engine, self._id, str(self.arch))


def _is_lock_layer(step: dict[str, Any]) -> bool:
    """Returns whether a history step is gpubake's last layer. Only gpubake's are made at time zero."""
    ours = step["CreatedBy"].startswith(WRITTEN_LAYER) or "COPY /out/ /" in step["CreatedBy"]
    return bool(ours and step["Created"] == 0 and step["Size"] <= SMALL_LAYER_BYTES)
