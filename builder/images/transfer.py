"""Moving a stored image to and from a registry, an OCI layout or an archive, and out of an engine."""

import json
import tarfile
from collections.abc import Collection, Iterator
from io import BytesIO
from pathlib import Path
from typing import IO

from builder.engine.engine import Engine
from builder.engine.uploads import END_OF_TAR, tar_member
from builder.errors import BadInput, EngineError
from builder.images import blob_cache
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
    push_blobs(registry, [each for each in parts if each.media_type not in MANIFEST_TYPES], repository)
    for each in (each for each in parts if each.media_type in MANIFEST_TYPES):
        registry.put_manifest(repository.at(each.digest), cached_manifest(each))


def push_blobs(registry: Registry, blobs: Collection[Descriptor], repository: Reference) -> None:
    registry.put_files(repository, [(each, blob_cache.path_of(each)) for each in blobs])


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
