"""The rules, for locks, images, folders and pastes. A certain fault is an error, a likely one a warning."""

import re
from collections.abc import Iterator
from dataclasses import replace

from packaging.requirements import Requirement

from builder.checks.report import Reporter
from builder.checks.rules.context import RuleContext
from builder.checks.rules.cuda import judge_cuda
from builder.checks.rules.requirements import install_advice, judge_requirements
from builder.findings import Finding, Severity
from builder.inventory.builds import with_version
from builder.inventory.model import Installed, Inventory
from builder.spec.environment import parsed
from builder.spec.fields import covers, name_of
from builder.spec.model import Spec
from builder.spec.rules import Rule
from builder.spec.target import Target

_finding = Reporter("rules")


def judge(inventory: Inventory, spec: Spec, target: Target | None = None) -> list[Finding]:
    """The `rules` check, and as much of `cudart`, `linkage` and `files` as a package list shows.

    The target defaults to the lock's. With neither, the rules see only what the inventory shows.
    """
    context = RuleContext(inventory, spec, target or (inventory.lock.target if inventory.lock else None))
    findings = list(judge_cuda(context))
    for rule, certain in context.rules:
        for finding in _broken(rule, certain, context):
            _add(finding, findings)
    findings += judge_requirements(context)
    blamed = {name for finding in findings for name in finding.packages[:1] if finding.check == "rules"}
    findings += (each for each in _unlike_release(context) if each.packages[0] not in blamed)
    return sorted(findings, key=lambda finding: finding.severity != "error")


def judge_variables(inventory: Inventory, spec: Spec, target: Target) -> Iterator[Finding]:
    """Yields a warning for each rule whose `image-env` an image leaves unset."""
    context = RuleContext(inventory, spec, target)
    versions = {name: each.version for name, each in inventory.packages.items() if parsed(each.version)}
    for rule in (rule for rule, certain in context.rules if certain):
        if unset := {k: v for k, v in rule.env_beside(versions).items() if k not in inventory.env}:
            message, names = f"the image does not set {', '.join(unset)}", filter(None, [rule.if_installed])
            fix = f"set {' and '.join(map('='.join, unset.items()))}"
            yield _finding("warning", message, context.why(rule), fix, map(name_of, names), rule=rule.id)


def _add(finding: Finding, findings: list[Finding]) -> None:
    """Appends a rule's finding, or gives its reason to a `cudart` error about the same packages."""
    for number, known in enumerate(findings):
        errors = known.severity == finding.severity == "error"
        if errors and known.check == "cudart" and {*finding.packages} <= {*known.packages}:
            findings[number] = replace(known, why=finding.why, rule=finding.rule)
            return
    findings.append(finding)


def _broken(rule: Rule, certain: bool, context: RuleContext) -> Iterator[Finding]:
    advisory = rule.id in context.spec.support.advisory
    if advisory and not certain:
        return
    enforcer = context.spec.support.refused_by.get(rule.id)
    tolerated = advisory or enforcer not in (None, *context.inventory.packages)
    severity: Severity = "error" if certain and not tolerated else "warning"

    def finding(message: str, packages: list[Installed], fix: str) -> Finding:
        why = context.why(rule)
        if not certain:
            why += f". That rule holds for {_scope(rule)}, and whether that is so here is not known"
        return _finding(severity, message, why, fix, [package.name for package in packages], rule=rule.id)

    if outside := [(p, pin) for pin in rule.pin if (p := _versioned(pin, context)) and not _fits(pin, p)]:
        faults = (f"{with_version(p)} is outside {Requirement(pin).specifier}" for p, pin in outside)
        pins = " ".join(f"'{pin}'" for _, pin in outside)
        yield finding("; ".join(faults), [package for package, _ in outside], f"pip install {pins}")
    for forbidden in rule.forbid:
        if (package := _versioned(forbidden, context)) and _fits(forbidden, package):
            versions = Requirement(forbidden).specifier
            fix = f"install a version outside {versions}" if versions else f"do without {package.name}"
            ends = f"; the rule ends with {rule.until}" if rule.until else ""
            yield finding(f"{with_version(package)} is known to be bad here", [package], fix + ends)
    for pair in rule.pair:
        owner, other = _versioned(pair.of, context), _versioned(pair.with_, context)
        if owner and other and _fits(pair.of, owner) and not _fits(pair.with_, other):
            message = f"{with_version(owner)} needs {pair.with_}, and {with_version(other)} is installed"
            found = finding(message, [other, owner], install_advice(pair.with_, context))
            if _is_own_build(owner) or _is_own_build(other):
                found = replace(found, severity="warning", why=f"{found.why}. A build from source may differ")
            yield found
    members = [package for name in rule.together if (package := _versioned(name, context))]
    if behind := [package for package in members if parsed(_public(package)) != parsed(_public(members[0]))]:
        message = f"these must share one version: {', '.join(map(with_version, members))}"
        names = " and ".join(package.name for package in behind)
        yield finding(message, members, f"install version {_public(members[0])} of {names}")


def _is_own_build(package: Installed) -> bool:
    """Returns whether the package is a checkout, or has a local tag that is not a CUDA version alone."""
    return package.editable or not re.fullmatch(r"(?:cu\d+|cpu)?", package.version.partition("+")[2])


def _unlike_release(context: RuleContext) -> Iterator[Finding]:
    """Yields a warning for each CUDA package whose version is not the one in the release's file."""
    spec = context.spec
    release = spec.releases.get(context.release or "")
    for wanted in release.versions if release else ():
        package = _versioned(wanted, context)
        pinned = any(name_of(pin) == name_of(wanted) for rule, _ in context.rules for pin in rule.pin)
        if package and package.name in spec.needs_cuda and not pinned and not _fits(wanted, package):
            but = f"but release {context.release} goes with {wanted}"
            message, fix = f"{with_version(package)} is installed, {but}", install_advice(wanted, context)
            why = "extensions fail with undefined symbols beside versions they were not built against"
            yield _finding("warning", message, why, fix, [package.name, spec.stack.name])


def _versioned(requirement: str, context: RuleContext) -> Installed | None:
    """The package that a requirement names, if it is there with a version that can be compared."""
    package = context.inventory.packages.get(name_of(requirement))
    return package if package and parsed(package.version) else None


def _fits(requirement: str, package: Installed) -> bool:
    return covers(requirement, package.name, package.version)


def _public(package: Installed) -> str:
    return package.version.partition("+")[0]


def _scope(rule: Rule) -> str:
    given = rule.when.model_dump(exclude_defaults=True)
    return ", ".join(f"{key} {v if isinstance(v, str) else ' or '.join(v)}" for key, v in given.items())
