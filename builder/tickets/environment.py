"""Opening whatever a user names as an environment: a lock, a paste, a folder or an image."""

import logging
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from builder.files import read_stream, read_text
from builder.inventory.model import from_lock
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


def as_paste(environment: Paste | ImageOrFolder) -> Paste:
    """Returns the environment as a paste that identifies each package's build.

    A package that the embedded lock installed gets the lock's hash. Any other gets its RECORD's fingerprint.
    """
    if isinstance(environment, Paste):
        return environment
    inventory = inventory_of(environment)
    packages, fingerprints = dict(inventory.packages), {}
    locked = from_lock(inventory.lock).packages if inventory.lock else {}
    for name, package in inventory.packages.items():
        if package.location is None:
            continue
        same = locked.get(name)
        # gpubake's own install leaves no INSTALLER file.
        if same and same.version == package.version and not environment.distributions[name].installer:
            packages[name] = replace(package, sha256=same.sha256, filename=same.filename)
        elif rows := record_rows(environment.tree.text(f"{package.location}/RECORD") or ""):
            fingerprints[name] = fingerprint(rows)
    return Paste(inventory=replace(inventory, packages=packages), fingerprints=fingerprints)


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


def open_environment(
    name: str, spec: Spec, arch: Arch | None
) -> AbstractContextManager[Paste | ImageOrFolder]:
    if is_text_input(name):
        return nullcontext(read_paste_or_lock(name, spec))
    return open_subject(name, arch=arch)
