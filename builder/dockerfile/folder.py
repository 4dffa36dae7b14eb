"""The folders under dockerfiles/: rendering, writing and checking them. None of it needs an engine."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from builder.dockerfile.context import Context
from builder.dockerfile.ownership import DockerfileFolder
from builder.dockerfile.render import render
from builder.errors import BadInput, GpubakeError, Stale
from builder.files import exclusive, sha256_of
from builder.resolve.locks import check_locks, compute_lock, ensure_lock, ensure_locks, lock_paths
from builder.resolve.options import LockOptions
from builder.resolve.targets import NoTarget, target_today
from builder.spec.fields import ARCHES
from builder.spec.lock import Lock, LockedFile, LockedPackage, read_lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import declared_base
from builder.spec.stack import GIT, SUPPLIED
from builder.spec.target import Base, Target

log = logging.getLogger(__name__)

_MAX_DIFFERENCES = 10

LockOf = Callable[[Project, Target, LockOptions], Lock]


def _render_family(spec: Spec, locks: Sequence[Lock], base: Base | None, folder: Path) -> Context:
    """Returns the build context for the locks of one family. `base` is used if no declared base fits."""
    base = declared_base(spec, locks[0].target) or base
    if base is None:
        raise BadInput(
            f"no declared base fits {locks[0].target}", ways_out=["declare one under [bases] in constraints/"]
        )
    return render(spec, locks, base, lambda file: _is_local(spec, file), folder=folder)


def plan_folders(
    project: Project,
    locks: Sequence[Lock],
    base: Base | None = None,
    *,
    one_off: bool = False,
    offline: bool = False,
    lock_of: LockOf = compute_lock,
) -> list[DockerfileFolder]:
    """Returns a folder for each family among the locks. `lock_of` gives its other architectures' locks."""
    families: dict[str, list[Lock]] = defaultdict(list)
    for lock in locks:
        families[lock.target.family].append(lock)
    parent = project.build / "one-off" if one_off else project.dockerfiles
    folders = []
    for family, members in families.items():
        members += [] if one_off else _other_architectures(project, members, lock_of, offline)
        path = parent / (project.spec.prefix + family)
        context = _render_family(project.spec, members, base, path)
        if context.copies_files and not one_off:  # Copies of the user's files are never to be committed.
            path = project.build / "dockerfiles" / path.name
            context = _render_family(project.spec, members, base, path)
        folders.append(DockerfileFolder(path, context))
    return folders


def render_locks(
    project: Project,
    locks: Sequence[Lock],
    base: Base | None = None,
    *,
    one_off: bool = False,
    offline: bool = False,
) -> Path:
    """Writes the folder for the locks of one family, and returns its path."""
    (path,) = _write_folders(project, locks, base, one_off, offline)
    return path


def render_targets(project: Project, targets: Sequence[Target], options: LockOptions) -> list[Path]:
    """`render`: writes the targets' locks and folders, and returns the paths of the folders."""
    locks = [each.lock for each in ensure_locks(project, targets, options)]
    return _write_folders(project, locks, None, options.one_off, options.offline)


def _write_folders(
    project: Project, locks: Sequence[Lock], base: Base | None, one_off: bool, offline: bool
) -> list[Path]:
    with exclusive(project.build / ".render.lock", "the Dockerfiles"):
        folders = plan_folders(
            project, locks, base, one_off=one_off, offline=offline, lock_of=lambda *a: ensure_lock(*a).lock
        )
        for folder in folders:
            folder.write()
            if folder.context.copies_files:
                _copy_files(project.spec, locks[0].target, folder, offline)
    return [folder.path for folder in folders]


def _copy_files(spec: Spec, target: Target, folder: DockerfileFolder, offline: bool) -> None:
    from builder.index.indexes import Indexes  # Both are slow to import.
    from builder.resolve.sources.reader import fetch

    for old in folder.path.glob("*/files/source-*.tar"):
        if old.name == f"source-{sha256_of(old)[:12]}.tar":  # Its name proves that gpubake packed it.
            old.unlink()
    for name, file in folder.context.files.items():
        indexes = Indexes(spec, target.model_copy(update={"arch": name.partition("/")[0]}), offline)
        (copy := folder.path / name).parent.mkdir(exist_ok=True)
        copy.unlink(missing_ok=True)
        shutil.copyfile(fetch(indexes, file), copy)


def dockerfile_text(project: Project, target: Target, options: LockOptions) -> str:
    """`render --stdout`: returns the Dockerfile that `render` would write."""
    lock = compute_lock(project, target, options)
    (folder,) = plan_folders(project, [lock], one_off=options.one_off, offline=options.offline)
    return folder.context.texts["Dockerfile"]


def check_rendered(project: Project, targets: Sequence[Target], options: LockOptions) -> list[Path]:
    """`render --check`: returns the paths of the folders. Raises Stale if `render` would change a file."""
    locks = [each.lock for each in check_locks(project, targets, options)]
    folders = plan_folders(project, locks, one_off=options.one_off, lock_of=_fresh_lock)
    if found := [line for each in folders if not each.context.copies_files for line in each.differences()]:
        hidden = len(found) - _MAX_DIFFERENCES
        raise Stale(
            "constraints/ and the Dockerfiles disagree",
            details=found[:_MAX_DIFFERENCES] + ([f"and {hidden} more"] if hidden > 0 else []),
            ways_out=["run `gpubake render` without --check"],
        )
    return [folder.path for folder in folders]


def _fresh_lock(project: Project, target: Target, options: LockOptions) -> Lock:
    return check_locks(project, [target], options)[0].lock


def _other_architectures(
    project: Project, locks: Sequence[Lock], lock_of: LockOf, offline: bool
) -> list[Lock]:
    """Returns the family's other locks, up to date. A stale one that cannot be solved is left out."""
    given, found = {lock.target.arch for lock in locks}, []
    for other in (locks[0].target.model_copy(update={"arch": arch}) for arch in ARCHES if arch not in given):
        if path := next(filter(Path.is_file, lock_paths(project, other)), None):
            stored = read_lock(path)
            try:
                target = target_today(project.spec, stored.target, other.name)
                found.append(lock_of(project, target, LockOptions(offline=offline)))
            except Stale:
                raise
            except (NoTarget, GpubakeError) as error:
                log.warning("The Dockerfile leaves out %s, since %s is stale: %s", other.arch, path, error)
    return found


def _is_local(spec: Spec, file: LockedFile) -> bool:
    """Returns whether no server has the file. A local mirror does not count: it must change no Dockerfile."""
    if file.index == GIT and isinstance(file, LockedPackage) and file.repository:
        return not file.repository[0].startswith(("http://", "https://", "git://"))
    if file.url:
        return not file.url.startswith(("http://", "https://"))
    index = spec.indexes.get(file.index)
    return file.index == SUPPLIED or bool(index and not index.url.startswith(("http://", "https://")))
