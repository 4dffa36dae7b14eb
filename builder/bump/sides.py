"""One side of a comparison: what is installed in it, and where its packages' sources are."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from builder.bump.skim import SkimmedImage
from builder.cache import OncePerKey, key_of
from builder.errors import BadInput, NetworkError
from builder.images.image import RegistryImage
from builder.index.indexes import Indexes, new_client
from builder.index.listing import IndexFile, local_sha256, parse_filename
from builder.inventory.builds import with_version
from builder.inventory.model import Installed, Inventory
from builder.inventory.opening import inventory_of, is_text_input, open_subject
from builder.inventory.subject import ImageOrFolder
from builder.spec.environment import parsed
from builder.spec.fields import Arch
from builder.spec.lock import Lock, LockedPackage
from builder.spec.model import Spec
from builder.spec.select import Choice, select_target
from builder.surface.kept import kept
from builder.surface.source import Source, from_download, from_installed

_REVISION = "org.opencontainers.image.revision"
_PINNED = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*==\s*([\w.+!]+)\s*")


class Wheels:
    """The published wheels on the project's indexes. Any platform's wheel shows a version's source."""

    def __init__(self, spec: Spec, *, offline: bool = False) -> None:
        self.spec, self._offline = spec, offline
        self.listed, self.once = cache(self._listed), OncePerKey()

    @cached_property
    def _indexes(self) -> Indexes:
        client = new_client(self.spec, offline=self._offline)
        return Indexes(self.spec, select_target(self.spec, Choice()), client=client)

    def _listed(self, name: str) -> dict[Version, IndexFile]:
        files = self._indexes.listing(self._indexes.names_for(name)[0], name)
        fitting_last = sorted((f for f in files if f.tags), key=lambda f: self._indexes.rank(f) is not None)
        return {file.version: file for file in fitting_last}

    def source(self, name: str, version: str) -> Source:
        wanted = parsed(version)
        file = wanted and (self.listed(name).get(wanted) or self.listed(name).get(Version(wanted.public)))
        if not file:
            raise (NetworkError if self._offline else BadInput)(
                f"no wheel of {name} {version} is available to read"
            )
        client = self._indexes.client
        sha256 = file.sha256 or client.identify(file)[0]
        return from_download(f"{name} {version}", sha256, lambda: client.download(file, sha256))

    def locked(self, package: LockedPackage, lock: Lock) -> Source:
        def fetch() -> Path:
            return Indexes(self.spec, lock.target, client=self._indexes.client).fetch(package)

        return from_download(f"{package.name} {package.version}", package.sha256, fetch)


@dataclass(frozen=True, eq=False)
class Side:
    given: Inventory | ImageOrFolder
    wheels: Wheels
    wheel: Path | None = None

    @property
    def subject(self) -> ImageOrFolder | None:
        return self.given if isinstance(self.given, ImageOrFolder) else None

    @cached_property
    def inventory(self) -> Inventory:
        if isinstance(self.given, Inventory):
            return self.given
        if not (inventory := inventory_of(self.given)).packages:
            advice = "name a venv, a site-packages folder, a root file system or an image that holds one"
            raise BadInput(f"no Python package was found in {self.given.name}", ways_out=[advice])
        return inventory

    def to_json(self) -> dict[str, str | None]:
        """The commit is the stack's, as its image states it."""
        stack, name, digest, commit = self.wheels.spec.stack.name, self.inventory.source, None, None
        if subject := self.subject:
            name, _, pinned = name.partition("@")
            digest = pinned if pinned.startswith("sha256:") else subject.digest
            stated = subject.env.get(f"{stack.upper()}_BUILD_COMMIT"), subject.labels.get(_REVISION)
            commit = next((each for each in stated if re.fullmatch(r"[0-9a-f]{7,64}", each or "")), None)
        version = package.version if (package := self.inventory.packages.get(stack)) else None
        return {"name": name, "digest": digest, "version": version, "commit": commit}

    def source(self, name: str, module: str) -> Source:
        """Returns a package's files: an image's or a folder's own, or else those of its wheel."""
        inventory, package = self.inventory, self.inventory.packages.get(name)
        if package is None:
            message = f"{inventory.source} shows no {name} to try a recipe against"
            raise BadInput(message, ways_out=["if it holds another stack, pass --stack"])
        locked = inventory.lock.package(name) if inventory.lock else None
        # Of an untouched gpubake image, only the stack's layer and those above it are read.
        if self.subject and (name == self.wheels.spec.stack.name or package.location):
            return _installed(self.subject, package, module)
        if self.wheel:
            return from_download(with_version(package), local_sha256(self.wheel), self.wheel.absolute)
        if inventory.lock and locked:
            return self.wheels.locked(locked, inventory.lock)
        if package.url or package.editable:
            raise BadInput(
                f"{with_version(package)} is a custom build, and {inventory.source} has none of its files"
            )
        return self.wheels.source(name, package.version)


def _installed(subject: ImageOrFolder, package: Installed, module: str) -> Source:
    """Returns a source whose image is opened only for a question that no earlier run has answered."""

    @cache
    def files() -> Source:
        if not (source := from_installed(subject, package.name, module)).paths:
            raise BadInput(f"{subject.name} has none of the files of {source.name}")
        return source

    if not subject.digest:
        return files()
    key = kept(str, key_of("source", subject.digest, package.name, module), lambda: files().key)
    return Source(with_version(package), key, lambda: files().paths, lambda path: files().read(path))


def image_side(subject: ImageOrFolder, wheels: Wheels) -> Side:
    if isinstance(subject.image, RegistryImage):
        subject = SkimmedImage(subject.name, subject.image, wheels.spec, wheels.once)
    return Side(subject, wheels)


@contextmanager
def open_side(
    name: str, wheels: Wheels, read_list: Callable[[str], Inventory], arch: Arch | None
) -> Iterator[Side]:
    """Opens a release, a wheel, a folder or an image. `read_list` reads a lock or a paste."""
    pinned = None if os.path.lexists(name) else _PINNED.fullmatch(name)
    wheel = parse_filename(Path(name).name) if name.endswith(".whl") and not pinned else None
    if named := pinned.groups() if pinned else wheel:
        project, version = canonicalize_name(named[0]), str(named[1])
        package = Installed(name=project, version=version, sha256=local_sha256(Path(name)) if wheel else None)
        if pinned:
            wheels.source(project, version)  # A mistyped version is bad input.
        inventory = Inventory(source=name, kind="paste", packages={package.name: package}, complete=False)
        yield Side(inventory, wheels, Path(name) if wheel else None)
    elif is_text_input(name):
        yield Side(read_list(name), wheels)
    else:
        with open_subject(name, arch=arch) as subject:
            yield image_side(subject, wheels)
