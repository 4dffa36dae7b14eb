"""A lock in the formats of other tools."""

import json
import logging
import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any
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
    return (_pylock if form == "pylock" else _requirements)(
        lock, Indexes(project.spec, lock.target, options.offline)
    )


def _warn_of_what_is_lost(lock: Lock) -> None:
    for runtime in lock.private_runtimes:
        message = "other installers will not give %s its private %s, so it will not import"
        log.warning(message, runtime.package, runtime.library)
    for clash in lock.clashes:
        log.warning("other installers may not keep %s's copy of %s", clash.winner, ", ".join(clash.paths[:3]))
    for package in lock.packages:
        if package.source:
            log.warning("other installers will build %s apart from the locked packages", package.name)
        if package.tree and package.source:
            if settings := [f"{name}={value}" for name, value in package.source.env.items()]:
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
        named, tree = {"name": package.name}, package.tree
        inner = {"subdirectory": tree.subdirectory} if tree and tree.subdirectory else {}
        if package.repository:
            url, commit = package.repository
            return {**named, "vcs": {"type": "git", "url": url, "commit-id": commit, **inner}}
        file: dict[str, Any] = {"url": _url(indexes, package), "hashes": {"sha256": package.sha256}}
        if tree or package.url:
            return {**named, "archive": file | inner}
        file |= {"name": package.filename, "size": package.size}
        return {
            **named,
            "version": package.version,
            **({"sdist": file} if package.source else {"wheels": [file]}),
        }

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
        tree, hashed = package.tree, f" --hash=sha256:{package.sha256}"
        inner = f"#subdirectory={quote(tree.subdirectory)}" if tree and tree.subdirectory else ""
        if package.repository:
            lines.append(f"{package.name} @ git+{'@'.join(package.repository)}{inner}")
        elif package.index == MAIN_INDEX and not tree:
            lines.append(f"{package.name}=={package.version}{hashed}")
        else:
            lines.append(f"{package.name} @ {_url(indexes, package)}{inner}{hashed}")
    return "".join(f"{line}\n" for line in lines)


def _bake(project: Project, lock: Lock, options: LockOptions) -> str:
    """Returns a bake file for the lock's architecture, to be run from the project's folder."""
    from builder.dockerfile.folder import plan_folders

    (folder,) = plan_folders(project, [lock], one_off=options.one_off, offline=options.offline)
    if folder.differences():
        context = Cache("bake-contexts", str).path(folder.context.checksum).resolve()
        replace(folder, path=context).write()
        os.utime(context)  # The cache evicts by this date.
        log.warning(
            "%s is missing or stale, so the bake file names a copy in the cache. Run `gpubake render` with "
            "the same options and export again, or pass --allow=fs.read=%s to `docker buildx bake`",
            *(folder.path, context),
        )
    else:
        context = folder.path.relative_to(project.root)
    named = {n: os.path.relpath(root, project.root.resolve()) for n, root in folder.context.projects.items()}
    target, name = lock.target, lock.target.name.replace(".", "_")
    build = {
        "context": str(context),
        **({"contexts": named} if named else {}),
        "platforms": [target.platform],
        "tags": [f"{target.stack}:{target.name}"],
    }
    return json.dumps({"group": {"default": {"targets": [name]}}, "target": {name: build}}, indent=2) + "\n"
