"""The error for a target with no solution: who asks, why each candidate fails, and the ways out."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from builder.binary.cuda import is_renamed
from builder.errors import NoSolution
from builder.index.settings import index_variable
from builder.resolve.advice import quote_rule
from builder.resolve.finder import Distribution
from builder.resolve.graph import Candidate, Graph, Need
from builder.resolve.policy import Rejection
from builder.resolve.search import DeadEnd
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
    for rule in filter(None, map(spec.rule, dict.fromkeys(each for fault in faults for each in fault.cited))):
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
    message = f"no {', '.join(names[:-1])}{' or ' * (len(names) > 1)}{names[-1]} fits {target}"
    ways_out = list(dict.fromkeys(ways_out)) or ["change one of these requirements"]
    return NoSolution(message, details=lines, ways_out=ways_out)


class _Fault:
    """One dead end, explained."""

    def __init__(self, graph: Graph, end: DeadEnd) -> None:
        self._graph, self._finder, self._end = graph, graph.finder, end
        self._rejected: dict[Rejection, list[Distribution]] = defaultdict(list)
        self.ways_out: list[str] = []
        self.cited: list[str] = []
        """The ids of the rules that the lines rest on."""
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
        graph, finder, spec, node = self._graph, self._finder, self._graph.policy.spec, self._end.node
        name, cuda = node.name, next((each.cuda for each in self._rejected if each.cuda), None)
        if cuda and cuda.library.startswith("libcudart") and name not in spec.needs_cuda:
            library, renamed = f"libcudart.so.{cuda.major}", is_renamed(cuda.library)
            donor = spec.checks.wheel_with(library)
            if renamed or (donor and not cuda.file.endswith(library)):
                fields = f'package = "{name}", library = "{library}"' + f', donor = "{donor}"' * (not renamed)
                return f"private-runtime = {{ {fields} }}", f"{name} is built for CUDA {cuda.major}"
        if all(isinstance(need.asker, str) for need in self._end.needs):
            return None
        roots = [need for need in self._end.context.get(node, ()) if isinstance(need.asker, str)]
        wheels = (c.dist for c in graph.domain(node, roots) if c.dist and not finder.quick_rejection(c.dist))
        for dist in islice(wheels, _MAX_TRIED_FOR_A_RULE):
            if not finder.rejection(dist):
                wanted = f"{name}=={dist.version}"
                return f'override = {{ with = "{wanted}" }}', f"no {name} fits all that is asked of it"
        return None if roots else (f'drop = {{ dependency = "{name}" }}', f"no {name} fits")

    def _chain(self, last: Need) -> Iterator[str]:
        """Yields the shortest chain of requirements from a root to `last`."""
        chains, seen = [[last]], set()
        for chain in chains:
            if isinstance(asker := chain[0].asker, str):
                break
            if asker.node not in seen:
                seen.add(asker.node)
                chains += [[need, *chain] for need in self._end.context.get(asker.node, ())]
        for need in chain:
            if need.edge:
                self.cited += need.edge.rules
                rewritten = f" (by rule {', '.join(need.edge.rules)})" if need.edge.rules else ""
                yield f"{need.asker} requires {need.edge}{rewritten}"
            elif need is last and isinstance(need.asker, Candidate) and (dist := need.asker.dist):
                values = self._graph.policy.shared_values(dist.name, dist.version, dist.wheel)
                self.cited += [rule.id for subject, _, rule in values if rule and subject == need.node.name]
                yield f"{need.asker} makes the {need.node.name} {need.only}"

    def _candidates(self) -> None:
        graph, end, rejected = self._graph, self._end, self._rejected
        for candidate in graph.domain(end.node, end.needs):
            if candidate.dist and (rejection := graph.finder.rejection(candidate.dist)):
                rejected[rejection].append(candidate.dist)
        # What rules out many versions at once comes first; what is wrong with the ones left, last.
        ordered = sorted(rejected, key=lambda each: not graph.finder.quick_rejection(rejected[each][0]))
        for rejection in ordered[:_MAX_REJECTIONS]:
            first, *rest = rejected[rejection]
            what = f"{first} and {len(rest)} more" if rest else first.file.filename if first.file else first
            self.lines.append(f"{what}: {rejection.text}")
            self.cited += [rejection.rule.id] if rejection.rule else []
            self.ways_out += [rejection.way_out] if rejection.way_out else []
        if len(ordered) > _MAX_REJECTIONS:
            self.lines.append(f"and {len(ordered) - _MAX_REJECTIONS} more like these")
        variant = end.node.kind == "variant"
        for name in [edge.name for edge in graph.choices(end.node.name)] if variant else [end.node.name]:
            for source in graph.finder.index_names(name):
                if (source, name) not in graph.finder.unreachable:
                    self._explain_absence(source, name)

    def _explain_absence(self, source: str, name: str) -> None:
        """Adds the reason why an index offered no usable file."""
        finder, policy, needs = self._finder, self._finder.policy, self._end.needs
        where = policy.direct[name] if source == DIRECT else f"the index {source}"
        where = policy.supplied.get(name, "--wheel") if source == SUPPLIED else where
        offered = list(finder.from_index(source, name))
        if offered and offered[0].tree:
            self.lines += [] if self._rejected else [f"{where} has {offered[0]}, and no index may replace it"]
            return
        listed = finder.listing(source, name)
        versions = sorted({file.version for file in listed}, reverse=True)
        wanted = {each for each in versions if all(need.edge.allows(each) for need in needs if need.edge)}
        unfit = wanted - {dist.version for dist in offered}
        if newest := max((each for each in unfit if not policy.version_rejection(name, each)), default=None):
            target, kinds = policy.target, {file.tags or "sdist" for file in listed if file.version == newest}
            ours = {kind for kind in kinds if f"_{target.machine}" in kind and "manylinux" in kind}
            python = f"cp{target.python.replace('.', '')}-"
            nearest = max(kinds, key=lambda kind: (kind in ours, python in kind, kind))
            self.lines.append(
                f"{where} has {name} {newest}, but no wheel of it for {target.machine}, "
                f"Python {target.python} and glibc {target.glibc}; the nearest is {nearest}"
            )
            self.ways_out += ["pass a --base or --python that it has a wheel for"] if ours else []
            self.ways_out.append("pass a wheel that fits with --wheel")
        elif not (wanted or self._rejected):
            has = ", ".join(map(str, versions[:5])) + ", …" * (len(versions) > 5)
            if len(needs) == 1 or source in (SUPPLIED, DIRECT):
                self.lines.append(f"{where} has {name} {has}" if has else f"{where} has no {name}")
            if len(needs) == 1 and isinstance(needs[0].asker, str):
                self.ways_out.append("correct the name or the version")
