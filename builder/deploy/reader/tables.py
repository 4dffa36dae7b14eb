"""Images that are written over several keys, as in Helm's values and Kustomize, and the edits to each key."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from builder.deploy.reader.images import (
    SHARED,
    CannotEdit,
    Edits,
    Found,
    Images,
    LeftAlone,
    Mention,
    has_host,
    is_tagged,
    plain_key,
)
from builder.deploy.reader.nodes import Chart, KeyPath, Node, Pair
from builder.deploy.reader.text import UNKNOWN, Span
from builder.errors import BadInput
from builder.registry.reference import Reference

_REGISTRIES = ("registry", "hub", "defaultregistry")
_REPOSITORIES = ("repository", "repo")
_TAGS = ("tag", "version")
_DIGESTS = ("digest", "sha", "sha256")
# NVIDIA's GPU Operator adds the node's system to the versions of these.
_PER_SYSTEM = ("driver", "nvidia-fs", "gdrdrv", "vgpu-manager")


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


def _slot_of(pair: Pair, mapping: Node, *, at_alias: bool = False) -> Slot:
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


def _slot_after(pair: Pair, mapping: Node, key: str, file_text: str) -> Slot:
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


@dataclass(frozen=True)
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
        first, name = self.names[0], new.name if new.host else new.full_name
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
        tag, digest = new.tag or "", new.digest or ""
        if self.digest_for_tag:
            return [(self.tag, digest)]
        if not new.tag and self.reference.tag and not self.replaces:
            raise CannotEdit("its tag has a key of its own, so the new reference needs a tag")
        if self.digest is None:
            if self.plain_tag or not tag:
                raise CannotEdit(self.plain_tag or "the new reference needs a tag")
            return [(self.tag, f"{tag}@{digest}" if digest else tag)]
        bare = self.digest.value and not self.digest.value.startswith("sha256:")
        return [
            (self.tag, self.tag.value if tag == self.implied_tag and not self.tag.value else tag),
            (self.digest, digest.removeprefix("sha256:") if bare else digest),
        ]


@dataclass(frozen=True)
class Table:
    """The keys of one mapping that make up one image."""

    mapping: Node
    path: KeyPath
    names: tuple[Pair, ...]
    tag: Pair | None = None
    digest: Pair | None = None

    @property
    def pairs(self) -> list[Pair]:
        return [pair for pair in (*self.names, self.tag, self.digest) if pair]

    def read(self, root: Node, chart: Chart | None, *, at_alias: bool) -> Found:
        start = (self.tag or self.names[-1]).key.written.first.offset
        tag = _slot_of(self.tag, self.mapping, at_alias=at_alias) if self.tag else Slot("")
        if not self.names:
            reason = "the image that this tag belongs to is named in another file"
            return _left(start, f"the tag {tag.value}", reason)
        names = self._name_slots(root)
        name = "/".join(slot.value.rstrip("/") for slot in names)
        if is_tagged(names[-1].value):
            return _with_version_in_name(names, name, start)
        key = ".".join([*self.path, self.tag.name if self.tag else "tag"])
        implied = chart.default_tag(key) if chart and not tag.value else ""
        digest, digest_for_tag = self._digest_slot(chart, tag), tag.value.startswith("sha256:")
        version = f"{'@' if digest_for_tag else ':'}{tag.value or implied}" if tag.value or implied else ""
        pinned = f"@sha256:{digest.value.removeprefix('sha256:')}" if digest and digest.value else ""
        if isinstance(reference := _parse(name + version + pinned, start), LeftAlone):
            return reference
        no_tag = "" if version or pinned else "its tag is left to a default that this file does not show"
        if self.tag and not self.tag.value.style and re.fullmatch(r"\d+\.\d*0", tag.value) and not pinned:
            no_tag = f"YAML reads the tag {tag.value} as the number {float(tag.value):g}, so it needs quotes"
        plain_tag = ""
        if self.tag and self.tag.name == "version" and names[-1].value in _PER_SYSTEM:
            plain_tag = "the GPU Operator adds each node's system to this version, so it is no single image"
        elif chart and chart.needs_plain_tag(key):
            plain_tag = "the chart uses its tag for more than the image, and reads no digest from another key"
        return SplitMention(
            start, reference, names, tag, digest, implied, plain_tag, digest_for_tag, key=key, no_tag=no_tag
        )

    def _name_slots(self, root: Node) -> tuple[Slot, ...]:
        """Returns the parts of the name, with the registry that a values file gives once for all images."""
        names, first = tuple(_slot_of(pair, self.mapping) for pair in self.names), self.names[0]
        if has_host(self.names[-1].string):
            return names
        overall, has_own = root.get("global") or root, plain_key(first.name).endswith(_REGISTRIES)
        if overall is not root and (override := overall.string("imageRegistry")):
            return (Slot(override), *names[has_own:])
        places = [] if has_own or has_host(first.string) else [overall.get("image") or overall, overall, root]
        given = (place.string(key) for place in places for key in ("imageRegistry", "registry", "hub"))
        return next(((Slot(each), *names) for each in given if re.search("[.:]", each)), names)

    def _digest_slot(self, chart: Chart | None, tag: Slot) -> Slot | None:
        """Returns the digest's own key, where there is one and the chart may be reading it."""
        pair, is_off = self.digest, self.mapping.string("useDigest").lower() == "false"
        if not pair or is_off or (chart and chart.ignores(pair.name)):
            return None
        # Some charts want `sha256:` in a key named `sha`, and others add it, so only a filled one tells.
        may_be_empty = plain_key(pair.name).endswith("digest") and "@" not in tag.value
        return slot if (slot := _slot_of(pair, self.mapping)).value or may_be_empty else None


def find_tables(images: Images, mapping: Node, path: KeyPath) -> Iterator[Table]:
    """Yields the images that a mapping spreads over its keys."""
    pairs = {plain_key(key): pair for key, pair in mapping.merged.items() if pair.value.scalar is not None}
    under_image = any(images.names_image(key) for key in path[-1:]) and path[-1] != "container"
    under_image |= "images" in path[-2:]

    def first(keys: tuple[str, ...], prefixes: tuple[str, ...], *, filled: bool = False) -> Pair | None:
        present = [pairs[prefix + key] for key in keys for prefix in prefixes if prefix + key in pairs]
        full = [pair for pair in present if pair.string]
        return next(iter(full if filled else [*full, *present]), None)

    stems = {"image"} if under_image or first(_REPOSITORIES, ("",)) else set()
    for pair in pairs.values():
        stem = re.sub(r"(?i)[-_]?(repository|repo|name)$", "", pair.name)
        if images.names_image(stem) and (plain_key(stem) != "container" or stem == pair.name):
            stems.add(plain_key(stem))
    for stem in sorted(stems):
        own = (stem, stem.removesuffix("image"), *([""] if stem in images.keys else []))
        repository = first(_REPOSITORIES, own, filled=True)
        name = first((stem, f"{stem}name"), ("",), filled=True)
        if not name and under_image and stem == "image":
            name = first(("name",), ("",), filled=True)
            name = None if repository and path[-1:] == ("",) else name
        tag, digest = first(_TAGS, own), first(_DIGESTS, own)
        if name and has_host(name.string) and re.search("[/:]", name.string):
            repository = None
        names = tuple(pair for pair in (first(_REGISTRIES, own, filled=True), repository, name) if pair)
        last = names[-1].string.strip() if repository or name else ""
        # A file's own version stands beside images too, so one is a tag only beside what is surely an image.
        is_sure = under_image or (repository and (name or has_host(repository.string)))
        is_url = "://" in "".join(pair.string for pair in names) or last.endswith(".git")
        if is_url or (tag and tag.name == "version" and not is_sure):
            continue
        if not last:
            if under_image and tag and tag.string and stem == "image":
                yield Table(mapping, path, (), tag, digest)
        elif is_tagged(last) or "@" in last:
            if names[1:] and not has_host(names[-1].string):
                yield Table(mapping, path, names)
        elif name or under_image or (repository and plain_key(repository.name) not in _REPOSITORIES):
            if (tag or digest or repository or names[1:]) and not re.fullmatch(r"[\d.]+|true|false", last):
                yield Table(mapping, path, names, tag, digest)
        elif tag:
            # A git repository has a tag too, so something else has to show that this is an image.
            is_git = re.search(r"(?i)\b(with|git\w*|sources?|charts?)\b", " ".join(path))
            if names[1:] or has_host(names[0].string) or digest or ("/" in last and not is_git):
                yield Table(mapping, path, names, tag, digest)


def _with_version_in_name(names: tuple[Slot, ...], written: str, start: int) -> Found:
    """Returns the image of a table whose last name is NAME:TAG."""
    span, (name, colon, version) = names[-1].span, names[-1].value.partition(":")
    if isinstance(reference := _parse(written, start), LeftAlone):
        return reference
    if not span or "@" in name:
        return _left(start, written, "its registry is in another key")
    middle = span.start + len(name)
    names = (*names[:-1], Slot(name, Span(span.start, middle)))
    return SplitMention(start, reference, names, Slot(version, Span(middle + len(colon), span.end)))


def read_kustomize_image(mapping: Node, path: KeyPath, file_text: str) -> Found | None:
    """Returns None for a mapping that is no entry of Kustomize's `images`."""
    pairs, known = mapping.merged, {"name", "newName", "newTag", "digest", "tagSuffix"}
    if path[-2:] != ("images", "") or not {"name"} < pairs.keys() <= known:
        return None
    slots = {key: _slot_of(pair, mapping) for key, pair in pairs.items()}
    name = slots["newName" if mapping.string("newName") else "name"]
    tag_pair = pairs.get("newTag") or pairs.get("newName") or pairs["name"]
    start = tag_pair.key.written.first.offset
    tag = slots.get("newTag") or _slot_after(tag_pair, mapping, "newTag", file_text)
    digest = slots.get("digest") or _slot_after(tag_pair, mapping, "digest", file_text)
    version = (f":{tag.value}" if tag.value else "") + (f"@{digest.value}" if digest.value else "")
    written = re.sub(r"(:[\w.-]+)?(@.*)?$", "", name.value, count=1) if name is slots["name"] else name.value
    if isinstance(reference := _parse(written + version, start), LeftAlone):
        return reference
    if "tagSuffix" in pairs or (not version and (reference.tag or reference.digest)):
        return LeftAlone(start, written, "Kustomize puts its tag together from this and the manifests")
    new_name = slots.get("newName") or _slot_after(pairs["name"], mapping, "newName", file_text)
    return SplitMention(
        start,
        reference,
        names=(name,),
        tag=tag,
        digest=digest if "@" not in tag.value and (digest.span or digest.value) else None,
        replaces=slots["name"].value,
        new_name=new_name,
        no_tag="" if version else "it has no newTag, so its tag is the one in the manifests",
    )


def _left(start: int, written: str, reason: str) -> LeftAlone:
    return LeftAlone(start, written, reason, "exempt" if "@" in written else "unpinned")


def _parse(written: str, start: int) -> Reference | LeftAlone:
    if re.search(r"[${}%<]", written) or UNKNOWN.search(written):
        return LeftAlone(start, written, "it is filled in by a template or from variables")
    try:
        return Reference.parse(written)
    except BadInput as error:
        return LeftAlone(start, "an image", error.message)
