"""`lock`: the contents are what the embedded lock, the tag and the command line say."""

import contextlib
import re
from collections.abc import Iterator

from builder.checks.report import Reporter, first_few
from builder.checks.static.scan import Scan
from builder.errors import BadInput
from builder.findings import Finding
from builder.inventory.builds import environment_cuda
from builder.registry.reference import Reference
from builder.spec.embedded import LABEL_LOCK, LABEL_LOCK_CHECKSUM, LOCK_PATH
from builder.spec.environment import parsed
from builder.spec.fields import MACHINES
from builder.spec.lock import Lock

_CUDA_IN_TAG = re.compile(r"(?<![a-z0-9])cu(?:da)?-?(1\d)(?:\.?(\d))?(?![0-9a-z])")
_RELEASE_IN_TAG = re.compile(r"v?(\d+\.\d+\.\d+(?:\.post\d+|rc\d+)?)(?=$|[-_])")
_WHY = "the image does not hold what its lock, tag or target says"
_finding = Reporter("lock")


def check_lock(scan: Scan) -> Iterator[Finding]:
    for name in scan.names:
        with contextlib.suppress(BadInput):
            yield from _tag(scan, Reference.parse(name))
    if lock := scan.subject.inventory.lock:
        yield from _packages(scan, lock)
        yield from _description(scan)
    elif LABEL_LOCK in scan.subject.labels:
        message = f"the labels point to a lock, and there is no {LOCK_PATH}"
        yield _finding("error", message, _WHY, "rebuild it")
    else:
        yield _finding("skipped", "there is no embedded lock to compare the packages with")
    yield from _asked_for(scan)


def _same(installed: str, locked: str, *, built: bool = False) -> bool:
    """A wheel's METADATA may lack the local tag of its file name, and a source build may add one."""
    have, want = parsed(installed.partition("+")[0] if built else installed), parsed(locked)
    return bool(have and want and (have == want or (not have.local and have == parsed(want.public))))


def _packages(scan: Scan, lock: Lock) -> Iterator[Finding]:
    installed = scan.subject.distributions
    differences = {}
    for each in lock.packages:
        if each.name not in installed:
            differences[each.name] = f"{each.name} is gone"
        elif not _same(installed[each.name].version, each.version, built=bool(each.source)):
            differences[each.name] = f"{installed[each.name]} is locked at {each.version}"
    if differences:
        pins = " ".join(f"{each.name}=={each.version}" for each in lock.packages if each.name in differences)
        message = f"the packages differ from the embedded lock: {first_few(differences.values(), 5)}"
        fix = f"lock the change and rebuild, or undo it: pip install --no-deps {pins}"
        yield _finding("error", message, _WHY, fix, differences, [LOCK_PATH])
    if added := sorted(installed.keys() - {each.name for each in lock.packages}):
        message = f"the embedded lock does not have {first_few((str(installed[name]) for name in added), 5)}"
        fix = "add them to [stack] requires, and rebuild"
        yield _finding("warning", message, _WHY, fix, added, [LOCK_PATH])


def _description(scan: Scan) -> Iterator[Finding]:
    tree, described = scan.subject.tree, scan.subject.description
    checksums = {scan.subject.labels.get(LABEL_LOCK_CHECKSUM), described.lock if described else None}
    if checksums - {None, f"sha256:{tree.sha256(LOCK_PATH)}"}:
        message = "the embedded lock is not the one that the image was built from"
        yield _finding("error", message, _WHY, "rebuild it", files=[LOCK_PATH])
    patched = described.patched if described else ()
    undone = [p for p in patched if not tree.exists(p.path) or tree.sha256(p.path) not in (None, p.sha256)]
    if undone:
        packages = sorted({each.package for each in undone})
        message = f"files that the build patched in {first_few(packages)} have changed since"
        fix = "rebuild it: installing that package again undoes the patch"
        yield _finding("error", message, _WHY, fix, packages, [each.path for each in undone])


def _tag(scan: Scan, reference: Reference) -> Iterator[Finding]:
    tag, inventory = (reference.tag or "").lower(), scan.subject.inventory
    stack = inventory.packages.get(scan.spec.stack.name)
    claims = []
    cuda, said = environment_cuda(inventory, scan.spec), _CUDA_IN_TAG.search(tag)
    if cuda and said and any(a != b for a, b in zip(said.groups(), cuda.split("."), strict=False) if a):
        claims.append((said[1] != cuda.split(".")[0], f"says {said[0]}, and the contents are CUDA {cuda}"))
    version, said = parsed(stack.version) if stack else None, _RELEASE_IN_TAG.match(tag)
    # Another project's image has that project's version in its tag.
    ours = reference.path.rpartition("/")[2] == scan.spec.stack.name
    if ours and version and said and parsed(said[1]) != parsed(version.public):
        claims.append((not version.is_devrelease, f"says {said[1]}, and {scan.spec.stack.name} is {version}"))
    for arch, machine in MACHINES.items():
        if inventory.arch not in (None, arch) and re.search(rf"(^|[-_.])({arch}|{machine})($|[-.])", tag):
            claims.append((True, f"says {arch}, and the contents are {inventory.arch}"))
    for certain, claim in claims:
        message, fix = f"the tag {reference.tag} {claim}", "tag it for what it holds, or rebuild it"
        yield _finding("error" if certain else "warning", message, _WHY, fix)


def _asked_for(scan: Scan) -> Iterator[Finding]:
    inventory, target = scan.subject.inventory, scan.target
    stack = inventory.packages.get(scan.spec.stack.name)
    version = parsed(stack.version) if stack and not inventory.lock else None
    release = inventory.lock.target.release if inventory.lock else version and str(version)
    parts = [("release", release, target.release), ("Python", inventory.python, target.python)]
    for name, found, wanted in parts:
        if found and not _same(wanted, str(found)):
            message = f"the target's {name} is {wanted}, and the contents have {found}"
            yield _finding("error", message, _WHY, "check another subject, or name another target")
