"""What every static check is given: the subject's files, the target, and a simulation of the loader."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property

from packaging.utils import canonicalize_name

from builder.binary.cuda import cuda_major
from builder.binary.elf import Elf
from builder.binary.ldcache import read_ld_cache
from builder.binary.loader import LoadedFile, Loader, Process
from builder.images.tree import globs
from builder.inventory.builds import framework_name, matches_any
from builder.inventory.python import Distribution
from builder.inventory.subject import ImageOrFolder
from builder.spec.checks import FileGroup
from builder.spec.model import Spec
from builder.spec.target import Gpu, Target

_PYTHON_TAG = re.compile(r"\.cpython-3(\d+)[a-z]*-")
_VERSION_SUFFIX = re.compile(r"_(\d+)_(\d+)_(\d+)\.")
_CUDA_TAG = re.compile(r"(?<![a-z])(cu|cuda)(1\d)(?=\d?(?!\d))")


@dataclass(frozen=True)
class SimulatedLoad:
    root: str
    process: Process
    exemption: str | None
    """The reason that a failure of this load is harmless, if there is one."""


@dataclass(frozen=True)
class Scan:
    subject: ImageOrFolder
    spec: Spec
    target: Target
    driver: str | None = None
    """The version of the host's driver, or just its branch, if one was named."""
    names: tuple[str, ...] = ()
    """The subject's tags."""
    _reach: dict[str, set[str]] = field(default_factory=dict)

    @property
    def major(self) -> int:
        return self.target.cuda_major

    @property
    def branch(self) -> int | None:
        return int(self.driver.partition(".")[0]) if self.driver else None

    @property
    def gpu(self) -> Gpu | None:
        return self.spec.gpus.get(self.target.gpu or "")

    @property
    def gpus(self) -> dict[str, Gpu]:
        """The target's GPU if it names one, and else all that fit it."""
        target, known = self.target, self.spec.gpus
        fitting = (name for name, gpu in known.items() if gpu.fits(target.arch, target.cuda))
        return {name: known[name] for name in ([target.gpu] if target.gpu else fitting)}

    def in_site(self, path: str) -> str | None:
        """Returns the path relative to its site-packages folder, or None if it lies in none."""
        sites = self.subject.environment.sites
        return next((path[len(site) + 1 :] for site in sites if path.startswith(f"{site}/")), None)

    def short(self, path: str) -> str:
        return self.in_site(path) or path

    def owners(self, paths: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(set(filter(None, map(self.subject.owner, paths)))))

    def label(self, path: str) -> str:
        """Returns a file's owner with its version or, with no owner, its path."""
        return str(self.subject.distribution_of(path) or self.subject.owner(path) or path)

    def is_driver(self, library: str) -> bool:
        return matches_any(library, self.spec.checks.driver_libraries)

    def reason_in(self, entries: Iterable[FileGroup], path: str) -> str | None:
        return next((each.reason for each in entries if globs(each.files).match(self.short(path))), None)

    @cached_property
    def binaries(self) -> dict[str, Elf]:
        """Every ELF file outside the subject's other Python environments and installers' caches."""
        cached = globs(glob for each in self.spec.checks.build_caches.values() for glob in each)
        others = tuple(f"{site}/" for site in self.subject.environment.other_sites)
        return {
            path: elf
            for path, elf in self.subject.tree.binaries.items()
            if not path.startswith(others) and (self.in_site(path) or not cached.match(path))
        }

    @cached_property
    def loader(self) -> Loader:
        tree, target = self.subject.tree, self.target

        @cache
        def open_elf(path: str) -> tuple[str, Elf] | None:
            found = tree.find(path)
            return (found[0], found[1].elf) if found and found[1].elf else None

        return Loader(
            open=open_elf,
            machine=target.arch,
            platform=target.machine,
            library_path=re.split("[:;]", self.subject.env.get("LD_LIBRARY_PATH", "")),
            cache=read_ld_cache(tree.read("/etc/ld.so.cache") or b""),
        )

    @cached_property
    def framework(self) -> Distribution | None:
        """The package that extensions are built against: torch."""
        return self.subject.distributions.get(framework_name(self.spec) or "")

    def built_against(self, path: str) -> str | None:
        """Returns the torch version in a file name such as addon_torch29.so or ops_2_9_1.so."""
        name = posixpath.basename(path)
        if self.framework is None:
            return None
        tag = re.search(rf"{re.escape(self.framework.name)}(\d)(\d+)", name)
        wheels = map(self.spec.checks.wheel_with, self.binaries[path].needed)
        if not tag and self.framework.name in wheels:
            tag = _VERSION_SUFFIX.search(name)
        return ".".join(tag.groups()) if tag else None

    def fits_framework(self, version: str) -> bool:
        return bool(self.framework and re.match(rf"{re.escape(version)}(?!\d)", self.framework.version))

    def meant_for(self, path: str) -> str | None:
        """Returns "another Python", "another torch" or "another CUDA" for a package's unused variant."""
        distribution = self.subject.distribution_of(path)
        if distribution is None:
            return None
        name, target = posixpath.basename(path), self.target
        python = self.subject.inventory.python
        if python and (tag := _PYTHON_TAG.search(name)) and f"3.{tag[1]}" != python:
            wanted = {f"cp{python.replace('.', '')}", "abi3", "none"}
            if any(tag.split("-")[1] in wanted for tag in distribution.tags if tag.count("-") == 2):
                return "another Python"
        if self.framework and (version := self.built_against(path)):
            return None if self.fits_framework(version) else f"another {self.framework.name}"
        relative = self.short(path)
        stem, dot, suffix = name.partition(".")
        twins = (
            path.removesuffix(relative) + _CUDA_TAG.sub(rf"\g<1>{target.cuda_major}", relative),
            path.removesuffix(name) + f"{stem}_cu{target.cuda_major}{dot}{suffix}",
        )
        return "another CUDA" if any(t != path and self.subject.tree.exists(t) for t in twins) else None

    def is_packaged(self, path: str) -> bool:
        return bool(self.in_site(path) or self.subject.distribution_of(path))

    def needs_gpu(self, elf: Elf) -> bool:
        return any(cuda_major(name) or self.is_driver(name) for name in elf.needed)

    @cached_property
    def roots(self) -> dict[str, str | None]:
        """The Python environment's files, and any other file that uses the GPU, each with its exemption."""
        paths = (path for path, elf in self.binaries.items() if self.is_packaged(path) or self.needs_gpu(elf))
        return {path: self._exemption(path) for path in paths}

    def _exemption(self, path: str) -> str | None:
        if other := self.meant_for(path):
            return f"it is for {other}, and its package has another to use"
        if matches_any(self.short(path), self.spec.checks.inert) and self.in_site(path):
            return "it is a test or an example"
        return self.reason_in(self.spec.checks.optional, path)

    @cached_property
    def _interpreter(self) -> Process:
        python = self.subject.which("python3", f"{self.subject.environment.prefix}/bin")
        return self.loader.load(python) if python else Process()

    @cached_property
    def loads(self) -> list[SimulatedLoad]:
        """A load of each root. A library that another file needs is loaded there, with that file's RPATH."""
        loader, binaries, sites = self.loader, self.binaries, self.subject.environment.sites
        loads, warm = [], self._interpreter
        patterns = (f"{site}/{pattern}" for pattern in self.spec.checks.preloads for site in sites)
        for path in (path for pattern in patterns for path in self.subject.tree.glob(pattern)):
            if path in binaries and binaries[path].machine == loader.machine:
                warm = loader.load(path, warm, self._preloaded)
                loads.append(SimulatedLoad(path, warm, None))
        seen = {each.path for load in loads for each in load.process.added}
        needed = {name for path in self.roots for name in binaries[path].needed}

        def order(path: str) -> tuple[bool, bool]:
            return bool(self.roots[path]), bool({binaries[path].soname, posixpath.basename(path)} & needed)

        for path in sorted(self.roots, key=order):
            if path not in seen and binaries[path].machine == loader.machine:
                is_program = binaries[path].interpreter is not None and ".so" not in posixpath.basename(path)
                process = loader.load(path) if is_program else loader.load(path, warm, self._preloaded)
                seen.update(each.path for each in process.added)
                loads.append(SimulatedLoad(path, process, self.roots[path]))
        return loads

    def load_first(self, path: str) -> Process:
        """Returns the process in which this file is the first thing that Python imports."""
        return self.loader.load(path, self._interpreter, self._preloaded)

    @cached_property
    def copies(self) -> dict[str, list[str]]:
        """Every file of the right CPU that could answer to each soname."""
        found: dict[str, list[str]] = {}
        for path, elf in self.binaries.items():
            if elf.machine == self.loader.machine and "/stubs/" not in path:
                for name in {elf.soname or posixpath.basename(path), posixpath.basename(path)}:
                    found.setdefault(name, []).append(path)
        return found

    def _preloaded(self, needer: LoadedFile, name: str) -> str | None:
        """Returns the library's copy in the package or a dependency, which Python can open by path."""
        owner = self.subject.distribution_of(needer.path)
        if owner is None or self.is_driver(name):
            return None
        holders = ((path, self.subject.distribution_of(path)) for path in self.copies.get(name, ()))
        reachable = [path for path, other in holders if other and other.name in self._dependencies(owner)]
        return max(reachable, key=lambda path: len(posixpath.commonpath([path, needer.path])), default=None)

    def _dependencies(self, distribution: Distribution) -> set[str]:
        """Returns the distribution's name and all that it may require, under any extra."""
        if distribution.name not in self._reach:
            found, pending = {distribution.name}, [distribution]
            while pending:
                for name in {_name_in(line) for line in pending.pop().requires or ()} - found:
                    found.add(name)
                    pending += filter(None, [self.subject.distributions.get(name)])
            self._reach[distribution.name] = found
        return self._reach[distribution.name]


def _name_in(requirement: str) -> str:
    return canonicalize_name(re.split(r"[^A-Za-z0-9._-]", requirement.strip(), maxsplit=1)[0])
