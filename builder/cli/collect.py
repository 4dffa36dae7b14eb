import click

from builder.cli.options import current_project
from builder.tickets.collect import collect_script


@click.command("collect")
def command() -> None:
    """Print a script for the customer to run. diagnose, reproduce and diff read its output exactly."""
    click.echo(collect_script(current_project().spec), nl=False)
