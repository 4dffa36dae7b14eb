"""bases.lock: the digest that each base's tag had when a registry first answered for it."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import tomlkit

from builder.cache import store
from builder.files import exclusive, read_text, write_atomic
from builder.registry.reference import DIGEST, Reference
from builder.spec.document import parse_document
from builder.spec.fields import Table, matching
from builder.spec.project import Project

log = logging.getLogger(__name__)

FORMAT = 1
_HEADER = "# Written by gpubake: each base's digest at first contact. Delete a line to take the tag's newest."


class _BasesFile(Table):
    format: Literal[1] = 1
    digests: dict[str, Annotated[str, matching(f"^{DIGEST}$", "a digest such as sha256:...")]] = {}


@dataclass(frozen=True)
class BasesLock:
    committed: Path
    uncommitted: Path
    """For registries on this machine, whose digests mean nothing on another."""
    declared: frozenset[str] = frozenset()
    """The references of the bases that constraints/ declares."""

    @classmethod
    def of(cls, project: Project) -> "BasesLock":
        declared = frozenset(base.reference for base in project.spec.bases.values())
        return cls(project.generated / "bases.lock", project.build / "bases.lock", declared)

    def digest(self, reference: Reference) -> str | None:
        return _read(self._path(reference)).get(_key(reference))

    def pinned(self, reference: Reference) -> Reference:
        """Returns the reference with its own digest, or else with the recorded one, if there is one."""
        return replace(reference, digest=reference.digest or self.digest(reference))

    def record(self, reference: Reference, digest: str) -> str:
        """Returns the digest that is now recorded. Another run may have recorded a digest first."""
        path, key = self._path(reference), _key(reference)
        with exclusive(store() / "record.lock", path.name):
            digests = {key: digest, **_read(path)}
            table = tomlkit.dumps({"format": FORMAT, "digests": dict(sorted(digests.items()))})
            if write_atomic(path, f"{_HEADER}\n{table}"):
                log.info("Recorded the digest of %s in %s", key, path)
        return digests[key]

    def _path(self, reference: Reference) -> Path:
        return self.uncommitted if reference.is_loopback else self.committed


def _key(reference: Reference) -> str:
    return f"{reference.full_name}:{reference.tag or 'latest'}"


def _read(path: Path) -> dict[str, str]:
    return parse_document(_BasesFile, read_text(path), str(path), FORMAT).digests if path.exists() else {}
