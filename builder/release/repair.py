"""Repairing a lock that has a known vulnerability."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property

from packaging.version import Version

from builder.errors import BadInput, GpubakeError, NoSolution
from builder.index.indexes import Indexes
from builder.release.osv import PYPI, Query, Scanner, Vulnerability
from builder.resolve.options import LockOptions
from builder.resolve.relock import relock
from builder.resolve.request import Request, with_inherited
from builder.resolve.solve import solve
from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.stack import NO_INDEX

log = logging.getLogger(__name__)

_LOWER_VERSIONS_TRIED = 8


def _public(version: str | Version) -> Version:
    return Version(Version(str(version)).public)


class Repairs:
    """The smallest change of a lock that clears a vulnerability, solved under the stack's rules."""

    def __init__(self, spec: Spec, lock: Lock, scanner: Scanner, *, offline: bool) -> None:
        self._spec, self._lock, self._scanner = spec, lock, scanner
        self._indexes = Indexes(spec, lock.target, offline)
        self._later = cache(self._later_versions)

    def advice(self, query: Query, found: Vulnerability) -> tuple[str, str] | None:
        """Returns the repair, and what stands in its way. None if the lock does not decide this package."""
        locked = self._lock.package(query.name)
        if query.ecosystem != PYPI or not locked or Version(locked.version).public != query.version:
            return None
        try:
            moved = not self._obstacle and self._lock.changes_to(self._cleared(self._lock, query.name, found))
        except NoSolution as error:
            lines = (each.replace("--require", "the repair") for each in error.details or [error.message])
            return ", or ".join([*error.ways_out, "waive it"]), "\n".join(["No repair fits:", *lines])
        except GpubakeError as error:
            self._obstacle, moved = error, False
        if not moved:
            log.warning("No repairs are worked out: %s", self._obstacle)
        return (f"`gpubake audit --fix` moves {', '.join(moved)}", "") if moved else None

    def apply(self, vulnerabilities: Iterable[tuple[Query, Vulnerability]]) -> Lock:
        """Returns the lock with every repair that has a solution."""
        lock = self._lock
        for query, found in vulnerabilities:
            if self._obstacle:
                raise self._obstacle
            with suppress(NoSolution):
                lock = self._cleared(lock, query.name, found)
        return with_inherited(self._spec, lock)

    @cached_property
    def _obstacle(self) -> GpubakeError | None:
        """Why the solver cannot speak for this lock, which may be another project's."""
        spec, target = self._spec, self._lock.target
        declared = target.cuda in spec.cuda and spec.features.keys() >= {*target.features}
        if target.stack != spec.stack.name or not declared:
            return BadInput(f"this project has no target {target}")
        try:
            moved = self._lock.changes_to(self._settled(self._lock))
        except GpubakeError as error:
            return error
        return BadInput("this project's constraints give another lock", details=moved[:5]) if moved else None

    def _later_versions(self, name: str, own: Version) -> dict[Version, set[str]]:
        """Returns the locked version and the later ones that fit the target, with the advisories of each."""
        usable = (f.version for f in self._indexes.files(name) if not (f.yanked or f.version.is_prerelease))
        listed = {own} | {version for version in map(_public, usable) if version > own}
        answers = self._scanner.scan([Query(PYPI, name, str(each)) for each in listed])
        return {Version(q.version): {i for each in found for i in each.ids} for q, found in answers.items()}

    def _cleared(self, lock: Lock, name: str, found: Vulnerability) -> Lock:
        """Returns `lock` with the package's lowest version that is free of `found` and has a solution."""
        if not (original := self._lock.package(name)):
            raise NoSolution(f"{name} is the donor of a private runtime, and its rule picks the version")
        if original.index in NO_INDEX:
            raise NoSolution(f"{name} comes from no index", ways_out=[f"require a fixed build of {name}"])
        locked, known = lock.package(name), self._later(name, _public(original.version))
        if locked is None:  # An earlier repair removed it.
            return lock
        now = _public(locked.version)
        free = sorted(each for each, ids in known.items() if each >= now and ids.isdisjoint(found.ids))
        if not free:
            raise NoSolution(f"the index has no later wheel of {name} that is free of it and fits the target")
        if free[0] == now:
            return lock
        # One vulnerability is traded for another only if there is no other way.
        free = [each for each in free if known[each] <= known.get(now, set())] or free
        excluded = "".join(f",!={each}" for each in sorted(known) if each > free[0] and each not in free)
        solution = self._solved(lock, name, f">={free[0]}{excluded}", free[0])
        taken = next(_public(each.version) for each in solution.packages if each.name == name)
        # If the lowest does not fit, the solver takes the newest that does.
        for version in [each for each in free[1:] if each < taken][:_LOWER_VERSIONS_TRIED]:
            with suppress(NoSolution):
                return self._settled(self._solved(lock, name, f"=={version}", version))
        return self._settled(solution)

    def _solved(self, lock: Lock, name: str, specifier: str, preferred: Version) -> Lock:
        """Keeps the other packages where it can. None goes down, as to a release from before it had a pin."""
        require, versions = [name + specifier], {each.name: Version(each.version) for each in lock.packages}
        while True:
            request = Request(
                require=tuple(require),
                prefer={each.name: each.version for each in lock.files} | {name: str(preferred)},
                prefer_hashes=frozenset(each.sha256 for each in lock.files),
                first=(name,),
                expected=tuple(versions),
            )
            solution = solve(self._spec, lock.target, self._indexes, request)
            solved = {each.name: Version(each.version) for each in solution.packages}
            lower = (each for each in solved.keys() & versions.keys() if solved[each] < versions[each])
            if not (floors := {f"{each}>={versions[each].public}" for each in lower} - {*require}):
                return solution
            require += sorted(floors)

    def _settled(self, solution: Lock) -> Lock:
        """Returns the same versions as `gpubake lock` writes them, without the repair's requirement."""
        due = {solution.target: [self._lock, solution]}
        return relock(self._spec, self._indexes.client, due, Request(), LockOptions())[solution.target]
