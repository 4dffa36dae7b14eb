"""Rebuilding a customer's environment exactly as broken as it was, or with the smallest repair."""

import hashlib
import logging
import re
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from builder.checks.rules.judge import judge
from builder.dockerfile.folder import render_locks
from builder.errors import BadInput
from builder.files import write_atomic
from builder.findings import Finding
from builder.inventory.diff import Difference, compare
from builder.inventory.lock import from_lock
from builder.inventory.model import Inventory
from builder.inventory.opening import open_subject
from builder.resolve.finder import supplied_files
from builder.resolve.locks import ensure_lock, lock_paths
from builder.resolve.options import LockOptions, request_for
from builder.resolve.request import Request, inputs_checksum
from builder.resolve.sources.tree import SourceTree
from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import Choice, select_target
from builder.spec.stack import SUPPLIED
from builder.spec.target import Target, parse_arch
from builder.tickets.environment import OpenedEnvironment, open_environment
from builder.tickets.paste.model import Paste
from builder.tickets.paste_checks import paste_findings
from builder.tickets.reproduce.project import (
    StackToReproduce,
    choose_folder,
    library_paths,
    recording,
    write_project,
)
from builder.tickets.reproduce.repair import Repair, smallest_repair
from builder.tickets.reproduce.target import choose_target
from builder.tickets.reproduce.wheels import (
    ALLOW_URLS,
    ChosenWheel,
    MissingPackage,
    WheelSelection,
    WheelSelector,
)
from builder.tickets.wheel_finder import WheelFinder, locked_packages, stated_or_default_target

log = logging.getLogger(__name__)

REPOSITORY = "localhost/gpubake/reproduced"
_MAX_NAMED = 10


@dataclass(frozen=True, kw_only=True)
class ReproduceOptions:
    choice: Choice = field(default_factory=Choice)
    output: Path | None = None
    fix: bool = False
    build: bool = True
    as_of: datetime | None = None
    wheels: tuple[Path, ...] = ()
    sources: tuple[SourceTree, ...] = ()
    allow_urls: bool = False
    offline: bool = False


@dataclass(frozen=True, kw_only=True)
class Reproduction:
    folder: Path
    lock: Lock
    dockerfile: Path
    guesses: tuple[str, ...]
    missing: tuple[MissingPackage, ...]
    unread: tuple[int, ...]
    difference: Difference
    """From what was asked for to what was built or, without a build, locked."""
    findings: tuple[Finding, ...]
    repair: Repair | None = None
    reference: str | None = None
    digest: str | None = None

    def to_json(self) -> dict[str, Any]:
        repair = self.repair
        return {
            "folder": str(self.folder),
            "dockerfile": str(self.dockerfile),
            "reference": self.reference,
            "digest": self.digest,
            "target": self.lock.target.model_dump(mode="json"),
            "packages": [package.model_dump(mode="json") for package in self.lock.packages],
            "guesses": list(self.guesses),
            "missing": [{"name": each.name, "reason": each.reason} for each in self.missing],
            "unread_lines": list(self.unread),
            "difference": self.difference.to_json(),
            "fix": repair and {"difference": repair.difference.to_json(), "commands": list(repair.commands)},
            "findings": [finding.to_json() for finding in self.findings],
        }


def reproduce(spec: Spec, name: str, parent: Path, options: ReproduceOptions) -> Reproduction:
    """Writes, locks and builds a project for the environment `name`.

    The project goes into `options.output`, or else into a new folder under `parent`.
    """
    if options.fix and options.sources:
        raise BadInput("--fix chooses among published wheels, so it does not go with --source")
    if spec.stack.as_found:
        raise BadInput("this project is itself a reproduction", ways_out=["run it from the original project"])
    paste = _read(spec, name, options)
    asked = paste.inventory
    folder = choose_folder(options.output, parent / _folder_name(paste, options.fix))
    finder = WheelFinder(spec, offline=options.offline)
    chosen = choose_target(paste, options.choice, finder, probe=options.build)
    embedded = _reusable_lock(paste, chosen.target, options)
    selection = (
        _locked_wheels(embedded) if embedded else _select_wheels(paste, chosen.target, finder, options)
    )
    stack = StackToReproduce(
        target=chosen.target,
        base=chosen.base,
        wheels=selection.wheels,
        left_out=selection.left_out | asked.absent,
        complete=asked.complete,
        as_of=options.as_of or selection.newest_upload,
        with_private_runtime=paste.with_private_runtime,
        library_paths=library_paths(asked, chosen.target, spec),
    )
    project, lock = _lock(folder, spec, stack, embedded, options)
    guesses = [*chosen.guesses, *(wheel.guess for wheel in selection.wheels.values() if wheel.guess)]
    guesses += _date_guesses(lock, stack, options)
    found = _as_found(paste, lock, selection, finder)
    repair = smallest_repair(found, lock, selection, finder) if options.fix else None
    if repair and repair.commands:
        release = stated_or_default_target(replace(found, packages=repair.packages), spec).release
        target = stack.target.model_copy(update={"cuda": repair.cuda, "release": release})
        paths = library_paths(asked, target, spec)
        stack = replace(stack, target=target, wheels=repair.wheels, complete=True, library_paths=paths)
        project, lock = _lock(folder, spec, stack, None, options)
        found = replace(found, packages=repair.packages, lock=lock)
        asked = replace(asked, packages=repair.packages, cuda=repair.cuda)
    with recording(folder):
        dockerfile = render_locks(project, [lock]) / "Dockerfile"
    result = Reproduction(
        folder=folder,
        lock=lock,
        dockerfile=dockerfile,
        guesses=tuple(guesses),
        missing=tuple(selection.missing),
        unread=paste.unread,
        difference=_difference(asked, from_lock(lock), project),
        findings=(*judge(found, project.spec), *paste_findings(paste)),
        repair=repair,
    )
    label = _folder_name(paste, options.fix) if options.output else folder.name
    with recording(folder):
        return _build(result, project, asked, label) if options.build else result


def _read(spec: Spec, name: str, options: ReproduceOptions) -> Paste:
    """Returns the environment as a paste. For one that only names an image, reads that image."""
    arch = parse_arch(options.choice.arch) if options.choice.arch else None
    with open_environment(name, spec, arch=arch) as environment:
        paste = environment.as_paste()
    if paste.inventory.packages:
        return paste
    if not paste.images:
        raise BadInput(f"{paste.inventory.source} shows no package to reproduce")
    warnings = [f"{finding.message}: {finding.fix}" for finding in paste_findings(paste)]
    if not options.allow_urls:
        raise BadInput(
            f"{paste.inventory.source} lists no packages, and its image is fetched only on request",
            details=warnings,
            ways_out=[f"run `gpubake reproduce {paste.images[0]}`", f"pass {ALLOW_URLS}"],
        )
    for warning in warnings:
        log.warning("%s", warning)
    with open_subject(paste.images[0], arch=arch or paste.inventory.arch) as subject:
        return OpenedEnvironment(subject=subject).as_paste()


def _locked_wheels(lock: Lock) -> WheelSelection:
    return WheelSelection(
        {p.name: ChosenWheel(p.name, p.version, None if p.source else p.sha256) for p in lock.packages}
    )


def _select_wheels(
    paste: Paste, target: Target, finder: WheelFinder, options: ReproduceOptions
) -> WheelSelection:
    log.info("Finding the wheels of %d packages", len(paste.inventory.packages))
    supplied = supplied_files(request_for(LockOptions(wheels=options.wheels)))
    trees = {each.name: str(each.version) for each in options.sources}
    selection = WheelSelector(paste, target, finder, supplied, options.allow_urls, trees).select()
    if not selection.wheels:
        raise BadInput(
            f"none of the packages in {paste.inventory.source} can be had",
            details=[f"{each.name}: {each.reason}" for each in selection.missing[:10]],
        )
    return selection


def _folder_name(paste: Paste, fixed: bool) -> str:
    """Returns the name of the folder and tag. Its hash keeps two tickets' `freeze.txt` apart."""
    inventory = paste.inventory
    words = re.sub(r"[^a-z0-9]+", "-", Path(inventory.source).stem.lower()).strip("-")[:40] or "environment"
    listed = repr(sorted((name, package.version) for name, package in inventory.packages.items()))
    return f"{words}-{hashlib.sha256(listed.encode()).hexdigest()[:8]}{'-fixed' * fixed}"


def _reusable_lock(paste: Paste, target: Target, options: ReproduceOptions) -> Lock | None:
    """Returns the embedded lock if it still matches the packages and target, so nothing needs resolving."""
    lock = paste.inventory.lock
    if (
        lock is None
        or options.wheels
        or options.sources
        or any(package.index == SUPPLIED for package in lock.packages)
    ):
        return None
    keys = ("arch", "cuda", "python", "glibc", "base_toolkit")
    same = {n: p.sha256 for n, p in paste.inventory.packages.items()} == {
        p.name: p.sha256 for p in lock.packages
    }
    return lock if same and all(getattr(lock.target, key) == getattr(target, key) for key in keys) else None


def _lock(
    folder: Path, spec: Spec, stack: StackToReproduce, embedded: Lock | None, options: ReproduceOptions
) -> tuple[Project, Lock]:
    """Writes the project, and returns it with its lock."""
    project = write_project(folder, spec, stack)
    target = select_target(project.spec, stack.choice)
    solving = LockOptions(sources=options.sources, offline=options.offline)
    with recording(folder):
        if embedded:
            inputs = inputs_checksum(project.spec, target, Request(), embedded.files)
            lock = Lock(**{**dict(embedded), "inputs": inputs, "target": target.as_locked()})
            write_atomic(lock_paths(project, target)[0], lock.text)
        return project, ensure_lock(project, target, solving).lock


def _date_guesses(lock: Lock, stack: StackToReproduce, options: ReproduceOptions) -> list[str]:
    """Returns a sentence on the packages that the resolver added, and the date it took them from."""
    added = [f"{p.name} {p.version}" for p in lock.packages if p.name not in stack.wheels]
    if not added:
        return []
    when = "today, since the index gives no dates"
    if stack.as_of:
        when = f"{stack.as_of:%Y-%m-%d}" + ("" if options.as_of else ", the date of the newest listed wheel")
    names = (
        ", ".join(added)
        if len(added) <= _MAX_NAMED
        else f"the {len(added)} that the difference shows as added"
    )
    return [f"packages that are not listed are taken as of {when}: {names}"]


def _as_found(paste: Paste, lock: Lock, selection: WheelSelection, finder: WheelFinder) -> Inventory:
    """Returns the locked packages with their facts, plus the missing ones, which may be the fault."""
    asked = paste.inventory
    left_out = {name: asked.packages[name] for name in selection.left_out}
    packages = dict(sorted({**left_out, **locked_packages(lock, finder)}.items()))
    return replace(
        from_lock(lock, asked.source),
        kind="paste",
        packages=packages,
        complete=asked.complete,
        absent=asked.absent,
    )


def _difference(asked: Inventory, built: Inventory, project: Project) -> Difference:
    """Returns what differs from `asked` to `built`, ignoring variables that only `built` sets."""
    env = {name: value for name, value in built.env.items() if name in asked.env}
    plain: dict[str, Any] = {"lock": None, "layers": {}, "source": ""}
    return compare(replace(asked, complete=True, **plain), replace(built, env=env, **plain), project.spec)


def _build(result: Reproduction, project: Project, asked: Inventory, label: str) -> Reproduction:
    """Builds, tags and checks the image, and returns `result` with the image's findings."""
    # These are slow to import, and --no-build needs no engine.
    from builder.build.options import BuildOptions
    from builder.build.pipeline import build_lock
    from builder.checks.check import check
    from builder.checks.options import CheckOptions
    from builder.host.connect import connect

    engine = connect()
    built = build_lock(project, result.lock, engine, BuildOptions(bootstrap=True))
    # It is tagged whatever the checks say: a broken image is what was asked for.
    reference = f"{REPOSITORY}:{label}"
    engine.tag(built.digest, reference)
    report = check(
        project.spec,
        built.digest,
        CheckOptions(target=result.lock.target, depth="gate", tag=reference),
        engine=engine,
    )
    with open_subject(built.digest, engine=engine) as subject:
        inside = subject.inventory
    # Findings about packages that could not be installed would not show in the image.
    not_installed = [
        each for each in result.findings if not {*each.packages} <= inside.packages.keys() and each.packages
    ]
    return replace(
        result,
        difference=_difference(asked, inside, project),
        findings=(*report.findings, *(each for each in not_installed if each not in report.findings)),
        reference=reference,
        digest=built.digest,
    )
