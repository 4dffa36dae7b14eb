"""What the checks that run containers know about a stack."""

from typing import Annotated

from pydantic import Field

from builder.spec.fields import Id, Name, Table, spelled

Module = Annotated[str, spelled(r"^[A-Za-z_]\w*(\.[A-Za-z_]\w*)*$", "a module's name such as torch.cuda")]


class Question(Table):
    """Something that only a library itself can say. It is asked if the library is installed."""

    module: Module
    answer: str
    """A Python expression, in which `module` is that module and `os` is imported."""


class Use(Table):
    """A part of the toolkit that kernels compiled at run time depend on."""

    header: str
    library: str | None = None
    """What follows -l."""
    call: str | None = None
    """A C++ expression that needs no GPU, and is true if the library works."""
    package: str
    """What to install if it is missing."""


class Jit(Table):
    uses: dict[Id, Use] = {}
    device_code: str = "*value += 1;"
    """The body of a kernel that takes `float *value`."""


class Program(Table):
    package: Name
    """It is run if this package is installed."""
    code: str
    """Python. The SM, such as 100, is its one argument."""
    fix: str = ""


class Smoke(Table):
    seconds: int = Field(default=300, gt=0)
    """How long one import or compilation may take. Under emulation it has four times as long."""
    needs_device: tuple[str, ...] = ()
    """An import that fails with one of these texts wants a GPU, and is skipped."""
    cuda_builds: dict[Name, Question] = {}
    """For a package, the CUDA version it was built for. None means a build for the CPU alone."""
    deep_imports: dict[Name, tuple[Module, ...]] = {}
    """For a package, slow modules that its top-level import leaves out."""
    caches: dict[str, Question] = {}
    """For a cache of [image.caches], the folder that is really used."""
    jit: Jit | None = None
    """The kernel that nvcc compiles, if one of the packages under [checks.jit] is installed."""
    kernels: dict[Id, Program] = {}
    """Each compiles a kernel with no GPU, and prints the path of what it cached as its last line."""
    launches: dict[Id, Program] = {}
    """Each uses a real GPU, under --gpus."""
