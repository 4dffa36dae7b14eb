"""What a target is chosen from: GPUs, CUDA versions and bases."""

from typing import Annotated

from packaging.version import Version

from builder.spec.fields import Arch, Id, Minor, OneOrMore, Requirements, Table, matching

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
