"""Whether an image has the programs, paths, modules, backends and flags that recipes use."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from packaging.utils import canonicalize_name

from builder.checks.report import first_few
from builder.deploy.reader.formats import read_recipe
from builder.deploy.recipes.flags import judge_flags, no_server
from builder.deploy.recipes.recipe import Kind, Need, Recipe, counted, finding
from builder.errors import BadInput
from builder.findings import Finding, Severity
from builder.inventory.builds import matches_any
from builder.inventory.subject import ImageOrFolder
from builder.spec.fields import name_of
from builder.spec.model import Spec
from builder.spec.stack import Feature
from builder.surface.flags import installed_server, launcher_flags, server_parser
from builder.surface.source import from_installed

if TYPE_CHECKING:
    from builder.checks.live.session import ProbeSession
    from builder.checks.options import RecipeCheck

_STEPS = {
    "apt": "a Debian package that the recipe installs may bring it",
    "pip": "a Python package that the recipe installs may bring it",
    "requirements": "the recipe installs Python packages that it does not name",
    "script": "a script or an installer that was not read may bring it",
    "PATH": "the recipe changes PATH",
    "PYTHONPATH": "it may be in the working folder, or on the recipe's PYTHONPATH",
}


def recipe_check(paths: Iterable[Path], spec: Spec) -> "RecipeCheck":
    """Reads the recipes now, and returns the function that `check` calls to judge them."""
    sources, keys = spec.support.recipe, spec.publish.image_keys
    recipes = [read_recipe(path, sources, keys) for path in dict.fromkeys(paths)]
    return lambda subject, session: check_recipes(recipes, subject, spec, session)


def check_recipes(
    recipes: Sequence[Recipe], subject: ImageOrFolder, spec: Spec, session: "ProbeSession | None"
) -> list[Finding]:
    """Returns the findings of all recipes. The session is asked for modules that the files do not show."""
    recipes = [recipe.run_in([subject.name, *subject.tags], subject.digest) for recipe in recipes]
    needs = [list(recipe.all_needs(spec.support.recipe)) for recipe in recipes]
    modules = {need.name for each in needs for need in each if need.kind == "module"}
    unseen = sorted(name for name in modules if not _has_module(subject, name))
    judge = _Judge(subject, spec, _importable(session, unseen) if session and unseen else None)
    return list(dict.fromkeys(each for found in map(judge.judge, recipes, needs) for each in found))


def _importable(session: "ProbeSession", modules: list[str]) -> dict[str, bool] | None:
    """Returns whether the image's Python finds each module, or None if that Python cannot be run."""
    # Slow to import, and only needed with a container.
    from builder.checks.live.session import ProbeUnavailable, Task

    task = Task("recipe.modules", {"names": modules})
    try:
        return session.run({"modules": task})["modules"].seen.get("modules")
    except ProbeUnavailable:
        return None


def _has_module(subject: ImageOrFolder, name: str) -> bool:
    if name.partition(".")[0] in sys.stdlib_module_names:
        return True
    paths = (f"{site}/{name.replace('.', '/')}" for site in subject.environment.sites)
    return any(subject.tree.glob(path + end) for path in paths for end in ("", ".py", ".so", ".*.so"))


class _Judge:
    def __init__(self, subject: ImageOrFolder, spec: Spec, imported: Mapping[str, bool] | None) -> None:
        """`imported` says which modules the image's Python found, if it was asked."""
        self.subject, self.spec, self.sources, self.imported = subject, spec, spec.support.recipe, imported

    def judge(self, recipe: Recipe, needs: Sequence[Need]) -> Iterator[Finding]:
        kinds = ("program", "path", "module")
        programs, paths, modules = (counted(len({n.name for n in needs if n.kind == k}), k) for k in kinds)
        yield finding("note", f"read {recipe.summary()}, {programs}, {paths} and {modules}").at(recipe.source)
        if undeclared := no_server(recipe.source, self.spec):
            yield undeclared
        elif not recipe.servers:
            message = "no server command was found, so no flag was checked"
            why = f"a server command is one of: {', '.join(self.sources.commands)}"
            yield finding("error", message, why).at(recipe.source)
        yield from self._needs(recipe, needs)
        for name, place in recipe.inherited.items() if self.subject.kind == "image" else ():
            fix = self._build_with(lambda feature: name in feature.env)  # noqa: B023 - called at once.
            if fix and name not in self.subject.env:
                yield finding("warning", f"the image does not set {name}", fix=fix).at(place)
        yield from self._flags(recipe) if recipe.flags and not undeclared else ()
        yield from (finding("skipped", each.message).at(each.place) for each in recipe.unread)

    def _flags(self, recipe: Recipe) -> list[Finding]:
        subject, launcher = self.subject, set[str]()
        try:
            parser = server_parser(installed_server(subject, self.spec), self.sources)
            for name, module in self.sources.companions.items():
                if name in subject.distributions and any(need.name == module for need in recipe.needs):
                    source = from_installed(subject, name, module.partition(".")[0])
                    launcher |= launcher_flags(source, module)
        except BadInput as error:
            message = f"{counted(len({f.name for f in recipe.flags}), 'flag')} not checked: {error.message}"
            return [finding("skipped", message, fix=", or ".join(error.ways_out)).at(recipe.source)]
        return judge_flags(recipe.source, recipe.flags, parser, self.spec, launcher=launcher).findings

    def _needs(self, recipe: Recipe, needs: Sequence[Need]) -> Iterator[Finding]:
        missing: dict[tuple[str, str], list[Need]] = {}
        unjudged: set[str] = set()
        for need in needs:
            if need.kind != "module" and not self.subject.whole_system:
                unjudged.add(need.name)
            elif not self._is_there(need, recipe) and not (self.imported or {}).get(need.name):
                missing.setdefault((need.kind, need.name), []).extend([] if need.guarded else [need])
        if names := first_few(sorted(unjudged)):
            yield finding("skipped", f"{names} cannot be looked for in a bare folder").at(recipe.source)
        yield from (self._missing(uses) for uses in missing.values() if uses)
        if names := first_few((name for (_, name), uses in missing.items() if not uses), 8):
            message = f"the image lacks {names}, which the recipe looks for first"
            yield finding("note", message).at(recipe.source)

    def _is_there(self, need: Need, recipe: Recipe) -> bool:
        """Returns whether the image has it, the host brings it, or the recipe installs it."""
        subject, path, is_module = self.subject, PurePosixPath(need.name), need.kind == "module"
        name = path.name if need.kind == "path" else need.name
        if need.kind == "path":
            from_host = any(map(path.is_relative_to, self.sources.host_paths))
            if from_host or not path.is_absolute() or subject.tree.glob(need.name):
                return True
            if path.parent.name not in ("bin", "sbin"):
                return False
        elif _has_module(subject, name) if is_module else subject.which(name, *recipe.search_path):
            return True
        own = canonicalize_name(name.partition(".")[0])
        installed = recipe.installs & {name, own, self._remedy(need)[0] or name}
        return bool(installed) or (not is_module and matches_any(name, self.sources.host_programs))

    def _missing(self, uses: Sequence[Need]) -> Finding:
        package, fix = self._remedy(uses[0])
        caveats = {need: need.caveat or self._caveat(need, known=bool(fix)) for need in uses}
        need = min(uses, key=lambda each: bool(caveats[each]))
        links = (link for feature in self.spec.features.values() for link in feature.links)
        above = filter(PurePosixPath(need.name).is_relative_to, links)
        if need.kind == "module" and package in self.subject.distributions:
            fix = f"{self.subject.distributions[package]} has no such module: use a release that has it"
        elif need.kind != "path":
            fix = fix or "add the package that holds it"
        elif not fix:
            fix = "mount it, or copy it into the image"
        elif any(map(self.subject.tree.exists, above)):
            fix = "the image has the folder above it, so this release has no such file"
        others = first_few(dict.fromkeys(str(each.place) for each in uses if each.place != need.place))
        why = [need.cause and f"{need.cause} needs it", caveats[need], others and f"also used at {others}"]
        severity: Severity = "warning" if caveats[need] else "error"
        message = f"the image has no {need.kind} {need.name}"
        return finding(severity, message, "; ".join(filter(None, why)), fix, package=package).at(need.place)

    def _caveat(self, need: Need, *, known: bool) -> str:
        """Returns why the recipe may work all the same. `known` says that it is known what holds the need."""
        wheel = self._wheel_of(need.kind, need.name)
        if need.kind == "path":
            if not known and not any(map(PurePosixPath(need.name).is_relative_to, self.sources.image_paths)):
                return "the recipe shows no mount for it"
            steps = [] if known else ["apt", "script"]
        elif need.kind == "module":
            owner = self.subject.distributions.get(wheel or need.name.partition(".")[0])
            if owner and owner.origin[1] and self.imported is None:
                return f"{owner} is an editable install, which only a container can look into"
            steps = ["requirements"] if known else ["requirements", "pip", "script", "PYTHONPATH"]
        else:
            steps = ["requirements", "script"] if wheel else [] if known else ["apt", "pip", "script", "PATH"]
        return next((_STEPS[step] for step in steps if step in need.after), "")

    def _wheel_of(self, kind: Kind, name: str) -> str:
        """Returns the package that holds a program, or a module or the nearest package above it."""
        if kind != "module":
            return _holder(self.sources.wheel_programs, name)
        names = (name.rsplit(".", count)[0] for count in range(name.count(".") + 1))
        return next(filter(None, map(self.sources.modules.get, names)), "")

    def _build_with(self, brings: Callable[[Feature], bool]) -> str:
        """Names the features that bring something, or include one that does. The smallest come first."""
        features = self.spec.features
        included = {name: [features[each] for each in self.spec.with_included([name])] for name in features}
        names = sorted((n for n in features if any(map(brings, included[n]))), key=lambda n: len(included[n]))
        return "build the image with " + ", or with ".join(f"--with {n}" for n in names) if names else ""

    def _remedy(self, need: Need) -> tuple[str, str]:
        """Returns the package that holds a missing thing, if known, and how to get it into the image."""
        spec, path = self.spec, PurePosixPath(need.name)

        def overlaps(link: str) -> bool:
            return path.is_relative_to(link) or PurePosixPath(link).is_relative_to(path)

        if need.kind == "path" and path.parent.name not in ("bin", "sbin"):
            return "", self._build_with(lambda feature: any(map(overlaps, feature.links)))
        if wheel := self._wheel_of(need.kind, path.name):
            if fix := self._build_with(lambda feature: wheel in map(name_of, feature.requires)):
                return wheel, fix
            if wheel in (spec.stack.name, *(name_of(each.format(release=0)) for each in spec.stack.requires)):
                return wheel, f"install {wheel}, as `gpubake image` does"
            return wheel, f"add {wheel} to [stack] requires"
        if need.kind != "module" and (package := _holder(self.sources.debian_programs, path.name)):
            if package in spec.image.packages:
                return package, f"install the Debian package {package}, as `gpubake image` does"
            if fix := self._build_with(lambda feature: package in feature.packages):
                return package, f"{fix}, which adds the Debian package {package}"
            return package, f"add the Debian package {package} to [image] packages"
        return "", ""


def _holder(packages: Mapping[str, Sequence[str]], program: str) -> str:
    return next((package for package, programs in packages.items() if program in programs), "")
