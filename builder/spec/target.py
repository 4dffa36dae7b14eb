"""A target, which decides the wheels that fit, and the GPUs, CUDA versions and bases it is chosen from."""

import platform
import re
from typing import Annotated

from packaging.version import Version

from builder.errors import BadInput
from builder.spec.fields import (
    MACHINES,
    Arch,
    Id,
    Minor,
    OneOrMore,
    Requirements,
    Table,
    VersionText,
    matching,
)

DriverBranch = Annotated[str, matching(r"^[1-9][0-9]{2,3}$", "a driver branch such as 580")]


class Gpu(Table):
    sm: int
    """Compute capability without the dot: 100 for 10.0."""
    arch: OneOrMore[Arch]
    """The CPU architectures it is sold with."""
    first_cuda: Minor
    """The oldest CUDA that supports it."""
    brand: Id | None = None
    """As NVIDIA's container toolkit names it: nvidia for a data-centre GPU, or geforce."""
    default_for: Arch | None = None
    """The architecture whose targets take this GPU when none is named."""

    def runs(self, cuda: str) -> bool:
        """Returns whether this CUDA supports the GPU. A bare major stands for its newest minor."""
        return Version(cuda if "." in cuda else f"{cuda}.99") >= Version(self.first_cuda)

    def fits(self, arch: str | None, cuda: str) -> bool:
        return arch in self.arch and self.runs(cuda)


class Cuda(Table):
    driver: int
    """The oldest driver branch that runs this CUDA."""
    toolkit: Requirements = ()
    """Wheels that supply the compiler when the base has none."""
    toolkit_root: str | None = None
    """Where those wheels put the toolkit, relative to site-packages."""


class Base(Table):
    reference: str
    """The image's tag. Builds use its digest."""
    glibc: Minor
    python: Minor
    packages: tuple[str, ...] = ()
    """Debian packages to install on it."""
    rust: tuple[str, ...] = ("cargo",)
    """Its Debian packages with cargo and rustc, for source trees that need them."""
    cuda: Minor | None = None
    """The version of the CUDA toolkit that it brings, if any."""
    bootstrap: Id | None = None
    """The Debian suite to make a stand-in from when no registry answers."""


class Target(Table):
    stack: Id
    release: VersionText
    arch: Arch
    cuda: Minor
    python: Minor
    glibc: Minor
    base_toolkit: bool = False
    """Whether the CUDA toolkit comes from the base, and not from wheels."""
    gpu: Id | None = None
    features: tuple[Id, ...] = ()
    without_rules: tuple[Id, ...] = ()
    variant: tuple[Id, ...] = ()
    """The suffixes that set this target's lock, Dockerfile and tag apart from the plain ones."""

    @property
    def cuda_major(self) -> int:
        return int(self.cuda.partition(".")[0])

    @property
    def cuda_tag(self) -> str:
        return "cu" + self.cuda.replace(".", "")

    @property
    def machine(self) -> str:
        return MACHINES[self.arch]

    @property
    def platform(self) -> str:
        return f"linux/{self.arch}"

    @property
    def suffix(self) -> str:
        return "".join(f"-{part}" for part in self.variant)

    @property
    def family(self) -> str:
        """The name that all architectures of one Dockerfile and tag share: v0.5.22-cu130-gb200."""
        return f"v{self.release.replace('+', '-').replace('!', '-')}-{self.cuda_tag}{self.suffix}"

    @property
    def name(self) -> str:
        return f"{self.family}-{self.arch}"

    def as_locked(self) -> "Target":
        """Returns the target without a GPU that changes nothing, so that all such GPUs share one lock."""
        if self.gpu in self.variant:
            return self
        lifted = tuple(rule for rule in self.without_rules if f"no-{rule}" in self.variant)
        return self.model_copy(update={"gpu": None, "without_rules": lifted})

    def __str__(self) -> str:
        parts = [f"{self.stack} {self.release}", self.arch, f"CUDA {self.cuda}", self.gpu, *self.features]
        return " / ".join(filter(None, parts))


def parse_arch(text: str) -> Arch:
    spelling = re.sub(r"^linux/|/v\d$", "", text.strip().lower()).replace("x86-64", "x86_64")
    for arch, machine in MACHINES.items():
        if spelling in (arch, machine):
            return arch
    raise BadInput(f"unknown architecture {text!r}", ways_out=["use amd64 or arm64"])


def host_arch() -> Arch:
    return parse_arch(platform.machine())
