"""An image that is written over several keys, and the edits to each of them."""

import re
from dataclasses import dataclass

import yaml

from builder.deploy.pins.mentions import SHARED, CannotEdit, Edits, Mention
from builder.deploy.reader.nodes import Node, Pair
from builder.deploy.reader.text import Span
from builder.registry.reference import Reference


@dataclass(frozen=True)
class Slot:
    """The place of one key's value."""

    value: str
    span: Span | None = None
    """None for a value that this file does not hold as plain text."""
    quote: str = ""
    """`always` or `as needed`, where the place has no quotes of its own."""
    before: str = ""
    """What has to come first, such as the key itself if it is not there yet."""
    anchor: Span | None = None
    """Where the value is written, if `span` is an alias of it."""

    def edits(self, value: str) -> Edits:
        if value == self.value:
            return {}
        if self.span is None:
            raise CannotEdit("the part to change is set elsewhere, or is written with escapes")
        is_number = bool(re.fullmatch(r"[\d._]+(e\d+)?|[yYnN]", value))
        needed = is_number or not isinstance(yaml.safe_load(value), str)
        quoted = self.quote == "always" or (self.quote and needed)
        return {self.span: self.before + (f'"{value}"' if quoted else value)}


def slot_of(pair: Pair, mapping: Node, *, at_alias: bool = False) -> Slot:
    """With `at_alias`, a new value takes the place of an alias, and the anchor keeps the old one."""
    node, text = pair.value, pair.value.text.strip()
    quote = "always" if mapping.style and pair.key.style else "as needed"
    if text.value and not node.is_null:
        if at_alias and pair.alias:
            return Slot(text.value, pair.alias.span, quote, anchor=text.span)
        return Slot(text.value, text.span, "" if node.style else quote)
    # The last characters show that the file holds the place: the quotes, the null, or the key's colon.
    tail = node.source.cut(node.end - (2 if node.style else len(node.scalar or ":")), node.end)
    if not tail.span or node.style in ("|", ">") or ":" not in node.source.value[pair.key.end : node.end]:
        return Slot("")
    end = tail.span.end - bool(node.style)
    if node.style or node.scalar:
        return Slot("", Span(end - len(node.scalar or ""), end), "" if node.style else quote)
    return Slot("", Span(end, end), quote, "" if tail.value == " " else " ")


def slot_after(pair: Pair, mapping: Node, key: str, file_text: str) -> Slot:
    """Returns the place for a new key, which follows `pair` in the mapping's own style."""
    last, key_start = mapping.source.cut(pair.end - 1, pair.end).span, pair.key.written.first.offset
    if not last or pair not in mapping.pairs or pair.value.style in ("|", ">"):
        return Slot("")
    end = last.end
    if mapping.style:
        if file_text[key_start - 1 : key_start + 1] == '\\"':
            return Slot("")
        name = f'"{key}"' if pair.key.style else key
        return Slot("", Span(end, end), "always" if pair.key.style else "as needed", f", {name}: ")
    line_start = max(file_text.rfind(each, 0, key_start) for each in "\r\n") + 1
    if not re.fullmatch(r"[ -]*", file_text[line_start:key_start]):
        return Slot("")
    rest = re.compile(r"[^\r\n]*").match(file_text, end)
    end = rest.end() if rest else end
    newline = "\r\n" if file_text.endswith("\r\n", 0, line_start) else file_text[line_start - 1]
    return Slot("", Span(end, end), "as needed", f"{newline}{' ' * (key_start - line_start)}{key}: ")


@dataclass(frozen=True, kw_only=True)
class SplitMention(Mention):
    names: tuple[Slot, ...]
    """The parts of the name, which slashes join."""
    tag: Slot
    digest: Slot | None = None
    """Without one, the digest follows the tag in the tag's key."""
    implied_tag: str = ""
    """What an empty tag stands for."""
    plain_tag: str = ""
    """Why the tag's key cannot hold a digest too."""
    digest_for_tag: bool = False
    """Whether the tag's key takes a digest in place of the tag."""
    replaces: str = ""
    """For Kustomize, the name in the manifests that this image stands in for."""
    new_name: Slot | None = None
    """For Kustomize, where another name goes, since `name` has to go on matching the manifests."""

    @property
    def spans(self) -> list[Span]:
        return [slot.span for slot in (*self.names, self.tag, self.digest) if slot and slot.span]

    def anchors(self, edits: Edits) -> list[Span]:
        return [self.tag.anchor] if self.tag.anchor and self.tag.span not in edits else []

    def respelled(self, new: Reference) -> str:
        name = self.reference.name if new.full_name == self.reference.full_name else new.name
        return name + str(new).removeprefix(new.name)

    def edits(self, new: Reference) -> Edits:
        edits: Edits = {}
        for slot, value in [*self._names(new), *self._versions(new)]:
            for span, text in slot.edits(value).items():
                if span.start in self.shared:
                    raise CannotEdit(SHARED)
                edits[span] = edits.get(span, "") + text
        return edits

    def _names(self, new: Reference) -> list[tuple[Slot, str]]:
        if new.full_name == self.reference.full_name:
            return []
        if self.new_name or len(self.names) == 1:
            return [(self.new_name or self.names[0], new.name)]
        first, *_ = self.names
        name = new.name if new.host else new.full_name
        if name.startswith(f"{first.value}/") and len(self.names) == 2:
            parts = [first.value, name.removeprefix(f"{first.value}/")]
        elif first.value == self.reference.host:
            host, _, path = name.partition("/")
            parts = [host, *path.rsplit("/", len(self.names) - 2)]
        else:
            parts = name.rsplit("/", len(self.names) - 1)
        if len(parts) != len(self.names):
            raise CannotEdit("the new name has fewer parts than the keys that hold it")
        return list(zip(self.names, parts, strict=True))

    def _versions(self, new: Reference) -> list[tuple[Slot, str]]:
        digest = new.digest or ""
        if self.digest_for_tag:
            return [(self.tag, digest)]
        if not new.tag and self.reference.tag and not self.replaces:
            raise CannotEdit("its tag has a key of its own, so the new reference needs a tag")
        tag = new.tag or ""
        if self.digest is None:
            if self.plain_tag or not tag:
                raise CannotEdit(self.plain_tag or "the new reference needs a tag")
            return [(self.tag, f"{tag}@{digest}" if digest else tag)]
        bare = self.digest.value and not self.digest.value.startswith("sha256:")
        return [
            (self.tag, self.tag.value if tag == self.implied_tag and not self.tag.value else tag),
            (self.digest, digest.removeprefix("sha256:") if bare else digest),
        ]
