"""A release's last step: checked images become an index, get their documents, and are tagged."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from builder.build.system import UNKNOWN_BASE, retain_system
from builder.dockerfile.patches import patches_for
from builder.errors import BadInput, Refused
from builder.files import write_atomic
from builder.inventory.model import Inventory
from builder.registry.client import Registry
from builder.registry.manifest import OCI_INDEX, Descriptor, Manifest, ManifestBody
from builder.registry.reference import Reference
from builder.registry.series import advance
from builder.release import provenance, sbom
from builder.release import record as records
from builder.release.notes import notes
from builder.release.osv import Scanner
from builder.release.provenance import Signer
from builder.release.record import ReleasePart, ReleaseRecord, require_passed
from builder.release.released import attach, contents_of, embedded_lock, image_inventory, previous_release
from builder.release.tags import Tag, TagMove, pending_moves, release_tags, require_distinct, set_tags
from builder.release.targets import families
from builder.spec.embedded import LABEL_LOCK_CHECKSUM
from builder.spec.model import Spec
from builder.spec.target import Target

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PublishOptions:
    repository: Reference
    output: Path
    day: date
    force: bool = False
    mirror_base: bool = False
    previous: Reference | None = None
    templates: tuple[str, ...] = ()
    """For the tags, in place of those in constraints/."""
    scanner: Scanner | None = None
    """With --audit."""
    signer: Signer | None = None

    def __post_init__(self) -> None:
        if self.repository.tag or self.repository.digest:
            way_out = f"pass {self.repository.name}, and use --tag"
            raise BadInput(f"--repository {self.repository} names an image", ways_out=[way_out])

    def require_mirrorable(self, base: str) -> None:
        if self.mirror_base and base.startswith(UNKNOWN_BASE):
            raise BadInput("--mirror-base has nothing to copy: the system image's labels name no base")

    def tags(self, spec: Spec, target: Target, revision: str | None, one_off: bool) -> list[Tag]:
        if one_off and not (revision or self.templates):
            raise BadInput(
                "--wheel and --require make an image that is not the release, so it cannot have its tag",
                ways_out=[
                    "for a nightly tag, pass --revision with the wheel's commit or commit the --source",
                    "name it with --tag",
                ],
            )
        return release_tags(spec.publish, target, revision, self.day, self.templates)


def publish(
    spec: Spec, parts: Sequence[ReleasePart], publishing: PublishOptions, *, dry_run: bool = False
) -> list[ReleaseRecord]:
    """Joins the parts into indexes, attaches their documents, tags them, and returns their records.

    It needs no engine. Everything is pushed by digest before the first tag is set.
    """
    registry, repository = Registry(), publishing.repository
    for part in parts:
        publishing.require_mirrorable(part.base)
    if not dry_run:
        require_passed(parts)
        parts = [part.model_copy(update={"contents": contents_of(part)}) for part in parts]
    by_name = {part.target.name: part for part in parts}
    indexes: list[tuple[ReleaseRecord, list[TagMove]]] = []
    for family, targets in families(part.target for part in parts).items():
        images = tuple(by_name[target.name] for target in targets)
        entries = tuple(_index_entry(registry, repository, part) for part in images)
        index = Manifest.of(ManifestBody(media_type=OCI_INDEX, manifests=entries))
        tags = publishing.tags(spec, targets[0], images[0].revision, any(part.one_off for part in images))
        names = tuple(tag.name for tag in tags)
        record = ReleaseRecord(
            repository=repository.name, family=family, tags=names, digest=index.digest, images=images
        )
        indexes.append((record, [TagMove(tag, index) for tag in tags]))
    require_distinct((record.family, move.tag) for record, moves in indexes for move in moves)
    # Fixed tags first: a moving tag never leads to a release that has no name of its own yet.
    last = sorted((move for _, moves in indexes for move in moves), key=lambda move: not move.tag.fixed)
    pending_moves(registry, repository, last, publishing.force)
    if dry_run:
        return [record for record, _ in indexes]

    files: dict[Path, str] = {}
    for record, moves in indexes:
        registry.put_manifest(repository.at(record.digest), moves[0].manifest)
        written = _documents(spec, registry, record, publishing)
        files |= {publishing.output / record.tags[0] / name: text for name, text in written.items()}
    _retain(registry, parts, publishing)
    stuck = set_tags(registry, repository, last, publishing.force)
    for path, text in files.items():
        write_atomic(path, text)
    if stuck:
        raise Refused(
            f"not every tag moved; the others are set, and the records are in {publishing.output}",
            details=[line for each in stuck for line in (each.message, *each.details)],
            ways_out=[
                "let the registry move that tag, and run again",
                "take it out of `moving` under [publish]",
            ],
        )
    return [record for record, _ in indexes]


def _index_entry(registry: Registry, repository: Reference, part: ReleasePart) -> Descriptor:
    """Returns the part's entry in the index. Raises unless the registry has that very image."""
    name = part.target.name
    if Reference.parse(part.repository).full_name != repository.full_name:
        raise BadInput(f"{name} was pushed to {part.repository}, and this release goes to {repository.name}")
    image = registry.image(repository.at(part.digest), part.target.arch)
    if image.labels.get(LABEL_LOCK_CHECKSUM) != part.lock or image.reference.digest != part.digest:
        raise BadInput(f"{image.reference} is not the image that the part for {name} describes")
    platform = {key: image.config[key] for key in ("architecture", "os", "variant") if image.config.get(key)}
    return image.manifest.descriptor.model_copy(update={"platform": platform})


def _documents(
    spec: Spec, registry: Registry, record: ReleaseRecord, publishing: PublishOptions
) -> dict[str, str]:
    """Returns the SBOMs, provenance, notes and record by file name. Attaches all but the notes, and signs."""
    written: dict[str, str] = {}
    inventories: dict[str, Inventory] = {}
    predicates: dict[tuple[Reference, str], object] = {}
    for part in record.images:
        arch, image = part.target.arch, publishing.repository.at(part.digest)
        if (lock := embedded_lock(image, arch)) is None:
            raise BadInput(f"{image} has no embedded lock")
        inventories[arch] = image_inventory(registry, image, lock)
        patches = patches_for(spec, lock).values()
        bom = sbom.sbom(lock, patches, contents_of(part), image)
        statement = provenance.provenance(part, lock, patches)
        predicates |= {
            (image, "cyclonedx"): json.loads(bom),
            (image, "slsaprovenance1"): statement["predicate"],
        }
        documents = (
            (sbom.MEDIA_TYPE, f"sbom-{arch}.cdx.json", bom),
            (provenance.MEDIA_TYPE, f"provenance-{arch}.intoto.json", json.dumps(statement, indent=2) + "\n"),
        )
        attach(registry, image, *documents)
        written |= {name: text for _, name, text in documents}
    index = publishing.repository.at(record.digest)
    attach(registry, index, (records.MEDIA_TYPE, "record.json", record.text))
    if publishing.signer:
        publishing.signer.sign(index, predicates)
    previous = previous_release(spec, registry, record, publishing.day, publishing.previous)
    written["notes.md"] = notes(spec, record, inventories, previous)
    return written | {"record.json": record.text}


def _retain(registry: Registry, parts: Sequence[ReleasePart], publishing: PublishOptions) -> None:
    """Sets the tags that keep a registry from deleting the system images and a mirrored base."""
    repository = publishing.repository
    for part in parts:
        retain_system(repository, part.target.arch, part.system.key, part.system.digest)
        base = Reference.parse(part.base)
        if publishing.mirror_base and base.digest:
            log.info("Mirroring %s", base)
            mirrored = registry.find(repository.at(base.digest)) or registry.copy(base, repository)
            advance(registry, repository.tagged(f"base-{base.digest.removeprefix('sha256:')[:12]}"), mirrored)
