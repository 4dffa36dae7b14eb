"""Which CUDA a package was built for, and which an environment runs, as far as a package list shows."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from packaging.version import Version

from builder.inventory.model import Installed, Inventory
from builder.spec.environment import parsed
from builder.spec.fields import covers
from builder.spec.model import Spec

NO_CUDA = 0

_SUFFIX = re.compile(r"-cu(?:da)?(1\d)[0-9x]?$")
_TAG = re.compile(r"(?<![a-z])cu(?:da)?(1\d)(\d)?(?!\d)")
_OTHER_HARDWARE = re.compile(r"cpu|rocm|xpu")
# The runtime's name was first held by a placeholder with a version near zero.
_FIRST_RUNTIME = 10


@dataclass(frozen=True)
class CudaBuild:
    major: int
    evidence: str
    """The evidence for `major`, as a phrase for messages."""
    certain: bool = True


def matches_any(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def base_name(name: str) -> str:
    """Returns the name without its CUDA suffix: cupy for cupy-cuda13x."""
    return _SUFFIX.sub("", name)


def tagged_cuda(version: str) -> str | None:
    """Returns the CUDA version in a local version tag: 12.9 for 1.0+cu129."""
    match = _TAG.search(version.partition("+")[2].lower())
    return ".".join(filter(None, match.groups())) if match else None


def major_of(cuda: str) -> int:
    return int(cuda.partition(".")[0])


def driver_floor(cuda: str, spec: Spec) -> int | None:
    floors = (each.driver for name, each in spec.cuda.items() if major_of(name) == major_of(cuda))
    return min(floors, default=None)


def cuda_of_driver(spec: Spec, branch: int) -> str | None:
    """Returns a driver branch's CUDA version. A branch not in [drivers] counts as the next older one."""
    known = [each for each in spec.drivers if int(each) <= branch]
    return spec.drivers[max(known, key=int)] if known else None


def first_driver(spec: Spec, cuda: str) -> int | None:
    """Returns the oldest branch that has all of this CUDA version."""
    branches = (int(each) for each, has in spec.drivers.items() if Version(has) >= Version(cuda))
    return min(branches, default=None)


def framework_name(spec: Spec) -> str | None:
    """Returns the package whose build decides an environment's CUDA, such as torch."""
    return next((part.packages[0] for part in spec.components.values() if part.needs_cuda), None)


def runtimes(inventory: Inventory, spec: Spec) -> dict[str, str]:
    """Each CUDA runtime package, with its CUDA version."""
    found = {}
    for name, package in inventory.packages.items():
        if base_name(name) == spec.support.runtime:
            version = parsed(package.version)
            suffix = _SUFFIX.search(name)
            if version and version.major >= _FIRST_RUNTIME:
                found[name] = f"{version.major}.{version.minor}"
            elif suffix and not version:
                found[name] = suffix[1]
    return found


def build_of(package: Installed, inventory: Inventory, spec: Spec) -> CudaBuild | None:
    """Returns the CUDA major that a package was built for, by the strongest evidence, if there is any."""
    if package.cuda is not None and not package.presumed:
        return CudaBuild(package.cuda, "its binaries show it")
    if cuda := tagged_cuda(package.version):
        return CudaBuild(major_of(cuda), "its version says so")
    if _OTHER_HARDWARE.match(package.version.partition("+")[2].lower()):
        return CudaBuild(NO_CUDA, "its version says so")
    if suffix := _SUFFIX.search(package.name):
        return CudaBuild(int(suffix[1]), "its name says so")
    if package.cuda is not None:
        return CudaBuild(package.cuda, "the published wheel's binaries show it", False)
    certain = not package.presumed and package.name not in spec.support.untagged
    version = parsed(package.version)
    # Any other source has read the files, and found no CUDA major in them.
    if inventory.kind != "paste" or not version or version.local or package.url or package.editable:
        return None
    for known in spec.support.builds:
        if any(covers(each, package.name, version) for each in known.packages):
            major = NO_CUDA if known.cuda == "none" else known.cuda
            if known.arch in (None, inventory.arch):
                return CudaBuild(major, "so is the main index's wheel of that version", certain)
            if inventory.arch is None:
                return CudaBuild(major, f"so is the main index's {known.arch} wheel of that version", False)
    return None


def environment_cuda(inventory: Inventory, spec: Spec) -> str | None:
    """The CUDA that the environment is meant to run: "13.0", or "13" if nothing shows the minor."""
    framework = inventory.packages.get(framework_name(spec) or "")
    if framework and (cuda := tagged_cuda(framework.version)):
        return cuda
    installed = {major_of(cuda): cuda for cuda in runtimes(inventory, spec).values()}
    build = build_of(framework, inventory, spec) if framework else None
    if inventory.cuda:
        return inventory.cuda if "." in inventory.cuda else installed.get(int(inventory.cuda), inventory.cuda)
    if build and build.major != NO_CUDA and (build.certain or len(installed) != 1):
        return installed.get(build.major, str(build.major))
    # Otherwise the majority decides, and a runtime counts double.
    builds = (
        build_of(package, inventory, spec)
        for name, package in inventory.packages.items()
        if not matches_any(name, spec.support.any_cuda) and base_name(name) != spec.support.runtime
    )
    majors = [each.major for each in builds if each and each.certain and each.major != NO_CUDA]
    votes = Counter([*installed, *installed, *majors]).most_common(2)
    if not votes or (len(votes) == 2 and votes[0][1] == votes[1][1] and len(installed) != 1):
        return None
    return installed.get(votes[0][0], str(votes[0][0]))


def cuda_variants(name: str, inventory: Inventory) -> list[Installed]:
    """The installed builds of the same package for other CUDA majors."""
    others = (each for each in inventory.packages.values() if each.name != name)
    return [each for each in others if base_name(each.name) == base_name(name)]


def with_version(package: Installed) -> str:
    return f"{package.name} {package.version}".strip()


def pinned(package: Installed) -> str:
    return f"{package.name}=={package.version}" if parsed(package.version) else package.name
