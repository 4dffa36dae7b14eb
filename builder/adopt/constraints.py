"""The constraints of a project that holds an existing stack and nothing else."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from builder.address import PUBLIC
from builder.adopt.platform import choose_base, detect_cuda
from builder.adopt.stack import ExistingIndex, ExistingStack, holds
from builder.index.settings import index_variable
from builder.inventory.builds import base_name, driver_floor
from builder.spec.fields import MACHINES, covers, name_of
from builder.spec.model import FORMAT, Spec
from builder.spec.positions import PACKAGED
from builder.spec.rules import Rule
from builder.spec.versions import parsed

Tables = dict[str, Any]


@dataclass
class NewConstraints:
    own: Tables
    pins: list[Tables] = field(default_factory=list)
    """Rules that are too long for the project's main file."""
    choices: list[str] = field(default_factory=list)
    """A line for each thing that was decided for the user."""


def constraints_for(stack: ExistingStack, packaged: Spec, root: Path, source: str) -> NewConstraints:
    """Returns the tables of a project in `root`. `source` is the name of the file that `stack` is from."""
    base = choose_base(packaged, stack) or packaged.stack.base
    python = packaged.bases[base].python
    versions = _exact_versions([*stack.pins, *stack.requires], python)
    new = _with_parent(stack, packaged, root, versions)
    if base != packaged.stack.base:
        new.own["stack"]["base"] = base
        new.choices.append(f"Python {python}, on the base {base}")
    elif not choose_base(packaged, stack):
        stack.leave_out(f"Python {stack.requires_python}", "no declared base has it; add one under [bases]")
    cuda, guessed = _set_cuda(new, stack, packaged, versions)

    _settle_inherited_rules(new, packaged, versions, cuda, python, guessed)
    new.pins += _rules(stack, packaged, source)
    for index in stack.indexes:
        table = {"url": _url(stack, index, root), "packages": index.packages}
        new.own.setdefault("indexes", {})[index.name] = table | ({"fallback": True} if index.fallback else {})
        if index.fallback:
            new.choices.append(
                f"the index {index.name} is asked only when the main one has nothing that fits"
            )
    if stack.unsettled:
        new.own["stack"]["unsettled"] = [each.model_dump(exclude_defaults=True) for each in stack.unsettled]
    if not new.own["remove"]:
        del new.own["remove"]
    return new


def _url(stack: ExistingStack, index: ExistingIndex, root: Path) -> str:
    """Returns what may be committed of an index's location, and leaves out its credentials."""
    location, variable = index.location, index_variable(index.name)
    if isinstance(location, Path):
        return os.path.relpath(location, root.resolve())
    if location.has_credentials:
        why = f"put the whole URL in {variable}"
        if location.tokens:
            why += f", or in its `url` with #{PUBLIC} at the end if the path holds no token"
        stack.leave_out(f"the credentials for {location}", why, variable=variable)
    return f"{location}#{PUBLIC}" if location.fragment == PUBLIC else str(location)


def _with_parent(
    stack: ExistingStack, packaged: Spec, root: Path, versions: Mapping[str, Version]
) -> NewConstraints:
    """Returns the parent and [stack]. Only a stack that requires gpubake's main package extends its stack."""
    requires = list(dict.fromkeys(map(str, stack.requires)))
    main = packaged.stack.name
    asked = [each for each in stack.requires if canonicalize_name(each.name) == main]
    limits = [each for each in (*asked, *stack.pins) if canonicalize_name(each.name) == main]
    fitting = [
        v
        for v in (packaged.stack.release, *reversed(list(packaged.releases)))
        if all(v in r.specifier for r in limits)
    ]
    release = str(versions.get(main) or next(iter(fitting), ""))
    if asked and release:
        own = {"name": main, "release": release, "requires": [f"{main}=={{release}}", *requires]}
        remove = {"releases": True, "stack": ["requires"]}
        return NewConstraints({"format": FORMAT, "extends": PACKAGED + main, "stack": own, "remove": remove})
    name = re.sub(r"[^a-z0-9]+", "-", (stack.name or root.resolve().name).lower()).strip("-")
    own = {
        "name": name if name not in ("", main) else "app",
        "release": str(parsed(stack.version or "0") or 0),
        "requires": requires,
    }
    return NewConstraints({"format": FORMAT, "extends": "gpubake:cuda", "stack": own, "remove": {}})


def _set_cuda(
    new: NewConstraints, stack: ExistingStack, packaged: Spec, versions: Mapping[str, Version]
) -> tuple[str, bool]:
    """Sets the CUDA version and its toolkit. Returns that version, and whether its minor is a guess."""
    found, evidence = detect_cuda(packaged, stack, versions) or (packaged.stack.cuda, "")
    of_major = sorted((each for each in packaged.cuda if each.startswith(f"{found}.")), key=Version)
    cuda = found if "." in found else of_major[0] if of_major else f"{found}.0"
    new.own["stack"]["cuda"] = cuda
    guessed = cuda != found and cuda != packaged.stack.cuda
    origin = f"from {evidence}{', which does not show the minor' * guessed}" if evidence else "the default"
    new.choices.append(f"CUDA {cuda}, {origin}")
    names = {canonicalize_name(each.name) for each in (*stack.requires, *stack.pins)}
    if cuda not in packaged.cuda:
        new.own["cuda"] = {cuda: {"driver": driver_floor(cuda, packaged) or 0}}
    elif not packaged.cuda[cuda].toolkit:
        pass
    elif compiling := sorted(names & {packaged.stack.name, *packaged.checks.jit.needed_by}):
        new.choices.append(f"CUDA's compiler is added, since {compiling[0]} compiles kernels at run time")
    else:
        new.own["remove"]["cuda"] = {cuda: ["toolkit"]}
        new.choices.append(
            "no CUDA compiler is added; if kernels are compiled at run time, delete [remove.cuda]"
        )
    return cuda, guessed


def _exact_versions(requirements: Iterable[Requirement], python: str) -> dict[str, Version]:
    return {
        canonicalize_name(requirement.name): version
        for requirement in requirements
        if any(holds(requirement.marker, machine, python) for machine in MACHINES.values())
        for clause in requirement.specifier
        if clause.operator in ("==", "===") and (version := parsed(clause.version))
    }


def _settle_inherited_rules(
    new: NewConstraints,
    packaged: Spec,
    versions: Mapping[str, Version],
    cuda: str,
    python: str,
    guessed: bool,
) -> None:
    """Removes the rules that go against the user's pins, and copies those of the removed release file.

    If CUDA's minor version is `guessed`, the rule that holds the runtime to it is removed too.
    """
    on_stack = new.own["extends"] == PACKAGED + packaged.stack.name
    for rule in packaged.rules:
        file = packaged.places["rules", rule.id].file
        in_release_file = "/releases/" in file
        applies = rule.when.holds(release=new.own["stack"]["release"], cuda=cuda, python=python, features=())
        if not applies or ("/stacks/" in file and not on_stack):
            continue
        conflict = _conflict(rule, versions)
        if guessed and any(base_name(name_of(pin)) == packaged.support.runtime for pin in rule.pin):
            conflict = conflict or "any other minor version of CUDA"
        if conflict:
            new.choices.append(f"without the rule {rule.id}, which rules out {conflict}: {rule.reason}")
            if not in_release_file:
                new.own["remove"].setdefault("rules", []).append(rule.id)
        elif in_release_file:
            new.pins.append(rule.model_dump(mode="json", by_alias=True, exclude_defaults=True))


def _conflict(rule: Rule, versions: Mapping[str, Version]) -> str | None:
    """Returns the first of the user's exact pins that the rule would refuse or move."""

    def pinned(text: str) -> bool:
        return name_of(text) in versions and covers(text, name_of(text), versions[name_of(text)])

    conditional = [(each.of, each.with_) for each in rule.override] + [
        (each.of, each.with_) for each in rule.pair
    ]
    wanted = [*rule.pin, *(text for of, text in conditional if of is None or pinned(of))]
    broken = [*filter(pinned, rule.forbid), *(t for t in wanted if name_of(t) in versions and not pinned(t))]
    return next((f"your {name}=={versions[name]}" for name in map(name_of, broken)), None)


def _rules(stack: ExistingStack, packaged: Spec, source: str) -> list[Tables]:
    """Returns the pins, overrides and hashes as rules. A rule has no markers, so those become its scope."""
    pythons = sorted({base.python for base in packaged.bases.values()}, key=Version)
    scoped: dict[tuple[str, str], Tables] = defaultdict(lambda: defaultdict(list))
    for action, requirements in (("pin", stack.pins), ("override", stack.overrides)):
        for requirement in requirements:
            text = f"{canonicalize_name(requirement.name)}{requirement.specifier}"
            fits = {p: [a for a, m in MACHINES.items() if holds(requirement.marker, m, p)] for p in pythons}
            if len(set(map(tuple, fits.values()))) == 1:
                fits = {"": fits[pythons[0]]}
            for python, arches in fits.items():
                for arch in [""] if len(arches) == len(MACHINES) else arches:
                    scoped[python, arch][action].append(text if action == "pin" else {"with": text})
    rules: list[Tables] = []
    for (python, arch), actions in sorted(scoped.items()):
        when = {key: value for key, value in (("python", python), ("arch", arch)) if value}
        head = {
            "id": "-".join(["own-pins", *when.values()]),
            "reason": f"{source} has these versions",
            "optional": True,
        }
        rules.append(head | ({"when": when} if when else {}) | actions)
    if stack.hashes:
        rules.append(
            {
                "id": "own-hashes",
                "reason": f"{source} allows only these files",
                "optional": True,
                "hashes": stack.hashes,
            }
        )
    return rules
