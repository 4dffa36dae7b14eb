"""Reading the layers that the writer makes, with no engine."""

import gzip
import io
import tarfile

import zstandard

from builder.images import blob_cache


def tar_of(blob):
    """The uncompressed bytes of a layer in the blob cache."""
    data = blob_cache.path_of(blob).read_bytes()
    if data.startswith(b"\x1f\x8b"):
        return gzip.decompress(data)
    return zstandard.ZstdDecompressor().stream_reader(data).read()


def entries(*blobs):
    """Each path of these layers, with its mode, its owner and time, and its bytes or its link's target."""
    found = {}
    for blob in blobs:
        with tarfile.open(fileobj=io.BytesIO(tar_of(blob))) as archive:
            for member in archive:
                content = member.linkname if member.issym() else None
                if member.isreg() or member.islnk():
                    content = archive.extractfile(member).read()
                found[f"/{member.name}"] = (member.mode, (member.uid, member.gid, member.mtime), content)
    return found
