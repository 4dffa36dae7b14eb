"""The inputs of one solve, and the checksums by which a lock shows which of them have changed since."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path

from builder.cache import key_of
from builder.resolve.sources.metadata import Answer
from builder.resolve.sources.tree import SourceTree, recipe_for
from builder.spec.document import Key, Place
from builder.spec.lock import Lock, LockedFile, LockedPackage
from builder.spec.model import Spec
from builder.spec.rules import ACTIONS, Rule
from builder.spec.target import Target

AskBackend = Callable[[Spec, Lock, LockedPackage], Answer]
"""Asks the build back end of one of a lock's packages, in a container."""

_SOLVED_FROM = ("stack", "releases", "rules", "features", "cuda", "variants", "components", "indexes")
_DIGITS = 12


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


def declared_roots(spec: Spec, target: Target) -> Iterator[tuple[str, str, tuple[Key, ...]]]:
    """Yields each root requirement in constraints/: a label for what asks for it, its text and its keys."""
    toolkit = spec.cuda[target.cuda].toolkit if target.cuda in spec.cuda else ()
    lists: list[tuple[str, tuple[str, ...], tuple[Key, ...]]] = [
        ("the stack", spec.stack.requires, ("stack", "requires")),
        (f"CUDA {target.cuda}", toolkit, ("cuda", target.cuda, "toolkit")),
    ]
    for name in (each for each in target.features if each in spec.features):
        lists.append((f"--with {name}", spec.features[name].requires, ("features", name, "requires")))
    for asker, texts, keys in lists:
        yield from ((asker, text, (*keys, number)) for number, text in enumerate(texts))


def inputs_checksum(spec: Spec, target: Target, request: Request, files: Iterable[LockedFile]) -> str:
    """Returns a checksum of all that can change a solution. A rule's wording and an index's URL cannot.

    The locked files count too, so that a lock that was edited by hand or badly merged is stale.
    """
    files, release, as_found = list(files), spec.releases.get(target.release), spec.stack.as_found
    solving = (rule for rule in spec.rules_for(target) if rule.solves)
    inputs: dict[str, object] = {
        "target": target.as_locked().model_dump(exclude_defaults=True),
        "requires": spec.stack.requires,
        "as-found": as_found and as_found.model_dump(mode="json", exclude_defaults=True),
        "features": [spec.features[name].requires for name in target.features],
        "toolkit": spec.cuda[target.cuda].toolkit,
        "versions": release.versions if release else (),
        "variants": spec.variants,
        "needs-cuda": [part.packages for part in spec.components.values() if part.needs_cuda],
        "indexes": [(n, *i.serves) for n, i in spec.indexes.items() if i.when.matches(target)],
        "rules": {rule.id: rule.model_dump(include=set(ACTIONS), exclude_defaults=True) for rule in solving},
        "installer": spec.image.installer,
        "require": request.require,
        "wheels": sorted(request.wheels.values()),
        "files": sorted(map(_identity, files)),
    }
    if missing := spec.missing_core(file.name for file in files):
        inputs["missing-core"] = missing  # `core` only ever refuses, so a lock that meets it stays fresh.
    if spec.stack.as_of:
        inputs["as-of"] = spec.stack.as_of.isoformat()
    if rules := {rule.id: _actions(rule) for rule in _build_rules(spec, target, files)}:
        inputs["builds"] = [spec.sms_for(target), rules]
    for source in request.sources:
        recipe = recipe_for(spec, target, source)
        built = [source.file, recipe.build, recipe.tree]
        inputs[f"source {source.name}"] = [source.declared.requires, *(each.model_dump() for each in built)]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def _identity(file: LockedFile) -> tuple[str, ...]:
    return file.name, file.version, file.index, file.filename, file.sha256


def _build_rules(spec: Spec, target: Target, files: Iterable[LockedFile]) -> Iterator[Rule]:
    """Yields the rules that may shape or forbid the source builds among these files."""
    sources = ((file.name, file.source) for file in files if isinstance(file, LockedPackage))
    built = [name for name, source in sources if source and source.built_with is not None]
    for rule in spec.rules_for(target) if built else ():
        globs = (*rule.no_build, *rule.prefer_wheels, *([rule.tree_build.package] if rule.tree_build else []))
        if any(fnmatchcase(name, glob) for name in built for glob in globs):
            yield rule


def _actions(rule: Rule) -> dict[str, object]:
    keys = {*ACTIONS, "tree_build", "no_build", "prefer_wheels"}
    return rule.model_dump(mode="json", include=keys, exclude_defaults=True)


def with_inherited(spec: Spec, lock: Lock) -> Lock:
    """Returns the lock with `inherited` and `own-inputs` filled in. They are empty without `extends`."""
    lines = tuple(f"{digest} {name}" for name, (digest, _) in sorted(_inherited(spec, lock).items()))
    return lock.model_copy(update={"inherited": lines, "own_inputs": own_inputs(spec, lock)})


def own_inputs(spec: Spec, lock: Lock) -> str | None:
    """Returns a checksum of the locked files, and of the inputs that do not come with gpubake."""
    if not spec.parents:
        return None
    own = sorted((name, key_of(value)) for name, value, place in _settings(spec, lock) if not place.packaged)
    removed = ([*map(each.data.get, _SOLVED_FROM)] for each in spec.removals if not each.place.packaged)
    return key_of(own, list(filter(any, removed)), len(spec.parents), list(map(_identity, lock.files)))


def inherited_changes(spec: Spec, lock: Lock) -> list[str]:
    """Returns a line for each inherited input that differs from what the lock was solved from."""
    if lock.own_inputs is None:
        return []
    before = {name: digest for digest, _, name in (line.partition(" ") for line in lock.inherited)}
    now, lines = _inherited(spec, lock), []
    places = {name: place for name, _, place in _settings(spec, lock)}
    for name, (digest, place) in now.items():
        if before.get(name) != digest:
            lines.append(f"the inherited {name} ({place}) {'has changed' if name in before else 'is new'}")
    for name in (each for each in before if each not in now):
        lines.append(f"the inherited {name} is {f'replaced at {places[name]}' if name in places else 'gone'}")
    return lines


def _inherited(spec: Spec, lock: Lock) -> dict[str, tuple[str, Place]]:
    return {
        name: (key_of(value)[:_DIGITS], place)
        for name, value, place in _settings(spec, lock)
        if place.packaged or place.project != spec.folder.parent
    }


def _settings(spec: Spec, lock: Lock) -> Iterator[tuple[str, object, Place]]:
    """Yields each setting that can change the target's solution: its name, its value and its place."""
    target, release = lock.target, spec.releases.get(lock.target.release)
    for _, text, keys in declared_roots(spec, target):
        yield f"requirement {text}", text, spec.place(*keys)
    for number, text in enumerate(release.versions if release else ()):
        yield f"requirement {text}", text, spec.place("releases", target.release, "versions", number)
    building = list(_build_rules(spec, target, lock.packages))
    for rule in (each for each in spec.rules_for(target) if each.solves or each in building):
        yield f"rule {rule.id}", _actions(rule), spec.places["rules", rule.id]
    for name, choices in spec.variants.items():
        yield f"variant {name}", choices, spec.place("variants", name)
    for name, component in spec.components.items():
        if component.needs_cuda:
            yield f"component {name}", component.packages, spec.place("components", name)
    for name, index in spec.indexes.items():
        if index.when.matches(target):
            yield f"index {name}", index.serves, spec.place("indexes", name)
    if spec.stack.as_of:
        yield "as-of", spec.stack.as_of.isoformat(), spec.place("stack", "as-of")
    if "installer" in spec.image.model_fields_set:
        yield "installer", spec.image.installer, spec.place("image", "installer")
