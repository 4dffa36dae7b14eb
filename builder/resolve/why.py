"""Why a lock holds a package at its version. The lock has all that it takes, so no index is asked."""

from collections import deque
from dataclasses import dataclass

from packaging.utils import canonicalize_name
from pydantic_core import to_jsonable_python

from builder.errors import BadInput
from builder.resolve.policy import Policy
from builder.spec.document import Place, suggest
from builder.spec.fields import name_of
from builder.spec.lock import Lock, LockedFile, LockedPackage, asker_of
from builder.spec.model import Spec
from builder.spec.rules import Rule
from builder.spec.target import Target


@dataclass(frozen=True, kw_only=True)
class Explanation:
    file: LockedFile
    chain: tuple[str, ...]
    """The shortest path from a root."""
    others: tuple[str, ...] = ()
    """What else asks for it, or fixes its version."""
    rules: tuple[Rule, ...] = ()
    declared: Place | None = None
    """Where the root of the chain is written, unless it is from the command line."""


@dataclass(frozen=True)
class SettingOrigin:
    key: str
    value: object
    place: Place


def why_setting(spec: Spec, query: str) -> list[SettingOrigin]:
    """Returns the values at or under a dotted key such as image.packages, or none if there is no such key."""
    leaves = spec.settings.leaves() if "." in query else ()
    return [
        SettingOrigin(k, to_jsonable_python(each.value), each.place)
        for k, each in leaves
        if f"{k}.".startswith(f"{query}.")
    ]


def why(spec: Spec, lock: Lock, query: str) -> list[Explanation]:
    """Returns an explanation for each locked package that `query` names: a package, variant or component."""
    name = canonicalize_name(query)
    component = spec.components.get(name)
    names = {name, *map(name_of, spec.variants.get(name, ())), *(component.packages if component else ())}
    packages = {package.name: package for package in (*lock.build_packages, *lock.packages)}
    found = [_installed(spec, lock, packages, package) for each, package in packages.items() if each in names]
    for runtime in lock.private_runtimes:
        if runtime.donor.name in names:
            chain = (f"it gives {runtime.package} a private {runtime.library}, and is not installed",)
            found.append(Explanation(file=runtime.donor, chain=chain, rules=_rules(spec, (runtime.rule,))))
    if not found:
        chain = ("it is the installer inside the build, and is not installed",)
        found = [Explanation(file=each, chain=chain) for each in lock.installers[:1] if each.name in names]
    if not found:
        about = Policy(spec, lock.target).rules_about(name)
        rules = [f"rule {rule.id} ({spec.where(rule)}): {rule.reason}" for rule in about]
        known = [*packages, *spec.variants, *spec.components]
        raise BadInput(
            f"the lock for {lock.target} has no {name}; {suggest(name, known)}",
            details=[*rules, *_debian_packages(spec, query)],
        )
    return found


def _installed(
    spec: Spec, lock: Lock, packages: dict[str, LockedPackage], package: LockedPackage
) -> Explanation:
    def asker(reason: str) -> LockedPackage | None:
        return packages.get(asker_of(reason))

    def sentence(reason: str) -> str:
        who, _, what = reason.partition(": ")
        parent = asker(reason)
        return f"{who} {parent.version} requires {what}" if parent else f"{who} requires {what}"

    chains, seen = deque([reason] for reason in package.why), {package.name}
    chain: list[str] = []
    while chains and (parent := asker((chain := chains.popleft())[0])):
        if parent.name not in seen:
            seen.add(parent.name)
            chains.extend([reason, *chain] for reason in parent.why)
    others = [sentence(reason) for reason in package.why if reason not in chain]
    if wanted := Policy(spec, lock.target).release_version(package.name):
        place = spec.place("releases", lock.target.release, "versions")
        others.insert(0, f"release {lock.target.release} was made with {wanted} ({place})")
    return Explanation(
        file=package,
        chain=tuple(map(sentence, chain)),
        others=tuple(others),
        rules=_rules(spec, package.rules),
        declared=_root_place(spec, lock.target, chain[0]) if chain else None,
    )


def _root_place(spec: Spec, target: Target, reason: str) -> Place | None:
    """Returns where the root requirement in a `why` entry is written."""
    asker, _, requirement = reason.partition(": ")
    lists = {
        "the stack": (("stack", "requires"), spec.stack.requires),
        f"CUDA {target.cuda}": (("cuda", target.cuda, "toolkit"), spec.cuda[target.cuda].toolkit),
        **{f"--with {n}": (("features", n, "requires"), f.requires) for n, f in spec.features.items()},
    }
    if asker not in lists:
        return None
    keys, texts = lists[asker]
    name = name_of(requirement)
    written = [name_of(text.replace("{release}", target.release)) for text in texts]
    matches = [number for number, each in enumerate(written) if each in (name, spec.groups.get(name))]
    return spec.place(*keys, *matches[-1:])


def _debian_packages(spec: Spec, name: str) -> list[str]:
    found = (each for each in why_setting(spec, "image.packages") if each.value == name)
    return [f"it is a Debian package, under image.packages ({each.place})" for each in found]


def _rules(spec: Spec, ids: tuple[str, ...]) -> tuple[Rule, ...]:
    return tuple(filter(None, map(spec.rule, ids)))
