"""Reading a pyproject.toml as uv does: [project], [dependency-groups] and [tool.uv]."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from builder.address import quotable
from builder.adopt.stack import SUPPLY_IT, Environment, ExistingStack, Tables, holds, name_in, written
from builder.errors import BadInput
from builder.resolve.options import parse_date
from builder.resolve.sources import uv
from builder.resolve.sources.metadata import read_declared
from builder.spec.environment import parse_requirement

_READ = """
    build-constraint-dependencies conflicts constraint-dependencies default-groups dependency-metadata
    dev-dependencies exclude-dependencies extra-build-dependencies extra-build-variables extra-index-url index
    index-strategy index-url no-binary-package no-build no-build-package override-dependencies package sources
    workspace
"""
_WITHOUT_EFFECT = """
    add-bounds build-backend cache-dir cache-keys compile-bytecode concurrent-builds concurrent-downloads
    concurrent-installs dependency-groups environments link-mode managed no-build-isolation
    no-build-isolation-package pip preview preview-features python-downloads python-preference
    required-environments required-version
"""
_ABOUT_BUILDS = ("config-settings", "config-settings-package", "no-binary")
_OTHER_TOOLS = {
    "pdm": ("source", "resolution"),
    "pixi": ("pypi-dependencies", "pypi-options"),
    "poetry": ("source", "dependencies"),
    "rye": ("sources",),
}
"""Settings that say where packages come from, and that are not read."""


def read_project(stack: ExistingStack, data: Tables, path: Path) -> None:
    project, folder = data.get("project", {}), path.parent
    dynamic = {"dependencies", "optional-dependencies"} & {*project.get("dynamic", ())}
    if not (project or stack.groups) or not isinstance(project.get("dependencies", []), list):
        problem = "its dependencies under [project] is not a list" if project else "it lists no dependencies"
        ways_out = ["export them as a requirements.txt or pylock.toml with the tool that manages them"]
        raise BadInput(f"{path}: {problem}", ways_out=ways_out)
    name_and_version(stack, project)
    stack.requires_python = SpecifierSet(project.get("requires-python", ""))
    workspace = uv.workspace_of(folder)
    own = uv.settings_of(folder) if path.name == "pyproject.toml" else data.get("tool", {}).get("uv", {})
    settings = own if workspace == folder else uv.settings_of(workspace)
    extras = _by_name(project.get("optional-dependencies", {}))
    groups = _by_name(data.get("dependency-groups", {}))
    if "dev-dependencies" in own:
        groups["dev"] = [*groups.get("dev", ()), *own["dev-dependencies"]]
    chosen = choose(stack, extras or (stack.extras if dynamic else ()), groups, own, own.get("conflicts", ()))

    is_built = stack.name and (dynamic or own.get("package", "build-system" in data))
    if is_built:
        itself = written(str(stack.name), stack.extras, " @ .")
        stack.add(stack.requires, itself, folder=folder, optional=True)
    elif stack.name:
        leave_out_itself(stack, stack.name)
    texts = [text for text in read_declared(folder).requires if "extra ==" not in text] if dynamic else []
    texts += [*project.get("dependencies", ()), *(t for each in stack.extras for t in extras.get(each, ()))]
    used = _add_roots(stack, stack.brought if is_built else stack.requires, texts, extras, folder)
    in_groups = [text for each in chosen for text in _group(groups, each, ())]
    used |= _add_roots(stack, stack.requires, in_groups, extras, folder)
    for text in settings.get("constraint-dependencies", ()):
        stack.add(stack.pins, text, folder=workspace)

    indexes = [*own.get("index", ()), *(settings.get("index", ()) if workspace != folder else ())]
    _add_indexes(stack, settings, indexes, folder)
    urls = {each.get("name"): each["url"] for each in indexes}
    _add_sources(stack, folder, urls, {"extra": {*stack.extras, *used}, "group": set(chosen)})
    overrides, excludes = settings.get("override-dependencies", ()), settings.get("exclude-dependencies", ())
    add_modifiers(stack, overrides, excludes, workspace)
    add_build_settings(stack, settings, settings.get("dependency-metadata", ()))
    _leave_out_the_rest(stack, settings, data.get("tool", {}), path)


def leave_out_itself(stack: ExistingStack, name: str) -> None:
    stack.leave_out(f"{name} itself", f"uv does not install it; {SUPPLY_IT}", package=name, optional=True)


def name_and_version(stack: ExistingStack, table: Tables) -> None:
    stack.name, stack.version = table.get("name"), table.get("version")
    if not all(isinstance(each, str | None) for each in (stack.name, stack.version)):
        raise TypeError("the project's name and version must be texts")


def choose(
    stack: ExistingStack, extras: Collection[str], groups: Collection[str], settings: Tables, conflicts: Any
) -> list[str]:
    """Returns the groups to install: those asked for, and the default ones but for `dev`."""
    listed = settings.get("default-groups", ())
    defaults = {*(groups if listed == "all" else map(canonicalize_name, listed))} & {*groups} - {"dev"}
    asked = {*(("extra", each) for each in stack.extras), *(("group", each) for each in stack.groups)}
    own = canonicalize_name(stack.name or "")
    for conflict in conflicts:
        ours = (each.items() for each in conflict if canonicalize_name(each.get("package") or own) == own)
        members = {(k, str(canonicalize_name(v))) for items in ours for k, v in items if k != "package"}
        if len(wanted := sorted(members & asked)) > 1:
            raise BadInput(" and ".join(f"the {kind} {name}" for kind, name in wanted) + " conflict")
        defaults -= {name for kind, name in members if kind == "group" and wanted}
    stack.choose(extras, groups, defaults)
    return sorted({*stack.groups, *defaults})


def _by_name(table: Tables) -> dict[str, list[Any]]:
    return {canonicalize_name(name): listed for name, listed in table.items()}


def _group(groups: Mapping[str, list[Any]], name: str, within: tuple[str, ...]) -> Iterator[str]:
    if name in within:
        raise ValueError(f"the group {name} includes itself")
    for each in groups[name]:
        included = isinstance(each, dict) and canonicalize_name(each["include-group"])
        yield from _group(groups, included, (*within, name)) if included else [each]


def _add_roots(
    stack: ExistingStack, to: list[Requirement], texts: list[str], extras: Tables, folder: Path
) -> set[str]:
    """Adds requirements, following those on the project's own extras. Returns these extras."""
    queue, used = [(text, stack.environments) for text in texts], dict[str, set[Environment]]()
    for text, limit in queue:
        if (requirement := stack.add(to, text, folder=folder)) is None:
            continue
        where = [each for each in limit if holds(requirement.marker, each)]
        if name_in(requirement) == canonicalize_name(stack.name or "") or not where:
            to.pop()
            for extra in map(canonicalize_name, requirement.extras):
                if new := [each for each in where if each not in used.setdefault(extra, set())]:
                    used[extra].update(new)
                    queue += [(each, new) for each in extras.get(extra, ())]
        elif limit != stack.environments:
            requirement.marker = Marker(stack.marker_for(where))
    return {name for name, where in used.items() if where}


def _add_indexes(stack: ExistingStack, settings: Tables, indexes: list[Tables], folder: Path) -> None:
    strategy = settings.get("index-strategy", "first-index")
    general = [each for each in indexes if not each.get("explicit")]
    further = [each["url"] for each in general if not each.get("default")]
    for url in (*further, *settings.get("extra-index-url", ())):
        stack.add_index(url, folder, strategy=strategy)
    if url := next((each["url"] for each in general if each.get("default")), settings.get("index-url")):
        stack.add_index(url, folder)
    if any(each.get("explicit") and each.get("default") for each in indexes):
        what = "an index that is both explicit and the default"
        stack.leave_out(what, "gpubake cannot do without a main index")


def _add_sources(stack: ExistingStack, folder: Path, urls: Tables, chosen: Mapping[str, set[str]]) -> None:
    """Adds the sources that hold. One for a `chosen` extra or group comes before one for any."""
    for name, listed in uv.sources_of(folder).items():
        left = stack.environments
        for source in sorted(listed, key=lambda each: not each.keys() & chosen):
            if any(canonicalize_name(source[kind]) not in chosen[kind] for kind in source.keys() & chosen):
                continue
            where = [each for each in left if "marker" not in source or holds(Marker(source["marker"]), each)]
            left = [each for each in left if each not in where]
            if "index" in source and source["index"] not in urls:
                raise ValueError(f"the source of {name} is the undeclared index {source['index']}")
            if where and "index" in source:
                stack.add_index(urls[source["index"]], folder, name, where)
            elif where:
                text = written(name, (), f" @ {uv.reference(source, folder)}", stack.marker_for(where))
                stack.add(stack.pins, text, f"the source of {name}", folder)


def add_modifiers(stack: ExistingStack, overrides: Any, excludes: Any, folder: Path) -> None:
    """Adds uv's overrides and exclusions. Each is for everybody, or is a table that names whose it is."""

    def by_owner(entries: Any) -> Iterator[tuple[str | None, Any]]:
        for entry in entries:
            if isinstance(entry, dict) and (owner := entry.get("package")):
                of = owner["name"] + (f"=={owner['version']}" if "version" in owner else "")
                yield from ((of, each) for each in entry["dependencies"])
            else:
                yield None, entry

    dropped = [(of, canonicalize_name(name)) for of, name in by_owner(excludes)]
    grouped: dict[tuple[str | None, str], list[Requirement]] = {each: [] for each in dropped}
    for of, entry in by_owner(overrides):
        if not isinstance(text := entry, str):  # uv.lock has it as a table.
            wanted, marker = entry.get("specifier", ""), entry.get("marker")
            text = written(entry["name"], entry.get("extras", ()), wanted, marker)
        if (requirement := parse_requirement(text)) is None:
            raise ValueError(f"the override {quotable(text)!r} is no requirement")
        if not {(None, name_in(requirement)), (of, name_in(requirement))} & {*dropped}:
            grouped.setdefault((of, name_in(requirement)), []).append(requirement)
            if requirement.url:
                stack.add(stack.pins, str(requirement), "an override", folder)
    for (of, name), listed in grouped.items():
        outcomes: dict[str, list[Environment]] = {}
        for environment in stack.environments:
            active = [each for each in listed if holds(each.marker, environment)]
            wanted = SpecifierSet(",".join(str(each.specifier) for each in active))
            extras = {extra for each in active for extra in each.extras}
            outcomes.setdefault(written(name, extras, str(wanted)) if active else "", []).append(environment)
        for text, where in outcomes.items():
            action = ("override", {"with": text, "whole": True}) if text else ("drop", {"dependency": name})
            stack.actions.append((where, action[0], action[1] | ({"of": of} if of else {})))
        for roots in () if of or stack.is_lock else (stack.requires, stack.brought):
            if name in map(name_in, roots):
                texts = (written(t, marker=stack.marker_for(where)) for t, where in outcomes.items() if t)
                roots[:] = [*(each for each in roots if name_in(each) != name), *map(Requirement, texts)]


def add_build_settings(stack: ExistingStack, settings: Tables, metadata: Any) -> None:
    """Adds uv's dependency-metadata, and the settings that uv.lock does not record."""
    for each in metadata:
        package = canonicalize_name(each["name"]) + (f"=={each['version']}" if "version" in each else "")
        stack.add_actions("metadata", [{"package": package, "requires": each.get("requires-dist", [])}])
    for name, listed in _by_name(settings.get("extra-build-dependencies", {})).items():
        for each in listed:
            text = each if isinstance(each, str) else each["requirement"]
            build = stack.builds.setdefault(name, {})
            build.setdefault("build-requires", []).append(text)
            if isinstance(each, dict) and each.get("match-runtime"):
                build.setdefault("locked", []).append(Requirement(text).name)
    for name, variables in settings.get("extra-build-variables", {}).items():
        stack.builds.setdefault(canonicalize_name(name), {})["env"] = variables
    if pins := settings.get("build-constraint-dependencies"):
        stack.builds["*"] = {"pin": pins}
    stack.add_actions("no-build", ["*"] if settings.get("no-build") else settings.get("no-build-package", ()))
    stack.no_binary += settings.get("no-binary-package", ())
    for key in filter(settings.get, _ABOUT_BUILDS):
        why = "gpubake has no such setting; a `tree-build` rule can set variables"
        stack.leave_out(f"tool.uv.{key}", why)


def _leave_out_the_rest(stack: ExistingStack, settings: Tables, tools: Tables, path: Path) -> None:
    rest = settings.keys() - {*_READ.split(), *_ABOUT_BUILDS}
    is_for_all = "exclude-newer" in rest and "exclude-newer-package" not in rest
    if is_for_all and settings["exclude-newer"][:4].isdigit():
        stack.as_of = parse_date(settings["exclude-newer"])
        rest.remove("exclude-newer")
    for key in sorted(rest):
        report = stack.note if key in _WITHOUT_EFFECT.split() else stack.leave_out
        report(f"tool.uv.{key}", "gpubake has no such setting")
    unread = [f"tool.{t}.{k}" for t, keys in _OTHER_TOOLS.items() for k in keys if k in tools.get(t, ())]
    around = (folder / "uv.toml" for folder in path.parents)
    for what in (*unread, *(os.path.relpath(each, path.parent) for each in around if each.is_file())):
        why = "init does not read it; start from a lock, or declare its indexes under [indexes]"
        stack.leave_out(what, why)
