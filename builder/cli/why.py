import json

import click

from builder.cli.options import current_project, json_option, lock_options, print_json, target_options
from builder.resolve.advice import quote_rule
from builder.resolve.locks import compute_lock
from builder.resolve.options import LockOptions
from builder.resolve.why import SettingOrigin, why, why_setting
from builder.spec.lock import LockedPackage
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
    if settings := why_setting(spec, package):
        _print_settings(settings, as_json)
        return
    found = why(spec, compute_lock(project, select_target(spec, choice), options), package)
    if as_json:
        described = [
            explanation.file.model_dump(mode="json", exclude={"why"})
            | {
                "chain": explanation.chain,
                "others": explanation.others,
                "declared": explanation.declared and str(explanation.declared),
                "rules": [
                    rule.model_dump(include={"id", "reason", "source", "until"}) | {"where": spec.where(rule)}
                    for rule in explanation.rules
                ],
            }
            for explanation in found
        ]
        print_json({"packages": described})
        return
    for explanation in found:
        file = explanation.file
        cuda = f", for CUDA {file.cuda}" if isinstance(file, LockedPackage) and file.cuda else ""
        tree = file.tree if isinstance(file, LockedPackage) else None
        origin = tree.describe(file.sha256) if tree else file.url or file.index
        click.echo(f"{file.name} {file.version}, from {origin}{cuda}")
        quoted = [line for rule in explanation.rules for line in quote_rule(spec, rule)]
        chain = list(explanation.chain)
        if explanation.declared:
            chain[0] += f" ({explanation.declared})"
        for line in (*chain, *(f"also: {other}" for other in explanation.others), *quoted):
            click.echo(f"  {line}")


def _print_settings(settings: list[SettingOrigin], as_json: bool) -> None:
    if as_json:
        print_json({"settings": [{"key": s.key, "value": s.value, "where": str(s.place)} for s in settings]})
        return
    for each in settings:
        click.echo(f"{each.key} = {json.dumps(each.value, ensure_ascii=False)}  ({each.place})")
