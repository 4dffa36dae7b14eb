"""`symbols`: the copy of each library that really loads has the symbols and versions asked of it."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from builder.binary.elf import Elf, fingerprint
from builder.binary.loader import LoadedFile, Process
from builder.checks.report import Reporter, first_few
from builder.checks.static.scan import Scan
from builder.findings import Finding

_finding = Reporter("symbols")


def check_symbols(scan: Scan) -> Iterator[Finding]:
    exported = functools.cache(lambda path: scan.subject.tree.binaries[path].exported())
    # By the library that falls short and, for symbols, by whose need it is: what lacks, and who needs it.
    versions: dict[str, set[tuple[str, str]]] = defaultdict(set)
    symbols: dict[tuple[str, str | None], set[tuple[str, str, str]]] = defaultdict(set)
    for load in (load for load in scan.loads if not load.exemption):
        for needer in load.process.added:
            too_old = set()
            for library, version in _missing_versions(needer, load.process):
                too_old.add(library.path)
                versions[library.path].add((version, needer.path))
            for library, symbol in _missing_symbols(scan, needer, load.process, exported):
                if library.path not in too_old:
                    key = scan.label(library.path), scan.subject.owner(needer.path)
                    symbols[key].add((symbol, needer.path, library.path))
    for path, pairs in versions.items():
        names, files = map(set, zip(*pairs, strict=True))
        yield _too_old(scan, path, sorted(names, key=_numerically, reverse=True), sorted(files))
    for triples in symbols.values():
        names, files, libraries = map(set, zip(*triples, strict=True))
        yield _undefined(scan, min(libraries), sorted(names), sorted(files))
    yield from _no_build_for_framework(scan)


def _no_build_for_framework(scan: Scan) -> Iterator[Finding]:
    """Yields a finding for a package that has modules for several torch versions, but not this one."""
    for name, files in scan.subject.native.items():
        builds = {p: version for p in files if p in scan.binaries and (version := scan.built_against(p))}
        if builds and scan.spec.component_of(name) and not any(map(scan.fits_framework, builds.values())):
            versions, torch = first_few(sorted(set(builds.values()), key=_numerically), 9), scan.framework
            message = f"{scan.label(min(builds))} has a module for each of {versions}, and none for {torch}"
            why = "the rest of the package works, and importing that part of it fails"
            fix = f"if you use that part, install a build of {name} that was made for {torch}"
            yield _finding("warning", message, why, fix, [name], builds)


def _missing_versions(needer: LoadedFile, process: Process) -> Iterator[tuple[LoadedFile, str]]:
    for name, wanted in needer.elf.versions_needed.items():
        library = process.names.get(name)
        # The loader accepts a library that has no versions at all.
        if library and library.elf.versions:
            yield from ((library, version) for version in wanted if version not in library.elf.versions)


def _missing_symbols(
    scan: Scan, needer: LoadedFile, process: Process, exported: Callable[[str], frozenset[int]]
) -> Iterator[tuple[LoadedFile, str]]:
    """Finds the undefined symbols whose library is known and loaded. A program may supply any other."""
    wanted: dict[int, tuple[LoadedFile, str]] = {}
    for name, symbols in needer.elf.imports.items():
        if name and (library := process.names.get(name)):
            wanted.update((fingerprint(symbol), (library, symbol)) for symbol in symbols)
    for family in scan.spec.checks.symbol_families:
        library = process.names.get(family.library)
        # If a wheel's library is missing, so are its symbols, and `linkage` has the cause.
        if library and not any(scan.spec.checks.wheel_with(name) for _, name in process.missing):
            symbols = tuple(s for s in needer.elf.imports.get("", ()) if s.startswith(family.prefixes))
            wanted.update((fingerprint(symbol), (library, symbol)) for symbol in symbols)
    pending = {key for key, (library, _) in wanted.items() if library.elf.exports is not None}
    for path in (*{library.path for library, _ in wanted.values()}, *process.loaded):
        if pending:
            pending = pending - exported(path)
    return (wanted[key] for key in pending)


def _numerically(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]{1,9}", version)]


def _unshadow(scan: Scan, library: str, has: Callable[[Elf], bool]) -> str | None:
    """Returns how to let another copy of the library load, if there is one that `has` what is lacking."""
    for path in scan.copies.get(scan.subject.tree.binaries[library].soname or "", ()):
        if path != library and has(scan.binaries[path]):
            return f"let {path} load, which has it: take {library.rpartition('/')[0]} off the loader's path"
    return None


def _too_old(scan: Scan, library: str, versions: list[str], files: list[str]) -> Finding:
    packages = scan.owners(files)
    users = first_few(packages or files)
    message = f"{scan.short(library)} is too old for {users}: it lacks {first_few(versions)}"
    why = f"that is the copy that loads, so loading fails with `version {versions[0]} not found`"
    newer = f"upgrade {scan.label(library)}" if scan.in_site(library) else "use a newer base"
    fix = f"{newer}, or take a build of {first_few(packages) or 'the file'} for older systems"
    fix = _unshadow(scan, library, lambda elf: versions[0] in elf.versions) or fix
    return _finding("error", message, why, fix, [*packages, scan.subject.owner(library)], [*files, library])


def _undefined(scan: Scan, library: str, symbols: list[str], files: list[str]) -> Finding:
    packages, source = scan.owners(files), scan.label(library)
    message = f"{scan.label(files[0])} needs {first_few(symbols, 1)}, which {source} does not define"
    loaded = f"the one that loads, {scan.short(library)}"
    why = f"it was built against another version than {loaded}, and fails with `undefined symbol`"
    fix = f"install the build of {first_few(packages) or 'the file'} that was made for {source}"
    fix = _unshadow(scan, library, lambda elf: fingerprint(symbols[0]) in elf.exported()) or fix
    return _finding("error", message, why, fix, [*packages, scan.subject.owner(library)], [*files, library])
