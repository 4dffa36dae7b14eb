"""A project's targets: those that --all covers, and the state of each one's lock."""

import logging
import re
from dataclasses import replace
from typing import Literal

from builder.errors import BadInput
from builder.resolve.locks import stored_lock
from builder.spec.fields import ARCHES
from builder.spec.load import stacks_in
from builder.spec.lock import read_lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import NO_GPU, Choice, declared_base, matrix, select_target
from builder.spec.target import Base, Target

log = logging.getLogger(__name__)

State = Literal["locked", "stale", "none"]


def all_targets(project: Project) -> list[Target]:
    """Returns what --all covers: the matrix, then the target of every other lock in the project."""
    targets = {target.name: target for target in matrix(project.spec)}
    prefix, stacks = project.spec.prefix, stacks_in(project.constraints)
    for path in sorted((project.generated / "locks").glob("[!.]*.toml")):
        owner = next((f"{each}-" for each in stacks if re.match(rf"{re.escape(each)}-v\d", path.stem)), "")
        name = path.stem.removeprefix(owner)
        # A name with a + is that of a lock made with --require or --wheel.
        if owner != prefix or name in targets or "+" in name:
            continue
        locked = read_lock(path).target
        try:
            targets[name] = target_today(project.spec, locked, name)
        except BadInput as error:
            log.warning("%s is left out, and can be deleted: %s", path, error.message)
    return list(targets.values())


def renderable_targets(project: Project) -> list[Target]:
    """Returns `all_targets`, less those whose base was probed by `image` and is not declared."""
    targets = all_targets(project)
    probed = [target for target in targets if declared_base(project.spec, target) is None]
    for target in probed:
        log.warning("%s is left out: no base under [bases] fits it", target.name)
    return [target for target in targets if target not in probed]


def target_today(spec: Spec, locked: Target, name: str) -> Target:
    """Returns the target that the options behind a lock select now, or raises if that has another name."""
    choice = Choice(release=locked.release, arch=locked.arch, cuda=locked.cuda, gpu=locked.gpu or NO_GPU)
    choice = replace(choice, features=locked.features, without_rules=locked.without_rules)
    cuda = locked.cuda if locked.base_toolkit else None
    base = Base(reference="its base", glibc=locked.glibc, python=locked.python, cuda=cuda)
    if (target := select_target(spec, choice, base)).name != name:
        raise BadInput(f"the lock of its target is named {spec.prefix}{target.name}.toml")
    return target


def list_targets(project: Project) -> dict[Target, State]:
    spec = project.spec
    published = (
        select_target(spec, Choice(release=version, arch=arch, cuda=cuda, gpu=gpu))
        for version, release in reversed(list(spec.releases.items()))
        for cuda in release.cuda or (spec.stack.cuda,)
        for arch in ARCHES
        for gpu in (NO_GPU, *(name for name, gpu in spec.gpus.items() if gpu.fits(arch, cuda)))
    )
    targets = dict.fromkeys(map(Target.as_locked, (*published, *all_targets(project))))
    stored = {target: stored_lock(project, target) for target in targets}
    return {t: "none" if not each else "locked" if each.fresh else "stale" for t, each in stored.items()}
