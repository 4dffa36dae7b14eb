"""The error for a target with no solution: who asks, why each candidate fails, and the ways out."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import islice

from builder.errors import NoSolution
from builder.index.listing import IndexFile
from builder.index.settings import index_variable
from builder.resolve.advice import quote_rule
from builder.resolve.finder import Distribution
from builder.resolve.graph import Candidate, Graph, Need
from builder.resolve.policy import Rejection
from builder.resolve.search import DeadEnd
from builder.spec.rules import Rule
from builder.spec.stack import SUPPLIED

_MAX_REJECTIONS = 6


def refusal(graph: Graph, dead_end: DeadEnd) -> NoSolution:
    return _Refusal(graph, dead_end).error()


class _Refusal:
    def __init__(self, graph: Graph, dead_end: DeadEnd) -> None:
        self._graph = graph
        self._end = dead_end
        self._spec = graph.policy.spec
        self._lines: list[str] = []
        self._ways_out: list[str] = []
        self._rules: dict[str, Rule] = {}

    def error(self) -> NoSolution:
        end, target = self._end, self._graph.policy.target
        for need in end.needs:
            self._lines += self._chain(need)
        if end.chosen:
            self._lines.append(f"that rules out {end.chosen}, and every other choice conflicts too")
        elif end.node.kind != "shared":
            self._candidates()
        for (source, name), error in self._graph.finder.unreachable.items():
            what = "one" if name == end.node.name else f"another {name}"
            self._lines.append(f"the index {source} may have {what}, but did not answer: {error.message}")
            self._ways_out.insert(
                0, f"make that index reachable, or point {index_variable(source)} at a mirror"
            )
        for rule in self._rules.values():
            self._lines += quote_rule(self._spec, rule)
        self._ways_out += [f"pass --without-rule {rule}" for rule in self._rules]
        release = self._spec.releases.get(target.release)
        locked = [entry.cuda for entry in release.matrix if target.arch in entry.arch] if release else []
        if locked and target.cuda not in locked:
            self._ways_out.insert(0, f"pass --cuda {locked[0]}, which this release has a lock for")
        return NoSolution(
            f"no {end.node.name} fits {target}",
            details=dict.fromkeys(self._lines),
            ways_out=dict.fromkeys(
                self._ways_out or ["change one of these requirements with an override rule"]
            ),
        )

    def _chain(self, last: Need) -> Iterator[str]:
        """Yields the shortest chain of requirements from a root to `last`."""
        queue, seen = deque([[last]]), set()
        chain = [last]
        while queue:
            chain = queue.popleft()
            asker = chain[0].asker
            if isinstance(asker, str):
                break
            if asker.node not in seen:
                seen.add(asker.node)
                queue.extend([need, *chain] for need in self._end.context.get(asker.node, ()))
        for need in chain:
            if need.edge:
                self._cite(need.edge.rules)
                verb = "is built with" if need.for_build else "requires"
                rewritten = f" (by rule {', '.join(need.edge.rules)})" if need.edge.rules else ""
                yield f"{need.asker} {verb} {need.edge}{rewritten}"
            elif need is last and isinstance(need.asker, Candidate) and (dist := need.asker.dist):
                shared_values = self._graph.policy.shared_values(dist.name, dist.version, dist.wheel_index)
                self._cite(
                    [rule.id for subject, _, rule in shared_values if rule and subject == need.node.name]
                )
                yield f"{need.asker} makes the {need.node.name} {need.only}"

    def _cite(self, rule_ids: Sequence[str]) -> None:
        self._rules.update((rule.id, rule) for rule in map(self._spec.rule, rule_ids) if rule)

    def _candidates(self) -> None:
        graph, end = self._graph, self._end
        rejected: dict[Rejection, list[Distribution]] = defaultdict(list)
        for candidate in graph.domain(end.node, end.needs):
            if candidate.dist and (rejection := graph.finder.rejection(candidate.dist)):
                rejected[rejection].append(candidate.dist)
        # What rules out many versions at once comes first; what is wrong with the ones left, last.
        ordered = sorted(rejected, key=lambda each: not graph.finder.quick_rejection(rejected[each][0]))
        for rejection in ordered[:_MAX_REJECTIONS]:
            self._lines.append(f"{_summary(rejected[rejection])}: {rejection.text}")
            self._cite([rejection.rule.id] if rejection.rule else [])
            self._ways_out += [rejection.way_out] if rejection.way_out else []
        if len(ordered) > _MAX_REJECTIONS:
            self._lines.append(f"and {len(ordered) - _MAX_REJECTIONS} more like these")
        variant = end.node.kind == "variant"
        for name in [edge.name for edge in graph.choices(end.node.name)] if variant else [end.node.name]:
            for source in graph.finder.index_names(name):
                self._explain_absence(source, name, any_tried=bool(rejected))

    def _explain_absence(self, source: str, name: str, any_tried: bool) -> None:
        """Adds the reason why an index offered no usable file."""
        finder, target = self._graph.finder, self._graph.policy.target
        if (source, name) in finder.unreachable:
            return
        if tree := finder.trees.get(name):
            if not any_tried:
                self._lines.append(f"--source has {name} {tree.version}, and no index may replace it")
            return
        listed = finder.listing(source, name)
        offered = {dist.version for dist in finder.from_index(source, name)}
        wanted = [file for file in listed if self._asked_for(file)]
        unfit = [f for f in wanted if f.version not in offered]
        allowed = [f for f in unfit if not finder.policy.version_rejection(name, f.version)]
        where = "--wheel" if source == SUPPLIED else f"the index {source}"
        if allowed:
            newest = max(file.version for file in allowed)
            kinds = {file.tags or "sdist" for file in allowed if file.version == newest}
            self._lines.append(
                f"{where} has {name} {newest}, but no wheel of it for {target.machine}, "
                f"Python {target.python} and glibc {target.glibc}; "
                f"the nearest is {max(sorted(kinds), key=self._nearness)}"
            )
            if any(f"_{target.machine}" in kind and "manylinux" in kind for kind in kinds):
                self._ways_out.append("pass a --base or --python that it has a wheel for")
            if "sdist" in kinds:
                self._ways_out.append("declare a source build in a rule")
            self._ways_out.append("pass a wheel that fits with --wheel")
        elif not wanted and not any_tried:
            newest_first = sorted({file.version for file in listed}, reverse=True)
            has = ", ".join(map(str, islice(newest_first, 5))) + ", …" * (len(newest_first) > 5)
            if len(self._end.needs) == 1 or source == SUPPLIED:
                self._lines.append(f"{where} has {name} {has}" if has else f"{where} has no {name}")
            if len(self._end.needs) == 1 and isinstance(self._end.needs[0].asker, str):
                self._ways_out.append("correct the name or the version")

    def _nearness(self, tags: str) -> tuple[bool, bool, str]:
        """Returns a sort key that is higher for wheel tags that are closer to the target's."""
        target = self._graph.policy.target
        ours = "manylinux" in tags and target.machine in tags
        return ours, f"cp{target.python.replace('.', '')}-" in tags, tags

    def _asked_for(self, file: IndexFile) -> bool:
        edges = [need.edge for need in self._end.needs if need.edge]
        return all(edge.specifier.contains(file.version, prereleases=True) for edge in edges)


def _summary(dists: list[Distribution]) -> str:
    first = dists[0]
    if len(dists) == 1:
        return first.file.filename if first.file else str(first)
    return f"{first} and {len(dists) - 1} more"
