"""Reading a constraints folder and its parents, and merging them into one validated Spec.

A folder that has stacks/ is the sum of cuda/, each file of packages/, one stack and its own files.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path

from packaging.version import Version

from builder.errors import BadInput
from builder.files import read_text
from builder.spec.consistency import check_consistency
from builder.spec.document import PACKAGED, Place, parse_toml, suggest, validate
from builder.spec.environment import parsed
from builder.spec.model import FORMAT, Document, ReleaseDocument, Spec, WithReleases
from builder.spec.settings import Setting, merge, remove

NAMED_TABLES = tuple(
    key for key, field in Document.model_fields.items() if field.default == {} and key != "remove"
)
"""Tables whose entries may be spread over a folder's files. Any other table is in one file."""
_SECTIONS = ("image", "checks", "smoke", "publish", "support")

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


def _read_with_parents(path: Path, stack: str | None = None) -> list[tuple[ConstraintsFolder, Setting]]:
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


def load_spec(folder: Path, stack_name: str | None = None) -> Spec:
    """Returns a folder's constraints. `stack_name` chooses among its stacks/, or must be its one stack."""
    chain = _read_with_parents(folder, stack_name)
    *children, (_, settings) = chain
    if unwanted := settings.table.get("remove"):
        raise BadInput(f"{unwanted.place}: [remove] takes away what is inherited, and no file has `extends`")
    for _, own in reversed(children):
        settings = _extended(settings, own)

    tables = {key: each.data for key, each in settings.table.items() if key != "releases"}
    stack = settings.table.get("stack")
    if stack and stack.place.packaged and "name" not in stack.table:
        del tables["stack"]  # It holds only gpubake:cuda's defaults.
    document = validate(Document, tables, settings.locate)
    release_files = settings.table["releases"].table
    releases = {v: validate(ReleaseDocument, each.data, each.locate) for v, each in release_files.items()}
    if document.stack is None:
        raise BadInput(f"no file in {folder} has a [stack] table", ways_out=["start from `gpubake init`"])
    if stack_name not in (None, chain[0][0].stack, document.stack.name):
        raise BadInput(
            f"{settings.locate('stack', 'name')}: this project's only stack is {document.stack.name}, "
            f"and not {stack_name}",
            ways_out=["leave out --stack", f"start another project with `gpubake init --stack {stack_name}`"],
        )

    places: dict[tuple[str, ...], Place] = {(key,): each.place for key, each in settings.table.items()}
    for key in filter(settings.table.__contains__, (*NAMED_TABLES, "releases")):
        places |= {(key, name): each.place for name, each in settings.table[key].table.items()}
    rules = [(rule, settings.locate("rules", number)) for number, rule in enumerate(document.rules)]
    for version, release in releases.items():
        for number, rule in enumerate(release.rules):
            when = rule.when.model_copy(update={"release": version})
            rules.append(
                (rule.model_copy(update={"when": when}), release_files[version].locate("rules", number))
            )
    for rule, place in rules:
        if (first := places.setdefault(("rules", rule.id), place)) is not place:
            raise BadInput(f"{place}: rules.{rule.id} is already declared at {first}")

    spec = Spec(
        folder=folder,
        parents=tuple(path for each, _ in chain[1:] for path in each.paths),
        prefix=chain[0][0].prefix,
        stack=document.stack,
        **{name: getattr(document, name) for name in (*NAMED_TABLES, *_SECTIONS)},
        releases=dict(sorted(releases.items(), key=lambda item: Version(item[0]))),
        rules=tuple(rule for rule, _ in rules),
        places=places,
        settings=settings,
        removals=tuple(own.table["remove"] for _, own in children if "remove" in own.table),
    )
    check_consistency(spec)
    return spec


def _extended(inherited: Setting, own: Setting) -> Setting:
    """Returns a parent's settings, less what the child removes, with the child's own laid over them."""
    replaced = set(_rule_ids(own))
    if unwanted := own.table.get("remove"):
        if not isinstance(unwanted.value, dict):  # It must be a table, and this says so.
            validate(Document, {"remove": unwanted.data}, own.locate)
        rest = dict(unwanted.table)
        if rules := rest.pop("rules", None):  # They are in the release files too.
            known = Setting(dict.fromkeys(_rule_ids(inherited), rules), rules.place)
            kept = {} if rules.value is True else remove(known, rules, "remove.rules").table
            replaced |= known.table.keys() - kept.keys()
        inherited = remove(inherited, Setting(rest, unwanted.place))
    additions = {key: each for key, each in own.table.items() if key != "remove"}
    return merge(_without_rules(inherited, replaced), Setting(additions, own.place), WithReleases)


def _rule_ids(settings: Setting) -> list[str]:
    """Returns the ids of a folder's rules, those of its release files included."""
    files = [settings, *settings.table["releases"].table.values()]
    return [_id_of(rule) for each in files if "rules" in each.table for rule in each.table["rules"].items]


def _without_rules(settings: Setting, ids: Collection[str]) -> Setting:
    table = dict(settings.table)
    if rules := table.get("rules"):
        table["rules"] = Setting([rule for rule in rules.items if _id_of(rule) not in ids], rules.place)
    if releases := table.get("releases"):
        kept = {version: _without_rules(each, ids) for version, each in releases.table.items()}
        table["releases"] = Setting(kept, releases.place)
    return Setting(table, settings.place)


def _id_of(rule: Setting) -> str:
    return str(rule.table["id"].value) if "id" in rule.table else ""
