"""Shell scripts as values. Text is always quoted, so it can never become syntax."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from builder.errors import BadInput

WIDTH = 100
_INDENT = "    "
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# What a shell takes for syntax where it expects a program's name.
_RESERVED = re.compile(
    r"case|coproc|do|done|elif|else|esac|fi|for|function|if|in|select|then|time|until|while|.*=.*", re.S
)


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise BadInput(f"{name!r} cannot be the name of a variable")
    return name


@dataclass(frozen=True)
class Var:
    """A variable's value, as one word."""

    name: str

    def __post_init__(self) -> None:
        checked_name(self.name)


Text = str | Var | tuple[str | Var, ...]
"""A tuple's parts are joined."""


@dataclass(frozen=True, init=False)
class Command:
    words: tuple[Text, ...]

    def __init__(self, program: str, *arguments: Text) -> None:
        object.__setattr__(self, "words", (program, *arguments))


@dataclass(frozen=True)
class Export:
    name: str
    value: Text


@dataclass(frozen=True)
class Comment:
    text: str


Statement = Command | Export | Comment


def script(statements: Iterable[Statement]) -> str:
    """Returns POSIX shell that stops at the first error."""
    return "".join(f"{line}\n" for line in ["set -eu", *map(_statement, statements)])


def chain(statements: Sequence[Statement]) -> str | None:
    """Returns `a && b`, or None unless all statements are commands whose words need no quoting."""
    commands = [each.words for each in statements if isinstance(each, Command)]
    plain = all(word == _quote(word) for words in commands for word in words)
    if not (commands and plain and len(commands) == len(statements) and str(commands[0][0])[0] != "-"):
        return None
    lines = [wrap(_phrases(words), indent=len(_INDENT + "&& ")) for words in commands]
    joined = " && ".join(lines)
    return joined if len(_INDENT + joined) <= WIDTH else f" \\\n{_INDENT}&& ".join(lines)


def comment(text: str) -> str:
    return "\n".join(f"# {line}".rstrip() for line in text.splitlines() or [""])


def parts(text: Text) -> tuple[str | Var, ...]:
    return text if isinstance(text, tuple) else (text,)


def wrap(words: Iterable[str], indent: int = 0) -> str:
    """Returns the words on lines of a readable width, joined by continuations."""
    lines: list[str] = []
    for word in words:
        if lines and len(lines[-1]) + len(word) + len("  \\") <= WIDTH - indent:
            lines[-1] += f" {word}"
        else:
            lines.append(_INDENT + word if lines else word)
    return " \\\n".join(lines)


def _statement(statement: Statement) -> str:
    match statement:
        case Command(words):
            return wrap(_phrases(words))
        case Export(name, value):
            return f"export {checked_name(name)}={_quote(value)}"
        case Comment(text):
            return comment(text.replace("\0", ""))


def _phrases(words: tuple[Text, ...]) -> Iterator[str]:
    """Yields quoted words. A long option stays on one line with the word after it."""
    program, *rest = map(_quote, words)
    yield f"'{program}'" if program == words[0] and _RESERVED.fullmatch(program) else program
    while rest:
        paired = rest[0].startswith("--") and len(rest) > 1 and not rest[1].startswith("-")
        yield " ".join(rest[: 1 + paired])
        del rest[: 1 + paired]


def _quote(word: Text) -> str:
    quoted = []
    for part in parts(word):
        if isinstance(part, Var):
            quoted.append(f'"${part.name}"')
        elif "\0" in part:
            raise BadInput(f"{part!r} has a NUL character, which no program can be given")
        else:
            quoted.append(shlex.quote(part))
    return "".join(quoted) or "''"
