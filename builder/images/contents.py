"""The bytes of the files in one folder of an image. A scanned layer has only their hashes."""

import hashlib
from contextlib import closing

import msgspec
import zstandard

from builder.cache import Cache, key_of
from builder.errors import BadInput
from builder.images.image import ImageReader
from builder.images.layer import Layer
from builder.images.stream import members, reading, unpacked
from builder.images.tree import MAX_KEPT_BYTES, FileNode, Tree

_MAX_BYTES = 2**30


class _ContentCache(Cache[dict[str, bytes]]):
    def encode(self, value: dict[str, bytes]) -> bytes:
        return zstandard.compress(msgspec.msgpack.encode(value), level=1)

    def decode(self, data: bytes) -> dict[str, bytes]:
        return msgspec.msgpack.decode(zstandard.decompress(data), type=dict[str, bytes])


_CONTENTS = _ContentCache("image-folders", dict[str, bytes])


def read_contents(image: ImageReader, tree: Tree, folder: str) -> dict[str, bytes]:
    """Returns the folder's files by sha256, without very large ones. Only layers that hold some are read."""
    nodes = (node for _, node in tree.walk(folder) if 0 < node.size <= MAX_KEPT_BYTES)
    missing = {node.sha256: node.size for node in nodes if node.sha256}
    if (cached := _CONTENTS.get(key := key_of(missing))) is not None:
        return cached
    if sum(missing.values()) > _MAX_BYTES:
        raise BadInput(f"{folder} holds more than the limit of {_MAX_BYTES // 2**20} MiB")
    found, sizes = {hashlib.sha256().hexdigest(): b""}, set(missing.values())

    def holds_some(layer: Layer) -> bool:
        return any(isinstance(node, FileNode) and node.sha256 in missing for _, node in layer)

    with closing(image.archives(folder, holds_some)) as archives:
        for packed in archives:
            with reading(packed.name):
                for _, member in members(stream := unpacked(packed)):
                    data = stream.read(member.size) if member.isreg() and member.size in sizes else b""
                    if missing.pop(sha256 := hashlib.sha256(data).hexdigest(), None):
                        found[sha256] = data
                    if not missing:
                        _CONTENTS.put(key, found)
                        return found
    return found
