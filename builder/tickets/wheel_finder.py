"""Finding the published wheels that installed packages came from, their facts, and the target they fit."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TypeVar

from packaging.version import Version

from builder.checks.rules.context import RuleContext
from builder.errors import NetworkError
from builder.http import CONNECTIONS
from builder.index.facts import WheelFacts
from builder.index.indexes import Indexes, new_client
from builder.index.listing import IndexFile, parse_filename
from builder.inventory.builds import NO_CUDA, environment_cuda, major_of, tagged_cuda
from builder.inventory.model import Installed, Inventory, from_lock
from builder.spec.environment import parsed, tag_rank
from builder.spec.fields import ARCHES
from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.select import with_minor
from builder.spec.target import Target
from builder.tickets.collect_script import fingerprint, record_rows
from builder.tickets.paste.model import TITLES

P = TypeVar("P")
T = TypeVar("T")
NO_RELEASE = "0"
# Where the glibc is unknown, a wheel for any glibc may be the one.
_ANY_GLIBC = "2.99"
_RECORD = re.compile(r"[^/]*\.dist-info/RECORD")


@dataclass(frozen=True)
class WheelMatch:
    file: IndexFile
    cuda: str
    """The CUDA version that its index's address was filled in with."""
    doubt: str = ""
    """Why it may not be the very wheel that was installed."""


class WheelFinder:
    """Searches the project's indexes. One that fails goes into `failed_indexes` and is not asked again."""

    def __init__(self, spec: Spec, *, offline: bool = False) -> None:
        self.spec, self.offline = spec, offline
        self.client = new_client(spec, offline=offline)
        self.failed_indexes: dict[str, NetworkError] = {}
        self.indexes = cache(lambda target: Indexes(spec, target, client=self.client))

    def listing(self, index: str, name: str, target: Target) -> list[IndexFile]:
        return self._unless_failing(index, lambda: self.indexes(target).listing(index, name)) or []

    def first_listing(self, name: str, target: Target) -> list[IndexFile]:
        """Returns the package's files on the first index that may serve it."""
        return self.listing(self.indexes(target).names_for(name)[0], name, target)

    def facts(self, file: IndexFile) -> WheelFacts | None:
        return self._unless_failing(file.index, lambda: self.client.facts(file))

    def _unless_failing(self, index: str, ask: Callable[[], T]) -> T | None:
        """Returns `ask()`, or None if the index fails now or has failed before."""
        if index in self.failed_indexes:
            return None
        try:
            return ask()
        except NetworkError as error:
            if not self.offline:  # Offline, one uncached page says nothing about the next.
                self.failed_indexes.setdefault(index, error)
            return None

    def wheel(self, package: Installed, target: Target, files: str | None = None) -> WheelMatch | None:
        """Returns the published wheel that best matches `package`, or None.

        `files` is the fingerprint of the installed files, which tells builds of one version apart.
        """
        version = parsed(package.version)
        if version is None:
            return None
        # A report prints a local tag even for the main index's wheel, whose own version has none.
        if package.presumed and (same := self._untagged(package, version, target)):
            return WheelMatch(same, target.cuda)
        nearest = None
        for wheel in self._of_version(package, version, target):
            if package.sha256:
                is_it = self.client.identify(wheel.file)[0] == package.sha256
            else:
                is_it = self._fingerprint(wheel.file) == files if files else wheel.file.version == version
            if is_it:
                return wheel
            if wheel.file.version == version:
                nearest = nearest or replace(wheel, doubt="no published wheel has exactly its files")
        if nearest is None and (same := self._untagged(package, version, target)):
            doubt = f"{version} was not found, and this build is for the same CUDA"
            return WheelMatch(same, target.cuda, doubt)
        return nearest

    def _of_version(self, package: Installed, version: Version, target: Target) -> Iterator[WheelMatch]:
        """Yields the wheels of this version, best first. A later index is asked only if more are needed."""
        tagged = tagged_cuda(package.version)
        of_its_major = [cuda for cuda in self.spec.cuda if major_of(cuda) == package.cuda]
        for cuda in dict.fromkeys([tagged] if tagged and "." in tagged else [target.cuda, *of_its_major]):
            for_cuda = target.model_copy(update={"cuda": cuda})
            for index in self.indexes(target).names_for(package.name):
                listed = self.listing(index, package.name, for_cuda)
                same = [file for file in listed if version in (file.version, Version(file.version.public))]
                yield from (WheelMatch(file, cuda) for file in self.indexes(target).best_first(same))

    def _untagged(self, package: Installed, version: Version, target: Target) -> IndexFile | None:
        """Returns the first index's wheel without a local tag, if it requires the CUDA that the tag names."""
        cuda = tagged_cuda(package.version)
        listed = self.first_listing(package.name, target) if cuda else []
        same = [file for file in listed if file.version == Version(version.public)]
        for file in self.indexes(target).best_first(same):
            facts = self.facts(file)
            if facts and any(f"=={cuda}." in evidence.requirement for evidence in facts.cuda):
                return file
        return None

    def _fingerprint(self, file: IndexFile) -> str | None:
        read = partial(self.client.read_members, file, lambda name: bool(_RECORD.fullmatch(name)))
        record = b"".join((self._unless_failing(file.index, read) or {}).values())
        return fingerprint(record_rows(record.decode(errors="replace"))) if record else None

    @cached_property
    def _shipped(self) -> Mapping[tuple[str, Version], list[tuple[str, WheelFacts]]]:
        found: dict[tuple[str, Version], list[tuple[str, WheelFacts]]] = {}
        for facts in self.client.store.shipped():
            if (named := parse_filename(facts.filename)) and named[2]:
                found.setdefault(named[:2], []).append((named[2], facts))
        return found

    @cached_property
    def shipped_modules(self) -> dict[str, list[str]]:
        """The top-level modules of the shipped wheel facts, each with its packages, the shortest first."""
        found: dict[str, list[str]] = {}
        for (name, _), wheels in sorted(self._shipped.items(), key=lambda item: (len(item[0][0]), item[0])):
            for root in wheels[0][1].roots:
                found.setdefault(root.partition(".")[0], []).append(name)
        return found

    def shipped(self, package: Installed, target: Target) -> WheelFacts | None:
        """Returns the facts that ship with gpubake for this package's wheel on `target`, if there are any."""
        for tags, facts in self._shipped.get((package.name, parsed(package.version) or Version("0")), ()):
            if tag_rank(tags, target.machine, target.python, target.glibc) is not None:
                return facts
        return None

    def with_facts(self, inventory: Inventory, target: Target) -> Inventory:
        """Returns the inventory with unknown requirements and CUDA majors filled in from the wheels."""
        self._shipped  # noqa: B018  Read once, before the threads ask for it.
        packages = in_parallel(lambda each: self.described(each, target), inventory.packages.values())
        return replace(inventory, packages={package.name: package for package in packages})

    def described(self, package: Installed, target: Target) -> Installed:
        """Returns the package with its published wheel's requirements and CUDA major, if it has one."""
        if package.requires is not None:
            return package
        if known := self.client.store.get(package.sha256) if package.sha256 else None:
            return _with_facts(package, known, self.spec)
        # A package from a URL or a checkout may share nothing but its name with a published one.
        is_custom = bool(package.url or package.editable)
        if is_custom and not self.spec.component_of(package.name):
            return package
        facts, doubt = self.shipped(package, target), is_custom or package.name in self.spec.support.untagged
        if facts is None and (wheel := self.wheel(package, target)):
            facts, doubt = self.facts(wheel.file), doubt or bool(wheel.doubt)
        if facts is None:
            return package
        found = _with_facts(package, facts, self.spec)
        return replace(found, presumed=package.presumed or doubt, cuda=None if is_custom else found.cuda)


def locked_packages(lock: Lock, finder: WheelFinder) -> dict[str, Installed]:
    """Returns a lock's packages with their wheels' facts, which locking left in the cache."""
    packages = dict(from_lock(lock).packages)
    for name, package in packages.items():
        if facts := finder.client.store.get(package.sha256 or ""):
            packages[name] = _with_facts(package, facts, finder.spec)
    return packages


def _with_facts(package: Installed, facts: WheelFacts, spec: Spec) -> Installed:
    without = NO_CUDA if package.name in spec.needs_cuda and not facts.majors else None
    cuda = facts.majors[0] if len(facts.majors) == 1 else without
    own_runtime = any("libcudart" in each.library and each.file.endswith(each.library) for each in facts.cuda)
    return replace(package, requires=facts.requires, cuda=cuda, own_runtime=own_runtime)


def in_parallel(work: Callable[[P], T], packages: Iterable[P]) -> list[T]:
    pool = ThreadPoolExecutor(CONNECTIONS)
    try:
        return list(pool.map(work, packages))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def stated_or_default_target(inventory: Inventory, spec: Spec) -> Target:
    """Returns a target with what the inventory states, and the stack's defaults for the rest."""
    return Target(
        stack=spec.stack.name,
        release=RuleContext(inventory, spec, None).release or NO_RELEASE,
        arch=inventory.arch or ARCHES[0],
        cuda=with_minor(spec, environment_cuda(inventory, spec) or spec.stack.cuda),
        python=inventory.python or spec.bases[spec.stack.base].python,
        glibc=inventory.glibc or _ANY_GLIBC,
    )


def infer_target(inventory: Inventory, finder: WheelFinder) -> tuple[Target, list[str]]:
    """Returns the target whose CPU and Python have a wheel for the most listed versions, and its guesses."""
    spec = finder.spec
    default = stated_or_default_target(inventory, spec)
    pythons = [default.python, *([] if inventory.python else spec.support.pythons)]
    options = [
        default.model_copy(update={"arch": arch, "python": python})
        for arch in ([inventory.arch] if inventory.arch else ARCHES)
        for python in dict.fromkeys(pythons)
    ]
    if len(options) == 1:
        return default, []

    def wheels(package: Installed) -> list[IndexFile]:
        version = parsed(package.version)
        shipped = finder.shipped(package, default)
        tells_nothing = shipped and shipped.filename.endswith("-any.whl")
        if version is None or package.url or package.editable or tells_nothing:
            return []
        return [file for file in finder.first_listing(package.name, default) if file.version == version]

    packages = list(inventory.packages.values())
    offered = list(zip(packages, in_parallel(wheels, packages), strict=True))

    def score(target: Target) -> int:
        fitting = finder.indexes(target).best_first
        return sum(bool(fitting(files) or finder.shipped(package, target)) for package, files in offered)

    scores = {each: score(each) for each in options}
    best = max(options, key=scores.__getitem__)
    tied = [each for each in options if scores[each] == scores[best]]

    def guess(fact: str) -> str:
        others = ", ".join(sorted({getattr(each, fact) for each in tied} - {getattr(best, fact)}))
        why = f"{others} would fit as well" if others else "the listed versions' wheels fit it best"
        return f"{TITLES[fact]} is {getattr(best, fact)}: it is not stated, and {why}"

    return best, [guess(fact) for fact in ("arch", "python") if not getattr(inventory, fact)]
