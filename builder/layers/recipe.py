"""What goes into one layer."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from builder.cache import key_of
from builder.layers.finish import Site
from builder.spec.lock import Lock, LockedFile, LockedRuntime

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

    def of_packages(self, lock: Lock, packages: Sequence[LockedFile]) -> "Recipe":
        """Returns the recipe with these packages, and what the lock says of their clashes and runtimes."""
        names = [package.name for package in packages]
        lost = (LostPaths(n, c.paths, not c.rule) for n in names for c in lock.clashes if n in c.losers)
        runtimes = tuple(each for each in lock.private_runtimes if each.package in names)
        return replace(self, wheels=tuple(packages), lost=tuple(lost), runtimes=runtimes)

    @property
    def downloads(self) -> dict[str, LockedFile]:
        """The wheels and the donors of their runtimes, by hash."""
        return {each.sha256: each for each in (*self.wheels, *(r.donor for r in self.runtimes))}

    @property
    def checksum(self) -> str:
        """A checksum of all that decides the files."""
        wheels = [(each.name, each.sha256) for each in self.wheels]
        runtimes = [(each.package, each.library, each.member, each.donor.sha256) for each in self.runtimes]
        return key_of(
            wheels, runtimes, asdict(replace(self, name="", wheels=(), runtimes=(), keep_wheels=True))
        )
