"""`gpubake collect`: the script that a customer runs to describe their environment."""

import inspect

from builder.inventory import harmless
from builder.spec.model import Spec
from builder.tickets import collect_script as template


def collect_script(spec: Spec) -> str:
    """Returns the script's source: standing alone, and set to also report the stack's own variables."""
    prefixes = tuple(dict.fromkeys([*template.PREFIXES, *spec.support.recipe.prefixes]))
    own_lines = {
        "PREFIXES =": f"PREFIXES = {prefixes!r}\n",
        f"from {harmless.__name__} import": inspect.getsource(harmless).split('"""\n', 1)[1],
    }
    lines = inspect.getsource(template).splitlines(keepends=True)
    return "".join(next((v for k, v in own_lines.items() if line.startswith(k)), line) for line in lines)
