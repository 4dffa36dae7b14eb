"""`release --join`: comparing separate jobs' parts with the project, completing their checks, and tagging."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from packaging.version import Version

from builder.engine.engine import Engine
from builder.errors import BadInput, EngineError, Refused
from builder.host import emulation
from builder.registry.reference import Reference
from builder.release.audit import AUDIT
from builder.release.publish import Release
from builder.release.record import ReleasePart
from builder.release.released import embedded_lock
from builder.release.tags import index_order, release_targets
from builder.resolve.locks import compute_locks
from builder.resolve.options import LockOptions
from builder.spec.lock import LockedFile
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import Choice, select_target
from builder.spec.stack import SUPPLIED
from builder.spec.target import Base, Target

log = logging.getLogger(__name__)


def join(release: Release, choice: Choice, given: Sequence[ReleasePart], *, dry_run: bool) -> None:
    """Publishes parts that `release --no-tag` wrote. The quick refusals come before any check."""
    parts = release.parts = {
        part.target: part for part in _whole_release(release.project.spec, choice, given)
    }
    planned, _ = release.indexes()
    if given[0].one_off:
        _require_same_supplied(parts.values())
    else:
        _require_project_locks(release.project, parts)
    for target in parts:
        release.audit(target)
    lacking = [part for part in parts.values() if part.unchecked]
    unaudited = any(line.startswith(f"{AUDIT}:") for part in lacking for line in part.unchecked)
    if unaudited or any(part.errors for part in parts.values()):
        return  # No engine can make up for either.
    if dry_run:
        release.records = [] if lacking else planned
        return
    engines = {part.target: _engine_for(release, part) for part in lacking}
    tags = {record.family: record.tags[0] for record in planned}
    for target, engine in engines.items():
        release.check(target, engine, tags[target.family])
        if parts[target].errors or parts[target].unchecked:
            return
    release.publish()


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
    cuda = first.cuda if first.base_toolkit else None
    base = Base(reference=parts[0].base, glibc=first.glibc, python=first.python, cuda=cuda)
    built_for = replace(
        choice,
        release=choice.release or first.release,
        cuda=choice.cuda or first.cuda,
        features=choice.features or first.features,
        without_rules=choice.without_rules or tuple(r for part in parts for r in part.target.without_rules),
    )
    wanted = [t.name for t in release_targets(spec, built_for, lambda each: select_target(spec, each, base))]
    found = {part.target.name: part for part in parts}
    if missing := [name for name in wanted if name not in found]:
        raise Refused(
            f"there is no part for {' or '.join(missing)}, so no tag was moved",
            details=[f"found {', '.join(found)}"],
            ways_out=["build it with `release --no-tag`", "narrow the release with --arch or --gpu"],
        )
    for name in found.keys() - wanted:
        log.warning("%s is not part of this release, and is left out", name)
    return sorted((found[name] for name in wanted), key=lambda part: index_order(part.target))


def _require_project_locks(project: Project, parts: Mapping[Target, ReleasePart]) -> None:
    """Refuses a part unless it has the lock that a release of this project would build now."""
    locked = compute_locks(project, list(parts), LockOptions())
    for part, ours in zip(parts.values(), locked, strict=True):
        if part.lock != ours.lock.checksum:
            raise Refused(
                f"{part.target.name} was built from another lock, so no tag was moved",
                details=[f"its lock is {part.lock}", f"{ours.path} gives {ours.lock.checksum}"],
                ways_out=["commit the locks, and run every job on that commit"],
            )


def _require_same_supplied(parts: Iterable[ReleasePart]) -> None:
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


def _engine_for(release: Release, part: ReleasePart) -> Engine:
    arch = part.target.arch
    try:
        emulation.require(engine := release.machines[arch].connection.engine, arch)
    except EngineError as error:
        message = f"{part.target.name} lacks checks that cannot run here, so no tag was moved"
        ways_out = [
            f"join on a machine whose engine runs {arch} images",
            f"name one with --context {arch}=NAME",
        ]
        raise Refused(message, details=[*part.unchecked, error.message], ways_out=ways_out) from None
    return engine
