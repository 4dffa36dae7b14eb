"""The error for a target with no solution: who asks, why each candidate fails, and the ways out."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import islice

from builder.binary.cuda import is_renamed
from builder.errors import NoSolution
from builder.index.listing import IndexFile
from builder.index.settings import index_variable
from builder.resolve.advice import quote_rule
from builder.resolve.finder import Distribution
from builder.resolve.graph import Candidate, Graph, Need
from builder.resolve.policy import Rejection
from builder.resolve.search import DeadEnd
from builder.spec.rules import Rule
from builder.spec.stack import DIRECT, SUPPLIED

_MAX_REJECTIONS = 6
_MAX_TRIED_FOR_A_RULE = 20


def refusal(graph: Graph, dead_ends: Sequence[DeadEnd], other_cuda: str | None) -> NoSolution:
    """Returns one error for all the dead ends. `other_cuda` is a CUDA version that has a solution."""
    spec, target = graph.policy.spec, graph.policy.target
    faults = [_Fault(graph, each) for each in dead_ends]
    lines = [line for fault in faults for line in dict.fromkeys(fault.lines)]
    ways_out = [way for fault in faults for way in fault.ways_out]
    names = [each.node.name for each in dead_ends]
    for (source, name), error in graph.finder.unreachable.items():
        what = "one" if [name] == names else f"another {name}"
        lines.append(f"the index {source} may have {what}, but did not answer: {error.message}")
        ways_out.insert(0, f"make that index reachable, or point {index_variable(source)} at a mirror")
    for rule in {rule.id: rule for fault in faults for rule in fault.rules.values()}.values():
        lines += quote_rule(spec, rule)
        ways_out.append(f"pass --without-rule {rule.id}")
    release = spec.releases.get(target.release)
    locked = [entry.cuda for entry in release.matrix if target.arch in entry.arch] if release else []
    if locked and target.cuda not in locked:
        ways_out.insert(0, f"pass --cuda {locked[0]}, which this release has a lock for")
    elif other_cuda:
        ways_out.insert(0, f"pass --cuda {other_cuda}, on which these requirements can be met")
    elif pasted := [line for fault in faults for line in fault.rule_to_paste()]:
        lines += ["to go on without what these packages ask for:", *(f"  {line}" for line in pasted)]
        ways_out.append("add the above to a .toml file in constraints/")
    return NoSolution(
        f"no {', '.join(names[:-1])}{' or ' * (len(names) > 1)}{names[-1]} fits {target}",
        details=lines,
        ways_out=dict.fromkeys(ways_out or ["change one of these requirements"]),
    )


class _Fault:
    """One dead end, explained."""

    def __init__(self, graph: Graph, end: DeadEnd) -> None:
        self._graph = graph
        self._end = end
        self._spec = graph.policy.spec
        self._rejections: list[Rejection] = []
        self.ways_out: list[str] = []
        self.rules: dict[str, Rule] = {}
        self.lines = [line for need in end.needs for line in self._chain(need)]
        if end.chosen:
            self.lines.append(f"that rules out {end.chosen}, and every other choice conflicts too")
        elif end.node.kind != "shared":
            self._candidates()

    def rule_to_paste(self) -> list[str]:
        """Returns the TOML of a rule that removes this dead end, if there is one."""
        action = self._action() if self._end.node.kind in ("package", "extra") else None
        head = ["[[rules]]", f'id = "own-{self._end.node.name}"']
        return [*head, action[0], f"reason = {json.dumps(action[1])}"] if action else []

    def _action(self) -> tuple[str, str] | None:
        graph, node = self._graph, self._end.node
        name, cuda = node.name, next((each.cuda for each in self._rejections if each.cuda), None)
        if cuda and cuda.library.startswith("libcudart") and name not in self._spec.needs_cuda:
            library, renamed = f"libcudart.so.{cuda.major}", is_renamed(cuda.library)
            donor = self._spec.checks.wheel_with(library)
            if renamed or (donor and not cuda.file.endswith(library)):
                fields = f'package = "{name}", library = "{library}"' + (
                    "" if renamed else f', donor = "{donor}"'
                )
                return f"private-runtime = {{ {fields} }}", f"{name} is built for CUDA {cuda.major}"
        if all(isinstance(need.asker, str) for need in self._end.needs):
            return None
        roots = [need for need in self._end.context.get(node, ()) if isinstance(need.asker, str)]
        wheels = (c for c in graph.domain(node, roots) if c.dist and not graph.finder.quick_rejection(c.dist))
        for candidate in islice(wheels, _MAX_TRIED_FOR_A_RULE):
            if candidate.dist and graph.usable(candidate):
                wanted = f"{name}=={candidate.dist.version}"
                return f'override = {{ with = "{wanted}" }}', f"no {name} fits all that is asked of it"
        return None if roots else (f'drop = {{ dependency = "{name}" }}', f"no {name} fits")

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
                rewritten = f" (by rule {', '.join(need.edge.rules)})" if need.edge.rules else ""
                yield f"{need.asker} requires {need.edge}{rewritten}"
            elif need is last and isinstance(need.asker, Candidate) and (dist := need.asker.dist):
                shared_values = self._graph.policy.shared_values(dist.name, dist.version, dist.wheel_index)
                self._cite(
                    [rule.id for subject, _, rule in shared_values if rule and subject == need.node.name]
                )
                yield f"{need.asker} makes the {need.node.name} {need.only}"

    def _cite(self, rule_ids: Sequence[str]) -> None:
        self.rules.update((rule.id, rule) for rule in map(self._spec.rule, rule_ids) if rule)

    def _candidates(self) -> None:
        graph, end = self._graph, self._end
        rejected: dict[Rejection, list[Distribution]] = defaultdict(list)
        for candidate in graph.domain(end.node, end.needs):
            if candidate.dist and (rejection := graph.finder.rejection(candidate.dist)):
                rejected[rejection].append(candidate.dist)
        self._rejections = list(rejected)
        # What rules out many versions at once comes first; what is wrong with the ones left, last.
        ordered = sorted(rejected, key=lambda each: not graph.finder.quick_rejection(rejected[each][0]))
        for rejection in ordered[:_MAX_REJECTIONS]:
            self.lines.append(f"{_summary(rejected[rejection])}: {rejection.text}")
            self._cite([rejection.rule.id] if rejection.rule else [])
            self.ways_out += [rejection.way_out] if rejection.way_out else []
        if len(ordered) > _MAX_REJECTIONS:
            self.lines.append(f"and {len(ordered) - _MAX_REJECTIONS} more like these")
        variant = end.node.kind == "variant"
        for name in [edge.name for edge in graph.choices(end.node.name)] if variant else [end.node.name]:
            for source in graph.finder.index_names(name):
                self._explain_absence(source, name, any_tried=bool(rejected))

    def _explain_absence(self, source: str, name: str, any_tried: bool) -> None:
        """Adds the reason why an index offered no usable file."""
        finder, target = self._graph.finder, self._graph.policy.target
        if (source, name) in finder.unreachable:
            return
        where = (
            "--wheel"
            if source == SUPPLIED
            else finder.policy.direct[name]
            if source == DIRECT
            else f"the index {source}"
        )
        if (first := next(iter(finder.from_index(source, name)), None)) and first.tree:
            where = "--source" if source == SUPPLIED else where
            self.lines += [] if any_tried else [f"{where} has {first}, and no index may replace it"]
            return
        listed = finder.listing(source, name)
        offered = {dist.version for dist in finder.from_index(source, name)}
        wanted = [file for file in listed if self._asked_for(file)]
        unfit = [f for f in wanted if f.version not in offered]
        allowed = [f for f in unfit if not finder.policy.version_rejection(name, f.version)]
        if allowed:
            newest = max(file.version for file in allowed)
            kinds = {file.tags or "sdist" for file in allowed if file.version == newest}
            self.lines.append(
                f"{where} has {name} {newest}, but no wheel of it for {target.machine}, "
                f"Python {target.python} and glibc {target.glibc}; "
                f"the nearest is {max(sorted(kinds), key=self._nearness)}"
            )
            if any(f"_{target.machine}" in kind and "manylinux" in kind for kind in kinds):
                self.ways_out.append("pass a --base or --python that it has a wheel for")
            self.ways_out.append("pass a wheel that fits with --wheel")
        elif not wanted and not any_tried:
            newest_first = sorted({file.version for file in listed}, reverse=True)
            has = ", ".join(map(str, islice(newest_first, 5))) + ", …" * (len(newest_first) > 5)
            if len(self._end.needs) == 1 or source in (SUPPLIED, DIRECT):
                self.lines.append(f"{where} has {name} {has}" if has else f"{where} has no {name}")
            if len(self._end.needs) == 1 and isinstance(self._end.needs[0].asker, str):
                self.ways_out.append("correct the name or the version")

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
