"""Asking build back ends for their packages' metadata. A source's code runs only in BuildKit."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from packaging.metadata import parse_email
from pydantic import ValidationError

from builder.build.bases import target_on_base
from builder.build.image import export_metadata
from builder.build.options import BuildOptions
from builder.cache import Cache, key_of, scratch
from builder.errors import BadInput
from builder.files import read_text
from builder.host.bases_lock import BasesLock
from builder.host.connect import Connection
from builder.index.indexes import Indexes
from builder.resolve.options import LockOptions
from builder.resolve.request import Request
from builder.resolve.solve import solve
from builder.resolve.sources.metadata import Answer
from builder.resolve.sources.read import read_sources, with_folders_packed
from builder.resolve.sources.tree import SourceTree
from builder.spec.lock import Lock, LockedPackage
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import Choice

log = logging.getLogger(__name__)

_ANSWERS = Cache("source-metadata", Answer, version=2)
_MAX_ROUNDS = 3


def with_sources(
    project: Project, choice: Choice, options: LockOptions, sources: Sequence[str], editable: bool = False
) -> tuple[Choice, LockOptions]:
    """Returns `options` with the trees, and `choice` with the release that the stack's own tree implies."""
    if editable and not sources:
        raise BadInput("--editable needs a package to edit", ways_out=["pass its checkout with --source"])
    ask = partial(_with_answer, project, choice, options.offline)
    choice, trees = read_sources(project, choice, sources, ask, editable=editable, offline=options.offline)
    return choice, replace(options, sources=trees)


def ask_backend(project: Project, base: str | None, spec: Spec, lock: Lock, package: LockedPackage) -> Answer:
    """Returns what a package's back end says, in the environment that the lock gives its build."""
    lock = with_folders_packed(project, lock)
    package = next(each for each in lock.packages if each.name == package.name)
    assert package.source
    tree = package.tree and package.tree.model_dump()
    key = key_of(package.sha256, package.source.model_dump(), tree, lock.target.name)
    if kept := _ANSWERS.get(key):
        return kept
    log.info(
        "The files of %s do not give its metadata, so its back end is asked in a container", package.name
    )
    spec = replace(spec, image=spec.image.model_copy(update={"steps": ()}))
    options, bases = BuildOptions(base=base, bootstrap=True), BasesLock.of(project)
    with scratch() as folder:
        export_metadata(spec, lock, package, options, folder, bases=bases, logs=project.build / "logs")
        _ANSWERS.put(key, answer := _read_answer(folder, package.name))
    return answer


def _with_answer(project: Project, choice: Choice, offline: bool, tree: SourceTree) -> SourceTree:
    """Asks about a `--source` in a lock of that tree alone, since its version may choose the release."""
    target, base = target_on_base(project.spec, BasesLock.of(project), choice, lambda _: Connection())
    unsettled = tuple(
        each.model_copy(update={"optional": bool(each.package)}) for each in project.spec.stack.unsettled
    )
    stack = project.spec.stack.model_copy(update={"requires": (), "core": (), "unsettled": unsettled})
    spec, target = replace(project.spec, stack=stack), target.model_copy(update={"features": ()})
    tree = replace(tree, declared=tree.declared.model_copy(update={"requires": ()}))
    for _ in range(_MAX_ROUNDS):
        lock = solve(spec, target, Indexes(spec, target, offline), Request(sources=(tree,)))
        package = next(each for each in lock.packages if each.name == tree.name)
        tree = tree.with_answer(ask_backend(project, base.reference, spec, lock, package))
        if tree.declared.static:
            return replace(tree, file=tree.file.model_copy(update={"name": tree.declared.name}))
    raise BadInput(f"the build back end of {tree.origin} keeps asking for further build requirements")


def _read_answer(folder: Path, name: str) -> Answer:
    answer: dict[str, object] = {"build_requires": read_text(folder / "requires.txt").splitlines()}
    if (folder / "METADATA").is_file():
        fields, _ = parse_email(read_text(folder / "METADATA"))
        answer["metadata"] = {
            "name": fields.get("name", ""),
            "version": fields.get("version", ""),
            "requires": fields.get("requires_dist", ()),
            "requires_python": fields.get("requires_python", ""),
        }
    try:
        return Answer.model_validate(answer)
    except ValidationError as error:
        key = next(each for each in reversed(error.errors()[0]["loc"]) if isinstance(each, str))
        raise BadInput(f"the build back end of {name} gives no valid {key}") from None
