"""The findings on mixed CUDA majors that a package list can show."""

from collections.abc import Iterator

from builder.checks.rules.context import RuleContext
from builder.findings import Finding
from builder.inventory.builds import (
    NO_CUDA,
    CudaBuild,
    base_name,
    build_of,
    cuda_variants,
    framework_name,
    major_of,
    matches_any,
    pinned,
    runtimes,
    with_version,
)
from builder.inventory.model import Installed
from builder.spec.environment import parse_requirement, parsed
from builder.spec.fields import covers, name_of
from builder.spec.lock import Lock


def judge_cuda(context: RuleContext) -> Iterator[Finding]:
    inventory, support = context.inventory, context.spec.support
    installed = runtimes(inventory, context.spec)
    major = major_of(context.cuda) if context.cuda else None
    wrong_builds, leftovers, clashes = [], [], []
    for name, package in inventory.packages.items():
        build = build_of(package, inventory, context.spec)
        if not build or _has_private_runtime(package, inventory.lock) or matches_any(name, support.any_cuda):
            continue
        if build.major == NO_CUDA:
            yield from _without_cuda(package, build, context)
        elif major in (None, build.major) or name in installed:
            continue
        elif (others := cuda_variants(name, inventory)) and base_name(name) in support.shared_files:
            clashes.append((package, others))
        elif matches_any(name, support.libraries):
            leftovers.append(package)
        elif not others:
            wrong_builds.append((package, build))
    if len({major, *map(major_of, installed.values())} - {None}) > 1:
        yield _stray_runtime(installed, [package for package, _ in wrong_builds], context)
    yield from (_wrong_build(package, build, context) for package, build in wrong_builds)
    # Where the files are at hand, the `files` check sees whose copy is on disk.
    if inventory.kind == "paste":
        yield from (_clash(package, others) for package, others in clashes)
    if leftovers:
        yield _leftovers(leftovers, context)


def _has_private_runtime(package: Installed, lock: Lock | None) -> bool:
    """Returns whether the lock gives this version of the package a private CUDA runtime."""
    if not lock or all(runtime.package != package.name for runtime in lock.private_runtimes):
        return False
    locked = lock.package(package.name)
    return locked is not None and locked.version == package.version


def _stray_runtime(installed: dict[str, str], wrong_builds: list[Installed], context: RuleContext) -> Finding:
    packages = [context.inventory.packages[name] for name in sorted(installed)]
    fix = "keep the runtime that the GPU packages were built for, and remove the other"
    if context.cuda:
        stray = [name for name, cuda in installed.items() if major_of(cuda) != major_of(context.cuda)]
        needing = ", ".join(each.name for each in wrong_builds if not each.own_runtime)
        first = f"replace {needing} first, then " if needing else ""
        fix = f"{first}remove only the stray runtime: pip uninstall -y {' '.join(stray)}"
    return Finding(
        check="cudart",
        severity="error",
        message=f"two CUDA runtimes are installed: {' and '.join(map(with_version, packages))}"
        if len(packages) > 1
        else f"{with_version(packages[0])} is another major's runtime, in a CUDA {context.cuda} environment",
        packages=tuple(package.name for package in packages),
        why="a runtime loads by name, so a process can end up with two, and some libraries abort on that",
        fix=fix,
    )


def _wrong_build(package: Installed, build: CudaBuild, context: RuleContext) -> Finding:
    inventory = context.inventory
    rules = [
        rule
        for rule, _ in context.rules
        if rule.private_runtime
        and rule.private_runtime.package == package.name
        and _within(package, rule.pin)
    ]
    declared = next((r for r in rules if r.private_runtime and r.private_runtime.donor is None), None)
    if declared or (package.own_runtime and not _extends_framework(package, context)):
        return Finding(
            check="cudart",
            severity="warning",
            message=f"{with_version(package)} carries a CUDA {build.major} runtime of its own",
            packages=(package.name,),
            why=f"{declared.reason} ({context.cite(declared)})"
            if declared
            else "a process that imports it has two CUDA majors mapped; one that does not is unaffected",
            rule=declared.id if declared else None,
        )
    why = f"{build.evidence}; it looks for libcudart.so.{build.major} and that major's libraries"
    certain = build.certain
    if not certain:
        why += ". Another build can show the same version, so this is not certain"
    elif rules and not (inventory.complete or inventory.lock):
        certain = False
        why += f". An image built under rule {rules[0].id} gives it a private runtime, which no list shows"
    verb = "is" if certain else "is probably"
    return Finding(
        check="linkage",
        severity="error" if certain else "warning",
        message=f"{with_version(package)} {verb} a CUDA {build.major} build, "
        f"in a CUDA {context.cuda} environment",
        packages=(package.name,),
        why=why,
        fix=_majority_caveat(package, build, context) + right_build(package, context),
    )


def _majority_caveat(package: Installed, build: CudaBuild, context: RuleContext) -> str:
    """Returns a caveat for the fix, if the environment's CUDA is only a majority vote of its packages."""
    lead = framework_name(context.spec)
    if not lead or context.target or context.inventory.cuda or lead in context.inventory.packages:
        return ""
    return (
        f"{lead} decides which side is wrong, and is not shown. For CUDA {build.major}, keep {package.name} "
        f"and install the rest afresh; for CUDA {context.cuda}: "
    )


def _extends_framework(package: Installed, context: RuleContext) -> bool:
    """Returns whether the package requires torch, whose CUDA it must then share."""
    required = filter(None, map(parse_requirement, package.requires or ()))
    return any(each.name == framework_name(context.spec) and not each.marker for each in required)


def _within(package: Installed, pins: tuple[str, ...]) -> bool:
    version = parsed(package.version)
    own = [pin for pin in pins if name_of(pin) == package.name]
    return all(version and covers(pin, package.name, version) for pin in own)


def _without_cuda(package: Installed, build: CudaBuild, context: RuleContext) -> Iterator[Finding]:
    if package.name in context.spec.needs_cuda:
        wanted = context.cuda or context.gpu or context.inventory.driver
        yield Finding(
            check="linkage",
            severity="error" if build.certain and wanted else "warning",
            message=f"{with_version(package)} is {'' if build.certain else 'probably '}a build without CUDA",
            packages=(package.name,),
            why=f"{build.evidence}; it cannot use an NVIDIA GPU",
            fix=right_build(package, context),
        )


def right_build(package: Installed, context: RuleContext, cuda: str | None = None) -> str:
    """Returns how to get the package's build for `cuda`, which is by default the environment's."""
    spec, cuda = context.spec, cuda or context.cuda
    if not cuda:
        return f"install a CUDA build of {package.name}"
    version = parsed(package.version)
    for choice in map(name_of, spec.variants.get(spec.groups.get(package.name, ""), ())):
        twin = Installed(name=choice, version=package.version)
        build = build_of(twin, context.inventory, spec)
        if choice != package.name and build and build.major == major_of(cuda):
            return (
                f"use its CUDA {build.major} build: pip uninstall -y {package.name} && pip install {choice}"
            )
    for index in spec.indexes.values():
        if matches_any(package.name, index.packages) and "{cuda}" in index.url and version and "." in cuda:
            tag = "cu" + cuda.replace(".", "")
            return (
                f"pip install --force-reinstall --no-deps '{package.name}=={version.public}' "
                f"--index-url {index.url.format(cuda=tag)}"
            )
    return f"install a build of {base_name(package.name)} for CUDA {major_of(cuda)}"


def _clash(package: Installed, others: list[Installed]) -> Finding:
    return Finding(
        check="files",
        severity="error",
        message=f"{with_version(package)} and {' and '.join(map(with_version, others))} own the same files",
        packages=(package.name, *(other.name for other in others)),
        why=f"the one installed last is on disk, and removing {package.name} would delete them for both",
        fix=f"pip install --force-reinstall --no-deps {' '.join(map(pinned, others))}",
    )


def _leftovers(packages: list[Installed], context: RuleContext) -> Finding:
    names = sorted(package.name for package in packages)
    return Finding(
        check="cudart",
        severity="warning",
        message=f"libraries of another major lie beside CUDA {context.cuda}: {', '.join(names)}",
        packages=tuple(names),
        why="they do no harm until something loads them, and usually remain from an earlier install",
        fix="leave them, or start afresh: removing them in bulk can delete files that other packages share",
    )
