"""What the checks that run containers know about a stack."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, JsonValue

from builder.spec.fields import Arch, Globs, Id, Name, OneOrMore, Range, Table, Variable, matching, specifier
from builder.spec.rules import Scope

Module = Annotated[str, matching(r"^[A-Za-z_]\w*(\.[A-Za-z_]\w*)*$", "a module's name such as torch.cuda")]
Modules = Annotated[
    str,
    matching(r"^[A-Za-z_]\w*(\.[A-Za-z_]\w*)*(\.\*)?$", "a module's name, or a package's with .* after it"),
]


class ModuleQuery(Table):
    """A value to read from a library inside the image, if that library is installed."""

    module: Module
    answer: str
    """A Python expression, in which `module` is that module and `os` is imported."""


class ToolkitLibrary(Table):
    """A part of the toolkit that kernels compiled at run time depend on."""

    header: str
    library: str | None = None
    """What follows -l."""
    call: str | None = None
    """A C++ expression that needs no GPU, and is true if the library works."""
    package: str
    """What to install if it is missing."""


class Inspector(Table):
    """A tool that must be able to read a compiled kernel."""

    command: tuple[str, ...] = Field(min_length=1)
    """The object file's path is added to it."""
    fix: str


class Jit(Table):
    uses: dict[Id, ToolkitLibrary] = {}
    device_code: str = "*value += 1;"
    """The body of a kernel that takes `float *value`."""
    inspectors: tuple[Inspector, ...] = ()


class JitSources(Table):
    """Code that is compiled at run time. Every library and header that it names must be in the image."""

    packages: tuple[Name, ...]
    unused: Globs = ()
    """Globs under site-packages for their files that are never compiled on an NVIDIA GPU's host."""
    provided: Globs = ()
    """Globs of -lNAME and <HEADER> that the image need not have."""
    fixes: dict[str, str] = {}
    """For globs of -lNAME and <HEADER>, how to get them."""


class Program(Table):
    package: Name
    """It is run if this package is installed."""
    versions: Range | None = None
    """The versions of the package that have the entry points which it calls. All, if left out."""
    sm: OneOrMore[int] = ()
    """The GPUs that the library supports. All, if left out."""
    slow: bool = False
    """Whether `image` leaves it to `check` and `release`."""
    shares_process: bool = False
    """Whether a check may run it in one process with the package's other such programs, in written order."""
    code: str
    """Python. The SM, such as 100, is its one argument."""
    fix: str = ""

    def knows(self, version: str) -> bool:
        """Returns whether the program is for this version. One that is not PEP 440 is in no range."""
        return self.versions is None or specifier(self.versions).contains(version)

    def supports(self, sm: int) -> bool:
        return not self.sm or sm in self.sm


class ServerOptions(Table):
    """What is added to the server's command line and environment in one situation."""

    arguments: tuple[str, ...] = ()
    env: dict[Variable, str] = {}


class CpuOptions(ServerOptions):
    launcher: str | None = None
    """Python that starts the server in place of the command, whose words are its arguments."""
    leaves_out: str | None = None
    """What the launcher replaces, and so did not run. It is reported as skipped."""


class KnownFailure(Table):
    """A known reason why a healthy image cannot serve on the CPU."""

    arch: Arch
    error: str
    """Text in the server's output."""
    reason: str


class Serve(Table):
    package: Name
    """The server is started if this package is installed."""
    command: tuple[str, ...] = Field(min_length=1)
    """{python}, {model} and {port} are filled in."""
    env: dict[Variable, str] = {}
    cpu: CpuOptions = CpuOptions()
    """Added unless --gpus is given."""
    gpu: ServerOptions = ServerOptions()
    """Added if --gpus is given. The finding names these arguments."""
    dummy: ServerOptions = ServerOptions()
    """Added unless --model is given."""
    dummy_files: dict[Id, JsonValue] = {}
    """The dummy model's folder: each file, with its content to be written as JSON."""
    health: str = "/health"
    """The path that answers 200 once the server is ready."""
    path: str
    """Where the request is posted."""
    request: dict[str, JsonValue]
    """The request's JSON, for a real model."""
    dummy_request: dict[str, JsonValue]
    tokens: str
    """Where the answer lists the new tokens: a key, or keys and indexes with dots between them."""
    text: str | None = None
    """Where the answer has the new tokens as text."""
    obstacles: tuple[KnownFailure, ...] = ()


class Smoke(Table):
    seconds: int = Field(default=300, gt=0)
    """How long one import or compilation may take. Under emulation it has four times as long."""
    env: dict[Variable, str] = {}
    """Variables for every container of a check, such as those that forbid downloads."""
    tried: Scope = Scope()
    """The targets that are known to run with no GPU. In others, a failure there is only a warning."""
    needs_device: tuple[str, ...] = ()
    """An import that fails with one of these texts wants a GPU, and is skipped."""
    cuda_builds: dict[Name, ModuleQuery] = {}
    """For a package, the CUDA version it was built for. None means a build for the CPU alone."""
    deep_imports: dict[Name, tuple[Module, ...]] = {}
    """For a package, slow modules that its top-level import leaves out."""
    simulated_gpu: str = ""
    """Python that makes the stack see the GPU in $GPUBAKE_GPU and $GPUBAKE_SM, as `import simulated_gpu`."""
    simulated_gpu_extras: dict[Id, str] = {}
    """More Python for the end of that module, for libraries that do not ask torch for the GPU."""
    gpu_imports: dict[Name, tuple[Modules, ...]] = {}
    """For a package, modules to import on the simulated GPU. `image` leaves out those that end in .*"""
    caches: dict[str, ModuleQuery] = {}
    """For a cache of [image.caches], the folder that is really used."""
    jit: Jit | None = None
    """The kernel that nvcc compiles, if one of the packages under [checks.jit] is installed."""
    sources: JitSources | None = None
    kernels: dict[Id, Program] = {}
    """Each compiles a kernel with no GPU, and prints the path of what it cached as its last line."""
    baked: dict[Id, Program] = {}
    """Each compiles kernels that every model needs. A feature that `bakes` runs them in the build."""
    serve: Serve | None = None
    launches: dict[Id, Program] = {}
    """Each uses a real GPU, under --gpus."""

    def program_files(self, programs: Mapping[str, Program]) -> dict[str, str]:
        """The code of these programs and of the module that they may import, by file name."""
        files = {program_file(name): program.code for name, program in programs.items()}
        simulation = "\n".join([self.simulated_gpu, *self.simulated_gpu_extras.values()])
        return files | ({"simulated_gpu.py": simulation} if self.simulated_gpu else {})


def program_file(name: str) -> str:
    """Returns a program's file name. The prefix keeps it from hiding the library of the same name."""
    return f"run_{name}.py"


def simulation_env(gpu: str, sm: int) -> dict[str, str]:
    """The variables that tell `simulated_gpu` which GPU to be."""
    return {"GPUBAKE_GPU": gpu, "GPUBAKE_SM": str(sm)}
