"""A release's notes, in Markdown: what changed, the GPU stack first, and then how it was made."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from builder.checks.report import printable, worst_first
from builder.inventory.diff import code_cell, compare
from builder.inventory.model import Inventory
from builder.release.record import ReleasePart, ReleaseRecord
from builder.spec.model import Spec


@dataclass(frozen=True)
class PreviousRelease:
    """The release to compare with: its inventory and its Debian packages for each architecture."""

    name: str
    inventories: Mapping[str, Inventory]
    debian: Mapping[str, Mapping[str, str]] = field(default_factory=dict)


def notes(
    spec: Spec, record: ReleaseRecord, inventories: Mapping[str, Inventory], previous: PreviousRelease | None
) -> str:
    lines = [f"# {record.tags[0]}", "", f"    docker pull {record.reference}", ""]
    earlier = previous.inventories if previous else {}
    lines += ["## GPU stack", "", *_gpu_stack(spec, inventories, earlier), ""]
    for part in record.images:
        arch = part.target.arch
        if previous and arch in earlier:
            lines += [f"## Changes on {arch} since {previous.name}", ""]
            lines.append(compare(earlier[arch], inventories[arch], spec).markdown(level=3))
            lines += _debian(previous.debian.get(arch), part.system.packages)
        else:
            lines += [f"There is no earlier {arch} release to compare with.", ""]
    lines += ["## Images", "", *_images(record.images), "", "## Checks", "", *_checks(record.images)]
    return "\n".join(lines) + "\n"


def _code(text: str | None) -> str:
    return code_cell(printable(text or ""))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    head, *body = ("| " + " | ".join(row) + " |" for row in (header, *rows))
    return [head, "|---" * len(header) + "|", *body]


def _gpu_stack(spec: Spec, now: Mapping[str, Inventory], earlier: Mapping[str, Inventory]) -> list[str]:
    def versions(inventory: Inventory) -> dict[str, str | None]:
        found: dict[str, str | None] = {}
        for name, component in spec.components.items():
            present = [inventory.packages[each] for each in component.packages if each in inventory.packages]
            found[name] = ", ".join(dict.fromkeys(package.version for package in present))
        return found | {"CUDA": inventory.cuda}

    def cell(arch: str, name: str) -> str:
        new = versions(now[arch])[name]
        old = versions(earlier[arch])[name] if arch in earlier else new
        return _code(new) if old == new else f"{_code(old) or 'none'} → **{_code(new) or 'none'}**"

    rows = [[name, *(cell(arch, name) for arch in now)] for name in (*spec.components, "CUDA")]
    return _table(["", *now], [row for row in rows if any(row[1:])])


def _debian(old: Mapping[str, str] | None, new: Mapping[str, str]) -> list[str]:
    if old is None or old == new:
        return []
    changed = [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
    rows = [(_code(name), _code(old.get(name)), _code(new.get(name))) for name in changed]
    return ["### Debian packages", "", *_table(("Name", "Before", "After"), rows), ""]


def _images(parts: Sequence[ReleasePart]) -> list[str]:
    facts: dict[str, list[str]] = {
        "Digest": [part.digest for part in parts],
        "Base": [part.base for part in parts],
        "System image": [part.system.digest for part in parts],
        "Lock": [part.lock for part in parts],
        "Revision": [part.revision or "" for part in parts],
        "Built via": [part.via or "" for part in parts],
        "BuildKit": [part.buildkit for part in parts],
        "Layers": [part.compression for part in parts],
    }
    rows = [[name, *map(_code, values)] for name, values in facts.items() if any(values)]
    return _table(["", *(part.target.arch for part in parts)], rows)


def _checks(parts: Sequence[ReleasePart]) -> Iterator[str]:
    checks = dict.fromkeys(check for part in parts for check in part.checks)
    rows = [[check, *(part.checks.get(check, "skipped") for part in parts)] for check in checks]
    yield from _table(["", *(part.target.arch for part in parts)], rows)
    remarks = [
        f"- {part.target.arch}, {finding.check}, {finding.severity}: {_code(finding.message)}"
        for part in parts
        for finding in worst_first(part.findings)
        if finding.severity != "note"
    ]
    yield from ["", *remarks] if remarks else ()
