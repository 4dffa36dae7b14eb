"""Reading one constraints folder, and following `extends` to its parents.

A folder that has stacks/ is the sum of cuda/, each file of packages/, one stack and its own files.
"""

import os
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path

from packaging.version import Version

from builder.errors import BadInput
from builder.files import read_text
from builder.spec.document import parse_toml, suggest, validate
from builder.spec.model import FORMAT, Document, WithReleases
from builder.spec.positions import PACKAGED, Place
from builder.spec.settings import Setting, merge
from builder.spec.versions import parsed

NAMED_TABLES = tuple(
    key for key, field in Document.model_fields.items() if field.default == {} and key != "remove"
)
"""Tables whose entries may be spread over a folder's files. Any other table is in one file."""

NO_STACK = "cuda"
"""In place of a stack's name: cuda/ and packages/ alone."""


def packaged_constraints() -> Path:
    """Returns the constraints that ship with gpubake: inside the package, or beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return next(path for root in (package, package.parent) if (path := root / "constraints").is_dir())


def toml_files(folder: Path) -> list[Path]:
    """Returns a folder's TOML files, less the hidden companions that editors and macOS leave."""
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".toml")


def stacks_in(folder: Path) -> list[str]:
    """Returns the names of the stacks under a constraints folder's stacks/."""
    return sorted(path.name for path in folder.glob("stacks/[!.]*") if toml_files(path))


@dataclass(frozen=True)
class ConstraintsFolder:
    path: Path
    project: Path
    """The folder that its relative paths start from."""
    label: str
    """What messages call it."""
    chosen: str | None = None
    """The stack that was asked for."""

    @cached_property
    def stack(self) -> str | None:
        """The stack to read, or None if the folder has no stacks/."""
        if not (known := stacks_in(self.path)):
            return None
        name = self.chosen or self._default_stack
        if name not in (*known, NO_STACK):
            problem = f"has no stack {name}" if name else "states no default-stack, so pass --stack"
            raise BadInput(f"{self.label} {problem}; {suggest(name, known)}")
        return name

    @property
    def prefix(self) -> str:
        return "" if self.stack in (None, self._default_stack) else f"{self.stack}-"

    @property
    def paths(self) -> tuple[Path, ...]:
        """The folders that it stands for as a parent. Locks record how many there are."""
        return (self.path / NO_STACK, self.path) if self.stack == NO_STACK else (self.path,)

    @property
    def _default_stack(self) -> str:
        default = self._own.table.get("default-stack")
        return str(default.value) if default else ""

    @cached_property
    def _own(self) -> Setting:
        return self._read_part(self.path)

    def read(self) -> Setting:
        """Returns its files as one table, with the release files under `releases`. Nothing is validated."""
        if self.stack is None:
            return self._own
        parts = [
            self._read_part(self.path / NO_STACK),
            *map(self._read_file, toml_files(self.path / "packages")),
            self._read_part(self.path / "stacks" / self.stack),
            self._own,
        ]
        return reduce(lambda below, above: merge(below, above, WithReleases), parts)

    def _read_part(self, folder: Path) -> Setting:
        tables: dict[str, Setting] = {}
        for path in toml_files(folder):
            for key, setting in self._read_file(path).table.items():
                if key == "releases":  # No file may have it, and this says so.
                    validate(Document, {key: None}, Setting({key: setting}, setting.place).locate)
                tables[key] = _joined(key, tables[key], setting) if key in tables else setting
        releases: dict[str, Setting] = {}
        for version, path in sorted((_release_of(path), path) for path in toml_files(folder / "releases")):
            _declare(releases, str(version), self._read_file(path), "releases.")
        root = Place(self.label, "", project=self.project)
        return Setting(tables | {"releases": Setting(releases, root)}, root)

    def _read_file(self, path: Path) -> Setting:
        name = f"{self.label}/{path.relative_to(self.path).as_posix()}"
        place = Place(name, read_text(path), project=self.project)
        data = parse_toml(place.text, name, FORMAT)
        if data.get("format") == FORMAT:
            del data["format"]
        try:
            return Setting.of(data, place)
        except RecursionError:
            raise BadInput(f"{name}: its values are nested too deeply") from None

    def parent(self, extends: Setting) -> "ConstraintsFolder":
        """Returns the folder that this one's `extends` names."""
        name = extends.value
        shipped = [PACKAGED + each for each in (*stacks_in(packaged_constraints()), NO_STACK)]
        if not isinstance(name, str) or not name.strip() or "\0" in name:
            raise BadInput(f"{extends.place}: extends must be one text: {', '.join(shipped)} or a folder")
        if name in shipped:
            packaged = packaged_constraints()
            return ConstraintsFolder(packaged, packaged.parent, name, name.removeprefix(PACKAGED))
        if name.lower().startswith(PACKAGED):
            raise BadInput(f"{extends.place}: gpubake has no parent {name}; {suggest(name, shipped)}")
        project = self.project / name
        path = project / "constraints" if (project / "constraints").is_dir() else project
        if not toml_files(path):
            problem = "holds no constraints" if path.is_dir() else "is not a folder"
            raise BadInput(
                f"{extends.place}: cannot extend {name}: {path.resolve()} {problem}",
                ways_out=[f"name a folder relative to {self.project.resolve()}", *shipped],
            )
        if path.resolve().name == "constraints":
            project = path.resolve().parent
        start = Path(self.label) if self.path == self.project else Path(self.label).parent
        label = os.path.normpath(start / name / ("constraints" if path != self.project / name else ""))
        return ConstraintsFolder(path.resolve(), project.resolve(), label)


def read_with_parents(path: Path, stack: str | None = None) -> list[tuple[ConstraintsFolder, Setting]]:
    """Returns a project's constraints folder and then each ancestor, with what each one's files say."""
    folder = ConstraintsFolder(path, path.parent, "constraints", stack)
    chain = [(folder, folder.read())]
    while extends := chain[-1][1].table.get("extends"):
        folder = folder.parent(extends)
        if any(folder.path.samefile(earlier.path) for earlier, _ in chain):
            links = [settings.table["extends"] for _, settings in chain]
            raise BadInput(
                f"{extends.place}: extends forms a cycle",
                details=[f"{link.place} extends {link.value}" for link in links],
                ways_out=["remove one of these"],
            )
        chain.append((folder, folder.read()))
    return chain


def _joined(key: str, first: Setting, second: Setting) -> Setting:
    """Returns a top-level value that two files of one folder both have."""
    if key == "rules" and isinstance(first.value, list) and isinstance(second.value, list):
        return Setting(first.value + second.value, first.place)
    if key in NAMED_TABLES and isinstance(first.value, dict) and isinstance(second.value, dict):
        entries = dict(first.table)
        for name, entry in second.table.items():
            _declare(entries, name, entry, f"{key}.")
        return Setting(entries, first.place)
    if key in ("rules", *NAMED_TABLES) or key not in Document.model_fields:
        for each in (first, second):  # One has the wrong type, or the key is unknown.
            validate(Document, {key: each.data}, Setting({key: each}, each.place).locate)
    raise BadInput(f"{second.place}: {key} is already declared at {first.place}")


def _declare(table: dict[str, Setting], name: str, setting: Setting, prefix: str) -> None:
    if name in table:
        raise BadInput(f"{setting.place}: {prefix}{name} is already declared at {table[name].place}")
    table[name] = setting


def _release_of(path: Path) -> Version:
    if (version := parsed(path.stem)) is None:
        raise BadInput(f"{path}: a release's file is named after its version, as in 1.2.3.toml")
    return version
