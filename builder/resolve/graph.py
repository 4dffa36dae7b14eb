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

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from builder.errors import NetworkError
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
        answer = self._answers.get(candidate)
        if answer is None:
            if self.edge and candidate.dist:
                answer = self.edge.specifier.contains(candidate.dist.version, prereleases=True)
            else:
                answer = candidate == self.only
            self._answers[candidate] = answer
        return answer

    @property
    def exact(self) -> bool:
        return self.only is not None or bool(self.edge and exact_version(self.edge))


def exact_version(edge: Edge) -> Version | None:
    clauses = (c for c in edge.specifier if c.operator == "==" and not c.version.endswith("*"))
    return next((Version(clause.version) for clause in clauses), None)


class Graph:
    def __init__(
        self, finder: Finder, prefetcher: Prefetcher, bar: Bar, left_out: Collection[str] = ()
    ) -> None:
        """Requirements on the packages `left_out` are ignored, so that a search can find further faults."""
        self._left_out = left_out
        self.finder = finder
        self.policy = finder.policy
        self._prefetcher = prefetcher
        self._bar = bar
        self._expanded: set[str] = set()
        self._needs: dict[Candidate, list[Need]] = {}
        self._prefetched: set[tuple[str, tuple[str, ...]]] = set()
        self._ranges: dict[str, list[SpecifierSet]] = {}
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
            not any(need.exact for need in needs),
            node.name not in self._first,
            node.kind == "extra",
            node.name not in self.finder.request.prefer,
        )

    def domain(self, node: Node, needs: Sequence[Need]) -> Iterator[Candidate]:
        """Yields each candidate that all the needs accept, best first, including unusable ones."""
        forced = next((need.only for need in needs if need.only), None)
        edges = [need.edge for need in needs if need.edge]
        pins = list(filter(None, map(exact_version, edges)))
        if pins and not any(all(edge.specifier.contains(pin, True) for edge in edges) for pin in pins):
            return iter(())  # No index can help, so none is asked.
        candidates = [forced] if forced else self._all(node)
        return (each for each in candidates if all(need.accepts(each) for need in needs))

    def usable(self, candidate: Candidate) -> bool:
        """Returns whether nothing rejects the candidate. It may open the wheel, so call it last."""
        return candidate.dist is None or self.finder.rejection(candidate.dist) is None

    def _all(self, node: Node) -> Iterator[Candidate]:
        if node.kind != "variant":
            return (Candidate(node, dist) for dist in self.finder.distributions(node.name))

        def choices(edge: Edge) -> Iterator[Candidate]:
            for dist in self.finder.distributions(edge.name):
                if edge.specifier.contains(dist.version, prereleases=True):
                    yield Candidate(node, dist, ",".join(edge.extras))

        return heapq.merge(
            *map(choices, self.choices(node.name)),
            key=lambda candidate: self.finder.preference(candidate.dist) if candidate.dist else (),
            reverse=True,
        )

    def choices(self, variant: str) -> list[Edge]:
        return [Edge.of(Requirement(text)) for text in self.policy.spec.variants[variant]]

    def implied(self, candidate: Candidate) -> list[Candidate]:
        """Returns the candidates of other nodes that choosing this one forces. It opens no wheel."""
        dist = candidate.dist
        if dist is None:
            return []
        shared_values = self.policy.shared_values(dist.name, dist.version, dist.wheel_index)
        found = [Candidate(Node("shared", subject), None, value) for subject, value, _ in shared_values]
        if candidate.node.kind != "package":
            found.insert(0, Candidate(Node("package", dist.name), dist))
        extras = candidate.detail.split(",") if candidate.detail else []
        return found + [Candidate(Node("extra", dist.name, extra), dist) for extra in extras]

    def needs(self, candidate: Candidate) -> list[Need]:
        if candidate not in self._needs:
            needs = [Need(each.node, candidate, only=each) for each in self.implied(candidate)]
            for edge in self.edges(candidate):
                needs += [] if edge.dropped else self._from_edge(edge, candidate)
            self._needs[candidate] = needs
            self._prefetch(need.edge for need in needs)
            if candidate.dist:
                self._expanded.add(candidate.dist.name)
                self._bar.update(done=len(self._expanded), total=len(self._prefetched), detail=str(candidate))
        return self._needs[candidate]

    def edges(self, candidate: Candidate) -> list[Edge]:
        dist = candidate.dist
        if dist is None or candidate.node.kind == "variant":
            return []
        return self.finder.edges(dist, candidate.node.extra)

    def _from_edge(self, edge: Edge, asker: Candidate | str) -> list[Need]:
        if edge.name in self._left_out:
            return []
        self.finder.ranges[edge.name].add(edge.specifier)
        # A variant's name means something only in constraints/. In a wheel's metadata it is a real package.
        is_variant = isinstance(asker, str) and edge.name in self.policy.spec.variants
        if version := exact_version(edge):
            names = [choice.name for choice in self.choices(edge.name)] if is_variant else [edge.name]
            self.finder.pinned_exactly.update((name, version) for name in names)
        if is_variant:
            return [Need(Node("variant", edge.name), asker, edge)]
        nodes = [Node("package", edge.name), *(Node("extra", edge.name, extra) for extra in edge.extras)]
        return [Need(node, asker, edge) for node in nodes]

    def _prefetch(self, edges: Iterable[Edge | None]) -> None:
        """Fetches in the background what the search will probably ask for. No answer depends on it."""
        live = [edge for edge in edges if edge and not edge.dropped]
        for edge in live:
            if edge.specifier:
                self._ranges.setdefault(edge.name, []).append(edge.specifier)
        for edge in live:
            guess = self._guesses.get(edge.name)
            outdated = guess is not None and not edge.specifier.contains(guess, prereleases=True)
            if (edge.name, edge.extras) in self._prefetched and not (outdated and self._guess_again(edge)):
                continue
            self._prefetched.add((edge.name, edge.extras))
            if edge.name in self.policy.spec.variants:
                self._prefetch(self.choices(edge.name))
            else:
                # Exact pins are decided first, and are mostly the large wheels that take long to read.
                self._prefetcher.start(partial(self._prefetch_best, edge), urgent=bool(exact_version(edge)))

    def _guess_again(self, edge: Edge) -> bool:
        """Returns whether to fetch another version. A search that backtracks would ask for ever more."""
        self._second_guesses[edge.name] += 1
        return self._second_guesses[edge.name] <= _MAX_SECOND_GUESSES

    def _prefetch_best(self, edge: Edge) -> None:
        """Opens the best wheel in the ranges seen so far or, if those conflict, in this edge's range."""
        try:
            listed = self.finder.from_index(self.finder.index_names(edge.name)[0], edge.name)
        except NetworkError:
            return
        for ranges in (self._ranges.get(edge.name, [])[:_MAX_RANGES], [edge.specifier]):
            fitting = (d for d in listed if all(each.contains(d.version, True) for each in ranges))
            if dist := next((each for each in fitting if not self.finder.quick_rejection(each)), None):
                self._guesses[edge.name] = dist.version
                if dist.file and not dist.is_built:
                    early = partial(self._prefetch_requires, dist, edge.extras)
                    self.finder.indexes.client.facts(dist.file, on_requires=early)
                if not self.finder.rejection(dist):
                    for extra in ("", *edge.extras):
                        self._prefetch(self.edges(Candidate(Node("extra", edge.name, extra), dist)))
                return

    def _prefetch_requires(self, dist: Distribution, extras: Sequence[str], requires: Sequence[str]) -> None:
        """Goes on to a wheel's dependencies while its libraries, which can take a second, are being read."""
        with contextlib.suppress(ValueError):
            for extra in ("", *extras):
                self._prefetch(self.policy.edges(dist.name, dist.version, requires, extra))
