"""A lock in the formats of other tools."""

import json
import logging
import os
import re
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import tomlkit
from packaging.pylock import Pylock

from builder.address import HIDDEN, PUBLIC, Address
from builder.cache import Cache
from builder.dockerfile.patches import patches_for
from builder.http import CONNECTIONS
from builder.index.indexes import Indexes
from builder.index.settings import index_variable
from builder.resolve.locks import compute_lock
from builder.resolve.options import LockOptions
from builder.spec.lock import Lock, LockedPackage
from builder.spec.project import Project
from builder.spec.stack import MAIN_INDEX, SUPPLIED
from builder.spec.target import Target

if TYPE_CHECKING:
    from builder.dockerfile.folder import DockerfileFolder

log = logging.getLogger(__name__)


def export(project: Project, target: Target, form: str, options: LockOptions) -> str:
    """`export`: returns the target's lock as text in the format `form`. Writes only to the cache."""
    lock = compute_lock(project, target, options)
    if form == "cyclonedx":
        from builder.release.contents import lock_contents
        from builder.release.sbom import sbom

        contents = lock_contents(lock, Indexes(project.spec, lock.target, options.offline))
        return sbom(lock, patches_for(project.spec, lock).values(), contents)
    if form == "bake":
        return _bake(project, lock, options)
    _warn_of_what_is_lost(lock)
    return _FOR_INSTALLERS[form](lock, Indexes(project.spec, lock.target, options.offline))


def _warn_of_what_is_lost(lock: Lock) -> None:
    for runtime in lock.private_runtimes:
        log.warning(
            "other installers will not give %s its private %s, so it will not import",
            runtime.package,
            runtime.library,
        )
    for clash in lock.clashes:
        log.warning("other installers may not keep %s's copy of %s", clash.winner, ", ".join(clash.paths[:3]))
    for package in lock.packages:
        if package.source:
            log.warning("other installers will build %s apart from the locked packages", package.name)
        if package.tree and package.source:
            settings = [f"{name}={value}" for name, value in package.source.env.items()]
            if settings:
                log.warning("to build %s as gpubake does, set %s", package.name, shlex.join(settings))
            if package.index == SUPPLIED and not package.tree.url:
                log.warning("%s is given as an archive of its tree in this machine's cache", package.name)
            if package.tree.editable:
                log.warning("other installers will not make %s editable", package.name)


def _url(indexes: Indexes, package: LockedPackage) -> str:
    """Returns the file's URL, which holds no credentials."""
    if not indexes.is_remote(package):
        return indexes.fetch(package).as_uri()
    address = Address.parse(indexes.locate(package).url, f"the URL of {package.filename}")
    address.public = True  # The index's tokens have stand-ins already, and the rest is the file's place.
    url, hidden = re.subn(rf"{re.escape(HIDDEN)}\w+", HIDDEN, str(address))
    if hidden:
        log.warning(
            "the URLs of the index %s have %s for what may be a token; if its path holds none, end its "
            "address with #%s, in constraints/ or in %s",
            *(package.index, HIDDEN, PUBLIC, index_variable(package.index)),
        )
    return url


def _pylock(lock: Lock, indexes: Indexes) -> str:
    def entry(package: LockedPackage) -> dict[str, Any]:
        source, tree = package.source, package.tree
        if tree:
            inner = {"subdirectory": tree.subdirectory} if tree.subdirectory else {}
            if tree.url:
                return {
                    "name": package.name,
                    "vcs": {"type": "git", "url": tree.url, "commit-id": tree.commit, **inner},
                }
            archive = {"url": _url(indexes, package), "hashes": {"sha256": package.sha256}, **inner}
            return {"name": package.name, "archive": archive}
        if source and source.git:
            return {
                "name": package.name,
                "vcs": {"type": "git", "url": source.git, "commit-id": source.commit},
            }
        file = {
            "name": package.filename,
            "url": _url(indexes, package),
            "size": package.size,
            "hashes": {"sha256": package.sha256},
        }
        named = {"name": package.name, "version": package.version}
        return named | ({"sdist": file} if source else {"wheels": [file]})

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        packages = list(pool.map(entry, lock.packages))
    target = lock.target
    document = {
        "lock-version": "1.0",
        "environments": [f"sys_platform == 'linux' and platform_machine == '{target.machine}'"],
        "requires-python": f"=={target.python}.*",
        "created-by": "gpubake",
        "packages": packages,
    }
    return tomlkit.dumps(Pylock.from_dict(document).to_dict())


def _requirements(lock: Lock, indexes: Indexes) -> str:
    """Returns hashed requirements. A package of any index but the main one is given by URL."""
    lines = [f"# {lock.target}, Python {lock.target.python}. Install with --no-deps --require-hashes."]
    for package in lock.packages:
        if tree := package.tree:
            inner = f"#subdirectory={quote(tree.subdirectory)}" if tree.subdirectory else ""
            if tree.url:
                lines.append(f"{package.name} @ git+{tree.url}@{tree.commit}{inner}")
            else:
                lines.append(
                    f"{package.name} @ {_url(indexes, package)}{inner} --hash=sha256:{package.sha256}"
                )
            continue
        if package.source and package.source.git:
            lines.append(f"{package.name} @ git+{package.source.git}@{package.source.commit}")
            continue
        pin = f"=={package.version}" if package.index == MAIN_INDEX else f" @ {_url(indexes, package)}"
        lines.append(f"{package.name}{pin} --hash=sha256:{package.sha256}")
    return "".join(f"{line}\n" for line in lines)


def _bake(project: Project, lock: Lock, options: LockOptions) -> str:
    """Returns a bake file for the lock's architecture, to be run from the project's folder."""
    from builder.dockerfile.folder import plan_folders

    (folder,) = plan_folders(project, [lock], one_off=options.one_off, offline=options.offline)
    named = {n: os.path.relpath(root, project.root.resolve()) for n, root in folder.context.projects.items()}
    target = lock.target
    name = target.name.replace(".", "_")
    build = {
        "context": str(_build_context(project, folder)),
        **({"contexts": named} if named else {}),
        "platforms": [target.platform],
        "tags": [f"{target.stack}:{target.name}"],
    }
    return json.dumps({"group": {"default": {"targets": [name]}}, "target": {name: build}}, indent=2) + "\n"


def _build_context(project: Project, folder: "DockerfileFolder") -> Path:
    """Returns the project's Dockerfile folder if it is up to date, and otherwise a copy in the cache."""
    if not folder.differences():
        return folder.path.relative_to(project.root)
    path = Cache("bake-contexts", str).path(folder.context.checksum).resolve()
    replace(folder, path=path).write()
    os.utime(path)  # The cache evicts by this date.
    log.warning(
        "%s is missing or stale, so the bake file names a copy in the cache. Run `gpubake render` with the "
        "same options and export again, or pass --allow=fs.read=%s to `docker buildx bake`",
        folder.path,
        path,
    )
    return path


_FOR_INSTALLERS: dict[str, Callable[[Lock, Indexes], str]] = {
    "pylock": _pylock,
    "requirements": _requirements,
}
