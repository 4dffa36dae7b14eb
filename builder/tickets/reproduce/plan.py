"""The plan of a reproduction, and the choice of its target and base image."""

import logging
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from packaging.version import Version

from builder.errors import BadInput, NetworkError
from builder.host import emulation
from builder.inventory.builds import base_name, environment_cuda
from builder.inventory.model import Inventory
from builder.resolve.sources.tree import SourceTree
from builder.spec.fields import Arch
from builder.spec.lock import LockedPackage
from builder.spec.model import Spec
from builder.spec.select import NO_GPU, Choice, parse_cuda, parse_python, select_base
from builder.spec.target import Base, Target, parse_arch
from builder.tickets.paste.model import Paste
from builder.tickets.wheel_finder import WheelFinder, infer_target, stated_or_default_target

log = logging.getLogger(__name__)

ALLOW_URLS = "--allow-urls"


@dataclass(frozen=True, kw_only=True)
class ReproduceOptions:
    choice: Choice = field(default_factory=Choice)
    output: Path | None = None
    fix: bool = False
    build: bool = True
    as_of: datetime | None = None
    wheels: tuple[Path, ...] = ()
    sources: tuple[SourceTree, ...] = ()
    allow_urls: bool = False
    offline: bool = False

    @property
    def arch(self) -> Arch | None:
        return parse_arch(self.choice.arch) if self.choice.arch else None


@dataclass(frozen=True)
class ChosenWheel:
    name: str
    version: str
    sha256: str | None
    """None for what is built from source."""
    path: Path | None = None
    """The file, if the project's indexes do not lead to it."""
    uploaded: datetime | None = None
    guess: str = ""
    """A sentence for the user, if this may not be the wheel that was installed."""


@dataclass(frozen=True)
class MissingPackage:
    name: str
    reason: str
    replaceable: bool = False
    """Whether a published version may take its place, if something needs one."""


class Plan:
    """What a reproduction is built from. The options decide first, then the paste, then listed guesses."""

    def __init__(self, paste: Paste, spec: Spec, options: ReproduceOptions) -> None:
        self.paste, self.spec, self.options = paste, spec, options
        self.finder = WheelFinder(spec, offline=options.offline)
        self.guesses = list(paste.guesses)
        self.wheels: dict[str, ChosenWheel] = {}
        self.missing: list[MissingPackage] = []
        self.complete = paste.inventory.complete
        """Whether `wheels` is everything that is installed, so that the resolver may add nothing."""
        self.target, self.base = self._target_and_base(options.choice)

    @property
    def as_of(self) -> datetime | None:
        uploads = (wheel.uploaded for wheel in self.wheels.values() if wheel.uploaded)
        return self.options.as_of or max(uploads, default=None)

    @property
    def left_out(self) -> set[str]:
        """The missing packages that no published version may replace."""
        return {each.name for each in self.missing if not each.replaceable} - self.wheels.keys()

    def wheel_of(self, locked: LockedPackage) -> ChosenWheel:
        """Returns the plan's own wheel if that is the locked one, since it may have a path."""
        sha256, known = None if locked.source else locked.sha256, self.wheels.get(locked.name)
        return known if known and known.sha256 == sha256 else ChosenWheel(locked.name, locked.version, sha256)

    def _target_and_base(self, choice: Choice) -> tuple[Target, Base]:
        spec, finder, inventory = self.spec, self.finder, self.paste.inventory
        python = parse_python(choice.python) if choice.python else inventory.python
        inventory = replace(inventory, arch=self.options.arch or inventory.arch, python=python)
        base = _named_base(spec, choice.base, infer_target(inventory, finder)[0]) if choice.base else None
        if base and choice.python and base.python != python:
            raise BadInput(f"{base.reference} has Python {base.python}, and --python says {python}")
        target, guesses = infer_target(replace(inventory, python=base.python if base else python), finder)
        self.guesses += guesses
        cuda = parse_cuda(spec, choice.cuda) if choice.cuda else self._cuda(inventory, target)
        target = target.model_copy(update={"cuda": cuda})
        base = base or _recorded_base(inventory, target, spec, probe=self.options.build)
        if base is None:
            base, theirs = _nearest_base(inventory, target, spec), inventory.base or "not shown"
            self.guesses.append(f"the base is {base.reference}: theirs is {theirs}; --base takes another")
        if base.cuda not in (None, cuda):
            raise BadInput(f"{base.reference} brings CUDA {base.cuda}, and the environment has {cuda}")
        if python not in (None, base.python):
            self.guesses.append(f"Python is {base.python}, which the base has; theirs is {python}")
        of_base = {"python": base.python, "glibc": base.glibc, "base_toolkit": base.cuda is not None}
        without = inventory.lock.target.without_rules if inventory.lock else ()
        return target.model_copy(update=of_base | {"gpu": self._gpu(target), "without_rules": without}), base

    def _cuda(self, inventory: Inventory, target: Target) -> str:
        known = inventory if inventory.cuda else self.finder.with_facts(inventory, target)
        cuda, shown = stated_or_default_target(known, self.spec).cuda, environment_cuda(known, self.spec)
        why = f"only the major, {shown}, is shown" if shown else "nothing shows it, and this is the default"
        self.guesses += [] if shown == cuda else [f"CUDA is {cuda}: {why}"]
        return cuda

    def _gpu(self, target: Target) -> str | None:
        """Returns the GPU that a private runtime or the paste shows, if it fits the target."""
        private = self.paste.with_private_runtime
        rules = (r for r in self.spec.rules if r.private_runtime and r.private_runtime.package in private)
        name = next((gpu for rule in rules for gpu in rule.when.gpu), self.paste.inventory.gpu)
        gpu = self.spec.gpus.get(name or NO_GPU)
        return name if gpu and gpu.fits(target.arch, target.cuda) else None


def _recorded_base(inventory: Inventory, target: Target, spec: Spec, *, probe: bool) -> Base | None:
    """Returns the base that a gpubake image's labels name, if it is declared or can still be reached."""
    if not (inventory.lock and inventory.base):
        return None
    name = inventory.base
    try:
        base = _named_base(spec, name, target) if probe else select_base(spec, Choice(base=name))
    except (BadInput, NetworkError) as error:
        log.warning("%s", error.message)
        return None
    return base if base and base.python == target.python and base.cuda in (None, target.cuda) else None


def _named_base(spec: Spec, name: str, target: Target) -> Base:
    """Returns a declared base, or runs an undeclared one to learn its Python and glibc."""
    if declared := select_base(spec, Choice(base=name)):
        return declared
    from builder.host.base import probe_base  # Only an undeclared base needs an engine this early.
    from builder.host.connect import connect

    engine = connect()
    emulation.require(engine, target.arch)
    return probe_base(engine, name, target.arch)


def _nearest_base(inventory: Inventory, target: Target, spec: Spec) -> Base:
    """Returns the declared base with the target's Python that is most like the environment.

    If none has that Python, returns a declared base's image under that Python's tag, or the default base.
    """
    nvcc_wheel = any(base_name(name) == spec.support.compiler for name in inventory.packages)
    lock, default = inventory.lock, spec.bases[spec.stack.base]
    own_toolkit = lock.target.base_toolkit if lock else bool(inventory.toolkit) and not nvcc_wheel

    def likeness(base: Base) -> tuple[bool, ...]:
        same_toolkit = (base.cuda is not None) == own_toolkit
        new_enough = Version(base.glibc) >= Version(inventory.glibc or "0")
        return same_toolkit, base.glibc == inventory.glibc, new_enough, base == default

    fitting = [b for b in spec.bases.values() if b.python == target.python and b.cuda in (None, target.cuda)]
    if fitting:
        return max(fitting, key=likeness)
    for base in spec.bases.values():
        if base.cuda is None and f":{base.python}" in base.reference:
            reference = base.reference.replace(f":{base.python}", f":{target.python}")
            return base.model_copy(update={"reference": reference, "python": target.python})
    return default
