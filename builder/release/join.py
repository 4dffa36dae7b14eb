"""`release --join`: comparing separate jobs' parts with the project, completing their checks, and tagging."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from packaging.version import Version

from builder.errors import BadInput, EngineError, Refused
from builder.host import emulation
from builder.registry.reference import Reference
from builder.release.audit import AUDIT
from builder.release.part import audit_part, check_part
from builder.release.publish import PublishOptions, publish
from builder.release.record import ReleasePart
from builder.release.release import ReleaseResult
from builder.release.released import embedded_lock
from builder.release.targets import BuildMachines, release_choices
from builder.resolve.locks import compute_locks
from builder.resolve.options import LockOptions
from builder.spec.lock import LockedFile
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import Choice, select_target
from builder.spec.stack import SUPPLIED
from builder.spec.target import Base

log = logging.getLogger(__name__)


def join(
    project: Project,
    choice: Choice,
    given: Sequence[ReleasePart],
    publishing: PublishOptions,
    machines: BuildMachines,
    dry_run: bool,
) -> ReleaseResult:
    """Publishes parts that `release --no-tag` wrote. The quick refusals come before any check."""
    parts = _whole_release(project.spec, choice, given)
    planned = publish(project.spec, parts, publishing, dry_run=True)
    if parts[0].one_off:
        _require_same_supplied(parts)
    else:
        _require_project_locks(project, parts)
    result = ReleaseResult([part for record in planned for part in record.images], [], [])
    tags = {part.target.name: record.tags[0] for record in planned for part in record.images}
    if publishing.scanner:
        for number, part in enumerate(result.parts):
            result.parts[number], report = audit_part(project.spec, part, publishing.scanner)
            result.reports.append(report)
    if any(part.errors for part in result.parts):
        return result
    lacking = {number: part for number, part in enumerate(result.parts) if part.unchecked}
    if any(line.startswith(f"{AUDIT}:") for part in lacking.values() for line in part.unchecked):
        return result  # No engine can make up for that.
    if dry_run:
        return result if lacking else replace(result, records=planned)
    for part in lacking.values():
        _require_engine(part, machines)
    for number, part in lacking.items():
        engine, tag = machines.of(part.target.arch).connection.engine, tags[part.target.name]
        result.parts[number], report = check_part(project.spec, part, engine, tag)
        result.reports.append(report)
        if not result.parts[number].passed:
            return result
    return replace(result, records=publish(project.spec, result.parts, publishing))


def _whole_release(spec: Spec, choice: Choice, parts: Sequence[ReleasePart]) -> list[ReleasePart]:
    """Returns the part for each image of the release. Refuses if one is missing."""
    kinds = {(p.target.release, p.target.cuda, p.target.features, p.revision, p.one_off): p for p in parts}
    if len(kinds) > 1:
        shown = [
            f"{p.target.name} {p.revision or 'with --wheel, --source or --require' * p.one_off}".strip()
            for p in kinds.values()
        ]
        raise BadInput("these parts belong to different releases", details=shown)
    first = parts[0].target
    base = Base(
        reference=parts[0].base,
        glibc=first.glibc,
        python=first.python,
        cuda=first.cuda if first.base_toolkit else None,
    )
    built_for = replace(
        choice,
        release=choice.release or first.release,
        cuda=choice.cuda or first.cuda,
        features=choice.features or first.features,
        without_rules=choice.without_rules or tuple(r for part in parts for r in part.target.without_rules),
    )
    wanted = [t.name for t in release_choices(spec, built_for, lambda each: select_target(spec, each, base))]
    found = {part.target.name: part for part in parts}
    if missing := [name for name in wanted if name not in found]:
        raise Refused(
            f"there is no part for {' or '.join(missing)}, so no tag was moved",
            details=[f"found {', '.join(found)}"],
            ways_out=["build it with `release --no-tag`", "narrow the release with --arch or --gpu"],
        )
    for name in found.keys() - wanted:
        log.warning("%s is not part of this release, and is left out", name)
    return [found[name] for name in wanted]


def _require_project_locks(project: Project, parts: Sequence[ReleasePart]) -> None:
    """Refuses a part unless it has the lock that a release of this project would build now."""
    locked = compute_locks(project, [part.target for part in parts], LockOptions()).results
    for part, ours in zip(parts, locked, strict=True):
        if part.lock != ours.lock.checksum:
            raise Refused(
                f"{part.target.name} was built from another lock, so no tag was moved",
                details=[f"its lock is {part.lock}", f"{ours.path} gives {ours.lock.checksum}"],
                ways_out=["commit the locks, and run every job on that commit"],
            )


def _require_same_supplied(parts: Sequence[ReleasePart]) -> None:
    """Refuses parts that were given different builds of a package. Only their images have their locks."""
    seen: list[tuple[ReleasePart, LockedFile]] = []
    for part in parts:
        lock = embedded_lock(Reference.parse(part.reference), part.target.arch)
        for file in (each for each in (lock.packages if lock else ()) if each.index == SUPPLIED):
            for other, its in seen:
                if its.name == file.name and not _same_build(its, file):
                    raise Refused(
                        f"{other.target.name} and {part.target.name} have different builds of {file.name}",
                        details=[f"{each.filename} sha256:{each.sha256}" for each in (its, file)],
                        ways_out=["give every job the same --wheel or --source"],
                    )
            seen.append((part, file))


def _same_build(one: LockedFile, other: LockedFile) -> bool:
    """Returns whether they are one file, or one version's files for two platforms."""
    if one.filename == other.filename:
        return one.sha256 == other.sha256
    return Version(one.version).public == Version(other.version).public


def _require_engine(part: ReleasePart, machines: BuildMachines) -> None:
    arch = part.target.arch
    try:
        emulation.require(machines.of(arch).connection.engine, arch)
    except EngineError as error:
        raise Refused(
            f"{part.target.name} lacks checks that cannot run here, so no tag was moved",
            details=[*part.unchecked, error.message],
            ways_out=[
                f"join on a machine whose engine runs {arch} images",
                f"name one with --context {arch}=NAME",
            ],
        ) from None
