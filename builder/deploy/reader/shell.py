"""Following a shell script through all of its branches, without running any of it."""

import posixpath
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from tree_sitter import Node

from builder.deploy.reader.commands import BUILTINS, run_builtin, run_program
from builder.deploy.reader.effects import note_output
from builder.deploy.reader.expansion import (
    BREAK,
    EMPTY,
    Expander,
    Script,
    Value,
    as_array,
    combine,
    concatenate,
    either,
    fields,
    through,
)
from builder.deploy.reader.launchers import note_assignment, read_directives
from builder.deploy.reader.reading import CommandContext, Reading
from builder.deploy.reader.text import UNKNOWN, LocatedText, Use, join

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
        self._called: set[str] = set()
        self._frames: list[tuple[str, dict[str, Value | None]]] = []
        """The functions that are being followed, each with the variables that its locals hide."""

    def child(self, arguments: Sequence[LocatedText] | None = None) -> "Shell":
        """A shell that this one starts."""
        self.reading.step(len(self.variables) // 100)
        shell = Shell(self.reading, self.variables)
        shell.functions, shell._called = dict(self.functions), self._called
        shell._frames = [(name, {}) for name, _ in self._frames]
        shell.variables.pop("@", None)
        if arguments is not None:
            shell.variables["@"] = as_array(arguments)
        return shell

    def read(self, text: LocatedText, context: CommandContext) -> CommandContext:
        """Follows a script. Returns its context, which a Slurm directive may put in a container."""
        script, reading = Script(text), self.reading
        reading.step(len(text.value) // 200)
        context = read_directives(reading, text, context)
        for index, broken in enumerate(map(script.of, _errors(script.root))):
            reading.note_missed(broken, "it cannot be parsed as shell, so images may be missed")
            if not index:
                only_in = context if context.container and not reading.mentions_server(text.value) else None
                reading.note_unread(
                    broken.place, "this cannot be parsed as shell, so parts may be missed", only_in
                )
        self._statement(script, script.root, context)
        return context

    def read_as(self, name: str, text: LocatedText, context: CommandContext) -> None:
        """Reads the text in the format that a file of this name and content has."""
        from builder.deploy.reader.formats import read_as  # Every other format holds shell, and imports this.

        read_as(self, name, text, context)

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
            strings = self._expander(script, CommandContext()).string(node) if node and parsed else EMPTY
            values += [string if string.value else self.reading.unknown(each) for string in strings]
        return tuple(values)

    def read_whole(self, text: LocatedText, context: CommandContext) -> None:
        """Also reads the functions that nothing calls, and a server command that is only stored."""
        context = self.read(text, context)
        for name, bodies in list(self.functions.items()):
            if name not in self._called and bodies[0][0].text is text:
                self._call(name, None, replace(context, caveat=f"nothing in the recipe calls {name}"))
        for value in list(self.variables.values()) if not self.reading.has_server else ():
            for stored in (each for each in value if self.reading.mentions_server(each.value)):
                if BREAK in stored.value:
                    self.run(fields(stored), context)
                else:
                    self.child().read(stored, replace(context, container=str(stored.place)))

    def run(
        self, words: Sequence[LocatedText], context: CommandContext, stdin: LocatedText | None = None
    ) -> LocatedText | None:
        """Follows one command. Returns its output, where that is plain to see."""
        self.reading.step()
        if not words:
            return None
        if words[0].value in self.functions:
            self._call(words[0].value, words[1:], context)
            return None
        if words[0].value in BUILTINS:
            return run_builtin(self, words, context, stdin)
        return run_program(self, words, context, stdin)

    def assign(self, name: LocatedText, value: Value, context: CommandContext) -> None:
        self.variables[name.value] = value
        for text in value:
            self.reading.variable(name, text)
            note_assignment(self.reading, name.value, text, context)
            self.reading.note_loose_flags(text)
            if name.value == "PATH":
                self.reading.recipe.search_path += [f for f in text.value.split(":") if f.startswith("/")]
        if name.value in ("PATH", "PYTHONPATH"):
            self.reading.note_step(name.value, context)

    def _call(self, name: str, arguments: Sequence[LocatedText] | None, context: CommandContext) -> None:
        if any(name == active for active, _ in self._frames):
            return
        self._called.add(name)
        with self._locals(name) as hidden:
            hidden["@"] = self.variables.get("@")
            self._set("@", None if arguments is None else as_array(arguments))
            for script, body in self.functions[name]:
                self._statement(script, body, context)

    @contextmanager
    def _locals(self, function: str) -> Iterator[dict[str, Value | None]]:
        hidden: dict[str, Value | None] = {}
        self._frames.append((function, hidden))
        yield hidden
        self._frames.pop()
        for name, value in hidden.items():
            self._set(name, value)

    def _set(self, name: str, value: Value | None) -> None:
        """Sets a variable. None makes its value unknown."""
        if value is not None:
            self.variables[name] = value
        for scope in self.variables.maps if value is None else ():
            scope.pop(name, None)

    def _expander(self, script: Script, context: CommandContext) -> Expander:
        def substitute(node: Node) -> LocatedText | None:
            self.variables.maps.insert(0, {})
            outputs = [self._statement(script, each, context) for each in node.named_children]
            del self.variables.maps[0]
            return outputs[0] if len(outputs) == 1 else None

        return Expander(self.reading, script, self.variables, substitute)

    def _branches(self, branches: Sequence[Callable[[], object]], *, exhaustive: bool) -> None:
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

    def _block(self, script: Script, nodes: Sequence[Node], context: CommandContext) -> None:
        for node in nodes:
            self._statement(script, node, context)

    def _statement(
        self,
        script: Script,
        node: Node,
        context: CommandContext,
        stdin: LocatedText | None = None,
        more: Sequence[Node] = (),
    ) -> LocatedText | None:
        """Returns the output, where that is plain to see. `more` are arguments after a redirection."""
        self.reading.step()
        children = [each for each in node.named_children if each.type != "comment"]
        expander = self._expander(script, context)
        if node.type == "command":
            return self._command(script, node, context, stdin, more)
        if node.type == "redirected_statement":
            return self._redirected(script, node, context, stdin)
        if node.type in ("pipeline", "negated_command"):
            for child in children:
                stdin = self._statement(script, child, context, stdin, more if child == children[-1] else ())
            return stdin
        if node.type in _BLOCKS:
            self._block(script, children, context)
        elif node.type == "list" and len(children) == 2:
            otherwise = any(each.type == "||" for each in node.children)
            self._statement(
                script, children[0], as_condition(context, otherwise, script.of(children[1]).value)
            )
            second = after_failure(context, script.of(children[0]).value) if otherwise else context
            follow = partial(self._statement, script, children[1], second, stdin, more)
            self._branches([follow], exhaustive=False)
        elif node.type == "if_statement":
            self._if(script, node, context)
        elif node.type == "case_statement":
            expander.words(node.children_by_field_name("value"))
            inside = replace(context, conditional=True)
            items = [each.named_children for each in children if each.type == "case_item"]
            self._branches([partial(self._block, script, each, inside) for each in items], exhaustive=False)
        elif node.type in ("while_statement", "for_statement", "c_style_for_statement"):
            self._loop(script, node, context)
        elif node.type == "function_definition" and (body := node.child_by_field_name("body")):
            name = script.of(children[0]).value
            earlier = self.functions.get(name, []) if context.conditional else []
            self.functions[name] = [*(each for each in earlier if each[1] != body), (script, body)]
        elif node.type == "variable_assignment":
            self._assignment(script, node, context)
        elif node.type == "declaration_command":
            self._declaration(script, node, context)
        elif node.type == "unset_command":
            self.variables.update({script.of(each).value: EMPTY for each in children})
        elif node.type == "test_command":
            self._test(expander, node, context)
        else:
            expander.scan(node)
        return None

    def _if(self, script: Script, node: Node, context: CommandContext) -> None:
        clauses = [node, *(each for each in node.children if each.type in ("elif_clause", "else_clause"))]
        branches = []
        for clause in clauses:
            own = [each for each in clause.children if each not in clauses]
            then = next((index for index, each in enumerate(own) if each.type == "then"), 0)
            condition, body = ([each for each in part if each.is_named] for part in (own[:then], own[then:]))
            tested = " ".join(script.of(each).value for each in condition)
            negated = bool(re.match(r"(\[+\s+)?!", tested))
            failure = body if negated else clauses[-1].named_children if len(clauses) == 2 else []
            last = script.of(failure[-1]).value if failure else ""
            self._block(script, condition, as_condition(context, True, last, tolerant=False))
            inside = after_failure(context, tested) if negated else replace(context, conditional=True)
            branches.append(partial(self._block, script, body, inside))
            context = replace(context, conditional=True) if negated else after_failure(context, tested)
        self._branches(branches, exhaustive=clauses[-1].type == "else_clause")

    def _loop(self, script: Script, node: Node, context: CommandContext) -> None:
        if name := node.child_by_field_name("variable"):
            listed = self._expander(script, context).words(node.children_by_field_name("value"))
            items = [(item,) for each in listed for item in fields(each)]
            self._set(script.of(name).value, either(items) if items else None)
        elif re.search(r"\bshift\b", script.of(node).value):
            self._set("@", None)
        parts = [*node.children_by_field_name("condition"), *node.children_by_field_name("body")]
        self._block(script, parts, context)

    def _test(self, expander: Expander, node: Node, context: CommandContext) -> None:
        children = node.named_children
        if len(children) > 1 and re.fullmatch("-[efdxrs]", expander.script.of(children[0]).value):
            path = children[1].named_children[0] if children[1].type == "binary_expression" else children[1]
            for each in expander.string(path):
                self.reading.note_tested("path", each, context)
        for child in children:
            if child.type.endswith("_expression"):
                self._test(expander, child, context)
            else:
                expander.word(child)

    def _assignment(self, script: Script, node: Node, context: CommandContext) -> None:
        expander, written = self._expander(script, context), node.child_by_field_name("value")
        name = next(script.of(node).find(r"\w+"), LocatedText())
        is_array = node.children[0].type == "subscript" or (written is not None and written.type == "array")
        value = EMPTY if written is None else expander.word(written) if is_array else expander.string(written)
        if node.children[0].type == "subscript" or any(each.type == "+=" for each in node.children):
            value = combine([self.variables.get(name.value, EMPTY), value], BREAK if is_array else "")
        self.assign(name, value, context)

    def _declaration(self, script: Script, node: Node, context: CommandContext) -> None:
        is_local = node.children[0].type in ("local", "declare", "typeset") and bool(self._frames)
        for child in node.named_children:
            name = next(script.of(child).find(r"^\w+"), None)
            if name and is_local:
                self._frames[-1][1].setdefault(name.value, self.variables.get(name.value))
            if child.type == "variable_assignment":
                self._assignment(script, child, context)
            elif name and child.type == "variable_name":
                self.reading.variable(name)
                self.variables.update({name.value: EMPTY} if is_local else {})
            else:
                for word in self._expander(script, context).string(child):
                    if match := re.match(r"(\w+)=", word.value):
                        self.assign(word.cut(0, match.end(1)), (word.cut(match.end()),), context)

    def _command(
        self,
        script: Script,
        node: Node,
        context: CommandContext,
        stdin: LocatedText | None,
        more: Sequence[Node],
    ) -> LocatedText | None:
        """The grammar runs some lines together, such as `A=1 B=2` and the next, so they are parted here."""
        lines: list[list[Node]] = [[]]
        for part in [*node.children, *more]:
            gap = script.between(lines[-1][-1].end_byte, part.start_byte).value if lines[-1] else ""
            lines += [[]] if "\n" in gap.replace("\\\n", "") else []
            lines[-1].append(part)
        return [self._simple_command(script, line, context, stdin) for line in lines][-1]

    def _simple_command(
        self, script: Script, parts: list[Node], context: CommandContext, stdin: LocatedText | None
    ) -> LocatedText | None:
        expander = self._expander(script, context)
        for redirect in (each for each in parts if each.type in _REDIRECTS):
            stdin = expander.input(redirect) or stdin
        settings = [each for each in parts if each.type == "variable_assignment"]
        nodes = [each for each in parts if each.type not in (*_REDIRECTS, "variable_assignment")]
        commands = expander.words(nodes)
        before = {n.value: self.variables.get(n.value) for s in settings for n in script.of(s).find(r"^\w+")}
        self._block(script, settings, context)
        outputs = [self.run(fields(command), context, stdin) for command in commands]
        for name, value in before.items() if nodes else ():
            self._set(name, value)
        return outputs[0] if len(outputs) == 1 else None

    def _redirected(
        self, script: Script, node: Node, context: CommandContext, stdin: LocatedText | None
    ) -> LocatedText | None:
        expander = self._expander(script, context)
        redirects = [each for each in node.children if each.type in _REDIRECTS]
        heredocs = [each for each in redirects if each.type == "heredoc_redirect"]
        redirects += [each for heredoc in heredocs for each in heredoc.children if each.type in _REDIRECTS]
        more: list[Node] = []
        targets: list[LocatedText] = []
        for redirect in redirects:
            stdin = expander.input(redirect) or stdin
            destination = redirect.children_by_field_name("destination")
            more += [*destination[1:], *redirect.children_by_field_name("argument")]
            paths = expander.string(destination[0]) if destination else ()
            targets += (
                paths if any(each.type in (">", ">>", "&>", "&>>") for each in redirect.children) else ()
            )
        # What follows a heredoc's first line is parsed as a part of it.
        right = [each for heredoc in heredocs for each in heredoc.children_by_field_name("right")]
        if right and any(each.type == "||" for heredoc in heredocs for each in heredoc.children):
            context = as_condition(context, True, script.of(right[0]).value)
        body = node.child_by_field_name("body")
        output = self._statement(script, body, context, stdin, more) if body else None
        for piped in (each for heredoc in heredocs for each in heredoc.children if each.type == "pipeline"):
            output = self._statement(script, piped, context, output)
        self._block(script, right, replace(context, conditional=True))
        appends = any(each.type == ">>" for redirect in redirects for each in redirect.children)
        for target in targets:
            # An echo into a log is no script, but a heredoc is, and so is whatever is named like one.
            keep = heredocs or posixpath.splitext(target.value)[1] in (".sh", ".py")
            content = output if keep else None
            if (
                content
                and appends
                and (earlier := self.reading.written.get(posixpath.basename(target.value)))
            ):
                content = join([earlier, content], "\n")
            note_output(self.reading, target, content, context)
        return output


def as_condition(
    context: CommandContext, otherwise: bool, then: str, *, tolerant: bool = True
) -> CommandContext:
    """Returns the context for a command that is a condition. With `otherwise`, `then` runs if it fails."""
    if otherwise and re.search(r"\b(exit|die|fail|fatal)\b(?! 0)", then) and "install " not in then:
        return replace(context, required=True, testing=False)
    if otherwise and tolerant and then in ("true", ":"):
        return replace(context, testing=True, required=False, caveat="the recipe goes on if it fails")
    return replace(context, testing=True, required=False) if otherwise else context


def after_failure(context: CommandContext, condition: str) -> CommandContext:
    """The context of what runs if a condition fails."""
    fallback = "it is only used if something else is missing" if _LOOKS_FIRST.search(condition) else ""
    return replace(context, conditional=True, caveat=context.caveat or fallback)


def _errors(node: Node) -> Iterator[Node]:
    inner = [] if node.is_error else [child for child in node.children if child.has_error]
    for child in inner:
        yield from _errors(child)
    if node.has_error and not inner:
        yield node
