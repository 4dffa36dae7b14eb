"""Reading a file in its format, and what other files add to the images that it names."""

import functools
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from builder.deploy.pins.chart import Chart, read_chart
from builder.deploy.pins.dockerfile import find_in_dockerfile
from builder.deploy.pins.excerpt import Excerpt
from builder.deploy.pins.mentions import Found, LeftAlone, Mention, WholeMention
from builder.deploy.pins.search import Search
from builder.deploy.pins.shell import find_in_shell
from builder.deploy.pins.split import SplitMention
from builder.deploy.pins.yaml import find_in_yaml
from builder.errors import BadInput
from builder.files import decode, read_bytes, read_text, typing_slips
from builder.findings import Finding, Severity

CHECK = "pin"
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
    def _line_starts(self) -> list[int]:
        return [0, *(end.end() for end in re.finditer(r"\r\n?|\n", self.text))]

    def line(self, start: int) -> int:
        return bisect_right(self._line_starts, start)

    def finding(self, start: int, severity: Severity, message: str, fix: str = "") -> Finding:
        message = f"{self.path}:{self.line(start)}: {message}"
        return Finding(check=CHECK, severity=severity, message=message, files=(str(self.path),), fix=fix)


def read_files(paths: Iterable[Path], keys: Sequence[str]) -> list[ImageFile]:
    """Returns each file once. `keys` are the YAML keys that hold an image."""
    chart_in = functools.cache(read_chart)
    distinct = {path.resolve(): path for path in paths}
    files = [_read(path, keys, chart_in) for path in distinct.values()]
    beside = {path.parent / name for path in distinct for name in _KUSTOMIZATIONS} - set(distinct)
    kustomizations = [_read(path, keys, chart_in) for path in sorted(beside) if path.is_file()]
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
            return _from_values(found, chart_in(folder) if folder else None, files)
        return found

    return [replace(file, found=tuple(settled(file, each) for each in file.found)) for file in files]


def _from_values(found: LeftAlone, chart: Chart | None, files: list[ImageFile]) -> LeftAlone:
    """Exempts a template's image if its tag comes from a values file that is read too."""
    used = chart.values_in(found.written) if chart else set()
    for file in files if chart and used else ():
        if chart and file.path.resolve().parent == chart.folder:
            keys = {key for m in file.mentions for key in (m.key, m.key.rpartition(".")[0])}
            if keys & used:
                return replace(found, reason=f"its value is in {file.path}", kind="exempt")
    return found


def _read(path: Path, keys: Sequence[str], chart_in: Callable[[Path], Chart | None]) -> ImageFile:
    data = read_bytes(path)
    text, encoding = decode(data, str(path), "surrogateescape")  # A stray byte is written back as it was.
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text", ways_out=["save it as UTF-8"])
    mark = "\ufeff".encode(encoding)
    found = find_images(path, re.sub("[\udc80-\udcff]", "\ufffd", text), keys, chart_in)
    file = ImageFile(path, mark if data.startswith(mark) else b"", text, tuple(found), encoding)
    for each in file.found:
        if isinstance(each, LeftAlone) and each.kind == "malformed":
            line = file.line(each.start)
            raise BadInput(f"{path}:{line}: {each.reason}", ways_out=typing_slips(each.reason))
    return file


def find_images(
    path: Path, text: str, keys: Sequence[str], chart_in: Callable[[Path], Chart | None] = read_chart
) -> list[Found]:
    """Returns what a file's text names. Its name decides the format, and failing that its first lines do."""
    search = Search(path, Excerpt.of_file(text), keys)
    suffixes = {suffix.lower() for suffix in path.suffixes}
    first = re.search(r"(?m)^[ \t]*([^#\s]\S*)", text)
    if path.suffix in (".py", ".md", ".toml"):
        raise BadInput(
            f"{path}: pin reads YAML, JSON, Dockerfiles and shell scripts, and no {path.suffix} files"
        )
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        _read_yaml(search, chart_in)
    elif suffixes & {".sh", ".bash", ".sbatch", ".slurm", ".env"} or path.name.startswith(".env"):
        find_in_shell(search, search.text, find_in_yaml)
    elif re.search("(?i)dockerfile|containerfile", path.name) or (
        first and first[1].upper() in ("FROM", "ARG")
    ):
        find_in_dockerfile(search, search.text)
    elif re.search(r"\A\s*#!|(?m:^#SBATCH\b|^(srun|sbatch|docker|podman|enroot) )", text):
        find_in_shell(search, search.text, find_in_yaml)
    else:
        _read_yaml(search, chart_in)
    found = _with_slips(search.finish(), text)
    return [_ignored(each, text) for each in found] if IGNORE in text else found


def _read_yaml(search: Search, chart_in: Callable[[Path], Chart | None]) -> None:
    path = search.path
    environment = path.with_name(".env")
    if "$" in search.text.value and re.search(r"(?m)^services:", search.text.value) and environment.is_file():
        # Compose takes these over a default.
        setting = r"""(?m)^(?:export )?(\w+)=["']?([^\s"']+)"""
        for name, value in dict(re.findall(setting, read_text(environment, errors="replace"))).items():
            search.variables.assign(name, Excerpt.outside(value))
    is_values = path.name != "Chart.yaml" and not re.search(r"(?m)^apiVersion:", search.text.value)
    find_in_yaml(search, search.text, chart_in(path.resolve().parent) if is_values else None)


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
