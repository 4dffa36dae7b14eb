"""The blobs of the images that gpubake makes, in the cache by digest."""

import errno
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from builder.cache import FileCache, scratch
from builder.errors import BadInput, DiskError
from builder.registry.manifest import Descriptor, digest_of

_BLOBS = FileCache("blobs")
_NAME = "blob"


def find(blob: Descriptor) -> Path | None:
    """Returns the blob's file, if the cache holds it undamaged."""
    return _BLOBS.get(blob.digest.removeprefix("sha256:"), _NAME, trust_unchanged=True)


def path_of(blob: Descriptor) -> Path:
    if (path := find(blob)) is None:
        raise DiskError(f"something removed {blob.digest} from the cache", ways_out=["run the command again"])
    return path


def keep(draft: Path, digest: str) -> None:
    """Moves a file with this digest from a `scratch` folder into the cache."""
    os.utime(draft, (0, 0))
    _BLOBS.put(digest.removeprefix("sha256:"), draft.replace(draft.with_name(_NAME)))


def put(data: bytes, media_type: str) -> Descriptor:
    blob = Descriptor(media_type=media_type, digest=digest_of(data), size=len(data))
    if not find(blob):
        put_stream([data])
    return blob


def put_stream(chunks: Iterable[bytes | memoryview], expected: Descriptor | None = None) -> tuple[str, int]:
    """Stores a blob, and returns its digest and size."""
    with new_file() as draft:
        checksum = hashlib.sha256()
        with draft.open("wb") as file:
            for chunk in chunks:
                checksum.update(chunk)
                file.write(chunk)
        found = f"sha256:{checksum.hexdigest()}", draft.stat().st_size
        if expected and found != (expected.digest, expected.size):
            raise BadInput(f"the blob {expected.digest} is damaged: its bytes do not match its digest")
        keep(draft, found[0])
        return found


@contextmanager
def new_file() -> Iterator[Path]:
    """Yields a path to write a blob to, for `keep`. A full disk becomes a DiskError."""
    with scratch() as folder:
        try:
            yield folder / "draft"
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            ways_out = ["run `gpubake clean --images`", "set GPUBAKE_CACHE_DIR to a larger disk"]
            raise DiskError(f"cannot write to {_BLOBS.folder}: {error.strerror}", ways_out=ways_out) from None
