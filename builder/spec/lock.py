"""The lock: every file that a target installs, by hash. Its bytes are the same on every machine."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal

from builder.files import read_text
from builder.spec.document import parse_document
from builder.spec.fields import Arch, Id, Name, Requirements, Sha256, Table, Variable, VersionText, matching
from builder.spec.rules import SourceBuild
from builder.spec.target import Target

FORMAT = 3
"""Format 2 adds `tree`, and 3 `url` and `built-with`. A lock that has none of them is written in format 1."""

STRAY = "stray-files"
"""The `rule` of a clash on files that nothing imports, which needs no rule."""
FOLDER = "-folder"
"""How the `filename` of a package in a local folder ends."""

FileName = Annotated[str, matching(r"^[A-Za-z0-9][A-Za-z0-9._+!-]*$", "a file's name, without a folder")]


class LockedFile(Table):
    name: Name
    version: VersionText
    index: Id
    """An index's name, "supplied" for a --wheel or --source, "git" or "direct-url"."""
    filename: FileName
    sha256: Sha256
    """Of the file, or of the archive of a source tree. For a commit, of its URL and hash.

    For a folder, of what its files declare, so that an edit to the code leaves the lock fresh.
    """
    size: int
    url: str | None = None
    """The URL or path that a requirement gives for it. A path starts at the project."""

    @property
    def is_folder(self) -> bool:
        return bool(self.url) and self.size == 0 and self.filename.endswith(FOLDER)


Commit = Annotated[str, matching(r"^[0-9a-f]{40}([0-9a-f]{24})?$", "a whole commit hash, in lower case")]


class LockedTree(Table):
    """Where a source came from, and what its build takes besides wheels."""

    commit: Commit | None = None
    """Only if the files are exactly this commit's."""
    changed_from: Commit | None = None
    """The commit of a checkout that had changes."""
    url: str | None = None
    """The repository, without credentials."""
    subdirectory: str = ""
    """The package's folder in the tree."""
    editable: bool = False
    rust: bool = False
    """Whether it is built with cargo."""
    debian_packages: tuple[str, ...] = ()
    image_env: dict[Variable, str] = {}

    def revision(self, sha256: str) -> str:
        """Returns the commit or, for files that are no commit's, the hash of their archive."""
        return self.commit or f"sha256:{sha256}"

    def describe(self, sha256: str) -> str:
        if self.commit:
            return f"commit {self.commit[:12]}" + (f" of {self.url}" if self.url else "")
        changed = f", which is commit {self.changed_from[:12]} with changes" if self.changed_from else ""
        return f"the tree sha256:{sha256[:12]}{changed}"


class LockedSource(SourceBuild):
    requires: tuple[str, ...] = ()
    asked: bool = False
    """Whether `requires` and the version are the build back end's answer."""
    asked_requires: Requirements = ()
    """The build requirements that the back end added."""
    built_with: tuple[str, ...] | None = None
    """All that the build sees, as NAME==VERSION. Without this key, it sees every locked wheel."""


class LockedPackage(LockedFile):
    cuda: int | None = None
    """The CUDA major that it needs, if any."""
    why: tuple[str, ...] = ()
    """Who asks for it and for what, as "asker: requirement"."""
    rules: tuple[Id, ...] = ()
    """The rules that constrained or changed it."""
    source: LockedSource | None = None
    """How to build it, if it is no wheel."""
    tree: LockedTree | None = None
    """For a folder or a commit, and for an sdist whose build takes more than wheels."""

    @property
    def repository(self) -> tuple[str, str] | None:
        """The URL and the commit of a package that is built from git."""
        tree, source = self.tree, self.source
        if source and source.git and source.commit:
            return source.git, source.commit
        return (tree.url, tree.commit) if tree and tree.url and tree.commit else None


def asker_of(reason: str) -> str:
    """Returns who asks in a `why` entry: a package's name without extras, or the first word of a root's."""
    return reason.partition(":")[0].partition("[")[0].partition(" ")[0]


class LockedInstaller(LockedFile):
    arch: Arch
    """The build platform that it runs on."""


class LockedRuntime(Table):
    """Another CUDA major's library, copied into one package under a name of its own."""

    package: Name
    library: FileName
    """The soname that the package's ELF files ask for."""
    member: str
    """That library's path inside the donor wheel."""
    rule: Id
    donor: LockedFile


class LockedClash(Table):
    """Paths that several packages own with different bytes."""

    winner: Name
    losers: tuple[Name, ...]
    paths: tuple[str, ...]
    rule: Id | None = None


class Lock(Table):
    format: Literal[1, 2, 3] = 1
    inputs: Sha256
    """A checksum of everything in constraints/ and on the command line that shaped the lock."""
    own_inputs: Sha256 | None = None
    """In a project that extends another, a checksum of those inputs that do not come with gpubake."""
    inherited: tuple[str, ...] = ()
    """Each inherited input, as "CHECKSUM NAME"."""
    target: Target
    packages: tuple[LockedPackage, ...]
    """What the image installs."""
    build_packages: tuple[LockedPackage, ...] = ()
    """What source builds need besides. They are not installed."""
    installers: tuple[LockedInstaller, ...] = ()
    private_runtimes: tuple[LockedRuntime, ...] = ()
    clashes: tuple[LockedClash, ...] = ()

    def package(self, name: str) -> LockedPackage | None:
        return next((package for package in self.packages if package.name == name), None)

    def changes_to(self, new: "Lock") -> list[str]:
        """Returns a line for each package whose version differs."""
        before, after = ({p.name: p.version for p in each.packages} for each in (self, new))
        moved = (name for name in sorted({*before, *after}) if before.get(name) != after.get(name))
        return [f"{name} {before.get(name, '(none)')} -> {after.get(name, '(none)')}" for name in moved]

    def built_with(self, package: LockedPackage) -> list[LockedPackage]:
        """Returns the wheels that a source build sees."""
        wheels = {f"{p.name}=={p.version}": p for p in (*self.build_packages, *self.packages) if not p.source}
        listed = package.source.built_with if package.source else ()
        return [each for pin, each in wheels.items() if listed is None or pin in listed]

    @property
    def files(self) -> list[LockedFile]:
        """Everything that a build downloads."""
        donors = [runtime.donor for runtime in self.private_runtimes]
        return [*self.packages, *self.build_packages, *self.installers, *donors]

    @property
    def text(self) -> str:
        """The lock's file."""
        data = {"format": self.format} | self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        return "# Written by `gpubake lock`. Edit constraints/, not this file.\n" + _table("", data)

    @property
    def checksum(self) -> str:
        return "sha256:" + hashlib.sha256(self.text.encode()).hexdigest()


def _table(path: str, data: dict[str, Any]) -> str:
    values, tables = "", ""
    for key, value in data.items():
        if isinstance(value, dict):
            tables += f"\n[{path}{key}]\n" + _table(f"{path}{key}.", value)
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            tables += "".join(f"\n[[{path}{key}]]\n" + _table(f"{path}{key}.", each) for each in value)
        elif isinstance(value, list):
            items = [_value(each) for each in value]
            body = "\n" + "".join(f"    {item},\n" for item in items) if len(items) > 1 else "".join(items)
            values += f"{key} = [{body}]\n"
        else:
            values += f"{key} = {_value(value)}\n"
    return values + tables


def _value(value: str | int) -> str:
    """TOML writes these as JSON does, except that it wants DEL escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def parse_lock(text: str, file: str) -> Lock:
    return parse_document(Lock, text, file, FORMAT)


def read_lock(path: Path) -> Lock:
    return parse_lock(read_text(path), str(path))
