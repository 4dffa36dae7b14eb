"""The Python environment of a Tree, and the distributions installed in it."""

import base64
import csv
import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from email.message import Message
from email.parser import HeaderParser
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name

from builder.address import public_url
from builder.images.tree import Tree

_METADATA_SUFFIXES = (".dist-info", ".egg-info")
_SITE = re.compile(r"(?P<prefix>.*?)(/local)?/lib(64)?/python(?P<version>3\.[0-9]+|3)t?/(site|dist)-packages")
_SYSTEM = "/usr"


@dataclass(frozen=True, eq=False)
class Distribution:
    name: str
    version: str
    requires: tuple[str, ...] | None
    location: str
    """Its dist-info folder."""
    tree: Tree

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def site(self) -> str:
        return posixpath.dirname(self.location)

    @cached_property
    def record(self) -> dict[str, tuple[str | None, int | None]]:
        """Each path as RECORD spells it, with its sha256 in hex and its size."""
        lines = (self._text("RECORD") or "").splitlines()
        rows = (next(csv.reader([line[:16384]])) if '"' in line else line.split(",") for line in lines)
        return {
            row[0]: (_hex(row[1]), int(row[2]) if re.fullmatch("[0-9]{1,18}", row[2]) else None)
            for row in rows
            if len(row) == 3 and row[0]
        }

    def paths(self) -> Iterator[tuple[str, str]]:
        """Each file of RECORD, by its absolute path and as RECORD spells it."""
        site = self.site
        for path in self.record:
            plain = not path.startswith((".", "/"))
            yield f"{site}/{path}" if plain else posixpath.normpath(posixpath.join(site, path)), path

    @cached_property
    def tags(self) -> tuple[str, ...]:
        return tuple(_headers(self._text("WHEEL") or "").get_all("Tag", ()))

    @property
    def installer(self) -> str | None:
        return (self._text("INSTALLER") or "").strip() or None

    @cached_property
    def origin(self) -> tuple[str | None, bool]:
        """The URL of a distribution that came from no index, and whether the install is editable."""
        try:
            data: Any = json.loads(self._text("direct_url.json") or "{}")
            url = public_url(data["url"])
            if vcs := data.get("vcs_info"):
                url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
            return url, bool(data.get("dir_info", {}).get("editable"))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None, False

    @property
    def checkout(self) -> str | None:
        """An editable install's source folder. None if it holds the whole environment too."""
        url, editable = self.origin
        folder = unquote(urlsplit(url).path).rstrip("/") if url and editable else ""
        return None if self.site.startswith(f"{folder}/") else folder

    def _text(self, name: str) -> str | None:
        return self.tree.text(f"{self.location}/{name}")


def _headers(text: str) -> Message:
    return HeaderParser().parsestr(text.replace("\r\n", "\n").partition("\n\n")[0])


def _hex(field: str) -> str | None:
    if not field.startswith("sha256="):
        return None
    digest = field.removeprefix("sha256=")
    try:
        # Some build tools write hex, where the standard says base64.
        return digest if len(digest) == 64 else base64.urlsafe_b64decode(digest + "==").hex()
    except ValueError:
        return None


@dataclass(frozen=True, kw_only=True)
class Environment:
    prefix: str | None = None
    sites: tuple[str, ...] = ()
    """Its package folders, in the order of sys.path."""
    other_sites: tuple[str, ...] = ()
    """The package folders of the subject's other environments."""
    python: str | None = None
    complete: bool = True
    distributions: tuple[Distribution, ...] = ()


def find_environment(tree: Tree, env: Mapping[str, str]) -> Environment:
    """Returns the venv or conda prefix on PATH or, with none, the environment with the most packages."""
    groups: dict[str, list[str]] = {}
    for site in _sites(tree):
        match = _SITE.fullmatch(site)
        groups.setdefault(match["prefix"] if match else site, []).append(site)
    if not groups:
        return Environment()
    folders = (folder for folder in env.get("PATH", "").split(":") if tree.exists(f"{folder}/python3"))
    on_path = tree.real(f"{next(folders, '/usr/bin')}/..")
    largest = max(groups, key=lambda each: sum(len(_metadata(tree, site)) for site in groups[each]))
    prefix = on_path if on_path and on_path in groups and on_path != _SYSTEM else largest
    config = tree.text(f"{prefix}/pyvenv.cfg") or ""
    sees_system = bool(re.search(r"(?mi)^include-system-site-packages\s*=\s*true", config))
    version = _version(groups[prefix])
    sites = groups[prefix] + (groups.get(_SYSTEM, []) if sees_system and prefix != _SYSTEM else [])
    # Several Pythons can share /usr. Debian's own folder, under plain python3, serves them all.
    sites = [site for site in sites if _version([site]) in (None, version)]
    extra = filter(None, map(tree.real, filter(None, env.get("PYTHONPATH", "").split(":"))))
    sites = list(dict.fromkeys([*extra, *sites]))
    return Environment(
        prefix=prefix,
        sites=tuple(sites),
        other_sites=tuple(site for group in groups.values() for site in group if site not in sites),
        python=version,
        complete=not sees_system or tree.covers(_SYSTEM),
        distributions=tuple(each for site in sites for each in distributions_in(tree, site)),
    )


def _sites(tree: Tree) -> list[str]:
    """Returns the site-packages folders: the fullest first, and /usr/local before /usr."""
    if _metadata(tree, tree.mount):
        return [tree.mount]
    named = [path for path, node in tree.walk() if node.children and path.endswith("-packages")]
    found = [path for path in named if _SITE.fullmatch(path) and _metadata(tree, path)]
    return sorted(found, key=lambda site: ("/python3/" in site, -len(_metadata(tree, site)), site))


def _metadata(tree: Tree, site: str) -> list[str]:
    return [name for name in tree.names(site) if name.endswith(_METADATA_SUFFIXES)]


def _version(sites: list[str]) -> str | None:
    versions = (match["version"] for match in map(_SITE.fullmatch, sites) if match)
    return next((version for version in versions if "." in version), None)


def distributions_in(tree: Tree, site: str) -> Iterator[Distribution]:
    for name in _metadata(tree, site):
        location = f"{site.rstrip('/')}/{name}"
        wheel = tree.text(f"{location}/METADATA")
        headers = _headers(wheel or tree.text(f"{location}/PKG-INFO") or tree.text(location) or "")
        # pip renames a folder to ~name while it uninstalls, and leaves that behind if it is stopped.
        if headers["Name"] and not name.startswith("~"):
            yield Distribution(
                canonicalize_name(str(headers["Name"]).strip()),
                str(headers["Version"] or "").strip(),
                tuple(map(str, headers.get_all("Requires-Dist", ()))) if wheel else None,
                location,
                tree,
            )
