"""`user`: the stack works for a UID with no passwd entry, on a read-only root, and in a real home."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from builder.checks.live import caches, imports, kernels
from builder.checks.live.session import OWN_HOME, UNKNOWN_UID, ProbeSession, Task, TaskResult, is_under
from builder.checks.report import first_few
from builder.findings import Finding

_ROOTS_HOME = "/root"
_WHO = "as an unknown UID on a read-only root"
_WHY = "Kubernetes, OpenShift and Slurm often run containers that way"


def run(
    session: ProbeSession,
    usual: Mapping[str, TaskResult],
    other_uid: Mapping[str, TaskResult],
    compilers: Mapping[str, Task],
) -> Iterator[Finding]:
    """Yields what failed for `other_uid`, and worked for the image's own user in `usual`."""
    stack = other_uid["stack"]
    failures: list[imports.ImportFailure] = []
    for module, package in session.together.items():
        if any(module.startswith(f"{each.what.removeprefix('import ')}.") for each in failures):
            continue  # Its package is half imported in this process, so its own error would mislead.
        failure = imports.failed_import(session, stack, module, package)
        if failure and not imports.failed_import(session, usual["stack"], module, package):
            failures.append(failure)
        if f"import {module}" not in stack.seen:
            break
    for name, seen in stack.seen.get("caches", {}).items():
        if "error" in seen and "error" not in usual["stack"].seen.get("caches", {}).get(name, seen):
            owner, fix = stack.owners.get(seen["file"]), f"point that cache under {session.mount}"
            what, cause = f"finding the {name} cache", seen["error"][:400]
            failures += [
                imports.ImportFailure(
                    what=what, package=owner or name, cause=cause, fix=fix, file=seen["file"]
                )
            ]
    found = list(imports.findings(session, failures))
    stuck = list(caches.unwritable(session, stack, "user", _WHO)) if "mount" in stack.seen else []
    if not stuck and not found:
        found += _kernels(session, usual, other_uid, compilers)
    yield from stuck or _without_volume(session)
    yield from _in_real_home(session)
    for finding in found:
        nameless = "getpwuid" in finding.message or "No username" in finding.message
        yield replace(
            finding,
            check="user",
            # Only an image of gpubake's promises that any UID works.
            severity="warning" if finding.severity == "error" and not session.venv else finding.severity,
            message=f"{_WHO}, {finding.message}",
            why=_WHY,
            fix="set USER and HOME in the image's environment" if nameless else finding.fix,
        )


def _cache_folders(session: ProbeSession, home: str, uid: str | None) -> TaskResult:
    """Returns what became of the caches in a container with this home and no volume. It imports nothing."""
    variables = [name for cache in session.spec.image.caches.values() for name in cache.variables]
    task = Task("stack.cache_folders", {"variables": variables, "token": ".gpubake"})
    return session.run({"folders": task}, user=uid, home=home)["folders"]


def _without_volume(session: ProbeSession) -> Iterator[Finding]:
    result = _cache_folders(session, OWN_HOME, UNKNOWN_UID)
    if "variables" not in result.seen:
        message = f"{_WHO}, the process that was to find the caches {result.ending}"
        yield Finding(check="user", severity="skipped", message=message)
    elif stuck := [folder for folder in caches.folders(session, result) if folder.unwritable]:
        yield Finding(
            check="user",
            severity="error" if session.venv else "warning",
            message=f"{_WHO}, with a home of its own and no volume, "
            f"{first_few(each.name for each in stuck)} cannot be written: {stuck[0].unwritable}",
            files=tuple(dict.fromkeys(each.path for each in stuck)),
            why="Apptainer and enroot run images that way, and some libraries write to a cache at import",
            fix=f"build the image again, with its caches under {session.mount}"
            if session.venv
            else "leave those variables unset, so that the caches follow HOME",
        )


def _in_real_home(session: ProbeSession) -> Iterator[Finding]:
    """Yields an error if the start-up hook opens folders in a home that is mounted over the cache mount."""
    if not session.venv or is_under(session.venv, _ROOTS_HOME) or not is_under(session.mount, _ROOTS_HOME):
        return
    result = _cache_folders(session, _ROOTS_HOME, None)
    if "open" not in result.seen:
        message = f"the process that was to use a home at {_ROOTS_HOME} {result.ending}"
        yield Finding(check="user", severity="skipped", message=message)
    elif opened := result.seen["open"]:
        yield Finding(
            check="user",
            severity="error",
            message=f"in a home that is mounted at {_ROOTS_HOME}, everyone may write to {first_few(opened)}",
            files=tuple(opened),
            why="enroot mounts a real home there, and whoever writes a kernel runs code as its owner",
            fix="build the image again",
        )


def _kernels(
    session: ProbeSession,
    usual: Mapping[str, TaskResult],
    other_uid: Mapping[str, TaskResult],
    compilers: Mapping[str, Task],
) -> Iterator[Finding]:
    """Yields findings unless each cached kernel loads, and the quickest also compiles in an empty cache."""
    runs = {name: usual[f"compile {name}"].seen.get("run") for name in compilers}
    seconds = {
        name: usual[f"compile {name}"].seconds for name, run in runs.items() if run and not run["status"]
    }
    found: list[Finding] = []
    shared = session.spec.image.share_caches
    for name in (name for name in seconds if f"compile {name}" in other_uid):
        first, second = usual[f"compile {name}"], other_uid[f"compile {name}"]
        if failed := list(kernels.judge(session, name, second)):
            found += failed
        elif (made := first.seen["artefact"]) != second.seen.get("artefact") and shared and session.venv:
            yield Finding(
                check="user",
                severity="warning",
                message=f"the kernel that {name} had cached for the image's user was compiled again",
                packages=(session.spec.smoke.kernels[name].package,),
                files=(made["path"],),
                fix="keep the cache on a file system with POSIX ACLs",
            )
    if seconds and not found:
        name = min(seconds, key=seconds.__getitem__)
        with session.volume(3) as volume:
            result = session.run({name: compilers[name]}, volume=volume, user=UNKNOWN_UID)[name]
        found += kernels.judge(session, name, result)
    yield from found
