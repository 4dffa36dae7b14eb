"""What a recipe sets: server flags, environment variables and package versions. It is read, never run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from packaging.utils import canonicalize_name

from builder.errors import BadInput
from builder.files import read_text
from builder.spec.support import RecipeSources

MAX_RECIPE_BYTES = 2**20

_COMMENT = re.compile(r"(?<!\S)#.*")
_FLAG = re.compile(r"(?<![\w-])--[A-Za-z][\w-]*")
_EXPANDED = re.compile(r"\$\{?([A-Za-z_]\w*)")
_ASSIGNED = re.compile(r"(?<![\w-])([A-Za-z_]\w*)\+?=(\([^()]*\)|\"[^\"]*\"|'[^']*')")
_PIN = re.compile(r"(?<![\w.-])([A-Za-z][\w.-]*)(?:\[[\w,-]+\])?==(\d[\w.+]*)")


@dataclass
class Recipe:
    """Each name with the first line that has it."""

    source: str
    flags: dict[str, int] = field(default_factory=dict)
    loose_flags: dict[str, int] = field(default_factory=dict)
    """Every flag in the text, whichever program it is for."""
    keys: dict[str, int] = field(default_factory=dict)
    """Every YAML key, spelled as a flag."""
    variables: dict[str, int] = field(default_factory=dict)
    expanded: set[str] = field(default_factory=set)
    """Variables that the recipe itself reads, which may be no concern of the server's."""
    versions: dict[str, tuple[str, int]] = field(default_factory=dict)


def read_recipe(path: Path, sources: RecipeSources) -> Recipe:
    """YAML by its suffix. Anything else is read as a shell script."""
    text = read_text(path, MAX_RECIPE_BYTES).replace("\r\n", "\n")
    recipe = Recipe(str(path))
    code = _COMMENT.sub("", text)
    recipe.expanded = set(_EXPANDED.findall(code))
    for number, line in enumerate(code.split("\n"), start=1):
        for name in re.findall(r"(?<![\w${])[A-Z][A-Z0-9_]+\b", line):
            if name.startswith(sources.prefixes):
                recipe.variables.setdefault(name, number)
        for flag in _FLAG.findall(line):
            recipe.loose_flags.setdefault(flag, number)
        for name, version in _PIN.findall(line):
            if canonicalize_name(name) in sources.versions.values():
                recipe.versions[canonicalize_name(name)] = (version, number)
    commands = [code]
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        seen: set[tuple[int, bool]] = set()
        try:
            documents = [each for each in yaml.compose_all(text, Loader=yaml.SafeLoader) if each]
            commands = [each for node in documents for each in _walk(node, (), recipe, sources, seen)]
        except (yaml.YAMLError, RecursionError) as error:
            raise BadInput(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    for flag in (flag for each in commands for flag in _command_flags(each, sources)):
        recipe.flags.setdefault(flag, recipe.loose_flags.get(flag, 1))
    return recipe


def _walk(
    node: yaml.Node,
    keys: tuple[str, ...],
    recipe: Recipe,
    sources: RecipeSources,
    seen: set[tuple[int, bool]],
) -> Iterator[str]:
    """Notes the flags and versions that keys give, and yields every text that may be a command."""
    in_section = any(key in sources.sections for key in keys)
    if (id(node), in_section) in seen:
        return
    seen.add((id(node), in_section))
    if isinstance(node, yaml.ScalarNode):
        if package := next(
            (p for at, p in sources.versions.items() if f".{'.'.join(keys)}".endswith(f".{at}")), None
        ):
            recipe.versions[package] = (node.value, node.start_mark.line + 1)
        yield _COMMENT.sub("", node.value)
    elif isinstance(node, yaml.SequenceNode):
        yield _words(node)
        for item in node.value:
            yield from _walk(item, keys, recipe, sources, seen)
    else:
        children = {str(key.value): value for key, value in node.value}
        yield " ".join(_words(children[key]) for key in ("entrypoint", "command", "args") if key in children)
        for key, value in node.value:
            name = str(key.value)
            flag = "--" + name.lstrip("-").replace("_", "-")
            if not isinstance(value, yaml.MappingNode):
                recipe.keys.setdefault(flag, key.start_mark.line + 1)
            if in_section and name != "<<" and not _holds_flags(value, keys, sources):
                recipe.flags.setdefault(flag, key.start_mark.line + 1)
            else:
                yield from _walk(value, keys if name == "<<" else (*keys, name), recipe, sources, seen)


def _holds_flags(value: yaml.Node, keys: tuple[str, ...], sources: RecipeSources) -> bool:
    """Directly under a section, a table or an empty key is a role, such as prefill. Deeper, it is a value."""
    return keys[-1] in sources.sections and (
        isinstance(value, yaml.MappingNode) or value.tag.endswith(":null")
    )


def _words(node: yaml.Node) -> str:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return " ".join(_COMMENT.sub("", each.value) for each in items if isinstance(each, yaml.ScalarNode))


def _command_flags(script: str, sources: RecipeSources) -> Iterator[str]:
    """The flags after a server's command, with those of the shell variables that it expands."""
    if not any(command in script for command in sources.commands):
        return
    script = re.sub(r"\\[ \t]*\n", " ", script)
    values: dict[str, str] = {}
    for name, value in _ASSIGNED.findall(script):
        values[name] = f"{values.get(name, '')} {value}"
    # An array's items stand on lines of their own, with no backslash.
    script = _ASSIGNED.sub(
        lambda match: match[0].replace("\n", " ") + "\n" * match[2].startswith("("), script
    )
    for command in sources.commands:
        for match in re.finditer(
            rf"{re.escape(command)}(?![\w.])((?:[^\n;|&$]|\$(?!\()|\$\([^()]*\))*)", script
        ):
            texts = [match[1]]
            followed: set[str] = set()
            for text in texts:
                yield from _FLAG.findall(re.sub(r"\$\([^()]*\)", "", text))
                names = set(_EXPANDED.findall(text)) - followed
                followed |= names
                texts += [values[name] for name in sorted(names) if name in values]
