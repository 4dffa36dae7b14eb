"""What is needed to read customers' environments and recipes."""

from typing import Annotated, Literal

from builder.spec.fields import Arch, Globs, Id, Minor, Name, OneOrMore, Requirements, Table, matching
from builder.spec.image import AbsolutePath, RelativePath

References = OneOrMore[
    Annotated[str, matching(r"^[\w.]+:[^\W\d]\w*(\.[^\W\d]\w*)*$", "a name, as MODULE:NAME")]
]


class PublishedBuild(Table):
    """What the main index's wheels were built for, where neither their name nor their version says."""

    packages: Requirements
    cuda: int | Literal["none"]
    """The CUDA major, or "none" for a build without CUDA."""
    arch: Arch | None = None


class Backend(Table):
    """A module that the server imports only when a recipe selects it."""

    when: dict[str, str]
    """Globs of flags or dotted YAML keys, each with a glob of its value in lower case. All must fit."""
    unless: dict[str, str] = {}
    """Settings of the same form, any of which rules it out."""
    module: str
    optional: str = ""
    """Why the recipe can work without it, which makes its absence a warning."""


class RecipeSources(Table):
    """How recipes start the stack, and where its own wheel declares what they can set."""

    flags: Globs = ()
    """Has no effect: `parser` says where the flags are declared."""
    variables: Globs = ()
    """The files that name environment variables."""
    declarations: Globs = ()
    """The modules that declare variables with their defaults, and that rename old ones."""
    refused_variables: References = ()
    """Tables of the variables that stop the server, each with its advice."""
    prefixes: Globs = ()
    """How the stack's own environment variables start."""
    renamed_prefixes: dict[str, str] = {}
    """Old prefixes that the stack rewrites."""
    commands: Globs = ()
    """Commands whose flags are server flags."""
    sections: Globs = ()
    """YAML keys under which a recipe lists server flags as keys, as dotted paths in which `*` is any key."""
    engines: dict[str, str] = {}
    """YAML keys that choose a server, as dotted paths, each with a glob of this stack's values."""
    foreign_flags: Globs = ()
    """Flags that a launcher takes for itself."""
    versions: dict[str, Name] = {}
    """YAML keys that give a package's version, as dotted paths."""
    companions: dict[Name, str] = {}
    """Packages that import from the stack, each with the module of its own that is run beside it."""
    rule_flags: dict[Id, str] = {}
    """Rules for some releases, each with a flag that shows a build of any version to be one of them."""
    images: Globs = ()
    """Globs of the names of the stack's images. Bare flags given to one are server flags."""
    sweeps: Globs = ()
    """Globs of YAML keys under which a list holds alternatives, and not one flag's values."""
    script_keys: Globs = ()
    """YAML keys that name a script which the launcher runs in the container."""
    config_flag: str | None = None
    """The server's flag that names a YAML file of more flags."""
    parser: References = ()
    """The function that adds the server's flags to an argparse parser. Of several, the first that exists."""
    parser_class: References = ()
    """The server's own subclass of ArgumentParser. Of several, the first that exists."""
    parser_hooks: Globs = ()
    """Globs of the calls that are given the parser and declare no flag."""
    resolvers: Globs = ()
    """The files that work out a value for a flag that is left at None."""
    underscores: bool = False
    """Whether the parser reads the underscores of a flag's name as dashes."""
    dotted_keys: bool = False
    """Whether --flag.key VALUE sets one key of a flag that takes JSON."""
    joined_flags: dict[str, str] = {}
    """Short flags that the parser expands itself, as in -O3, each with the flag that it stands for."""
    image_paths: tuple[AbsolutePath, ...] = ()
    """Folders whose files come from the image. Any other path may be a mount."""
    host_paths: tuple[AbsolutePath, ...] = ()
    """Folders that the host or the container runtime fills."""
    host_programs: Globs = ()
    """Globs of programs that the GPU host mounts, or that only a host runs."""
    debian_programs: dict[str, Globs] = {}
    """Debian packages, each with its programs."""
    wheel_programs: dict[Name, Globs] = {}
    """Python packages, each with its programs."""
    modules: dict[str, Name] = {}
    """Modules, each with the Python package that holds it."""
    backends: tuple[Backend, ...] = ()


class Support(Table):
    runtime: Name = "nvidia-cuda-runtime"
    """The CUDA runtime's package, without a CUDA suffix. Its version is its CUDA version."""
    runtime_folders: dict[int, RelativePath] = {}
    """For each CUDA major, where that package puts libcudart under site-packages."""
    compiler: Name = "nvidia-cuda-nvcc"
    """The package that holds nvcc, without a CUDA suffix."""
    libraries: Globs = ("nvidia-*",)
    """Packages that do nothing until another one loads them."""
    any_cuda: Globs = ()
    """Packages that are harmless beside another CUDA major, whatever their name says."""
    shared_files: OneOrMore[Name] = ()
    """Packages, without a CUDA suffix, whose builds for different majors own the same paths."""
    untagged: OneOrMore[Name] = ()
    """Packages whose builds for other CUDA majors may show no local tag once installed."""
    newer_is_safe: Globs = ()
    """Packages for which a later version than the required one is only a warning."""
    advisory: tuple[Id, ...] = ()
    """Rules that shape gpubake's images, and that other environments can break unharmed."""
    refused_by: dict[Id, Name] = {}
    """Rules that it is an error to break only beside this package. Without it, that is a warning."""
    pythons: tuple[Minor, ...] = ()
    """The Pythons to consider when a list does not state one, the likeliest first."""
    builds: tuple[PublishedBuild, ...] = ()
    reported_as: dict[Name, Name] = {}
    """Names that reports and conda use for a package."""
    mentioned: tuple[Name, ...] = ()
    """Packages whose versions are taken from sentences, besides those of components and rules."""
    modules: dict[str, Name] = {}
    """Top-level modules, each with its package, where neither the name nor the shipped wheel facts tell."""
    images: dict[str, Name] = {}
    """Image repositories, each with the package whose version its tags are."""
    gpu_names: dict[int, Globs] = {}
    """For each SM, globs of GPUs that are not under [gpus], in lower case with no spaces."""
    recipe: RecipeSources = RecipeSources()
