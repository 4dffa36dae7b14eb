"""Following a shell script through all of its branches, without running any of it."""

import posixpath
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from tree_sitter import Node

from builder.deploy.reader.arguments import note_assignment, read_directives
from builder.deploy.reader.commands import Command
from builder.deploy.reader.expansion import BREAK, Expander, Script, as_array, either, fields
from builder.deploy.reader.reading import FLAG, Context, Reading
from builder.deploy.reader.text import (
    EMPTY,
    UNKNOWN,
    LocatedText,
    Use,
    Value,
    combine,
    concatenate,
    join,
    through,
)
from builder.inventory.builds import matches_any

_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_BLOCKS = ("program", "compound_statement", "do_group", "subshell", "ERROR", "variable_assignments")
_CI_VARIABLE = re.compile(r"\$\{\{\s*(?:env\.|(?=matrix\.|inputs\.))([\w.-]+)\s*\}\}")
_LOOKS_FIRST = re.compile(r"\b(command\s+-[vV]|which|type|hash)\s|\[\s+(!\s+)?-[xfde]\s|\bimport\s")


class Shell:
    """One shell process: its variables and functions."""

    def __init__(self, reading: Reading, variables: Mapping[str, Value] | None = None) -> None:
        self.reading = reading
        self.variables: ChainMap[str, Value] = ChainMap(dict(variables or {}))
        self.functions: dict[str, list[tuple[Script, Node]]] = {}
        self.frames: dict[str, dict[str, Value | None]] = {}
        """The functions that are being followed, innermost last, with the values that their locals hide."""
        self._called: set[str] = set()

    def child(self, arguments: Sequence[LocatedText] | None = None) -> "Shell":
        """Returns a shell that this one starts."""
        self.reading.step(len(self.variables) // 100)
        shell = Shell(self.reading, self.variables)
        shell.functions, shell._called = dict(self.functions), self._called
        shell.frames = {name: {} for name in self.frames}
        shell.update({"@": None if arguments is None else as_array(arguments)})
        return shell

    def read(self, text: LocatedText, context: Context) -> Context:
        """Follows a script. Returns its context, which a Slurm directive may put in a container."""
        script, reading = Script(text), self.reading
        reading.step(len(text.value) // 200)
        context = read_directives(reading, text, context)
        for index, broken in enumerate(map(script.of, _errors(script.root))):
            reading.note_missed(broken, "it cannot be parsed as shell, so images may be missed")
            if not index:
                only_in = context if context.container and not reading.mentions_server(text.value) else None
                message = "this cannot be parsed as shell, so parts may be missed"
                reading.note_unread(broken.place, message, only_in)
        _Statements(self, script, context).follow(script.root)
        return context

    def read_as(self, name: str, text: LocatedText, context: Context) -> None:
        """Reads the text in the format that a file of this name and content has."""
        from builder.deploy.reader.formats import read_as  # Every other format holds shell, and imports this.

        read_as(self, name, text, context)

    def read_whole(self, text: LocatedText, context: Context) -> None:
        """Also reads the functions that nothing calls, and a server command that is only stored."""
        context = self.read(text, context)
        for name, bodies in list(self.functions.items()):
            if name not in self._called and bodies[0][0].text is text:
                self._call(name, None, replace(context, caveat=f"nothing in the recipe calls {name}"))
        for value in list(self.variables.values()) if not self.reading.servers else ():
            for stored in (each for each in value if self.reading.mentions_server(each.value)):
                if BREAK in stored.value:
                    self.run(fields(stored), context)
                else:
                    self.child().read(stored, replace(context, container=str(stored.place)))

    def fill(self, text: LocatedText) -> Value:
        """Returns the text with a CI workflow's expressions, such as `${{ matrix.tag }}`, filled in."""
        parts: list[Value] = []
        for part in text.find(f"{UNKNOWN.pattern}|[^{UNKNOWN.pattern[1:]}+"):
            use = None if part.known else _CI_VARIABLE.fullmatch(self.reading.shown(part.value))
            value = use and through(self.variables.get(use[1], ()), Use(part.first.offset, use[1]))
            parts.append(value or (part,))
        return concatenate(parts)

    def interpolate(self, text: LocatedText) -> Value:
        """Returns what a string may be in Compose, CI and Dockerfiles, which borrow the shell's `$`."""
        values: list[LocatedText] = []
        for each in (text,) if text.known and text.value else self.fill(text):
            if "$" not in each.value:
                values.append(each)
                continue
            escaped = each.replace(r'\$\$|\$(?=\()|["`\\]', lambda match: "\\" + match[0][0])
            script = Script(join([LocatedText('"'), escaped, LocatedText('"')]))
            node = script.root.descendant_for_byte_range(0, script.root.end_byte)
            parsed = node and node.type == "string" and not node.has_error
            strings = _Statements(self, script, Context()).expand.string(node) if node and parsed else EMPTY
            values += [string if string.value else self.reading.unknown(each) for string in strings]
        return tuple(values)

    def run(
        self, words: Sequence[LocatedText], context: Context, stdin: LocatedText | None = None
    ) -> LocatedText | None:
        """Follows one command. Returns its output, where that is plain to see."""
        self.reading.step()
        if words and words[0].value in self.functions:
            self._call(words[0].value, as_array(words[1:]), context)
            return None
        return Command(self, words, context, stdin).run() if words else None

    def run_entrypoint(
        self, words: list[LocatedText], context: Context, stdin: LocatedText | None = None
    ) -> None:
        """Follows a container's command. Bare flags for one of the stack's images are the server's."""
        if not words or not FLAG.match(words[0].value):
            self.run(words, context, stdin)
        elif not matches_any(context.container, self.reading.sources.images):
            self.reading.note_loose_flags(*words)
        elif words[0].value in ("-c", "-lc"):
            Command(self, [words[0].spelled("sh"), *words], context, stdin).read_shell()
        else:
            self.reading.note_server(words[0].place, context, words)

    def assign(self, name: LocatedText, value: Value, context: Context) -> None:
        self.variables[name.value] = value
        for text in value:
            self.reading.variable(name, text)
            note_assignment(self.reading, name.value, text, context)
            self.reading.note_loose_flags(text)
            if name.value == "PATH":
                self.reading.recipe.search_path += [f for f in text.value.split(":") if f.startswith("/")]
        if name.value in ("PATH", "PYTHONPATH"):
            self.reading.note_step(name.value, context)

    def export(self, word: LocatedText, context: Context, name: str = r"\w+") -> bool:
        """Assigns a word that is NAME=VALUE, and returns whether it is one."""
        if match := re.match(f"({name})=", word.value):
            self.assign(word.cut(0, match.end(1)), (word.cut(match.end()),), context)
        return bool(match)

    def update(self, values: Mapping[str, Value | None]) -> None:
        """Sets variables, and notes nothing. None makes a value unknown."""
        for name, value in values.items():
            if value is not None:
                self.variables[name] = value
            for scope in self.variables.maps if value is None else ():
                scope.pop(name, None)

    def _call(self, name: str, arguments: Value | None, context: Context) -> None:
        if name not in self.frames:
            self._called.add(name)
            self.frames[name] = {"@": self.variables.get("@")}
            self.update({"@": arguments})
            for script, body in self.functions[name]:
                _Statements(self, script, context).follow(body)
            self.update(self.frames.pop(name))


class _Statements:
    """Follows the statements of one script in one context."""

    def __init__(self, shell: Shell, script: Script, context: Context) -> None:
        self.shell, self.script, self.context = shell, script, context
        self.reading, self.variables = shell.reading, shell.variables
        self.expand = Expander(self.reading, script, self.variables, self._substitute)

    def _where(self, **changes: Any) -> "_Statements":
        return _Statements(self.shell, self.script, replace(self.context, **changes))

    def _as_condition(self, failure: Sequence[Node], *, tolerant: bool = True) -> "_Statements":
        """Returns the follower of a condition, given the statements that run if it fails."""
        last = self.script.of(failure[-1]).value if failure else ""
        if re.search(r"\b(exit|die|fail|fatal)\b(?! 0)", last) and "install " not in last:
            return self._where(required=True, testing=False)
        if tolerant and last in ("true", ":"):
            return self._where(testing=True, required=False, caveat="the recipe goes on if it fails")
        return self._where(testing=True, required=False)

    def _after_failure(self, condition: str) -> "_Statements":
        fallback = "it is only used if something else is missing" if _LOOKS_FIRST.search(condition) else ""
        return self._where(conditional=True, caveat=self.context.caveat or fallback)

    def _substitute(self, node: Node) -> LocatedText | None:
        self.variables.maps.insert(0, {})
        outputs = self._block(node.named_children)
        del self.variables.maps[0]
        return outputs[0] if len(outputs) == 1 else None

    def _block(self, nodes: Sequence[Node]) -> list[LocatedText | None]:
        return [self.follow(node) for node in nodes]

    def _branches(self, branches: Sequence[Callable[[], object]], *, exhaustive: bool = False) -> None:
        """Follows each branch from the same start. Afterwards a variable may have the value of any."""
        changes: list[Mapping[str, Value]] = [] if exhaustive else [{}]
        for branch in branches:
            self.variables.maps.insert(0, {})
            branch()
            changes.append(self.variables.maps.pop(0))
        for name in dict.fromkeys(name for changed in changes for name in changed):
            before = self.variables.get(name, ())
            values = [changed.get(name, before) for changed in changes]
            self.reading.step(sum(len(text.value) for value in values for text in value) // 100)
            # A variable of the environment that only some branches empty is still unknown.
            if all(values) or any(text.value for value in values for text in value):
                self.variables[name] = either(values)

    def follow(
        self, node: Node, stdin: LocatedText | None = None, more: Sequence[Node] = ()
    ) -> LocatedText | None:
        """Returns the output, where that is plain to see. `more` are arguments after a redirection."""
        self.reading.step()
        children = [each for each in node.named_children if each.type != "comment"]
        if node.type == "command":
            return [self._command(line, stdin) for line in self._lines([*node.children, *more])][-1]
        if node.type == "redirected_statement":
            return self._redirected(node, stdin)
        if node.type in ("pipeline", "negated_command"):
            for child in children:
                stdin = self.follow(child, stdin, more if child == children[-1] else ())
            return stdin
        if node.type in _BLOCKS:
            self._block(children)
        elif node.type == "list" and len(children) == 2:
            otherwise = _parts([node], "||")
            (self._as_condition(children[1:]) if otherwise else self).follow(children[0])
            second = self._after_failure(self.script.of(children[0]).value) if otherwise else self
            self._branches([partial(second.follow, children[1], stdin, more)])
        elif node.type == "if_statement":
            self._if(node)
        elif node.type == "case_statement":
            self.expand.words(node.children_by_field_name("value"))
            inside, items = self._where(conditional=True), _parts([node], "case_item")
            self._branches([partial(inside._block, each.named_children) for each in items])
        elif node.type in ("while_statement", "for_statement", "c_style_for_statement"):
            self._loop(node)
        elif node.type == "function_definition" and (body := node.child_by_field_name("body")):
            name = self.script.of(children[0]).value
            earlier = self.shell.functions.get(name, []) if self.context.conditional else []
            self.shell.functions[name] = [*(each for each in earlier if each[1] != body), (self.script, body)]
        elif node.type == "variable_assignment":
            self._assignment(node)
        elif node.type == "declaration_command":
            self._declaration(node)
        elif node.type == "unset_command":
            self.variables.update({self.script.of(each).value: EMPTY for each in children})
        elif node.type == "test_command":
            self._test(node)
        else:
            self.expand.scan(node)
        return None

    def _if(self, node: Node) -> None:
        clauses, branches, outside = [node, *_parts([node], "elif_clause", "else_clause")], [], self
        for clause in clauses:
            own = [each for each in clause.children if each not in clauses]
            then = next((index for index, each in enumerate(own) if each.type == "then"), 0)
            condition, body = ([each for each in part if each.is_named] for part in (own[:then], own[then:]))
            tested = " ".join(self.script.of(each).value for each in condition)
            negated = bool(re.match(r"(\[+\s+)?!", tested))
            failure = body if negated else clauses[-1].named_children if len(clauses) == 2 else []
            outside._as_condition(failure, tolerant=False)._block(condition)
            passed, failed = outside._where(conditional=True), outside._after_failure(tested)
            inside, outside = (failed, passed) if negated else (passed, failed)
            branches.append(partial(inside._block, body))
        self._branches(branches, exhaustive=clauses[-1].type == "else_clause")

    def _loop(self, node: Node) -> None:
        if name := node.child_by_field_name("variable"):
            listed = self.expand.words(node.children_by_field_name("value"))
            items = [(item,) for each in listed for item in fields(each)]
            self.shell.update({self.script.of(name).value: either(items) if items else None})
        elif re.search(r"\bshift\b", self.script.of(node).value):
            self.shell.update({"@": None})
        self._block([*node.children_by_field_name("condition"), *node.children_by_field_name("body")])

    def _test(self, node: Node) -> None:
        children = node.named_children
        if len(children) > 1 and re.fullmatch("-[efdxrs]", self.script.of(children[0]).value):
            path = children[1].named_children[0] if children[1].type == "binary_expression" else children[1]
            for each in self.expand.string(path):
                self.reading.note_tested("path", each, self.context)
        for child in children:
            (self._test if child.type.endswith("_expression") else self.expand.word)(child)

    def _assignment(self, node: Node) -> None:
        name, written = (
            next(self.script.of(node).find(r"\w+"), LocatedText()),
            node.child_by_field_name("value"),
        )
        is_array = bool(_parts([node], "subscript", "array"))
        value = (self.expand.word if is_array else self.expand.string)(written) if written else EMPTY
        if _parts([node], "subscript", "+="):
            value = combine([self.variables.get(name.value, EMPTY), value], BREAK if is_array else "")
        self.shell.assign(name, value, self.context)

    def _declaration(self, node: Node) -> None:
        frames = list(self.shell.frames.values()) if _parts([node], "local", "declare", "typeset") else []
        for child in node.named_children:
            name = next(self.script.of(child).find(r"^\w+"), None)
            if name and frames:
                frames[-1].setdefault(name.value, self.variables.get(name.value))
            if child.type == "variable_assignment":
                self._assignment(child)
            elif name and child.type == "variable_name":
                self.reading.variable(name)
                self.variables.update({name.value: EMPTY} if frames else {})
            else:
                for word in self.expand.string(child):
                    self.shell.export(word, self.context)

    def _lines(self, parts: list[Node]) -> list[list[Node]]:
        """The grammar runs some lines together, such as `A=1 B=2` and the next, so they are parted here."""
        lines = [parts[:1]]
        for before, part in pairwise(parts):
            lines += [[]] if "\n" in self.script.gap(before, part) else []
            lines[-1].append(part)
        return lines

    def _command(self, parts: list[Node], stdin: LocatedText | None) -> LocatedText | None:
        for redirect in (each for each in parts if each.type in _REDIRECTS):
            stdin = self.expand.input(redirect) or stdin
        settings = [each for each in parts if each.type == "variable_assignment"]
        nodes = [each for each in parts if each.type not in (*_REDIRECTS, "variable_assignment")]
        commands = self.expand.words(nodes)
        names = (name.value for each in settings for name in self.script.of(each).find(r"^\w+"))
        before = {name: self.variables.get(name) for name in names if nodes}
        self._block(settings)
        outputs = [self.shell.run(fields(command), self.context, stdin) for command in commands]
        self.shell.update(before)
        return outputs[0] if len(outputs) == 1 else None

    def _redirected(self, node: Node, stdin: LocatedText | None) -> LocatedText | None:
        heredocs = _parts([node], "heredoc_redirect")
        redirects = _parts([node, *heredocs], *_REDIRECTS)
        more: list[Node] = []
        targets: list[LocatedText] = []
        for redirect in redirects:
            stdin = self.expand.input(redirect) or stdin
            destination = redirect.children_by_field_name("destination")
            more += [*destination[1:], *redirect.children_by_field_name("argument")]
            paths = self.expand.string(destination[0]) if destination else ()
            targets += paths if _parts([redirect], ">", ">>", "&>", "&>>") else ()
        # What follows a heredoc's first line is parsed as a part of it.
        right = [each for heredoc in heredocs for each in heredoc.children_by_field_name("right")]
        left = self._as_condition(right[:1]) if right and _parts(heredocs, "||") else self
        body = node.child_by_field_name("body")
        output = left.follow(body, stdin, more) if body else None
        for piped in _parts(heredocs, "pipeline"):
            output = left.follow(piped, output)
        if right:
            left._where(conditional=True)._block(right)
        for target in targets:
            # An echo into a log is no script, but a heredoc is, and so is whatever is named like one.
            content = output if heredocs or posixpath.splitext(target.value)[1] in (".sh", ".py") else None
            earlier = self.reading.written.get(posixpath.basename(target.value))
            if content and earlier and _parts(redirects, ">>"):
                content = join([earlier, content], "\n")
            self.reading.note_output(target, content, left.context)
        return output


def _parts(nodes: Sequence[Node], *types: str) -> list[Node]:
    """Returns those children of the nodes that have one of these types."""
    return [child for node in nodes for child in node.children if child.type in types]


def _errors(node: Node) -> Iterator[Node]:
    inner = [] if node.is_error else [child for child in node.children if child.has_error]
    for child in inner:
        yield from _errors(child)
    if node.has_error and not inner:
        yield node
