"""Finds the distributions of a package, best first, and says why one cannot be used."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from builder.cache import OncePerKey
from builder.errors import BadInput, NetworkError
from builder.index.facts import WheelFacts
from builder.index.indexes import Indexes
from builder.index.listing import IndexFile, local_file
from builder.index.prefetch import SharedIterator
from builder.resolve.policy import Edge, Policy, Rejection
from builder.resolve.request import Request
from builder.resolve.sources.metadata import Declared
from builder.resolve.sources.reader import SourceReader, commit_file
from builder.resolve.sources.tree import SourceTree
from builder.spec.direct import Direct
from builder.spec.environment import allows_python, parsed
from builder.spec.fields import name_of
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
    def is_built(self) -> bool:
        return not (self.file and self.file.tags)

    @property
    def is_unasked_sdist(self) -> bool:
        return self.is_built and not (self.rule or self.tree)

    @property
    def wheel_index(self) -> str | None:
        return self.file.index if self.file and self.file.tags else None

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


class Finder:
    def __init__(
        self, policy: Policy, indexes: Indexes, request: Request, reader: SourceReader | None = None
    ) -> None:
        self.policy = policy
        self.indexes = indexes
        self.request = request
        self.reader = reader or SourceReader(indexes, request.kept)
        self.supplied = supplied_files(request)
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
        self.trees = {tree.name: tree for tree in request.sources}
        if both := sorted(self.trees.keys() & self.supplied.keys()):
            raise BadInput(f"{both[0]} is given with both --wheel and --source")
        self._supplied_groups = {policy.group(name) for name in (*self.supplied, *self.trees)}
        found = policy.as_found
        self._hashes = request.prefer_hashes | set(found.hashes.values() if found else ())
        self._hashes |= {each for rule in policy.rules for listed in rule.hashes.values() for each in listed}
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
        if self.policy.group(name) in self._supplied_groups:
            return [SUPPLIED]
        from_git = any(
            r.build and r.build.git and name_of(r.build.package) == name
            for r in self.policy.rules_about(name)
        )
        return [GIT] if from_git else [DIRECT] if name in self.policy.direct else self.indexes.names_for(name)

    def distributions(self, name: str) -> Iterator[Distribution]:
        """Yields the distributions of each index in turn. A fallback is asked only when it is reached."""
        declared = self.policy.spec.indexes
        sources = self.index_names(name)
        sdists_last = self.policy.prefers_wheels(name) or any(
            declared[s].fallback for s in sources if s in declared
        )
        sdists = []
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
            return [self.supplied.get(name, [])]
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
        build_rules = [
            rule for rule in self.policy.rules_about(name) if rule.build and source not in (SUPPLIED, DIRECT)
        ]
        if tree := self.trees.get(name):
            return [[Distribution(name, tree.version, None, tree=tree)]]
        if source == GIT:
            return [
                [
                    self._by_rule(name, rule, rule.build)
                    for rule in build_rules
                    if rule.build and rule.build.git
                ]
            ]
        if source == DIRECT and isinstance(
            found := self.reader.direct(name, self.policy.direct[name]), SourceTree
        ):
            tree = self._completed(found)
            return [[Distribution(name, tree.version, None, tree=tree)]]
        releases = self._releases(source, name, any_platform=False)
        return (self._of_release(listed, name, build_rules) for listed in releases)

    def _by_rule(self, name: str, rule: Rule, build: SourceBuild) -> Distribution:
        url, commit, version = (
            str(build.git),
            str(build.commit),
            next(iter(Requirement(build.package).specifier)).version,
        )
        if "requires" in build.model_fields_set:
            tree = _stated_by(build, commit_file(name, version, url, commit))
        else:
            tree = self._completed(self.reader.commit(name, url, commit))
            tree = replace(tree, file=tree.file.model_copy(update={"version": str(Version(version))}))
        return Distribution(name, tree.version, None, rule, tree)

    def _of_release(
        self, listed: list[IndexFile], name: str, build_rules: list[Rule]
    ) -> Iterator[Distribution]:
        fitting = self.indexes.best_first(listed)
        for version, files in groupby(fitting, lambda file: file.version):
            if not (build_rules and self.policy.source_build(name, version)):
                yield from (Distribution(name, version, file) for file in self._distinct(list(files)))
        with_wheel = {file.version for file in fitting}
        for file in (each for each in listed if not each.tags):
            if build_rules and (build_rule := self.policy.source_build(name, file.version)):
                yield Distribution(name, file.version, file, build_rule)
            elif (
                file.version not in with_wheel
                and not self.policy.as_found
                and allows_python(file.requires_python, self.policy.target.python)
            ):
                yield Distribution(name, file.version, file)

    def _distinct(self, files: list[IndexFile]) -> list[IndexFile]:
        """Returns one version's wheels, less those for older glibcs that no lock or date prefers."""
        if len(files) == 1 or files[0].index == SUPPLIED or self._as_of:
            return files
        return [f for f in files if f.tags == files[0].tags or f.sha256 in self._hashes or files[0].yanked]

    def facts(self, dist: Distribution) -> WheelFacts | None:
        return self.indexes.facts(dist.file) if dist.file and dist.file.tags else None

    def source(self, dist: Distribution) -> SourceTree | None:
        """Returns the source of a distribution that is built. It may download an sdist."""
        file, build = dist.file, dist.rule and dist.rule.build
        if file is None or file.tags:
            return dist.tree
        if build and "requires" in build.model_fields_set:
            return _stated_by(build, self._locked_file(file))
        return self._memo.get((dist, None), lambda: self._completed(self.reader.sdist(file)))

    def _completed(self, tree: SourceTree) -> SourceTree:
        """Returns the source with the metadata that a rule states, or that its back end has given."""
        if stated := self.policy.stated(tree.name, parsed(tree.declared.version or "")):
            version = tree.declared.version or stated[1].package.partition("==")[2]
            return replace(tree.with_metadata(version, requires=stated[1].requires), links={})
        if not tree.declared.static and (answer := self.reader.answers.get(tree.file.sha256)):
            answered = tree.with_answer(answer)
            tree = answered if tree.file.index in NO_INDEX else replace(answered, file=tree.file)
        if tree.file.url and tree.declared.static and tree.declared.name not in ("", tree.name):
            raise BadInput(
                f"{tree.file.url} is the package {tree.declared.name}, and is required as {tree.name}"
            )
        return tree

    def roots(self) -> list[tuple[str, Edge]]:
        return [(asker, self._while_unversioned(edge)) for asker, edge in self.policy.roots()]

    def _while_unversioned(self, edge: Edge) -> Edge:
        """Until its back end has told a source's version, that source meets every requirement."""
        is_direct = edge.specifier and self.index_names(edge.name) == [DIRECT]
        if is_direct and any(map(_is_unversioned, self.distributions(edge.name))):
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
        if self.policy.as_found:
            # A copy of an environment leaves out what no index has, and warns of it.
            return [edge if self._obtainable(edge) else replace(edge, dropped=True) for edge in edges]
        return edges

    def _located(self, dist: Distribution, edge: Edge) -> Edge:
        """Notes where a source wants a dependency from. Raises ValueError if that cannot be honoured."""
        url = dist.tree.links.get(edge.name, edge.url) if dist.tree else edge.url
        if url is None and not self.policy.direct:
            return edge
        indexes = self.index_names(edge.name)
        if url is None or indexes[0] in NO_INDEX or (not url and indexes != [MAIN_INDEX]):
            return self._while_unversioned(edge)
        if not url:
            raise ValueError(f"it takes {edge.name} from an index that is not declared under [indexes]")
        try:
            is_path = Direct.parse(url).is_path
        except ValueError as error:
            raise ValueError(f"it requires {edge.name} by URL, and {error}") from None
        # Only what the user has named may name further places, and nothing remote may name a path.
        is_local = dist.tree and not (dist.tree.locked.url or "://" in (dist.tree.file.url or ""))
        if (
            self.index_names(dist.name)[0] not in NO_INDEX
            or self.policy.is_for_build
            or (is_path and not is_local)
        ):
            raise ValueError(
                f"it requires {edge.name} by URL; put `{edge.name} @ {url}` in `requires` to allow that"
            )
        self.discovered.setdefault(edge.name, url)
        return replace(edge, dropped=True)

    def _obtainable(self, edge: Edge) -> bool:
        found = any(
            edge.specifier.contains(each.version, prereleases=True) for each in self.distributions(edge.name)
        )
        if not found:
            self.left_out.add(str(edge))
        return found

    def quick_rejection(self, dist: Distribution) -> Rejection | None:
        """Returns the reason against a distribution that shows without opening its file, or None."""
        if dist.is_built and self.policy.is_for_build:
            way_out = f"build a wheel of {dist.name}, and pass it with --wheel"
            return Rejection("a build's own requirements must be wheels", way_out=way_out)
        if not _is_unversioned(dist) and (
            rejection := self.policy.version_rejection(dist.name, dist.version)
        ):
            return rejection
        file = dist.file
        if file is None or file.index in NO_INDEX:
            return None
        if self._as_of and dist.name not in self.policy.copied_pins:
            if file.uploaded is None and not self.policy.as_found:
                return Rejection(f"the index {file.index} gives no upload dates", way_out="drop --as-of")
            if file.uploaded and file.uploaded > self._as_of:
                return Rejection(f"uploaded after {self._as_of:%Y-%m-%d}", way_out="pass a later --as-of")
        kept = file.sha256 in self._hashes or (dist.name, dist.version) in self.pinned_exactly
        if file.yanked and not kept:
            return Rejection("yanked", way_out=f"ask for it exactly, with --require '{dist.name}==VERSION'")
        if dist.is_unasked_sdist:
            return self.policy.sdist_rejection(dist.name) or self._behind_a_wheel(dist, file)
        return None

    def _behind_a_wheel(self, dist: Distribution, file: IndexFile) -> Rejection | None:
        """Holds back an sdist that is older than a wheel, until something asks for it and for no such wheel.

        So no search backs away from a wheel, such as one for another CUDA, into a source build.
        """
        if dist.version == self._prefer.get(dist.name) and file.sha256 in self.request.prefer_hashes:
            return None
        wheels = [
            each.version
            for each in self.distributions(dist.name)
            if not each.is_built and each.version >= dist.version and not self.quick_rejection(each)
            if dist.version.is_prerelease or not each.version.is_prerelease
        ]
        ranges = (
            each for each in (SpecifierSet(), *self.ranges[dist.name]) if each.contains(dist.version, True)
        )
        if any(not any(each.contains(wheel, True) for wheel in wheels) for each in ranges):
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
            return Rejection(error.message, way_out="pass a wheel with --wheel")
        declared, file = (facts, facts) if source is None else (source.declared, source.file)
        assert declared
        assert file
        if source and source.declared.stub:
            text = "it has no wheel for this target, and its sdist is a stub that holds no package"
            return Rejection(text, way_out="declare the index that has its wheels under [indexes]")
        # A project's own limit may name a patch release, which a lock does not have.
        patches = range(40) if dist.tree else [0]
        if not any(allows_python(declared.requires_python, policy.target.python, each) for each in patches):
            return Rejection(
                f"it requires Python {declared.requires_python}", way_out="pass another --python"
            )
        wanted = policy.as_found and policy.as_found.hashes.get(dist.name)
        if facts and wanted and wanted != facts.sha256:
            return Rejection(f"its sha256 is not the one under [stack.as-found], {wanted}")
        is_file = dist.file or (source and source.file.index == DIRECT and not source.file.is_folder)
        for rule in policy.rules_about(dist.name) if is_file and not policy.as_found else ():
            if file.sha256 not in rule.hashes.get(dist.name, [file.sha256]):
                return Rejection(f"its sha256 is not among those of rule {rule.id}", rule)
        try:
            self.edges(dist, "")
        except ValueError as error:
            return Rejection(str(error))
        if facts and not self.request.any_cuda and (rejection := policy.cuda_rejection(dist.name, facts)):
            return self.other_cuda.setdefault(dist, rejection)
        return None

    def locked(self, dist: Distribution) -> LockedFile:
        """Returns the distribution's entry for a lock."""
        if dist.file is None:
            assert dist.tree
            return dist.tree.file
        return self._locked_file(dist.file)

    def _locked_file(self, file: IndexFile) -> LockedFile:
        sha256, size = self.indexes.client.identify(file)
        return LockedFile(
            name=file.name,
            version=str(file.version),
            index=file.index,
            filename=file.filename,
            sha256=sha256,
            size=size,
            url=self.policy.direct[file.name] if file.index == DIRECT else None,
        )


def _is_unversioned(dist: Distribution) -> bool:
    tree = dist.tree
    return bool(tree and tree.file.url and not (tree.declared.version or tree.git_version))


def _stated_by(build: SourceBuild, file: LockedFile) -> SourceTree:
    """Returns a source as its `build` rule describes it. Its files are not read."""
    requires, imports = build.requires, tuple(map(name_of, build.requires))
    declared = Declared(requires=requires, static=True, build_requires=build.build_requires, imports=imports)
    return SourceTree(origin=file.filename, file=file, declared=declared)
