"""A venv on this machine, and making its packages those of a list of recipes.

A package gets its RECORD first and its recipe's checksum last, so a second run can finish a killed one.
"""

import base64
import csv
import hashlib
import logging
import os
import posixpath
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from builder import owned, progress
from builder.cache import FileCache, key_of, scratch
from builder.engine.process import run
from builder.errors import BadInput, CannotRun
from builder.files import code_checksum, read_text, write_atomic
from builder.layers import finish
from builder.layers.files import Entry, LayerFiles
from builder.layers.recipe import Recipe
from builder.layers.wheel import File, open_wheel
from builder.layers.writer import BYTECODE
from builder.spec.lock import LockedFile

log = logging.getLogger(__name__)

OWN = ".gpubake"
"""The venv's folder for what belongs to no wheel. It has a RECORD as a package has."""

_INPUTS = "gpubake-inputs"
_DOWNLOADS = 8
# Smaller files are copied. Those are the ones that people edit, and an edit must not reach another venv.
_SHARED_ABOVE_BYTES = 2 * 2**20
_SHARED = FileCache("large-files")


@dataclass(frozen=True)
class Changes:
    installed: tuple[str, ...]
    removed: tuple[str, ...]
    """As NAME-VERSION, like `installed`. A package that was replaced is in both."""


@dataclass(frozen=True)
class Venv:
    folder: Path

    @classmethod
    def at(cls, folder: Path) -> "Venv":
        """Raises BadInput unless the folder is a venv, or one can be made there."""
        venv = cls(folder.resolve())
        if any(letter.isspace() or letter == ":" for letter in str(venv.folder)):
            raise BadInput(
                f"{venv.folder} has a space or a colon, which scripts and search paths cannot hold"
            )
        if venv.folder == Path(sys.prefix).resolve():
            raise BadInput(f"{folder} is the venv that gpubake runs in, and the lock would replace gpubake")
        if venv.exists:
            settings = read_text(venv.folder / "pyvenv.cfg", errors="replace").lower().replace(" ", "")
            if "include-system-site-packages=true" in settings:
                raise BadInput(f"{folder} also sees the system's packages, which the lock cannot account for")
        elif folder.exists() and not owned.is_owned(folder) and (folder.is_file() or any(folder.iterdir())):
            raise BadInput(f"{folder} is not a venv", ways_out=["name a venv, or a new or empty folder"])
        return venv

    @property
    def exists(self) -> bool:
        return (self.folder / "pyvenv.cfg").is_file() and (self.folder / "bin/activate").is_file()

    @property
    def python(self) -> Path:
        return self.folder / "bin/python"

    @cached_property
    def version(self) -> str:
        """The version of its Python, such as 3.11.7."""
        return _run(self.python, "-IS", "-c", "import sys; print(*sys.version_info[:3], sep='.')")

    @property
    def minor(self) -> str:
        return self.version.rpartition(".")[0]

    @property
    def site_packages(self) -> Path:
        return self.folder / f"lib/python{self.minor}/site-packages"

    def create(self, minor: str, like: Path | None = None) -> None:
        own = like or (sys.executable if sys.version.startswith(f"{minor}.") else None)
        if not (python := own or shutil.which(f"python{minor}")):
            ways_out = [f"make the venv first, as with `uv venv --python {minor}`", "pass --python"]
            raise CannotRun(f"the lock is for Python {minor}, which is not on PATH", ways_out=ways_out)
        write_atomic(owned.claim(self.folder) / ".gitignore", "*\n")  # So `--source .` leaves the venv out.
        _run(python, "-I", "-m", "venv", "--without-pip", self.folder)

    def sync(
        self, recipes: Sequence[Recipe], fetch: Callable[[LockedFile], Path], patchelf: Sequence[str]
    ) -> Changes:
        """Removes each package that is no recipe's or has been changed, and installs the missing recipes."""
        version = key_of(self.version, code_checksum("layers/*.py", "build/venv.py"))
        wanted = {key_of(version, recipe.checksum): recipe for recipe in recipes}
        present = {info: self._paths(info) for info in self._infos()}
        kept = {info: key for info in present if (key := _intact(info, present[info], wanted))}
        missing = {key: recipe for key, recipe in wanted.items() if key not in kept.values()}
        files = {sha256: file for recipe in missing.values() for sha256, file in recipe.downloads.items()}
        with ThreadPoolExecutor(_DOWNLOADS) as pool:  # Nothing is touched until every wheel is here.
            wheels = dict(zip(files, pool.map(fetch, files.values()), strict=True))

        shared = {path for info in kept for path in present[info]}
        for info in (gone := sorted(present.keys() - kept.keys())):
            self._remove(info, present[info] - shared)
        cores, total = len(os.sched_getaffinity(0)), sum(each.size for each in files.values())

        def install(key: str) -> Path:
            recipe, layer = missing[key], LayerFiles()
            with ExitStack() as opened:
                archives = {each: opened.enter_context(open_wheel(wheels[each])) for each in recipe.downloads}
                try:
                    layer.follow(recipe, archives, patchelf)
                    info = self._write(recipe, layer)
                    self._compile(recipe, layer, version, compilers)
                except finish.CannotFinish as error:
                    raise BadInput(f"cannot install {recipe.name}: {error}") from None
            _put(str(info / _INPUTS), File(key.encode()))
            bar.advance(sum(each.size for each in recipe.downloads.values()))
            return info

        largest_first = sorted(missing, key=lambda key: -sum(each.size for each in missing[key].wheels))
        compilers, pool = ThreadPoolExecutor(cores), ThreadPoolExecutor(cores)
        with compilers, pool, progress.bar("Installing", total, "bytes") as bar:
            return Changes(_names(pool.map(install, largest_first)), _names(gone))

    def _infos(self) -> list[Path]:
        for legacy in (*self.site_packages.glob("*.egg-info"), *self.site_packages.glob("*.egg-link")):
            raise BadInput(f"{legacy} does not list its files", ways_out=["remove that package with pip"])
        return [*self.site_packages.glob("*.dist-info"), *self.folder.glob(OWN)]

    def _paths(self, info: Path) -> set[str]:
        """Returns the paths in a package's RECORD that lie in the venv."""
        if not (info / "RECORD").is_file():
            if (info / "METADATA").exists():
                raise BadInput(f"{info} does not list its files", ways_out=["remove that package by hand"])
            return set()
        rows, top = csv.reader(read_text(info / "RECORD").splitlines()), str(info.parent)
        paths = (posixpath.normpath(posixpath.join(top, row[0])) for row in rows if row)
        return {path for path in paths if path.startswith(f"{self.folder}/")}

    def _remove(self, info: Path, paths: set[str]) -> None:
        (info / _INPUTS).unlink(missing_ok=True)
        by_folder: dict[str, set[str]] = {}
        for text, name in map(posixpath.split, paths - {str(info / "RECORD")}):
            by_folder.setdefault(text, set()).add(name)
        for text, names in sorted(by_folder.items(), reverse=True):
            if not (folder := Path(text).resolve()).is_relative_to(self.folder):
                continue  # A link leads out of the venv.
            compiled = (
                each for each in folder.glob("__pycache__/*") if f"{each.name.split('.')[0]}.py" in names
            )
            for path in (*compiled, *(folder / name for name in names)):
                with suppress(FileNotFoundError, IsADirectoryError):
                    path.unlink()
            for emptied in (folder / "__pycache__", folder):  # Python would import an empty folder.
                with suppress(OSError):
                    os.removedirs(emptied)
        shutil.rmtree(info)

    def _write(self, recipe: Recipe, layer: LayerFiles) -> Path:
        """Writes a package's files, and returns the folder of its RECORD."""
        (record,) = finish.record_paths(layer, recipe.site) or [f"{self.folder}/{OWN}/RECORD"]
        info = Path(record).parent
        layer.write(f"{info}/INSTALLER", b"gpubake\n")
        listed = finish.Record(layer, record, None if recipe.wheels else {})
        listed.rows = {path: ["", ""] for path in (*layer.entries, f"{info}/{_INPUTS}")} | listed.rows
        listed.save()
        write_atomic(Path(record), layer.read(record))
        for path, entry in layer.entries.items():
            if path != record and (sha256 := _share(path, entry, listed.rows[path][0])):
                layer.hashes[path] = sha256
                digest = base64.urlsafe_b64encode(bytes.fromhex(sha256)).rstrip(b"=").decode()
                listed.rows[path] = [f"sha256={digest}", str(layer.measure(path)[1])]
        listed.save()
        write_atomic(Path(record), layer.read(record))
        return info

    def _compile(self, recipe: Recipe, layer: LayerFiles, version: str, compilers: Executor) -> None:
        """Writes bytecode. It is compiled by relative paths, so that the cache serves a venv at any path."""
        top = f"{recipe.site.site_packages}/"

        def compile_batch(batch: list[str]) -> dict[str, bytes]:
            key = key_of(version, [(path.removeprefix(top), layer.hashes[path]) for path in batch])
            if (compiled := BYTECODE.get(key)) is None:
                sources = [(path.removeprefix(top), layer.read(path)) for path in batch]
                BYTECODE.put(key, compiled := finish.compile_batch([str(self.python)], sources))
            return compiled

        for compiled in compilers.map(compile_batch, finish.source_batches(layer, recipe.site)):
            for path, code in compiled.items():
                _put(top + path, File(code))


def _intact(info: Path, paths: Iterable[str], wanted: Collection[str]) -> str | None:
    """Returns the package's checksum, if it is wanted and all its files still have the time stamp zero."""
    marker = info / _INPUTS
    if not marker.is_file() or (key := read_text(marker, errors="replace")) not in wanted:
        return None
    for path in paths:
        with suppress(OSError):
            if os.lstat(path).st_mtime == 0 or path == f"{info}/RECORD":
                continue
        log.warning("%s was changed or removed, so its package is installed again", path)
        return None
    return key


def _share(path: str, entry: Entry, stated: str) -> str:
    """As `_put`, but a large file is a hard link to the cache's copy. `stated` is its hash in RECORD."""
    if not isinstance(entry, File) or isinstance(entry.content, bytes) or entry.size <= _SHARED_ABOVE_BYTES:
        return _put(path, entry)
    name = f"{entry.content.info.CRC}-{entry.size}-{entry.executable}"  # A wheel's RECORD can be out of date.
    with suppress(OSError, ValueError):  # The cache may be on another file system.
        sha256 = base64.urlsafe_b64decode(stated.partition("=")[2] + "=").hex()
        if kept := _SHARED.get(sha256, name, trust_unchanged=True):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            os.link(kept, path)
            os.utime(path, (0, 0))
            return sha256
    sha256 = _put(path, entry)
    with suppress(OSError), scratch() as folder:
        os.link(path, folder / name)
        _SHARED.put(sha256, folder / name)
    return sha256


def _put(path: str, entry: Entry) -> str:
    """Writes a link, or a file whose sha256 it returns. An old file is unlinked, since uv may share it."""
    while True:
        try:
            if isinstance(entry, str):
                Path(path).symlink_to(entry)
                os.utime(path, (0, 0), follow_symlinks=False)
                return ""
            assert isinstance(entry, File)
            descriptor = os.open(
                path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if entry.executable else 0o666
            )
            break
        except FileExistsError:
            Path(path).unlink(missing_ok=True)
        except FileNotFoundError:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
    checksum = hashlib.sha256()
    with os.fdopen(descriptor, "wb") as file:
        for piece in [entry.content] if isinstance(entry.content, bytes) else entry.content.pieces():
            checksum.update(piece)
            file.write(piece)
        file.flush()
        os.utime(descriptor, (0, 0))  # As in the image, so that ninja's caches outlive a reinstall.
    return checksum.hexdigest()


def _names(infos: Iterable[Path]) -> tuple[str, ...]:
    return tuple(sorted(info.stem for info in infos if info.suffix == ".dist-info"))


def _run(python: Path | str, *arguments: Path | str) -> str:
    return run([python, *arguments], doing=f"run {python}", error=CannotRun).strip()
