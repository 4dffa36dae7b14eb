"""`caches`: each lies under the mount and reaches a second container, and the venv is where it says."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from builder.checks.live import kernels
from builder.checks.live.session import UNKNOWN_UID, ProbeSession, TaskResult, is_under
from builder.checks.report import first_few
from builder.findings import Finding

_LOST = "it is lost with the container, so every start compiles or downloads again"


@dataclass(frozen=True, kw_only=True)
class CacheFolder:
    """Where a cache is, as a process in the container saw it."""

    name: str
    path: str
    fix: str
    unwritable: str | None
    file: str | None


def folders(session: ProbeSession, stack: TaskResult) -> list[CacheFolder]:
    """Returns the folder that each library reports, and then any other that a cache variable names."""
    found: list[CacheFolder] = []

    def add(name: str, seen: Mapping[str, Any], variables: Mapping[str, str]) -> None:
        settings = [f"{key}={session.mount}/{value}".removesuffix("/.") for key, value in variables.items()]
        fix = f"set {' and '.join(settings)}" if settings else f"point it under {session.mount}"
        path, unwritable, file = seen["folder"], seen.get("unwritable"), seen.get("file")
        found.append(CacheFolder(name=name, path=path, fix=fix, unwritable=unwritable, file=file))

    declared = session.spec.image.caches
    for name, seen in stack.seen.get("caches", {}).items():
        if "folder" in seen:
            add(f"the {name} cache", seen, declared[name].variables if name in declared else {})
    said = [folder.path for folder in found]
    for variable, value in (pair for cache in declared.values() for pair in cache.variables.items()):
        seen = stack.seen.get("variables", {}).get(variable, {})
        if "folder" in seen and seen["folder"] not in said:
            add(variable, seen, {variable: value})
    return found


def judge_second(
    session: ProbeSession,
    first: Mapping[str, TaskResult],
    second: Mapping[str, TaskResult],
    token: str,
    names: Sequence[str],
) -> Iterator[Finding]:
    """Yields what is wrong with the caches, as two containers on one volume saw. Both compiled `names`."""
    stack = first["stack"]
    paths = {name: first[f"compile {name}"].seen["artefact"]["path"] for name in names}
    compiled = [posixpath.dirname(path) for path in paths.values()]
    found = list(_judge(session, first["survey"], stack, token, second["read"], compiled))
    yield from found
    for name, path in paths.items() if "strays" in stack.seen else ():
        # A cache that is already known to be lost needs no second finding.
        if not any(path.startswith(f"{folder}/") for each in found for folder in each.files):
            task, mount = f"compile {name}", stack.seen["mount"]["folder"]
            yield from _reuse(session, name, first[task], second[task], mount)


def _judge(
    session: ProbeSession,
    survey: TaskResult,
    stack: TaskResult,
    token: str,
    read: TaskResult,
    compiled: Sequence[str],
) -> Iterator[Finding]:
    """`compiled` is the folders that the check's own kernels went to. `_reuse` reports on those."""
    yield from _venv(session, survey)
    if "strays" not in stack.seen:
        message = f"the process that was to find the caches {stack.ending or 'ended early'}"
        yield Finding(check="caches", severity="skipped", message=message)
        return
    mount, found = stack.seen["mount"]["folder"], folders(session, stack)
    inside = [folder for folder in found if is_under(folder.path, mount)]
    # Only an image of gpubake's promises one mount. Another's owner may well mount several.
    outside = [folder for folder in found if folder not in inside]
    if outside and not _closed_mount(session, stack):
        yield Finding(
            check="caches",
            severity="error" if session.venv else "warning",
            message=f"outside the mount {session.mount}: "
            + first_few((f"{f.name} ({f.path})" for f in outside), 9),
            packages=stack.packages(folder.file for folder in outside),
            files=tuple(dict.fromkeys(folder.path for folder in outside)),
            why=_LOST,
            fix="; ".join(dict.fromkeys(folder.fix for folder in outside)),
        )
    yield from unwritable(session, stack, "caches", "by the image's user")
    if lost := [f for f in inside if not f.unwritable and read.seen.get(f"{f.path}/{token}") != token]:
        yield Finding(
            check="caches",
            severity="error",
            message="a second container does not see what the first wrote "
            f"to {first_few(f.name for f in lost)}",
            packages=stack.packages(folder.file for folder in lost),
            files=tuple(folder.path for folder in lost),
            why=_LOST,
            fix=f"remove the image's VOLUME that lies under {session.mount}",
        )
    lock, caches = session.inventory.lock, session.spec.image.caches.values()
    used = {name for cache in caches if not lock or cache.is_used(lock) for name in cache.variables}
    unset = [name for name, seen in stack.seen["variables"].items() if name in used and not seen["answer"]]
    if session.venv and unset:
        yield Finding(
            check="caches",
            severity="warning",
            message=f"{first_few(unset)} {'is' if len(unset) == 1 else 'are'} declared, "
            "and not set in the image",
            why="the library's default may lie outside the mount",
            fix="build the image again with these constraints",
        )
    explained = [*compiled, *(folder.path for folder in outside)]
    if strays := [path for path in stack.seen["strays"] if not any(is_under(path, f) for f in explained)]:
        yield Finding(
            check="caches",
            severity="warning",
            message=f"importing the stack wrote {first_few(strays)}, outside the mount {session.mount}",
            files=tuple(strays),
            why="that may be a cache that constraints/ does not know",
            fix="declare its variable under [image.caches]",
        )


def unwritable(session: ProbeSession, stack: TaskResult, check: str, by_whom: str) -> Iterator[Finding]:
    """Yields a finding for caches that cannot be written: those under the mount or, for `user`, any."""
    mount = stack.seen["mount"]["folder"]
    found = [folder for folder in folders(session, stack) if folder.unwritable]
    if not found and (reason := _closed_mount(session, stack)):
        found = [CacheFolder(name="the mount", path=mount, fix="", unwritable=reason, file=None)]
    if stuck := [folder for folder in found if check == "user" or is_under(folder.path, mount)]:
        moves = [folder.fix for folder in stuck if not is_under(folder.path, mount)]
        opens = f"chmod 1777 {session.mount} and what lies in it, and chmod o+x each folder above it"
        yield Finding(
            check=check,
            severity="error" if session.venv or check == "caches" else "warning",
            message=f"{first_few(f.name for f in stuck)} cannot be written {by_whom}: {stuck[0].unwritable}",
            packages=stack.packages(folder.file for folder in stuck),
            files=tuple(dict.fromkeys(folder.path for folder in stuck)),
            why="the first kernel that is compiled fails, or is lost with the container",
            fix="; ".join([*dict.fromkeys(moves), *([opens] if len(moves) < len(stuck) else [])]),
        )


def _closed_mount(session: ProbeSession, stack: TaskResult) -> str | None:
    """Returns why the mount cannot be written. The start-up hook hides that, by moving the caches out."""
    return stack.seen["mount"].get("unwritable") if session.venv else None


def _reuse(
    session: ProbeSession, name: str, first: TaskResult, second: TaskResult, mount: str
) -> Iterator[Finding]:
    """Yields a finding if the second container did not reuse the kernel that the first compiled."""
    made, found = first.seen["artefact"], second.seen.get("artefact")
    program = session.spec.smoke.kernels.get(name)
    failed = second.ending or next((v["output"] for v in second.seen.values() if v and v.get("status")), None)
    if made == found and failed is None:
        return
    if not is_under(made["path"], mount):
        problem, fix = "it lies outside the mount", f"point that cache under {mount}"
    elif found and found["path"] != made["path"]:
        problem = f"the second compiled {found['path']}"
        fix = "take what differs between containers, such as the host name, out of its cache key"
    else:
        problem = "it failed there" if failed is not None else "the second compiled it again"
        fix = f"see that nothing empties or hides {made['path']}"
    yield Finding(
        check="caches",
        severity="error" if session.venv or is_under(made["path"], mount) else "warning",
        message=f"a second container did not reuse the kernel that {name} compiled: {problem}",
        packages=(program.package,) if program else (),
        files=(made["path"],),
        why="every start compiles it again",
        fix=fix,
    )


def _venv(session: ProbeSession, survey: TaskResult) -> Iterator[Finding]:
    prefix, on_path = survey.seen.get("prefix"), survey.seen.get("python on path")
    if not session.venv or not prefix:
        return
    if prefix != session.venv:
        yield Finding(
            check="caches",
            severity="error",
            message=f"the venv is at {prefix}, and the image declares {session.venv}",
            files=(prefix,),
            why="its path is part of some caches' keys, so kernels that other images compiled are not found",
            fix=f"keep it at {session.venv}, or set `venv` under [image] and build again",
        )
    elif not is_under(on_path or "", session.venv):
        yield Finding(
            check="caches",
            severity="error",
            message=f"python3 is {on_path or 'not on PATH'}, and the venv is {session.venv}",
            files=(f"{session.venv}/bin/python3",),
            why="commands in the container do not see the stack",
            fix=f"put {session.venv}/bin first on PATH",
        )


def judge_baked(session: ProbeSession) -> Iterator[Finding]:
    """Yields findings unless an unknown UID finds the baked kernels under an empty volume."""
    lock = session.inventory.lock
    if lock is None or not session.spec.bakes(lock.target):
        return
    baked_for = session.spec.gpus.get(lock.target.gpu or "")
    if baked_for is None or baked_for.sm != session.sm:
        yield Finding(
            check="caches",
            severity="warning",
            message=f"its kernels are baked for {lock.target.gpu}, so {session.gpu} compiles its own",
            fix=f"build it with --gpu {session.gpu}",
        )
        return
    tasks = {
        name: replace(
            task, call="toolkit.without_compiling", arguments={**task.arguments, "mount": session.mount}
        )
        for name, task in kernels.tasks(session, "baked").items()
    }
    with session.volume(len(tasks) + 2) as volume:
        results = session.run(tasks, volume=volume, user=UNKNOWN_UID)
    for name, result in sorted(results.items()):
        yield from (replace(each, check="caches") for each in kernels.judge(session, name, result, "baked"))
    if compiled := sorted({path for result in results.values() for path in result.seen.get("compiled", ())}):
        yield Finding(
            check="caches",
            severity="error",
            message="baked kernels were compiled again under an empty volume: "
            + first_few(path.rpartition("/")[2] for path in compiled),
            files=tuple(compiled),
            why="the first start takes as long as if nothing were baked",
            fix="build the image again, and keep the cache variables as it sets them",
        )
