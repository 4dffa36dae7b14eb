"""Whether an image has the programs, paths, modules, backends and flags that recipes use."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from builder.deploy.reader.formats import read_recipe
from builder.deploy.recipes.flags import judge_flags, no_server
from builder.deploy.recipes.needs import backend_needs, has_module, judge_needs
from builder.deploy.recipes.recipe import Recipe, counted
from builder.errors import BadInput
from builder.findings import Finding
from builder.inventory.subject import ImageOrFolder
from builder.spec.model import Spec
from builder.surface.flags import installed_server, launcher_flags, server_parser
from builder.surface.source import from_installed

if TYPE_CHECKING:
    from builder.checks.live.session import ProbeSession
    from builder.checks.options import RecipeCheck


def recipe_check(paths: Iterable[Path], spec: Spec) -> "RecipeCheck":
    """Reads the recipes now, and returns the function that `check` calls to judge them."""
    recipes = [
        read_recipe(path, spec.support.recipe, spec.publish.image_keys) for path in dict.fromkeys(paths)
    ]
    return lambda subject, session: check_recipes(recipes, subject, spec, session)


def check_recipes(
    recipes: Sequence[Recipe],
    subject: ImageOrFolder,
    spec: Spec,
    session: "ProbeSession | None",
) -> list[Finding]:
    """Returns the findings of all recipes. The session is asked for modules that the files do not show."""
    recipes = [recipe.run_in([subject.name, *subject.tags], subject.digest) for recipe in recipes]
    needs = [[*recipe.needs, *backend_needs(recipe, spec.support.recipe)] for recipe in recipes]
    modules = {need.name for each in needs for need in each if need.kind == "module"}
    unseen = sorted(name for name in modules if not has_module(subject, name))
    importable = _importable(session, unseen) if session and unseen else None
    findings = []
    for recipe, used in zip(recipes, needs, strict=True):
        kinds = [len({n.name for n in used if n.kind == kind}) for kind in ("program", "path", "module")]
        counts = (
            f"{counted(kinds[0], 'program')}, {counted(kinds[1], 'path')} and {counted(kinds[2], 'module')}"
        )
        message = f"{recipe.source}: read {recipe.summary()}, {counts}"
        findings.append(Finding(check="recipe", severity="note", message=message))
        if undeclared := no_server(recipe.source, spec):
            findings.append(undeclared)
        elif not recipe.servers:
            message = f"{recipe.source}: no server command was found, so no flag was checked"
            why = f"a server command is one of: {', '.join(spec.support.recipe.commands)}"
            findings.append(Finding(check="recipe", severity="error", message=message, why=why))
        findings += judge_needs(recipe, used, subject, spec, importable)
        findings += _flags(recipe, subject, spec) if recipe.flags and not undeclared else []
        findings += [
            Finding(check="recipe", severity="skipped", message=f"{each.place}: {each.message}")
            for each in recipe.unread
        ]
    return list(dict.fromkeys(findings))


def _flags(recipe: Recipe, subject: ImageOrFolder, spec: Spec) -> list[Finding]:
    sources, launcher = spec.support.recipe, set[str]()
    try:
        parser = server_parser(installed_server(subject, spec), sources)
        for name, module in sources.companions.items():
            if name in subject.distributions and any(need.name == module for need in recipe.needs):
                launcher |= launcher_flags(from_installed(subject, name, module.partition(".")[0]), module)
    except BadInput as error:
        number = counted(len({flag.name for flag in recipe.flags}), "flag")
        message = f"{recipe.source}: {number} not checked: {error.message}"
        return [
            Finding(check="recipe", severity="skipped", message=message, fix=", or ".join(error.ways_out))
        ]
    return judge_flags(recipe.source, recipe.flags, parser, spec, launcher=launcher).findings


def _importable(session: "ProbeSession", modules: list[str]) -> dict[str, bool] | None:
    """Returns whether the image's Python finds each module, or None if that Python cannot be run."""
    # Slow to import, and only needed with a container.
    from builder.checks.live.session import ProbeUnavailable, Task

    try:
        return session.run({"modules": Task("recipe.modules", {"names": modules})})["modules"].seen.get(
            "modules"
        )
    except ProbeUnavailable:
        return None
