"""The images that files name, and what neighbouring files add to them."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from builder.deploy.reader.formats import read_file
from builder.deploy.reader.images import Edits, Found, LeftAlone, Mention, WholeMention
from builder.deploy.reader.nodes import Chart
from builder.deploy.reader.reading import Reading
from builder.deploy.reader.tables import SplitMention
from builder.deploy.reader.text import LocatedText, Location, PastLimit, Source
from builder.errors import BadInput
from builder.files import decode, read_bytes, typing_slips
from builder.findings import Finding, Severity
from builder.spec.support import RecipeSources

IGNORE = "gpubake: ignore"

_KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "Kustomization")


@dataclass(frozen=True)
class ImageFile:
    """A file, and the images that it names."""

    path: Path
    byte_order_mark: bytes
    text: str
    found: tuple[Found, ...]
    encoding: str = "utf-8"

    def encode(self, text: str) -> bytes:
        """Returns the bytes of `text` in this file's encoding."""
        return self.byte_order_mark + text.encode(self.encoding, "surrogateescape")

    @property
    def mentions(self) -> list[Mention]:
        return [each for each in self.found if isinstance(each, Mention)]

    @functools.cached_property
    def place(self) -> Callable[[int], Location]:
        return Source(str(self.path), self.text).place

    def finding(self, start: int | None, severity: Severity, message: str, **more: Any) -> Finding:
        finding = Finding(check="pin", severity=severity, message=message, files=(str(self.path),), **more)
        return finding if start is None else finding.at(self.place(start))


def read_files(paths: Iterable[Path], keys: Sequence[str]) -> list[ImageFile]:
    """Returns each file once. `keys` are the YAML keys that hold an image."""
    chart_in = functools.cache(Chart.find)
    distinct = {path.resolve(): path for path in paths}
    files = [_read(path, keys) for path in distinct.values()]
    beside = {path.parent / name for path in distinct for name in _KUSTOMIZATIONS} - set(distinct)
    kustomizations = [_read(path, keys) for path in sorted(beside) if path.is_file()]
    replaced = {
        mention.replaces: file.path
        for file in [*kustomizations, *files]
        for mention in file.mentions
        if isinstance(mention, SplitMention) and mention.replaces and not mention.no_tag
    }

    def settled(file: ImageFile, found: Found) -> Found:
        if isinstance(found, WholeMention) and found.written == found.reference.name in replaced:
            reason = f"{replaced[found.written]} gives its tag"
            given = replaced[found.written].resolve() in distinct
            return LeftAlone(found.start, found.written, reason, "exempt" if given else "unpinned")
        if isinstance(found, LeftAlone) and found.kind == "unpinned" and "{{" in found.written:
            folder = next((p.parent for p in file.path.resolve().parents if p.name == "templates"), None)
            if values := folder and (chart := chart_in(folder)) and _values_file(found, chart, files):
                return replace(found, reason=f"its value is in {values}", kind="exempt")
        return found

    return [replace(file, found=tuple(settled(file, each) for each in file.found)) for file in files]


def _values_file(found: LeftAlone, chart: Chart, files: list[ImageFile]) -> Path | None:
    """Returns the file that gives the tag of a template's image, if that is among those read."""
    used = chart.values_in(found.written)
    for file in files if used else ():
        keys = {key for each in file.mentions for key in (each.key, each.key.rpartition(".")[0])}
        if keys & used and file.path.resolve().parent == chart.folder:
            return file.path
    return None


def _read(path: Path, keys: Sequence[str]) -> ImageFile:
    data = read_bytes(path)
    text, encoding = decode(data, str(path), "surrogateescape")  # A stray byte is written back as it was.
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text", ways_out=["save it as UTF-8"])
    mark = "\ufeff".encode(encoding)
    found = find_images(path, re.sub("[\udc80-\udcff]", "\ufffd", text), keys)
    file = ImageFile(path, mark if data.startswith(mark) else b"", text, tuple(found), encoding)
    for each in file.found:
        if isinstance(each, LeftAlone) and each.kind == "malformed":
            raise BadInput(f"{file.place(each.start)}: {each.reason}", ways_out=typing_slips(each.reason))
    return file


def find_images(path: Path, text: str, keys: Sequence[str]) -> list[Found]:
    if (kind := path.suffix) in (".py", ".md", ".toml"):
        raise BadInput(f"{path}: pin reads YAML, JSON, Dockerfiles and shell scripts, and no {kind} files")
    reading = Reading(LocatedText.of_file(str(path), text), RecipeSources(), keys)
    try:
        read_file(reading)
    except PastLimit as error:
        reading.images.leave(reading.text.spelled("the rest of the file"), error.message)
    found = _with_slips(reading.images.finish(), text)
    return [_ignored(each, text) for each in found] if IGNORE in text else found


def _with_slips(found: list[Found], text: str) -> list[Found]:
    """Adds the lines on which a no-break space or a long dash hides an image from the format's own reader."""
    slip = r"(?im)^(?![ \t]*#(?!SBATCH))(?=.*(image|container|from|docker))(?=.*[/#][\w./-]+:\w).*"
    for line in re.finditer(slip, text) if re.search("[\xa0\u2013\u2014]", text) else ():
        if re.search("\xa0|[\u2013\u2014]-?[a-z]+-image", line[0].partition(" # ")[0]):
            reason = "it has a no-break space or a long dash, which may hide an image; retype it"
            found.append(LeftAlone(line.start(), "this line", reason))
    return found


def _ignored(found: Found, text: str) -> Found:
    """Exempts an image that has the comment on its line, or alone on the line before."""
    start = text.rfind("\n", 0, found.start) + 1
    previous = text.rfind("\n", 0, max(start - 1, 0)) + 1
    on_line, alone = re.compile(rf".*#\s*{IGNORE}"), re.compile(rf"[ \t]*#\s*{IGNORE}")
    if on_line.match(text, start) or alone.match(text, previous):
        return LeftAlone(found.start, found.written or "this value", "a comment says to ignore it", "exempt")
    return found


def rewrite(text: str, edits: Edits) -> str:
    parts, done = [], 0
    for span, new in sorted(edits.items()):
        if span.start >= done:
            parts += [text[done : span.start], new]
            done = span.end
    return "".join([*parts, text[done:]])
