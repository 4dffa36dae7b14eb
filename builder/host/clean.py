"""Removing what gpubake made, and nothing else."""

import logging
import math
import shutil
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

from docker.errors import APIError

from builder import cache, owned
from builder.engine import containers, ledger
from builder.engine.buildx import prune
from builder.engine.engine import Engine
from builder.errors import DiskError, EngineError
from builder.files import cache_dir
from builder.host.base import PINNED
from builder.host.connect import connect, names_engine, open_private
from builder.host.private import PrivateEngine, why_unavailable
from builder.index.settings import index_cache_dir
from builder.registry.reference import Reference

log = logging.getLogger(__name__)

_OWN_MOUNTS = {"type": "exec.cachemount", "description~": "with.id...gpubake-"}
_ABOUT_IMAGES = (
    "blobs",
    "builds",
    "bytecode",
    "scratch",
    "stage-outputs",
    "systems",
    "tools",
    "written-layers",
)
"""The kinds of cache entries that `clean --images` removes."""


def clean(*, images_only: bool) -> Iterator[str]:
    """Yields a line for each thing that was removed or had to stay."""
    out_of_reach = yield from _clean_engines(images_only)
    for root in dict.fromkeys((cache_dir(), index_cache_dir())):
        store = root / cache.STORE
        try:
            if removed := _clean_store(store, images_only, keep_ledger=out_of_reach):
                yield f"removed {', '.join(removed)} from {store}"
        except OSError as error:
            raise DiskError(f"cannot remove {error.filename} from {store}: {error.strerror}") from None
        others = sorted(each.name for each in root.glob("*") if not owned.is_owned(each))
        if others and not images_only:
            listed = ", ".join(others[:8]) + (f" and {len(others) - 8} more" if len(others) > 8 else "")
            log.info("Left %s in %s: not marked as gpubake's own", listed, root)


def _clean_store(store: Path, images_only: bool, *, keep_ledger: bool) -> list[str]:
    """Returns the names of the removed folders."""
    if not owned.is_owned(store):
        return []
    before = {path for pattern in ("*/", f"{cache.FOLDER}/*/") for path in store.glob(pattern)}
    if images_only:
        for path in before:
            if path.name.rpartition("-")[0] in _ABOUT_IMAGES and not path.is_symlink():
                shutil.rmtree(path)
    elif keep_ledger:
        owned.empty(store, keep=ledger.FOLDER)
    else:
        owned.remove(store)
    return sorted(path.name for path in before if not path.exists() and (images_only or path.parent == store))


def _clean_engines(images_only: bool) -> Generator[str, None, bool]:
    """Returns whether an engine that the user named was out of reach."""
    own = PrivateEngine()
    if images_only and own.is_set_up() and not why_unavailable():
        own.start()
        yield from _remove_own_objects(open_private(own))
    users = None
    try:
        users = connect(set_up=False, restart=False)
    except EngineError as error:
        if names_engine():  # Otherwise the user has no engine, and there is nothing in it to remove.
            yield f"left gpubake's images, and its list of them, because {error.message}"
    if users and users.host != f"unix://{own.socket}":
        yield from _remove_own_objects(users)
    if not images_only and not why_unavailable():
        had_engine, emulators = own.exists(), own.emulators()
        own.remove()
        if had_engine:
            yield f"removed the private engine in {own.home}, with its images"
        for arch in emulators:
            yield f"removed {arch} emulation from the kernel"
    return users is None and names_engine()


def _remove_own_objects(engine: Engine) -> Iterator[str]:
    if count := containers.remove_expired(engine, now=math.inf):
        yield f"removed {count} of gpubake's containers and volumes from {engine.host}"
    yield from _remove_images(engine)
    # BuildKit does not record whose build a layer was, so in a cache that is shared only our mounts go.
    prune(engine, {} if engine.private else _OWN_MOUNTS, engine.context)
    if engine.private:
        yield f"emptied the build cache of {engine.host}"
    else:
        yield f"left the shared build cache of {engine.host}; `docker builder prune` removes everyone's"
    try:
        builder = engine.builder(start=False)
        if not builder.in_engine:
            if builder.running:
                prune(engine, _OWN_MOUNTS)
            yield f"left the shared build cache of {builder.name}; `docker buildx prune` removes everyone's"
    except EngineError as error:
        yield f"left the build cache of the builder in use: {error.message}"


def _remove_images(engine: Engine) -> Iterator[str]:
    """Removes gpubake's images. An image that the user has tagged or is running stays."""
    api, count = engine.client.api, 0
    with engine.errors("remove gpubake's images"):
        for image in api.images():
            image_id, names = image["Id"], _names(image)
            own = ledger.own_names(engine.info["ID"], image_id, names)
            if own is not None and api.containers(all=True, filters={"ancestor": image_id}):
                yield f"left {image_id}, because a container uses it"
                continue
            if own is None:
                # An image goes with its last name, so the user's keeps gpubake's alias if it has no other.
                aliases = [name for name in names if name.startswith(ledger.OWN_NAMES)]
                keeps_it = len(aliases) == len(names) and all(n.startswith(PINNED) for n in aliases)
                doomed = [] if keeps_it else aliases
            elif theirs := [name for name in names if name not in own]:
                yield f"left {image_id}, because it is also named {', '.join(theirs)}"
                doomed = own
            else:
                doomed = [image_id]
            for reference in doomed:
                try:
                    api.remove_image(reference, force=reference == image_id, noprune=True)
                    count += 1
                except APIError as error:
                    yield f"left {reference}: {error.explanation}"
    if count:
        yield f"removed {count} of gpubake's images from {engine.host}"


def _names(image: Mapping[str, Any]) -> list[str]:
    """Returns an image's tags, and its NAME@DIGEST in each repository where it has no tag."""
    tags = [each for each in image["RepoTags"] or () if "<none>" not in each]
    tagged = {Reference.parse(each).name for each in tags}
    digests = (each for each in image["RepoDigests"] or () if "<none>" not in each)
    return [*tags, *(each for each in digests if Reference.parse(each).name not in tagged)]
