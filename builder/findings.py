"""A finding: one fault, note or skip that a check reports."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Severity = Literal["error", "warning", "note", "skipped"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause, however many files it touches. A check that could not run is `skipped`, never passed."""

    check: str
    severity: Severity
    message: str
    packages: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    why: str = ""
    fix: str = ""
    expected: bool = False
    """Whether the constraints explain this skip. Any other skip holds a release's tag back."""
    rule: str | None = None
    """The id of the rule in the constraints that the finding rests on."""
    place: str = ""
    """The file, or its line, that the message starts with."""
    code: Literal["", "left-alone", "no-image", "no-server"] = ""
    """Names a kind of finding that another command treats in its own way."""

    def at(self, place: object) -> "Finding":
        return replace(self, message=f"{place}: {self.message}", place=str(place))

    def to_json(self) -> dict[str, Any]:
        data = {**asdict(self), "packages": list(self.packages), "files": list(self.files)}
        del data["place"], data["code"]  # The message says both.
        return {key: value for key, value in data.items() if value or key not in ("expected", "rule")}


def has_errors(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)
