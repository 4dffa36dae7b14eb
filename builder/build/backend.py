"""The metadata of a tree that computes it, such as in a setup.py. The tree's code runs only in BuildKit."""

import logging
from dataclasses import replace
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
from builder.resolve.request import Request
from builder.resolve.solve import solve
from builder.resolve.sources.metadata import Metadata
from builder.resolve.sources.tree import SourceTree, recipe_for
from builder.spec.project import Project
from builder.spec.select import Choice

log = logging.getLogger(__name__)

_ANSWERS = Cache("source-metadata", Metadata)


def backend_metadata(project: Project, choice: Choice, tree: SourceTree, *, offline: bool) -> Metadata:
    """Returns what the back end says on the target's platform. `tree` has no requirements yet."""
    bases = BasesLock.of(project)
    target, base = target_on_base(project.spec, bases, choice, lambda _: Connection())
    recipe = recipe_for(project.spec, target, tree)
    key = key_of(tree.file.sha256, recipe.build.model_dump(), recipe.tree.model_dump(), target.name)
    if kept := _ANSWERS.get(key):
        return kept
    log.info("The files of %s do not give its metadata, so its back end is asked in a container", tree.origin)
    # A lock of the tree alone holds what its build requires.
    unsettled = tuple(
        each.model_copy(update={"optional": bool(each.package)}) for each in project.spec.stack.unsettled
    )
    stack = project.spec.stack.model_copy(update={"requires": (), "core": (), "unsettled": unsettled})
    spec = replace(project.spec, stack=stack, image=project.spec.image.model_copy(update={"steps": ()}))
    target = target.model_copy(update={"features": ()})
    lock = solve(spec, target, Indexes(spec, target, offline), Request(sources=(tree,)))
    options = BuildOptions(base=base.reference, bootstrap=True)
    with scratch() as folder:
        export_metadata(spec, lock, Connection(), options, folder, bases=bases, logs=project.build / "logs")
        metadata = _parsed(folder / "METADATA", tree.origin)
    _ANSWERS.put(key, metadata)
    return metadata


def _parsed(path: Path, origin: str) -> Metadata:
    fields, _ = parse_email(read_text(path))
    try:
        return Metadata(
            name=fields.get("name", ""),
            version=fields.get("version", ""),
            requires=tuple(fields.get("requires_dist", ())),
            requires_python=fields.get("requires_python", ""),
        )
    except ValidationError as error:
        raise BadInput(
            f"the build back end of {origin} gives no valid {error.errors()[0]['loc'][0]}"
        ) from None
