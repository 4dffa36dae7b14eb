"""What an environment holds, with as much evidence as its source gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from builder.spec.fields import Arch
from builder.spec.lock import Lock


@dataclass(frozen=True, kw_only=True)
class Installed:
    """One distribution. None means "not known", never "none"."""

    name: str
    """Normalised."""
    version: str
    """As the source gave it: possibly empty, or not PEP 440."""
    requires: tuple[str, ...] | None = None
    """Its Requires-Dist lines, markers included."""
    cuda: int | None = None
    """The CUDA major that its binaries or its lock show."""
    own_runtime: bool = False
    """Whether the package bundles its CUDA runtime, and so does not need the environment's."""
    presumed: bool = False
    """Whether `requires` and `cuda` are those of the published wheel, while this may be another build."""
    filename: str | None = None
    sha256: str | None = None
    size: int | None = None
    url: str | None = None
    """The package's origin, if that is not an index. It is fetched only when the user asks."""
    editable: bool = False
    patches: tuple[str, ...] = ()
    """The file name and short hash of each patch that a gpubake project applied."""
    location: str | None = None
    """Its dist-info folder, inside the subject."""


@dataclass(frozen=True, kw_only=True)
class Inventory:
    source: str
    """The source's name, for messages."""
    kind: Literal["lock", "image", "directory", "paste"]
    packages: Mapping[str, Installed]
    complete: bool
    """Whether a package that is not listed is known to be absent."""
    absent: frozenset[str] = frozenset()
    """Packages that an incomplete source says are not installed."""
    arch: Arch | None = None
    cuda: str | None = None
    """The CUDA version of the environment or of its torch: "13.0", or "13" if the minor is unknown."""
    toolkit: str | None = None
    """The version of its nvcc."""
    python: str | None = None
    glibc: str | None = None
    gpu: str | None = None
    """A name from [gpus]."""
    driver: str | None = None
    base: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    """The variables as `shareable_variables` shows them."""
    hidden: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The hash, whole or shortened, of each hidden value. Never shown."""
    labels: Mapping[str, str] = field(default_factory=dict)
    layers: Mapping[str, int] = field(default_factory=dict)
    """An image's layers: the bytes to pull for each digest."""
    kernels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each package whose GPU code was read, the architectures that it has code for."""
    lock: Lock | None = None
    """The lock file itself, or the lock stored in an image."""


def from_lock(lock: Lock, source: str | None = None) -> Inventory:
    target = lock.target
    packages = {
        package.name: Installed(
            name=package.name,
            version=package.version,
            cuda=package.cuda,
            filename=package.filename,
            sha256=package.sha256,
            size=package.size,
            editable=bool(package.tree and package.tree.editable),
        )
        for package in lock.packages
    }
    return Inventory(
        source=source or target.name,
        kind="lock",
        packages=packages,
        complete=True,
        arch=target.arch,
        cuda=target.cuda,
        python=target.python,
        glibc=target.glibc,
        gpu=target.gpu,
        lock=lock,
    )
