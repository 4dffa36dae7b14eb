"""`init --from`: read another tool's file, and write the project."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from packaging.pylock import PylockValidationError

from builder.adopt.constraints import constraints_for
from builder.adopt.locks import read_pylock, read_uv_lock
from builder.adopt.pyproject import read_pyproject
from builder.adopt.requirements import read_requirements
from builder.adopt.stack import ExistingStack
from builder.errors import BadInput
from builder.files import read_text, write_atomic
from builder.spec.document import parse_toml
from builder.spec.folder import packaged_constraints
from builder.spec.init import HEADER, OWN_FILE, new_constraints
from builder.spec.load import load_spec
from builder.spec.model import FORMAT

PINS_FILE = "pins.toml"
_KINDS = "a requirements.txt, pyproject.toml, uv.lock or pylock.toml"


@dataclass(frozen=True)
class Adopted:
    folder: Path
    choices: list[str]
    left_out: list[str]
    settled: bool
    """Whether it can be locked as it is."""


def adopt(source: Path, root: Path) -> Adopted:
    """Writes a project in `root` with the stack that `source` describes. It asks no index."""
    stack = _read(source)
    if not stack.requires:
        raise BadInput(
            f"{source} names no package to install", details=stack.left_out[:10], ways_out=[f"give {_KINDS}"]
        )
    new = constraints_for(stack, load_spec(packaged_constraints()), root, source.name)
    with new_constraints(root) as draft:
        write_atomic(draft / OWN_FILE, HEADER + _text(new.own))
        if new.pins:
            write_atomic(draft / PINS_FILE, HEADER + _text({"format": FORMAT, "rules": new.pins}))
        try:
            load_spec(draft)
        except BadInput as error:
            details = [error.message, *error.details]
            raise BadInput(f"{source} does not make a valid project", details=details) from None
    settled = all(each.optional for each in stack.unsettled)
    return Adopted(root / "constraints", new.choices, list(dict.fromkeys(stack.left_out)), settled)


def _read(path: Path) -> ExistingStack:
    name = path.name.lower()
    if not name.endswith((".toml", ".lock")) or name.startswith("requirements"):
        return read_requirements(path)
    data = parse_toml(read_text(path), str(path), FORMAT)
    if "lock-version" in data:
        reader = read_pylock
    elif "version" in data and "package" in data:
        reader = read_uv_lock
    elif "project" in data or "tool" in data:
        reader = read_pyproject
    else:
        raise BadInput(f"{path} is not {_KINDS}", ways_out=["export it as one, with the tool that wrote it"])
    try:
        return reader(data, path.resolve())
    except KeyError as error:
        raise BadInput(f"{path} is not valid: {error} is missing") from None
    except (PylockValidationError, ValueError, TypeError, AttributeError) as error:
        raise BadInput(f"{path} is not valid: {error}") from None


def _text(tables: dict[str, Any]) -> str:
    return tomlkit.dumps(_laid_out(tables))


def _laid_out(value: Any) -> Any:
    """Returns the value with each long list of texts set to one item a line."""
    if isinstance(value, dict):
        return {key: _laid_out(each) for key, each in value.items()}
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        array = tomlkit.array()
        array.extend(value)
        return array.multiline(len(str(value)) > 80)
    return [_laid_out(each) for each in value] if isinstance(value, list) else value
