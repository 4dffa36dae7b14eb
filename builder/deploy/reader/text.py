"""Text that remembers where in which file each part of it was written, so that it can be edited there."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from builder.errors import BadInput

MAX_CHARACTERS = 4 * 2**20

# Each part that only a run could tell is one private-use character, so it survives quoting and parsing.
FIRST_UNKNOWN, LAST_UNKNOWN = 0xF0000, 0xFFFFD
UNKNOWN = re.compile(f"[{chr(FIRST_UNKNOWN)}-{chr(LAST_UNKNOWN)}]")

_QUOTED = r"""(?s)"((?:[^"\\]|\\.)*)"|'([^']*)'|\\(.)"""


class PastLimit(BadInput):
    """A file takes too much work to follow."""


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Span(NamedTuple):
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    text: str

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(end.end() for end in re.finditer(r"\r\n?|\n", self.text))]

    def place(self, offset: int) -> Location:
        return Location(self.name, bisect_right(self._line_starts, offset))


class Use(NamedTuple):
    """A use of a variable, at the offset of its `$`. A default such as `${A:-1}` has no name."""

    offset: int
    name: str


MIXED = Use(-1, "*")
"""Marks a part of a word whose other parts vary too, so that not all of its combinations were seen."""


class Mark(NamedTuple):
    """From `start` on, a text continues at `offset` of `source`."""

    start: int
    source: Source
    offset: int
    uses: tuple[Use, ...] = ()
    """The variables that brought this part here, innermost first."""


_NOWHERE = Mark(0, Source("", ""), 0)


@dataclass(frozen=True, slots=True)
class LocatedText:
    value: str = ""
    marks: tuple[Mark, ...] = field(default=(), compare=False)

    @classmethod
    def of_file(cls, name: str, text: str) -> "LocatedText":
        """Returns a file's text with every line end as a newline."""
        whole = cls(text, (Mark(0, Source(name, text), 0),)).without(r"\r(?=\n)")
        return cls(whole.value.replace("\r", "\n"), whole.marks)

    @property
    def known(self) -> bool:
        return not UNKNOWN.search(self.value)

    @property
    def first(self) -> Mark:
        return self.marks[0] if self.marks else _NOWHERE

    @property
    def place(self) -> Location:
        return self.first.source.place(self.first.offset)

    @property
    def span(self) -> Span | None:
        """Where its file holds the text in one piece, exactly as it is. Only such text can be edited."""
        _, source, offset, _ = self.first
        is_there = len(self.marks) == 1 and source.text.startswith(self.value, offset)
        return Span(offset, offset + len(self.value)) if is_there else None

    def runs(self) -> list["LocatedText"]:
        """Returns the pieces that the text was put together from."""
        starts = [mark.start for mark in self.marks]
        return [self.cut(start, end) for start, end in zip(starts, [*starts[1:], None], strict=False)]

    def spelled(self, value: str) -> "LocatedText":
        """Returns other text that stands in this text's place."""
        return LocatedText(value, self.marks[:1])

    def through(self, use: Use) -> "LocatedText":
        return LocatedText(self.value, tuple(Mark(*mark[:3], (*mark.uses, use)) for mark in self.marks))

    def cut(self, start: int, end: int | None = None) -> "LocatedText":
        value = self.value[start:end]
        if len(self.marks) == 1 and (only := self.marks[0]).start == 0:
            return LocatedText(value, (Mark(0, only.source, only.offset + max(0, start), only.uses),))
        first, last = (
            bisect_right(self.marks, index, key=lambda mark: mark.start)
            for index in (start, start + max(0, len(value) - 1))
        )
        marks = (
            Mark(max(0, at - start), source, offset + max(0, start - at), uses)
            for at, source, offset, uses in self.marks[max(0, first - 1) : last]
        )
        return LocatedText(value, tuple(marks))

    def strip(self) -> "LocatedText":
        return self.cut(len(self.value) - len(self.value.lstrip()), len(self.value.rstrip()))

    def find(self, pattern: str, group: int = 0) -> Iterator["LocatedText"]:
        """Yields one group of every match of a regular expression."""
        return (self.cut(*match.span(group)) for match in re.finditer(pattern, self.value))

    def replace(self, pattern: str, by: Callable[[re.Match[str]], "str | LocatedText"]) -> "LocatedText":
        """Returns the text with each match replaced. A plain string gets the location of its match."""
        parts, end = [], 0
        for match in re.finditer(pattern, self.value):
            new = by(match)
            parts.append(self.cut(end, match.start()))
            parts.append(self.cut(*match.span()).spelled(new) if isinstance(new, str) else new)
            end = match.end()
        return join([*parts, self.cut(end)]) if parts else self

    def without(self, pattern: str) -> "LocatedText":
        """Returns the text with each match left out, but for the group that took part in it."""
        return self.replace(pattern, lambda m: self.cut(*m.span(m.lastindex)) if m.lastindex else "")

    def words(self) -> list["LocatedText"]:
        """Splits and unquotes the text as a shell would, and expands nothing."""
        words = self.replace(r"\\\s", lambda _: " ").find(r"""(?s)(?:"(?:[^"\\]|\\.)*"|'[^']*'|\S)+""")
        return [word.without(_QUOTED).without(r'\\(")') for word in words]

    def decoded(self, value: str) -> "LocatedText":
        """Returns `value`, which is this text unquoted or folded, with the places of its words."""
        if value == self.value:
            return self
        parts, offset = [self.spelled("")], 0
        for token in re.findall(r"[\w-]+|[^\w\s-]+|\s+", value):
            found = -1 if token.isspace() else self.value.find(token, offset, offset + len(token) + 1000)
            offset = offset if found < 0 else found + len(token)
            parts.append(LocatedText(token) if found < 0 else self.cut(found, offset))
        return join(parts)


def join(parts: Iterable[LocatedText], between: str = "") -> LocatedText:
    values: list[str] = []
    marks: list[Mark] = []
    length, first = 0, LocatedText()
    for part in parts:
        first = first if first.marks else part
        for start, source, offset, uses in part.marks if part.value else ():
            marks += [Mark(0, source, offset, uses)] if length and not marks else []
            last = marks[-1] if marks else _NOWHERE
            if (last.source, last.offset - last.start, last.uses) != (source, offset - start - length, uses):
                marks.append(Mark(length + start, source, offset, uses))
        values.append(part.value)
        length += len(part.value) + len(between)
        if length > MAX_CHARACTERS and length > 2 * len(first.first.source.text):
            raise PastLimit(f"{part.place}: this expands past the limit of {MAX_CHARACTERS // 2**20} MiB")
    return LocatedText(between.join(values), tuple(marks) or first.marks[:1])


Value = tuple[LocatedText, ...]
"""Everything that a word or a variable may be, over all the branches that lead to it."""
EMPTY: Value = (LocatedText(),)


def combine(values: Sequence[Value], between: str = "") -> Value:
    """Joins values so that every possibility of each comes up, though not in every combination."""
    rows = range(max(map(len, values), default=1))
    return tuple(join((value[min(row, len(value) - 1)] for value in values), between) for row in rows)


def concatenate(values: Sequence[Value]) -> Value:
    """Combines the parts of one word. If several vary, combinations are missed, so no part may be edited."""
    if sum(len(value) > 1 for value in values) > 1:
        values = [through(value, MIXED) if len(value) > 1 else value for value in values]
    return combine(values)


def through(value: Value, use: Use) -> Value:
    return tuple(text.through(use) for text in value)
