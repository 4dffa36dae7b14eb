"""JSON Schemas of the constraints files, for editors."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from builder.spec.fields import Table
from builder.spec.model import Document, ReleaseDocument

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
        return {
            key: value for key, value in found.items() if key != "default" or isinstance(value, str | int)
        }

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_files() -> dict[str, str]:
    """Each schema's text, by its path under constraints/."""
    return {
        path: json.dumps(model.model_json_schema(schema_generator=_ForToml), indent=2) + "\n"
        for path, model in SCHEMAS.items()
    }
