"""Which bases a lock can be built on."""

from builder.spec.model import Spec
from builder.spec.platform import Base
from builder.spec.target import Target


def declared_base(spec: Spec, target: Target) -> Base | None:
    """Returns the first declared base that fits the target, trying the default first, or None."""
    bases = (spec.bases[spec.stack.base], *spec.bases.values())
    return next((base for base in bases if base_mismatch(base, target) is None), None)


def base_mismatch(base: Base, target: Target) -> str | None:
    """Returns why the base does not fit the target, or None if it fits."""
    if (base.python, base.glibc) != (target.python, target.glibc):
        has = f"Python {base.python} and glibc {base.glibc}"
        return f"it has {has}, and the lock is for {target.python} and {target.glibc}"
    if base.cuda != (target.cuda if target.base_toolkit else None):
        wanted = f"the CUDA {target.cuda} toolkit" if target.base_toolkit else "no toolkit"
        return f"the lock expects a base with {wanted}"
    return None
