"""`linkage`: every library that a file needs is found, for the right CPU and the right CUDA major."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from builder.binary.cuda import cuda_major
from builder.checks.linking import Linking
from builder.checks.report import some
from builder.findings import Finding, Severity
from builder.inventory.builds import pinned, twins

_GLIBC = re.compile(r"ld-linux|lib(c|m|mvec|dl|pthread|rt|util|resolv)\.so")

Needs = dict[str, set[str]]
"""For each library, the files that cannot find it."""


def check_linkage(linking: Linking) -> Iterator[Finding]:
    case = linking.case
    yield from _unloadable(linking)
    other_major: dict[str, Needs] = defaultdict(lambda: defaultdict(set))
    missing: dict[bool, Needs] = defaultdict(lambda: defaultdict(set))
    excused: dict[str, set[str]] = defaultdict(set)
    unknown: set[str] = set()
    for load in linking.loads:
        for needer, name in load.process.missing:
            wrong_major = cuda_major(name) not in (None, case.major)
            if case.is_driver(name):
                continue
            if not wrong_major and not case.subject.whole_system:
                unknown.update([] if load.excuse or name in linking.copies else [name])
            elif load.excuse:
                excused[load.excuse].add(load.root)
            elif wrong_major:
                other_major[case.subject.owner(needer.path) or ""][name].add(needer.path)
            else:
                missing[linking.is_packaged(load.root)][name].add(needer.path)
    yield from (_other_major(linking, needs) for needs in other_major.values())
    for packaged, needs in missing.items():
        yield from _missing(linking, needs, "error" if packaged else "warning")
    yield from _import_order(linking)
    if unknown := {name for name in unknown if not _GLIBC.match(name)}:
        yield Finding(
            check="linkage",
            severity="note",
            message=f"a bare folder does not show if the system has {some(sorted(unknown), 20)}",
            fix="check the image or the root file system that it is used in",
        )
    if excused:
        files = sorted(path for paths in excused.values() for path in paths)
        yield Finding(
            check="linkage",
            severity="note",
            message=f"{count(files)} that nothing depends on cannot be loaded",
            packages=case.owners(files),
            files=tuple(files),
            why="\n".join(f"{some(case.owners(paths))}: {reason}" for reason, paths in excused.items()),
        )


def count(files: Iterable[str]) -> str:
    number = len(list(files))
    return f"{number} file{'s' * (number != 1)}"


def _files(needs: Needs) -> tuple[str, ...]:
    return tuple(sorted(set().union(*needs.values())))


def _unloadable(linking: Linking) -> Iterator[Finding]:
    """Files that are damaged, or for another CPU where their package has none for this one."""
    case, arch = linking.case, linking.case.aim.target.arch
    brought = {each.path for load in linking.loads if not load.excuse for each in load.process.added}
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, elf in case.binaries.items():
        distribution = case.subject.distribution_of(path)
        if elf.damage and path in brought:
            groups[case.subject.owner(path) or "", f"cannot be loaded: {elf.damage}"].append(path)
        elif elf.machine != arch and distribution and not linking.roots.get(path):
            native = case.subject.native[distribution.name].values()
            portable = distribution.tags and all(tag.endswith("-any") for tag in distribution.tags)
            if not portable and all(each.machine != arch for each in native):
                groups["", f"is for {elf.machine}, and the target is {arch}"].append(path)
    for (_, problem), files in groups.items():
        packages = case.owners(files)
        yield Finding(
            check="linkage",
            severity="error",
            message=f"{case.short(files[0])} {problem}",
            packages=packages,
            files=tuple(files),
            why="the loader refuses such a file, so whatever imports or runs it fails",
            fix=f"install {some(packages) or 'it'} again, from a build for {arch}",
        )


def _other_major(linking: Linking, needs: Needs) -> Finding:
    case, files = linking.case, _files(needs)
    inventory, packages = case.subject.inventory, case.owners(files)
    fix = f"install a build of {some(packages) or 'it'} for CUDA {case.major}"
    for name in filter(inventory.packages.__contains__, packages):
        if others := twins(name, inventory):
            fix = f"pip install --force-reinstall --no-deps {' '.join(map(pinned, others))}"
    return Finding(
        check="linkage",
        severity="error",
        message=f"{case.called(files[0])} needs {some(sorted(needs))}, and the target is CUDA {case.major}",
        packages=packages,
        files=files,
        why=f"it was built for CUDA {cuda_major(min(needs))}. Adding that runtime would put two in a process",
        fix=fix,
    )


def _missing(linking: Linking, needs: Needs, severity: Severity) -> Iterator[Finding]:
    """Libraries that the same packages lack make one finding, as one command gets them all."""
    case = linking.case
    groups: dict[tuple[str, ...], Needs] = defaultdict(dict)
    for name, paths in sorted(needs.items()):
        groups[case.owners(paths)][name] = paths
    for packages, group in groups.items():
        files = _files(group)
        yield Finding(
            check="linkage",
            severity=severity,
            message=f"the loader cannot find {some(group, 6)}, for {some(packages) or some(files)}",
            packages=packages,
            files=files,
            why="loading such a file fails with `cannot open shared object file`",
            fix=_how_to_get(linking, list(group)),
        )


def provider(library: str, table: Mapping[str, str]) -> str | None:
    return next((package for glob, package in table.items() if fnmatchcase(library, glob)), None)


def _how_to_get(linking: Linking, libraries: list[str]) -> str:
    known, installed = linking.case.spec.checks, linking.case.subject.distributions
    ways: dict[str, list[str]] = defaultdict(list)
    for name in libraries:
        if package := provider(name, known.apt):
            ways["apt-get install {}"].append(package)
        elif name in linking.copies:
            ways["put {} on LD_LIBRARY_PATH"].append(posixpath.dirname(linking.copies[name][0]))
        elif package := provider(name, known.wheels):
            ways["install a CUDA build of {}" if package in installed else "pip install {}"].append(package)
        else:
            ways["install what `apt-file search` names for {}"].append(name)
    return "; ".join(way.format(" ".join(dict.fromkeys(names))) for way, names in ways.items())


def _import_order(linking: Linking) -> Iterator[Finding]:
    """The stack's own extension modules must also work as the first import."""
    case = linking.case
    if case.subject.kind != "image":
        return
    failing = {name for load in linking.loads for _, name in load.process.missing}
    modules = (module for part in case.spec.components.values() for module in part.imports)
    for module in modules:
        patterns = (f"{site}/{module.replace('.', '/')}.*so" for site in case.subject.environment.sites)
        for path in (path for pattern in patterns for path in case.subject.tree.glob(pattern)):
            late = sorted({n for _, n in linking.cold(path).missing if not case.is_driver(n)} - failing)
            if late and path in case.binaries and not linking.roots.get(path):
                yield Finding(
                    check="linkage",
                    severity="warning",
                    message=f"`import {module}` finds {some(late)} only if another import has loaded it",
                    packages=case.owners([path]),
                    files=(path,),
                    why="it fails as the first import of a process",
                    fix=_how_to_get(linking, late),
                )
