"""`cudart`, from the files: one major of the CUDA runtime, and it is the target's."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator

from builder.binary.cuda import cuda_major, is_renamed
from builder.checks.report import Reporter, first_few
from builder.checks.static.scan import Scan
from builder.findings import Finding
from builder.inventory.builds import major_of
from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.target import Target

_finding = Reporter("cudart")


def check_cudart(scan: Scan) -> Iterator[Finding]:
    subject = scan.subject
    by_name: dict[int, list[str]] = defaultdict(list)
    private: dict[tuple[str | None, int], list[str]] = defaultdict(list)
    for path, elf in scan.binaries.items():
        name = elf.soname or posixpath.basename(path)
        major = cuda_major(name) if name.startswith("libcudart") else None
        if major is None or elf.machine != scan.target.arch:
            continue
        if is_renamed(name):
            if major != scan.major and not scan.meant_for(path):
                private[subject.owner(path), major].append(path)
        elif _loads_by_name(scan, path, name):
            by_name[major].append(path)
    if stray := [path for major, paths in by_name.items() if major != scan.major for path in paths]:
        yield _wrong_runtimes(scan, dict(sorted(by_name.items())), stray)
    for (package, major), files in private.items():
        yield _private_copy(scan, package, major, files)
    torch, toolkit = subject.torch_cuda, subject.inventory.toolkit
    if torch and toolkit and major_of(torch) != major_of(toolkit) and not stray:  # Else both have one cause.
        nvcc = f"{subject.cuda_home}/bin/nvcc"
        message = f"torch was built for CUDA {torch}, and the toolkit is CUDA {toolkit}"
        why = "kernels compiled at run time would link another runtime than the one that torch has loaded"
        fix = f"point CUDA_HOME at a CUDA {major_of(torch)} toolkit"
        yield _finding("error", message, why, fix, ["torch", subject.owner(nvcc)], [nvcc])


def _loads_by_name(scan: Scan, path: str, name: str) -> bool:
    """Returns whether the loader finds this file, or it is in a wheel, where Python code looks for it."""
    if scan.in_site(path) or scan.subject.kind != "image":
        return True
    return scan.subject.tree.real(scan.loader.search(name) or "") == path


def _wrong_runtimes(scan: Scan, by_major: dict[int, list[str]], stray: list[str]) -> Finding:
    files = [path for paths in by_major.values() for path in paths]
    found = [f"libcudart.so.{n} ({first_few(map(scan.label, paths))})" for n, paths in by_major.items()]
    if len(found) == 1:
        message = f"the only CUDA runtime is {found[0]}, and the target is CUDA {scan.major}"
        why = f"whatever was built for CUDA {scan.major} cannot load"
        fix = f"install the stack's CUDA {scan.major} builds, or check it with --cuda {min(by_major)}"
    else:
        message = f"two CUDA runtimes load by name: {' and '.join(found)}"
        why = "one process can end up with both, and some libraries abort on that"
        fix = f"do without {first_few(scan.owners(stray) or stray)}, and leave the other CUDA libraries alone"
    return _finding("error", message, why, fix, scan.owners(files), files)


def declaring_rule(
    spec: Spec, target: Target, lock: Lock | None, package: str | None, major: int
) -> str | None:
    """Returns the id of the rule that gives the package a private runtime of this major, if any."""
    declared = [(each.rule, each.package, each.library) for each in (lock.private_runtimes if lock else ())]
    rules = spec.rules_for(target)
    declared += [(r.id, runtime.package, runtime.library) for r in rules if (runtime := r.private_runtime)]
    return next((rule for rule, *what in declared if what == [package, f"libcudart.so.{major}"]), None)


def _private_copy(scan: Scan, package: str | None, major: int, files: list[str]) -> Finding:
    message = f"{scan.label(files[0])} has a private CUDA {major} runtime"
    why = f"nothing else can load it by name, but it is mapped beside CUDA {scan.major} in one process"
    if rule := declaring_rule(scan.spec, scan.target, scan.subject.inventory.lock, package, major):
        message += f", as rule {rule} declares"
        fix = f"to do without it, build with --without-rule {rule}"
    else:
        native = f"install a build of {package or 'it'} for CUDA {scan.major}"
        fix = f"{native}, or declare a private-runtime for it in a rule"
    return _finding("warning" if rule else "error", message, why, fix, [package], files, rule=rule)
