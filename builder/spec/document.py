"""Reading one TOML file into its model, with errors that give the file, the line and a suggestion."""

import difflib
import re
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from builder.address import quotable
from builder.errors import BadInput, refuse_newer_format
from builder.files import typing_slips
from builder.spec.fields import PATTERN_MEANINGS

_MAX_CHOICES = 25
_MARK = "~~gpubake-mark~~"

PACKAGED = "gpubake:"
"""How the name of a parent that ships with gpubake starts."""

Key = str | int
Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Place:
    """A value in a TOML file. Prints as file:line, which is worked out only then."""

    file: str
    text: str = field(repr=False)
    keys: tuple[Key, ...] = ()
    project: Path = Path()
    """The project that the file belongs to. Relative paths in the file start there."""

    def at(self, *keys: Key) -> "Place":
        return Place(self.file, self.text, (*self.keys, *keys), self.project)

    @property
    def packaged(self) -> bool:
        """Whether it is inherited from gpubake itself, and so may change with an upgrade."""
        return self.file.startswith(PACKAGED)

    @property
    def line(self) -> int:
        return _line(self.text, self.keys)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def _line(text: str, keys: tuple[Key, ...]) -> int:
    """tomlkit keeps layout but no offsets, so mark the value, write the file out and find the mark."""
    import tomlkit
    from tomlkit.items import AoT, Table

    document = tomlkit.parse(text)
    parent: Any = None
    node: Any = document
    for depth, key in enumerate(keys):
        try:
            parent, node = node, node[key]
        except (LookupError, TypeError):
            return _line(text, keys[:depth])
    if parent is None:
        return 1
    if isinstance(node, Table) and not node.is_super_table():
        node.comment(_MARK)
    elif isinstance(node, AoT):
        return _line(text, (*keys, 0))
    elif isinstance(node, dict) and node:
        return _line(text, (*keys, next(iter(node))))
    elif isinstance(parent, str):
        return _line(text, keys[:-1])
    else:
        parent[keys[-1]] = _MARK
    return document.as_string().partition(_MARK)[0].count("\n") + 1


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a hint that names the closest known word, or else lists them all."""
    choices = sorted(known)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {close[0]}?"
    if len(choices) > _MAX_CHOICES:
        return f"none of the {len(choices)} that there are comes close"
    return f"use one of: {', '.join(choices)}" if choices else "none is declared"


def parse_document(model: type[Model], text: str, file: str, newest_format: int) -> Model:
    return validate(model, parse_toml(text, file, newest_format), Place(file, text).at)


def parse_toml(text: str, file: str, newest_format: int) -> dict[str, Any]:
    try:
        data = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise _syntax_error(str(error), text, file) from None
    except RecursionError:
        raise BadInput(f"{file}: its values are nested too deeply") from None
    refuse_newer_format(file, data.get("format"), newest_format)
    return data


def validate(model: type[Model], data: dict[str, Any], locate: Callable[..., Place]) -> Model:
    """Returns the model. `locate` takes a value's keys, and returns its place for an error message."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A mistyped key also shows up as a missing one; the first is the cause.
        problem = min(
            error.errors(), key=lambda each: ("[key]" not in each["loc"], each["type"] != "extra_forbidden")
        )
        raise _invalid(problem, model, locate) from None


def _syntax_error(message: str, text: str, file: str) -> BadInput:
    lines = text.split("\n")
    position = re.search(r" \(at line (\d+), column \d+\)", message)
    number = int(position[1]) if position else len(lines)
    line = lines[number - 1].strip()
    bare = re.search(r"[=\[,]\s*(\d+\.\d+\.[\w.+]+)", re.sub(r'"[^"]*"', "", line))
    return BadInput(
        f"{file}:{number}: {message[: position.start()] if position else message}",
        details=quotable(line)[:200].splitlines()[:1],
        ways_out=[f'quote the version: "{bare[1]}"'] if bare else typing_slips(lines[number - 1]),
    )


def _invalid(problem: ErrorDetails, model: type[BaseModel], locate: Callable[..., Place]) -> BadInput:
    keys = tuple(key for key in problem["loc"] if key != "[key]")
    place = locate(*keys)
    path = ".".join(key for key in keys if isinstance(key, str))
    value = quotable(problem["input"]) if isinstance(problem["input"], str) else problem["input"]
    if problem["loc"][-1:] == ("[key]",) and str(value).isdigit():
        header = place.text.split("\n")[place.line - 1].strip()
        quoted = re.sub(r"\d[\d.]*", r'"\g<0>"', header, count=1)
        return BadInput(
            f"{place}: a dot in a key starts a new table", ways_out=[f"quote the version: {quoted}"]
        )
    if problem["type"] == "extra_forbidden":
        hint = suggest(str(keys[-1]), _known_keys(model, keys[:-1]))
        return BadInput(f"{place}: unknown key {path}; {hint}")
    if problem["type"] == "missing":
        return BadInput(f"{place}: {path} is missing")
    if problem["type"] == "string_type" and isinstance(value, int | float):
        numbers = re.findall(r"\d+(?:\.\d+)?", place.text.split("\n")[place.line - 1])
        written = next((each for each in numbers if float(each) == value), str(value))
        return BadInput(
            f"{place}: {path} is a number, and TOML cannot tell 13.10 from 13.1",
            ways_out=[f'quote it: "{written}"'],
        )
    if meaning := PATTERN_MEANINGS.get(problem.get("ctx", {}).get("pattern", "")):
        return BadInput(f"{place}: {path}: {value!r} is not {meaning}")
    shown = f" (found {value!r})" if isinstance(value, str) and problem["type"] != "value_error" else ""
    return BadInput(f"{place}: {path}: {problem['msg'].removeprefix('Value error, ')}{shown}")


def _known_keys(model: type[BaseModel], keys: tuple[Key, ...]) -> list[str]:
    for key in keys:
        field = next((f for f in model.model_fields.values() if f.alias == key), None)
        model = (_model_in(field.annotation) if field else None) or model
    return [field.alias or name for name, field in model.model_fields.items()]


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
