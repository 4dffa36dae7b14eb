"""Scanned layers, cached by digest. After a version bump, only the new layers are read."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

import zstandard
from pydantic import ConfigDict, TypeAdapter

from builder.cache import Cache
from builder.files import code_checksum
from builder.images.layer import Layer, scan_layer
from builder.images.stream import ForwardStream

LayerSizes = tuple[tuple[str, int], ...]
"""The digest and stored size of each of an image's layers."""


class _LayerCache(Cache[Layer]):
    def encode(self, value: Layer) -> bytes:
        return zstandard.compress(self._adapter.dump_json(value, exclude_defaults=True), level=1)

    def decode(self, data: bytes) -> Layer:
        return self._adapter.validate_json(zstandard.decompress(data))

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Layer]:
        return TypeAdapter(self.model, config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))


LAYERS = _LayerCache("layers", Layer)
IMAGES: Cache[LayerSizes] = Cache("image-layers", LayerSizes)
"""By image ID. An engine does not say which layers an image has without sending them."""


def read_layer(
    digest: str | None, open_layer: Callable[[], AbstractContextManager[ForwardStream]], *, binaries: bool
) -> Layer:
    """Returns the cached layer, or scans it. `open_layer` must check the bytes against `digest`."""
    if digest and (cached := _cached_layer(digest, binaries)) is not None:
        return cached
    with open_layer() as stream:
        layer = scan_layer(stream, binaries=binaries)
    if digest:
        LAYERS.put(_key(digest, binaries), layer)
    return layer


def keep_layer(digest: str, layer: Layer) -> None:
    """Keeps the facts of a layer that were gathered while it was written."""
    LAYERS.put(_key(digest, True), layer)


def cached_image(image: str, *, binaries: bool) -> tuple[LayerSizes, list[Layer]] | None:
    """Returns an image's layers with their sizes, if all of them are cached."""
    sizes = IMAGES.get(image) or ()
    layers = [layer for digest, _ in sizes if (layer := _cached_layer(digest, binaries)) is not None]
    return (sizes, layers) if len(layers) == len(sizes) > 0 else None


def _cached_layer(digest: str, binaries: bool) -> Layer | None:
    full = LAYERS.get(_key(digest, True))
    return full if binaries or full is not None else LAYERS.get(_key(digest, False))


def _key(digest: str, binaries: bool) -> str:
    return f"{digest} {binaries} {_scanner_checksum()}"


@functools.cache
def _scanner_checksum() -> str:
    return code_checksum("binary/*.py", "images/layer.py", "images/stream.py", "images/tree.py")
