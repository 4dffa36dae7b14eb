"""`user`: the stack works for a UID with no passwd entry, on a read-only root, and in a real home."""

from collections.abc import Iterator

from builder.checks.live import caches, imports, kernels
from builder.checks.live.session import OWN_HOME, UNKNOWN_UID, ProbeSession, Results, Task, TaskResult, Tasks
from builder.checks.report import Reporter, first_few
from builder.findings import Finding

_ROOTS_HOME = "/root"
_WHO = "as an unknown UID on a read-only root"
_WHY = "Kubernetes, OpenShift and Slurm often run containers that way"
_finding = Reporter("user")


def run(session: ProbeSession, usual: Results, other: Results, tasks: Tasks) -> Iterator[Finding]:
    """Yields what failed for the `other` UID, and worked for the image's own user. `tasks` compile."""
    stack = other["stack"]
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
            what, owner = f"finding the {name} cache", stack.owners.get(seen["file"], name)
            fix = f"point that cache under {session.mount}"
            failures.append(imports.ImportFailure(what, owner, seen["error"][:400], fix, seen["file"]))
    found = list(imports.findings(session, failures, "error"))
    stuck = list(caches.unwritable(session, stack, "user", _WHO)) if "mount" in stack.seen else []
    if not stuck and not found:
        found += _kernels(session, usual, other, tasks)
    yield from stuck or _without_volume(session)
    yield from _in_real_home(session)
    for each in found:
        severity = session.broken_promise if each.severity == "error" else each.severity
        nameless = "getpwuid" in each.message or "No username" in each.message
        fix = "set USER and HOME in the image's environment" if nameless else each.fix
        message = f"{_WHO}, {each.message}"
        yield _finding(severity, message, _WHY, fix, each.packages, each.files, expected=each.expected)


def _cache_folders(session: ProbeSession, home: str, uid: str | None) -> TaskResult:
    """Returns what became of the caches in a container with this home and no volume. It imports nothing."""
    task = Task("stack.cache_folders", {"variables": list(session.cache_variables), "token": ".gpubake"})
    return session.run({"folders": task}, user=uid, home=home)["folders"]


def _without_volume(session: ProbeSession) -> Iterator[Finding]:
    result = _cache_folders(session, OWN_HOME, UNKNOWN_UID)
    if "variables" not in result.seen:
        yield _finding("skipped", f"{_WHO}, the process that was to find the caches {result.ending}")
    elif stuck := [folder for folder in caches.folders(session, result) if folder.unwritable]:
        problem = f"{first_few(each.name for each in stuck)} cannot be written: {stuck[0].unwritable}"
        message = f"{_WHO}, with a home of its own and no volume, {problem}"
        why = "Apptainer and enroot run images that way, and some libraries write to a cache at import"
        rebuild = f"build the image again, with its caches under {session.mount}"
        fix = rebuild if session.venv else "leave those variables unset, so that the caches follow HOME"
        yield _finding(session.broken_promise, message, why, fix, files=[each.path for each in stuck])


def _in_real_home(session: ProbeSession) -> Iterator[Finding]:
    """Yields an error if the start-up hook opens folders in a home that is mounted over the cache mount."""
    venv = session.venv
    if not venv or caches.is_under(venv, _ROOTS_HOME) or not caches.is_under(session.mount, _ROOTS_HOME):
        return
    result = _cache_folders(session, _ROOTS_HOME, None)
    if "open" not in result.seen:
        yield _finding("skipped", f"the process that was to use a home at {_ROOTS_HOME} {result.ending}")
    elif opened := result.seen["open"]:
        message = f"in a home that is mounted at {_ROOTS_HOME}, everyone may write to {first_few(opened)}"
        why = "enroot mounts a real home there, and whoever writes a kernel runs code as its owner"
        yield _finding("error", message, why, "build the image again", files=opened)


def _kernels(session: ProbeSession, usual: Results, other: Results, tasks: Tasks) -> Iterator[Finding]:
    """Yields findings unless each cached kernel loads, and the quickest also compiles in an empty cache."""
    compiled = {name: first for name in tasks if (first := usual[f"compile {name}"]).ran}
    found: list[Finding] = []
    shared = session.spec.image.share_caches and session.venv
    for name, first in compiled.items():
        if not (second := other.get(f"compile {name}")):
            continue
        if failed := list(kernels.judge(session, name, second)):
            found += failed
        elif shared and (made := first.seen["artefact"]) != second.seen.get("artefact"):
            message = f"the kernel that {name} had cached for the image's user was compiled again"
            fix, program = "keep the cache on a file system with POSIX ACLs", session.spec.smoke.kernels[name]
            yield _finding("warning", message, fix=fix, packages=[program.package], files=[made["path"]])
    if compiled and not found:
        name = min(compiled, key=lambda name: compiled[name].seconds)
        with session.volume(3) as volume:
            result = session.run({name: tasks[name]}, volume=volume, user=UNKNOWN_UID)[name]
        found += kernels.judge(session, name, result)
    yield from found
