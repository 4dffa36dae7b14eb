"""Rebuilding a customer's environment exactly as broken as it was, or with the smallest repair."""

import hashlib
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from builder.checks.rules.judge import judge
from builder.dockerfile.folder import render_locks
from builder.errors import BadInput
from builder.files import write_atomic
from builder.findings import Finding
from builder.inventory.diff import Difference, compare
from builder.inventory.model import Inventory, from_lock
from builder.inventory.opening import open_subject
from builder.resolve.locks import ensure_lock, lock_paths
from builder.resolve.options import LockOptions
from builder.resolve.request import Request, inputs_checksum
from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import NO_GPU, Choice, select_target
from builder.spec.stack import SUPPLIED
from builder.tickets.environment import as_paste, open_environment
from builder.tickets.paste.model import Paste
from builder.tickets.reproduce.plan import ALLOW_URLS, Plan, ReproduceOptions, WheelSelector
from builder.tickets.reproduce.project import choose_folder, recording, write_project
from builder.tickets.reproduce.repair import Repair, smallest_repair
from builder.tickets.wheel_finder import locked_packages, stated_or_default_target

log = logging.getLogger(__name__)

REPOSITORY = "localhost/gpubake/reproduced"
_MAX_NAMED = 10


@dataclass
class Reproduction:
    folder: Path
    lock: Lock
    dockerfile: Path
    plan: Plan
    difference: Difference
    """From what was asked for to what was built or, without a build, locked."""
    findings: list[Finding]
    repair: Repair | None = None
    reference: str | None = None
    digest: str | None = None

    @property
    def caveats(self) -> list[str]:
        """Sentences on how it may differ from what was asked for."""
        plan, unread = self.plan, self.plan.paste.unread
        return [
            *([f"lines not understood: {len(unread)}"] if unread else []),
            *(f"guess: {guess}" for guess in plan.guesses),
            *(f"could not get {each.name}: {each.reason}" for each in plan.missing),
        ]

    def to_json(self) -> dict[str, Any]:
        plan, repair = self.plan, self.repair
        return {
            "folder": str(self.folder),
            "dockerfile": str(self.dockerfile),
            "reference": self.reference,
            "digest": self.digest,
            "target": self.lock.target.model_dump(mode="json"),
            "packages": [package.model_dump(mode="json") for package in self.lock.packages],
            "guesses": plan.guesses,
            "missing": [{"name": each.name, "reason": each.reason} for each in plan.missing],
            "unread_lines": list(plan.paste.unread),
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
    asked, label = paste.inventory, _folder_name(paste.inventory, options.fix)
    folder = choose_folder(options.output, parent / label)
    plan = Plan(paste, spec, options)
    if embedded := _reusable_lock(plan):
        plan.wheels = {package.name: plan.wheel_of(package) for package in embedded.packages}
    else:
        WheelSelector(plan).select()
    project, lock = _lock(folder, plan, embedded)
    plan.guesses += _wheel_guesses(lock, plan)
    found = _as_found(lock, plan)
    repair = smallest_repair(found, lock, plan) if options.fix else None
    if repair and repair.commands:
        release = stated_or_default_target(replace(found, packages=repair.packages), spec).release
        plan.target = plan.target.model_copy(update={"cuda": repair.cuda, "release": release})
        plan.wheels, plan.complete = repair.wheels, True
        project, lock = _lock(folder, plan, None)
        found = replace(found, packages=repair.packages, lock=lock)
        asked = replace(asked, packages=repair.packages, cuda=repair.cuda)
    with recording(folder):
        dockerfile = render_locks(project, [lock]) / "Dockerfile"
    difference = _difference(asked, from_lock(lock), project)
    findings = [*judge(found, project.spec), *paste.findings()]
    result = Reproduction(folder, lock, dockerfile, plan, difference, findings, repair)
    if options.build:
        with recording(folder):
            _build(result, project, asked, label if options.output else folder.name)
    return result


def _read(spec: Spec, name: str, options: ReproduceOptions) -> Paste:
    """Returns the environment as a paste. For one that only names an image, reads that image."""
    with open_environment(name, spec, options.arch) as environment:
        paste = as_paste(environment)
    if paste.inventory.packages:
        return paste
    if not paste.images:
        raise BadInput(f"{paste.inventory.source} shows no package to reproduce")
    warnings = [f"{finding.message}: {finding.fix}" for finding in paste.findings()]
    if not options.allow_urls:
        raise BadInput(
            f"{paste.inventory.source} lists no packages, and its image is fetched only on request",
            details=warnings,
            ways_out=[f"run `gpubake reproduce {paste.images[0]}`", f"pass {ALLOW_URLS}"],
        )
    for warning in warnings:
        log.warning("%s", warning)
    with open_subject(paste.images[0], arch=options.arch or paste.inventory.arch) as subject:
        return as_paste(subject)


def _folder_name(inventory: Inventory, fixed: bool) -> str:
    """Returns the name of the folder and tag. Its hash keeps two tickets' `freeze.txt` apart."""
    words = re.sub(r"[^a-z0-9]+", "-", Path(inventory.source).stem.lower()).strip("-")[:40] or "environment"
    listed = repr(sorted((name, package.version) for name, package in inventory.packages.items()))
    return f"{words}-{hashlib.sha256(listed.encode()).hexdigest()[:8]}{'-fixed' * fixed}"


def _reusable_lock(plan: Plan) -> Lock | None:
    """Returns the embedded lock if it still matches the packages and target, so nothing needs resolving."""
    inventory, lock = plan.paste.inventory, plan.paste.inventory.lock
    if not lock or plan.options.wheels or plan.options.sources:
        return None
    keys = ("arch", "cuda", "python", "glibc", "base_toolkit")
    same_target = all(getattr(lock.target, key) == getattr(plan.target, key) for key in keys)
    hashes = {name: package.sha256 for name, package in inventory.packages.items()}
    same_files = hashes == {package.name: package.sha256 for package in lock.packages}
    return lock if same_target and same_files and all(p.index != SUPPLIED for p in lock.packages) else None


def _lock(folder: Path, plan: Plan, embedded: Lock | None) -> tuple[Project, Lock]:
    """Writes the project, and returns it with its lock."""
    project, planned = write_project(folder, plan), plan.target
    choice = Choice(arch=planned.arch, gpu=planned.gpu or NO_GPU, without_rules=planned.without_rules)
    target = select_target(project.spec, choice)
    solving = LockOptions(sources=plan.options.sources, offline=plan.options.offline)
    with recording(folder):
        if embedded:
            inputs = inputs_checksum(project.spec, target, Request(), embedded.files)
            lock = Lock(**{**dict(embedded), "inputs": inputs, "target": target.as_locked()})
            write_atomic(lock_paths(project, target)[0], lock.text)
        return project, ensure_lock(project, target, solving).lock


def _wheel_guesses(lock: Lock, plan: Plan) -> Iterator[str]:
    """Yields the doubts about wheels, then the packages that the resolver added and their date."""
    yield from (wheel.guess for wheel in plan.wheels.values() if wheel.guess)
    if added := [f"{p.name} {p.version}" for p in lock.packages if p.name not in plan.wheels]:
        origin = "" if plan.options.as_of else ", the date of the newest listed wheel"
        when = f"{plan.as_of:%Y-%m-%d}{origin}" if plan.as_of else "today, since the index gives no dates"
        counted = f"the {len(added)} that the difference shows as added"
        names = ", ".join(added) if len(added) <= _MAX_NAMED else counted
        yield f"packages that are not listed are taken as of {when}: {names}"


def _as_found(lock: Lock, plan: Plan) -> Inventory:
    """Returns the locked packages with their facts, plus the missing ones, which may be the fault."""
    asked = plan.paste.inventory
    left_out = {name: asked.packages[name] for name in plan.left_out}
    packages = dict(sorted((left_out | locked_packages(lock, plan.finder)).items()))
    locked = from_lock(lock, asked.source)
    return replace(locked, kind="paste", packages=packages, complete=asked.complete, absent=asked.absent)


def _difference(asked: Inventory, built: Inventory, project: Project) -> Difference:
    """Returns what differs from `asked` to `built`, ignoring variables that only `built` sets."""
    env = {name: value for name, value in built.env.items() if name in asked.env}
    plain: dict[str, Any] = {"lock": None, "layers": {}, "source": ""}
    return compare(replace(asked, complete=True, **plain), replace(built, env=env, **plain), project.spec)


def _build(result: Reproduction, project: Project, asked: Inventory, label: str) -> None:
    """Builds, tags and checks the image, and puts its findings and its difference into `result`."""
    # These are slow to import, and --no-build needs no engine.
    from builder.build.options import BuildOptions
    from builder.build.pipeline import build_lock
    from builder.checks.check import check
    from builder.checks.options import CheckOptions
    from builder.host.connect import connect

    engine = connect()
    built = build_lock(project, result.lock, engine, BuildOptions(bootstrap=True))
    # It is tagged whatever the checks say: a broken image is what was asked for.
    result.reference, result.digest = f"{REPOSITORY}:{label}", built.digest
    engine.tag(built.digest, result.reference)
    gate = CheckOptions(target=result.lock.target, depth="gate", tag=result.reference)
    checked = check(project.spec, built.digest, gate, engine=engine).findings
    with open_subject(built.digest, engine=engine) as subject:
        inside = subject.inventory
    # Findings about packages that could not be installed would not show in the image.
    not_installed = [each for each in result.findings if {*each.packages} - inside.packages.keys()]
    result.findings = [*checked, *(each for each in not_installed if each not in checked)]
    result.difference = _difference(asked, inside, project)
