"""`gpubake audit`: the vulnerabilities of a lock or an image, their repairs, and what was not looked up."""

import logging
import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from packaging.version import Version

from builder.checks.report import first_few, worst_first
from builder.checks.waivers import expect, waive
from builder.errors import BadInput, GpubakeError, NoSolution
from builder.files import write_atomic
from builder.findings import Finding, has_errors
from builder.index.indexes import Indexes
from builder.inventory.opening import is_subject_path, open_subject
from builder.release.contents import Contents, Package, image_contents, lock_contents
from builder.release.osv import PYPI, Query, Scanner, Vulnerability
from builder.resolve.locks import compute_lock, lock_paths
from builder.resolve.options import LockOptions
from builder.resolve.relock import relock
from builder.resolve.request import Request, with_inherited
from builder.resolve.solve import solve
from builder.spec.environment import parsed
from builder.spec.load import stacks_in
from builder.spec.lock import Lock, read_lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import Choice, select_target
from builder.spec.stack import NO_INDEX
from builder.spec.target import Target

log = logging.getLogger(__name__)

AUDIT = "audit"
_LOWER_VERSIONS_TRIED = 8
_STALE_DAYS = 30

_finding = partial(Finding, check=AUDIT)


@dataclass(frozen=True)
class Audit:
    findings: tuple[Finding, ...]
    looked_up: int
    total: int
    """How many packages there are."""
    unwaived: tuple[tuple[Query, Vulnerability], ...]
    """The vulnerabilities that are errors."""
    subject: str = ""
    changes: tuple[str, ...] = ()
    """What --fix changed."""

    @property
    def complete(self) -> bool:
        """Whether every package was looked up, but for those that the constraints excuse."""
        return bool(self.looked_up) and all(f.expected for f in self.findings if f.severity == "skipped")

    def to_json(self) -> dict[str, Any]:
        names = ("subject", "complete", "looked_up", "total", "changes")
        plain = {name: getattr(self, name) for name in names}
        ok = self.complete and not has_errors(self.findings)
        return plain | {"ok": ok, "findings": [each.to_json() for each in self.findings]}


def audit_subject(
    project: Project, name: str | None, choice: Choice, scanner: Scanner, *, fix: bool, offline: bool
) -> Audit:
    """Audits a lock file, an image or a folder. With no `name`, the lock of the chosen target."""
    path, target = Path(name or ""), select_target(project.spec, choice)
    if name is None:
        lock = compute_lock(project, target, LockOptions(offline=offline))
        path, contents = lock_paths(project, target)[0], lock_contents(lock)
    elif name.endswith(".toml") or (path.is_file() and not is_subject_path(path)):
        contents = lock_contents(lock := read_lock(path))
    elif fix:
        raise BadInput(f"--fix changes a lock, and {name} is not one", ways_out=["audit the project's lock"])
    else:
        with open_subject(name, arch=target.arch if choice.arch else None, binaries=False) as subject:
            contents, embedded = image_contents(subject), subject.inventory.lock
        if embedded is None:
            return replace(audit(project.spec, target, contents, scanner), subject=name)
        lock = embedded
    if lock.target.stack != project.spec.stack.name and lock.target.stack in stacks_in(project.constraints):
        project = Project(project.root, lock.target.stack)
    spec, moved = project.spec, list[str]()
    repairs = Repairs(spec, lock, scanner, offline=offline)
    if fix:
        own = lock_paths(project, lock.target)
        if path.resolve() not in map(Path.resolve, own):
            raise BadInput(f"--fix changes this project's lock, {own[0]}, and not {path}")
        repaired = repairs.apply(audit(spec, lock.target, contents, scanner).unwaived)
        if moved := lock.changes_to(repaired):
            write_atomic(path := own[0], repaired.text)
            contents, repairs = lock_contents(repaired), Repairs(spec, repaired, scanner, offline=offline)
    found = audit(spec, lock.target, contents, scanner, repairs)
    return replace(found, subject=str(path) if name is None or moved else name, changes=tuple(moved))


def audit(
    spec: Spec, target: Target, contents: Contents, scanner: Scanner, repairs: "Repairs | None" = None
) -> Audit:
    system = _ecosystem(contents)
    queries = {package: _query(package, system) for package in contents.packages}
    answers = scanner.scan({each for each in queries.values() if each and scanner.covers(each.ecosystem)})
    findings, unwaived = [], []
    for query, vulnerabilities in sorted(answers.items()):
        names = tuple(dict.fromkeys([query.name, *(p.name for p, its in queries.items() if its == query)]))
        label = f"{query.name} {query.version}" + (f" ({first_few(names[1:])})" if names[1:] else "")
        # Every Debian image has many of these, and nothing can be done about them.
        unfixed = [each for each in vulnerabilities if query.ecosystem != PYPI and not each.fixed]
        if unfixed:
            message = f"{label} has vulnerabilities for which {query.ecosystem} has no fix"
            ids = ", ".join(each.ids[0] for each in unfixed)
            findings.append(_finding(severity="warning", message=message, packages=names, why=ids))
        for each in (each for each in vulnerabilities if each not in unfixed):
            finding = _judged(spec, target, query, each, label, names)
            if finding.severity == "error":
                unwaived.append((query, each))
                if repairs and (advised := repairs.advice(query, each)):
                    finding = replace(finding, fix=advised[0], why=f"{finding.why}\n{advised[1]}".strip())
            findings.append(finding)
    missed = [package for package, query in queries.items() if query not in answers]
    findings += [expect(each, spec.checks.skips, target) for each in _gaps(contents, missed, scanner)]
    findings += _sources(scanner, {query.ecosystem for query in answers}, contents)
    return Audit(tuple(worst_first(findings)), len(queries) - len(missed), len(queries), tuple(unwaived))


def _ecosystem(contents: Contents) -> str | None:
    """Returns OSV's name for the distribution's release."""
    if contents.distribution not in ("debian", "ubuntu") or not contents.version:
        return None
    long_term = re.fullmatch(r"\d[02468]\.04", contents.version)
    return f"{contents.distribution.title()}:{contents.version}{':LTS' if long_term else ''}"


def _query(package: Package, system: str | None) -> Query | None:
    if package.kind == "deb":
        return Query(system, package.source, package.source_version) if system else None
    return Query(PYPI, package.name, version.public) if (version := parsed(package.version)) else None


def _judged(
    spec: Spec, target: Target, query: Query, found: Vulnerability, label: str, names: tuple[str, ...]
) -> Finding:
    """Returns the vulnerability as an error or, if a waiver covers it, as a note."""
    fix = f"upgrade {query.name}; it is fixed in {', '.join(found.fixed)}" if found.fixed else ""
    finding = _finding(
        severity="error",
        message=f"{label} has {', '.join(found.ids)}" + (f" (CVSS {found.score})" if found.score else ""),
        packages=names,
        why=textwrap.shorten(found.summary, 200, placeholder=" …"),
        fix=fix + ", which a build with --refresh-system installs" * (query.ecosystem != PYPI),
    )
    # A waiver of CVE-2024-123 must not cover CVE-2024-1234.
    exact = [each for each in spec.checks.waivers if each.message in (None, *found.ids)]
    return waive(finding, exact, target, date.today())


def _gaps(contents: Contents, missed: list[Package], scanner: Scanner) -> Iterator[Finding]:
    skipped, system = partial(_finding, severity="skipped"), _ecosystem(contents)
    for kind, ecosystem in (("pypi", PYPI), ("deb", system)):
        names = tuple(each.name for each in missed if each.kind == kind)
        if names and ecosystem and not scanner.covers(ecosystem):
            why = f"{scanner.database} has no data for {ecosystem}"
            fix = f"add OSV's {ecosystem.partition(':')[0]}/all.zip to it"
            yield skipped(message=f"{len(names)} packages were not looked up: {why}", fix=fix)
        elif ecosystem:
            for name in names:
                yield skipped(message=f"{name} was not looked up: its version is invalid", packages=(name,))
    has_debian = any(each.kind == "deb" for each in contents.packages)
    if (contents.distribution or has_debian) and not (system and has_debian):
        what = f"{contents.distribution or 'unknown'} {contents.version}".strip()
        why = "only releases of Debian and Ubuntu with dpkg's status file are read"
        yield skipped(message=f"the system's packages were not looked up: it is {what}", why=why)
    for each in (each for each in contents.packages if each.unpublished and each not in missed):
        doubt = f"advisories about {each.version} may not describe its code"
        yield skipped(message=f"{each.name} comes from no index, so {doubt}", packages=(each.name,))


def _sources(scanner: Scanner, ecosystems: set[str], contents: Contents) -> Iterator[Finding]:
    """Yields the age of the data, and what no audit covers."""
    for ecosystem in sorted(ecosystems):
        age, days = f"OSV's, as of {date.today()}", 0
        if newest := scanner.newest.get(ecosystem):
            days = (date.today() - newest).days
            age = f"{days} days old: its last change is of {newest}"
        message = f"the data for {ecosystem} is {age}"
        yield _finding(severity="warning" if days > _STALE_DAYS else "note", message=message)
    system = "files that no package manager installed" if contents.distribution else "the system's packages"
    message = f"not covered: libraries bundled inside wheels, such as CUDA's, OpenSSL or FFmpeg, and {system}"
    yield _finding(severity="note", message=message)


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
