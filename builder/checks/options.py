"""What `check` can be asked."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from builder.findings import Finding
from builder.inventory.subject import ImageOrFolder
from builder.spec.checks import CHECKS
from builder.spec.select import Choice, known_names
from builder.spec.target import Target

if TYPE_CHECKING:
    from builder.checks.live.session import ProbeSession

RecipeCheck = Callable[[ImageOrFolder, "ProbeSession | None"], list[Finding]]
"""Checks recipes, given the subject and a session, if a container can be run."""

Depth = Literal["static", "quick", "gate", "full"]
"""`static` runs no container. `quick` only imports the stack. `gate`, which `image` uses, leaves out the slow
kernels and imports, and is `quick` under emulation."""


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    target: Target | None = None
    """By default, it is inferred from the contents."""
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
    """The name that the image is about to get, to be checked in place of those that it has."""

    def check_ids(self) -> tuple[str, ...]:
        """Returns the checks to run, in report order. --gpus, --model and --recipe each add theirs."""
        if not self.only:
            return CHECKS
        given = {"driver": self.gpus, "serve": self.model, "recipe": self.recipes}
        named = known_names("check", self.only, CHECKS)
        return tuple(name for name in CHECKS if name in named or given.get(name))
