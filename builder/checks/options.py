"""What `check` is asked: its options, and the target that they and the subject's contents come to."""

import posixpath
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from builder.binary.cuda import cuda_major, is_renamed
from builder.errors import BadInput
from builder.findings import Finding
from builder.inventory.builds import environment_cuda
from builder.inventory.subject import ImageOrFolder
from builder.spec import select
from builder.spec.checks import CHECKS
from builder.spec.embedded import LABEL_FEATURES
from builder.spec.environment import parsed
from builder.spec.model import Spec
from builder.spec.select import Choice, known_names
from builder.spec.target import Target, host_arch, parse_arch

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


def parse_driver(text: str) -> str:
    """Returns the driver's version or branch, such as 570.86.15, or 570 for R570."""
    if match := re.fullmatch(r"[rR]?([0-9]{3,4}(\.[0-9]{1,4}){0,2})", text.strip()):
        return match[1]
    raise BadInput(f"{text!r} is not a driver version such as 580 or 580.65.06")


def infer_target(
    subject: ImageOrFolder, spec: Spec, options: CheckOptions, driver: str | None
) -> tuple[Target, str]:
    """Returns the target, and a description of its known parts. The other parts have the stack's defaults.

    Each part is from `options.choice`, else `options.target`, the embedded lock, or the contents.
    """
    inventory, choice = subject.inventory, options.choice
    known = options.target or (inventory.lock.target if inventory.lock else None)
    stack = inventory.packages.get(spec.stack.name)
    release = parsed(choice.release or (known.release if known else stack.version if stack else ""))
    if choice.release and not release:
        raise BadInput(f"the release {choice.release!r} is not a version such as 1.2.3")
    cuda = known.cuda if known else _cuda_of(subject, spec)
    if choice.cuda:
        cuda = select.parse_cuda(spec, choice.cuda, cuda)
    arch = parse_arch(choice.arch) if choice.arch else known.arch if known else inventory.arch
    base = (select.select_base(spec, choice) if choice.base else None) or spec.bases[spec.stack.base]
    claimed = tuple(filter(None, subject.labels.get(LABEL_FEATURES, "").split(",")))
    features = spec.with_included(known_names("feature", choice.features, list(spec.features)))
    lifted = known_names("rule", choice.without_rules, [rule.id for rule in spec.rules])
    gpu = select.named_gpu(spec, choice) if choice.gpu else known.gpu if known else None
    target = Target(
        stack=spec.stack.name,
        release=str(release or spec.stack.release),
        arch=arch or host_arch(),
        cuda=select.with_minor(spec, cuda or spec.stack.cuda),
        python=select.parse_python(choice.python) if choice.python else inventory.python or base.python,
        glibc=inventory.glibc or base.glibc,
        base_toolkit=known.base_toolkit if known else False,
        gpu=gpu if gpu in spec.gpus else None,
        features=(*features, *(known.features if known else (f for f in claimed if f in spec.features))),
        without_rules=(*lifted, *(known.without_rules if known else ())),
        variant=known.variant if known else (),
    )
    parts = [
        release and f"{spec.stack.name} {release}",
        arch,
        f"CUDA {cuda}" if cuda else "no CUDA found",
        inventory.python and f"Python {inventory.python}",
        target.gpu,
        driver and f"driver {driver.partition('.')[0]}",
        *target.features,
    ]
    return target, " / ".join(str(part) for part in parts if part)


def _cuda_of(subject: ImageOrFolder, spec: Spec) -> str | None:
    if cuda := environment_cuda(subject.inventory, spec) or subject.inventory.toolkit:
        return cuda
    if declared := re.match(r"[0-9]+\.[0-9]+", subject.env.get("CUDA_VERSION", "")):
        return declared[0]
    names = (name for name in map(posixpath.basename, subject.tree.binaries) if name.startswith("libcudart"))
    majors = [major for name in names if not is_renamed(name) and (major := cuda_major(name))]
    return str(max(majors)) if majors else None
