"""Runs each task in a fresh process, and prints one line of JSON for each, with the owners of its files."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import re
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
        _perform(request[sys.argv[1]], HOME / f"{sys.argv[1]}.jsonl")
    from concurrent.futures import ThreadPoolExecutor, as_completed

    # A driver that the host mounts must win, and so must the image's own folders.
    folders = [os.environ.get("LD_LIBRARY_PATH"), str(HOME / "driver")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    (HOME / "site").mkdir()
    (HOME / "site/sitecustomize.py").write_text(_SITECUSTOMIZE)
    os.environ["PYTHONPATH"] = ":".join(filter(None, [str(HOME / "site"), os.environ.get("PYTHONPATH")]))
    with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
        running = [pool.submit(_supervise, name, task["seconds"]) for name, task in request.items()]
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


def records() -> dict[str, tuple[Path, set[str]]]:
    """Returns each distribution's site folder and the paths in its RECORD. The first on sys.path counts."""
    found: dict[str, tuple[Path, set[str]]] = {}
    for record in (each for folder in sys.path for each in Path(folder).glob("*.dist-info/RECORD")):
        if os.access(record, os.R_OK):
            name = re.sub(r"[-_.]+", "-", record.parent.name.partition("-")[0]).lower()
            # Only a row's path can hold a comma. The csv module raises on a damaged file.
            rows = record.read_text("utf-8", "replace").splitlines()
            found.setdefault(name, (record.parent.parent, {row.rsplit(",", 2)[0].strip('"') for row in rows}))
    return found


_records = functools.lru_cache(records)


def owners(value: Any) -> dict[str, str]:
    """Returns the owner of each path that stands under a `file` or `files` key, at any depth."""
    found: dict[str, str] = {}
    for key, inner in value.items() if isinstance(value, dict) else ():
        paths = [inner] if key == "file" else inner if key == "files" else []
        found.update((path, owner) for path in paths if path for owner in [_owner(path)] if owner)
        found.update(owners(inner))
    return found


def _owner(path: str) -> str | None:
    for spelling in (path, os.path.realpath(path)):
        for name, (site, files) in _records().items():
            if os.path.relpath(spelling, site.resolve()) in files:
                return name
    for listing in Path("/var/lib/dpkg/info").glob("*.list"):
        if os.fsencode(f"\n{path}\n") in listing.read_bytes():
            return listing.stem.partition(":")[0]
    return None
