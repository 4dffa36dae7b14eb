"""Manifests and indexes, kept as the bytes that their digest is taken over."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from builder.errors import BadInput
from builder.registry.reference import DIGEST

OCI_INDEX = "application/vnd.oci.image.index.v1+json"
OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
DOCKER_INDEX = "application/vnd.docker.distribution.manifest.list.v2+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
MANIFEST_TYPES = (OCI_INDEX, OCI_MANIFEST, DOCKER_INDEX, DOCKER_MANIFEST)


def digest_of(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def blob_path(layout: Path, digest: str) -> Path:
    return layout / "blobs" / digest.replace(":", "/")


class _Json(BaseModel):
    model_config = ConfigDict(frozen=True, alias_generator=to_camel, populate_by_name=True)


class Descriptor(_Json):
    media_type: str
    digest: str = Field(pattern=f"^{DIGEST}$")
    size: int
    platform: dict[str, Any] | None = None
    artifact_type: str | None = None
    annotations: dict[str, str] | None = None

    @property
    def arch(self) -> str | None:
        """The architecture of a Linux image. None for another system's, and for an attestation."""
        platform = self.platform or {}
        return platform.get("architecture") if platform.get("os") == "linux" else None

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_none=True)


class ManifestBody(_Json):
    """An index has `manifests`. An image or an artifact has `config` and `layers`."""

    media_type: str | None = None
    artifact_type: str | None = None
    manifests: tuple[Descriptor, ...] | None = None
    config: Descriptor | None = None
    layers: tuple[Descriptor, ...] | None = None
    subject: Descriptor | None = None
    annotations: dict[str, str] | None = None


@dataclass(frozen=True)
class Manifest:
    raw: bytes
    content: ManifestBody

    @classmethod
    def parse(cls, raw: bytes, name: str) -> "Manifest":
        try:
            content = ManifestBody.model_validate_json(raw)
        except ValidationError:
            content = ManifestBody()
        if content.manifests is None and content.config is None:
            raise BadInput(f"{name} is neither an OCI nor a Docker schema 2 manifest")
        return cls(raw, content)

    @classmethod
    def of(cls, content: ManifestBody) -> "Manifest":
        """Returns a manifest in canonical JSON, so that the same content always has the same digest."""
        data = {"schemaVersion": 2} | content.model_dump(by_alias=True, exclude_none=True)
        return cls(json.dumps(data, sort_keys=True, separators=(",", ":")).encode(), content)

    @cached_property
    def digest(self) -> str:
        return digest_of(self.raw)

    @property
    def is_index(self) -> bool:
        return self.content.manifests is not None

    @property
    def media_type(self) -> str:
        return self.content.media_type or (OCI_INDEX if self.is_index else OCI_MANIFEST)

    @property
    def descriptor(self) -> Descriptor:
        return Descriptor(media_type=self.media_type, digest=self.digest, size=len(self.raw))

    @property
    def manifests(self) -> tuple[Descriptor, ...]:
        return self.content.manifests or ()

    @property
    def layers(self) -> tuple[Descriptor, ...]:
        return self.content.layers or ()

    @property
    def platforms(self) -> dict[str, Descriptor]:
        """An index's Linux images by architecture. Of several for one, a runtime takes the first."""
        found: dict[str, Descriptor] = {}
        for entry in self.manifests:
            if entry.arch:
                found.setdefault(entry.arch, entry)
        return found


def variables(env: Iterable[str] | None) -> dict[str, str]:
    """Returns the `Env` of an image's configuration, by name."""
    return {name: value for name, _, value in (line.partition("=") for line in env or ())}
