"""Searching a ticket for the symptoms' wordings. Case, quotes and line wrapping make no difference."""

import re
import shlex
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from string import ascii_lowercase, ascii_uppercase

from packaging.utils import canonicalize_name

from builder.spec.environment import parsed
from builder.spec.load import load_spec, packaged_constraints
from builder.spec.model import Spec
from builder.spec.symptoms import PLACEHOLDER, WILDCARD, Symptom, longest_literal
from builder.tickets.paste.lines import Line

_QUOTES = re.compile(r"\\*['\"`\u2018\u2019\u201c\u201d]|\*\*|\\(?=_)|^[│╰─▶├× ]+")  # noqa: RUF001
_UV_MARKER = re.compile(r"\{[a-z_]+ [=!<>][^{}]*\}")  # As in name{sys_platform == 'linux'}>=1.
_FOLDED = str.maketrans(ascii_uppercase + "\n", ascii_lowercase + " ")
_KINDS = {
    "word": r"(?:\.\.?(?=/))?[\w/~][\w.+/~-]{0,400}",
    "name": r"[A-Za-z](?:[\w.]|-(?!\d)){0,99}",
    "version": r"\d[\w.+!]{0,80}",
    "number": r"\d{1,12}",
    "library": r"lib[\w+.-]{1,80}?\.so(?:\.\d{1,9}){0,4}",
    "any": r"\S{1,400}",
    "text": r"[^\n]{1,400}",
}
_STARTS = {"any": r"(?<!\S)", "name": r"(?<![\w.+%-])"}
_ANY_TEXT = r"[\s\S]{0,400}?"
_BEFORE, _AFTER = 900, 1400
# A log repeats one error many times. These bound the work for each wording.
_MOST_TRIES, _MOST_VALUES = 2000, 8
_LEVEL = re.compile(
    r"(?P<mild>warn(?:ing)?\b|\b(?-i:INFO|DEBUG)\b|^[WI]\d{4} |skipping)|error\b|exception\b", re.I
)
_GOES_ON = re.compile(
    r"\bfall(?:ing|s)? ?back\b|\bignor(?:e|ed|ing)\b|\bwill (?:not )?(?:use|be disabled)\b", re.I
)
_OPTIONAL = re.compile(r"\[\[(.*?)\]\](?!\])")
_UNKNOWN = {"package": "a package", "installed": "a package"}
NAME = re.compile(r"[A-Za-z0-9][\w.-]*", re.A)


@dataclass(frozen=True)
class Occurrence:
    line: int
    """The number of the line that holds the wording's longest plain part."""
    values: Mapping[str, str]
    length: int
    """How many plain characters the wording has. The more, the more it says."""


@dataclass(frozen=True)
class Sighting(Occurrence):
    name: str
    symptom: Symptom
    lines: tuple[int, ...]
    """The error's line, then the one that met `also`."""
    in_warning: bool
    """Whether it stands in a warning, after which the program went on."""
    is_ignored: bool
    """Whether that warning says that the program does without."""

    @property
    def proved_versions(self) -> dict[str, str]:
        pairs = ((fill(a, self.values), fill(b, self.values)) for a, b in self.symptom.proves.items())
        return {canonicalize_name(a): b.lower() for a, b in pairs if NAME.fullmatch(a) and parsed(b)}


def symptoms_of(spec: Spec) -> Mapping[str, Symptom]:
    """Returns the project's symptoms. One that extends no packaged constraints still gets theirs."""
    packaged = packaged_constraints()
    if any(folder.samefile(packaged) for folder in (spec.folder, *spec.parents)):
        return spec.symptoms
    return {**load_spec(packaged).symptoms, **spec.symptoms}


def find_sightings(lines: Sequence[Line], symptoms: Mapping[str, Symptom]) -> Iterator[Sighting]:
    """Yields each symptom once for each set of values, at a line that is no warning if there is one."""
    text, by_number = TicketText(lines), {line.number: line for line in lines}
    for name, symptom in symptoms.items():
        found = [each for wording in symptom.lines for each in text.find(wording)]
        also = text.first(symptom.also) if found else None
        if not found or text.first(symptom.unless) or (symptom.also and not also):
            continue
        mild = {each.line: _is_warning(by_number[each.line]) for each in found}
        seen: set[object] = set()
        for each in sorted(found, key=lambda each: (mild[each.line], each.line, -each.length)):
            if seen.isdisjoint(keys := {each.line, tuple(each.values.items())}):
                seen |= keys
                values = {**(also.values if also else {}), **each.values}
                shown = (each.line, also.line) if also else (each.line,)
                ignored = bool(_GOES_ON.search(by_number[each.line].text[:600]))
                yield Sighting(each.line, values, each.length, name, symptom, shown, mild[each.line], ignored)


def _is_warning(line: Line) -> bool:
    text = line.text[:600]
    level = _LEVEL.search(f"{line.prefix} {text}".strip())
    return bool((level and level["mild"]) or _GOES_ON.search(text)) and not re.search(r"(?i)\bfatal\b", text)


def fill(template: str, values: Mapping[str, str], *, quote: bool = False) -> str:
    """Returns the text with its values put in. With `quote`, each stays one word of a shell command."""

    def optional(part: re.Match[str]) -> str:
        return part[1] if all(name in values for name, _ in PLACEHOLDER.findall(part[1])) else ""

    def value(placeholder: re.Match[str]) -> str:
        name = placeholder["name"]
        if name not in values:
            return name.upper() if quote else _UNKNOWN.get(name, "one that is not shown")
        return shlex.quote(values[name]) if quote else values[name]

    return PLACEHOLDER.sub(value, _OPTIONAL.sub(optional, template))


class TicketText:
    def __init__(self, lines: Sequence[Line]) -> None:
        plain = [(e.number, text) for e in lines if (text := _plain(_UV_MARKER.sub("", _with_level(e))))]
        self._numbers = [number for number, _ in plain]
        self._starts = [0, *accumulate(len(text) + 1 for _, text in plain)]
        self._text = "\n".join(text for _, text in plain)
        self._folded = self._text.translate(_FOLDED)

    def find(self, wording: str) -> Iterator[Occurrence]:
        """Yields the places where the wording occurs, in order. It stops after several different ones."""
        literal = _plain(longest_literal(wording)).translate(_FOLDED)
        position, length = -1, len(WILDCARD.sub(lambda each: (each["choices"] or "").split("|")[0], wording))
        seen: set[tuple[str, ...]] = set()
        for _ in range(_MOST_TRIES):
            if (position := self._folded.find(literal, position + 1)) < 0 or len(seen) == _MOST_VALUES:
                return
            window = max(0, position - _BEFORE), position + _AFTER
            for match in _compiled(wording).finditer(self._text, *window):
                if match.start() <= position < match.end():
                    values = {name: _trimmed(value) for name, value in match.groupdict().items()}
                    seen.add(tuple(values.values()))
                    yield Occurrence(self._numbers[bisect_right(self._starts, position) - 1], values, length)
                if match.end() > position:
                    break

    def first(self, wordings: Sequence[str]) -> Occurrence | None:
        return next((found for wording in wordings for found in self.find(wording)), None)


def _with_level(line: Line) -> str:
    """Returns the text, with pip's "ERROR:" put back if that was taken for a log's prefix."""
    level = re.search(r"\b(?:ERROR|WARNING): ?$", line.prefix)
    return f"{level[0]} {line.text}" if level else line.text


def _plain(text: str) -> str:
    return " ".join(_QUOTES.sub("", text).replace("\\n", " ").split())


def _trimmed(value: str) -> str:
    value = value.rstrip(".,;: ")
    return value[:-1] if value.endswith(")") and "(" not in value else value


@cache
def _compiled(wording: str) -> re.Pattern[str]:
    wording, parts, end = _plain(wording), [], 0
    for wildcard in WILDCARD.finditer(wording):
        parts.append(_literal(wording[end : wildcard.start()]))
        end = wildcard.end()
        if wildcard["name"]:
            kind = wildcard["kind"] or "word"
            lazy = "?" if kind == "text" and end < len(wording) else ""
            # A leading placeholder starts where its word does, which also keeps the search linear.
            start = "" if wildcard.start() else _STARTS.get(kind, r"(?<![\w.+/~-])")
            parts.append(f"{start}(?P<{wildcard['name']}>{_KINDS[kind]}{lazy})")
        elif wildcard["choices"]:
            parts.append(f"(?:{'|'.join(map(_literal, wildcard['choices'].split('|')))})")
        else:
            parts.append(_ANY_TEXT)
    return re.compile("".join(parts) + _literal(wording[end:]), re.IGNORECASE)


def _literal(text: str) -> str:
    return r"\s".join(map(re.escape, text.split(" ")))
