"""`gpubake diff`: comparing two environments, and checking a recipe against the second."""

import contextlib
import logging
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from builder.deploy.recipes.bump import BumpReport, judge_bump, spellings
from builder.deploy.recipes.interface import ServerInterface, read_interface
from builder.deploy.recipes.read import read_recipe
from builder.deploy.recipes.recipe import Recipe
from builder.errors import BadInput, GpubakeError, NetworkError
from builder.findings import Finding
from builder.inventory.builds import matches_any, with_version
from builder.inventory.diff import Difference, compare
from builder.inventory.edits import FileComparison
from builder.inventory.model import Inventory
from builder.spec.fields import Arch
from builder.spec.model import Spec
from builder.tickets.environment import STANDARD_INPUT, OpenedEnvironment, open_environment
from builder.tickets.infer import stated_or_default_target
from builder.tickets.wheel_finder import WheelFinder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DiffResult:
    difference: Difference
    bump: BumpReport | None = None
    """How the recipe fares on the second environment, if a recipe was given."""

    @property
    def findings(self) -> list[Finding]:
        return list(self.bump.findings) if self.bump else []

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return self.difference.to_json() | {"recipe": self.bump and self.bump.to_json(), "findings": findings}

    def markdown(self) -> str:
        return self.difference.markdown() + (self.bump.markdown() if self.bump else "")


def diff(
    spec: Spec,
    a: str,
    b: str,
    *,
    recipe: Path | None = None,
    arch: Arch | None = None,
    offline: bool = False,
) -> DiffResult:
    """Returns what changed from `a` to `b`. Each names a lock, an image, a folder or a paste."""
    if a == b == STANDARD_INPUT:
        raise BadInput("only one side can be standard input")
    settings = read_recipe(recipe, spec.support.recipe) if recipe else None
    with contextlib.ExitStack() as opened:
        sides = [opened.enter_context(open_environment(name, spec, arch=arch)) for name in (a, b)]
        before, after = (side.inventory for side in sides)
        for paste in (side.paste for side in sides if side.paste and side.paste.unread):
            log.warning("%s: lines not understood: %d", paste.inventory.source, len(paste.unread))
        for side in sides:
            _require_packages(side)
        first, second = (side.subject for side in sides)
        if first and second and not (first.untouched_lock() and second.untouched_lock()):
            difference = compare(before, after, spec, FileComparison(first, second).change)
        else:
            difference = compare(before, after, spec)
        if settings is None:
            return DiffResult(difference)
        finder = WheelFinder(spec, offline=offline)
        new = _interface(sides[1], settings, finder)
        try:
            old = _interface(sides[0], settings, finder)
        except GpubakeError as error:
            log.warning("%s, so the recipe is not compared with the first side", error.message)
            old = None
        return DiffResult(difference, judge_bump(settings, old, new, after, spec))


def _require_packages(side: OpenedEnvironment) -> None:
    """Raises if no package was found. `docker inspect` shows none, and is compared on what it does show."""
    if side.inventory.packages or (side.paste and "docker inspect" in side.paste.formats):
        return
    advice = "name a venv, a site-packages folder, a root file system or an image that holds one"
    raise BadInput(
        f"no Python package was found in {side.inventory.source}",
        ways_out=[advice if side.subject else "add the output of `python -m pip freeze`"],
    )


def _interface(side: OpenedEnvironment, recipe: Recipe, finder: WheelFinder) -> ServerInterface:
    """Returns the flags and variables that this side's version of the stack accepts."""
    spec, inventory = finder.spec, side.inventory
    package = inventory.packages.get(spec.stack.name)
    if package is None:
        raise BadInput(f"{inventory.source} shows no {spec.stack.name} to try a recipe against")
    sources = spec.support.recipe
    variables = {each for variable in recipe.variables for each in spellings(variable, sources)}
    wanted = (*sources.flags, *sources.variables)
    files = _installed_files(side, package.name, wanted) or _wheel_files(inventory, finder, wanted)
    return read_interface(with_version(package), files, sources, variables)


def _installed_files(side: OpenedEnvironment, name: str, wanted: tuple[str, ...]) -> list[tuple[str, bytes]]:
    """Returns the wanted files of a package installed in a folder; nothing for any other environment."""
    subject = side.subject
    if subject is None or subject.image:
        return []
    paths = [
        (path, spelling)
        for path, spelling in subject.distributions[name].paths()
        if matches_any(spelling, wanted)
    ]
    return [(spelling, subject.tree.read(path) or b"") for path, spelling in paths]


def _wheel_files(
    inventory: Inventory, finder: WheelFinder, wanted: tuple[str, ...]
) -> Iterator[tuple[str, bytes]]:
    """Yields the wanted files from the stack's locked or published wheel, which it downloads."""
    package = inventory.packages[finder.spec.stack.name]
    locked = inventory.lock.package(package.name) if inventory.lock else None
    log.info("Reading the wheel of %s", with_version(package))
    if inventory.lock and locked and locked.version == package.version:
        path = finder.indexes(inventory.lock.target).fetch(locked)
    elif wheel := finder.wheel(package, stated_or_default_target(inventory, finder.spec)):
        if package.url or package.editable:
            log.warning("%s is a custom build; reading the published wheel instead", with_version(package))
        path = finder.client.download(wheel.file, wheel.file.sha256)
    else:
        causes = [error.message for error in finder.failed_indexes.values()]
        failure = NetworkError if causes or finder.offline else BadInput
        raise failure(f"no wheel of {with_version(package)} is available to read", details=causes)
    try:
        with zipfile.ZipFile(path) as archive:
            yield from (
                (name, archive.read(name)) for name in archive.namelist() if matches_any(name, wanted)
            )
    except zipfile.BadZipFile as error:
        raise BadInput(f"{path.name} is not a valid wheel: {error}") from None
