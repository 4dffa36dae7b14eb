"""Reading the sources that a solve meets: sdists, commits and folders. None of their code runs."""

import hashlib
import tarfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from packaging.markers import Marker

from builder.cache import Cache, OncePerKey, key_of, scratch
from builder.errors import BadInput
from builder.files import sha256_of
from builder.index.indexes import Indexes
from builder.index.listing import IndexFile
from builder.index.settings import default_index_url, index_cache_dir
from builder.resolve.sources import git, uv
from builder.resolve.sources.metadata import Answer, Declared, Metadata, is_package, read_declared
from builder.resolve.sources.read import MAX_BYTES, pack
from builder.resolve.sources.tree import SourceTree
from builder.spec.direct import Direct
from builder.spec.environment import marker_values
from builder.spec.lock import FOLDER, LockedFile, LockedPackage, LockedTree
from builder.spec.stack import DIRECT, GIT

_SDISTS = Cache("sdist-metadata", Declared, root=index_cache_dir)
_METADATA_FILES = ("pyproject.toml", "setup.*", "requirements*.txt", "requirements/*", "version*", "VERSION*")


class SourceReader:
    """Reads each source once. `kept` has an earlier lock's packages, whose commits and answers stay."""

    def __init__(self, indexes: Indexes, kept: Mapping[str, LockedPackage]) -> None:
        self._indexes, self._root, self._kept = indexes, indexes.spec.folder.parent, kept
        self._once = OncePerKey()
        self.answers = {
            each.sha256: Answer(
                build_requires=each.source.asked_requires,
                metadata=Metadata(name=each.name, version=each.version, requires=each.source.requires),
            )
            for each in kept.values()
            if each.source and each.source.asked
        }
        """What build back ends have said, by the sha256 of their source."""

    def direct(self, name: str, url: str) -> IndexFile | SourceTree:
        """Returns the wheel or the source that a requirement names."""
        direct, kept = Direct.parse(url), self._kept.get(name)
        kept = kept if kept and kept.url == url else None
        if direct.ref:
            ref = kept.repository[1] if kept and kept.repository else direct.ref
            tree = self.commit(name, direct.location, ref, direct.subdirectory)
        elif direct.is_path and not (self._root / direct.location).is_file():
            folder = (self._root / direct.location / direct.subdirectory).resolve()
            tree = self._once.get((name, folder), lambda: self._folder(name, folder))
        else:
            file = self._indexes.direct(name, url, kept.sha256 if kept else "")
            if file.tags:
                return file
            tree = self.sdist(file, direct.subdirectory)
        return tree.with_file(url=url)

    def locked(self, file: IndexFile, url: str | None = None) -> LockedFile:
        """Returns a file's entry for a lock. The `url` counts only for a file that comes from no index."""
        sha256, size = self._indexes.client.identify(file)
        named = {"name": file.name, "version": str(file.version), "filename": file.filename}
        url = url if file.index == DIRECT else None
        return LockedFile(**named, index=file.index, sha256=sha256, size=size, url=url)

    def sdist(self, file: IndexFile, subdirectory: str = "") -> SourceTree:
        locked, inner = self.locked(file), LockedTree(subdirectory=subdirectory)
        if (declared := _SDISTS.get(key := key_of(locked.sha256, subdirectory))) is None:
            declared = _read_archive(self._indexes.client.download(file, locked.sha256), subdirectory)
            _SDISTS.put(key, declared)
        version = declared.version if file.index == DIRECT else locked.version
        tree = SourceTree(origin=file.filename, file=locked, locked=inner, declared=declared)
        tree = tree.with_declared(version=version, static=declared.static and bool(version))
        return tree.with_file(version=version or "0")

    def commit(self, name: str, url: str, ref: str, subdirectory: str = "") -> SourceTree:
        def read() -> SourceTree:
            with git.cloned(url, ref, offline=self._indexes.client.offline) as (root, commit):
                folder = (root / subdirectory).resolve()
                if not (folder.is_relative_to(root) and is_package(folder)):
                    where = f"{url} has no package in {subdirectory or 'its root'} at {ref}"
                    raise BadInput(where, ways_out=[f"add #subdirectory=DIR to the requirement of {name}"])
                declared, links = read_declared(folder), self._links(folder, root)
            inside = {n: link for n, link in links.items() if link.startswith(".")}
            links |= {n: f"git+{url}@{commit}#subdirectory={link}" for n, link in inside.items()}
            return SourceTree(
                origin=url,
                file=commit_file(name, declared.version or "0", url, commit, subdirectory),
                locked=LockedTree(url=url, commit=commit, subdirectory=subdirectory),
                # The build sees the repository, so the back end can tell the version that git implies.
                declared=declared.model_copy(update={"static": declared.static and bool(declared.version)}),
                links=links,
            )

        return self._once.get((name, url, ref, subdirectory), read)

    def _folder(self, name: str, folder: Path) -> SourceTree:
        if not is_package(folder):
            message = f"{name} is required from {folder}, which holds no pyproject.toml or setup.py"
            raise BadInput(message, ways_out=["correct the path", "run `git submodule update --init`"])
        declared, git_version = read_declared(folder), None
        if declared.version_from_git:
            head = git.head_of(root, ()) if (root := git.checkout_of(folder)) else None
            git_version = head.tag.public if head and head.tag else "0"
        named = {"name": name, "version": declared.version or git_version or "0", "filename": name + FOLDER}
        return SourceTree(
            origin=str(folder),
            file=LockedFile(**named, index=DIRECT, sha256=folder_checksum(folder), size=0),
            declared=declared,
            git_version=git_version,
            links=self._links(folder, None),
        )

    def _links(self, folder: Path, top: Path | None) -> dict[str, str]:
        target = self._indexes.target
        values = marker_values(target.machine, target.python)
        try:
            indexes = uv.settings_of(uv.workspace_of(folder, top)).get("index", ())
            main = [i.get("name") for i in indexes if i["url"].rstrip("/") == default_index_url().rstrip("/")]
            return {
                name: uv.reference(each, top or self._root)
                for name, sources in uv.sources_of(folder, top).items()
                for each in sources
                if not each.keys() & {"extra", "group"} and each.get("index", "") not in main
                if "marker" not in each or Marker(each["marker"]).evaluate(values)
            }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BadInput(f"[tool.uv.sources] of the package in {folder} is not valid: {error}") from None


def commit_file(name: str, version: str, url: str, commit: str, subdirectory: str = "") -> LockedFile:
    sha256 = hashlib.sha256(f"{url}@{commit}{subdirectory and '#'}{subdirectory}".encode()).hexdigest()
    filename = f"{name}-{commit}"
    return LockedFile(name=name, version=version, index=GIT, filename=filename, sha256=sha256, size=0)


def folder_checksum(folder: Path) -> str:
    """Returns a checksum of what a folder declares or, if that is not static, of the files that may tell."""
    declared = read_declared(folder := folder.resolve())
    paths = () if declared.static else (path for glob in _METADATA_FILES for path in folder.glob(glob))
    files = {path.relative_to(folder).as_posix(): sha256_of(path) for path in paths if path.is_file()}
    sources = {n: [uv.reference(each, folder) for each in some] for n, some in uv.sources_of(folder).items()}
    return key_of(declared.model_dump(), files, sources)


def fetch(indexes: Indexes, file: LockedFile) -> Path:
    """Returns the path of a locked file. A commit becomes an archive of its checkout, with the repository."""
    if not (file.index == GIT and isinstance(file, LockedPackage) and file.repository):
        return indexes.fetch(file)
    with git.cloned(*file.repository, offline=indexes.client.offline) as (root, _):
        paths = (path for path in root.rglob("*") if path.is_file() or path.is_symlink())
        return pack(root, sorted(path.relative_to(root).as_posix() for path in paths))[0]


def _read_archive(path: Path, subdirectory: str) -> Declared:
    with scratch(index_cache_dir) as top:
        try:
            if path.suffix == ".zip":
                with zipfile.ZipFile(path) as zipped:
                    _require_small(path, sum(each.file_size for each in zipped.infolist()))
                    zipped.extractall(top)
            else:
                with tarfile.open(path) as archive:
                    _require_small(path, sum(each.size for each in archive))
                    archive.extractall(top, [each for each in archive if each.isfile()], filter="data")
        except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error) as error:
            raise BadInput(f"{path.name} cannot be unpacked: {str(error).splitlines()[0]}") from None
        inner = list(top.iterdir())
        folder = (inner[0] if len(inner) == 1 and inner[0].is_dir() else top) / subdirectory
        try:
            if not is_package(folder):
                raise BadInput("it holds no pyproject.toml or setup.py")
            return read_declared(folder, released=True)
        except BadInput as error:
            problem = error.message.replace(f"{folder}/", "")
            raise BadInput(f"{path.name} cannot be built: {problem}") from None


def _require_small(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise BadInput(f"{path.name} unpacks to more than the limit of {MAX_BYTES // 2**30} GiB")
