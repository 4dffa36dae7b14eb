"""Finding images in YAML and JSON: recipes, Compose, Kubernetes, Helm, Kustomize and CI."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from builder.deploy.pins.mentions import Found, Mention, has_host
from builder.deploy.reader.chart import Chart
from builder.deploy.reader.images import BUILT, Images, plain_key
from builder.deploy.reader.nodes import KeyPath, Node, Pair
from builder.deploy.reader.shell import Shell
from builder.deploy.reader.tables import (
    find_tables,
    is_kustomize_image,
    is_values_file,
    read_kustomize_image,
    read_table,
)
from builder.deploy.reader.text import LocatedText

_TAG_KEY = re.compile(r"(?i)(.*[-_.]|.*(?-i:[a-z](?=T)))?tag|.*image[-_]?version")
_CONTAINER_LISTS = ("containers", "initContainers", "ephemeralContainers", "steps", "sidecars")


@dataclass
class _Document:
    images: Images
    shell: Shell
    root: Node
    chart: Chart | None
    strict: bool
    is_gitlab: bool = False
    has_tag_key: bool = False
    """Whether some key holds a tag that belongs to no name beside it."""
    named: dict[Node, str] = field(default_factory=dict)

    def add(self, node: Node, word: LocatedText, **details: Any) -> None:
        for each in self.shell.interpolate(word):
            self.images.add(each, **details)
            self.named[node] = self.images.shown(each.value)


def note_image_keys(shell: Shell, root: Node, chart: Chart | None, *, strict: bool) -> dict[Node, str]:
    """Notes a document's images. Returns the scalars and tables that name one, each with its image."""
    document = _Document(shell.reading.images, shell, root, chart, strict)
    document.is_gitlab = "gitlab-ci" in shell.reading.recipe.source or any(
        p.value.get("script") for p in root.pairs
    )
    document.is_gitlab |= bool(root.get("image") and (root.get("services") or root).items)
    mappings = [(node, path) for node, path in root.walk() if node.is_mapping]
    in_tables = _read_tables(document, mappings)
    loose = [(node, pair, path) for node, path in mappings for pair in node.pairs if pair not in in_tables]
    document.has_tag_key = any(_TAG_KEY.fullmatch(pair.name) and pair.value.scalar for _, pair, _ in loose)
    for mapping, pair, path in loose:
        _read_pair(document, mapping, pair, path)
    return document.named


def _read_tables(document: _Document, mappings: list[tuple[Node, KeyPath]]) -> set[Pair]:
    """Notes the images that are written over several keys, and returns those keys."""
    images = document.images
    found: list[tuple[Found, list[Pair]]] = []
    # A table that is anchored under one key may be known for an image only by the key of its alias.
    aliased = [(p.value, (*path, p.name)) for node, path in mappings for p in node.pairs if p.value.aliases]
    done: set[Node] = set()
    owners: dict[Node, list[str | None]] = {}
    for mapping, path in [*mappings, *(each for each in aliased if each[0].is_mapping)]:
        if mapping in done or _is_container(document, mapping, path) or _builds(mapping, path):
            continue
        if is_kustomize_image(mapping, path):
            found.append((read_kustomize_image(mapping, images.source.text), list(mapping.merged.values())))
            done.add(mapping)
            continue
        for table in find_tables(images, mapping, path):
            name, tag = [pair.value.scalar for pair in table.names], table.tag
            if tag and not tag.alias:
                owners.setdefault(tag.value, name)
            # An alias stays only where its anchor is the tag of the same repository.
            at_alias = bool(tag and owners.get(tag.value) != name)
            each = read_table(table, mapping, path, document.root, document.chart, at_alias=at_alias)
            found.append((each, table.pairs))
            done.add(mapping)
            if isinstance(each, Mention) and table.names[-1].name in ("image", "repository", "repo", "name"):
                document.named[mapping] = each.written
    uses = Counter(p.value for p in {p for each, pairs in found if isinstance(each, Mention) for p in pairs})
    for each, pairs in found:
        shared = frozenset(p.value.text.first.offset for p in pairs if p.value.aliases >= uses[p.value])
        images.found.append(replace(each, shared=shared) if isinstance(each, Mention) else each)
    images.names.update(document.named.values())
    return {pair for _, pairs in found for pair in pairs}


def _is_container(document: _Document, mapping: Node, path: KeyPath) -> bool:
    """Returns whether a mapping's `image` is by its format a whole reference, whatever stands beside it."""
    if document.root.get("kind") and len(path) > 1 and path[-2] in _CONTAINER_LISTS:
        return True
    is_ci = document.is_gitlab or (path[:1] == ("jobs",) and bool(document.root.get("on")))
    is_compose = len(path) == 2 and path[0] == "services" and not is_values_file(document.images)
    in_settings = bool({"variables", "env", "with", "matrix"} & set(path))
    return (is_ci or is_compose) and not in_settings and not mapping.get("tag")


def _builds(mapping: Node, path: KeyPath) -> bool:
    """Returns whether a mapping's `image` names the result of a build, in Compose or Skaffold."""
    if path[-3:] == ("build", "artifacts", ""):
        return True
    if not path or not (build := mapping.get("build")):
        return False
    if build.is_mapping:
        return path[-2:-1] == ("services",) or bool(build.get("context") or build.get("dockerfile"))
    return bool(re.match(r"[./]", build.scalar or "")) or (path[-2:-1] == ("services",) and not build.is_null)


def _read_pair(document: _Document, mapping: Node, pair: Pair, path: KeyPath) -> None:
    images, key, node = document.images, pair.name, pair.value
    if key == "services" and (document.is_gitlab or path[:1] == ("jobs",)):
        for service in [*node.items, *(each.value for each in node.pairs)]:
            name = service if service.scalar else service.get("name") if node.items else None
            if name and name.scalar:
                document.add(name, name.text, certain=document.is_gitlab or not node.items)
        return
    for value in (each for each in node.items or [node] if each.scalar and not each.is_null):
        if _is_output(mapping, key, path):
            images.built += [
                name for text in document.shell.interpolate(value.text) for name in text.find(r"[^\s,]+")
            ]
        elif plain_key(key) in images.keys and value is node:
            _read_image(document, mapping, pair, path)
        elif key == "name" and path and plain_key(path[-1]) == "image":
            no_tag = "" if document.is_gitlab else _no_tag(document, mapping, path)
            platform = (mapping.get("docker") or mapping).string("platform")
            document.add(value, value.text, platform=platform, key=".".join([*path, key]), no_tag=no_tag)
        elif re.match(r"docker(-image)?://", value.scalar or ""):
            document.add(value, value.text)
        elif "image_id" in (key, *path[-1:]) and value.text.value.startswith("docker:"):  # SkyPilot
            document.add(value, value.text.cut(len("docker:")))
        elif _may_hold_image(images, mapping, key, path):
            word = next(value.text.find(r"^(?:[\w./-]+=)?(.*)", 1), value.text)
            is_name = bool(re.search(r"(?i)name$", key)) or key == "images" or path[-1:] == ("with",)
            certain = has_host(word.value) and images.names_image(key) and not is_name
            no_tag = "it has no tag, and its key does not show whether that means latest"
            document.add(value, word, certain=certain, key=".".join([*path, key]), no_tag=no_tag)
        elif key == "value" and mapping.string("name").endswith("image.tag"):
            images.note_override(value.text)
        elif re.fullmatch(r"\s*(?!\{)[^\s:]*:\S*\s*", value.scalar or ""):
            images.note_argument(
                value.text, key, f"`{key}` is not known to hold an image; name it with --key"
            )


def _is_output(mapping: Node, key: str, path: KeyPath) -> bool:
    """Returns whether a key lists the names of what a build makes, or the images that are its cache."""
    if key == "images":
        return not path and bool(mapping.get("steps"))  # Cloud Build
    return (key == "tags" or key.startswith("cache")) and path[-1:] in (("with",), ("build",))


def _may_hold_image(images: Images, mapping: Node, key: str, path: KeyPath) -> bool:
    above = path[-1] if path else ""
    if key in ("value", "default"):
        names = (above, mapping.string("name"), mapping.string("path").rpartition("/")[2])
        return any(images.names_image(name) for name in names)
    if images.names_image(above) and key in ("repository", "repo", "ref", "reference", "uri", "url", "path"):
        return True
    return images.names_image(key) or key == "images" or above in ("images", "containers")


def _read_image(document: _Document, mapping: Node, pair: Pair, path: KeyPath) -> None:
    images, text = document.images, pair.value.text.strip()

    def exempt(reason: str) -> None:
        images.leave(text, reason, exempt=True)

    is_container = _is_container(document, mapping, path)
    if _builds(mapping, path):
        images.built += document.shell.interpolate(text)
        exempt(BUILT)
    elif re.search(r"(^|/)Dockerfile[\w.-]*$", text.value):
        exempt(BUILT)
    elif "never" in (mapping.string("pull_policy"), mapping.string("imagePullPolicy").lower()):
        exempt("it is never pulled, so it is a local image")
    elif path[-1:] == ("machine",):
        exempt("it is a virtual machine's image")
    elif not is_container and _takes_alias(document, pair.name) and re.fullmatch(r"[\w.+-]+", text.value):
        exempt("it has neither tag nor namespace, so it is taken for an alias")
    else:
        no_tag = "" if is_container else _no_tag(document, mapping, path)
        key, platform = ".".join([*path, pair.name]), mapping.string("platform")
        document.add(pair.value, text, platform=platform, key=key, no_tag=no_tag, strict=document.strict)


def _takes_alias(document: _Document, key: str) -> bool:
    """Returns whether a key may hold a cluster's alias for an image, or a running container's name."""
    model = document.root.get("model")
    is_slurm_recipe = bool(model and model.get("container"))
    return plain_key(key) == "container" or (is_slurm_recipe and plain_key(key) == "containerimage")


def _no_tag(document: _Document, mapping: Node, path: KeyPath) -> str:
    """Returns why a bare name in this mapping may not mean `latest`."""
    if document.has_tag_key or any(
        re.search(r"(?i)(tag|version)$", key) for key in set(mapping.merged) - {"apiVersion"}
    ):
        return "it has no tag, and another key may hold one"
    if document.chart or is_values_file(document.images):
        return "it has no tag, and the chart may add one"
    return ""
