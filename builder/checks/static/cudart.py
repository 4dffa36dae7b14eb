"""`cudart`, from the files: one major of the CUDA runtime, and it is the target's."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator

from builder.binary.cuda import cuda_major, is_renamed
from builder.checks.report import first_few
from builder.checks.static.scan import Scan
from builder.findings import Finding, Severity
from builder.inventory.builds import major_of
from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.target import Target


def check_cudart(scan: Scan) -> Iterator[Finding]:
    by_name: dict[int, list[str]] = defaultdict(list)
    private: dict[tuple[str, int], list[str]] = defaultdict(list)
    for path, elf in scan.binaries.items():
        name = elf.soname or posixpath.basename(path)
        major = cuda_major(name) if name.startswith("libcudart") else None
        if major is None or elf.machine != scan.target.arch:
            continue
        if is_renamed(name):
            if major != scan.major and not scan.meant_for(path):
                private[scan.subject.owner(path) or "", major].append(path)
        elif _loads_by_name(scan, path, name):
            by_name[major].append(path)
    if stray := set(by_name) - {scan.major}:
        yield _wrong_runtimes(scan, by_name)
    for (package, major), files in private.items():
        yield _private_copy(scan, package, major, files)
    yield from _torch_and_toolkit(scan, one_cause=bool(stray))


def _loads_by_name(scan: Scan, path: str, name: str) -> bool:
    """Returns whether the loader finds this file, or it is in a wheel, where Python code looks for it."""
    if scan.in_site(path) or scan.subject.kind != "image":
        return True
    return scan.subject.tree.real(scan.loader.search(name) or "") == path


def _wrong_runtimes(scan: Scan, by_name: dict[int, list[str]]) -> Finding:
    files = [path for _, paths in sorted(by_name.items()) for path in paths]
    found = " and ".join(
        f"libcudart.so.{major} ({first_few(map(scan.label, paths))})"
        for major, paths in sorted(by_name.items())
    )
    stray = [path for major, paths in by_name.items() if major != scan.major for path in paths]
    if len(by_name) == 1:
        return Finding(
            check="cudart",
            severity="error",
            message=f"the only CUDA runtime is {found}, and the target is CUDA {scan.major}",
            packages=scan.owners(files),
            files=tuple(files),
            why=f"whatever was built for CUDA {scan.major} cannot load",
            fix=f"install the stack's CUDA {scan.major} builds, or check it with --cuda {min(by_name)}",
        )
    return Finding(
        check="cudart",
        severity="error",
        message=f"two CUDA runtimes load by name: {found}",
        packages=scan.owners(files),
        files=tuple(files),
        why="one process can end up with both, and some libraries abort on that",
        fix=f"do without {first_few(scan.owners(stray)) or first_few(stray)}, "
        "and leave the other CUDA libraries alone",
    )


def declaring_rule(spec: Spec, target: Target, lock: Lock | None, package: str, major: int) -> str | None:
    """Returns the id of the rule that gives the package a private runtime of this major, if any."""
    declared = [(each.rule, each.package, each.library) for each in (lock.private_runtimes if lock else ())]
    declared += [
        (rule.id, runtime.package, runtime.library)
        for rule in spec.rules_for(target)
        if (runtime := rule.private_runtime)
    ]
    return next((rule for rule, *what in declared if what == [package, f"libcudart.so.{major}"]), None)


def _private_copy(scan: Scan, package: str, major: int, files: list[str]) -> Finding:
    rule = declaring_rule(scan.spec, scan.target, scan.subject.inventory.lock, package, major)
    severity: Severity = "warning" if rule else "error"
    declared = f", as rule {rule} declares" if rule else ""
    native = f"install a build of {package or 'it'} for CUDA {scan.major}"
    return Finding(
        check="cudart",
        severity=severity,
        message=f"{scan.label(files[0])} has a private CUDA {major} runtime{declared}",
        packages=scan.owners(files),
        files=tuple(files),
        why=f"nothing else can load it by name, but it is mapped beside CUDA {scan.major} in one process",
        fix=f"to do without it, build with --without-rule {rule}"
        if rule
        else f"{native}, or declare a private-runtime for it in a rule",
        rule=rule,
    )


def _torch_and_toolkit(scan: Scan, *, one_cause: bool) -> Iterator[Finding]:
    subject = scan.subject
    torch, toolkit = subject.torch_cuda, subject.inventory.toolkit
    if torch and toolkit and major_of(torch) != major_of(toolkit) and not one_cause:
        nvcc = f"{subject.cuda_home}/bin/nvcc"
        yield Finding(
            check="cudart",
            severity="error",
            message=f"torch was built for CUDA {torch}, and the toolkit is CUDA {toolkit}",
            packages=("torch", *scan.owners([nvcc])),
            files=(nvcc,),
            why="kernels compiled at run time would link another runtime than the one that torch has loaded",
            fix=f"point CUDA_HOME at a CUDA {major_of(torch)} toolkit",
        )
