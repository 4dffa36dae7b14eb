"""`gpubake release`: build every image, push it by digest and check it there, and only then tag."""

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from builder import __version__
from builder.build.bases import base_for, target_on_base
from builder.build.image import context_checksum
from builder.build.options import BuildOptions
from builder.build.outputs import push
from builder.build.pipeline import build_lock
from builder.build.system import SystemImages, open_system, system_key
from builder.cache import key_of
from builder.engine.engine import Engine
from builder.engine.process import run
from builder.errors import BadInput, CannotRun, Refused, Stale
from builder.files import write_atomic
from builder.host import emulation
from builder.host.bases_lock import BasesLock
from builder.registry.reference import Reference
from builder.release import provenance, sbom
from builder.release.audit import audit
from builder.release.contents import lock_contents
from builder.release.publish import Release
from builder.release.record import MEDIA_TYPE, ReleasePart, ReleaseRecord, SystemRecord, part_path, read_parts
from builder.release.released import read_record, try_kind
from builder.release.tags import REVISION_DIGITS, index_order, release_targets, tag_taken
from builder.resolve.advice import advice
from builder.resolve.locks import check_locks, disagreements, ensure_locks
from builder.resolve.options import LockOptions
from builder.spec.embedded import LABEL_LOCK_CHECKSUM, LABEL_REVISION
from builder.spec.lock import Lock
from builder.spec.select import Choice, select_target
from builder.spec.target import Target, host_arch

log = logging.getLogger(__name__)

_CACHE_EXPORT = ",mode=max,image-manifest=true,oci-mediatypes=true"


class _Job(NamedTuple):
    """What is settled about one image before any is built."""

    target: Target
    lock: Lock
    options: BuildOptions
    system_key: str
    recipe: str
    """A checksum of every input of the image, except the day on which apt ran and BuildKit's version."""


class ReleaseBuild:
    def __init__(
        self, release: Release, choice: Choice, locking: LockOptions, revision: str | None, *, tag: bool
    ) -> None:
        """A `revision`, the commit that the supplied wheel was built from, makes the release a nightly.

        Without `tag`, this is one CI job of several, which leaves its parts for `release --join`.
        """
        self._release, self._project, self._spec = release, release.project, release.project.spec
        self._base, self._locking = choice.base, locking
        self._revision = _revision(self._spec.stack.name, locking, revision)
        self._targets = sorted(release_targets(self._spec, choice, self._select), key=index_order)
        self._tags = release.tags(self._targets, self._revision, locking.one_off) if tag else {}
        self._families: dict[str, list[Target]] = {}
        for target in self._targets:
            self._families.setdefault(target.family, []).append(target)

    def _select(self, choice: Choice) -> Target:
        machine = self._release.machines[
            select_target(self._spec, replace(choice, base=None, python=None)).arch
        ]
        bases = BasesLock.of(self._project)
        return target_on_base(self._spec, bases, choice, lambda _: machine.connection, machine.system)[0]

    def plan(self) -> list[dict[str, Any]]:
        """Returns what `make` would do, changing nothing. Raises if the locks show it would be refused."""
        release, locks = self._release, {}
        for target in self._targets:
            with suppress(Stale):
                locks[target] = check_locks(self._project, [target], self._locking)[0].lock

        def image(target: Target) -> dict[str, str | None]:
            machine, lock = release.machines[target.arch], locks[target].checksum if target in locks else None
            named = {"target": target.name, "platform": target.platform}
            return {**named, "lock": lock, "context": machine.context, "builder": machine.builder}

        planned = []
        for family, targets in self._families.items():
            self._existing_record(family, locks)
            tags = []
            for name, fixed in self._tags.get(family, ()):
                now = release.registry.find(release.repository.tagged(name))
                tags.append({"tag": name, "fixed": fixed, "digest": now and now.digest})
            planned.append({"family": family, "tags": tags, "images": list(map(image, targets))})
        return planned

    def make(self, options: BuildOptions) -> None:
        """Builds, pushes and checks the images one by one, then tags. A failed check ends it."""
        release, locks = self._release, self._locks()
        for kind in (MEDIA_TYPE, sbom.MEDIA_TYPE, provenance.MEDIA_TYPE):  # Bad credentials also show now.
            try_kind(release.registry, release.repository, kind)
        if release.previous:
            release.registry.manifest(release.previous)
        work = []
        for family, targets in self._families.items():
            released = self._existing_record(family, locks)
            for target in targets:
                job = self._job(target, locks[target], options)
                work.append((job, self._reusable_part(job, released)))
        for job, earlier in work:
            part = self._make_part(job, earlier)
            if part.errors or (self._tags and part.unchecked):
                return
        if self._tags:
            release.publish()

    def _locks(self) -> dict[Target, Lock]:
        """With --audit, refuses a vulnerable wheel before any build. Each image is audited whole later."""
        locked = ensure_locks(self._project, self._targets, self._locking)
        locks = {target: each.lock for target, each in zip(self._targets, locked, strict=True)}
        for each in locked:
            if each.changed and not self._locking.one_off:
                log.warning("%s was missing or stale, and is locked afresh; commit it", each.path)
        for paragraph in dict.fromkeys(text for lock in locks.values() for text in advice(self._spec, lock)):
            log.info("%s", paragraph)
        for line in disagreements(list(locks.values())):
            log.warning("%s", line)
        if scanner := self._release.scanner:
            for target, lock in locks.items():
                findings = audit(self._spec, target, lock_contents(lock), scanner).findings
                if errors := [each.message for each in findings if each.severity == "error"]:
                    ways_out = ["run `gpubake audit --fix` for that target", "waive them"]
                    raise Refused(
                        f"{target.name} has known vulnerabilities", details=errors, ways_out=ways_out
                    )
        return locks

    def _existing_record(self, family: str, locks: Mapping[Target, Lock]) -> ReleaseRecord | None:
        """Returns the record that a fixed tag names now. Refuses if its architectures or locks differ."""
        registry, repository, record = self._release.registry, self._release.repository, None
        for tag in (repository.tagged(name) for name, fixed in self._tags.get(family, ()) if fixed):
            if (index := registry.find(tag)) is None:
                continue
            pinned = tag.at(index.digest)
            record = record or read_record(registry, pinned)
            if self._release.force:
                continue
            theirs, ours = registry.architectures(pinned), [target.arch for target in self._families[family]]
            if theirs != ours:
                why = f"it has {' and '.join(theirs)}; this release has {' and '.join(ours)}"
                raise tag_taken(tag, index.digest, why)
            for target in (each for each in self._families[family] if each in locks):
                if (
                    registry.image(pinned, target.arch).labels.get(LABEL_LOCK_CHECKSUM)
                    != locks[target].checksum
                ):
                    raise tag_taken(tag, index.digest, f"its {target.arch} image was built from another lock")
        return record

    def _job(self, target: Target, lock: Lock, options: BuildOptions) -> _Job:
        """Finds the engine, and the system image or the base, so that their lack shows early."""
        release, machine = self._release, self._release.machines[target.arch]
        if self._tags:
            way_out = "pass --no-tag, and run `release --join` on a machine with an engine"
            emulation.require(machine.connection.needed_for("setting a tag", way_out), target.arch)
        if machine.system:
            system = open_system(machine.system, target.arch)
            release.require_mirrorable(system.base)
            key = system.key
        else:
            bases = BasesLock.of(self._project)
            base = base_for(machine.connection, self._spec, bases, lock.target, self._base)
            pinned = SystemImages(machine.connection, target.arch, options, bases, self._project.build).pin(
                base
            )
            if release.mirror_base and pinned.origin != "registry":
                raise BadInput(
                    f"--mirror-base copies from a registry, and only this engine has {pinned.name}"
                )
            key = system_key(self._spec.image_for(target), base, pinned.digest, target.arch)
        options = replace(
            options,
            base=self._base,
            labels={LABEL_REVISION: self._revision} if self._revision else {},
            system=machine.system,
            tools=release.machines[host_arch()].system,
            repository=release.repository.name,
            load=False,
            builder=machine.builder,
            cache_from=_cache_options(options.cache_from, target, ""),
            cache_to=_cache_options(options.cache_to, target, _CACHE_EXPORT),
        )
        checksum = context_checksum(self._spec, lock)
        recipe = key_of(checksum, key, dict(options.labels), options.compression, options.via)
        return _Job(target, lock, options, key, recipe)

    def _reusable_part(self, job: _Job, released: ReleaseRecord | None) -> ReleasePart | None:
        """Returns the part of the same image, if a release or an interrupted run left it in the registry."""
        release, repository = self._release, self._release.repository
        if released and not release.force and job.recipe not in (part.recipe for part in released.images):
            why = (
                f"its {job.target.arch} image has another system, Dockerfile, compression, --via or revision"
            )
            raise tag_taken(repository.tagged(self._tags[job.target.family][0].name), released.digest, why)
        if job.options.no_cache or job.options.fresh_system:
            return None
        path = part_path(release.output, job.target)
        for part in (*(released.images if released else ()), *(read_parts([path]) if path.exists() else ())):
            digests = (part.digest, part.system.digest)
            if part.recipe == job.recipe and all(release.registry.find(repository.at(d)) for d in digests):
                return part.model_copy(update={"repository": repository.name, "checks": {}, "findings": ()})
        return None

    def _make_part(self, job: _Job, earlier: ReleasePart | None) -> ReleasePart:
        """Saves the part after the push and again after the checks, so that a rerun builds nothing."""
        release, target = self._release, job.target
        if earlier:
            log.info("%s is in the registry already", target.name)
        release.parts[target] = earlier or self._build(job)
        write_atomic(path := part_path(release.output, target), release.parts[target].text)
        tag = self._tags[target.family][0].name if self._tags else None
        release.check(target, self._engine_for(target), tag)
        release.audit(target)
        write_atomic(path, release.parts[target].text)
        return release.parts[target]

    def _engine_for(self, target: Target) -> Engine | None:
        """Returns the engine, if there is one already and it can be made to run the target's images."""
        engine, arch = self._release.machines[target.arch].connection.running, target.arch
        if engine and not emulation.can_run(engine, arch) and emulation.why_unavailable(engine, arch):
            return None
        return engine

    def _build(self, job: _Job) -> ReleasePart:
        release, options = self._release, job.options
        # A system image is refreshed once, and the release's later images share it.
        shared = [part.system.digest for part in release.parts.values() if part.system.key == job.system_key]
        if options.fresh_system and shared:
            options = replace(options, system=str(release.repository.at(shared[0])))
        built = build_lock(self._project, job.lock, release.machines[job.target.arch].connection, options)
        push(built, release.repository)
        return ReleasePart(
            repository=release.repository.name,
            target=job.target,
            digest=built.digest,
            recipe=job.recipe,
            lock=job.lock.checksum,
            base=built.base,
            system=SystemRecord(
                digest=built.system.digest,
                key=job.system_key,
                distribution=built.system.distribution,
                version=built.system.version,
                packages=built.system.packages,
            ),
            via=options.via,
            buildkit=built.buildkit,
            gpubake=__version__,
            compression=options.compression,
            revision=self._revision,
            one_off=self._locking.one_off,
            checks={},
            findings=(),
            project_commit=_project_commit(self._project.root),
        )


def _revision(stack: str, locking: LockOptions, given: str | None) -> str | None:
    """Returns the commit of the stack's own --source, or else that of --revision."""
    if any(each.locked.editable for each in locking.sources):
        raise BadInput(
            "an editable image is for development, and is not released", ways_out=["drop --editable"]
        )
    if own := next((each for each in locking.sources if each.name == stack), None):
        if given and not (own.locked.commit or "").startswith(given):
            message = f"--revision is {given}, and --source is {own.locked.describe(own.file.sha256)}"
            raise BadInput(message, ways_out=["drop --revision"])
        return own.locked.commit
    if given is not None and not re.fullmatch(f"[0-9a-f]{{{REVISION_DIGITS},64}}", given):
        raise BadInput(f"--revision {given!r} is not a commit hash of {REVISION_DIGITS} digits or more")
    if given and not (locking.wheels or locking.sources):
        raise BadInput("--revision names the commit that a wheel was built from", ways_out=["pass --wheel"])
    return given


def _cache_options(caches: Iterable[str], target: Target, attributes: str) -> tuple[str, ...]:
    """Returns buildx's cache options for this target. Each cache is a repository, or in buildx's syntax."""

    def option(text: str) -> str:
        if "=" in text:
            return text.replace("{target}", target.name)
        cache = Reference.parse(text)
        tag = f"{cache.tag or 'cache'}-{target.name}"
        return f"type=registry,ref={cache.tagged(tag)}{attributes}"

    return tuple(map(option, caches))


def _project_commit(root: Path) -> str | None:
    with suppress(CannotRun):  # The project need not be a checkout.
        commit = run(["git", "-C", root, "rev-parse", "--verify", "HEAD"], doing="ask git").strip()
        changed = run(["git", "-C", root, "status", "--porcelain", "--", ".", ":!build"], doing="ask git")
        return commit + "+changes" * bool(changed)
    return None
