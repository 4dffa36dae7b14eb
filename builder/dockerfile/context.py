"""A build context: the Dockerfile, and the files beside it that its steps mount."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from builder.dockerfile.model import Bind, Dockerfile, Run, Stage
from builder.dockerfile.project_files import ProjectFile
from builder.dockerfile.shell import Var, parts
from builder.files import write_atomic
from builder.layers.recipe import Recipe
from builder.spec.fields import Arch
from builder.spec.lock import LockedFile, LockedPackage

WORK = "/build"
"""The working folder of the steps, where they mount their files."""

STACK = "stack"
"""The stage below a project's own steps."""
STEPS = "steps"
"""The stage of a project's own steps, and the context's folder for their plans."""

IsLocal = Callable[[LockedFile], bool]


@dataclass
class Context:
    texts: dict[str, str] = field(default_factory=dict)
    """Generated files, by their path in the context."""
    files: dict[str, LockedFile] = field(default_factory=dict)
    """Wheels and sdists that no index serves to the build, by the path that they must be copied to."""
    copies: dict[str, ProjectFile] = field(default_factory=dict)
    """The files that steps copy, by their path in the context. They never go into a rendered folder."""
    projects: dict[str, Path] = field(default_factory=dict)
    """The project folders of `copies`, by the name of the build context that can stand in for them."""
    originals: dict[str, Path] = field(default_factory=dict)
    """The file or folder of each copy step, by the path at which an older gpubake kept a copy."""
    recipes: dict[str, Recipe] = field(default_factory=dict)
    """For the writer, what each stage of layer.py puts into its layer. It holds for a context of one lock."""
    dockerfile: Dockerfile = field(init=False)
    """The instructions that texts["Dockerfile"] was written from."""

    def text(self, arch: Arch, name: str, content: str) -> Bind:
        """Adds one architecture's copy of a file. A step that mounts it is rebuilt only if it changes."""
        self.texts[f"{arch}/{name}"] = content
        return Bind((Var("TARGETARCH"), f"/{name}"), name)

    def tool(self, source: str, name: str, package: str = "builder.dockerfile") -> Bind:
        """Adds one of gpubake's own scripts, which is the same for every architecture."""
        self.texts[name] = files(package).joinpath(source).read_text(encoding="utf-8")
        return Bind(name, name)

    def file(self, arch: Arch, file: LockedFile) -> Bind:
        name = f"files/{file.filename}"
        self.files[f"{arch}/{name}"] = file
        return Bind((Var("TARGETARCH"), f"/{name}"), name)

    def mounted_by(self, stage: Stage, arch: Arch) -> list[str | None]:
        """Returns the generated files that a stage mounts."""
        mounts = (mount for run in stage.instructions if isinstance(run, Run) for mount in run.mounts)
        binds = (mount for mount in mounts if isinstance(mount, Bind))
        paths = ("".join(arch if isinstance(each, Var) else each for each in parts(m.source)) for m in binds)
        return [self.texts.get(path) for path in paths]

    def write(self, folder: Path) -> None:
        """Writes all but `files` into an empty folder, for one build."""
        for name, text in self.texts.items():
            write_atomic(folder / name, text)
        for name, file in self.copies.items():
            file.copy_to(folder / name)

    @property
    def copies_files(self) -> bool:
        """Whether `render` puts `files` beside the Dockerfile, as it does where one is a source or a path."""
        return any(
            file.url or (isinstance(file, LockedPackage) and file.source) for file in self.files.values()
        )

    @property
    def checksum(self) -> str:
        contents = self.texts | {path: file.sha256 for path, file in self.files.items()}
        contents |= {path: file.fingerprint for path, file in self.copies.items()}
        return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def requirements(files: Iterable[LockedFile], *, by_url: bool = False) -> str:
    """Returns a hashed requirements file. Files of one version, for several platforms, share a line."""
    hashes: dict[str, list[str]] = {}
    for file in files:
        wanted = f" @ {file.url.partition('#')[0]}" if by_url and file.url else f"=={file.version}"
        hashes.setdefault(file.name + wanted, []).append(f"--hash=sha256:{file.sha256}")
    return "".join(f"{pin} {' '.join(sorted(set(each)))}\n" for pin, each in sorted(hashes.items()))
