"""`caches`: each lies under the mount and reaches a second container, and the venv is where it says."""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from builder.checks.live import kernels
from builder.checks.live.session import UNKNOWN_UID, ProbeSession, Results, Task, TaskResult
from builder.checks.report import Reporter, first_few
from builder.findings import Finding

_LOST = "it is lost with the container, so every start compiles or downloads again"
_finding = Reporter("caches")


class CacheFolder(NamedTuple):
    """Where a cache is, as a process in the container saw it."""

    name: str
    path: str
    fix: str
    unwritable: str | None
    file: str | None


def is_under(path: str, folder: str) -> bool:
    return PurePosixPath(path).is_relative_to(folder)


def folders(session: ProbeSession, stack: TaskResult) -> list[CacheFolder]:
    """Returns the folder that each library reports, and then any other that a cache variable names."""

    def folder(name: str, seen: Mapping[str, Any], variables: Mapping[str, str]) -> CacheFolder:
        settings = [f"{key}={session.mount}/{value}".removesuffix("/.") for key, value in variables.items()]
        fix = f"set {' and '.join(settings)}" if settings else f"point it under {session.mount}"
        return CacheFolder(name, seen["folder"], fix, seen.get("unwritable"), seen.get("file"))

    declared = session.spec.image.caches
    found = [
        folder(f"the {name} cache", seen, declared[name].variables if name in declared else {})
        for name, seen in stack.seen.get("caches", {}).items()
        if "folder" in seen
    ]
    said = [each.path for each in found]
    for variable, seen in stack.seen.get("variables", {}).items():
        if "folder" in seen and seen["folder"] not in said:
            found.append(folder(variable, seen, {variable: session.cache_variables[variable]}))
    return found


def judge(session: ProbeSession, first: Results, second: Results, token: str) -> Iterator[Finding]:
    """Yields what is wrong with the caches, as two containers on one volume saw."""
    stack = first["stack"]
    yield from _venv(session, first["survey"])
    if "strays" not in stack.seen:
        yield _finding("skipped", f"the process that was to find the caches {stack.ending or 'ended early'}")
        return
    made = {task: first[task].seen["artefact"] for task in first if first[task].seen.get("artefact")}
    compiled = [posixpath.dirname(each["path"]) for each in made.values()]
    found = list(_judge_folders(session, stack, second["read"], token, compiled))
    yield from found
    for task, kernel in made.items():
        # A cache that is already known to be lost needs no second finding.
        if not any(kernel["path"].startswith(f"{folder}/") for each in found for folder in each.files):
            name, mount = task.removeprefix("compile "), stack.seen["mount"]["folder"]
            yield from _reuse(session, name, kernel, second[task], mount)


def _judge_folders(
    session: ProbeSession, stack: TaskResult, read: TaskResult, token: str, compiled: list[str]
) -> Iterator[Finding]:
    """`compiled` is the folders that the check's own kernels went to. `_reuse` reports on those."""
    mount, found = stack.seen["mount"]["folder"], folders(session, stack)
    inside = [folder for folder in found if is_under(folder.path, mount)]
    outside = [folder for folder in found if folder not in inside]
    if outside and not _closed_mount(session, stack):
        named = first_few((f"{folder.name} ({folder.path})" for folder in outside), 9)
        message = f"outside the mount {session.mount}: {named}"
        fix = "; ".join(dict.fromkeys(folder.fix for folder in outside))
        yield _finding(session.broken_promise, message, _LOST, fix, *_whose(stack, outside))
    yield from unwritable(session, stack, "caches", "by the image's user")
    if lost := [f for f in inside if not f.unwritable and read.seen.get(f"{f.path}/{token}") != token]:
        message = f"a second container does not see what the first wrote to {first_few(f.name for f in lost)}"
        fix = f"remove the image's VOLUME that lies under {session.mount}"
        yield _finding("error", message, _LOST, fix, *_whose(stack, lost))
    lock, caches = session.inventory.lock, session.spec.image.caches.values()
    used = {name for cache in caches if not lock or cache.is_used(lock) for name in cache.variables}
    unset = [name for name, seen in stack.seen["variables"].items() if name in used and not seen["answer"]]
    if session.venv and unset:
        message = f"{first_few(unset)} {'are' if unset[1:] else 'is'} declared, and not set in the image"
        why = "the library's default may lie outside the mount"
        yield _finding("warning", message, why, "build the image again with these constraints")
    explained = [*compiled, *(folder.path for folder in outside)]
    if strays := [path for path in stack.seen["strays"] if not any(is_under(path, f) for f in explained)]:
        message = f"importing the stack wrote {first_few(strays)}, outside the mount {session.mount}"
        why = "that may be a cache that constraints/ does not know"
        yield _finding("warning", message, why, "declare its variable under [image.caches]", files=strays)


def _whose(stack: TaskResult, caches: list[CacheFolder]) -> tuple[tuple[str, ...], list[str]]:
    """Returns the packages and the files of a finding about these caches."""
    return stack.packages(each.file for each in caches), [each.path for each in caches]


def unwritable(session: ProbeSession, stack: TaskResult, check: str, by_whom: str) -> Iterator[Finding]:
    """Yields a finding for caches that cannot be written: those under the mount or, for `user`, any."""
    mount = stack.seen["mount"]["folder"]
    found = [folder for folder in folders(session, stack) if folder.unwritable]
    if not found and (reason := _closed_mount(session, stack)):
        found = [CacheFolder("the mount", mount, fix="", unwritable=reason, file=None)]
    if stuck := [folder for folder in found if check == "user" or is_under(folder.path, mount)]:
        moves = [folder.fix for folder in stuck if not is_under(folder.path, mount)]
        opens = f"chmod 1777 {session.mount} and what lies in it, and chmod o+x each folder above it"
        message = f"{first_few(f.name for f in stuck)} cannot be written {by_whom}: {stuck[0].unwritable}"
        why = "the first kernel that is compiled fails, or is lost with the container"
        fix = "; ".join([*dict.fromkeys(moves), *([opens] if len(moves) < len(stuck) else [])])
        severity = "error" if check == "caches" else session.broken_promise
        yield Reporter(check)(severity, message, why, fix, *_whose(stack, stuck))


def _closed_mount(session: ProbeSession, stack: TaskResult) -> str | None:
    """Returns why the mount cannot be written. The start-up hook hides that, by moving the caches out."""
    return stack.seen["mount"].get("unwritable") if session.venv else None


def _reuse(session: ProbeSession, name: str, made: Any, second: TaskResult, mount: str) -> Iterator[Finding]:
    """Yields a finding if the second container did not reuse the kernel that the first `made`."""
    path, found, program = made["path"], second.seen.get("artefact"), session.spec.smoke.kernels.get(name)
    failed = second.ending or any(step and step.get("status") for step in second.seen.values())
    if made == found and not failed:
        return
    if not is_under(path, mount):
        problem, fix = "it lies outside the mount", f"point that cache under {mount}"
    elif found and found["path"] != path:
        problem = f"the second compiled {found['path']}"
        fix = "take what differs between containers, such as the host name, out of its cache key"
    else:
        problem = "it failed there" if failed else "the second compiled it again"
        fix = f"see that nothing empties or hides {path}"
    message = f"a second container did not reuse the kernel that {name} compiled: {problem}"
    severity = "error" if is_under(path, mount) else session.broken_promise
    packages = [program.package] if program else []
    yield _finding(severity, message, "every start compiles it again", fix, packages, [path])


def _venv(session: ProbeSession, survey: TaskResult) -> Iterator[Finding]:
    venv, prefix, on_path = session.venv, survey.seen.get("prefix"), survey.seen.get("python on path")
    if venv and prefix and prefix != venv:
        message = f"the venv is at {prefix}, and the image declares {venv}"
        why = "its path is part of some caches' keys, so kernels that other images compiled are not found"
        fix = f"keep it at {venv}, or set `venv` under [image] and build again"
        yield _finding("error", message, why, fix, files=[prefix])
    elif venv and prefix and not is_under(on_path or "", venv):
        message = f"python3 is {on_path or 'not on PATH'}, and the venv is {venv}"
        why = "commands in the container do not see the stack"
        yield _finding("error", message, why, f"put {venv}/bin first on PATH", files=[f"{venv}/bin/python3"])


def judge_baked(session: ProbeSession) -> Iterator[Finding]:
    """Yields findings unless an unknown UID finds the baked kernels under an empty volume."""
    lock = session.inventory.lock
    if lock is None or not session.spec.bakes(lock.target):
        return
    baked_for = session.spec.gpus.get(lock.target.gpu or "")
    if baked_for is None or baked_for.sm != session.sm:
        message = f"its kernels are baked for {lock.target.gpu}, so {session.gpu} compiles its own"
        yield _finding("warning", message, fix=f"build it with --gpu {session.gpu}")
        return
    tasks = {
        name: Task("toolkit.without_compiling", {**task.arguments, "mount": session.mount}, task.steps)
        for name, task in kernels.tasks(session, "baked").items()
    }
    with session.volume(len(tasks) + 2) as volume:
        results = session.run(tasks, volume=volume, user=UNKNOWN_UID)
    for name, result in sorted(results.items()):
        yield from (replace(each, check="caches") for each in kernels.judge(session, name, result, "baked"))
    if compiled := sorted({path for result in results.values() for path in result.seen.get("compiled", ())}):
        names = first_few(map(posixpath.basename, compiled))
        message = f"baked kernels were compiled again under an empty volume: {names}"
        why = "the first start takes as long as if nothing were baked"
        fix = "build the image again, and keep the cache variables as it sets them"
        yield _finding("error", message, why, fix, files=compiled)
