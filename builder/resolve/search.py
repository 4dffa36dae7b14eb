"""The complete search, with conflict-directed backjumping. Its failure proves that no solution exists."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from builder.errors import CannotRun
from builder.resolve.graph import Candidate, Graph, Need, Node

MAX_ATTEMPTS = 500_000


@dataclass(frozen=True)
class DeadEnd:
    """Needs that no candidate meets. `context` holds all needs at that moment, to trace them to a root."""

    node: Node
    needs: tuple[Need, ...]
    context: Mapping[Node, tuple[Need, ...]]
    chosen: Candidate | None = None
    """Set when something would meet them, but an earlier choice stands in the way."""


class Unsatisfiable(Exception):
    def __init__(self, dead_end: DeadEnd) -> None:
        self.dead_end = dead_end


@dataclass
class _Frame:
    node: Node
    needs: tuple[Need, ...]
    options: Iterator[Candidate]
    blame: set[Node] = field(default_factory=set)
    dead_end: DeadEnd | None = None
    added: Sequence[Need] = ()

    def note(self, blame: set[Node], dead_end: DeadEnd | None) -> None:
        """Adds to the blame. Keeps the first dead end, unless a later one fails whatever else was chosen."""
        self.blame |= blame
        if self.dead_end is None or (self.dead_end.chosen and dead_end and not dead_end.chosen):
            self.dead_end = dead_end


def complete_search(graph: Graph) -> dict[Node, Candidate]:
    """Returns a solution. Raises Unsatisfiable if there is none."""
    while True:
        admitted = graph.finder.admissions
        try:
            return _Search(graph).run()
        except Unsatisfiable:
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
        while node := self._next_open():
            needs = tuple(self._needs[node])
            self._frames.append(_Frame(node, needs, self._graph.domain(node, needs)))
            while not any(self._attempt(self._frames[-1], each) for each in self._frames[-1].options):
                self._backjump()
        return self._chosen

    def _next_open(self) -> Node | None:
        while self._open_nodes:
            priority, _, node = self._open_nodes[0]
            if self._is_open(node) and priority == self._graph.priority(node, self._needs[node]):
                return node
            heapq.heappop(self._open_nodes)
        return None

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
            raise CannotRun(
                f"gave up after trying {MAX_ATTEMPTS} candidates, with neither a solution nor a refusal",
                ways_out=[f"narrow the search with a pin on {frame.node.name}"],
            )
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
            needs = self._needs[need.node]
            if need.node in self._chosen and need.accepts(self._chosen[need.node]):
                continue
            if not self._can_meet(needs):
                dead_end = self._dead_end(needs)
                frame.note(_askers(dead_end.needs), dead_end)
            elif need.node in self._chosen:
                frame.note({need.node}, self._dead_end(needs))
            else:
                continue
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
            return DeadEnd(node, (needs[-1],), context, self._chosen[node])
        kept = list(needs)
        for need in reversed(needs):
            rest = [other for other in kept if other is not need]
            if rest and not self._can_meet(rest):
                kept = rest
        return DeadEnd(node, tuple(kept), context)

    def _backjump(self) -> None:
        failed = self._frames.pop()
        dead_end = failed.dead_end or self._dead_end(failed.needs)
        blame = (failed.blame | _askers(self._narrowing(failed.needs))) - {failed.node}
        while self._frames:
            frame = self._frames[-1]
            self._undo(frame)
            if frame.node in blame:
                frame.note(blame, dead_end)
                return
            self._frames.pop()
        raise Unsatisfiable(dead_end)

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
