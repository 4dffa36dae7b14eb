import sys
from collections.abc import Iterable
from typing import Any

import click

from builder.checks.report import first_few, printable
from builder.cli.options import current_project, json_option, print_json
from builder.inventory.diff import Change
from builder.spec.select import Choice
from builder.tickets.bisect.bisect import Answer, bisect
from builder.tickets.bisect.command import DEFAULT_SECONDS, MOUNTS, Command, parse_env, parse_mounts
from builder.tickets.reproduce.plan import ALLOW_URLS, ReproduceOptions

_SHOWN_FILES = 12


@click.command("bisect")
@click.argument("good")
@click.argument("bad")
@click.option("--run", metavar="COMMAND", required=True, help="A shell command that passes on GOOD only.")
@click.option(
    "--gpus", metavar="[all|N|device=ID]", is_flag=False, flag_value="all", help="Give the command GPUs."
)
@click.option("--env", metavar="NAME=VALUE", multiple=True, help="Set a variable for the command.")
@click.option(
    "--mount",
    metavar="PATH[:/PLACE]",
    multiple=True,
    help=f"Show it a file or folder, read-only; by default in {MOUNTS}.",
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(1, 7 * 24 * 3600),
    default=DEFAULT_SECONDS,
    show_default=True,
    help="A run that takes longer has failed.",
)
@click.option("--split", is_flag=True, help="Move packages one by one, even against their requirements.")
@click.option("--restart", is_flag=True, help="Do not resume an interrupted search.")
@click.option("--arch", metavar="amd64|arm64", help="The CPU of a paste, or of a multi-architecture image.")
@click.option("--cuda", metavar="X.Y", help="The CUDA version of a paste.")
@click.option("--python", metavar="X.Y", help="The Python version of a paste.")
@click.option("--base", metavar="REF", help="The base image for a paste or a lock.")
@click.option(ALLOW_URLS, is_flag=True, help="Fetch the wheels and the image that a paste names.")
@json_option
def command(good: str, bad: str, allow_urls: bool, as_json: bool, **typed: Any) -> None:
    """Find the smallest change of packages from GOOD to BAD that makes a command fail.

    Each is an image, a lock or a paste. As for `git bisect run`, exit status 0 is good, 125 skips a step,
    128 and above abort, and any other is bad.
    """
    choice = Choice(**{name: typed.pop(name) for name in ("arch", "cuda", "python", "base")})
    env, mounts = parse_env(typed.pop("env")), parse_mounts(typed.pop("mount"))
    test = Command(env=env, mounts=mounts, text=typed.pop("run"), seconds=typed.pop("timeout"), **typed)
    options = ReproduceOptions(choice=choice, allow_urls=allow_urls)
    answer = bisect(current_project(), good, bad, test, options)
    if as_json:
        print_json(answer.to_json(good, bad))
    else:
        _print(answer)
    sys.exit(answer.outcome != "found")


def _print(answer: Answer) -> None:
    click.secho(printable(answer.summary), bold=True)
    _print_changes(change for group in answer.culprits for change in group)
    if answer.along:
        click.echo("That requires these, which pass without it:")
        _print_changes(answer.along)
    if answer.evidence and answer.evidence.output:
        click.echo("\nThe command's last lines:")
        click.echo("\n".join(f"  {printable(line)}" for line in answer.evidence.output))
    outside = answer.outside
    titled = {"Platform": outside.platform, "Environment": outside.environment}
    titled["Debian packages"] = outside.debian
    for title in filter(titled.get, titled):
        click.secho(f"\n{title}", bold=True)
        _print_changes(titled[title])
    if outside.files:
        click.secho("\nFiles of no package", bold=True)
        click.echo(printable(f"  {first_few(outside.files, _SHOWN_FILES)}"))
    click.echo()
    for note in answer.notes:
        click.echo(f"note: {printable(note)}")
    among = f"; changed packages: {len(answer.changes)}" if answer.changes else ""
    click.echo(f"runs: {len(answer.steps)}{among}")
    if answer.rule:
        click.secho("\nTo keep it out of your locks, add this to a file in constraints/:\n", bold=True)
        click.echo(answer.rule, nl=False)


def _print_changes(changes: Iterable[Change]) -> None:
    for change in changes:
        remark = "" if change.kind in ("upgraded", "changed") else f"  ({change.kind.replace('-', ' ')})"
        click.echo(printable(f"  {change.name}  {change.before or '-'}  ->  {change.after or '-'}{remark}"))
