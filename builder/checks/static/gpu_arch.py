"""`gpu-arch`: every kernel library has code that the GPU can run."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from builder.binary.fatbin import in_order, runs_on
from builder.checks.report import Reporter, count_files, first_few
from builder.checks.static.scan import Scan
from builder.findings import Finding, Severity
from builder.spec.target import Gpu

_NAMED_FOR_A_GPU = re.compile(r"sm_?\d{2,3}")
_finding = Reporter("gpu-arch")


def check_gpu_arch(scan: Scan) -> Iterator[Finding]:
    target, gpus = scan.target, scan.gpus
    if scan.gpu and not scan.gpu.fits(target.arch, target.cuda):
        needs, has = " or ".join(scan.gpu.arch), str(target.arch)
        if target.arch in scan.gpu.arch:
            needs, has = f"CUDA {scan.gpu.first_cuda} or later", f"CUDA {target.cuda}"
        message = f"{target.gpu} needs {needs}, and this is built for {has}"
        yield _finding("error", message, f"it cannot run on a {target.gpu} host", f"use a build for {needs}")
        return
    unusable: set[str] = set()
    for (package, essential), libraries in _kernel_libraries(scan).items():
        lacking = {
            name: files
            for name, gpu in gpus.items()
            if (files := [path for paths in libraries if not _covers(scan, paths, gpu) for path in paths])
        }
        if lacking:
            severity: Severity = "warning" if essential else "note"
            if len(lacking) == len(gpus):
                useless = target.gpu and len(lacking[target.gpu]) == sum(map(len, libraries))
                severity = "error" if essential or useless else "warning"
            yield _no_code(scan, package, lacking, severity)
            unusable.update(lacking if essential else ())
    if scan.gpu:
        yield from _backends_without_code(scan, scan.gpu)
    elif usable := [name for name in gpus if name not in unusable]:
        message = f"no GPU was named; the stack's kernels allow {', '.join(usable)}"
        yield _finding("note", message, fix="pass --gpu to judge for one")


def _backends_without_code(scan: Scan, gpu: Gpu) -> Iterator[Finding]:
    kernels = (path for path, exempt in scan.roots.items() if not exempt and scan.binaries[path].gpu_code)
    lacking = (path for path in kernels if not _covers(scan, [path], gpu))
    if reasons := {p: why for p in lacking if (why := scan.reason_in(scan.spec.checks.gpu_specific, p))}:
        message = f"no code for {scan.target.gpu} was seen in {count_files(reasons)} that need not have any"
        why = "\n".join(sorted({f"{scan.subject.owner(path)}: {each}" for path, each in reasons.items()}))
        yield _finding("note", message, why, packages=scan.owners(reasons), files=reasons)


def _kernel_libraries(scan: Scan) -> dict[tuple[str, bool], list[list[str]]]:
    """Returns groups of same-named files with GPU code, by package and whether the stack needs them."""
    owner, component_of = scan.subject.owner, scan.spec.component_of
    of_stack = (load for load in scan.loads if not load.exemption and component_of(owner(load.root) or ""))
    needed = {each.path for load in of_stack for each in load.process.added}
    alternatives: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path in dict.fromkeys((*scan.roots, *sorted(needed))):
        has_kernels = scan.subject.tree.binaries[path].gpu_code and not scan.roots.get(path)
        if has_kernels and (path in needed or scan.is_packaged(path)):
            alternatives[owner(path) or "", posixpath.basename(path)].append(path)
    found: dict[tuple[str, bool], list[list[str]]] = defaultdict(list)
    for (package, name), paths in alternatives.items():
        if not _NAMED_FOR_A_GPU.search(name) and not scan.reason_in(scan.spec.checks.gpu_specific, paths[0]):
            found[package, bool(component_of(package) or needed.intersection(paths))].append(paths)
    return found


def _covers(scan: Scan, alternatives: list[str], gpu: Gpu) -> bool:
    return any(runs_on(scan.subject.tree.binaries[path].gpu_code, gpu.sm) for path in alternatives)


def _no_code(scan: Scan, package: str, lacking: dict[str, list[str]], severity: Severity) -> Finding:
    files = sorted({path for paths in lacking.values() for path in paths})
    codes = in_order(code for path in files for code in scan.subject.tree.binaries[path].gpu_code)
    sms = first_few(dict.fromkeys(f"sm_{scan.spec.gpus[name].sm}" for name in lacking), 8)
    message = f"{scan.label(files[0])} has no code for {first_few(lacking, 8)} ({sms})"
    why = f"it has {', '.join(codes)}, so a launch fails with `no kernel image is available`"
    fix = f"install a build of {package or 'it'} for {sms}"
    return _finding(severity, message, why, fix, scan.owners(files), files)
