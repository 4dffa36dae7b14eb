"""What the static checks know about a stack."""

import datetime
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from builder.spec.fields import Globs, Id, Name, OneOrMore, Table
from builder.spec.rules import Scope

CheckId = Literal[
    "cudart",
    "linkage",
    "symbols",
    "files",
    "rules",
    "lock",
    "imports",
    "jit",
    "gpu-arch",
    "caches",
    "user",
    "driver",
    "offline",
    "serve",
    "recipe",
]
CHECKS: tuple[str, ...] = get_args(CheckId)

Names = OneOrMore[Name]


class FileGroup(Table):
    files: Globs
    """Globs under site-packages. Here * also matches a slash."""
    reason: str = Field(min_length=1)


class SymbolFamily(Table):
    prefixes: Globs
    """How its symbols start."""
    library: str
    """The soname that stands for it in a process."""


class JitTools(Table):
    needed_by: Names = ()
    """Packages that compile kernels at run time."""
    programs: dict[str, str] = {}
    """What must be on PATH or in the toolkit's bin, each with how to get it."""
    toolkit_files: dict[str, str] = {}
    """Globs under the toolkit's root, each with how to get such a file."""


class DefaultPath(Table):
    sm: OneOrMore[int]
    """The compute capabilities that it applies to."""
    uses: str
    """The default code path on those GPUs, which downloads its kernels."""
    instead: str = ""
    """How to do without it."""


class KernelDownload(Table):
    merged_by: ClassVar = "package"

    package: Name
    """A package that fetches kernels at first use."""
    unless: Names
    """Packages that together make the download unnecessary."""
    feature: Id | None = None
    """The feature that installs them."""
    default_paths: tuple[DefaultPath, ...] = ()
    """Where a server that is given no options needs such a download."""


class Skip(Table):
    """Says why a check cannot run, so that a release goes on. Every key that is given must hold."""

    check: CheckId | Literal["audit"]
    reason: str = Field(min_length=1)
    package: Name | None = None
    """One of the finding's packages."""
    files: Globs = ()
    """Globs that between them cover all of the finding's files."""
    message: str | None = None
    """Text that the finding's message contains."""
    when: Scope = Scope()


class Waiver(Skip):
    """Turns a finding into a note. Every key that is given must hold."""

    expires: datetime.date
    """The last day on which it holds."""

    @model_validator(mode="after")
    def _is_narrow(self) -> Self:
        if not (self.package or self.files or self.message):
            raise ValueError("a waiver needs one of: package, files, message")
        return self


class Checks(Table):
    driver_libraries: Globs = ("libcuda.so*", "libnvidia-*")
    """Libraries that the GPU host mounts, and that an image therefore lacks."""
    driver_mounts: Globs = ()
    """Folders where some hosts mount them."""
    preloads: Globs = ()
    """Files under site-packages that are loaded before any other extension, in order."""
    optional: tuple[FileGroup, ...] = ()
    """Plugins and tools that may lack their libraries."""
    gpu_specific: tuple[FileGroup, ...] = ()
    """Kernel libraries that need not have code for every GPU."""
    symbol_families: tuple[SymbolFamily, ...] = ()
    """Symbols without a version, whose library can be told from their names."""
    apt: dict[str, str] = {}
    """For globs of sonames, the Debian package that has them."""
    wheels: dict[str, str] = {}
    """For globs of sonames, the wheel that has them."""
    inert: Globs = ()
    """Globs under site-packages for files that nothing runs or imports."""
    build_caches: dict[str, Globs] = {}
    """For each tool, globs of what it leaves behind."""
    programs: dict[str, str] = {}
    """Programs that launch scripts take for granted, each with its Debian package."""
    jit: JitTools = JitTools()
    downloads: tuple[KernelDownload, ...] = ()
    skips: tuple[Skip, ...] = ()
    waivers: tuple[Waiver, ...] = ()

    def wheel_with(self, library: str) -> str | None:
        return _listed(library, self.wheels)

    def deb_with(self, library: str) -> str | None:
        return _listed(library, self.apt)


def _listed(library: str, table: Mapping[str, str]) -> str | None:
    return next((package for glob, package in table.items() if fnmatchcase(library, glob)), None)
