"""The constraints of a project that holds an existing stack and nothing else."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from builder.address import PUBLIC
from builder.adopt.stack import Environment, ExistingIndex, ExistingStack, Tables, holds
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


@dataclass
class NewConstraints:
    own: Tables
    pins: list[Tables] = field(default_factory=list)
    """Rules that are too long for the project's main file."""
    choices: list[str] = field(default_factory=list)
    """A line for each thing that was decided for the user."""
    is_sure: bool = True
    """Whether the file itself shows the CUDA version, and the release of the stack that it asks for."""


@dataclass(frozen=True)
class Trial:
    """What a solve that allows any CUDA has found."""

    versions: Versions = field(default_factory=dict)
    cuda: Evidence | None = None


def constraints_for(stack: ExistingStack, source: str, trials: Mapping[Arch, Trial] | None) -> NewConstraints:
    """Returns the project's tables. Without `trials` they are for one, and leave the release open."""
    base = _choose_base(stack)
    python = stack.packaged.bases[base].python
    versions = {arch: _exact_versions(stack, (arch, python)) for arch in ARCHES}
    solved = {name: version for each in (trials or {}).values() for name, version in each.versions.items()}
    new, parent = _with_parent(stack, versions, None if trials is None else solved)
    if base != parent.stack.base:
        new.own["stack"]["base"] = base
        new.choices.append(f"Python {python}, on the base {base}")
    elif not stack.bases:
        stack.leave_out(f"Python {stack.requires_python}", "no declared base has it; add one under [bases]")
    cudas = _set_cuda(new, stack, parent, versions, trials or {})

    _settle_inherited_rules(new, parent, versions, cudas, python)
    new.pins += _rules(stack, source)
    for index in stack.indexes:
        table = {
            "url": _url(stack, index),
            "packages": index.packages,
            "strategy": index.strategy,
            "when": index.when,
        }
        new.own.setdefault("indexes", {})[index.name] = {key: value for key, value in table.items() if value}
        if index.strategy:
            new.choices.append(f"the index {index.name} is asked before the main one, as by {index.strategy}")
    own_globs = [glob for index in stack.indexes for glob in index.packages]
    for name, inherited in parent.indexes.items():
        rivals = (fnmatchcase(a, b) or fnmatchcase(b, a) for a in own_globs for b in inherited.packages)
        if not inherited.fallback and any(rivals):
            new.own["remove"].setdefault("indexes", []).append(name)
    if stack.as_of:
        new.own["stack"]["as-of"] = stack.as_of
    if stack.unsettled:
        new.own["stack"]["unsettled"] = [each.model_dump(exclude_defaults=True) for each in stack.unsettled]
    if not new.own["remove"]:
        del new.own["remove"]
    return new


def _choose_base(stack: ExistingStack) -> str:
    """Returns the base of the preferred Python, or else the first for which the most wheels are locked."""

    def misfit(name: str) -> tuple[bool, int]:
        python = stack.packaged.bases[name].python
        lacking = (
            sum(
                (arch, python) in where and not stack.has_wheel(tags, (arch, python))
                for where, tags in stack.wheel_tags
            )
            for arch in ARCHES
        )
        return python != stack.python, min(lacking)

    return min(stack.bases, key=misfit, default=stack.packaged.stack.base)


def _url(stack: ExistingStack, index: ExistingIndex) -> str:
    """Returns what may be committed of an index's location, and leaves out its credentials."""
    location, variable = index.location, index_variable(index.name)
    if isinstance(location, Path):
        return os.path.relpath(location, stack.root.resolve())
    if location.has_credentials:
        why = f"put the whole URL in {variable}"
        if location.tokens:
            why += f", or in its `url` with #{PUBLIC} at the end if the path holds no token"
        stack.leave_out(f"the credentials for {location}", why, variable=variable)
    return f"{location}#{PUBLIC}" if location.fragment == PUBLIC else str(location)


def _with_parent(
    stack: ExistingStack, versions: Mapping[Arch, Versions], solved: Versions | None
) -> tuple[NewConstraints, Spec]:
    """Returns `extends` and [stack], with the parent. A file that asks for a known stack extends that."""
    requires, spec = list(dict.fromkeys(map(str, stack.requires))), stack.packaged
    known = dict.fromkeys([spec.stack.name, *stacks_in(packaged_constraints())])
    asked = {canonicalize_name(each.name) for each in (*stack.requires, *stack.brought)}
    if not (main := next((each for each in known if each in asked), None)):
        name = re.sub(r"[^a-z0-9]+", "-", (stack.name or stack.root.resolve().name).lower()).strip("-")
        release = str(parsed(stack.version or "0") or 0)
        own = {
            "name": name if name and name not in known else "app",
            "release": release,
            "requires": requires,
        }
        return NewConstraints(
            {"format": FORMAT, "extends": PACKAGED + NO_STACK, "stack": own, "remove": {}}
        ), spec

    spec = spec if main == spec.stack.name else load_spec(packaged_constraints(), main)
    limits = [
        each
        for each in (*stack.requires, *stack.brought, *stack.pins)
        if canonicalize_name(each.name) == main
    ]
    exact = [each.get(main) for each in versions.values()]
    shipped = (
        v
        for v in (spec.stack.release, *reversed(list(spec.releases)))
        if all(v in r.specifier for r in limits)
    )
    found = next(filter(None, exact), None) or (solved or {}).get(main) or parsed(next(shipped, ""))
    release = found.public if found else spec.stack.release
    is_everywhere = len({each and each.public for each in exact}) == 1 and not any(
        r.marker or r.url for r in limits
    )
    roots = [f"{main}=={{release}}"] if found and solved is not None and is_everywhere else []
    own = {"name": main, "release": release, "requires": [*roots, *requires]}
    remove = {"releases": True, "stack": ["requires"]}
    new = NewConstraints({"format": FORMAT, "extends": PACKAGED + main, "stack": own, "remove": remove})
    new.choices.append(f"the stack {main}, with the rules for its release {release}")
    new.is_sure = any(exact)
    return new, spec


def detect_cuda(spec: Spec, versions: Versions, indexes: list[str]) -> Evidence | None:
    """Returns the CUDA version that a runtime, a version's tag or an index's URL shows."""
    runtimes = [(v, name) for name, v in versions.items() if base_name(name) == spec.support.runtime]
    tagged = [
        (cuda, f"{name} {version}")
        for name, version in versions.items()
        if (cuda := tagged_cuda(str(version)))
    ]
    # With two runtimes, the one that the framework was built for decides.
    tagged.sort(key=lambda each: each[1].partition(" ")[0] not in spec.needs_cuda)
    if runtimes and not (len(runtimes) > 1 and tagged):
        version, name = max(runtimes)
        return f"{version.major}.{version.minor}", f"{name} {version}"
    tags = ((re.search(r"/cu(\d\d)(\d)\b", url), url) for url in indexes)
    return next(iter(tagged), None) or next(
        ((".".join(t.groups()), f"the index {url}") for t, url in tags if t), None
    )


def _known_build(spec: Spec, versions: Versions, release: str) -> Evidence | None:
    if (published := spec.releases.get(release)) and published.cuda and spec.stack.name in versions:
        return published.cuda[0], f"{spec.stack.name} {release}"
    for known in spec.support.builds:
        for name, version in versions.items():
            if known.cuda != "none" and any(covers(each, name, version) for each in known.packages):
                return str(known.cuda), f"{name} {version}"
    return None


def _set_cuda(
    new: NewConstraints,
    stack: ExistingStack,
    spec: Spec,
    versions: Mapping[Arch, Versions],
    trials: Mapping[Arch, Trial],
) -> dict[Arch, str | None]:
    """Sets each architecture's CUDA and toolkit. Returns those versions, with None for a guessed minor."""
    own, cudas = new.own["stack"], dict[Arch, str | None]()
    urls = {a: [str(i.location) for i in stack.indexes if i.when.get("arch", a) == a] for a in ARCHES}
    shown = {arch: each for arch in ARCHES if (each := detect_cuda(spec, versions[arch], urls[arch]))}
    new.is_sure &= any("." in found for found, _ in shown.values())
    shown |= {
        arch: each.cuda
        for arch, each in trials.items()
        if each.cuda and arch not in shown and (not shown or len(trials) > 1)
    }
    for arch in ARCHES:
        found, evidence = (
            shown.get(arch)
            or next(iter(shown.values()), None)
            or _known_build(spec, versions["amd64"], own["release"])
            or (spec.stack.cuda, "")
        )
        of_major = sorted((each for each in spec.cuda if each.startswith(f"{found}.")), key=Version)
        cuda = found if "." in found else of_major[0] if of_major else f"{found}.0"
        guessed = cuda not in (found, spec.stack.cuda)
        cudas[arch] = None if guessed else cuda
        origin = (
            f"from {evidence}{', which does not show the minor' * guessed}" if evidence else "the default"
        )
        if "cuda" not in own:
            own["cuda"] = cuda
            new.choices.append(f"CUDA {cuda}, {origin}")
        elif cuda != own["cuda"]:
            own["cuda-by-arch"] = {arch: cuda}
            new.choices.append(f"CUDA {cuda} on {arch}, {origin}")

    named = (canonicalize_name(each.name) for each in (*stack.requires, *stack.brought, *stack.pins))
    present = {*named, *(name for each in trials.values() for name in each.versions)}
    compiling = min(present & {spec.stack.name, *spec.checks.jit.needed_by}, default=None)
    for cuda, arch in {own.get("cuda-by-arch", {}).get(each, own["cuda"]): each for each in ARCHES}.items():
        _set_toolkit(new, spec, cuda, compiling, versions[arch])
    return cudas


def _set_toolkit(
    new: NewConstraints, spec: Spec, cuda: str, compiling: str | None, versions: Versions
) -> None:
    """Gives the image nvcc if a package is `compiling`. An undeclared CUDA follows another of its major."""
    like = cuda if cuda in spec.cuda else next((c for c in spec.cuda if major_of(c) == major_of(cuda)), None)
    inherited = spec.cuda[like].toolkit if like else ()
    toolkit = [each.replace(f"=={like}.", f"=={cuda}.") for each in inherited if compiling]
    of_other_minor = {name for name, version in versions.items() if not str(version).startswith(f"{cuda}.")}
    for part in (
        name.removeprefix("nvidia-cuda-") for name in of_other_minor if name.startswith("nvidia-cuda-")
    ):
        toolkit = [each.replace(f",{part}", "") for each in toolkit]  # That extra would contradict the pin.
    if toolkit and spec.support.compiler in of_other_minor:
        toolkit = [spec.support.compiler, *(each for each in toolkit if "==" not in each)]
    table: Tables = {"toolkit": toolkit} if toolkit else {}
    if cuda != like:
        root = {"toolkit-root": spec.cuda[like].toolkit_root} if like and inherited else {}
        new.own.setdefault("cuda", {})[cuda] = {"driver": driver_floor(cuda, spec) or 0} | table | root
    elif toolkit != list(inherited):
        new.own["remove"].setdefault("cuda", {})[cuda] = ["toolkit"]
        new.own |= {"cuda": new.own.get("cuda", {}) | {cuda: table}} if table else {}
    if toolkit:
        new.choices.append(f"CUDA's compiler is added, since {compiling} compiles kernels at run time")
    elif inherited:
        how = "delete [remove.cuda]" if cuda == like else f'give [cuda."{cuda}"] a `toolkit`'
        new.choices.append(f"the image has no CUDA compiler; if kernels are compiled at run time, {how}")


def _exact_versions(stack: ExistingStack, environment: Environment) -> dict[str, Version]:
    return {
        canonicalize_name(requirement.name): version
        for requirement in (*stack.pins, *stack.brought, *stack.requires)
        if holds(requirement.marker, environment) and (version := _exact_version(requirement))
    }


def _exact_version(requirement: Requirement) -> Version | None:
    if requirement.url:
        parts = parse_filename(Direct.parse(requirement.url).filename)
        return parts[1] if parts and parts[2] else None
    return next(
        (parsed(each.version) for each in requirement.specifier if each.operator in ("==", "===")), None
    )


def _settle_inherited_rules(
    new: NewConstraints,
    spec: Spec,
    versions: Mapping[Arch, Versions],
    cudas: Mapping[Arch, str | None],
    python: str,
) -> None:
    """Removes the rules that go against the user's file, and copies those of the removed release file.

    Where CUDA's minor version is a guess, the rule that holds the runtime to it is removed too.
    """
    own = new.own["stack"]
    for rule in spec.rules:
        file = spec.places["rules", rule.id].file
        in_release_file, conflicts = "/releases/" in file, []
        if "/stacks/" in file and new.own["extends"] == PACKAGED + NO_STACK:
            continue
        for arch in ARCHES:
            cuda = own.get("cuda-by-arch", {}).get(arch, own["cuda"])
            target: Tables = spec.defaults(arch) | {"release": own["release"], "cuda": cuda, "python": python}
            if rule.when.holds(**target):
                pins_runtime = any(base_name(name_of(pin)) == spec.support.runtime for pin in rule.pin)
                guess = "any other minor version of CUDA" if pins_runtime and not cudas[arch] else None
                conflicts.append(_conflict(rule, versions[arch]) or guess)
        if conflict := next(filter(None, conflicts), None):
            new.choices.append(f"without the rule {rule.id}, which rules out {conflict}: {rule.reason}")
        if (conflict or rule.prefer_wheels) and not in_release_file:
            new.own["remove"].setdefault("rules", []).append(rule.id)
        elif in_release_file and conflicts and not conflict:
            new.pins.append(rule.model_dump(mode="json", by_alias=True, exclude_defaults=True))


def _conflict(rule: Rule, versions: Versions) -> str | None:
    """Returns the first of the user's exact pins that the rule would refuse or move."""

    def pinned(text: str) -> bool:
        return name_of(text) in versions and covers(text, name_of(text), versions[name_of(text)])

    conditional = [
        *((each.of, each.with_) for each in rule.override),
        *((each.of, each.with_) for each in rule.pair),
    ]
    wanted = [*rule.pin, *(text for of, text in conditional if of is None or pinned(of))]
    broken = [*filter(pinned, rule.forbid), *(t for t in wanted if name_of(t) in versions and not pinned(t))]
    family = [name for name in rule.same_build if name in versions]
    if len({bool(versions[name].local) for name in family}) > 1:
        broken += [name for name in family if not versions[name].local]
    return next((f"your {name}=={versions[name]}" for name in map(name_of, broken)), None)


def _rules(stack: ExistingStack, source: str) -> list[Tables]:
    """Returns the pins, overrides and hashes as rules. A rule has no markers, so those become its scope."""

    def rule(name: str, reason: str) -> Tables:
        return {"id": f"own-{name}", "reason": f"{source} {reason}", "optional": True}

    wanted = (f" @ {each.url}" if each.url else str(each.specifier) for each in stack.pins)
    pins = [
        (stack.where(each.marker), "pin", canonicalize_name(each.name) + text)
        for each, text in zip(stack.pins, wanted, strict=True)
    ]
    scoped: dict[tuple[tuple[str, str], ...], Tables] = defaultdict(lambda: defaultdict(list))
    rules = []
    for where, action, value in (*pins, *stack.actions):
        if action == "build":
            rules.append(
                rule(f"sdist-{canonicalize_name(value)}", "takes no wheel of it")
                | {"build": {"package": value}}
            )
            continue
        for when in stack.scopes(where):
            scoped[tuple(when.items())][action].append(value)
    for scope, actions in sorted(scoped.items()):
        head = rule("-".join(["pins", *dict(scope).values()]), "has these versions")
        rules.append(head | ({"when": dict(scope)} if scope else {}) | actions)
    for name, build in stack.builds.items():
        head = rule(f"build-{name.replace('*', 'any')}", "builds it so")
        rules.append(head | {"tree-build": {"package": name, **build}})
    return rules + (
        [rule("hashes", "allows only these files") | {"hashes": stack.hashes}] if stack.hashes else []
    )
