"""The target that a subject is checked for: what was asked for and, for the rest, what its contents show."""

import posixpath
import re
from dataclasses import dataclass

from builder.binary.cuda import cuda_major, is_renamed
from builder.errors import BadInput
from builder.inventory.builds import environment_cuda
from builder.inventory.subject import ImageOrFolder
from builder.spec.embedded import LABEL_FEATURES
from builder.spec.environment import parsed
from builder.spec.model import Spec
from builder.spec.select import (
    Choice,
    known_names,
    named_gpu,
    parse_cuda,
    parse_python,
    select_base,
    with_minor,
)
from builder.spec.target import Target, host_arch, parse_arch


@dataclass(frozen=True, kw_only=True)
class CheckedTarget:
    target: Target
    """The parts that are not known have the stack's defaults."""
    description: str
    """The known parts of the target, for the report."""
    inferred: bool


def parse_driver(text: str) -> str:
    """Returns the driver's version or branch, such as 570.86.15, or 570 for R570."""
    if match := re.fullmatch(r"[rR]?([0-9]{3,4}(\.[0-9]{1,4}){0,2})", text.strip()):
        return match[1]
    raise BadInput(f"{text!r} is not a driver version such as 580 or 580.65.06")


def infer_target(
    subject: ImageOrFolder, spec: Spec, choice: Choice, given: Target | None, driver: str | None
) -> CheckedTarget:
    """Returns the target. Each part is from `choice`, else `given`, the embedded lock, or the contents."""
    inventory = subject.inventory
    known = given or (inventory.lock.target if inventory.lock else None)
    stack = inventory.packages.get(spec.stack.name)
    release = parsed(choice.release or (known.release if known else stack.version if stack else ""))
    if choice.release and not release:
        raise BadInput(f"the release {choice.release!r} is not a version such as 1.2.3")
    cuda = known.cuda if known else _cuda_of(subject, spec)
    if choice.cuda:
        cuda = parse_cuda(spec, choice.cuda, cuda)
    arch = parse_arch(choice.arch) if choice.arch else known.arch if known else inventory.arch
    base = (select_base(spec, choice) if choice.base else None) or spec.bases[spec.stack.base]
    claimed = tuple(filter(None, subject.labels.get(LABEL_FEATURES, "").split(",")))
    features = spec.with_included(known_names("feature", choice.features, list(spec.features)))
    lifted = known_names("rule", choice.without_rules, [rule.id for rule in spec.rules])
    gpu = named_gpu(spec, choice) if choice.gpu else known.gpu if known else None
    target = Target(
        stack=spec.stack.name,
        release=str(release or spec.stack.release),
        arch=arch or host_arch(),
        cuda=with_minor(spec, cuda or spec.stack.cuda),
        python=parse_python(choice.python) if choice.python else inventory.python or base.python,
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
    description = " / ".join(str(part) for part in parts if part)
    return CheckedTarget(target=target, description=description, inferred=not (given or choice.cuda))


def _cuda_of(subject: ImageOrFolder, spec: Spec) -> str | None:
    if cuda := environment_cuda(subject.inventory, spec) or subject.inventory.toolkit:
        return cuda
    if declared := re.match(r"[0-9]+\.[0-9]+", subject.env.get("CUDA_VERSION", "")):
        return declared[0]
    names = map(posixpath.basename, subject.tree.binaries)
    majors = [
        cuda_major(name) or 0 for name in names if name.startswith("libcudart") and not is_renamed(name)
    ]
    return str(max(majors)) if any(majors) else None
