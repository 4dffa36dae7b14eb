"""Refusing to lock while something that `init --from` left out could be replaced by a public package."""

import os
from collections.abc import Collection

from builder.errors import BadInput
from builder.spec.model import Spec


def require_settled(spec: Spec, supplied: Collection[str], from_indexes: Collection[str] = ()) -> None:
    """`supplied` names the packages of --wheel and --source, and `from_indexes` those that a lock fetches."""
    problems = [
        f"{each.what}: {each.why} ({spec.place('stack', 'unsettled', number)})"
        for number, each in enumerate(spec.stack.unsettled)
        if (each.package in from_indexes if each.optional else each.package not in supplied)
        and not (each.variable and os.environ.get(each.variable, "").strip())
    ]
    if problems:
        raise BadInput(
            "`init --from` could not carry these over, and a lock without them could take other packages",
            details=problems,
            ways_out=[
                "do as each line says",
                "delete its [[stack.unsettled]] entry once constraints/ says the same or you do not need it",
            ],
        )
