"""What the readers of other tools' files find."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from pypi_simple import PYPI_SIMPLE_ENDPOINT

from builder.address import Address, public_url, quotable, url_or_folder
from builder.errors import BadInput
from builder.spec.environment import marker_values
from builder.spec.fields import MACHINES
from builder.spec.stack import GIT, MAIN_INDEX, SUPPLIED, Unsettled

PYTHONS = tuple(f"3.{minor}" for minor in range(8, 20))
EVERY_PACKAGE = "*"
NOT_FROM_AN_INDEX = "it is not from an index; pass it with --wheel or --source, or give it a `build` rule"


def holds(marker: Marker | None, machine: str, python: str) -> bool:
    return marker is None or marker.evaluate(marker_values(machine, python))


def holds_on_linux(marker: Marker | None) -> bool:
    return any(holds(marker, machine, python) for machine in MACHINES.values() for python in PYTHONS)


def _whole(location: Address | Path) -> str:
    """Returns a text to compare by. Two indexes may differ only in a part of the path that is not shown."""
    return location.url if isinstance(location, Address) else str(location)


@dataclass
class ExistingIndex:
    name: str
    location: Address | Path
    fallback: bool
    packages: list[str] = field(default_factory=list)


@dataclass
class ExistingStack:
    name: str | None = None
    version: str | None = None
    requires_python: SpecifierSet = field(default_factory=SpecifierSet)
    requires: list[Requirement] = field(default_factory=list)
    pins: list[Requirement] = field(default_factory=list)
    """Versions for packages that something else may bring in."""
    overrides: list[Requirement] = field(default_factory=list)
    hashes: dict[str, list[str]] = field(default_factory=dict)
    wheel_tags: list[tuple[Marker | None, list[str]]] = field(default_factory=list)
    """For each locked package, its marker and its wheels' tags. They show which Python the lock is for."""
    indexes: list[ExistingIndex] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """A line for each thing that the project cannot say."""
    unsettled: list[Unsettled] = field(default_factory=list)
    """Those of them that could change what is installed."""

    def __post_init__(self) -> None:
        if not all(isinstance(each, str | None) for each in (self.name, self.version)):
            raise TypeError("the project's name and version must be texts")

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

    def add(self, to: list[Requirement], text: str, where: str = "a requirement") -> Requirement | None:
        """Appends a requirement and returns it, unless it is invalid, a URL, or never installed on Linux."""
        try:
            requirement = Requirement(text)
            on_linux = holds_on_linux(requirement.marker)
        except (InvalidRequirement, ValueError, KeyError):
            self.leave_out(where, "it is not a valid requirement; add a valid one to `requires`", line=text)
            return None
        if not on_linux:
            self.note(f"{where}: {text}", "its marker rules out Linux on amd64 and arm64")
        elif requirement.url:
            optional = to is not self.requires
            self.leave_out(where, NOT_FROM_AN_INDEX, line=text, package=requirement.name, optional=optional)
        else:
            to.append(requirement)
            return requirement
        return None

    def add_hashes(self, package: str, hashes: Iterable[str]) -> None:
        """Keeps the sha256 hashes among texts of the form ALGORITHM:HEX."""
        hashes = [each.lower() for each in hashes]
        usable = [each[7:] for each in hashes if re.fullmatch(r"sha256:[0-9a-f]{64}", each)]
        if usable:
            known = self.hashes.setdefault(canonicalize_name(package), [])
            known += [each for each in dict.fromkeys(usable) if each not in known]
        elif hashes:
            self.leave_out(f"the hashes of {package}", "none is a sha256; give one in a `hashes` rule")

    def add_wheels(self, package: str, marker: Marker | None, wheels: dict[str, list[str]]) -> None:
        """Keeps the tags and hashes of a locked package's Linux wheels, which are given by file name."""
        for_linux = {n: hashes for n, hashes in wheels.items() if re.search(r"(linux\w+|-any)\.whl$", n)}
        if not for_linux:
            why = "none is a wheel for Linux; pass one with --wheel, or add a `build` rule"
            self.leave_out(f"the files of {package}", why, package=package)
            return
        self.wheel_tags.append(
            (marker, ["-".join(n.removesuffix(".whl").split("-")[-3:]) for n in for_linux])
        )
        self.add_hashes(package, (each for hashes in for_linux.values() for each in hashes))

    def add_index(
        self, url: str, folder: Path, package: str = EVERY_PACKAGE, *, fallback: bool = False
    ) -> None:
        """Ties a package to an index, unless that is the default one. A relative path starts at `folder`."""
        try:
            found = url_or_folder(url, "it")
            if "${" in str(found):
                raise BadInput("it has a variable")
            if isinstance(found, str) and re.match(r"[\w-]+[.:].*/", found) and not (folder / found).exists():
                raise BadInput("it is neither a URL nor a folder")
        except BadInput as error:
            variables = ", ".join(re.findall(r"\$\{\w+\}", url))
            what, fault = (
                (f"the index with {variables}", "init reads no variables")
                if variables
                else ("an index", error.message)
            )
            why = f"{fault}; declare the index under [indexes], with the packages that it serves"
            self.leave_out(what, why, line=quotable(url) if "://" in url else "")
            return
        if str(found).rstrip("/") == PYPI_SIMPLE_ENDPOINT.rstrip("/"):
            return
        location = found if isinstance(found, Address) else folder / found
        same = (i for i in self.indexes if (_whole(i.location), i.fallback) == (_whole(location), fallback))
        index = next(same, None)
        if index is None:
            host = location.host if isinstance(location, Address) else "wheels"
            index = ExistingIndex(self._index_name(host), location, fallback)
            self.indexes.append(index)
        if package not in index.packages:
            index.packages.append(package)

    def _index_name(self, host: str) -> str:
        stem = re.sub(r"[^a-z0-9]+", "-", host).strip("-") or "index"
        taken = {MAIN_INDEX, SUPPLIED, GIT, *(index.name for index in self.indexes)}
        names = (stem, *(f"{stem}-{number}" for number in range(2, len(taken) + 2)))
        return next(name for name in names if name not in taken)
