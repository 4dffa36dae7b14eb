"""Opening whatever a user names as an environment: a lock, a paste, a folder or an image."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from builder.errors import BadInput
from builder.files import read_stream, read_text
from builder.inventory.lock import from_lock
from builder.inventory.model import Inventory
from builder.inventory.paste.model import Paste
from builder.inventory.paste.read import MAX_PASTE_BYTES, read_paste
from builder.inventory.subject import Subject, is_subject_path, open_subject
from builder.spec.fields import Arch
from builder.spec.lock import parse_lock
from builder.spec.model import Spec

STANDARD_INPUT = "-"

_LOCK = re.compile(r"^inputs *= *\"", re.MULTILINE)
_FILE_SUFFIXES = (".toml", ".txt", ".json", ".log", ".md", ".lock", ".freeze")


@dataclass(frozen=True)
class Source:
    paste: Paste | None = None
    subject: Subject | None = None

    @property
    def inventory(self) -> Inventory:
        """For an image, this reads every layer."""
        held = self.paste or self.subject
        assert held
        return held.inventory


def read_listed(name: str, spec: Spec) -> Paste:
    """A paste or a lock, from a file or from standard input."""
    if name == STANDARD_INPUT:
        name = "standard input"
        text = read_stream(sys.stdin.buffer, name, MAX_PASTE_BYTES)
    else:
        text = read_text(Path(name), MAX_PASTE_BYTES)
    if _LOCK.search(text):
        return Paste(inventory=from_lock(parse_lock(text, name), name), formats=("lock",))
    return read_paste(text, name, spec)


@contextlib.contextmanager
def open_source(name: str, spec: Spec, *, arch: Arch | None = None) -> Iterator[Source]:
    exists = os.path.exists(name)  # noqa: PTH110  Path raises on a name that is too long.
    if name == STANDARD_INPUT or (exists and not is_subject_path(Path(name))):
        yield Source(paste=read_listed(name, spec))
    elif not exists and name.lower().endswith(_FILE_SUFFIXES):
        # Taken for an image's name, a mistyped file's would be sent to a registry.
        raise BadInput(f"{name} does not exist")
    else:
        with open_subject(name, arch=arch) as subject:
            yield Source(subject=subject)
