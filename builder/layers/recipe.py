"""What goes into one layer."""

from dataclasses import dataclass, field

from builder.layers.finish import Site
from builder.spec.lock import LockedFile, LockedRuntime

PATCHER = "patchelf"
"""The program, and the Debian package, that private runtimes need."""


@dataclass(frozen=True)
class LostPaths:
    """Paths that a package gives up to the winner of a clash."""

    package: str
    paths: tuple[str, ...]
    keep_record: bool
    """Whether its RECORD goes on claiming them, as in the environment that is being reproduced."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    site: Site
    wheels: tuple[LockedFile, ...] = ()
    keep_wheels: bool = True
    """Whether the wheels stay in the download cache."""
    lost: tuple[LostPaths, ...] = ()
    runtimes: tuple[LockedRuntime, ...] = ()
    venv: bool = False
    """Whether it holds the empty venv."""
    folders: dict[str, int] = field(default_factory=dict)
    """Folders to make, with their modes."""
    texts: dict[str, str] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
