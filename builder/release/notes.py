"""A release's notes, in Markdown: what changed, the GPU stack first, and then how it was made."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from builder.checks.report import first_few, printable, worst_first
from builder.inventory.diff import code_cell, compare
from builder.inventory.model import Inventory
from builder.release.contents import Contents
from builder.release.record import ReleasePart, ReleaseRecord
from builder.spec.model import Spec


@dataclass(frozen=True)
class PreviousRelease:
    """The release to compare with: for each architecture, its inventory and any part in its record."""

    name: str
    inventories: Mapping[str, Inventory]
    parts: Mapping[str, ReleasePart]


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
            before = previous.parts.get(arch)
            lines += _debian(before.system.packages, part.system.packages) if before else []
            lines += [
                "### New licences",
                "",
                *_licenses(before.contents if before else None, part.contents),
                "",
            ]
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


def _licenses(old: Contents | None, new: Contents | None) -> list[str]:
    if not (old and new):
        return ["The earlier release has no record of its licences. The SBOM lists those of this one."]
    known = old.licenses
    rows = [
        (_code(name), _code(first_few(users, 8))) for name, users in new.licenses.items() if name not in known
    ]
    unstated = {each.name for each in new.packages if not each.licenses}
    if added := unstated - {each.name for each in old.packages if not each.licenses}:
        rows.append(("None stated", _code(first_few(sorted(added), 8))))
    return _table(("Licence", "Packages"), rows) if rows else ["None."]


def _debian(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    if old == new:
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
