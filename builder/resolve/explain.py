"""From a dead end to a refusal: the shortest chain, what speaks against each candidate, and the ways out."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import islice

from builder.errors import NoSolution
from builder.index.listing import IndexFile
from builder.index.settings import index_variable
from builder.resolve.advice import quote_rule
from builder.resolve.builds import Build
from builder.resolve.graph import Candidate, Graph, Need
from builder.resolve.policy import Objection
from builder.resolve.search import DeadEnd
from builder.spec.rules import Rule
from builder.spec.stack import SUPPLIED

_MAX_OBJECTIONS = 6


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
            self._lines.append(f"that rules out {end.chosen}, and each other choice conflicts in its turn")
        elif end.node.kind != "token":
            self._candidates()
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
            elif need is last and isinstance(need.asker, Candidate) and (build := need.asker.build):
                tokens = self._graph.policy.tokens(build.name, build.version)
                self._cite([rule.id for subject, _, rule in tokens if rule and subject == need.node.name])
                yield f"{need.asker} makes the {need.node.name} {need.only}"

    def _cite(self, rule_ids: Sequence[str]) -> None:
        self._rules.update((rule.id, rule) for rule in map(self._spec.rule, rule_ids) if rule)

    def _candidates(self) -> None:
        graph, end = self._graph, self._end
        against: dict[Objection, list[Build]] = defaultdict(list)
        for candidate in graph.domain(end.node, end.needs):
            if candidate.build and (objection := graph.builds.objection(candidate.build)):
                against[objection].append(candidate.build)
        # What rules out many versions at once comes first; what is wrong with the ones left, last.
        ordered = sorted(against, key=lambda each: not graph.builds.quick_objection(against[each][0]))
        for objection in ordered[:_MAX_OBJECTIONS]:
            self._lines.append(f"{_name(against[objection])}: {objection.text}")
            self._cite([objection.rule.id] if objection.rule else [])
            self._ways_out += [objection.way_out] if objection.way_out else []
        if len(ordered) > _MAX_OBJECTIONS:
            self._lines.append(f"and {len(ordered) - _MAX_OBJECTIONS} more like these")
        variant = end.node.kind == "variant"
        for name in [edge.name for edge in graph.choices(end.node.name)] if variant else [end.node.name]:
            for source in graph.builds.sources(name):
                self._absent(source, name, any_tried=bool(against))

    def _absent(self, source: str, name: str, any_tried: bool) -> None:
        """Says why an index offered nothing."""
        builds, target = self._graph.builds, self._graph.policy.target
        if error := builds.unreachable.get((source, name)):
            self._lines.append(f"the index {source} may have one, but did not answer: {error.message}")
            self._ways_out.insert(
                0, f"make that index reachable, or point {index_variable(source)} at a mirror"
            )
            return
        listed = builds.listing(source, name)
        offered = {build.version for build in builds.on(source, name)}
        wanted = [file for file in listed if self._asked_for(file)]
        unfit = [f for f in wanted if f.version not in offered]
        allowed = [f for f in unfit if not builds.policy.object_to_version(name, f.version)]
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
        target = self._graph.policy.target
        ours = "manylinux" in tags and target.machine in tags
        return ours, f"cp{target.python.replace('.', '')}-" in tags, tags

    def _asked_for(self, file: IndexFile) -> bool:
        edges = [need.edge for need in self._end.needs if need.edge]
        return all(edge.specifier.contains(file.version, prereleases=True) for edge in edges)


def _name(builds: list[Build]) -> str:
    first = builds[0]
    if len(builds) == 1:
        return first.file.filename if first.file else str(first)
    return f"{first} and {len(builds) - 1} more"
