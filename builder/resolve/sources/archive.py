"""A tree as one tar file, whose bytes depend only on the files' names, contents and execute bits."""

import logging
import posixpath
import stat
import tarfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from builder.cache import scratch
from builder.errors import BadInput, DiskError
from builder.files import sha256_of
from builder.index.downloads import keep
from builder.index.settings import index_cache_dir

log = logging.getLogger(__name__)

MAX_BYTES = 2 * 2**30


def pack(root: Path, names: Sequence[str]) -> tuple[Path, str]:
    """Returns the archive of these files and links, and the sha256 by which a build finds it."""
    try:
        members = [_member(root, name) for name in names]
        if sum(member.size for member in members) > MAX_BYTES:
            largest = sorted(members, key=lambda member: -member.size)[:3]
            details = [f"{member.name} has {member.size / 2**20:,.0f} MiB" for member in largest]
            message = f"{root} is larger than the limit of {MAX_BYTES // 2**30} GiB"
            way_out = "list what the build does not need in .dockerignore"
            raise BadInput(message, details=details, ways_out=[way_out])
        with scratch(index_cache_dir) as folder:
            draft = folder / "source.tar"
            with tarfile.open(draft, "w", format=tarfile.GNU_FORMAT, encoding="utf-8") as archive:
                for member in members:
                    with nullcontext() if member.issym() else (root / member.name).open("rb") as stream:
                        archive.addfile(member, stream)
            sha256 = sha256_of(draft)
            return keep(sha256, draft.rename(folder / f"source-{sha256[:12]}.tar")), sha256
    except OSError as error:
        if str(error.filename).startswith(f"{root}/"):
            raise BadInput(f"cannot read {error.filename}: {error.strerror}") from None
        raise DiskError(f"cannot copy {root} into the cache: {error.strerror or error}") from None


def _member(root: Path, name: str) -> tarfile.TarInfo:
    path, member = root / name, tarfile.TarInfo(name)
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        member.type, member.linkname = tarfile.SYMTYPE, str(path.readlink())
        leads_to = posixpath.normpath(posixpath.join(posixpath.dirname(name), member.linkname))
        if f"{leads_to}/".startswith(("/", "../")):
            log.warning("%s links to %s, outside the tree, which the build cannot see", path, member.linkname)
    else:
        member.size, member.mode = status.st_size, 0o755 if status.st_mode & stat.S_IXUSR else 0o644
    return member
