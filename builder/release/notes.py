"""A release's notes, in Markdown: what changed, the GPU stack first, and then how it was made."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import NamedTuple

from builder.checks.report import first_few, printable, worst_first
from builder.errors import BadInput
from builder.inventory.diff import code_cell, compare, markdown_table, value_changes
from builder.inventory.model import Inventory, from_lock
from builder.inventory.opening import open_subject
from builder.registry.client import Registry
from builder.registry.manifest import variables
from builder.registry.reference import Reference
from builder.release.record import ReleasePart, ReleaseRecord
from builder.release.released import embedded_lock, read_record
from builder.release.tags import previous_tag
from builder.spec.embedded import LABEL_BASE_DIGEST
from builder.spec.lock import Lock
from builder.spec.model import Spec

log = logging.getLogger(__name__)


class Previous(NamedTuple):
    """One architecture's image in the release to compare with."""

    name: str
    inventory: Inventory
    part: ReleasePart | None


def previous_release(
    spec: Spec, registry: Registry, record: ReleaseRecord, day: date, requested: Reference | None
) -> dict[str, Previous]:
    """Returns the images of `requested`, or else of the latest release in the repository, by architecture."""
    first, reference = record.images[0], requested
    if reference is None:
        repository = Reference.parse(record.repository)
        others = [tag for tag in registry.tags(repository) if tag not in record.tags]
        if not (tag := previous_tag(spec.publish, first.target, bool(first.revision), day, others)):
            return {}
        reference = repository.tagged(tag)
    inventories: dict[str, Inventory] = {}
    try:
        pinned = reference.at(registry.digest(reference))
        for arch in {part.target.arch for part in record.images} & {*registry.architectures(pinned)}:
            if lock := embedded_lock(pinned, arch):
                inventories[arch] = _inventory(registry, pinned, lock)
            elif requested:  # An image without a lock has to be downloaded whole.
                with open_subject(f"docker://{pinned}", arch=arch, binaries=False) as subject:
                    inventories[arch] = subject.inventory
        earlier = read_record(registry, pinned)
    except BadInput as error:
        if requested:
            raise
        log.warning("The notes do not compare with %s: %s", reference, error.message)
        return {}
    name = reference.tag or str(reference)
    parts = {str(part.target.arch): part for part in earlier.images} if earlier else {}
    return {arch: Previous(name, inventory, parts.get(arch)) for arch, inventory in inventories.items()}


def _inventory(registry: Registry, reference: Reference, lock: Lock) -> Inventory:
    image = registry.image(reference, lock.target.arch)
    return replace(
        from_lock(lock),
        base=image.labels.get(LABEL_BASE_DIGEST),
        env=variables(image.config.get("config", {}).get("Env")),
        layers={layer.digest: layer.size for layer in image.manifest.layers},
    )


def notes(
    spec: Spec,
    registry: Registry,
    record: ReleaseRecord,
    locks: Mapping[Reference, Lock],
    previous: Mapping[str, Previous],
) -> str:
    """`locks` has the lock in each of the record's images."""
    now = {str(lock.target.arch): _inventory(registry, image, lock) for image, lock in locks.items()}
    lines = [f"# {record.tags[0]}", "", f"    docker pull {record.reference}", ""]
    lines += ["## GPU stack", "", *_gpu_stack(spec, now, previous)]
    for part in record.images:
        if old := previous.get(arch := part.target.arch):
            lines += [f"## Changes on {arch} since {old.name}", ""]
            lines += [compare(old.inventory, now[arch], spec).markdown(level=3), *_debian(old.part, part)]
            lines += ["### New licences", "", *_licenses(old.part, part)]
        else:
            lines += [f"There is no earlier {arch} release to compare with.", ""]
    lines += ["## Images", "", *_images(record.images), "## Checks", "", *_checks(record.images)]
    return "\n".join(lines).rstrip("\n") + "\n"


def _code(text: str | None) -> str:
    return code_cell(printable(text or ""))


def _gpu_stack(spec: Spec, now: Mapping[str, Inventory], previous: Mapping[str, Previous]) -> list[str]:
    def version(inventory: Inventory, name: str) -> str:
        if name == "CUDA":
            return _code(inventory.cuda)
        present = filter(None, map(inventory.packages.get, spec.components[name].packages))
        return _code(", ".join(dict.fromkeys(package.version for package in present)))

    def cell(arch: str, name: str) -> str:
        new = version(now[arch], name)
        old = version(previous[arch].inventory, name) if arch in previous else new
        return new if old == new else f"{old or 'none'} → **{new or 'none'}**"

    rows = [[name, *(cell(arch, name) for arch in now)] for name in (*spec.components, "CUDA")]
    return markdown_table(["", *now], [row for row in rows if any(row[1:])])


def _licenses(before: ReleasePart | None, after: ReleasePart) -> list[str]:
    if not (before and before.contents and after.contents):
        return ["The earlier release has no record of its licences. The SBOM lists those of this one.", ""]
    old, new = before.contents.packages, after.contents.packages
    users = {
        _code(name): [each.name for each in new if name in each.licenses]
        for name in sorted(
            {n for each in new for n in each.licenses} - {n for each in old for n in each.licenses}
        )
    }
    unstated = {each.name for each in new if not each.licenses} - {
        each.name for each in old if not each.licenses
    }
    users["None stated"] = sorted(unstated)
    rows = [[name, _code(first_few(packages, 8))] for name, packages in users.items() if packages]
    return markdown_table(["Licence", "Packages"], rows) if rows else ["None.", ""]


def _debian(before: ReleasePart | None, after: ReleasePart) -> list[str]:
    old, new = (before or after).system.packages, after.system.packages
    rows = [[*map(_code, (c.name, c.before, c.after))] for c in value_changes(sorted({*old, *new}), old, new)]
    return ["### Debian packages", "", *markdown_table(["Name", "Before", "After"], rows)] if rows else []


def _images(parts: Sequence[ReleasePart]) -> list[str]:
    facts: dict[str, list[str | None]] = {
        "Digest": [part.digest for part in parts],
        "Base": [part.base for part in parts],
        "System image": [part.system.digest for part in parts],
        "Lock": [part.lock for part in parts],
        "Revision": [part.revision for part in parts],
        "Built via": [part.via for part in parts],
        "BuildKit": [part.buildkit for part in parts],
        "Layers": [part.compression for part in parts],
    }
    rows = [[name, *map(_code, values)] for name, values in facts.items() if any(values)]
    return markdown_table(["", *(part.target.arch for part in parts)], rows)


def _checks(parts: Sequence[ReleasePart]) -> list[str]:
    checks = dict.fromkeys(check for part in parts for check in part.checks)
    rows = [[check, *(part.checks.get(check, "skipped") for part in parts)] for check in checks]
    return markdown_table(["", *(part.target.arch for part in parts)], rows) + [
        f"- {part.target.arch}, {finding.check}, {finding.severity}: {_code(finding.message)}"
        for part in parts
        for finding in worst_first(part.findings)
        if finding.severity != "note"
    ]
