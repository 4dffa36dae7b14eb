"""Tags that gpubake itself updates. Where a registry's tags are immutable, TAG.1 succeeds TAG, and so on."""

from itertools import count

from builder.registry.client import Registry
from builder.registry.manifest import Manifest
from builder.registry.reference import Reference
from builder.registry.transport import Denied, Invalid


class Immutable(Invalid):
    """The tag names another manifest, and the registry does not let it move."""


def put_tag(registry: Registry, tag: Reference, manifest: Manifest) -> None:
    """Sets a tag. Registries word a refusal in many ways, so the tag's value tells what the refusal means."""
    try:
        registry.put_manifest(tag, manifest)
    except (Denied, Invalid) as error:
        if (now := registry.find(tag)) is None:
            raise
        if now.digest != manifest.digest:  # GitLab also refuses to give a tag the value that it has.
            message = f"{tag} is {now.digest}, and the registry does not let it move"
            raise Immutable(message, details=error.details) from None


def newest(registry: Registry, first: Reference) -> tuple[Reference, Manifest | None]:
    """Returns the last tag of the series that starts with `first`, and its manifest if it exists."""
    tag, manifest, numbers = first, registry.find(first), count(1)
    while manifest and (later := registry.find(successor := first.tagged(f"{first.tag}.{next(numbers)}"))):
        tag, manifest = successor, later
    return tag, manifest


def advance(registry: Registry, first: Reference, manifest: Manifest) -> None:
    """Makes `manifest` the newest of the series that starts with `first`."""
    tag, now = newest(registry, first)
    if now is None or now.digest != manifest.digest:
        try:
            put_tag(registry, tag, manifest)
        except Immutable:
            number = int(tag.version.partition(".")[2] or 0)
            put_tag(registry, first.tagged(f"{first.tag}.{number + 1}"), manifest)
