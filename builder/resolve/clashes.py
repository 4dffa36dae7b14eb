"""Paths that two wheels own with different bytes. Left alone, the installer's order would decide."""

import glob
import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import groupby

from builder.errors import NoSolution
from builder.index.client import IndexClient
from builder.index.facts import WheelFacts
from builder.index.listing import IndexFile
from builder.resolve.policy import Policy
from builder.spec.environment import parse_requirement
from builder.spec.fields import name_of
from builder.spec.lock import STRAY, LockedClash
from builder.spec.target import Target

_CUDA_SUFFIX = re.compile(r"-cu(?:da)?(\d\d)x?$")


def with_shared_files(client: IndexClient, wheels: Iterable[IndexFile]) -> dict[str, WheelFacts]:
    """Returns each wheel's facts, with files listed only under the roots that it shares with another."""
    facts = {file: client.facts(file) for file in wheels}
    owners = Counter(root for each in facts.values() for root in each.roots)
    narrowed = {}
    for file, each in facts.items():
        shared = [root for root in each.roots if owners[root] > 1]
        files = client.facts(file, files_under=shared).files
        narrowed[file.name] = each.model_copy(update={"files": {root: files[root] for root in shared}})
    return narrowed


def settle_clashes(policy: Policy, facts: Mapping[str, WheelFacts]) -> tuple[LockedClash, ...]:
    """Returns each clash with its winner. Raises NoSolution if no rule names one."""
    copies: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(facts):
        for files in facts[name].files.values():
            for path, stamp in files.items():
                copies[path][name] = stamp
    settled: dict[tuple[str, tuple[str, ...], str | None], list[str]] = defaultdict(list)
    unsettled: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for path in sorted(path for path, stamps in copies.items() if len(set(stamps.values())) > 1):
        owners = tuple(copies[path])
        if decision := _decide(policy, path, owners):
            winner, rule = decision
            settled[winner, tuple(name for name in owners if name != winner), rule].append(path)
        else:
            unsettled[owners].append(path)
    if unsettled:
        raise _refusal(policy, facts, unsettled)
    return tuple(
        LockedClash(winner=winner, losers=losers, paths=tuple(paths), rule=rule)
        for (winner, losers, rule), paths in settled.items()
    )


def _decide(policy: Policy, path: str, owners: tuple[str, ...]) -> tuple[str, str | None] | None:
    """Returns the package whose copy stays and the first rule that says so, or None."""
    for rule in policy.rules:
        winner = rule.winner
        if winner and winner.package in owners and any(fnmatchcase(path, each) for each in winner.paths):
            return winner.package, rule.id
    if policy.as_found:
        return owners[-1], None
    return (owners[-1], STRAY) if any(fnmatchcase(path, each) for each in policy.spec.checks.inert) else None


def _refusal(
    policy: Policy, facts: Mapping[str, WheelFacts], unsettled: Mapping[tuple[str, ...], list[str]]
) -> NoSolution:
    """Returns an error that describes each clash and proposes one rule that settles all of its paths."""
    details = []
    for owners, paths in unsettled.items():
        more = f" and {len(paths) - 1} more" * (len(paths) > 1)
        details.append(f"{' and '.join(owners)} own {paths[0]}{more} with different bytes")
        for name in owners:
            majors = " and ".join(map(str, _majors(name, facts[name])))
            details.append(f"  {facts[name].filename}" + (f", for CUDA {majors}" if majors else ""))
        winner, evidence = _likely_winner(policy.target.cuda_major, {name: facts[name] for name in owners})
        details += [evidence, *(f"  {line}" for line in _rule_lines(policy.target, winner, owners, paths))]
    ways_out = [
        "add the above to a .toml file in constraints/",
        "leave a package out with a drop rule",
        "move one to a version without the clash with a pin rule",
    ]
    message = f"wheels for {policy.target} would overwrite each other's files"
    return NoSolution(message, details=details, ways_out=ways_out)


def _majors(name: str, facts: WheelFacts) -> tuple[int, ...]:
    """Returns the CUDA majors of a wheel's binaries or, if they name none, the one in its name."""
    return facts.majors or tuple(map(int, _CUDA_SUFFIX.findall(name)))


def _likely_winner(major: int, owners: Mapping[str, WheelFacts]) -> tuple[str, str]:
    """Returns the package whose copy should probably stay, and a line that gives the evidence."""
    majors = {name: _majors(name, facts) for name, facts in owners.items()}
    fitting = [name for name in owners if major in majors[name]]
    usable = fitting or [name for name in owners if not majors[name]]
    if len(usable) == 1:
        evidence = f"is the build for CUDA {major}" if fitting else "alone is not for another CUDA"
        return usable[0], f"{usable[0]} {evidence}; this rule keeps its copy:"
    last = [name for name in usable if _always_required(owners[name]) >= owners.keys() - {name}]
    if len(last) == 1:
        return last[0], f"{last[0]} requires the rest, so pip installs it last; this rule keeps its copy:"
    first = (usable or list(owners))[0]
    return first, f"nothing shows which copy is right, so compare them; this rule keeps that of {first}:"


def _always_required(facts: WheelFacts) -> set[str]:
    return {name_of(text) for text in facts.requires if (each := parse_requirement(text)) and not each.marker}


def _rule_lines(target: Target, winner: str, owners: tuple[str, ...], paths: list[str]) -> list[str]:
    """Returns the TOML of a rule that gives `winner` these paths: one glob for each top-level name."""
    globs = []
    for _, group in groupby(paths, lambda path: re.sub(r"^(\.\./)*", "", path).partition("/")[0]):
        first, *rest = group
        globs.append(glob.escape(posixpath.commonpath([first, *rest])) + "/*" if rest else glob.escape(first))
    losers = [name for name in owners if name != winner]
    return [
        "[[rules]]",
        f'id = "{winner}-over-{"-and-".join(losers)}"',
        f'when = {{ release = "=={target.release}", cuda = "=={target.cuda_major}.*" }}',
        f'winner = {{ package = "{winner}", paths = {json.dumps(globs, ensure_ascii=False)} }}',
        f'reason = "{" and ".join(owners)} own the same paths"',
    ]
