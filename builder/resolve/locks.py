"""Finding, computing and writing a project's locks. Reading a fresh lock needs no network and no solver.

Only `ensure_lock` and `ensure_locks` write. A command that answers a question uses the other functions.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from builder.errors import BadInput, Stale
from builder.files import write_atomic
from builder.index import settings
from builder.index.listing import list_folder, local_sha256
from builder.resolve.options import LockOptions, request_for
from builder.resolve.request import Request, inherited_changes, inputs_checksum, own_inputs, with_inherited
from builder.spec.direct import Direct
from builder.spec.document import suggest
from builder.spec.fields import ARCHES
from builder.spec.lock import Lock, read_lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.stack import NO_INDEX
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
    fresh: bool = True
    """Whether it was solved from today's constraints and options."""
    from_parent: bool = False
    """Whether the project has no lock of its own, and this is a parent's that fits."""
    rebuilt: Sequence[Path] = ()
    """The local files and folders that have changed since they were locked."""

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


def compute_locks(
    project: Project, targets: Sequence[Target], options: LockOptions, *, write: bool = False
) -> list[LockResult]:
    """Reads each lock that is fresh, and solves the others. It can `write` only if all have a solution."""
    spec, request = project.spec, request_for(options)
    stored = {target: each for target in targets if (each := stored_lock(project, target, request))}
    previous = {target: each.stored for target, each in stored.items()}
    known = {file.name for lock in previous.values() for file in lock.files}
    for name in map(canonicalize_name, options.upgrade or ()):
        if previous and name not in known:
            raise BadInput(f"--upgrade {name}: the lock has no such package; {suggest(name, known)}")
    keeps = options.upgrade is None and options.as_of is None
    results = {t: each for t, each in stored.items() if keeps and (each.fresh or _is_held(t, each, options))}
    new, texts = {}, {}
    for target, each in results.items():
        if each.from_parent or each.stored.own_inputs != own_inputs(spec, each.stored):
            new[target] = each.stored
    due = {t: [previous[t]] if t in previous else _relatives(project, t) for t in targets if t not in results}
    if due or request.wheels:
        from builder.index.facts import FILE_NAME
        from builder.index.indexes import new_client
        from builder.resolve.relock import relock, shipped_facts

        client = new_client(spec, offline=options.offline, upgrade=options.upgrade)
        new |= (solved := relock(spec, client, due, request, options))
        if options.ship_facts and solved and not project.packaged:
            replaced = [lock_paths(project, target, request)[0] for target in new]
            paths = (p for p in sorted(project.constraints.glob("locks/*.toml")) if p not in replaced)
            facts = shipped_facts(spec, client, solved, list(map(read_lock, paths)))
            texts[project.constraints / FILE_NAME] = facts
    for target, lock in new.items():
        path, lock = lock_paths(project, target, request)[0], with_inherited(spec, lock)
        results[target], texts[path] = LockResult(project, lock, path, previous.get(target)), lock.text
    for path, text in texts.items() if write else ():
        write_atomic(path, text)
    return [results[target] for target in dict.fromkeys(targets)]


def compute_lock(project: Project, target: Target, options: LockOptions | None = None) -> Lock:
    return compute_locks(project, [target], options or LockOptions())[0].lock


def ensure_locks(project: Project, targets: Sequence[Target], options: LockOptions) -> list[LockResult]:
    return compute_locks(project, targets, options, write=True)


def ensure_lock(project: Project, target: Target, options: LockOptions | None = None) -> LockResult:
    return ensure_locks(project, [target], options or LockOptions())[0]


def check_locks(project: Project, targets: Sequence[Target], options: LockOptions) -> list[LockResult]:
    """Returns the locks that are on disk. Raises Stale if one is stale or missing."""
    request, results, problems = request_for(options), [], []
    for target in targets:
        if (found := stored_lock(project, target, request)) is None:
            problems.append(f"{lock_paths(project, target, request)[0]} is missing")
            continue
        results.append(found)
        if found.from_parent:
            log.warning("%s is the parent's, and moves with it; `gpubake lock` keeps a copy", found.path)
        if not found.fresh:
            problems.append(f"{found.path} is stale")
            for path in found.rebuilt:
                what = "requirements" if path.is_dir() else "bytes"
                problems.append(f"  {path} has other {what} than the locked ones")
            problems += [f"  {line}" for line in inherited_changes(project.spec, found.stored)]
    if problems:
        way_out = "run `gpubake lock` without --check"
        raise Stale("constraints/ and the locks disagree", details=problems, ways_out=[way_out])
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


def stored_lock(project: Project, target: Target, request: Request | None = None) -> LockResult | None:
    """Returns the target's lock as it is on disk, or None if there is none."""
    parents = _places(project.spec.parents, [target])
    for path in filter(Path.is_file, [*lock_paths(project, target, request), *parents]):
        lock = read_lock(path)
        inputs = inputs_checksum(project.spec, target, request or Request(), lock.files)
        rebuilt = list(_rebuilt(project.spec, lock))
        fresh = lock.inputs == inputs and lock.target == target.as_locked() and not rebuilt
        if fresh or path not in parents:
            return LockResult(project, lock, path, lock, fresh, from_parent=path in parents, rebuilt=rebuilt)
    return None


def _rebuilt(spec: Spec, lock: Lock) -> Iterator[Path]:
    """Yields the local files that have other bytes than the locked ones, and folders with other metadata."""
    for file in lock.files:
        if file.url and (direct := Direct.parse(file.url)).is_path:
            from builder.resolve.sources.reader import folder_checksum  # Slow to import.

            path, found = spec.folder.parent / direct.location, None
            with suppress(BadInput):
                found = folder_checksum(path / direct.subdirectory) if file.is_folder else local_sha256(path)
            if found != file.sha256:
                yield path
    for index in sorted({file.index for file in lock.files} - {*NO_INDEX}):
        with suppress(BadInput):  # A lock can be read on a machine that does not have its indexes.
            if isinstance(folder := settings.location(spec, lock.target, index), Path):
                listed = list_folder(index, folder)
                for file in (each for each in lock.files if each.index == index):
                    named = (each for each in listed.get(file.name, ()) if each.filename == file.filename)
                    paths = [Path(each.location) for each in named]
                    yield from [] if file.sha256 in map(local_sha256, paths) else paths[-1:]


def _places(folders: Sequence[Path], targets: Sequence[Target]) -> list[Path]:
    """Returns where these folders may have locks of the targets, as their default stack or as another."""
    names = dict.fromkeys(name for each in targets for name in (each.name, f"{each.stack}-{each.name}"))
    return [folder / "locks" / f"{name}.toml" for folder in folders for name in names]


def _is_held(target: Target, found: LockResult, options: LockOptions) -> bool:
    """Returns whether a stale lock is used as it is, because only an upgrade of gpubake made it stale."""
    spec, lock = found.project.spec, found.stored
    if options.follow_gpubake or options.one_off or found.rebuilt:
        return False
    if lock.target != target.as_locked() or lock.own_inputs != own_inputs(spec, lock):
        return False
    if changes := inherited_changes(spec, lock):
        log.warning("%s stays as it is until you run `gpubake lock`: %s", found.path, "; ".join(changes))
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


def _relatives(project: Project, target: Target) -> list[Lock]:
    """Returns the locks that a new one starts from: the plain ones and its family's, parents' first."""
    plain = target.model_copy(update={"variant": ()})
    related = [each.model_copy(update={"arch": arch}) for each in (plain, target) for arch in ARCHES]
    paths = _places([*reversed(project.spec.parents), project.constraints], related)
    return [lock for lock in map(read_lock, filter(Path.is_file, paths)) if lock.target.stack == target.stack]
