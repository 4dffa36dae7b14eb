"""`gpubake release`: build every image, push it by digest and check it there, and only then tag."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from builder.build.bases import target_on_base
from builder.build.options import BuildOptions
from builder.checks.report import Report
from builder.errors import BadInput, Refused, Stale
from builder.host import emulation
from builder.host.bases_lock import BasesLock
from builder.registry.client import Registry
from builder.release import provenance, sbom
from builder.release.audit import audit
from builder.release.contents import lock_contents
from builder.release.osv import Scanner
from builder.release.part import ImagePlan, make_part, plan_image, reusable_part
from builder.release.publish import PublishOptions, publish
from builder.release.record import MEDIA_TYPE, ReleasePart, ReleaseRecord
from builder.release.released import read_record, try_kind
from builder.release.tags import REVISION_DIGITS, Tag, require_distinct, tag_taken
from builder.release.targets import BuildMachines, families, release_choices
from builder.resolve.advice import advice
from builder.resolve.locks import check_locks, disagreements, ensure_locks
from builder.resolve.options import LockOptions
from builder.spec.embedded import LABEL_LOCK_CHECKSUM, LABEL_REVISION
from builder.spec.fields import Arch
from builder.spec.lock import Lock
from builder.spec.project import Project
from builder.spec.select import Choice, select_target
from builder.spec.target import Target, host_arch

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ReleaseOptions:
    publishing: PublishOptions
    lock: LockOptions = field(default_factory=LockOptions)
    build: BuildOptions = field(default_factory=BuildOptions)
    machines: BuildMachines = field(default_factory=BuildMachines)
    systems: Mapping[Arch | None, str] = field(default_factory=dict)
    """The existing system image of each architecture, where the key None gives the default."""
    revision: str | None = None
    """The commit that the supplied wheel was built from. It makes the release a nightly."""
    tag: bool = True
    """False for one CI job of several, which leaves its parts for `release --join`. It needs no engine."""

    def system(self, arch: Arch) -> str | None:
        return self.systems.get(arch, self.systems.get(None))


@dataclass(frozen=True)
class Family:
    """The images of one index, and the tags that it is to get."""

    name: str
    targets: list[Target]
    tags: list[Tag]


@dataclass(frozen=True)
class ReleasePlan:
    families: list[Family]
    locks: Mapping[Target, Lock]
    """The targets' locks, without those that are missing or stale."""
    present: Mapping[str, str]
    """The digests of the tags that exist."""

    def to_json(self, options: ReleaseOptions) -> dict[str, Any]:
        def image(target: Target) -> dict[str, str | None]:
            context, builder = options.machines.names(target.arch)
            lock = self.locks[target].checksum if target in self.locks else None
            named = {"target": target.name, "platform": target.platform}
            return {**named, "lock": lock, "context": context, "builder": builder}

        def family(each: Family) -> dict[str, object]:
            tags = [{"tag": t.name, "fixed": t.fixed, "digest": self.present.get(t.name)} for t in each.tags]
            return {"family": each.name, "tags": tags, "images": list(map(image, each.targets))}

        return {"repository": options.publishing.repository.name, "plan": list(map(family, self.families))}


@dataclass(frozen=True)
class ReleaseResult:
    parts: list[ReleasePart]
    reports: list[Report]
    records: list[ReleaseRecord]
    """Empty if a check failed, or no tag was asked for."""

    @property
    def references(self) -> list[str]:
        """Each index's tag and digest or, if nothing was tagged, each image's digest."""
        return [record.reference for record in self.records] or [part.reference for part in self.parts]

    def to_json(self, output: Path) -> dict[str, Any]:
        releases = [
            {
                "reference": record.reference,
                "digest": record.digest,
                "tags": record.tags,
                "platforms": {part.target.platform: part.digest for part in record.images},
                "folder": str(output / record.tags[0]),
            }
            for record in self.records
        ]
        return {
            "releases": releases,
            "images": [part.model_dump(mode="json", exclude={"contents"}) for part in self.parts],
            "findings": [finding.to_json() for part in self.parts for finding in part.findings],
        }


def plan_release(project: Project, choice: Choice, options: ReleaseOptions) -> ReleasePlan:
    """Returns what a release would do, changing nothing. Raises if its locks show it would be refused."""
    options = _with_revision(project.spec.stack.name, options)
    registry, repository = Registry(), options.publishing.repository
    planned = _families(project, choice, options)
    locks = {}
    for target in (target for family in planned for target in family.targets):
        try:
            locks[target] = check_locks(project, [target], options.lock)[0].lock
        except Stale:
            continue
    for family in planned:
        _existing_record(registry, family, locks, options.publishing)
    found = {tag.name: registry.find(repository.tagged(tag.name)) for each in planned for tag in each.tags}
    return ReleasePlan(
        planned, locks, {name: manifest.digest for name, manifest in found.items() if manifest}
    )


def make_release(project: Project, choice: Choice, options: ReleaseOptions) -> ReleaseResult:
    """Builds, pushes and checks the images one by one, then tags. The first that fails a check ends it."""
    options = _with_revision(project.spec.stack.name, options)
    registry, publishing = Registry(), options.publishing
    planned = _families(project, choice, options)
    locks = _locks(project, [target for family in planned for target in family.targets], options.lock)
    if publishing.scanner:
        _audit_locks(project, locks, publishing.scanner)
    for kind in (MEDIA_TYPE, sbom.MEDIA_TYPE, provenance.MEDIA_TYPE):  # Bad credentials also show now.
        try_kind(registry, publishing.repository, kind)
    if publishing.previous:
        registry.manifest(publishing.previous)
    labels = {LABEL_REVISION: options.revision} if options.revision else {}
    build = replace(options.build, base=choice.base, labels=labels, tools=options.system(host_arch()))

    work: list[tuple[ImagePlan, ReleasePart | None, str | None]] = []
    for family in planned:
        released = _existing_record(registry, family, locks, publishing)
        for target in family.targets:
            machine = options.machines.of(target.arch)
            if options.tag:
                way_out = "pass --no-tag, and run `release --join` on a machine with an engine"
                emulation.require(machine.connection.needed_for("setting a tag", way_out), target.arch)
            own = replace(build, system=options.system(target.arch))
            plan = plan_image(
                project, target, locks[target], machine, own, publishing, one_off=options.lock.one_off
            )
            _require_same_recipe(plan, family, released)
            earlier = reusable_part(plan, registry, released.images if released else ())
            work.append((plan, earlier, family.tags[0].name if family.tags else None))

    result = ReleaseResult([], [], [])
    for plan, earlier, tag in work:
        part, reports = make_part(_with_shared_system(plan, result.parts), earlier, tag)
        result.parts.append(part)
        result.reports.extend(reports)
        if part.errors or (options.tag and part.unchecked):
            return result
    return replace(result, records=publish(project.spec, result.parts, publishing)) if options.tag else result


def _with_revision(stack: str, options: ReleaseOptions) -> ReleaseOptions:
    """Returns the options with the commit of the stack's own --source as the revision."""
    if any(each.locked.editable for each in options.lock.sources):
        raise BadInput(
            "an editable image is for development, and is not released", ways_out=["drop --editable"]
        )
    own = next((each for each in options.lock.sources if each.name == stack), None)
    if own is None:
        return options
    if options.revision and not (own.locked.commit or "").startswith(options.revision):
        raise BadInput(
            f"--revision is {options.revision}, and --source is {own.locked.describe(own.file.sha256)}",
            ways_out=["drop --revision"],
        )
    return replace(options, revision=own.locked.commit)


def _families(project: Project, choice: Choice, options: ReleaseOptions) -> list[Family]:
    spec, revision = project.spec, options.revision
    if revision is not None and not re.fullmatch(f"[0-9a-f]{{{REVISION_DIGITS},64}}", revision):
        raise BadInput(f"--revision {revision!r} is not a commit hash of {REVISION_DIGITS} digits or more")
    if revision and not (options.lock.wheels or options.lock.sources):
        raise BadInput("--revision names the commit that a wheel was built from", ways_out=["pass --wheel"])

    def select(each: Choice) -> Target:
        arch = select_target(spec, replace(each, base=None, python=None)).arch
        connection, system = options.machines.of(arch).connection, options.system(arch)
        return target_on_base(spec, BasesLock.of(project), each, lambda _: connection, system)[0]

    planned = []
    for name, targets in families(release_choices(spec, choice, select)).items():
        one_off = options.lock.one_off
        tags = options.publishing.tags(spec, targets[0], revision, one_off) if options.tag else []
        planned.append(Family(name, targets, tags))
    require_distinct((family.name, tag) for family in planned for tag in family.tags)
    return planned


def _locks(project: Project, targets: list[Target], options: LockOptions) -> dict[Target, Lock]:
    locked = ensure_locks(project, targets, options)
    for each in locked:
        if each.changed and not options.one_off:
            log.warning("%s was missing or stale, and is locked afresh; commit it", each.path)
    for paragraph in dict.fromkeys(text for each in locked for text in advice(project.spec, each.lock)):
        log.info("%s", paragraph)
    for line in disagreements([each.lock for each in locked]):
        log.warning("%s", line)
    return {target: each.lock for target, each in zip(targets, locked, strict=True)}


def _audit_locks(project: Project, locks: Mapping[Target, Lock], scanner: Scanner) -> None:
    """Refuses a vulnerable wheel before any build. Each image is audited whole after its checks."""
    for target, lock in locks.items():
        findings = audit(project.spec, target, lock_contents(lock), scanner).findings
        if errors := [each.message for each in findings if each.severity == "error"]:
            ways_out = ["run `gpubake audit --fix` for that target", "waive them"]
            raise Refused(f"{target.name} has known vulnerabilities", details=errors, ways_out=ways_out)


def _existing_record(
    registry: Registry, family: Family, locks: Mapping[Target, Lock], publishing: PublishOptions
) -> ReleaseRecord | None:
    """Returns the record that a fixed tag names now. Refuses if its architectures or locks are not these."""
    record = None
    for tag in (publishing.repository.tagged(each.name) for each in family.tags if each.fixed):
        if (index := registry.find(tag)) is None:
            continue
        pinned = tag.at(index.digest)
        record = record or read_record(registry, pinned)
        if publishing.force:
            continue
        theirs, ours = registry.architectures(pinned), [target.arch for target in family.targets]
        if theirs != ours:
            raise tag_taken(
                tag, index.digest, f"it has {' and '.join(theirs)}; this release has {' and '.join(ours)}"
            )
        for target in filter(locks.__contains__, family.targets):
            if registry.image(pinned, target.arch).labels.get(LABEL_LOCK_CHECKSUM) != locks[target].checksum:
                raise tag_taken(tag, index.digest, f"its {target.arch} image was built from another lock")
    return record


def _require_same_recipe(plan: ImagePlan, family: Family, released: ReleaseRecord | None) -> None:
    if (
        released
        and not plan.publishing.force
        and plan.recipe not in (part.recipe for part in released.images)
    ):
        why = f"its {plan.target.arch} image has another system, Dockerfile, compression, --via or revision"
        raise tag_taken(plan.publishing.repository.tagged(family.tags[0].name), released.digest, why)


def _with_shared_system(plan: ImagePlan, done: Sequence[ReleasePart]) -> ImagePlan:
    """Returns `plan` set to reuse a system image that was refreshed for an earlier image of this release."""
    for part in done:
        if plan.options.fresh_system and part.system.key == plan.system_key:
            system = str(plan.publishing.repository.at(part.system.digest))
            return replace(plan, options=replace(plan.options, system=system))
    return plan
