from collections.abc import Sequence
from pathlib import Path

import click

from builder.cli.options import chosen_stack
from builder.errors import BadInput
from builder.spec.init import OWN_FILE, init_project, write_schemas
from builder.spec.project import Project


@click.command("init")
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--from",
    "source",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Take the stack from a requirements.txt, pyproject.toml, uv.lock or pylock.toml.",
)
@click.option("--extra", "extras", metavar="NAME", multiple=True, help="With --from: include this extra.")
@click.option("--group", "groups", metavar="NAME", multiple=True, help="With --from: include this group.")
@click.option(
    "--full", is_flag=True, help="Copy all the packaged constraints and locks, and inherit nothing."
)
@click.option("--schema", is_flag=True, help="Only rewrite an existing project's JSON Schemas.")
def command(
    folder: Path, source: Path | None, extras: Sequence[str], groups: Sequence[str], full: bool, schema: bool
) -> None:
    """Start a project in FOLDER that extends one of gpubake's stacks."""
    stack = chosen_stack()
    if bool(source) + full + schema + bool(stack) > 1:
        raise BadInput("give only one of --from, --full, --schema and --stack")
    if (extras or groups) and not source:
        raise BadInput("--extra and --group choose from the file that --from names")
    root = click.get_current_context().find_root().obj / folder  # Never the project above.
    if schema:
        write_schemas(Project.find(root).root / "constraints")
        return
    written, settled = root / "constraints", True
    if source:
        from builder.adopt.adopt import adopt

        paragraphs, settled = adopt(source, root, extras, groups)
        for paragraph in paragraphs:
            click.echo(paragraph)
    else:
        init_project(root, stack, full=full)
    if not settled:
        click.echo(f"Wrote {written}. Settle each [[stack.unsettled]] in {OWN_FILE} before you lock.")
    else:
        click.echo(f"Wrote {written}. Edit it, then run `gpubake lock` or `gpubake image` beside it.")
