"""Opening whatever a user names as an environment: a lock, a paste, a folder or an image."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from builder.files import read_stream, read_text
from builder.inventory.lock import from_lock
from builder.inventory.model import Inventory
from builder.inventory.opening import inventory_of, is_text_input, open_subject
from builder.inventory.subject import ImageOrFolder
from builder.spec.fields import Arch
from builder.spec.lock import parse_lock
from builder.spec.model import Spec
from builder.tickets.collect_script import fingerprint, record_rows
from builder.tickets.paste.model import Paste
from builder.tickets.paste.read import MAX_PASTE_BYTES, parse_paste, read_paste

log = logging.getLogger(__name__)

STANDARD_INPUT = "-"

_LOCK = re.compile(r"^inputs *= *\"", re.MULTILINE)


@dataclass(frozen=True)
class OpenedEnvironment:
    """An opened environment: a paste or lock (`paste`), or an image or folder (`subject`)."""

    paste: Paste | None = None
    subject: ImageOrFolder | None = None

    @cached_property
    def inventory(self) -> Inventory:
        if self.subject:
            return inventory_of(self.subject)
        assert self.paste
        return self.paste.inventory

    def as_paste(self) -> Paste:
        """Returns the environment as a paste that identifies each package's build.

        A package that the embedded lock installed gets the lock's hash. Any other gets a fingerprint of its
        RECORD.
        """
        if self.subject is None:
            assert self.paste
            return self.paste
        packages, fingerprints = dict(self.inventory.packages), {}
        locked = from_lock(self.inventory.lock).packages if self.inventory.lock else {}
        for name, package in self.inventory.packages.items():
            if package.location is None:
                continue
            same = locked.get(name)
            # gpubake's own install leaves no INSTALLER file.
            if same and same.version == package.version and not self.subject.distributions[name].installer:
                packages[name] = replace(package, sha256=same.sha256, filename=same.filename)
            elif rows := record_rows(self.subject.tree.text(f"{package.location}/RECORD") or ""):
                fingerprints[name] = fingerprint(rows)
        return Paste(inventory=replace(self.inventory, packages=packages), fingerprints=fingerprints)


def read_paste_or_lock(name: str, spec: Spec, *, allow_empty: bool = False) -> Paste:
    """Reads a paste or a lock from the file `name`, or from standard input if `name` is `-`."""
    if name == STANDARD_INPUT:
        name = "standard input"
        text = read_stream(sys.stdin.buffer, name, MAX_PASTE_BYTES, errors="replace")
    else:
        text = read_text(Path(name), MAX_PASTE_BYTES, errors="replace")
    if _LOCK.search(text):
        return Paste(inventory=from_lock(parse_lock(text, name), name), formats=("lock",))
    if allow_empty:
        return parse_paste(text, name, spec)
    paste = read_paste(text, name, spec)
    if paste.others:
        which = f"the one under {paste.label!r}" if paste.label else "the last one"
        log.warning("%s holds %d environments, and %s is used", name, len(paste.others) + 1, which)
    return paste


@contextlib.contextmanager
def open_environment(name: str, spec: Spec, *, arch: Arch | None = None) -> Iterator[OpenedEnvironment]:
    if is_text_input(name):
        yield OpenedEnvironment(paste=read_paste_or_lock(name, spec))
    else:
        with open_subject(name, arch=arch) as subject:
            yield OpenedEnvironment(subject=subject)
