"""`linkage`: every library that a file needs is found, for the right CPU and the right CUDA major."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from builder.binary.cuda import cuda_major
from builder.checks.report import Reporter, count_files, first_few
from builder.checks.static.scan import Scan
from builder.findings import Finding, Severity
from builder.inventory.builds import cuda_variants, pinned

_GLIBC = re.compile(r"ld-linux|lib(c|m|mvec|dl|pthread|rt|util|resolv)\.so")
_finding = Reporter("linkage")

Needs = dict[str, set[str]]
"""For each library, the files that cannot find it."""


def check_cuda_major(scan: Scan) -> Iterator[Finding]:
    """Yields an error for each package that needs a library of another CUDA major."""
    inventory = scan.subject.inventory
    by_owner: dict[str | None, Needs] = defaultdict(lambda: defaultdict(set))
    for load in scan.loads:
        for needer, name in load.process.missing:
            if not load.exemption and cuda_major(name) not in (None, scan.major):
                by_owner[scan.subject.owner(needer.path)][name].add(needer.path)
    for owner, needs in by_owner.items():
        files, names = sorted(set().union(*needs.values())), sorted(needs)
        message = f"{scan.label(files[0])} needs {first_few(names)}, and the target is CUDA {scan.major}"
        why = f"it was built for CUDA {cuda_major(names[0])}. Adding that runtime would put two in a process"
        fix = f"install a build of {owner or 'it'} for CUDA {scan.major}"
        if owner and owner in inventory.packages and (others := cuda_variants(owner, inventory)):
            fix = f"pip install --force-reinstall --no-deps {' '.join(map(pinned, others))}"
        yield _finding("error", message, why, fix, [owner], files)


def check_linkage(scan: Scan) -> Iterator[Finding]:
    subject = scan.subject
    yield from _unloadable(scan)
    yield from _for_another_python(scan)
    missing: dict[Severity, Needs] = defaultdict(lambda: defaultdict(set))
    exempt: dict[str, set[str]] = defaultdict(set)
    unknown: set[str] = set()
    for load in scan.loads:
        for needer, name in (each for each in load.process.missing if not scan.is_driver(each[1])):
            wrong_major = cuda_major(name) not in (None, scan.major)
            if load.exemption:
                if wrong_major or subject.whole_system:
                    exempt[load.exemption].add(load.root)
            elif wrong_major:
                continue
            elif subject.whole_system:
                # Only an image says which LD_LIBRARY_PATH it is run with.
                sure = scan.is_packaged(load.root) and (subject.kind == "image" or name not in scan.copies)
                missing["error" if sure else "warning"][name].add(needer.path)
            elif name not in scan.copies and not _GLIBC.match(name):
                unknown.add(name)
    for severity, needs in missing.items():
        yield from _missing(scan, needs, severity)
    if not subject.whole_system:
        yield from _unreadable_links(scan)
    if subject.kind == "image":
        yield from _import_order(scan)
    if libraries := first_few(sorted(unknown), 20):
        message = f"a venv or site-packages folder does not show whether the system has {libraries}"
        yield _finding("note", message, fix="check the image or the root file system that it is used in")
    if files := sorted(path for paths in exempt.values() for path in paths):
        message = f"{count_files(files)} that nothing depends on cannot be loaded"
        why = "\n".join(f"{first_few(scan.owners(paths))}: {reason}" for reason, paths in exempt.items())
        yield _finding("note", message, why, packages=scan.owners(files), files=files)


def _unloadable(scan: Scan) -> Iterator[Finding]:
    """Yields errors for damaged files, and for files for another CPU whose package has none for this one."""
    arch = scan.target.arch
    brought = {each.path for load in scan.loads if not load.exemption for each in load.process.added}
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, elf in scan.binaries.items():
        distribution = scan.subject.distribution_of(path)
        if elf.damage and path in brought:
            groups[scan.subject.owner(path) or "", f"cannot be loaded: {elf.damage}"].append(path)
        elif elf.machine != arch and distribution and not scan.roots.get(path):
            native = scan.subject.native[distribution.name].values()
            portable = distribution.tags and all(tag.endswith("-any") for tag in distribution.tags)
            if not portable and all(each.machine != arch for each in native):
                groups["", f"is for {elf.machine}, and the target is {arch}"].append(path)
    for (_, problem), files in groups.items():
        why = "the loader refuses such a file, so whatever imports or runs it fails"
        fix = f"install {first_few(scan.owners(files)) or 'it'} again, from a build for {arch}"
        yield _finding("error", f"{scan.short(files[0])} {problem}", why, fix, scan.owners(files), files)


def _for_another_python(scan: Scan) -> Iterator[Finding]:
    subject, python = scan.subject, scan.subject.environment.python
    built_for = {
        name: tags
        for name in subject.native
        if (tags := {tag.partition("-")[0] for tag in subject.distributions[name].tags if "-cp3" in tag})
        if python and f"cp{python.replace('.', '')}" not in tags
    }
    if wrong := sorted(built_for):
        wheels = f"wheels for {first_few(built_for[wrong[0]])}"
        message = f"{first_few(wrong)} came from {wheels}, and Python is {python}"
        why = "Python does not import an extension that was built for another version"
        files = [path for name in wrong for path in subject.native[name]]
        yield _finding("error", message, why, f"install them again with Python {python}", wrong, files)


def _unreadable_links(scan: Scan) -> Iterator[Finding]:
    """Yields a skip for libraries that are links out of the folder, as uv makes into its cache."""
    tree = scan.subject.tree
    links = (path for path, node in tree.walk() if node.kind == "link" and ".so" in path)
    if unread := sorted(path for path in links if path in scan.subject.claims and not tree.exists(path)):
        message = f"{count_files(unread)} could not be read, as their links lead out of the folder"
        fix = "check a copy that holds the files themselves"
        yield _finding("skipped", message, fix=fix, packages=scan.owners(unread), files=unread)


def _missing(scan: Scan, needs: Needs, severity: Severity) -> Iterator[Finding]:
    """Yields one finding for each set of packages that lack libraries, with one command to get them."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in sorted(needs):
        groups[scan.owners(needs[name])].append(name)
    for packages, libraries in groups.items():
        files = sorted({path for name in libraries for path in needs[name]})
        message = f"the loader cannot find {first_few(libraries, 6)}, for {first_few(packages or files)}"
        why = "loading such a file fails with `cannot open shared object file`"
        yield _finding(severity, message, why, _how_to_get(scan, libraries), packages, files)


def _how_to_get(scan: Scan, libraries: list[str]) -> str:
    installed = scan.subject.distributions
    ways: dict[str, list[str]] = defaultdict(list)
    for name in libraries:
        if package := scan.spec.checks.deb_with(name):
            ways["apt-get install {}"].append(package)
        elif name in scan.copies:
            ways["put {} on LD_LIBRARY_PATH"].append(posixpath.dirname(scan.copies[name][0]))
        elif package := scan.spec.checks.wheel_with(name):
            ways["install a CUDA build of {}" if package in installed else "pip install {}"].append(package)
        else:
            ways["install what `apt-file search` names for {}"].append(name)
    return "; ".join(way.format(" ".join(dict.fromkeys(names))) for way, names in ways.items())


def _import_order(scan: Scan) -> Iterator[Finding]:
    """Yields a warning for each of the stack's extension modules that fails as the first import."""
    failing = {name for load in scan.loads for _, name in load.process.missing}
    for module in (module for part in scan.spec.components.values() for module in part.imports):
        patterns = (f"{site}/{module.replace('.', '/')}.*so" for site in scan.subject.environment.sites)
        for path in (path for pattern in patterns for path in scan.subject.tree.glob(pattern)):
            late = sorted({n for _, n in scan.load_first(path).missing if not scan.is_driver(n)} - failing)
            if late and path in scan.binaries and not scan.roots.get(path):
                message = f"`import {module}` finds {first_few(late)} only if another import has loaded it"
                why = "it fails as the first import of a process"
                yield _finding("warning", message, why, _how_to_get(scan, late), scan.owners([path]), [path])
