"""The defaults of flags and variables that differ between two versions of a stack."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from builder.deploy.recipes.recipe import Flag, Recipe
from builder.inventory.harmless import HIDDEN, shareable
from builder.surface.argparse_model import Option
from builder.surface.flags import ServerParser
from builder.surface.variables import Variables

# Beside what `shareable` knows, a plain word is harmless under these names, and a short number under any.
_TAKES_WORD = re.compile(
    r"(?i)(.*[-_.])?(method|strategy|layout|precision|algo|kernel|device|arch|type|mode|role|version|modules"
    r"|location|path|route|host|addr|ip|connector|warmup)"
)
_WORD = re.compile(r"(?i)([a-z_./-]{1,24}\d{0,3}){1,4}|[\d.:, ]{1,16}")
_NUMBER = re.compile(r"\d{1,5}(\.\d{1,5})?")
_SECRET = re.compile(r"(?i)key|token(?!s|iz)|secret|pass|auth|cred")
"""Under these names neither is: a PIN is a short number too."""


@dataclass
class ChangedDefault:
    name: str
    before: Any
    after: Any
    computed: str = ""
    """The side, "before" or "after", on which the server works the value out as it starts."""
    moved: bool = False
    """Whether the old value only moved into a fallback, which is no change."""
    unset_in: list[str] = field(default_factory=list)
    """The recipes that leave it to the default."""
    options: tuple[Option, Option] | None = None

    def shown(self, side: str) -> str:
        value = self._harmless(getattr(self, side))
        text = value if isinstance(value, str) and value else json.dumps(value)
        return "computed at start" if self.computed == side else text

    def _harmless(self, value: Any) -> Any:
        """Returns a default, unless it is text that a patched image may keep a credential in."""
        if isinstance(value, list):
            return list(map(self._harmless, value))
        if isinstance(value, dict):
            return {key: self._harmless(each) for key, each in value.items()}
        if not isinstance(value, str) or any(value in each.choices for each in self.options or ()):
            return value
        is_plain = _NUMBER.fullmatch(value) or (_TAKES_WORD.fullmatch(self.name) and _WORD.fullmatch(value))
        if is_plain and not _SECRET.search(self.name):
            return value
        return HIDDEN if shareable(self.name, value) == HIDDEN else value

    def to_json(self) -> dict[str, Any]:
        values = {side: self._harmless(getattr(self, side)) for side in ("before", "after")}
        return {"name": self.name, **values, "computed": self.computed or None, "unset_in": self.unset_in}

    def is_set_by(self, recipe: Recipe, parser: ServerParser) -> bool:
        """Returns whether a recipe sets it. A flag must be given to each server."""
        if not self.options:
            return self.name in recipe.variables
        dest, servers = self.options[1].dest, [each for each in recipe.servers if not each.is_override]
        key = self.name.partition(".")[2]

        def sets_it(flag: Flag) -> bool:
            option = None if flag.off else parser.option(flag.name)
            return option is not None and option.dest == dest and key in str(flag).replace("-", "_")

        return all(any(map(sets_it, server.flags)) for server in servers or recipe.servers)


def flag_defaults(old: ServerParser, new: ServerParser) -> Iterator[ChangedDefault]:
    seen: set[str] = set()
    for name, now in sorted(new.options.items(), key=lambda each: not each[0].startswith("--")):
        was = old.options.get(name)
        if not was or now.dest in seen or any(each.refusal or each.nargs == "unknown" for each in (was, now)):
            continue
        seen.add(now.dest)
        # A deprecated spelling that stores into another flag has no default of its own.
        if was.dest != now.dest and (was.deprecation or now.deprecation):
            continue
        for key, (value, computed) in now.keys.items():
            # None and a marker object both leave a field to be worked out, and both have no value here.
            if was.keys.get(key, now.keys[key])[0] != value:
                side = "after" if computed else "before" if was.keys[key][1] else ""
                yield ChangedDefault(f"{name}.{key}", was.keys[key][0], value, side, options=(was, now))
        before, after = (each.fallback if each.default is None else each.default for each in (was, now))
        if (was.default, was.computed) == (now.default, now.computed) and (before == after or before is None):
            continue
        if was.computed and now.computed:
            continue
        is_open = [each.computed or (each.resolved and each.fallback is None) for each in (was, now)]
        side = "before" if is_open[0] else "after" if is_open[1] else ""
        yield ChangedDefault(name, before, after, side, before == after and not side, options=(was, now))


def variable_defaults(old: Variables, new: Variables) -> Iterator[ChangedDefault]:
    for name, now in new.table.items():
        was = old.table.get(name)
        if not was or (was.computed and now.computed):
            continue
        if was.declared and now.declared:
            differs = (was.default, was.computed) != (now.default, now.computed)
        else:
            differs = not (was.computed or now.computed) and _meaning(was.default) != _meaning(now.default)
        if differs:
            computed = "after" if now.computed else "before" if was.computed else ""
            yield ChangedDefault(name, was.default, now.default, computed)


def _meaning(default: Any) -> str:
    """Returns one spelling for a default, which `os.getenv` has as text and a declaration as a value."""
    text = str(default or 0).lower().removesuffix(".0")
    return {"true": "1", "false": "0"}.get(text, text)
