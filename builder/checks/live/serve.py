"""`serve`: the image's own server becomes healthy and returns tokens, as an ordinary user."""

import contextlib
import json
import logging
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from builder.checks.live.session import HOME, NEEDS_GPU, OWN_HOME, UNKNOWN_UID, ProbeSession, Task, TaskResult
from builder.checks.report import Reporter
from builder.engine import containers
from builder.findings import Finding
from builder.inventory.harmless import shareable_line
from builder.spec.smoke import Serve

log = logging.getLogger(__name__)

_MODEL = f"{HOME}/model"
_LAUNCHER = "launch_on_cpu.py"
_CONFINED = (  # Only an image of gpubake's promises to serve like this.
    "it ran with a home of its own, on a read-only root with no volume, and with LD_LIBRARY_PATH replaced; "
)
_SLOWER = 4  # Real weights are read from disk, and a GPU's kernels are compiled at the first start.
_finding = Reporter("serve")


@contextlib.contextmanager
def started(
    session: ProbeSession, model: Mapping[str, Path] | None, gpus: str | None
) -> Iterator[Callable[[], Iterable[Finding]]]:
    """Serves `model`, or else the dummy, during the block. Yields a function that waits for the findings.

    The server runs on the GPUs if any are given, and otherwise on the CPU.
    """
    serve = session.spec.smoke.serve
    if serve is None or serve.package not in session.installed:
        reason = f"{serve.package} is not installed" if serve else "constraints/ has no [smoke.serve]"
        yield lambda: [_finding("skipped", f"no server was started: {reason}", expected=True)]
        return

    def findings() -> Iterator[Finding]:
        found = as_other_uid() if gpus else session.warn_if_untried(as_other_uid())
        if found.severity == "error" and not session.venv:
            # Only an image of gpubake's promises to work for any UID on a read-only root.
            with _attempt(session, serve, model, gpus, None) as as_its_user:
                usual = as_its_user()
            message = f"{usual.message}; but only as the image's own user: {found.message}"
            found = replace(found, severity="warning", message=message) if usual.severity == "note" else usual
        yield found
        if (left_out := serve.cpu.leaves_out) and not gpus:
            yield _finding("skipped", f"not run on the CPU: {left_out}", fix=NEEDS_GPU, expected=True)

    # Weights that others cannot read are served by their owner.
    bound = model.values() if model and containers.can_bind(session.engine, model.values()) else ()
    private = (status for path in bound if not (status := path.stat()).st_mode & 0o004)
    uid = next((f"{status.st_uid}:{status.st_gid}" for status in private), UNKNOWN_UID)
    with _attempt(session, serve, model, gpus, uid) as as_other_uid:
        yield findings


@contextlib.contextmanager
def _attempt(
    session: ProbeSession, serve: Serve, model: Mapping[str, Path] | None, gpus: str | None, uid: str | None
) -> Iterator[Callable[[], Finding]]:
    launches = [serve.gpu if gpus else serve.cpu, *([] if model else [serve.dummy])]
    steps = _SLOWER if model or gpus else 1
    limit = session.seconds * steps
    command = [*serve.command, *(word for each in launches for word in each.arguments)]
    files = {} if model else {f"model/{name}": json.dumps(data) for name, data in serve.dummy_files.items()}
    if serve.cpu.launcher and not gpus:
        files[_LAUNCHER] = serve.cpu.launcher
        command = ["{python}", f"{HOME}/{_LAUNCHER}", *command]
    arguments = {
        "command": command,
        "env": serve.env | {name: value for each in launches for name, value in each.env.items()},
        "model": _MODEL,
        "health": serve.health,
        "path": serve.path,
        "request": serve.request if model else serve.dummy_request,
        "seconds": limit,
    }
    where = f"{'the model' if model else 'a dummy model'} on the {'GPU' if gpus else 'CPU'}"
    where += f" with {' '.join(serve.gpu.arguments)}" if gpus and serve.gpu.arguments else ""
    log.info("Serving %s; it has %d s", where, limit)
    with (
        contextlib.nullcontext() if session.venv else session.volume(steps + 2) as volume,
        session.started(
            {"serve": Task("server.serve", arguments, steps + 1)},
            volume=volume,
            user=uid,
            gpus=gpus,
            home=OWN_HOME if session.venv else None,
            env={"LD_LIBRARY_PATH": ":".join(session.spec.checks.driver_mounts)} if session.venv else {},
            files=files,
            binds={f"{_MODEL}/{name}": path for name, path in (model or {}).items()},
        ) as results,
    ):
        yield lambda: _judge(session, serve, results()["serve"], where, limit, on_cpu=not gpus)


def _judge(
    session: ProbeSession, serve: Serve, result: TaskResult, where: str, limit: int, *, on_cpu: bool
) -> Finding:
    answer, said = result.seen.get("answer"), result.seen.get("log", {"errors": [], "tail": result.output})
    body = answer["body"] if answer and answer["status"] == 200 else ""
    if isinstance(tokens := _value_at(body, serve.tokens), list) and tokens:
        text = f": {words!r}" if serve.text and (words := _value_at(body, serve.text)) else ""
        log.info("The server was healthy after %.0f s", result.seen["healthy"])
        return _finding("note", f"served {where}: {serve.path} gave {len(tokens)} tokens{text}")
    for obstacle in serve.obstacles if on_cpu else ():
        if obstacle.arch == session.target.arch and obstacle.error in f"{said['errors']}{said['tail']}":
            message = f"the server cannot run on an {obstacle.arch} CPU: {obstacle.reason}"
            return _finding("skipped", message, fix=NEEDS_GPU, expected=True)
    status, fix = result.seen.get("exit"), "fix the error that its output names"
    if answer and answer["status"]:
        problem = f"answered {serve.path} with no tokens (status {answer['status']}: {answer['body'][:300]})"
    elif status is not None:
        problem = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    elif answer:
        problem = f"was healthy, and did not answer {serve.path} within {limit} s ({answer['body']})"
    else:
        problem = f"was not healthy within {limit} s" if "exit" in result.seen else f"{result.ending}"
        fix = "raise `seconds` under [smoke] if this machine is slow; a start that needs a network hangs"
    # A worker's own exception comes first, and then its parent's complaints about it.
    cause = "; then ".join(error[:300] for error in said["errors"][-3:])
    tail = "\n".join(shareable_line(line)[:200] for line in said["tail"].strip().splitlines()[-8:])
    message = f"with {where}, the server {problem}" + (f": {cause}" if cause else "")
    why = _CONFINED * bool(session.venv) + (f"its output ends:\n{tail}" if tail else "it printed nothing")
    return _finding("error", message, why, fix, [serve.package])


def _value_at(body: str, path: str) -> Any:
    """Returns the value at a path such as `results.0.ids` in a JSON text, or None if there is none."""
    try:
        value = json.loads(body)
        for key in path.split("."):
            value = value[int(key) if isinstance(value, list) else key]
    except (ValueError, LookupError, TypeError):
        return None
    return value
