"""A package's name, version and requirements, read from its files. None of its code runs."""

import ast
import configparser
import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from pydantic import BaseModel, Field, ValidationError

from builder.errors import BadInput
from builder.files import read_text
from builder.spec.environment import parse_requirement, parsed
from builder.spec.fields import Name, Requirements, Table, VersionText, name_of

PROJECT_FILES = ("pyproject.toml", "setup.py")
VERSIONS_FROM_GIT = frozenset({"setuptools-scm", "hatch-vcs", "flit-scm", "vcs-versioning"})
"""Build requirements that read the version from git, unless SETUPTOOLS_SCM_PRETEND_VERSION gives it."""

_DOWNLOADERS = frozenset({"wheel-stub", "nvidia-stub"})
"""Build back ends that fetch a wheel from another index."""
_HATCH_VERSION = r"""(?i)^(?:__version__|version) *= *["']v?(?P<version>[^"']+)"""
_CODE = (".py", ".pyi", ".pyx", ".c", ".cc", ".cpp", ".cu", ".h", ".rs", ".so")


class Metadata(Table):
    name: Name
    version: VersionText | None = None
    """None if the build takes it from git."""
    requires: tuple[str, ...] = ()
    """As a wheel's Requires-Dist lines."""
    requires_python: str = ""


class Answer(Table):
    """What a build back end says."""

    build_requires: Requirements = ()
    """What it needs besides the declared build requirements."""
    metadata: Metadata | None = None
    """None if it can only tell once it has those."""


class Declared(Table):
    """What a package's files say of it."""

    name: str = ""
    version: str | None = None
    requires: tuple[str, ...] = ()
    requires_python: str = ""
    static: bool = False
    """Whether the above is sure. If not, it is a guess, and only the build back end can tell."""
    build_requires: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    """What its setup.py imports, spelled as packages' names."""
    compiles_cuda: bool = False
    stub: bool = False
    """Whether it holds no package, and only downloads one or fails."""

    @property
    def version_from_git(self) -> bool:
        return self.version is None and not VERSIONS_FROM_GIT.isdisjoint(map(name_of, self.build_requires))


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


def read_declared(folder: Path, *, released: bool = False) -> Declared:
    """Reads a package's folder. `released` says that it is an sdist, whose PKG-INFO is up to date."""
    pyproject, script = read_pyproject(folder), _text(folder / "setup.py")
    info, _ = parse_email(_text(folder / "PKG-INFO"))
    keywords, imports = _read_setup(script)
    listed = keywords.get("setup_requires")
    build_requires = (*pyproject.build_system.requires, *_valid(listed if isinstance(listed, list) else ()))
    traits: dict[str, Any] = {
        "build_requires": build_requires,
        "imports": imports,
        "compiles_cuda": "CUDAExtension" in script,
        "stub": released and _is_stub(folder, script, build_requires),
    }
    # From version 2.2 of the format, PKG-INFO marks each field that a build may change.
    dynamic = {"requires-dist", "provides-extra"} & {each.lower() for each in info.get("dynamic", ())}
    is_old = info.get("metadata_version", "1.0") in ("1.0", "1.1", "1.2", "2.0", "2.1")
    sure = released and not (is_old or dynamic)
    if not sure and (metadata := _static_metadata(folder, pyproject, info.get("version"))):
        return Declared(**dict(metadata), static=True, **traits)
    project, version = pyproject.project, parsed(info.get("version", ""))
    name = project.name if project else info.get("name") or keywords.get("name") or _configured_name(folder)
    requires = tuple(info.get("requires_dist") or (project.dependencies if project and not sure else ()))
    return Declared(
        name=canonicalize_name(str(name)),
        version=version and str(version),
        requires=requires if sure else _valid(requires),
        requires_python=info.get("requires_python", ""),
        static=sure,
        **traits,
    )


def _text(path: Path) -> str:
    return read_text(path, errors="replace") if path.is_file() else ""


def _valid(texts: Sequence[object]) -> tuple[str, ...]:
    return tuple(t for t in texts if isinstance(t, str) and (each := parse_requirement(t)) and not each.url)


def _read_setup(script: str) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Returns the literal arguments that a setup.py gives to setup(), and the modules that it imports."""
    keywords, modules = {}, set[str]()
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(script)):
            match node:
                case ast.Import(names):
                    modules.update(each.name for each in names)
                case ast.ImportFrom(str(module), level=0):
                    modules.add(module)
                case ast.Call(ast.Name("setup") | ast.Attribute(attr="setup"), keywords=given):
                    for each in given:
                        with suppress(ValueError, TypeError):
                            keywords[str(each.arg)] = ast.literal_eval(each.value)
    return keywords, tuple(sorted({canonicalize_name(each.partition(".")[0]) for each in modules}))


def _configured_name(folder: Path) -> str:
    settings = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error):
        settings.read_string(_text(folder / "setup.cfg"))
    return settings.get("metadata", "name", fallback="")


def _is_stub(folder: Path, script: str, build_requires: Sequence[str]) -> bool:
    if _DOWNLOADERS & set(map(name_of, build_requires)):
        return True
    files = (each for each in folder.rglob("*") if each.suffix in _CODE and each.is_file())
    code = (each for each in files if each.stat().st_size and not re.match("setup.py|test", each.name))
    return bool(re.search(r"\b(raise|exit)\b", script)) and not any(code)


def _static_metadata(folder: Path, pyproject: Pyproject, released: str | None) -> Metadata | None:
    """Returns None if only the build back end can tell. `released` is the version in PKG-INFO."""
    project = pyproject.project
    if project is None or "requires-python" in project.dynamic:
        return None
    dynamic = partial(pyproject.setting, "setuptools", "dynamic")
    lists: dict[str | None, Sequence[str] | None] = {None: project.dependencies}
    if "dependencies" in project.dynamic:
        lists[None] = _listed_in_files(folder, dynamic("dependencies"))
    if "optional-dependencies" not in project.dynamic:
        lists.update(project.extras.items())
    elif (table := dynamic("optional-dependencies")) and isinstance(table, dict):
        lists |= {extra: _listed_in_files(folder, setting) for extra, setting in table.items()}
    else:
        return None
    if None in lists.values():
        return None
    version = project.version or released or _version_in_files(folder, pyproject)
    if version is None and not VERSIONS_FROM_GIT & set(map(name_of, pyproject.build_system.requires)):
        return None
    try:
        requires = tuple(_requires_dist(line, extra) for extra in lists for line in lists[extra] or ())
        python = project.requires_python
        return Metadata(name=project.name, version=version, requires=requires, requires_python=python)
    except InvalidRequirement as error:
        message = f"{folder / 'pyproject.toml'} has a dependency that is no requirement"
        raise BadInput(message, details=str(error).splitlines()) from None
    except ValidationError:
        return None


def _requires_dist(line: str, extra: str | None) -> str:
    requirement = Requirement(line)
    if extra:
        own = f"({requirement.marker}) and " if requirement.marker else ""
        requirement.marker = Marker(f"{own}extra == {extra!r}")
    return str(requirement)


def _file_texts(folder: Path, setting: Any) -> list[str] | None:
    """Returns the texts that setuptools' `{ file = ... }` names, or None if `setting` is something else."""
    names = setting.get("file") if isinstance(setting, dict) else None
    names = [names] if isinstance(names, str) else names
    return [read_text(folder / str(n), errors="replace") for n in names] if isinstance(names, list) else None


def _listed_in_files(folder: Path, setting: Any) -> tuple[str, ...] | None:
    texts = _file_texts(folder, setting)
    lines = (line.partition(" #")[0].strip() for text in texts or () for line in text.splitlines())
    return None if texts is None else tuple(line for line in lines if line and not line.startswith("#"))


def _version_in_files(folder: Path, pyproject: Pyproject) -> str | None:
    """Returns the version that setuptools or Hatch would read from a file, or from a module's literal."""
    hatch = pyproject.setting("hatch", "version")
    if isinstance(hatch, dict) and "path" in hatch and hatch.get("source", "regex") == "regex":
        with suppress(re.error, IndexError, TypeError):
            found = re.search(hatch.get("pattern", _HATCH_VERSION), _text(folder / hatch["path"]), re.M)
            return found and found["version"]
    setting = pyproject.setting("setuptools", "dynamic", "version")
    if texts := _file_texts(folder, setting):
        return "".join(texts).strip()
    module, _, name = str(pyproject.setting("setuptools", "dynamic", "version", "attr") or "").rpartition(".")
    stems = (folder / root / module.replace(".", "/") for root in ("", "src") if module)
    for path in (each for stem in stems for each in (stem / "__init__.py", Path(f"{stem}.py"))):
        with suppress(BadInput, SyntaxError, ValueError):
            for statement in ast.parse(read_text(path, errors="replace")).body:
                match statement:
                    case ast.Assign([ast.Name(target)], ast.Constant(str(version))) if target == name:
                        return version
    return None
