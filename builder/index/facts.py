"""What is known about a wheel. It follows from the wheel's bytes, so it is cached under their sha256."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from builder.cache import Cache
from builder.errors import BadInput
from builder.files import read_text
from builder.index.settings import index_cache_dir
from builder.spec.fields import Sha256, Table

FORMAT = 1
FILE_NAME = "facts.jsonl"
_HEADER = json.dumps({"format": FORMAT})


class NotAWheel(Exception):
    """An archive that is not a valid wheel."""


class CudaEvidence(Table):
    major: int
    library: str = ""
    """The toolkit library that it needs or carries."""
    file: str = ""
    """The member that needs or is that library."""
    requirement: str = ""
    """The requirement that names the major, if no file had to be read."""

    def __str__(self) -> str:
        if self.requirement:
            return f"it requires {self.requirement}, which is libcudart.so.{self.major}"
        if not self.file:
            return f"its version marks it as a CUDA {self.major} build"
        carried = self.file.endswith(self.library)
        return f"it carries {self.file}" if carried else f"its {self.file} needs {self.library}"


class WheelFacts(Table):
    sha256: Sha256
    filename: str
    size: int
    requires: tuple[str, ...] = ()
    requires_python: str = ""
    cuda: tuple[CudaEvidence, ...] = ()
    """One entry for each CUDA major that it has a build for."""
    roots: tuple[str, ...] = ()
    """The top-level names that it installs."""
    files: dict[str, dict[str, str]] = {}
    """For some or all of those roots, each path with its CRC-32 and size."""

    @property
    def majors(self) -> tuple[int, ...]:
        return tuple(evidence.major for evidence in self.cuda)


class Reading(Table):
    """One reading of a wheel. Ranges cannot be checked against its sha256, so it has their origin."""

    facts: WheelFacts
    directory: str
    """A checksum of the directory. That has each member's CRC-32, which is checked as a member is read."""
    page: str | None
    """A checksum of the address of the page that listed the wheel. None if the sha256 was checked."""
    confirmed: bool
    """Whether the sha256 was checked, or a second reading found the same directory."""


READINGS = Cache("wheel-facts", Reading, version=2, root=index_cache_dir)


class FactStore:
    """The facts shipped in constraints/ and those in the cache."""

    def __init__(self, shipped: Iterable[Path]) -> None:
        self._shipped_files = [path for folder in shipped if (path := folder / FILE_NAME).is_file()]

    def get(self, sha256: str) -> WheelFacts | None:
        """Returns the best that is known, confirmed or not. It is for reports, and not for a lock."""
        return self.get_shipped(sha256) or (reading.facts if (reading := READINGS.get(sha256)) else None)

    def get_shipped(self, sha256: str) -> WheelFacts | None:
        return _parse(line) if (line := self._shipped.get(sha256)) else None

    def shipped(self) -> Iterator[WheelFacts]:
        return filter(None, map(_parse, self._shipped.values()))

    @cached_property
    def _shipped(self) -> Mapping[str, str]:
        lines: dict[str, str] = {}
        for path in dict.fromkeys(self._shipped_files):
            header, _, body = read_text(path, limit=256 * 2**20).partition("\n")
            if header.strip() != _HEADER:
                raise BadInput(
                    f"{path} is not in format {FORMAT}, the one that this gpubake reads",
                    ways_out=["upgrade gpubake", "delete it and run `gpubake lock --all`"],
                )
            start = len('{"sha256":"')
            lines.update((line[start : start + 64], line) for line in body.split("\n") if line)
        return lines


def shipped_text(facts: Iterable[WheelFacts]) -> str:
    """Returns the content of a facts.jsonl."""
    ordered = sorted(facts, key=lambda each: (each.filename.lower(), each.sha256))
    lines = (each.model_dump_json(by_alias=True, exclude_defaults=True) for each in ordered)
    return "".join(f"{line}\n" for line in (_HEADER, *lines))


def _parse(line: str) -> WheelFacts | None:
    try:
        return WheelFacts.model_validate_json(line)
    except ValidationError:
        return None
