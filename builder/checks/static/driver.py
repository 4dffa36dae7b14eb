"""`driver`: the host's libcuda is the one that loads, and is new enough. docs/drivers.md has the sources."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from builder.binary.compat import CompatNote
from builder.binary.fatbin import runs_on
from builder.checks.report import Reporter, first_few
from builder.checks.static.nvidia_require import Host, holds, numbers, requirements
from builder.checks.static.scan import Scan
from builder.findings import Finding, Severity
from builder.inventory.builds import cuda_of_driver, driver_floor, first_driver, major_of

_TOOLKIT_COMPAT = "/usr/local/cuda/compat/libcuda.so.*.*"
_ANY = 10**9
_LIBCUDA = "libcuda.so.1"
_CAPABILITIES = "NVIDIA_DRIVER_CAPABILITIES"
_OFF_THE_PATH = "take {} off LD_LIBRARY_PATH and out of /etc/ld.so.conf.d, and run ldconfig"
_finding = Reporter("driver")


def check_driver(scan: Scan) -> Iterator[Finding]:
    libcuda = scan.loader.search(_LIBCUDA) if scan.subject.whole_system else None
    is_compat = libcuda is not None and "compat" in (scan.subject.tree.real(libcuda) or "")
    if libcuda and not (is_compat and scan.driver and _oldest_branch(scan)):
        yield from _outranks_host(scan, libcuda, is_compat)
    yield from _judge_version(scan, _find_compat(scan, libcuda if is_compat else None))
    if scan.subject.kind == "image":
        yield from _driver_mounts(scan)


def _searched(scan: Scan) -> set[str]:
    """The folders on LD_LIBRARY_PATH, and ldconfig's. Container runtimes run it after mounting the driver."""
    tree = scan.subject.tree
    texts = (tree.text(file) or "" for file in ["/etc/ld.so.conf", *tree.glob("/etc/ld.so.conf.d/*.conf")])
    lines = (line.partition("#")[0].strip() for text in texts for line in text.splitlines())
    folders = [*scan.loader.library_path, *(line for line in lines if line.startswith("/"))]
    return {posixpath.normpath(folder) for folder in folders if folder}


def _outranks_host(scan: Scan, libcuda: str, compat: bool) -> Iterator[Finding]:
    folder = posixpath.normpath(posixpath.dirname(libcuda))
    stub = "stub" in f"{libcuda} {scan.subject.tree.real(libcuda)}"
    if not (stub or compat) and scan.subject.kind != "image":
        return  # The root file system of a GPU host, or of a container on one.
    kind = "a stub" if stub else "a forward-compatibility build" if compat else "a copy"
    severity: Severity = "error" if (stub or compat) and folder in _searched(scan) else "warning"
    message = f"{kind} of {_LIBCUDA} is on the loader's path, and can outrank the host's"
    why = "a stub finds no GPU" if stub else "beside a newer driver, CUDA fails to start with error 803"
    fix = _OFF_THE_PATH.format(folder) if stub or compat else f"remove {libcuda}"
    yield _finding(severity, message, why, fix, scan.owners([libcuda]), [libcuda])


def _driver_mounts(scan: Scan) -> Iterator[Finding]:
    if unsearched := [folder for folder in scan.spec.checks.driver_mounts if folder not in _searched(scan)]:
        message = f"the loader does not search {', '.join(unsearched)}"
        why = f"some hosts mount the driver there, and {_LIBCUDA} is then not found"
        yield _finding("warning", message, why, f"add {':'.join(unsearched)} to LD_LIBRARY_PATH")
    capabilities = scan.subject.env.get(_CAPABILITIES)
    if capabilities and not {"all", "compute"} & {each.strip() for each in capabilities.split(",")}:
        message = f"{_CAPABILITIES} is {capabilities}, without compute"
        why = f"NVIDIA's container runtime then does not mount {_LIBCUDA}"
        yield _finding("error", message, why, f"set {_CAPABILITIES}=compute,utility")


@dataclass(frozen=True, kw_only=True)
class Compat:
    """A forward-compatibility libcuda that would load in place of the host's."""

    path: str
    branch: int | None
    """The library's own driver branch, if its file name has one."""
    note: CompatNote | None
    on_path: bool
    """Whether the loader finds it. If not, it loads only under NVIDIA's container toolkit."""


def _find_compat(scan: Scan, on_path: str | None) -> Compat | None:
    """Returns the compat library at `on_path`, or that which the toolkit enables for an older driver."""
    tree = scan.subject.tree
    found = [on_path] if on_path else list(tree.glob(_TOOLKIT_COMPAT))
    if len(found) != 1 or not (real := tree.real(found[0])):
        return None
    named = re.fullmatch(r"libcuda\.so\.([0-9]{3,4})\.[0-9.]+", posixpath.basename(real))
    branch, elf = int(named[1]) if named else None, tree.binaries.get(real)
    if not on_path and not (branch and scan.branch and scan.branch < branch):
        return None
    return Compat(path=found[0], branch=branch, note=elf.compat if elf else None, on_path=bool(on_path))


def _oldest_branch(scan: Scan) -> int | None:
    """Returns the oldest branch that runs the target's CUDA with no forward compatibility."""
    exact = scan.spec.cuda.get(scan.target.cuda)
    return exact.driver if exact else driver_floor(scan.target.cuda, scan.spec)


def _judge_version(scan: Scan, compat: Compat | None) -> Iterator[Finding]:
    cuda, floor = scan.target.cuda, _oldest_branch(scan)
    found: list[Finding] = []
    if floor is None:
        message = f"constraints/ does not say which driver CUDA {cuda} needs"
        found.append(_finding("skipped", message, fix="declare it under [cuda]"))
    elif scan.branch is None:
        least, full = max(floor, _gpu_floor(scan)), first_driver(scan.spec, cuda) or 0
        more = f", and {full} for the PTX and every feature of CUDA {cuda}" * (full > least)
        fix = "pass --driver to judge for one"
        found.append(_finding("note", f"the host needs driver {least} or later{more}", fix=fix))
    else:
        found += _on_branch(scan, scan.branch, floor, compat)
    yield from found
    yield from _toolkit_requirements(scan, floor, failed=any(each.severity == "error" for each in found))


def _on_branch(scan: Scan, branch: int, floor: int, compat: Compat | None) -> Iterator[Finding]:
    cuda, gpu_floor = scan.target.cuda, _gpu_floor(scan)
    if branch < gpu_floor:
        message = f"{scan.target.gpu} needs driver {gpu_floor} or later, and the host has {branch}"
        why = "the kernel's driver must know the GPU, and no library in an image replaces it"
        yield _finding("error", message, why, f"upgrade the driver to {max(floor, gpu_floor)} or later")
        return
    refusal = _refusal(scan, branch, floor, compat) if compat else None
    too_old = f"CUDA {cuda} needs driver {floor} or later, and the host has {branch}"
    upgrade = f"upgrade the driver to {floor}, or use an image for an older CUDA"
    if branch < floor and compat and not refusal:
        yield _finding("warning", too_old, _compat_conditions(scan, compat), upgrade, files=[compat.path])
    elif branch < floor:
        why = "CUDA fails to start: `driver version is insufficient for CUDA runtime version`"
        why = f"the image's forward-compatibility libcuda does not help: {refusal}" if refusal else why
        yield _finding("error", too_old, why, upgrade, files=[compat.path] if compat else [])
        return
    elif compat and (refusal or compat.on_path):
        yield _shadows_host(branch, compat, refusal)
    in_use = compat.branch if compat and compat.branch and not refusal else max(branch, floor)
    yield from _minor_version(scan, in_use)


def _refusal(scan: Scan, branch: int, floor: int, compat: Compat) -> str | None:
    """Returns why the compat library cannot run the target on this host, if anything is known against it."""
    note, brand = compat.note, scan.gpu.brand if scan.gpu else None
    if compat.branch and compat.branch < branch:
        return f"it is from driver {compat.branch}, and beside a newer one CUDA fails with error 803"
    if compat.branch and compat.branch < floor:
        return f"it is from driver {compat.branch}, which is too old as well"
    if note and note.branches and branch not in note.branches:
        return f"it supports drivers {', '.join(map(str, note.branches))}, and not {branch}"
    if brand and (brand not in note.brands if note and note.brands else brand == "geforce"):
        return f"it does not support {scan.target.gpu}, a {brand} GPU, where CUDA fails with error 804"
    return None


def _compat_conditions(scan: Scan, compat: Compat) -> str:
    """Returns what must hold for the image to run on its compat library."""
    parts = ["it rests on the image's forward-compatibility libcuda"]
    if not compat.on_path:
        parts.append("NVIDIA's container toolkit enables that, and other ways to run a container may not")
    if not (compat.note and compat.note.branches):
        parts.append("that library does not list the drivers that it supports, so this one may not be")
    if not (scan.gpu and scan.gpu.brand):
        parts.append("it needs a data-centre GPU, or one of a few professional ones")
    return "; ".join(parts)


def _shadows_host(branch: int, compat: Compat, refusal: str | None) -> Finding:
    folder, library = posixpath.dirname(compat.path), "forward-compatibility libcuda"
    if compat.on_path:
        message = f"a {library} is on the loader's path, and shadows driver {branch}"
        needless = "the host does not need it, and with any driver newer than it CUDA fails with error 803"
        why, fix, certain = refusal or needless, _OFF_THE_PATH.format(folder), refusal or not compat.branch
    else:
        unlisted = bool(compat.note and compat.note.branches and branch not in compat.note.branches)
        message = f"NVIDIA's container toolkit loads the {library} in place of driver {branch}"
        why = f"{refusal}" + "; from version 1.20 the toolkit leaves it out" * unlisted
        fix, certain = f"remove {folder}, or upgrade the driver to {compat.branch}", not unlisted
    return _finding("error" if certain else "warning", message, why, fix, files=[compat.path])


def _minor_version(scan: Scan, branch: int) -> Iterator[Finding]:
    """Yields a warning if the libcuda that loads is for an older minor version of the target's CUDA."""
    cuda, has = scan.target.cuda, cuda_of_driver(scan.spec, branch)
    if has is None or numbers(has) >= numbers(cuda):
        return
    if branch > max(map(int, scan.spec.drivers)):
        message = f"constraints/ does not say whether driver {branch} has all of CUDA {cuda}"
        yield _finding("skipped", message, fix="declare it under [drivers]")
        return
    ptx_only = [
        path
        for path, elf in scan.binaries.items()
        if (gpu := scan.gpu) and runs_on(elf.gpu_code, gpu.sm) and not scan.roots.get(path)
        if not runs_on((code for code in elf.gpu_code if code.startswith("sm_")), gpu.sm)
    ]
    message = f"driver {branch} is for CUDA {has}, and runs CUDA {cuda} by minor version compatibility"
    if named := first_few(scan.owners(ptx_only) or ptx_only):
        message += f"; {named} may fail, having only PTX for {scan.target.gpu}"
    why = f"machine code runs, but PTX from a toolkit newer than {has} does not load, and newer calls fail"
    fix = f"upgrade the driver to {first_driver(scan.spec, cuda) or f'one for CUDA {cuda}'} or later"
    yield _finding("warning", message, why, fix, scan.owners(ptx_only), ptx_only)


def _toolkit_requirements(scan: Scan, floor: int | None, *, failed: bool) -> Iterator[Finding]:
    """Yields a finding for each variable by which NVIDIA's container toolkit would judge a host otherwise."""
    asked, host = requirements(scan.subject.env), _host(scan, scan.driver)
    right = f"set NVIDIA_REQUIRE_CUDA='cuda>={scan.major}.0'"
    for name, expression in asked.items():
        try:
            answer = holds(expression, host)
        except ValueError as term:
            message = f"NVIDIA's container toolkit cannot read `{str(term)[:80]}` in {name}"
            fix = f"correct {name}, or unset it"
            yield _finding("error", message, "it does not start the container", fix)
            return
        if answer is False and not failed:
            refused = " with ".join(filter(None, [scan.driver and f"driver {scan.driver}", scan.target.gpu]))
            why = f"it asks for {first_few(expression.split(), 1)}. Only the toolkit's CDI modes ignore that"
            fix = "upgrade the driver" if name == "NVIDIA_REQUIRE_CUDA" else right
            fix += ", or run with NVIDIA_DISABLE_REQUIRE=1"
            yield _finding("error", f"NVIDIA's container toolkit refuses {refused}, by {name}", why, fix)
        elif answer is None and scan.driver and not failed:
            message = f"whether the host meets {name} depends on its GPU, or on more of its driver's version"
            yield _finding("skipped", message, fix="pass --gpu, and the whole version to --driver")
    tree = scan.subject.tree
    if asked and floor and not tree.glob(_TOOLKIT_COMPAT) and not scan.loader.search(_LIBCUDA):
        older = [each for each in sorted(scan.spec.drivers, key=int) if int(each) < floor]
        if admitted := [each for each in older if _admits(asked, _host(scan, each))]:
            message = f"{' and '.join(asked)} lets in drivers that cannot run CUDA {scan.major}"
            why = f"on {first_few(admitted, 12)} the container starts, and then CUDA fails"
            yield _finding("warning", message, why, right)


def _admits(asked: dict[str, str], host: Host) -> bool:
    try:
        return all(holds(expression, host) is not False for expression in asked.values())
    except ValueError:
        return False


def _host(scan: Scan, driver: str | None) -> Host:
    spec, gpu = scan.spec, scan.gpu
    sm = numbers(f"{gpu.sm // 10}.{gpu.sm % 10}") if gpu else None
    versions = cudas = None
    if driver:
        branch = major_of(driver)
        versions = (numbers(driver), numbers(driver if "." in driver else f"{driver}.{_ANY}"))
        if cuda := cuda_of_driver(spec, branch):
            cudas = (numbers(cuda), numbers(cuda) if branch <= max(map(int, spec.drivers)) else (_ANY,))
        elif branch >= (_oldest_branch(scan) or _ANY):  # With no [drivers], that is all that is known.
            cudas = ((scan.major,), (_ANY,))
    return Host(driver=versions, cuda=cudas, arch=(sm, sm) if sm else None, brand=gpu.brand if gpu else None)


def _gpu_floor(scan: Scan) -> int:
    return (first_driver(scan.spec, scan.gpu.first_cuda) if scan.gpu else None) or 0
