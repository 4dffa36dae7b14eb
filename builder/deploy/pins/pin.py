"""`gpubake pin`: tags in other files become digests, and `--check` says whether those are still true."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from builder.deploy.pins.image_files import IGNORE, ImageFile, read_files, rewrite
from builder.deploy.reader.images import CannotEdit, Edits, Found, LeftAlone, Mention, WholeMention
from builder.deploy.reader.text import Location, Span
from builder.errors import BadInput, Refused
from builder.files import read_bytes, write_atomic
from builder.findings import Finding, Severity
from builder.registry.client import NotFound, Registry
from builder.registry.reference import Reference
from builder.spec.fields import ARCHES

Changes = dict[Mention, Reference]
Obstacles = dict[Mention, str]

UNCHANGED = "no file was changed"
_ATTEMPTS = 3
_MOST_TAGS_SEARCHED = 100
_VERSION = r"\d+(\.\d+)*(\.?(a|b|rc|post|dev)\d*)*"
_BUILD = r"g?[0-9a-f]{7,64}|(alpha|beta|rc|post|dev)\.?\d*|latest|stable|nightly|main|master|sha"


@dataclass(frozen=True)
class Pin:
    place: Location
    before: str
    after: str
    reference: Reference
    old: Reference | None
    """The image that it replaces or pins, if it is one of those that were to be changed."""

    def to_json(self) -> dict[str, object]:
        texts, image = {"before": self.before, "after": self.after}, self.reference
        return {**self.place._asdict(), **texts, "digest": image.digest, "enroot": image.enroot}


@dataclass
class PinReport:
    files: list[ImageFile]
    pins: list[Pin] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    edits: dict[Path, Edits] = field(default_factory=dict)

    def add(self, file: ImageFile, changes: Changes, obstacles: Obstacles, severity: Severity) -> None:
        """Lists a file's images. `severity` is that of the ones that cannot be pinned."""
        self.edits[file.path] = {span: text for m in changes for span, text in m.edits(changes[m]).items()}
        pins = {}
        for mention in file.mentions:
            new = changes.get(mention, mention.reference)
            old = mention.reference if mention in changes else None
            after = mention.respelled(new) if old else mention.written
            pins[mention.start, new] = Pin(file.place(mention.start), mention.written, after, new, old)
        self.pins += pins.values()
        if not file.found:
            message, fix = f"{file.path} names no image", "name the key that holds it with --key"
            self.findings.append(file.finding(None, "warning", message, fix=fix, code="no-image"))
        left = [each for each in file.found if isinstance(each, LeftAlone)]
        left += [LeftAlone(each.start, each.written, reason) for each, reason in obstacles.items()]
        fix = f"write the whole reference here, or accept it with the comment `# {IGNORE}`"
        for each in sorted(dict.fromkeys(left), key=lambda each: each.start):
            message = f"{each.written} is left alone: {each.reason}"
            finding = file.finding(each.start, "skipped", message, code="left-alone")
            is_exempt = each.kind == "exempt"
            self.findings.append(finding if is_exempt else replace(finding, severity=severity, fix=fix))

    def write(self) -> Path | None:
        """Writes all files or, if one was saved since it was read, writes none and returns that one."""
        changed = [file for file in self.files if self.edits[file.path]]
        saved = next((file.path for file in changed if read_bytes(file.path) != file.encode(file.text)), None)
        for file in () if saved else changed:
            write_atomic(file.path, file.encode(rewrite(file.text, self.edits[file.path])))
        return saved


def plan_pins(file: ImageFile, *, update: bool = False) -> tuple[Changes, Obstacles]:
    """Returns the tag to look up for each image that can be pinned, and the reason for each that cannot."""
    open_ones = [m for m in file.mentions if not m.reference.digest or (update and m.reference.tag)]
    wanted = {m: m.reference.tagged(m.reference.tag or "latest") for m in open_ones}
    return _editable(file, wanted, {m: m.no_tag for m in wanted if m.no_tag})


def plan_bump(file: ImageFile, moves: Mapping[Reference, Reference]) -> tuple[Changes, Obstacles]:
    """Returns the same as `plan_pins`, for a move of each image in `moves`."""
    wanted = {m: moves[m.reference] for m in file.mentions if m.reference in moves}
    # A tag written into a bare name would clash with the one that another key holds.
    return _editable(file, wanted, {m: m.no_tag for m in wanted if m.no_tag and isinstance(m, WholeMention)})


def _editable(file: ImageFile, wanted: Changes, obstacles: Obstacles) -> tuple[Changes, Obstacles]:
    """Returns the changes that the file can hold, and adds to `obstacles`. It needs no digest yet."""
    edits: dict[Mention, Edits] = {}
    for mention, new in wanted.items():
        stand_in = hashlib.sha256(f"{new.full_name}:{new.version}".encode()).hexdigest()
        try:
            if mention not in obstacles:
                edits[mention] = mention.edits(new.pinned(new.digest or f"sha256:{stand_in}"))
        except CannotEdit as error:
            obstacles[mention] = str(error)
    users: dict[Span, list[Mention]] = {}
    for mention in file.mentions:
        for span in (*mention.spans, *mention.anchors(edits.get(mention, {}))):
            users.setdefault(span, []).append(mention)
    while clashing := {
        mention: "another image shares the part that would change"
        for span, group in users.items()
        if len(group) > 1 and len({edits.get(each, {}).get(span) for each in group}) > 1
        for mention in group
        if span in edits.get(mention, {})
    }:
        obstacles |= clashing
        edits = {mention: each for mention, each in edits.items() if mention not in clashing}
    return {mention: wanted[mention] for mention in edits}, obstacles


class TagParts:
    """A tag's version and its variant, in anybody's scheme: v0.5.22-cu130-gb200, cu130-nightly-1a2b3c4.

    Every word that is not recognised as a part of the version belongs to the variant.
    """

    def __init__(self, tag: str) -> None:
        words = list(re.finditer(r"x86_64|[^-_]+", tag))
        numbered = any(re.fullmatch(f"v{_VERSION}", word[0]) for word in words)
        version: list[re.Match[str]] = []
        for word in words:
            # A later number is a variant's, as in 1.2-cuda-13.0, unless it counts builds, as in 1.2-3.
            first_number = not numbered and bool(re.fullmatch(_VERSION, word[0]))
            counter = word[0].isdecimal() and bool(version) and version[-1].end() + 1 == word.start()
            if first_number or counter or re.fullmatch(f"(?i)v{_VERSION}|{_BUILD}", word[0]):
                version.append(word)
            numbered |= first_number
        self.tag, self.version = tag, version
        self.variant = frozenset(word[0] for word in words if word not in version)

    def at_version_of(self, other: "TagParts") -> str:
        """Returns this variant's tag for the other's version."""
        if self.variant == other.variant:
            return other.tag
        new = [word[0] for word in other.version]
        if not self.version:
            return "-".join([*new, self.tag])
        if len(new) != len(self.version):
            new = ["-".join(new), *[""] * (len(self.version) - 1)]
        tag = self.tag
        for word, text in reversed(list(zip(self.version, new, strict=True))):
            tag = tag[: word.start() if text else max(0, word.start() - 1)] + text + tag[word.end() :]
        return tag.lstrip("-_")


def plan_moves(
    files: Sequence[ImageFile], to: Reference, old: Reference, tags_of: Callable[[Reference], list[str]]
) -> dict[Reference, Reference]:
    """Returns the new image for each mentioned one that `old` selects: its own variant of `to`.

    `tags_of` gives the tags of an image that is named by its digest alone.
    """
    to = to if to.digest else to.tagged(to.version)
    places = {
        image: f"{file.place(mention.start)}: {mention.written}"
        for file in files
        for mention in file.mentions
        if (image := mention.reference).full_name == old.full_name
        and (old.digest == image.digest if old.digest else old.tag in (None, _selector(image).tag))
    }
    if old.tag or old.digest:
        return dict.fromkeys(places, to)

    def refusal(message: str, images: Sequence[Reference]) -> BadInput:
        way_out = f"say which image becomes which, as in --from {_selector(images[0])} --to {to}"
        return BadInput(message, details=[*(places[each] for each in images), UNCHANGED], ways_out=[way_out])

    wanted, parts = TagParts(to.tag or ""), {}
    for image in places:
        tags = [image.tag or "latest"] if image.tag or not image.digest else tags_of(image)
        if not tags:
            raise refusal("no tag tells the variant of an image that is named by its digest", [image])
        parts[image] = max(map(TagParts, tags), key=lambda t: (t.variant == wanted.variant, len(t.variant)))
    words = frozenset().union(*(each.variant for each in parts.values()))
    if not words or (not to.tag and len({each.variant for each in parts.values()}) == 1):
        return dict.fromkeys(places, to)
    others = [image for image, each in parts.items() if each.variant != wanted.variant]
    if others and not (wanted.version and wanted.variant <= words):
        raise refusal(f"{to} is another variant than these images", others)
    tags_now = {image: each.at_version_of(wanted) for image, each in parts.items()}
    return {image: to if tag == to.tag else to.tagged(tag) for image, tag in tags_now.items()}


@dataclass
class Pinner:
    """With `to`, only that image's mentions change. The registry is asked about each reference once."""

    to: Reference | None = None
    replacing: Reference | None = None
    enroot_version: int | None = None
    update: bool = False

    def __post_init__(self) -> None:
        registry = Registry()
        self.digest = functools.cache(registry.digest)
        self._manifest, self._tags = functools.cache(registry.manifest), functools.cache(registry.tags)

    def pin(self, paths: Sequence[Path], keys: Sequence[str], *, write: bool) -> PinReport:
        """Looks every digest up before it writes any file, and starts again if one is saved meanwhile."""
        for _ in range(_ATTEMPTS):
            report = self.plan(read_files(paths, keys))
            if not (saved := write and report.write()):
                return report
        raise Refused(f"{saved} keeps changing", details=[UNCHANGED], ways_out=["run it again"])

    def plan(self, files: list[ImageFile]) -> PinReport:
        if self.enroot_version == 3:
            files = [replace(file, found=tuple(map(_for_enroot_3, file.found))) for file in files]
        plans = self._bumps(files, self.to) if self.to else [plan_pins(f, update=self.update) for f in files]
        report = PinReport(files)
        for file, (wanted, obstacles) in zip(files, plans, strict=True):
            changes = {mention: self._resolved(file, mention, new) for mention, new in wanted.items()}
            if self.enroot_version == 3 and not self.to:
                pinned = [m for m in file.mentions if m.consumer == "enroot" and m.reference.digest]
                changes |= _editable(file, {m: m.reference for m in pinned if m not in changes}, {})[0]
            report.add(file, changes, obstacles, "warning")
            report.findings += _left_behind(file, changes) if self.to else ()
            report.findings += _needs_enroot_4(file, changes) if self.enroot_version is None else ()
        report.findings += _disagreements(report.pins)
        return report

    def _bumps(self, files: list[ImageFile], to: Reference) -> list[tuple[Changes, Obstacles]]:
        old = self.replacing or Reference(to.host, to.path)
        moves = plan_moves(files, to, old, self._tags_of)
        plans = [plan_bump(file, moves) for file in files]
        if any(wanted for wanted, _ in plans):
            return plans
        if reasons := [
            f"{file.place(mention.start)}: {reason}"
            for file, (_, obstacles) in zip(files, plans, strict=True)
            for mention, reason in obstacles.items()
        ]:
            raise BadInput(f"no mention of {old} can be bumped", details=reasons)
        named = ", ".join(sorted({mention.reference.name for file in files for mention in file.mentions}))
        details, way_out = [f"they name {named or 'no image'}"], "say which image to replace with --from"
        raise BadInput(f"no file mentions {old}", details=details, ways_out=[way_out])

    def _tags_of(self, image: Reference) -> list[str]:
        """Returns the tags that point to a digest, or nothing if the repository has too many to ask about."""
        tags = self._tags(Reference(image.host, image.path))
        found = {tag: self._manifest(image.tagged(tag)) for tag in tags if len(tags) <= _MOST_TAGS_SEARCHED}
        return [t for t, m in found.items() if image.digest in (m.digest, *(e.digest for e in m.manifests))]

    def _resolved(self, file: ImageFile, mention: Mention, reference: Reference) -> Reference:
        try:
            return reference.pinned(self.digest(reference))
        except NotFound as error:
            if self.to and reference.version == self.to.version:
                raise NotFound(error.message, details=[UNCHANGED]) from None
            way_out = f"move one image at a time, as in --from {_selector(mention.reference)} --to REF"
            raise NotFound(
                f"{file.place(mention.start)}: {error.message}",
                details=[f"{mention.written} keeps its variant", UNCHANGED] if self.to else [UNCHANGED],
                ways_out=[way_out] if self.to else [],
            ) from None


def _selector(image: Reference) -> Reference:
    """Returns what --from takes to select this image's mentions."""
    return image if image.digest and not image.tag else image.tagged(image.tag or "latest")


def _for_enroot_3(found: Found) -> Found:
    if isinstance(found, WholeMention) and found.consumer == "enroot":
        return replace(found, digest_as_tag=True)
    return found


def _needs_enroot_4(file: ImageFile, changes: Changes) -> Iterator[Finding]:
    for mention, new in changes.items():
        if mention.consumer == "enroot" and "@" not in mention.written and "@" in mention.respelled(new):
            fix = "for enroot 3, run again with --enroot-version 3"
            yield file.finding(mention.start, "warning", "TAG@DIGEST needs enroot 4 or later", fix=fix)
            return


def _left_behind(file: ImageFile, changes: Changes) -> Iterator[Finding]:
    """Yields a warning for the old image under an unknown key, in a command or in a comment."""
    known = {span.start for mention in file.mentions for span in mention.spans}
    for old in sorted({m.written for m, new in changes.items() if m.reference.tag not in (None, new.tag)}):
        for match in re.finditer(rf"(?<![\w./#-]){re.escape(old.partition('@')[0])}(?![\w.-])", file.text):
            if match.start() not in known:
                fix = "edit it, or name its key with --key"
                yield file.finding(match.start(), "warning", f"{match[0]} is still mentioned here", fix=fix)


def _disagreements(pins: list[Pin]) -> Iterator[Finding]:
    first: dict[tuple[str, str | None], Pin] = {}
    for each in pins:
        if (image := each.reference).tag and image.digest:
            other = first.setdefault((image.full_name, image.tag), each)
            if other.reference.digest != image.digest:
                message = f"{each.place}: {image.tagged(image.tag)} has another digest at {other.place}"
                files, fix = (each.place.file, other.place.file), "run `gpubake pin --update`"
                yield Finding(check="pin", severity="warning", message=message, files=files, fix=fix)


def check_pins(
    files: list[ImageFile], gpu_arches: Mapping[str, tuple[str, ...]], arches: Sequence[str] = ()
) -> PinReport:
    """`gpu_arches` gives the architectures that each GPU is sold with."""
    fault = functools.cache(functools.partial(_fault, Registry()))
    report = PinReport(files)
    for file in files:
        _, obstacles = plan_pins(file)
        findings = []
        for mention in (each for each in file.mentions if each not in obstacles):
            # Both are needed, unless the tag is for a GPU that is sold with one.
            words = (mention.reference.tag or "").lower().split("-")
            needed = tuple(arches) or next((gpu_arches[w] for w in words if w in gpu_arches), ARCHES)
            if found := fault(mention.reference, (mention.arch,) if mention.arch else needed):
                findings.append(file.finding(mention.start, "error", found[0], fix=found[1]))
        report.findings.extend(dict.fromkeys(findings))
        report.add(file, {}, obstacles, "error")
    return report


def _fault(registry: Registry, reference: Reference, arches: tuple[str, ...]) -> tuple[str, str] | None:
    if not reference.digest:
        return f"{reference} is not pinned", "run `gpubake pin`"
    pinned = registry.find(reference)
    bump = "move to another image with `gpubake pin --to`"
    if reference.tag:
        tag = reference.tagged(reference.tag)
        now = pinned if registry.find_digest(tag) == reference.digest else registry.find(tag)
        if now is None:
            rest = "the pinned digest can still be pulled" if pinned else "so has the pinned digest"
            return f"the tag {tag} has vanished; {rest}", bump
        if reference.digest not in (now.digest, *(entry.digest for entry in now.manifests)):
            return f"the tag {tag} has moved to {now.digest}", "follow it with `gpubake pin --update`"
    if pinned is None:
        return f"{reference} has vanished", bump
    # A registry's clean-up can take an untagged platform image and leave the index that lists it.
    platforms = pinned.platforms.items()
    listed = [arch for arch, entry in platforms if registry.find_digest(reference.at(entry.digest))]
    present = listed if pinned.is_index else registry.architectures(reference)
    if missing := " or ".join(arch for arch in arches if arch not in present):
        message = f"{reference} has no image for {missing}; it has {', '.join(present) or 'none'}"
        return message, "name the architectures that you need with --arch"
    return None
