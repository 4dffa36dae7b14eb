"""The options of `check`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from builder.errors import BadInput
from builder.findings import Finding
from builder.inventory.subject import ImageOrFolder
from builder.spec.checks import CHECKS
from builder.spec.select import Choice, known_names
from builder.spec.target import Target

if TYPE_CHECKING:
    from builder.checks.live.session import ProbeSession

MAX_MODEL_FILES = 2000

RecipeCheck = Callable[[ImageOrFolder, "ProbeSession | None"], list[Finding]]
"""Checks recipes, given the subject and a session, if a container can be run."""

Depth = Literal["static", "quick", "gate", "full"]
"""`static` runs no container. `quick` only imports the stack. `gate`, which `image` uses, leaves out the slow
kernels and imports, and is `quick` under emulation."""


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    target: Target | None = None
    """By default, the target is inferred from the subject's contents."""
    choice: Choice = field(default_factory=Choice)
    """Replaces parts of the target."""
    only: Collection[str] = ()
    depth: Depth = "full"
    driver: str | None = None
    gpus: bool = False
    model: Path | None = None
    recipes: RecipeCheck | None = None
    fresh: bool = False
    """Whether to ignore cached results."""
    tag: str | None = None
    """The tag that the image is about to get. It is checked in place of the image's current tags."""

    def check_ids(self) -> tuple[str, ...]:
        """Returns the checks to run, in report order. --gpus, --model and --recipe each add a check."""
        if not self.only:
            return CHECKS
        given = {"driver": self.gpus, "serve": self.model, "recipe": self.recipes}
        named = known_names("check", self.only, CHECKS)
        return tuple(name for name in CHECKS if name in named or given.get(name))


def model_files(folder: Path) -> dict[str, Path]:
    """Returns each file's real path, by its name in the folder. Files in a Hugging Face cache are links."""
    if not folder.is_dir():
        raise BadInput(f"--model {folder} is no folder", ways_out=["download the model, and name its folder"])
    found: dict[str, Path] = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if path.is_dir() or any(part.startswith(".") for part in name.parts):
            continue
        if not path.is_file():
            raise BadInput(f"--model {folder}: {name} leads to no file")
        found[name.as_posix()] = path.resolve()
        if len(found) > MAX_MODEL_FILES:
            raise BadInput(f"--model {folder} holds more than the limit of {MAX_MODEL_FILES:,} files")
    if not found:
        raise BadInput(f"--model {folder} holds no file")
    return found
