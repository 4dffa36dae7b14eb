"""How an image is laid out."""

from typing import Annotated, Self

from pydantic import model_validator

from builder.spec.fields import OneOrMore, RequirementText, Table, Variable, spelled

_PART = r"\.?[A-Za-z0-9_][A-Za-z0-9_.+-]*"
AbsolutePath = Annotated[
    str,
    spelled(rf"^(/{_PART})+$", "an absolute path such as /opt/venv, with no spaces and no slash at the end"),
]
RelativePath = Annotated[
    str,
    spelled(
        rf"^{_PART}(/{_PART})*$", "a relative path such as torch/lib, with no spaces and no slash at the end"
    ),
]
Link = Annotated[str, spelled(r"^(/[^/.][^/]*)+$", "an absolute path")]
LinkTarget = Annotated[str, spelled(r"^[^-]", "a path that does not start with '-'")]


class Cache(Table):
    variables: dict[Variable, str]
    """Environment variables, each with its folder under the cache mount. "." is the mount itself."""


class Layer(Table):
    name: Annotated[
        str, spelled(r"^[a-z][a-z0-9]*(-[a-z0-9]+)*$", "a name of lower-case words joined by '-'")
    ]
    packages: Annotated[tuple[str, ...], OneOrMore] = ()
    """Names or globs. The longest match wins. The one layer that lists none takes all the rest."""
    download_cache: bool = True
    """Whether to keep its wheels in the installer's cache too. Not worth the disk for a few huge ones."""


class Image(Table):
    venv: AbsolutePath = "/opt/venv"
    """The venv's path. It is part of some caches' keys, so it must not move."""
    cache_mount: AbsolutePath = "/root/.cache"
    """The one folder that every run-time cache lies under."""
    installer: RequirementText = "uv"
    """The installer inside the build. It is locked for every build platform, and not installed."""
    packages: tuple[str, ...] = ()
    """Debian packages that the wheels need at run time, on any base. Private runtimes need patchelf."""
    links: dict[Link, LinkTarget] = {}
    """Symbolic links to add, each with what it points to. {machine} stands for x86_64 or aarch64."""
    library_paths: tuple[RelativePath, ...] = ()
    """Folders under site-packages to put on the loader's path, besides the toolkit's."""
    env: dict[Variable, str] = {}
    """Further environment variables."""
    labels: dict[str, str] = {}
    """Further labels."""
    caches: dict[str, Cache] = {}
    layers: tuple[Layer, ...] = ()
    """From the one that changes least often to the one that changes most."""

    @model_validator(mode="after")
    def _layers_are_distinct(self) -> Self:
        names = [layer.name for layer in self.layers]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"there are two layers named {repeated[0]}")
        if sum(not layer.packages for layer in self.layers) > 1:
            raise ValueError("only one layer can take the rest; give the others `packages`")
        return self
