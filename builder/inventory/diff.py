"""What differs between two inventories, the GPU stack first."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from packaging.version import Version

from builder.inventory.builds import base_name, driver_floor, environment_cuda
from builder.inventory.harmless import HIDDEN
from builder.inventory.model import Installed, Inventory
from builder.spec.environment import parsed
from builder.spec.model import Spec

Kind = Literal[
    "added", "removed", "upgraded", "downgraded", "changed", "rebuilt", "patched", "edited", "not-shown"
]


@dataclass(frozen=True)
class Change:
    name: str
    before: str | None
    after: str | None
    kind: Kind
    """One version from another file is "rebuilt". A row that a partial source lacks is "not-shown"."""


ByFiles = Callable[[str], Change | None]


@dataclass(frozen=True, kw_only=True)
class Difference:
    before: str
    after: str
    gpu_stack: tuple[Change, ...]
    packages: tuple[Change, ...]
    platform: tuple[Change, ...]
    environment: tuple[Change, ...]
    unchanged: int
    """How many packages are the same."""
    pull_bytes: int | None
    """What somebody who has the first must fetch to get the second."""
    pull_of: Literal["layers", "wheels"] | None

    @property
    def sections(self) -> Mapping[str, tuple[Change, ...]]:
        titled = {
            "GPU stack": self.gpu_stack,
            "Other packages": self.packages,
            "Platform": self.platform,
            "Environment": self.environment,
        }
        return {title: changes for title, changes in titled.items() if changes}

    @property
    def summary(self) -> str:
        changed = sum(change.kind != "not-shown" for change in (*self.gpu_stack, *self.packages))
        hidden = len(self.gpu_stack) + len(self.packages) - changed
        if not (changed or hidden or self.unchanged):
            return "Packages: none is shown, so none was compared."
        text = f"Packages: {changed} different, {self.unchanged} the same"
        text += f", {hidden} shown on one side only." if hidden else "."
        if self.pull_bytes is not None:
            text += f" To pull: {self.pull_bytes / 2**20:,.1f} MiB of {self.pull_of}."
        return text

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def markdown(self, level: int = 2, titles: Container[str] | None = None) -> str:
        """Returns a table for each section, or for those with these titles, under headings of this level."""
        lines = []
        for title, changes in (each for each in self.sections.items() if titles is None or each[0] in titles):
            rows = [[*map(code_cell, (c.name, c.before, c.after)), c.kind.replace("-", " ")] for c in changes]
            table = markdown_table(["Name", "Before", "After", "Change"], rows)
            lines += [f"{'#' * level} {title}", "", *table]
        return "\n".join([*lines, self.summary, ""])


def markdown_table(head: list[str], rows: list[list[str]]) -> list[str]:
    """Returns a table's lines, and an empty one."""
    first, *others = (f"| {' | '.join(row)} |" for row in (head, *rows))
    return [first, "|---" * len(head) + "|", *others, ""]


def code_cell(text: str | None) -> str:
    """Returns the text as a Markdown code span, so that nothing in it becomes markup."""
    return "`" + " ".join(text.replace("`", "'").replace("|", "\\|").split()) + "`" if text else ""


def compare(a: Inventory, b: Inventory, spec: Spec, by_files: ByFiles = lambda _: None) -> Difference:
    """`by_files` is asked about each package that the inventories show as the same."""
    names = sorted({*a.packages, *b.packages})
    changes = {name: change for name in names if (change := _package(name, a, b) or by_files(name))}
    unchanged = len(names) - len(changes)
    leading = [name for part in spec.components.values() for name in part.packages]
    leading += [name for name in names if base_name(name) == spec.support.runtime]
    gpu_stack = tuple(changes.pop(name) for name in leading if name in changes)
    facts_a, facts_b = _platform(a, spec), _platform(b, spec)
    known = [name for name in facts_a if facts_a[name] and facts_b.get(name)]
    pull_bytes, pull_of = _to_pull(a, b)
    return Difference(
        before=a.source,
        after=b.source,
        gpu_stack=gpu_stack,
        packages=tuple(changes.values()),
        platform=tuple(value_changes(known, facts_a, facts_b)),
        environment=tuple(_environment(a, b)),
        unchanged=unchanged,
        pull_bytes=pull_bytes,
        pull_of=pull_of,
    )


def _package(name: str, a: Inventory, b: Inventory) -> Change | None:
    before, after = a.packages.get(name), b.packages.get(name)
    if before is None or after is None:
        without = a if before is None else b
        kind: Kind = "added" if before is None else "removed"
        certain = without.complete or name in without.absent
        return Change(name, _version(before), _version(after), kind if certain else "not-shown")
    old, new = parsed(before.version), parsed(after.version)
    trees = _tree(name, a), _tree(name, b)
    if a.lock and b.lock and old == new and trees[0] != trees[1]:
        return Change(name, f"{old} ({trees[0] or 'a wheel'})", f"{new} ({trees[1] or 'a wheel'})", "rebuilt")
    if old and new and Version(old.public) != Version(new.public):
        return Change(name, _version(before), _version(after), "upgraded" if new > old else "downgraded")
    if (old or before.version) != (new or after.version):
        return Change(name, _version(before), _version(after), "rebuilt" if old and new else "changed")
    if before.patches != after.patches:
        return Change(name, _version(before), _version(after), "patched")
    # Wheels for two CPUs or Pythons always differ, and the platform's section says so once.
    same_platform = (a.arch, a.python) == (b.arch, b.python)
    if same_platform and before.sha256 and after.sha256 and before.sha256 != after.sha256:
        return Change(name, f"{old} ({before.sha256[:8]})", f"{new} ({after.sha256[:8]})", "rebuilt")
    if before.cuda and after.cuda and before.cuda != after.cuda:
        return Change(name, f"{old} (CUDA {before.cuda})", f"{new} (CUDA {after.cuda})", "rebuilt")
    return None


def _tree(name: str, inventory: Inventory) -> str | None:
    """Returns what the package was built from, if that is a source tree."""
    package = inventory.lock.package(name) if inventory.lock else None
    if not (package and package.tree):
        return None
    origin = package.tree.commit[:12] if package.tree.commit else f"tree {package.sha256[:12]}"
    return f"{origin}, editable" if package.tree.editable else origin


def _version(package: Installed | None) -> str | None:
    return None if package is None else " + ".join([package.version or "unknown version", *package.patches])


def _platform(inventory: Inventory, spec: Spec) -> dict[str, str | None]:
    cuda = environment_cuda(inventory, spec)
    floor = driver_floor(cuda, spec) if cuda else None
    supported = {
        gpu.sm for gpu in spec.gpus.values() if cuda and "." in cuda and gpu.fits(inventory.arch, cuda)
    }
    return {
        "CPU": inventory.arch,
        "CUDA": cuda,
        "toolkit": inventory.toolkit,
        "Python": inventory.python,
        "base": inventory.base,
        "glibc": inventory.glibc,
        "driver floor": str(floor) if floor else None,
        "driver": inventory.driver,
        "GPU": inventory.gpu or ("any" if inventory.lock else None),
        "GPU architectures": " ".join(f"sm_{sm}" for sm in sorted(supported)),
        **{f"GPU code in {name}": " ".join(code) for name, code in inventory.kernels.items()},
    }


def value_changes(
    names: Iterable[str], a: Mapping[str, str | None], b: Mapping[str, str | None]
) -> Iterator[Change]:
    for name in names:
        before, after = a.get(name), b.get(name)
        if before != after:
            kind: Kind = "added" if before is None else "removed" if after is None else "changed"
            yield Change(name, before, after, kind)


def _environment(a: Inventory, b: Inventory) -> Iterator[Change]:
    """A report shows only some variables, and writes ~ for the home folder that an image spells out."""
    names = {*a.env, *b.env} if a.env and b.env else set()
    for report, other in ((a, b), (b, a)):
        if report.kind == "paste" and report.packages and other.kind != "paste":
            names &= report.env.keys()
    for name in sorted(names):
        before, after = a.env.get(name), b.env.get(name)
        hashes = [side.hidden.get(name, "") for side in (a, b) if side.env.get(name) == HIDDEN]
        if None not in (before, after) and not all(hashes):
            yield Change(name, before, after, "not-shown")
        elif len(hashes) == 2 and not max(hashes).startswith(min(hashes)):
            yield Change(name, before, after, "changed")
        elif _at_home(before) != _at_home(after):
            yield from value_changes([name], a.env, b.env)


def _at_home(value: str | None) -> str | None:
    return value and value.replace("/root/", "~/")


def _to_pull(a: Inventory, b: Inventory) -> tuple[int | None, Literal["layers", "wheels"] | None]:
    if a.layers and b.layers:
        return sum(size for digest, size in b.layers.items() if digest not in a.layers), "layers"
    if a.lock and b.lock:
        have = {package.sha256 for package in a.lock.packages}
        return sum(package.size for package in b.lock.packages if package.sha256 not in have), "wheels"
    return None, None
