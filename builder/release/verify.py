"""`gpubake release --verify`: rebuild a released image from the lock inside it, and compare."""

import hashlib
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path

from builder import __version__
from builder.build.options import DEFAULT_VIA, BuildOptions, BuildResult, Via
from builder.build.pipeline import build_lock
from builder.errors import BadInput
from builder.findings import Finding
from builder.images import blob_cache
from builder.images.stored import StoredImage
from builder.images.stream import ForwardStream, member_path, members, reading, unpacked
from builder.index.indexes import new_client
from builder.index.listing import local_file
from builder.registry.client import NotFound, Registry, RemoteImage
from builder.registry.manifest import Descriptor, variables
from builder.registry.reference import Reference
from builder.release.publish import Machine
from builder.release.record import ReleasePart
from builder.release.released import embedded_lock, read_record
from builder.resolve.options import LockOptions, request_for
from builder.spec.embedded import LABEL_REVISION, LABEL_SYSTEM, LABEL_VENV, WRITTEN_LAYER
from builder.spec.fields import Arch
from builder.spec.lock import Lock
from builder.spec.project import Project
from builder.spec.select import Choice
from builder.spec.stack import SUPPLIED
from builder.spec.target import host_arch, parse_arch

_EARLIER = (
    "the digest cannot match: an earlier gpubake released it, which had uv and BuildKit write the layers"
)
_UNRECORDED = "no record is attached, so the gpubake and the BuildKit that wrote its layers are unknown"
_UNEXPLAINED = "no change in gpubake explains this"
_ADDED, _OTHER_TIME = "only in the rebuild", "other time stamp"
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_SHOWN = 8

_Image = RemoteImage | StoredImage
_Files = dict[str, dict[str, object]]
_finding = partial(Finding, check="verify")
_error = partial(_finding, severity="error")


def verify(
    project: Project,
    reference: Reference,
    machines: Mapping[Arch, Machine],
    choice: Choice,
    wheels: Sequence[Path],
) -> tuple[list[dict[str, str]], list[Finding]]:
    """Rebuilds each architecture without a cache. Returns both digests of each, and how they differ.

    The registry is only read.
    """
    registry, images, findings = Registry(), [], list[Finding]()
    pinned = reference.at(registry.digest(reference))
    record, arches = read_record(registry, pinned), registry.architectures(pinned)
    recorded = {part.digest: part for part in (record.images if record else ())}
    # An image that was built on its own kind of machine may need this machine's Python from its sibling.
    native = registry.image(pinned, host_arch()).labels.get(LABEL_SYSTEM) if host_arch() in arches else None
    for arch in map(parse_arch, [choice.arch] if choice.arch else arches):
        image = registry.image(pinned, arch)
        lock, part = embedded_lock(image.reference, arch), recorded.get(image.manifest.digest)
        if lock is None or LABEL_SYSTEM not in image.labels:
            message = f"{reference} was not released by gpubake, or has had layers added since"
            raise BadInput(message, ways_out=["rebuild it with `gpubake reproduce`"])
        _cache_supplied_wheels(project, lock, wheels)
        options = BuildOptions(
            base=choice.base,
            builder=machines[arch].builder,
            system=_system_of(registry, image),
            system_as_released=True,
            tools=str(pinned.at(native)) if native else None,
            via=DEFAULT_VIA if part and part.via is None else _via(image),
            compression="zstd" if image.manifest.layers[-1].media_type.endswith("zstd") else "gzip",
            labels={name: value for name, value in image.labels.items() if name == LABEL_REVISION},
            load=False,
            no_cache=True,
        )
        built = build_lock(project, lock, machines[arch].connection, options)
        images.append({"arch": arch, "digest": image.manifest.digest, "rebuilt": built.stored.digest})
        if built.stored.digest != image.manifest.digest:
            findings += _Mismatch(arch, registry, image, built).explain(part)
    if not images:
        raise BadInput(f"{reference} holds no image for Linux")
    return images, findings


def _cache_supplied_wheels(project: Project, lock: Lock, wheels: Sequence[Path]) -> None:
    """Copies the lock's --wheel files into the cache, where a build finds them by hash."""
    hashes = {file.sha256 for file in lock.files if file.index == SUPPLIED}
    for path, sha256 in request_for(LockOptions(wheels=tuple(wheels))).wheels.items():
        if sha256 in hashes and (file := local_file(SUPPLIED, path)):
            new_client(project.spec).download(file, sha256)


def _via(image: RemoteImage) -> Via:
    """Returns how the image was built. Its history tells, even in a copy that lacks the release's record."""
    steps = (str(step.get("created_by")) for step in image.config.get("history") or ())
    return "wheels" if any(step.startswith(WRITTEN_LAYER) for step in steps) else "dockerfile"


def _system_of(registry: Registry, image: RemoteImage) -> str:
    system = str(image.reference.at(image.labels[LABEL_SYSTEM]))
    if not registry.find(Reference.parse(system)):  # Parsing validates the label.
        message = f"the system image {system} is not beside the release, and apt cannot make it again"
        raise NotFound(message, ways_out=["copy it there from the repository that the release was pushed to"])
    return system


@dataclass(frozen=True)
class _Mismatch:
    """Why a released image and its rebuild have different digests: in which layers, files and settings."""

    arch: Arch
    registry: Registry
    released: RemoteImage
    built: BuildResult

    def explain(self, part: ReleasePart | None) -> list[Finding]:
        if (part and part.via is None) or (not part and _via(self.released) == "dockerfile"):
            return [*self._whole(_EARLIER if part else _UNRECORDED), *self._settings()]
        message = f"{self.arch}: layers and settings are the same, and the history or the manifest is not"
        found = [*self._layers(), *self._settings()] or [_error(message=message)]
        return [*found, *self._tool_versions(part)] if part else found

    def _tool_versions(self, part: ReleasePart) -> Iterator[Finding]:
        versions = ("BuildKit", part.buildkit, self.built.buildkit), ("gpubake", part.gpubake, __version__)
        for program, then, now in versions:
            if then != now:
                message = f"{self.arch}: it was released with {program} {then}, and rebuilt with {now}"
                yield _finding(severity="note", message=message, fix=f"verify with {program} {then}")

    def _layers(self) -> Iterator[Finding]:
        pairs = list(zip_longest(self.released.manifest.layers, self.built.stored.manifest.layers))
        for number, (old, new) in enumerate(pairs):
            before, after = (each.digest if each else "nothing" for each in (old, new))
            if before != after:
                changes = _changes(self._files(old) if old else {}, self._files(new) if new else {})
                step = _step(self.released if old else self.built.stored, number)
                layer = f"layer {number + 1} of {len(pairs)}" + (f" ({step})" if step else "")
                yield _error(
                    message=f"{self.arch}: {layer} differs: released {before}, rebuilt {after}",
                    files=tuple(changes),
                    why=_listed(changes) or "its files are the same, and their order or compression is not",
                )

    def _whole(self, why: str) -> Iterator[Finding]:
        """Compares the files that containers see. `why` says why the layers themselves are not compared."""
        old, rebuilt = self._merged(self.released), self.built.stored
        changes, venv = _changes(old, self._merged(rebuilt)), f"{rebuilt.labels[LABEL_VENV]}/"
        causes: dict[str, dict[str, str]] = {}
        for path, how in changes.items():
            source = re.sub(r"__pycache__/([^/.]+)\.[^/]+\.pyc$", r"\1.py", path)
            causes.setdefault(_cause(source if source in changes else path, how, venv), {})[path] = how
        same = f"{len(old.keys() - changes.keys())} of the release's {len(old)}"
        yield _finding(
            severity="note",
            message=f"{self.arch}: {same} files, links and folders are reproduced exactly",
            why=why,
            fix="to reproduce the digest, verify with the gpubake and the BuildKit that made the release",
        )
        for cause, paths in causes.items():
            yield _finding(
                severity="warning" if cause else "error",
                message=f"{self.arch}: {len(paths)} not reproduced: {cause or _UNEXPLAINED}",
                files=tuple(paths),
                why="" if cause else _listed(paths),
            )

    def _settings(self) -> Iterator[Finding]:
        old, new = _flat_settings(self.released), _flat_settings(self.built.stored)
        keys = [key for key in sorted({*old, *new}) if old.get(key) != new.get(key)]
        if why := "\n".join(f"{key}: released {old.get(key)!r}, rebuilt {new.get(key)!r}" for key in keys):
            yield _error(message=f"{self.arch}: the image's settings differ", why=why)

    def _merged(self, image: _Image) -> _Files:
        """Returns the files of all layers, without those that a higher layer removes or replaces."""
        found: _Files = {}
        for files in map(self._files, image.manifest.layers):
            removed = set()
            for path in list(files):
                folder, name = posixpath.split(path)
                if name.startswith(_WHITEOUT):
                    del files[path]
                    removed.add(
                        posixpath.join(folder, "" if name == _OPAQUE else name.removeprefix(_WHITEOUT))
                    )
            below = tuple(posixpath.join(path, "") for path in removed)
            found = {p: its for p, its in found.items() if not (p in removed or p.startswith(below))} | files
        return found

    def _files(self, layer: Descriptor) -> _Files:
        found: _Files = {}
        cached = blob_cache.find(layer)  # As all of the rebuild's are.
        opened = cached.open("rb") if cached else self.registry.open_blob(self.released.reference, layer)
        with opened as blob, reading(layer.digest):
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


def _step(image: _Image, number: int) -> str:
    """Returns the Dockerfile instruction that made layer `number`, or an empty string."""
    steps = [each for each in image.config.get("history") or () if not each.get("empty_layer")]
    text = steps[number].get("created_by", "") if len(steps) == len(image.manifest.layers) else ""
    return " ".join(text.removesuffix("# buildkit").split())[:120]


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


def _listed(changes: Mapping[str, str]) -> str:
    return "\n".join(f"{path}: {how}" for path, how in list(changes.items())[:_SHOWN])


def _changes(old: _Files, new: _Files) -> dict[str, str]:
    """Returns how each path differs. Those with only another time stamp, often thousands, come last."""
    changes = {}
    for path in sorted({*old, *new}):
        if path not in old or path not in new:
            changes[path] = "only in the release" if path in old else _ADDED
        elif differing := [fact for fact in old[path] if old[path][fact] != new[path][fact]]:
            changes[path] = "other " + " and ".join(differing)
    return dict(sorted(changes.items(), key=lambda change: change[1] == _OTHER_TIME))


def _flat_settings(image: _Image) -> dict[str, object]:
    settings = dict(image.config.get("config") or {})
    settings.pop("ArgsEscaped", None)  # BuildKit sets it, and only Windows reads it.
    env = variables(settings.pop("Env", None))
    labels = settings.pop("Labels", None) or {}
    return {
        "created": image.config.get("created"),
        **settings,
        **{f"ENV {name}": value for name, value in env.items()},
        **{f"LABEL {name}": value for name, value in labels.items()},
    }
