"""Runs each task in a fresh process, and prints one line of JSON for each."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

HOME = Path(__file__).parent.parent
MARK = "gpubake-result "
_TAIL = 4000
# Collecting garbage takes a third of the time that the stack needs to import. The image's own file runs too.
_SITECUSTOMIZE = """\
import gc, os, sys
gc.set_threshold(2_000_000, 50, 100)
sys.path.remove(os.path.dirname(__file__))
this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = this
"""


def main() -> None:
    request = json.loads((HOME / "request.json").read_text())
    if len(sys.argv) > 1:
        _perform(request["tasks"][sys.argv[1]], HOME / f"{sys.argv[1]}.jsonl")
    from concurrent.futures import ThreadPoolExecutor, as_completed

    from .owners import owners

    # A driver that the host mounts must win, and so must the image's own folders.
    folders = [os.environ.get("LD_LIBRARY_PATH"), str(HOME / "driver")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    (HOME / "site").mkdir()
    (HOME / "site/sitecustomize.py").write_text(_SITECUSTOMIZE)
    os.environ["PYTHONPATH"] = ":".join(filter(None, [str(HOME / "site"), os.environ.get("PYTHONPATH")]))
    with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
        running = [pool.submit(_supervise, name, task["seconds"]) for name, task in request["tasks"].items()]
        for future in as_completed(running):
            result = future.result()
            print(MARK + json.dumps({**result, "owners": owners(result["seen"])}), flush=True)


def _supervise(name: str, seconds: float) -> dict[str, Any]:
    log, seen = HOME / f"{name}.log", HOME / f"{name}.jsonl"
    seen.touch()
    started = time.monotonic()
    with log.open("wb") as output:
        command = [sys.executable, "-X", "faulthandler", str(HOME / "start.py"), name]
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    status = None
    with contextlib.suppress(subprocess.TimeoutExpired):
        status = process.wait(seconds)
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    with log.open("rb") as output:
        output.seek(max(0, log.stat().st_size - _TAIL))
        said = output.read().decode(errors="replace")
    lines = seen.read_text().split("\n")[:-1]
    ended = {"status": status, "seconds": time.monotonic() - started, "output": said}
    return {"task": name, **ended, "seen": dict(map(json.loads, lines))}


def _perform(task: dict[str, Any], path: Path) -> None:
    module, function = task["call"].split(".")
    observe = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    sys.path.remove(str(HOME))
    del sys.argv[1:]
    with path.open("w") as seen:
        for observation in observe(**task["arguments"]):
            print(json.dumps(observation), file=seen, flush=True)
    os._exit(0)  # Libraries' exit handlers may wait for a GPU.
