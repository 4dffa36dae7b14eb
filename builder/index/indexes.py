"""The indexes as one target sees them. A package is looked for only on those that constraints/ allows."""

import os
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path

from packaging.version import Version

from builder.address import Address
from builder.errors import BadInput, NetworkError
from builder.index import settings
from builder.index.client import IndexClient
from builder.index.downloads import CACHED, Delivery, cached_file
from builder.index.facts import WheelFacts
from builder.index.listing import Hashes, IndexFile, PageEntry, parse_filename
from builder.index.settings import index_variable
from builder.spec.direct import Direct
from builder.spec.environment import allows_python, tag_rank
from builder.spec.load import packaged_constraints
from builder.spec.lock import LockedFile, LockedPackage
from builder.spec.model import Spec
from builder.spec.stack import DIRECT, GIT, MAIN_INDEX, SUPPLIED
from builder.spec.target import Target

_ARCHIVES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")


def new_client(spec: Spec, *, offline: bool = False, upgrade: Collection[str] | None = None) -> IndexClient:
    """Returns a client that knows the shipped wheel facts, unless GPUBAKE_NO_SHIPPED_FACTS is set."""
    ignored = os.environ.get("GPUBAKE_NO_SHIPPED_FACTS")
    shipped = [] if ignored else [packaged_constraints(), *spec.parents, spec.folder]
    return IndexClient(shipped, offline=offline, upgrade=upgrade)


class Indexes:
    def __init__(
        self, spec: Spec, target: Target, offline: bool = False, client: IndexClient | None = None
    ) -> None:
        self.spec = spec
        self.target = target
        self.client = client or new_client(spec, offline=offline)
        self._declared = {name: index for name, index in spec.indexes.items() if index.when.matches(target)}
        self._may_fit = cache(self._may_fit_uncached)
        self.location: Callable[[str], Address | Path] = cache(partial(settings.location, spec, target))
        """Returns an index's address or folder."""

    @cached_property
    def has_client_certificate(self) -> bool:
        return bool(settings.tls().client)

    def names_for(self, package: str) -> list[str]:
        """Returns the indexes that may serve a package, in the order to ask them."""
        serving = {
            name: index
            for name, index in self._declared.items()
            if any(fnmatchcase(package, glob) for glob in index.packages)
        }
        fallbacks = [name for name, index in serving.items() if index.fallback]
        first = [name for name, index in serving.items() if index.strategy and not index.fallback]
        only = [name for name in serving if name not in (*fallbacks, *first)]
        named = [name for name in only if serving[name].packages != ("*",)]
        return [*(named or (*first, *(only or [MAIN_INDEX]))), *fallbacks]

    def listing(self, index: str, package: str, *, any_platform: bool = True) -> list[IndexFile]:
        """Returns a package's files on one index. Without `any_platform`, only those for the target."""
        return list(chain.from_iterable(self.releases(index, package, any_platform=any_platform)))

    def releases(self, index: str, package: str, *, any_platform: bool = True) -> Iterator[list[IndexFile]]:
        """Returns the files of `listing` in one batch for each release, newest first, decoded lazily."""
        may_fit = None if any_platform else self._may_fit
        try:
            return self.client.releases(index, self.location(index), package, may_fit)
        except NetworkError as error:
            mirror = f"point {index_variable(index)} at a mirror of it"
            raise NetworkError(error.message, ways_out=error.ways_out or ["try again", mirror]) from None

    def _may_fit_uncached(self, after_version: str) -> bool:
        tags = "-".join(after_version.removesuffix(".whl").split("-")[-3:])
        return not after_version.endswith(".whl") or self._rank_of(tags) is not None

    def _rank_of(self, tags: str) -> int | None:
        return tag_rank(tags, self.target.machine, self.target.python, self.target.glibc)

    def rank(self, file: IndexFile) -> int | None:
        """Returns how well a wheel fits the target, lower being better. None for a misfit or an sdist."""
        rank = self._rank_of(file.tags) if file.tags else None
        return rank if rank is not None and allows_python(file.requires_python, self.target.python) else None

    def files(self, package: str, index: str | None = None) -> list[IndexFile]:
        """Returns the wheels that fit the target, best first, from `index` or the package's first one."""
        return self.best_first(self.listing(index or self.names_for(package)[0], package, any_platform=False))

    def best_first(self, listed: list[IndexFile]) -> list[IndexFile]:
        """Returns the wheels that fit, newest first. Of two with one file name, the later listed wins."""
        ranked = [(rank, file) for file in listed if (rank := self.rank(file)) is not None]
        ranked.sort(key=lambda pair: (pair[1].version, -pair[0]))
        return [file for _, file in reversed(ranked)]

    def facts(self, file: IndexFile) -> WheelFacts:
        return self.client.facts(file)

    def direct(self, name: str, url: str, sha256: str = "") -> IndexFile:
        """Returns the wheel or the archive at a requirement's URL or path."""
        direct = Direct.parse(url)
        filename = direct.filename
        parts = parse_filename(filename)
        if not (parts and parts[0] == name):
            suffix = next(filter(filename.endswith, _ARCHIVES), None)
            if suffix is None:
                raise BadInput(f"{direct.location} is neither a wheel of {name} nor an archive of its source")
            filename, parts = f"{name}-0{suffix}", (name, Version("0"), None)
        if direct.is_path:
            return IndexFile(DIRECT, *parts, self.spec.folder.parent / direct.location, PageEntry(filename))
        entry = PageEntry(filename, direct.location, Hashes(direct.sha256 or sha256))
        return IndexFile(DIRECT, *parts, direct.location, entry)

    def is_remote(self, locked: LockedFile) -> bool:
        """Returns whether a server has the file, and not only this machine."""
        if locked.index in (SUPPLIED, GIT):
            return locked.index == GIT
        if locked.url:
            return not Direct.parse(locked.url).is_path
        return not isinstance(self.location(locked.index), Path)

    def locate(self, locked: LockedFile) -> IndexFile:
        """Returns a locked file as its index lists it."""
        if locked.url:
            return self.direct(locked.name, locked.url, locked.sha256)
        location = self.location(locked.index)
        releases = self.client.releases(locked.index, location, locked.name, locked.filename.endswith)
        for file in chain.from_iterable(releases):
            if file.filename == locked.filename:
                sha256 = self.client.identify(file)[0] if isinstance(file.location, Path) else file.sha256
                if sha256 in (None, locked.sha256):
                    return file
        raise NetworkError(
            f"the index {locked.index} no longer has {locked.filename} with the locked hash",
            ways_out=[f"run `gpubake lock --upgrade {locked.name}`"],
        )

    def fetch(self, locked: LockedFile, delivery: Delivery = CACHED) -> Path:
        """Returns a locked file's path, checked against its hash."""
        if path := cached_file(locked.sha256, locked.filename):
            return path
        if isinstance(locked, LockedPackage) and locked.tree and locked.index == SUPPLIED:
            raise BadInput(
                f"the lock builds {locked.name} from {locked.tree.describe(locked.sha256)}, "
                "and this machine does not have those files",
                ways_out=["pass them with --source"],
            )
        if locked.index == SUPPLIED:
            raise BadInput(
                f"the lock holds a supplied wheel that this machine does not have: {locked.filename}",
                ways_out=["pass it with --wheel"],
            )
        return self.client.download(self.locate(locked), locked.sha256, delivery)
