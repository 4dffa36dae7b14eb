import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click

from builder.cli.options import current_project, json_option, lock_options, print_json, target_options
from builder.errors import BadInput
from builder.resolve.advice import advice, applied_rules, stray_files, unused_rules
from builder.resolve.locks import LockResult, check_locks, disagreements, ensure_locks
from builder.resolve.options import LockOptions
from builder.resolve.targets import all_targets
from builder.spec.select import Choice, select_target

log = logging.getLogger(__name__)

_EVERYTHING = "*"


@click.command("lock")
@target_options
@click.option("--all", "everything", is_flag=True, help="Every stack's matrix, and every other lock.")
@click.option("--check", is_flag=True, help="Write nothing, and fail if a lock is stale. Needs no network.")
@click.option(
    "--upgrade",
    metavar="[PKG]",
    multiple=True,
    is_flag=False,
    flag_value=_EVERYTHING,
    help="Move this package, or all, to the newest version that fits.",
)
@lock_options
@json_option
def command(
    choice: Choice, everything: bool, check: bool, upgrade: Sequence[str], options: LockOptions, as_json: bool
) -> None:
    """Resolve a target to a hashed lock. A lock that is fresh stays as it is."""
    if everything and choice != Choice():
        raise BadInput("--all is every target of the project, so it takes no TARGET options")
    if check and (upgrade or options.as_of):
        raise BadInput("--check changes nothing, so it cannot go with --upgrade or --as-of")
    options = replace(options, follow_gpubake=True, ship_facts=everything and not options.one_off)
    if upgrade:
        options = replace(options, upgrade=() if _EVERYTHING in upgrade else tuple(upgrade))
    projects = current_project().each_stack() if everything else [current_project()]
    results: list[LockResult] = []
    warnings: list[str] = []
    for project in projects:
        spec = project.spec
        targets = all_targets(project) if everything else [select_target(spec, choice)]
        found = (check_locks if check else ensure_locks)(project, targets, options)
        results += found
        locks = [result.stored for result in found]
        warnings += [*unused_rules(spec, locks), *disagreements(locks)]
        warnings += dict.fromkeys(line for lock in locks for line in stray_files(lock))
    for warning in warnings:
        log.warning("%s", warning)
    if as_json:
        described = [_describe(result) for result in results]
        print_json(({"locks": described} if everything else described[0]) | {"warnings": warnings})
        return
    for result in results:
        _print(result, brief=everything or check)


def _describe(result: LockResult) -> dict[str, Any]:
    spec, lock = result.project.spec, result.stored
    extra = {"path": str(result.path), "changed": result.changed, "notes": advice(spec, lock)}
    return lock.model_dump(mode="json") | extra | {"applied": applied_rules(spec, lock)}


def _print(result: LockResult, brief: bool) -> None:
    spec, lock = result.project.spec, result.stored
    size = sum(package.size for package in lock.packages) / 2**30
    state = "written" if result.changed else "up to date"
    click.echo(f"{result.path}: {state}; {len(lock.packages)} packages, {size:.1f} GiB to download")
    if result.previous and result.changed:
        for line in result.previous.changes_to(lock):
            click.echo(f"  {line}")
    if brief:
        return
    stack = [p for part in spec.components.values() for p in lock.packages if p.name in part.packages]
    for package in stack:
        cuda = f"  CUDA {package.cuda}" if package.cuda else ""
        click.echo(f"  {package.name:<32} {package.version:<14}{cuda}".rstrip())
    if built := [f"{package.name} {package.version}" for package in lock.packages if package.source]:
        click.echo(f"Built from source: {', '.join(built)}")
    for paragraph in (*applied_rules(spec, lock), *advice(spec, lock)):
        click.echo(paragraph)
