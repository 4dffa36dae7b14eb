"""The options and the result of a build."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from builder.engine.buildx import Compression
from builder.images.stored import StoredImage

if TYPE_CHECKING:
    from builder.build.system import SystemImage

Via = Literal["wheels", "dockerfile"]
DEFAULT_VIA: Via = "wheels" if sys.platform == "linux" else "dockerfile"
"""The writer runs the system image's Python, which needs Linux."""


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    base: str | None = None
    """As typed. By default, the declared base that fits the lock."""
    bootstrap: bool = False
    """Whether a stand-in may replace a base whose registry does not answer."""
    system: str | None = None
    """An existing system image: a reference, or oci:FOLDER."""
    system_as_released: bool = False
    """Whether `system` may lack Debian packages that the constraints have gained since a release used it."""
    tools: str | None = None
    """A second one, whose Python installs the wheels if the first has no image for the CPU that does so."""
    repository: str | None = None
    """A repository whose system image is used, if it has one for this base and these Debian packages."""
    fresh_system: bool = False
    """Whether to install the Debian packages again, and so take their updates."""
    via: Via = DEFAULT_VIA
    load: bool = True
    """Whether the image goes into the engine. If not, the result's `image` holds it."""
    builder: str | None = None
    cache_from: tuple[str, ...] = ()
    cache_to: tuple[str, ...] = ()
    compression: Compression = "gzip"
    labels: Mapping[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    """Where the secrets of the project's steps come from, each as for `docker buildx build --secret`."""
    no_cache: bool = False
    """Whether to build every layer again. The system image stays."""


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    digest: str
    """The digest of its manifest. If it was loaded into a classic image store, which keeps none, its ID."""
    image: StoredImage | None
    """None only if it was loaded, and the engine's own builder made its last layers."""
    system: "SystemImage"
    buildkit: str
    """BuildKit's version, or "" if BuildKit made no layer above the system image."""
    labels: Mapping[str, str]
    """The labels that the Dockerfile itself does not set."""
    reused: bool = False
    """Whether an earlier run had built it."""

    @property
    def base(self) -> str:
        return self.system.base

    @property
    def stored(self) -> StoredImage:
        """The image of a build that did not load it."""
        assert self.image
        return self.image
