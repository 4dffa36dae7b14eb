"""The findings on mixed CUDA majors that a package list can show."""

from collections.abc import Iterator

from builder.checks.report import Reporter
from builder.checks.rules.context import RuleContext
from builder.findings import Finding
from builder.inventory import builds
from builder.inventory.builds import CudaBuild, base_name, build_of, major_of, matches_any, with_version
from builder.inventory.model import Installed
from builder.spec.environment import parse_requirement, parsed
from builder.spec.fields import covers, name_of
from builder.spec.lock import Lock

_cudart, _linkage, _files = Reporter("cudart"), Reporter("linkage"), Reporter("files")


def judge_cuda(context: RuleContext) -> Iterator[Finding]:
    inventory, support = context.inventory, context.spec.support
    installed = builds.runtimes(inventory, context.spec)
    major = major_of(context.cuda) if context.cuda else None
    wrong_builds, leftovers, clashes = [], [], []
    for name, package in inventory.packages.items():
        build = build_of(package, inventory, context.spec)
        if not build or _has_private_runtime(package, inventory.lock) or matches_any(name, support.any_cuda):
            continue
        if build.major == builds.NO_CUDA:
            yield from _without_cuda(package, build, context)
        elif major in (None, build.major) or name in installed:
            continue
        elif (others := builds.cuda_variants(name, inventory)) and base_name(name) in support.shared_files:
            clashes.append(_clash(package, others))
        elif matches_any(name, support.libraries):
            leftovers.append(name)
        elif not others:
            wrong_builds.append((package, build))
    if len({major, *map(major_of, installed.values())} - {None}) > 1:
        yield _stray_runtime(installed, [package for package, _ in wrong_builds], context)
    yield from (_wrong_build(package, build, context) for package, build in wrong_builds)
    if inventory.kind == "paste":  # With the files at hand, the `files` check sees whose copy is on disk.
        yield from clashes
    if names := sorted(leftovers):
        message = f"libraries of another major lie beside CUDA {context.cuda}: {', '.join(names)}"
        why = "they do no harm until something loads them, and usually remain from an earlier install"
        fix = "leave them, or start afresh: removing them in bulk can delete files that other packages share"
        yield _cudart("warning", message, why, fix, names)


def _has_private_runtime(package: Installed, lock: Lock | None) -> bool:
    """Returns whether the lock gives this version of the package a private CUDA runtime."""
    if not lock or all(runtime.package != package.name for runtime in lock.private_runtimes):
        return False
    locked = lock.package(package.name)
    return locked is not None and locked.version == package.version


def _stray_runtime(installed: dict[str, str], wrong_builds: list[Installed], context: RuleContext) -> Finding:
    found = " and ".join(with_version(context.inventory.packages[name]) for name in sorted(installed))
    message = f"two CUDA runtimes are installed: {found}"
    if len(installed) == 1:
        message = f"{found} is another major's runtime, in a CUDA {context.cuda} environment"
    why = "a runtime loads by name, so a process can end up with two, and some libraries abort on that"
    fix = "keep the runtime that the GPU packages were built for, and remove the other"
    if context.cuda:
        stray = [name for name, cuda in installed.items() if major_of(cuda) != major_of(context.cuda)]
        needing = ", ".join(each.name for each in wrong_builds if not each.own_runtime)
        first = f"replace {needing} first, then " if needing else ""
        fix = f"{first}remove only the stray runtime: pip uninstall -y {' '.join(stray)}"
    return _cudart("error", message, why, fix, sorted(installed))


def _wrong_build(package: Installed, build: CudaBuild, context: RuleContext) -> Finding:
    inventory, name, lead = context.inventory, package.name, builds.framework_name(context.spec)
    private = (r for r, _ in context.rules if r.private_runtime and r.private_runtime.package == name)
    rules = [rule for rule in private if _within(package, rule.pin)]
    declared = next((r for r in rules if r.private_runtime and r.private_runtime.donor is None), None)
    # A package that requires torch must share torch's CUDA.
    required = filter(None, map(parse_requirement, package.requires or ()))
    if declared or (package.own_runtime and not any(r.name == lead and not r.marker for r in required)):
        message = f"{with_version(package)} carries a CUDA {build.major} runtime of its own"
        if declared:
            return _cudart("warning", message, context.why(declared), packages=[name], rule=declared.id)
        why = "a process that imports it has two CUDA majors mapped; one that does not is unaffected"
        return _cudart("warning", message, why, packages=[name])
    why = f"{build.evidence}; it looks for libcudart.so.{build.major} and that major's libraries"
    certain, fix = build.certain, right_build(package, context)
    if not certain:
        why += ". Another build can show the same version, so this is not certain"
    elif rules and not (inventory.complete or inventory.lock):
        certain = False
        why += f". An image built under rule {rules[0].id} gives it a private runtime, which no list shows"
    if lead and not (context.target or inventory.cuda or lead in inventory.packages):
        # The environment's CUDA is only a majority vote of its packages.
        keep = f"For CUDA {build.major}, keep {name} and install the rest afresh"
        fix = f"{lead} decides which side is wrong, and is not shown. {keep}; for CUDA {context.cuda}: {fix}"
    verdict = f"{'is' if certain else 'is probably'} a CUDA {build.major} build"
    message = f"{with_version(package)} {verdict}, in a CUDA {context.cuda} environment"
    return _linkage("error" if certain else "warning", message, why, fix, [name])


def _within(package: Installed, pins: tuple[str, ...]) -> bool:
    version = parsed(package.version)
    return all(version and covers(pin, package.name, version) for pin in pins if name_of(pin) == package.name)


def _without_cuda(package: Installed, build: CudaBuild, context: RuleContext) -> Iterator[Finding]:
    if package.name in context.spec.needs_cuda:
        wanted = context.cuda or context.gpu or context.inventory.driver
        message = f"{with_version(package)} is {'' if build.certain else 'probably '}a build without CUDA"
        why, fix = f"{build.evidence}; it cannot use an NVIDIA GPU", right_build(package, context)
        yield _linkage("error" if build.certain and wanted else "warning", message, why, fix, [package.name])


def right_build(package: Installed, context: RuleContext, cuda: str | None = None) -> str:
    """Returns how to get the package's build for `cuda`, which is by default the environment's."""
    spec, cuda, name = context.spec, cuda or context.cuda, package.name
    if not cuda:
        return f"install a CUDA build of {name}"
    version = parsed(package.version)
    for choice in map(name_of, spec.variants.get(spec.groups.get(name, ""), ())):
        build = build_of(Installed(name=choice, version=package.version), context.inventory, spec)
        if choice != name and build and build.major == major_of(cuda):
            return f"use its CUDA {build.major} build: pip uninstall -y {name} && pip install {choice}"
    for index in spec.indexes.values():
        if matches_any(name, index.packages) and "{cuda}" in index.url and version and "." in cuda:
            url = index.url.format(cuda="cu" + cuda.replace(".", ""))
            return f"pip install --force-reinstall --no-deps '{name}=={version.public}' --index-url {url}"
    return f"install a build of {base_name(name)} for CUDA {major_of(cuda)}"


def _clash(package: Installed, others: list[Installed]) -> Finding:
    message = f"{' and '.join(map(with_version, [package, *others]))} own the same files"
    why = f"the one installed last is on disk, and removing {package.name} would delete them for both"
    fix = f"pip install --force-reinstall --no-deps {' '.join(map(builds.pinned, others))}"
    return _files("error", message, why, fix, [each.name for each in (package, *others)])
