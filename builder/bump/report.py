"""What `diff` and `bump` found, as JSON, as Markdown, and as the rows of their plain output."""

import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from builder.bump.defaults import ChangedDefault
from builder.bump.diff import Comparison, Verdict
from builder.bump.sides import Side
from builder.bump.skim import SkimmedImage
from builder.bump.variables import Edit
from builder.checks.report import first_few, markdown_list, tally
from builder.deploy.pins.pin import Pin
from builder.deploy.recipes.recipe import counted
from builder.findings import Finding, has_errors
from builder.inventory.diff import code_cell, markdown_table


@dataclass
class Report:
    comparisons: list[Comparison]
    """One for each old image. `diff` has one."""
    findings: list[Finding] = field(default_factory=list)
    pins: list[Pin] = field(default_factory=list)
    written: bool = False

    @property
    def verdicts(self) -> list[Verdict]:
        return [verdict for each in self.comparisons for verdict in each.verdicts]

    @property
    def all_findings(self) -> list[Finding]:
        parts: list[Comparison | Verdict | Report] = [*self.verdicts, *self.comparisons, self]
        return list(dict.fromkeys(finding for part in parts for finding in part.findings))

    @property
    def edits(self) -> list[Edit]:
        return list(dict.fromkeys(edit for verdict in self.verdicts for edit in verdict.edits))

    @property
    def changes(self) -> list[tuple[str, str, str]]:
        """The place, the old text and the new text of each pin and each edit."""
        pins = [
            (f"{pin.file}:{pin.line}", pin.before, pin.after) for pin in self.pins if pin.before != pin.after
        ]
        return [*pins, *((str(edit.place), edit.before, edit.after) for edit in self.edits if self.pins)]

    def grouped_findings(self) -> list[Finding]:
        """Returns the findings, with one for all the places at which the same was found."""
        places: dict[Finding, list[str]] = {}
        for each in self.all_findings:
            parts = re.fullmatch(r"(?s)(.+?:\d+): (.*)", each.message) if each.check == "recipe" else None
            places.setdefault(replace(each, message=parts[2]) if parts else each, []).extend(
                parts.groups()[:1] if parts else ()
            )
        return [
            replace(each, message=f"{first_few(at)}: {each.message}") if at else each
            for each, at in places.items()
        ]

    def bytes_read(self) -> tuple[int, int]:
        """Returns how much was fetched from registries, and the size of those images' layers."""
        subjects = {side.subject for each in self.comparisons for side in (each.before, each.after) if side}
        images = [each for each in subjects if isinstance(each, SkimmedImage)]
        layers = {digest: size for image in images for digest, size in image.layers}
        return sum(image.bytes_read for image in images), sum(layers.values())

    def totals(self) -> list[str]:
        """Returns the lines that count what was read and what is fine."""
        lines, (read, size), verdicts = [], self.bytes_read(), self.verdicts
        if verdicts:
            recipes = counted(len({each.recipe.source for each in verdicts}), "recipe")
            servers = counted(sum(len(each.recipe.servers) for each in verdicts), "server command")
            fine = sum(len(each.passed) for each in verdicts)
            lines.append(
                f"Tried {recipes} with {servers}. Flags, variables and versions that are fine: {fine}."
            )
        if size:
            lines.append(f"Read {read / 2**20:,.1f} MiB of {size / 2**20:,.1f} MiB of layers.")
        return lines

    def to_json(self) -> dict[str, Any]:
        first, *others = map(_comparison_json, self.comparisons)
        recipes, findings = [each.to_json() for each in self.verdicts], self.all_findings
        data = first | {
            "recipe": next(iter(recipes), None),
            "recipes": recipes,
            "findings": [each.to_json() for each in findings],
            "bytes_read": self.bytes_read()[0],
            "ok": not has_errors(findings),
        }
        changes = [dict(zip(("place", "before", "after"), each, strict=True)) for each in self.changes]
        return data | ({"others": others, "changes": changes, "written": self.written} if self.pins else {})

    def markdown(self) -> str:
        """Returns the text of a pull request. That of a bump leaves out the packages beyond the GPU stack."""
        findings, lines = self.grouped_findings(), []
        verdict = "Do not merge" if has_errors(findings) else "Nothing was found that stops the server"
        lines += [f"**{verdict}:** {tally(self.all_findings)}.", ""] if self.verdicts else []
        for each in self.comparisons:
            rows = [[title, *map(code_cell, sides)] for title, *sides in identity(each)]
            lines += markdown_table(["", "Before", "After"], rows) if rows else []
            if each.difference:
                lines.append(
                    each.difference.markdown(titles=("GPU stack", "Platform") if self.pins else None)
                )
        attention = [each for each in findings if each.severity != "note" or not self.pins]
        lines += ["## Needs attention", "", *markdown_list(attention), ""] if attention else []
        for each in (each for each in self.comparisons if each.defaults):
            rows = [[*map(code_cell, row[:3]), code_cell(row[3])] for row in default_rows(each)]
            lines += [
                f"## {defaults_title(each)}",
                "",
                *markdown_table(["Name", "Before", "After", "Remark"], rows),
            ]
        if rows := [list(map(code_cell, (str(e.place), e.before, e.after))) for e in self.edits if self.pins]:
            lines += ["## Edits beside the pin", "", *markdown_table(["Place", "Before", "After"], rows)]
        return "\n".join([*lines, *self.totals()]).rstrip() + "\n"


def identity(comparison: Comparison) -> list[tuple[str, str | None, str | None]]:
    """Returns the rows that say which two images were compared. Other kinds of sides have none."""
    sides = [_side_json(side) for side in (comparison.before, comparison.after)]
    titles = {
        "name": "image",
        "digest": "digest",
        "version": comparison.after.wheels.spec.stack.name,
        "commit": "commit",
    }
    rows = [(title, sides[0].get(key), sides[1].get(key)) for key, title in titles.items()]
    return [row for row in rows if row[1] or row[2]] if any(each.get("digest") for each in sides) else []


def defaults_title(comparison: Comparison) -> str:
    packages = (side.inventory.packages for side in (comparison.before, comparison.after) if side)
    versions = [each[comparison.after.wheels.spec.stack.name].version for each in packages]
    return f"Defaults, {' to '.join(versions)}"


def default_rows(comparison: Comparison) -> list[tuple[str, str, str, str]]:
    """Returns each default's name, its two values and a remark. Those that recipes leave unset come first."""

    def remark(default: ChangedDefault) -> str:
        if default.moved:
            return "no change: now a fallback"
        return f"unset in {first_few(default.unset_in, 2)}" if default.unset_in else ""

    ordered = sorted(comparison.defaults, key=lambda each: (each.moved, not each.unset_in))
    return [(each.name, each.shown("before"), each.shown("after"), remark(each)) for each in ordered]


def _side_json(side: Side | None) -> dict[str, str | None]:
    if side is None:
        return {}
    name, _, pinned = (
        side.inventory.source.partition("@") if side.subject else (side.inventory.source, "", "")
    )
    stack = side.inventory.packages.get(side.wheels.spec.stack.name)
    digest = pinned if pinned.startswith("sha256:") else side.subject.digest if side.subject else None
    return {
        "name": name,
        "digest": digest,
        "version": stack.version if stack else None,
        "commit": side.commit,
    }


def _comparison_json(comparison: Comparison) -> dict[str, Any]:
    return (asdict(comparison.difference) if comparison.difference else {}) | {
        "sides": [_side_json(side) or None for side in (comparison.before, comparison.after)],
        "defaults": [each.to_json() for each in comparison.defaults if not each.moved],
        "fallbacks": [each.name for each in comparison.defaults if each.moved],
        "modules_gone": comparison.modules,
    }
