"""Asking a package's published wheels: what one holds, in which release that changed, and what to install."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from typing import TypeVar

from packaging.utils import canonicalize_name
from packaging.version import Version

from builder.cache import Cache, key_of
from builder.checks.rules.context import RuleContext
from builder.checks.rules.requirements import Dependency, edges, is_met
from builder.errors import BadInput, NetworkError
from builder.files import code_checksum
from builder.index.listing import IndexFile
from builder.index.settings import index_cache_dir
from builder.inventory.builds import tagged_cuda
from builder.inventory.model import Installed
from builder.spec.environment import parse_requirement, parsed
from builder.surface.names import Names
from builder.surface.source import Source, from_index
from builder.tickets.wheel_finder import WheelFinder, stated_or_default_target

T = TypeVar("T")

_ANSWERS = Cache("wheel-answers", tuple[bool | None], root=index_cache_dir)
_DEFINITIONS = Cache("wheel-definitions", dict[str, str], root=index_cache_dir)
_DEFINITION = re.compile(rb"\n(?:class|def|async def) (\w+)")
# Folders that the installer or a .pth file puts on Python's path.
_IMPORT_FOLDER = re.compile(r"^[^/]+\.data/\w+lib/|^\w+/\w+_packages/")
_MOST_TRIES = 3


@dataclass(eq=False)
class Wheel:
    """One release. Nothing is fetched until it is asked, and then only the byte ranges that answer."""

    file: IndexFile
    releases: "Releases"

    def __str__(self) -> str:
        return f"{self.file.name} {self.version}"

    @property
    def version(self) -> Version:
        return self.file.version

    @cached_property
    def requires(self) -> tuple[str, ...]:
        facts = self.releases.finder.facts(self.file)
        return facts.requires if facts else ()

    @property
    def required(self) -> list[str]:
        """The names of the packages that it requires, with no extra."""
        wanted = (parse_requirement(text) for text in self.requires if "extra" not in text)
        return [canonicalize_name(each.name) for each in wanted if each]

    @cached_property
    def own_files(self) -> Source:
        return from_index(self.releases.finder.client, self.file)

    @cached_property
    def parts(self) -> list["Wheel"]:
        """This wheel or, if it has no code, the wheels that share its name and version and hold the code."""
        if any(path.endswith((".py", ".so")) for path in self.own_files.paths):
            return [self]
        parts = (self.releases.of(name) for name in self.required if name.startswith(f"{self.file.name}-"))
        return [self, *(wheel for each in parts for wheel in each if wheel.version == self.version)]

    @cached_property
    def names(self) -> Names:
        places = {_IMPORT_FOLDER.sub("", p): (each, p) for each in self.parts for p in each.own_files.paths}

        def read(path: str) -> bytes:
            return places[path][0].own_files.read(places[path][1])

        return Names(Source(str(self), self.own_files.key, places.keys, read))

    def text(self, path: str) -> str:
        source = self.names.source
        return source.read(path).decode(errors="replace") if path in source.paths else ""

    @cached_property
    def definitions(self) -> dict[str, str]:
        """Each top-level class and function, with its module. The shortest module wins."""
        if (found := _DEFINITIONS.get(self.own_files.key)) is None:
            found, read = {}, self.releases.finder.client.read_members
            files = [item for each in self.parts for item in read(each.file, _is_code).items()]
            for path, code in sorted(files, key=lambda item: -len(item[0])):
                module = _IMPORT_FOLDER.sub("", path)[:-3].replace("/", ".").removesuffix(".__init__")
                found |= {name.decode(): module for name in _DEFINITION.findall(b"\n" + code)}
            _DEFINITIONS.put(self.own_files.key, found)
        return found


@cache
def _version() -> str:
    return code_checksum("tickets/symptoms/*.py", "surface/names.py")


def _is_code(path: str) -> bool:
    return path.endswith(".py") and not re.search(r"(?:^|/)(?:tests?|examples?|_vendor)/", path)


@dataclass(frozen=True)
class Question:
    """Something that a release must do for the ticket's error to go away."""

    key: tuple[object, ...]
    test: Callable[[Wheel], bool | None]
    """Returns None where the files prove neither answer."""

    def __call__(self, wheel: Wheel) -> bool | None:
        key = key_of(wheel.own_files.key, _version(), *self.key)
        if (known := _ANSWERS.get(key)) is None:
            try:
                known = (self.test(wheel),)
            except BadInput:  # Its source is for another Python, or too large to read.
                return None
            _ANSWERS.put(key, known)
        return known[0]


@dataclass(frozen=True)
class Change:
    """Two neighbouring releases, of which only `works` answers the question with yes."""

    question: Question
    works: Wheel
    fails: Wheel
    proved: bool
    """Whether the wheel of the very version in the ticket answers no."""

    @property
    def package(self) -> str:
        return self.works.file.name

    @property
    def later(self) -> Wheel:
        return max(self.works, self.fails, key=lambda wheel: wheel.version)

    @property
    def is_upgrade(self) -> bool:
        return self.later is self.works

    @property
    def requirement(self) -> str:
        return f"{self.package}{'>=' if self.is_upgrade else '<'}{self.later.version}"


class Releases:
    """The releases of any package, beside the versions that a ticket shows."""

    def __init__(self, finder: WheelFinder, context: RuleContext) -> None:
        self.finder, self.context = finder, context
        self.target = stated_or_default_target(context.inventory, context.spec)
        self.unread: set[str] = set()
        """The packages whose wheels were needed and could not be fetched."""
        self.of = cache(self._listed)

    def _shown(self, name: str) -> Version | None:
        package = self.context.inventory.packages.get(name)
        version = parsed(package.version) if package else None
        return version and Version(version.public)

    def _listed(self, name: str) -> list[Wheel]:
        """Returns one Linux wheel for each release, oldest first. It fits the ticket's Python if one does."""
        indexes, shown = self.finder.indexes(self.target), self._shown(name)
        index = indexes.names_for(name)[0]
        published = self.finder.listing(index, name, self.target)
        listed = [file for file in published if file.version == shown or not file.yanked]
        linux = (e for e in listed if re.search(rf"-any$|linux\w*_{self.target.machine}", e.tags or ""))
        files = [file for file in linux if file.version == shown or not file.version.is_prerelease]
        if not listed and (self.finder.offline or index in self.finder.failed_indexes):
            self.unread.add(name)
        # A package that went on to publish only source has no wheels that speak for its later versions.
        last = max((each.version for each in listed if not each.version.is_prerelease), default=None)
        if not any(each.tags and each.version in (last, shown) for each in listed):
            return []
        best = {file.version: file for file in (*files, *reversed(indexes.best_first(files)))}
        return [Wheel(best[version], self) for version in sorted(best)]

    def installed(self, name: str) -> Wheel | None:
        """Returns the wheel of the version that the ticket shows, or the next before it, or the newest."""
        shown = self._shown(name)
        wheels = [each for each in self.of(name) if not shown or each.version <= shown] if name else []
        return wheels[-1] if wheels else None

    def is_exact(self, wheel: Wheel) -> bool:
        """Returns whether the ticket shows this very version, and no sign of a build from source."""
        package = self.context.inventory.packages.get(wheel.file.name)
        if not package or package.editable or package.url or wheel.version != self._shown(package.name):
            return False
        return "+" not in package.version or bool(tagged_cuda(package.version))

    def read(self, name: str, ask: Callable[[Wheel], T]) -> T | None:
        """Returns what `ask` says of the installed wheel, or None if there is none or it cannot be read."""
        try:
            return ask(wheel) if (wheel := self.installed(name)) else None
        except (NetworkError, BadInput):
            self.unread.add(name)
            return None

    def change(self, name: str, question: Question, *, only_later: bool = False) -> Change | None:
        """Returns the change nearest to the installed version, by doubling steps and then bisecting.

        If the ticket shows no version, the search starts at the newest release, which may answer yes.
        """

        def search(start: Wheel) -> Change | None:
            wheels, works = self.of(name), bool(question(start))
            if works and self._shown(name):
                return None
            near = wheels.index(start)
            for far in _doubling(near, near if only_later and not works else 0, len(wheels) - 1):
                if bool(question(wheels[far])) != works:
                    path = wheels[near : far + 1] if far > near else wheels[far : near + 1][::-1]
                    step = bisect_left(path, True, 1, key=lambda wheel: bool(question(wheel)) != works)
                    good, bad = (path[step - 1], path[step]) if works else (path[step], path[step - 1])
                    return Change(question, good, bad, self.is_exact(start) and question(start) is False)
            return None

        return self.read(name, search)

    def install_command(self, change: Change) -> str | None:
        """Returns a command that takes the nearest working release, or None if the ticket allows none.

        Other packages of the ticket move with it as far as requirements demand, and every requirement on a
        package that moves is met. Packages that the ticket does not show are left to the installer.
        """
        wheels = self.of(change.package)
        first = wheels.index(change.works)
        pending = {change.package: wheels[first:] if change.is_upgrade else wheels[: first + 1][::-1]}
        packages = {name: self._described(each) for name, each in self.context.inventory.packages.items()}
        moved: list[str] = []
        while pending:
            name, options = pending.popitem()
            limits = [e for e in self._edges(packages) if e.name == name and e.dependent.name not in pending]
            allowed: Iterable[Wheel] = (w for w in options if all(is_met(e, w.version) for e in limits))
            if name == change.package:
                allowed = filter(change.question, islice(allowed, _MOST_TRIES))
            if name in moved or not (wheel := self.read(name, lambda _: next(iter(allowed), None))):  # noqa: B023
                return None
            moved.append(name)
            packages[name] = Installed(name=name, version=str(wheel.version), requires=wheel.requires)
            for edge in self._edges(packages):
                have = parsed(packages[edge.name].version) if edge.name in packages else None
                if edge.dependent.name == name and have and not is_met(edge, have):
                    pending = {edge.name: self.of(edge.name)[::-1]} | pending
        command = "pip install " + " ".join(f"{name}=={packages[name].version}" for name in moved)
        on_gpu = self.context.cuda and self.context.spec.needs_cuda & {*moved}
        return command + (f" (as built for CUDA {self.context.cuda})" if on_gpu else "")

    def _edges(self, packages: dict[str, Installed]) -> list[Dependency]:
        """Returns the requirements among these packages, on the likeliest machine if none is shown."""
        arch, python = self.target.arch, self.target.python
        inventory = replace(self.context.inventory, packages=packages, arch=arch, python=python)
        return edges(replace(self.context, inventory=inventory))

    def _described(self, package: Installed) -> Installed:
        """A CUDA build that no index has takes the plain one's requirements."""
        wheel = self.installed(package.name) if package.requires is None else None
        return replace(package, requires=wheel.requires) if wheel and self.is_exact(wheel) else package

    def first(self, wheels: Sequence[Wheel], question: Question) -> Wheel | None:
        """Returns the release from which on these say yes, unless all of them do or none."""
        name = wheels[0].file.name if wheels else ""
        found = self.read(name, lambda _: bisect_left(wheels, True, key=lambda wheel: bool(question(wheel))))
        return wheels[found] if found and found < len(wheels) else None


def _doubling(start: int, lowest: int, highest: int) -> list[int]:
    """Returns the positions 1, 2, 4 and so on away from `start`, on both sides and up to both ends."""
    steps = (side * 2**power for power in range(highest.bit_length() + 1) for side in (1, -1))
    positions = dict.fromkeys(min(highest, max(lowest, start + step)) for step in steps)
    return [each for each in positions if each != start]
