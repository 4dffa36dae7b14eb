"""Versions, requirements and a target as Python packaging sees them. Nothing is taken from the host."""

from collections.abc import Mapping
from functools import cache

from packaging import tags
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

_LEGACY_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


def marker_values(machine: str, python: str, extra: str = "") -> dict[str, str]:
    """Returns every marker variable, since packaging would fill a missing one from the host."""
    full_version = f"{python}.0"  # A lock holds for every patch release, so it is made for the first.
    return {
        "extra": extra,
        "implementation_name": "cpython",
        "implementation_version": full_version,
        "os_name": "posix",
        "platform_machine": machine,
        "platform_python_implementation": "CPython",
        "platform_release": "",
        "platform_system": "Linux",
        "platform_version": "",
        "python_full_version": full_version,
        "python_version": python,
        "sys_platform": "linux",
    }


@cache
def allows_python(requires_python: str, python: str, patch: int = 0) -> bool:
    try:
        return SpecifierSet(requires_python).contains(f"{python}.{patch}")
    except InvalidSpecifier:
        return True  # Installers ignore what they cannot parse here.


@cache
def parse_requirement(text: str) -> Requirement | None:
    """Returns the requirement, or None if it is invalid. The result is cached: do not change it."""
    try:
        return Requirement(text)
    except InvalidRequirement:
        return None


@cache
def tag_rank(wheel_tags: str, machine: str, python: str, glibc: str) -> int | None:
    """Returns how well a wheel's tags fit, lower being better, or None if it cannot be installed."""
    ranks = _ranks(machine, python, glibc)
    try:
        return min((ranks[tag] for tag in tags.parse_tag(wheel_tags) if tag in ranks), default=None)
    except ValueError:
        return None


@cache
def _ranks(machine: str, python: str, glibc: str) -> Mapping[tags.Tag, int]:
    platforms = []
    for minor in range(int(glibc.partition(".")[2]), 4, -1):
        platforms.append(f"manylinux_2_{minor}_{machine}")
        if minor in _LEGACY_MANYLINUX:
            platforms.append(f"{_LEGACY_MANYLINUX[minor]}_{machine}")
    platforms.append(f"linux_{machine}")
    version = tuple(map(int, python.split(".")))
    interpreter = "cp" + python.replace(".", "")
    ordered = [
        *tags.cpython_tags(version, [interpreter], platforms),
        *tags.compatible_tags(version, interpreter, platforms),
    ]
    return {tag: rank for rank, tag in reversed(list(enumerate(ordered)))}


def parsed(version: str) -> Version | None:
    """Returns None for text that is not a PEP 440 version."""
    try:
        return Version(version)
    except InvalidVersion:
        return None
