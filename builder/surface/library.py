"""Models of the builtins and library functions that declarations use. They are all that read code can call.

None of them touches a file, the network or the environment. Every variable counts as unset.
"""

import builtins
import json
import re
from collections.abc import Callable
from typing import Any

from builder.surface.values import (
    MISSING,
    UNION,
    UNKNOWN,
    Class,
    External,
    Field,
    Function,
    Hint,
    Instance,
    Opaque,
    Raised,
    external,
)

DATA = (str, bytes, int, float, bool, list, tuple, dict, set, frozenset)
_MAX_MATCHED = 16  # No pattern takes long on a text this short.


def _either(decisive: bool) -> Callable[[Any], Any]:
    def decide(values: Any) -> Any:
        if any(each is not UNKNOWN and bool(each) is decisive for each in values):
            return decisive
        return UNKNOWN if UNKNOWN in values else not decisive

    return decide


def type_of(value: Any) -> Any:
    if isinstance(value, Instance):
        return value.cls
    if isinstance(value, Class | External | type):
        return type
    if value is UNKNOWN:
        raise Opaque
    return type(value) if value is None or isinstance(value, DATA) else object


def _is_subclass(cls: Any, parents: Any) -> bool:
    line = cls.mro if isinstance(cls, Class) else cls.__mro__ if isinstance(cls, type) else [cls]
    parents = parents.args if isinstance(parents, Hint) else parents
    parents = parents if isinstance(parents, tuple) else (parents,)
    if any(each in line for each in parents):
        return True
    abstract = any(isinstance(each, External) and each.name.startswith("collections.") for each in parents)
    if abstract or UNKNOWN in (*line, *parents):
        raise Opaque
    return False


def _next(values: Any, *default: Any) -> Any:
    if not (values := [*values, *default]):
        raise Raised(StopIteration)
    return values[0]


def _dataclass(cls: Any = None, **_: Any) -> Any:
    if isinstance(cls, Class):
        cls.is_dataclass = True
    return cls or _dataclass


def _field(default: Any = MISSING, *, default_factory: Any = MISSING, **_: Any) -> Field:
    return Field(default, MISSING if default_factory is None else default_factory)


def _is_dataclass(value: Any) -> bool:
    cls = value if isinstance(value, Class) else type_of(value)
    return isinstance(cls, Class) and any(getattr(each, "is_dataclass", False) for each in cls.mro)


def _define_struct(name: str, fields: Any, *, namespace: dict[str, Any], **_: Any) -> Class:
    scope = next(each.scope for each in namespace.values() if isinstance(each, Function))
    cls = Class(name, [external("msgspec.Struct")], scope.reader.scope(scope, namespace))
    cls.fields = []
    for field, annotation, *default in fields:
        given = default[0] if default and isinstance(default[0], Field) else Field(*default)
        cls.fields.append(Field(given.default, given.default_factory, field, lambda known=annotation: known))  # type: ignore[misc]
    return cls


def copy(value: Any) -> Any:
    """Returns a copy of lists, sets and dictionaries at any depth. Stand-ins are shared."""
    if isinstance(value, dict):
        return {key: copy(each) for key, each in value.items()}
    return type(value)(map(copy, value)) if isinstance(value, list | set) else value


def _matcher(match: Callable[..., Any]) -> Callable[..., Any]:
    def short(pattern: str, *arguments: Any) -> Any:  # The text comes last.
        return match(pattern, *arguments) if len(arguments[-1]) <= _MAX_MATCHED else UNKNOWN

    return short


def _known(read: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda value, **_: UNKNOWN if value is UNKNOWN else read(value)


BUILTINS: dict[str, Any] = {
    **{each.__name__: each for each in (*DATA, type, object, len, sorted, min, max, abs, round, repr)},
    **{name: each for name, each in vars(builtins).items() if name.endswith(("Error", "Exception"))},
    "any": _either(True),
    "all": _either(False),
    "callable": _known(lambda value: isinstance(value, Class | External) or callable(value)),
    "next": _next,
    "iter": list,
    "zip": lambda *values, **_: list(zip(*values, strict=False)),
    "enumerate": lambda *values: list(enumerate(*values)),
    "reversed": lambda values: list(values)[::-1],
    "range": lambda *ends: list(range(*ends)) if len(range(*ends)) < 1000 else UNKNOWN,
    "issubclass": _is_subclass,
    "isinstance": lambda value, parents: _is_subclass(type_of(value), parents),
}
MODELS: dict[str, Any] = {
    **{f"typing.{each.__name__.title()}": each for each in (list, tuple, dict, set, type)},
    "typing.TYPE_CHECKING": False,
    "types.UnionType": UNION,
    "types.NoneType": type(None),
    "msgspec.NODEFAULT": MISSING,
    "sys.argv": ("",),
    "sys.version_info": (3, 12),
}
"""Names that stand for another value."""
CALLS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["dataclasses.dataclass", "pydantic.dataclasses.dataclass"], _dataclass),
    **dict.fromkeys(
        ["dataclasses.field", "pydantic.Field", "pydantic.fields.Field", "msgspec.field"], _field
    ),
    **dict.fromkeys(["os.getenv", "os.environ.get", "sys.modules.get"], lambda _, default=None: default),
    **{
        f"{module}.{function.__name__}": _matcher(function)
        for module in ("re", "regex")
        for function in (re.match, re.fullmatch, re.split, re.sub)
    },
    "dataclasses.is_dataclass": _is_dataclass,
    "msgspec.defstruct": _define_struct,
    "typing.cast": lambda _, value: value,
    "typing.get_origin": _known(lambda value: value.origin if isinstance(value, Hint) else None),
    "typing.get_args": _known(lambda value: value.args if isinstance(value, Hint) else ()),
    "typing.get_type_hints": _known(lambda cls: {each.name: each.annotation() for each in cls.fields}),
    "typing.is_typeddict": _known(
        lambda cls: isinstance(cls, Class) and cls.derives_from("typing.TypedDict")
    ),
    "decimal.Decimal": float,
    "copy.deepcopy": copy,
    **dict.fromkeys(["json.loads", "orjson.loads"], json.loads),
}
"""Functions, and methods under the name of their class."""
EMPTY = (external("os.environ"), external("sys.modules"))
