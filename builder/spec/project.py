"""A project folder: where constraints are read from, and where output goes."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from builder.errors import BadInput
from builder.spec.load import load_spec, packaged_constraints, stacks_in, toml_files
from builder.spec.model import Spec


@dataclass(frozen=True)
class Project:
    root: Path
    stack: str | None = None
    """The stack that --stack names."""

    def __post_init__(self) -> None:
        if not self.root.is_dir():
            raise BadInput(f"{self.root} is not a folder")

    @classmethod
    def find(cls, start: Path, stack: str | None = None) -> "Project":
        """Returns the nearest project at or above `start`. If there is none, `start` is the project."""
        here = cls(start, stack)
        if toml_files(start / "constraints"):
            return here
        root = next((each for each in start.resolve().parents if toml_files(each / "constraints")), None)
        if root is None:
            return here
        # Anyone can leave constraints in /tmp, and they name indexes to trust and steps to run.
        if (root / "constraints").lstat().st_uid not in (0, os.geteuid(), start.stat().st_uid):
            raise BadInput(
                f"the project in {root} belongs to another user",
                ways_out=[f"pass -C {root} if you trust it", "start your own here with `gpubake init`"],
            )
        return cls(root if start.is_absolute() else Path(os.path.relpath(root)), stack)

    @cached_property
    def packaged(self) -> bool:
        """Whether the folder has no constraints of its own. All output then goes under build/."""
        return not (self.root / "constraints").is_dir()

    @property
    def constraints(self) -> Path:
        return packaged_constraints() if self.packaged else self.root / "constraints"

    @property
    def build(self) -> Path:
        """Output that is never committed."""
        return self.root / "build"

    @property
    def generated(self) -> Path:
        """Where locks/ and the other generated constraints are written."""
        return self.build if self.packaged else self.constraints

    @property
    def dockerfiles(self) -> Path:
        return (self.build if self.packaged else self.root) / "dockerfiles"

    @property
    def outputs(self) -> tuple[Path, ...]:
        """The folders that gpubake writes to. No source tree includes them."""
        return (self.build,) if self.packaged else (self.build, self.constraints, self.dockerfiles)

    @cached_property
    def spec(self) -> Spec:
        return load_spec(self.constraints, self.stack)

    def each_stack(self) -> list["Project"]:
        """Returns the project once for each stack that --all covers."""
        names = [] if self.stack else stacks_in(self.constraints)
        return [Project(self.root, name) for name in names] or [self]
