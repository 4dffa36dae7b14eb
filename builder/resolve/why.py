"""Why a lock holds a package at its version. The lock has all that it takes, so no index is asked."""

from dataclasses import dataclass
from typing import Any

from packaging.utils import canonicalize_name
from pydantic_core import to_jsonable_python

from builder.errors import BadInput
from builder.resolve.advice import quote_rule
from builder.resolve.policy import Policy
from builder.resolve.request import declared_roots
from builder.spec.document import Place, suggest
from builder.spec.fields import name_of
from builder.spec.lock import Lock, LockedFile, LockedPackage, asker_of
from builder.spec.model import Spec


@dataclass(frozen=True)
class Explanation:
    file: LockedFile
    chain: tuple[str, ...]
    """The shortest path from a root."""
    others: tuple[str, ...] = ()
    """What else asks for it, or fixes its version."""
    rules: tuple[str, ...] = ()
    declared: Place | None = None
    """Where the root of the chain is written, unless it is from the command line."""


def why_setting(spec: Spec, query: str) -> list[dict[str, Any]]:
    """Returns the values at or under a dotted key such as image.packages, or none if there is no such key."""
    leaves = spec.settings.leaves() if "." in query else ()
    found = ((key, each) for key, each in leaves if f"{key}.".startswith(f"{query}."))
    return [{"key": key, "value": to_jsonable_python(s.value), "where": str(s.place)} for key, s in found]


def why(spec: Spec, lock: Lock, query: str) -> list[Explanation]:
    """Returns an explanation for each locked package that `query` names: a package, variant or component."""
    name = canonicalize_name(query)
    component = spec.components.get(name)
    names = {name, *map(name_of, spec.variants.get(name, ())), *(component.packages if component else ())}
    packages = {package.name: package for package in (*lock.build_packages, *lock.packages)}
    policy = Policy(spec, lock.target)
    found = [_installed(policy, packages, package) for each, package in packages.items() if each in names]
    for runtime in lock.private_runtimes:
        if runtime.donor.name in names:
            chain = (f"it gives {runtime.package} a private {runtime.library}, and is not installed",)
            found.append(Explanation(file=runtime.donor, chain=chain, rules=(runtime.rule,)))
    if not found:
        chain = ("it is the installer inside the build, and is not installed",)
        found = [Explanation(file=each, chain=chain) for each in lock.installers[:1] if each.name in names]
    if not found:
        details = [quote_rule(spec, rule)[0] for rule in policy.rules_about(name)]
        places = (each["where"] for each in why_setting(spec, "image.packages") if each["value"] == query)
        details += [f"it is a Debian package, under image.packages ({place})" for place in places]
        hint = suggest(name, [*packages, *spec.variants, *spec.components])
        raise BadInput(f"the lock for {lock.target} has no {name}; {hint}", details=details)
    return found


def _installed(policy: Policy, packages: dict[str, LockedPackage], package: LockedPackage) -> Explanation:
    def sentence(reason: str) -> str:
        who, _, what = reason.partition(": ")
        parent = packages.get(asker_of(reason))
        return f"{who} {parent.version} requires {what}" if parent else f"{who} requires {what}"

    chains, seen, chain = [[reason] for reason in package.why], {package.name}, list[str]()
    for chain in chains:
        if not (parent := packages.get(asker_of(chain[0]))):
            break
        if parent.name not in seen:
            seen.add(parent.name)
            chains += [[reason, *chain] for reason in parent.why]
    others = [sentence(reason) for reason in package.why if reason not in chain]
    if wanted := policy.release_version(package.name):
        others.insert(0, policy.made_with(wanted))
    place = _root_place(policy, chain[0]) if chain else None
    return Explanation(package, tuple(map(sentence, chain)), tuple(others), package.rules, place)


def _root_place(policy: Policy, reason: str) -> Place | None:
    """Returns where the root requirement in a `why` entry is written or, failing that, its list."""
    asker, _, requirement = reason.partition(": ")
    roots = [(text, keys) for who, text, keys in declared_roots(policy.spec, policy.target) if who == asker]
    for text, keys in reversed(roots):
        name = name_of(requirement)
        if name_of(text.replace("{release}", policy.target.release)) in (name, policy.group(name)):
            return policy.spec.place(*keys)
    return policy.spec.place(*roots[0][1][:-1]) if roots else None
