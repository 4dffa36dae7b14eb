"""The records of a builder's cache."""

import re
from collections.abc import Collection

from builder.engine.engine import Engine

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_SIZE = re.compile(rf"^\s*([\w ]+):\s*([\d.]+)({'|'.join(_UNITS)})$", re.M)


def cache_records(engine: Engine, builder: str | None = None) -> dict[str, str]:
    """Each record by its ID, as `buildx du` describes it."""
    listed = _buildx(engine, builder, "du", "--verbose", doing="list")
    return {record.split()[0]: record for record in re.split(r"^ID:\s*", listed, flags=re.M)[1:]}


def drop_records(engine: Engine, ids: Collection[str], builder: str | None = None) -> None:
    """Those that a running build uses stay."""
    if ids:
        _buildx(engine, builder, "prune", "--force", "--all", f"--filter=id={'|'.join(ids)}", doing="prune")


def keeps(policy: str, cached: int, free: int | None) -> bool:
    """Whether a builder leaves its newest `cached` bytes alone, unused, while `free` bytes of disk are left.

    `policy` is what `buildx inspect` says. Rules for some kinds of record, or for old ones, do not count.
    """
    for rule in re.split(r"^GC Policy rule.*", policy, flags=re.M)[1:]:
        sizes = {
            name: float(number) * 1024 ** _UNITS.index(unit) for name, number, unit in _SIZE.findall(rule)
        }
        reserved = sizes.get("Reserved Space", sizes.get("Keep Bytes", 0))
        most, least_free = sizes.get("Max Used Space"), sizes.get("Min Free Space")
        roomy = (most or least_free) and cached <= (most or cached) and (free or 0) >= (least_free or 0)
        if not (cached <= reserved or roomy or re.search(r"^\s*(Filters|Keep Duration):", rule, re.M)):
            return False
    return True


def _buildx(engine: Engine, builder: str | None, *arguments: str, doing: str) -> str:
    named = [f"--builder={builder}"] if builder else []
    whose = f"the builder {builder}" if builder else "the engine"
    return engine.docker("buildx", *arguments, *named, doing=f"{doing} the build cache of {whose}")
