"""Requirements that the installed versions do not meet."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from builder.checks.rules.context import RuleContext
from builder.findings import Finding
from builder.inventory.builds import matches_any, with_version
from builder.inventory.model import Installed
from builder.spec.environment import marker_values, parse_requirement, parsed
from builder.spec.fields import MACHINES, covers, name_of

# Where the Python is unknown, a marker counts only if it holds for the oldest and the newest alike.
_ANY_PYTHON = ("3.9", "3.99")


@dataclass(frozen=True)
class Dependency:
    dependent: Installed
    name: str
    accepted: tuple[Requirement, ...]
    """The requirement as written, then the rules' overrides. Any one of them may be met."""


def edges(context: RuleContext) -> list[Dependency]:
    """Returns the requirements of all packages, and of each extra that some package asks for."""
    packages = context.inventory.packages
    environments = _environments(context)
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
    for requirement in edge.accepted:
        if requirement.specifier.contains(version, prereleases=True):
            return True
        # An installed build may not show the local tag that it was published under.
        if not version.local and any(
            each.version.startswith(f"{version}+") for each in requirement.specifier
        ):
            return True
    return False


def _unmet(package: Installed, against: list[Dependency], context: RuleContext) -> Finding:
    dependents = sorted({edge.dependent.name: edge for edge in against}.items())
    wants = "; ".join(
        f"{with_version(edge.dependent)} requires {_plain(edge.accepted[0])}" for _, edge in dependents[:3]
    )
    more = f"; and {len(dependents) - 3} more" if len(dependents) > 3 else ""
    why, certain = "", True
    if all(edge.dependent.presumed for edge in against):
        why, certain = "that is what the published wheel asks for; a build from source may differ", False
    elif matches_any(package.name, context.spec.support.newer_is_safe) and all(
        _newer(package, e) for e in against
    ):
        why, certain = "a later release of this library usually works, but it is not the tested one", False
    wanted = ",".join(dict.fromkeys(str(edge.accepted[-1].specifier) for edge in against))
    return Finding(
        check="rules",
        severity="error" if certain else "warning",
        message=f"{with_version(package)} is installed, but {wants}{more}",
        packages=(package.name, *(name for name, _ in dependents)),
        why=why,
        fix=install_advice(f"{package.name}{wanted}", context),
    )


def install_advice(requirement: str, context: RuleContext) -> str:
    """Returns how to meet a requirement. For the GPU stack, pip may pick another CUDA's build."""
    if context.spec.component_of(name_of(requirement)) and context.cuda:
        smallest = "`gpubake reproduce --fix` finds the smallest change"
        return f"install {requirement} as built for CUDA {context.cuda}; {smallest}"
    return f"pip install '{requirement}'"


def _missing(against: list[Dependency]) -> Finding:
    dependent = against[0].dependent
    wanted = sorted({_plain(edge.accepted[-1]) for edge in against})
    return Finding(
        check="rules",
        severity="warning" if dependent.presumed else "error",
        message=f"{with_version(dependent)} requires what is not installed: {', '.join(wanted)}",
        packages=(*sorted({edge.name for edge in against}), dependent.name),
        fix="pip install " + " ".join(f"'{each}'" for each in wanted),
    )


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
        overrides = [
            each.with_ for each in rule.override if name_of(each.with_) == name and concerns(each.of)
        ]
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


def _environments(context: RuleContext) -> list[dict[str, str]]:
    return [
        marker_values(machine, python)
        for python in ([context.python] if context.python else _ANY_PYTHON)
        for arch, machine in MACHINES.items()
        if context.arch in (None, arch)
    ]
