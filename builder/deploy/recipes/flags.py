"""What the stack's parser would say of a recipe's flags, for `check`, `diff` and `bump` alike."""

import difflib
import re
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from builder.checks.report import first_few
from builder.deploy.recipes.recipe import Flag, finding
from builder.findings import Finding
from builder.inventory.builds import matches_any
from builder.inventory.harmless import HIDDEN, shareable
from builder.spec.model import Spec
from builder.surface.flags import ServerParser


class FlagVerdicts(NamedTuple):
    findings: list[Finding]
    passed: dict[str, str]
    """The flags that are taken, each with a remark or none."""


def no_server(source: str, spec: Spec) -> Finding | None:
    """Returns the finding for a project whose stack does not say how its server is started."""
    if spec.support.recipe.commands and spec.support.recipe.parser:
        return None
    message = f"no flag can be checked: the stack {spec.stack.name} declares no server"
    fix = "pass --stack, or set `commands` and `parser` under [support.recipe]"
    return finding("error", message, fix=fix).at(source)


def judge_flags(
    source: str,
    flags: Sequence[Flag],
    parser: ServerParser,
    spec: Spec,
    before: ServerParser | None = None,
    launcher: Container[str] = (),
) -> FlagVerdicts:
    """Judges each flag alone.

    `before` is the parser that the recipe was written for, if that is known. `launcher` has the flags that a
    companion takes before it hands the rest to the server.
    """
    findings, passed = list[Finding](), dict[str, str]()
    given = {flag.name for flag in flags if not flag.off}
    problems: dict[str, set[str]] = {}
    unknown, untried = list[str](), list[str]()
    for flag in flags:
        option = parser.option(flag.name)
        is_foreign = not option and matches_any(flag.name, spec.support.recipe.foreign_flags)
        is_launchers = flag.name in launcher and flag.name not in parser.options
        if is_foreign or is_launchers or (flag.off and flag.name in given):
            continue
        if (problem := _problem(flag, parser, before)) and problem.message not in problems.get(flag.name, ()):
            problems.setdefault(flag.name, set()).add(problem.message)
            findings.append(problem.at(flag.place))
        if not option:
            continue
        (meaning,) = parser.meanings(flag.name)
        passed[flag.name] = f"short for {meaning}" if meaning != flag.name else ""
        if not flag.known and option.nargs == 0 and not flag.attached:
            message = f"cannot tell which flags {flag.values[0]} gives the server"
            findings.append(finding("skipped", message).at(flag.place))
        elif not flag.known and option.choices:
            unknown.append(flag.name)
        elif flag.values and option.kind == "unknown":
            untried.append(flag.name)
    if names := first_few(dict.fromkeys(unknown), 8):
        why = "the value is only known at run time, and so is any backend that it selects"
        findings.append(finding("skipped", f"cannot tell which choice is given to {names}", why).at(source))
    if names := first_few(dict.fromkeys(untried), 8):
        why = "only running the server's code would show which values it takes"
        findings.append(finding("note", f"the value of {names} was not judged", why).at(source))
    findings = [replace(each, packages=(spec.stack.name,)) for each in findings]
    return FlagVerdicts(findings, {name: remark for name, remark in passed.items() if name not in problems})


def _problem(flag: Flag, parser: ServerParser, before: ServerParser | None) -> Finding | None:
    def history(what: str) -> str:
        return f"; {before.name} {what}" if before and before.name != parser.name else ""

    meanings = parser.meanings(flag.name)
    knew = before and before.option(flag.name)
    if not meanings and parser.gaps:
        why = f"not all of its flags could be read: {first_few(parser.gaps, 3)}"
        return finding("skipped", f"cannot tell whether {parser.name} takes {flag.name}", why)
    if len(meanings) != 1:
        close = _replacements(flag.name, parser, before)
        fix = f"did you mean {' or '.join(close[:4])}?" if close else "take it out"
        verb = "is ambiguous in" if meanings else "is gone from" if knew else "is unknown to"
        message = f"{flag.name} {verb} {parser.name}"
        if flag.off:
            return finding("warning", message, "it is switched off, so the launcher does not pass it", fix)
        why = "the server refuses to start with a flag that it does not know"
        return finding("error", message, why + history("knew it" if knew else "did not know it either"), fix)
    option = parser.options[meanings[0]]
    if not flag.off and (error := _refusal(flag, parser) if flag.known else option.refusal):
        if _may_end_in_positional(flag, parser):
            message = f"cannot tell whether the last word of {flag} is the {parser.positional}"
            return finding("skipped", message, "the flag does not take that word", "put it before the flags")
        close = difflib.get_close_matches(" ".join(flag.values), option.choices, n=2)
        took = before is not None and knew and not _refusal(flag, before)
        why = error + history("took it" if took else "refused it too")
        fix = f"did you mean {' or '.join(close)}?" if close else ""
        # A flag that takes any text, or none, may have been given a credential.
        is_open = option.nargs == 0 or not (option.choices or option.kind in ("int", "float", "size"))
        values = [shareable(flag.name, each) if is_open else each for each in flag.values]
        for value in set(flag.values) - set(values):
            why = why.replace(repr(value), HIDDEN).replace(f" {value}", f" {HIDDEN}")
        return finding("error", f"{parser.name} refuses {' '.join([flag.name, *values])}", why, fix)
    if option.deprecation and not flag.off:
        return finding("warning", f"{flag.name} is deprecated in {parser.name}", option.deprecation)
    return None


def _refusal(flag: Flag, parser: ServerParser) -> str:
    return parser.refusal(flag.name, flag.values, attached=flag.attached)


def _may_end_in_positional(flag: Flag, parser: ServerParser) -> bool:
    """Returns whether a word too many may be the model. A number or a truth value is meant for the flag."""
    if not (parser.positional and flag.values) or flag.attached or flag.after_model:
        return False
    is_value = re.fullmatch(r"(?i)true|false|[\d.]+", flag.values[-1])
    return not is_value and not parser.refusal(flag.name, flag.values[:-1])


@cache
def _replacements(flag: str, parser: ServerParser, before: ServerParser | None) -> list[str]:
    """Returns the flags that the old parser gave for this one, those whose help names it, or similar ones."""
    was = before.option(flag) if before else None
    given = [*was.names, *re.findall(r"--\w[\w-]*", was.deprecation)] if was else []
    naming = [
        name
        for name, option in parser.options.items()
        if name == option.names[0] and flag in option.help.replace(",", " ").replace(".", " ").split()
    ]
    kept = [name for name in dict.fromkeys(given) if name in parser.options]
    return kept or parser.meanings(flag) or naming or difflib.get_close_matches(flag, parser.options, 2, 0.8)
