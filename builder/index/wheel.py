"""What a wheel declares and installs, read from its archive with as few bytes as possible."""

import hashlib
from collections import defaultdict
from collections.abc import Callable

import msgspec

from builder.index.archive import Archive, Member
from builder.index.facts import NotAWheel, WheelFacts
from builder.index.listing import PackedCache
from builder.index.settings import index_cache_dir

# Where the folders of NAME.data/ end up, as seen from site-packages.
_SCHEME = {"purelib": "", "platlib": "", "scripts": "../../../bin/", "data": "../../../"}
_MAX_METADATA_BYTES = 16 * 2**20

OnRequires = Callable[[tuple[str, ...]], None] | None

MEMBERS = PackedCache("wheel-members", list[Member], version=2, root=index_cache_dir)
"""By `directory_checksum`."""


def directory_checksum(archive: Archive) -> str:
    return hashlib.sha256(msgspec.msgpack.encode((archive.size, archive.members))).hexdigest()


def _installed_roots(members: list[Member]) -> tuple[str, ...]:
    """Returns the top-level names that a wheel installs. Raises NotAWheel if a member would escape."""
    roots = set()
    for member in members:
        name = member.filename
        if name[:1] == "/" or (".." in name and ".." in name.split("/")):
            raise NotAWheel(f"its member {name} would be installed outside the environment")
        if name.partition("/")[0] not in roots and (path := _installed_path(name)):
            roots.add(_root(path))
    return tuple(sorted(roots))


def files_by_root(members: list[Member]) -> dict[str, dict[str, str]]:
    """Returns each installed path with its CRC-32 and size, under its top-level name."""
    files: dict[str, dict[str, str]] = defaultdict(dict)
    for member in members:
        if path := _installed_path(member.filename):
            files[_root(path)][path] = f"{member.crc:08x}:{member.file_size}"
    return dict(sorted(files.items()))


def _root(path: str) -> str:
    return path if path.startswith("../") else path.partition("/")[0]


def _installed_path(member: str) -> str | None:
    top, _, rest = member.partition("/")
    if top.endswith(".data") and rest:
        scheme, _, path = rest.partition("/")
        return _SCHEME[scheme] + path if scheme in _SCHEME else None
    return None if top.endswith(".dist-info") or "__pycache__/" in member else member


def read_facts(archive: Archive, filename: str, sha256: str, on_requires: OnRequires) -> WheelFacts:
    """Returns the facts, without file lists. `on_requires` is called before any library is read."""
    from packaging.metadata import parse_email  # Both are slow to import, and known wheels need neither.

    from builder.index.probe import probe_cuda

    named = (each for each in archive.members if each.filename.endswith(".dist-info/METADATA"))
    found = [each for each in named if each.filename.count("/") == 1]
    if len(found) != 1:
        raise NotAWheel(f"it has {len(found)} METADATA files")
    if found[0].file_size > _MAX_METADATA_BYTES:
        raise NotAWheel(f"its METADATA is larger than the limit of {_MAX_METADATA_BYTES // 2**20} MiB")
    metadata, _ = parse_email(archive.read(found[0]).partition(b"\n\n")[0])
    roots = _installed_roots(archive.members)
    requires = tuple(metadata.get("requires_dist", ()))
    if on_requires:
        on_requires(requires)
    return WheelFacts(
        sha256=sha256,
        filename=filename,
        size=archive.size,
        requires=requires,
        requires_python=metadata.get("requires_python", ""),
        cuda=probe_cuda(archive, filename, requires),
        roots=roots,
    )
