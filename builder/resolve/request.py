"""The inputs of one solve besides the constraints and the target, and the checksum of all inputs."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from builder.resolve.sources.tree import SourceTree, recipe_for
from builder.spec.lock import LockedFile
from builder.spec.model import Spec
from builder.spec.rules import ACTIONS
from builder.spec.target import Target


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
        "indexes": [(n, i.packages, i.fallback) for n, i in spec.indexes.items() if i.when.matches(target)],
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
    for source in request.sources:
        recipe = recipe_for(spec, target, source)
        built = [source.file, recipe.build, recipe.tree]
        inputs[f"source {source.name}"] = [source.requires, *(each.model_dump() for each in built)]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
