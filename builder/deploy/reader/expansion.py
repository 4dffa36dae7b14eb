"""Shell words and variables: what a word may expand to, over all the branches that lead to it."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from builder.deploy.reader.reading import Reading
from builder.deploy.reader.text import EMPTY, LocatedText, Use, Value, combine, concatenate, join, through

BREAK = "\0"  # Parts an array's items, and the fields of a word.
QUOTES = "\x01"  # Keeps an empty quoted word from vanishing.
_MANY = 8

_SUBSTITUTIONS = ("command_substitution", "process_substitution")
_EXPANSIONS = ("simple_expansion", "expansion", "arithmetic_expansion", *_SUBSTITUTIONS)
_PARSER = Parser(Language(tree_sitter_bash.language()))


class Script:
    """Parsed shell text."""

    def __init__(self, text: LocatedText) -> None:
        self.text = text
        # The grammar lacks the <> redirection, and comments in backticks. These stand-ins keep every offset.
        source = text.value.encode(errors="replace").replace(b"<>", b">>")
        source = re.sub(rb"` ?#[^`\n]*`", lambda match: b" " * len(match[0]), source)
        self.root = _PARSER.parse(source).root_node
        self._offsets: dict[int, int] | None = None
        if not text.value.isascii():
            sizes = (len(character.encode(errors="replace")) for character in text.value)
            self._offsets = {byte: index for index, byte in enumerate(accumulate(sizes, initial=0))}

    def between(self, start_byte: int, end_byte: int) -> LocatedText:
        if self._offsets:
            return self.text.cut(self._offsets[start_byte], self._offsets[end_byte])
        return self.text.cut(start_byte, end_byte)

    def of(self, node: Node) -> LocatedText:
        return self.between(node.start_byte, node.end_byte)

    def gap(self, before: Node, after: Node) -> str:
        """Returns the white space between two nodes. A continued line has none."""
        return self.between(before.end_byte, after.start_byte).value.replace("\\\n", "")


def either(values: Iterable[Value]) -> Value:
    """Returns the values that several branches may give. Of many, only those that add a word or a pair."""
    # A single word may be an image or a tag, and then each place that it is written in counts.
    filled = (text for value in values for text in value if text.value.strip(BREAK))
    texts = list({(t, re.fullmatch(r"[^\s\0]+", t.value) and t.first[1:3]): t for t in filled}.values())
    if len(texts) <= _MANY:
        return tuple(texts) or EMPTY
    kept, seen = [], set[tuple[str, str]]()
    for text in sorted(texts, key=lambda each: -len(each.value)):
        words = re.findall(r"[^\s\0]+", text.value)
        pairs = {(a, "" if b.startswith("--") else b) for a, b in zip(words, [*words[1:], ""], strict=False)}
        if not pairs <= seen:
            kept.append(text)
            seen |= pairs
    return tuple(kept) or EMPTY


def fields(text: LocatedText) -> list[LocatedText]:
    return [each.without(QUOTES) for each in text.find(f"[^{BREAK}]+")]


def as_array(words: Iterable[LocatedText]) -> Value:
    return (join((word if word.value else word.spelled(QUOTES) for word in words), BREAK),)


def as_string(text: LocatedText) -> LocatedText:
    return LocatedText(text.value.replace(BREAK, " "), text.marks).without(QUOTES)


def _split(value: Value) -> Value:
    texts = map(as_string, value)
    return tuple(LocatedText(re.sub(r"[ \t\n]", BREAK, each.value), each.marks) for each in texts)


@dataclass
class Expander:
    reading: Reading
    script: Script
    variables: ChainMap[str, Value]
    substitute: Callable[[Node], LocatedText | None]
    """Reads the commands in $(...), and gives their output."""

    def words(self, nodes: Sequence[Node]) -> Value:
        """The nodes as an array."""
        parts: list[Value] = []
        for index, node in enumerate(nodes):
            parts += [(LocatedText(BREAK),)] if index and self.script.gap(nodes[index - 1], node) else []
            parts += [self.word(node)] if node.type != "comment" else []
        return combine(parts)

    def string(self, node: Node) -> Value:
        """The node as one string, as in an assignment."""
        return tuple(map(as_string, self.word(node, quoted=True)))

    def word(self, node: Node, *, quoted: bool = False) -> Value:
        self.reading.step()
        text = self.script.of(node)
        if node.type in _EXPANSIONS:
            value = self._expansion(node, text, quoted)
            self.reading.step(sum(len(each.value) + len(each.marks) ** 2 // 20 for each in value) // 200)
            return value
        if node.type in ("raw_string", "ansi_c_string"):
            inner = text.cut(text.value.index("'") + 1, -1)
            if node.type == "ansi_c_string":
                inner = inner.replace(r"\\(.)", lambda m: {"n": "\n", "t": "\t"}.get(m[1], m[1]))
            return (inner if inner.value else text.spelled(QUOTES),)
        if node.type == "string":
            value = self.interpolated(node, node.start_byte + 1, node.end_byte - 1, escapes='$`"\\')
            return tuple(v if v.value or "@" in text.value else text.spelled(QUOTES) for v in value)
        if node.type == "brace_expression":
            return (self.reading.unknown(text),)
        if node.type == "array":
            keys = rf"(?<![^{BREAK}])\[[^]{BREAK}]+\]="  # Of an associative array.
            return tuple(each.without(keys) for each in self.words(node.named_children))
        if node.child_count:
            return self._sequence(node.children, quoted)
        return (text.without(r"\\\n|\\(.)"),)

    def interpolated(self, node: Node, start: int, end: int, *, escapes: str) -> Value:
        """The text of a double-quoted string or a heredoc."""
        parts: list[Value] = []
        for child in [*(each for each in node.children if each.type in _EXPANSIONS), None]:
            literal = self.script.between(start, child.start_byte if child else max(start, end))
            parts.append((literal.without(rf"\\\n|\\([{re.escape(escapes)}])"),))
            if child:
                # The grammar counts the spaces before some expansions as a part of them.
                parts += [(space,) for space in self.script.of(child).find(r"^\s+")]
                parts.append(self.word(child, quoted=True))
                start = child.end_byte
        return concatenate(parts)

    def _sequence(self, nodes: Sequence[Node], quoted: bool, *, split: bool = False) -> Value:
        parts: list[Value] = []
        for index, node in enumerate(nodes):
            if node.type == "concatenation":
                value = self._sequence(node.children, quoted, split=split)
            else:
                value = self.word(node, quoted=quoted)
            if index and split and node.start_byte > nodes[index - 1].end_byte:
                parts.append((LocatedText(" " if quoted else BREAK),))
            parts.append(_split(value) if split and not quoted and node.type == "word" else value)
        return concatenate(parts)

    def _expansion(self, node: Node, text: LocatedText, quoted: bool) -> Value:
        unknown: Value = (self.reading.unknown(text),)
        match = re.match(r"\s*\$\{?(\w+|[@*])(?:\[([^]]*)\])?(:?[-=+?]|:\d+\}$|\}?$)", text.value)
        if node.type in _SUBSTITUTIONS:
            if text.value.lstrip().startswith("$(("):  # Inside a default, the grammar sees a subshell here.
                return unknown
            output = self.substitute(node)
            value: Value = (output,) if output and node.type == "command_substitution" else unknown
            return value if quoted else _split(value)
        if not match:
            self.scan(node)
            return unknown
        name, operator = match[1], match[3].lstrip(":")
        self.reading.recipe.expanded.add(name)
        found, offset = self._look_up(name, match[2], operator), text.strip().first.offset
        found = found and through(found, Use(offset, name))
        if found and not quoted:
            found = _split(found)
        if operator not in ("-", "=", "+"):
            if found is None:
                self.reading.recipe.inherited.setdefault(name, text.place)
            return found or unknown
        sign = node.child_by_field_name("operator")
        rest = [each for each in node.children[:-1] if sign and each.start_byte >= sign.end_byte]
        given = through(self._sequence(rest, quoted, split=True), Use(offset, ""))
        if operator == "+":
            return EMPTY if found and not any(each.value for each in found) else given
        if found is None:
            value = given if any(as_string(each).value for each in given) else unknown
        elif all(each.known and as_string(each).value for each in found):
            value = found
        else:
            value = either([found, given])
        if operator == "=":
            self.variables[name] = tuple(map(as_string, value))
            self.reading.variable(text.cut(*match.span(1)), self.variables[name][-1])
            self.reading.images.note_setting(name, self.variables[name][-1])
        return value

    def _look_up(self, name: str, index: str | None, operator: str) -> Value | None:
        positional = name.isdecimal() or name in "@*"
        value = self.variables.get("@" if positional else name)
        if value is None or name == "0":
            return None
        if name.isdecimal() or (index or "").isdecimal():
            number = int((index or name)[:9]) - positional
            return either(tuple(fields(each)[number : number + 1]) for each in value)
        if index not in (None, "@", "*"):
            return None
        if operator[:1].isdecimal():
            if not positional and index is None:
                return None
            start = max(0, int(operator[:-1][:9]) - positional)
            value = tuple(as_array(fields(each)[start:])[0] for each in value)
        return tuple(map(as_string, value)) if "*" in (name, index) else value

    def scan(self, node: Node) -> None:
        """Reads the variables and commands inside a node whose own value is of no use."""
        for child in node.named_children:
            if child.type in _EXPANSIONS:
                self.word(child)
            elif child.type == "variable_name":
                self.reading.recipe.expanded.add(self.script.of(child).value)
            else:
                self.scan(child)

    def input(self, redirect: Node) -> LocatedText | None:
        """The text of a heredoc or a here-string."""
        if redirect.type == "herestring_redirect" and redirect.named_children:
            return self.string(redirect.named_children[-1])[0]
        parts = {each.type: each for each in redirect.children}
        if not (body := parts.get("heredoc_body")):
            return None
        if re.search("['\"\\\\]", self.script.of(parts.get("heredoc_start", body)).value):
            text = self.script.of(body)
        else:
            texts = self.interpolated(body, body.start_byte, body.end_byte, escapes="$`\\")
            text = max(texts, key=lambda each: len(each.value))
            if len(set(texts)) > 1:
                reason = "this heredoc differs by branch, and only its longest form was read"
                self.reading.note_missed(text, reason)
                if self.reading.mentions_server(text.value):
                    self.reading.note_unread(text.place, reason)
        text = LocatedText(text.value.replace(BREAK, " "), text.marks)
        return text.without(r"(?m)^\t+") if "<<-" in parts else text
