"""`gpubake audit`: the vulnerabilities of a lock or an image, their repairs, and what was not looked up."""

import logging
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from builder.checks.report import first_few, worst_first
from builder.checks.waivers import expect, waive
from builder.errors import BadInput
from builder.files import write_atomic
from builder.findings import Finding, has_errors
from builder.inventory.opening import is_subject_path, open_subject
from builder.release.contents import Contents, Package, image_contents, lock_contents
from builder.release.osv import PYPI, Query, Scanner, Vulnerability
from builder.release.repair import Repairs
from builder.resolve.locks import compute_lock, lock_paths
from builder.resolve.options import LockOptions
from builder.spec.environment import parsed
from builder.spec.load import stacks_in
from builder.spec.lock import read_lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import Choice, select_target
from builder.spec.target import Target

log = logging.getLogger(__name__)

AUDIT = "audit"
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
    spec: Spec, target: Target, contents: Contents, scanner: Scanner, repairs: Repairs | None = None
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
