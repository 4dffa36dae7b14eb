"""Writing a constraints folder: a new project, a copy that stands alone, and JSON Schemas for editors."""

import ast
import inspect
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from builder.errors import BadInput
from builder.files import read_text, write_atomic
from builder.spec.fields import Table
from builder.spec.load import load_spec, packaged_constraints, stacks_in, toml_files
from builder.spec.model import FORMAT, Document, ReleaseDocument, Spec
from builder.spec.rules import Rule

OWN_FILE = "own.toml"
HEADER = "#:schema ./schema.json\n"
SCHEMAS: dict[str, type[Table]] = {"schema.json": Document, "releases/schema.json": ReleaseDocument}

_SHORT = """\
# This project is what differs from its parent: lists add to the inherited ones, and scalars replace them.
format = 1
extends = "gpubake:{name}"

[stack]
release = "{release}"  # Stated here, so that a new gpubake does not change it.
# requires = ["accelerate"]

# [image]
# packages = ["jq"]

# [remove]
# features = ["nixl"]
"""


def init_project(root: Path, stack: str | None = None, *, full: bool = False) -> Path:
    """Writes a project that extends a packaged stack, or is a full copy. Returns its constraints folder."""
    with new_constraints(root) as draft:
        if full:
            copy = shutil.copyfile  # An installed package's files may be read-only.
            shutil.copytree(packaged_constraints(), draft, copy_function=copy)
        else:
            parent = load_spec(packaged_constraints(), stack).stack
            write_atomic(draft / OWN_FILE, HEADER + _SHORT.format(name=parent.name, release=parent.release))
    return root / "constraints"


@contextmanager
def new_constraints(root: Path) -> Iterator[Path]:
    """Yields a path to make a folder at. It becomes the project's constraints/ whole, or not at all."""
    folder = root / "constraints"
    if folder.exists():
        raise BadInput(f"{folder} exists already", ways_out=["name another folder", "move that one away"])
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root, prefix=".gpubake-") as scratch:
        draft = Path(scratch, folder.name)
        yield draft
        write_schemas(draft)
        draft.rename(folder)
    if not (root / ".gitignore").exists():
        write_atomic(root / ".gitignore", "/build/\n")


def write_schemas(folder: Path) -> None:
    if not folder.is_dir():
        raise BadInput(
            f"{folder.parent} has no constraints/", ways_out=["run `gpubake init` without --schema"]
        )
    for path, text in schema_files().items():
        write_atomic(folder / path, text)


def standalone_files(spec: Spec) -> dict[str, str]:
    """Returns each file's text by its path under constraints/. What is inherited is written out."""
    import tomlkit  # Slow to import.

    if not spec.parents and not stacks_in(spec.folder):
        paths = [*toml_files(spec.folder), *toml_files(spec.folder / "releases")]
        return {path.relative_to(spec.folder).as_posix(): read_text(path) for path in paths}
    inheriting = ("extends", "default-stack")
    tables = {key: each for key, each in spec.settings.data.items() if key not in inheriting}
    files = {f"releases/{version}.toml": release for version, release in tables.pop("releases").items()}
    files["constraints.toml"] = tables
    for each in files.values():
        each["rules"] = [rule for rule in each.get("rules", ()) if _can_apply(spec, rule)]
    return {name: tomlkit.dumps({"format": FORMAT} | each) for name, each in files.items()}


def _can_apply(spec: Spec, written: dict[str, Any]) -> bool:
    """Returns False for an inherited rule about a feature or GPU that the project has removed."""
    (when,) = (rule.when for rule in spec.rules if rule.id == written["id"])
    return when.feature in (None, *spec.features) and set(when.gpu) <= spec.gpus.keys()


class _ForToml(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        """A list of one may be written without its brackets."""
        inner = super().function_before_schema(schema)
        return {"anyOf": [inner["items"], inner]} if "items" in inner else inner

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        """TOML has no null: a key is left out instead."""
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> dict[str, Any]:
        found = super().default_schema(schema)
        if not isinstance(found.get("default"), str | int):
            found.pop("default", None)
        return found

    def model_schema(self, schema: Any) -> dict[str, Any]:
        """Describes each key. pydantic can, but would then parse the models' source at every start."""
        found, model = super().model_schema(schema), schema["cls"]
        if model.__module__ != Rule.__module__:
            found.pop("required", None)  # A parent may give those keys. It never completes a rule.
        for name, text in _docstrings(model):
            found["properties"][model.model_fields[name].alias]["description"] = text
        return found

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@cache
def _definition(model: type) -> ast.stmt:
    return ast.parse(inspect.getsource(model)).body[0]


def _docstrings(model: type[Table]) -> Iterator[tuple[str, str]]:
    for each in (each for each in model.__mro__ if issubclass(each, Table)):
        for statements in pairwise(ast.iter_child_nodes(_definition(each))):
            match statements:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    yield name, inspect.cleandoc(text)


def schema_files() -> dict[str, str]:
    """Each schema's text, by its path under constraints/."""
    return {
        path: json.dumps(model.model_json_schema(schema_generator=_ForToml), indent=2) + "\n"
        for path, model in SCHEMAS.items()
    }
