"""What is kept of a release: a part for each image, and a record for each set of tags."""

import json
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, PlainSerializer, ValidationError, model_serializer

from builder.build.options import Via
from builder.checks.report import Report, printable
from builder.errors import BadInput, Refused, refuse_newer_format
from builder.files import read_text
from builder.findings import Finding, Severity
from builder.registry.reference import DIGEST
from builder.release.contents import Contents
from builder.spec.checks import CHECKS
from builder.spec.target import Target

FORMAT = 1
MEDIA_TYPE = "application/vnd.gpubake.release.v1+json"
PART_SUFFIX = ".part.json"

Digest = Annotated[str, Field(pattern=f"^{DIGEST}$")]


class _Stored(BaseModel, frozen=True):
    noun: ClassVar[str]

    format: Literal[1] = 1

    @property
    def text(self) -> str:
        return self.model_dump_json(indent=2) + "\n"

    @classmethod
    def parse(cls, text: str | bytes, name: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
        if first["loc"] == ("format",):
            refuse_newer_format(name, first["input"], FORMAT)
        key = json.dumps(".".join(map(str, first["loc"]))) + ": " if first["loc"] else ""
        raise BadInput(f"{name} is not a release's {cls.noun}", details=[key + first["msg"]])


class SystemRecord(BaseModel, frozen=True):
    digest: Digest
    key: Annotated[str, Field(pattern=r"^[0-9a-f]+$")]
    """A checksum of its base and its list of packages. A later release with the same key reuses it."""
    distribution: str
    version: str
    packages: dict[str, str]


class ReleasePart(_Stored, frozen=True):
    """One image, pushed by digest and checked: the *.part.json file that `release --join` reads."""

    noun = "part"

    repository: str
    target: Target
    digest: Digest
    recipe: str
    """A checksum of every input that decides the digest."""
    lock: Digest
    base: str
    system: SystemRecord
    via: Via | None = None
    """Absent if it was released before gpubake wrote layers itself."""
    buildkit: str
    """Empty if BuildKit made no layer above the system image."""
    gpubake: str
    compression: str
    revision: str | None
    one_off: bool
    """Whether --wheel or --require shaped its lock."""
    checks: dict[str, str]
    """Each check's result: passed, warning, skipped or error. Empty until they have run."""
    findings: tuple[Annotated[Finding, PlainSerializer(Finding.to_json)], ...]
    project_commit: str | None = None
    """The commit of the project's checkout, with "+changes" if the files differed from it."""
    contents: Contents | None = None
    """Absent until the checks have run, and in the parts of gpubake 0.3."""

    @property
    def reference(self) -> str:
        return f"{self.repository}@{self.digest}"

    @model_serializer(mode="wrap")
    def _as_stored(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """The keys that came later are left out if they are empty, and so are the defaults in `contents`."""
        data, later = serialize(self), ("via", "project_commit", "contents")
        if self.contents and "contents" in data:
            data["contents"] = self.contents.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        return {key: value for key, value in data.items() if key not in later or value}

    @property
    def errors(self) -> list[str]:
        """A line for each error that the checks found."""
        return self._lines("error")

    @property
    def unchecked(self) -> list[str]:
        """A line for each check that did not run in whole, unless the constraints say why it cannot."""
        return [f"{name}: has not run" for name in CHECKS if name not in self.checks] + self._lines("skipped")

    def with_report(self, report: Report) -> Self:
        """Returns the part with the results of these checks, in place of their earlier ones."""
        checks = self.checks | {each: report.result(each) for each in report.checks}
        kept = (each for each in self.findings if each.check not in report.checks)
        return self.model_copy(update={"checks": checks, "findings": (*kept, *report.findings)})

    def _lines(self, severity: Severity) -> list[str]:
        found = [each for each in self.findings if each.severity == severity]
        bare = {name for name, result in self.checks.items() if result == severity} - {f.check for f in found}
        lines = [f"{each.check}: {each.message}" for each in found if not each.expected]
        return [*map(printable, lines), *(f"{name}: {severity}" for name in sorted(bare))]


class ReleaseRecord(_Stored, frozen=True):
    """One index, its tags and its images: record.json."""

    noun = "record"

    repository: str
    family: str
    tags: tuple[str, ...]
    digest: Digest
    images: tuple[ReleasePart, ...]

    @property
    def reference(self) -> str:
        return f"{self.repository}:{self.tags[0]}@{self.digest}"


def require_passed(parts: Collection[ReleasePart], *, allow_skips: bool = False) -> None:
    """Refuses the first part with an error or, failing that, with a skip that is not expected."""
    if part := next((each for each in parts if each.errors), None):
        message = f"{part.target.name} has not passed its checks, so no tag was moved"
        raise Refused(message, details=[f"it is {part.reference}", *part.errors])
    if part := next((each for each in parts if each.unchecked and not allow_skips), None):
        raise Refused(
            f"{part.target.name} has skipped checks, so no tag was moved",
            details=[f"it is {part.reference}", *part.unchecked],
            ways_out=["make them run", "say under [[checks.skips]] why they cannot run on this target"],
        )


def part_path(folder: Path, target: Target) -> Path:
    return folder / f"{target.name}{PART_SUFFIX}"


def read_parts(paths: Iterable[Path]) -> list[ReleasePart]:
    """Returns the parts in these files, and in every *.part.json under these folders."""
    parts: dict[str, tuple[ReleasePart, Path]] = {}
    for path in paths:
        files = sorted(path.rglob(f"[!.]*{PART_SUFFIX}")) if path.is_dir() else [path]
        if not files:
            raise BadInput(f"{path} holds no *{PART_SUFFIX}", ways_out=["write them with `release --no-tag`"])
        for file in files:
            part = ReleasePart.parse(read_text(file), str(file))
            other, other_file = parts.setdefault(part.target.name, (part, file))
            if other != part:
                raise BadInput(f"{other_file} and {file} are two different builds of {part.target.name}")
    return [part for part, _ in parts.values()]
