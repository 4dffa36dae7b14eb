"""The names that code imports from a package, and which of them a version of that package lacks."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from builder.cache import key_of
from builder.surface.evaluate import FAILURES, Evaluator, TooLong
from builder.surface.kept import kept
from builder.surface.names import Names, is_test, parse
from builder.surface.source import Source
from builder.surface.values import Raised

_CATCHES = re.compile(r"\b(ImportError|Exception|BaseException)\b")
_TESTS = re.compile(r"(?i)version|hasattr|find_spec|suppress\(")


@dataclass(frozen=True)
class Import:
    module: str
    name: str
    """Empty for the module itself."""
    file: str
    line: int
    guard: int = 0
    """The line of the innermost `try`, or of a test, that lets the code go on without it."""
    fallback_for: int = 0
    """The line of the `try` in whose `except` it stands."""
    module_guard: bool = False
    """Whether the guard catches only a missing module, and not a missing name."""

    def __str__(self) -> str:
        return f"{self.module}.{self.name}".rstrip(".")


@dataclass(frozen=True)
class Miss:
    wanted: Import
    missing: str
    """The module, or else the name in it."""
    guarded: bool


def imports_in(node: ast.AST, top: str, file: str, around: Import | None = None) -> Iterator[Import]:
    """Yields the imports from the package `top` that may run. `around` has the guards of the outer code."""
    around = around or Import("", "", file, 0)
    children = {each: around for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr)}
    match node:
        case ast.Import() | ast.ImportFrom(level=0):
            for alias in node.names:
                module, name = (alias.name, "") if isinstance(node, ast.Import) else (node.module, alias.name)
                if module and module.partition(".")[0] == top:
                    yield replace(around, module=module, name=name.strip("*"), line=node.lineno)
        case ast.Try():
            handlers = (each for each in node.handlers if not isinstance(each.body[-1], ast.Raise))
            caught = " ".join(ast.unparse(each.type) if each.type else "Exception" for each in handlers)
            if _CATCHES.search(caught) or "ModuleNotFoundError" in caught:
                guarded = replace(around, guard=node.lineno, module_guard=not _CATCHES.search(caught))
                children = dict.fromkeys(node.body, guarded)
                children |= dict.fromkeys([*node.orelse, *node.finalbody], around)
                children |= dict.fromkeys(node.handlers, replace(around, fallback_for=node.lineno))
        case ast.If() if "TYPE_CHECKING" in (test := ast.unparse(node.test)):
            children = dict.fromkeys(node.body if test.startswith("not ") else node.orelse, around)
        case ast.If(test=head) | ast.With(items=[head, *_]) if _TESTS.search(ast.unparse(head)):
            children = dict.fromkeys(children, replace(around, guard=node.lineno, module_guard=False))
        case ast.FunctionDef() | ast.AsyncFunctionDef() if around.guard:
            children = dict.fromkeys(children, replace(around, guard=0, module_guard=False))
    for child, inner in children.items():
        yield from imports_in(child, top, file, inner)


def imports_of(source: Source, top: str) -> list[Import]:
    """Returns what one package imports from another, outside its tests."""

    def read() -> list[Import]:
        statement = re.compile(rb"(?:from|import) %b\b" % top.encode())
        paths = (path for path in sorted(source.paths) if path.endswith(".py") and not is_test(path))
        naming = (p for p in paths if top.encode() in (data := source.read(p)) and statement.search(data))
        return [each for path in naming for each in imports_in(parse(source, path), top, path)]

    return kept(list[Import], key_of("imports", source.key, top), read)


def modules_key(source_key: str) -> str:
    return key_of("modules", source_key)


def find_modules(source: Source) -> dict[str, bool]:
    """Returns each module, with whether it is a Python file and no mere folder."""
    return {name: bool(path) for name, path in Names(source).modules.items()}


class Exports:
    """What can be imported from one source. Each answer is kept, so a second run opens no file."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.modules = kept(dict[str, bool], modules_key(source.key), lambda: find_modules(source))
        self._code: Evaluator | None = None

    def lacks(self, wanted: Import) -> str:
        """Returns the module or the name that is certainly missing, or an empty string."""
        if wanted.module not in self.modules:
            return wanted.module
        if not wanted.name or str(wanted) in self.modules:
            return ""
        return kept(str, key_of("lacks", self.source.key, str(wanted)), lambda: self._lacks(wanted))

    def _lacks(self, wanted: Import) -> str:
        code = self._code = self._code or Evaluator(Names(self.source))
        found = code.names.has(wanted.module, wanted.name)
        try:
            if found is None and code.names.has(wanted.module, "__getattr__"):
                code.attribute(code.module(wanted.module), wanted.name)
        except Raised:
            found = False
        except (TooLong, *FAILURES):
            pass
        return str(wanted) if found is False else ""

    def misses(self, imports: Sequence[Import]) -> list[Miss]:
        """Returns the imports that would fail. One that has a fallback gives way to that fallback."""
        fallbacks = {(each.file, each.fallback_for) for each in imports}
        failed, found = set(), []
        for each in imports:
            is_reached = not each.fallback_for or (each.file, each.fallback_for) in failed
            if is_reached and (missing := self.lacks(each)):
                guarded = bool(each.guard) and (missing == each.module or not each.module_guard)
                failed |= {(each.file, each.guard)} if guarded else set()
                if not (guarded and (each.file, each.guard) in fallbacks):
                    found.append(Miss(each, missing, guarded))
        return found

    def gone_since(self, old: "Exports") -> dict[str, str | None]:
        """Returns each module that is gone, with the new one that alone shares its last part, if any."""
        last = {name: name.rpartition(".")[2] for name in self.modules | old.modules}
        gone = (name for name, is_file in old.modules.items() if is_file and name not in self.modules)
        uses = Counter(last.values())
        added = {last[name]: name for name in self.modules.keys() - old.modules if uses[last[name]] == 2}
        return {name: added.get(last[name]) for name in gone}
