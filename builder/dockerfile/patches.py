"""Reading a project's patches: unified diffs, as `git diff`, `git format-patch` and `diff -u` write them."""

import hashlib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from builder.dockerfile.project_files import ProjectFile, project_path
from builder.errors import BadInput
from builder.files import read_text
from builder.spec.document import Place
from builder.spec.embedded import AppliedPatch
from builder.spec.image import PatchStep
from builder.spec.lock import Lock
from builder.spec.model import Spec

if TYPE_CHECKING:
    from unidiff.patch import Hunk, PatchedFile


@dataclass(frozen=True)
class Patch:
    identity: AppliedPatch
    text: str
    """The diff, less the files that the step excludes."""
    file: ProjectFile
    """Its fingerprint is the checksum of its text, whatever the encoding and the line ends."""
    plan: dict[str, Any]
    """What the build's `step` tool applies. It points into the file, and holds none of its lines."""


def patches_for(spec: Spec, lock: Lock) -> dict[int, Patch]:
    """Returns the patches of the lock's target, by their step's position under [image]."""
    patches = {}
    for number, step in spec.image.steps_for(lock.target).items():
        if step.patch:
            place = spec.place("image", "steps", number)
            if lock.package(step.patch.package) is None:
                raise BadInput(
                    f"{place}: this patches {step.patch.package}, which the lock of {lock.target} lacks",
                    ways_out=["correct the package's name", "limit the step with `when`"],
                )
            patches[number] = read_patch(step.patch, place)
    return patches


def read_patch(step: PatchStep, place: Place) -> Patch:
    from unidiff.errors import UnidiffParseError
    from unidiff.patch import PatchSet

    path = project_path(step.file, place)
    text = read_text(path).replace("\r\n", "\n").removesuffix("\n") + "\n"
    file = ProjectFile(path, hashlib.sha256(text.encode()).hexdigest())
    ends = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
    try:
        files = PatchSet(text)
    except UnidiffParseError as error:
        raise BadInput(f"{place}: {step.file} is not a whole unified diff: {str(error).strip()}") from None
    kept = [each for each in files if not any(fnmatchcase(each.path, glob) for glob in step.exclude)]
    if not kept:
        raise BadInput(f"{place}: {step.file} changes no file", ways_out=["write it with `git diff`"])
    changes = [_change(each, ends, f"{place}: {step.file}") for each in kept]
    text = "".join(map(str, kept))
    sha256 = hashlib.sha256(text.encode()).hexdigest()
    identity = AppliedPatch(package=step.package, file=step.file, sha256=sha256)
    plan = identity.model_dump() | {"checksum": file.fingerprint, "changes": changes}
    return Patch(identity, text, file, plan)


def _change(file: "PatchedFile", ends: list[int], where: str) -> dict[str, Any]:
    if file.is_binary_file or file.is_symlink or file.is_submodule:
        raise BadInput(
            f"{where} changes {file.path}, which is not a text file",
            ways_out=["list it under `exclude`, and add a `copy` step for it"],
        )
    old, new = (name.strip('"') for name in (file.source_file, file.target_file))
    if any(".." in name.split("/") for name in (old, new)):
        raise BadInput(f"{where} names {file.path}, which leads out of the package")
    return {
        "old": old if _exists(old, file.source_timestamp) else None,
        "new": new if _exists(new, file.target_timestamp) else None,
        "renamed": "\nrename from " in str(file.patch_info),
        "mode": int(file.target_mode, 8) if file.target_mode else None,
        "hunks": [_hunk(hunk, ends) for hunk in file],
    }


def _exists(name: str, timestamp: str | None) -> bool:
    """git names an absent file /dev/null, and `diff -N` dates it at the epoch."""
    return name != "/dev/null" and not (timestamp or "").startswith(("1970-01-01", "1969-12-31"))


def _hunk(hunk: "Hunk", ends: list[int]) -> dict[str, Any]:
    """Gives each line as its start and end in the diff's text. `ends` has the end of each numbered line."""
    sides: dict[str, list[list[int]]] = {"old": [], "new": []}
    last: tuple[str, ...] = ()
    for line in hunk:
        if line.line_type == "\\":  # No newline at end of file.
            for side in last:
                sides[side][-1][1] -= 1
        else:
            last = {" ": ("old", "new"), "-": ("old",), "+": ("new",)}.get(line.line_type, ())
            for side in last:
                end = ends[line.diff_line_no or 0]
                sides[side].append([end - len(line.value), end])
    return sides | {
        "start": hunk.source_start - bool(hunk.source_length),
        "header": str(hunk).partition(" @@")[0] + " @@",
        "line": (hunk[0].diff_line_no or 1) - 1 if hunk else 0,
    }
