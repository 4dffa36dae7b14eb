"""Why two builds of one image differ: in which layers, files and settings."""

import hashlib
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import IO, Any

from builder.findings import Finding
from builder.images import blob_cache
from builder.images.stream import ForwardStream, member_path, members, reading, unpacked
from builder.registry.manifest import Descriptor, Manifest, variables
from builder.spec.embedded import LABEL_VENV

CHECK = "verify"
_SHOWN = 8
_ADDED, _OTHER_TIME = "only in the rebuild", "other time stamp"
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"

Files = dict[str, dict[str, object]]


@dataclass(frozen=True)
class ComparedImage:
    manifest: Manifest
    config: Mapping[str, Any]
    open_blob: Callable[[Descriptor], IO[bytes]]

    def step(self, number: int) -> str:
        """Returns the Dockerfile instruction that made layer `number`, or an empty string."""
        steps = [each for each in self.config.get("history") or () if not each.get("empty_layer")]
        text = steps[number].get("created_by", "") if len(steps) == len(self.manifest.layers) else ""
        return " ".join(text.removesuffix("# buildkit").split())[:120]


def explain_mismatch(name: str, released: ComparedImage, rebuilt: ComparedImage) -> Iterator[Finding]:
    """Yields a finding for each layer that differs and one for the settings; at least one if the digests
    differ.
    """
    count = max(len(released.manifest.layers), len(rebuilt.manifest.layers))
    layers_differ = False
    for number, (old, new) in enumerate(zip_longest(released.manifest.layers, rebuilt.manifest.layers)):
        if old and new and old.digest == new.digest:
            continue
        layers_differ = True
        changes = _changes(_files(released, old), _files(rebuilt, new))
        step = (released if old else rebuilt).step(number)
        yield Finding(
            check=CHECK,
            severity="error",
            message=f"{name}: layer {number + 1} of {count}{f' ({step})' if step else ''} differs: "
            f"released {old.digest if old else 'nothing'}, rebuilt {new.digest if new else 'nothing'}",
            files=tuple(changes),
            why=_listed(changes) or "its files are the same, and their order or compression is not",
        )
    settings = list(_settings(name, released, rebuilt))
    yield from settings
    if not (settings or layers_differ) and released.manifest.digest != rebuilt.manifest.digest:
        message = f"{name}: layers and settings are the same, and the history or the manifest is not"
        yield Finding(check=CHECK, severity="error", message=message)


def compare_whole(name: str, released: ComparedImage, rebuilt: ComparedImage, why: str) -> Iterator[Finding]:
    """Compares the files that containers see. `why` says why the layers themselves are not compared."""
    old = _merged(released)
    changes, venv = _changes(old, _merged(rebuilt)), f"{_flat(rebuilt.config)[f'LABEL {LABEL_VENV}']}/"
    causes: dict[str, dict[str, str]] = {}
    for path, how in changes.items():
        source = re.sub(r"__pycache__/([^/.]+)\.[^/]+\.pyc$", r"\1.py", path)
        causes.setdefault(_cause(source if source in changes else path, how, venv), {})[path] = how
    same = len(old.keys() - changes.keys())
    yield Finding(
        check=CHECK,
        severity="note",
        message=f"{name}: {same} of the release's {len(old)} files, links and folders are reproduced exactly",
        why=why,
        fix="to reproduce the digest, verify with the gpubake and the BuildKit that made the release",
    )
    for cause, paths in causes.items():
        yield Finding(
            check=CHECK,
            severity="warning" if cause else "error",
            message=f"{name}: {len(paths)} not reproduced: {cause or 'no change in gpubake explains this'}",
            files=tuple(paths),
            why="" if cause else _listed(paths),
        )
    yield from _settings(name, released, rebuilt)


def _cause(path: str, how: str, venv: str) -> str:
    """Returns why two versions of gpubake may differ in this way, or "" if they should not."""
    if how == _OTHER_TIME:
        return "only the time stamp differs"
    if re.search(r"/gpubake[^/]*$|^/etc/gpubake/|/lib/stubs/libcuda\.so$", path) or (
        how == _ADDED and not path.startswith(venv)
    ):
        return "gpubake adds these itself, and they depend on its version"
    if re.search(r"\.dist-info/(RECORD|INSTALLER|REQUESTED|direct_url\.json|uv_\w+\.json)$", path):
        return "each installer writes its own records"
    if posixpath.dirname(path) == f"{venv}bin":
        return "each installer writes its own launchers into this folder"
    return ""


def _settings(name: str, released: ComparedImage, rebuilt: ComparedImage) -> Iterator[Finding]:
    old, new = _flat(released.config), _flat(rebuilt.config)
    lines = [
        f"{key}: released {old.get(key)!r}, rebuilt {new.get(key)!r}"
        for key in sorted({*old, *new})
        if old.get(key) != new.get(key)
    ]
    if lines:
        message = f"{name}: the image's settings differ"
        yield Finding(check=CHECK, severity="error", message=message, why="\n".join(lines))


def _listed(changes: Mapping[str, str]) -> str:
    return "\n".join(f"{path}: {how}" for path, how in list(changes.items())[:_SHOWN])


def _merged(side: ComparedImage) -> Files:
    """Returns the files of all layers, without those that a higher layer removes or replaces."""
    found: Files = {}
    for layer in side.manifest.layers:
        files, removed, emptied = _files(side, layer), set(), []
        for path in list(files):
            folder, name = posixpath.split(path)
            if name.startswith(_WHITEOUT):
                del files[path]
                hidden = posixpath.join(folder, "" if name == _OPAQUE else name.removeprefix(_WHITEOUT))
                removed.add(hidden)
                emptied.append(posixpath.join(hidden, ""))
        below = tuple(emptied)
        found = {p: facts for p, facts in found.items() if not (p in removed or p.startswith(below))} | files
    return found


def _files(side: ComparedImage, layer: Descriptor | None) -> Files:
    found: Files = {}
    if layer is None:
        return found
    cached = blob_cache.find(layer)
    with cached.open("rb") if cached else side.open_blob(layer) as blob, reading(layer.digest):
        stream = unpacked(ForwardStream.of(blob, layer.digest))
        for path, member in members(stream):
            checksum = hashlib.sha256()
            for piece in stream.pieces(member.size if member.isreg() else 0):
                checksum.update(piece)
            original = member.islnk() and found.get(member_path(member.linkname, layer.digest))
            found[path] = original or {
                "content": (member.type, member.linkname, checksum.digest()),
                "mode": member.mode,
                "owner": (member.uid, member.gid),
                "time stamp": member.mtime,
                "attributes": {key: value for key, value in member.pax_headers.items() if "xattr" in key},
            }
    return found


def _changes(old: Files, new: Files) -> dict[str, str]:
    """Returns how each path differs. Those with only another time stamp, often thousands, come last."""
    changes = {}
    for path in sorted({*old, *new}):
        if path not in old or path not in new:
            changes[path] = "only in the release" if path in old else _ADDED
        elif differing := [fact for fact in old[path] if old[path][fact] != new[path][fact]]:
            changes[path] = "other " + " and ".join(differing)
    return dict(sorted(changes.items(), key=lambda change: change[1] == _OTHER_TIME))


def _flat(config: Mapping[str, Any]) -> dict[str, object]:
    settings = dict(config.get("config") or {})
    settings.pop("ArgsEscaped", None)  # BuildKit sets it, and only Windows reads it.
    env = variables(settings.pop("Env", None))
    labels = settings.pop("Labels", None) or {}
    return {
        "created": config.get("created"),
        **settings,
        **{f"ENV {name}": value for name, value in env.items()},
        **{f"LABEL {name}": value for name, value in labels.items()},
    }
