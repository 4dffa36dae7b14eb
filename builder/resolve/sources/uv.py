"""Where a pyproject.toml's [tool.uv.sources] and its uv workspace say that packages come from."""

import os
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from packaging.utils import canonicalize_name
from pydantic import StringConstraints, TypeAdapter, ValidationError

from builder.errors import BadInput
from builder.resolve.sources.metadata import read_pyproject

Source = dict[str, Any]

_Entry = dict[str, str | bool]
_KINDS: dict[str, Any] = {
    "sources": dict[str, _Entry | list[_Entry]],
    "workspace": dict[str, list[Annotated[str, StringConstraints(pattern="^[^/]")]]],
    "index": list[dict[str, Any]],
    **dict.fromkeys(("override-dependencies", "exclude-dependencies"), list[str | dict[str, Any]]),
    **dict.fromkeys(("constraint-dependencies", "dev-dependencies", "extra-index-url"), list[str]),
    **dict.fromkeys(("no-build-package", "no-binary-package", "build-constraint-dependencies"), list[str]),
}


def settings_of(folder: Path) -> dict[str, Any]:
    """Returns [tool.uv] of the folder's pyproject.toml. Raises BadInput if a setting has the wrong form."""
    settings, key = read_pyproject(folder).setting("uv") or {}, ""
    try:
        for key in TypeAdapter(dict[str, Any]).validate_python(settings).keys() & _KINDS.keys():
            TypeAdapter(_KINDS[key]).validate_python(settings[key], strict=True)
    except ValidationError as error:
        place = ".".join(filter(None, ["tool.uv", key]))
        raise BadInput(f"{folder / 'pyproject.toml'}: {place}: {error.errors()[0]['msg']}") from None
    return dict(settings)


def workspace_of(folder: Path, top: Path | None = None) -> Path:
    """Returns the root of the workspace that has this member, or else the folder. It stops at `top`."""
    for root in (folder, *(each for each in folder.parents if top is None or each.is_relative_to(top))):
        if "workspace" in settings_of(root):
            return root if folder in _members(root) else folder
    return folder


def _members(root: Path) -> list[Path]:
    settings = settings_of(root).get("workspace", {})
    found = (
        each.resolve() for glob in settings.get("members", ()) if Path(glob).parts for each in root.glob(glob)
    )
    excluded = [str(root / glob) for glob in settings.get("exclude", ())]
    return [root, *(each for each in found if not any(fnmatchcase(str(each), glob) for glob in excluded))]


def sources_of(folder: Path, top: Path | None = None) -> dict[str, list[Source]]:
    """Returns each package's sources, with absolute paths. A workspace's member is given by its path."""
    root, found = workspace_of(folder, top), {}
    for origin in (root, folder):
        for written, listed in settings_of(origin).get("sources", {}).items():
            name: str = canonicalize_name(written)
            found[name] = [dict(each) for each in (listed if isinstance(listed, list) else [listed])]
            for source in found[name]:
                if "path" in source:
                    source["path"] = (origin / source["path"]).resolve()
                elif source.get("workspace"):
                    named = (m for m in _members(root) if (t := read_pyproject(m).project) and t.name == name)
                    source["path"] = next(named, root / name)
    return found


def reference(source: Source, start: Path) -> str:
    """Returns what follows the @ in a requirement, with a path relative to `start`. An index gives ""."""
    inner = f"#subdirectory={quote(source['subdirectory'])}" if source.get("subdirectory") else ""
    if "git" in source:
        ref = source.get("rev") or source.get("tag") or source.get("branch")
        return f"git+{source['git'].removeprefix('git+')}{f'@{quote(ref)}' if ref else ''}{inner}"
    if "path" in source:
        return relative(source["path"], start) + inner
    return f"{source['url']}{inner}" if "url" in source else ""


def relative(path: Path, start: Path, url: str = "") -> str:
    """Returns a path as it is written after the @ in a requirement, with the fragment of `url`."""
    text = quote(os.path.relpath(path.resolve(), start.resolve()), safe="/+")
    return (text if text.startswith(".") else f"./{text}") + "".join(url.partition("#")[1:])
