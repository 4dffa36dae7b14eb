"""Loading an image into an engine from its blobs."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from io import BytesIO
from typing import IO

from builder.engine.engine import Engine
from builder.engine.uploads import END_OF_TAR, tar_member
from builder.registry.client import Registry
from builder.registry.reference import DIGEST, Reference

Blob = tuple[int, Callable[[], contextlib.AbstractContextManager[IO[bytes]]]]
"""A blob's size, and a function that opens it."""


def registry_blobs(reference: Reference, arch: str) -> list[Blob]:
    """Returns the configuration and the layers of a registry's image, to be read by this machine."""
    registry = Registry()
    manifest = registry.image(reference, arch).manifest
    blobs = filter(None, (manifest.content.config, *manifest.layers))
    return [(blob.size, functools.partial(registry.open_blob, reference, blob)) for blob in blobs]


@contextlib.contextmanager
def loaded_for_now(engine: Engine, blobs: Sequence[Blob], name: str) -> Iterator[str]:
    """Yields the ID of the image with this configuration and these layers. It is removed if it was new."""
    with engine.errors("list the images"):
        before = engine.client.api.images(quiet=True)
    image_id = load_archive(engine, _archive(blobs), name)
    try:
        yield image_id
    finally:
        if image_id not in before:
            engine.remove_image(image_id)


def load_archive(engine: Engine, archive: Iterator[bytes], name: str) -> str:
    """Loads the one unnamed image of a tar, and returns its ID."""
    with engine.errors(f"load {name}"):
        said = json.dumps(list(engine.client.api.load_image(archive)))  # type: ignore[no-untyped-call]
    if not (loaded := re.search(f"Loaded image ID: ({DIGEST})", said)) or re.search(
        '"error"|Error unpacking', said
    ):
        raise engine.failure(f"load {name}", said)
    return loaded[1]


def _archive(blobs: Sequence[Blob]) -> Iterator[bytes]:
    names = [f"{number}.blob" for number in range(len(blobs))]
    manifest = json.dumps([{"Config": names[0], "Layers": names[1:]}]).encode()
    yield from tar_member("manifest.json", len(manifest), BytesIO(manifest))
    for name, (size, open_blob) in zip(names, blobs, strict=True):
        with open_blob() as file:
            yield from tar_member(name, size, file)
    yield END_OF_TAR
