"""What a lock records of the settings that its project inherits, so that a change to one can be named."""

from collections.abc import Iterator

from builder.cache import key_of
from builder.resolve.request import actions_of, build_rules
from builder.spec.document import Key, Place
from builder.spec.lock import Lock
from builder.spec.model import Spec

_SOLVED_FROM = ("stack", "releases", "rules", "features", "cuda", "variants", "components", "indexes")
_DIGITS = 12


def with_inherited(spec: Spec, lock: Lock) -> Lock:
    """Returns the lock with `inherited` and `own-inputs` filled in. They are empty without `extends`."""
    lines = [f"{digest} {name}" for name, (digest, _) in _inherited(spec, lock).items()]
    return lock.model_copy(
        update={
            "inherited": tuple(sorted(lines, key=lambda line: line[_DIGITS:])),
            "own_inputs": own_inputs(spec, lock),
        }
    )


def own_inputs(spec: Spec, lock: Lock) -> str | None:
    """Returns a checksum of the locked files, and of the inputs that do not come with gpubake."""
    if not spec.parents:
        return None
    settings = sorted(
        (name, key_of(value)) for name, value, place in _inputs(spec, lock) if not place.packaged
    )
    removed = [
        [each.data.get(key) for key in _SOLVED_FROM] for each in spec.removals if not each.place.packaged
    ]
    files = [(file.name, file.version, file.index, file.filename, file.sha256) for file in lock.files]
    return key_of(settings, [each for each in removed if any(each)], len(spec.parents), files)


def inherited_changes(spec: Spec, lock: Lock) -> list[str]:
    """Returns a line for each inherited input that differs from what the lock was solved from."""
    if lock.own_inputs is None:
        return []
    before = {name: digest for digest, _, name in (line.partition(" ") for line in lock.inherited)}
    now = _inherited(spec, lock)
    own = {name: place for name, _, place in _inputs(spec, lock) if name not in now}
    lines = [
        f"the inherited {name} ({place}) {'has changed' if name in before else 'is new'}"
        for name, (digest, place) in now.items()
        if before.get(name) != digest
    ]
    return lines + [
        f"the inherited {name} {f'is replaced at {own[name]}' if name in own else 'is gone'}"
        for name in before
        if name not in now
    ]


def _inherited(spec: Spec, lock: Lock) -> dict[str, tuple[str, Place]]:
    return {
        name: (key_of(value)[:_DIGITS], place)
        for name, value, place in _inputs(spec, lock)
        if place.packaged or place.project != spec.folder.parent
    }


def _inputs(spec: Spec, lock: Lock) -> Iterator[tuple[str, object, Place]]:
    """Yields each setting that can change the target's solution: its name, its value and its place."""
    target, building = lock.target, build_rules(spec, lock.target, lock.packages)
    release = spec.releases.get(target.release)
    lists: dict[tuple[Key, ...], tuple[str, ...]] = {
        ("stack", "requires"): spec.stack.requires,
        ("cuda", target.cuda, "toolkit"): spec.cuda[target.cuda].toolkit if target.cuda in spec.cuda else (),
        ("releases", target.release, "versions"): release.versions if release else (),
        **{("features", n, "requires"): f.requires for n, f in spec.features.items() if n in target.features},
    }
    for keys, texts in lists.items():
        for number, text in enumerate(texts):
            yield f"requirement {text}", text, spec.place(*keys, number)
    for rule in (each for each in spec.rules_for(target) if each.solves or each in building):
        yield f"rule {rule.id}", actions_of(rule), spec.places["rules", rule.id]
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
