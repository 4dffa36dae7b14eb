"""The live checks together, in as few containers and imports as they can share."""

import logging
import posixpath
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping

from builder.checks.live import caches, cudart, gpu, imports, jit, user
from builder.checks.live.session import NoProbe, Result, Session, Task
from builder.engine import containers
from builder.engine.engine import Engine
from builder.errors import BadInput
from builder.findings import Finding
from builder.inventory.model import Inventory
from builder.spec.model import Spec
from builder.spec.target import Target

log = logging.getLogger(__name__)

LIVE = ("cudart", "imports", "jit", "caches", "user")
DEEP = ("jit", "user")
"""Slow under emulation. So are the console scripts of `imports`, and the compiled kernels of `caches`."""

_VOLUME_STEPS = 50  # How many imports' time a volume may live before a later run takes it for abandoned.


def run_live(
    engine: Engine,
    reference: str,
    *,
    spec: Spec,
    target: Target,
    inventory: Inventory,
    driver_symbols: Mapping[str, Iterable[str]] | None = None,
    only: Collection[str] = LIVE,
    deep: bool = True,
    gpus: str | None = None,
    known: Iterable[Finding] = (),
) -> list[Finding]:
    """Checks an image in the engine's store. `known` is what its files have shown already."""
    image = engine.image(reference)
    if image is None:
        raise BadInput(f"the engine at {engine.host} has no image {reference}")
    session = Session(
        engine=engine,
        image=image["Id"],
        labels=image["Config"].get("Labels") or {},
        spec=spec,
        target=target,
        inventory=inventory,
        driver_symbols=driver_symbols or {},
        deep=deep,
    )
    asked = [name for name in LIVE if name in only and (deep or name not in DEEP)]
    no_toolkit = any((each.check, each.severity) == ("jit", "error") for each in known)
    try:
        found = list(_check(session, asked, no_toolkit=no_toolkit)) if asked else []
        return found + (list(gpu.run(session, gpus)) if gpus else [])
    except NoProbe as problem:
        # For `imports` that is the very fault; the others have simply not run.
        return [
            Finding(
                check=name,
                severity="error" if name == "imports" and inventory.packages else "skipped",
                message=f"the image cannot run Python: {problem}",
                fix="run `python3 -c pass` in it; a venv needs the Python that it was made with",
            )
            for name in [*asked, *(["driver"] if gpus else [])]
        ]


def _check(session: Session, asked: list[str], *, no_toolkit: bool) -> Iterator[Finding]:
    token = f".gpubake-{uuid.uuid4().hex}"
    compiling = session.deep and {"jit", "caches", "user"}.intersection(asked)
    compilers = jit.tasks(session) if compiling else {}
    if no_toolkit or asked == ["user"]:
        compilers.pop(jit.NVCC, None)

    # The longest tasks go first.
    tasks = {"whole": _whole(session, token)} if asked != ["jit"] else {}
    tasks |= {f"compile {name}": task for name, task in compilers.items()}
    if "imports" in asked:
        if session.deep and session.modules:
            tasks["scripts"] = Task(
                "stack.scripts", {"packages": [*dict.fromkeys(session.modules.values())]}, 2
            )
        others = [module for module in session.modules if module != next(iter(session.together))]
        tasks |= {f"import {module}": Task("stack.one", {"module": module}) for module in others}
    tasks["survey"] = Task("survey.survey")

    emulated = " under emulation" * (session.target.arch != session.engine.arch)
    log.info("Running %s in containers%s", ", ".join(asked), emulated)
    with containers.volume(session.engine, session.seconds * _VOLUME_STEPS) as volume:
        results = session.run(tasks, volume=volume)
        survey = results["survey"]
        if "cudart" in asked:
            yield from cudart.judge(session, survey, results["whole"])
        if "imports" in asked:
            fresh = {name: results.get(f"import {name}", results["whole"]) for name in session.modules}
            yield from imports.judge(session, survey, fresh, results["whole"], results.get("scripts"))
        if "jit" in asked:
            for name in compilers:
                yield from jit.judge(session, name, results[f"compile {name}"])
            if not compilers and not no_toolkit:
                message = "nothing was compiled: [smoke] names no compiler that this image's packages use"
                yield Finding(check="jit", severity="skipped", message=message)
        if "caches" in asked:
            yield from _second_container(session, results, compilers, volume, token)
    if "user" in asked:
        again = {name: task for name, task in compilers.items() if name != jit.NVCC}
        with containers.volume(session.engine, session.seconds * _VOLUME_STEPS) as volume:
            stranger = session.run({"whole": tasks["whole"], **again}, volume=volume, user=user.UID)
        yield from user.judge(session, results, stranger)


def _whole(session: Session, token: str) -> Task:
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
    }
    return Task("stack.whole", arguments, steps=2)


def _second_container(
    session: Session, first: Mapping[str, Result], compilers: Mapping[str, Task], volume: str, token: str
) -> Iterator[Finding]:
    whole = first["whole"]
    if "strays" not in whole.seen:
        yield from caches.judge(session, first["survey"], whole, token, None)
        return
    files = [f"{folder.path}/{token}" for folder in caches.folders(session, whole)]
    made = {name: found for name in compilers if (found := first[f"compile {name}"].seen.get("artefact"))}
    tasks = {f"compile {name}": compilers[name] for name in made}
    if jit.NVCC in made:
        tasks[f"compile {jit.NVCC}"] = Task("toolkit.reload", {"library": made[jit.NVCC]["path"]})
    second = session.run({**tasks, "read": Task("survey.read_back", {"paths": files})}, volume=volume)
    compiled = [posixpath.dirname(artefact["path"]) for artefact in made.values()]
    found = list(caches.judge(session, first["survey"], whole, token, second["read"], compiled))
    yield from found
    for name in made:
        # A cache that is already known to be lost needs no second finding.
        if not any(made[name]["path"].startswith(f"{path}/") for each in found for path in each.files):
            task, mount = f"compile {name}", whole.seen["mount"]["folder"]
            yield from caches.reuse(session, name, first[task], second[task], mount)
