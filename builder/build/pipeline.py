"""`make image`: target, lock, Dockerfile, image, report, and last the name, if the checks pass."""

import json
import logging
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from builder import __version__
from builder.build.bases import target_on_base
from builder.build.image import build_image
from builder.build.options import BuildOptions, BuildResult, Via
from builder.build.outputs import Output, push
from builder.build.system import retain_system
from builder.checks.check import check
from builder.checks.options import CheckOptions
from builder.checks.report import Report
from builder.dockerfile.folder import render_locks
from builder.engine.engine import Engine
from builder.errors import BadInput
from builder.files import write_atomic
from builder.findings import Finding
from builder.host.bases_lock import BasesLock
from builder.host.connect import Connection
from builder.images.stored import StoredImage, as_layout
from builder.registry.client import Registry
from builder.registry.reference import TAG, Reference
from builder.registry.series import put_tag
from builder.resolve.advice import advice
from builder.resolve.locks import ensure_lock
from builder.resolve.options import LockOptions
from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import Choice

log = logging.getLogger(__name__)

RECORD_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    lock: LockOptions = field(default_factory=LockOptions)
    build: BuildOptions = field(default_factory=lambda: BuildOptions(bootstrap=True))
    """Its base is taken from the target's."""
    tag: str | None = None
    """NAME or NAME:TAG. By default, the stack's name and the target's."""
    output: str | None = None
    """oci:DIR, oci-archive:FILE or squashfs:FILE. With this or `push`, no engine keeps the image."""
    push: str | None = None
    """A repository."""


@dataclass(frozen=True, kw_only=True)
class ImageResult:
    lock: Lock
    built: BuildResult
    report: Report
    reference: str
    """NAME@sha256:... or its ID, if a check failed and so it has no name, or if it has no digest."""
    tag: str | None
    advice: tuple[str, ...]
    dockerfile: Path
    record: Path
    via: Via
    has_digest: bool = True
    """False in a classic image store, where `digest` is the image's ID and names nothing in a registry."""

    @property
    def digest(self) -> str:
        return self.built.digest

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.report.findings

    def to_json(self) -> dict[str, Any]:
        system, report = self.built.system, self.report.to_json()
        return {
            "format": RECORD_FORMAT,
            "gpubake": __version__,
            "reference": self.reference,
            "digest": self.digest,
            "digest_of": "manifest" if self.has_digest else "config",
            "tag": self.tag,
            "target": self.lock.target.model_dump(mode="json"),
            "lock": self.lock.checksum,
            "base": self.built.base,
            "system": {"digest": system.digest, "packages": system.packages},
            "via": self.via,
            "buildkit": self.built.buildkit,
            "advice": list(self.advice),
            **{key: report[key] for key in ("ok", "checks", "left", "findings")},
        }


def make_image(project: Project, choice: Choice, options: ImageOptions | None = None) -> ImageResult:
    options = options or ImageOptions()
    spec, connection = project.spec, Connection()
    output, repository = Output.parse(options.output) if options.output else None, _repository(options.push)
    asked = _asked_name(options.tag, repository)
    if repository:  # Bad credentials show now, and not after the build.
        Registry().put_blob(repository, b"{}", "application/vnd.oci.empty.v1+json")

    bases, system = BasesLock.of(project), options.build.system
    target, base = target_on_base(spec, bases, choice, lambda _: connection, system)

    lock = ensure_lock(project, target, options.lock).lock
    paragraphs = tuple(advice(spec, lock))
    for paragraph in paragraphs:
        log.info("%s", paragraph)

    folder = render_locks(project, [lock], base, one_off=options.lock.one_off, offline=options.lock.offline)

    build = replace(
        options.build, base=base.reference, load=not (output or repository), repository=options.push
    )
    built = build_lock(project, lock, connection, build)

    # A lock with more in it than constraints/ says must not pass for the plain one.
    name = target.name + (f"-{lock.checksum.partition(':')[2][:8]}" if options.lock.one_off else "")
    tag = (asked or repository or Reference.parse(spec.stack.name)).tagged((asked and asked.tag) or name)
    log.info("Checking %s", built.digest)
    checks = CheckOptions(target=target, depth="gate", tag=str(tag))
    if build.load:
        engine = connection.engine
        report = check(spec, built.digest, checks, engine=engine)
        has_digest, named = engine.containerd_store, report.ok
        if named:
            engine.tag(built.digest, str(tag))
        elif (engine.image(str(tag)) or {}).get("Id") == built.digest:
            # It passed under earlier rules. An image goes with its last tag, so it is brought back nameless.
            engine.remove_image(str(tag))
            build_lock(project, lock, connection, replace(build, no_cache=False, fresh_system=False))
        reference = str(tag.at(built.digest)) if named and has_digest else built.digest
    else:
        report, has_digest = _check_stored(spec, built.stored, checks), True
        named = report.ok and _ran_whole(report)
        reference = _deliver(built, output, repository, tag if named else None) if report.ok else built.digest

    result = ImageResult(
        lock=lock,
        built=built,
        report=report,
        reference=reference,
        tag=str(tag) if named else None,
        has_digest=has_digest,
        via=build.via,
        advice=paragraphs,
        dockerfile=folder / "Dockerfile",
        record=project.build / "records" / f"{spec.prefix}{name}.json",
    )
    write_atomic(result.record, json.dumps(result.to_json(), indent=2) + "\n")
    return result


def build_lock(
    project: Project, lock: Lock, engine: Engine | Connection, options: BuildOptions | None = None
) -> BuildResult:
    """Builds a lock with the project's pinned bases, and writes BuildKit's logs to its build/logs."""
    bases, logs = BasesLock.of(project), project.build / "logs"
    connection = Connection(engine) if isinstance(engine, Engine) else engine
    return build_image(project.spec, lock, connection, options or BuildOptions(), bases=bases, logs=logs)


def _check_stored(spec: Spec, image: StoredImage, checks: CheckOptions) -> Report:
    """Checks an image that no engine has. The live checks are skipped unless an engine is there to run it."""
    with as_layout(image) as layout:
        return replace(check(spec, str(layout), checks), subject=image.digest)


def _ran_whole(report: Report) -> bool:
    """Returns whether every check of the gate ran, but for those that the constraints say cannot."""
    return all(each.expected for each in report.findings if each.severity == "skipped")


def _deliver(
    built: BuildResult, output: Output | None, repository: Reference | None, tag: Reference | None
) -> str:
    """Writes or pushes an image that has no error, and returns what names it there."""
    if output:
        output.write(built.stored, str(tag or ""))
    if not repository:
        return f"{output}@{built.digest}"
    push(built, repository)
    if tag:
        retain_system(repository, built.stored.arch, built.system.key, built.system.digest)
        put_tag(Registry(), tag, built.stored.manifest)
    return str(repository.at(built.digest))


def _repository(text: str | None) -> Reference | None:
    repository = Reference.parse(text) if text else None
    if repository and (repository.tag or repository.digest):
        raise BadInput(f"--push {text} names an image", ways_out=[f"pass {repository.name}, and use --tag"])
    return repository


def _asked_name(text: str | None, repository: Reference | None) -> Reference | None:
    """With --push, --tag is a tag of that repository, with or without the repository's name."""
    if text and repository and re.fullmatch(TAG, text):
        return repository.tagged(text)
    reference = Reference.parse(text) if text else None
    if reference and reference.digest:
        raise BadInput(f"--tag {text} has a digest, which only the build can give")
    if reference and repository and reference.full_name != repository.full_name:
        raise BadInput(f"--tag {text} is not in the repository {repository.name}, which --push names")
    return reference
