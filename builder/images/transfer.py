"""Moving a stored image to and from an engine, a registry or an OCI layout. Only missing layers move."""

import json
import logging
import tarfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import IO

from builder import progress
from builder.engine.containers import unstarted
from builder.engine.engine import Engine
from builder.engine.uploads import END_OF_TAR, load_archive, tar_member
from builder.errors import BadInput, EngineError
from builder.images import blob_cache
from builder.images.layer_cache import IMAGES
from builder.images.layout import INDEX
from builder.images.packing import StoredLayer
from builder.images.store import FolderLayout, digest_in
from builder.images.stored import (
    StoredImage,
    cached_manifest,
    fetch,
    layout_index,
    named,
    pack,
    parts_of,
)
from builder.images.stream import CHUNK, ForwardStream, members, reading
from builder.registry.client import Registry
from builder.registry.manifest import MANIFEST_TYPES, OCI_MANIFEST, Descriptor, Manifest, blob_path
from builder.registry.reference import Reference

log = logging.getLogger(__name__)

ROOM_PER_LOADED_BYTE = 3.6
"""An engine keeps a layer both packed and unpacked."""


def from_registry(reference: Reference, manifest: Manifest | None = None) -> Manifest:
    """Fetches an image or a whole index into the cache."""
    registry = Registry()

    def open_blob(blob: Descriptor) -> IO[bytes]:
        if blob.media_type in MANIFEST_TYPES:
            return BytesIO(registry.manifest(reference.at(blob.digest)).raw)
        return registry.open_blob(reference, blob)

    return fetch(manifest or registry.manifest(reference), open_blob)


def from_layout(folder: Path) -> Manifest:
    """Fetches the one image or index of an OCI layout into the cache. Several images count as an index."""
    layout = FolderLayout(folder)

    def open_blob(blob: Descriptor) -> IO[bytes]:
        layout.require(path := str(blob_path(Path("/"), blob.digest)))
        return layout.open(path)

    index = fetch(Manifest.parse(layout.document(INDEX), layout.name + INDEX), open_blob)
    return cached_manifest(index.manifests[0]) if len({e.digest for e in index.manifests}) == 1 else index


def push(top: Manifest, repository: Reference) -> None:
    """Pushes an image or an index from the cache, by digest."""
    registry, parts = Registry(), {each.digest: each for each in parts_of(top)}.values()
    push_blobs([each for each in parts if each.media_type not in MANIFEST_TYPES], repository)
    for each in (each for each in parts if each.media_type in MANIFEST_TYPES):
        registry.put_manifest(repository.at(each.digest), cached_manifest(each))


def push_blobs(blobs: Collection[Descriptor], repository: Reference) -> None:
    Registry().put_files(repository, [(each, blob_cache.path_of(each)) for each in blobs])


def id_in(engine: Engine, image: StoredImage) -> str:
    """Returns an image's ID. containerd knows an image by its manifest, the classic store by its config."""
    assert image.manifest.content.config
    return image.digest if engine.containerd_store else image.manifest.content.config.digest


def load(engine: Engine, image: StoredImage) -> str:
    """Loads the image, ready to run, and returns its ID. It gets no tag, since that could move a user's."""
    image_id = id_in(engine, image)
    IMAGES.put(image_id, tuple((each.digest, each.size) for each in image.blobs))
    if engine.image(image_id):
        return image_id
    present = _layers_in(engine, image)
    size = sum(each.size for each in image.blobs if each.digest not in present)
    engine.require_disk(int(size * ROOM_PER_LOADED_BYTE))
    with progress.bar("Loading layers into the engine"):
        engine.remember(image_id)
        try:
            load_archive(engine, archive(image, without=present), image_id)
        except EngineError:
            if not present or not engine.answers():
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
    is_new = engine.image(image_id := id_in(engine, image)) is None
    try:
        yield load(engine, image)
    finally:
        if is_new:
            engine.remove_image(image_id)


def _layers_in(engine: Engine, image: StoredImage) -> set[str]:
    """Returns the image's layers that the engine has. The classic store needs the same layers below, too."""
    with engine.errors("list the images"):
        others = [IMAGES.get(each) or () for each in engine.client.api.images(quiet=True, all=True)]
    if engine.containerd_store:
        return {digest for other in others for digest, _ in other}
    own, shared = [(each.digest, each.size) for each in image.blobs], 0
    while shared < len(own) and any(list(other[: shared + 1]) == own[: shared + 1] for other in others):
        shared += 1
    return {digest for digest, _ in own[:shared]} - {digest for digest, _ in own[shared:]}


def archive(image: StoredImage, name: str = "", without: Collection[str] = ()) -> Iterator[bytes]:
    """Yields a tar that is both an OCI layout and what `docker save` writes."""

    def path(blob: Descriptor) -> str:
        return str(blob_path(Path(), blob.digest))

    assert image.manifest.content.config
    saved = {"Config": path(image.manifest.content.config), "Layers": list(map(path, image.blobs))}
    saved |= {"RepoTags": [name]} if name else {}
    documents = layout_index(named(image, name)) | {"manifest.json": json.dumps([saved]).encode()}
    for file, content in documents.items():
        yield from tar_member(file, len(content), BytesIO(content))
    for folder in ("blobs/", "blobs/sha256/"):  # Without them, Apptainer and Podman need root to unpack it.
        yield from tar_member(folder, 0, BytesIO(), 0o755)
    for blob in {
        each.digest: each for each in parts_of(image.manifest) if each.digest not in without
    }.values():
        with blob_cache.path_of(blob).open("rb") as stream:
            yield from tar_member(path(blob), blob.size, stream)
    yield END_OF_TAR


def from_engine(engine: Engine, image_id: str, arch: str, known: Collection[StoredLayer] = ()) -> StoredImage:
    """Fetches an engine's image into the cache. The classic store's layers have to be compressed here."""
    layers, documents = {each.diff_id: each.blob for each in known}, {}
    with engine.errors(f"save {image_id}"), reading(f"the engine's copy of {image_id}"):
        saved = ForwardStream(engine.client.api.get_image(image_id, CHUNK), image_id)
        for path, member in members(saved):
            content = saved.substream(member.size, path)
            if not member.isreg() or digest_in(path) in layers:
                continue
            if engine.containerd_store or content.peek(1) in (b"{", b"["):
                digest, size = blob_cache.put_stream(content.pieces(member.size))
                documents[digest] = Descriptor(media_type=OCI_MANIFEST, digest=digest, size=size)
            elif member.size >= tarfile.BLOCKSIZE:
                layer = pack(content, "gzip")
                layers.setdefault(layer.diff_id, layer.blob)
    if image_id not in documents:
        raise EngineError(f"the engine saved {image_id} without the document that this ID names")
    if not engine.containerd_store:
        config = blob_cache.path_of(documents[image_id]).read_bytes()
        return StoredImage(config, tuple(layers[each] for each in json.loads(config)["rootfs"]["diff_ids"]))
    manifest = cached_manifest(documents[image_id])
    if manifest.is_index and arch not in manifest.platforms:
        raise BadInput(f"{image_id} has no image for {arch}")
    return StoredImage.of(cached_manifest(manifest.platforms[arch]) if manifest.is_index else manifest)
