"""Reading a file as a recipe."""

from collections.abc import Collection
from pathlib import Path

from builder.deploy.reader.formats import read_file
from builder.deploy.reader.reading import Reading, load
from builder.deploy.recipes.recipe import Recipe
from builder.spec.support import RecipeSources


def read_recipe(
    path: Path, sources: RecipeSources, keys: Collection[str] = ("image", "container", "container-image")
) -> Recipe:
    """Returns what the file sets and uses. Raises BadInput for binary data, broken YAML, or past a limit."""
    read_file(reading := Reading(load(path), sources, keys))
    return reading.finish()
