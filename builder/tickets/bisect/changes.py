"""What differs between two images, in packages and outside them, and which changes only move together."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from builder.checks.rules.context import RuleContext
from builder.checks.rules.requirements import Dependency, edges, is_met
from builder.inventory.builds import base_name
from builder.inventory.diff import Change, compare, value_changes
from builder.inventory.model import Inventory
from builder.inventory.python import Distribution
from builder.inventory.subject import ImageOrFolder
from builder.spec.environment import parsed
from builder.spec.model import Spec
from builder.tickets.environment import OpenedEnvironment

# Installers write these, so they differ between two installs of one wheel.
_WRITTEN_BY_INSTALLER = re.compile(
    r"\.dist-info/(RECORD|INSTALLER|REQUESTED|direct_url\.json|uv_\w+\.json)$|^(?!.*-packages/).*/bin/[^/]+$"
)
_NEVER_A_CAUSE = re.compile(r"^/(var|tmp|run|dev|proc|sys|etc/gpubake)/|/(__pycache__|\.git|\.cache)/")
Tie = tuple[str, str]
"""The first package cannot change unless the second does."""


@dataclass(frozen=True)
class PackageChange:
    change: Change
    files: Mapping[str, str | None]
    """For each path in GOOD that it changes, the path in BAD to copy there, or None to remove it."""
    size: int
    """The bytes to copy."""


@dataclass(frozen=True, kw_only=True)
class Outside:
    """The differences that no change of packages carries over."""

    platform: tuple[Change, ...] = ()
    environment: tuple[Change, ...] = ()
    debian: tuple[Change, ...] = ()
    files: tuple[str, ...] = ()

    @property
    def sections(self) -> Mapping[str, tuple[Change, ...]]:
        titled = {"Platform": self.platform, "Environment": self.environment, "Debian packages": self.debian}
        return {title: changes for title, changes in titled.items() if changes}


class ImagePair:
    """Compares packages by their bytes, so a rebuilt, patched or editable one is a change like any other."""

    def __init__(self, good: ImageOrFolder, bad: ImageOrFolder, spec: Spec) -> None:
        self.good, self.bad, self._spec = good, bad, spec

    @cached_property
    def _by_version(self) -> dict[str, Change]:
        difference = compare(self.good.inventory, self.bad.inventory, self._spec)
        return {change.name: change for change in (*difference.gpu_stack, *difference.packages)}

    @property
    def obstacle(self) -> str | None:
        """Why BAD's packages cannot be put into GOOD, if they cannot."""
        old, new = self.good.environment, self.bad.environment
        if new.sites and not old.sites:
            return "GOOD has no Python packages, so there is no folder to move BAD's into"
        if old.python and new.python and old.python != new.python:
            return f"GOOD has Python {old.python} and BAD has {new.python}, so packages cannot move across"
        return None

    @cached_property
    def changes(self) -> dict[str, PackageChange]:
        """The changed packages by name. One without a RECORD, as apt installs them, cannot be moved."""
        listed = self._by_version
        files = {name: self._differing(name) for name in sorted({*self._old_paths, *self._new_paths})}
        bumped = {name: listed[name] for name in files if name in listed and files[name]}
        explained = {path for name in bumped for path in files[name]}
        found = {}
        for name, paths in files.items():
            change = bumped.get(name)
            own = (path for path in paths if path not in explained and not _WRITTEN_BY_INSTALLER.search(path))
            if name not in listed and any(own):
                version = self.bad.distributions[name].version
                change = Change(name, version, version, "rebuilt")
            if change:
                sources = (self.bad.tree.find(source, follow=False) for source in paths.values() if source)
                found[name] = PackageChange(change, paths, sum(each[1].size for each in sources if each))
        return found

    @property
    def versions_differ(self) -> bool:
        return bool(self._by_version)

    def outside(self) -> Outside:
        good, bad = self.good, self.bad
        debian = tuple(value_changes(sorted({*good.debian, *bad.debian}), good.debian, bad.debian))
        upgraded = {change.name for change in debian}
        packaged = {*self._sources, *self._sources.values()}.union(*self._old_paths.values())
        files = (
            path
            for path in sorted({path for side in (good, bad) for path in _files_below(side, "/")} - packaged)
            if good.content(path) != bad.content(path)
            and not _NEVER_A_CAUSE.search(path)
            and upgraded.isdisjoint((good.owner(path), bad.owner(path)))
        )
        old, new = (OpenedEnvironment(subject=side).inventory for side in (good, bad))
        shown = compare(old, new, self._spec)
        return Outside(
            platform=shown.platform, environment=shown.environment, debian=debian, files=tuple(files)
        )

    def _differing(self, name: str) -> dict[str, str | None]:
        paths = sorted({*self._old_paths.get(name, ()), *self._new_paths.get(name, ())})
        sources = {path: self._sources.get(path) for path in paths}
        return {p: s for p, s in sources.items() if self.good.content(p) != (s and self.bad.content(s))}

    @cached_property
    def _old_paths(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for distribution, path, _ in _package_files(self.good):
            found.setdefault(distribution.name, set()).add(path)
        return found

    @cached_property
    def _new_paths(self) -> dict[str, dict[str, str]]:
        """For each of BAD's packages, the path in GOOD of each of its files, and the file's real path."""
        sites = self.good.environment.sites
        usual = Counter(each.site for each in self.good.environment.distributions if each.record)
        fallback = max(sites, key=usual.__getitem__, default="")
        found: dict[str, dict[str, str]] = {}
        for distribution, path, spelling in _package_files(self.bad):
            site = distribution.site if distribution.site in sites else fallback
            if real := self.bad.tree.find(path, follow=False):
                found.setdefault(distribution.name, {})[_join(site, spelling)] = real[0]
        return found

    @cached_property
    def _sources(self) -> dict[str, str]:
        return {path: source for paths in self._new_paths.values() for path, source in paths.items()}


def _package_files(subject: ImageOrFolder) -> Iterator[tuple[Distribution, str, str]]:
    """Yields each file of each package but its bytecode: by absolute path, and as a RECORD would spell it.

    Besides what RECORD lists, these are an editable install's source, and links to the package's files.
    """
    for distribution in subject.environment.distributions:
        source = ((path, path) for path in _files_below(subject, distribution.checkout))
        for path, spelling in (*distribution.paths(), *source):
            if "/__pycache__/" not in path and "/.git/" not in path:
                yield distribution, path, spelling
    for site in subject.environment.sites:
        for path, node in subject.tree.walk(site):
            if (
                node.kind == "link"
                and path not in subject.claims
                and (owner := subject.distribution_of(path))
            ):
                yield owner, path, posixpath.relpath(path, owner.site)


def _files_below(subject: ImageOrFolder, folder: str | None) -> Iterator[str]:
    return (path for path, node in (subject.tree.walk(folder) if folder else ()) if node.kind != "folder")


def _join(site: str, spelling: str) -> str:
    return posixpath.normpath(posixpath.join(site, spelling))


@dataclass(frozen=True)
class Group:
    """Changes that only move together."""

    changes: tuple[PackageChange, ...]
    """A package that requires others of the group comes before them."""
    needs: frozenset[int]
    """The numbers of the groups that must move whenever this one does."""


def group_changes(
    changes: Mapping[str, PackageChange], good: Inventory, bad: Inventory, spec: Spec, *, split: bool = False
) -> list[Group]:
    """Returns the groups, each after those that it needs, and otherwise the largest first.

    With `split`, only shared files tie packages together. Requirements and rules do not.
    """
    old, new = (edges(RuleContext(inventory, spec, None)) for inventory in (good, bad))
    ties = list(_all_ways(_sharing_files(changes)))
    if not split:
        ties += [*_required(old, new, good, bad), *_all_ways(_one_version_or_variant(changes, spec))]
    reach = _reach(changes, ties)
    members: dict[frozenset[str], list[str]] = defaultdict(list)
    for name in changes:
        members[reach[name]].append(name)

    def place(reached: frozenset[str]) -> tuple[int, int]:
        # Early groups are copied once, and then stay in the layers that later steps share.
        return len(reached) - len(members[reached]), -sum(changes[name].size for name in members[reached])

    order = sorted(members, key=place)
    number = {name: position for position, reached in enumerate(order) for name in members[reached]}
    groups = []
    for position, reached in enumerate(order):
        names = members[reached]
        required = {edge.name for edge in new if edge.dependent.name in names}
        names.sort(key=lambda name: (name not in bad.packages, name not in good.packages, name in required))
        needs = frozenset(number[name] for name in reached) - {position}
        groups.append(Group(tuple(changes[name] for name in names), needs))
    return groups


def _required(old: list[Dependency], new: list[Dependency], good: Inventory, bad: Inventory) -> Iterator[Tie]:
    """Yields the ties that keep every requirement met. One that BAD itself breaks may be the fault."""
    broken = {(edge.dependent.name, edge.name) for edge in new if not _met(edge, bad)}
    for edge in new:
        if _met(edge, bad) and not _met(edge, good):
            yield edge.dependent.name, edge.name
    for edge in old:
        if _met(edge, good) and not _met(edge, bad) and (edge.dependent.name, edge.name) not in broken:
            yield edge.name, edge.dependent.name


def _met(edge: Dependency, inventory: Inventory) -> bool:
    package = inventory.packages.get(edge.name)
    version = parsed(package.version) if package else None
    return is_met(edge, version) if version else package is not None


def _sharing_files(changes: Mapping[str, PackageChange]) -> Iterable[list[str]]:
    owners = defaultdict(list)
    for name, change in changes.items():
        for path in change.files:
            owners[path].append(name)
    return owners.values()


def _one_version_or_variant(changes: Mapping[str, PackageChange], spec: Spec) -> Iterator[list[str]]:
    """Yields the packages of each `together` rule, and each package with the variant that replaces it."""
    for rule in spec.rules:
        named = [changes[name].change for name in rule.together if name in changes]
        if len({each.after.partition("+")[0] for each in named if each.after}) == 1:
            yield [each.name for each in named]
    variants = defaultdict(list)
    for name, each in changes.items():
        if each.change.kind in ("added", "removed"):
            variants[spec.groups.get(name) or base_name(name)].append(name)
    yield from variants.values()


def _all_ways(sets: Iterable[list[str]]) -> Iterator[Tie]:
    for names in sets:
        for other in names[1:]:
            yield from ((names[0], other), (other, names[0]))


def _reach(names: Iterable[str], ties: Iterable[Tie]) -> dict[str, frozenset[str]]:
    """Returns, for each of these packages, itself and all that its ties lead to."""
    direct: dict[str, set[str]] = {name: set() for name in names}
    for first, second in ties:
        if first in direct and second in direct:
            direct[first].add(second)
    reach = {}
    for name in direct:
        seen, pending = {name}, [name]
        while pending:
            further = direct[pending.pop()] - seen
            seen |= further
            pending += further
        reach[name] = frozenset(seen)
    return reach
