"""The dependency graph that both searches walk: its nodes, their candidates, and what a candidate needs.

Besides packages there are three kinds of node. An *extra* follows its package and adds requirements.
A *variant* is a name for one of several packages. A *shared* node holds a value that several packages must
agree on, such as the one version of a `together` rule.
"""

import contextlib
import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from packaging.version import Version

from builder.index.prefetch import Prefetcher
from builder.progress import Bar
from builder.resolve.finder import Distribution, Finder
from builder.resolve.policy import Edge

_MAX_SECOND_GUESSES = 2
_MAX_RANGES = 32


class Node(NamedTuple):
    kind: Literal["package", "extra", "variant", "shared"]
    name: str
    extra: str = ""


class Candidate(NamedTuple):
    node: Node
    dist: Distribution | None
    detail: str = ""
    """A shared node's value, or a variant's extras."""

    def __str__(self) -> str:
        if self.dist is None:
            return self.detail
        extra = self.node.extra or self.detail
        return f"{self.dist.name}{f'[{extra}]' if extra else ''} {self.dist.version}"


@dataclass(frozen=True, eq=False)
class Need:
    """A requirement on one node. `asker` is the candidate that has it, or the label of a root."""

    node: Node
    asker: Candidate | str
    edge: Edge | None = None
    only: Candidate | None = None
    """The one candidate that will do, for a need that comes from no requirement."""
    _answers: dict[Candidate, bool] = field(default_factory=dict)

    def accepts(self, candidate: Candidate) -> bool:
        if (answer := self._answers.get(candidate)) is None:
            edge, dist = self.edge, candidate.dist
            answer = edge.allows(dist.version) if edge and dist else candidate == self.only
            self._answers[candidate] = answer
        return answer


class Graph:
    def __init__(
        self, finder: Finder, prefetcher: Prefetcher, bar: Bar, left_out: Collection[str] = ()
    ) -> None:
        """Requirements on the packages `left_out` are ignored, so that a search can find further faults."""
        self.finder, self.policy = finder, finder.policy
        self._prefetcher, self._bar, self._left_out = prefetcher, bar, left_out
        self._expanded: set[str] = set()
        self._needs: dict[Candidate, list[Need]] = {}
        self._prefetched: set[tuple[str, tuple[str, ...]]] = set()
        self._ranges: dict[str, list[Edge]] = {}
        self._guesses: dict[str, Version] = {}
        self._second_guesses: Counter[str] = Counter()
        self._first = set(finder.request.first)
        self.roots = [need for asker, edge in finder.roots() for need in self._from_edge(edge, asker)]
        self._prefetch(need.edge for need in self.roots)
        for name in finder.request.expected:
            prefetcher.start(partial(finder.from_index, finder.index_names(name)[0], name))

    def priority(self, node: Node, needs: Iterable[Need]) -> tuple[bool, ...]:
        """Returns a sort key, lowest first: exact pins, then upgrades, then versions to keep."""
        return (
            not any(need.only or (need.edge and need.edge.exact) for need in needs),
            node.name not in self._first,
            node.kind == "extra",
            node.name not in self.finder.request.prefer,
        )

    def domain(self, node: Node, needs: Sequence[Need]) -> Iterator[Candidate]:
        """Yields each candidate that all the needs accept, best first, including unusable ones."""
        forced = next((need.only for need in needs if need.only), None)
        edges = [need.edge for need in needs if need.edge]
        pins = [edge.exact for edge in edges if edge.exact]
        if pins and not any(all(edge.allows(pin) for edge in edges) for pin in pins):
            return iter(())  # No index can help, so none is asked.
        candidates = [forced] if forced else self._all(node)
        return (each for each in candidates if all(need.accepts(each) for need in needs))

    def usable(self, candidate: Candidate) -> bool:
        """Returns whether nothing rejects the candidate. It may open the wheel, so call it last."""
        return candidate.dist is None or self.finder.rejection(candidate.dist) is None

    def _all(self, node: Node) -> Iterator[Candidate]:
        if node.kind != "variant":
            return (Candidate(node, dist) for dist in self.finder.distributions(node.name))

        def offers(edge: Edge) -> Iterator[tuple[Distribution, Edge]]:
            return ((d, edge) for d in self.finder.distributions(edge.name) if edge.allows(d.version))

        streams = map(offers, self.choices(node.name))
        merged = heapq.merge(*streams, key=lambda offer: self.finder.preference(offer[0]), reverse=True)
        return (Candidate(node, dist, ",".join(edge.extras)) for dist, edge in merged)

    def choices(self, variant: str) -> list[Edge]:
        return list(map(Edge.of, self.policy.spec.variants[variant]))

    def implied(self, candidate: Candidate) -> list[Candidate]:
        """Returns the candidates of other nodes that choosing this one forces. It opens no wheel."""
        if (dist := candidate.dist) is None:
            return []
        shared_values = self.policy.shared_values(dist.name, dist.version, dist.wheel)
        found = [Candidate(Node("shared", subject), None, value) for subject, value, _ in shared_values]
        if candidate.node.kind != "package":
            found.insert(0, Candidate(Node("package", dist.name), dist))
        extras = candidate.detail.split(",") if candidate.detail else []
        return found + [Candidate(Node("extra", dist.name, extra), dist) for extra in extras]

    def needs(self, candidate: Candidate) -> list[Need]:
        if candidate not in self._needs:
            needs = [Need(each.node, candidate, only=each) for each in self.implied(candidate)]
            node, dist, _ = candidate
            if dist:
                for edge in () if node.kind == "variant" else self.finder.edges(dist, node.extra):
                    needs += self._from_edge(edge, candidate)
                self._prefetch(need.edge for need in needs)
                self._expanded.add(dist.name)
                self._bar.update(done=len(self._expanded), total=len(self._prefetched), detail=str(candidate))
            self._needs[candidate] = needs
        return self._needs[candidate]

    def _from_edge(self, edge: Edge, asker: Candidate | str) -> list[Need]:
        if edge.dropped or edge.name in self._left_out:
            return []
        self.finder.ranges[edge.name].add(edge.specifier)
        # A variant's name means something only in constraints/. In a wheel's metadata it is a real package.
        is_variant = isinstance(asker, str) and edge.name in self.policy.spec.variants
        if edge.exact:
            names = [choice.name for choice in self.choices(edge.name)] if is_variant else [edge.name]
            self.finder.pinned_exactly.update((name, edge.exact) for name in names)
        if is_variant:
            return [Need(Node("variant", edge.name), asker, edge)]
        nodes = [Node("package", edge.name), *(Node("extra", edge.name, extra) for extra in edge.extras)]
        return [Need(node, asker, edge) for node in nodes]

    def _prefetch(self, edges: Iterable[Edge | None]) -> None:
        """Fetches in the background what the search will probably ask for. No answer depends on it."""
        live = [edge for edge in edges if edge and not edge.dropped]
        for edge in live:
            if edge.specifier:
                self._ranges.setdefault(edge.name, []).append(edge)
        for edge in live:
            if (edge.name, edge.extras) in self._prefetched and not self._guess_again(edge):
                continue
            self._prefetched.add((edge.name, edge.extras))
            if edge.name in self.policy.spec.variants:
                self._prefetch(self.choices(edge.name))
            else:
                # Exact pins are decided first, and are mostly the large wheels that take long to read.
                self._prefetcher.start(partial(self._prefetch_best, edge), urgent=bool(edge.exact))

    def _guess_again(self, edge: Edge) -> bool:
        """Returns whether to fetch another version. A search that backtracks would ask for ever more."""
        if (guess := self._guesses.get(edge.name)) is None or edge.allows(guess):
            return False
        self._second_guesses[edge.name] += 1
        return self._second_guesses[edge.name] <= _MAX_SECOND_GUESSES

    def _prefetch_best(self, edge: Edge) -> None:
        """Opens the best wheel in the ranges seen so far or, if those conflict, in this edge's range."""
        listed = self.finder.from_index(self.finder.index_names(edge.name)[0], edge.name)
        for ranges in (self._ranges.get(edge.name, [])[:_MAX_RANGES], [edge]):
            fitting = (d for d in listed if all(each.allows(d.version) for each in ranges))
            if dist := next((each for each in fitting if not self.finder.quick_rejection(each)), None):
                self._guesses[edge.name] = dist.version
                if dist.wheel:
                    early = partial(self._prefetch_requires, dist, edge.extras)
                    self.finder.indexes.client.facts(dist.wheel, on_requires=early)
                if not self.finder.rejection(dist):
                    for extra in ("", *edge.extras):
                        self._prefetch(self.finder.edges(dist, extra))
                return

    def _prefetch_requires(self, dist: Distribution, extras: Sequence[str], requires: Sequence[str]) -> None:
        """Goes on to a wheel's dependencies while its libraries, which can take a second, are being read."""
        with contextlib.suppress(ValueError):
            for extra in ("", *extras):
                self._prefetch(self.policy.edges(dist.name, dist.version, requires, extra))
