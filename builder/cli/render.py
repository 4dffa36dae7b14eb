"""gpubake render"""

import click

from builder.cli.options import current_project, json_option, lock_options, print_json, target_options
from builder.dockerfile.folder import check_rendered, dockerfile_text, render_targets
from builder.errors import BadInput
from builder.resolve.options import LockOptions
from builder.resolve.targets import renderable_targets
from builder.spec.select import Choice, select_target


@click.command("render")
@target_options
@lock_options
@click.option("--all", "everything", is_flag=True, help="Render every target whose lock is committed.")
@click.option("--check", is_flag=True, help="Write nothing, and fail if a Dockerfile is stale.")
@click.option("--stdout", is_flag=True, help="Print the Dockerfile, and write no file.")
@json_option
def command(
    choice: Choice, options: LockOptions, everything: bool, check: bool, stdout: bool, as_json: bool
) -> None:
    """Write the Dockerfile for a target, locking first if needed.

    All architectures of a release, CUDA version and variant share one folder, which plain
    `docker buildx build` can build.
    """
    if everything and choice != Choice():
        raise BadInput("--all takes no target options")
    if stdout and (everything or check or as_json):
        raise BadInput("--stdout prints one Dockerfile, so it does not go with --all, --check or --json")
    if stdout:
        project = current_project()
        click.echo(dockerfile_text(project, select_target(project.spec, choice), options), nl=False)
        return
    folders = []
    for project in current_project().each_stack() if everything else [current_project()]:
        targets = renderable_targets(project) if everything else [select_target(project.spec, choice)]
        folders += (check_rendered if check else render_targets)(project, targets, options)
    paths = [str(folder / "Dockerfile") for folder in folders]
    if as_json:
        print_json({"dockerfiles": paths})
    else:
        click.echo("\n".join(f"{path} is up to date" if check else path for path in paths))
