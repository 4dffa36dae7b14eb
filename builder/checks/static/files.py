"""`files`: each installed path has one owner, is there, and holds what its owner put there."""

from collections import defaultdict
from collections.abc import Iterator

from builder.checks.report import Reporter, count_files, first_few
from builder.checks.static.scan import Scan
from builder.findings import Finding, Severity
from builder.images.tree import FileNode, globs
from builder.inventory.builds import build_of, matches_any
from builder.inventory.python import Distribution

_CODE = ("*.py", "*.so", "*.so.*")
# These installers change and remove files without a word to RECORD.
_OWN_RECORDS = ("conda", "debian", "rpm")
_finding = Reporter("files")


def check_files(scan: Scan) -> Iterator[Finding]:
    tree = scan.subject.tree
    clashes: dict[tuple[Distribution, ...], list[str]] = defaultdict(list)
    gone: dict[Distribution, list[str]] = defaultdict(list)
    changed: dict[Distribution, list[str]] = defaultdict(list)
    for path, claims in scan.subject.claims.items():
        if path.endswith(".pyc") or not tree.covers(path):
            continue
        distribution, spelling = claims[0]
        digest, size = distribution.record[spelling]
        found = tree.find(path, follow=scan.subject.whole_system)
        if found is None:
            gone[distribution].append(path)
        elif claims[1:] and len({each.record[name][0] for each, name in claims} - {None}) > 1:
            clashes[tuple(each for each, _ in claims)].append(path)
        elif digest and _differs(found[1], digest, size):
            changed[distribution].append(path)
    for distributions, paths in clashes.items():
        yield _clash(scan, distributions, sorted(paths))
    for distribution, paths in gone.items():
        if _keeps_record(distribution) and (live := _in_use(scan, sorted(paths))):
            code = [path for path in live if matches_any(path, _CODE)]
            message = f"{distribution} has lost {count_files(live)} that its RECORD lists"
            why = "the usual cause is the removal of another package that owned the same paths"
            fix, packages = _reinstall(distribution), [distribution.name]
            yield _finding("error" if code else "warning", message, why, fix, packages, [*code, *live])
    for distribution, paths in changed.items():
        if _keeps_record(distribution):
            message = f"{distribution} has {count_files(paths)} changed since it was installed"
            why = "the package's version no longer says what code runs"
            fix = f"if that is not meant: {_reinstall(distribution)}"
            yield _finding("warning", message, why, fix, [distribution.name], sorted(paths))


def _differs(node: FileNode, digest: str, size: int | None) -> bool:
    """Returns whether a file differs from its RECORD. A folder's files are compared by size alone."""
    return node.kind == "file" and (size not in (None, node.size) or node.sha256 not in (None, digest))


def _keeps_record(distribution: Distribution) -> bool:
    of_system = distribution.site.endswith("/python3/dist-packages")
    return distribution.installer not in _OWN_RECORDS and not of_system


def _in_use(scan: Scan, paths: list[str]) -> list[str]:
    """Returns the paths that something may run or import."""
    inert = globs(scan.spec.checks.inert)
    return [path for path in paths if not inert.match(scan.short(path))]


def _reinstall(distribution: Distribution) -> str:
    return f"pip install --force-reinstall --no-deps {distribution.name}=={distribution.version}"


def _clash(scan: Scan, owners: tuple[Distribution, ...], paths: list[str]) -> Finding:
    holders = [scan.subject.holders(path) for path in paths]
    sure = [each for each in owners if [each] in holders]
    on_disk = " and ".join(f"{each.name}'s" for each in sure)
    state = f"{on_disk} copy is on disk" if sure else "whose copy is on disk cannot be told"
    if sure[1:]:
        state = f"a mix of {on_disk} copies is on disk"
    message = f"{' and '.join(map(str, owners))} own {count_files(paths)} with different bytes; {state}"
    by_name = {each.name: each for each in owners}
    winner, rule = _declared_winner(scan, by_name, paths)
    severity: Severity = "error"
    if not _in_use(scan, paths):
        severity, why, fix = "note", "nothing runs or imports these files", ""
    elif winner:
        severity, fix = ("note", "") if sure == [winner] else ("warning", _reinstall(winner))
        why = f"rule {rule} lets {winner.name}'s copy stay"
    else:
        keeper = _keeper(scan, owners, sure)
        others = first_few(d.name if d.name != keeper.name else str(d) for d in owners if d is not keeper)
        harm = f"removing {others} would delete {keeper.name}'s files too"
        why = f"the order of installation decided, and {harm}"
        fix = f"{_reinstall(keeper)}, and leave {others} out of the next build"
    return _finding(severity, message, why, fix, by_name, paths, rule=rule)


def _declared_winner(
    scan: Scan, owners: dict[str, Distribution], paths: list[str]
) -> tuple[Distribution | None, str | None]:
    for rule in scan.spec.rules_for(scan.target):
        winner, short = rule.winner, map(scan.short, paths)
        if winner and winner.package in owners and all(matches_any(path, winner.paths) for path in short):
            return owners[winner.package], rule.id
    return None, None


def _keeper(scan: Scan, distributions: tuple[Distribution, ...], on_disk: list[Distribution]) -> Distribution:
    """Returns the package to keep. It prefers the target's CUDA, then no CUDA, then the copy on disk."""
    inventory = scan.subject.inventory

    def fit(distribution: Distribution) -> tuple[bool, bool, bool]:
        build = build_of(inventory.packages[distribution.name], inventory, scan.spec)
        return bool(build and build.major == scan.major), build is None, distribution in on_disk

    return max(distributions, key=fit)
