"""What differs between two images, in packages and outside them, and which changes only move together."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, product

from builder.checks.rules.context import RuleContext
from builder.checks.rules.requirements import Dependency, edges, is_met
from builder.inventory.builds import base_name
from builder.inventory.diff import Change, compare, value_changes
from builder.inventory.model import Inventory
from builder.inventory.opening import inventory_of
from builder.inventory.python import Distribution
from builder.inventory.subject import ImageOrFolder
from builder.spec.environment import parsed
from builder.spec.model import Spec

# Installers write these, so they differ between two installs of one wheel.
_WRITTEN_BY_INSTALLER = re.compile(
    r"\.dist-info/(RECORD|INSTALLER|REQUESTED|direct_url\.json|uv_\w+\.json)$|^(?!.*-packages/).*/bin/[^/]+$"
)
_NEVER_A_CAUSE = re.compile(r"^/(var|tmp|run|dev|proc|sys|etc/gpubake)/|/(__pycache__|\.git|\.cache)/")
Tie = tuple[str, str]
"""The first package cannot change unless the second does."""
Moves = Mapping[str, str | None]
"""For each path in GOOD, the path in BAD to copy there, or None to remove it."""


@dataclass(frozen=True)
class Outside:
    """The differences that no change of packages carries over."""

    platform: tuple[Change, ...] = ()
    environment: tuple[Change, ...] = ()
    debian: tuple[Change, ...] = ()
    files: tuple[str, ...] = ()


class ImagePair:
    """Compares packages by their bytes, so a rebuilt, patched or editable one is a change like any other."""

    def __init__(self, good: ImageOrFolder, bad: ImageOrFolder, spec: Spec) -> None:
        self.good, self.bad, self.spec = good, bad, spec
        difference = compare(good.inventory, bad.inventory, spec)
        self._by_version = {change.name: change for change in (*difference.gpu_stack, *difference.packages)}
        self.versions_differ = bool(self._by_version)
        self._paths: dict[str, set[str]] = defaultdict(set)
        """For each package, the paths in GOOD that it has at either end."""
        self._sources: dict[str, str] = {}
        """For such a path, the real path of the file in BAD."""
        for distribution, path, _ in _package_files(good):
            self._paths[distribution.name].add(path)
        sites = good.environment.sites
        usual = Counter(each.site for each in good.environment.distributions if each.record)
        fallback = max(sites, key=usual.__getitem__, default="")
        for distribution, path, spelling in _package_files(bad):
            if real := bad.tree.find(path, follow=False):
                site = distribution.site if distribution.site in sites else fallback
                place = posixpath.normpath(posixpath.join(site, spelling))
                self._paths[distribution.name].add(place)
                self._sources[place] = real[0]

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
    def moves(self) -> dict[str, Moves]:
        """For each package, its files that differ."""

        def differing(paths: set[str]) -> Moves:
            pairs = ((path, self._sources.get(path)) for path in sorted(paths))
            return {
                old: new for old, new in pairs if self.good.content(old) != (new and self.bad.content(new))
            }

        return {name: differing(paths) for name, paths in sorted(self._paths.items())}

    @cached_property
    def changes(self) -> dict[str, Change]:
        """The changed packages by name. One without a RECORD, as apt installs them, cannot be moved."""
        explained = {path for name in self._by_version for path in self.moves.get(name, ())}
        found = {}
        for name, paths in self.moves.items():
            if paths and name in self._by_version:
                found[name] = self._by_version[name]
            elif any(path not in explained and not _WRITTEN_BY_INSTALLER.search(path) for path in paths):
                version = self.bad.distributions[name].version
                found[name] = Change(name, version, version, "rebuilt")
        return found

    def size(self, names: Iterable[str]) -> int:
        """Returns the bytes to copy for these packages."""
        sources = (source for name in names for source in self.moves[name].values() if source)
        return sum(found[1].size for each in sources if (found := self.bad.tree.find(each, follow=False)))

    def outside(self) -> Outside:
        good, bad = self.good, self.bad
        debian = tuple(value_changes(sorted({*good.debian, *bad.debian}), good.debian, bad.debian))
        upgraded = {change.name for change in debian}
        packaged = {*self._sources.values()}.union(*self._paths.values())
        files = (
            path
            for path in sorted({path for side in (good, bad) for path in _files_below(side, "/")} - packaged)
            if good.content(path) != bad.content(path)
            and not _NEVER_A_CAUSE.search(path)
            and upgraded.isdisjoint((good.owner(path), bad.owner(path)))
        )
        shown = compare(inventory_of(good), inventory_of(bad), self.spec)
        return Outside(shown.platform, shown.environment, debian, tuple(files))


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
        links = (path for path, node in subject.tree.walk(site) if node.kind == "link")
        for path in links:
            if path not in subject.claims and (owner := subject.distribution_of(path)):
                yield owner, path, posixpath.relpath(path, owner.site)


def _files_below(subject: ImageOrFolder, folder: str | None) -> Iterator[str]:
    return (path for path, node in (subject.tree.walk(folder) if folder else ()) if node.kind != "folder")


@dataclass(frozen=True)
class Group:
    """Changes that only move together."""

    changes: list[Change]
    """A package that requires others of the group comes before them."""
    needs: frozenset[int]
    """The numbers of the groups that must move whenever this one does."""
    moves: Moves
    size: int


def group_changes(pair: ImagePair, *, split: bool) -> list[Group]:
    """Returns the groups, each after those that it needs, and otherwise the largest first.

    With `split`, only shared files tie packages together. Requirements and rules do not.
    """
    changes, good, bad = pair.changes, pair.good.inventory, pair.bad.inventory
    old, new = (edges(RuleContext(inventory, pair.spec, None)) for inventory in (good, bad))
    together = [*_sharing_files(pair), *([] if split else _one_version_or_variant(changes, pair.spec))]
    ties = [tie for names in together for tie in permutations(names, 2)]
    ties += [] if split else _required(old, new, good, bad)
    members: dict[frozenset[str], list[str]] = defaultdict(list)
    for name, reach in _reach(changes, ties).items():
        members[frozenset(reach)].append(name)
    sizes = {reached: pair.size(names) for reached, names in members.items()}
    # Early groups are copied once, and then stay in the layers that later steps share.
    order = sorted(members, key=lambda reached: (len(reached) - len(members[reached]), -sizes[reached]))
    groups = []
    for reached in order:
        names = members[reached]
        required = {edge.name for edge in new if edge.dependent.name in names}
        names.sort(key=lambda name: (name not in bad.packages, name not in good.packages, name in required))
        needs = frozenset(number for number, other in enumerate(order) if other < reached)
        moves = {path: source for name in names for path, source in pair.moves[name].items()}
        groups.append(Group([changes[name] for name in names], needs, moves, sizes[reached]))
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


def _sharing_files(pair: ImagePair) -> Iterable[list[str]]:
    owners = defaultdict(list)
    for name in pair.changes:
        for path in pair.moves[name]:
            owners[path].append(name)
    return owners.values()


def _one_version_or_variant(changes: Mapping[str, Change], spec: Spec) -> Iterator[list[str]]:
    """Yields the packages of each `together` rule, and each package with the variant that replaces it."""
    for rule in spec.rules:
        named = [changes[name] for name in rule.together if name in changes]
        if len({each.after.partition("+")[0] for each in named if each.after}) == 1:
            yield [each.name for each in named]
    variants = defaultdict(list)
    for name, each in changes.items():
        if each.kind in ("added", "removed"):
            variants[spec.groups.get(name) or base_name(name)].append(name)
    yield from variants.values()


def _reach(names: Iterable[str], ties: Iterable[Tie]) -> dict[str, set[str]]:
    """Returns, for each of these packages, itself and all that its ties lead to (Warshall's algorithm)."""
    reach = {name: {name} for name in names}
    for first, second in ties:
        if first in reach and second in reach:
            reach[first].add(second)
    for middle, reached in product(reach, reach.values()):
        if middle in reached:
            reached |= reach[middle]
    return reach
