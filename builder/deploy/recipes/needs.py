"""Judging the programs, paths and modules of a recipe by an image's files, and naming what brings them."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from packaging.utils import canonicalize_name

from builder.checks.report import first_few
from builder.deploy.reader.text import Location
from builder.deploy.recipes.recipe import Kind, Need, Recipe
from builder.findings import Finding, Severity
from builder.inventory.builds import matches_any
from builder.inventory.subject import ImageOrFolder
from builder.spec.fields import name_of
from builder.spec.model import Spec
from builder.spec.stack import Feature
from builder.spec.support import RecipeSources

_STEPS = {
    "apt": "a Debian package that the recipe installs may bring it",
    "pip": "a Python package that the recipe installs may bring it",
    "requirements": "the recipe installs Python packages that it does not name",
    "script": "a script or an installer that was not read may bring it",
    "PATH": "the recipe changes PATH",
    "PYTHONPATH": "it may be in the working folder, or on the recipe's PYTHONPATH",
}


def backend_needs(recipe: Recipe, sources: RecipeSources) -> Iterator[Need]:
    """The modules of the backends that a recipe's flags and keys select."""
    for server in recipe.servers:
        settings = [(f.name, " ".join(f.values), f.place) for f in server.flags if not f.off]
        settings += recipe.settings
        for backend in sources.backends:
            chosen = [_setting(settings, key, value) for key, value in backend.when.items()]
            if all(chosen) and not any(
                _setting(settings, key, value) for key, value in backend.unless.items()
            ):
                for cause, place in filter(None, chosen[:1]):
                    yield Need("module", backend.module, place, caveat=backend.optional, cause=cause)


def _setting(
    settings: Sequence[tuple[str, str, Location]], key: str, glob: str
) -> tuple[str, Location] | None:
    """The first setting that fits, as it is written, and its place."""
    for name, value, place in settings:
        if matches_any(name, (key, f"*.{key}")) and fnmatchcase(value.lower(), glob):
            return f"{name}{'' if name.startswith('-') else ':'} {value}".strip(), place
    return None


def has_module(subject: ImageOrFolder, name: str) -> bool:
    if name.partition(".")[0] in sys.stdlib_module_names:
        return True
    paths = (f"{site}/{name.replace('.', '/')}" for site in subject.environment.sites)
    return any(subject.tree.glob(path + end) for path in paths for end in ("", ".py", ".so", ".*.so"))


def judge_needs(
    recipe: Recipe,
    needs: Sequence[Need],
    subject: ImageOrFolder,
    spec: Spec,
    imported: Mapping[str, bool] | None,
) -> Iterator[Finding]:
    """Yields a finding for each missing thing. `imported` says which modules the image's Python found."""
    uses: dict[tuple[str, str], list[Need]] = {}
    unjudged: set[str] = set()
    for need in needs:
        if need.kind != "module" and not subject.whole_system:
            unjudged.add(need.name)
        elif not _is_there(need, recipe, subject, spec) and not (imported or {}).get(need.name):
            uses.setdefault((need.kind, need.name), []).append(need)
    if unjudged:
        message = f"{recipe.source}: {first_few(sorted(unjudged))} cannot be looked for in a bare folder"
        yield Finding(check="recipe", severity="skipped", message=message)
    guarded = []
    for missing in uses.values():
        unguarded = [need for need in missing if not need.guarded]
        if unguarded:
            yield _finding(unguarded, subject, spec, confirmed=imported is not None)
        else:
            guarded.append(missing[0].name)
    if guarded:
        message = (
            f"{recipe.source}: the image lacks {first_few(guarded, 8)}, which the recipe looks for first"
        )
        yield Finding(check="recipe", severity="note", message=message)
    for name, place in recipe.inherited.items() if subject.kind == "image" else ():
        setters = features_with(spec, lambda feature: name in feature.env)  # noqa: B023 - called at once.
        if setters and name not in subject.env:
            message = f"{place}: the image does not set {name}"
            yield Finding(check="recipe", severity="warning", message=message, fix=build_with(setters))


def _is_there(need: Need, recipe: Recipe, subject: ImageOrFolder, spec: Spec) -> bool:
    """Whether the image has it, the host brings it, or the recipe installs it."""
    sources = spec.support.recipe
    name = PurePosixPath(need.name).name if need.kind == "path" else need.name
    if need.kind == "path":
        from_host = any(PurePosixPath(need.name).is_relative_to(path) for path in sources.host_paths)
        if from_host or not need.name.startswith("/") or subject.tree.glob(need.name):
            return True
        if PurePosixPath(need.name).parent.name not in ("bin", "sbin"):
            return False
    elif has_module(subject, name) if need.kind == "module" else subject.which(name, *recipe.search_path):
        return True
    own = canonicalize_name(name.partition(".")[0])
    installed = not recipe.installs.isdisjoint({name, own, remedy(need.kind, need.name, spec)[0]})
    return installed or (need.kind != "module" and matches_any(name, sources.host_programs))


def _finding(uses: Sequence[Need], subject: ImageOrFolder, spec: Spec, *, confirmed: bool) -> Finding:
    package, fix = remedy(uses[0].kind, uses[0].name, spec)
    caveats = {need: _caveat(need, subject, spec, known=bool(fix), confirmed=confirmed) for need in uses}
    need = min(uses, key=lambda each: bool(caveats[each]))
    severity: Severity = "warning" if caveats[need] else "error"
    if need.kind == "module" and package in subject.distributions:
        fix = f"{subject.distributions[package]} has no such module: use a release that has it"
    elif need.kind == "path" and fix and any(map(subject.tree.exists, _links_above(need.name, spec))):
        fix = "the image has the folder above it, so this release has no such file"
    others = list(dict.fromkeys(str(each.place) for each in uses if each.place != need.place))
    reasons = [
        need.cause and f"{need.cause} needs it",
        caveats[need],
        others and f"also used at {first_few(others)}",
    ]
    return Finding(
        check="recipe",
        severity=severity,
        message=f"{need.place}: the image has no {need.kind} {need.name}",
        packages=(package,) if package else (),
        why="; ".join(str(each) for each in reasons if each),
        fix=fix
        or (
            "mount it, or copy it into the image" if need.kind == "path" else "add the package that holds it"
        ),
    )


def _links_above(path: str, spec: Spec) -> list[str]:
    links = (link for feature in spec.features.values() for link in feature.links)
    return [link for link in links if PurePosixPath(path).is_relative_to(link)]


def _caveat(need: Need, subject: ImageOrFolder, spec: Spec, *, known: bool, confirmed: bool) -> str:
    """Why the recipe may work all the same. `known` says that the package which holds it is known."""
    if need.caveat:
        return need.caveat
    if need.kind == "path":
        in_image = any(PurePosixPath(need.name).is_relative_to(p) for p in spec.support.recipe.image_paths)
        if not in_image and not known:
            return "the recipe shows no mount for it"
        steps = [] if known else ["apt", "script"]
    elif need.kind == "module":
        owner = subject.distributions.get(wheel_of("module", need.name, spec) or need.name.partition(".")[0])
        if owner and owner.origin[1] and not confirmed:
            return f"{owner} is an editable install, which only a container can look into"
        steps = ["requirements"] if known else ["requirements", "pip", "script", "PYTHONPATH"]
    elif wheel_of("program", need.name, spec):
        steps = ["requirements", "script"]
    else:
        steps = [] if known else ["apt", "pip", "script", "PATH"]
    return next((_STEPS[step] for step in steps if step in need.after), "")


def debian_package(program: str, spec: Spec) -> str | None:
    packages = spec.support.recipe.debian_programs
    return next((package for package, programs in packages.items() if program in programs), None)


def wheel_of(kind: Kind, name: str, spec: Spec) -> str | None:
    """The package that holds a program, or a module or the nearest package above it."""
    sources = spec.support.recipe
    if kind != "module":
        return next((wheel for wheel, programs in sources.wheel_programs.items() if name in programs), None)
    parts = name.split(".")
    names = (".".join(parts[:end]) for end in range(len(parts), 0, -1))
    return next((sources.modules[each] for each in names if each in sources.modules), None)


def features_with(spec: Spec, brings: Callable[[Feature], bool]) -> list[str]:
    """The features that bring something, or include one that does. The smallest come first."""
    included = {name: [spec.features[each] for each in spec.with_included([name])] for name in spec.features}
    names = [name for name, features in included.items() if any(map(brings, features))]
    return sorted(names, key=lambda name: len(included[name]))


def build_with(features: Sequence[str]) -> str:
    return "build the image with " + ", or with ".join(f"--with {name}" for name in features)


def remedy(kind: Kind, name: str, spec: Spec) -> tuple[str | None, str]:
    """The package that holds a missing thing, if one is known, and how to get it into the image."""
    path = PurePosixPath(name)
    if kind == "path" and path.parent.name not in ("bin", "sbin"):

        def links_it(feature: Feature) -> bool:
            return any(
                path.is_relative_to(link) or PurePosixPath(link).is_relative_to(path)
                for link in feature.links
            )

        features = features_with(spec, links_it)
        return None, build_with(features) if features else ""
    name = path.name
    if wheel := wheel_of(kind, name, spec):
        if features := features_with(spec, lambda feature: wheel in map(name_of, feature.requires)):
            return wheel, build_with(features)
        if wheel in (
            spec.stack.name,
            *map(name_of, (each.format(release=0) for each in spec.stack.requires)),
        ):
            return wheel, f"install {wheel}, as `gpubake image` does"
        return wheel, f"add {wheel} to [stack] requires"
    if kind != "module" and (package := debian_package(name, spec)):
        if package in spec.image.packages:
            return package, f"install the Debian package {package}, as `gpubake image` does"
        if features := features_with(spec, lambda feature: package in feature.packages):
            return package, f"{build_with(features)}, which adds the Debian package {package}"
        return package, f"add the Debian package {package} to [image] packages"
    return None, ""
