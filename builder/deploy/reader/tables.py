"""Finding images that are written over several keys: Helm's values, and Kustomize's `images`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from builder.deploy.pins.mentions import Found, LeftAlone, has_host, is_tagged
from builder.deploy.pins.split import Slot, SplitMention, slot_after, slot_of
from builder.deploy.reader.chart import Chart
from builder.deploy.reader.images import Images, plain_key
from builder.deploy.reader.nodes import Node, Pair
from builder.deploy.reader.text import UNKNOWN
from builder.errors import BadInput
from builder.registry.reference import Reference

_REGISTRIES = ("registry", "hub", "defaultregistry")
_REPOSITORIES = ("repository", "repo")
_TAGS = ("tag", "version")
_DIGESTS = ("digest", "sha", "sha256")
# NVIDIA's GPU Operator adds the node's system to the versions of these.
_PER_SYSTEM = ("driver", "nvidia-fs", "gdrdrv", "vgpu-manager")


@dataclass(frozen=True)
class Table:
    """The keys of one mapping that make up one image."""

    names: tuple[Pair, ...]
    tag: Pair | None
    digest: Pair | None

    @property
    def pairs(self) -> list[Pair]:
        return [pair for pair in (*self.names, self.tag, self.digest) if pair]


def find_tables(images: Images, mapping: Node, path: tuple[str, ...]) -> Iterator[Table]:
    """Yields the images that a mapping spreads over its keys."""
    pairs = {plain_key(key): pair for key, pair in mapping.merged.items() if pair.value.scalar is not None}
    under_image = any(images.names_image(key) for key in path[-1:]) and path[-1] != "container"
    under_image |= "images" in path[-2:]

    def first(keys: tuple[str, ...], prefixes: tuple[str, ...], *, filled: bool = False) -> Pair | None:
        present = [pairs[prefix + key] for key in keys for prefix in prefixes if prefix + key in pairs]
        full = [pair for pair in present if pair.value.scalar and not pair.value.is_null]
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
        if name and repository and re.search(r"[/:]", name.value.scalar or "") and _has_host(name):
            repository = None
        names = tuple(pair for pair in (first(_REGISTRIES, own, filled=True), repository, name) if pair)
        last = (names[-1].value.scalar or "").strip() if repository or name else ""
        if (
            tag
            and tag.name == "version"
            and not (under_image or (repository and (name or _has_host(repository))))
        ):
            # A file's own version stands beside images too, so this one is not taken for a tag.
            continue
        if "://" in "".join(pair.value.scalar or "" for pair in names) or last.endswith(".git"):
            continue
        if not last:
            if under_image and tag and tag.value.scalar and not tag.value.is_null and stem == "image":
                yield Table((), tag, digest)
        elif is_tagged(last) or "@" in last:
            if len(names) > 1 and not _has_host(names[-1]):
                yield Table(names, None, None)
        elif name or under_image or (repository and plain_key(repository.name) not in _REPOSITORIES):
            if (tag or digest or repository or len(names) > 1) and not re.fullmatch(
                r"[\d.]+|true|false", last
            ):
                yield Table(names, tag, digest)
        elif tag:
            # A git repository has a tag too, so something else has to show that this is an image.
            is_git = re.search(r"(?i)\b(with|git\w*|sources?|charts?)\b", " ".join(path))
            if names[1:] or _has_host(names[0]) or digest or ("/" in last and not is_git):
                yield Table(names, tag, digest)


def is_values_file(images: Images) -> bool:
    return "values" in Path(images.source.name).name.lower()


def _has_host(pair: Pair) -> bool:
    return has_host(pair.value.scalar or "")


def _with_shared_registry(names: list[Slot], table: Table, root: Node) -> list[Slot]:
    """Adds the registry that a values file gives once for all of its images."""
    if _has_host(table.names[-1]):
        return names
    overall = root.get("global") or root
    has_own = plain_key(table.names[0].name).endswith(_REGISTRIES)
    if overall is not root and (override := overall.string("imageRegistry")):
        return [Slot(override), *names[has_own:]]
    places = [] if has_own or _has_host(table.names[0]) else [overall.get("image") or overall, overall, root]
    given = (place.string(key) for place in places for key in ("imageRegistry", "registry", "hub"))
    return [*[Slot(each) for each in given if re.search("[.:]", each)][:1], *names]


def read_table(
    table: Table, mapping: Node, path: tuple[str, ...], root: Node, chart: Chart | None, *, at_alias: bool
) -> Found:
    start = (table.tag or table.names[-1]).key.written.first.offset
    names = [slot_of(pair, mapping) for pair in table.names]
    tag = slot_of(table.tag, mapping, at_alias=at_alias) if table.tag else Slot("")
    if not names:
        reason = "the image that this tag belongs to is named in another file"
        return LeftAlone(start, f"the tag {tag.value}", reason, "exempt" if "@" in tag.value else "unpinned")
    names = _with_shared_registry(names, table, root)
    name = "/".join(slot.value.rstrip("/") for slot in names)
    if is_tagged(names[-1].value):
        return _with_version_in_name(names, name, start)

    key = ".".join([*path, table.tag.name if table.tag else "tag"])
    digest = _digest_slot(table, mapping, path, chart)
    if digest and "@" in tag.value and not digest.value:
        digest = None
    implied = chart.default_tag(key) if chart and not tag.value else ""
    pinned = f"@sha256:{digest.value.removeprefix('sha256:')}" if digest and digest.value else ""
    digest_for_tag = tag.value.startswith("sha256:")
    version = (
        f"{'@' if digest_for_tag else ':'}{tag.value or implied}" if tag.value or implied else ""
    ) + pinned
    reference = _parse(name + version, start)
    if isinstance(reference, LeftAlone):
        return reference
    no_tag = "" if version else "its tag is left to a default that this file does not show"
    if table.tag and not table.tag.value.style and re.fullmatch(r"\d+\.\d*0", tag.value) and not pinned:
        no_tag = f"YAML reads the tag {tag.value} as the number {float(tag.value):g}, so it needs quotes"
    plain_tag = ""
    if table.tag and table.tag.name == "version" and names[-1].value in _PER_SYSTEM:
        plain_tag = "the GPU Operator adds each node's system to this version, so it is no single image"
    elif chart and chart.needs_plain_tag(key):
        plain_tag = "the chart uses its tag for more than the image, and reads no digest from another key"
    return SplitMention(
        start=start,
        reference=reference,
        key=key,
        no_tag=no_tag,
        names=tuple(names),
        tag=tag,
        digest=digest,
        implied_tag=implied,
        plain_tag=plain_tag,
        digest_for_tag=digest_for_tag,
    )


def _with_version_in_name(names: list[Slot], written: str, start: int) -> Found:
    """Returns the image of a table whose last name is NAME:TAG."""
    last = names[-1]
    name, colon, version = last.value.partition(":")
    reference = _parse(written, start)
    if isinstance(reference, LeftAlone):
        return reference
    if not last.span or "@" in name:
        return LeftAlone(
            start, written, "its registry is in another key", "exempt" if "@" in written else "unpinned"
        )
    middle = last.span.start + len(name)
    return SplitMention(
        start=start,
        reference=reference,
        names=(*names[:-1], Slot(name, last.span._replace(end=middle))),
        tag=Slot(version, last.span._replace(start=middle + len(colon))),
    )


def _digest_slot(table: Table, mapping: Node, path: tuple[str, ...], chart: Chart | None) -> Slot | None:
    """Returns the digest's own key, where there is one and the chart may be reading it."""
    if not table.digest or mapping.string("useDigest").lower() == "false":
        return None
    if chart and chart.ignores(".".join([*path, table.digest.name])):
        return None
    slot = slot_of(table.digest, mapping)
    # Some charts want `sha256:` in a key named `sha`, and others add it, so only a filled one tells.
    return slot if slot.value or plain_key(table.digest.name).endswith("digest") else None


def is_kustomize_image(mapping: Node, path: tuple[str, ...]) -> bool:
    keys = set(mapping.merged)
    known = {"name", "newName", "newTag", "digest", "tagSuffix"}
    return path[-2:] == ("images", "") and "name" in keys and keys <= known and len(keys) > 1


def read_kustomize_image(mapping: Node, file_text: str) -> Found:
    pairs = mapping.merged
    slots = {key: slot_of(pair, mapping) for key, pair in pairs.items()}
    name = slots["newName" if mapping.string("newName") else "name"]
    tag_pair = pairs.get("newTag") or pairs.get("newName") or pairs["name"]
    start = tag_pair.key.written.first.offset
    tag = slots.get("newTag") or slot_after(tag_pair, mapping, "newTag", file_text)
    digest = slots.get("digest") or slot_after(tag_pair, mapping, "digest", file_text)
    version = (f":{tag.value}" if tag.value else "") + (f"@{digest.value}" if digest.value else "")
    written = re.sub(r"(:[\w.-]+)?(@.*)?$", "", name.value, count=1) if name is slots["name"] else name.value
    reference = _parse(written + version, start)
    if isinstance(reference, LeftAlone):
        return reference
    if "tagSuffix" in pairs or (not version and (reference.tag or reference.digest)):
        return LeftAlone(start, written, "Kustomize puts its tag together from this and the manifests")
    mention = SplitMention(
        start=start,
        reference=reference,
        no_tag="" if version else "it has no newTag, so its tag is the one in the manifests",
        names=(name,),
        tag=tag,
        digest=None if "@" in tag.value or (digest.span is None and not digest.value) else digest,
        replaces=slots["name"].value,
    )
    if name is slots["name"]:
        new_name = slots.get("newName") or slot_after(pairs["name"], mapping, "newName", file_text)
        return replace(mention, new_name=new_name)
    return mention


def _parse(written: str, start: int) -> Reference | LeftAlone:
    if re.search(r"[${}%<]", written) or UNKNOWN.search(written):
        return LeftAlone(start, written, "it is filled in by a template or from variables")
    try:
        return Reference.parse(written)
    except BadInput as error:
        return LeftAlone(start, "an image", error.message)
