"""Images in files: an OCI layout, or what `docker save` writes, as a folder or as an archive."""

import contextlib
import functools
import logging
import re
import tarfile
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from builder.errors import BadInput, EngineError
from builder.images.image import (
    ROOM_PER_STORED_BYTE,
    SMALL_LAYER_BYTES,
    ImageReader,
    lock_in,
    parse_json,
    runtime_config,
)
from builder.images.layer import Layer, scan_layer
from builder.images.store import MAX_DOCUMENTS, LayoutFiles, StreamedLayout, TarLayout, digest_in
from builder.images.stream import (
    ForwardStream,
    is_compressed,
    is_tar,
    member_path,
    members,
    reading,
    unpacked,
)
from builder.registry.manifest import OCI_MANIFEST, Descriptor, Manifest, digest_of

if TYPE_CHECKING:
    from builder.engine.engine import Engine

log = logging.getLogger(__name__)

INDEX, DOCKER_INDEX = "/index.json", "/manifest.json"

SQUASHFS_MAGIC = b"hsqs"

_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


class _DockerSaveEntry(BaseModel):
    """An entry of `docker save`'s own manifest.json."""

    config: str = Field(alias="Config")
    tags: list[str] | None = Field(None, alias="RepoTags")
    layers: list[str] = Field(alias="Layers")


class LayoutImage(ImageReader):
    def __init__(
        self, store: LayoutFiles, config: str, paths: list[str], digest: str | None, tags: tuple[str, ...]
    ) -> None:
        self._store, self._config, self._paths = store, config, paths
        raw = store.document(config)
        data = parse_json(raw, store.name + config)
        data = data if isinstance(data, dict) else {}
        self._id = digest_of(raw)
        super().__init__(
            digest=digest or self._id,
            arch=data.get("architecture") if data.get("os", "linux") == "linux" else None,
            tags=tags,
            layers=tuple((digest_in(path) or path, store.size(path) or 0) for path in paths),
            **runtime_config(data.get("config"), store.name),
        )

    def read_layers(self, *, binaries: bool) -> Iterator[Layer]:
        return (self._store.layer(path, binaries=binaries) for path in self._paths)

    def archives(self, folder: str, wanted: Callable[[Layer], bool]) -> Generator[ForwardStream, None, None]:
        if isinstance(self._store, StreamedLayout):
            message = f"{folder} cannot be read from {self._store.name}, which is compressed"
            raise BadInput(message, ways_out=["decompress it first"])
        for path in reversed(self._paths):
            if wanted(self._store.layer(path, binaries=False)):
                with self._store.open(path) as file:
                    yield ForwardStream.of(file, self._store.name + path)

    def top_lock(self) -> str | None:
        small = self.layers and self.layers[-1][1] <= SMALL_LAYER_BYTES
        return lock_in(self._store.layer(self._paths[-1], binaries=False)) if small else None

    @contextlib.contextmanager
    def runnable(self, engine: "Engine") -> Iterator[str]:
        # These are slow to import, and reading needs none of them.
        from builder.engine.uploads import temporarily_loaded
        from builder.images import loading, stored

        if known := next((name for name in (str(self.digest), self._id) if engine.image(name)), None):
            yield known
            return
        top = Descriptor(media_type=OCI_MANIFEST, digest=str(self.digest), size=0)
        if self.digest != self._id and stored.is_whole(top):  # Then only the missing layers are sent.
            with loading.loaded(engine, stored.StoredImage.of(stored.cached_manifest(top))) as image_id:
                yield image_id
            return
        if isinstance(self._store, StreamedLayout):
            raise EngineError("a compressed archive is not loaded", ways_out=["decompress it first"])
        engine.require_disk(ROOM_PER_STORED_BYTE * sum(size for _, size in self.layers))
        log.info("Loading %s to run it", self._store.name)
        paths = (self._config, *self._paths)
        blobs = [(self._store.require(path), functools.partial(self._store.open, path)) for path in paths]
        with temporarily_loaded(engine, blobs, self._store.name) as image_id:
            yield image_id


def find_image(store: LayoutFiles, arch: str | None, preferred: str) -> LayoutImage:
    """Returns the one image for `arch`. Without `arch`, the one for `preferred` if there is one."""
    found = {image.digest: image for image in _images(store) if image.arch not in (None, "unknown")}
    arches = sorted({str(image.arch) for image in found.values()})
    wanted = arch or (preferred if preferred in arches else next(iter(arches), "Linux"))
    fitting = [image for image in found.values() if image.arch == wanted]
    if not fitting:
        raise BadInput(f"{store.name} has no image for {wanted}; it has {' and '.join(arches) or 'none'}")
    if len(fitting) > 1:
        raise BadInput(
            f"{store.name} holds {len(fitting)} images for {wanted}",
            details=[", ".join(image.tags) or str(image.digest) for image in fitting[:10]],
            ways_out=["save one of them alone"],
        )
    return fitting[0]


def _images(store: LayoutFiles) -> Iterator[LayoutImage]:
    if store.size(INDEX) is not None:
        yield from _oci_images(store)
        return
    try:
        saved = TypeAdapter(list[_DockerSaveEntry]).validate_json(store.document(DOCKER_INDEX))
    except ValidationError:
        raise BadInput(f"{store.name}{DOCKER_INDEX} is not what `docker save` writes") from None
    for entry in saved[:MAX_DOCUMENTS]:
        config, *layers = (member_path(name, store.name) for name in (entry.config, *entry.layers))
        yield LayoutImage(store, config, layers, None, tuple(entry.tags or ()))


def _oci_images(store: LayoutFiles) -> Iterator[LayoutImage]:
    def path(descriptor: Descriptor) -> str:
        return "/blobs/" + descriptor.digest.replace(":", "/")

    top = Manifest.parse(store.document(INDEX), store.name + INDEX).manifests
    pending = [(entry, _names(entry)) for entry in top]
    seen: set[str] = set()
    while pending and len(seen) < MAX_DOCUMENTS:
        entry, tags = pending.pop()
        # An engine saves a whole index, with the blobs of only those platforms that it has.
        if entry.digest in seen or (store.size(path(entry)) is None and entry not in top):
            continue
        seen.add(entry.digest)
        manifest = Manifest.parse(store.document(path(entry)), store.name + path(entry))
        pending += [(each, tags) for each in manifest.platforms.values()]
        config = manifest.content.config
        if config and not manifest.content.subject and (entry in top or store.size(path(config))):
            yield LayoutImage(store, path(config), list(map(path, manifest.layers)), manifest.digest, tags)


def _names(entry: Descriptor) -> tuple[str, ...]:
    return tuple(name for key in _NAME_ANNOTATIONS if (name := (entry.annotations or {}).get(key)))[:1]


class ExportedRoot(ImageReader):
    """A root file system in a tar, as `docker export` writes it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        super().__init__(digest=None, arch=None, env={}, labels={})

    def read_layers(self, *, binaries: bool) -> Iterator[Layer]:
        with self._path.open("rb") as file:
            yield scan_layer(ForwardStream.of(file, str(self._path)), binaries=binaries)

    def archives(self, folder: str, wanted: Callable[[Layer], bool]) -> Generator[ForwardStream, None, None]:
        with self._path.open("rb") as file:
            yield ForwardStream.of(file, str(self._path))

    def runnable(self, engine: "Engine") -> contextlib.AbstractContextManager[str]:
        raise EngineError("a root file system is not an image, so it cannot be run")


def is_layout(folder: Path) -> bool:
    return (folder / "oci-layout").is_file() or (folder / "repositories").is_file()


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(512)
    return is_tar(start) or is_compressed(start) or start.startswith(SQUASHFS_MAGIC)


@contextlib.contextmanager
def open_archive(path: Path, arch: str | None, preferred: str, *, binaries: bool) -> Iterator[ImageReader]:
    with path.open("rb") as file, contextlib.ExitStack() as opened:
        with reading(str(path)):
            if file.peek(4).startswith(SQUASHFS_MAGIC):
                from builder.images.squashfs import SquashfsImage  # Slow to import.

                image: ImageReader = SquashfsImage(path)
            elif not _holds_image(path):
                image = ExportedRoot(path)
            elif is_compressed(file.peek(8)):
                image = find_image(
                    StreamedLayout(ForwardStream.of(file, str(path)), binaries=binaries), arch, preferred
                )
            else:
                archive = opened.enter_context(tarfile.open(fileobj=file, mode="r:"))
                image = find_image(TarLayout(archive, str(path)), arch, preferred)
        yield image


def _holds_image(path: Path) -> bool:
    """Returns whether an archive is a saved image and not a root file system, by its first member."""
    with path.open("rb") as file:
        names = (name for name, _ in members(unpacked(ForwardStream.of(file, str(path)))) if name != "/")
        first = next(names, "/").split("/")[1]
        names.close()
    return bool(
        re.fullmatch(
            r"blobs|ingest|oci-layout|repositories|(index|manifest)\.json|(sha256:)?[0-9a-f]{64}.*", first
        )
    )
