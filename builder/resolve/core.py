"""Refuses a solution that lacks the stack's core, as when a release has its GPU packages in an extra."""

from collections.abc import Iterator, Mapping

from packaging.utils import canonicalize_name

from builder.errors import NoSolution
from builder.resolve.finder import Finder
from builder.resolve.policy import EXTRA
from builder.resolve.verify import SolvedPackage
from builder.spec.environment import parse_requirement


def require_core(finder: Finder, solution: Mapping[str, SolvedPackage]) -> None:
    """Raises NoSolution if a package of `core` under [stack] would not be installed."""
    spec, target = finder.policy.spec, finder.policy.target
    missing = spec.missing_core(solution)
    if not missing:
        return
    details = [f"the stack's core is {', '.join(spec.stack.core)} ({spec.place('stack', 'core')})"]
    ways_out = []
    stack = solution.get(spec.stack.name)
    extras = list(_extras_that_bring(finder, stack, missing)) if stack else []
    if stack and extras:
        details.append(f"{stack.dist} asks for it only in an extra: {', '.join(extras)}")
        ways_out.append(f"pass --require '{stack.dist.name}[{extras[0]}]'")
    raise NoSolution(
        f"nothing requires {' or '.join(missing)}, so the lock for {target} would lack it",
        details=details,
        ways_out=[*ways_out, "add it to `requires` under [stack]", "take it out of `core`"],
    )


def _extras_that_bring(finder: Finder, stack: SolvedPackage, missing: list[str]) -> Iterator[str]:
    """Yields each extra whose own requirements name all the missing packages."""
    facts = finder.facts(stack.dist)
    named: dict[str, set[str]] = {}
    for text in facts.requires if facts else ():
        if requirement := parse_requirement(text):
            name = canonicalize_name(requirement.name)
            for extra in EXTRA.findall(text):
                named.setdefault(extra, set()).update((name, finder.policy.group(name)))
    yield from (extra for extra, names in named.items() if names.issuperset(missing))
