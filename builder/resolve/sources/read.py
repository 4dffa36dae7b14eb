"""Packing source trees: those of `--source`, and the folders that a lock names by their paths."""

import logging
import posixpath
import stat
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

from packaging.version import Version

from builder.address import Address, public_url
from builder.cache import scratch
from builder.errors import BadInput, DiskError
from builder.files import sha256_of
from builder.index.downloads import keep
from builder.index.settings import index_cache_dir
from builder.resolve.sources import git
from builder.resolve.sources.dockerignore import DockerIgnore
from builder.resolve.sources.metadata import PROJECT_FILES, is_package, read_declared, read_pyproject
from builder.resolve.sources.tree import PRETEND_VERSION, SourceTree
from builder.spec.direct import Direct
from builder.spec.lock import Lock, LockedFile, LockedPackage, LockedTree
from builder.spec.project import Project
from builder.spec.select import Choice, parse_release
from builder.spec.stack import SUPPLIED

log = logging.getLogger(__name__)

AskBackend = Callable[[SourceTree], SourceTree]
"""Returns a tree whose files do not give its metadata, with that of its build back end."""

MAX_BYTES = 2 * 2**30
_UNNAMED = "source-tree"
_FORMS = "write --source PATH, or --source git+URL@REF[#subdirectory=DIR]"


def read_sources(
    project: Project,
    choice: Choice,
    texts: Sequence[str],
    ask_backend: AskBackend,
    *,
    editable: bool = False,
    offline: bool = False,
) -> tuple[Choice, tuple[SourceTree, ...]]:
    """Returns the trees, and `choice` with the release that the stack's own tree descends from."""
    trees: dict[str, SourceTree] = {}
    for text in texts:
        with _located(text, offline) as (root, named, url):
            tree = _read(project, choice, root, _package_folder(named, url, project.spec.stack.name), url)
            tree = tree if tree.declared.static else ask_backend(tree)
        tree = replace(tree, locked=tree.locked.model_copy(update={"editable": editable}))
        if trees.setdefault(tree.name, tree) != tree:
            raise BadInput(f"--source gives {tree.name} twice: {trees[tree.name].origin} and {tree.origin}")
        log.info("%s %s is built from %s", tree.name, tree.version, tree.locked.describe(tree.file.sha256))
    if (own := trees.get(project.spec.stack.name)) and not choice.release:
        choice = replace(choice, release=own.version.public.partition(".dev")[0])
    return choice, tuple(trees[name] for name in sorted(trees))


@contextmanager
def _located(text: str, offline: bool) -> Iterator[tuple[Path, Path, str | None]]:
    """Yields the tree that the build sees, the folder in it that was asked for, and its repository.

    The tree is the whole checkout, since a package may use files beside its folder.
    """
    if text.strip().startswith("git+"):
        address, ref = Address.parse_with_ref(text.strip().removeprefix("git+"), "--source")
        options = parse_qs(address.fragment, keep_blank_values=True)
        if options.keys() - {"subdirectory", "egg"}:
            raise BadInput("--source takes only subdirectory=DIR after the #", ways_out=[_FORMS])
        inner = options.get("subdirectory", [""])[-1].strip("/")
        with git.cloned(address, ref or "HEAD", offline=offline) as (root, _):
            named = (root / inner).resolve()
            if not (named.is_relative_to(root) and named.is_dir()):
                raise BadInput(f"{address} has no folder {inner} at {ref or 'HEAD'}")
            yield root, named, str(address)
        return
    if "://" in text or text.startswith("git@"):
        raise BadInput(f"--source {public_url(text)} is neither a folder nor a git+URL", ways_out=[_FORMS])
    path = Path(text).expanduser()
    if path.name in PROJECT_FILES and path.is_file():
        path = path.parent
    if not text or not path.is_dir():
        advice = "pass it with --wheel" if path.suffix == ".whl" else "unpack it, and pass the folder"
        raise BadInput(f"--source {text} is not a folder", ways_out=[advice if path.is_file() else _FORMS])
    path = path.resolve()
    yield git.checkout_of(path) or path, path, None


def _read(project: Project, choice: Choice, root: Path, folder: Path, url: str | None) -> SourceTree:
    declared = read_declared(folder)
    file, head, origin = _pack(project, root, folder)
    name, version, git_version = declared.name or _UNNAMED, declared.version, None
    if not (version and declared.static):
        start = head.tag if head else None
        if start is None and name == project.spec.stack.name:
            start = Version(parse_release(choice.release or project.spec.stack.release))
            if declared.static and not choice.release:
                log.warning("No tag gives the tree's version, so it counts as %s; see --release", start)
        version = git_version = _version_from_git(start or Version("0"), head, file["sha256"])
    return SourceTree(
        origin=f"{url}#{origin.subdirectory}".rstrip("#") if url else str(folder),
        file=LockedFile(name=name, version=str(Version(version)), **file),
        locked=origin.model_copy(update={"url": url}),
        declared=declared,
        git_version=git_version,
    )


def with_folders_packed(project: Project, lock: Lock) -> Lock:
    """Returns the lock to build: each folder that it names is replaced by an archive of its present files."""

    def packed(package: LockedPackage) -> LockedPackage:
        if not (package.is_folder and package.url and package.source and package.tree):
            return package
        direct = Direct.parse(package.url)
        folder = (project.root / direct.location / direct.subdirectory).resolve()
        changes, head, origin = _pack(project, git.checkout_of(folder) or folder, folder)
        changes["tree"] = package.tree.model_copy(update=origin.model_dump(exclude_defaults=True))
        if PRETEND_VERSION in package.source.env:
            start = (head and head.tag) or Version(package.version)
            version = _version_from_git(start, head, changes["sha256"])
            env = package.source.env | {PRETEND_VERSION: version}
            changes |= {"version": version, "source": package.source.model_copy(update={"env": env})}
        return package.model_copy(update=changes)

    return lock.model_copy(update={"packages": tuple(map(packed, lock.packages))})


def _pack(project: Project, root: Path, folder: Path) -> tuple[dict[str, Any], git.Head | None, LockedTree]:
    """Packs the tree at `root` for the package in `folder`, and says which file and commit that is."""
    outputs = (each.resolve() for each in project.outputs)
    left_out = [each.relative_to(root).as_posix() for each in outputs if each.parent.is_relative_to(root)]
    subdirectory = "" if folder == root else folder.relative_to(root).as_posix()
    skipped = tuple(f"{each}/" for each in left_out)
    ignore = DockerIgnore(root, folder)
    names = [n for n in git.listed_files(root) if not (n.startswith(skipped) or ignore.excludes(root / n))]
    if not {posixpath.join(subdirectory, each) for each in PROJECT_FILES} & set(names):
        raise BadInput(f".dockerignore or git ignores the package in {folder}, so a build would not see it")
    head = git.head_of(root, left_out) if (root / ".git").exists() else None
    commit = {"changed_from" if head.dirty else "commit": head.commit} if head else {}
    path, sha256 = pack(root, names)
    file = {"index": SUPPLIED, "filename": path.name, "sha256": sha256, "size": path.stat().st_size}
    return file | {"url": None}, head, LockedTree.model_validate({"subdirectory": subdirectory, **commit})


def pack(root: Path, names: Sequence[str]) -> tuple[Path, str]:
    """Returns the archive of these files and links, and the sha256 by which a build finds it.

    Its bytes depend only on the files' names, contents and execute bits.
    """
    try:
        members = [_member(root, name) for name in names]
        if sum(member.size for member in members) > MAX_BYTES:
            largest = sorted(members, key=lambda member: -member.size)[:3]
            details = [f"{member.name} has {member.size / 2**20:,.0f} MiB" for member in largest]
            message = f"{root} is larger than the limit of {MAX_BYTES // 2**30} GiB"
            way_out = "list what the build does not need in .dockerignore"
            raise BadInput(message, details=details, ways_out=[way_out])
        with scratch(index_cache_dir) as folder:
            draft = folder / "source.tar"
            with tarfile.open(draft, "w", format=tarfile.GNU_FORMAT, encoding="utf-8") as archive:
                for member in members:
                    with nullcontext() if member.issym() else (root / member.name).open("rb") as stream:
                        archive.addfile(member, stream)
            sha256 = sha256_of(draft)
            return keep(sha256, draft.rename(folder / f"source-{sha256[:12]}.tar")), sha256
    except OSError as error:
        if str(error.filename).startswith(f"{root}/"):
            raise BadInput(f"cannot read {error.filename}: {error.strerror}") from None
        raise DiskError(f"cannot copy {root} into the cache: {error.strerror or error}") from None


def _member(root: Path, name: str) -> tarfile.TarInfo:
    path, member = root / name, tarfile.TarInfo(name)
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        member.type, member.linkname = tarfile.SYMTYPE, str(path.readlink())
        leads_to = posixpath.normpath(posixpath.join(posixpath.dirname(name), member.linkname))
        if f"{leads_to}/".startswith(("/", "../")):
            log.warning("%s links to %s, outside the tree, which the build cannot see", path, member.linkname)
    else:
        member.size, member.mode = status.st_size, 0o755 if status.st_mode & stat.S_IXUSR else 0o644
    return member


def _package_folder(named: Path, url: str | None, stack: str) -> Path:
    """Returns the folder itself or its one subfolder with a package. Among several, the stack's wins."""
    if is_package(named):
        return named
    try:
        inner = sorted(each for each in named.iterdir() if each.is_dir() and not each.name.startswith("."))
    except OSError as error:
        raise BadInput(f"cannot read {named}: {error.strerror}") from None
    packages = [each for each in inner if not each.is_symlink() and is_package(each)]
    own = [each for each in packages if (table := read_pyproject(each).project) and table.name == stack]
    if len(own or packages) == 1:
        return (own or packages)[0]
    if packages:
        message = f"{url or named} holds several packages: {', '.join(each.name for each in packages)}"
        raise BadInput(message, ways_out=["add #subdirectory=DIR" if url else "pass one's folder"])
    lack = "neither it nor a folder directly in it has a pyproject.toml or setup.py"
    way_out = "add #subdirectory=DIR" if url else "pass the package's own folder"
    raise BadInput(f"{url or named} holds no package: {lack}", ways_out=[way_out])


def _version_from_git(start: Version, head: git.Head | None, sha256: str) -> str:
    """Returns TAG+DISTANCE.gCOMMIT, which the rules for the tag's release still match."""
    if head and head.tag and not (head.distance or head.dirty):
        return str(start)
    local = [str(head.distance)] if head and head.tag else []
    local += [f"g{head.commit[:9]}"] if head else []
    local += [] if head and not head.dirty else ["dirty" if head else "tree", f"h{sha256[:8]}"]
    return f"{start.public}+{'.'.join(local)}"
