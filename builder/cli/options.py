"""Options that several commands share."""

import functools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from builder.errors import BadInput, GpubakeError
from builder.resolve.options import LockOptions, parse_date
from builder.spec.fields import ARCHES
from builder.spec.load import stacks_in
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import Choice

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

_STACK = "gpubake.stack"


def all_of(*options: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def _completed(*names: str, of: Callable[[Spec], Iterable[str]], **settings: Any) -> Decorator:
    """An option whose values the shell completes from the project's constraints."""

    def complete(ctx: click.Context, _: click.Parameter, begun: str) -> list[str]:
        try:
            spec = Project.find(ctx.find_root().params["directory"] or Path(), ctx.meta.get(_STACK)).spec
        except GpubakeError:
            return []
        return [value for value in of(spec) if value.startswith(begun)]

    return click.option(*names, shell_complete=complete, **settings)


_target_options = all_of(
    _completed("--release", of=lambda spec: spec.releases, metavar="V", help="The release of the stack."),
    _completed("--arch", of=lambda _: ARCHES, metavar="amd64|arm64", help="The CPU architecture."),
    _completed("--cuda", of=lambda spec: spec.cuda, metavar="X.Y", help="The CUDA version."),
    _completed("--gpu", of=lambda spec: spec.gpus, metavar="NAME", help="The GPU, or `none` for any other."),
    click.option("--python", metavar="X.Y", help="The Python version."),
    _completed("--base", of=lambda spec: spec.bases, metavar="REF", help="The base image."),
    _completed(
        "--with",
        "features",
        of=lambda spec: spec.features,
        metavar="FEATURE",
        multiple=True,
        help="Add a feature.",
    ),
    _completed(
        "--without-rule",
        "without_rules",
        of=lambda spec: (rule.id for rule in spec.rules),
        metavar="ID",
        multiple=True,
        help="Solve without this rule.",
    ),
)

source_option = click.option(
    "--source",
    "sources",
    metavar="PATH|git+URL@REF",
    multiple=True,
    help="Build the package in this folder or commit, and solve for its own dependencies.",
)

_lock_options = all_of(
    click.option(
        "--wheel",
        "wheels",
        metavar="FILE",
        multiple=True,
        type=click.Path(exists=True, path_type=Path),
        help="Install this wheel, or the one that fits from this folder, or fail.",
    ),
    source_option,
    click.option(
        "--editable", is_flag=True, help="With --source: use a checkout that is mounted at /src/NAME."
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

    return _target_options(with_choice)


def lock_options(command: Command) -> Command:
    """Adds the options that shape a lock, and passes them as one `options`. It goes under
    `target_options`, because a source tree can choose the release.
    """

    @functools.wraps(command)
    def with_options(
        *args: Any, as_of: str | None, sources: tuple[str, ...], editable: bool, **rest: Any
    ) -> None:
        def ask_backend(*asked: Any) -> Any:
            from builder.build import sources  # Slow to import, and most locks need no engine.

            return sources.ask_backend(current_project(), rest["choice"].base, *asked)

        options = LockOptions(
            as_of=parse_date(as_of) if as_of else None,
            ask_backend=ask_backend,
            **{name: rest.pop(name) for name in ("wheels", "require", "offline")},
        )
        if sources and rest.get("everything"):
            raise BadInput("--source is one version, so it does not go with --all")
        if sources or editable:
            from builder.build.sources import with_sources

            rest["choice"], options = with_sources(
                current_project(), rest["choice"], options, sources, editable
            )
        command(*args, options=options, **rest)

    return _lock_options(with_options)


def _keep_stack(ctx: click.Context, _: click.Parameter, name: str | None) -> None:
    ctx.meta[_STACK] = (name or "").strip().lower() or None


def _complete_stack(ctx: click.Context, _: click.Parameter, begun: str) -> list[str]:
    project = Project.find(ctx.find_root().params["directory"] or Path())
    return [name for name in stacks_in(project.constraints) if name.startswith(begun)]


STACK_OPTION = click.Option(
    ["--stack"],
    metavar="NAME",
    expose_value=False,
    callback=_keep_stack,
    shell_complete=_complete_stack,
    help="The stack: a folder of constraints/stacks/.",
)


def chosen_stack() -> str | None:
    return click.get_current_context().meta.get(_STACK)


def current_project() -> Project:
    return Project.find(click.get_current_context().find_root().obj, chosen_stack())


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))
