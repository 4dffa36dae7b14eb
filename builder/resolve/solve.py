"""The solver's entry point: a target and its indexes become a verified lock."""

import contextlib
import logging

from builder import progress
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
from builder.resolve.tools import lock_installers, lock_runtime
from builder.resolve.unsettled import require_settled
from builder.resolve.verify import InvalidSolution, SolvedPackage, verify
from builder.spec.fields import name_of
from builder.spec.lock import Lock, LockedPackage
from builder.spec.model import Spec
from builder.spec.stack import GIT, SUPPLIED
from builder.spec.target import Target

log = logging.getLogger(__name__)


def solve(spec: Spec, target: Target, indexes: Indexes, request: Request | None = None) -> Lock:
    """Returns the target's lock. Raises NoSolution only after the complete search has failed."""
    request = request or Request()
    wheels = supplied_files(request).keys()
    supplied = {*wheels, *(tree.name for tree in request.sources)}
    require_settled(spec, supplied)
    policy = Policy(spec, target, request.require, wheels, request.sources)
    finder = Finder(policy, indexes, request)
    with progress.bar(f"Resolving {target.name}") as bar, Prefetcher(CONNECTIONS) as prefetcher:
        installer = name_of(spec.image.installer)
        prefetcher.start(lambda: indexes.releases(indexes.names_for(installer)[0], installer))
        solution = _search(Graph(finder, prefetcher, bar))
    require_core(finder, solution)
    for (index, name), error in finder.unreachable.items():
        log.warning("%s was locked without the index %s, which may have a better fit: %s", name, index, error)
    for requirement in sorted(finder.left_out):
        log.warning("%s is left out: no wheel of it fits %s", requirement, target)
    lock = _lock(finder, solution)
    require_settled(spec, supplied, {each.name for each in lock.files if each.index not in (SUPPLIED, GIT)})
    return lock


def _search(graph: Graph) -> dict[str, SolvedPackage]:
    if chosen_nodes := quick_search(graph):
        with contextlib.suppress(InvalidSolution):
            return _verified(graph, chosen_nodes)
    try:
        return _verified(graph, complete_search(graph))
    except Unsatisfiable as failure:
        raise refusal(graph, failure.dead_end) from None


def _verified(graph: Graph, chosen_nodes: dict[Node, Candidate]) -> dict[str, SolvedPackage]:
    chosen = {
        node.name: each.dist for node, each in chosen_nodes.items() if each.dist and node.kind == "package"
    }
    variants = {
        node.name: Edge(each.dist.name, extras=tuple(filter(None, each.detail.split(","))))
        for node, each in chosen_nodes.items()
        if each.dist and node.kind == "variant"
    }
    return verify(graph.finder, chosen, variants)


def _lock(finder: Finder, solution: dict[str, SolvedPackage]) -> Lock:
    policy, target = finder.policy, finder.policy.target
    installed = [solved.dist for solved in solution.values() if solved.installed]
    facts = with_shared_files(finder.indexes.client, [b.file for b in installed if b.file and not b.source])
    clashes = settle_clashes(policy, facts)
    for clash in clashes:
        solution[clash.winner].rules.update([clash.rule] if clash.rule else [])
    private = {name: rule for name in sorted(facts) if (rule := policy.private_runtime(name, facts[name]))}
    for name, rule in private.items():
        solution[name].rules.add(rule.id)
    runtimes = tuple(filter(None, (lock_runtime(finder, rule) for rule in private.values())))
    packages = {name: _package(finder, solution[name]) for name in sorted(solution)}
    installers = lock_installers(finder)
    files = [*packages.values(), *installers, *(runtime.donor for runtime in runtimes)]
    return Lock(
        format=2 if finder.trees else 1,
        inputs=inputs_checksum(policy.spec, target, finder.request, files),
        target=target.as_locked(),
        packages=tuple(package for name, package in packages.items() if solution[name].installed),
        build_packages=tuple(package for name, package in packages.items() if not solution[name].installed),
        installers=installers,
        private_runtimes=runtimes,
        clashes=clashes,
    )


def _package(finder: Finder, solved: SolvedPackage) -> LockedPackage:
    dist, policy = solved.dist, finder.policy
    if dist.file and dist.file.yanked:
        log.warning("%s is yanked from the index %s", dist.file.filename, dist.file.index)
    facts = finder.facts(dist)
    majors = facts.majors if facts else ()
    limiting_rules = [] if policy.as_found else policy.limiting_rules(dist.name)
    building_rules = dist.recipe.rules if dist.recipe else (dist.rule,)
    return LockedPackage(
        **dict(finder.locked(dist)),
        cuda=policy.target.cuda_major if policy.target.cuda_major in majors else max(majors, default=None),
        why=tuple(dict.fromkeys(solved.why)),
        rules=tuple(sorted(solved.rules | {rule.id for rule in (*limiting_rules, *building_rules) if rule})),
        source=dist.source,
        tree=dist.recipe.tree if dist.recipe else None,
    )
