"""What a repository holds of its releases: attached documents and embedded locks.

Documents are OCI referrers, which leave the image's own digest as it is.
"""

import logging

from builder.errors import BadInput, NetworkError
from builder.images.image import RegistryImage
from builder.inventory.opening import open_subject
from builder.registry.client import Registry
from builder.registry.manifest import OCI_INDEX, OCI_MANIFEST, Descriptor, Manifest, ManifestBody
from builder.registry.reference import Reference
from builder.registry.series import advance, newest
from builder.registry.transport import Invalid
from builder.release.contents import Contents, image_contents
from builder.release.record import MEDIA_TYPE, ReleasePart, ReleaseRecord
from builder.spec.embedded import LOCK_PATH
from builder.spec.fields import Arch
from builder.spec.lock import Lock, parse_lock

log = logging.getLogger(__name__)

_EMPTY = "application/vnd.oci.empty.v1+json"
_TITLE = "org.opencontainers.image.title"


def try_kind(registry: Registry, repository: Reference, kind: str) -> None:
    """Pushes an artifact with no content, and says so if the registry does not take its type."""
    pushed = _put_artifact(registry, repository, kind, b"{}", "probe")
    if pushed is None:
        log.warning("%s takes no %s, so that document will only be a file", repository.registry, kind)
    elif pushed.artifact_type != kind:
        log.info("%s does not know %s, so it will be attached as %s", repository.registry, kind, _EMPTY)


def attach(registry: Registry, subject: Reference, *documents: tuple[str, str, str]) -> None:
    """Pushes each (type, file name, text) as an artifact that refers to `subject`.

    If the registry does not list them, they are listed under a tag, all at once since it may be immutable.
    """
    described, pushed = registry.manifest(subject).descriptor, []
    for kind, name, text in documents:
        if artifact := _put_artifact(registry, subject, kind, text.encode(), name, described):
            pushed.append(artifact)
        else:
            log.warning("the registry refuses %s, so it is not attached to %s", name, subject)
    if {each.digest for each in pushed} - {each.digest for each in _listed_by_api(registry, subject)}:
        others = _listed_by_tag(registry, subject)
        if new := [each for each in pushed if each.digest not in {other.digest for other in others}]:
            index = Manifest.of(ManifestBody(media_type=OCI_INDEX, manifests=(*others, *new)))
            advance(registry, _fallback_tag(subject), index)


def read_attached(registry: Registry, subject: Reference, kind: str) -> bytes | None:
    """Returns the last document of this kind that is attached to NAME@DIGEST, or None."""
    for listing in (_listed_by_api, _listed_by_tag):  # A registry may have gained the API since.
        for entry in reversed(listing(registry, subject)):
            manifest = entry.artifact_type in (kind, _EMPTY) and registry.find(subject.at(entry.digest))
            if manifest and manifest.layers and manifest.layers[0].media_type == kind:
                return registry.blob(subject, manifest.layers[0])
    return None


def _put_artifact(
    registry: Registry, place: Reference, kind: str, data: bytes, name: str, subject: Descriptor | None = None
) -> Descriptor | None:
    """Pushes an artifact by digest, and returns its descriptor, or None if the registry refuses it.

    GitLab takes only artifact types that it knows, but any type of layer. There, only the layer has `kind`.
    """
    layer = registry.put_blob(place, data, kind).model_copy(update={"annotations": {_TITLE: name}})
    config = registry.put_blob(place, b"{}", _EMPTY)
    body = ManifestBody(media_type=OCI_MANIFEST, config=config, layers=(layer,), subject=subject)
    for artifact_type in (kind, _EMPTY):
        typed = {"artifact_type": artifact_type}
        manifest = Manifest.of(body.model_copy(update=typed))
        try:
            registry.put_manifest(place.at(manifest.digest), manifest)
            return manifest.descriptor.model_copy(update=typed)
        except Invalid as error:
            log.debug("%s", error)
    return None


def _listed_by_api(registry: Registry, subject: Reference) -> tuple[Descriptor, ...]:
    """Returns what the referrers API lists. Registries that lack the API fail in many ways besides 404."""
    try:
        index = registry.referrers(subject)
    except (NetworkError, BadInput) as error:
        log.debug("no referrers API: %s", error)
        return ()
    return index.manifests if index else ()


def _listed_by_tag(registry: Registry, subject: Reference) -> tuple[Descriptor, ...]:
    index = newest(registry, _fallback_tag(subject))[1]
    return index.manifests if index else ()


def _fallback_tag(subject: Reference) -> Reference:
    return subject.tagged(subject.version.replace(":", "-"))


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
    text = read_attached(registry, index, MEDIA_TYPE)
    return ReleaseRecord.parse(text, f"the record of {index}") if text else None
