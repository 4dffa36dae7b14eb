"""The rules that apply to one target, indexed by package for the solver."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from builder.address import public_url
from builder.binary.cuda import cuda_major, is_renamed
from builder.errors import BadInput
from builder.index.facts import CudaEvidence, WheelFacts
from builder.resolve.sources.tree import SourceTree
from builder.resolve.sources.uv import relative
from builder.spec.direct import Direct
from builder.spec.environment import marker_values, parse_requirement
from builder.spec.fields import covers, name_of
from builder.spec.model import Spec
from builder.spec.rules import Override, PrivateRuntime, Rule, StatedMetadata
from builder.spec.stack import MAIN_INDEX
from builder.spec.target import Target

_FOR_ONE_EXTRA = re.compile(r"""[^;]*;\s*extra\s*==\s*["']([\w.-]+)["']\s*""")
EXTRA = re.compile(r"""\bextra\s*==\s*["']([\w.-]+)["']""")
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
    def of(cls, requirement: Requirement) -> "Edge":
        extras = tuple(sorted(map(canonicalize_name, requirement.extras)))
        return cls(canonicalize_name(requirement.name), requirement.specifier, extras, url=requirement.url)

    def __str__(self) -> str:
        return f"{self.name}{'[' + ','.join(self.extras) + ']' if self.extras else ''}{self.specifier}"


@dataclass(frozen=True)
class Rejection:
    """Why a file cannot be used."""

    text: str
    rule: Rule | None = field(default=None, hash=False)
    way_out: str = ""
    cuda: CudaEvidence | None = field(default=None, hash=False)
    """What shows that the wheel is for another CUDA."""


class Policy:
    def __init__(
        self,
        spec: Spec,
        target: Target,
        require: Collection[str] = (),
        supplied: Collection[str] = (),
        trees: Collection[SourceTree] = (),
    ) -> None:
        self.spec = spec
        self.target = target
        self.rules = spec.rules_for(target)
        self.as_found = spec.stack.as_found
        self._adding = [each.with_ for r in self.rules for each in r.override if each.whole and each.of]
        self._require = require
        self._trees = trees
        self._supplied = dict.fromkeys(supplied, "--wheel") | {tree.name: "--source" for tree in trees}
        self._about: dict[str, list[Rule]] = defaultdict(list)
        for rule in self.rules:
            for name in dict.fromkeys(_subjects(rule)):
                self._about[name].append(rule)
        self._release_versions = {name_of(text): text for text in self._effective_release_versions()}
        self._build_roots: list[tuple[str, str]] | None = None
        self._given: Collection[str] = ()
        self.direct = dict(self._direct_references())
        """The URL or path of each package that comes from no index."""
        self.copied_pins = (
            {edge.name for _, edge in self.roots() if edge.specifier} if self.as_found else set()
        )

    def for_build(
        self,
        package: str,
        requires: Iterable[str],
        pins: Iterable[Rule],
        given: Collection[str],
        free: Collection[str],
    ) -> "Policy":
        """Returns the policy of a build. It already has the `given` packages, and no rule binds `free`."""
        policy = copy.copy(self)
        policy._build_roots = [(f"{package} (to build it)", text) for text in requires]
        policy._about = defaultdict(
            list, {n: list(rules) for n, rules in self._about.items() if n not in free}
        )
        for rule in pins:
            for name in map(name_of, rule.pin):
                policy._about[name].append(rule)
        policy._given, policy._release_versions, policy.as_found, policy.copied_pins = given, {}, None, set()
        return policy

    @property
    def is_for_build(self) -> bool:
        return self._build_roots is not None

    def _direct_references(self) -> Iterator[tuple[str, str]]:
        spec, found = self.spec, dict[str, str]()
        stated = [(t, spec.place("stack", "requires", n).project) for n, t in enumerate(spec.stack.requires)]
        for feature in self.target.features:
            texts = spec.features[feature].requires
            stated += [
                (t, spec.place("features", feature, "requires", n).project) for n, t in enumerate(texts)
            ]
        stated += [(pin, spec.places["rules", rule.id].project) for rule in self.rules for pin in rule.pin]
        for text, project in (each for each in stated if "@" in each[0]):
            requirement = Requirement(text.replace("{release}", self.target.release))
            name, url = canonicalize_name(requirement.name), requirement.url
            if not url or name in self._supplied or not self._applies(requirement, ""):
                continue
            if (direct := Direct.parse(url)).is_path:
                url = relative(Path(project, direct.location), spec.folder.parent) + "".join(
                    url.partition("#")[1:]
                )
            if Direct.parse(found.setdefault(name, url)) != Direct.parse(url):
                raise BadInput(f"{name} is required from two places: {found[name]} and {url}")
            yield name, url

    def group(self, name: str) -> str:
        """Returns the name that a package shares with its variants, or else its own."""
        return self.spec.groups.get(name, name)

    def rules_about(self, name: str) -> list[Rule]:
        return self._about.get(name, [])

    def roots(self) -> Iterator[tuple[str, Edge]]:
        """Yields each root requirement, with a label for what asks for it."""
        spec, target = self.spec, self.target
        asked = [("the stack", text) for text in spec.stack.requires]
        if not (target.base_toolkit or self.as_found):
            asked += [(f"CUDA {target.cuda}", text) for text in spec.cuda[target.cuda].toolkit]
        asked += [(f"--with {n}", text) for n in target.features for text in spec.features[n].requires]
        asked += [("--require", text) for text in self._require]
        asked += sorted({(option, self.group(name)) for name, option in self._supplied.items()})
        for asker, text in asked if self._build_roots is None else self._build_roots:
            requirement = Requirement(text.replace("{release}", target.release))
            if "{release}" in text and canonicalize_name(requirement.name) in self._supplied:
                requirement.specifier = SpecifierSet()  # A nightly has a version of its own.
            if self._applies(requirement, "") and canonicalize_name(requirement.name) not in self._given:
                yield asker, self._replaced(Edge.of(requirement))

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
            requirement = parse_requirement(text)
            if requirement is None:
                raise ValueError(f"its requirement {public_url(text)!r} cannot be parsed")
            if self._whole_override(canonicalize_name(requirement.name), name, version):
                applies = any(extra == canonicalize_name(each) for each in EXTRA.findall(text) or [""])
            else:
                applies = self._applies(requirement, extra) and not (extra and self._applies(requirement, ""))
            edges += [self._rewritten(Edge.of(requirement), name, version)] if applies else []
        for added in () if extra else dict.fromkeys(map(name_of, self._adding)):
            found = self._whole_override(added, name, version)
            if found and found[1].of and all(edge.name != added for edge in edges):
                edges.append(self._rewritten(Edge(added), name, version))
        return edges

    def _whole_override(self, name: str, owner: str, version: Version) -> tuple[Rule, Override] | None:
        """Returns the most specific one that replaces the owner's requirements on `name`."""
        found = (
            (rule, each)
            for rule in self.rules_about(name)
            for each in rule.override
            if each.whole and name_of(each.with_) == name and (not each.of or covers(each.of, owner, version))
        )
        return max(found, key=lambda entry: len(entry[1].of or ""), default=None)

    def _applies(self, requirement: Requirement, extra: str) -> bool:
        values = marker_values(self.target.machine, self.target.python, extra)
        return requirement.marker is None or requirement.marker.evaluate(values)

    def _rewritten(self, edge: Edge, owner: str, version: Version) -> Edge:
        if edge.name in self._given:
            return replace(edge, dropped=True)
        whole = self._whole_override(edge.name, owner, version)
        for rule in self.rules_about(edge.name):
            rules = (*edge.rules, rule.id)
            for drop in (each for each in rule.drop if each.dependency == edge.name):
                if covers(drop.of, owner, version) if drop.of else not (whole and whole[1].of):
                    return replace(edge, rules=rules, dropped=True)
            for override in () if whole else (each for each in rule.override if not each.whole):
                new = Edge.of(Requirement(override.with_))
                if new.name == edge.name and (not override.of or covers(override.of, owner, version)):
                    edge = Edge(new.name, new.specifier, new.extras or edge.extras, rules)
        if whole:
            edge = replace(Edge.of(Requirement(whole[1].with_)), rules=(whole[0].id,))
        edge = self._replaced(edge)
        return replace(edge, specifier=SpecifierSet()) if edge.name in self.copied_pins else edge

    def _replaced(self, edge: Edge) -> Edge:
        for rule in self.rules_about(edge.name):
            if rule.replace and rule.replace.name == edge.name:
                return Edge(rule.replace.with_, edge.specifier, edge.extras, (*edge.rules, rule.id))
        return edge

    def _effective_release_versions(self) -> Iterator[str]:
        """Yields the release file's versions, less those that a pin or the command line overrules."""
        release = self.spec.releases.get(self.target.release)
        demands = [Requirement(text) for text in (*self._require, *(p for r in self.rules for p in r.pin))]
        of_trees = (Requirement(text) for tree in self._trees for text in tree.declared.requires)
        demands += [each for each in of_trees if self._applies(each, "")]
        for text in release.versions if release and not self.as_found else ():
            group = self.group(name_of(text))
            exact = [
                c.version for c in Requirement(text).specifier if c.operator == "==" and "*" not in str(c)
            ]
            contested = any(
                self.group(canonicalize_name(demand.name)) == group
                and not (exact and demand.specifier.contains(exact[0], prereleases=True))
                for demand in demands
            )
            if not contested and group not in map(self.group, self._supplied):
                yield text

    def release_version(self, name: str) -> str | None:
        """Returns the release file's requirement on a package, or None if it has none in effect."""
        return self._release_versions.get(name) or self._release_versions.get(self.group(name))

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
        if self.as_found:
            return None
        group = self.group(name)

        def describes(text: str) -> bool:
            return covers(text, name, version) or covers(text, group, version)

        for rule in self.limiting_rules(name):
            # A pin on one variant chooses that variant.
            pins = [pin for pin in rule.pin if self.group(name_of(pin)) == group]
            own = [pin for pin in pins if name_of(pin) in (name, group)]
            if pins and not (own and all(map(describes, own))):
                return Rejection(f"rule {rule.id} pins {', '.join(own or pins)}", rule)
            for forbidden in filter(describes, rule.forbid):
                return Rejection(f"rule {rule.id} forbids {forbidden}", rule)
        if (wanted := self.release_version(name)) and not describes(wanted):
            place = self.spec.place("releases", self.target.release, "versions")
            return Rejection(
                f"release {self.target.release} was made with {wanted} ({place})",
                way_out=f"ask for another version with --require '{group}==VERSION'",
            )
        return None

    def cuda_rejection(self, name: str, facts: WheelFacts) -> Rejection | None:
        """Returns why the wheel's binaries do not fit the target's CUDA, or None."""
        major = self.target.cuda_major
        if self.as_found or major in facts.majors or self.private_runtime(name, facts):
            return None
        if facts.cuda:
            way_out = f"pass a CUDA {major} build with --wheel"
            if is_renamed(facts.cuda[0].library):
                way_out = "accept its renamed copy with a private-runtime rule"
            elif pinning := next((r for r in self.limiting_rules(name) if len(r.pin) == 1), None):
                way_out = f"give it a private runtime in rule {pinning.id}"
            return Rejection(
                f"{facts.cuda[0]}, and this target provides libcudart.so.{major}",
                None,
                way_out,
                facts.cuda[0],
            )
        if name in self.spec.needs_cuda:
            return Rejection(
                "a CPU-only build; neither its requirements nor its binaries name libcudart",
                way_out=f"pass a CUDA {major} build with --wheel",
            )
        return None

    def private_runtime(self, name: str, facts: WheelFacts) -> Rule | None:
        """Returns the rule that gives this wheel a runtime of its own, or None if it needs or has none."""
        if self.target.cuda_major in facts.majors:
            return None
        for rule in self.rules_about(name):
            declared = rule.private_runtime
            if (
                declared
                and declared.package == name
                and any(_covers_runtime(declared, each) for each in facts.cuda)
            ):
                return rule
        return None

    def stated(self, name: str, version: Version | None) -> tuple[Rule, StatedMetadata] | None:
        """Returns the `metadata` entry for this version or, if that is unknown, one that states a version."""
        entries = ((rule, each) for rule in self.rules_about(name) for each in rule.metadata)
        fitting = (
            (rule, each)
            for rule, each in entries
            if (covers(each.package, name, version) if version else each.package.startswith(f"{name}=="))
        )
        return max(fitting, key=lambda entry: len(entry[1].package), default=None)

    def sdist_rejection(self, name: str) -> Rejection | None:
        """Returns why the package's sdists are not built unless a `build` rule says so, or None."""
        start = "it has no wheel for this target, and"
        if rule := next((r for r in self.rules if any(fnmatchcase(name, glob) for glob in r.no_build)), None):
            return Rejection(f"{start} rule {rule.id} forbids building it", rule)
        if name in self.spec.needs_cuda:
            way_out = "pass a wheel with --wheel, or declare a source build in a rule"
            return Rejection(f"{start} a part of the GPU stack is not built unasked", way_out=way_out)
        return None

    def prefers_wheels(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for rule in self.rules for glob in rule.prefer_wheels)

    def source_build(self, name: str, version: Version) -> Rule | None:
        return next(
            (r for r in self.rules_about(name) if r.build and covers(r.build.package, name, version)), None
        )

    def shared_values(
        self, name: str, version: Version, index: str | None
    ) -> Iterator[tuple[str, str, Rule | None]]:
        """Yields each value that the package must share with others, as (subject, value, rule).

        `index` is that of its wheel, and None if it is built from source.
        """
        if self.as_found:
            return
        if name in self.spec.groups:
            yield f"variant of {self.group(name)}", name, None
        for rule in self.rules_about(name):
            if name in rule.together:
                yield f"version of {', '.join(rule.together)}", version.public, rule
            if name in rule.same_build and index and (build := self._build_of(version, index)):
                # The main index's build is the usual one, so its packages are not marked with the rule.
                yield f"build of {', '.join(rule.same_build)}", build, None if build == _UNTAGGED else rule
            for pair in rule.pair:
                subject = f"{name_of(pair.with_)} for {pair.of}"
                if covers(pair.of, name, version) and name not in self._supplied:
                    yield subject, str(Requirement(pair.with_).specifier), rule
                elif name == name_of(pair.with_) and not covers(pair.with_, name, version):
                    yield subject, version.public, rule

    def _build_of(self, version: Version, index: str) -> str | None:
        """Returns a wheel's CUDA tag, or that of its index. None for a private build that does not tell."""
        if version.local:
            return tag[0] if (tag := _CUDA_TAG.search(version.local)) else None
        if index == MAIN_INDEX:
            return _UNTAGGED
        url = self.spec.indexes[index].url if index in self.spec.indexes else ""
        return tag[0] if (tag := _CUDA_TAG.search(url.replace("{cuda}", self.target.cuda_tag))) else None


def _covers_runtime(declared: PrivateRuntime, evidence: CudaEvidence) -> bool:
    if declared.donor:
        return evidence.library == declared.library
    return is_renamed(evidence.library) and evidence.major == cuda_major(declared.library)


def _subjects(rule: Rule) -> Iterator[str]:
    yield from map(name_of, (*rule.pin, *rule.forbid, *(each.with_ for each in rule.override)))
    yield from (*rule.hashes, *rule.together, *rule.same_build, *(each.dependency for each in rule.drop))
    yield from (name_of(each.package) for each in rule.metadata)
    yield from (name_of(text) for pair in rule.pair for text in (pair.of, pair.with_))
    if rule.replace:
        yield rule.replace.name
    if rule.build:
        yield name_of(rule.build.package)
    yield from (each.package for each in (rule.private_runtime, rule.winner) if each)
