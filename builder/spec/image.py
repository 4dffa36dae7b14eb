"""How an image is laid out, and a project's own steps on top of the installed stack."""

import hashlib
from fnmatch import fnmatchcase
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from builder.spec.fields import Globs, Name, NameGlob, OneOrMore, RequirementText, Table, Variable, matching
from builder.spec.lock import Lock
from builder.spec.rules import Scope
from builder.spec.target import Target

_PART = r"\.?[A-Za-z0-9_][A-Za-z0-9_.+-]*"
AbsolutePath = Annotated[
    str,
    matching(rf"^(/{_PART})+$", "an absolute path such as /opt/venv, with no spaces and no slash at the end"),
]
RelativePath = Annotated[
    str,
    matching(
        rf"^{_PART}(/{_PART})*$", "a relative path such as torch/lib, with no spaces and no slash at the end"
    ),
]
Link = Annotated[str, matching(r"^(/[^/.][^/]*)+$", "an absolute path")]
LinkTarget = Annotated[str, matching(r"^[^-]", "a path that does not start with '-'")]
ProjectPath = Annotated[str, matching(r"^[^\x00-\x1f]+$", "a path in the project, such as files/motd")]
User = Annotated[
    str,
    matching(r"^\w[\w.-]*(:\w[\w.-]*)?$", "a user such as 1000, 1000:1000 or nobody"),
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
]
SecretName = Annotated[str, matching(r"^[A-Za-z_][A-Za-z0-9_.-]*$", "a secret's name, such as HF_TOKEN")]


class CopyStep(Table):
    from_: ProjectPath
    """A file or folder, relative to the project. A folder's content is copied."""
    to: Annotated[str, matching(r"^/[^\x00-\x1f]*$", "an absolute path")]
    """A file goes into it if it ends with a slash or is a folder."""
    mode: Annotated[str, matching(r"^[0-7]{3,4}$", 'an octal mode in quotes, such as "755"')] | None = None
    """For every copied file. By default 755 if it is executable, and otherwise 644."""
    owner: User | None = None
    """By default root."""


class PatchStep(Table):
    package: Name
    file: ProjectPath
    """A unified diff, relative to the project."""
    exclude: Globs = ()
    """Files in the diff to leave out, such as tests that the wheel does not hold."""


class Step(Table):
    name: str = ""
    """For messages, and for [remove] in a project that extends this one."""
    copy_: CopyStep | None = None
    run: Annotated[str, matching(r"^[^\x00]*[^\x00\s][^\x00]*$", "a script")] | None = None
    """A script for `sh -e`, or for the program in its #! line. It runs as root."""
    patch: PatchStep | None = None
    secrets: OneOrMore[SecretName] = ()
    """For `run`. Each is the file /run/secrets/NAME and the variable NAME, for this step alone."""
    when: Scope = Field(default_factory=Scope)
    """The targets that have this step. By default, all."""

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if sum(each is not None for each in (self.copy_, self.run, self.patch)) != 1:
            raise ValueError("a step takes exactly one of `copy`, `run` and `patch`")
        if self.secrets and not self.run:
            raise ValueError("only a `run` step takes secrets")
        return self


class RuntimeCache(Table):
    variables: dict[Variable, str]
    """Environment variables, each with its folder under the cache mount. "." is the mount itself."""
    used_by: OneOrMore[NameGlob] = ("*",)
    """Only an image that has one of these packages gets the variables."""
    keyed_by: OneOrMore[NameGlob] = ()
    """Packages whose files its kernels are compiled from. Each set of their wheels gets its own folder."""
    disposable: bool = True
    """Whether a UID that cannot write to it may get an empty one. Not so for downloaded models."""

    def is_used(self, lock: Lock) -> bool:
        return any(fnmatchcase(package.name, glob) for package in lock.packages for glob in self.used_by)

    def key(self, lock: Lock) -> str | None:
        """A checksum of the locked wheels that `keyed_by` names, or None if the lock has none of them."""
        wheels = [p.sha256 for p in lock.packages if any(fnmatchcase(p.name, g) for g in self.keyed_by)]
        return hashlib.sha256("".join(sorted(wheels)).encode()).hexdigest()[:12] if wheels else None


class Layer(Table):
    merged_by: ClassVar = "name"

    name: Annotated[
        str, matching(r"^[a-z][a-z0-9]*(-[a-z0-9]+)*$", "a name of lower-case words joined by '-'")
    ]
    packages: OneOrMore[str] = ()
    """Names or globs. The longest match wins. The one layer that lists none takes all the rest."""
    download_cache: bool = True
    """Whether to keep its wheels in the installer's cache too. Not worth the disk for a few huge ones."""
    before: str | None = None
    """An inherited layer that this one goes below. By default it goes on top."""


class Additions(Table):
    """What an image has besides its wheels."""

    packages: tuple[str, ...] = ()
    """Debian packages to install on any base. Private runtimes need patchelf."""
    links: dict[Link, LinkTarget] = {}
    """Symbolic links, each with what it points to. {machine} and {site-packages} are filled in."""
    env: dict[Variable, str] = {}
    """Further environment variables. In a feature's, {release} stands for the release number."""
    workdir: AbsolutePath | None = None
    """The folder that containers start in."""


class Image(Additions):
    venv: AbsolutePath = "/opt/venv"
    """The venv's path. It is part of some caches' keys, so it must not move."""
    cache_mount: AbsolutePath = "/root/.cache"
    """The one folder that every run-time cache lies under."""
    installer: RequirementText = "uv"
    """The installer inside the build. It is locked for every build platform, and not installed."""
    library_paths: tuple[RelativePath, ...] = ()
    """Folders under site-packages to put on the loader's path, besides the toolkit's."""
    labels: dict[str, str] = {}
    """Further labels."""
    caches: dict[str, RuntimeCache] = {}
    share_caches: bool = False
    """Whether Python makes each cache's folder at start-up, so that every UID can use what another wrote."""
    layers: tuple[Layer, ...] = ()
    """From the one that changes least often to the one that changes most."""
    steps: tuple[Step, ...] = ()
    """Files to copy, scripts to run and patches to apply, in this order, on top of the installed stack."""
    user: User | None = None
    """Who containers run as. By default root."""
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] | None = None
    """By default ["bash"], or nothing after an entrypoint."""

    def steps_for(self, target: Target) -> dict[int, Step]:
        """Returns the steps that apply to a target, by their position in `steps`."""
        return {number: step for number, step in enumerate(self.steps) if step.when.matches(target)}

    @model_validator(mode="after")
    def _layers_are_distinct(self) -> Self:
        names = [layer.name for layer in self.layers]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"there are two layers named {repeated[0]}")
        if sum(not layer.packages for layer in self.layers) > 1:
            raise ValueError("only one layer can take the rest; give the others `packages`")
        return self
