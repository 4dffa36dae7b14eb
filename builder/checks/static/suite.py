"""Every check that only reads files, and one finding for each cause."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from builder import progress
from builder.binary.cuda import is_renamed
from builder.checks.rules.judge import judge, judge_variables
from builder.checks.static.cudart import check_cudart
from builder.checks.static.driver import check_driver
from builder.checks.static.files import check_files
from builder.checks.static.gpu_arch import check_gpu_arch
from builder.checks.static.linkage import check_cuda_major, check_linkage
from builder.checks.static.lock import check_lock
from builder.checks.static.scan import Scan
from builder.checks.static.startup import check_caches, check_jit, check_offline, check_programs
from builder.checks.static.symbols import check_symbols
from builder.findings import Finding
from builder.inventory.builds import NO_CUDA
from builder.inventory.model import Inventory
from builder.inventory.subject import cuda_of

# Each check that reads files, by its id. `cudart` and `rules` come before them, in `_cuda_and_rules`.
STATIC_CHECKS: dict[str, Callable[[Scan], Iterable[Finding]]] = {
    "linkage": check_linkage,
    "symbols": check_symbols,
    "files": check_files,
    "lock": check_lock,
    "jit": check_jit,
    "gpu-arch": check_gpu_arch,
    "caches": check_caches,
    "driver": check_driver,
    "offline": check_offline,
    "recipe": check_programs,
}


def run_static(scan: Scan, only: Collection[str]) -> list[Finding]:
    checks = {name: check for name, check in STATIC_CHECKS.items() if name in only}
    with progress.bar("Static checks", 1 + len(checks)) as bar:
        bar.update(detail="cudart, rules")
        findings = _cuda_and_rules(scan, only)
        for done, (name, check) in enumerate(checks.items(), 1):
            bar.update(done=done, detail=name)
            findings += check(scan)
    return findings


def _cuda_and_rules(scan: Scan, only: Collection[str]) -> list[Finding]:
    """Returns the findings on CUDA majors and rules. A fault that both show is reported once."""
    findings = list(check_cudart(scan)) if "cudart" in only else []
    findings += check_cuda_major(scan) if "linkage" in only else ()
    if not {"rules", "cudart", "linkage"}.intersection(only):
        return findings
    listed = judge(_for_rules(scan), scan.spec, scan.target)
    findings = merge(findings, [finding for finding in listed if finding.check in only], take_fix=True)
    if "rules" in only and scan.subject.kind == "image":  # Nothing else records its variables.
        inventory = replace(scan.subject.inventory, env=scan.subject.env)
        findings += judge_variables(inventory, scan.spec, scan.target)
    return findings


def merge(findings: list[Finding], further: Iterable[Finding], *, take_fix: bool = False) -> list[Finding]:
    """Joins two lists. A further finding is dropped if its check, severity and packages are listed."""
    merged = list(findings)
    for other in further:
        for number, known in enumerate(findings):
            alike = (known.check, known.severity) == (other.check, other.severity)
            if alike and other.packages and {*other.packages} <= {*known.packages}:
                if take_fix and {*other.packages} == {*known.packages}:
                    merged[number] = replace(known, fix=other.fix)
                break
        else:
            merged.append(other)
    return merged


def _for_rules(scan: Scan) -> Inventory:
    """Returns the inventory with each package's CUDA major as its files show it, exempt files aside."""
    inventory = scan.subject.inventory
    packages = dict(inventory.packages)
    for name, files in scan.subject.native.items():
        needed = (library for elf in files.values() for library in elf.needed)
        uses_gpu = any(elf.gpu_code or scan.needs_gpu(elf) for elf in files.values())
        cuda = cuda_of({path: elf for path, elf in files.items() if not scan.roots.get(path)})
        if name in scan.spec.needs_cuda and not uses_gpu:
            cuda = NO_CUDA
        elif any(each.startswith("libcudart") and is_renamed(each) for each in needed):
            cuda = scan.major  # It brings its own runtime, which is for `cudart` to judge.
        packages[name] = replace(packages[name], cuda=cuda)
    return replace(inventory, packages=packages)
