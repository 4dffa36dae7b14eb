"""Finds the distributions of a package, best first, and says why one cannot be used."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby

from packaging.requirements import Requirement
from packaging.version import Version

from builder.cache import OncePerKey
from builder.errors import BadInput, NetworkError
from builder.index.facts import WheelFacts
from builder.index.indexes import Indexes
from builder.index.listing import IndexFile, local_file
from builder.index.prefetch import SharedIterator
from builder.resolve.policy import Edge, Policy, Rejection
from builder.resolve.request import Request
from builder.resolve.sources.tree import SourceTree, TreeRecipe, recipe_for
from builder.spec.environment import allows_python
from builder.spec.fields import name_of
from builder.spec.lock import LockedFile
from builder.spec.rules import Rule, SourceBuild
from builder.spec.stack import GIT, SUPPLIED
from builder.spec.versions import parsed


@dataclass(frozen=True, eq=False)
class Distribution:
    """A wheel, a source tree, or an sdist or git commit that a rule says how to build."""

    name: str
    version: Version
    file: IndexFile | None
    rule: Rule | None = None
    tree: SourceTree | None = None
    recipe: TreeRecipe | None = None

    @property
    def source(self) -> SourceBuild | None:
        return self.recipe.build if self.recipe else self.rule.build if self.rule else None

    @property
    def wheel_index(self) -> str | None:
        return self.file.index if self.file and not self.source else None

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


def supplied_files(request: Request) -> dict[str, list[IndexFile]]:
    """Returns the wheels of --wheel, by package name."""
    found = defaultdict(list)
    for path in request.wheels:
        file = local_file(SUPPLIED, path)
        if file is None or file.tags is None:
            raise BadInput(f"{path} is not named as a wheel is: NAME-VERSION-PYTHON-ABI-PLATFORM.whl")
        found[file.name].append(file)
    return dict(found)


def _git_distributions(name: str, build_rules: list[Rule]) -> Iterator[Distribution]:
    for rule in build_rules:
        if rule.build and rule.build.git:
            exact = next(iter(Requirement(rule.build.package).specifier)).version
            yield Distribution(name, Version(exact), None, rule)


class Finder:
    def __init__(self, policy: Policy, indexes: Indexes, request: Request) -> None:
        self.policy = policy
        self.indexes = indexes
        self.request = request
        self.supplied = supplied_files(request)
        self.unreachable: dict[tuple[str, str], NetworkError] = {}
        self.left_out: set[str] = set()
        self.pinned_exactly: set[tuple[str, Version]] = set()
        """A yanked file may be taken once something asks for its very version."""
        self.trees = {tree.name: tree for tree in request.sources}
        if both := sorted(self.trees.keys() & self.supplied.keys()):
            raise BadInput(f"{both[0]} is given with both --wheel and --source")
        self._supplied_groups = {policy.group(name) for name in (*self.supplied, *self.trees)}
        found = policy.as_found
        self._hashes = request.prefer_hashes | set(found.hashes.values() if found else ())
        self._hashes |= {each for rule in policy.rules for listed in rule.hashes.values() for each in listed}
        self._as_of = request.as_of or (found.as_of if found else None)
        self._prefer = {name: parsed(text) for name, text in request.prefer.items()}
        self._cuda_tag = policy.target.cuda_tag
        self._memo = OncePerKey()

    def index_names(self, name: str) -> list[str]:
        """Returns the indexes to ask, in order. A supplied wheel or tree rules them out, for variants too."""
        if self.policy.group(name) in self._supplied_groups:
            return [SUPPLIED]
        from_git = any(
            r.build and r.build.git and name_of(r.build.package) == name
            for r in self.policy.rules_about(name)
        )
        return [GIT] if from_git else self.indexes.names_for(name)

    def distributions(self, name: str) -> Iterator[Distribution]:
        """Yields the distributions of each index in turn. A fallback is asked only when it is reached."""
        for source in self.index_names(name):
            yield from self.from_index(source, name)

    def from_index(self, source: str, name: str) -> Iterable[Distribution]:
        """Returns one index's distributions, best first. Old releases are decoded only when reached."""
        return self._memo.get(
            (source, name), lambda: SharedIterator(self._by_preference(name, self._batches(source, name)))
        )

    def listing(self, source: str, name: str) -> list[IndexFile]:
        """Returns every file of the package on one index, whatever its platform."""
        return list(chain.from_iterable(self._releases(source, name, any_platform=True)))

    def _releases(self, source: str, name: str, *, any_platform: bool) -> Iterable[list[IndexFile]]:
        if source in (SUPPLIED, GIT):
            return [self.supplied.get(name, [])]
        try:
            return self.indexes.releases(source, name, any_platform=any_platform)
        except NetworkError as error:
            if source == self.index_names(name)[0]:
                raise
            self.unreachable[source, name] = error
            return []

    def preference(self, dist: Distribution) -> tuple[object, ...]:
        """Returns a sort key, higher being better. A pre-release ranks below every final release."""
        version = dist.version
        return (
            version == self._prefer.get(dist.name),
            not (dist.file and dist.file.yanked),
            not version.is_prerelease or bool(dist.file and dist.file.index == SUPPLIED),
            Version(version.public) if version.local else version,
            bool(self._hashes and dist.file and dist.file.entry.hashes.sha256 in self._hashes),
            self._cuda_tag in (version.local or ""),
            version,
        )

    def _by_preference(self, name: str, batches: Iterable[Iterable[Distribution]]) -> Iterator[Distribution]:
        """Sorts lazily: only the preferred version can beat a newer one that is final and not yanked."""
        preferred = self._prefer.get(name)
        reached = preferred is None
        good: list[Distribution] = []
        last_resorts: list[Distribution] = []
        for batch in batches:
            for dist in batch:
                is_preferred, unyanked, final, *_ = self.preference(dist)
                (good if is_preferred or (unyanked and final) else last_resorts).append(dist)
                reached |= preferred is not None and dist.version <= preferred
            if reached:
                yield from sorted(good, key=self.preference, reverse=True)
                good.clear()
        yield from sorted(good + last_resorts, key=self.preference, reverse=True)

    def _batches(self, source: str, name: str) -> Iterable[Iterable[Distribution]]:
        """Returns the distributions grouped by public version, newest first."""
        build_rules = [rule for rule in self.policy.rules_about(name) if rule.build and source != SUPPLIED]
        if tree := self.trees.get(name):
            recipe = recipe_for(self.policy.spec, self.policy.target, tree)
            return [[Distribution(name, tree.version, None, tree=tree, recipe=recipe)]]
        if source == GIT:
            return [list(_git_distributions(name, build_rules))]
        releases = self._releases(source, name, any_platform=bool(build_rules))
        return (self._of_release(listed, name, build_rules) for listed in releases)

    def _of_release(
        self, listed: list[IndexFile], name: str, build_rules: list[Rule]
    ) -> Iterator[Distribution]:
        fitting = self.indexes.best_first(listed)
        for version, files in groupby(fitting, lambda file: file.version):
            if not (build_rules and self.policy.source_build(name, version)):
                yield from (Distribution(name, version, file) for file in self._distinct(list(files)))
        for file in listed if build_rules else ():
            if not file.tags and (build_rule := self.policy.source_build(name, file.version)):
                yield Distribution(name, file.version, file, build_rule)

    def _distinct(self, files: list[IndexFile]) -> list[IndexFile]:
        """Returns one version's wheels, less those for older glibcs that no lock or date prefers."""
        if len(files) == 1 or files[0].index == SUPPLIED or self._as_of:
            return files
        return [f for f in files if f.tags == files[0].tags or f.sha256 in self._hashes or files[0].yanked]

    def facts(self, dist: Distribution) -> WheelFacts | None:
        return self.indexes.facts(dist.file) if dist.file and not dist.source else None

    def edges(self, dist: Distribution, extra: str) -> list[Edge]:
        """Returns a distribution's dependencies or, with an extra, those that the extra adds."""
        return self._memo.get((dist, extra), lambda: self._edges(dist, extra))

    def _edges(self, dist: Distribution, extra: str) -> list[Edge]:
        declared = self.facts(dist) or dist.tree or dist.source
        requires = declared.requires if declared else ()
        edges = self.policy.edges(dist.name, dist.version, requires, extra)
        if self.policy.as_found:
            # A copy of an environment leaves out what no index has, and warns of it.
            return [edge if self._obtainable(edge) else replace(edge, dropped=True) for edge in edges]
        return edges

    def _obtainable(self, edge: Edge) -> bool:
        found = any(
            edge.specifier.contains(each.version, prereleases=True) for each in self.distributions(edge.name)
        )
        if not found:
            self.left_out.add(str(edge))
        return found

    def quick_rejection(self, dist: Distribution) -> Rejection | None:
        """Returns the reason against a distribution that shows without opening its file, or None."""
        if rejection := self.policy.version_rejection(dist.name, dist.version):
            return rejection
        file = dist.file
        if file is None or file.index == SUPPLIED:
            return None
        if self._as_of and dist.name not in self.policy.copied_pins:
            if file.uploaded is None and not self.policy.as_found:
                return Rejection(f"the index {file.index} gives no upload dates", way_out="drop --as-of")
            if file.uploaded and file.uploaded > self._as_of:
                return Rejection(f"uploaded after {self._as_of:%Y-%m-%d}", way_out="pass a later --as-of")
        kept = file.sha256 in self._hashes or (dist.name, dist.version) in self.pinned_exactly
        if file.yanked and not kept:
            return Rejection("yanked", way_out=f"ask for it exactly, with --require '{dist.name}==VERSION'")
        return None

    def rejection(self, dist: Distribution) -> Rejection | None:
        """Returns the reason why a distribution cannot be used, or None. It may open the wheel."""
        return self.quick_rejection(dist) or self._memo.get(dist, lambda: self._inspect(dist))

    def _inspect(self, dist: Distribution) -> Rejection | None:
        facts = self.facts(dist)
        declared = facts or dist.tree
        if declared is None:
            return None
        if not allows_python(declared.requires_python, self.policy.target.python):
            return Rejection(
                f"it requires Python {declared.requires_python}", way_out="pass another --python"
            )
        wanted = self.policy.as_found and self.policy.as_found.hashes.get(dist.name)
        if facts and wanted and wanted != facts.sha256:
            return Rejection(f"its sha256 is not the one under [stack.as-found], {wanted}")
        for rule in self.policy.rules_about(dist.name) if not self.policy.as_found else ():
            if facts and facts.sha256 not in rule.hashes.get(dist.name, [facts.sha256]):
                return Rejection(f"its sha256 is not among those of rule {rule.id}", rule)
        try:
            self.edges(dist, "")
        except ValueError as error:
            return Rejection(str(error))
        return self.policy.cuda_rejection(dist.name, facts) if facts else None

    def locked(self, dist: Distribution) -> LockedFile:
        """Returns the distribution's entry for a lock."""
        if dist.tree:
            return dist.tree.file
        if dist.file:
            index, filename = dist.file.index, dist.file.filename
            sha256, size = self.indexes.client.identify(dist.file)
        else:
            assert dist.source
            index, filename, size = GIT, f"{dist.name}-{dist.source.commit}", 0
            sha256 = hashlib.sha256(f"{dist.source.git}@{dist.source.commit}".encode()).hexdigest()
        return LockedFile(
            name=dist.name,
            version=str(dist.version),
            index=index,
            filename=filename,
            sha256=sha256,
            size=size,
        )
