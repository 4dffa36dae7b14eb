"""The inputs of one solve besides the constraints and the target, and the checksum of all inputs."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path

from builder.resolve.sources.metadata import Answer
from builder.resolve.sources.tree import SourceTree, recipe_for
from builder.spec.lock import Lock, LockedFile, LockedPackage
from builder.spec.model import Spec
from builder.spec.rules import ACTIONS, Rule
from builder.spec.target import Target

AskBackend = Callable[[Spec, Lock, LockedPackage], Answer]
"""Asks the build back end of one of a lock's packages, in a container."""


@dataclass(frozen=True, kw_only=True)
class Request:
    require: tuple[str, ...] = ()
    wheels: Mapping[Path, str] = field(default_factory=dict)
    """Supplied wheels, each with its sha256."""
    sources: tuple[SourceTree, ...] = ()
    as_of: datetime | None = None
    prefer: Mapping[str, str] = field(default_factory=dict)
    """Versions to keep wherever that is possible."""
    prefer_hashes: frozenset[str] = frozenset()
    """Among several files of one version, those to keep."""
    first: tuple[str, ...] = ()
    """Packages to decide before the others, so that the others adapt to them."""
    expected: tuple[str, ...] = ()
    """Packages that will probably be needed. Their pages are fetched at once; the answer is the same."""
    kept: Mapping[str, LockedPackage] = field(default_factory=dict)
    """An earlier lock's packages. Their commits, back ends' answers and build requirements stay."""
    ask_backend: AskBackend | None = None
    any_cuda: bool = False
    """Whether to take wheels whatever their CUDA, as other installers do."""


def build_rules(spec: Spec, target: Target, files: Iterable[LockedFile]) -> list[Rule]:
    """Returns the rules that may shape or forbid the source builds among these files."""
    built = [
        f.name for f in files if isinstance(f, LockedPackage) and f.source and f.source.built_with is not None
    ]
    return [
        rule
        for rule in spec.rules_for(target)
        for globs in [
            (*rule.no_build, *rule.prefer_wheels, *([rule.tree_build.package] if rule.tree_build else []))
        ]
        if any(fnmatchcase(name, glob) for name in built for glob in globs)
    ]


def actions_of(rule: Rule) -> dict[str, object]:
    return rule.model_dump(
        mode="json", include={*ACTIONS, "tree_build", "no_build", "prefer_wheels"}, exclude_defaults=True
    )


def inputs_checksum(spec: Spec, target: Target, request: Request, files: Iterable[LockedFile]) -> str:
    """Returns a checksum of all that can change a solution. A rule's wording and an index's URL cannot.

    The locked files count too, so that a lock that was edited by hand or badly merged is stale.
    """
    files, release = list(files), spec.releases.get(target.release)
    inputs: dict[str, object] = {
        "target": target.as_locked().model_dump(exclude_defaults=True),
        "requires": spec.stack.requires,
        "as-found": spec.stack.as_found
        and spec.stack.as_found.model_dump(mode="json", exclude_defaults=True),
        "features": [spec.features[name].requires for name in target.features],
        "toolkit": spec.cuda[target.cuda].toolkit,
        "versions": release.versions if release else (),
        "variants": spec.variants,
        "needs-cuda": [part.packages for part in spec.components.values() if part.needs_cuda],
        "indexes": [(n, *i.serves) for n, i in spec.indexes.items() if i.when.matches(target)],
        "rules": {
            rule.id: rule.model_dump(include=set(ACTIONS), exclude_defaults=True)
            for rule in spec.rules_for(target)
            if rule.solves
        },
        "installer": spec.image.installer,
        "require": request.require,
        "wheels": sorted(request.wheels.values()),
        "files": sorted((file.name, file.version, file.index, file.filename, file.sha256) for file in files),
    }
    if missing := spec.missing_core(file.name for file in files):
        inputs["missing-core"] = missing  # `core` only ever refuses, so a lock that meets it stays fresh.
    if spec.stack.as_of:
        inputs["as-of"] = spec.stack.as_of.isoformat()
    if rules := build_rules(spec, target, files):
        inputs["builds"] = [spec.sms_for(target), {rule.id: actions_of(rule) for rule in rules}]
    for source in request.sources:
        recipe = recipe_for(spec, target, source)
        built = [source.file, recipe.build, recipe.tree]
        inputs[f"source {source.name}"] = [source.declared.requires, *(each.model_dump() for each in built)]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
