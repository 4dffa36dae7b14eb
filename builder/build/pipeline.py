"""`make image`: target, lock, Dockerfile, image, report, and last the name, if the checks pass."""

import json
import logging
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from builder import __version__
from builder.build.bases import target_on_base
from builder.build.image import build_image
from builder.build.options import BuildOptions, BuildResult
from builder.checks.check import check
from builder.checks.options import CheckOptions
from builder.checks.report import Report
from builder.dockerfile.folder import render_locks
from builder.engine.engine import Engine
from builder.errors import BadInput
from builder.files import write_atomic
from builder.findings import Finding
from builder.host.bases_lock import BasesLock
from builder.host.connect import connect
from builder.registry.reference import Reference
from builder.resolve.advice import advice
from builder.resolve.locks import ensure_lock
from builder.resolve.options import LockOptions
from builder.spec.lock import Lock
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
            "buildkit": self.built.buildkit,
            "advice": list(self.advice),
            **{key: report[key] for key in ("ok", "checks", "left", "findings")},
        }


def make_image(project: Project, choice: Choice, options: ImageOptions | None = None) -> ImageResult:
    options = options or ImageOptions()
    spec, asked, connected = project.spec, _asked_name(options.tag), cache(connect)

    target, base = target_on_base(spec, BasesLock.of(project), choice, lambda _: connected())

    lock = ensure_lock(project, target, options.lock).lock
    paragraphs = tuple(advice(spec, lock))
    for paragraph in paragraphs:
        log.info("%s", paragraph)

    folder = render_locks(project, [lock], base, one_off=options.lock.one_off, offline=options.lock.offline)

    engine, build = connected(), replace(options.build, base=base.reference)
    built = build_lock(project, lock, engine, build)

    # A lock with more in it than constraints/ says must not pass for the plain one.
    name = target.name + (f"-{lock.checksum.partition(':')[2][:8]}" if options.lock.one_off else "")
    tag = (asked or Reference.parse(spec.stack.name)).tagged((asked and asked.tag) or name)
    log.info("Checking %s", built.digest)
    report = check(spec, built.digest, CheckOptions(target=target, depth="gate", tag=str(tag)), engine=engine)

    if report.ok:
        engine.tag(built.digest, str(tag))
    elif (engine.image(str(tag)) or {}).get("Id") == built.digest:
        # It passed under earlier rules. An image goes with its last tag, so it is brought back nameless.
        engine.remove_image(str(tag))
        build_lock(project, lock, engine, replace(build, no_cache=False, fresh_system=False))

    result = ImageResult(
        lock=lock,
        built=built,
        report=report,
        reference=str(tag.at(built.digest)) if report.ok and engine.containerd_store else built.digest,
        tag=str(tag) if report.ok else None,
        has_digest=engine.containerd_store,
        advice=paragraphs,
        dockerfile=folder / "Dockerfile",
        record=project.build / "records" / f"{name}.json",
    )
    write_atomic(result.record, json.dumps(result.to_json(), indent=2) + "\n")
    return result


def build_lock(
    project: Project, lock: Lock, engine: Engine, options: BuildOptions | None = None
) -> BuildResult:
    """Builds a lock with the project's pinned bases, and writes BuildKit's logs to its build/logs."""
    bases, logs = BasesLock.of(project), project.build / "logs"
    return build_image(project.spec, lock, engine, options or BuildOptions(), bases=bases, logs=logs)


def _asked_name(text: str | None) -> Reference | None:
    reference = Reference.parse(text) if text else None
    if reference and reference.digest:
        raise BadInput(f"--tag {text} has a digest, which only the build can give")
    return reference
