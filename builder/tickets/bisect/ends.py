"""GOOD and BAD as images in the engine: taken as they are, built from a lock, or reproduced from a paste."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from builder.build.image import build_image
from builder.build.options import BuildOptions
from builder.cache import Cache, key_of, scratch
from builder.engine.engine import Engine
from builder.errors import BadInput
from builder.files import write_atomic
from builder.host import emulation
from builder.host.bases_lock import BasesLock
from builder.host.connect import Connection, connect
from builder.images.image import ImageReader
from builder.inventory.model import Inventory
from builder.inventory.opening import LACKS_LAYERS, inventory_of, open_subject
from builder.inventory.subject import ImageOrFolder
from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.target import parse_arch
from builder.tickets.environment import STANDARD_INPUT, open_environment
from builder.tickets.paste.model import Paste
from builder.tickets.paste.read import MAX_PASTE_BYTES
from builder.tickets.reproduce.plan import ReproduceOptions
from builder.tickets.reproduce.project import written_project
from builder.tickets.reproduce.reproduce import reproduce

_LOGS = Cache("bisect-logs", str)


class End:
    """GOOD or BAD, under the name that the user typed. Its files can be read until `opened` closes."""

    def __init__(self, name: str, image: str, engine: Engine, opened: ExitStack) -> None:
        details = engine.image(image)
        if details is None:
            raise BadInput(f"{name} was removed from the engine while it was being opened")
        if not details["Architecture"]:
            raise BadInput(f"{name} {LACKS_LAYERS}", ways_out=["remove both images, and pull this one again"])
        self.name, self.engine, self.image = name, engine, str(details["Id"])
        self.arch, config = parse_arch(details["Architecture"]), details.get("Config") or {}
        self.user, self.workdir = config.get("User") or "", config.get("WorkingDir") or "/"
        self.config: dict[str, Any] = {"architecture": self.arch, "os": "linux", "config": config}
        """Its OCI configuration, as far as the engine tells it."""
        self.config["rootfs"] = {"type": "layers", "diff_ids": details["RootFS"].get("Layers") or []}
        emulation.require(engine, self.arch)
        self.subject = opened.enter_context(open_subject(image, binaries=False, engine=engine))
        self.subject.name = name
        self.stated: Inventory | None = None
        """What a paste or a folder said, which the image may hold only a part of."""
        self.caveats: list[str] = []
        """Sentences on how the image may differ from what was stated."""


def open_ends(
    project: Project, names: Sequence[str], options: ReproduceOptions, opened: ExitStack
) -> list[End]:
    """Makes the ends' images. What that takes is written to a scratch folder, and nothing to the project."""
    spec, work = project.spec, opened.enter_context(scratch())
    if STANDARD_INPUT in names:  # It has to be read more than once.
        write_atomic(work / "standard-input", sys.stdin.buffer.read(MAX_PASTE_BYTES + 1))
    paths = [str(work / "standard-input") if name == STANDARD_INPUT else name for name in names]
    # Both are read first, so that a mistake in the second costs no build.
    environments = [opened.enter_context(open_environment(path, spec, options.arch)) for path in paths]
    engine, bases, logs = connect(), _copied_bases(project, work), _LOGS.path(key_of(*names))

    def build(spec: Spec, lock: Lock, base: str | None = None) -> str:
        how = BuildOptions(base=base, bootstrap=True)
        return build_image(spec, lock, Connection(engine), how, bases=bases, logs=logs).digest

    def end(name: str, path: str, given: Paste | ImageOrFolder) -> End:
        if isinstance(given, ImageOrFolder) and given.image and given.digest:
            return End(name, _runnable(given.image, engine, opened), engine, opened)
        stated = given.inventory if isinstance(given, Paste) else inventory_of(given)
        if stated.kind == "lock" and stated.lock:
            return End(name, build(spec, stated.lock, options.choice.base), engine, opened)
        made = reproduce(spec, path, work, replace(options, build=False))
        rebuilt = End(name, build(written_project(made.folder, spec).spec, made.lock), engine, opened)
        rebuilt.stated, rebuilt.caveats = stated, made.caveats
        return rebuilt

    return list(map(end, names, paths, environments))


def _copied_bases(project: Project, work: Path) -> BasesLock:
    """A build records the digest of a base that it meets for the first time, so it gets copies."""
    own, copies = BasesLock.of(project), (work / "committed-bases.lock", work / "uncommitted-bases.lock")
    for original, copy in zip((own.committed, own.uncommitted), copies, strict=True):
        if original.exists():
            write_atomic(copy, original.read_bytes())
    return BasesLock(*copies, own.declared)


def _runnable(reader: ImageReader, engine: Engine, opened: ExitStack) -> str:
    """Returns the image's ID in the engine."""
    with engine.errors("list the images"):
        present = {each["Id"] for each in engine.client.api.images()}
    reference = opened.enter_context(reader.runnable(engine))
    image = str((engine.image(reference) or {}).get("Id", reference))
    if image not in present:
        engine.remember(image)
    return image
