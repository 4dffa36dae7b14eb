"""What an image bump does to a recipe."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from builder.checks.rules import judge
from builder.findings import Finding, Severity
from builder.inventory.builds import among, parsed
from builder.inventory.diff import code_cell
from builder.inventory.model import Installed, Inventory
from builder.spec.model import Spec
from builder.spec.support import RecipeSources
from builder.support.interface import Interface
from builder.support.recipe import Recipe


@dataclass
class Bump:
    recipe: Recipe
    findings: list[Finding] = field(default_factory=list)
    passed: dict[str, str] = field(default_factory=dict)
    """What still works, each with a remark or none."""

    def to_json(self) -> dict[str, Any]:
        passed = [{"name": name, "remark": remark} for name, remark in self.passed.items()]
        return {"file": self.recipe.source, "passed": passed}

    def markdown(self) -> str:
        rows: list[tuple[str, str, str]] = [(each.severity, each.message, each.why) for each in self.findings]
        rows += [("ok", name, remark) for name, remark in self.passed.items()]
        lines = [f"| {result} | {code_cell(what)} | {code_cell(why)} |" for result, what, why in rows]
        return "\n".join(["", "## Recipe", "", "| Result | Setting | Why |", "|---|---|---|", *lines, ""])

    def add(
        self, severity: Severity, line: int, message: str, package: str, why: str = "", fix: str = ""
    ) -> None:
        message = f"{self.recipe.source}:{line}: {message}"
        finding = Finding(
            check="recipe", severity=severity, message=message, packages=(package,), why=why, fix=fix
        )
        self.findings.append(finding)


def spellings(variable: str, sources: RecipeSources) -> Iterator[str]:
    """The name, and what the stack rewrites it to."""
    yield variable
    for old, new in sources.renamed_prefixes.items():
        if variable.startswith(old):
            yield new + variable.removeprefix(old)


def judge_bump(recipe: Recipe, before: Interface | None, after: Interface, to: Inventory, spec: Spec) -> Bump:
    bump = Bump(recipe)
    if after.flags:
        _flags(bump, before, after, spec)
    elif recipe.flags:
        why = "none of the files under [support.recipe] in constraints/ declares one"
        bump.add(
            "skipped", min(recipe.flags.values()), f"no flag was found in {after.name}", spec.stack.name, why
        )
    _variables(bump, before, after, spec)
    _versions(bump, to, spec)
    if not (bump.findings or bump.passed):
        bump.add("skipped", 1, f"it sets no flag, variable or version of {spec.stack.name}", spec.stack.name)
    return bump


def _flags(bump: Bump, before: Interface | None, after: Interface, spec: Spec) -> None:
    recipe = bump.recipe
    flags = recipe.flags
    if not flags:
        # With no server command or section to go by, a flag is the server's if either side knows it.
        known = {*after.flags, *(before.flags if before else ())}
        flags = {flag: line for flag, line in (recipe.keys | recipe.loose_flags).items() if flag in known}
        if others := {flag: line for flag, line in recipe.loose_flags.items() if flag not in known}:
            message = f"{after.name} does not know {', '.join(others)}"
            why = "the recipe has no server command, so these may be meant for another program"
            bump.add("warning", min(others.values()), message, spec.stack.name, why)
    for flag, line in flags.items():
        meanings = after.meanings(flag)
        if len(meanings) == 1:
            short = f"short for {meanings[0]}" if meanings[0] != flag else ""
            bump.passed[flag] = after.flags[meanings[0]] or short
        elif not among(flag, spec.support.recipe.foreign_flags):
            knew = before is not None and len(before.meanings(flag)) == 1
            close = meanings or difflib.get_close_matches(flag, after.flags, n=2, cutoff=0.8)
            why = "the server refuses to start with a flag that it does not know" + _history(
                knew, before, after
            )
            fix = f"did you mean {' or '.join(close[:4])}?" if close else "take it out"
            gone = "is ambiguous in" if meanings else "is gone from" if knew else "is unknown to"
            bump.add("error", line, f"{flag} {gone} {after.name}", spec.stack.name, why, fix)


def _variables(bump: Bump, before: Interface | None, after: Interface, spec: Spec) -> None:
    for variable, line in bump.recipe.variables.items():
        names = set(spellings(variable, spec.support.recipe))
        knew = before is not None and bool(names & before.variables)
        if retired := names & after.retired.keys():
            advice = after.retired[min(retired)]
            bump.add("warning", line, f"{variable} is deprecated in {after.name}", spec.stack.name, advice)
        elif names & after.variables:
            bump.passed[variable] = ""
        elif knew or variable not in bump.recipe.expanded:
            why = "nothing in its wheel reads it, so it is silently ignored" + _history(knew, before, after)
            message = f"{variable} is gone from {after.name}"
            bump.add("error" if knew else "warning", line, message, spec.stack.name, why, "take it out")


def _history(knew: bool, before: Interface | None, after: Interface) -> str:
    if before is None or before.name == after.name:
        return ""
    return f"; {before.name} knew it" if knew else f"; {before.name} did not know it either"


def _versions(bump: Bump, to: Inventory, spec: Spec) -> None:
    for name, (version, line) in bump.recipe.versions.items():
        if not parsed(version):
            bump.add("skipped", line, f"cannot tell whether {name} {version!r} fits: it is no version", name)
            continue
        beside = replace(to, packages={**to.packages, name: Installed(name=name, version=version)})
        against = [finding for finding in judge(beside, spec) if name in finding.packages]
        for finding in against:
            bump.add(finding.severity, line, finding.message, name, finding.why, finding.fix)
        if not against:
            bump.passed[f"{name} {version}"] = "no rule is against it"
