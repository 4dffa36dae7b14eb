"""`python -m builder.surface.ship` writes the flags of every committed lock's stack into constraints/."""

import hashlib
import json
import lzma
from itertools import product
from typing import Any

from builder.files import write_atomic
from builder.index.indexes import Indexes
from builder.spec.folder import packaged_constraints, stacks_in
from builder.spec.load import load_spec
from builder.spec.lock import read_lock
from builder.spec.support import RecipeSources
from builder.surface.argparse_model import ParserReader
from builder.surface.flags import SHIPPED, flags_key, top_module
from builder.surface.names import Names
from builder.surface.source import Source, files_key, from_wheel


def entries(wheel: Source, sources: RecipeSources) -> dict[str, Any]:
    """Returns a wheel's flags under two keys: that of the wheel, and that of its installed files."""
    flags = ParserReader(Names(wheel), sources).read().model_dump(exclude_defaults=True)
    own = (
        path for path in wheel.paths if path.startswith(f"{top_module(sources)}/") and path.endswith(".py")
    )
    installed = files_key({path: hashlib.sha256(wheel.read(path)).hexdigest() for path in own})
    return {flags_key(key, sources): flags for key in (wheel.key, installed)}


def main() -> None:
    folder = packaged_constraints()
    specs = [load_spec(folder, stack) for stack in stacks_in(folder)]
    found: dict[str, Any] = {}
    for spec, lock in product(specs, map(read_lock, sorted(folder.glob("locks/*.toml")))):
        locked, sources = lock.package(spec.stack.name), spec.support.recipe
        if locked and flags_key(locked.sha256, sources) not in found:
            found |= entries(from_wheel(locked.name, Indexes(spec, lock.target).fetch(locked)), sources)
    write_atomic(folder / SHIPPED, lzma.compress(json.dumps(found).encode()))


if __name__ == "__main__":
    main()
