"""What the new version makes of a recipe's variables, and the edits that keep a renamed one working."""

import difflib
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from builder.deploy.reader.text import Location, Span
from builder.deploy.recipes.recipe import Assignment, Recipe, finding
from builder.errors import GpubakeError
from builder.findings import Finding, Severity
from builder.inventory.harmless import shareable
from builder.spec.model import Spec
from builder.surface.source import Source
from builder.surface.variables import Variable, converted, read_variables


@dataclass(frozen=True)
class Edit:
    """A change that is certain."""

    place: Location
    before: str
    after: str
    parts: tuple[tuple[Span, str, str], ...]
    """Each span of the file, with its old and its new text."""


class VariableJudge:
    def __init__(self, spec: Spec, old: Source | None, new: Source) -> None:
        self._stack, self._sources, self._old, self._new = spec.stack.name, spec.support.recipe, old, new
        self.before = old and read_variables(old, self._sources)
        self.after = read_variables(new, self._sources)
        self._states, self._problem = cache(self._find_states), cache(self._find_problem)

    def judge(self, name: str, recipe: Recipe) -> tuple[Finding | None, list[Edit]]:
        """Returns no finding for a variable that is simply read, or that only the recipe itself uses."""
        was, now = self._states(name)
        source, renamed = (self._new, now) if now.successor or now.read or not self._old else (self._old, was)
        edits: list[Edit] = []
        if renamed.successor and not now.refusal and self._states(renamed.successor)[1].read:
            problem, edits = self._rename(name, renamed, source, recipe)
        elif (found := self._problem(name)) and (was.read or now.refusal or name not in recipe.expanded):
            problem = found
        else:
            return None, []
        problem = replace(problem, message=f"{name} {problem.message}", packages=(self._stack,))
        return problem.at(recipe.variables[name]), edits

    def is_read(self, name: str) -> bool:
        return self._states(name)[1].read

    def _find_states(self, name: str) -> tuple[Variable, Variable]:
        was = self.before.of(name, self._sources) if self.before else Variable()
        return was, self.after.of(name, self._sources)

    def _find_problem(self, name: str) -> Finding | None:
        (was, now), new, fix = self._states(name), self._new.name, "take it out"
        if now.refusal:
            return finding("error", f"is refused at start by {new}", now.refusal, fix)
        if now.read:
            is_deprecated = re.search("(?i)deprecated", now.warning)
            return finding("warning", f"is deprecated in {new}", now.warning) if is_deprecated else None
        if now.warning:
            return finding("warning", f"does nothing in {new}, which only warns of it", now.warning, fix)
        read = [each for each, variable in self.after.table.items() if variable.read]
        close = [each for each in read if each.partition("_")[2] == name.partition("_")[2]]
        close = close or difflib.get_close_matches(name, read, n=1, cutoff=0.9)
        why = f"nothing in {self._stack} reads it, though another package may"
        if self._old:
            unread = "read it only to warn" if was.warning else "did not read it either"
            before = "read it" if was.read else unread
            why += f"; {self._old.name} {before}" + (f": {was.warning}" if was.warning else "")
        for other in close[:1]:
            is_opposite = ("DISABLE" in name) != ("DISABLE" in other)
            fix = f"it reads {other}{', which has the opposite sense' * is_opposite}; did you mean that?"
        if now.declared:
            return finding("warning", f"is declared in {new}, but never read", why, fix)
        known = was.read or was.declared or was.warning or was.refusal
        return finding("warning", f"is gone from {new}" if known else f"does nothing in {new}", why, fix)

    def _rename(self, name: str, old: Variable, source: Source, recipe: Recipe) -> tuple[Finding, list[Edit]]:
        """A rename that cannot be made with certainty is an error, unless the old name still works."""
        given = [each for each in recipe.assignments if each.name.value == name]
        values = [self._value(each, old, source) for each in given]
        successor = old.successor
        settings = dict.fromkeys(f"{successor}={shareable(successor, v)}" for v in values if v is not None)
        edits = [e for each, value in zip(given, values, strict=True) if (e := _edit(each, successor, value))]
        others = {each.value.value for each in recipe.assignments if each.name.value == successor}
        text = given[0].name.first.source.text if given else ""
        mentions = len(re.findall(rf"\b{name}\b", re.sub(r"(?m)(^|\s)#.*", "", text)))
        in_place = all(each.place.file == recipe.source for each in edits) and not recipe.has_other_servers
        certain = 0 < len(edits) == len(given) and len({e.parts for e in edits}) == mentions
        if certain := certain and in_place and successor not in recipe.variables:
            fix = f"set {' and '.join(settings)}, as `gpubake bump` does"
        elif is_twin := bool(values) and set(values) == others:
            fix = f"take it out, since the recipe sets {' and '.join(settings)} too"
        else:
            fix = f"set {' and '.join(settings) or successor} in its place"
        why = f"{source.name} passes on its {'converted ' * old.converts}value"
        if source is self._new:
            return finding("warning", f"is deprecated in {source.name}", why, fix), edits if certain else []
        severity: Severity = "warning" if certain or is_twin else "error"
        message, why = f"is renamed to {successor}", f"{why}, and {self._new.name} ignores it"
        return finding(severity, message, why, fix), edits if certain else []

    def _value(self, given: Assignment, renamed: Variable, source: Source) -> str | None:
        """Returns the value that the new name needs, or None if that cannot be told."""
        name, value = given.name.value, given.value.value
        if not renamed.converts:
            return value
        with suppress(GpubakeError):
            if given.value.known:
                return converted(source, self._sources, name, renamed.successor, value) or None
        return None


def _edit(given: Assignment, name: str, value: str | None) -> Edit | None:
    """Returns the edit, if the file holds the name as plain text, and beside it any value that changes."""
    at, value_at, old = given.name.span, given.value.span, given.value.value
    if not at or value is None or given.name.first.uses:
        return None
    parts = [(at, given.name.value, name)]
    if value != old:
        text = given.name.first.source.text
        between = text[at.end : value_at.start] if value_at and not given.value.first.uses else ""
        if not value_at or not re.fullmatch(r"""["']?(=|:|\s|,?\s+["']?value["']?:)\s*["']?""", between):
            return None
        parts.append((value_at, old, value))
    settings = (given.name.value, old), (name, value)
    before, after = (f"{n}={shareable(n, v)}" if value != old else n for n, v in settings)
    return Edit(given.name.place, before, after, tuple(parts))
