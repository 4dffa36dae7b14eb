"""Loading a stored image into an engine. Only the layers that the engine lacks are sent."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from builder import progress
from builder.engine.containers import unstarted
from builder.engine.engine import Engine
from builder.engine.uploads import END_OF_TAR, load_archive
from builder.errors import EngineError
from builder.images import blob_cache
from builder.images.layer_cache import IMAGES, LayerSizes
from builder.images.stored import StoredImage
from builder.images.transfer import archive

log = logging.getLogger(__name__)

ROOM_PER_LOADED_BYTE = 3.6
"""An engine keeps a layer both packed and unpacked."""
_LENT_ABOVE_BYTES = 32 * 2**20
"""A smaller blob is sent faster than it is lent."""


@dataclass(frozen=True)
class _Part:
    """An image of the lower layers, on its way into the engine."""

    image: StoredImage
    is_new: bool
    loaded: Future[str] = field(default_factory=Future)


@dataclass
class Loader:
    """Loads an image as it grows. The engine stores the next layers while it unpacks the ones below.

    Use it in a `with` block. The engine keeps only the finished image.
    """

    engine: Engine
    _parts: list[_Part] = field(default_factory=list)

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):  # An interrupt waits for no engine.
            wait([each.loaded for each in self._parts])
        for part in self._parts:
            if part.is_new:
                self.engine.remove_image(id_in(self.engine, part.image))

    def start(self, lower: StoredImage) -> None:
        """Starts to load an image that extends the last one. At most two loads run at a time."""
        for each in self._parts[:-1]:
            each.loaded.result()
        below, part = self._last, _Part(lower, is_new=self.engine.image(id_in(self.engine, lower)) is None)
        self._parts.append(part)

        def run() -> None:
            try:
                part.loaded.set_result(load(self.engine, lower, below))
            except Exception as error:
                part.loaded.set_exception(error)

        threading.Thread(target=run, daemon=True).start()

    def wait(self) -> None:
        for part in self._parts:
            part.loaded.result()

    def finish(self, image: StoredImage) -> str:
        return load(self.engine, image, self._last)

    @property
    def _last(self) -> _Part | None:
        return self._parts[-1] if self._parts else None


def id_in(engine: Engine, image: StoredImage) -> str:
    """Returns an image's ID. containerd knows an image by its manifest, the classic store by its config."""
    assert image.manifest.content.config
    return image.digest if engine.containerd_store else image.manifest.content.config.digest


def load(engine: Engine, image: StoredImage, below: _Part | None = None) -> str:
    """Loads the image, ready to run, and returns its ID. It gets no tag, since that could move a user's."""

    def ending_after_below(chunks: Iterator[bytes]) -> Iterator[bytes]:
        """The engine looks for the lower layers only when the archive ends."""
        for chunk in chunks:
            if below and chunk is END_OF_TAR:
                below.loaded.result()
            yield chunk

    image_id = id_in(engine, image)
    IMAGES.put(image_id, _layers_of(image))
    if engine.image(image_id):
        return image_id
    present = _layers_in(engine, image, coming=_layers_of(below.image) if below else ())
    size = sum(each.size for each in image.blobs if each.digest not in present)
    engine.require_disk(int(size * ROOM_PER_LOADED_BYTE))
    large = (each for each in image.blobs if each.digest not in present and each.size > _LENT_ABOVE_BYTES)
    files = {each.digest: blob_cache.path_of(each) for each in large}
    lending = engine.private.lending(files) if engine.private else nullcontext(set[str]())
    with progress.bar("Loading layers into the engine"), lending as lent:
        present |= lent
        engine.remember(image_id)
        try:
            load_archive(engine, ending_after_below(archive(image, without=present)), image_id)
        except EngineError:
            if not present or not engine.answers() or (below and below.loaded.exception()):
                raise
            log.info("An image was removed from the engine meanwhile, so every layer is sent")
            load_archive(engine, archive(image), image_id)
        unpack(engine, image_id, image.arch)
    return image_id


def unpack(engine: Engine, image_id: str, arch: str) -> None:
    """The engine leaves another architecture's image packed until its first container."""
    if arch != engine.arch:
        with engine.errors("unpack the image"), unstarted(engine, image_id, arch):
            pass


@contextmanager
def loaded(engine: Engine, image: StoredImage) -> Iterator[str]:
    """Yields the image's ID in the engine. If it was new there, it is removed after the block."""
    with Loader(engine) as loader:
        loader.start(image)
        loader.wait()
        yield id_in(engine, image)


def _layers_of(image: StoredImage) -> LayerSizes:
    return tuple((each.digest, each.size) for each in image.blobs)


def _layers_in(engine: Engine, image: StoredImage, coming: LayerSizes) -> set[str]:
    """Returns the image's layers that the engine has. The classic store needs the same layers below, too."""
    with engine.errors("list the images"):
        others = [
            coming,
            *(IMAGES.get(each) or () for each in engine.client.api.images(quiet=True, all=True)),
        ]
    if engine.containerd_store:
        return {digest for other in others for digest, _ in other}
    own, shared = _layers_of(image), 0
    while shared < len(own) and any(other[: shared + 1] == own[: shared + 1] for other in others):
        shared += 1
    return {digest for digest, _ in own[:shared]} - {digest for digest, _ in own[shared:]}
