"""Reading what is released already: an image's lock, a release's record, and the previous release."""

import logging
from dataclasses import replace
from datetime import date

from builder.errors import BadInput
from builder.images.image import RegistryImage
from builder.inventory.lock import from_lock
from builder.inventory.model import Inventory
from builder.inventory.opening import open_subject
from builder.registry.client import Registry
from builder.registry.manifest import variables
from builder.registry.reference import Reference
from builder.release import record as records
from builder.release.contents import Contents, image_contents
from builder.release.notes import PreviousRelease
from builder.release.record import ReleasePart, ReleaseRecord
from builder.release.referrers import read_attached
from builder.release.tags import previous_tag
from builder.spec.embedded import LABEL_BASE_DIGEST, LOCK_PATH
from builder.spec.fields import Arch
from builder.spec.lock import Lock, parse_lock
from builder.spec.model import Spec

log = logging.getLogger(__name__)


def embedded_lock(image: Reference, arch: Arch) -> Lock | None:
    """Returns the lock in an image as gpubake built it, or None. Only small layers are fetched."""
    text = RegistryImage(image, arch, arch).built_lock()
    return parse_lock(text, f"{image}:{LOCK_PATH}") if text else None


def contents_of(part: ReleasePart) -> Contents:
    """Returns the image's packages. Those of a part from gpubake 0.3 are read from the registry."""
    if part.contents:
        return part.contents
    with open_subject(f"docker://{part.reference}", arch=part.target.arch, binaries=False) as subject:
        return image_contents(subject)


def read_record(registry: Registry, index: Reference) -> ReleaseRecord | None:
    text = read_attached(registry, index, records.MEDIA_TYPE)
    return ReleaseRecord.parse(text, f"the record of {index}") if text else None


def image_inventory(registry: Registry, reference: Reference, lock: Lock) -> Inventory:
    image = registry.image(reference, lock.target.arch)
    return replace(
        from_lock(lock),
        base=image.labels.get(LABEL_BASE_DIGEST),
        env=variables(image.config.get("config", {}).get("Env")),
        layers={layer.digest: layer.size for layer in image.manifest.layers},
    )


def previous_release(
    spec: Spec, registry: Registry, record: ReleaseRecord, day: date, requested: Reference | None
) -> PreviousRelease | None:
    """Returns the release to compare with: `requested`, or else the latest in the repository."""
    first, reference = record.images[0], requested
    if reference is None:
        repository = Reference.parse(record.repository)
        others = [tag for tag in registry.tags(repository) if tag not in record.tags]
        tag = previous_tag(spec.publish, first.target, bool(first.revision), day, others)
        reference = repository.tagged(tag) if tag else None
    if reference is None:
        return None
    inventories: dict[str, Inventory] = {}
    try:
        pinned = reference.at(registry.digest(reference))
        for arch in {part.target.arch for part in record.images} & {*registry.architectures(pinned)}:
            if lock := embedded_lock(pinned, arch):
                inventories[arch] = image_inventory(registry, pinned, lock)
            elif requested:  # An image without a lock has to be downloaded whole.
                with open_subject(f"docker://{pinned}", arch=arch, binaries=False) as subject:
                    inventories[arch] = subject.inventory
        earlier = read_record(registry, pinned)
    except BadInput as error:
        if requested:
            raise
        log.warning("The notes do not compare with %s: %s", reference, error.message)
        return None
    parts = {str(part.target.arch): part for part in earlier.images} if earlier else {}
    return PreviousRelease(reference.tag or str(reference), inventories, parts)
