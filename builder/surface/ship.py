"""`python -m builder.surface.ship` writes what every committed lock's stack offers into constraints/."""

import hashlib
import json
import lzma
from typing import Any

from builder.files import write_atomic
from builder.index.indexes import Indexes
from builder.spec.load import load_spec, packaged_constraints
from builder.spec.lock import read_lock
from builder.spec.support import RecipeSources
from builder.surface.argparse_model import ParserReader
from builder.surface.flags import flags_key, top_module
from builder.surface.imports import find_modules, modules_key
from builder.surface.kept import SHIPPED
from builder.surface.names import Names
from builder.surface.source import Source, files_key, from_wheel
from builder.surface.variables import find_variables, variables_key


def entries(wheel: Source, hashes: list[str], sources: RecipeSources) -> dict[str, Any]:
    """Returns a release's flags, variables and modules, under its wheels' hashes and that of its files."""
    own = (p for p in wheel.paths if p.startswith(f"{top_module(sources)}/") and p.endswith(".py"))
    keys = [*hashes, files_key({path: hashlib.sha256(wheel.read(path)).hexdigest() for path in own})]
    flags, variables = ParserReader(Names(wheel), sources).read(), find_variables(wheel, sources)
    return {
        " ".join(flags_key(key, sources) for key in keys): flags.model_dump(exclude_defaults=True),
        " ".join(variables_key(key, sources) for key in keys): variables.model_dump(exclude_defaults=True),
        " ".join(map(modules_key, keys)): find_modules(wheel),
    }


def main() -> None:
    folder = packaged_constraints()
    releases: dict[tuple[str, str], dict[str, Any]] = {}
    for lock in map(read_lock, sorted(folder.glob("locks/*.toml"))):
        if locked := lock.package(lock.target.stack):
            releases.setdefault((locked.name, locked.version), {})[locked.sha256] = lock, locked
    found: dict[str, Any] = {}
    for (stack, _), wheels in releases.items():
        # A release's wheels for the two CPUs declare the same, so one is read.
        spec, (lock, locked) = load_spec(folder, stack), next(iter(wheels.values()))
        wheel = from_wheel(stack, Indexes(spec, lock.target).fetch(locked))
        found |= entries(wheel, list(wheels), spec.support.recipe)
    write_atomic(folder / SHIPPED, lzma.compress(json.dumps(found, allow_nan=False).encode()))


if __name__ == "__main__":
    main()
