"""Python in a recipe: what it imports, and the commands that it puts together. None of it is run."""

import ast
import re
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from builder.deploy.reader.reading import Context
from builder.deploy.reader.text import UNKNOWN, LocatedText, join
from builder.surface.flags import top_module
from builder.surface.imports import imports_in
from builder.surface.names import parse_text

if TYPE_CHECKING:
    from builder.deploy.reader.shell import Shell

Value = LocatedText | list[LocatedText]
_LITERALS = (ast.List, ast.Tuple, ast.BinOp, ast.JoinedStr, ast.Constant)
_RUNNERS = re.compile(r"subprocess\.(run|call|check_call|check_output|Popen)|Popen|os\.system")


def read_python(shell: "Shell", text: LocatedText, context: Context, *, only_imports: bool = False) -> None:
    # An unknown part of a shell string becomes a name, so that the code around it still parses.
    source = textwrap.dedent(UNKNOWN.sub(lambda match: f"_unknown{ord(match[0])}_", text.value))
    if (tree := parse_text(source)) is None:
        only_in = None if shell.reading.mentions_server(source) else context
        shell.reading.note_unread(text.place, "this cannot be parsed as Python", only_in)
        return
    reader, sources = _Reader(shell, text, context), shell.reading.sources
    for each in imports_in(tree, top_module(sources), "") if sources.parser else ():
        file, line = reader.lines[each.line - 1].strip().place
        if "_unknown" not in str(each):
            shell.reading.note_import(replace(each, file=file, line=line), context)
    if not only_imports:
        reader.visit(tree)
        for value in reader.names.values():
            reader.run(value)


class _Reader(ast.NodeVisitor):
    """Takes every statement in order, whichever branch it is on."""

    def __init__(self, shell: "Shell", text: LocatedText, context: Context) -> None:
        self.shell, self.reading, self.context = shell, shell.reading, context
        self.lines = list(text.find(r"(?m)^.*\n?"))
        self.names: dict[str, Value] = {}
        """The value of each variable, and what each function returns under "NAME()"."""
        self.function = ""
        self.catching = False
        """Whether a `try` statement with handlers encloses this one."""

    def source(self, node: ast.expr | ast.stmt) -> LocatedText:
        self.reading.step()
        return join(self.lines[node.lineno - 1 : node.end_lineno])

    def run(self, value: Value, *, surely: bool = False) -> None:
        """Follows a value as a command, if it is known to be one or mentions the server."""
        if surely or self.reading.mentions_server(self.string(value).value):
            if isinstance(value, list):
                self.shell.child().run(value, self.context)
            elif surely or re.search(r"(^|\s)-", value.value):
                self.shell.child().read(value.replace(r"(?<!\\)\n(?=\s*--\w)", lambda _: " "), self.context)

    def string(self, value: Value) -> LocatedText:
        return join(value, " ") if isinstance(value, list) else value

    def items(self, value: Value) -> list[LocatedText]:
        if isinstance(value, list):
            return value
        return [self.reading.unknown(value.spelled(f"{value.value}[*]"))]

    def words(self, item: ast.expr) -> list[LocatedText]:
        """Returns the words that one item of a list gives."""
        is_many = isinstance(item, ast.Starred)
        return self.items(self.value(item)) if is_many else [self.string(self.value(item))]

    def value(self, node: ast.expr) -> Value:
        source = self.source(node)
        match node:
            case ast.Constant(value=str() | int() | float() as constant):
                value = re.sub(r"_unknown(\d{6,7})_", lambda match: chr(int(match[1])), str(constant))
                return source.decoded(value)
            case ast.Name() | ast.Attribute() if ast.unparse(node) in self.names:
                return self.names[ast.unparse(node)]
            case ast.Call(ast.Name(function)) if f"{function}()" in self.names:
                return self.names[f"{function}()"]
            case ast.List(elts) | ast.Tuple(elts):
                return [word for each in elts for word in self.words(each)]
            case ast.JoinedStr(values):
                return source.decoded("".join(self.string(self.value(each)).value for each in values))
            case ast.FormattedValue(inner) | ast.Starred(inner) | ast.Call(ast.Name("str" | "list"), [inner]):
                return self.value(inner)
            case ast.BinOp(left, ast.Add(), right):
                return self.added(self.value(left), self.value(right))
            case ast.IfExp(_, body, orelse):
                first, second = self.value(body), self.value(orelse)
                if isinstance(first, list) or isinstance(second, list):
                    return self.added(first, second)
                if first.value.lstrip().startswith("--") or second.value.lstrip().startswith("--"):
                    return join([first, second], " ")
            case ast.Call(ast.Attribute(ast.Name("shlex"), "split"), [inner]) | ast.Call(
                ast.Attribute(inner, "split"), []
            ):
                return self.string(self.value(inner)).words()
            case ast.Call(ast.Attribute(ast.Constant(" ") | ast.Name("shlex"), "join"), [inner]):
                return self.string(self.value(inner))
            case ast.Call(ast.Attribute(template, "format")) | ast.BinOp(template, ast.Mod()):
                return self.reading.masked(self.string(self.value(template)), r"\{\w*\}|%(\(\w+\))?[sdf]")
            case ast.Attribute(ast.Name("sys"), "executable"):
                return source.spelled("python3")
        return self.reading.unknown(source.spelled(ast.unparse(node)))

    def added(self, left: Value, right: Value) -> Value:
        if isinstance(left, LocatedText) and isinstance(right, LocatedText):
            return join([left, right])
        self.reading.step((len(self.items(left)) + len(self.items(right))) // 10)
        return [*self.items(left), *self.items(right)]

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign | ast.Return) -> None:
        if node.value:
            name = f"{self.function}()"
            if not isinstance(node, ast.Return):
                name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            value = self.value(node.value)
            self.run(self.names.get(name, []))
            self.names[name] = value
            self.inspect(node, evaluated=self.reading.mentions_server(self.string(value).value))

    visit_AnnAssign = visit_Return = visit_Assign

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.names[ast.unparse(node.target)] = self.added(self.value(node.target), self.value(node.value))

    def visit_Expr(self, node: ast.Expr) -> None:
        match node.value:
            case ast.Constant():
                pass  # A docstring.
            case ast.Call(ast.Attribute(target, "append" | "extend" | "insert" as how), [*_, argument]):
                value = self.value(argument)
                more = self.items(value) if how == "extend" else [self.string(value)]
                self.names[ast.unparse(target)] = [*self.items(self.value(target)), *more]
            case _:
                self.inspect(node)

    def inspect(self, node: ast.AST, *, evaluated: bool = False) -> None:
        """Finds variables and commands anywhere in a statement or an expression."""
        if isinstance(node, ast.Constant | ast.keyword):
            name = str(node.value if isinstance(node, ast.Constant) else node.arg)
            self.reading.variable(self.lines[node.lineno - 1].spelled(name))
        if isinstance(node, ast.Call) and re.fullmatch(r"print|log\w*\.\w+", ast.unparse(node.func)):
            return
        if isinstance(node, ast.Call) and node.args and _RUNNERS.fullmatch(ast.unparse(node.func)):
            self.run(self.value(node.args[0]), surely=True)
            evaluated = True
        elif not evaluated and isinstance(node, _LITERALS):
            value = self.value(node)
            evaluated = self.reading.mentions_server(self.string(value).value)
            self.run(value)
        for child in ast.iter_child_nodes(node):
            self.inspect(child, evaluated=evaluated)

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        names = [each.name for each in node.names] if isinstance(node, ast.Import) else [node.module or ""]
        for name in names if not getattr(node, "level", 0) else ():
            module = self.source(node).spelled(name)
            if self.catching or (self.context.testing and not self.context.caveat):
                self.reading.note_tested("module", module, self.context)
            own = f"{name.partition('.')[0]}.py"
            is_beside = len(own) < 60 and Path(module.place.file).with_name(own).is_file()
            if not ("_unknown" in name or is_beside or own in self.reading.written):
                self.reading.need("module", module, self.context)

    visit_ImportFrom = visit_Import

    def generic_visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.expr):
            self.inspect(node)
            return
        outer = self.context, self.catching
        self.function = node.name if isinstance(node, ast.FunctionDef) else self.function
        self.catching |= isinstance(node, ast.Try) and bool(node.handlers)
        if isinstance(node, ast.If | ast.FunctionDef):
            self.context = replace(self.context, conditional=True)
        super().generic_visit(node)
        self.context, self.catching = outer
