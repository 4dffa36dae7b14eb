"""The solver's entry point: a target and its indexes become a verified lock."""

import contextlib
import logging
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from packaging.version import Version

from builder import progress
from builder.errors import BadInput, CannotRun, GpubakeError, NoSolution
from builder.http import CONNECTIONS
from builder.index.indexes import Indexes
from builder.index.prefetch import Prefetcher
from builder.resolve.clashes import settle_clashes, with_shared_files
from builder.resolve.core import require_core
from builder.resolve.finder import Finder, supplied_files
from builder.resolve.graph import Candidate, Graph, Node
from builder.resolve.policy import Edge, Policy
from builder.resolve.provider import quick_search
from builder.resolve.refusal import refusal
from builder.resolve.request import Request, inputs_checksum
from builder.resolve.search import Unsatisfiable, complete_search
from builder.resolve.sources.metadata import Answer
from builder.resolve.sources.reader import SourceReader
from builder.resolve.sources.tree import SourceTree, TreeRecipe, recipe_for
from builder.resolve.tools import lock_installers, lock_runtime
from builder.resolve.verify import InvalidSolution, SolvedPackage, verify
from builder.spec.environment import parse_requirement
from builder.spec.fields import name_of
from builder.spec.lock import STRAY, Lock, LockedPackage, LockedTree
from builder.spec.model import Spec
from builder.spec.stack import NO_INDEX, SUPPLIED
from builder.spec.target import Target

log = logging.getLogger(__name__)

Solution = dict[str, SolvedPackage]

_MAX_FAULTS = 30


def solve(spec: Spec, target: Target, indexes: Indexes, request: Request | None = None) -> Lock:
    """Returns the target's lock. Raises NoSolution only after the complete search has failed.

    A source whose metadata is not static is first solved with a guess. Its back end is then asked, beside the
    packages of that solution, and the search runs again with the answer.
    """
    request = request or Request()
    supplied = {*supplied_files(request), *(tree.name for tree in request.sources)}
    _require_settled(spec, supplied)
    reader = SourceReader(indexes, request.kept)
    while True:
        finder, solution = find_solution(spec, target, indexes, request, reader)
        lock = _lock(finder, solution)
        _require_settled(spec, supplied, {each.name for each in lock.files if each.index not in NO_INDEX})
        sources = (finder.source(solved.dist) for solved in solution.values())
        guessed = {each.name for each in sources if each and not each.declared.static} - supplied
        if not guessed:
            break
        for package in (each for each in lock.packages if each.name in guessed):
            reader.answers[package.sha256] = _ask(spec, lock, package, request)
    require_core(finder, solution)
    _report(finder, solution)
    return lock


def find_solution(
    spec: Spec,
    target: Target,
    indexes: Indexes,
    request: Request,
    reader: SourceReader,
    *,
    explain: bool = True,
) -> tuple[Finder, Solution]:
    """Returns the packages to install, without asking any back end. Raises NoSolution if there are none."""
    policy = Policy(spec, target, request.require, supplied_files(request).keys(), request.sources)
    while True:
        finder = Finder(policy, indexes, request, reader)
        try:
            solution = _search(finder, explain)
        except NoSolution:
            if not finder.discovered:
                raise
        if not finder.discovered:
            return finder, solution
        policy.direct = policy.direct | finder.discovered


def cuda_with_solution(
    indexes: Indexes, request: Request, reader: SourceReader, versions: Iterable[str]
) -> str | None:
    """Returns the first of these CUDA versions on which the target's requirements can be met."""
    spec = indexes.spec
    for cuda in versions:
        target = indexes.target.model_copy(update={"cuda": cuda})
        if not target.gpu or spec.gpus[target.gpu].runs(cuda):
            with contextlib.suppress(GpubakeError):
                find_solution(
                    spec, target, Indexes(spec, target, client=indexes.client), request, reader, explain=False
                )
                return cuda
    return None


def _search(finder: Finder, explain: bool) -> Solution:
    """With `explain`, a refusal has every package that does not fit, and a CUDA on which all do."""
    spec, target, indexes = finder.policy.spec, finder.policy.target, finder.indexes
    with progress.bar(f"Resolving {target.name}") as bar, Prefetcher(CONNECTIONS) as prefetcher:
        installer = name_of(spec.image.installer)
        prefetcher.start(lambda: indexes.releases(indexes.names_for(installer)[0], installer))
        graph = Graph(finder, prefetcher, bar)
        if chosen_nodes := quick_search(graph):
            with contextlib.suppress(InvalidSolution):
                return _verified(graph, chosen_nodes)
        try:
            return _verified(graph, complete_search(graph))
        except Unsatisfiable as failure:
            ends = [failure.dead_end]
        while explain and len(ends) < _MAX_FAULTS and not (ends[-1].chosen or ends[-1].node.kind == "shared"):
            rest = Graph(finder, prefetcher, bar, {each.node.name for each in ends})
            try:
                with contextlib.suppress(CannotRun):
                    quick_search(rest) or complete_search(rest)
                break
            except Unsatisfiable as failure:
                ends.append(failure.dead_end)
    about_cuda = finder.other_cuda or any(
        r.when.cuda for e in ends for r in finder.policy.rules_about(e.node.name)
    )
    free = explain and about_cuda and not (target.base_toolkit or finder.policy.is_for_build)
    others = sorted(spec.cuda.keys() - {target.cuda}, key=Version) if free else []
    raise refusal(graph, ends, cuda_with_solution(indexes, finder.request, finder.reader, others))


def _verified(graph: Graph, chosen_nodes: dict[Node, Candidate]) -> Solution:
    chosen = {
        node.name: each.dist for node, each in chosen_nodes.items() if each.dist and node.kind == "package"
    }
    variants = {
        node.name: Edge(each.dist.name, extras=tuple(filter(None, each.detail.split(","))))
        for node, each in chosen_nodes.items()
        if each.dist and node.kind == "variant"
    }
    return verify(graph.finder, chosen, variants)


def _lock(finder: Finder, solution: Solution) -> Lock:
    policy, target = finder.policy, finder.policy.target
    wheels = [each.dist.file for each in solution.values() if each.dist.file and not each.dist.is_built]
    facts = with_shared_files(finder.indexes.client, wheels)
    clashes = settle_clashes(policy, facts)
    for clash in clashes:
        solution[clash.winner].rules.update([clash.rule] if clash.rule and clash.rule != STRAY else [])
    private = {name: rule for name in sorted(facts) if (rule := policy.private_runtime(name, facts[name]))}
    for name, rule in private.items():
        solution[name].rules.add(rule.id)
    runtimes = tuple(filter(None, (lock_runtime(finder, rule) for rule in private.values())))
    packages = {name: _package(finder, solution[name]) for name in sorted(solution)}
    tools: dict[tuple[str, str], LockedPackage] = {}
    for name, solved in sorted(solution.items()):
        if source := finder.source(solved.dist):
            packages[name] = _with_build(finder, solution, packages[name], source, tools)
    _require_compilers(finder, solution, packages.values())
    build_packages = tuple(tools[key] for key in sorted(tools))
    installers = lock_installers(finder)
    files = [*packages.values(), *build_packages, *installers, *(runtime.donor for runtime in runtimes)]
    return Lock(
        format=3 if any(each.source or each.url for each in (*packages.values(), *build_packages)) else 1,
        inputs=inputs_checksum(policy.spec, target, finder.request, files),
        target=target.as_locked(),
        packages=tuple(packages.values()),
        build_packages=build_packages,
        installers=installers,
        private_runtimes=runtimes,
        clashes=clashes,
    )


def _package(finder: Finder, solved: SolvedPackage) -> LockedPackage:
    dist, policy = solved.dist, finder.policy
    facts, stated = finder.facts(dist), policy.stated(dist.name, dist.version)
    majors = facts.majors if facts else ()
    rules = [*(() if policy.as_found else policy.limiting_rules(dist.name)), dist.rule, stated and stated[0]]
    return LockedPackage(
        **dict(finder.locked(dist)),
        cuda=policy.target.cuda_major if policy.target.cuda_major in majors else max(majors, default=None),
        why=tuple(dict.fromkeys(solved.why)),
        rules=tuple(sorted(solved.rules | {rule.id for rule in rules if rule})),
    )


def _with_build(
    finder: Finder,
    solution: Solution,
    package: LockedPackage,
    source: SourceTree,
    tools: dict[tuple[str, str], LockedPackage],
) -> LockedPackage:
    """Returns the package with its recipe. Adds to `tools` what its build has and the image lacks."""
    policy, rule = finder.policy, solution[package.name].dist.rule
    build = rule.build if rule else None
    if build and "build_requires" in build.model_fields_set:
        source = replace(
            source, declared=source.declared.model_copy(update={"build_requires": build.build_requires})
        )
    recipe = recipe_for(policy.spec, policy.target, source, lambda name: any(finder.distributions(name)))
    seen = _build_environment(finder, solution, package.name, recipe, sees_all=bool(build or policy.as_found))
    for name, each in seen.items():
        if name not in solution or solution[name].dist.version != each.dist.version:
            tool = _package(finder, each)
            earlier = tools.get((name, tool.version), tool)
            tools[name, tool.version] = earlier.model_copy(
                update={"why": tuple(dict.fromkeys(earlier.why + tool.why))}
            )
    changes: dict[str, object] = {"built_with": tuple(f"{n}=={seen[n].dist.version}" for n in sorted(seen))}
    if build:
        changes |= {"git": build.git, "commit": build.commit, "env": recipe.build.env | build.env}
        changes |= {"requires": build.requires or recipe.build.requires}
    is_plain_sdist = package.size and package.index != SUPPLIED and recipe.tree == LockedTree()
    return package.model_copy(
        update={
            "rules": tuple(sorted({*package.rules, *(each.id for each in recipe.rules)})),
            "source": recipe.build.model_copy(update=changes),
            "tree": None if is_plain_sdist or (build and recipe.tree == LockedTree()) else recipe.tree,
        }
    )


def _build_environment(
    finder: Finder, solution: Solution, name: str, recipe: TreeRecipe, sees_all: bool
) -> Solution:
    """Returns the wheels that a build sees. They are solved apart, and move nothing in the image."""
    wheels = {each: solved for each, solved in solution.items() if not solved.dist.is_built}
    declared = set(map(name_of, recipe.build.build_requires))
    given = {each for action in recipe.actions for each in action.locked} & wheels.keys()
    names = sorted(wheels if sees_all else given | ((recipe.imports - declared) & wheels.keys()))
    for each in names:
        names += sorted((solution[each].requires & wheels.keys()) - {*names})
    shared = {each: wheels[each] for each in names}

    request, kept = finder.request, finder.request.kept.get(name)
    prefer = {each: version for each, version in request.prefer.items() if each not in solution}
    if kept and kept.source and kept.source.built_with:
        prefer |= {
            n: v
            for n, _, v in (pin.partition("==") for pin in kept.source.built_with)
            if n not in request.first
        }
    prefer |= {each: str(solved.dist.version) for each, solved in shared.items()}
    pins = [rule.model_copy(update={"pin": rule.tree_build.pin}) for rule in recipe.rules if rule.tree_build]
    policy = finder.policy.for_build(name, recipe.build.build_requires, pins, given, free=solution)
    request = replace(request, prefer=prefer, expected=(), first=())
    return shared | _search(Finder(policy, finder.indexes, request, finder.reader), explain=True)


def _require_compilers(finder: Finder, solution: Solution, packages: Iterable[LockedPackage]) -> None:
    """Refuses CUDA extensions that would have no nvcc, unless a rule of the project adjusts the build."""
    spec, target = finder.policy.spec, finder.policy.target
    own = (rule for rule in finder.policy.rules if not spec.places["rules", rule.id].packaged)
    adjusted = {r.id for r in own if r.tree_build and r.tree_build.env and "*" not in r.tree_build.package}
    lacking = [
        each.name
        for each in packages
        if (source := finder.source(solution[each.name].dist))
        and source.declared.compiles_cuda
        and each.source
        if spec.support.compiler not in map(name_of, each.source.built_with or ())
        if not (target.base_toolkit or adjusted & {*each.rules})
    ]
    if lacking:
        bases = [f"pass --base {name}" for name, base in spec.bases.items() if base.cuda == target.cuda]
        raise NoSolution(
            f"building {' and '.join(lacking)} takes nvcc, and no wheel has one for {target}",
            ways_out=[
                *(bases or [f"declare a base with the CUDA {target.cuda} toolkit"]),
                "pass a wheel with --wheel",
            ],
        )


def _ask(spec: Spec, lock: Lock, package: LockedPackage, request: Request) -> Answer:
    if request.ask_backend is None:
        message = f"only its build back end knows what {package.name} requires"
        raise CannotRun(message, ways_out=[f"run `gpubake lock` for {lock.target} first"])
    answer = request.ask_backend(spec, lock, package)
    known = package.source.asked_requires if package.source else ()
    if answer.metadata is None and {*answer.build_requires} <= {*known}:
        raise BadInput(
            f"the build back end of {package.name} lacks {', '.join(known)}, which a rule leaves out"
        )
    return answer.model_copy(update={"build_requires": tuple(dict.fromkeys(known + answer.build_requires))})


def _report(finder: Finder, solution: Mapping[str, SolvedPackage]) -> None:
    for (index, name), error in finder.unreachable.items():
        log.warning("%s was locked without the index %s, which may have a better fit: %s", name, index, error)
    for requirement in sorted(finder.left_out):
        log.warning("%s is left out: no wheel of it fits %s", requirement, finder.policy.target)
    for name, solved in sorted(solution.items()):
        if (file := solved.dist.file) and file.yanked:
            log.warning("%s is yanked from the index %s", file.filename, file.index)
        asked = [each.specifier for why in solved.why if (each := parse_requirement(why.rpartition(": ")[2]))]
        newer = (
            each
            for each in list(finder.other_cuda)
            if each.name == name and each.version > solved.dist.version
        )
        wanted = (each for each in newer if all(limit.contains(each.version, True) for limit in asked))
        if best := max(wanted, key=finder.preference, default=None):
            log.info("%s is taken, and not %s: %s", solved.dist, best.version, finder.other_cuda[best].text)


def _require_settled(spec: Spec, supplied: Collection[str], from_indexes: Collection[str] = ()) -> None:
    """Refuses to lock while something that `init --from` left out could be replaced by a public package.

    `supplied` names the packages of --wheel and --source, and `from_indexes` those that a lock fetches.
    """
    problems = [
        f"{each.what}: {each.why} ({spec.place('stack', 'unsettled', number)})"
        for number, each in enumerate(spec.stack.unsettled)
        if (each.package in from_indexes if each.optional else each.package not in supplied)
        and not (each.variable and os.environ.get(each.variable, "").strip())
    ]
    if problems:
        raise BadInput(
            "`init --from` could not carry these over, and a lock without them could take other packages",
            details=problems,
            ways_out=[
                "do as each line says",
                "delete its [[stack.unsettled]] entry once constraints/ says the same or you do not need it",
            ],
        )
