"""TOML values that remember where they were written, and how a project's are laid over its parent's."""

import logging
from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from packaging.utils import canonicalize_name
from pydantic import BaseModel

from builder.errors import BadInput
from builder.spec.document import Key, Place, suggest
from builder.spec.environment import parse_requirement

log = logging.getLogger(__name__)

# A command line is one value, though it is written as a list.
_COMMAND_LINES = ("command", "arguments", "entrypoint", "cmd")


class Setting(NamedTuple):
    value: Any
    """A dict of settings, a list of settings, or a scalar."""
    place: Place

    @classmethod
    def of(cls, data: Any, place: Place) -> "Setting":
        if isinstance(data, dict):
            return cls({key: cls.of(value, place.at(key)) for key, value in data.items()}, place)
        if isinstance(data, list):
            return cls([cls.of(value, place.at(number)) for number, value in enumerate(data)], place)
        return cls(data, place)

    @property
    def data(self) -> Any:
        """The value as plain dicts, lists and scalars."""
        if isinstance(self.value, dict):
            return {key: each.data for key, each in self.value.items()}
        return [each.data for each in self.value] if isinstance(self.value, list) else self.value

    @property
    def table(self) -> dict[str, "Setting"]:
        """The entries of a table. Any other value has none."""
        return self.value if isinstance(self.value, dict) else {}

    @property
    def items(self) -> list["Setting"]:
        """The items of a list. Any other value is a list of one."""
        return self.value if isinstance(self.value, list) else [self]

    def locate(self, *keys: Key) -> Place:
        """Returns the place of the value under these keys, or of the nearest one above it."""
        if keys and isinstance(keys[0], int) and isinstance(self.value, list) and keys[0] < len(self.value):
            return self.items[keys[0]].locate(*keys[1:])
        if keys and keys[0] in self.table:
            return self.table[str(keys[0])].locate(*keys[1:])
        return self.locate(*keys[1:]) if keys[:1] == (0,) else self.place

    def leaves(self, path: str = "") -> Iterator[tuple[str, "Setting"]]:
        """Yields each scalar with its dotted path. A list's items share the list's path."""
        if isinstance(self.value, dict):
            for key, each in self.value.items():
                yield from each.leaves(f"{path}.{key}" if path else key)
        elif isinstance(self.value, list):
            for each in self.value:
                yield from each.leaves(path)
        else:
            yield path, self


def merge(inherited: Setting, own: Setting, kind: Any) -> Setting:
    """Returns `own` laid over `inherited`: tables merge, lists add, and scalars replace.

    `kind` is the type that the value will be validated as. It tells a list of one from a scalar.
    """
    kind = _bare(kind)
    if get_origin(kind) is tuple:
        return Setting(_added(inherited.items, own.items, get_args(kind)[0]), own.place)
    is_model = isinstance(kind, type) and issubclass(kind, BaseModel)
    both_tables = isinstance(inherited.value, dict) and isinstance(own.value, dict)
    if not (both_tables and (is_model or get_origin(kind) is dict)):
        return own
    fields = kind.model_fields if is_model else {}
    aliases = {name: field.alias for name, field in fields.items()}
    kinds = {field.alias: field.annotation for field in fields.values() if field.alias not in _COMMAND_LINES}
    merged = {aliases.get(key, key): each for key, each in inherited.table.items()}
    for written, each in own.table.items():
        key = aliases.get(written, written)
        inner = kinds.get(key) if is_model else get_args(kind)[1]
        if key in merged:
            merged[key] = merge(merged[key], each, inner)
        else:
            entries = list(merged.items())
            entries.insert(_position(list(merged), each, inner), (key, each))
            merged = dict(entries)
    return Setting(merged, own.place)


def _added(inherited: list[Setting], own: list[Setting], kind: Any) -> list[Setting]:
    """Returns both lists as one. Tables of a model that has `merged_by` merge if they agree in that key."""
    key = getattr(kind, "merged_by", None)
    if key is None:
        present = [each.value for each in inherited if isinstance(each.value, str | int)]
        return [*inherited, *(each for each in own if each.value not in present)]
    items = list(inherited)
    for each in own:
        names = [_value(item, key) for item in items]
        if (name := _value(each, key)) in names and any(_value(item, key) == name for item in inherited):
            items[names.index(name)] = merge(items[names.index(name)], each, kind)
        else:
            items.insert(_position(names, each, kind), each)
    return items


def _position(names: list[Any], entry: Setting, kind: Any) -> int:
    """Returns where a new entry goes: in front of the one that its `before` names, or else last."""
    before = _value(entry, "before") if "before" in getattr(kind, "model_fields", ()) else None
    return names.index(before) if before and before in names else len(names)


def _value(table: Setting, key: str) -> Any:
    return table.table[key].value if key in table.table else None


def _bare(kind: Any) -> Any:
    """Returns a type without its annotations, and without `| None`."""
    if get_origin(kind) in (Annotated, Union, UnionType):
        return _bare(get_args(kind)[0])
    return kind


def remove(inherited: Setting, unwanted: Setting, path: str = "remove") -> Setting:
    """Returns `inherited` less what a [remove] table names.

    A name that matches nothing is only a warning, since a later gpubake may have dropped that item itself.
    """
    if isinstance(unwanted.value, dict):
        kept = dict(inherited.table)
        for key, each in unwanted.table.items():
            if key not in kept:
                _warn_absent(each.place, path, key, list(kept))
            elif each.value is True:
                del kept[key]
            else:
                kept[key] = remove(kept[key], each, f"{path}.{key}")
        return Setting(kept, inherited.place) if isinstance(inherited.value, dict) else inherited
    known = list(inherited.table) or [name for each in inherited.items for name in _names(each)]
    names = set()
    for each in unwanted.items:
        if type(each.value) not in (str, int):
            raise BadInput(f"{each.place}: {path} must be true, a name or a list of names")
        names.add(str(each.value))
        if str(each.value) not in known:
            _warn_absent(each.place, path, str(each.value), known)
    if isinstance(inherited.value, dict):
        return Setting({k: v for k, v in inherited.table.items() if k not in names}, inherited.place)
    if not isinstance(inherited.value, list) and names.isdisjoint(known):
        return inherited
    return Setting([each for each in inherited.items if names.isdisjoint(_names(each))], inherited.place)


def _names(item: Setting) -> list[str]:
    """Returns the names that select a list's item: a table's id or name, or a text and its package."""
    if isinstance(item.value, dict):
        return [str(item.table[key].value) for key in ("id", "name", "package") if key in item.table][:1]
    requirement = parse_requirement(str(item.value).replace("{release}", "0"))
    return [str(item.value), *([canonicalize_name(requirement.name)] if requirement else [])]


def _warn_absent(place: Place, path: str, name: str, known: list[str]) -> None:
    log.warning("%s: %s names %s, which is not inherited; %s", place, path, name, suggest(name, set(known)))
