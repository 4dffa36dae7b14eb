"""Files of the project that go into a build context."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from builder.errors import BadInput, DiskError
from builder.files import replacing, sha256_of
from builder.spec.positions import Place

MAX_FILES = 20_000
MAX_BYTES = 4 * 2**30

_OUTPUT_FOLDERS = ("build", "dockerfiles", ".venv")


@dataclass(frozen=True)
class ProjectFile:
    path: Path
    fingerprint: str
    """All that reaches the image: a link's text, or the bytes' hash and whether they are executable."""

    @classmethod
    def at(cls, path: Path) -> "ProjectFile":
        if path.is_symlink():
            return cls(path, f"link {path.readlink()}")
        if path.is_dir():
            return cls(path, "folder")
        return cls(path, f"{path.stat().st_mode & 0o100:o} {sha256_of(path)}")

    @property
    def is_folder(self) -> bool:
        return self.fingerprint == "folder"

    def is_at(self, other: Path) -> bool:
        return os.path.lexists(other) and ProjectFile.at(other).fingerprint == self.fingerprint

    def copy_to(self, other: Path) -> None:
        """Replaces `other` whole or not at all."""
        try:
            if self.is_folder:
                other.mkdir(parents=True, exist_ok=True)
                return
            with replacing(other) as draft:
                shutil.copyfile(self.path, draft, follow_symlinks=False)
                if not draft.is_symlink():
                    draft.chmod(0o755 if self.path.stat().st_mode & 0o100 else 0o644)
        except OSError as error:
            raise DiskError(f"cannot copy {self.path} to {other}: {error.strerror}") from None


def project_path(written: str, place: Place) -> Path:
    """Returns the real path of a file or folder that a step names. It must lie in the declaring project."""
    root = Path(os.path.realpath(place.project))
    path = Path(os.path.realpath(root / written))
    if not path.is_relative_to(root):
        raise BadInput(
            f"{place}: {written} is outside the project", ways_out=["move it into the project's folder"]
        )
    if not (path.is_file() or path.is_dir()):
        raise BadInput(f"{place}: there is no file or folder {written} in {root}")
    return path


def read_tree(top: Path, place: Place) -> dict[str, ProjectFile]:
    """Returns `top` as "", and all that is under it by relative path. Past the limits, it is refused."""
    paths, size = [], 0
    for path in _walk(top, Path(os.path.realpath(place.project))):
        paths.append(path)
        size += path.lstat().st_size
        if len(paths) > MAX_FILES or size > MAX_BYTES:
            raise BadInput(
                f"{place}: {top} is past the limit of {MAX_FILES} files and {MAX_BYTES // 2**30} GiB",
                ways_out=["mount it when the container starts"],
            )
        if not (path.is_symlink() or path.is_dir() or path.is_file()):
            raise BadInput(f"{place}: {path} is neither a file, a folder nor a link")
    return {"/".join(path.relative_to(top).parts): ProjectFile.at(path) for path in paths}


def _walk(path: Path, project: Path) -> Iterator[Path]:
    yield path
    for each in sorted(path.iterdir()) if path.is_dir() and not path.is_symlink() else ():
        if each.name not in (".git", "__pycache__", *(_OUTPUT_FOLDERS if path == project else ())):
            yield from _walk(each, project)
