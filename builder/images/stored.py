"""An image whose blobs are all in this machine's cache: changing it, and reading or writing it as files."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

from builder.cache import Cache, key_of, scratch
from builder.engine.buildx import Compression
from builder.errors import BadInput
from builder.files import code_checksum
from builder.images import blob_cache
from builder.images.image import parse_json
from builder.images.layer import Layer, merge_layers
from builder.images.layer_cache import read_layer
from builder.images.packing import LAYER, VERSIONS, StoredLayer, packing
from builder.images.stream import CHUNK, ForwardStream, reading, unpacked
from builder.images.tree import Tree
from builder.registry.manifest import OCI_INDEX, OCI_MANIFEST, Descriptor, Manifest, blob_path, variables

CONFIG = "application/vnd.oci.image.config.v1+json"
EPOCH = "1970-01-01T00:00:00Z"
WRITER = {"gpubake.layout": "1"}
"""The annotations of a layout that gpubake wrote."""

OpenBlob = Callable[[Descriptor], AbstractContextManager[IO[bytes]]]

_RECOMPRESSED = Cache("recompressed", StoredLayer)


@dataclass(frozen=True)
class StoredImage:
    raw_config: bytes
    blobs: tuple[Descriptor, ...]
    """Its layers, lowest first."""

    @classmethod
    def of(cls, manifest: Manifest) -> "StoredImage":
        """Returns the image of a manifest that went through `fetch`."""
        assert manifest.content.config
        image = cls(blob_cache.path_of(manifest.content.config).read_bytes(), manifest.layers)
        config = parse_json(image.raw_config, f"the configuration of {manifest.digest}")
        rootfs = config.get("rootfs") if isinstance(config, dict) else None
        if not isinstance(rootfs, dict) or len(rootfs.get("diff_ids") or ()) != len(image.blobs):
            raise BadInput(f"{manifest.digest} is not a container image")
        return image

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(json.loads(self.raw_config))

    @property
    def arch(self) -> str:
        return str(self.config.get("architecture"))

    @property
    def settings(self) -> dict[str, Any]:
        """How its containers start: Env, Cmd, Labels and so on."""
        return self.config.get("config") or {}

    @property
    def env(self) -> dict[str, str]:
        return variables(self.settings.get("Env"))

    @property
    def labels(self) -> dict[str, str]:
        return self.settings.get("Labels") or {}

    @property
    def layers(self) -> list[StoredLayer]:
        pairs = zip(self.blobs, self.config["rootfs"]["diff_ids"], strict=True)
        return [StoredLayer(blob=blob, diff_id=diff_id) for blob, diff_id in pairs]

    @cached_property
    def manifest(self) -> Manifest:
        """Written as BuildKit writes one, so that an image has the same digest from either."""
        config, layers = blob_cache.put(self.raw_config, CONFIG), [each.to_json() for each in self.blobs]
        data = {"schemaVersion": 2, "mediaType": OCI_MANIFEST, "config": config.to_json(), "layers": layers}
        return put_manifest(Manifest.parse(json.dumps(data, indent=2).encode(), "the image"))

    @property
    def digest(self) -> str:
        return self.manifest.digest

    def scanned_layers(self) -> Iterator[Layer]:
        return (read_layer(blob.digest, partial(_stream, blob), binaries=True) for blob in self.blobs)

    @cached_property
    def tree(self) -> Tree:
        return merge_layers(self.scanned_layers())

    def with_layer(self, layer: StoredLayer, created_by: str) -> "StoredImage":
        rootfs = {"type": "layers", "diff_ids": [*self.config["rootfs"]["diff_ids"], layer.diff_id]}
        # An engine wants a step for every layer, and an imported image may have none.
        history = self.config.get("history") or [{"created": EPOCH}] * len(self.blobs)
        history = [*history, {"created": EPOCH, "created_by": created_by}]
        return StoredImage(self._config_with(rootfs=rootfs, history=history), (*self.blobs, layer.blob))

    def with_settings(self, changes: Mapping[str, Any]) -> "StoredImage":
        """An empty value removes its setting."""
        settings = {name: value for name, value in {**self.settings, **changes}.items() if value}
        return StoredImage(self._config_with(config=settings), self.blobs)

    def compressed(self, compression: Compression, known: Iterable[StoredLayer] = ()) -> "StoredImage":
        """Returns the image with every layer in this compression, using the blobs of `known` where it can."""
        blobs = {layer.diff_id: layer.blob for layer in known}
        layers = (blobs.get(each.diff_id) or _compressed(each.blob, compression) for each in self.layers)
        return StoredImage(self.raw_config, tuple(layers))

    def _config_with(self, **changes: Any) -> bytes:
        config = self.config | changes | {"created": EPOCH}
        return json.dumps(config, sort_keys=True, separators=(",", ":")).encode()


def _compressed(blob: Descriptor, compression: Compression) -> Descriptor:
    if blob.media_type.endswith(compression):
        return Descriptor(media_type=f"{LAYER}+{compression}", digest=blob.digest, size=blob.size)
    key = key_of(blob.digest, compression, VERSIONS, code_checksum("images/packing.py"))
    if not ((layer := _RECOMPRESSED.get(key)) and blob_cache.find(layer.blob)):
        with _stream(blob) as stream:
            _RECOMPRESSED.put(key, layer := pack(stream, compression))
    return layer.blob


def pack(stream: ForwardStream, compression: Compression) -> StoredLayer:
    """Stores a layer's tar, which may come in any compression."""
    with packing(compression) as packer, reading(stream.name):
        for piece in unpacked(stream).pieces(2**63):
            packer.write(piece)
    return packer.layer


@contextmanager
def _stream(blob: Descriptor) -> Iterator[ForwardStream]:
    with blob_cache.path_of(blob).open("rb") as file:
        yield ForwardStream.of(file, f"the layer {blob.digest[:19]}")


def put_manifest(manifest: Manifest) -> Manifest:
    blob_cache.put(manifest.raw, manifest.media_type)
    return manifest


def index_of(images: Iterable[StoredImage]) -> Manifest:
    entries = [
        each.manifest.descriptor.to_json() | {"platform": {"architecture": each.arch, "os": "linux"}}
        for each in images
    ]
    data = {"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": entries}
    return put_manifest(Manifest.parse(json.dumps(data, indent=2).encode(), "the index"))


def cached_manifest(descriptor: Descriptor) -> Manifest:
    return Manifest.parse(blob_cache.path_of(descriptor).read_bytes(), descriptor.digest)


def images_in(manifest: Manifest) -> Iterator[StoredImage]:
    """Yields the image of a fetched manifest, or the images of a fetched index."""
    if not manifest.is_index:
        yield StoredImage.of(manifest)
    for entry in manifest.manifests:
        if entry.arch or not entry.platform:
            yield from images_in(cached_manifest(entry))


def parts_of(manifest: Manifest) -> Iterator[Descriptor]:
    """Yields all that a manifest or an index consists of, each part before what names it. Reads lazily."""
    for entry in manifest.manifests:
        yield from parts_of(cached_manifest(entry))
    yield from filter(None, (manifest.content.config, *manifest.layers, manifest.descriptor))


def is_whole(top: Descriptor) -> bool:
    """Returns whether the cache still holds a manifest or an index with all its parts."""
    if not blob_cache.find(top):
        return False
    manifest = cached_manifest(top)
    blobs = filter(None, (manifest.content.config, *manifest.layers))
    return all(map(is_whole, manifest.manifests)) and all(map(blob_cache.find, blobs))


def fetch(manifest: Manifest, open_blob: OpenBlob) -> Manifest:
    """Brings the parts of a manifest or an index into the cache, unless they are there."""
    for blob in filter(None, (*manifest.manifests, manifest.content.config, *manifest.layers)):
        if not blob_cache.find(blob):
            with open_blob(blob) as file:
                blob_cache.put_stream(iter(partial(file.read, CHUNK), b""), blob)
        if blob in manifest.manifests:
            fetch(cached_manifest(blob), open_blob)
    return put_manifest(manifest)


def layout_index(top: Descriptor) -> dict[str, bytes]:
    """Returns the two files that make a folder of blobs an OCI layout."""
    index = {"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": [top.to_json()], "annotations": WRITER}
    return {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}', "index.json": json.dumps(index).encode()}


def write_layout(
    image: StoredImage, folder: Path, copy: Callable[[Path, Path], object], name: str = ""
) -> None:
    blob_path(folder, image.digest).parent.mkdir(parents=True, exist_ok=True)
    for blob in {each.digest: each for each in parts_of(image.manifest)}.values():
        copy(blob_cache.path_of(blob), blob_path(folder, blob.digest))
    for file, content in layout_index(named(image, name)).items():
        (folder / file).write_bytes(content)


def named(image: StoredImage, name: str) -> Descriptor:
    """Returns the image's entry for a layout's index, with NAME:TAG if there is one."""
    names = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name.rpartition(":")[2]}
    changes = {
        "platform": {"architecture": image.arch, "os": "linux"},
        "annotations": names if name else None,
    }
    return image.manifest.descriptor.model_copy(update=changes)


@contextmanager
def as_layout(image: StoredImage) -> Iterator[Path]:
    """Yields an OCI layout of the image that takes no room, since its blobs are links to the cache's."""
    with scratch() as folder:
        write_layout(image, folder, os.link)
        yield folder
