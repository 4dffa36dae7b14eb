"""What is read from a source is kept by the source's hash. gpubake comes with that of its releases."""

import lzma
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec

from builder.cache import Cache, key_of
from builder.files import code_checksum
from builder.spec.load import packaged_constraints

T = TypeVar("T")

SHIPPED = "surfaces.json.xz"


def kept(model: type[T], key: str, read: Callable[[], T]) -> T:
    """Returns the cached or shipped value for a key, and failing that the result of `read`."""
    store: Cache[T] = _store(model)  # type: ignore[arg-type]
    cached = key_of(key, _checksum())
    if (value := store.get(cached)) is None:
        shipped = _shipped().get(key)
        store.put(cached, value := read() if shipped is None else store.decode(bytes(shipped)))
    return value


@cache
def _store(model: Any) -> Cache[Any]:
    return Cache("surface", model)


@cache
def _checksum() -> str:
    return code_checksum("surface/*.py", "bump/*.py", "inventory/*.py")


@cache
def _shipped() -> dict[str, msgspec.Raw]:
    """Each entry of the file has its keys joined by spaces."""
    data = lzma.decompress((packaged_constraints() / SHIPPED).read_bytes())
    entries = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    return {key: value for keys, value in entries.items() for key in keys.split()}
