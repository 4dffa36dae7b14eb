"""Checks a solution from the wheels' own requirements, sharing no state with the search that found it."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from builder.resolve.finder import Distribution, Finder
from builder.resolve.policy import Edge


class InvalidSolution(Exception):
    pass


@dataclass
class SolvedPackage:
    """A package of a solution, with the requirements and rules that put it there."""

    dist: Distribution
    why: list[str] = field(default_factory=list)
    rules: set[str] = field(default_factory=set)
    requires: set[str] = field(default_factory=set)


def verify(
    finder: Finder, chosen: Mapping[str, Distribution], variants: Mapping[str, Edge]
) -> dict[str, SolvedPackage]:
    """Returns the packages that the roots reach. Raises InvalidSolution if a requirement is unmet.

    `variants` maps each variant's name to the package that was chosen for it.
    """
    policy = finder.policy
    solution: dict[str, SolvedPackage] = {}
    expanded: set[tuple[str, str]] = set()
    queue: deque[tuple[str, Edge]] = deque()
    for asker, edge in finder.roots():
        if edge.name in policy.spec.variants:
            if edge.name not in variants:
                raise InvalidSolution(f"no variant of {edge.name} was chosen")
            choice = variants[edge.name]
            edge = Edge(choice.name, edge.specifier, choice.extras, edge.rules)
        queue.append((asker, edge))

    while queue:
        asker, edge = queue.popleft()
        dist = chosen.get(edge.name)
        if dist is None or not edge.specifier.contains(dist.version, prereleases=True):
            raise InvalidSolution(f"{asker} requires {edge}, and got {dist}")
        if rejection := finder.rejection(dist):
            raise InvalidSolution(f"{dist}: {rejection.text}")
        solved = solution.setdefault(edge.name, SolvedPackage(dist))
        solved.why.append(f"{asker}: {edge}")
        solved.rules.update(edge.rules)
        for extra in ("", *edge.extras):
            if (edge.name, extra) in expanded:
                continue
            expanded.add((edge.name, extra))
            for onward in finder.edges(dist, extra):
                if onward.dropped:
                    solved.rules.update(onward.rules)
                else:
                    solved.requires.add(onward.name)
                    queue.append((f"{dist.name}[{extra}]" if extra else dist.name, onward))

    values = defaultdict(set)
    for solved in solution.values():
        dist = solved.dist
        for subject, value, rule in policy.shared_values(dist.name, dist.version, dist.wheel_index):
            values[subject].add(value)
            solved.rules.update([rule.id] if rule else [])
    for subject, taken in values.items():
        if len(taken) > 1:
            raise InvalidSolution(f"more than one {subject}")
    return solution
