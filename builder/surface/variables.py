"""What a package makes of its environment variables: their defaults, and which it reads, renames or refuses.

The modules that declare variables are interpreted. All other files are searched as text, since parsing the
thousand that name a variable would take ten seconds.
"""

import ast
import posixpath
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel

from builder.cache import key_of
from builder.inventory.builds import matches_any
from builder.spec.support import RecipeSources
from builder.surface.evaluate import FAILURES, Evaluator, TooLong
from builder.surface.kept import kept
from builder.surface.names import Names, is_test, parse_text, statements
from builder.surface.source import Source
from builder.surface.values import UNKNOWN, Function, Raised, as_data

_SAMPLE = "7"
_CALL = re.compile(r"(\w*env\w*(\.get)?)\(\s*.$", re.IGNORECASE)
_DEFAULT = re.compile(r""".\s*(?:,\s*(?:default=)?("[^"\\\n]*"|'[^'\\\n]*'|[-\w.]+),?\s*)?\)""")
_WRITE = re.compile(r"\.(set|override|clear)\(|.\] *=[^=]")
_GUARD = re.compile(
    r"( *)if (?:[^:]|:(?!\n)){1,200}:\n\1 +(raise|log\w*\.warn|warnings\.warn).*\n(?:\1 .*\n|\n)*(?!\1(el| ))"
)
_PRESENCE = re.compile(r"[\w.]+\.is_set\(\)|'\w+' in os\.environ|os\.[\w.]+\('\w+'\)( is not None)?")


class Variable(BaseModel):
    declared: bool = False
    read: bool = False
    """Whether code reads it for more than a warning or a refusal. Tests do not count."""
    default: Any = None
    computed: bool = True
    """Whether the source does not show one default."""
    successor: str = ""
    """The variable that its value is passed on to."""
    converts: bool = False
    """Whether the value is changed on the way."""
    warning: str = ""
    refusal: str = ""
    """The error with which setting it stops the server."""


class Variables(BaseModel):
    table: dict[str, Variable] = {}
    """A name that the code puts together ends in `*`."""
    native: str = ""
    """The words of compiled files that start like a variable. Rust leaves no gap between two strings."""

    def of(self, name: str, sources: RecipeSources) -> Variable:
        """Returns what setting a variable does, under its own name or one that the stack copies it to."""
        renames = sources.renamed_prefixes.items()
        names = [name, *(new + name[len(old) :] for old, new in renames if name.startswith(old))]
        found = [self.table[each] for each in names if each in self.table] or [Variable()]
        best = next((each for each in found if each.refusal or each.successor or each.read), found[0])
        unseen = not best.read and any(
            re.search(f"{each}(?!_)", self.native)
            or any(fnmatchcase(each, glob) for glob in self.table if glob[-1] == "*")
            for each in names
        )
        return best.model_copy(update={"read": True}) if unseen else best


def variables_key(source_key: str, sources: RecipeSources) -> str:
    settings = sources.variables, sources.prefixes, sources.declarations, sources.refused_variables
    return key_of("variables", source_key, *settings)


def read_variables(source: Source, sources: RecipeSources) -> Variables:
    return kept(Variables, variables_key(source.key, sources), lambda: find_variables(source, sources))


def converted(source: Source, sources: RecipeSources, name: str, successor: str, value: str) -> str:
    """Returns the value that the package passes on for a renamed variable, or "" if that is not certain."""

    def convert() -> str:
        reader = _Reader(source, sources)
        results = (reader.start(module, {name: value}).get(successor) for module in reader.modules)
        return next(filter(None, results), "")

    return kept(str, key_of("converted", source.key, sources.declarations, name, value), convert)


def find_variables(source: Source, sources: RecipeSources) -> Variables:
    reader = _Reader(source, sources)
    for module in reader.modules:
        reader.read_declarations(module)
    refused = (each for each in map(reader.value, sources.refused_variables) if isinstance(each, dict))
    for name, advice in (pair for table in refused for pair in table.items() if isinstance(pair[0], str)):
        reader.table[name].refusal = advice if isinstance(advice, str) else "It is refused."
    native = reader.search() if sources.prefixes else set()
    return Variables(table=dict(sorted(reader.table.items())), native=" ".join(sorted(native)))


class _Reader(Evaluator):
    """Interprets code against a model of os.environ. What other packages would say is unknown."""

    def __init__(self, source: Source, sources: RecipeSources) -> None:
        self.sources = sources
        self.table: defaultdict[str, Variable] = defaultdict(Variable)
        self._environ: dict[Any, Any] = {}
        self._warnings: list[Any] = []
        self._getters: set[str] = set()
        models: dict[str, Any] = {
            "os.getenv": lambda name, default=None: self._environ.get(name, default),
            "os.path.join": posixpath.join,
            "os.path.expanduser": str,
            "warnings.warn": lambda text, *_, **__: self._warnings.append(text),
        }
        super().__init__(Names(source), models)
        self.modules = [each for each in sources.declarations if each in self.names.modules]

    def module(self, name: str) -> Any:
        if name == "os.environ":
            return self._environ
        top = name.partition(".")[0]
        is_known = top in sys.stdlib_module_names or top in self.names.modules
        return super().module(name) if is_known else UNKNOWN

    def _name(self, node: ast.AST | None) -> str:
        """Returns the variable that a string or an identifier names, if it is one of the stack's."""
        text = getattr(node, "id", None) or getattr(node, "value", None)
        is_name = isinstance(text, str) and text.startswith(self.sources.prefixes) and text.isidentifier()
        return str(text) if is_name else ""

    def start(self, module: str, environ: dict[str, str]) -> dict[str, str]:
        """Returns the variables that importing a module would add to these."""
        scope = self.module(module)
        self._environ |= environ
        self._warnings.clear()
        with suppress(Raised, TooLong):
            self.run([each for each in scope.body if isinstance(each, ast.Expr | ast.For | ast.If)], scope)
        added = {k: v for k, v in self._environ.items() if isinstance(v, str) and k not in environ}
        self._environ.clear()
        return added

    def read_declarations(self, module: str) -> None:
        tree = self.names.parse(module)
        always = self.start(module, {})
        classes = (each.body for each in tree.body if isinstance(each, ast.ClassDef))
        for node in (each for body in (tree.body, *classes) for each in statements(body)):
            match node:
                case ast.Assign([target], ast.Call(_, args, keywords)) if self._name(target):
                    given = [*args, *(each.value for each in keywords if each.arg == "default")]
                    self._declare(self._name(target), module, given[0] if given else ast.Constant(None))
                    for alias in filter(None, map(self._name, [*args[1:], *(k.value for k in keywords)])):
                        self.table[alias].successor = self._name(target)
                case ast.Assign(value=ast.Dict(keys, values)) | ast.AnnAssign(value=ast.Dict(keys, values)):
                    for name, value in zip(map(self._name, keys), values, strict=True):
                        if name and isinstance(self.evaluate(value, self.module(module)), Function):
                            self._getters.add(name)
                            self._declare(name, module, value)
        nodes = list(ast.walk(tree))
        targets = {each.value for each in nodes if isinstance(each, ast.keyword)}
        named = {self._name(each) for each in nodes if isinstance(each, ast.Constant) and each not in targets}
        for name in sorted(named - self._getters - {"", *self.sources.prefixes}):
            added = self.start(module, {name: _SAMPLE})
            said = (text for text in self._warnings if isinstance(text, str) and name in text)
            self.table[name].warning = " ".join(next(said, "").split())
            # The copy under a new prefix is no rename, and comes after any that is.
            for successor, passed in [each for each in added.items() if each[0] not in always][:1]:
                self.table[name].successor, self.table[name].converts = successor, passed != _SAMPLE

    def _declare(self, name: str, module: str, default: ast.expr) -> None:
        variable, value = self.table[name], UNKNOWN
        with suppress(Raised, TooLong, *FAILURES):
            given = self.evaluate(default, self.module(module))
            value = self.call(given) if isinstance(given, Function) else given
        variable.declared = True
        variable.default, variable.computed = as_data(value)

    def search(self) -> set[str]:
        """Notes what the files do with each variable. Returns the names in compiled files."""
        source, native = self.names.source, set()
        pattern = rf"(?:{'|'.join(map(re.escape, self.sources.prefixes))})\w+"
        declaring = {self.names.modules[each] for each in self.modules}
        defaults: defaultdict[str, list[Any]] = defaultdict(list)
        refusals: dict[str, str] = {}
        paths = (path for path in source.paths if matches_any(path, self.sources.variables))
        for path in sorted(path for path in paths if not is_test(path)):
            if path.endswith(".so"):
                native |= set(map(bytes.decode, re.findall(pattern.encode(), source.read(path))))
                continue
            for name, before, after in _uses(source.read(path).decode(errors="replace"), pattern):
                call, is_key = _CALL.search(before[-60:]), before[-1] in "\"'"
                if path in declaring and is_key and (name in self._getters or not call):
                    self._getters -= {name} if call else set()  # The first such call is its declaration.
                    continue
                variable = self.table[name]
                match _only_effect(name, before, after):
                    case "raise", message:
                        refusals[name] = message
                    case "warn", message:
                        variable.warning = message
                    case _:
                        variable.read = True
                        if call and (given := _DEFAULT.match(after)):
                            defaults[name].append(_literal(given[1] or str("bool" not in call[1] and None)))
        for name, message in refusals.items():
            # Beside other reads, a refusal is for some models or settings only, unless it says otherwise.
            if not self.table[name].read or re.search("no longer|removed", message):
                self.table[name].refusal = message
        for name, (first, *others) in defaults.items():
            if not self.table[name].declared and all(each == first for each in others):
                self.table[name].default, self.table[name].computed = as_data(first)
        return native


def _uses(text: str, pattern: str) -> Iterator[tuple[str, str, str]]:
    """Yields each variable that code may read, with the text before and after its name."""
    for match in re.finditer(pattern, text):
        before = "\n" + text[max(0, match.start() - 300) : match.start()]
        after = text[match.end() : match.end() + 2000]
        line, quote = before[before.rfind("\n") + 1 :], before[-1] if before[-1] in "\"'" else None
        if re.search(r"(^|\s)(#|//) |(pop|setdefault)\(.$", line) or _WRITE.match(after):
            continue
        if quote and after[:1] == "{" and match[0].count("_") > 1:
            yield match[0] + "*", before, after
        elif after[:1] == quote or re.search(r"\w\.$|^from \S+ import (\w+, )*$", line):
            yield match[0], before, after


def _only_effect(name: str, before: str, after: str) -> tuple[str, str] | None:
    """Returns "raise" or "warn" with the message, if a use is the condition of an `if` that does no more."""
    starts = [each.start() for each in re.finditer(r"(?m)^ *if ", before)]
    if not starts or ":\n" in before[starts[-1] :]:
        return None
    block = _GUARD.match(before[starts[-1] :] + name + after)
    tree = block and parse_text(textwrap.dedent(block[0]))
    match tree.body if tree else None:
        case [ast.If(test, [action])] if block and not isinstance(test, ast.BoolOp):
            texts = (each.value for each in ast.walk(action) if isinstance(each, ast.Constant))
            message = " ".join(" ".join(each for each in texts if isinstance(each, str)).split())
            if not isinstance(action, ast.Raise):
                return ("warn", message) if name in message else None
            if _PRESENCE.fullmatch(ast.unparse(test)) and len(block[1]) <= 8:
                return "raise", message or "It is refused."
    return None


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return UNKNOWN
