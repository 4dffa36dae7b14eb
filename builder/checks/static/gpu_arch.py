"""`gpu-arch`: every kernel library has code that the GPU can run."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from builder.binary.fatbin import in_order, runs_on
from builder.checks.report import count_files, first_few
from builder.checks.static.scan import Scan
from builder.findings import Finding, Severity
from builder.spec.target import Gpu

_NAMED_FOR_A_GPU = re.compile(r"sm_?\d{2,3}")


def check_gpu_arch(scan: Scan) -> Iterator[Finding]:
    target = scan.target
    if target.gpu and (mismatch := _wrong_host(scan, target.gpu)):
        yield mismatch
        return
    gpus = {
        name: gpu
        for name, gpu in scan.spec.gpus.items()
        if name == target.gpu or (not target.gpu and gpu.fits(target.arch, target.cuda))
    }
    unusable: set[str] = set()
    for (package, essential), libraries in _kernel_libraries(scan).items():
        lacking = {
            name: [path for paths in libraries for path in paths if not _covers(scan, paths, gpu)]
            for name, gpu in gpus.items()
        }
        lacking = {name: paths for name, paths in lacking.items() if paths}
        if lacking:
            severity: Severity = "warning" if essential else "note"
            if len(lacking) == len(gpus):
                useless = target.gpu and len(lacking[target.gpu]) == sum(map(len, libraries))
                severity = "error" if essential or useless else "warning"
            yield _no_code(scan, package, lacking, severity)
            unusable.update(lacking if essential else ())
    yield from _backends_without_code(scan)
    if usable := [name for name in gpus if name not in unusable and not target.gpu]:
        message = f"no GPU was named; the stack's kernels allow {', '.join(usable)}"
        yield Finding(check="gpu-arch", severity="note", message=message, fix="pass --gpu to judge for one")


def _backends_without_code(scan: Scan) -> Iterator[Finding]:
    name = scan.target.gpu
    reasons = {
        path: reason
        for path, exemption in scan.linking.roots.items()
        if name
        and not exemption
        and scan.binaries[path].gpu_code
        and not _covers(scan, [path], scan.spec.gpus[name])
        if (reason := scan.reason_in(scan.spec.checks.gpu_specific, path))
    }
    if reasons:
        yield Finding(
            check="gpu-arch",
            severity="note",
            message=f"no code for {name} was seen in {count_files(reasons)} that need not have any",
            packages=scan.owners(reasons),
            files=tuple(reasons),
            why="\n".join(sorted({f"{scan.subject.owner(path)}: {why}" for path, why in reasons.items()})),
        )


def _wrong_host(scan: Scan, name: str) -> Finding | None:
    gpu, target = scan.spec.gpus[name], scan.target
    if gpu.fits(target.arch, target.cuda):
        return None
    if target.arch in gpu.arch:
        needs, has = f"CUDA {gpu.first_cuda} or later", f"CUDA {target.cuda}"
    else:
        needs, has = " or ".join(gpu.arch), target.arch
    return Finding(
        check="gpu-arch",
        severity="error",
        message=f"{name} needs {needs}, and this is built for {has}",
        why=f"it cannot run on a {name} host",
        fix=f"use a build for {needs}",
    )


def _kernel_libraries(scan: Scan) -> dict[tuple[str, bool], list[list[str]]]:
    """Returns groups of same-named files with GPU code, by package and whether the stack needs them."""
    stack_loads = [
        load
        for load in scan.linking.loads
        if not load.exemption and scan.spec.component_of(scan.subject.owner(load.root) or "")
    ]
    needed = {each.path for load in stack_loads for each in load.process.added}
    alternatives: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path in dict.fromkeys((*scan.linking.roots, *sorted(needed))):
        elf = scan.subject.tree.binaries[path]
        if (
            elf.gpu_code
            and not scan.linking.roots.get(path)
            and (path in needed or scan.linking.is_packaged(path))
        ):
            alternatives[scan.subject.owner(path) or "", posixpath.basename(path)].append(path)
    found: dict[tuple[str, bool], list[list[str]]] = defaultdict(list)
    for (package, name), paths in alternatives.items():
        if not _NAMED_FOR_A_GPU.search(name) and not scan.reason_in(scan.spec.checks.gpu_specific, paths[0]):
            essential = bool(scan.spec.component_of(package) or needed.intersection(paths))
            found[package, essential].append(paths)
    return found


def _covers(scan: Scan, alternatives: list[str], gpu: Gpu) -> bool:
    return any(runs_on(scan.subject.tree.binaries[path].gpu_code, gpu.sm) for path in alternatives)


def _no_code(scan: Scan, package: str, lacking: dict[str, list[str]], severity: Severity) -> Finding:
    files = sorted({path for paths in lacking.values() for path in paths})
    codes = in_order(code for path in files for code in scan.subject.tree.binaries[path].gpu_code)
    sms = first_few(dict.fromkeys(f"sm_{scan.spec.gpus[name].sm}" for name in lacking), 8)
    return Finding(
        check="gpu-arch",
        severity=severity,
        message=f"{scan.label(files[0])} has no code for {first_few(lacking, 8)} ({sms})",
        packages=scan.owners(files),
        files=tuple(files),
        why=f"it has {', '.join(codes)}, so a launch fails with `no kernel image is available`",
        fix=f"install a build of {package or 'it'} for {sms}",
    )
