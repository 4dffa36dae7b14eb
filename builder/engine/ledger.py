"""The images that gpubake put into each engine, and the names that it gave them. `clean` removes only these.

Labels would not do: an image that the user builds on one of gpubake's inherits them.
"""

from collections.abc import Collection
from pathlib import Path

from builder.cache import store
from builder.files import exclusive, write_atomic
from builder.registry.reference import Reference

FOLDER = "made"
OWN_NAMES = "localhost/gpubake/"


def note(engine_id: str, image_id: str, name: str = "") -> None:
    path = path_of(image_id)
    with exclusive(path.with_name("ledger.lock"), "the list of images"):
        lines = {*_lines(path), f"{engine_id} {name}".strip()}
        write_atomic(path, "".join(f"{line}\n" for line in sorted(lines)))


def own_names(engine_id: str, image_id: str, names: Collection[str]) -> list[str] | None:
    """Returns the `names` that gpubake gave an image, or None if the image is not gpubake's."""
    lines = _lines(path_of(image_id))
    noted = [name for owner, _, name in (line.partition(" ") for line in lines) if owner == engine_id]
    given = {_spelled_out(name) for name in noted if name}
    return [n for n in names if _spelled_out(n) in given or n.startswith(OWN_NAMES)] if noted else None


def _spelled_out(name: str) -> str:
    """Returns one spelling of a name. The engine lists docker.io/library/app:1 as app:1."""
    reference = Reference.parse(name)
    return f"{reference.full_name} {reference.version}"


def path_of(image_id: str) -> Path:
    """Returns the image's file, which has a line for each engine and name."""
    return store() / FOLDER / image_id.removeprefix("sha256:")


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8", "replace").splitlines() if path.exists() else []
