"""`gpubake release --verify`: rebuild a released image from the lock inside it, and compare."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from builder import __version__
from builder.build.options import DEFAULT_VIA, BuildOptions, BuildResult, Via
from builder.build.pipeline import build_lock
from builder.errors import BadInput
from builder.findings import Finding
from builder.images.blob_cache import path_of
from builder.index.indexes import new_client
from builder.index.listing import local_file
from builder.registry.client import NotFound, Registry, RemoteImage
from builder.registry.reference import Reference
from builder.release.mismatch import CHECK, ComparedImage, compare_whole, explain_mismatch
from builder.release.record import ReleasePart
from builder.release.released import embedded_lock, read_record
from builder.release.targets import BuildMachines
from builder.resolve.options import LockOptions, request_for
from builder.spec.embedded import LABEL_REVISION, LABEL_SYSTEM, WRITTEN_LAYER
from builder.spec.fields import Arch
from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import Choice
from builder.spec.stack import SUPPLIED
from builder.spec.target import host_arch, parse_arch

_EARLIER = (
    "the digest cannot match: an earlier gpubake released it, which had uv and BuildKit write the layers"
)
_UNRECORDED = "no record is attached, so the gpubake and the BuildKit that wrote its layers are unknown"


@dataclass(frozen=True)
class Verification:
    arch: Arch
    digest: str
    rebuilt: str
    findings: tuple[Finding, ...]

    @property
    def reproduced(self) -> bool:
        return self.digest == self.rebuilt

    def to_json(self) -> dict[str, str]:
        return {"arch": self.arch, "digest": self.digest, "rebuilt": self.rebuilt}


def verify(
    project: Project,
    reference: Reference,
    machines: BuildMachines,
    choice: Choice,
    wheels: Sequence[Path] = (),
) -> list[Verification]:
    """Rebuilds each architecture without a cache, and returns how it compares. The registry is only read."""
    registry = Registry()
    pinned = reference.at(registry.digest(reference))
    record = read_record(registry, pinned)
    recorded = {part.digest: part for part in (record.images if record else ())}
    results, arches = [], registry.architectures(pinned)
    # An image that was built on its own kind of machine may need this machine's Python from its sibling.
    native = registry.image(pinned, host_arch()).labels.get(LABEL_SYSTEM) if host_arch() in arches else None
    tools = str(pinned.at(native)) if native else None
    for each in map(parse_arch, [choice.arch] if choice.arch else arches):
        image = registry.image(pinned, each)
        lock = embedded_lock(image.reference, each)
        if lock is None or LABEL_SYSTEM not in image.labels:
            raise BadInput(
                f"{reference} was not released by gpubake, or has had layers added since",
                ways_out=["rebuild it with `gpubake reproduce`"],
            )
        _cache_supplied_wheels(project.spec, lock, wheels)
        machine, part = machines.of(each), recorded.get(image.manifest.digest)
        earlier = part is not None and part.via is None
        via = DEFAULT_VIA if earlier else _via(image)
        options = BuildOptions(base=choice.base, builder=machine.builder, tools=tools, via=via)
        built = build_lock(project, lock, machine.connection, _as_released(registry, image, options))
        findings: tuple[Finding, ...] = ()
        rebuilt = ComparedImage(
            built.stored.manifest, built.stored.config, lambda blob: path_of(blob).open("rb")
        )
        if rebuilt.manifest.digest != image.manifest.digest:
            released = ComparedImage(
                image.manifest, image.config, partial(registry.open_blob, image.reference)
            )
            if earlier or (part is None and via == "dockerfile"):
                findings = tuple(compare_whole(each, released, rebuilt, _EARLIER if earlier else _UNRECORDED))
            else:
                findings = (
                    *explain_mismatch(each, released, rebuilt),
                    *_tool_version_notes(each, part, built),
                )
        results.append(Verification(each, image.manifest.digest, rebuilt.manifest.digest, findings))
    if not results:
        raise BadInput(f"{reference} holds no image for Linux")
    return results


def _cache_supplied_wheels(spec: Spec, lock: Lock, wheels: Sequence[Path]) -> None:
    """Copies the lock's --wheel files into the cache, where a build finds them by hash."""
    hashes = {file.sha256 for file in lock.files if file.index == SUPPLIED}
    for path, sha256 in request_for(LockOptions(wheels=tuple(wheels))).wheels.items():
        if sha256 in hashes and (file := local_file(SUPPLIED, path)):
            new_client(spec).download(file, sha256)


def _via(image: RemoteImage) -> Via:
    """Returns how the image was built. Its history tells, even in a copy that lacks the release's record."""
    steps = (str(step.get("created_by")) for step in image.config.get("history") or ())
    return "wheels" if any(step.startswith(WRITTEN_LAYER) for step in steps) else "dockerfile"


def _as_released(registry: Registry, image: RemoteImage, options: BuildOptions) -> BuildOptions:
    """Returns `options` with the released image's system image, compression and revision."""
    wanted = Reference.parse(str(image.reference.at(image.labels[LABEL_SYSTEM])))  # Validates the label.
    try:
        registry.manifest(wanted)
    except NotFound:
        raise NotFound(
            f"the system image {wanted} is not beside the release, and apt cannot make it again",
            ways_out=["copy it there from the repository that the release was pushed to"],
        ) from None
    return replace(
        options,
        system=str(wanted),
        load=False,
        compression="zstd" if image.manifest.layers[-1].media_type.endswith("zstd") else "gzip",
        labels={name: value for name, value in image.labels.items() if name == LABEL_REVISION},
        no_cache=True,
    )


def _tool_version_notes(arch: str, part: ReleasePart | None, built: BuildResult) -> Iterator[Finding]:
    """Yields a note if BuildKit or gpubake differs from the release's, which can change a digest."""
    versions = (
        {"BuildKit": (part.buildkit, built.buildkit), "gpubake": (part.gpubake, __version__)} if part else {}
    )
    for program, (then, now) in versions.items():
        if then != now:
            message = f"{arch}: it was released with {program} {then}, and rebuilt with {now}"
            yield Finding(check=CHECK, severity="note", message=message, fix=f"verify with {program} {then}")
