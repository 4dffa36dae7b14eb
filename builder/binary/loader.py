"""glibc's search for shared libraries, as ld.so(8) describes it."""

import posixpath
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from builder.binary.elf import Elf

_VARIABLE = re.compile(r"\$(?:(ORIGIN|LIB|PLATFORM)\b|\{(ORIGIN|LIB|PLATFORM)\})")


@dataclass(frozen=True)
class LoadedFile:
    path: str
    """Its real path."""
    elf: Elf
    origin: str
    """The folder that it was opened in, links unresolved."""
    inherited: tuple[str, ...] = ()
    """The RPATH folders of the files whose loading led to this file."""


@dataclass
class Process:
    loaded: dict[str, LoadedFile] = field(default_factory=dict)
    names: dict[str, LoadedFile] = field(default_factory=dict)
    """The file that each soname resolved to."""
    added: list[LoadedFile] = field(default_factory=list)
    """The files that the last load added."""
    missing: list[tuple[LoadedFile, str]] = field(default_factory=list)
    """Each library that the last load could not find, after the file that needs it."""
    rpath: tuple[str, ...] = ()
    """The program's RPATH, which also serves whatever it opens later."""


@dataclass(frozen=True, kw_only=True)
class Loader:
    open: Callable[[str], tuple[str, Elf] | None]
    """The real path and the facts of the ELF file at a path."""
    machine: str
    platform: str
    """x86_64 or aarch64."""
    library_path: Sequence[str]
    cache: Mapping[str, Sequence[str]]

    def load(
        self,
        path: str,
        after: Process | None = None,
        preloaded: Callable[[LoadedFile, str], str | None] | None = None,
    ) -> Process:
        """Starts the program at `path` or, with `after`, opens the library at `path` in that process.

        `preloaded` may name a file for a library that the search does not find.
        """
        process = Process(dict(after.loaded), dict(after.names), rpath=after.rpath) if after else Process()
        queue: deque[LoadedFile] = deque()

        def bring(file: str, inherited: tuple[str, ...]) -> LoadedFile | None:
            if not (opened := self.open(file)):
                return None
            real, elf = opened
            if real not in process.loaded:
                # The kernel resolves a program's own links. A library's origin is where it was found.
                origin = posixpath.dirname(file if after or process.loaded else real)
                process.loaded[real] = new = LoadedFile(real, elf, origin, inherited)
                process.names.setdefault(elf.soname or real, new)
                process.added.append(new)
                queue.append(new)
            return process.loaded[real]

        first = bring(path, process.rpath)
        if first and not after:
            process.rpath = self._rpath(first)
        while queue:
            needer = queue.popleft()
            for name in needer.elf.needed:
                if name not in process.names:
                    file = self.search(name, needer) or (preloaded(needer, name) if preloaded else None)
                    if file and (found := bring(file, self._rpath(needer))):
                        process.names[name] = found
                    else:
                        process.missing.append((needer, name))
        return process

    def search(self, name: str, needer: LoadedFile | None = None) -> str | None:
        """The path that the loader would open. It passes over files for other CPUs."""
        for path in self._candidates(name, needer):
            opened = self.open(path) if path.startswith("/") else None
            if opened and opened[1].machine == self.machine:
                return path
        return None

    def _candidates(self, name: str, needer: LoadedFile | None) -> Iterator[str]:
        origin = needer.origin if needer else ""
        if "/" in name:
            yield self._expand(name, origin)
            return
        runpath = [self._expand(folder, origin) for folder in needer.elf.runpath] if needer else []
        rpath = self._rpath(needer) if needer and not runpath else ()
        # An empty entry means the working folder, which is not known here.
        yield from (f"{folder}/{name}" for folder in (*rpath, *self.library_path, *runpath) if folder)
        yield from self.cache.get(name, ())
        for folder in (f"lib/{self.platform}-linux-gnu", "lib64", "lib"):
            yield f"/{folder}/{name}"
            yield f"/usr/{folder}/{name}"

    def _rpath(self, file: LoadedFile) -> tuple[str, ...]:
        own = () if file.elf.runpath else (self._expand(folder, file.origin) for folder in file.elf.rpath)
        return tuple(dict.fromkeys((*own, *file.inherited)))

    def _expand(self, text: str, origin: str) -> str:
        values = {"ORIGIN": origin, "LIB": f"lib/{self.platform}-linux-gnu", "PLATFORM": self.platform}
        return _VARIABLE.sub(lambda match: values[match[1] or match[2]], text) if "$" in text else text
