"""The files of one version of a package: from a wheel, an index, a folder or an image."""

import posixpath
import zipfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from builder.cache import key_of
from builder.errors import BadInput
from builder.files import sha256_of
from builder.index.client import IndexClient
from builder.index.listing import IndexFile
from builder.inventory.python import Distribution


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    """The package and its version, for messages."""
    paths: frozenset[str] = field(repr=False)
    """Each file, relative to the folder that the package is imported from."""
    read: Callable[[str], bytes]
    identify: Callable[[], str]

    @cached_property
    def key(self) -> str:
        """A hash for cache keys: a wheel's sha256, or a hash of an installed package's Python files."""
        return self.identify()


def from_wheel(name: str, path: Path) -> Source:
    def checked(member: str | None = None) -> bytes:
        try:
            return archive().read(member) if member else "\n".join(archive().namelist()).encode()
        except (OSError, zipfile.BadZipFile, zlib.error) as error:
            raise BadInput(f"{path.name} is not a valid wheel: {error}") from None

    archive = cache(lambda: zipfile.ZipFile(path))
    return Source(name, frozenset(checked().decode().splitlines()), checked, lambda: sha256_of(path))


def from_index(client: IndexClient, file: IndexFile) -> Source:
    """Returns a wheel that is read by ranges, one file at a time. To read many files, download the wheel."""
    paths: set[str] = set()
    client.read_members(file, lambda member: bool(paths.add(member)))  # type: ignore[func-returns-value]
    return Source(
        f"{file.name} {file.version}",
        frozenset(paths),
        cache(lambda path: client.read_members(file, lambda member: member == path)[path]),
        lambda: client.identify(file)[0],
    )


def from_installed(distribution: Distribution, modules: Iterable[str]) -> Source:
    """Returns the files that lie under a distribution's top-level `modules`, patches included.

    The files of an image can be read only if its `ImageReader.sources` named them before it was scanned.
    """
    tree = distribution.tree
    files = {
        f"{module}{path.removeprefix(folder)}": path
        for module in modules
        if (folder := _folder_of(distribution, module))
        for path, node in tree.walk(folder)
        if node.kind != "folder" and "/__pycache__/" not in path and tree.exists(path)
    }

    def read(path: str) -> bytes:
        data = tree.read(files[path])
        if data is None and path.endswith(".py"):
            raise BadInput(f"{files[path]} of {distribution} cannot be read")
        return data or b""

    def identify() -> str:
        return key_of({path: tree.sha256(real) for path, real in files.items() if path.endswith(".py")})

    return Source(str(distribution), frozenset(files), read, identify)


def _folder_of(distribution: Distribution, module: str) -> str | None:
    """Returns the real path of a top-level package. An editable install has it in its checkout."""
    tree, checkout = distribution.tree, distribution.checkout
    parents = [checkout, f"{checkout}/src", f"{checkout}/python"] if checkout else []
    folders = [posixpath.join(parent, module) for parent in (*parents, distribution.site)]
    regular = [folder for folder in folders if tree.exists(f"{folder}/__init__.py")]
    return next(filter(None, map(tree.real, regular or folders)), None)
