"""What `release` and `release --join` share: images are checked by digest, joined into indexes and tagged."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from builder.build.system import UNKNOWN_BASE, retain_system
from builder.checks.check import check
from builder.checks.options import CheckOptions
from builder.checks.report import Report
from builder.dockerfile.patches import patches_for
from builder.engine.engine import Engine
from builder.errors import BadInput, Refused
from builder.files import write_atomic
from builder.host.connect import Connection
from builder.images import transfer
from builder.images.stored import StoredImage, as_layout
from builder.inventory.opening import open_subject
from builder.registry.client import Registry
from builder.registry.manifest import OCI_INDEX, Descriptor, Manifest, ManifestBody
from builder.registry.reference import Reference
from builder.registry.series import advance
from builder.release import provenance, sbom
from builder.release.audit import AUDIT, audit
from builder.release.contents import image_contents
from builder.release.notes import notes, previous_release
from builder.release.osv import Scanner
from builder.release.record import MEDIA_TYPE, ReleasePart, ReleaseRecord, require_passed
from builder.release.released import attach, contents_of, embedded_lock
from builder.release.tags import Tag, TagMove, pending_moves, release_tags, require_distinct, set_tags
from builder.spec.embedded import LABEL_LOCK_CHECKSUM
from builder.spec.fields import Arch
from builder.spec.project import Project
from builder.spec.target import Target

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machine:
    """Where the images of one architecture are built and checked, and on which existing system image."""

    connection: Connection
    context: str | None
    builder: str | None
    system: str | None


@dataclass(kw_only=True)
class Release:
    """One run's options, and what it has checked and tagged so far."""

    project: Project
    machines: Mapping[Arch, Machine]
    repository: Reference
    output: Path
    day: date
    force: bool
    mirror_base: bool
    previous: Reference | None
    templates: tuple[str, ...]
    """For the tags, in place of those in constraints/."""
    scanner: Scanner | None
    signer: provenance.Signer | None
    registry: Registry = field(default_factory=Registry)
    parts: dict[Target, ReleasePart] = field(default_factory=dict)
    """In the order of the indexes' entries."""
    reports: list[Report] = field(default_factory=list)
    records: list[ReleaseRecord] = field(default_factory=list)
    """Empty if a check failed, or no tag was asked for."""

    def __post_init__(self) -> None:
        if self.repository.tag or self.repository.digest:
            way_out = f"pass {self.repository.name}, and use --tag"
            raise BadInput(f"--repository {self.repository} names an image", ways_out=[way_out])

    def to_json(self) -> dict[str, Any]:
        releases = [
            {
                "reference": record.reference,
                "digest": record.digest,
                "tags": record.tags,
                "platforms": {part.target.platform: part.digest for part in record.images},
                "folder": str(self.output / record.tags[0]),
            }
            for record in self.records
        ]
        return {
            "releases": releases,
            "images": [part.model_dump(mode="json", exclude={"contents"}) for part in self.parts.values()],
            "findings": [finding.to_json() for part in self.parts.values() for finding in part.findings],
        }

    def require_mirrorable(self, base: str) -> None:
        if self.mirror_base and base.startswith(UNKNOWN_BASE):
            raise BadInput("--mirror-base has nothing to copy: the system image's labels name no base")

    def tags(self, targets: Iterable[Target], revision: str | None, one_off: bool) -> dict[str, list[Tag]]:
        """Returns the tags of each family, whose targets share an index."""
        if one_off and not (revision or self.templates):
            ways_out = [
                "for a nightly tag, pass --revision with the wheel's commit or commit the --source",
                "name it with --tag",
            ]
            message = "--wheel and --require make an image that is not the release, so it cannot have its tag"
            raise BadInput(message, ways_out=ways_out)
        publish = self.project.spec.publish
        tags = {t.family: release_tags(publish, t, revision, self.day, self.templates) for t in targets}
        require_distinct((family, tag) for family in tags for tag in tags[family])
        return tags

    def check(self, target: Target, engine: Engine | None, tag: str | None) -> None:
        """Runs every check on the registry's image or, with no engine, the static ones.

        Only the blobs that the cache lacks are downloaded. `tag` is the one that the image is to get.
        """
        part = self.parts[target]
        reference = Reference.parse(part.reference)
        log.info("Checking %s", reference)
        name = str(reference.tagged(tag)) if tag else None
        options = CheckOptions(target=part.target, tag=name, depth="full" if engine else "static")
        with as_layout(StoredImage.of(transfer.from_registry(reference))) as layout:
            report = check(self.project.spec, str(layout), options, engine=engine)
            with open_subject(str(layout)) as subject:
                part = part.model_copy(update={"contents": image_contents(subject)})
        if not engine:  # No entry of [[checks.skips]] excuses a check that was never tried.
            report = replace(report, findings=tuple(replace(f, expected=False) for f in report.findings))
        self._add(target, part, report)

    def audit(self, target: Target) -> None:
        if self.scanner:
            part = self.parts[target]
            found = audit(self.project.spec, part.target, contents_of(part), self.scanner).findings
            report = Report(
                subject="", digest=None, target=str(target), inferred=False, checks=(AUDIT,), findings=found
            )
            self._add(target, part, report)

    def _add(self, target: Target, part: ReleasePart, report: Report) -> None:
        self.reports.append(replace(report, subject=part.reference, digest=part.digest))
        self.parts[target] = part.with_report(report)

    def indexes(self) -> tuple[list[ReleaseRecord], list[TagMove]]:
        """Returns each index's record, and the tags to set. It only reads, and refuses a taken tag."""
        parts = list(self.parts.values())
        for part in parts:
            self.require_mirrorable(part.base)
        records, moves = [], []
        for family, tags in self.tags(self.parts, parts[0].revision, parts[0].one_off).items():
            images = tuple(part for part in parts if part.target.family == family)
            entries = tuple(map(self._index_entry, images))
            index = Manifest.of(ManifestBody(media_type=OCI_INDEX, manifests=entries))
            names = tuple(tag.name for tag in tags)
            record = ReleaseRecord(
                repository=self.repository.name, family=family, tags=names, digest=index.digest, images=images
            )
            records.append(record)
            moves += [TagMove(tag, index) for tag in tags]
        # Fixed tags first: a moving tag never leads to a release that has no name of its own yet.
        moves.sort(key=lambda move: not move.tag.fixed)
        pending_moves(self.registry, self.repository, moves, self.force)
        return records, moves

    def _index_entry(self, part: ReleasePart) -> Descriptor:
        """Returns the part's entry in the index. Raises unless the registry has that very image."""
        name, ours = part.target.name, self.repository
        if Reference.parse(part.repository).full_name != ours.full_name:
            raise BadInput(f"{name} was pushed to {part.repository}, and this release goes to {ours.name}")
        image = self.registry.image(ours.at(part.digest), part.target.arch)
        if image.labels.get(LABEL_LOCK_CHECKSUM) != part.lock or image.reference.digest != part.digest:
            raise BadInput(f"{image.reference} is not the image that the part for {name} describes")
        platform = {
            key: value for key in ("architecture", "os", "variant") if (value := image.config.get(key))
        }
        return image.manifest.descriptor.model_copy(update={"platform": platform})

    def publish(self) -> None:
        """Pushes the indexes and their documents by digest, and then sets the tags. It needs no engine."""
        require_passed(self.parts.values())
        self.parts = {
            t: part.model_copy(update={"contents": contents_of(part)}) for t, part in self.parts.items()
        }
        records, moves = self.indexes()
        for digest, index in {move.manifest.digest: move.manifest for move in moves}.items():
            self.registry.put_manifest(self.repository.at(digest), index)
        files = {
            self.output / record.tags[0] / name: text
            for record in records
            for name, text in self._documents(record).items()
        }
        for part in self.parts.values():
            self._retain(part)
        stuck = set_tags(self.registry, self.repository, moves, self.force)
        for path, text in files.items():
            write_atomic(path, text)
        if stuck:
            raise Refused(
                f"not every tag moved; the others are set, and the records are in {self.output}",
                details=[line for each in stuck for line in (each.message, *each.details)],
                ways_out=[
                    "let the registry move that tag, and run again",
                    "take it out of `moving` under [publish]",
                ],
            )
        self.records = records

    def _documents(self, record: ReleaseRecord) -> dict[str, str]:
        """Returns the documents by file name. Attaches all but the notes, and signs."""
        spec, registry = self.project.spec, self.registry
        written, locks, predicates = dict[str, str](), {}, []
        for part in record.images:
            arch, image = part.target.arch, self.repository.at(part.digest)
            if (lock := embedded_lock(image, arch)) is None:
                raise BadInput(f"{image} has no embedded lock")
            locks[image], patches = lock, patches_for(spec, lock).values()
            bom = sbom.sbom(lock, patches, contents_of(part), image)
            statement = provenance.provenance(part, lock, patches)
            documents = (
                (sbom.MEDIA_TYPE, f"sbom-{arch}.cdx.json", bom),
                (
                    provenance.MEDIA_TYPE,
                    f"provenance-{arch}.intoto.json",
                    json.dumps(statement, indent=2) + "\n",
                ),
            )
            attach(registry, image, *documents)
            written |= {name: text for _, name, text in documents}
            predicates.append((image, "cyclonedx", json.loads(bom)))
            predicates.append((image, "slsaprovenance1", statement["predicate"]))
        index = self.repository.at(record.digest)
        attach(registry, index, (MEDIA_TYPE, "record.json", record.text))
        if self.signer:
            self.signer.sign(index, predicates)
        previous = previous_release(spec, registry, record, self.day, self.previous)
        return written | {
            "notes.md": notes(spec, registry, record, locks, previous),
            "record.json": record.text,
        }

    def _retain(self, part: ReleasePart) -> None:
        """Sets the tags that keep a registry from deleting the system image and a mirrored base."""
        registry, repository, base = self.registry, self.repository, Reference.parse(part.base)
        retain_system(repository, part.target.arch, part.system.key, part.system.digest)
        if self.mirror_base and base.digest:
            log.info("Mirroring %s", base)
            mirrored = registry.find(repository.at(base.digest)) or registry.copy(base, repository)
            advance(registry, repository.tagged(f"base-{base.digest.removeprefix('sha256:')[:12]}"), mirrored)
