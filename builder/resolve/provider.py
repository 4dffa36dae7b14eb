"""The first search: resolvelib. It is quick on real graphs, but neither its yes nor its no is final."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import resolvelib
from resolvelib.resolvers import Resolution, ResolverException
from resolvelib.structs import RequirementInformation

from builder.resolve.graph import Candidate, Graph, Need, Node

# Past this, it tries versions blindly, at a request each. The second search knows what to blame.
_MAX_BACKTRACKS = 25
# Each of its rounds scans and copies every node. The second search takes time in proportion to their number.
_MAX_NODES = 500
_MAX_ROUNDS = 1_000_000


def quick_search(graph: Graph) -> dict[Node, Candidate] | None:
    try:
        return dict(_Resolution(_Provider(graph), _Patience()).resolve(graph.roots, _MAX_ROUNDS).mapping)
    except (ResolverException, RecursionError):
        return None


class _Resolution(Resolution[Need, Candidate, Node]):
    """Each round, resolvelib tests every pin against every requirement. This tests only what has changed."""

    def __init__(self, provider: "_Provider", reporter: "_Patience") -> None:
        super().__init__(provider, reporter)
        self._tested: dict[Node, tuple[object, Candidate, bool]] = {}

    def _is_current_pin_satisfying(self, name: Node, criterion: Any) -> bool:
        pin = self._states[-1].mapping.get(name)
        if pin is None:
            return False
        tested = self._tested.get(name)
        if tested is None or tested[0] is not criterion or tested[1] is not pin:
            tested = self._tested[name] = criterion, pin, super()._is_current_pin_satisfying(name, criterion)
        return tested[2]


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
        self._order: dict[Node, tuple[tuple[bool, ...], int]] = {}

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
        return self._order[identifier]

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
        open_nodes = list(identifiers)
        return [min(troubled.intersection(open_nodes) or open_nodes, key=self._order.__getitem__)]

    def find_matches(
        self,
        identifier: Node,
        requirements: Mapping[Node, Iterator[Need]],
        incompatibilities: Mapping[Node, Iterator[Candidate]],
    ) -> Callable[[], Iterator[Candidate]]:
        graph = self._graph
        if len(self._order) > _MAX_NODES:
            raise ResolverException
        needs = list(requirements[identifier])
        excluded = set(incompatibilities[identifier])
        _, met_as = self._order.get(identifier, ((), len(self._order)))
        self._order[identifier] = graph.priority(identifier, needs), met_as

        def fits(candidate: Candidate) -> bool:
            implied = [each for each in graph.implied(candidate) if each.node in requirements]
            agrees = all(need.accepts(each) for each in implied for need in requirements[each.node])
            return agrees and candidate not in excluded and graph.usable(candidate)

        return lambda: filter(fits, graph.domain(identifier, needs))

    def is_satisfied_by(self, requirement: Need, candidate: Candidate) -> bool:
        return requirement.accepts(candidate)

    def get_dependencies(self, candidate: Candidate) -> list[Need]:
        return self._graph.needs(candidate)
