"""Options that several commands share."""

import functools
import json
from collections.abc import Callable
from typing import Any

import click

from builder.spec.project import Project
from builder.spec.select import Choice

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


def current_project() -> Project:
    return Project(click.get_current_context().find_root().obj)


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))
