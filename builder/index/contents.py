"""Where a wheel's members are installed. Their list is cached, and few wheels' paths are ever compared."""

import hashlib
from collections import defaultdict

import msgspec

from builder.cache import Cache
from builder.index.archive import Archive, Member
from builder.index.facts import NotAWheel
from builder.index.settings import index_cache_dir

# Where the folders of NAME.data/ end up, as seen from site-packages.
_SCHEME = {"purelib": "", "platlib": "", "scripts": "../../../bin/", "data": "../../../"}


class _MemberCache(Cache[list[Member]]):
    def encode(self, value: list[Member]) -> bytes:
        return msgspec.msgpack.encode(value)

    def decode(self, data: bytes) -> list[Member]:
        try:
            return msgspec.msgpack.decode(data, type=list[Member])
        except msgspec.DecodeError as error:
            raise ValueError(error) from None


MEMBERS = _MemberCache("wheel-members", list[Member], version=2, root=index_cache_dir)
"""By `directory_checksum`."""


def directory_checksum(archive: Archive) -> str:
    return hashlib.sha256(msgspec.msgpack.encode((archive.size, archive.members))).hexdigest()


def installed_roots(members: list[Member]) -> tuple[str, ...]:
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
