"""Options that several commands share."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from builder.spec.project import Project
from builder.spec.select import Choice
from builder.workflows.lock import LockOptions, parse_date

Command = Callable[..., None]

_TARGET = (
    click.option("--release", metavar="V", help="The release of the stack."),
    click.option("--arch", metavar="amd64|arm64", help="The CPU architecture."),
    click.option("--cuda", metavar="X.Y", help="The CUDA version."),
    click.option("--gpu", metavar="NAME", help="The GPU, or `none` for no GPU in particular."),
    click.option("--python", metavar="X.Y", help="The Python version."),
    click.option("--base", metavar="REF", help="The base image."),
    click.option("--with", "features", metavar="FEATURE", multiple=True, help="Add a feature."),
    click.option("--without-rule", "without_rules", metavar="ID", multiple=True, help="Lift a rule."),
)

_LOCK = (
    click.option(
        "--wheel",
        "wheels",
        metavar="FILE",
        multiple=True,
        type=click.Path(exists=True, path_type=Path),
        help="Install this wheel, or the one that fits from this folder, or fail.",
    ),
    click.option("--require", metavar="'PKG==V'", multiple=True, help="One more requirement, for this run."),
    click.option("--as-of", metavar="DATE", help="Solve afresh from the files uploaded by this date."),
    click.option("--offline", is_flag=True, help="Ask no index; use what is cached."),
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def target_options(command: Command) -> Command:
    """Adds the TARGET options, and passes them as one `choice`."""

    @functools.wraps(command)
    def with_choice(*args: Any, **options: Any) -> None:
        typed = {name: options.pop(name) for name in Choice.__dataclass_fields__}
        command(*args, choice=Choice(**{name: value for name, value in typed.items() if value}), **options)

    for option in reversed(_TARGET):
        with_choice = option(with_choice)
    return with_choice


def lock_options(command: Command) -> Command:
    """Adds the options that shape a lock, and passes them as one `options`."""

    @functools.wraps(command)
    def with_options(*args: Any, as_of: str | None, **rest: Any) -> None:
        options = LockOptions(
            as_of=parse_date(as_of) if as_of else None,
            **{name: rest.pop(name) for name in ("wheels", "require", "offline")},
        )
        command(*args, options=options, **rest)

    for option in reversed(_LOCK):
        with_options = option(with_options)
    return with_options


def current_project() -> Project:
    return Project(click.get_current_context().find_root().obj)


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))
