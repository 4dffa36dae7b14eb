"""A reproduction's folder, with the list of hashes that proves which of its files `reproduce` wrote."""

import itertools
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from builder.checks.report import first_few
from builder.errors import BadInput
from builder.files import read_text, replacing, sha256_of, write_atomic

log = logging.getLogger(__name__)

WHEELS = "wheels"

_LIST = ".reproduced.sha256"
_GENERATED = ("constraints/locks/*", "constraints/*.lock", "constraints/*.jsonl", "dockerfiles/**/*")
_PROJECT = ("constraints/**/*", "dockerfiles/**/*", f"{WHEELS}/**/*")


def choose_folder(output: Path | None, default: Path) -> Path:
    """Returns `output`, or else the first of NAME, NAME-2 and so on that holds none of the user's work."""
    if output:
        _require_replaceable(output)
        return output
    numbered = (default.with_name(f"{default.name}-{number}") for number in itertools.count(2))
    folder = next(each for each in itertools.chain([default], numbered) if not _obstacle(each))
    if folder != default:
        log.warning("%s, so this run writes %s", _obstacle(default), folder.name)
    return folder


def replace_project(folder: Path, texts: Mapping[str, str], wheels: Mapping[str, Path]) -> None:
    """Replaces an earlier reproduction's files. Both mappings are keyed by the path in `folder`."""
    _require_replaceable(folder)
    earlier = _listed(folder)
    for name, path in _files(folder, _PROJECT).items():
        # A wheel of the earlier run may be this run's input.
        if name in earlier and name not in wheels:
            path.unlink()
    try:
        for name, text in texts.items():
            write_atomic(folder / name, text)
        for name, source in wheels.items():
            with replacing(folder / name) as draft:
                shutil.copyfile(source, draft)
    finally:
        written = (name for name in (*texts, *wheels) if (folder / name).is_file())
        _write_list(folder, {name: sha256_of(folder / name) for name in written})


@contextmanager
def recording(folder: Path) -> Iterator[None]:
    """Adds the locks and Dockerfiles that the block creates to the list, even if the block fails."""
    before = _files(folder, _GENERATED)
    try:
        yield
    finally:
        made = {
            name: sha256_of(path) for name, path in _files(folder, _GENERATED).items() if name not in before
        }
        _write_list(folder, _listed(folder) | made)


def _require_replaceable(folder: Path) -> None:
    if obstacle := _obstacle(folder):
        ways_out = ["name a new folder with --output"]
        if (folder / _LIST).exists():
            ways_out.append(f"build it as it is with `gpubake -C {folder} image`")
        raise BadInput(obstacle, details=["nothing was overwritten"], ways_out=ways_out)


def _obstacle(folder: Path) -> str | None:
    """Returns why a new reproduction cannot go into the folder. Files beside the project's do not matter."""
    if not folder.exists():
        return None
    if not (folder / _LIST).is_file():
        return f"{folder} holds other files" if not folder.is_dir() or any(folder.iterdir()) else None
    listed = _listed(folder)
    theirs = [
        name
        for name, path in _files(folder, _PROJECT).items()
        # Editors and file managers leave hidden files, which no command reads.
        if (name in listed or not path.name.startswith("."))
        and (path.is_symlink() or listed.get(name) != sha256_of(path))
    ]
    return f"{folder} holds files that were changed or added: {first_few(theirs)}" if theirs else None


def _files(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return {
        path.relative_to(folder).as_posix(): path for path in paths if path.is_symlink() or path.is_file()
    }


def _listed(folder: Path) -> dict[str, str]:
    lines = read_text(folder / _LIST).splitlines() if (folder / _LIST).is_file() else []
    return {name: digest for digest, _, name in (line.partition("  ") for line in lines)}


def _write_list(folder: Path, hashes: Mapping[str, str]) -> None:
    write_atomic(folder / _LIST, "".join(f"{digest}  {name}\n" for name, digest in sorted(hashes.items())))
