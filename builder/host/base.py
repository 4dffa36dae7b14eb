"""A base image's digest, and what an undeclared base holds."""

import contextlib
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from builder import progress
from builder.cache import Cache
from builder.engine import containers
from builder.engine.engine import Engine
from builder.engine.network import sees_loopback
from builder.engine.uploads import registry_blobs, temporarily_loaded
from builder.errors import BadInput
from builder.host import emulation
from builder.host.apt_settings import suite_of
from builder.host.bases_lock import BasesLock
from builder.host.bootstrap import stand_in
from builder.registry.client import Busy, NotFound, Registry, Unreachable
from builder.registry.reference import Reference
from builder.spec.fields import Arch
from builder.spec.target import Base

log = logging.getLogger(__name__)

PINNED = "localhost/gpubake/pinned"
"""In a classic image store, the repository of gpubake's aliases for local bases."""
_FACTS = Cache("base-facts", dict[str, str])
_REACHED = Cache("bases-reached", bool)

_PROBE = r"""
. /etc/os-release
echo "system=$ID"
echo "suite=$VERSION_CODENAME"
echo "glibc=$(getconf GNU_LIBC_VERSION)"
echo "python=$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')"
echo "python_path=$(readlink -f "$(command -v python3)")"
echo "apt=$(command -v apt-get)"
echo "cuda=$(PATH=$PATH:/usr/local/cuda/bin nvcc --version | grep release)"
"""
# What `apt install python3` gives where the base has no Python yet.
_PYTHONS = {"bookworm": "3.11", "trixie": "3.13", "jammy": "3.10", "noble": "3.12"}


@dataclass(frozen=True, kw_only=True)
class PinnedBase:
    reference: str
    """What to write after FROM: NAME:TAG@DIGEST. In a classic image store, a tag made from a local ID."""
    name: str
    """The reference without its digest."""
    digest: str
    """The tag's digest, which may be that of a multi-arch index."""
    origin: Literal["registry", "local", "stand-in"]
    """Only the engine has a local image or a stand-in."""
    suite: str | None = None
    """Its Debian or Ubuntu release, if known."""


def pin_base(
    engine: Engine | None, bases: BasesLock, base: Base, arch: Arch, *, bootstrap: bool
) -> PinnedBase:
    """Returns the base by digest. With `bootstrap`, a stand-in is made if its registry does not answer."""
    reference = Reference.parse(base.reference)
    try:
        found = _pin(engine, bases, reference, arch, local_first=base.reference not in bases.declared)
    except (Unreachable, Busy) as error:
        if not (engine and bootstrap and base.bootstrap):
            ways_out = [*error.ways_out, "pass --base with a copy that this machine can reach"]
            message = f"cannot find the base {base.reference}"
            raise type(error)(message, details=[error.message], ways_out=ways_out) from None
        log.warning("%s, so a stand-in from the package mirror replaces %s", error.message, base.reference)
        name, image = stand_in(engine, base.bootstrap, arch)
        found = replace(_by_id(engine, Reference.parse(name), image["Id"]), origin="stand-in")
    suite = base.bootstrap or suite_of(base.reference, _FACTS.get(f"{found.digest} {arch}") or {})
    return replace(found, suite=suite)


def probe_base(engine: Engine, reference: str, arch: Arch, bases: BasesLock | None = None) -> Base:
    """Returns the glibc, Python and toolkit of an undeclared base, by running each digest once."""
    pinned = _pin(engine, bases, Reference.parse(reference), arch, local_first=True)
    if not (facts := _FACTS.get(key := f"{pinned.digest} {arch}")):
        log.info("Probing the base %s", reference)
        emulation.require(engine, arch)
        with contextlib.ExitStack() as borrowed:
            image, command = pinned.reference, ["sh", "-c", _PROBE]
            if pinned.origin == "registry" and not engine.containerd_store:
                # The classic store keeps one architecture under an index's digest, and refuses a second.
                image = str(Registry(mirrors=engine.mirrors).image(Reference.parse(image), arch).reference)
            if pinned.origin == "registry" and _can_pull(engine, Reference.parse(image)):
                pull(engine, image, arch)  # It stays, for the build that follows.
            elif pinned.origin == "registry":
                image = borrowed.enter_context(temporarily_pulled(engine, Reference.parse(image), arch))
            job = containers.ContainerConfig(image=image, arch=arch, command=command, seconds=300)
            outcome = containers.run(engine, job)
        if outcome.status != 0:
            raise engine.failure(f"probe the base {reference}", outcome.stderr)
        _FACTS.put(key, facts := dict(re.findall(r"^(\w+)=(.*)$", outcome.stdout, re.M)))
    return _base_from_facts(reference, facts)


def pull(engine: Engine, reference: str, arch: Arch) -> bool:
    """Pulls an image, and returns whether it is new to the engine under any name."""
    before = engine.image_ids()
    with progress.bar(f"Pulling {reference.partition('@')[0]}"):
        engine.docker("pull", "--quiet", f"--platform=linux/{arch}", reference, doing=f"pull {reference}")
    image = engine.image(reference)
    if image is None or image["Id"] in before:
        return False
    engine.remember(image["Id"], reference)
    return True


@contextlib.contextmanager
def temporarily_pulled(engine: Engine, reference: Reference, arch: Arch) -> Iterator[str]:
    """Yields a name by which the engine can run a registry's image. A new image is removed after."""
    if not _can_pull(engine, reference):
        with temporarily_loaded(engine, registry_blobs(reference, arch), str(reference)) as image_id:
            yield image_id
        return
    is_new = pull(engine, str(reference), arch)
    try:
        yield str(reference)
    finally:
        # An image goes with its last name, and the classic store may have had this one with none.
        if is_new or (engine.image(str(reference)) or {}).get("RepoTags"):
            engine.remove_image(str(reference))


def _can_pull(engine: Engine, reference: Reference) -> bool:
    return not reference.is_loopback or sees_loopback(engine, engine.context)


def _base_from_facts(reference: str, facts: dict[str, str]) -> Base:
    declare = "declare it under [bases] in constraints/"
    glibc = re.search(r"\d+\.\d+", facts.get("glibc", ""))
    if not glibc:
        raise BadInput(f"the base {reference} has no glibc, which GPU wheels need")
    python = facts.get("python") or (facts.get("apt") and _PYTHONS.get(facts.get("suite", "")))
    if not python:
        raise BadInput(f"the base {reference} has no python3", ways_out=["install one in it", declare])
    debians = facts.get("apt") and (not facts.get("python") or facts["python_path"].startswith("/usr/bin/"))
    cuda = re.search(r"release (\d+\.\d+)", facts.get("cuda", ""))
    return Base(
        reference=reference,
        glibc=glibc[0],
        python=python,
        packages=("python3", "python3-dev", "python3-venv") if debians else (),
        cuda=cuda[1] if cuda else None,
    )


def _pin(
    engine: Engine | None, bases: BasesLock | None, reference: Reference, arch: Arch, *, local_first: bool
) -> PinnedBase:
    # As for `docker build`, a name with no registry in it may be an image that was only ever built here.
    first = local_first and reference.host in ("", "localhost")
    if engine and first and (image_id := local_id(engine, reference, arch)):
        return _by_id(engine, reference, image_id)
    wanted = bases.pinned(reference) if bases else reference
    # With a copy at hand, a registry's Retry-After is not worth the wait.
    copy = local_id(engine, wanted, arch) if engine else None
    registry = Registry(attempts=1 if copy else 2, timeout=20, mirrors=engine.mirrors if engine else ())
    try:
        offered = wanted.digest or registry.digest(reference)
        # Once this machine has reached a digest it need not ask again, which keeps rebuilds off the network.
        if not _REACHED.get(key := f"{reference.full_name}@{offered} {arch}"):
            if arch not in (arches := registry.architectures(reference.pinned(offered))):
                has = " and ".join(arches) or "none"
                raise NotFound(f"{reference} has no image for {arch}; it has {has}")
            _REACHED.put(key, True)
    except (Unreachable, Busy) as error:
        if not (engine and copy):
            raise
        log.warning("%s, so the engine's own copy of %s is used", error.message, reference)
        return _by_id(engine, wanted, copy)
    digest = wanted.digest or (bases.record(reference, offered) if bases else offered)
    name = str(reference.tagged(reference.tag)) if reference.tag else reference.name
    return PinnedBase(reference=f"{name}@{digest}", name=name, digest=digest, origin="registry")


def local_id(engine: Engine, reference: Reference, arch: Arch) -> str | None:
    """Returns the ID of the engine's own copy, if that is an index or an image for `arch`."""
    image = engine.image(str(reference)) or {}
    kind = (image.get("Descriptor") or {}).get("mediaType", "")
    return image["Id"] if image.get("Architecture") == arch or "index" in kind or "list" in kind else None


def _by_id(engine: Engine, reference: Reference, image_id: str) -> PinnedBase:
    name = f"{reference.name}:{reference.tag or 'latest'}"
    spelled = f"{name}@{image_id}"
    if not engine.containerd_store:  # BuildKit takes no image ID, so a tag that spells it out stands in.
        with engine.errors(f"tag {reference}"):
            engine.client.api.tag(image_id, PINNED, tag := image_id.removeprefix("sha256:"))
        spelled = f"{PINNED}:{tag}"
    return PinnedBase(reference=spelled, name=name, digest=image_id, origin="local")
