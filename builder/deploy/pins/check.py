"""`gpubake pin --check`: whether every image is pinned, and its pin is still true."""

import functools
from collections.abc import Mapping, Sequence

from builder.deploy.pins.image_files import ImageFile
from builder.deploy.pins.pin import PinReport, plan_pins
from builder.registry.client import Registry
from builder.registry.reference import Reference
from builder.spec.fields import ARCHES


def check_pins(
    files: list[ImageFile], gpu_arches: Mapping[str, tuple[str, ...]], arches: Sequence[str] = ()
) -> PinReport:
    """`gpu_arches` gives the architectures that each GPU is sold with."""
    fault = functools.cache(functools.partial(_fault, Registry()))
    report = PinReport()
    for file in files:
        _, obstacles = plan_pins(file)
        findings = []
        for mention in (each for each in file.mentions if each not in obstacles):
            needed = tuple(arches) or _arches_of(mention.reference, gpu_arches)
            if found := fault(mention.reference, (mention.arch,) if mention.arch else needed):
                findings.append(file.finding(mention.start, "error", *found))
        report.findings.extend(dict.fromkeys(findings))
        report.add(file, {}, obstacles, "error")
    return report


def _arches_of(reference: Reference, gpu_arches: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    """Returns both, unless the tag is for a GPU that is sold with one."""
    words = (reference.tag or "").lower().split("-")
    return next((gpu_arches[word] for word in words if word in gpu_arches), ARCHES)


def _fault(registry: Registry, reference: Reference, arches: tuple[str, ...]) -> tuple[str, str] | None:
    if not reference.digest:
        return f"{reference} is not pinned", "run `gpubake pin`"
    pinned = registry.find(reference)
    bump = "move to another image with `gpubake pin --to`"
    if reference.tag:
        tag = reference.tagged(reference.tag)
        now = pinned if registry.find_digest(tag) == reference.digest else registry.find(tag)
        if now is None:
            rest = "the pinned digest can still be pulled" if pinned else "so has the pinned digest"
            return f"the tag {tag} has vanished; {rest}", bump
        if reference.digest not in (now.digest, *(entry.digest for entry in now.manifests)):
            return f"the tag {tag} has moved to {now.digest}", "follow it with `gpubake pin --update`"
    if pinned is None:
        return f"{reference} has vanished", bump
    # A registry's clean-up can take an untagged platform image and leave the index that lists it.
    listed = [
        arch for arch, entry in pinned.platforms.items() if registry.find_digest(reference.at(entry.digest))
    ]
    present = listed if pinned.is_index else registry.architectures(reference)
    if missing := [arch for arch in arches if arch not in present]:
        message = (
            f"{reference} has no image for {' or '.join(missing)}; it has {', '.join(present) or 'none'}"
        )
        return message, "name the architectures that you need with --arch"
    return None
