"""The constraints of a project that holds an existing stack and nothing else."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from builder.address import PUBLIC
from builder.adopt.stack import ExistingIndex, ExistingStack, Tables, holds, name_in, slug
from builder.index.listing import parse_filename
from builder.index.settings import index_variable
from builder.inventory.builds import base_name, driver_floor, major_of, tagged_cuda
from builder.spec.direct import Direct
from builder.spec.document import PACKAGED
from builder.spec.environment import parsed
from builder.spec.fields import ARCHES, Arch, covers, name_of
from builder.spec.load import NO_STACK, load_spec, packaged_constraints, stacks_in
from builder.spec.model import FORMAT, Spec
from builder.spec.rules import Rule

Versions = Mapping[str, Version]
Evidence = tuple[str, str]
"""A CUDA version, as X.Y or X, and what shows it."""
Trials = Mapping[Arch, tuple[Versions, Evidence | None]]
"""What solves that allow any CUDA have found."""


class NewConstraints:
    """A project's tables. Without `trials` they are for one, and leave the release open."""

    def __init__(self, stack: ExistingStack, source: str, trials: Trials | None = None) -> None:
        self._stack, self._parent, self._trials = stack, stack.packaged, trials or {}
        self._own: Tables = {}
        self._remove: Tables = {}
        self.tables: Tables = {"format": FORMAT, "extends": PACKAGED + NO_STACK}
        self.tables |= {"stack": self._own, "remove": self._remove}
        self.rules: list[Tables] = []
        """They are too long for the project's main file."""
        self.choices: list[str] = []
        """A line for each thing that was decided for the user."""
        self.is_sure = True
        """Whether the file itself shows the CUDA version, and the release of the stack that it asks for."""
        base = min(stack.bases, key=self._misfit, default=stack.packaged.stack.base)
        self._python = stack.packaged.bases[base].python
        self._versions = {arch: self._exact_versions(arch) for arch in ARCHES}
        self._solved = {name: v for versions, _ in self._trials.values() for name, v in versions.items()}
        self._set_stack(pin_release=trials is not None)
        if base != self._parent.stack.base:
            self._own["base"] = base
            self.choices.append(f"Python {self._python}, on the base {base}")
        elif not stack.bases:
            why = "no declared base has it; add one under [bases]"
            stack.leave_out(f"Python {stack.requires_python}", why)
        self._cudas: dict[Arch, str] = {}
        self._guessed: set[Arch] = set()
        self._set_cuda()
        self._settle_inherited_rules()
        self.rules += _own_rules(stack, source)
        self._set_indexes()
        unsettled = [each.model_dump(exclude_defaults=True) for each in stack.unsettled]
        self._own |= _without_empty({"as-of": stack.as_of, "unsettled": unsettled})
        self.tables = _without_empty(self.tables)

    def _misfit(self, base: str) -> tuple[bool, int]:
        """The base of the preferred Python comes first, and then those for which most wheels are locked."""
        stack, python = self._stack, self._stack.packaged.bases[base].python
        return python != stack.python, min(stack.without_wheel[arch, python] for arch in ARCHES)

    def _exact_versions(self, arch: Arch) -> dict[str, Version]:
        listed = (*self._stack.pins, *self._stack.brought, *self._stack.requires)
        holding = (each for each in listed if holds(each.marker, (arch, self._python)))
        return {name_in(each): version for each in holding if (version := _exact_version(each))}

    def _set_stack(self, pin_release: bool) -> None:
        """A file that asks for a known stack extends that."""
        stack, requires = self._stack, list(dict.fromkeys(map(str, self._stack.requires)))
        known = [self._parent.stack.name, *stacks_in(packaged_constraints())]
        if not (main := next(filter(stack.is_root, known), None)):
            name, version = slug(stack.name or stack.root.resolve().name), parsed(stack.version or "0")
            name = name if name and name not in known else "app"
            self._own |= {"name": name, "release": str(version or 0), "requires": requires}
            return
        spec = self._parent = self._parent if main == known[0] else load_spec(packaged_constraints(), main)
        limits = [each for each in stack.requirements if name_in(each) == main]
        exact = [each.get(main) for each in self._versions.values()]
        releases = (spec.stack.release, *reversed(list(spec.releases)))
        shipped = next((each for each in releases if all(each in limit.specifier for limit in limits)), "")
        found = next(filter(None, exact), None) or self._solved.get(main) or parsed(shipped)
        release = found.public if found else spec.stack.release
        is_same = len({each and each.public for each in exact}) == 1
        if found and pin_release and is_same and not any(each.marker or each.url for each in limits):
            requires.insert(0, f"{main}=={{release}}")
        self.tables["extends"], self.is_sure = PACKAGED + main, any(exact)
        self._own |= {"name": main, "release": release, "requires": requires}
        self._remove |= {"releases": True, "stack": ["requires"]}
        self.choices.append(f"the stack {main}, with the rules for its release {release}")

    def _set_cuda(self) -> None:
        spec, own, shown = self._parent, self._own, dict[Arch, Evidence]()
        for arch in ARCHES:
            urls = [str(i.location) for i in self._stack.indexes if i.when.get("arch", arch) == arch]
            shown |= {arch: seen} if (seen := detect_cuda(spec, self._versions[arch], urls)) else {}
        self.is_sure &= any("." in found for found, _ in shown.values())
        if not shown or len(self._trials) > 1:
            shown |= {arch: seen for arch, (_, seen) in self._trials.items() if seen and arch not in shown}
        for arch in ARCHES:
            found, evidence = shown.get(arch) or next(iter(shown.values()), None) or self._usual_cuda()
            of_major = (each for each in spec.cuda if each.startswith(f"{found}."))
            cuda = found if "." in found else min(of_major, key=Version, default=f"{found}.0")
            origin, self._cudas[arch] = f"from {evidence}" if evidence else "the default", cuda
            if cuda not in (found, spec.stack.cuda):
                self._guessed.add(arch)
                origin += ", which does not show the minor"
            if "cuda" not in own:
                own["cuda"] = cuda
                self.choices.append(f"CUDA {cuda}, {origin}")
            elif cuda != own["cuda"]:
                own["cuda-by-arch"] = {arch: cuda}
                self.choices.append(f"CUDA {cuda} on {arch}, {origin}")
        present = {*map(name_in, self._stack.requirements), *self._solved}
        compiling = min(present & {spec.stack.name, *spec.checks.jit.needed_by}, default=None)
        for cuda, arch in {cuda: arch for arch, cuda in self._cudas.items()}.items():
            self._set_toolkit(cuda, compiling, self._versions[arch])

    def _usual_cuda(self) -> Evidence:
        """Returns the CUDA of a published release or a known build, or else the default."""
        spec, versions, release = self._parent, self._versions["amd64"], self._own["release"]
        if (published := spec.releases.get(release)) and published.cuda and spec.stack.name in versions:
            return published.cuda[0], f"{spec.stack.name} {release}"
        for known in spec.support.builds:
            for name, version in versions.items():
                if known.cuda != "none" and any(covers(each, name, version) for each in known.packages):
                    return str(known.cuda), f"{name} {version}"
        return spec.stack.cuda, ""

    def _set_toolkit(self, cuda: str, compiling: str | None, versions: Versions) -> None:
        """Gives the image nvcc if a package is `compiling`. An undeclared CUDA follows one of its major."""
        spec = self._parent
        like = next((c for c in (cuda, *spec.cuda) if c in spec.cuda and major_of(c) == major_of(cuda)), None)
        inherited = spec.cuda[like].toolkit if like else ()
        toolkit = [each.replace(f"=={like}.", f"=={cuda}.") for each in inherited if compiling]
        of_other_minor = {name for name in versions if not str(versions[name]).startswith(f"{cuda}.")}
        for name in (each for each in of_other_minor if each.startswith("nvidia-cuda-")):
            extra = name.removeprefix("nvidia-cuda-")  # It would contradict the pin.
            toolkit = [each.replace(f",{extra}", "") for each in toolkit]
        if toolkit and spec.support.compiler in of_other_minor:
            toolkit = [spec.support.compiler, *(each for each in toolkit if "==" not in each)]
        table = _without_empty({"toolkit": toolkit})
        if cuda != like:
            root = {"toolkit-root": spec.cuda[like].toolkit_root} if like and inherited else {}
            table = {"driver": driver_floor(cuda, spec) or 0} | table | root
        elif toolkit != list(inherited):
            self._remove.setdefault("cuda", {})[cuda] = ["toolkit"]
        else:
            table = {}
        if table:
            self.tables.setdefault("cuda", {})[cuda] = table
        if toolkit:
            self.choices.append(f"CUDA's compiler is added, since {compiling} compiles kernels at run time")
        elif inherited:
            how = "delete [remove.cuda]" if cuda == like else f'give [cuda."{cuda}"] a `toolkit`'
            self.choices.append(f"the image has no CUDA compiler; if kernels are compiled at run time, {how}")

    def _settle_inherited_rules(self) -> None:
        """Removes the rules that go against the user's file, and copies those of the removed release file.

        Where CUDA's minor version is a guess, the rule that holds the runtime to it is removed too.
        """
        spec, targets = self._parent, {arch: self._parent.defaults(arch) for arch in ARCHES}
        for arch, target in targets.items():
            target.update(release=self._own["release"], python=self._python, cuda=self._cudas[arch])
        for rule in spec.rules:
            file = spec.places["rules", rule.id].file
            if "/stacks/" in file and self.tables["extends"] == PACKAGED + NO_STACK:
                continue
            conflicts = [self._conflict(rule, arch) for arch in ARCHES if rule.when.holds(**targets[arch])]
            if conflict := next(filter(None, conflicts), None):
                self.choices.append(f"without the rule {rule.id}, which rules out {conflict}: {rule.reason}")
            if (conflict or rule.prefer_wheels) and "/releases/" not in file:
                self._remove.setdefault("rules", []).append(rule.id)
            elif "/releases/" in file and conflicts and not conflict:
                self.rules.append(rule.model_dump(mode="json", by_alias=True, exclude_defaults=True))

    def _conflict(self, rule: Rule, arch: Arch) -> str | None:
        """Returns the first of the user's exact pins that the rule would refuse or move."""
        versions = self._versions[arch]

        def pinned(text: str) -> bool:
            return name_of(text) in versions and covers(text, name_of(text), versions[name_of(text)])

        conditional = [(o.of, o.with_) for o in rule.override] + [(p.of, p.with_) for p in rule.pair]
        wanted = [*rule.pin, *(text for of, text in conditional if of is None or pinned(of))]
        broken = list(filter(pinned, rule.forbid))
        broken += [text for text in wanted if name_of(text) in versions and not pinned(text)]
        family = [name for name in rule.same_build if name in versions]
        if any(versions[name].local for name in family):
            broken += [name for name in family if not versions[name].local]
        if broken:
            return f"your {name_of(broken[0])}=={versions[name_of(broken[0])]}"
        pins_runtime = any(base_name(name_of(pin)) == self._parent.support.runtime for pin in rule.pin)
        return "any other minor version of CUDA" if pins_runtime and arch in self._guessed else None

    def _set_indexes(self) -> None:
        for index in self._stack.indexes:
            name, strategy, url = index.name, index.strategy, self._url(index)
            table = {"url": url, "packages": index.packages, "strategy": strategy, "when": index.when}
            self.tables.setdefault("indexes", {})[name] = _without_empty(table)
            if strategy:
                self.choices.append(f"the index {name} is asked before the main one, as by {strategy}")
        own_globs = [glob for index in self._stack.indexes for glob in index.packages]
        for name, inherited in self._parent.indexes.items():
            rivals = (fnmatchcase(a, b) or fnmatchcase(b, a) for a in own_globs for b in inherited.packages)
            if not inherited.fallback and any(rivals):
                self._remove.setdefault("indexes", []).append(name)

    def _url(self, index: ExistingIndex) -> str:
        """Returns what may be committed of an index's location, and leaves out its credentials."""
        location, variable = index.location, index_variable(index.name)
        if isinstance(location, Path):
            return os.path.relpath(location, self._stack.root.resolve())
        if location.has_credentials:
            why = f"put the whole URL in {variable}"
            if location.tokens:
                why += f", or in its `url` with #{PUBLIC} at the end if the path holds no token"
            self._stack.leave_out(f"the credentials for {location}", why, variable=variable)
        return f"{location}#{PUBLIC}" if location.fragment == PUBLIC else str(location)


def _without_empty(table: Tables) -> Tables:
    return {key: value for key, value in table.items() if value}


def detect_cuda(spec: Spec, versions: Versions, indexes: list[str]) -> Evidence | None:
    """Returns the CUDA version that a runtime, a version's tag or an index's URL shows."""
    runtimes = [(v, name) for name, v in versions.items() if base_name(name) == spec.support.runtime]
    # With two runtimes, the one that the framework was built for decides.
    ordered = sorted(versions.items(), key=lambda each: each[0] not in spec.needs_cuda)
    tagged = [(cuda, f"{name} {v}") for name, v in ordered if (cuda := tagged_cuda(str(v)))]
    if runtimes and not (len(runtimes) > 1 and tagged):
        version, name = max(runtimes)
        return f"{version.major}.{version.minor}", f"{name} {version}"
    tags = ((re.search(r"/cu(\d\d)(\d)\b", url), url) for url in indexes)
    tagged += [(".".join(tag.groups()), f"the index {url}") for tag, url in tags if tag]
    return next(iter(tagged), None)


def _exact_version(requirement: Requirement) -> Version | None:
    if requirement.url:
        parts = parse_filename(Direct.parse(requirement.url).filename)
        return parts[1] if parts and parts[2] else None
    return next((parsed(c.version) for c in requirement.specifier if c.operator in ("==", "===")), None)


def _own_rules(stack: ExistingStack, source: str) -> list[Tables]:
    """Returns the pins, overrides and hashes as rules. A rule has no markers, so those become its scope."""
    rules = []

    def add(name: str, reason: str, actions: Tables) -> None:
        rules.append({"id": f"own-{name}", "reason": f"{source} {reason}", "optional": True} | actions)

    wanted = ((each, f" @ {each.url}" if each.url else str(each.specifier)) for each in stack.pins)
    pins = [(stack.where(each.marker), "pin", name_in(each) + text) for each, text in wanted]
    scoped: dict[tuple[tuple[str, str], ...], Tables] = defaultdict(lambda: defaultdict(list))
    for where, action, value in (*pins, *stack.actions):
        for when in stack.scopes(where):
            scoped[tuple(when.items())][action].append(value)
    for name in stack.no_binary:
        add(f"sdist-{canonicalize_name(name)}", "takes no wheel of it", {"build": {"package": name}})
    for scope, actions in sorted(scoped.items()):
        name = "-".join(["pins", *dict(scope).values()])
        add(name, "has these versions", _without_empty({"when": dict(scope), **actions}))
    for name, build in stack.builds.items():
        add(f"build-{name.replace('*', 'any')}", "builds it so", {"tree-build": {"package": name, **build}})
    if stack.hashes:
        add("hashes", "allows only these files", {"hashes": stack.hashes})
    return rules
