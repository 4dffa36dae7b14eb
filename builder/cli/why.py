import json
from typing import Any

import click

from builder.cli.options import current_project, json_option, lock_options, print_json, target_options
from builder.resolve.advice import quote_rule
from builder.resolve.locks import compute_lock
from builder.resolve.options import LockOptions
from builder.resolve.why import Explanation, why, why_setting
from builder.spec.lock import LockedPackage
from builder.spec.model import Spec
from builder.spec.select import Choice, select_target


@click.command("why")
@click.argument("package", metavar="PKG|KEY")
@target_options
@lock_options
@json_option
def command(package: str, choice: Choice, options: LockOptions, as_json: bool) -> None:
    """Show the chain of requirements and the rules behind a package's version.

    For a dotted key of the constraints, such as image.packages, show the file that each value came from.
    """
    project = current_project()
    spec = project.spec
    settings = why_setting(spec, package)
    if settings and as_json:
        print_json({"settings": settings})
    elif settings:
        for each in settings:
            click.echo(f"{each['key']} = {json.dumps(each['value'], ensure_ascii=False)}  ({each['where']})")
    else:
        found = why(spec, compute_lock(project, select_target(spec, choice), options), package)
        if as_json:
            print_json({"packages": [_describe(spec, each) for each in found]})
        else:
            click.echo("\n".join(line for each in found for line in _lines(spec, each)))


def _lines(spec: Spec, each: Explanation) -> list[str]:
    file, lines = each.file, [*each.chain, *(f"also: {other}" for other in each.others)]
    cuda = f", for CUDA {file.cuda}" if isinstance(file, LockedPackage) and file.cuda else ""
    tree = file.tree if isinstance(file, LockedPackage) else None
    origin = tree.describe(file.sha256) if tree else file.url or file.index
    if each.declared:
        lines[0] += f" ({each.declared})"
    lines += [line for rule in filter(None, map(spec.rule, each.rules)) for line in quote_rule(spec, rule)]
    return [f"{file.name} {file.version}, from {origin}{cuda}", *(f"  {line}" for line in lines)]


def _describe(spec: Spec, each: Explanation) -> dict[str, Any]:
    keys, rules = {"id", "reason", "source", "until"}, filter(None, map(spec.rule, each.rules))
    return each.file.model_dump(mode="json", exclude={"why"}) | {
        "chain": each.chain,
        "others": each.others,
        "declared": each.declared and str(each.declared),
        "rules": [rule.model_dump(include=keys) | {"where": spec.where(rule)} for rule in rules],
    }
