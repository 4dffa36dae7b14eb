"""What `diff` and `bump` found, as JSON, as Markdown, and as the rows of their plain output."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from builder.bump.defaults import ChangedDefault
from builder.bump.sides import Side
from builder.bump.skim import SkimmedImage
from builder.bump.variables import Edit
from builder.checks.report import first_few, markdown_list, tally
from builder.deploy.pins.pin import Pin
from builder.deploy.recipes.recipe import Recipe, counted
from builder.findings import Finding, has_errors
from builder.inventory.diff import Difference, code_cell, markdown_table


@dataclass
class Verdict:
    """How one recipe fares on the second side."""

    recipe: Recipe
    findings: list[Finding] = field(default_factory=list)
    passed: dict[str, str] = field(default_factory=dict)
    """The flags, variables and companions that still work, each with a remark or none."""
    edits: list[Edit] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        passed = [{"name": name, "remark": remark} for name, remark in self.passed.items()]
        commands = [server.to_json() for server in self.recipe.servers]
        return {"file": self.recipe.source, "passed": passed, "commands": commands}


@dataclass
class Comparison:
    before: Side | None
    """None for an image that can no longer be read."""
    after: Side
    difference: Difference | None = None
    defaults: list[ChangedDefault] = field(default_factory=list)
    modules: dict[str, str | None] = field(default_factory=dict)
    """The stack's modules that are gone, each with its new name if that is plain."""
    verdicts: list[Verdict] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """Those that concern no one recipe."""

    def identity(self) -> list[tuple[str, str | None, str | None]]:
        """Returns the rows that say which two images were compared. Other kinds of sides have none."""
        before, after = self.before.to_json() if self.before else {}, self.after.to_json()
        titles = {"name": "image", "version": self.after.wheels.spec.stack.name}
        rows = [(titles.get(key, key), before.get(key), value) for key, value in after.items()]
        return [row for row in rows if row[1] or row[2]] if before.get("digest") or after["digest"] else []

    def defaults_title(self) -> str:
        versions = (str(side.to_json()["version"]) for side in (self.before, self.after) if side)
        return f"Defaults, {' to '.join(versions)}"

    def default_rows(self) -> Iterator[tuple[str, str, str, str]]:
        """Yields each default's name, its values and a remark. Those that recipes leave unset come first."""
        for each in sorted(self.defaults, key=lambda each: (each.moved, not each.unset_in)):
            unset = f"unset in {first_few(each.unset_in, 2)}" if each.unset_in else ""
            remark = "no change: now a fallback" if each.moved else unset
            yield each.name, each.shown("before"), each.shown("after"), remark

    def to_json(self) -> dict[str, Any]:
        return (asdict(self.difference) if self.difference else {}) | {
            "sides": [side and side.to_json() for side in (self.before, self.after)],
            "defaults": [each.to_json() for each in self.defaults if not each.moved],
            "fallbacks": [each.name for each in self.defaults if each.moved],
            "modules_gone": self.modules,
        }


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
        pins = [(str(pin.place), pin.before, pin.after) for pin in self.pins if pin.before != pin.after]
        return [*pins, *((str(edit.place), edit.before, edit.after) for edit in self.edits if self.pins)]

    def grouped_findings(self) -> list[Finding]:
        """Returns the findings, with one for all the places at which the same was found."""
        places: dict[Finding, list[str]] = {}
        for each in self.all_findings:
            if each.check == "recipe" and each.place:
                bare = replace(each, message=each.message.removeprefix(f"{each.place}: "), place="")
                places.setdefault(bare, []).append(each.place)
            else:
                places.setdefault(each, [])
        return [each.at(first_few(at)) if at else each for each, at in places.items()]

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
            lines += [f"Tried {recipes} with {servers}. Flags, variables and versions that are fine: {fine}."]
        if size:
            lines.append(f"Read {read / 2**20:,.1f} MiB of {size / 2**20:,.1f} MiB of layers.")
        return lines

    def to_json(self) -> dict[str, Any]:
        first, *others = map(Comparison.to_json, self.comparisons)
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
            rows = [[title, *map(code_cell, sides)] for title, *sides in each.identity()]
            lines += markdown_table(["", "Before", "After"], rows) if rows else []
            if each.difference:
                lines += [each.difference.markdown(titles=("GPU stack", "Platform") if self.pins else None)]
        attention = [each for each in findings if each.severity != "note" or not self.pins]
        lines += ["## Needs attention", "", *markdown_list(attention), ""] if attention else []
        for each in (each for each in self.comparisons if each.defaults):
            rows = [list(map(code_cell, row)) for row in each.default_rows()]
            table = markdown_table(["Name", "Before", "After", "Remark"], rows)
            lines += [f"## {each.defaults_title()}", "", *table]
        if rows := [list(map(code_cell, (str(e.place), e.before, e.after))) for e in self.edits if self.pins]:
            lines += ["## Edits beside the pin", "", *markdown_table(["Place", "Before", "After"], rows)]
        return "\n".join([*lines, *self.totals()]).rstrip() + "\n"
