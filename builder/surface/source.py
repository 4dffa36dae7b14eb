"""The files of one version of a package: from a wheel, an index, a folder or an image."""

import posixpath
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from builder.cache import key_of
from builder.errors import BadInput
from builder.files import sha256_of
from builder.images.contents import read_contents
from builder.index.client import IndexClient
from builder.index.listing import IndexFile
from builder.inventory.subject import ImageOrFolder

_MAX_MEMBER_BYTES = 2**31


@dataclass(frozen=True, eq=False)
class Source:
    """Nothing is fetched until `paths` or `read` is used."""

    name: str
    """The package and its version, for messages."""
    key: str
    """A hash for cache keys: a wheel's sha256, or the `files_key` of an installed package."""
    list_paths: Callable[[], Iterable[str]]
    read: Callable[[str], bytes]

    @cached_property
    def paths(self) -> frozenset[str]:
        """Each file, relative to the folder that the package is imported from."""
        return frozenset(self.list_paths())


def files_key(hashes: Mapping[str, str | None]) -> str:
    """Returns one hash for the Python files among these paths, each of which is given with its sha256."""
    return key_of({path: sha256 for path, sha256 in hashes.items() if path.endswith(".py")})


def from_wheel(name: str, wheel: Path) -> Source:
    return from_download(name, sha256_of(wheel), lambda: wheel)


def from_download(name: str, sha256: str, fetch: Callable[[], Path]) -> Source:
    """Returns a wheel that `fetch` downloads if one of its files is needed."""
    wheel = cache(fetch)
    opened = cache(lambda: zipfile.ZipFile(wheel()))

    @contextmanager
    def archive() -> Iterator[zipfile.ZipFile]:
        try:
            yield opened()
        except (zipfile.BadZipFile, zlib.error) as error:
            raise BadInput(f"{wheel().name} is not a valid wheel: {error}") from None

    def paths() -> list[str]:
        with archive() as files:
            return files.namelist()

    def read(path: str) -> bytes:
        with archive() as files:
            if files.getinfo(path).file_size > _MAX_MEMBER_BYTES:
                raise BadInput(f"{wheel().name}: {path} is larger than the limit of 2 GiB")
            return files.read(path)

    return Source(name, sha256, paths, read)


def from_index(client: IndexClient, file: IndexFile) -> Source:
    """Returns a wheel that is read by ranges, one file at a time. To read many files, download the wheel."""

    def paths() -> list[str]:
        found: list[str] = []
        client.read_members(file, lambda member: bool(found.append(member)))  # type: ignore[func-returns-value]
        return found

    read = cache(lambda path: client.read_members(file, lambda member: member == path)[path])
    return Source(f"{file.name} {file.version}", file.sha256 or client.identify(file)[0], paths, read)


def from_installed(subject: ImageOrFolder, package: str, module: str) -> Source:
    """Returns the files under an installed package's top-level `module`, with any patches."""
    distribution, tree = subject.distributions[package], subject.tree
    folder = folder_of(subject, package, module)
    files = {
        module + path.removeprefix(folder or ""): path
        for path, _ in (tree.walk(folder) if folder else ())
        if "/__pycache__/" not in path and (node := tree.node(path)) and node.kind == "file"
    }
    contents = cache(lambda: read_contents(subject.image, tree, folder) if subject.image and folder else {})

    def read(path: str) -> bytes:
        data, node = tree.read(files[path]), tree.node(files[path])
        if data is None and node and node.sha256:
            data = contents().get(node.sha256)
        if data is None and path.endswith(".py"):
            raise BadInput(f"{files[path]} cannot be read from {subject.name}")
        return data or b""

    hashes = {path: tree.sha256(real) for path, real in files.items() if path.endswith(".py")}
    return Source(str(distribution), files_key(hashes), files.keys, read)


def folder_of(subject: ImageOrFolder, package: str, module: str) -> str | None:
    """Returns the real path of a top-level module: on PYTHONPATH, in a checkout, or as installed."""
    tree, distribution = subject.tree, subject.distributions[package]
    checkout, first = distribution.checkout, filter(None, subject.env.get("PYTHONPATH", "").split(":"))
    parents = [checkout, f"{checkout}/src", f"{checkout}/python"] if checkout else []
    folders = [posixpath.join(parent, module) for parent in (*first, *parents, distribution.site)]
    regular = [folder for folder in folders if tree.exists(f"{folder}/__init__.py")]
    return next(filter(None, map(tree.real, regular or folders)), None)
