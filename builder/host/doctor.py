"""What this machine has and lacks for building. Nothing is set up or started."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from builder.engine.engine import Engine
from builder.engine.network import sees_loopback
from builder.errors import EngineError, GpubakeError
from builder.files import cache_dir
from builder.host import emulation
from builder.host.apt_settings import debian_mirror
from builder.host.base import local_id
from builder.host.bases_lock import BasesLock
from builder.host.bootstrap import cached_stand_ins
from builder.host.connect import connect, wants_private
from builder.host.private import PrivateEngine, why_unavailable
from builder.index.indexes import Indexes
from builder.registry.client import Busy, Registry, Unreachable
from builder.registry.reference import Reference
from builder.spec.fields import ARCHES
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import Choice, select_base, select_target
from builder.spec.stack import MAIN_INDEX
from builder.spec.target import host_arch

Status = Literal["ok", "warning", "error", "skipped"]

_MIN_FREE_BYTES = 23 * 10**9  # What a cold build of a full stack is allowed at its peak.
_EMULATED_LATER = "emulation will be set up when it is needed"
_OWN_SOURCES = "their base's own sources"


@dataclass(frozen=True)
class DoctorItem:
    name: str
    status: Status
    detail: str
    fix: str = ""


def examine(project: Project, base: str | None = None, *, offline: bool = False) -> Iterator[DoctorItem]:
    """Yields the report. An item is an error if it would stop `gpubake image` for the host's CPU."""
    engine = None
    try:
        engine = connect(set_up=False, restart=False)
    except EngineError as error:
        yield from _no_engine(error)
    else:
        yield from _engine(engine)
    asks: dict[str, Callable[[], DoctorItem]] = {
        "apt": lambda: DoctorItem("apt", "ok", f"builds use {debian_mirror() or _OWN_SOURCES}"),
        "index": lambda: _index(project.spec),
        "base": lambda: _base(project.spec, BasesLock.of(project), base, engine),
    }
    for name, ask in asks.items():
        try:
            is_skipped = offline and name != "apt"
            yield DoctorItem(name, "skipped", "not asked, because of --offline") if is_skipped else ask()
        except GpubakeError as error:
            yield _failed(name, error)


def _failed(name: str, error: GpubakeError, status: Status = "error") -> DoctorItem:
    return DoctorItem(name, status, "; ".join([error.message, *error.details]), ", or ".join(error.ways_out))


def _no_engine(error: EngineError) -> Iterator[DoctorItem]:
    own = PrivateEngine()
    if why_unavailable() or not wants_private():
        yield _failed("engine", error)
        return
    stopped = f"the private engine in {own.home} has stopped; the next command starts it"
    absent = f"{error.message}; `gpubake image` will set up a private one in {own.home}"
    yield DoctorItem("engine", "ok", stopped if own.is_set_up() else absent)
    for arch in ARCHES:
        yield DoctorItem(arch, "ok", "native" if arch == host_arch() else _EMULATED_LATER)
    folder = next(path for path in (cache_dir(), *cache_dir().absolute().parents) if path.exists())
    yield _disk(shutil.disk_usage(folder).free, str(cache_dir()))


def _engine(engine: Engine) -> Iterator[DoctorItem]:
    yield DoctorItem("engine", "ok", _described(engine))
    try:
        yield from _builder(engine)
    except EngineError as error:
        yield _failed("buildkit", error)
    if engine.containerd_store:
        yield DoctorItem("store", "ok", "containerd")
    else:
        detail = "classic: a local image has an ID and no digest, and a changed layer resends all above it"
        fix = 'set "features": {"containerd-snapshotter": true} in its daemon.json'
        yield DoctorItem("store", "warning", detail, fix)
    for arch in ARCHES:
        if emulation.can_run(engine, arch):
            yield DoctorItem(arch, "ok", "native" if arch == engine.arch else "emulated")
        elif problem := emulation.why_unavailable(engine, arch):
            yield _failed(arch, problem, "warning")
        else:
            yield DoctorItem(arch, "ok", _EMULATED_LATER)
    yield _disk(engine.free_disk(), engine.data_folders[0])


def _described(engine: Engine) -> str:
    if engine.private:
        return f"Docker {engine.version}, private; its command is {engine.command[0]}"
    facts = [f"Docker {engine.version}", f"at {engine.host}"]
    facts += [f"context {engine.context}"] if engine.context != "default" else []
    facts += ["rootless"] if engine.rootless else []
    far = "" if engine.is_local else "; it does not see this machine's files, so --model is copied to it"
    return ", ".join(facts) + far


def _builder(engine: Engine) -> Iterator[DoctorItem]:
    """Yields what the builder in use is, and then what it cannot do, if anything."""
    builder = engine.builder(start=False)
    kind = "the engine's own" if builder.in_engine else f"`{builder.driver}`"
    if not builder.running and builder.driver == "remote":
        fix = "start its buildkitd, or choose another builder with `docker buildx use`"
        yield DoctorItem("buildkit", "error", f"the {kind} builder {builder.name} does not answer", fix)
        return
    if not builder.running:
        yield DoctorItem("buildkit", "ok", f"the {kind} builder {builder.name} starts with the first build")
        return
    yield DoctorItem("buildkit", "ok", f"{builder.buildkit}, in {kind} builder {builder.name}")
    if builder.classic:
        detail = "it cannot export a build cache"
        yield DoctorItem("builder", "warning", detail, "run `docker buildx create --use`")
    if not sees_loopback(engine, None):
        detail = (
            "the builder cannot reach this machine's loopback: apt, source builds and --via dockerfile "
            "cannot use an index, a mirror, a proxy or a build cache there"
        )
        yield DoctorItem("loopback", "warning", detail)


def _disk(free: int | None, folder: str) -> DoctorItem:
    if free is None:
        return DoctorItem("disk", "skipped", "the engine's disk cannot be seen from here")
    detail = f"{free / 1e9:.0f} GB free in {folder}"
    if free < _MIN_FREE_BYTES:
        fix = "run `gpubake clean --images`"
        return DoctorItem("disk", "warning", f"{detail}, which may be too little", fix)
    return DoctorItem("disk", "ok", detail)


def _index(spec: Spec) -> DoctorItem:
    indexes = Indexes(spec, select_target(spec, Choice()))
    url = indexes.location(MAIN_INDEX)
    if not indexes.listing(MAIN_INDEX, spec.stack.name):
        detail = f"{url} answers, and has no {spec.stack.name}"
        return DoctorItem("index", "warning", detail, "check pip's index-url")
    return DoctorItem("index", "ok", f"{url} answers")


def _base(spec: Spec, bases: BasesLock, requested: str | None, engine: Engine | None) -> DoctorItem:
    declared = select_base(spec, Choice(base=requested))
    wanted = bases.pinned(Reference.parse(declared.reference if declared else str(requested)))
    try:
        offered = Registry(attempts=1, timeout=10, mirrors=engine.mirrors if engine else ()).digest(wanted)
    except (Unreachable, Busy) as error:
        if engine and local_id(engine, wanted, engine.arch):
            plan = "the engine's copy"
        elif declared and declared.bootstrap and debian_mirror():
            cached = " and ".join(cached_stand_ins(declared.bootstrap))
            plan = f"the cached stand-in for {cached}" if cached else "a stand-in from the package mirror"
        else:
            raise
        return DoctorItem("base", "warning", f"{error.message}; `gpubake image` will use {plan}")
    note = "" if wanted.digest else ", not yet recorded"
    return DoctorItem("base", "ok", f"{wanted.pinned(offered)}{note}")
