"""`gpubake diff`: comparing two environments, and checking a recipe against the second."""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from builder.deploy.recipes.bump import BumpReport, judge_bump, read_interface
from builder.deploy.recipes.flags import no_server
from builder.deploy.recipes.read import read_recipe
from builder.errors import BadInput, GpubakeError, NetworkError
from builder.findings import Finding
from builder.inventory.builds import with_version
from builder.inventory.diff import Difference, compare
from builder.inventory.edits import FileComparison
from builder.spec.fields import Arch
from builder.spec.model import Spec
from builder.surface.flags import installed_server
from builder.surface.source import Source, from_download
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
        if undeclared := no_server(settings.source, spec):
            return DiffResult(difference, BumpReport(settings, [undeclared]))
        finder = WheelFinder(spec, offline=offline)
        new = read_interface(_source(sides[1], finder), settings, spec.support.recipe)
        try:
            old = read_interface(_source(sides[0], finder), settings, spec.support.recipe)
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


def _source(side: OpenedEnvironment, finder: WheelFinder) -> Source:
    """Returns the stack's files: an image's or a folder's own, or else the locked or published wheel."""
    spec, inventory = finder.spec, side.inventory
    if side.subject:
        return installed_server(side.subject, spec)
    package = inventory.packages.get(spec.stack.name)
    if package is None:
        raise BadInput(f"{inventory.source} shows no {spec.stack.name} to try a recipe against")
    name, lock = with_version(package), inventory.lock
    if lock and (locked := lock.package(package.name)) and locked.version == package.version:
        return from_download(name, locked.sha256, lambda: finder.indexes(lock.target).fetch(locked))
    if wheel := finder.wheel(package, stated_or_default_target(inventory, spec)):
        if package.url or package.editable:
            log.warning("%s is a custom build; reading the published wheel instead", name)
        sha256, _ = finder.client.identify(wheel.file)
        return from_download(name, sha256, lambda: finder.client.download(wheel.file, sha256))
    causes = [error.message for error in finder.failed_indexes.values()]
    failure = NetworkError if causes or finder.offline else BadInput
    raise failure(f"no wheel of {name} is available to read", details=causes)
