"""The live checks together, in as few containers and imports as they can share."""

import logging
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from builder.checks.live import caches, cudart, imports, kernels, serve, user
from builder.checks.live.session import UNKNOWN_UID, ProbeSession, ProbeUnavailable, Results, Task, Tasks
from builder.checks.report import Reporter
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
        found = list(kernels.launch(session, gpus)) if gpus else []
        # A server's start is mostly serial, so the other checks run meanwhile.
        with serve.started(session, model, gpus) if "serve" in asked else nullcontext() as served:
            if others := [name for name in asked if name != "serve"]:
                found += _check(session, others, no_toolkit=no_toolkit)
            return [*found, *(served() if served else ())]
    except ProbeUnavailable as problem:
        message = f"the image cannot run Python: {problem}"
        fix = "run `python3 -c pass` in it; a venv needs the Python that it was made with"
        # For `imports` that is the very fault; the others have simply not run.
        names, at_fault = [*asked, *(["driver"] if gpus else [])], "imports" if session.installed else None
        return [Reporter(n)("error" if n == at_fault else "skipped", message, fix=fix) for n in names]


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

    log.info("Running %s in containers%s", ", ".join(asked), " under emulation" * session.emulated)
    with session.volume(_VOLUME_STEPS) as volume:
        results = _run_grouped(session, tasks, volume)
        if "cudart" in asked:
            yield from cudart.judge(session, results["survey"], results["stack"])
        if "imports" in asked:
            yield from imports.judge(session, results)
        if "jit" in asked:
            for name in compilers:
                yield from kernels.judge(session, name, results[f"compile {name}"])
            yield from kernels.judge_sources(session, results["sources"]) if sources else ()
            yield from kernels.not_run(session)
            if not compilers and not no_toolkit:
                message = "nothing was compiled: [smoke] names no compiler that this image's packages use"
                yield Reporter("jit")("skipped", message, expected=True)
        if "caches" in asked or "user" in asked:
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
        "builds": {name: dict(each) for name, each in smoke.cuda_builds.items() if name in session.installed},
        "caches": {name: dict(question) for name, question in smoke.caches.items()},
        "variables": list(session.cache_variables),
        "mount": session.mount,
        "token": token,
        "scripts": [*dict.fromkeys(session.modules.values())] if scripts else [],
    }
    return Task("stack.import_all", arguments, steps=2 + scripts)


def _later_containers(
    session: ProbeSession, asked: list[str], first: Results, compilers: Tasks, volume: str, token: str
) -> Iterator[Finding]:
    """Yields the findings of `caches` and `user`, from more containers on the first one's volume."""
    again = {}
    for name, task in compilers.items():
        if made := first[f"compile {name}"].seen.get("artefact"):
            reload = Task("toolkit.reload", {"library": made["path"]})
            again[f"compile {name}"] = reload if name == kernels.NVCC else task
    files = [f"{folder.path}/{token}" for folder in caches.folders(session, first["stack"])]
    again["read"] = Task("survey.read_back", {"paths": files})
    other_uid, shared = None, session.spec.image.share_caches
    if "user" in asked:
        # Only constraints that share the caches promise that another UID can use what is in them.
        with nullcontext(volume) if shared else session.volume(_VOLUME_STEPS) as its:
            tasks = {"stack": _stack_task(session, _token()), **again}
            other_uid = _run_grouped(session, tasks, its, UNKNOWN_UID)
    if "caches" in asked:
        # What even another UID found again, the image's own user would. That saves importing it all again.
        passed = other_uid and shared and not any(caches.judge(session, first, other_uid, token))
        if not passed:
            yield from caches.judge(session, first, _run_grouped(session, again, volume), token)
    if other_uid:
        yield from user.run(session, first, other_uid, compilers)


def _run_grouped(session: ProbeSession, tasks: Tasks, volume: str, uid: str | None = None) -> Results:
    """As `session.run`, but a group's programs share a process: importing can take as long as compiling.

    A program that does not succeed in a shared process runs again alone, so a fault is never another's.
    """
    merged = {}
    for name, task in tasks.items():
        group = {other: each for other, each in tasks.items() if task.group and each.group == task.group}
        if len(group) > 1:
            programs = {other: each.arguments for other, each in group.items()}
            steps = sum(each.steps for each in group.values())
            name = f"programs of {task.group}"
            task = Task("toolkit.programs_in_turn", {"programs": programs}, steps)
        merged[name] = task
    results = dict(session.run(merged, volume=volume, user=uid))
    for whole in map(results.pop, merged.keys() - tasks.keys()):
        results |= {name: replace(whole, task=name, status=0, seen=seen) for name, seen in whole.seen.items()}
    if unfinished := {name: task for name, task in tasks.items() if name not in results}:
        results |= session.run(unfinished, volume=volume, user=uid)
    return {name: results[name] for name in tasks}
