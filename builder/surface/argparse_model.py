"""A model of argparse, which records the flags that a server's code would declare."""

import argparse
import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel

from builder.inventory.builds import matches_any
from builder.spec.support import RecipeSources
from builder.surface import values as model
from builder.surface.evaluate import FAILURES, Evaluator, Scope, TooLong
from builder.surface.names import Names
from builder.surface.values import UNKNOWN, Class, External, Field, Instance, Opaque, Raised, external

_CONTAINERS = ("argparse.ArgumentParser", "argparse._ArgumentGroup")
_SWITCHES = ("store_true", "store_false", "store_const", "append_const", "count", "help", "version")
_BOOLEAN, _ADAPTER = external("argparse.BooleanOptionalAction"), external("pydantic.TypeAdapter")
_SPECIAL_WORDS = ("", "None", "none", "null", "auto")
_REFUSED = object()


class Option(BaseModel, frozen=True):
    """One call of `add_argument`."""

    names: tuple[str, ...]
    """All its spellings, with the negative ones. A positional argument has its name alone."""
    dest: str = ""
    nargs: int | Literal["?", "*", "+", "unknown"] | None = None
    kind: Literal["text", "int", "float", "size", "json", "object", "unknown"] = "text"
    """What its converter takes. A size is a number that may have a unit, and an object is a JSON object."""
    words: tuple[str, ...] = ()
    """Words such as None or auto, which it takes in spite of its kind and choices."""
    choices: tuple[str, ...] = ()
    units: bool = False
    """Whether a number in its JSON object may have a unit, as in 80m."""
    folds: bool = False
    """Whether a choice may be written in any case, and with dashes for underscores."""
    default: Any = None
    computed: bool = False
    """Whether the default is an object, or a value that the source does not show."""
    keys: dict[str, tuple[Any, bool]] = {}
    """Where the default is a record: each field's default, and whether that is computed."""
    fallback: Any = None
    """The value that the server takes where the flag is left at a default of None."""
    resolved: bool = False
    """Whether the server tests for a default of None, and so may work out a value of its own."""
    help: str = ""
    deprecation: str = ""
    refusal: str = ""
    """The error with which it stops the server, whatever its value."""


class Flags(BaseModel, frozen=True):
    options: tuple[Option, ...]
    gaps: tuple[str, ...] = ()
    """The places where the code may declare more flags in a way that could not be followed."""


class ParserReader:
    def __init__(self, names: Names, sources: RecipeSources) -> None:
        self._sources = sources
        self._actions: list[tuple[tuple[str, ...], Instance, Any]] = []
        self._registered: dict[Any, Any] = {}
        self._gaps: dict[str, None] = {}
        self._fields_by_name: dict[str, Field] = {}
        paths = (path for path in names.source.paths if matches_any(path, sources.resolvers))
        tests = (re.findall(rb"\.(\w+) is (?:not )?None", names.source.read(path)) for path in paths)
        self._tested = {name.decode() for each in tests for name in each}
        self._warnings: list[str] = []
        methods: dict[str, Callable[..., Any]] = {
            "__init__": lambda parser, *_, **__: parser.attributes.update(_action_groups=[]),
            "add_argument": self._add_argument,
            "add_argument_group": lambda parser, *_, **__: parser,
            "add_mutually_exclusive_group": lambda parser, *_, **__: parser,
            "register": lambda _parser, _kind, name, value: self._registered.update({name: value}),
            "set_defaults": self._set_defaults,
            "error": _stop,
        }
        models: dict[str, Callable[..., Any]] = {
            **{f"{cls}.{name}": method for cls in _CONTAINERS for name, method in methods.items()},
            "argparse.Action.__init__": _init_action,
            "argparse.BooleanOptionalAction.__init__": _init_boolean,
            **dict.fromkeys(["dataclasses.fields", "msgspec.structs.fields"], self._fields),
            _ADAPTER.name: lambda c: Instance(_ADAPTER) if isinstance(c, Class) and c.fields else UNKNOWN,
            "pydantic.TypeAdapter.validate_json": lambda _, text: json_object(text),
            "logging.getLogger": lambda *_: Instance(external("logging.Logger")),
            "logging.Logger.warning": lambda _, text, *__: self._warnings.append(text),
        }
        self._code = Evaluator(names, models)

    def read(self) -> Flags:
        """Follows the function that declares the flags. Whatever cannot be followed is a gap."""
        code, sources = self._code, self._sources
        options: list[Option] = []
        try:
            declare = next((f for f in map(code.value, sources.parser) if f is not UNKNOWN), None)
            if declare is None:
                return Flags(options=(), gaps=(f"there is no {' or '.join(sources.parser)}",))
            kinds = [each for each in map(code.value, sources.parser_class) if isinstance(each, Class)]
            parser = code.call(kinds[0]) if kinds else Instance(external(_CONTAINERS[0]))
            code.on_skip = self._skipped
            code.call(declare, parser)
            code.on_skip = lambda _node, _scope: None
            options += (self._option(*each, parser) for each in self._actions)
        except (Raised, TooLong, *FAILURES):
            self._gaps[f"{sources.parser[0]} cannot be followed to its end"] = None
            options = [Option(names=each[0], nargs="unknown", kind="unknown") for each in self._actions]
        return Flags(options=tuple(options), gaps=tuple(self._gaps))

    def _skipped(self, node: ast.AST, scope: Scope) -> None:
        for call in (each for each in ast.walk(node) if isinstance(each, ast.Call)):
            function = ast.unparse(call.func)
            given = [*call.args, *(each.value for each in call.keywords)]
            names = [each.id for each in given if isinstance(each, ast.Name) and each.id != "self"]
            declares = function.endswith(".add_argument") or any(_is_parser(scope, name) for name in names)
            if declares and not matches_any(function, self._sources.parser_hooks):
                self._gaps[f"{self._code.names.modules[scope.module]}:{call.lineno}"] = None

    def _fields(self, cls: Any) -> list[Any]:
        """Keeps each field, for its fallback and its docstring. That is the help of a flag that has none."""
        for field in cls.fields:
            self._fields_by_name.setdefault(field.name, field)
        return list(cls.fields)

    def _add_argument(self, _: Instance, /, *names: Any, action: Any = None, **settings: Any) -> Instance:
        if not all(isinstance(each, str) for each in names):
            raise Opaque
        name = next((each for each in names if each.startswith("--")), names[0])
        settings.setdefault("dest", name.lstrip("-").replace("-", "_"))
        action = UNKNOWN if "**" in settings else self._registered.get(action, action)
        if isinstance(action, Class):
            made: Instance = self._code.call(action, option_strings=list(names), **settings)
        else:
            made = Instance(external("argparse.Action"))
            if isinstance(action, str) and action in _SWITCHES:
                default = {"store_true": False, "store_false": True}.get(action)
                settings = {"default": default, "nargs": 0} | settings
            elif action is UNKNOWN or (isinstance(action, External) and action is not _BOOLEAN):
                settings |= dict.fromkeys(["nargs", "type", "default"], UNKNOWN)
            (_init_boolean if action is _BOOLEAN else _init_action)(made, list(names), **settings)
        spellings = made.attributes.get("option_strings")
        if not (isinstance(spellings, list) and model.is_plain(spellings)) or action is UNKNOWN:
            self._gaps[f"{name} may have other spellings"] = None
            spellings = list(names)
        self._actions.append((tuple(spellings), made, settings.get("deprecated")))
        return made

    def _set_defaults(self, _parser: Instance, /, **defaults: Any) -> None:
        for _, action, _ in self._actions:
            if (dest := action.attributes.get("dest")) in defaults:
                action.attributes["default"] = defaults[dest]

    def _option(self, names: tuple[str, ...], action: Instance, deprecated: Any, parser: Instance) -> Option:
        given = action.attributes
        dest, nargs, default = _text(given.get("dest")), given.get("nargs", UNKNOWN), given.get("default")
        field = self._fields_by_name.get(dest, Field())
        help_text = _text(given.get("help")) or _text(field.doc)
        notes = (each for each in getattr(field.annotation(), "args", ()) if isinstance(each, Instance))
        refusal, said = self._trigger(action, names[0], parser)
        if not said and (deprecated is True or re.match(r"(?i)\W*deprecated", help_text)):
            said = help_text or "Deprecated."
        record = default.cls if isinstance(default, Instance) and isinstance(default.cls, Class) else None
        keys = {each.name: self._default_of(default, each.name) for each in record.fields} if record else {}
        default, computed = model.as_data(None if default is external("argparse.SUPPRESS") else default)
        values = self._values(given.get("type"), given.get("choices"))
        if isinstance(action.cls, Class) and nargs != 0 and values == {"kind": "text"}:
            values = {"kind": "unknown"}  # The action itself may look at the text.
        return Option(
            names=names,
            dest=dest,
            nargs=nargs if isinstance(nargs, int) or nargs in (None, "?", "*", "+") else "unknown",
            default=default,
            computed=computed,
            keys=keys,
            fallback=next((model.as_data(each.attributes.get("fallback"))[0] for each in notes), None),
            resolved=default is None and dest in self._tested,
            help=help_text,
            deprecation=said,
            refusal=refusal,
            **values,
        )

    def _default_of(self, record: Any, name: str) -> tuple[Any, bool]:
        with suppress(Raised, *FAILURES):
            return model.as_data(self._code.attribute(record, name))
        return None, True

    def _trigger(self, action: Instance, name: str, parser: Instance) -> tuple[str, str]:
        """Returns the error that an action of the server's own always raises, and its deprecation warning."""
        self._warnings.clear()
        try:
            with suppress(*FAILURES):
                self._code.call(self._code.attribute(action, "__call__"), parser, UNKNOWN, UNKNOWN, name)
        except Raised as error:
            return _text(error.message) or _text(action.attributes.get("help")) or "It is refused.", ""
        return "", next((text for text in map(_text, self._warnings) if "deprecated" in text.lower()), "")

    def _values(self, converter: Any, choices: Any) -> dict[str, Any]:
        """Returns the `kind`, `words`, `choices` and `folds` that sample values show a converter to have."""

        def convert(text: str) -> Any:
            try:
                return text if converter is None else self._code.call(converter, text)
            except Raised:
                return _REFUSED
            except FAILURES:
                return UNKNOWN

        def takes(text: str) -> bool | None:
            result = convert(text)
            return None if result is UNKNOWN else result is not _REFUSED

        profile = tuple(map(takes, ("word", "7", "0.5", "1k", '{"a": 1}')))
        kind = {
            (True, True, True, True, True): "text",
            (False, True, False, False, False): "int",
            (False, True, True, False, False): "float",
            (False, True, False, True, False): "size",
            (False, True, True, False, True): "json",
            (False, False, False, False, True): "object",
        }.get(profile, "unknown")  # type: ignore[arg-type]
        if isinstance(choices, Class):
            choices = [each.attributes["value"] for each in choices.members.values()]
        listed = list(choices) if isinstance(choices, list | tuple | set | frozenset | dict) else [choices]
        folded = convert("A-b") if kind == "text" else "A-b"
        if choices is not None and not (model.is_plain(listed) and folded in ("A-b", "a-b", "a_b")):
            kind = "unknown"
        if kind == "unknown" or (kind == "text" and choices is None):
            return {"kind": kind}
        names = [str(each) for each in listed if each is not None]
        words = [word for word in _SPECIAL_WORDS if takes(word) and word not in names]
        return {
            "kind": kind,
            "words": [word for word in words if choices is None or convert(word) in listed],
            "choices": sorted(names) if isinstance(choices, set | frozenset) else names,
            "folds": folded != "A-b",
            "units": kind == "object" and takes('{"a": 1k}') is not False,
        }


def _init_action(
    action: Instance, option_strings: Any, dest: Any = None, nargs: Any = None, **more: Any
) -> None:
    action.attributes |= {"option_strings": option_strings, "dest": dest, "nargs": nargs, **more}


def _init_boolean(action: Instance, option_strings: Any, dest: Any = None, **more: Any) -> None:
    names = argparse.BooleanOptionalAction(option_strings, "").option_strings
    _init_action(action, list(names), dest, **{**more, "nargs": 0})


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError
    return value


def _stop(_parser: Instance, message: Any) -> None:
    raise Raised(SystemExit, message)


def _is_parser(scope: Scope, variable: str) -> bool:
    cls = value.cls if isinstance(value := scope.values.get(variable), Instance) else None
    return any(external(name) in getattr(cls, "mro", [cls]) for name in _CONTAINERS)


def _text(value: Any) -> str:
    """Returns a string on one line, without colours. Any other value gives no text."""
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", value).split()) if isinstance(value, str) else ""
