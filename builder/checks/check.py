"""Checking one image or folder: the static checks, the live checks, the recipes, and then the waivers."""

import contextlib
import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from builder.cache import Cache, key_of
from builder.checks.options import CheckOptions, model_files
from builder.checks.report import Report, worst_first
from builder.checks.static.scan import Scan
from builder.checks.static.suite import merge, run_static
from builder.checks.target import CheckedTarget, infer_target, parse_driver
from builder.checks.waivers import expect, waive
from builder.errors import BadInput, CannotRun
from builder.files import code_checksum
from builder.findings import Finding, has_errors
from builder.inventory.opening import open_subject
from builder.inventory.subject import ImageOrFolder
from builder.spec.checks import CHECKS
from builder.spec.embedded import LABEL_LOCK, LABEL_STACK
from builder.spec.fields import ARCHES
from builder.spec.load import load_spec, stacks_in
from builder.spec.model import Spec
from builder.spec.select import named_gpu
from builder.spec.target import parse_arch

if TYPE_CHECKING:
    from builder.checks.live.session import ProbeSession
    from builder.engine.engine import Engine

# The files alone settle `cudart`; a container only confirms it.
_NEED_A_CONTAINER = ("imports", "jit", "caches", "user", "serve")


@dataclass(frozen=True)
class Result:
    checked: CheckedTarget
    findings: tuple[Finding, ...]


RESULTS = Cache("checks", Result)


class ResultCache:
    """Findings by image digest, gpubake's own code, the constraints and the options.

    A folder has no digest and can change at any time, so nothing is cached for a folder.
    """

    def __init__(self, spec: Spec, digest: str | None, *, fresh: bool) -> None:
        self._fresh, self._prefix = fresh, None
        if digest:
            code = code_checksum(
                "binary/*", "checks/**/*", "images/*", "inventory/*", "layers/finish.py", "spec/*"
            )
            self._prefix = key_of(digest, code, repr(spec))

    def get(self, *inputs: object) -> Result | None:
        return RESULTS.get(f"{self._prefix}{inputs!r}") if self._prefix and not self._fresh else None

    def put(self, result: Result, *inputs: object) -> None:
        if self._prefix:
            RESULTS.put(f"{self._prefix}{inputs!r}", result)


def check(
    spec: Spec, name: str, options: CheckOptions | None = None, *, engine: "Engine | None" = None
) -> Report:
    """Returns the report on the image, archive or folder of that name.

    If the image cannot be run, a given `engine` raises CannotRun. Otherwise the live checks are skipped.
    """
    options = options or CheckOptions()
    choice, target, ids = options.choice, options.target, options.check_ids()
    weights = model_files(options.model) if options.model else None
    driver = parse_driver(options.driver) if options.driver else None
    gpu = spec.gpus.get(named_gpu(spec, choice) or "")
    arch = parse_arch(choice.arch) if choice.arch else target.arch if target else None
    with open_subject(name, arch=arch, prefer=gpu.arch[0] if gpu else None, engine=engine) as subject:
        if subject.image and subject.image.arch not in (None, *ARCHES):
            raise BadInput(f"{name} is an image for {subject.image.arch}, not for amd64 or arm64")
        spec = _spec_of(subject, spec, options)
        cache = ResultCache(spec, subject.digest, fresh=options.fresh)
        tags = (options.tag,) if options.tag else subject.tags
        key = ("static", choice, target, driver, tags, ids)
        static = cached = cache.get(*key)
        if static is None:
            _require_contents(subject)
            checked = infer_target(subject, spec, choice, target, driver)
            found = run_static(Scan(subject, spec, checked.target, driver, tags), ids)
            cache.put(static := Result(checked, tuple(found)), *key)
        containers = _LiveRun(spec, subject, options, static, cache, weights, engine)
        with containers.cleanup:
            live, of_recipes = containers.live_checks(), containers.recipes()
    checked, today = static.checked, datetime.date.today()
    findings = [*merge(list(static.findings), live.findings), *of_recipes]
    findings = [waive(each, spec.checks.waivers, checked.target, today) for each in findings]
    findings = [expect(each, spec.checks.skips, checked.target) for each in findings]
    return Report(
        subject=name,
        digest=subject.digest,
        target=checked.description,
        inferred=checked.inferred,
        checks=ids,
        findings=tuple(worst_first(sorted(findings, key=lambda each: CHECKS.index(each.check)))),
        left=live.deferred,
        cached=cached is not None and not live.ran and not options.recipes,
    )


def _spec_of(subject: ImageOrFolder, spec: Spec, options: CheckOptions) -> Spec:
    """Returns the constraints of the stack that the image's labels name, or else `spec`."""
    stack = subject.labels.get(LABEL_STACK) if LABEL_LOCK in subject.labels else None
    if options.target or stack == spec.stack.name or stack not in stacks_in(spec.folder):
        return spec
    if options.recipes:  # They have been read already, for the other stack's commands.
        raise BadInput(f"{subject.name} is an image of {stack}", ways_out=[f"pass --stack {stack}"])
    return load_spec(spec.folder, stack)


def _require_contents(subject: ImageOrFolder) -> None:
    if not (subject.whole_system or subject.distributions or subject.tree.binaries):
        raise BadInput(
            f"{subject.name} holds no Python package and no ELF file",
            ways_out=["name a root file system, a venv or a site-packages folder"],
        )


@dataclass(frozen=True)
class _LiveResult:
    findings: tuple[Finding, ...] = ()
    deferred: tuple[str, ...] = ()
    """The checks that are left for a full run."""
    ran: bool = False
    """Whether containers were started."""


@dataclass(frozen=True)
class _LiveRun:
    """The part of a check that needs containers. Its slow imports wait until they are needed."""

    spec: Spec
    subject: ImageOrFolder
    options: CheckOptions
    static: Result
    cache: ResultCache
    weights: Mapping[str, Path] | None
    given_engine: "Engine | None"
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def live_checks(self) -> _LiveResult:
        options, target, ids = self.options, self.static.checked.target, self.options.check_ids()
        if not options.gpus and not {"cudart", *_NEED_A_CONTAINER}.intersection(ids):
            return _LiveResult()
        if self._why_no_container:
            return self._skipped(self._why_no_container)
        cacheable = not options.gpus and not options.model  # Neither is part of the key.
        if cacheable and (cached := self.cache.get("full", target, ids)):
            return _LiveResult(cached.findings)
        from builder.checks.live.suite import DEEP, run_live

        try:
            depth = "quick" if options.depth == "gate" and self._engine.arch != target.arch else options.depth
            deferred = tuple(name for name in DEEP if name in ids and depth == "quick")
            if cacheable and depth != "full" and (cached := self.cache.get(depth, target, ids)):
                return _LiveResult(cached.findings, deferred)
            session = replace(self._session(), deep=depth != "quick", slow=depth == "full")
        except CannotRun as error:
            if self.given_engine:
                raise
            return self._skipped(error.message, ", or ".join(error.ways_out))
        gpus = "all" if options.gpus else None
        found = run_live(session, only=ids, gpus=gpus, model=self.weights, known=self.static.findings)
        # An error or an unexpected skip may be transient, as on a busy machine.
        lasting = not (has_errors(found) or any(f.severity == "skipped" and not f.expected for f in found))
        skipped = {finding.check for finding in found if finding.severity == "skipped"}
        message = "left for `gpubake check` or `gpubake release`, as it is slow under emulation"
        found += [Finding(check=n, severity="skipped", message=message) for n in deferred if n not in skipped]
        if cacheable and lasting:
            self.cache.put(Result(self.static.checked, tuple(found)), depth, target, ids)
        return _LiveResult(tuple(found), deferred, ran=True)

    def recipes(self) -> list[Finding]:
        if not self.options.recipes:
            return []
        session = None
        if not self._why_no_container:
            with contextlib.suppress(CannotRun):
                session = self._session()
        return self.options.recipes(self.subject, session)

    def _session(self) -> "ProbeSession":
        from builder.checks.live.session import ProbeSession

        facts = (self.static.checked.target, self.subject.inventory, self.subject.driver_symbols())
        return ProbeSession(self._engine, self._reference, self.spec, *facts)

    @property
    def _why_no_container(self) -> str:
        if self.options.depth == "static":
            return "only the files were read"
        return "" if self.subject.kind == "image" else "the subject is not an image"

    def _skipped(self, reason: str, fix: str = "") -> _LiveResult:
        needing = (*_NEED_A_CONTAINER, *["driver"] * self.options.gpus)
        ids = (name for name in self.options.check_ids() if name in needing)
        message = f"no container was run: {reason}"
        return _LiveResult(tuple(Finding(check=n, severity="skipped", message=message, fix=fix) for n in ids))

    @cached_property
    def _engine(self) -> "Engine":
        from builder.host.connect import connect

        return self.given_engine or connect(set_up=False)

    @cached_property
    def _reference(self) -> str:
        """The image's name in the engine. If it has to be pulled or loaded, it stays until `cleanup` ends."""
        from builder.host import emulation

        assert self.subject.image
        emulation.require(self._engine, self.static.checked.target.arch)
        return self.cleanup.enter_context(self.subject.image.runnable(self._engine))
