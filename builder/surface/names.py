"""The modules, names, attributes and keywords that a package's source defines.

A question is answered with True or False only where the source proves it, and otherwise with None.
"""

import ast
import importlib.util
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from builder.errors import BadInput
from builder.surface.source import Source

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Definition:
    """A module, or the statement that binds a name in it."""

    module: str
    node: ast.Module | ast.stmt


class Names:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.modules: dict[str, str | None] = {}
        """Each module with its Python file. A namespace package and a compiled module have none."""
        for path in sorted(source.paths):
            *folders, file = path.split("/")
            if file.endswith((".py", ".so")) and all(map(str.isidentifier, folders)):
                for count in range(len(folders)):
                    self.modules.setdefault(".".join(folders[: count + 1]), None)
                module = ".".join([*folders, file.partition(".")[0]]).removesuffix(".__init__")
                self.modules[module] = path if file.endswith(".py") else self.modules.get(module)
        self.parse = cache(self._parse)

    def _parse(self, module: str) -> ast.Module:
        path = self.modules.get(module)
        return parse(self.source, path) if path else ast.Module([], [])

    def absolute(self, module: str, node: ast.ImportFrom) -> str:
        """Returns the module that an import in `module` names."""
        is_package = (self.modules.get(module) or "").endswith("__init__.py")
        package = module if is_package else module.rpartition(".")[0]
        try:
            return importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        except ImportError:
            return ""

    def has(self, module: str, name: str = "") -> bool | None:
        """Returns whether there is such a module and, in it, such a `name` or `Class.attribute`."""
        found = self.find(module, name)
        return found if found is None else bool(found)

    def find(self, module: str, name: str = "", depth: int = 0) -> Definition | bool | None:
        """Returns where `name` is defined, through imports and base classes. True if that is elsewhere."""
        if module.partition(".")[0] not in self.modules or depth > 20:
            return None
        found: Definition | bool | None = module in self.modules and Definition(module, self.parse(module))
        for part in filter(None, name.split(".")):
            if not isinstance(found, Definition):
                return False if found is False else None
            found = self._member(found, part, depth + 1)
        return found

    def takes(self, module: str, name: str, keyword: str) -> bool | None:
        """Returns whether a function, method or class can be called with `keyword`."""
        found = self.find(module, name)
        if isinstance(found, Definition) and isinstance(found.node, ast.ClassDef):
            # Without a constructor of its own, a class is taken to be a record of its fields.
            constructor = self._member(found, "__init__", 0)
            if not isinstance(constructor, Definition):
                field = self._member(found, keyword, 0)
                return field if field is None else bool(field)
            found = constructor
        if not (isinstance(found, Definition) and isinstance(found.node, Function)):
            return None
        arguments = found.node.args
        named = any(each.arg == keyword for each in (*arguments.args, *arguments.kwonlyargs))
        return named or (None if arguments.kwarg else False)

    def _member(self, owner: Definition, name: str, depth: int) -> Definition | bool | None:
        module, node = owner.module, owner.node
        if not isinstance(node, ast.Module | ast.ClassDef):
            return None
        body = list(statements(node.body))
        submodule = isinstance(node, ast.Module) and f"{module}.{name}" in self.modules
        for statement in reversed(body):
            if name not in bound_by(statement):
                continue
            if isinstance(statement, ast.ImportFrom):
                alias = next(each for each in statement.names if name == (each.asname or each.name))
                if (origin := self.absolute(module, statement)) == module and submodule:
                    break
                return self.find(origin, alias.name, depth) or True
            return Definition(module, statement)
        if submodule:
            return self.find(f"{module}.{name}")
        if isinstance(node, ast.ClassDef):
            attributes = (each for each in ast.walk(node) if isinstance(each, ast.Attribute))
            if any(each.attr == name and isinstance(each.ctx, ast.Store) for each in attributes):
                return True
            bases = [ast.unparse(base).partition("[")[0] for base in node.bases]
            known = {base: self.find(module, base, depth) for base in bases if base != "object"}
            others = [self.find(module, f"{base}.{name}", depth) if known[base] else None for base in known]
        else:
            stars = [each for each in body if isinstance(each, ast.ImportFrom) and each.names[0].name == "*"]
            others = [self.find(self.absolute(module, each), name, depth) for each in stars]
        computed = isinstance(node, ast.Module) and self._is_computed(module, body)
        computed = computed or any("__getattr__" in bound_by(each) for each in body)
        return next(filter(None, others), None if computed or None in others else False)

    def _is_computed(self, module: str, body: list[ast.stmt]) -> bool:
        """Returns whether a module is compiled, replaces itself, or writes to its own globals."""
        if self.modules[module] is None:
            return not any(each.startswith(f"{module}.") for each in self.modules)
        code = (ast.unparse(each) for each in body if isinstance(each, ast.Assign | ast.Expr | ast.For))
        return any("sys.modules[" in line or "globals()" in line for line in code)


def parse(source: Source, path: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source.read(path))
    except (SyntaxError, ValueError, RecursionError) as error:
        message = f"{source.name}: {path} cannot be parsed: {error}"
        raise BadInput(message, ways_out=["run gpubake on a newer Python"]) from None


def parse_text(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return None


def is_test(path: str) -> bool:
    return "/test/" in path or "/tests/" in path


def statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields the statements that may run in a block, through `if`, `try` and `with` but not TYPE_CHECKING.

    An `except` comes before its `try`, so that the last binding of a name is the usual one.
    """
    for node in body:
        if isinstance(node, ast.If):
            test = ast.unparse(node.test).replace("typing.", "")
            yield from statements([] if test == "not TYPE_CHECKING" else node.orelse)
            yield from statements([] if test == "TYPE_CHECKING" else node.body)
        elif isinstance(node, ast.Try):
            fallbacks = [each for handler in node.handlers for each in handler.body]
            yield from statements([*fallbacks, *node.body, *node.orelse, *node.finalbody])
        elif isinstance(node, ast.With):
            yield from statements(node.body)
        else:
            yield node


def bound_by(node: ast.stmt) -> list[str]:
    """Returns the names that a statement binds."""
    if isinstance(node, Function | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [each.asname or each.name.partition(".")[0] for each in node.names]
    targets = getattr(node, "targets", None) or filter(None, [getattr(node, "target", None)])
    names = (each for target in targets for each in ast.walk(target) if isinstance(each, ast.Name))
    return [each.id for each in names if isinstance(each.ctx, ast.Store)]
