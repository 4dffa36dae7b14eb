import click

from builder.cli.options import current_project, json_option, print_json
from builder.resolve.targets import list_targets


@click.command("targets")
@json_option
def command(as_json: bool) -> None:
    """List every release's targets, and which of them have a lock."""
    project = current_project()
    spec = project.spec
    states = list_targets(project)
    if as_json:
        rows = [t.model_dump(mode="json") | {"name": t.name, "lock": state} for t, state in states.items()]
        names = {"gpus": list(spec.gpus), "features": list(spec.features), "bases": list(spec.bases)}
        print_json({"targets": rows, **names})
        return
    table = [(t.release, t.cuda, t.arch, t.gpu or "any other", state) for t, state in states.items()]
    for row in (("RELEASE", "CUDA", "ARCH", "GPU", "LOCK"), *table):
        click.echo("{:<10} {:<6} {:<7} {:<10} {}".format(*row))
    click.echo()
    for option, known in (("--gpu", spec.gpus), ("--with", spec.features), ("--base", spec.bases)):
        if known:
            click.echo(f"{option:<7} {' '.join(known)}")
