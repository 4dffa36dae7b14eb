"""Starting a project."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from builder.errors import BadInput
from builder.files import write_atomic
from builder.spec.folder import packaged_constraints
from builder.spec.load import load_spec
from builder.spec.schema import schema_files

OWN_FILE = "own.toml"
HEADER = "#:schema ./schema.json\n"

_SHORT = """\
# This project is what differs from its parent: lists add to the inherited ones, and scalars replace them.
format = 1
extends = "gpubake:{name}"

[stack]
release = "{release}"  # Stated here, so that a new gpubake does not change it.
# requires = ["accelerate"]

# [image]
# packages = ["jq"]

# [remove]
# features = ["nixl"]
"""


def init_project(root: Path, stack: str | None = None, *, full: bool = False) -> Path:
    """Writes a project that extends a packaged stack, or is a full copy. Returns its constraints folder."""
    with new_constraints(root) as draft:
        if full:
            copy = shutil.copyfile  # An installed package's files may be read-only.
            shutil.copytree(packaged_constraints(), draft, copy_function=copy)
        else:
            parent = load_spec(packaged_constraints(), stack).stack
            write_atomic(draft / OWN_FILE, HEADER + _SHORT.format(name=parent.name, release=parent.release))
    return root / "constraints"


@contextmanager
def new_constraints(root: Path) -> Iterator[Path]:
    """Yields a path to make a folder at. It becomes the project's constraints/ whole, or not at all."""
    folder = root / "constraints"
    if folder.exists():
        raise BadInput(f"{folder} exists already", ways_out=["name another folder", "move that one away"])
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root, prefix=".gpubake-") as scratch:
        draft = Path(scratch, folder.name)
        yield draft
        write_schemas(draft)
        draft.rename(folder)
    if not (root / ".gitignore").exists():
        write_atomic(root / ".gitignore", "/build/\n")


def write_schemas(folder: Path) -> None:
    if not folder.is_dir():
        raise BadInput(
            f"{folder.parent} has no constraints/", ways_out=["run `gpubake init` without --schema"]
        )
    for path, text in schema_files().items():
        write_atomic(folder / path, text)
