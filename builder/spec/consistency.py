"""Mistakes that no single table shows: names that are not declared, and rules that cannot both hold."""

from collections import defaultdict
from collections.abc import Collection
from functools import partial
from itertools import combinations, product

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from builder.errors import BadInput
from builder.spec.document import Place, suggest
from builder.spec.fields import ARCHES, specifier
from builder.spec.model import Spec
from builder.spec.rules import Rule
from builder.spec.stack import MAIN_INDEX, NO_INDEX


def check_consistency(spec: Spec) -> None:
    _declared("CUDA", spec.stack.cuda, spec.cuda, spec.place("stack", "cuda"))
    for cuda in spec.stack.cuda_by_arch.values():
        _declared("CUDA", cuda, spec.cuda, spec.place("stack", "cuda-by-arch"))
    _declared("base", spec.stack.base, spec.bases, spec.place("stack", "base"))
    for version, release in spec.releases.items():
        place = partial(spec.place, "releases", version)
        for cuda in release.cuda:
            _declared("CUDA", cuda, spec.cuda, place("cuda"))
        for number, entry in enumerate(release.matrix):
            _declared("CUDA", entry.cuda, spec.cuda, place("matrix", number))
            _declared("GPU", entry.gpu, spec.gpus, place("matrix", number))
    for name in {MAIN_INDEX, *NO_INDEX} & spec.indexes.keys():
        raise BadInput(f"{spec.places['indexes', name]}: the index name {name} is reserved")
    for name, feature in spec.features.items():
        for included in feature.includes:
            _declared("feature", included, spec.features, spec.place("features", name, "includes"))
    for name, feature in spec.features.items():
        if name in spec.with_included(feature.includes):
            raise BadInput(f"{spec.place('features', name, 'includes')}: {name} includes itself")
    scopes = [(rule.when, spec.places["rules", rule.id]) for rule in spec.rules]
    scopes += [(index.when, spec.places["indexes", name]) for name, index in spec.indexes.items()]
    scopes += [(step.when, spec.place("image", "steps", n)) for n, step in enumerate(spec.image.steps)]
    for scope, declared in scopes:
        if declared.packaged:
            continue  # The project has removed that feature or GPU, so no target is in this scope.
        _declared("feature", scope.feature, spec.features, declared.at("when", "feature"))
        for gpu in scope.gpu:
            _declared("GPU", gpu, spec.gpus, declared.at("when", "gpu"))
    _check_contradictions(spec)


def _declared(kind: str, name: str | None, known: Collection[str], place: Place) -> None:
    if name is not None and name not in known:
        raise BadInput(f"{place}: unknown {kind} {name}; {suggest(name, known)}")


def _check_contradictions(spec: Spec) -> None:
    demands: dict[str, list[tuple[Rule, str, Requirement]]] = defaultdict(list)
    for rule in spec.rules:
        for_everybody = [override.with_ for override in rule.override if not override.of]
        for verb, texts in (("pins", (*rule.pin, *for_everybody)), ("forbids", rule.forbid)):
            for requirement in map(Requirement, texts):
                demands[canonicalize_name(requirement.name)].append((rule, verb, requirement))
    for about_one_package in demands.values():
        for pair in combinations(about_one_package, 2):
            (first, verb, pinned), (second, other_verb, other) = sorted(pair, key=lambda d: d[1] != "pins")
            if verb != "pins" or not _overlap(spec, first, second):
                continue
            allowed, named = pinned.specifier.to_range(), other.specifier.to_range()
            if (allowed & named if other_verb == "pins" else allowed - named).is_empty:
                raise BadInput(
                    f"{spec.where(second)}: contradictory rules: no version of {pinned.name} satisfies both",
                    details=[
                        f"rule {first.id} pins {pinned} ({spec.where(first)})",
                        f"rule {second.id} {other_verb} {other} ({spec.where(second)})",
                    ],
                    ways_out=["narrow the `when` of one, so that no target has both", "remove one"],
                )


def _overlap(spec: Spec, *rules: Rule) -> bool:
    """Returns whether a target has both rules. Beside a project's, gpubake's count for default targets."""
    first, second = (rule.when for rule in rules)
    if sum(spec.places["rules", rule.id].packaged for rule in rules) == 1:
        return any(first.holds(**each) and second.holds(**each) for each in map(spec.defaults, ARCHES))
    hardware = [(arch, name) for name, gpu in spec.gpus.items() for arch in gpu.arch]
    if not any(
        first.holds(arch=arch, gpu=gpu) is not False and second.holds(arch=arch, gpu=gpu) is not False
        for arch, gpu in (*hardware, *product(ARCHES, [""]))
    ):
        return False
    for key in ("release", "cuda", "python"):
        one, other = (specifier(getattr(scope, key) or "").to_range() for scope in (first, second))
        if one.is_disjoint(other):
            return False
    return not (first.feature and second.feature and first.feature != second.feature)
