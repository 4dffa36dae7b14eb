"""Locked files that their index now serves with other bytes. Only `--upgrade NAME` takes the new ones."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from builder.errors import BadInput, Refused
from builder.index import settings
from builder.index.listing import list_folder, local_sha256
from builder.spec.direct import Direct
from builder.spec.lock import Lock, LockedFile
from builder.spec.model import Spec
from builder.spec.stack import GIT, NO_INDEX, SUPPLIED

log = logging.getLogger(__name__)


def rebuilt_files(spec: Spec, lock: Lock) -> list[Path]:
    """Returns the local files that have other bytes than the locked ones, and folders with other metadata."""
    rebuilt = []
    for file in lock.files:
        if file.url and (direct := Direct.parse(file.url)).is_path:
            from builder.resolve.sources.reader import folder_checksum  # Slow to import.

            path, found = spec.folder.parent / direct.location, None
            with suppress(BadInput):
                found = (
                    folder_checksum((path / direct.subdirectory).resolve())
                    if file.is_folder
                    else local_sha256(path)
                )
            rebuilt += [] if found == file.sha256 else [path]
    for index in sorted({file.index for file in lock.files} - {*NO_INDEX}):
        with suppress(BadInput):  # A lock can be read on a machine that does not have its indexes.
            if not isinstance(folder := settings.location(spec, lock.target, index), Path):
                continue
            listed = list_folder(index, folder)
            for file in (each for each in lock.files if each.index == index):
                named = [
                    each.location for each in listed.get(file.name, ()) if each.filename == file.filename
                ]
                paths = list(map(Path, named))
                rebuilt += [] if file.sha256 in map(local_sha256, paths) else paths[-1:]
    return rebuilt


def refuse_swaps(
    spec: Spec, lock: Lock, earlier: Iterable[Lock], accepted: Callable[[LockedFile], bool]
) -> None:
    """Raises if `lock` has another hash for a file than earlier locks, unless the change is `accepted`."""
    known: dict[tuple[str, str], list[LockedFile]] = defaultdict(list)
    for file in (file for each in earlier for file in each.files if file.index not in (SUPPLIED, GIT)):
        known[file.url or file.index, file.filename] += [] if file.is_folder else [file]
    stated = {each for rule in spec.rules_for(lock.target) for some in rule.hashes.values() for each in some}
    stated.update(spec.stack.as_found.hashes.values() if spec.stack.as_found else ())
    refused = {}
    for file in lock.files:
        before = known[file.url or file.index, file.filename]
        if before and file.sha256 not in stated.union(each.sha256 for each in before):
            hashes = f"was {before[-1].sha256}, and is now {file.sha256}"
            line = f"{file.filename} from {file.url or f'the index {file.index}'} {hashes}"
            if accepted(before[-1]):
                log.warning("%s", line)
            else:
                refused[line] = f"--upgrade {file.name}"
    if refused:
        options = " ".join(dict.fromkeys(refused.values()))
        raise Refused(
            f"an index serves other bytes under the name of a file that is locked for {lock.target}",
            details=refused,
            ways_out=["restore the file on the index", f"accept the new one with `gpubake lock {options}`"],
        )
