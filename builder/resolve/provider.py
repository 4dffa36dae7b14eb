"""The first search: resolvelib. It is quick on real graphs, but neither its yes nor its no is final."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import resolvelib
from resolvelib.resolvers import ResolverException
from resolvelib.structs import RequirementInformation

from builder.resolve.graph import Candidate, Graph, Need, Node

# Past this, it tries versions blindly, at a request each. The second search knows what to blame.
_MAX_BACKTRACKS = 25
_MAX_ROUNDS = 1_000_000


def quick_search(graph: Graph) -> dict[Node, Candidate] | None:
    try:
        result = resolvelib.Resolver(_Provider(graph), _Patience()).resolve(graph.roots, _MAX_ROUNDS)
    except (ResolverException, RecursionError):
        return None
    return dict(result.mapping)


class _Patience(resolvelib.BaseReporter[Need, Candidate, Node]):
    """Gives up on a search that keeps backtracking, or that goes round a cycle pinning the same things."""

    def __init__(self) -> None:
        self._setbacks = 0
        self._pinned: set[Candidate] = set()
        self._repeats = 0

    def resolving_conflicts(self, causes: Any) -> None:
        self._setbacks += 1
        if self._setbacks > _MAX_BACKTRACKS:
            raise ResolverException

    def pinning(self, candidate: Candidate) -> None:
        self._repeats += candidate in self._pinned
        self._pinned.add(candidate)
        if self._repeats > _MAX_BACKTRACKS * len(self._pinned):
            raise ResolverException


class _Provider(resolvelib.AbstractProvider[Need, Candidate, Node]):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._priority: dict[Node, tuple[bool, ...]] = {}
        self._seen: dict[Node, int] = {}

    def identify(self, requirement_or_candidate: Need | Candidate) -> Node:
        return requirement_or_candidate.node

    def get_preference(
        self,
        identifier: Node,
        resolutions: Mapping[Node, Candidate],
        candidates: Mapping[Node, Iterator[Candidate]],
        information: Mapping[Node, Iterator[RequirementInformation[Need, Candidate]]],
        backtrack_causes: Sequence[RequirementInformation[Need, Candidate]],
    ) -> tuple[Any, ...]:
        return self._priority[identifier], self._seen[identifier]

    def narrow_requirement_selection(
        self,
        identifiers: Any,
        resolutions: Mapping[Node, Candidate],
        candidates: Mapping[Node, Iterator[Candidate]],
        information: Mapping[Node, Iterator[RequirementInformation[Need, Candidate]]],
        backtrack_causes: Sequence[RequirementInformation[Need, Candidate]],
    ) -> list[Node]:
        """Picks the next node outright, which spares resolvelib a call of get_preference for each."""
        troubled = {cause.requirement.node for cause in backtrack_causes}
        return [min(identifiers, key=lambda n: (n not in troubled, self._priority[n], self._seen[n]))]

    def find_matches(
        self,
        identifier: Node,
        requirements: Mapping[Node, Iterator[Need]],
        incompatibilities: Mapping[Node, Iterator[Candidate]],
    ) -> Callable[[], Iterator[Candidate]]:
        graph = self._graph
        needs = list(requirements[identifier])
        excluded = set(incompatibilities[identifier])
        self._priority[identifier] = graph.priority(identifier, needs)
        self._seen.setdefault(identifier, len(self._seen))

        def fits(candidate: Candidate) -> bool:
            implied = [each for each in graph.implied(candidate) if each.node in requirements]
            agrees = all(need.accepts(each) for each in implied for need in requirements[each.node])
            return agrees and candidate not in excluded and graph.usable(candidate)

        return lambda: filter(fits, graph.domain(identifier, needs))

    def is_satisfied_by(self, requirement: Need, candidate: Candidate) -> bool:
        return requirement.accepts(candidate)

    def get_dependencies(self, candidate: Candidate) -> list[Need]:
        return self._graph.needs(candidate)
