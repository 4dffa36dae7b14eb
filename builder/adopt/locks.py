"""Reading a uv.lock or a pylock.toml."""

from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker
from packaging.pylock import Pylock
from packaging.specifiers import SpecifierSet

from builder.adopt.pyproject import leave_out_optional
from builder.adopt.stack import NOT_FROM_AN_INDEX, PYTHONS, ExistingStack, holds_on_linux
from builder.errors import BadInput
from builder.spec.environment import marker_values
from builder.spec.fields import MACHINES

_UV_FORMAT = 1

_Table = dict[str, Any]


def read_uv_lock(data: _Table, path: Path) -> ExistingStack:
    """Returns a stack with the project's dependencies as roots, and a pin for all that they reach."""
    if data["version"] != _UV_FORMAT:
        raise BadInput(f"{path} is in uv's format {data['version']}, and gpubake reads format {_UV_FORMAT}")
    packages, manifest = data.get("package", []), data.get("manifest", {})
    by_name = defaultdict(list)
    for package in packages:
        by_name[package["name"]].append(package)
    top = [p for p in packages if "." in (p["source"].get("editable"), p["source"].get("virtual"))]
    roots = top or [p for name in manifest.get("members", []) for p in by_name[name]]
    stack = ExistingStack(requires_python=SpecifierSet(data.get("requires-python", "")))
    for project in top:
        stack.name, stack.version = str(project["name"]), str(project.get("version", "0"))
        leave_out_optional(
            stack, project.get("optional-dependencies", {}), project.get("dev-dependencies", {})
        )

    queue = [(package, "") for package in roots]
    seen = {(id(package), extra) for package, extra in queue}
    for package, extra in queue:
        if not extra:
            if "registry" in package["source"]:
                _add_uv_package(stack, package, path.parent, forked=len(by_name[package["name"]]) > 1)
            elif "virtual" not in package["source"]:
                name = package["name"]
                stack.leave_out(name, NOT_FROM_AN_INDEX, package=name, optional=package in roots)
        edges = (
            package.get("optional-dependencies", {}).get(extra, [])
            if extra
            else package.get("dependencies", [])
        )
        for edge in (each for each in edges if holds_on_linux(_marker(each.get("marker")))):
            fits = (
                p
                for p in by_name[edge["name"]]
                if all(edge.get(k, p.get(k)) == p.get(k) for k in ("version", "source"))
            )
            needed = next(fits, None)
            if needed is None:
                raise BadInput(f"{path}: {package['name']} requires {edge['name']}, which is not in the lock")
            if "registry" not in package["source"] and "registry" in needed["source"]:
                stack.add(
                    stack.requires, _requirement(edge["name"], edge.get("extra"), "", edge.get("marker"))
                )
            for each in ("", *edge.get("extra", [])):
                if (id(needed), each) not in seen:
                    seen.add((id(needed), each))
                    queue.append((needed, each))
    for each in manifest.get("overrides", []):
        text = _requirement(each["name"], each.get("extras"), each.get("specifier", ""), each.get("marker"))
        stack.add(stack.overrides, text)
    return stack


def _add_uv_package(stack: ExistingStack, package: _Table, folder: Path, *, forked: bool) -> None:
    name, source = package["name"], package["source"]
    marker = " or ".join(f"({each})" for each in package.get("resolution-markers", []) if forked)
    if pin := stack.add(stack.pins, _requirement(name, None, f"=={package['version']}", marker)):
        stack.add_index(source["registry"], folder, name)
        wheels = {
            _file_name(wheel.get("filename") or wheel.get("url") or wheel["path"]): [wheel["hash"]]
            if "hash" in wheel
            else []
            for wheel in package.get("wheels", [])
        }
        stack.add_wheels(name, pin.marker, wheels)


def read_pylock(data: _Table, path: Path) -> ExistingStack:
    """Returns a stack with every package as a root, since the format does not say which were asked for."""
    lock = Pylock.from_dict(data)
    stack = ExistingStack(requires_python=lock.requires_python or SpecifierSet())
    groups = frozenset(lock.default_groups or ())
    leave_out_optional(
        stack,
        dict.fromkeys(lock.extras or ()),
        {g: 1 for g in lock.dependency_groups or () if g not in groups},
    )
    for package in lock.packages:
        marker = _for_default_groups(package.marker, groups)
        if marker is None:
            continue
        if package.is_direct or package.version is None:
            why = NOT_FROM_AN_INDEX if package.is_direct else "it has no version; add one to `requires`"
            own = package.directory is not None and Path(package.directory.path) == Path()
            stack.leave_out(package.name, why, package=package.name, optional=own)
        elif root := stack.add(
            stack.requires, _requirement(package.name, None, f"=={package.version}", marker)
        ):
            if package.index:
                stack.add_index(package.index, path.parent, package.name)
            wheels = {}
            for wheel in package.wheels or ():
                name = _file_name(wheel.name or wheel.url or wheel.path or "")
                wheels[name] = [f"{kind}:{digits}" for kind, digits in wheel.hashes.items()]
                if wheel.path and not (wheel.url or package.index):
                    stack.add_index(str(Path(wheel.path).parent), path.parent, package.name)
            stack.add_wheels(package.name, root.marker, wheels)
    return stack


def _for_default_groups(marker: Marker | None, groups: frozenset[str]) -> str | None:
    """Returns the marker without the variables that only a lock has, or None if no default install has it."""
    text = str(marker or "")
    if marker is None or not ("extras" in text or "dependency_groups" in text):
        return text
    chosen = {"extras": frozenset[str](), "dependency_groups": groups}
    everywhere = [(machine, python) for machine in MACHINES.values() for python in PYTHONS]
    found = [each for each in everywhere if marker.evaluate({**marker_values(*each), **chosen}, "lock_file")]
    if found == everywhere:
        return ""
    return " or ".join(f"platform_machine == '{m}' and python_version == '{p}'" for m, p in found) or None


def _requirement(name: str, extras: list[str] | None, specifier: str, marker: str | None) -> str:
    return name + (f"[{','.join(extras)}]" if extras else "") + specifier + (f"; {marker}" if marker else "")


def _marker(text: str | None) -> Marker | None:
    return Marker(text) if text else None


def _file_name(location: str) -> str:
    return unquote(urlsplit(location).path).rpartition("/")[2]
