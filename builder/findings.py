"""What a check has to say."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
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
    """Whether it is a skip that the constraints explain. Any other skip holds a release's tag back."""

    def to_json(self) -> dict[str, Any]:
        data = {**asdict(self), "packages": list(self.packages), "files": list(self.files)}
        return {key: value for key, value in data.items() if key != "expected" or value}


def has_errors(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)
