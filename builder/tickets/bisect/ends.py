"""GOOD and BAD as images in the engine: taken as they are, built from a lock, or reproduced from a paste."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from builder.build.image import build_image
from builder.build.options import BuildOptions
from builder.engine.engine import Engine
from builder.errors import BadInput
from builder.files import write_atomic
from builder.host import emulation
from builder.host.bases_lock import BasesLock
from builder.host.connect import Connection
from builder.images.image import ImageReader
from builder.inventory.model import Inventory
from builder.inventory.opening import LACKS_LAYERS, open_subject
from builder.inventory.subject import ImageOrFolder
from builder.spec.fields import Arch
from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.target import parse_arch
from builder.tickets.environment import OpenedEnvironment
from builder.tickets.reproduce.project import written_project
from builder.tickets.reproduce.reproduce import ReproduceOptions, reproduce


@dataclass(frozen=True, kw_only=True)
class End:
    name: str
    """As the user typed it."""
    image: str
    """Its ID in the engine."""
    arch: Arch
    user: str
    workdir: str
    config: dict[str, Any]
    """Its OCI configuration, as far as the engine tells it."""
    subject: ImageOrFolder
    stated: Inventory | None = None
    """What a paste or a folder said, which the image may hold only a part of."""
    caveats: tuple[str, ...] = ()
    """Sentences on how the image may differ from what was stated."""


@dataclass(frozen=True)
class EndImages:
    """Makes the ends' images. What that takes is written to `work`, and nothing to the user's project."""

    engine: Engine
    spec: Spec
    bases: BasesLock
    options: ReproduceOptions
    work: Path
    logs: Path

    @contextmanager
    def open(self, name: str, path: str, environment: OpenedEnvironment) -> Iterator[End]:
        """`path` is where `environment` was read from, and differs from `name` for standard input."""
        subject, paste = environment.subject, environment.paste
        with ExitStack() as opened:
            if subject and subject.image and subject.digest:
                yield self._end(name, self._runnable(subject.image, opened), opened)
            elif paste and paste.inventory.kind == "lock" and paste.inventory.lock:
                image = self._build(self.spec, paste.inventory.lock, self.options.choice.base)
                yield self._end(name, image, opened)
            else:
                made = reproduce(self.spec, path, self.work, self.options)
                image = self._build(written_project(made.folder, self.spec).spec, made.lock, None)
                caveats = [f"could not get {each.name}: {each.reason}" for each in made.missing]
                caveats += [f"lines not understood: {len(made.unread)}"] if made.unread else []
                caveats += [f"guess: {guess}" for guess in made.guesses]
                end = self._end(name, image, opened)
                yield replace(end, stated=environment.inventory, caveats=tuple(caveats))

    def _runnable(self, reader: ImageReader, opened: ExitStack) -> str:
        """Returns the image's ID in the engine."""
        with self.engine.errors("list the images"):
            present = {each["Id"] for each in self.engine.client.api.images()}
        reference = opened.enter_context(reader.runnable(self.engine))
        image = str((self.engine.image(reference) or {}).get("Id", reference))
        if image not in present:
            self.engine.remember(image)
        return image

    def _build(self, spec: Spec, lock: Lock, base: str | None) -> str:
        # A build records the digest of a base that it meets for the first time, so it gets copies.
        copies = {name: self.work / f"{name}-bases.lock" for name in ("committed", "uncommitted")}
        for name, copy in copies.items():
            if (original := getattr(self.bases, name)).exists():
                write_atomic(copy, original.read_bytes())
        bases = BasesLock(copies["committed"], copies["uncommitted"], self.bases.declared)
        options = BuildOptions(base=base, bootstrap=True)
        return build_image(spec, lock, Connection(self.engine), options, bases=bases, logs=self.logs).digest

    def _end(self, name: str, image: str, opened: ExitStack) -> End:
        details = self.engine.image(image)
        if details is None:
            raise BadInput(f"{name} was removed from the engine while it was being opened")
        if not details["Architecture"]:
            raise BadInput(f"{name} {LACKS_LAYERS}", ways_out=["remove both images, and pull this one again"])
        arch, config = parse_arch(details["Architecture"]), details.get("Config") or {}
        emulation.require(self.engine, arch)
        subject = opened.enter_context(open_subject(image, binaries=False, engine=self.engine))
        subject.name = name
        rootfs = {"type": "layers", "diff_ids": details["RootFS"].get("Layers") or []}
        return End(
            name=name,
            image=details["Id"],
            arch=arch,
            user=config.get("User") or "",
            workdir=config.get("WorkingDir") or "/",
            config={"architecture": arch, "os": "linux", "config": config, "rootfs": rootfs},
            subject=subject,
        )
