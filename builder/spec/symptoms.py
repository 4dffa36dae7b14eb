"""Symptoms: the software's own error lines, each with what it proves and how to fix it."""

import re
from typing import Literal, Self

from pydantic import model_validator

from builder.spec.fields import Id, OneOrMore, Requirements, Table
from builder.spec.rules import Scope

PLACEHOLDER = re.compile(r"\{(?P<name>[a-z_]+)(?::(?P<kind>\w+))?\}")
WILDCARD = re.compile(rf"{PLACEHOLDER.pattern}|\{{(?P<choices>[^{{}}]*\|[^{{}}]*)\}}|\s?\.\.\.\s?")
KINDS = ("word", "name", "version", "number", "library", "any", "text")
MACHINE_FACTS = ("cuda", "toolkit", "python", "glibc", "driver")
"""Placeholders that prove the fact of that name."""
KNOWN_VALUES = (*MACHINE_FACTS, "gpu", "sm", "major", "package", "installed", "framework", "image", "index")
"""What a symptom's texts may use besides its own placeholders."""

_SHORTEST_LITERAL = 3

Wordings = OneOrMore[str]
Reasoning = Literal[
    "library",
    "symbol",
    "module",
    "name",
    "argument",
    "package",
    "library-version",
    "compiler-target",
    "gpu-code",
    "driver",
    "conflict",
    "no-wheel",
    "image-tag",
]


class Symptom(Table):
    lines: Wordings
    """Wordings of the error, of which one must occur. {name} is a word, {a|b} a choice, and ... any text."""
    also: Wordings = ()
    """If given, one of these must occur somewhere in the ticket too."""
    unless: Wordings = ()
    """None of these may occur in the ticket."""
    installed: Requirements = ()
    """If given, the ticket must show one of these."""
    when: Scope = Scope()
    """The ticket must show that this holds."""
    warning: bool = False
    """Whether the software prints this as a warning. Other symptoms count only outside warnings."""
    vague: bool = False
    """Whether it commonly follows from another fault, whose symptom then comes first."""

    check: Id
    """The kind of fault, as findings name it."""
    sure: Literal["certain", "likely"] = "certain"
    """Whether the line shows that the environment is at fault, which makes the finding an error."""
    cause: str
    """{name} is a placeholder or a known value. Text in [[ ]] is left out if a value in it is unknown."""
    packages: OneOrMore[str] = ()
    """The packages to blame. {package} is the one that the traceback ends in."""
    proves: dict[str, str] = {}
    """Packages that the line shows to be installed, each with its version."""
    why: str = ""
    fix: str
    candidates: tuple[str, ...] = ()
    """The possible reasons, where the line cannot decide among them."""
    ask: str = ""
    """The one command that settles it."""
    rule: Id | None = None
    """A rule whose finding is the cause, if the ticket shows enough to break that rule."""
    reasoning: Reasoning | None = None
    """The kind of fact that the line states. The published wheels are asked about it."""
    source: str = ""
    """Where the wording comes from."""

    @model_validator(mode="after")
    def _placeholders_agree(self) -> Self:
        known = set(KNOWN_VALUES)
        for wording in (*self.lines, *self.also, *self.unless):
            found = PLACEHOLDER.findall(wording)
            if len(longest_literal(wording).strip("'\"` ")) < _SHORTEST_LITERAL:
                raise ValueError(f"{wording!r} needs at least {_SHORTEST_LITERAL} plain characters in a row")
            if wrong := [kind for _, kind in found if kind and kind not in KINDS]:
                raise ValueError(f"{wording!r} has the kind {wrong[0]}; use one of: {', '.join(KINDS)}")
            if len(dict(found)) < len(found):
                raise ValueError(f"{wording!r} has one placeholder twice")
            known.update(dict(found))
        texts = (self.cause, self.why, self.fix, self.ask, *self.packages, *self.candidates)
        used = PLACEHOLDER.findall(" ".join((*texts, *self.proves, *self.proves.values())))
        if unknown := [name for name, _ in used if name not in known]:
            raise ValueError(f"{{{unknown[0]}}} is in none of its wordings, and is no known value")
        return self


def longest_literal(wording: str) -> str:
    """Returns the longest stretch of a wording that has no placeholder, choice or wildcard."""
    return max(WILDCARD.sub("\0", wording).split("\0"), key=len)
