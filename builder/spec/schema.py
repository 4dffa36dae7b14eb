"""JSON Schemas of the constraints files, for editors."""

import ast
import inspect
import json
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from builder.spec.fields import Table
from builder.spec.model import Document, ReleaseDocument
from builder.spec.rules import Rule

SCHEMAS: dict[str, type[Table]] = {"schema.json": Document, "releases/schema.json": ReleaseDocument}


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
