"""`gpubake diff`: comparing two environments, and trying recipes against the second."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from builder.bump.companions import Companion, CompanionJudge
from builder.bump.defaults import ChangedDefault, flag_defaults, variable_defaults
from builder.bump.report import Comparison, Verdict
from builder.bump.sides import Side, Wheels, open_side
from builder.bump.variables import VariableJudge
from builder.cache import key_of
from builder.deploy.reader.formats import read_recipe
from builder.deploy.reader.text import Location
from builder.deploy.recipes.flags import judge_flags, no_server
from builder.deploy.recipes.recipe import Flag, Recipe, finding
from builder.errors import BadInput, GpubakeError
from builder.findings import Finding
from builder.inventory.diff import Change, compare
from builder.inventory.edits import FileComparison
from builder.inventory.model import Inventory
from builder.spec.fields import Arch
from builder.spec.model import Spec
from builder.surface.flags import ServerParser, server_parser, top_module
from builder.surface.imports import Exports
from builder.surface.kept import kept
from builder.surface.source import Source


def diff(
    spec: Spec,
    names: tuple[str, str],
    read_list: Callable[[str], Inventory],
    *,
    recipes: Sequence[Path] = (),
    arch: Arch | None = None,
    offline: bool = False,
) -> Comparison:
    """Returns what changed from one side to the other. `read_list` reads a side that is a lock or a paste."""
    if names == ("-", "-"):
        raise BadInput("only one side can be standard input")
    sources, keys = spec.support.recipe, spec.publish.image_keys
    read = [read_recipe(path, sources, keys) for path in dict.fromkeys(recipes)]
    wheels = Wheels(spec, offline=offline)
    with ExitStack() as opened:
        before, after = (opened.enter_context(open_side(name, wheels, read_list, arch)) for name in names)
        return compare_sides(spec, before, after, read)


def compare_sides(spec: Spec, before: Side | None, after: Side, recipes: Sequence[Recipe]) -> Comparison:
    result = Comparison(before, after, verdicts=list(map(Verdict, recipes)))
    stack, sources = spec.stack.name, spec.support.recipe
    if before:
        result.difference = compare(before.inventory, after.inventory, spec, _by_files(before, after))
    for verdict in result.verdicts:
        verdict.findings += filter(None, [no_server(verdict.recipe.source, spec)])
    changes = (*result.difference.gpu_stack, *result.difference.packages) if result.difference else ()
    differs = any(each.name == stack and each.before and each.after for each in changes)
    has_companion = after.subject and after.inventory.packages.keys() & {*sources.companions}
    if not (sources.parser and sources.commands and (recipes or differs or has_companion)):
        return result

    def opened(side: Side, needed: bool) -> Source | None:
        """Returns the stack's source, once all that it offers has been read."""
        try:
            source = side.source(stack, top_module(sources))
            if gaps := server_parser(source, sources).gaps:
                message = f"not all flags of {source.name} could be read, nor their defaults: {gaps[0]}"
                result.findings.append(Finding(check="defaults", severity="skipped", message=message))
            return source
        except GpubakeError as error:
            if needed:
                raise
            message = f"defaults were not compared: {error.message}"
            result.findings.append(Finding(check="defaults", severity="skipped", message=message))
            return None

    if new := opened(after, bool(recipes)):
        _judge(result, spec, opened(before, False) if before else None, new)
    return result


def _by_files(before: Side, after: Side) -> Callable[[str], Change | None]:
    """Returns how the files of a package differ where its version does not. Untouched locks need no files."""
    a, b = before.subject, after.subject
    if not (a and b) or (a.untouched_lock() and b.untouched_lock()) or (a.digest and a.digest == b.digest):
        return lambda _: None

    def find() -> dict[str, Change]:
        old, new = before.inventory.packages, after.inventory.packages
        files = cache(lambda: FileComparison(a, b))
        same = (name for name in old if name in new and old[name].version == new[name].version)
        return {name: change for name in same if (change := files().change(name))}

    key = key_of("edits", a.digest, b.digest, type(a).__name__, type(b).__name__)
    return (kept(dict[str, Change], key, find) if a.digest and b.digest else find()).get


def _judge(result: Comparison, spec: Spec, old: Source | None, new: Source) -> None:
    sources = spec.support.recipe
    parser, old_parser = server_parser(new, sources), server_parser(old, sources) if old else None
    variables = VariableJudge(spec, old, new)
    companions = CompanionJudge(result.after, Exports(old) if old else None, Exports(new), parser)
    if old_parser and variables.before:
        result.defaults += flag_defaults(old_parser, parser)
        result.defaults += variable_defaults(variables.before, variables.after)
    result.modules, used = companions.moved, dict[Companion, Location]()
    for verdict in result.verdicts:
        recipe = verdict.recipe
        used |= (beside := companions.used_by(recipe))
        _flags(verdict, old_parser, parser, spec, companions.flags_of(beside))
        for name in recipe.variables:
            problem, edits = variables.judge(name, recipe)
            verdict.findings += filter(None, [problem])
            verdict.edits += edits
            verdict.passed |= {name: ""} if not problem and variables.is_read(name) else {}
        verdict.findings += companions.scripts(recipe)
        for companion, place in beside.items():
            findings = companions.judge(companion)
            verdict.findings += (each.at(place) for each in findings)
            if all(each.severity == "note" for each in findings):
                verdict.passed[f"{companion.name} {companion.version}"] = "no rule is against it"
        for default in (each for each in result.defaults if not each.moved and recipe.servers):
            default.unset_in += [] if default.is_set_by(recipe, parser) else [recipe.source]
            _new_meaning(verdict, default, parser)
        for unread in (each for each in recipe.unread if each.hides_flags or not recipe.servers):
            verdict.findings.append(finding("skipped", unread.message).at(unread.place))
        if not recipe.servers:
            why = f"a server command is one of: {', '.join(sources.commands)}"
            problem = replace(finding("error", "no server command was found", why), code="no-server")
            verdict.findings.append(problem.at(Location(recipe.source, 1)))
    result.findings += companions.unused(used)


def _flags(
    verdict: Verdict, before: ServerParser | None, after: ServerParser, spec: Spec, launcher: set[str]
) -> None:
    recipe, flags = verdict.recipe, verdict.recipe.flags
    if not recipe.servers:
        # With no server command or section to go by, a flag is the server's if either side knows it.
        known = {*after.options, *(before.options if before else ())}
        loose = (recipe.keys | recipe.loose_flags).items()
        flags = [Flag(name, (), place, known=False, attached=True) for name, place in loose if name in known]
        if others := {flag: place for flag, place in recipe.loose_flags.items() if flag not in known}:
            why = "the recipe has no server command, so these may be meant for another program"
            message = f"{after.name} does not know {', '.join(others)}"
            verdict.findings.append(finding("warning", message, why).at(min(others.values())))
    judged = judge_flags(recipe.source, flags, after, spec, before, launcher)
    verdict.findings += judged.findings
    verdict.passed |= judged.passed


def _new_meaning(verdict: Verdict, default: ChangedDefault, parser: ServerParser) -> None:
    """Warns of a flag that the recipe sets, and whose default and help both changed."""
    was, now = default.options or (None, None)
    given = (each for each in verdict.recipe.flags if not each.off and parser.option(each.name) is now)
    if was and now and not now.keys and was.help != now.help and (flag := next(given, None)):
        values = f"{default.shown('before')} to {default.shown('after')}"
        message = f"{flag.name} may have a new meaning: its help changed, and its default from {values}"
        why = f"before: {was.help}\nafter: {now.help}"
        verdict.findings.append(finding("warning", message, why).at(flag.place))
        verdict.passed.pop(flag.name, None)
