"""Reading a pyproject.toml: its [project] table, and what [tool.uv] says about versions and indexes."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from builder.adopt.stack import NOT_FROM_AN_INDEX, ExistingStack, holds_on_linux
from builder.errors import BadInput
from builder.files import read_text

_UV_KEYS = (
    "constraint-dependencies",
    "override-dependencies",
    "index",
    "sources",
    "index-url",
    "extra-index-url",
)
_UV_KEYS_WITHOUT_EFFECT = (
    "cache-dir",
    "cache-keys",
    "compile-bytecode",
    "conflicts",
    "default-groups",
    "dev-dependencies",
    "link-mode",
    "managed",
    "package",
    "required-version",
    "workspace",
)
_OTHER_TOOLS = {
    "pdm": ("source", "resolution"),
    "pixi": ("pypi-dependencies", "pypi-options"),
    "poetry": ("source", "dependencies"),
    "rye": ("sources",),
}
"""Settings that say where packages come from, and that are not read."""


def read_pyproject(data: dict[str, Any], path: Path) -> ExistingStack:
    project = data.get("project", {})
    if "dependencies" not in project:
        raise BadInput(
            f"{path} lists no dependencies under [project]",
            ways_out=["export them as a requirements.txt or pylock.toml with the tool that manages them"],
        )
    stack = ExistingStack(
        project.get("name"), project.get("version"), SpecifierSet(project.get("requires-python", ""))
    )
    uv = data.get("tool", {}).get("uv", {})
    for to, texts in (
        (stack.requires, project["dependencies"]),
        (stack.pins, uv.get("constraint-dependencies", [])),
        (stack.overrides, uv.get("override-dependencies", [])),
    ):
        if not isinstance(texts, list):
            raise BadInput(f"{path}: {texts!r} is not a list of requirements")
        for text in texts:
            stack.add(to, text)
    _add_indexes(stack, uv, path.parent)
    leave_out_optional(stack, project.get("optional-dependencies", {}), data.get("dependency-groups", {}))
    for key in sorted(uv.keys() - _UV_KEYS):
        report = stack.note if key in _UV_KEYS_WITHOUT_EFFECT else stack.leave_out
        report(f"tool.uv.{key}", "gpubake has no such setting")
    tools = data.get("tool", {})
    unread = [
        f"tool.{tool}.{k}" for tool, keys in _OTHER_TOOLS.items() for k in keys if k in tools.get(tool, ())
    ]
    for what in (*unread, *_uv_settings_around(path)):
        stack.leave_out(
            what, "init does not read it; start from a lock, or declare its indexes under [indexes]"
        )
    stack.left_out.sort()
    if stack.name:
        stack.leave_out(f"{stack.name} itself", NOT_FROM_AN_INDEX, package=stack.name, optional=True)
    return stack


def _uv_settings_around(path: Path) -> Iterator[str]:
    """Yields the relative paths of the other files from which uv may take this project's indexes."""
    for folder in path.parents:
        settings, workspace = folder / "uv.toml", folder / "pyproject.toml"
        if settings.is_file():
            yield os.path.relpath(settings, path.parent)
        if (
            workspace != path
            and workspace.is_file()
            and "tool.uv.workspace" in read_text(workspace, errors="replace")
        ):
            yield os.path.relpath(workspace, path.parent)


def leave_out_optional(stack: ExistingStack, extras: dict[str, Any], groups: dict[str, Any]) -> None:
    for kind, names in (("extra", extras), ("dependency group", groups)):
        for name in names:
            stack.note(f"the {kind} {name}", "it is optional; add its packages to `requires` or a feature")


def _add_indexes(stack: ExistingStack, uv: dict[str, Any], folder: Path) -> None:
    declared = uv.get("index", [])
    for index in (each for each in declared if not each.get("explicit")):
        stack.add_index(index["url"], folder, fallback=not index.get("default"))
    if "index-url" in uv:
        stack.add_index(uv["index-url"], folder)
    for url in uv.get("extra-index-url", []):
        stack.add_index(url, folder, fallback=True)
    for first in (each for each in stack.indexes if each.fallback):
        stack.leave_out(
            f"the order of the index {first.name}",
            "uv asks it before the main one; list its `packages`, and delete its `fallback`",
        )
    urls = {index.get("name"): index["url"] for index in declared}
    for written, listed in uv.get("sources", {}).items():
        name = canonicalize_name(written)
        sources = [
            each
            for each in (listed if isinstance(listed, list) else [listed])
            if not each.keys() & {"extra", "group"}
            and holds_on_linux(Marker(each["marker"]) if "marker" in each else None)
        ]
        if all("index" in each for each in sources):
            for each in sources:
                stack.add_index(urls[each["index"]], folder, name)
        else:
            others = [each for each in stack.requires if canonicalize_name(each.name) != name]
            stack.leave_out(written, NOT_FROM_AN_INDEX, package=name, optional=others == stack.requires)
            stack.requires = others
