"""Requirements that the installed versions do not meet."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from builder.checks.report import Reporter
from builder.checks.rules.context import RuleContext
from builder.findings import Finding
from builder.inventory.builds import matches_any, with_version
from builder.inventory.model import Installed
from builder.spec.environment import marker_values, parse_requirement, parsed
from builder.spec.fields import MACHINES, covers, name_of

# Where the Python is unknown, a marker counts only if it holds for the oldest and the newest alike.
_ANY_PYTHON = ("3.9", "3.99")
_finding = Reporter("rules")


@dataclass(frozen=True)
class Dependency:
    dependent: Installed
    name: str
    accepted: tuple[Requirement, ...]
    """The requirement as written, then the rules' overrides. Any one of them may be met."""


def edges(context: RuleContext) -> list[Dependency]:
    """Returns the requirements of all packages, and of each extra that some package asks for."""
    packages = context.inventory.packages
    pythons = [context.python] if context.python else _ANY_PYTHON
    machines = [machine for arch, machine in MACHINES.items() if context.arch in (None, arch)]
    environments = [marker_values(machine, python) for python in pythons for machine in machines]
    pending = [(name, "") for name in packages]
    seen = set(pending)
    found: dict[tuple[str, str], Dependency] = {}
    for name, extra in pending:
        for text in _requires(packages[name], context):
            requirement = parse_requirement(text)
            if not requirement or (name, text) in found or not _holds(requirement, extra, environments):
                continue
            if edge := _edge(packages[name], requirement, context):
                found[name, text] = edge
                asked = {(edge.name, str(canonicalize_name(each))) for each in edge.accepted[0].extras} - seen
                if edge.name in packages:
                    seen |= asked
                    pending += sorted(asked)
    return list(found.values())


def _requires(package: Installed, context: RuleContext) -> Iterable[str]:
    """Returns the package's requirements, or those that a `metadata` rule states in their place."""
    version = parsed(package.version)
    stated = (each for rule in context.rewrites for each in rule.metadata if version)
    fitting = (each.requires for each in stated if covers(each.package, package.name, package.version))
    return next(fitting, package.requires or ())


def judge_requirements(context: RuleContext) -> Iterator[Finding]:
    unmet: dict[str, list[Dependency]] = defaultdict(list)
    missing: dict[str, list[Dependency]] = defaultdict(list)
    for edge in edges(context):
        package = context.inventory.packages.get(edge.name)
        if context.is_absent(edge.name):
            missing[edge.dependent.name].append(edge)
        elif package and (version := parsed(package.version)) and not is_met(edge, version):
            unmet[edge.name].append(edge)
    for name, against in unmet.items():
        yield _unmet(context.inventory.packages[name], against, context)
    yield from map(_missing, missing.values())


def is_met(edge: Dependency, version: Version) -> bool:
    """An installed build may not show the local tag that it was published under, so that is not asked for."""
    specifiers = [requirement.specifier for requirement in edge.accepted]
    if any(each.contains(version, prereleases=True) for each in specifiers):
        return True
    return not version.local and any(s.version.startswith(f"{version}+") for each in specifiers for s in each)


def _unmet(package: Installed, against: list[Dependency], context: RuleContext) -> Finding:
    dependents = dict(sorted({edge.dependent.name: edge for edge in against}.items()))
    wants = [f"{with_version(e.dependent)} requires {_plain(e.accepted[0])}" for e in dependents.values()]
    more = f"; and {len(wants) - 3} more" if len(wants) > 3 else ""
    message = f"{with_version(package)} is installed, but {'; '.join(wants[:3])}{more}"
    doubt, newer_is_safe = "", matches_any(package.name, context.spec.support.newer_is_safe)
    if all(edge.dependent.presumed for edge in against):
        doubt = "that is what the published wheel asks for; a build from source may differ"
    elif newer_is_safe and all(_newer(package, edge) for edge in against):
        doubt = "a later release of this library usually works, but it is not the tested one"
    wanted = ",".join(dict.fromkeys(str(edge.accepted[-1].specifier) for edge in against))
    fix = install_advice(f"{package.name}{wanted}", context)
    return _finding("warning" if doubt else "error", message, doubt, fix, [package.name, *dependents])


def install_advice(requirement: str, context: RuleContext) -> str:
    """Returns how to meet a requirement. For the GPU stack, pip may pick another CUDA's build."""
    if context.spec.component_of(name_of(requirement)) and context.cuda:
        smallest = "`gpubake reproduce --fix` finds the smallest change"
        return f"install {requirement} as built for CUDA {context.cuda}; {smallest}"
    return f"pip install '{requirement}'"


def _missing(against: list[Dependency]) -> Finding:
    dependent = against[0].dependent
    wanted = sorted({_plain(edge.accepted[-1]) for edge in against})
    message = f"{with_version(dependent)} requires what is not installed: {', '.join(wanted)}"
    fix = "pip install " + " ".join(f"'{each}'" for each in wanted)
    packages = [*sorted(edge.name for edge in against), dependent.name]
    return _finding("warning" if dependent.presumed else "error", message, fix=fix, packages=packages)


def _newer(package: Installed, edge: Dependency) -> bool:
    version = Version(package.version)
    bounds = [parsed(each.version.removesuffix(".*")) for each in edge.accepted[0].specifier]
    return all(bound and bound.major == version.major and bound < version for bound in bounds)


def _plain(requirement: Requirement) -> str:
    return f"{canonicalize_name(requirement.name)}{requirement.specifier}"


def _edge(dependent: Installed, requirement: Requirement, context: RuleContext) -> Dependency | None:
    """Returns the requirement as the rules rewrite it, or None if a rule drops it."""
    name: str = canonicalize_name(requirement.name)
    version = parsed(dependent.version)
    accepted = [requirement]

    def concerns(of: str | None) -> bool:
        return of is None or bool(version and covers(of, dependent.name, version))

    for rule in context.rewrites:
        if any(drop.dependency == name and concerns(drop.of) for drop in rule.drop):
            return None
        if rule.replace and rule.replace.name == name and name not in context.inventory.packages:
            name = rule.replace.with_
        overrides = [o.with_ for o in rule.override if name_of(o.with_) == name and concerns(o.of)]
        accepted += map(Requirement, overrides)
        if any(each.whole and each.with_ in overrides for each in rule.override):
            del accepted[0]
    return Dependency(dependent, name, tuple(accepted))


def _holds(requirement: Requirement, extra: str, environments: list[dict[str, str]]) -> bool:
    marker = requirement.marker
    try:
        return not marker or all(marker.evaluate({**each, "extra": extra}) for each in environments)
    except (UndefinedComparison, UndefinedEnvironmentName, InvalidVersion):
        return False
