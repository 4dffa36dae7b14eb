"""Checks a solution from the wheels' own requirements, sharing no state with the search that found it."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from packaging.requirements import Requirement

from builder.resolve.builds import Build, Builds
from builder.resolve.policy import Edge


class Invalid(Exception):
    pass


@dataclass
class Use:
    """Why a package is in a solution."""

    build: Build
    installed: bool
    why: list[str] = field(default_factory=list)
    rules: set[str] = field(default_factory=set)


def verify(builds: Builds, chosen: Mapping[str, Build], variants: Mapping[str, Edge]) -> dict[str, Use]:
    """The packages that the roots really reach, or Invalid. `variants` is what each variant name became."""
    policy = builds.policy
    uses: dict[str, Use] = {}
    expanded: set[tuple[str, str]] = set()
    queue: deque[tuple[str, Edge]] = deque()
    for_builds: list[tuple[str, Edge]] = []
    for asker, edge in policy.roots():
        if edge.name in policy.spec.variants:
            if edge.name not in variants:
                raise Invalid(f"no variant of {edge.name} was chosen")
            choice = variants[edge.name]
            edge = Edge(choice.name, edge.specifier, choice.extras, edge.rules)
        queue.append((asker, edge))

    installed = True
    while queue or for_builds:
        if not queue:
            installed, queue, for_builds = False, deque(for_builds), []
        asker, edge = queue.popleft()
        build = chosen.get(edge.name)
        if build is None or not edge.specifier.contains(build.version, prereleases=True):
            raise Invalid(f"{asker} requires {edge}, and got {build}")
        if objection := builds.objection(build):
            raise Invalid(f"{build}: {objection.text}")
        use = uses.setdefault(edge.name, Use(build, installed))
        use.why.append(f"{asker}: {edge}")
        use.rules.update(edge.rules)
        for extra in ("", *edge.extras):
            if (edge.name, extra) in expanded:
                continue
            expanded.add((edge.name, extra))
            for onward in builds.edges(build, extra):
                if onward.dropped:
                    use.rules.update(onward.rules)
                else:
                    queue.append((f"{build.name}[{extra}]" if extra else build.name, onward))
            if build.source and not extra:
                wanted = [Edge.of(Requirement(text)) for text in build.source.build_requires]
                for_builds += [(f"{build.name} (to build it)", each) for each in wanted]

    stands = defaultdict(set)
    for use in uses.values():
        for subject, stand, rule in policy.tokens(use.build.name, use.build.version):
            stands[subject].add(stand)
            use.rules.update([rule.id] if rule else [])
    for subject, taken in stands.items():
        if len(taken) > 1:
            raise Invalid(f"more than one {subject}")
    return uses
