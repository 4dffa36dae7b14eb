"""The records of a builder's cache."""

import re
from collections.abc import Collection

from builder.engine.engine import Engine


def cache_records(engine: Engine, builder: str | None = None) -> dict[str, str]:
    """Each record by its ID, as `buildx du` describes it."""
    listed = _buildx(engine, builder, "du", "--verbose", doing="list")
    return {record.split()[0]: record for record in re.split(r"^ID:\s*", listed, flags=re.M)[1:]}


def drop_records(engine: Engine, ids: Collection[str], builder: str | None = None) -> None:
    """Those that a running build uses stay."""
    if ids:
        _buildx(engine, builder, "prune", "--force", "--all", f"--filter=id={'|'.join(ids)}", doing="prune")


def _buildx(engine: Engine, builder: str | None, *arguments: str, doing: str) -> str:
    named = [f"--builder={builder}"] if builder else []
    whose = f"the builder {builder}" if builder else "the engine"
    return engine.docker("buildx", *arguments, *named, doing=f"{doing} the build cache of {whose}")
