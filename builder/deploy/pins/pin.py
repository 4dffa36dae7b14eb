"""`gpubake pin`: tags in other files become digests."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from builder.deploy.pins.edits import find_obstacles, rewrite
from builder.deploy.pins.image_files import CHECK, IGNORE, ImageFile
from builder.deploy.pins.mentions import LeftAlone, Mention, WholeMention
from builder.errors import BadInput
from builder.files import write_atomic
from builder.findings import Finding, Severity
from builder.registry.client import NotFound, Registry
from builder.registry.reference import Reference

Changes = dict[Mention, Reference]


@dataclass(frozen=True)
class Pin:
    file: Path
    line: int
    before: str
    after: str
    reference: Reference


@dataclass(frozen=True)
class PinReport:
    pins: list[Pin] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def add(
        self, file: ImageFile, changes: Changes, obstacles: Mapping[Mention, str], severity: Severity
    ) -> None:
        """Lists a file's images. `severity` is that of the ones that cannot be pinned."""
        pins = {}
        for mention in file.mentions:
            new = changes.get(mention, mention.reference)
            after = mention.respelled(new) if mention in changes else mention.written
            line = file.line(mention.start)
            pins[mention.start, new] = Pin(file.path, line, mention.written, after, new)
        self.pins.extend(pins.values())
        if not file.found:
            message, fix = f"{file.path} names no image", "name the key that holds it with --key"
            self.findings.append(
                Finding(check=CHECK, severity="warning", message=message, files=(str(file.path),), fix=fix)
            )
        left = [each for each in file.found if isinstance(each, LeftAlone)]
        left += [LeftAlone(each.start, each.written, reason) for each, reason in obstacles.items()]
        for each in sorted(dict.fromkeys(left), key=lambda each: each.start):
            message = f"{each.written} is left alone: {each.reason}"
            if each.kind == "exempt":
                self.findings.append(file.finding(each.start, "skipped", message))
            else:
                fix = f"write the whole reference here, or accept it with the comment `# {IGNORE}`"
                self.findings.append(file.finding(each.start, severity, message, fix))


def plan_pins(file: ImageFile, *, update: bool = False) -> tuple[Changes, dict[Mention, str]]:
    """Returns the tag to look up for each image that can be pinned, and the reason for each that cannot."""
    open_ones = [m for m in file.mentions if not m.reference.digest or (update and m.reference.tag)]
    wanted = {m: m.reference.tagged(m.reference.tag or "latest") for m in open_ones if not m.no_tag}
    obstacles = {m: m.no_tag for m in open_ones if m.no_tag} | find_obstacles(file.mentions, wanted)
    return {mention: new for mention, new in wanted.items() if mention not in obstacles}, obstacles


def plan_bump(file: ImageFile, to: Reference, old: Reference) -> tuple[Changes, dict[Mention, str]]:
    """Returns the same as `plan_pins`, for a move of the image `old` to `to`."""
    named = [m for m in file.mentions if m.reference.full_name == old.full_name]
    new = to if to.digest else to.tagged(to.version)
    wanted = {mention: new for mention in named if old.tag in (None, mention.reference.tag)}
    # A tag written into a bare name would clash with the one that another key holds.
    obstacles: dict[Mention, str] = {m: m.no_tag for m in wanted if m.no_tag and isinstance(m, WholeMention)}
    obstacles |= find_obstacles(file.mentions, {m: new for m in wanted if m not in obstacles})
    return {mention: new for mention in wanted if mention not in obstacles}, obstacles


def pin(
    files: list[ImageFile],
    *,
    to: Reference | None = None,
    replacing: Reference | None = None,
    update: bool = False,
    enroot_version: int | None = None,
    write: bool = True,
) -> PinReport:
    """Every digest is looked up before any file is written. With `to`, only that image's mentions change."""
    manifest = functools.cache(Registry().manifest)

    def resolved(file: ImageFile, mention: Mention, reference: Reference) -> Reference:
        try:
            return reference.pinned(manifest(reference).digest)
        except NotFound as error:
            where = "" if to else f"{file.path}:{file.line(mention.start)}: "
            raise NotFound(f"{where}{error.message}", details=["no file was changed"]) from None

    files = [_for_enroot_3(file) for file in files] if enroot_version == 3 else files
    if to:
        plans = [plan_bump(file, to, replacing or Reference(to.host, to.path)) for file in files]
        if not any(wanted for wanted, _ in plans):
            raise _nothing_to_bump(files, [obstacles for _, obstacles in plans], str(replacing or to.name))
    else:
        plans = [plan_pins(file, update=update) for file in files]
    report, texts = PinReport(), {}
    for file, (wanted, obstacles) in zip(files, plans, strict=True):
        changes = {mention: resolved(file, mention, new) for mention, new in wanted.items()}
        if enroot_version == 3 and not to:
            pinned = [m for m in file.mentions if m.consumer == "enroot" and m.reference.digest]
            respelt = {m: m.reference for m in pinned if m not in changes}
            changes |= {m: respelt[m] for m in respelt.keys() - find_obstacles(file.mentions, respelt)}
        texts[file.path] = rewrite(file.text, changes)
        report.add(file, changes, obstacles, "warning")
        report.findings.extend(_left_behind(file, changes) if to else ())
        report.findings.extend(_needs_enroot_4(file, changes) if enroot_version is None else ())
    for file in files:
        if write and texts[file.path] != file.text:
            write_atomic(file.path, file.encode(texts[file.path]))
    report.findings.extend(_disagreements(report.pins))
    return report


def _for_enroot_3(file: ImageFile) -> ImageFile:
    found = (
        replace(each, digest_as_tag=True)
        if isinstance(each, WholeMention) and each.consumer == "enroot"
        else each
        for each in file.found
    )
    return replace(file, found=tuple(found))


def _needs_enroot_4(file: ImageFile, changes: Changes) -> list[Finding]:
    first_pins = (m for m in changes if m.consumer == "enroot" and "@" not in m.written)
    fix = "for enroot 3, run again with --enroot-version 3"
    return [
        file.finding(mention.start, "warning", "TAG@DIGEST needs enroot 4 or later", fix)
        for mention in first_pins
        if "@" in mention.respelled(changes[mention])
    ][:1]


def _nothing_to_bump(files: list[ImageFile], obstacles: list[dict[Mention, str]], name: str) -> BadInput:
    reasons = [
        f"{file.path}:{file.line(mention.start)}: {reason}"
        for file, blocked in zip(files, obstacles, strict=True)
        for mention, reason in blocked.items()
    ]
    if reasons:
        return BadInput(f"no mention of {name} can be bumped", details=reasons)
    named = sorted({mention.reference.name for file in files for mention in file.mentions})
    return BadInput(
        f"no file mentions {name}",
        details=[f"they name {', '.join(named) or 'no image'}"],
        ways_out=["say which image to replace with --from"],
    )


def _left_behind(file: ImageFile, changes: Changes) -> Iterator[Finding]:
    """Yields a warning for the old image under an unknown key, in a command or in a comment."""
    known = {span.start for mention in file.mentions for span in mention.spans}
    for old in sorted({m.written for m, new in changes.items() if m.reference.tag not in (None, new.tag)}):
        for match in re.finditer(rf"(?<![\w./#-]){re.escape(old.partition('@')[0])}(?![\w.-])", file.text):
            if match.start() not in known:
                fix = "edit it, or name its key with --key"
                yield file.finding(match.start(), "warning", f"{match[0]} is still mentioned here", fix)


def _disagreements(pins: list[Pin]) -> Iterator[Finding]:
    first: dict[tuple[str, str | None], Pin] = {}
    for each in pins:
        image = each.reference
        if image.tag and image.digest:
            other = first.setdefault((image.full_name, image.tag), each)
            if other.reference.digest != image.digest:
                yield Finding(
                    check=CHECK,
                    severity="warning",
                    message=f"{each.file}:{each.line}: {image.tagged(image.tag)} has another digest at "
                    f"{other.file}:{other.line}",
                    files=(str(each.file), str(other.file)),
                    fix="run `gpubake pin --update`",
                )
