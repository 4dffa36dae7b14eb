import inspect

import click

from builder.cli.options import current_project
from builder.inventory import harmless
from builder.tickets import collect_script


@click.command("collect")
def command() -> None:
    """Print a script for the customer to run. diagnose, reproduce and diff read its output exactly."""
    # The script must stand alone, and also report the stack's own variables.
    prefixes = dict.fromkeys([*collect_script.PREFIXES, *current_project().spec.support.recipe.prefixes])
    own_lines = {
        "PREFIXES =": f"PREFIXES = {tuple(prefixes)!r}\n",
        f"from {harmless.__name__} import": inspect.getsource(harmless).split('"""\n', 1)[1],
    }
    for line in inspect.getsource(collect_script).splitlines(keepends=True):
        click.echo(next((own for start, own in own_lines.items() if line.startswith(start)), line), nl=False)
