"""Folders that gpubake can prove are its own, in a place that may hold other people's files too.

The proof is a marker file, which is only ever put into a folder that holds no file yet.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from builder.errors import DiskError

MARKER = ".made-by-gpubake"


def is_owned(folder: Path) -> bool:
    return os.path.isfile(folder / MARKER)  # noqa: PTH113 - Path.is_file raises in an unreadable folder.


def claim(folder: Path) -> Path:
    """Makes `folder` gpubake's own and returns it. Raises DiskError if it holds someone else's files."""
    if is_owned(folder):
        return folder
    with suppress(OSError):  # A folder that cannot be written is reported by the write that needs it.
        folder.mkdir(parents=True, exist_ok=True)
        has_files = any(path.is_symlink() or not path.is_dir() for path in folder.rglob("*"))
        if has_files and not is_owned(folder):  # Another run may have claimed it meanwhile.
            raise DiskError(
                f"gpubake needs the folder {folder}, which holds files that it did not make",
                ways_out=["move that folder away", "set GPUBAKE_CACHE_DIR to another folder"],
            )
        (folder / MARKER).touch()
    return folder


def remove(folder: Path) -> bool:
    """Removes `folder` if gpubake owns it. Returns False for any other folder.

    The marker goes last, so an interrupted removal can be finished. A link or a mount point stays, emptied.
    """
    if not is_owned(folder):
        return False
    empty(folder)
    (folder / MARKER).unlink()
    with suppress(OSError):
        folder.rmdir()
    return True


def empty(folder: Path, keep: str = "") -> None:
    """Removes what an owned folder holds, except for the name `keep`. No link is followed."""
    for path in list(folder.iterdir()) if is_owned(folder) else ():
        if path.name not in (MARKER, keep):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
