"""The one judge of a server's flags. What a source declares is read once, and kept by the source's hash."""

import argparse
import json
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn

from builder.cache import key_of
from builder.errors import BadInput
from builder.inventory.subject import ImageOrFolder
from builder.spec.model import Spec
from builder.spec.support import RecipeSources
from builder.surface.argparse_model import Flags, Option, ParserReader, json_object
from builder.surface.kept import kept
from builder.surface.names import Names, is_test
from builder.surface.source import Source, from_installed

_CONVERTERS: dict[str, Any] = {"int": int, "float": float, "json": json.loads, "object": json_object}
_DECLARED = re.compile(rb"""(?:add_argument\(\s*|flag\w* ?= ?)["']--([\w-]+)""")
_UNIT = re.compile(r"(?<=\d)[kmgt]\b", re.I)
_SIZE = re.compile(r"\s*(-?\d+|\d+(\.\d+)?[A-Za-z]+)\s*")


class ServerParser:
    def __init__(self, name: str, flags: Flags, sources: RecipeSources) -> None:
        self.name, self.gaps, self._sources = name, flags.gaps, sources
        self.options = {each: option for option in flags.options for each in option.names if each[0] == "-"}
        self.positional = next((each.dest for each in flags.options if each.names[0][0] != "-"), None)
        """The name of the argument that stands without a flag, if there is one."""
        self.meanings, self.refusal = cache(self._meanings), cache(self._refusal)

    def _meanings(self, flag: str) -> list[str]:
        """Returns the flags that a name may mean. argparse also takes the start of exactly one flag."""
        name = self._plain(flag)
        if name in self.options:
            return [name]
        return sorted(each for each in self.options if each.startswith(name))

    def option(self, flag: str) -> Option | None:
        """Returns the option that a flag surely means."""
        meanings = self.meanings(flag)
        return self.options[meanings[0]] if len(meanings) == 1 else None

    def _refusal(self, flag: str, values: Sequence[str], *, attached: bool = False) -> str:
        """Returns the parser's error for a flag that has one meaning. It is empty if none is certain."""
        (name,) = self.meanings(flag)
        option = self.options[name]
        if self._sources.dotted_keys and "." in flag:
            values = ["{}"] if values else []
        elif self._plain(flag) in self._sources.joined_flags.values() and flag[1] != "-":
            values = [*filter(None, [flag[2:]]), *values]
        if option.refusal or option.nargs == "unknown":
            return option.refusal
        trial = _Trial(add_help=False)
        settings: dict[str, Any] = {"nargs": option.nargs, "type": lambda text: _checked(option, text)}
        trial.add_argument(name, dest="value", **({"action": "count"} if option.nargs == 0 else settings))
        try:
            trial.parse_args([f"{name}={values[0]}"] if attached and len(values) == 1 else [name, *values])
        except argparse.ArgumentError as error:
            return str(error)
        return ""

    def _plain(self, flag: str) -> str:
        """Returns a flag's name as the server hands it to argparse."""
        flag = self._sources.joined_flags.get(flag[:2], flag)
        flag = flag.partition(".")[0] if self._sources.dotted_keys else flag
        return flag.replace("_", "-") if self._sources.underscores and flag.startswith("--") else flag


class _Trial(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)


def _checked(option: Option, text: str) -> str:
    if text in option.words:
        return text
    try:
        value = _CONVERTERS.get(option.kind, str)(_UNIT.sub("", text) if option.units else text)
        if option.kind == "size" and not _SIZE.fullmatch(text.replace("_", "")):
            raise ValueError
    except (ValueError, RecursionError):
        kind = option.kind.replace("object", "JSON object")
        raise argparse.ArgumentTypeError(f"invalid {kind} value: {text!r}") from None
    spelled = (lambda each: each.lower().replace("-", "_")) if option.folds else str
    if option.choices and spelled(str(value)) not in map(spelled, option.choices):
        choices = ", ".join(option.choices)
        raise argparse.ArgumentTypeError(f"invalid choice: {text!r} (choose from {choices})")
    return text


def server_parser(source: Source, sources: RecipeSources) -> ServerParser:
    """Returns the parser that a source builds. No file of a shipped or cached source is read."""
    flags = kept(Flags, flags_key(source.key, sources), lambda: ParserReader(Names(source), sources).read())
    return ServerParser(source.name, flags, sources)


def launcher_flags(source: Source, module: str) -> frozenset[str]:
    """Returns the flags that a launcher such as Dynamo declares in `module` or in what that imports."""

    def read() -> frozenset[str]:
        files = {name: path for name, path in Names(source).modules.items() if path and not is_test(path)}
        own = [source.read(path) for name, path in files.items() if f"{name}.".startswith(f"{module}.")]
        imported = {each.decode() for text in own for each in re.findall(rb"from ([\w.]+) import", text)}
        texts = [*own, *(source.read(files[name]) for name in imported & files.keys())]
        names = (each.decode() for text in texts for each in _DECLARED.findall(text))
        return frozenset(f"--{no}{name}" for name in names for no in ("", "no-"))

    return kept(frozenset[str], key_of("launcher", source.key, module), read)


def installed_server(subject: ImageOrFolder, spec: Spec) -> Source:
    """Returns the stack's own files in an image or a folder."""
    if spec.stack.name not in subject.distributions:
        raise BadInput(f"{subject.name} shows no {spec.stack.name} to try a recipe against")
    return from_installed(subject, spec.stack.name, top_module(spec.support.recipe))


def top_module(sources: RecipeSources) -> str:
    return re.split("[.:]", sources.parser[0])[0]


def flags_key(source_key: str, sources: RecipeSources) -> str:
    return key_of(source_key, sources.parser, sources.parser_class, sources.parser_hooks, sources.resolvers)
