"""Sending files and images to an engine as tar streams, where it cannot read or pull them itself."""

import contextlib
import functools
import json
import re
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import IO

from builder.engine.engine import Engine
from builder.errors import BadInput
from builder.registry.client import Registry
from builder.registry.reference import DIGEST, Reference

Blob = tuple[int, Callable[[], contextlib.AbstractContextManager[IO[bytes]]]]
"""A blob's size, and a function that opens it."""

_CHUNK = 2**21
END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)


def tar_member(name: str, size: int, file: IO[bytes], mode: int = 0o644) -> Iterator[bytes]:
    """Yields a tar's bytes for one file or, if the name ends with a slash, a folder."""
    member = tarfile.TarInfo(name)
    member.size, member.mode = size, mode
    member.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
    yield member.tobuf()
    yield from iter(functools.partial(file.read, _CHUNK), b"")
    if padding := -size % tarfile.BLOCKSIZE:
        yield bytes(padding)


def by_volume(binds: Mapping[str, Path]) -> dict[str, dict[str, Path]]:
    """Returns the mount points of the volumes that can hold these paths, and the files of each."""
    places = {PurePosixPath(at) if path.is_dir() else PurePosixPath(at).parent for at, path in binds.items()}
    if PurePosixPath("/") in places:
        raise BadInput("a file cannot be copied to / on this engine", ways_out=["mount it inside a folder"])
    files = {
        PurePosixPath(at, each.relative_to(path)): each
        for at, path in binds.items()
        for each in (path, *path.rglob("*"))
        if each.is_file()
    }
    return {
        str(top): {str(at.relative_to(top)): path for at, path in files.items() if at.is_relative_to(top)}
        for top in places
        if places.isdisjoint(top.parents)
    }


def tar_of(files: Mapping[str, Path]) -> Iterator[bytes]:
    """Yields a tar of these files, which every user may read."""
    for name, path in files.items():
        status = path.stat()
        with path.open("rb") as file:
            yield from tar_member(name, status.st_size, file, 0o755 if status.st_mode & 0o100 else 0o644)
    yield END_OF_TAR


def registry_blobs(reference: Reference, arch: str) -> list[Blob]:
    """Returns the configuration and the layers of a registry's image, to be read by this machine."""
    registry = Registry()
    manifest = registry.image(reference, arch).manifest
    blobs = filter(None, (manifest.content.config, *manifest.layers))
    return [(blob.size, functools.partial(registry.open_blob, reference, blob)) for blob in blobs]


@contextlib.contextmanager
def temporarily_loaded(engine: Engine, blobs: Sequence[Blob], name: str) -> Iterator[str]:
    """Loads an image from its configuration and layers, and yields its ID. A new image is removed after."""
    before = engine.image_ids()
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
