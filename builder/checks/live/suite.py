"""The live checks together, in as few containers and imports as they can share."""

import logging
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from builder.checks.live import caches, cudart, gpu, imports, kernels, serve, user
from builder.checks.live.session import UNKNOWN_UID, ProbeSession, ProbeUnavailable, Task, TaskResult
from builder.findings import Finding

log = logging.getLogger(__name__)

LIVE = ("cudart", "imports", "jit", "caches", "user", "serve")
DEEP = ("jit", "user", "serve")
"""Slow under emulation. So are the console scripts of `imports`, and the compiled kernels of `caches`."""

_VOLUME_STEPS = 50  # How many imports' time a volume may live before a later run takes it for abandoned.


def run_live(
    session: ProbeSession,
    *,
    only: Collection[str] = LIVE,
    gpus: str | None = None,
    model: Mapping[str, Path] | None = None,
    known: Iterable[Finding] = (),
) -> list[Finding]:
    """Returns the live checks' findings for an image in the engine. `known` has the static ones."""
    asked = [name for name in LIVE if name in only and (session.deep or name not in DEEP)]
    no_toolkit = any((each.check, each.severity) == ("jit", "error") for each in known)
    try:
        found = list(gpu.run(session, gpus)) if gpus else []
        # A server's start is mostly serial, so the other checks run meanwhile.
        with serve.started(session, model, gpus) if "serve" in asked else nullcontext() as served:
            if others := [name for name in asked if name != "serve"]:
                found += _check(session, others, no_toolkit=no_toolkit)
            return found + (served() if served else [])
    except ProbeUnavailable as problem:
        # For `imports` that is the very fault; the others have simply not run.
        return [
            Finding(
                check=name,
                severity="error" if name == "imports" and session.inventory.packages else "skipped",
                message=f"the image cannot run Python: {problem}",
                fix="run `python3 -c pass` in it; a venv needs the Python that it was made with",
            )
            for name in [*asked, *(["driver"] if gpus else [])]
        ]


def _check(session: ProbeSession, asked: list[str], *, no_toolkit: bool) -> Iterator[Finding]:
    token = _token()
    compiling = session.deep and {"jit", "caches", "user"}.intersection(asked)
    compilers = kernels.compiler_tasks(session) if compiling else {}
    if no_toolkit or asked == ["user"]:
        compilers.pop(kernels.NVCC, None)
    on_gpu = imports.on_gpu_task(session) if session.deep and "imports" in asked else None
    sources = kernels.sources_task(session) if "jit" in asked and not no_toolkit else None

    # The longest tasks go first.
    tasks = {f"compile {name}": task for name, task in compilers.items()}
    if asked != ["jit"]:
        tasks["stack"] = _stack_task(session, token, scripts=session.deep and "imports" in asked)
    tasks |= {name: task for name, task in (("on gpu", on_gpu), ("sources", sources)) if task}
    if "imports" in asked:
        others = [module for module in session.modules if module != next(iter(session.together))]
        tasks |= {f"import {module}": Task("stack.import_one", {"module": module}) for module in others}
    tasks["survey"] = Task("survey.survey")

    emulated = " under emulation" * (session.target.arch != session.engine.arch)
    log.info("Running %s in containers%s", ", ".join(asked), emulated)
    with session.volume(_VOLUME_STEPS) as volume:
        results = _run_grouped(session, tasks, volume=volume)
        survey = results["survey"]
        if "cudart" in asked:
            yield from cudart.judge(session, survey, results["stack"])
        if "imports" in asked:
            stack = results["stack"]
            fresh = {name: results.get(f"import {name}", stack) for name in session.modules}
            yield from imports.judge(session, survey, fresh, stack, results.get("on gpu"))
        if "jit" in asked:
            for name in compilers:
                yield from kernels.judge(session, name, results[f"compile {name}"])
            yield from kernels.judge_sources(session, results["sources"]) if sources else ()
            yield from kernels.not_run(session)
            if not compilers and not no_toolkit:
                message = "nothing was compiled: [smoke] names no compiler that this image's packages use"
                yield Finding(check="jit", severity="skipped", message=message, expected=True)
        yield from _later_containers(session, asked, results, compilers, volume, token)
    if "caches" in asked and session.deep:
        yield from caches.judge_baked(session)


def _token() -> str:
    """Returns a new name and content for the file that one container leaves in each cache."""
    return f".gpubake-{uuid.uuid4().hex}"


def _stack_task(session: ProbeSession, token: str, *, scripts: bool = False) -> Task:
    smoke = session.spec.smoke
    arguments = {
        "modules": list(session.together),
        "builds": {
            name: dict(q) for name, q in smoke.cuda_builds.items() if name in session.inventory.packages
        },
        "caches": {name: dict(question) for name, question in smoke.caches.items()},
        "variables": [name for cache in session.spec.image.caches.values() for name in cache.variables],
        "mount": session.mount,
        "token": token,
        "scripts": [*dict.fromkeys(session.modules.values())] if scripts else [],
    }
    return Task("stack.import_all", arguments, steps=2 + scripts)


def _later_containers(
    session: ProbeSession,
    asked: list[str],
    first: Mapping[str, TaskResult],
    compilers: Mapping[str, Task],
    volume: str,
    token: str,
) -> Iterator[Finding]:
    """Yields the findings of `caches` and `user`, from more containers on the first one's volume."""
    if not {"caches", "user"}.intersection(asked):
        return
    made = {name: found for name in compilers if (found := first[f"compile {name}"].seen.get("artefact"))}
    again = {f"compile {name}": compilers[name] for name in made}
    if kernels.NVCC in made:
        again[f"compile {kernels.NVCC}"] = Task("toolkit.reload", {"library": made[kernels.NVCC]["path"]})
    files = [f"{folder.path}/{token}" for folder in caches.folders(session, first["stack"])]
    again["read"] = Task("survey.read_back", {"paths": files})

    def lost_by(second: Mapping[str, TaskResult]) -> list[Finding]:
        return list(caches.judge_second(session, first, second, token, list(made)))

    other_uid, shared = None, session.spec.image.share_caches
    if "user" in asked:
        # Only constraints that share the caches promise that another UID can use what is in them.
        with nullcontext(volume) if shared else session.volume(_VOLUME_STEPS) as its:
            other_uid = _run_grouped(
                session, {"stack": _stack_task(session, _token()), **again}, volume=its, user=UNKNOWN_UID
            )
    if "caches" in asked:
        # What even another UID found again, the image's own user would. That saves importing it all again.
        found = lost_by(other_uid) if other_uid and shared else None
        if found != []:
            found = lost_by(_run_grouped(session, again, volume=volume))
        yield from found
    if other_uid:
        yield from user.run(session, first, other_uid, compilers)


def _run_grouped(
    session: ProbeSession, tasks: Mapping[str, Task], *, volume: str, user: str | None = None
) -> dict[str, TaskResult]:
    """As `session.run`, but a group's programs share a process: importing can take as long as compiling.

    A program that does not succeed in a shared process runs again alone, so a fault is never another's.
    """
    groups: dict[str, list[str]] = defaultdict(list)
    for name, task in tasks.items():
        groups[f"programs of {task.group}" if task.group else name].append(name)
    shared = {label: names for label, names in groups.items() if names[1:]}
    merged = {
        label if label in shared else names[0]: _merged(tasks, names) if label in shared else tasks[names[0]]
        for label, names in groups.items()
    }
    results = session.run(merged, volume=volume, user=user)
    for label, names in shared.items():
        whole = results.pop(label)
        done = (name for name in names if name in whole.seen)
        results |= {name: replace(whole, task=name, status=0, seen=whole.seen[name]) for name in done}
    if unfinished := {name: task for name, task in tasks.items() if name not in results}:
        results |= session.run(unfinished, volume=volume, user=user)
    return results


def _merged(tasks: Mapping[str, Task], names: list[str]) -> Task:
    programs = {name: tasks[name].arguments for name in names}
    return Task("toolkit.programs_in_turn", {"programs": programs}, sum(tasks[name].steps for name in names))
