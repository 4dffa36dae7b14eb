"""Cached findings, by image digest, gpubake's own code, the constraints, and what was asked."""

from dataclasses import dataclass

from builder.cache import Cache, key_of
from builder.checks.target import CheckedTarget
from builder.files import code_checksum
from builder.findings import Finding
from builder.spec.model import Spec


@dataclass(frozen=True)
class Result:
    checked: CheckedTarget
    findings: tuple[Finding, ...]


CACHE = Cache("checks", Result)


class ResultCache:
    """The results for one image. A folder has no digest and can change at any time, so it has none."""

    def __init__(self, spec: Spec, digest: str | None, *, fresh: bool) -> None:
        self._fresh, self._prefix = fresh, None
        if digest:
            code = code_checksum(
                "binary/*", "checks/**/*", "images/*", "inventory/*", "layers/finish.py", "spec/*"
            )
            self._prefix = key_of(digest, code, repr(spec))

    def get(self, *inputs: object) -> Result | None:
        return CACHE.get(f"{self._prefix}{inputs!r}") if self._prefix and not self._fresh else None

    def put(self, result: Result, *inputs: object) -> None:
        if self._prefix:
            CACHE.put(f"{self._prefix}{inputs!r}", result)
