"""The checks that only pastes get: the customer's machine, the paste itself, and what it does not show."""

from collections.abc import Iterator

from packaging.version import Version

from builder.checks.rules.context import RuleContext
from builder.checks.rules.requirements import edges
from builder.findings import Finding
from builder.inventory.builds import (
    base_name,
    cuda_of_driver,
    driver_floor,
    first_driver,
    framework_name,
    major_of,
    with_version,
)
from builder.spec.environment import parsed
from builder.tickets.paste.model import UNLISTED, Paste

ASK_FOR_LIST = "python -m pip list"
ASK_TO_COLLECT = "python collect.py"

_LISTS = {"pip freeze", "pip list", "conda list"}
# Nobody filters a list and leaves this many rows, so asking for the list again would bring nothing new.
_LONG_LIST = 50


def machine_findings(context: RuleContext) -> Iterator[Finding]:
    """Yields a warning for a toolkit, driver or GPU that does not suit the packages' CUDA.

    None is an error, because a list cannot show which nvcc is used, or a compatibility libcuda.
    """
    inventory, spec, cuda = context.inventory, context.spec, context.cuda
    if cuda is None:
        return
    lead = inventory.packages.get(framework_name(spec) or "")
    beside = f"{with_version(lead)}, a CUDA {cuda} build" if lead else f"CUDA {cuda} packages"
    names = (lead.name,) if lead else ()
    wheels = (
        parsed(each.version) for each in inventory.packages.values() if each.name == spec.support.compiler
    )
    toolkit = inventory.toolkit or next(
        (f"{each.major}.{each.minor}" for each in wheels if each and each.major), None
    )
    if toolkit and major_of(toolkit) != major_of(cuda):
        yield Finding(
            check="cudart",
            severity="warning",
            message=f"the CUDA toolkit is {toolkit}, beside {beside}",
            packages=names,
            why="kernels compiled at run time would be built with one CUDA major and loaded beside another",
            fix=f"install a CUDA {major_of(cuda)} toolkit, and point CUDA_HOME at it",
        )
    yield from _driver_findings(context, cuda, names)
    gpu = spec.gpus.get(inventory.gpu or "")
    if gpu and not gpu.runs(cuda):
        yield Finding(
            check="gpu-arch",
            severity="warning",
            message=f"{inventory.gpu} needs CUDA {gpu.first_cuda} or later, and this is CUDA {cuda}",
            packages=names,
            why=f"builds for an older CUDA have no code of their own for sm_{gpu.sm}",
            fix=f"install builds for CUDA {gpu.first_cuda} or later",
        )


def _driver_findings(context: RuleContext, cuda: str, names: tuple[str, ...]) -> Iterator[Finding]:
    """Yields at most one finding, by the same tables as `check --driver`."""
    spec, driver, gpu_name = context.spec, context.inventory.driver, context.inventory.gpu
    if not (version := parsed(driver or "")):
        return
    gpu, floor, has = (
        spec.gpus.get(gpu_name or ""),
        driver_floor(cuda, spec) or 0,
        cuda_of_driver(spec, version.major),
    )
    gpu_floor = (first_driver(spec, gpu.first_cuda) if gpu else None) or 0
    least = max(floor, gpu_floor)
    if version.major < gpu_floor:
        message = f"{gpu_name} needs driver {gpu_floor} or later, and the host has {driver}"
        why = "the kernel's driver must know the GPU, and no library replaces it"
    elif version.major < floor:
        message = f"driver {driver} is too old for CUDA {cuda}, which needs {floor} or later"
        why = "CUDA will not start, unless NVIDIA's forward-compatibility package is in use"
        if gpu and gpu.brand == "geforce":
            why = "CUDA will not start, and a GeForce has no forward compatibility"
    elif has and Version(has) < Version(cuda) and version.major <= max(map(int, spec.drivers)):
        message = f"driver {driver} is for CUDA {has}, and runs CUDA {cuda} by minor version compatibility"
        why = (
            f"machine code runs, but PTX from a toolkit newer than {has} does not load, and newer calls fail"
        )
        least = first_driver(spec, cuda) or max(map(int, spec.drivers))
    else:
        return
    fix = f"upgrade the driver to {least} or later"
    yield Finding(check="driver", severity="warning", message=message, packages=names, why=why, fix=fix)


def open_questions(paste: Paste, context: RuleContext, command: str) -> Iterator[Finding]:
    """Yields a skipped finding for each thing that the paste shows too little to judge."""
    inventory = context.inventory

    def question(check: str, message: str, *packages: str, fix: str = "") -> Finding:
        fix = fix or f"ask for the output of: {command}"
        return Finding(check=check, severity="skipped", message=message, packages=packages, fix=fix)

    if not inventory.packages:
        fix = ""
        if paste.images:
            moved = "" if "@" in paste.images[0] else " (a tag, which may have moved since)"
            fix = f"read the image itself{moved}: gpubake reproduce {paste.images[0]}"
        yield question("rules", "cannot tell: there is no package list", fix=fix)
        return
    if unread := sorted(name for name, package in inventory.packages.items() if package.requires is None):
        more = f" and {len(unread) - 4} more" if len(unread) > 4 else ""
        yield Finding(
            check="rules",
            severity="skipped",
            message=f"no wheel is available to read the requirements of {', '.join(unread[:4])}{more}",
        )
    lead = framework_name(context.spec)
    if _is_unfiltered(paste, context):
        return
    if lead and lead not in inventory.packages and not context.is_absent(lead):
        yield question("linkage", f"cannot tell which CUDA {lead} was built for: it is not shown", lead)
    for rule, _ in context.rules:
        listed = [inventory.packages[name] for name in rule.together if name in inventory.packages]
        hidden = [n for n in rule.together if n not in inventory.packages and not context.is_absent(n)]
        # Of twins for each CUDA major, only one is expected.
        hidden = [name for name in hidden if base_name(name) == name]
        if listed and hidden:
            message = (
                f"cannot tell whether {with_version(listed[0])} matches "
                f"what is not shown: {', '.join(hidden)}"
            )
            yield question("rules", message, *hidden)
    yield question("cudart", "the list may be partial, so a stray CUDA runtime or a gap may not show")


def command_to_ask(paste: Paste, findings: list[Finding]) -> str:
    """Returns the command to ask the customer for: `pip list`, or the collect script if a list won't do."""
    long_list = len(paste.inventory.packages) >= _LONG_LIST
    return ASK_TO_COLLECT if has_uncertain_build(findings) or long_list else ASK_FOR_LIST


def has_uncertain_build(findings: list[Finding]) -> bool:
    """Whether a finding depends on which build of a version is installed, which only its files show."""
    return any(each.severity == "warning" and each.check == "linkage" for each in findings)


def _is_unfiltered(paste: Paste, context: RuleContext) -> bool:
    """Whether the paste is complete, or is a list that shows everything its packages require."""
    if context.inventory.complete:
        return True
    lead = context.inventory.packages.get(framework_name(context.spec) or context.spec.stack.name)
    if lead is None or not lead.requires:
        return False
    required = {edge.name for edge in edges(context)} - UNLISTED
    return bool(_LISTS & {*paste.formats}) and required <= context.inventory.packages.keys()
