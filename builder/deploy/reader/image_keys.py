"""Finding images in YAML and JSON: recipes, Compose, Kubernetes, Helm, Kustomize and CI."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from builder.deploy.reader.images import BUILT, Found, Mention, has_host, plain_key
from builder.deploy.reader.nodes import Chart, KeyPath, Node, Pair
from builder.deploy.reader.shell import Shell
from builder.deploy.reader.tables import find_tables, read_kustomize_image
from builder.deploy.reader.text import LocatedText

_TAG_KEY = re.compile(r"(?i)(.*[-_.]|.*(?-i:[a-z](?=T)))?tag|.*image[-_]?version")
_CONTAINER_LISTS = ("containers", "initContainers", "ephemeralContainers", "steps", "sidecars")


class ImageKeys:
    def __init__(self, shell: Shell, root: Node, chart: Chart | None, *, strict: bool) -> None:
        self.shell, self.root, self.chart, self.strict = shell, root, chart, strict
        self.images, file = shell.reading.images, shell.reading.recipe.source
        self.is_values = "values" in Path(file).name.lower()
        self.is_gitlab = "gitlab-ci" in file or any(pair.value.get("script") for pair in root.pairs)
        self.is_gitlab |= bool(root.get("image") and (root.get("services") or root).items)
        self.has_tag_key = False
        """Whether some key holds a tag that belongs to no name beside it."""
        self.named: dict[Node, str] = {}

    def read(self) -> dict[Node, str]:
        """Notes the document's images. Returns the scalars and tables that name one, each with its image."""
        mappings = [(node, path) for node, path in self.root.walk() if node.is_mapping]
        taken = self._read_tables(mappings)
        loose = [(node, pair, path) for node, path in mappings for pair in node.pairs if pair not in taken]
        self.has_tag_key = any(_TAG_KEY.fullmatch(pair.name) and pair.value.scalar for _, pair, _ in loose)
        for mapping, pair, path in loose:
            self._read_pair(mapping, pair, path)
        return self.named

    def _add(self, node: Node, word: LocatedText, **details: Any) -> None:
        for each in self.shell.interpolate(word):
            self.images.add(each, **details)
            self.named[node] = self.images.shown(each.value)

    def _read_tables(self, mappings: list[tuple[Node, KeyPath]]) -> set[Pair]:
        """Notes the images that are written over several keys, and returns those keys."""
        found: list[tuple[Found, list[Pair]]] = []
        # A table that is anchored under one key may be known for an image only by the key of its alias.
        aliased = [(p.value, (*path, p.name)) for n, path in mappings for p in n.pairs if p.value.aliases]
        done: set[Node] = set()
        owners: dict[Node, list[str]] = {}
        for mapping, path in [*mappings, *(each for each in aliased if each[0].is_mapping)]:
            if mapping in done or self._is_container(mapping, path) or _builds(mapping, path):
                continue
            if each := read_kustomize_image(mapping, path, self.images.source.text):
                found.append((each, list(mapping.merged.values())))
                done.add(mapping)
                continue
            for table in find_tables(self.images, mapping, path):
                name, tag = [pair.string for pair in table.names], table.tag
                if tag and not tag.alias:
                    owners.setdefault(tag.value, name)
                # An alias stays only where its anchor is the tag of the same repository.
                each = table.read(self.root, self.chart, at_alias=bool(tag and owners.get(tag.value) != name))
                found.append((each, table.pairs))
                done.add(mapping)
                if isinstance(each, Mention) and re.fullmatch(
                    "image|repo(sitory)?|name", table.names[-1].name
                ):
                    self.named[mapping] = each.written
        used = {pair for each, pairs in found if isinstance(each, Mention) for pair in pairs}
        uses = Counter(pair.value for pair in used)
        for each, pairs in found:
            if isinstance(each, Mention):
                shared = (p.value.text.first.offset for p in pairs if p.value.aliases >= uses[p.value])
                self.images.found.append(replace(each, shared=frozenset(shared)))
            else:
                self.images.found.append(replace(each, written=self.images.shown(each.written)))
        self.images.names.update(self.named.values())
        return {pair for _, pairs in found for pair in pairs}

    def _is_container(self, mapping: Node, path: KeyPath) -> bool:
        """Returns whether by its format a mapping's `image` is a whole reference, whatever is beside it."""
        if self.root.get("kind") and len(path) > 1 and path[-2] in _CONTAINER_LISTS:
            return True
        is_ci = self.is_gitlab or (path[:1] == ("jobs",) and bool(self.root.get("on")))
        is_compose = path[:-1] == ("services",) and not self.is_values
        in_settings = bool({"variables", "env", "with", "matrix"} & set(path))
        return (is_ci or is_compose) and not in_settings and not mapping.get("tag")

    def _read_pair(self, mapping: Node, pair: Pair, path: KeyPath) -> None:
        images, key, node, above = self.images, pair.name, pair.value, path[-1] if path else ""
        if key == "services" and (self.is_gitlab or path[:1] == ("jobs",)):
            for service in [*node.items, *(each.value for each in node.pairs)]:
                name = service if service.scalar else service.get("name") if node.items else None
                if name and name.scalar:
                    self._add(name, name.text, certain=self.is_gitlab or not node.items)
            return
        # These list the names of what a build makes, or the images that are its cache.
        is_output = (key == "tags" or key.startswith("cache")) and above in ("with", "build")
        is_output |= key == "images" and not path and bool(mapping.get("steps"))  # Cloud Build
        for value in (each for each in node.items or [node] if each.scalar and not each.is_null):
            scalar, dotted = value.scalar or "", ".".join([*path, key])
            if is_output:
                for text in self.shell.interpolate(value.text):
                    images.built += text.find(r"[^\s,]+")
            elif plain_key(key) in images.keys and value is node:
                self._read_image(mapping, pair, path)
            elif key == "name" and plain_key(above) == "image":
                no_tag = "" if self.is_gitlab else self._no_tag(mapping)
                platform = (mapping.get("docker") or mapping).string("platform")
                self._add(value, value.text, platform=platform, key=dotted, no_tag=no_tag)
            elif re.match(r"docker(-image)?://", scalar):
                self._add(value, value.text)
            elif "image_id" in (key, above) and scalar.startswith("docker:"):  # SkyPilot
                self._add(value, value.text.cut(len("docker:")))
            elif self._may_hold_image(mapping, key, above):
                word = next(value.text.find(r"^(?:[\w./-]+=)?(.*)", 1))
                is_name = key.lower().endswith("name") or key == "images" or above == "with"
                certain = has_host(word.value) and images.names_image(key) and not is_name
                no_tag = "it has no tag, and its key does not show whether that means latest"
                self._add(value, word, certain=certain, key=dotted, no_tag=no_tag)
            elif key == "value" and mapping.string("name").endswith("image.tag"):
                images.note_override(value.text)
            elif re.fullmatch(r"\s*(?!\{)[^\s:]*:\S*\s*", scalar):
                reason = f"`{key}` is not known to hold an image; name it with --key"
                images.note_argument(value.text, key, reason)

    def _may_hold_image(self, mapping: Node, key: str, above: str) -> bool:
        names_image = self.images.names_image
        if key in ("value", "default"):
            names = (above, mapping.string("name"), mapping.string("path").rpartition("/")[2])
            return any(map(names_image, names))
        if names_image(above) and key in ("repository", "repo", "ref", "reference", "uri", "url", "path"):
            return True
        return names_image(key) or key == "images" or above in ("images", "containers")

    def _read_image(self, mapping: Node, pair: Pair, path: KeyPath) -> None:
        text, is_container = pair.value.text.strip(), self._is_container(mapping, path)
        # These keys may hold a cluster's alias for an image, or a running container's name.
        is_slurm_recipe = (model := self.root.get("model")) and model.get("container")
        takes_alias = plain_key(pair.name) in ("container", "containerimage" if is_slurm_recipe else None)
        if _builds(mapping, path):
            self.images.built += self.shell.interpolate(text)
            reason = BUILT
        elif re.search(r"(^|/)Dockerfile[\w.-]*$", text.value):
            reason = BUILT
        elif "never" in (mapping.string("pull_policy"), mapping.string("imagePullPolicy").lower()):
            reason = "it is never pulled, so it is a local image"
        elif path[-1:] == ("machine",):
            reason = "it is a virtual machine's image"
        elif not is_container and takes_alias and re.fullmatch(r"[\w.+-]+", text.value):
            reason = "it has neither tag nor namespace, so it is taken for an alias"
        else:
            no_tag = "" if is_container else self._no_tag(mapping)
            key, platform = ".".join([*path, pair.name]), mapping.string("platform")
            self._add(pair.value, text, platform=platform, key=key, no_tag=no_tag, strict=self.strict)
            return
        self.images.leave(text, reason, exempt=True)

    def _no_tag(self, mapping: Node) -> str:
        """Returns why a bare name in this mapping may not mean `latest`."""
        keys = mapping.merged.keys() - {"apiVersion"}
        if self.has_tag_key or any(key.lower().endswith(("tag", "version")) for key in keys):
            return "it has no tag, and another key may hold one"
        return "it has no tag, and the chart may add one" if self.chart or self.is_values else ""


def _builds(mapping: Node, path: KeyPath) -> bool:
    """Returns whether a mapping's `image` names the result of a build, in Compose or Skaffold."""
    if path[-3:] == ("build", "artifacts", ""):
        return True
    if not path or not (build := mapping.get("build")) or build.is_null:
        return False
    has_context = build.get("context") or build.get("dockerfile") or re.match(r"[./]", build.scalar or "")
    return path[-2:-1] == ("services",) or bool(has_context)
