"""The rules that apply to one target, indexed by package for the solver."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from builder.address import public_url
from builder.binary.cuda import cuda_major, is_renamed
from builder.errors import BadInput
from builder.index.facts import CudaEvidence, WheelFacts
from builder.index.listing import IndexFile, local_file
from builder.resolve.request import Request, declared_roots
from builder.resolve.sources.tree import holds
from builder.resolve.sources.uv import relative
from builder.spec.direct import Direct
from builder.spec.environment import parse_requirement
from builder.spec.fields import covers, name_of
from builder.spec.model import Spec
from builder.spec.rules import Override, Rule, SourceBuild, StatedMetadata
from builder.spec.stack import MAIN_INDEX, SUPPLIED
from builder.spec.target import Target

EXTRA = re.compile(r"""\bextra\s*==\s*["']([\w.-]+)["']""")
_FOR_ONE_EXTRA = re.compile(rf"[^;]*;\s*{EXTRA.pattern}\s*")
_CUDA_TAG = re.compile(r"\bcu\d{3}")
_UNTAGGED = "the untagged one"


@dataclass(frozen=True)
class Edge:
    """A requirement whose marker holds, as the rules have rewritten it."""

    name: str
    specifier: SpecifierSet = field(default_factory=SpecifierSet)
    extras: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    dropped: bool = False
    url: str | None = None

    @classmethod
    def of(cls, text: str) -> "Edge":
        if (requirement := parse_requirement(text)) is None:
            raise ValueError(f"its requirement {public_url(text)!r} cannot be parsed")
        extras = tuple(sorted(map(canonicalize_name, requirement.extras)))
        return cls(canonicalize_name(requirement.name), requirement.specifier, extras, url=requirement.url)

    def allows(self, version: Version) -> bool:
        return self.specifier.contains(version, prereleases=True)

    @cached_property
    def exact(self) -> Version | None:
        clauses = (c for c in self.specifier if c.operator == "==" and not c.version.endswith("*"))
        return next((Version(clause.version) for clause in clauses), None)

    def __str__(self) -> str:
        return f"{self.name}{'[' + ','.join(self.extras) + ']' if self.extras else ''}{self.specifier}"


@dataclass(frozen=True)
class Rejection:
    """Why a file cannot be used."""

    text: str
    way_out: str = ""
    rule: Rule | None = field(default=None, hash=False)
    cuda: CudaEvidence | None = field(default=None, hash=False)
    """What shows that the wheel is for another CUDA."""


def supplied_files(request: Request) -> dict[str, list[IndexFile]]:
    """Returns the wheels of --wheel, by package name."""
    found: dict[str, list[IndexFile]] = {}
    for path in request.wheels:
        file = local_file(SUPPLIED, path)
        if file is None or file.tags is None:
            raise BadInput(f"{path} is not named as a wheel is: NAME-VERSION-PYTHON-ABI-PLATFORM.whl")
        found.setdefault(file.name, []).append(file)
    return found


class Policy:
    is_for_build = False
    _given: Collection[str] = ()

    def __init__(self, spec: Spec, target: Target, request: Request | None = None) -> None:
        request = request or Request()
        self.spec, self.target = spec, target
        self.rules = spec.rules_for(target)
        self.as_found = spec.stack.as_found
        self.wheels, self.trees = supplied_files(request), {tree.name: tree for tree in request.sources}
        if both := self.trees.keys() & self.wheels.keys():
            raise BadInput(f"{min(both)} is given with both --wheel and --source")
        self.supplied = dict.fromkeys(self.wheels, "--wheel") | dict.fromkeys(self.trees, "--source")
        self.supplied_groups = set(map(self.group, self.supplied))
        self.hashes = {each for rule in self.rules for listed in rule.hashes.values() for each in listed}
        self.hashes.update(self.as_found.hashes.values() if self.as_found else ())
        self._adding = [name_of(o.with_) for r in self.rules for o in r.override if o.whole and o.of]
        self._about: dict[str, list[Rule]] = defaultdict(list)
        for rule in self.rules:
            for name in set(_subjects(rule)):
                self._about[name].append(rule)
        self._release_versions = {name_of(text): text for text in self._uncontested_versions(request)}
        self.direct = dict(self._direct_references())
        """The URL or path of each package that comes from no index."""
        without_toolkit = target.base_toolkit or self.as_found
        asked = [(a, t) for a, t, k in declared_roots(spec, target) if k[0] != "cuda" or not without_toolkit]
        asked += [("--require", text) for text in request.require]
        asked += sorted({(option, self.group(name)) for name, option in self.supplied.items()})
        self.roots = list(self._root_edges(asked))
        """Each root requirement, with a label for what asks for it."""
        self.copied_pins = {edge.name for _, edge in self.roots if self.as_found and edge.specifier}

    def for_build(
        self, build: list[tuple[str, str]], rules: Iterable[Rule], given: set[str], free: Collection[str]
    ) -> "Policy":
        """Returns the policy of a build with these roots and `tree-build` rules.

        The build already has the `given` packages, and none of the image's rules binds those in `free`.
        """
        policy = copy.copy(self)
        policy._about = defaultdict(list, {n: [*about] for n, about in self._about.items() if n not in free})
        for rule in rules:
            pins = rule.tree_build.pin if rule.tree_build else ()
            for name in map(name_of, pins):
                policy._about[name].append(rule.model_copy(update={"pin": pins}))
        policy._given, policy._release_versions, policy.as_found, policy.copied_pins = given, {}, None, set()
        policy.roots, policy.is_for_build = list(policy._root_edges(build)), True
        return policy

    def _root_edges(self, asked: Iterable[tuple[str, str]]) -> Iterator[tuple[str, Edge]]:
        for asker, written in asked:
            edge = Edge.of(text := written.replace("{release}", self.target.release))
            if text != written and edge.name in self.supplied:
                edge = replace(edge, specifier=SpecifierSet())  # A nightly has a version of its own.
            if holds(text, self.target) and edge.name not in self._given:
                yield asker, self._replaced(edge)

    def _direct_references(self) -> Iterator[tuple[str, str]]:
        spec, found = self.spec, dict[str, str]()
        stated = [(text, spec.place(*keys)) for _, text, keys in declared_roots(spec, self.target)]
        stated += [(pin, spec.places["rules", rule.id]) for rule in self.rules for pin in rule.pin]
        for written, place in (each for each in stated if "@" in each[0]):
            edge = Edge.of(text := written.replace("{release}", self.target.release))
            if not (url := edge.url) or edge.name in self.supplied or not holds(text, self.target):
                continue
            if (direct := Direct.parse(url)).is_path:
                url = relative(Path(place.project, direct.location), spec.folder.parent, url)
            if Direct.parse(found.setdefault(edge.name, url)) != Direct.parse(url):
                raise BadInput(f"{edge.name} is required from two places: {found[edge.name]} and {url}")
            yield edge.name, url

    def group(self, name: str) -> str:
        """Returns the name that a package shares with its variants, or else its own."""
        return self.spec.groups.get(name, name)

    def rules_about(self, name: str) -> list[Rule]:
        return self._about.get(name, [])

    def edges(self, name: str, version: Version, requires: Collection[str], extra: str = "") -> list[Edge]:
        """Returns a package's dependencies, or those that one extra adds. Raises ValueError on a bad line."""
        if self.as_found and self.as_found.complete:
            return []
        edges = []
        for text in requires:
            # Most lines belong to other extras, and parsing them would take most of a solve's time.
            only_for = _FOR_ONE_EXTRA.fullmatch(text)
            if only_for and canonicalize_name(only_for[1]) != extra:
                continue
            edge = Edge.of(text)
            if self._whole_override(edge.name, name, version):
                applies = any(extra == canonicalize_name(each) for each in EXTRA.findall(text) or [""])
            else:
                applies = holds(text, self.target, extra) and not (extra and holds(text, self.target))
            edges += [self._rewritten(edge, name, version)] if applies else []
        for added in () if extra else dict.fromkeys(self._adding):
            found = self._whole_override(added, name, version)
            if found and found[1].of and all(edge.name != added for edge in edges):
                edges.append(self._rewritten(Edge(added), name, version))
        return edges

    def _whole_override(self, name: str, owner: str, version: Version) -> tuple[Rule, Override] | None:
        """Returns the most specific one that replaces the owner's requirements on `name`."""
        listed = ((rule, each) for rule in self.rules_about(name) for each in rule.override if each.whole)
        found = ((rule, each) for rule, each in listed if _overrides(each, name, owner, version))
        return max(found, key=lambda entry: len(entry[1].of or ""), default=None)

    def _rewritten(self, edge: Edge, owner: str, version: Version) -> Edge:
        if edge.name in self._given:
            return replace(edge, dropped=True)
        whole = self._whole_override(edge.name, owner, version)
        for rule in self.rules_about(edge.name):
            rules = (*edge.rules, rule.id)
            for drop in (each for each in rule.drop if each.dependency == edge.name):
                if covers(drop.of, owner, version) if drop.of else not (whole and whole[1].of):
                    return replace(edge, rules=rules, dropped=True)
            for override in () if whole else rule.override:
                if _overrides(override, edge.name, owner, version):
                    new = Edge.of(override.with_)
                    edge = Edge(new.name, new.specifier, new.extras or edge.extras, rules)
        edge = self._replaced(replace(Edge.of(whole[1].with_), rules=(whole[0].id,)) if whole else edge)
        return replace(edge, specifier=SpecifierSet()) if edge.name in self.copied_pins else edge

    def _replaced(self, edge: Edge) -> Edge:
        for rule in self.rules_about(edge.name):
            if rule.replace and rule.replace.name == edge.name:
                return Edge(rule.replace.with_, edge.specifier, edge.extras, (*edge.rules, rule.id))
        return edge

    def _uncontested_versions(self, request: Request) -> Iterator[str]:
        """Yields the release file's versions, less those that a pin or the command line overrules."""
        release = self.spec.releases.get(self.target.release)
        texts = [*request.require, *(pin for rule in self.rules for pin in rule.pin)]
        texts += [t for tree in request.sources for t in tree.declared.requires if holds(t, self.target)]
        demands = list(map(Edge.of, texts))
        for text in release.versions if release and not self.as_found else ():
            group, exact = self.group(name_of(text)), Edge.of(text).exact
            agreed = all(exact and each.allows(exact) for each in demands if self.group(each.name) == group)
            if agreed and group not in self.supplied_groups:
                yield text

    def release_version(self, name: str) -> str | None:
        """Returns the release file's requirement on a package, or None if it has none in effect."""
        return self._release_versions.get(name) or self._release_versions.get(self.group(name))

    def made_with(self, wanted: str) -> str:
        """Returns the line that cites a `release_version`."""
        place = self.spec.place("releases", self.target.release, "versions")
        return f"release {self.target.release} was made with {wanted} ({place})"

    def limiting_rules(self, name: str) -> list[Rule]:
        """Returns the rules that pin or forbid a package, or one of its variants."""
        group = self.group(name)
        names = {group, name, *map(name_of, self.spec.variants.get(group, ()))}
        found = {rule.id: rule for each in sorted(names) for rule in self.rules_about(each)}
        return [
            rule
            for rule in found.values()
            if names & set(map(name_of, rule.pin))
            or {name, group} & set(map(name_of, rule.forbid))
            or name in rule.hashes
        ]

    def version_rejection(self, name: str, version: Version) -> Rejection | None:
        """Returns why a rule or the release file refuses this version, or None."""
        group = self.group(name)

        def describes(text: str) -> bool:
            return covers(text, name, version) or covers(text, group, version)

        for rule in () if self.as_found else self.limiting_rules(name):
            # A pin on one variant chooses that variant.
            pins = [pin for pin in rule.pin if self.group(name_of(pin)) == group]
            own = [pin for pin in pins if name_of(pin) in (name, group)]
            if pins and not (own and all(map(describes, own))):
                return Rejection(f"rule {rule.id} pins {', '.join(own or pins)}", rule=rule)
            for forbidden in filter(describes, rule.forbid):
                return Rejection(f"rule {rule.id} forbids {forbidden}", rule=rule)
        if (wanted := self.release_version(name)) and not describes(wanted):
            way_out = f"ask for another version with --require '{group}==VERSION'"
            return Rejection(self.made_with(wanted), way_out)
        return None

    def cuda_rejection(self, name: str, facts: WheelFacts) -> Rejection | None:
        """Returns why the wheel's binaries do not fit the target's CUDA, or None."""
        major = self.target.cuda_major
        if self.as_found or major in facts.majors or self.private_runtime(name, facts):
            return None
        way_out = f"pass a CUDA {major} build with --wheel"
        if not facts.cuda:
            text = "a CPU-only build; neither its requirements nor its binaries name libcudart"
            return Rejection(text, way_out) if name in self.spec.needs_cuda else None
        if is_renamed((found := facts.cuda[0]).library):
            way_out = "accept its renamed copy with a private-runtime rule"
        elif pinning := next((r for r in self.limiting_rules(name) if len(r.pin) == 1), None):
            way_out = f"give it a private runtime in rule {pinning.id}"
        return Rejection(f"{found}, and this target provides libcudart.so.{major}", way_out, cuda=found)

    def private_runtime(self, name: str, facts: WheelFacts) -> Rule | None:
        """Returns the rule that gives this wheel a runtime of its own, or None if it needs or has none."""
        for rule in () if self.target.cuda_major in facts.majors else self.rules_about(name):
            if (declared := rule.private_runtime) and declared.package == name:
                links = declared.library in (each.library for each in facts.cuda)
                renamed = {each.major for each in facts.cuda if is_renamed(each.library)}
                if links if declared.donor else cuda_major(declared.library) in renamed:
                    return rule
        return None

    def stated(self, name: str, version: Version | None) -> tuple[Rule, StatedMetadata] | None:
        """Returns the `metadata` entry for this version or, if that is unknown, one that states a version."""

        def fits(text: str) -> bool:
            return covers(text, name, version) if version else text.startswith(f"{name}==")

        found = ((r, each) for r in self.rules_about(name) for each in r.metadata if fits(each.package))
        return max(found, key=lambda entry: len(entry[1].package), default=None)

    def sdist_rejection(self, name: str) -> Rejection | None:
        """Returns why the package's sdists are not built unless a `build` rule says so, or None."""
        start = "it has no wheel for this target, and"
        if rule := next((r for r in self.rules if any(fnmatchcase(name, glob) for glob in r.no_build)), None):
            return Rejection(f"{start} rule {rule.id} forbids building it", rule=rule)
        if name in self.spec.needs_cuda:
            way_out = "pass a wheel with --wheel, or declare a source build in a rule"
            return Rejection(f"{start} a part of the GPU stack is not built unasked", way_out)
        return None

    def builds(self, name: str) -> list[tuple[Rule, SourceBuild]]:
        return [(r, r.build) for r in self.rules_about(name) if r.build and name_of(r.build.package) == name]

    def shared_values(
        self, name: str, version: Version, wheel: IndexFile | None
    ) -> Iterator[tuple[str, str, Rule | None]]:
        """Yields each value that the package must share with others, as (subject, value, rule)."""
        if self.as_found:
            return
        if name in self.spec.groups:
            yield f"variant of {self.group(name)}", name, None
        for rule in self.rules_about(name):
            if name in rule.together:
                yield f"version of {', '.join(rule.together)}", version.public, rule
            if name in rule.same_build and wheel and (build := self._build_of(wheel)):
                # The main index's build is the usual one, so its packages are not marked with the rule.
                yield f"build of {', '.join(rule.same_build)}", build, None if build == _UNTAGGED else rule
            for pair in rule.pair:
                subject = f"{name_of(pair.with_)} for {pair.of}"
                if covers(pair.of, name, version) and name not in self.supplied:
                    yield subject, str(Edge.of(pair.with_).specifier), rule
                elif name == name_of(pair.with_) and not covers(pair.with_, name, version):
                    yield subject, version.public, rule

    def _build_of(self, wheel: IndexFile) -> str | None:
        """Returns a wheel's CUDA tag, or that of its index. None for a private build that does not tell."""
        if wheel.index == MAIN_INDEX and not wheel.version.local:
            return _UNTAGGED
        url = self.spec.indexes[wheel.index].url if wheel.index in self.spec.indexes else ""
        tag = _CUDA_TAG.search(wheel.version.local or url.replace("{cuda}", self.target.cuda_tag))
        return tag[0] if tag else None


def _overrides(override: Override, name: str, owner: str, version: Version) -> bool:
    return name_of(override.with_) == name and (not override.of or covers(override.of, owner, version))


def _subjects(rule: Rule) -> Iterator[str]:
    yield from map(name_of, (*rule.pin, *rule.forbid, *(each.with_ for each in rule.override)))
    yield from (*rule.hashes, *rule.together, *rule.same_build, *(each.dependency for each in rule.drop))
    yield from (name_of(text) for pair in rule.pair for text in (pair.of, pair.with_))
    about_one = (*rule.metadata, rule.build, rule.private_runtime, rule.winner)
    yield from (name_of(each.package) for each in about_one if each)
    if rule.replace:
        yield rule.replace.name
