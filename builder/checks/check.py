"""Checking one image or folder: the static checks, the live checks, the recipes, and then the waivers."""

import contextlib
import datetime
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from builder.cache import Cache, key_of
from builder.checks.options import CheckOptions, infer_target, model_files, parse_driver
from builder.checks.report import Report, Reporter, worst_first
from builder.checks.static.scan import Scan
from builder.checks.static.suite import merge, run_static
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
from builder.spec.target import Target, parse_arch

if TYPE_CHECKING:
    from builder.checks.live.session import ProbeSession
    from builder.engine.engine import Engine

# The files alone settle `cudart`; a container only confirms it.
_NEED_A_CONTAINER = ("imports", "jit", "caches", "user", "serve")


@dataclass(frozen=True)
class Result:
    target: Target
    description: str
    findings: tuple[Finding, ...]


RESULTS = Cache("checks", Result)
_CODE = ("binary/*", "checks/**/*", "images/*", "inventory/*", "layers/finish.py", "spec/*")


def check(
    spec: Spec, name: str, options: CheckOptions | None = None, *, engine: "Engine | None" = None
) -> Report:
    """Returns the report on the image, archive or folder of that name.

    If the image cannot be run, a given `engine` raises CannotRun. Otherwise the live checks are skipped.
    """
    options = options or CheckOptions()
    choice, given, ids = options.choice, options.target, options.check_ids()
    weights = model_files(options.model) if options.model else None
    driver = parse_driver(options.driver) if options.driver else None
    gpu = spec.gpus.get(named_gpu(spec, choice) or "")
    arch = parse_arch(choice.arch) if choice.arch else given.arch if given else None
    with open_subject(name, arch=arch, prefer=gpu.arch[0] if gpu else None, engine=engine) as subject:
        if subject.image and subject.image.arch not in (None, *ARCHES):
            raise BadInput(f"{name} is an image for {subject.image.arch}, not for amd64 or arm64")
        spec = _spec_of(subject, spec, options)
        with contextlib.ExitStack() as cleanup:
            run = _Run(spec, subject, options, driver, engine, cleanup)
            findings = [*merge(list(run.static.findings), run.live_checks(weights)), *run.recipes()]
    target, today = run.static.target, datetime.date.today()
    findings = [waive(each, spec.checks.waivers, target, today) for each in findings]
    findings = [expect(each, spec.checks.skips, target) for each in findings]
    return Report(
        subject=name,
        digest=subject.digest,
        target=run.static.description,
        inferred=not (given or choice.cuda),
        checks=ids,
        findings=tuple(worst_first(sorted(findings, key=lambda each: CHECKS.index(each.check)))),
        left=run.deferred,
        cached=run.all_cached and not options.recipes,
    )


def _spec_of(subject: ImageOrFolder, spec: Spec, options: CheckOptions) -> Spec:
    """Returns the constraints of the stack that the image's labels name, or else `spec`."""
    stack = subject.labels.get(LABEL_STACK) if LABEL_LOCK in subject.labels else None
    if options.target or stack == spec.stack.name or stack not in stacks_in(spec.folder):
        return spec
    if options.recipes:  # They have been read already, for the other stack's commands.
        raise BadInput(f"{subject.name} is an image of {stack}", ways_out=[f"pass --stack {stack}"])
    return load_spec(spec.folder, stack)


@dataclass
class _Run:
    """One subject's checks. The slow imports that containers need wait until one is started."""

    spec: Spec
    subject: ImageOrFolder
    options: CheckOptions
    driver: str | None
    given_engine: "Engine | None"
    cleanup: contextlib.ExitStack
    deferred: tuple[str, ...] = ()
    """The checks that are left for a full run."""
    all_cached: bool = True

    @cached_property
    def static(self) -> Result:
        subject, options, ids = self.subject, self.options, self.options.check_ids()
        tags = (options.tag,) if options.tag else subject.tags
        key = ("static", options.choice, options.target, self.driver, tags, ids)
        if cached := self._recall(*key):
            return cached
        if not (subject.whole_system or subject.distributions or subject.tree.binaries):
            way_out = "name a root file system, a venv or a site-packages folder"
            raise BadInput(f"{subject.name} holds no Python package and no ELF file", ways_out=[way_out])
        target, description = infer_target(subject, self.spec, options, self.driver)
        found = run_static(Scan(subject, self.spec, target, self.driver, tags), ids)
        self.all_cached = False
        self._keep(result := Result(target, description, tuple(found)), *key)
        return result

    def live_checks(self, weights: dict[str, Path] | None) -> Iterable[Finding]:
        options, target, ids = self.options, self.static.target, self.options.check_ids()
        if not options.gpus and not {"cudart", *_NEED_A_CONTAINER}.intersection(ids):
            return ()
        if self._why_no_container:
            return self._skipped(self._why_no_container)
        cacheable = not options.gpus and not options.model  # Neither is part of the key.
        if cacheable and (cached := self._recall("full", target, ids)):
            return cached.findings
        from builder.checks.live.suite import DEEP, run_live

        try:
            depth = "quick" if options.depth == "gate" and self._engine.arch != target.arch else options.depth
            self.deferred = tuple(name for name in DEEP if name in ids and depth == "quick")
            if cacheable and depth != "full" and (cached := self._recall(depth, target, ids)):
                return cached.findings
            session = replace(self._session, deep=depth != "quick", slow=depth == "full")
        except CannotRun as error:
            if self.given_engine:
                raise
            self.deferred = ()
            return self._skipped(error.message, ", or ".join(error.ways_out))
        gpus, self.all_cached = "all" if options.gpus else None, False
        found = run_live(session, only=ids, gpus=gpus, model=weights, known=self.static.findings)
        # An error or an unexpected skip may be transient, as on a busy machine.
        lasting = not (has_errors(found) or any(f.severity == "skipped" and not f.expected for f in found))
        skipped = {finding.check for finding in found if finding.severity == "skipped"}
        message = "left for `gpubake check` or `gpubake release`, as it is slow under emulation"
        found += [Reporter(name)("skipped", message) for name in self.deferred if name not in skipped]
        if cacheable and lasting:
            self._keep(replace(self.static, findings=tuple(found)), depth, target, ids)
        return found

    def recipes(self) -> list[Finding]:
        if not self.options.recipes:
            return []
        session = None
        with contextlib.suppress(CannotRun):
            session = None if self._why_no_container else self._session
        return self.options.recipes(self.subject, session)

    @cached_property
    def _key_prefix(self) -> str | None:
        """A folder has no digest and can change at any time, so nothing is cached for a folder."""
        return self.subject.digest and key_of(self.subject.digest, code_checksum(*_CODE), repr(self.spec))

    def _recall(self, *inputs: object) -> Result | None:
        usable = self._key_prefix and not self.options.fresh
        return RESULTS.get(f"{self._key_prefix}{inputs!r}") if usable else None

    def _keep(self, result: Result, *inputs: object) -> None:
        if self._key_prefix:
            RESULTS.put(f"{self._key_prefix}{inputs!r}", result)

    @property
    def _why_no_container(self) -> str:
        if self.options.depth == "static":
            return "only the files were read"
        return "" if self.subject.kind == "image" else "the subject is not an image"

    def _skipped(self, reason: str, fix: str = "") -> list[Finding]:
        needing = (*_NEED_A_CONTAINER, *["driver"] * self.options.gpus)
        ids = (name for name in self.options.check_ids() if name in needing)
        return [Reporter(name)("skipped", f"no container was run: {reason}", fix=fix) for name in ids]

    @cached_property
    def _engine(self) -> "Engine":
        from builder.host.connect import connect

        return self.given_engine or connect(set_up=False)

    @cached_property
    def _session(self) -> "ProbeSession":
        """If the image has to be pulled or loaded, it stays in the engine until `cleanup` ends."""
        from builder.checks.live.session import ProbeSession
        from builder.host import emulation

        subject, engine, target = self.subject, self._engine, self.static.target
        assert subject.image
        emulation.require(engine, target.arch)
        reference = self.cleanup.enter_context(subject.image.runnable(engine))
        return ProbeSession(engine, reference, self.spec, target, subject.inventory, subject.driver_symbols())
