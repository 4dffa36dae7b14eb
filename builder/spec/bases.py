"""Which bases a lock can be built on."""

from builder.spec.model import Spec
from builder.spec.platform import Base
from builder.spec.target import Target


def declared_base(spec: Spec, target: Target) -> Base | None:
    """The first declared base, the default before the others, that the target could have been locked for."""
    for base in (spec.bases[spec.stack.base], *spec.bases.values()):
        if misfit(base, target) is None:
            return base
    return None


def misfit(base: Base, target: Target) -> str | None:
    """Why the base is not one that the target was locked for, if it is not."""
    if (base.python, base.glibc) != (target.python, target.glibc):
        has = f"Python {base.python} and glibc {base.glibc}"
        return f"it has {has}, and the lock is for {target.python} and {target.glibc}"
    if base.cuda != (target.cuda if target.base_toolkit else None):
        wanted = f"the CUDA {target.cuda} toolkit" if target.base_toolkit else "no toolkit"
        return f"the lock expects a base with {wanted}"
    return None
