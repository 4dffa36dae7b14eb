"""Choosing the target and the base image on which an environment is reproduced."""

import logging
from dataclasses import dataclass, replace

from packaging.version import Version

from builder.errors import BadInput, NetworkError
from builder.host import emulation
from builder.inventory.builds import base_name, environment_cuda
from builder.inventory.model import Inventory
from builder.spec.model import Spec
from builder.spec.select import NO_GPU, Choice, parse_cuda, parse_python, select_base
from builder.spec.target import Base, Target, parse_arch
from builder.tickets.paste.model import Paste
from builder.tickets.wheel_finder import WheelFinder, infer_target, stated_or_default_target

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChosenTarget:
    target: Target
    base: Base
    guesses: tuple[str, ...]


def choose_target(paste: Paste, choice: Choice, finder: WheelFinder, *, probe: bool) -> ChosenTarget:
    """Returns the target and base: from `choice` first, then from the paste, then from listed guesses.

    With `probe`, an image's undeclared base is run to learn its Python and glibc.
    """
    spec, inventory = finder.spec, paste.inventory
    stated = {
        "arch": parse_arch(choice.arch) if choice.arch else inventory.arch,
        "python": parse_python(choice.python) if choice.python else inventory.python,
    }
    inventory = replace(inventory, **stated)  # type: ignore[arg-type]
    requested = _requested_base(spec, choice, infer_target(inventory, finder)[0]) if choice.base else None
    if requested and choice.python and requested.python != inventory.python:
        raise BadInput(
            f"{requested.reference} has Python {requested.python}, and --python says {inventory.python}"
        )
    target, guesses = infer_target(
        replace(inventory, python=requested.python) if requested else inventory, finder
    )
    guesses = [*paste.guesses, *guesses]
    if choice.cuda:
        cuda = parse_cuda(spec, choice.cuda)
    else:
        described = inventory if inventory.cuda else finder.with_facts(inventory, target)
        cuda, shown = stated_or_default_target(described, spec).cuda, environment_cuda(described, spec)
        why = f"only the major, {shown}, is shown" if shown else "nothing shows it, and this is the default"
        guesses += [] if shown == cuda else [f"CUDA is {cuda}: {why}"]
    target = target.model_copy(update={"cuda": cuda})
    own = None if requested else _recorded_base(inventory, target, spec, probe)
    base = requested or own or _nearest_base(inventory, target, spec)
    if base.cuda not in (None, cuda):
        raise BadInput(f"{base.reference} brings CUDA {base.cuda}, and the environment has {cuda}")
    if not (requested or own):
        theirs = f"theirs is {inventory.base}" if inventory.base else "theirs is not shown"
        guesses.append(f"the base is {base.reference}: {theirs}; --base takes another")
    if inventory.python not in (None, base.python):
        guesses.append(f"Python is {base.python}, which the base has; theirs is {inventory.python}")
    target = target.model_copy(
        update={
            "python": base.python,
            "glibc": base.glibc,
            "base_toolkit": base.cuda is not None,
            "gpu": _gpu(paste, target, spec),
            "without_rules": inventory.lock.target.without_rules if inventory.lock else (),
        }
    )
    return ChosenTarget(target, base, tuple(guesses))


def _recorded_base(inventory: Inventory, target: Target, spec: Spec, probe: bool) -> Base | None:
    """Returns the base that a gpubake image's labels name, if it is declared or can still be reached."""
    if not (inventory.lock and inventory.base):
        return None
    choice = Choice(base=inventory.base)
    try:
        base = _requested_base(spec, choice, target) if probe else select_base(spec, choice)
    except (BadInput, NetworkError) as error:
        log.warning("%s", error.message)
        return None
    return base if base and base.python == target.python and base.cuda in (None, target.cuda) else None


def _requested_base(spec: Spec, choice: Choice, target: Target) -> Base:
    if declared := select_base(spec, Choice(base=choice.base)):
        return declared
    from builder.host.base import probe_base  # Only an undeclared base needs an engine this early.
    from builder.host.connect import connect

    engine = connect()
    emulation.require(engine, target.arch)
    return probe_base(engine, choice.base or "", target.arch)


def _gpu(paste: Paste, target: Target, spec: Spec) -> str | None:
    """Returns the GPU that a private runtime or the paste shows, if it fits the target."""
    runtimes = [
        r for r in spec.rules if r.private_runtime and r.private_runtime.package in paste.with_private_runtime
    ]
    name = next((gpu for rule in runtimes for gpu in rule.when.gpu), paste.inventory.gpu)
    gpu = spec.gpus.get(name or NO_GPU)
    return name if gpu and gpu.fits(target.arch, target.cuda) else None


def _nearest_base(inventory: Inventory, target: Target, spec: Spec) -> Base:
    """Returns the declared base with the target's Python that is most like the environment.

    If none has that Python, returns a declared base's image under that Python's tag, or the default base.
    """
    nvcc_wheel = any(base_name(name) == spec.support.compiler for name in inventory.packages)
    own_toolkit = (
        inventory.lock.target.base_toolkit if inventory.lock else bool(inventory.toolkit) and not nvcc_wheel
    )
    default = spec.bases[spec.stack.base]

    def likeness(base: Base) -> tuple[bool, ...]:
        new_enough = Version(base.glibc) >= Version(inventory.glibc or "0")
        return (
            (base.cuda is not None) == own_toolkit,
            base.glibc == inventory.glibc,
            new_enough,
            base == default,
        )

    fitting = [b for b in spec.bases.values() if b.python == target.python and b.cuda in (None, target.cuda)]
    if fitting:
        return max(fitting, key=likeness)
    for base in spec.bases.values():
        if base.cuda is None and f":{base.python}" in base.reference:
            reference = base.reference.replace(f":{base.python}", f":{target.python}")
            return base.model_copy(update={"reference": reference, "python": target.python})
    return default
