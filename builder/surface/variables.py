"""The environment variables that a package's source names."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from builder.inventory.builds import matches_any
from builder.spec.support import RecipeSources
from builder.surface.names import parse
from builder.surface.source import Source


@dataclass(frozen=True)
class Variables:
    named: frozenset[str]
    """Of the variables that were asked about, those that the code names."""
    retired: Mapping[str, str]
    """Of those, the ones that it lists as deprecated, each with its advice."""


def read_variables(source: Source, sources: RecipeSources, variables: Collection[str]) -> Variables:
    found: set[str] = set()
    retired: dict[str, str] = {}
    for path in sorted(source.paths) if variables else ():
        data = source.read(path) if matches_any(path, sources.variables) else b""
        named = {
            each
            for each in variables
            if each.encode() in data and re.search(rb"%b(?!\w)" % re.escape(each).encode(), data)
        }
        if named and path.endswith(".py"):
            nodes = list(ast.walk(parse(source, path)))
            retired |= {variable: advice for variable, advice in _retired(nodes) if variable in named}
            named &= set(_words(nodes))
        found |= named
    return Variables(frozenset(found), retired)


def _texts(node: ast.AST | None) -> list[str]:
    inside = ast.walk(node) if node else ()
    return [each.value for each in inside if isinstance(each, ast.Constant) and isinstance(each.value, str)]


def _words(nodes: list[ast.AST]) -> Iterator[str]:
    """Returns the source's names and whole strings, so that a mention in a comment does not count."""
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.Name | ast.Attribute):
            yield node.id if isinstance(node, ast.Name) else node.attr


def _retired(nodes: list[ast.AST]) -> Iterator[tuple[str, str]]:
    """The keys of a table whose values are calls to something named Deprecated."""
    for table in (node for node in nodes if isinstance(node, ast.Dict)):
        for key, value in zip(table.keys, table.values, strict=True):
            if isinstance(value, ast.Call) and "deprecated" in ast.unparse(value.func).lower():
                yield from ((name, " ".join(_texts(value))) for name in _texts(key))
