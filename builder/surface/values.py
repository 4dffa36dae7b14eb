"""The values of code that is read and not run: plain data, stand-ins for everything else, and UNKNOWN.

The models of builtins and library functions at the end are all that such code can call. None of them touches
a file, the network or the environment. Every variable counts as unset.
"""

import ast
import builtins
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from builder.surface.evaluate import Scope

DATA = (str, bytes, int, float, bool, list, tuple, dict, set, frozenset)
_MAX_MATCHED = 16  # No pattern takes long on a text this short.


class Opaque(Exception):
    """The source does not show the value of an expression."""


class Raised(Exception):
    """The code that is being read would raise an exception of this kind."""

    def __init__(self, kind: type[BaseException], message: object = "") -> None:
        self.kind, self.message = kind, message


class StandIn:
    """A value whose text is unknown, so that no string is ever built from it."""

    def __repr__(self) -> NoReturn:
        raise Opaque


class _Unknown(StandIn):
    def __bool__(self) -> NoReturn:
        raise Opaque


UNKNOWN: Any = _Unknown()


class External(StandIn):
    """A dotted name from outside the package. `external` returns the one object for each name."""

    def __init__(self, name: str) -> None:
        self.name = name


external = cache(External)
MISSING, UNION = external("dataclasses.MISSING"), external("typing.Union")
LITERAL, ANNOTATED = external("typing.Literal"), external("typing.Annotated")


@dataclass(frozen=True, repr=False)
class Hint(StandIn):
    """A subscripted type, such as list[int]."""

    origin: Any
    args: tuple[Any, ...]


def hint(origin: Any, args: tuple[Any, ...]) -> Any:
    """Returns `origin[args]`, flattened as the typing module does it."""
    if origin is external("typing.Optional"):
        origin, args = UNION, (*args, None)
    if origin is external("pydantic.SkipValidation"):
        origin = ANNOTATED
    flat: list[Any] = []
    for each in args:
        if isinstance(each, Hint) and each.origin is origin and origin in (UNION, LITERAL, ANNOTATED):
            flat += each.args
        else:
            flat.append(type(None) if each is None and origin is UNION else each)
    flat = [tuple(each) if isinstance(each, list) else each for each in flat]
    flat = list(dict.fromkeys(flat)) if origin in (UNION, LITERAL) else flat
    return flat[0] if origin is UNION and len(flat) == 1 else Hint(origin, tuple(flat))


@dataclass(eq=False, repr=False)
class Function(StandIn):
    node: ast.FunctionDef | ast.Lambda
    scope: "Scope"
    defaults: dict[str, Any]

    @cached_property
    def decorators(self) -> set[str]:
        return {ast.unparse(each).rpartition(".")[2] for each in getattr(self.node, "decorator_list", ())}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.scope.reader.enter(self, args, kwargs)


@dataclass(eq=False, repr=False)
class Instance(StandIn):
    cls: "Class | External"
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Super(StandIn):
    after: "Class"
    of: "Instance | Class"


@dataclass(eq=False, repr=False)
class Field(StandIn):
    """A field of a dataclass, a pydantic dataclass or a msgspec Struct."""

    default: Any = MISSING
    default_factory: Any = MISSING
    name: str = ""
    annotation: Callable[[], Any] = lambda: UNKNOWN
    doc: str = ""


@dataclass(eq=False, repr=False)
class Class(StandIn):
    name: str
    bases: list[Any]
    scope: "Scope"
    is_dataclass: bool = False

    @cached_property
    def mro(self) -> list[Any]:
        lines = [each for base in self.bases for each in (base.mro if isinstance(base, Class) else [base])]
        return [self, *reversed(dict.fromkeys(reversed(lines)))]

    def derives_from(self, prefix: str) -> bool:
        return any(isinstance(each, External) and each.name.startswith(prefix) for each in self.mro)

    @cached_property
    def fields(self) -> list[Field]:
        found = {each.name: each for cls in self.mro[::-1] if isinstance(cls, Class) for each in cls._own()}
        return list(found.values())

    def _own(self) -> Iterator[Field]:
        for node, after in zip(self.scope.body, [*self.scope.body[1:], None], strict=False):
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                if any(word in ast.unparse(node.annotation)[:24] for word in ("ClassVar", "InitVar")):
                    continue
                value = self.scope.own(node.target.id)
                given = value if isinstance(value, Field) else Field(value)
                text = getattr(after.value, "value", "") if isinstance(after, ast.Expr) else ""
                annotation = cache(partial(self.scope.reader.annotation, node.annotation, self.scope))
                doc = text if isinstance(text, str) else ""
                yield Field(given.default, given.default_factory, node.target.id, annotation, doc)

    @cached_property
    def members(self) -> dict[str, Instance]:
        """The members of an enumeration, by name."""
        names = (node.targets[0] for node in self.scope.body if isinstance(node, ast.Assign))
        return {
            each.id: Instance(self, {"name": each.id, "value": self.scope.own(each.id)})
            for each in names
            if isinstance(each, ast.Name) and each.id[0] != "_" and self.derives_from("enum.")
        }

    def __iter__(self) -> Iterator[Instance]:
        if not self.members:
            raise Opaque
        return iter(self.members.values())


def is_plain(value: Any) -> bool:
    """Returns whether a value is data that JSON can hold."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(each) for key, each in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, str | int | float)


def as_data(value: Any) -> tuple[Any, bool]:
    """Returns a default as JSON holds it, and whether it is computed instead: an object, or unknown."""
    if isinstance(value, Instance) and getattr(value.cls, "members", None):
        value = value.attributes["value"]
    if isinstance(value, set | frozenset) and is_plain(list(value)):
        value = sorted(value, key=str)
    return (json.loads(json.dumps(value), parse_constant=str), False) if is_plain(value) else (None, True)


def _either(decisive: bool, values: Any) -> Any:
    if any(each is not UNKNOWN and bool(each) is decisive for each in values):
        return decisive
    return UNKNOWN if UNKNOWN in values else not decisive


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
    for key, annotation, *default in fields:
        given = default[0] if default and isinstance(default[0], Field) else Field(*default)
        cls.fields.append(Field(given.default, given.default_factory, key, lambda known=annotation: known))  # type: ignore[misc]
    return cls


def _copy(value: Any) -> Any:
    """Returns a copy of lists, sets and dictionaries at any depth. Stand-ins are shared."""
    if isinstance(value, dict):
        return {key: _copy(each) for key, each in value.items()}
    return type(value)(map(_copy, value)) if isinstance(value, list | set) else value


def _matcher(match: Callable[..., Any]) -> Callable[..., Any]:
    """The text comes last in each of `re`'s functions."""
    return lambda pattern, *rest: match(pattern, *rest) if len(rest[-1]) <= _MAX_MATCHED else UNKNOWN


def _known(read: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda value, **_: UNKNOWN if value is UNKNOWN else read(value)


BUILTINS: dict[str, Any] = {
    **{each.__name__: each for each in (*DATA, type, object, len, sorted, min, max, abs, round, repr)},
    **{name: each for name, each in vars(builtins).items() if name.endswith(("Error", "Exception"))},
    "any": partial(_either, True),
    "all": partial(_either, False),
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
    **dict.fromkeys(["dataclasses.field", "msgspec.field"], _field),
    **dict.fromkeys(["pydantic.Field", "pydantic.fields.Field"], _field),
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
    "typing.is_typeddict": _known(lambda c: isinstance(c, Class) and c.derives_from("typing.TypedDict")),
    "decimal.Decimal": float,
    "copy.deepcopy": _copy,
    **dict.fromkeys(["json.loads", "orjson.loads"], json.loads),
}
"""Functions, and methods under the name of their class."""
EMPTY = (external("os.environ"), external("sys.modules"))
