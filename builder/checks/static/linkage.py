"""`linkage`: every library that a file needs is found, for the right CPU and the right CUDA major."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from builder.binary.cuda import cuda_major
from builder.checks.report import count_files, first_few
from builder.checks.static.scan import Scan
from builder.findings import Finding, Severity
from builder.inventory.builds import cuda_variants, pinned

_GLIBC = re.compile(r"ld-linux|lib(c|m|mvec|dl|pthread|rt|util|resolv)\.so")

Needs = dict[str, set[str]]
"""For each library, the files that cannot find it."""


def check_cuda_major(scan: Scan) -> Iterator[Finding]:
    """Yields an error for each package that needs a library of another CUDA major."""
    by_owner: dict[str | None, Needs] = defaultdict(lambda: defaultdict(set))
    for load in scan.linking.loads:
        for needer, name in load.process.missing:
            if not load.exemption and cuda_major(name) not in (None, scan.major):
                by_owner[scan.subject.owner(needer.path)][name].add(needer.path)
    return (_other_major(scan, needs) for needs in by_owner.values())


def check_linkage(scan: Scan) -> Iterator[Finding]:
    subject = scan.subject
    yield from _unloadable(scan)
    yield from _for_another_python(scan)
    missing: dict[Severity, Needs] = defaultdict(lambda: defaultdict(set))
    exempt: dict[str, set[str]] = defaultdict(set)
    unknown: set[str] = set()
    for load in scan.linking.loads:
        for needer, name in (each for each in load.process.missing if not scan.is_driver(each[1])):
            wrong_major = cuda_major(name) not in (None, scan.major)
            if load.exemption:
                if wrong_major or subject.whole_system:
                    exempt[load.exemption].add(load.root)
            elif wrong_major:
                continue
            elif subject.whole_system:
                # Only an image says which LD_LIBRARY_PATH it is run with.
                sure = scan.linking.is_packaged(load.root) and (
                    subject.kind == "image" or name not in scan.linking.copies
                )
                missing["error" if sure else "warning"][name].add(needer.path)
            elif name not in scan.linking.copies and not _GLIBC.match(name):
                unknown.add(name)
    for severity, needs in missing.items():
        yield from _missing(scan, needs, severity)
    yield from _unreadable_links(scan)
    yield from _import_order(scan)
    if unknown:
        yield Finding(
            check="linkage",
            severity="note",
            message="a venv or site-packages folder does not show whether the "
            f"system has {first_few(sorted(unknown), 20)}",
            fix="check the image or the root file system that it is used in",
        )
    if exempt:
        files = sorted(path for paths in exempt.values() for path in paths)
        yield Finding(
            check="linkage",
            severity="note",
            message=f"{count_files(files)} that nothing depends on cannot be loaded",
            packages=scan.owners(files),
            files=tuple(files),
            why="\n".join(f"{first_few(scan.owners(paths))}: {reason}" for reason, paths in exempt.items()),
        )


def _files(needs: Needs) -> tuple[str, ...]:
    return tuple(sorted(set().union(*needs.values())))


def _unloadable(scan: Scan) -> Iterator[Finding]:
    """Yields errors for damaged files, and for files for another CPU whose package has none for this one."""
    arch = scan.target.arch
    brought = {each.path for load in scan.linking.loads if not load.exemption for each in load.process.added}
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, elf in scan.binaries.items():
        distribution = scan.subject.distribution_of(path)
        if elf.damage and path in brought:
            groups[scan.subject.owner(path) or "", f"cannot be loaded: {elf.damage}"].append(path)
        elif elf.machine != arch and distribution and not scan.linking.roots.get(path):
            native = scan.subject.native[distribution.name].values()
            portable = distribution.tags and all(tag.endswith("-any") for tag in distribution.tags)
            if not portable and all(each.machine != arch for each in native):
                groups["", f"is for {elf.machine}, and the target is {arch}"].append(path)
    for (_, problem), files in groups.items():
        packages = scan.owners(files)
        yield Finding(
            check="linkage",
            severity="error",
            message=f"{scan.short(files[0])} {problem}",
            packages=packages,
            files=tuple(files),
            why="the loader refuses such a file, so whatever imports or runs it fails",
            fix=f"install {first_few(packages) or 'it'} again, from a build for {arch}",
        )


def _for_another_python(scan: Scan) -> Iterator[Finding]:
    python = scan.subject.environment.python
    built_for = {
        name: {tag.partition("-")[0] for tag in scan.subject.distributions[name].tags if "-cp3" in tag}
        for name in scan.subject.native
    }
    wrong = sorted(
        name
        for name, tags in built_for.items()
        if python and tags and f"cp{python.replace('.', '')}" not in tags
    )
    if wrong:
        yield Finding(
            check="linkage",
            severity="error",
            message=f"{first_few(wrong)} came from wheels for {first_few(built_for[wrong[0]])}, "
            f"and Python is {python}",
            packages=tuple(wrong),
            files=tuple(path for name in wrong for path in scan.subject.native[name]),
            why="Python does not import an extension that was built for another version",
            fix=f"install them again with Python {python}",
        )


def _unreadable_links(scan: Scan) -> Iterator[Finding]:
    """Yields a skip for libraries that are links out of the folder, as uv makes into its cache."""
    tree = scan.subject.tree
    links = (
        [] if scan.subject.whole_system else [p for p, n in tree.walk() if n.kind == "link" and ".so" in p]
    )
    if unread := sorted(path for path in links if path in scan.subject.claims and not tree.exists(path)):
        yield Finding(
            check="linkage",
            severity="skipped",
            message=f"{count_files(unread)} could not be read, as their links lead out of the folder",
            packages=scan.owners(unread),
            files=tuple(unread),
            fix="check a copy that holds the files themselves",
        )


def _other_major(scan: Scan, needs: Needs) -> Finding:
    files = _files(needs)
    inventory, packages = scan.subject.inventory, scan.owners(files)
    fix = f"install a build of {first_few(packages) or 'it'} for CUDA {scan.major}"
    for name in filter(inventory.packages.__contains__, packages):
        if others := cuda_variants(name, inventory):
            fix = f"pip install --force-reinstall --no-deps {' '.join(map(pinned, others))}"
    return Finding(
        check="linkage",
        severity="error",
        message=f"{scan.label(files[0])} needs {first_few(sorted(needs))}, "
        f"and the target is CUDA {scan.major}",
        packages=packages,
        files=files,
        why=f"it was built for CUDA {cuda_major(min(needs))}. Adding that runtime would put two in a process",
        fix=fix,
    )


def _missing(scan: Scan, needs: Needs, severity: Severity) -> Iterator[Finding]:
    """Yields one finding for each set of packages that lack libraries, with one command to get them."""
    groups: dict[tuple[str, ...], Needs] = defaultdict(dict)
    for name, paths in sorted(needs.items()):
        groups[scan.owners(paths)][name] = paths
    for packages, group in groups.items():
        files = _files(group)
        yield Finding(
            check="linkage",
            severity=severity,
            message=f"the loader cannot find {first_few(group, 6)}, "
            f"for {first_few(packages) or first_few(files)}",
            packages=packages,
            files=files,
            why="loading such a file fails with `cannot open shared object file`",
            fix=_how_to_get(scan, list(group)),
        )


def _how_to_get(scan: Scan, libraries: list[str]) -> str:
    installed = scan.subject.distributions
    ways: dict[str, list[str]] = defaultdict(list)
    for name in libraries:
        if package := scan.spec.checks.deb_with(name):
            ways["apt-get install {}"].append(package)
        elif name in scan.linking.copies:
            ways["put {} on LD_LIBRARY_PATH"].append(posixpath.dirname(scan.linking.copies[name][0]))
        elif package := scan.spec.checks.wheel_with(name):
            ways["install a CUDA build of {}" if package in installed else "pip install {}"].append(package)
        else:
            ways["install what `apt-file search` names for {}"].append(name)
    return "; ".join(way.format(" ".join(dict.fromkeys(names))) for way, names in ways.items())


def _import_order(scan: Scan) -> Iterator[Finding]:
    """Yields a warning for each of the stack's extension modules that fails as the first import."""
    if scan.subject.kind != "image":
        return
    failing = {name for load in scan.linking.loads for _, name in load.process.missing}
    modules = (module for part in scan.spec.components.values() for module in part.imports)
    for module in modules:
        patterns = (f"{site}/{module.replace('.', '/')}.*so" for site in scan.subject.environment.sites)
        for path in (path for pattern in patterns for path in scan.subject.tree.glob(pattern)):
            late = sorted(
                {n for _, n in scan.linking.load_first(path).missing if not scan.is_driver(n)} - failing
            )
            if late and path in scan.binaries and not scan.linking.roots.get(path):
                yield Finding(
                    check="linkage",
                    severity="warning",
                    message=f"`import {module}` finds {first_few(late)} only if another import has loaded it",
                    packages=scan.owners([path]),
                    files=(path,),
                    why="it fails as the first import of a process",
                    fix=_how_to_get(scan, late),
                )
