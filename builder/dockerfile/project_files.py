"""Files of the project that go into a build context."""

import functools
import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from builder.errors import BadInput, DiskError
from builder.files import sha256_of
from builder.resolve.sources.dockerignore import DockerIgnore
from builder.resolve.sources.git import ignored_paths
from builder.spec.document import Place

log = logging.getLogger(__name__)

MAX_FILES = 20_000
MAX_BYTES = 4 * 2**30

_NAMED = 5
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

    def copy_to(self, other: Path) -> None:
        try:
            (other if self.is_folder else other.parent).mkdir(parents=True, exist_ok=True)
            if not self.is_folder:
                shutil.copyfile(self.path, other, follow_symlinks=False)
                if not other.is_symlink():
                    other.chmod(0o755 if self.path.stat().st_mode & 0o100 else 0o644)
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
    """Returns `top` as "", and by relative path all under it that neither .dockerignore nor git ignores."""
    project = Path(os.path.realpath(place.project))
    docker, size = DockerIgnore(project, top), 0
    kept: list[Path] = []
    left_out: list[Path] = []

    def visit(path: Path, by_git: set[Path]) -> None:
        nonlocal size
        kept.append(path)
        if path.is_dir() and not path.is_symlink():
            by_git = ignored_paths(path, project) if path == top or (path / ".git").exists() else by_git
            never = (".git", "__pycache__", *(_OUTPUT_FOLDERS if path == project else ()))
            for inner in sorted(each for each in path.iterdir() if each.name not in never):
                if inner in by_git or docker.excludes_all_in(inner):
                    left_out.append(inner)
                else:
                    visit(inner, by_git)
        if kept[-1] == path and docker.excludes(path):  # An ignored folder stays if something in it does.
            left_out.append(kept.pop())
            return
        size += path.lstat().st_size
        if len(kept) > MAX_FILES or size > MAX_BYTES:
            raise BadInput(
                f"{place}: {top} is past the limit of {MAX_FILES} files and {MAX_BYTES // 2**30} GiB",
                ways_out=["mount it when the container starts"],
            )
        if not (path.is_symlink() or path.is_dir() or path.is_file()):
            raise BadInput(f"{place}: {path} is neither a file, a folder nor a link")

    try:
        visit(top, set())
    except OSError as error:
        raise BadInput(f"{place}: cannot read {error.filename}: {error.strerror}") from None
    named = [path.relative_to(project).as_posix() for path in left_out[:_NAMED]]
    if left_out and len(kept) < 2:
        raise BadInput(
            f"{place}: .dockerignore or git ignores all that this step would copy",
            details=named,
            ways_out=["bring it back with a `!` line in the file that ignores it"],
        )
    if left_out:
        more = f" and {len(left_out) - _NAMED} more" if len(left_out) > _NAMED else ""
        _say_once(f"{place}: ignored, and so not copied: {', '.join(named)}{more}")
    return {"/".join(path.relative_to(top).parts): ProjectFile.at(path) for path in kept}


@functools.cache
def _say_once(message: str) -> None:
    log.info("%s", message)
