"""The folders under dockerfiles/: rendering, writing and checking them. None of it needs an engine.

Only what gpubake can prove that it wrote is removed or overwritten. The proof is a manifest in the folder,
with the name and checksum of each generated file.
"""

import hashlib
import logging
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from builder.dockerfile.context import STEPS, Context
from builder.dockerfile.render import render
from builder.errors import BadInput, DiskError, GpubakeError, Stale
from builder.files import exclusive, read_bytes, sha256_of, write_atomic
from builder.resolve.locks import check_locks, compute_lock, ensure_lock, ensure_locks, lock_paths
from builder.resolve.options import LockOptions
from builder.resolve.targets import target_today
from builder.spec.fields import ARCHES
from builder.spec.lock import Lock, LockedFile, LockedPackage, read_lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import declared_base
from builder.spec.stack import GIT, SUPPLIED
from builder.spec.target import Base, Target

log = logging.getLogger(__name__)

MANIFEST = ".gpubake.sha256"

_HEADER = "# Written by `gpubake render`."
_MOUNTED = re.compile(
    r"--mount=source=\$\{TARGETARCH\}/(?P<per_arch>[\w.+-]+),target=(?P=per_arch)\s"
    r"|--mount=source=(?P<shared>\w+\.py|steps/\d+\.json),target=(?:(?P=shared)\s|/dev/gpubake/)"
    r"|^COPY --chmod=755 (?P<tool>layer\.py) ",
    re.MULTILINE,
)
_MAX_DIFFERENCES = 10

LockOf = Callable[[Project, Target, LockOptions], Lock]


@dataclass(frozen=True)
class DockerfileFolder:
    """A build context, and the folder that it belongs in."""

    path: Path
    context: Context

    def write(self) -> None:
        """Changes nothing if a file of the user's is in the way."""
        if obstacles := sorted({str(each) for name in self._outdated() if (each := self._obstacle(name))}):
            raise BadInput(
                f"{self.path} holds files that gpubake did not write, in the place of its own",
                details=obstacles,
                ways_out=["move them elsewhere"],
            )
        for path in self._leftovers():
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise DiskError(f"cannot remove {path}: {error.strerror}") from None
            with suppress(OSError):  # It stops at the first folder that is not empty.
                for folder in path.relative_to(self.path).parents[:-1]:
                    (self.path / folder).rmdir()
        for name in self._outdated():
            write_atomic(self.path / name, self._wanted[name])
        for copies in sorted(path for path in self.path.glob(f"{STEPS}/*") if path.name.isdecimal()):
            log.warning(
                "%s is not used by the build. If an older gpubake copied it there, delete it: "
                "it may hold ignored files",
                copies,
            )

    def differences(self) -> list[str]:
        """Returns a line for each file that `write` would add, change or remove."""
        paths = [self.path / name for name in self._outdated()]
        found = [f"{path} is {'stale' if path.is_file() else 'missing'}" for path in paths]
        return [*(f"{path} is left over" for path in self._leftovers()), *found]

    @cached_property
    def _wanted(self) -> dict[str, str]:
        """The manifest comes first, so that it covers what an interrupted run has written."""
        texts = self.context.texts
        lines = (f"{_checksum(text.encode())}  {name}\n" for name, text in sorted(texts.items()))
        return {MANIFEST: "".join(lines), **texts}

    def _outdated(self) -> list[str]:
        return [name for name, text in self._wanted.items() if self._found(name) != _checksum(text.encode())]

    def _leftovers(self) -> list[Path]:
        """Returns the files that are no longer needed, and are still as gpubake wrote them."""
        unwanted = (name for name in sorted(self._written) if name not in self._wanted)
        return [self.path / n for n in unwanted if self._is_plain(n) and self._found(n) == self._written[n]]

    def _obstacle(self, name: str) -> Path | None:
        """Returns the link or the file of the user's that writing `name` would go through or replace."""
        path = self.path / name
        for each in (self.path / folder for folder in Path(name).parents[:-1]):
            if each.is_symlink() or each.is_file():
                return each
        ours = (name == MANIFEST or name in self._written) and self._is_plain(name)
        return path if os.path.lexists(path) and not ours else None

    @cached_property
    def _written(self) -> dict[str, str | None]:
        """The checksum of each file that gpubake wrote here."""
        if (self.path / MANIFEST).is_file():
            text = self._bytes(MANIFEST).decode(errors="replace")
            return {name: sha256 for sha256, name in re.findall(r"(?m)^([0-9a-f]{64})  (\w\S*)", text)}
        # With no manifest, a generated Dockerfile vouches for the generated files that it mounts.
        text = self._bytes("Dockerfile").decode(errors="replace")
        if _HEADER not in text:
            return {}
        arches = re.findall(r"linux/(\w+)", text.partition("\nARG ")[0])
        names = ["Dockerfile"]
        for found in _MOUNTED.finditer(text):
            name = found["per_arch"]
            names += [f"{arch}/{name}" for arch in arches] if name else [found["shared"] or found["tool"]]
        for name, original in self.context.originals.items():
            top = self.path / name
            for copy in (top, *top.rglob("*")) if f"--mount=source={name}," in text else ():
                twin = original / copy.relative_to(top)
                is_other_file = copy.is_file() and twin.is_file() and not copy.samefile(twin)
                if is_other_file and sha256_of(copy) == sha256_of(twin):
                    names.append(copy.relative_to(self.path).as_posix())
        return {name: self._found(name) for name in names}

    def _is_plain(self, name: str) -> bool:
        """Returns whether `name` is a regular file in the folder, with no link on the way to it."""
        path = self.path / name
        return path.is_file() and path.resolve() == self.path.resolve() / name

    def _found(self, name: str) -> str | None:
        return _checksum(self._bytes(name)) if (self.path / name).is_file() else None

    def _bytes(self, name: str) -> bytes:
        path = self.path / name
        return read_bytes(path, path.stat().st_size) if path.is_file() else b""


def _checksum(data: bytes) -> str:
    """Git may have changed the line ends, so they do not count."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()


def plan_folders(
    project: Project,
    locks: Sequence[Lock],
    base: Base | None = None,
    *,
    one_off: bool = False,
    offline: bool = False,
    lock_of: LockOf = compute_lock,
) -> list[DockerfileFolder]:
    """Returns a folder for each family among the locks.

    `base` is used if no declared base fits. `lock_of` gives the locks of a family's other architectures.
    """
    families: dict[str, list[Lock]] = defaultdict(list)
    for lock in locks:
        families[lock.target.family].append(lock)
    parent = project.build / "one-off" if one_off else project.dockerfiles
    folders = []
    for family, members in families.items():
        members += [] if one_off else _other_architectures(project, members, lock_of, offline)
        spec, target, path = project.spec, members[0].target, parent / (project.spec.prefix + family)
        if not (fitting := declared_base(spec, target) or base):
            ways_out = ["declare one under [bases] in constraints/"]
            raise BadInput(f"no declared base fits {target}", ways_out=ways_out)
        context = render(spec, members, fitting, partial(_is_local, spec), folder=path)
        if context.copies_files and not one_off:  # Copies of the user's files are never to be committed.
            path = project.build / "dockerfiles" / path.name
            context = render(spec, members, fitting, partial(_is_local, spec), folder=path)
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
            except GpubakeError as error:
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
