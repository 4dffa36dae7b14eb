"""Which package goes in which layer. It depends on names alone, so an upgrade moves nothing."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from builder.spec.image import Image, Layer
from builder.spec.lock import Lock, LockedPackage

_REST = Layer(name="packages")


@dataclass(frozen=True, kw_only=True)
class PlannedLayer:
    name: str
    position: tuple[int, str]
    """Sorts layers from the bottom of the image to its top, across architectures too."""
    packages: tuple[LockedPackage, ...]
    download_cache: bool


def plan_layers(image: Image, lock: Lock) -> list[PlannedLayer]:
    """The layers that have something in them, bottom first."""
    declared = list(image.layers)
    if all(layer.packages for layer in declared):
        declared.insert(0, _REST)
    home = {package.name: _home(declared, package.name) for package in lock.packages}
    # An installer writes one layer's files in no fixed order, so a loser never shares its winner's layer.
    apart = {
        loser
        for clash in lock.clashes
        for loser in clash.losers
        if loser in home and home[loser] == home.get(clash.winner)
    }
    members: dict[tuple[int, str], list[LockedPackage]] = {}
    for package in sorted(lock.packages, key=lambda each: each.name):
        alone = package.source is not None or package.name in apart
        members.setdefault((home[package.name], package.name if alone else ""), []).append(package)
    return [
        PlannedLayer(
            # No declared name has an underscore, so these cannot collide with one.
            name=declared[number].name + (f"_{alone}" if alone else ""),
            position=(number, alone),
            packages=tuple(packages),
            download_cache=declared[number].download_cache,
        )
        for (number, alone), packages in sorted(members.items())
    ]


def _home(layers: list[Layer], name: str) -> int:
    matches = [
        (-len(pattern), number)
        for number, layer in enumerate(layers)
        for pattern in layer.packages or ("",)
        if not pattern or fnmatchcase(name, pattern.lower().replace("_", "-").replace(".", "-"))
    ]
    return min(matches)[1]
