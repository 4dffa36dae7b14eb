"""What the readers of other tools' files find."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import product, starmap
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from builder.address import Address, public_url, quotable, url_or_folder
from builder.errors import BadInput
from builder.index.settings import default_index_url
from builder.resolve.sources.metadata import is_package
from builder.resolve.sources.uv import relative
from builder.spec.direct import Direct
from builder.spec.document import suggest
from builder.spec.environment import marker_values, tag_rank
from builder.spec.fields import ARCHES, MACHINES, Arch
from builder.spec.model import Spec
from builder.spec.stack import MAIN_INDEX, NO_INDEX, Unsettled

EVERY_PACKAGE = "*"
SUPPLY_IT = "pass it with --wheel or --source, or put it in `requires`"

Tables = dict[str, Any]
Environment = tuple[Arch, str]
"""An architecture and a Python version."""


def holds(marker: Marker | None, environment: Environment) -> bool:
    return marker is None or marker.evaluate(marker_values(MACHINES[environment[0]], environment[1]))


def name_in(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def written(name: str, extras: Iterable[str] = (), wanted: str = "", marker: object = None) -> str:
    """Returns a requirement's text. `wanted` is a version range, or @ and a URL."""
    listed = ",".join(sorted(extras))
    return name + (f"[{listed}]" if listed else "") + wanted + (f" ; {marker}" if marker else "")


def _term(key: str, value: Any) -> str:
    return f"platform_machine == '{MACHINES[value]}'" if key == "arch" else f"python_version == '{value}'"


@dataclass
class ExistingIndex:
    key: object
    """What makes two mentions of an index the same one."""
    name: str
    location: Address | Path
    strategy: str | None
    when: Tables
    packages: list[str]


@dataclass
class ExistingStack:
    root: Path
    """The new project's folder, where its paths start."""
    packaged: Spec
    extras: Collection[str] = ()
    groups: Collection[str] = ()
    name: str | None = None
    version: str | None = None
    requires_python: SpecifierSet = field(default_factory=SpecifierSet)
    python: str = ""
    """The version that a .python-version file prefers."""
    is_lock: bool = False
    requires: list[Requirement] = field(default_factory=list)
    brought: list[Requirement] = field(default_factory=list)
    """What the project's own package requires. The lock reads that from the package itself."""
    pins: list[Requirement] = field(default_factory=list)
    """Versions, URLs and paths for packages that something else may bring in."""
    actions: list[tuple[Collection[Environment], str, Any]] = field(default_factory=list)
    """Further items for rules: where each holds, its action and its value."""
    no_binary: list[str] = field(default_factory=list)
    builds: dict[str, Tables] = field(default_factory=dict)
    """The `tree-build` table of each package."""
    as_of: datetime | None = None
    hashes: dict[str, list[str]] = field(default_factory=dict)
    without_wheel: Counter[Environment] = field(default_factory=Counter)
    """How many locked packages lack a wheel in each environment. It shows which Python the lock is for."""
    indexes: list[ExistingIndex] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """A line for each thing that the project cannot say."""
    unsettled: list[Unsettled] = field(default_factory=list)
    """Those of them that could change what is installed."""

    @cached_property
    def bases(self) -> list[str]:
        """The bases without a toolkit whose Python the file allows, the default first."""
        spec = self.packaged
        names = dict.fromkeys([spec.stack.base, *(n for n, base in spec.bases.items() if not base.cuda)])
        releases = ((name, f"{spec.bases[name].python}.{patch}") for name in names for patch in range(40))
        return list(dict.fromkeys(name for name, release in releases if release in self.requires_python))

    @cached_property
    def environments(self) -> list[Environment]:
        bases = self.bases or [self.packaged.stack.base]
        return list(product(ARCHES, dict.fromkeys(self.packaged.bases[name].python for name in bases)))

    @property
    def requirements(self) -> list[Requirement]:
        return [*self.requires, *self.brought, *self.pins]

    def is_root(self, name: str) -> bool:
        return name in map(name_in, (*self.requires, *self.brought))

    def where(self, marker: Marker | None) -> list[Environment]:
        return [each for each in self.environments if holds(marker, each)]

    def scopes(self, environments: Collection[Environment]) -> list[Tables]:
        """Returns the `when` tables that together cover these environments."""
        arches = {p: [a for a in ARCHES if (a, p) in environments] for _, p in self.environments}
        if len(set(map(tuple, arches.values()))) == 1:
            arches = {"": next(iter(arches.values()))}
        return [
            {key: value for key, value in (("python", python), ("arch", arch)) if value}
            for python, listed in arches.items()
            for arch in ([""] if len(listed) == len(ARCHES) else listed)
        ]

    def marker_for(self, environments: Collection[Environment]) -> str:
        return " or ".join(" and ".join(starmap(_term, when.items())) for when in self.scopes(environments))

    def choose(self, extras: Collection[str], groups: Collection[str], usual: Collection[str] = ()) -> None:
        """Checks --extra and --group against the file's, and lists the others but for the `usual` groups."""
        for kind, asked, known in (("extra", self.extras, extras), ("group", self.groups, groups)):
            for name in (each for each in asked if each not in known):
                raise BadInput(f"the file has no {kind} {name}; {suggest(name, known)}")
            for name in known:
                if name not in asked and not (kind == "group" and name in usual):
                    self.note(f"the {kind} {name}", f"it is optional; pass --{kind} {name} for it")

    def add_actions(self, action: str, values: Iterable[object]) -> None:
        self.actions += [(self.environments, action, value) for value in values]

    def note(self, what: str, why: str) -> None:
        """Lists something whose loss cannot change what is installed."""
        self.left_out.append(f"{public_url(what)}: {public_url(why)}")

    def leave_out(self, what: str, why: str, *, line: str = "", **settled_by: Any) -> None:
        """Lists something that stops the lock. The `line` of the user's file is shown and never stored."""
        self.note(f"{what}: {line}" if line else what, why)
        if line and (word := re.match(r"[\w.-]{1,40}(?=[\s=<>~!\[;]|$)", line)):
            what = f"{what}: {word[0]}"
        entry = Unsettled(what=public_url(what), why=why, **settled_by)
        if entry not in self.unsettled:
            self.unsettled.append(entry)

    def add(
        self,
        to: list[Requirement],
        text: str,
        where: str = "a requirement",
        folder: Path = Path(),
        optional: bool | None = None,
    ) -> Requirement | None:
        """Appends a requirement and returns it, unless it is invalid or never installed on Linux.

        A path starts at `folder`. `optional` says whether the image may lack the package, as it may
        by default if that is no root.
        """
        try:
            requirement = Requirement(text)
            on_linux = self.where(requirement.marker)
        except (ValueError, KeyError):
            self.leave_out(where, "it is not a valid requirement; add a valid one to `requires`", line=text)
            return None
        if not on_linux:
            self.note(f"{where}: {text}", "its marker rules out Linux on amd64 and arm64")
            return None
        try:
            requirement.url = requirement.url and self._carried(requirement.url, folder)
        except ValueError as error:
            if optional is None:
                optional = to is self.pins and not self.is_root(name_in(requirement))
            why = f"{error}; {SUPPLY_IT}"
            self.leave_out(where, why, line=text, package=requirement.name, optional=optional)
            return None
        to.append(requirement)
        return requirement

    def _carried(self, url: str, folder: Path) -> str:
        """Returns a URL as it is, and a path as the project sees it. Raises ValueError if it is of no use."""
        direct = Direct.parse(url)
        if not direct.is_path:
            return url
        path = folder / direct.location
        if not (path.is_file() or is_package(path / direct.subdirectory)):
            raise ValueError("its path holds no package, as when a submodule is not checked out")
        return relative(path, self.root, url)

    def add_hashes(self, package: str, hashes: Iterable[str]) -> None:
        """Keeps the sha256 hashes among texts of the form ALGORITHM:HEX."""
        hashes = [each.lower() for each in hashes]
        usable = [each[7:] for each in hashes if re.fullmatch(r"sha256:[0-9a-f]{64}", each)]
        if usable:
            known = self.hashes.setdefault(canonicalize_name(package), [])
            known += [each for each in dict.fromkeys(usable) if each not in known]
        elif hashes:
            self.leave_out(f"the hashes of {package}", "none is a sha256; give one in a `hashes` rule")

    def add_files(self, package: str, where: Iterable[Environment], files: Tables) -> list[Environment]:
        """Keeps the hashes of a locked package's sdist and Linux wheels. Returns where it has no wheel."""
        usable = [name for name in files if re.search(r"(linux\w+|-any)\.whl$|(?<!\.whl)$", name)]
        self.add_hashes(package, (each for name in usable or files for each in files[name]))
        tags = ["-".join(n.removesuffix(".whl").split("-")[-3:]) for n in usable if n.endswith(".whl")]
        glibc = self.packaged.bases[self.packaged.stack.base].glibc
        lacking = [(a, p) for a, p in where if all(tag_rank(t, MACHINES[a], p, glibc) is None for t in tags)]
        self.without_wheel.update(lacking if files else ())
        return lacking

    def add_index(
        self,
        url: str,
        folder: Path,
        package: str = EVERY_PACKAGE,
        where: Collection[Environment] | None = None,
        strategy: str | None = None,
    ) -> None:
        """Ties a package to an index, unless that is the default one. A relative path starts at `folder`."""
        try:
            found = url_or_folder(url, "it")
            if "${" in str(found):
                raise BadInput("it has a variable")
            if isinstance(found, str) and re.match(r"[\w-]+[.:].*/", found) and not (folder / found).exists():
                raise BadInput("it is neither a URL nor a folder")
        except BadInput as error:
            what, fault = "an index", error.message
            if variables := ", ".join(re.findall(r"\$\{\w+\}", url)):
                what, fault = f"the index with {variables}", "init reads no variables"
            why = f"{fault}; declare the index under [indexes], with the packages that it serves"
            self.leave_out(what, why, line=quotable(url) if "://" in url else "")
            return
        is_general = package == EVERY_PACKAGE
        is_overruled = not is_general and any(each.packages == [EVERY_PACKAGE] for each in self.indexes)
        if str(found).rstrip("/") == default_index_url().rstrip("/") and not is_overruled:
            return
        location = found if isinstance(found, Address) else folder / found
        # Two indexes may differ only in a part of the path that is not shown.
        host, whole = (found.host, found.url) if isinstance(found, Address) else ("wheels", str(location))
        for when in self.scopes(self.environments if where is None else where):
            key = (whole, strategy, when, is_general)
            if not (index := next((each for each in self.indexes if each.key == key), None)):
                index = ExistingIndex(key, self._index_name(host), location, strategy, when, [])
                self.indexes.append(index)
            if package not in index.packages:
                index.packages.append(package)

    def _index_name(self, host: str) -> str:
        stem = slug(host) or "index"
        taken = {MAIN_INDEX, *NO_INDEX, *self.packaged.indexes, *(index.name for index in self.indexes)}
        names = (stem, *(f"{stem}-{number}" for number in range(2, len(taken) + 2)))
        return next(name for name in names if name not in taken)
