"""The licences that a wheel or a Debian package states: as SPDX where possible, else in its own words."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression
from packaging.metadata import parse_email

LICENSE_FILE = re.compile(r"(licenses/)?(LICEN[CS]E|COPYING)[^/]*")
"""Matches a path inside a dist-info folder. Deeper files are those of bundled code."""

_ALIASES = {"expat": "MIT", "apache-2": "Apache-2.0", "iscl": "ISC", "cc0": "CC0-1.0"}
_TEXTS = {
    "Apache-2.0": r"apache license,? version 2\.0",
    "MPL-2.0": r"mozilla public license,? version 2\.0",
    "MIT": r"hereby granted, free of charge.{300,500}this permission notice.{,35} shall be incl",
    "ISC": r"permission to use, copy, modify, and(/or)? distribute this software for any purpose with or w",
    "BSD-4-Clause": r"redistribution and use in source and binary forms.{,700}all advertising materials",
    "BSD-3-Clause": r"redistribution and use in source and binary forms.{,900}endorse or promote",
    "BSD-2-Clause": r"redistribution and use in source and binary forms.{,600}this software is provided",
}
_OPENING = 2500
"""How much of a text is searched. Licences of bundled code may follow it."""
_LONGEST_NAME = 100
_PROPRIETARY = "Other/Proprietary License"


def wheel_licenses(metadata: str, files: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the first of: the declared SPDX licences, the one whose text the wheel holds, or any name.

    `files` has the text of each file that matches LICENSE_FILE.
    """
    fields, _ = parse_email(metadata.replace("\r\n", "\n").partition("\n\n")[0])
    stated = (fields.get("license_expression") or fields.get("license", "")).strip().removeprefix("UNKNOWN")
    names = [stated] if 0 < len(stated) <= _LONGEST_NAME else []
    classes = [
        each.split(" :: ")[-1] for each in fields.get("classifiers", ()) if each.startswith("License ::")
    ]
    classes = [each for each in classes if each != "OSI Approved"]
    if _PROPRIETARY in classes:  # Such a text quotes open licences too.
        return _named(names if names and "proprietary" in stated.lower() else [*names, _PROPRIETARY])
    for declared in (names, classes):
        if declared and all(map(spdx, declared)):
            return _named(declared)
    texts = [stated] if stated and not names else files.values()
    found = [each for text in texts for each in _recognised(text, _OPENING)[:1]]
    if names:  # A text may tell which "BSD" is meant, and does not overrule a name.
        found = [each for each in found if _identifier(stated) in each.lower()]
    return _named(found or names or classes or [f"See {name}" for name in files] or stated.splitlines()[:1])


def debian_licenses(text: str, path: str) -> tuple[str, ...]:
    """Returns the licences in a copyright file, which covers every file of the source package."""
    if names := re.findall(r"(?m)^License: *(\S.*?)\s*$", text) if text.startswith("Format") else []:
        return _named(names)
    common = re.findall(r"/usr/share/common-licenses/([\w.+-]*\w)", text)
    return _named([*common, *_recognised(text, len(text))] or [f"See {path}"])


def spdx(name: str) -> str | None:
    """Returns the SPDX expression that a name means, or None if it is unknown or, like "BSD", ambiguous."""
    abbreviated = re.fullmatch(r"[^()]*Licen[cs]e[^()]* \(([A-Z][^()]*)\)", name)  # As in a classifier.
    for each in (name, *(abbreviated.groups() if abbreviated else ())):
        parts = re.split(r"(?i) (and|or|with) ", each)
        parts[::2] = map(_identifier, parts[::2])
        with suppress(InvalidLicenseExpression):
            if not re.search(r", (and|or) ", each):  # Debian's comma changes which operator binds first.
                return canonicalize_license_expression(" ".join(parts))
    return None


def _identifier(name: str) -> str:
    if "LicenseRef-" in name:
        return name
    words = re.findall(r"[^\s,]+", name.lower())
    text = "-".join(
        each for each in words if each not in ("the", "license", "licence", "software", "version")
    )
    if gnu := re.fullmatch(r"([al]?gpl|gfdl)-?v?(\d)(\.\d)?(\+)?", text):
        return f"{gnu[1]}-{gnu[2]}{gnu[3] or '.0'}-{'or-later' if gnu[4] else 'only'}"
    return _ALIASES.get(text, text)


def _recognised(text: str, limit: int) -> list[str]:
    """Returns the well-known licences whose text starts within `limit` characters, in their order."""
    plain, found = " ".join(re.sub(r"[*#]", " ", text[:limit].lower()).split()), dict[int, str]()
    for name, pattern in _TEXTS.items():
        for match in re.finditer(f"(?={pattern})", plain):
            found.setdefault(match.start(), name)
    return [found[start] for start in sorted(found)]


def _named(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({spdx(name) or " ".join(name.split()) for name in names}))
