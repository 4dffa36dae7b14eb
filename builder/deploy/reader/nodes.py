"""YAML and JSON as a tree that keeps its places, and Helm's templates. Nothing is built or rendered."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import yaml

from builder.deploy.reader.reading import Reading
from builder.deploy.reader.text import LAST_UNKNOWN, LocatedText, join
from builder.errors import BadInput
from builder.files import read_text, typing_slips

MAX_DEPTH = 200

KeyPath = tuple[str, ...]
"""The keys from a document's root. An item of a list has the empty key."""

_ACTION = (
    r"(?s)\{\{-? ?/\*(?:(?!\{\{-? ?/\*).)*?\*/ ?-?\}\}|\{%[^\n]{0,999}?%\}"
    r"|\$?\{\{(?:(?!\{\{|\n *(?:- |[\w.-]+:\s)).){0,999}?\}\}"
)
"""One action of a Helm or Jinja template, or a GitHub expression."""
_SILENT = re.compile(r"\{%|\{\{-?\s*(/\*|(if|else|end|range|with|define|block|fail)\b|\$\w+\s*:?=)")
_PROPERTIES = re.compile(r"(?:[&!]\S*(?:\s+|$)(?:#[^\r\n]*\s+)*)*(?:[|>][^\r\n]*)?")
_ESCAPE = r"""\\\n[ \t]*|\\(["\\/])|\\(?:x..|u....|U........|.)"""


@dataclass(eq=False)
class Node:
    source: LocatedText
    """The text that was parsed. `start` and `end` count in it."""
    start: int
    end: int
    scalar: str | None = None
    style: str = ""
    """A scalar's quote or block indicator, and `{` or `[` for a collection in flow style."""
    is_mapping: bool = False
    items: list["Node"] = field(default_factory=list)
    pairs: list["Pair"] = field(default_factory=list)
    """As written, so both branches of a template's `if` are there."""
    merged: dict[str, "Pair"] = field(default_factory=dict)
    """By key, with what `<<` brings."""
    aliases: int = 0

    def get(self, key: str) -> "Node | None":
        return self.merged[key].value if key in self.merged else None

    @property
    def entries(self) -> list["Pair"]:
        """The pairs that `<<` brings, and then the mapping's own."""
        own, written = [pair for pair in self.pairs if pair.name != "<<"], set(self.pairs)
        return [*(pair for pair in self.merged.values() if pair not in written), *own]

    def string(self, key: str) -> str:
        """Returns the scalar under a key, or an empty string."""
        return self.merged[key].string if key in self.merged else ""

    @property
    def is_null(self) -> bool:
        return not self.style and self.scalar in ("", "~", "null", "Null", "NULL")

    @property
    def written(self) -> LocatedText:
        return self.source.cut(self.start, self.end)

    @cached_property
    def text(self) -> LocatedText:
        """A scalar's value."""
        # It starts after its anchor, tag and block indicator.
        match, quoted = _PROPERTIES.match(self.source.value, self.start, self.end), self.style in ("'", '"')
        raw = text = self.source.cut((match.end() if match else self.start) + quoted, self.end - quoted)
        if self.style == "'":
            text = raw.without("'(')")
        elif self.style == '"':
            text = raw.replace(
                _ESCAPE, lambda m: raw.cut(*m.span(1)) if m[1] else yaml.safe_load(f'"{m[0]}"')
            )
        return text.decoded(self.scalar or "")

    def walk(self) -> Iterator[tuple["Node", KeyPath]]:
        """Yields each collection once, with the path of the place where it is written."""
        seen: set[Node] = set()
        stack: list[tuple[Node, KeyPath]] = [(self, ())]
        while stack:
            node, path = stack.pop()
            if node.scalar is None and node not in seen:
                seen.add(node)
                yield node, path
                children = [*((p.value, p.name) for p in node.pairs), *((item, "") for item in node.items)]
                stack += [(child, (*path, key)) for child, key in reversed(children)]


@dataclass(eq=False)
class Pair:
    key: Node
    value: Node
    end: int
    """Where the value, or the alias that stands for it, ends."""
    alias: LocatedText | None = None

    @property
    def name(self) -> str:
        return (self.key.scalar or "").strip()

    @property
    def string(self) -> str:
        """Its scalar, which is empty for a null or a collection."""
        return "" if self.value.is_null else self.value.scalar or ""


def parse_yaml(text: LocatedText) -> list[Node]:
    """Returns the root of each document. Raises BadInput for text that is no YAML."""
    try:
        return list(_documents(text))
    except yaml.YAMLError as error:
        index = mark.index if (mark := getattr(error, "problem_mark", None)) else 0
        near = "\n".join(text.value[: text.value.find("\n", index) % (len(text.value) + 1)].split("\n")[-2:])
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise BadInput(
            f"{text.cut(index).place}: this is neither YAML nor a Dockerfile nor a shell script: {problem}",
            ways_out=[*typing_slips(near), *["indent with spaces"] * bool(re.search(r"(?m)^ *\t", near))],
        ) from None


def without_actions(reading: Reading, text: LocatedText) -> LocatedText:
    """Makes YAML of a template without rendering it: all branches stay, and values become unknown."""
    gone = "\0"
    marked = text.replace(
        _ACTION, lambda m: gone if _SILENT.match(m[0]) else reading.unknown(text.cut(*m.span()))
    )
    lines: list[LocatedText] = []
    for line in marked.find(r".*\n|.+") if marked is not text else [text]:
        kept = line.without(gone)
        content, previous = kept.strip(), lines[-1].value if lines else ""
        if len(content.value) == 1 and not kept.known and not reading.shown(content.value).startswith("$"):
            lines += _output(reading, content, previous)
        elif content.value or gone not in line.value:
            lines.append(kept)
    return text if marked is text else join(lines)


def _output(reading: Reading, action: LocatedText, previous: str) -> list[LocatedText]:
    """Returns the line that stands for an action which has a line to itself: one more argument, or none."""
    many = reading.unknown(action.spelled(f"{action.value}[*]")).value
    if match := re.fullmatch(r"(\s*).*\\\s*", previous):
        return [action.spelled(f"{match[1]}{many} \\\n")]
    if match := re.fullmatch(r"(\s*)- +(?![\w.-]+:\s|[|>]).*\s*", previous):
        return [action.spelled(f"{match[1]}- {many}\n")]
    if re.fullmatch(r"[\s-]*(args|command):\s*", previous) or re.match(r"\s*--[a-z]", previous):
        reading.note_unread(action.place, f"cannot tell which arguments {action.value} gives")
    return []


def _documents(text: LocatedText) -> Iterator[Node]:
    anchors: dict[str | None, Node] = {}
    stack: list[Node] = []
    spaced = re.sub(r"(?m)^\t+|(?<=[:-])\t|\ufeff", lambda match: " " * len(match[0]), text.value)
    spaced = re.sub(r"\\u[dD][89a-fA-F]\w\w", r"\\ufffd", spaced)  # JSON has surrogates, and YAML has none.
    for event in yaml.parse(spaced, yaml.CSafeLoader):
        start, end = (mark.index if mark else 0 for mark in (event.start_mark, event.end_mark))
        if isinstance(event, yaml.CollectionStartEvent):
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            style = "[{"[is_mapping] if event.flow_style else ""
            stack.append(Node(text, start, end, style=style, is_mapping=is_mapping))
            anchors[event.anchor] = stack[-1]
            if len(stack) > MAX_DEPTH:
                raise BadInput(f"{text.place.file} is nested deeper than the limit of {MAX_DEPTH} levels")
            continue
        if isinstance(event, yaml.ScalarEvent):
            node = anchors[event.anchor] = Node(text, start, end, event.value, event.style or "")
        elif isinstance(event, yaml.AliasEvent):
            node = anchors.get(event.anchor) or Node(text, start, end, chr(LAST_UNKNOWN))
            node.aliases += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            node = stack.pop()
            _merge(node)
        else:
            continue
        if not stack:
            yield node
        elif stack[-1].is_mapping and stack[-1].items:
            alias = text.cut(start, end) if isinstance(event, yaml.AliasEvent) else None
            stack[-1].pairs.append(Pair(stack[-1].items.pop(), node, end, alias))
        else:
            stack[-1].items.append(node)


def _merge(node: Node) -> None:
    for pair in node.pairs:
        for base in reversed(pair.value.items or [pair.value]) if pair.name == "<<" else ():
            node.merged.update(base.merged)
    node.merged.update({pair.name: pair for pair in node.pairs if pair.name != "<<"})


class Chart:
    """What a Helm chart's templates do with its values, read from their text."""

    def __init__(self, folder: Path) -> None:
        description, self.folder = folder / "Chart.yaml", folder
        roots = parse_yaml(LocatedText.of_file(str(description), read_text(description, errors="replace")))
        self.app_version = roots[0].string("appVersion") if roots else ""
        self.has_dependencies = any(r.get("dependencies") for r in roots) or any(folder.glob("charts/*"))
        files = sorted(p for p in folder.glob("templates/**/*") if p.suffix in (".yaml", ".yml", ".tpl"))
        self.templates = "\n".join(read_text(each, errors="replace") for each in files if each.is_file())

    @classmethod
    def find(cls, folder: Path) -> "Chart | None":
        """Returns the chart that a folder holds, if it holds one with templates."""
        return cls(folder) if (folder / "Chart.yaml").is_file() and (folder / "templates").is_dir() else None

    def ignores(self, key: str) -> bool:
        """Returns whether no template can be reading a value."""
        last = re.escape(key.rpartition(".")[2])
        return not self.has_dependencies and not re.search(rf'[."]{last}\b', self.templates)

    def default_tag(self, key: str) -> str:
        """Returns the chart's appVersion if that is what an empty tag stands for, or else an empty string."""
        value, version = rf"\$?\.Values\.{re.escape(key)}", r"\$?\.Chart\.AppVersion"
        fallback = (
            rf":\{{\{{-?\s*({value}\s*\|\s*default\s+{version}|default\s+{version}\s+{value})\s*-?\}}\}}"
        )
        return self.app_version if re.search(fallback, self.templates) else ""

    def needs_plain_tag(self, key: str) -> bool:
        """Returns whether a template adds to a tag, or puts it in a label, where a digest would break it."""
        use = rf"\.Values\.{re.escape(key)}\b"
        lines = [line for line in self.templates.splitlines() if re.search(use, line)]
        label = r"(?i)\s*[\w./-]*(version|tag|name)\s*:(?!.*\b(trunc|split\w*|regex\w+)\b)"
        return any(re.search(use + r"[^{}]*\}\}[\w.-]", line) or re.match(label, line) for line in lines)

    def values_in(self, template: str) -> set[str]:
        """Returns the keys of the values that a piece of a template uses, itself or through one `include`."""
        for name in re.findall(r'\b(?:include|template)\s+"([^"]+)"', template):
            body = re.search(rf'(?s)\bdefine\s+"{re.escape(name)}"(.*?)(\bdefine\s+"|\Z)', self.templates)
            template += body[1] if body else ""
        return set(re.findall(r"\.Values\.([\w.]+)", template))
