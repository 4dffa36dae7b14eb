"""What an image bump does to a recipe."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from builder.checks.rules.judge import judge
from builder.deploy.reader.text import Location
from builder.deploy.recipes.flags import history, judge_flags
from builder.deploy.recipes.recipe import Flag, Recipe
from builder.findings import Finding, Severity
from builder.inventory.diff import code_cell
from builder.inventory.model import Installed, Inventory
from builder.spec.model import Spec
from builder.spec.support import RecipeSources
from builder.spec.versions import parsed
from builder.surface.flags import ServerParser, server_parser
from builder.surface.source import Source
from builder.surface.variables import Variables, read_variables


@dataclass
class BumpReport:
    recipe: Recipe
    findings: list[Finding] = field(default_factory=list)
    passed: dict[str, str] = field(default_factory=dict)
    """What still works, each with a remark or none."""

    def to_json(self) -> dict[str, Any]:
        passed = [{"name": name, "remark": remark} for name, remark in self.passed.items()]
        return {"file": self.recipe.source, "passed": passed, "commands": self.recipe.servers_json()}

    def markdown(self) -> str:
        rows: list[tuple[str, str, str]] = [(each.severity, each.message, each.why) for each in self.findings]
        rows += [("ok", name, remark) for name, remark in self.passed.items()]
        lines = [f"| {result} | {code_cell(what)} | {code_cell(why)} |" for result, what, why in rows]
        heading = ["", "## Recipe", "", f"Read {self.recipe.summary()}.", ""]
        return "\n".join([*heading, "| Result | Setting | Why |", "|---|---|---|", *lines, ""])

    def add(
        self, severity: Severity, place: Location, message: str, package: str, why: str = "", fix: str = ""
    ) -> None:
        message = f"{place}: {message}"
        finding = Finding(
            check="recipe", severity=severity, message=message, packages=(package,), why=why, fix=fix
        )
        self.findings.append(finding)


def spellings(variable: str, sources: RecipeSources) -> Iterator[str]:
    """Returns a variable's name, and the names that the stack rewrites it to."""
    yield variable
    for old, new in sources.renamed_prefixes.items():
        if variable.startswith(old):
            yield new + variable.removeprefix(old)


@dataclass(frozen=True)
class ServerInterface:
    """What one version of the stack makes of the settings in a recipe."""

    name: str
    parser: ServerParser
    variables: Variables


def read_interface(source: Source, recipe: Recipe, sources: RecipeSources) -> ServerInterface:
    asked = {each for variable in recipe.variables for each in spellings(variable, sources)}
    return ServerInterface(
        source.name, server_parser(source, sources), read_variables(source, sources, asked)
    )


def judge_bump(
    recipe: Recipe, before: ServerInterface | None, after: ServerInterface, to: Inventory, spec: Spec
) -> BumpReport:
    bump = BumpReport(recipe)
    _flags(bump, before.parser if before else None, after.parser, spec)
    _variables(bump, before, after, spec)
    _versions(bump, to, spec)
    start, stack = Location(recipe.source, 1), spec.stack.name
    for unread in recipe.unread:
        if unread.hides_flags or not recipe.servers:
            bump.add("skipped", unread.place, unread.message, stack)
    if not recipe.servers:
        why = f"a server command is one of: {', '.join(spec.support.recipe.commands)}"
        bump.add("error", start, "no server command was found", stack, why)
    return bump


def _flags(bump: BumpReport, before: ServerParser | None, after: ServerParser, spec: Spec) -> None:
    recipe, flags = bump.recipe, bump.recipe.flags
    if not recipe.servers:
        # With no server command or section to go by, a flag is the server's if either side knows it.
        known = {*after.options, *(before.options if before else ())}
        loose = (recipe.keys | recipe.loose_flags).items()
        flags = [Flag(name, (), place, known=False, attached=True) for name, place in loose if name in known]
        if others := {flag: place for flag, place in recipe.loose_flags.items() if flag not in known}:
            message = f"{after.name} does not know {', '.join(others)}"
            why = "the recipe has no server command, so these may be meant for another program"
            bump.add("warning", min(others.values()), message, spec.stack.name, why)
    verdicts = judge_flags(recipe.source, flags, after, spec, before)
    bump.findings += verdicts.findings
    bump.passed |= verdicts.passed


def _variables(bump: BumpReport, before: ServerInterface | None, after: ServerInterface, spec: Spec) -> None:
    for variable, place in bump.recipe.variables.items():
        names = set(spellings(variable, spec.support.recipe))
        knew = before is not None and bool(names & before.variables.named)
        if retired := names & after.variables.retired.keys():
            advice = after.variables.retired[min(retired)]
            bump.add("warning", place, f"{variable} is deprecated in {after.name}", spec.stack.name, advice)
        elif names & after.variables.named:
            bump.passed[variable] = ""
        elif knew or variable not in bump.recipe.expanded:
            why = "nothing in its wheel reads it, so it is silently ignored"
            why += history(knew, before.name if before else None, after.name)
            message = f"{variable} is gone from {after.name}"
            bump.add("error" if knew else "warning", place, message, spec.stack.name, why, "take it out")


def _versions(bump: BumpReport, to: Inventory, spec: Spec) -> None:
    for name, (version, place) in bump.recipe.versions.items():
        if not parsed(version):
            bump.add("skipped", place, f"cannot tell whether {name} {version!r} fits: it is no version", name)
            continue
        beside = replace(to, packages={**to.packages, name: Installed(name=name, version=version)})
        against = [finding for finding in judge(beside, spec) if name in finding.packages]
        for finding in against:
            bump.add(finding.severity, place, finding.message, name, finding.why, finding.fix)
        if not against:
            bump.passed[f"{name} {version}"] = "no rule is against it"
