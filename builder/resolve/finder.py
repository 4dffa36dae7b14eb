"""Finds the distributions of a package, best first, and says why one cannot be used."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain, groupby

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from builder.cache import OncePerKey
from builder.errors import BadInput, NetworkError
from builder.index.facts import WheelFacts
from builder.index.indexes import Indexes
from builder.index.listing import IndexFile
from builder.index.prefetch import SharedIterator
from builder.resolve.policy import Edge, Policy, Rejection
from builder.resolve.request import Request
from builder.resolve.sources.metadata import Declared
from builder.resolve.sources.reader import SourceReader, commit_file
from builder.resolve.sources.tree import SourceTree
from builder.spec.direct import Direct
from builder.spec.environment import allows_python, parsed
from builder.spec.fields import covers, name_of
from builder.spec.lock import LockedFile
from builder.spec.rules import Rule, SourceBuild
from builder.spec.stack import DIRECT, GIT, MAIN_INDEX, NO_INDEX, SUPPLIED


@dataclass(frozen=True, eq=False)
class Distribution:
    """An index's wheel or sdist, or a source that comes from no index."""

    name: str
    version: Version
    file: IndexFile | None
    rule: Rule | None = None
    """The `build` rule that asks for it."""
    tree: SourceTree | None = None

    @property
    def wheel(self) -> IndexFile | None:
        return self.file if self.file and self.file.tags else None

    @property
    def is_unasked_sdist(self) -> bool:
        return not (self.wheel or self.rule or self.tree)

    @property
    def is_unversioned(self) -> bool:
        return bool((tree := self.tree) and tree.file.url and not (tree.declared.version or tree.git_version))

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


class Finder:
    def __init__(
        self, policy: Policy, indexes: Indexes, request: Request, reader: SourceReader | None = None
    ) -> None:
        self.policy, self.indexes, self.request = policy, indexes, request
        self.reader = reader or SourceReader(indexes, request.kept)
        self.unreachable: dict[tuple[str, str], NetworkError] = {}
        self.left_out: set[str] = set()
        self.pinned_exactly: set[tuple[str, Version]] = set()
        """A yanked file may be taken once something asks for its very version."""
        self.ranges: dict[str, set[SpecifierSet]] = defaultdict(set)
        """All that was asked of each package. An older sdist may be taken once a range leaves no wheel."""
        self._held_back = False
        self.other_cuda: dict[Distribution, Rejection] = {}
        self.discovered: dict[str, str] = {}
        """The URLs that sources give for their own dependencies. The search must start again with them."""
        found = policy.as_found
        self._hashes = request.prefer_hashes | policy.hashes
        self._as_of = request.as_of or (found.as_of if found else policy.spec.stack.as_of)
        self._prefer = {name: parsed(text) for name, text in request.prefer.items()}
        self._cuda_tag = policy.target.cuda_tag
        self._memo = OncePerKey()

    @property
    def admissions(self) -> int:
        """A number that grows whenever a file that was passed over may have become usable."""
        return len(self.pinned_exactly) + self._held_back * sum(map(len, tuple(self.ranges.values())))

    def index_names(self, name: str) -> list[str]:
        """Returns the indexes to ask, in order. A supplied wheel or tree rules them out, for variants too."""
        if self.policy.group(name) in self.policy.supplied_groups:
            return [SUPPLIED]
        if any(build.git for _, build in self.policy.builds(name)):
            return [GIT]
        return [DIRECT] if name in self.policy.direct else self.indexes.names_for(name)

    def distributions(self, name: str) -> Iterator[Distribution]:
        """Yields the distributions of each index in turn. A fallback is asked only when it is reached."""
        declared, sources, sdists = self.policy.spec.indexes, self.index_names(name), []
        prefers_wheels = any(fnmatchcase(name, glob) for r in self.policy.rules for glob in r.prefer_wheels)
        sdists_last = prefers_wheels or any(declared[s].fallback for s in sources if s in declared)
        for dist in self._from_indexes(sources, name):
            if sdists_last and dist.is_unasked_sdist:
                sdists.append(dist)
            else:
                yield dist
        yield from sdists

    def _from_indexes(self, sources: list[str], name: str) -> Iterator[Distribution]:
        for position, source in enumerate(sources):
            index, found = self.policy.spec.indexes.get(source), self.from_index(source, name)
            if index and index.strategy == "unsafe-best-match":
                rest = self._from_indexes(sources[position + 1 :], name)
                yield from heapq.merge(found, rest, key=self.preference, reverse=True)
                return
            yield from found
            if index and index.strategy == "first-index" and self.listing(source, name):
                return

    def from_index(self, source: str, name: str) -> Iterable[Distribution]:
        """Returns one index's distributions, best first. Old releases are decoded only when reached."""
        return self._memo.get(
            (source, name), lambda: SharedIterator(self._by_preference(name, self._batches(source, name)))
        )

    def listing(self, source: str, name: str) -> list[IndexFile]:
        """Returns every file of the package on one index, whatever its platform."""
        return list(chain.from_iterable(self._releases(source, name, any_platform=True)))

    def _releases(self, source: str, name: str, *, any_platform: bool) -> Iterable[list[IndexFile]]:
        if source == DIRECT:
            found = self.reader.direct(name, self.policy.direct[name])
            return [[found] if isinstance(found, IndexFile) else []]
        if source in NO_INDEX:
            return [self.policy.wheels.get(name, [])]
        try:
            return self.indexes.releases(source, name, any_platform=any_platform)
        except NetworkError as error:
            if source == MAIN_INDEX or not self.policy.spec.indexes[source].fallback:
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
        good, last_resorts, reached = list[Distribution](), list[Distribution](), preferred is None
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
        builds = [] if source in (SUPPLIED, DIRECT) else self.policy.builds(name)
        if source == GIT:
            return [[self._from_git(name, rule, build) for rule, build in builds if build.git]]
        found = self.reader.direct(name, self.policy.direct[name]) if source == DIRECT else None
        if tree := self._completed(found) if isinstance(found, SourceTree) else self.policy.trees.get(name):
            return [[Distribution(name, tree.version, None, tree=tree)]]
        return (self._of_release(name, r, builds) for r in self._releases(source, name, any_platform=False))

    def _from_git(self, name: str, rule: Rule, build: SourceBuild) -> Distribution:
        url, commit = str(build.git), str(build.commit)
        version = next(iter(Edge.of(build.package).specifier)).version
        if "requires" in build.model_fields_set:
            tree = _stated_by(build, commit_file(name, version, url, commit))
        else:
            tree = self._completed(self.reader.commit(name, url, commit))
            tree = tree.with_file(version=str(Version(version)))
        return Distribution(name, tree.version, None, rule, tree)

    def _of_release(
        self, name: str, listed: list[IndexFile], builds: list[tuple[Rule, SourceBuild]]
    ) -> Iterator[Distribution]:
        def build_rule(version: Version) -> Rule | None:
            return next((rule for rule, build in builds if covers(build.package, name, version)), None)

        fitting = self.indexes.best_first(listed)
        for version, files in groupby(fitting, lambda file: file.version):
            if not build_rule(version):
                yield from (Distribution(name, version, file) for file in self._distinct(list(files)))
        with_wheel = {file.version for file in fitting}
        for file in (each for each in listed if not each.tags):
            is_needed = not (file.version in with_wheel or self.policy.as_found)
            is_usable = is_needed and allows_python(file.requires_python, self.policy.target.python)
            if (rule := build_rule(file.version)) or is_usable:
                yield Distribution(name, file.version, file, rule)

    def _distinct(self, files: list[IndexFile]) -> list[IndexFile]:
        """Returns one version's wheels, less those for older glibcs that no lock or date prefers."""
        if len(files) == 1 or files[0].index == SUPPLIED or self._as_of:
            return files
        return [f for f in files if f.tags == files[0].tags or f.sha256 in self._hashes or files[0].yanked]

    def facts(self, dist: Distribution) -> WheelFacts | None:
        return self.indexes.facts(dist.wheel) if dist.wheel else None

    def source(self, dist: Distribution) -> SourceTree | None:
        """Returns the source of a distribution that is built. It may download an sdist."""
        file, build = dist.file, dist.rule and dist.rule.build
        if file is None or file.tags:
            return dist.tree
        if build and "requires" in build.model_fields_set:
            return _stated_by(build, self.reader.locked(file))
        return self._memo.get((dist, None), lambda: self._completed(self.reader.sdist(file)))

    def _completed(self, tree: SourceTree) -> SourceTree:
        """Returns the source with the metadata that a rule states, or that its back end has given."""
        if stated := self.policy.stated(tree.name, parsed(tree.declared.version or "")):
            version = tree.declared.version or stated[1].package.partition("==")[2]
            return replace(tree.with_metadata(version, requires=stated[1].requires), links={})
        if not tree.declared.static and (answer := self.reader.answers.get(tree.file.sha256)):
            answered = tree.with_answer(answer)
            tree = answered if tree.file.index in NO_INDEX else replace(answered, file=tree.file)
        if (url := tree.file.url) and tree.declared.static and tree.declared.name not in ("", tree.name):
            raise BadInput(f"{url} is the package {tree.declared.name}, and is required as {tree.name}")
        return tree

    def roots(self) -> list[tuple[str, Edge]]:
        return [(asker, self._while_unversioned(edge)) for asker, edge in self.policy.roots]

    def _while_unversioned(self, edge: Edge) -> Edge:
        """Until its back end has told a source's version, that source meets every requirement."""
        is_direct = edge.specifier and self.index_names(edge.name) == [DIRECT]
        if is_direct and any(each.is_unversioned for each in self.distributions(edge.name)):
            return replace(edge, specifier=SpecifierSet())
        return edge

    def edges(self, dist: Distribution, extra: str) -> list[Edge]:
        """Returns a distribution's dependencies or, with an extra, those that the extra adds."""
        return self._memo.get((dist, extra), lambda: self._edges(dist, extra))

    def _edges(self, dist: Distribution, extra: str) -> list[Edge]:
        stated, source = self.policy.stated(dist.name, dist.version), self.source(dist)
        declared = stated[1] if stated else source.declared if source else self.facts(dist)
        edges = self.policy.edges(dist.name, dist.version, declared.requires if declared else (), extra)
        edges = [edge if edge.dropped else self._located(dist, edge) for edge in edges]
        return list(map(self._if_obtainable, edges)) if self.policy.as_found else edges

    def _located(self, dist: Distribution, edge: Edge) -> Edge:
        """Notes where a source wants a dependency from. Raises ValueError if that cannot be honoured."""
        name, url = edge.name, dist.tree.links.get(edge.name, edge.url) if dist.tree else edge.url
        if url is None:
            return self._while_unversioned(edge) if self.policy.direct else edge
        indexes = self.index_names(name)
        if indexes[0] in NO_INDEX or (not url and indexes != [MAIN_INDEX]):
            return self._while_unversioned(edge)
        if not url:
            raise ValueError(f"it takes {name} from an index that is not declared under [indexes]")
        try:
            is_path = Direct.parse(url).is_path
        except ValueError as error:
            raise ValueError(f"it requires {name} by URL, and {error}") from None
        # Only what the user has named may name further places, and nothing remote may name a path.
        is_named = self.index_names(dist.name)[0] in NO_INDEX and not self.policy.is_for_build
        is_local = dist.tree and not (dist.tree.locked.url or "://" in (dist.tree.file.url or ""))
        if not is_named or (is_path and not is_local):
            raise ValueError(f"it requires {name} by URL; put `{name} @ {url}` in `requires` to allow that")
        self.discovered.setdefault(name, url)
        return replace(edge, dropped=True)

    def _if_obtainable(self, edge: Edge) -> Edge:
        """A copy of an environment leaves out what no index has, and warns of it."""
        if any(edge.allows(each.version) for each in self.distributions(edge.name)):
            return edge
        self.left_out.add(str(edge))
        return replace(edge, dropped=True)

    def quick_rejection(self, dist: Distribution) -> Rejection | None:
        """Returns the reason against a distribution that shows without opening its file, or None."""
        policy, name, file = self.policy, dist.name, dist.file
        if policy.is_for_build and not dist.wheel:
            way_out = f"build a wheel of {name}, and pass it with --wheel"
            return Rejection("a build's own requirements must be wheels", way_out)
        rejection = None if dist.is_unversioned else policy.version_rejection(name, dist.version)
        if rejection or file is None or file.index in NO_INDEX:
            return rejection
        if self._as_of and name not in policy.copied_pins:
            if file.uploaded is None and not policy.as_found:
                return Rejection(f"the index {file.index} gives no upload dates", "drop --as-of")
            if file.uploaded and file.uploaded > self._as_of:
                return Rejection(f"uploaded after {self._as_of:%Y-%m-%d}", "pass a later --as-of")
        if file.yanked and not (file.sha256 in self._hashes or (name, dist.version) in self.pinned_exactly):
            return Rejection("yanked", f"ask for it exactly, with --require '{name}==VERSION'")
        if dist.is_unasked_sdist:
            return policy.sdist_rejection(name) or self._behind_a_wheel(file)
        return None

    def _behind_a_wheel(self, sdist: IndexFile) -> Rejection | None:
        """Holds back an sdist that is older than a wheel, until something asks for it and for no such wheel.

        So no search backs away from a wheel, such as one for another CUDA, into a source build.
        """
        name, version = sdist.name, sdist.version
        if version == self._prefer.get(name) and sdist.sha256 in self.request.prefer_hashes:
            return None
        later = (each for each in self.distributions(name) if each.wheel and each.version >= version)
        usable = (each.version for each in later if not self.quick_rejection(each))
        wheels = [each for each in usable if version.is_prerelease or not each.is_prerelease]
        for asked in (SpecifierSet(), *self.ranges[name]):
            if asked.contains(version, True) and not any(asked.contains(wheel, True) for wheel in wheels):
                return None
        self._held_back = True
        return Rejection("an sdist is not built in place of a later version's wheel")

    def rejection(self, dist: Distribution) -> Rejection | None:
        """Returns the reason why a distribution cannot be used, or None. It may open the wheel."""
        return self.quick_rejection(dist) or self._memo.get(dist, lambda: self._inspect(dist))

    def _inspect(self, dist: Distribution) -> Rejection | None:
        policy, facts = self.policy, self.facts(dist)
        try:
            source = self.source(dist)
        except BadInput as error:
            return Rejection(error.message, "pass a wheel with --wheel")
        declared, file = (facts, facts) if source is None else (source.declared, source.file)
        assert declared and file
        if source and source.declared.stub:
            text = "it has no wheel for this target, and its sdist is a stub that holds no package"
            return Rejection(text, "declare the index that has its wheels under [indexes]")
        # A project's own limit may name a patch release, which a lock does not have.
        patches = range(40) if dist.tree else [0]
        if not any(allows_python(declared.requires_python, policy.target.python, each) for each in patches):
            return Rejection(f"it requires Python {declared.requires_python}", "pass another --python")
        wanted = policy.as_found and policy.as_found.hashes.get(dist.name)
        if facts and wanted and wanted != facts.sha256:
            return Rejection(f"its sha256 is not the one under [stack.as-found], {wanted}")
        is_file = dist.file or (source and source.file.index == DIRECT and not source.file.is_folder)
        for rule in policy.rules_about(dist.name) if is_file and not policy.as_found else ():
            if file.sha256 not in rule.hashes.get(dist.name, [file.sha256]):
                return Rejection(f"its sha256 is not among those of rule {rule.id}", rule=rule)
        try:
            self.edges(dist, "")
        except ValueError as error:
            return Rejection(str(error))
        if facts and not self.request.any_cuda and (rejection := policy.cuda_rejection(dist.name, facts)):
            return self.other_cuda.setdefault(dist, rejection)
        return None

    def locked(self, dist: Distribution) -> LockedFile:
        if dist.file:
            return self.reader.locked(dist.file, self.policy.direct.get(dist.name))
        assert dist.tree
        return dist.tree.file


def _stated_by(build: SourceBuild, file: LockedFile) -> SourceTree:
    """Returns a source as its `build` rule describes it. Its files are not read."""
    requires, imports = build.requires, tuple(map(name_of, build.requires))
    declared = Declared(requires=requires, static=True, build_requires=build.build_requires, imports=imports)
    return SourceTree(origin=file.filename, file=file, declared=declared)
