"""The two searches, and the check of their answer.

resolvelib searches first. If it fails, a complete search with conflict-directed backjumping decides, and a
failure of that one proves that no solution exists.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import resolvelib
from resolvelib.resolvers import ResolverException
from resolvelib.structs import RequirementInformation

from builder.errors import CannotRun
from builder.resolve.finder import Distribution, Finder
from builder.resolve.graph import Candidate, Graph, Need, Node
from builder.resolve.policy import Edge

# Past this, resolvelib tries versions blindly, at a request each. The complete search backjumps instead.
_MAX_BACKTRACKS = 25
# Each round of resolvelib scans and copies every node. The complete search is linear in their number.
_MAX_NODES = 500
_MAX_ROUNDS = 1_000_000
MAX_ATTEMPTS = 500_000


def quick_search(graph: Graph) -> dict[Node, Candidate] | None:
    """Returns an unverified solution, or None if resolvelib found none within its limits."""
    resolver = resolvelib.Resolver(_Provider(graph), _BacktrackLimit())
    try:
        return dict(resolver.resolve(graph.roots, _MAX_ROUNDS).mapping)
    except (ResolverException, RecursionError):
        return None


class _BacktrackLimit(resolvelib.BaseReporter[Need, Candidate, Node]):
    """Stops a search that keeps backtracking, or that keeps pinning the same candidates in a cycle."""

    def __init__(self) -> None:
        self._backtracks = self._repeats = 0
        self._pinned: set[Candidate] = set()

    def resolving_conflicts(self, causes: object) -> None:
        self._backtracks += 1
        if self._backtracks > _MAX_BACKTRACKS:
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
        self._satisfied: dict[Need, Candidate] = {}

    def identify(self, requirement_or_candidate: Need | Candidate) -> Node:
        return requirement_or_candidate.node

    def narrow_requirement_selection(
        self,
        identifiers: Iterable[Node],
        resolutions: object,
        candidates: object,
        information: object,
        backtrack_causes: Sequence[RequirementInformation[Need, Candidate]],
    ) -> list[Node]:
        """Picks the next node outright, so resolvelib never calls get_preference."""
        conflicting = {cause.requirement.node for cause in backtrack_causes}
        open_nodes = list(identifiers)
        return [min(conflicting.intersection(open_nodes) or open_nodes, key=self._order.__getitem__)]

    def find_matches(
        self,
        identifier: Node,
        requirements: Mapping[Node, Iterator[Need]],
        incompatibilities: Mapping[Node, Iterator[Candidate]],
    ) -> Callable[[], Iterator[Candidate]]:
        if len(self._order) > _MAX_NODES:
            raise ResolverException
        graph, needs, excluded = self._graph, [*requirements[identifier]], {*incompatibilities[identifier]}
        _, position = self._order.get(identifier, ((), len(self._order)))
        self._order[identifier] = graph.priority(identifier, needs), position

        def fits(candidate: Candidate) -> bool:
            implied = [each for each in graph.implied(candidate) if each.node in requirements]
            agrees = all(need.accepts(each) for each in implied for need in requirements[each.node])
            return agrees and candidate not in excluded and graph.usable(candidate)

        return lambda: filter(fits, graph.domain(identifier, needs))

    def is_satisfied_by(self, requirement: Need, candidate: Candidate) -> bool:
        # resolvelib asks this of every requirement twice a round, and nearly always about the same pin.
        if self._satisfied.get(requirement) is candidate:
            return True
        if accepted := requirement.accepts(candidate):
            self._satisfied[requirement] = candidate
        return accepted

    def get_dependencies(self, candidate: Candidate) -> list[Need]:
        return self._graph.needs(candidate)


@dataclass(eq=False)
class DeadEnd(Exception):
    """Needs that no candidate meets. `context` holds all needs at that moment, to trace them to a root."""

    node: Node
    needs: Sequence[Need]
    context: Mapping[Node, tuple[Need, ...]]
    chosen: Candidate | None = None
    """Set when something would meet them, but an earlier choice stands in the way."""


@dataclass
class _Frame:
    node: Node
    needs: tuple[Need, ...]
    options: Iterator[Candidate]
    blame: set[Node] = field(default_factory=set)
    dead_end: DeadEnd | None = None
    added: Sequence[Need] = ()

    def note(self, blame: set[Node], dead_end: DeadEnd) -> None:
        """Adds to the blame. Keeps the first dead end, unless a later one fails whatever else was chosen."""
        self.blame |= blame
        if self.dead_end is None or (self.dead_end.chosen and not dead_end.chosen):
            self.dead_end = dead_end


def complete_search(graph: Graph) -> dict[Node, Candidate]:
    """Returns a solution. Raises DeadEnd if there is none."""
    while True:
        admitted = graph.finder.admissions
        try:
            return _Search(graph).run()
        except DeadEnd:
            # A requirement that was met late may admit a yanked file or an sdist that was passed over early.
            if admitted == graph.finder.admissions:
                raise


class _Search:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._chosen: dict[Node, Candidate] = {}
        self._needs: dict[Node, list[Need]] = defaultdict(list)
        self._frames: list[_Frame] = []
        self._attempts = 0
        self._discovered: dict[Node, int] = {}
        self._open_nodes: list[tuple[tuple[bool, ...], int, Node]] = []
        """A heap of the open nodes. An entry that has been outdated stays until it comes up."""
        self._add(graph.roots)

    def run(self) -> dict[Node, Candidate]:
        while self._open_nodes:
            priority, _, node = heapq.heappop(self._open_nodes)
            needs = tuple(self._needs[node])
            if self._is_open(node) and priority == self._graph.priority(node, needs):
                self._frames.append(_Frame(node, needs, self._graph.domain(node, needs)))
                while not any(self._attempt(self._frames[-1], each) for each in self._frames[-1].options):
                    self._backjump()
        return self._chosen

    def _is_open(self, node: Node) -> bool:
        return bool(self._needs[node]) and node not in self._chosen

    def _schedule(self, node: Node) -> None:
        """To be called whenever a node's needs change, or it loses its choice."""
        if self._is_open(node):
            position = self._discovered.setdefault(node, len(self._discovered))
            heapq.heappush(self._open_nodes, (self._graph.priority(node, self._needs[node]), position, node))

    def _add(self, needs: Sequence[Need]) -> None:
        for need in needs:
            self._needs[need.node].append(need)
            self._schedule(need.node)

    def _attempt(self, frame: _Frame, candidate: Candidate) -> bool:
        self._attempts += 1
        if self._attempts > MAX_ATTEMPTS:
            message = f"gave up after trying {MAX_ATTEMPTS} candidates, with neither a solution nor a refusal"
            raise CannotRun(message, ways_out=[f"narrow the search with a pin on {frame.node.name}"])
        graph = self._graph
        if candidate.dist and graph.finder.quick_rejection(candidate.dist):
            return False
        for implied in graph.implied(candidate):
            if self._chosen.get(implied.node, implied) != implied:
                need = Need(implied.node, candidate, only=implied)
                frame.note({implied.node}, self._dead_end([*self._needs[implied.node], need]))
                return False
        if not graph.usable(candidate):
            return False
        self._chosen[frame.node] = candidate
        frame.added = graph.needs(candidate)
        self._add(frame.added)
        for need in frame.added:
            needs, chosen = self._needs[need.node], self._chosen.get(need.node)
            if not (need.accepts(chosen) if chosen else self._can_meet(needs)):
                dead_end = self._dead_end(needs)
                frame.note({need.node} if dead_end.chosen else _askers(dead_end.needs), dead_end)
                self._undo(frame)
                return False
        return True

    def _can_meet(self, needs: Sequence[Need]) -> bool:
        return any(map(self._graph.usable, self._graph.domain(needs[0].node, needs)))

    def _dead_end(self, needs: Sequence[Need]) -> DeadEnd:
        """Returns the dead end, cut down to the needs that are necessary for the conflict."""
        node = needs[0].node
        context = {each: tuple(asked) for each, asked in self._needs.items()}
        if self._can_meet(needs):
            return DeadEnd(node, needs[-1:], context, self._chosen[node])
        kept = list(needs)
        for need in reversed(needs):
            rest = [other for other in kept if other is not need]
            if rest and not self._can_meet(rest):
                kept = rest
        return DeadEnd(node, kept, context)

    def _backjump(self) -> None:
        failed = self._frames.pop()
        self._schedule(failed.node)
        dead_end = failed.dead_end or self._dead_end(failed.needs)
        blame = (failed.blame | _askers(self._narrowing(failed.needs))) - {failed.node}
        while self._frames:
            frame = self._frames[-1]
            self._undo(frame)
            if frame.node in blame:
                frame.note(blame, dead_end)
                return
            self._frames.pop()
        raise dead_end

    def _narrowing(self, needs: Sequence[Need]) -> list[Need]:
        """Returns the first need, which brought the node in, and each later one that removed a candidate."""
        narrowing = [needs[0]]
        left = list(self._graph.domain(needs[0].node, narrowing))
        for need in needs[1:]:
            if len(narrowed := list(filter(need.accepts, left))) < len(left):
                narrowing.append(need)
                left = narrowed
        return narrowing

    def _undo(self, frame: _Frame) -> None:
        del self._chosen[frame.node]
        for need in frame.added:
            self._needs[need.node].pop()
            self._schedule(need.node)
        self._schedule(frame.node)


def _askers(needs: Sequence[Need]) -> set[Node]:
    return {need.asker.node for need in needs if isinstance(need.asker, Candidate)}


class InvalidSolution(Exception):
    pass


@dataclass
class SolvedPackage:
    """A package of a solution, with the requirements and rules that put it there."""

    dist: Distribution
    asked: list[tuple[str, Edge]] = field(default_factory=list)
    rules: set[str] = field(default_factory=set)
    requires: set[str] = field(default_factory=set)


def verify(finder: Finder, chosen: Mapping[Node, Candidate]) -> dict[str, SolvedPackage]:
    """Returns the packages that the roots reach. Raises InvalidSolution if a requirement is unmet.

    It goes by the wheels' own requirements, and shares no state with the search that found the solution.
    """
    policy, solution, queue = finder.policy, dict[str, SolvedPackage](), []
    dists = {node: each.dist for node, each in chosen.items() if each.dist}
    for asker, edge in finder.roots():
        if edge.name in policy.spec.variants:
            if (node := Node("variant", edge.name)) not in dists:
                raise InvalidSolution(f"no variant of {edge.name} was chosen")
            extras = tuple(filter(None, chosen[node].detail.split(",")))
            edge = replace(edge, name=dists[node].name, extras=extras)
        queue.append((asker, edge))

    expanded: set[tuple[str, str]] = set()
    for asker, edge in queue:
        dist = dists.get(Node("package", edge.name))
        if dist is None or not edge.allows(dist.version) or finder.rejection(dist):
            raise InvalidSolution(f"{asker} requires {edge}, and got {dist}")
        solved = solution.setdefault(edge.name, SolvedPackage(dist))
        solved.asked.append((asker, edge))
        solved.rules.update(edge.rules)
        for extra in (each for each in ("", *edge.extras) if (dist.name, each) not in expanded):
            expanded.add((dist.name, extra))
            for onward in finder.edges(dist, extra):
                if onward.dropped:
                    solved.rules.update(onward.rules)
                else:
                    solved.requires.add(onward.name)
                    queue.append((f"{dist.name}[{extra}]" if extra else dist.name, onward))

    values: dict[str, str] = {}
    for name, solved in solution.items():
        for subject, value, rule in policy.shared_values(name, solved.dist.version, solved.dist.wheel):
            if values.setdefault(subject, value) != value:
                raise InvalidSolution(f"more than one {subject}")
            solved.rules.update([rule.id] if rule else [])
    return solution
