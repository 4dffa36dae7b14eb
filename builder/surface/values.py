"""The values of code that is read and not run: plain data, stand-ins for everything else, and UNKNOWN."""

import ast
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from builder.surface.evaluate import Scope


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
                doc = getattr(after.value, "value", "") if isinstance(after, ast.Expr) else ""
                annotation = cache(
                    lambda node=node: self.scope.reader.annotation(node.annotation, self.scope)
                )
                doc = doc if isinstance(doc, str) else ""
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
