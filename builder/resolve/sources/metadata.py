"""A package's name, version and requirements, read from its files. None of its code runs."""

import ast
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from pydantic import BaseModel, Field, ValidationError

from builder.errors import BadInput
from builder.files import read_text
from builder.spec.fields import Name, Requirements, Table, VersionText, name_of

PROJECT_FILES = ("pyproject.toml", "setup.py")
VERSIONS_FROM_GIT = frozenset({"setuptools-scm", "hatch-vcs", "flit-scm", "vcs-versioning"})
"""Build requirements that read the version from git, unless SETUPTOOLS_SCM_PRETEND_VERSION gives it."""


class Metadata(Table):
    name: Name
    version: VersionText | None = None
    """None if the build takes it from git."""
    requires: tuple[str, ...] = ()
    """As a wheel's Requires-Dist lines."""
    requires_python: str = ""


class _BuildSystem(BaseModel):
    requires: Requirements = ("setuptools",)


class _ProjectTable(BaseModel):
    name: Name
    version: VersionText | None = None
    dynamic: tuple[str, ...] = ()
    dependencies: tuple[str, ...] = ()
    extras: dict[str, tuple[str, ...]] = Field({}, alias="optional-dependencies")
    requires_python: str = Field("", alias="requires-python")


class Pyproject(BaseModel):
    build_system: _BuildSystem = Field(_BuildSystem(), alias="build-system")
    project: _ProjectTable | None = None
    tool: dict[str, Any] = {}

    def setting(self, *keys: str) -> Any:
        """Returns the value at these keys under [tool], or None."""
        value: Any = self.tool
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value


def read_pyproject(folder: Path) -> Pyproject:
    """Returns the folder's pyproject.toml, or the defaults if it has none."""
    path = folder / "pyproject.toml"
    try:
        return Pyproject.model_validate(tomllib.loads(read_text(path)) if path.is_file() else {})
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{path}: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(key for key in first["loc"] if isinstance(key, str))
        raise BadInput(f"{path}: {place}: {first['msg'].removeprefix('Value error, ')}") from None


def is_package(folder: Path) -> bool:
    """Returns whether a wheel can be built from the folder. A pyproject.toml of linters' settings cannot."""
    tables = read_pyproject(folder).model_fields_set
    return (folder / "setup.py").is_file() or bool(tables & {"project", "build_system"})


def static_metadata(folder: Path, pyproject: Pyproject) -> Metadata | None:
    """Returns None if only the build back end can tell."""
    project, released = pyproject.project, _pkg_info(folder)
    if project is None or "requires-python" in project.dynamic:
        return None
    lines, extras = project.dependencies, project.extras
    if "dependencies" in project.dynamic:
        listed = _listed_in_files(folder, pyproject.setting("setuptools", "dynamic", "dependencies"))
        if listed is None:
            return None
        lines = listed
    if "optional-dependencies" in project.dynamic:
        table = pyproject.setting("setuptools", "dynamic", "optional-dependencies")
        read = {k: _listed_in_files(folder, v) for k, v in table.items()} if isinstance(table, dict) else {}
        if not read or None in read.values():
            return None
        extras = {name: each or () for name, each in read.items()}
    version = project.version or released or _version_in_files(folder, pyproject)
    if version is None and not VERSIONS_FROM_GIT & set(map(name_of, pyproject.build_system.requires)):
        return None
    try:
        requires = tuple(_requires_dist(lines, extras))
        return Metadata(
            name=project.name, version=version, requires=requires, requires_python=project.requires_python
        )
    except InvalidRequirement as error:
        raise BadInput(
            f"{folder / 'pyproject.toml'} has a dependency that is no requirement",
            details=str(error).splitlines(),
        ) from None
    except ValidationError:
        return None


def _requires_dist(lines: Sequence[str], extras: Mapping[str, Sequence[str]]) -> Iterator[str]:
    yield from (str(Requirement(line)) for line in lines)
    for extra, listed in extras.items():
        for requirement in map(Requirement, listed):
            own = f"({requirement.marker}) and " if requirement.marker else ""
            requirement.marker = Marker(f"{own}extra == {extra!r}")
            yield str(requirement)


def _pkg_info(folder: Path) -> str | None:
    """Returns the version of an unpacked sdist."""
    path = folder / "PKG-INFO"
    return parse_email(read_text(path, errors="replace"))[0].get("version") if path.is_file() else None


def _file_texts(folder: Path, setting: Any) -> list[str] | None:
    """Returns the texts that setuptools' `{ file = ... }` names, or None if `setting` is something else."""
    names = setting.get("file") if isinstance(setting, dict) else None
    if not isinstance(names, str | list):
        return None
    listed = [names] if isinstance(names, str) else names
    return [read_text(folder / str(name), errors="replace") for name in listed]


def _listed_in_files(folder: Path, setting: Any) -> tuple[str, ...] | None:
    texts = _file_texts(folder, setting)
    lines = (line.partition(" #")[0].strip() for text in texts or () for line in text.splitlines())
    return None if texts is None else tuple(line for line in lines if line and not line.startswith("#"))


def _version_in_files(folder: Path, pyproject: Pyproject) -> str | None:
    """Returns the version that setuptools would read from a file, or from a module's literal."""
    setting = pyproject.setting("setuptools", "dynamic", "version")
    if texts := _file_texts(folder, setting):
        return "".join(texts).strip()
    module, _, name = str(pyproject.setting("setuptools", "dynamic", "version", "attr") or "").rpartition(".")
    stems = (folder / root / module.replace(".", "/") for root in ("", "src") if module)
    for path in (each for stem in stems for each in (stem / "__init__.py", Path(f"{stem}.py"))):
        with suppress(BadInput, SyntaxError, ValueError):
            for statement in ast.parse(read_text(path, errors="replace")).body:
                match statement:
                    case ast.Assign([ast.Name(found)], ast.Constant(str(version))) if found == name:
                        return version
    return None
