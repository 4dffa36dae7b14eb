"""One image of a release: built, pushed by digest, and checked by that digest."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from builder import __version__
from builder.build.bases import base_for
from builder.build.image import context_checksum
from builder.build.options import BuildOptions, BuildResult
from builder.build.outputs import push
from builder.build.pipeline import build_lock
from builder.build.system import SystemImages, open_system, system_key
from builder.cache import key_of
from builder.checks.check import check
from builder.checks.options import CheckOptions
from builder.checks.report import Report
from builder.engine.engine import Engine
from builder.engine.process import run
from builder.errors import BadInput, CannotRun
from builder.files import write_atomic
from builder.host.bases_lock import BasesLock
from builder.images import transfer
from builder.images.stored import StoredImage, as_layout
from builder.inventory.opening import open_subject
from builder.registry.client import Registry
from builder.registry.reference import Reference
from builder.release.audit import AUDIT, audit
from builder.release.contents import image_contents
from builder.release.osv import Scanner
from builder.release.publish import PublishOptions
from builder.release.record import ReleasePart, SystemRecord, part_path, read_parts
from builder.release.released import contents_of
from builder.release.targets import BuildMachine
from builder.spec.embedded import LABEL_REVISION
from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.target import Target

log = logging.getLogger(__name__)


_CACHE_TAG = "cache"
_CACHE_EXPORT = ",mode=max,image-manifest=true,oci-mediatypes=true"


@dataclass(frozen=True, kw_only=True)
class ImagePlan:
    """Everything that is settled about one image before it is built."""

    project: Project
    target: Target
    lock: Lock
    machine: BuildMachine
    options: BuildOptions
    publishing: PublishOptions
    one_off: bool
    system_key: str
    recipe: str
    """A checksum of every input of the image, except the day on which apt ran and BuildKit's version."""


def plan_image(
    project: Project,
    target: Target,
    lock: Lock,
    machine: BuildMachine,
    options: BuildOptions,
    publishing: PublishOptions,
    *,
    one_off: bool,
) -> ImagePlan:
    """Returns the image's plan. It finds the system image or pins the base, so that this fails early."""
    if options.system:
        system = open_system(options.system, target.arch)
        publishing.require_mirrorable(system.base)
        key = system.key
    else:
        bases = BasesLock.of(project)
        base = base_for(machine.connection, project.spec, bases, lock.target, options.base)
        pinned = SystemImages(machine.connection, target.arch, options, bases, project.build).pin(base)
        if publishing.mirror_base and pinned.origin != "registry":
            raise BadInput(f"--mirror-base copies from a registry, and only this engine has {pinned.name}")
        key = system_key(project.spec.image_for(target), base, pinned.digest, target.arch)
    return ImagePlan(
        project=project,
        target=target,
        lock=lock,
        machine=machine,
        options=replace(
            options,
            repository=publishing.repository.name,
            load=False,
            builder=machine.builder,
            cache_from=tuple(_cache_option(each, target, "") for each in options.cache_from),
            cache_to=tuple(_cache_option(each, target, _CACHE_EXPORT) for each in options.cache_to),
        ),
        publishing=publishing,
        one_off=one_off,
        system_key=key,
        recipe=key_of(
            context_checksum(project.spec, lock), key, dict(options.labels), options.compression, options.via
        ),
    )


def _cache_option(text: str, target: Target, attributes: str) -> str:
    """Returns buildx's cache option for this target. `text` is a repository or a cache in buildx's syntax."""
    if "=" in text:
        return text.replace("{target}", target.name)
    cache = Reference.parse(text)
    return f"type=registry,ref={cache.tagged(f'{cache.tag or _CACHE_TAG}-{target.name}')}{attributes}"


def reusable_part(plan: ImagePlan, registry: Registry, released: Iterable[ReleasePart]) -> ReleasePart | None:
    """Returns the part of the same image, if a release or an interrupted run left it in the registry."""
    if plan.options.no_cache or plan.options.fresh_system:
        return None
    path, repository = part_path(plan.publishing.output, plan.target), plan.publishing.repository
    for part in (*released, *(read_parts([path]) if path.exists() else ())):
        digests = (part.digest, part.system.digest)
        if part.recipe == plan.recipe and all(registry.find(repository.at(each)) for each in digests):
            return part.model_copy(update={"repository": repository.name})
    return None


def make_part(
    plan: ImagePlan, earlier: ReleasePart | None, tag: str | None
) -> tuple[ReleasePart, list[Report]]:
    """Builds and pushes the image unless `earlier` is given, checks it, and returns its part and reports.

    The part is saved after the push and again after the checks, so that a rerun does not build again.
    """
    path = part_path(plan.publishing.output, plan.target)
    if earlier:
        log.info("%s is in the registry already", plan.target.name)
    part = (earlier or _unchecked_part(plan, _build(plan))).model_copy(update={"checks": {}, "findings": ()})
    write_atomic(path, part.text)
    part, report = check_part(plan.project.spec, part, plan.machine.engine_for(plan.target.arch), tag)
    reports = [report]
    if plan.publishing.scanner:
        part, report = audit_part(plan.project.spec, part, plan.publishing.scanner)
        reports.append(report)
    write_atomic(path, part.text)
    return part, reports


def check_part(
    spec: Spec, part: ReleasePart, engine: Engine | None, tag: str | None
) -> tuple[ReleasePart, Report]:
    """Runs every check on the registry's image or, with no engine, the static ones.

    Only the blobs that the cache lacks are downloaded. `tag` is the one that the image is to get.
    """
    reference = Reference.parse(part.reference)
    log.info("Checking %s", reference)
    image = StoredImage.of(transfer.from_registry(reference))
    name = str(reference.tagged(tag)) if tag else None
    options = CheckOptions(target=part.target, tag=name, depth="full" if engine else "static")
    with as_layout(image) as layout:
        report = check(spec, str(layout), options, engine=engine)
        with open_subject(str(layout)) as subject:
            contents = image_contents(subject)
    # No entry of [[checks.skips]] excuses a check that was never tried.
    findings = report.findings if engine else tuple(replace(f, expected=False) for f in report.findings)
    report = replace(report, subject=part.reference, digest=part.digest, findings=findings)
    return part.with_report(report).model_copy(update={"contents": contents}), report


def audit_part(spec: Spec, part: ReleasePart, scanner: Scanner) -> tuple[ReleasePart, Report]:
    findings = audit(spec, part.target, contents_of(part), scanner).findings
    report = Report(
        subject=part.reference,
        digest=part.digest,
        target=str(part.target),
        inferred=False,
        checks=(AUDIT,),
        findings=findings,
    )
    return part.with_report(report), report


def _project_commit(root: Path) -> str | None:
    with suppress(CannotRun):  # The project need not be a checkout.
        commit = run(["git", "-C", root, "rev-parse", "--verify", "HEAD"], doing="ask git").strip()
        changed = run(["git", "-C", root, "status", "--porcelain", "--", ".", ":!build"], doing="ask git")
        return commit + "+changes" * bool(changed)
    return None


def _build(plan: ImagePlan) -> BuildResult:
    built = build_lock(plan.project, plan.lock, plan.machine.connection, plan.options)
    push(built, plan.publishing.repository)
    return built


def _unchecked_part(plan: ImagePlan, built: BuildResult) -> ReleasePart:
    system = built.system
    return ReleasePart(
        repository=plan.publishing.repository.name,
        target=plan.target,
        digest=built.digest,
        recipe=plan.recipe,
        lock=plan.lock.checksum,
        base=built.base,
        system=SystemRecord(
            digest=system.digest,
            key=plan.system_key,
            distribution=system.distribution,
            version=system.version,
            packages=system.packages,
        ),
        via=plan.options.via,
        buildkit=built.buildkit,
        gpubake=__version__,
        compression=plan.options.compression,
        revision=plan.options.labels.get(LABEL_REVISION),
        one_off=plan.one_off,
        checks={},
        findings=(),
        project_commit=_project_commit(plan.project.root),
    )
