"""Finding, computing and writing a project's locks. Reading a fresh lock needs no network and no solver.

Only `ensure_lock` and `ensure_locks` write. A command that answers a question uses the other functions.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from builder.errors import BadInput, Stale
from builder.files import write_atomic
from builder.resolve.inherited import inherited_changes, own_inputs, with_inherited
from builder.resolve.options import LockOptions, request_for
from builder.resolve.request import Request, inputs_checksum
from builder.resolve.swaps import rebuilt_files
from builder.spec.document import suggest
from builder.spec.fields import ARCHES
from builder.spec.lock import Lock, read_lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.target import Target

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LockResult:
    project: Project
    stored: Lock
    path: Path
    """The file that it was read from or, if it was solved, the file that it belongs in."""
    previous: Lock | None = None
    """The lock that was on disk, if there was one."""

    @property
    def changed(self) -> bool:
        return self.previous != self.stored

    @cached_property
    def lock(self) -> Lock:
        """The lock to build, in which each folder has the hash of its present files."""
        if not any(package.is_folder for package in self.stored.packages):
            return self.stored
        from builder.resolve.sources.read import with_folders_packed  # Slow to import.

        return with_folders_packed(self.project, self.stored)


@dataclass(frozen=True)
class ComputedLocks:
    results: list[LockResult]
    unwritten: dict[Path, str] = field(default_factory=dict)
    """The text of each file that would bring the project up to date."""


@dataclass(frozen=True)
class StoredLock:
    lock: Lock
    path: Path
    fresh: bool
    """Whether it was solved from today's constraints and options."""
    from_parent: bool = False
    """Whether the project has no lock of its own, and this is a parent's that fits."""
    rebuilt: Sequence[Path] = ()
    """The files in folder indexes that have changed since they were locked."""


def compute_locks(project: Project, targets: Sequence[Target], options: LockOptions) -> ComputedLocks:
    """Reads each lock that is fresh, and solves the others. Writes only to the cache."""
    request = request_for(options)
    stored = {target: stored_lock(project, target, request) for target in targets}
    previous = {target: each.lock for target, each in stored.items() if each}
    _check_upgrades(options, list(previous.values()))
    solve_all = options.upgrade is not None or options.as_of is not None
    results: dict[Target, LockResult] = {}
    unwritten: dict[Path, str] = {}

    def write(target: Target, lock: Lock) -> None:
        path, lock = lock_paths(project, target, request)[0], with_inherited(project.spec, lock)
        results[target], unwritten[path] = LockResult(project, lock, path, previous.get(target)), lock.text

    for target, each in stored.items():
        if solve_all or each is None or not (each.fresh or _is_held(project.spec, target, each, options)):
            continue
        if each.from_parent or each.lock.own_inputs != own_inputs(project.spec, each.lock):
            write(target, each.lock)
        else:
            results[target] = LockResult(project, each.lock, each.path, each.lock)
    due = {
        target: [previous[target]] if target in previous else _relatives(project, target)
        for target in stored
        if target not in results
    }
    if due or request.wheels:
        from builder.index.facts import FILE_NAME
        from builder.index.indexes import new_client
        from builder.resolve.relock import relock, shipped_facts

        client = new_client(project.spec, offline=options.offline, upgrade=options.upgrade)
        solved = relock(project.spec, client, due, request, options)
        for target, lock in solved.items():
            write(target, lock)
        if options.ship_facts and solved and not project.packaged:
            others = [
                read_lock(p) for p in sorted(project.constraints.glob("locks/*.toml")) if p not in unwritten
            ]
            unwritten[project.constraints / FILE_NAME] = shipped_facts(project.spec, client, solved, others)
    return ComputedLocks([results[target] for target in stored], unwritten)


def compute_lock(project: Project, target: Target, options: LockOptions | None = None) -> Lock:
    return compute_locks(project, [target], options or LockOptions()).results[0].lock


def ensure_locks(project: Project, targets: Sequence[Target], options: LockOptions) -> list[LockResult]:
    """Computes the locks and writes those that were solved. Writes nothing unless all have a solution."""
    computed = compute_locks(project, targets, options)
    for path, text in computed.unwritten.items():
        write_atomic(path, text)
    return computed.results


def ensure_lock(project: Project, target: Target, options: LockOptions | None = None) -> LockResult:
    return ensure_locks(project, [target], options or LockOptions())[0]


def check_locks(project: Project, targets: Sequence[Target], options: LockOptions) -> list[LockResult]:
    """Returns the locks that are on disk. Raises Stale if one is stale or missing."""
    request = request_for(options)
    results, problems = [], []
    for target in targets:
        stored = stored_lock(project, target, request)
        if stored is None:
            problems.append(f"{lock_paths(project, target, request)[0]} is missing")
        elif stored.fresh:
            if stored.from_parent:
                log.warning("%s is the parent's, and moves with it; `gpubake lock` keeps a copy", stored.path)
            results.append(LockResult(project, stored.lock, stored.path, stored.lock))
        else:
            problems.append(f"{stored.path} is stale")
            problems += [
                f"  {path} has other {'requirements' if path.is_dir() else 'bytes'} than the locked ones"
                for path in stored.rebuilt
            ]
            problems += [f"  {line}" for line in inherited_changes(project.spec, stored.lock)]
    if problems:
        raise Stale(
            "constraints/ and the locks disagree",
            details=problems,
            ways_out=["run `gpubake lock` without --check"],
        )
    return results


def lock_paths(project: Project, target: Target, request: Request | None = None) -> list[Path]:
    """Returns the files that may hold a target's lock, in search order. A new lock goes in the first."""
    folders = dict.fromkeys([project.generated, project.constraints])
    name = project.spec.prefix + target.name
    paths = [folder / "locks" / f"{name}.toml" for folder in folders]
    if request and (request.require or request.wheels or request.sources):
        # A tree's commits share one file, so that each keeps the versions of the one before.
        trees = [(each.origin, each.locked.editable) for each in request.sources]
        asked = (request.require, sorted(request.wheels.values()), *trees)
        added = hashlib.sha256(repr(asked).encode()).hexdigest()
        paths.insert(0, project.build / "locks" / f"{name}+{added[:8]}.toml")
    return paths


def stored_lock(project: Project, target: Target, request: Request | None = None) -> StoredLock | None:
    """Returns the target's lock as it is on disk, or None if there is none."""
    parents = _places(project.spec.parents, [target])
    for path in filter(Path.is_file, [*lock_paths(project, target, request), *parents]):
        lock = read_lock(path)
        inputs = inputs_checksum(project.spec, target, request or Request(), lock.files)
        rebuilt = rebuilt_files(project.spec, lock)
        fresh = lock.inputs == inputs and lock.target == target.as_locked() and not rebuilt
        if fresh or path not in parents:
            return StoredLock(lock, path, fresh, from_parent=path in parents, rebuilt=rebuilt)
    return None


def _places(folders: Sequence[Path], targets: Sequence[Target]) -> list[Path]:
    """Returns where these folders may have locks of the targets, as their default stack or as another."""
    names = dict.fromkeys(name for each in targets for name in (each.name, f"{each.stack}-{each.name}"))
    return [folder / "locks" / f"{name}.toml" for folder in folders for name in names]


def _is_held(spec: Spec, target: Target, stored: StoredLock, options: LockOptions) -> bool:
    """Returns whether a stale lock is used as it is, because only an upgrade of gpubake made it stale."""
    lock = stored.lock
    if options.follow_gpubake or options.one_off or stored.rebuilt:
        return False
    if lock.target != target.as_locked() or lock.own_inputs != own_inputs(spec, lock):
        return False
    if changes := inherited_changes(spec, lock):
        log.warning("%s stays as it is until you run `gpubake lock`: %s", stored.path, "; ".join(changes))
    return bool(changes)


def disagreements(locks: Sequence[Lock]) -> list[str]:
    """Returns a warning for each package that no rule explains and that differs between architectures."""
    versions: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    ruled = {(lock.target.family, p.name) for lock in locks for p in lock.packages if p.rules}
    for lock in locks:
        for package in lock.packages:
            versions[lock.target.family, package.name][lock.target.arch] = Version(package.version).public
    return [
        f"{family} has {name} " + " and ".join(f"{version} on {arch}" for arch, version in by_arch.items())
        for (family, name), by_arch in versions.items()
        if len(set(by_arch.values())) > 1 and (family, name) not in ruled
    ]


def _check_upgrades(options: LockOptions, locks: list[Lock]) -> None:
    known = {file.name for lock in locks for file in lock.files}
    for name in map(canonicalize_name, options.upgrade or ()):
        if locks and name not in known:
            raise BadInput(f"--upgrade {name}: the lock has no such package; {suggest(name, known)}")


def _relatives(project: Project, target: Target) -> list[Lock]:
    """Returns the locks that a new one starts from: the plain ones and its family's, parents' first."""
    plain = target.model_copy(update={"variant": ()})
    related = [each.model_copy(update={"arch": arch}) for each in (plain, target) for arch in ARCHES]
    paths = _places([*reversed(project.spec.parents), project.constraints], related)
    return [lock for lock in map(read_lock, filter(Path.is_file, paths)) if lock.target.stack == target.stack]
