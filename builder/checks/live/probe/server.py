"""Starting the stack's server, and sending it one request."""

from __future__ import annotations

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from . import Observations

# A logger may put a prefix such as "(worker pid=7) ERROR [core.py:12] " before each line of a traceback.
_EXCEPTION = re.compile(
    r"(?:^|(?<=[])] )(?=\S+:))(?:[\w.]+(?:Error|Exception)\b|\S+: error:|Fatal Python error:).*", re.M
)


def serve(
    command: list[str], env: dict[str, str], model: str, health: str, path: str, request: Any, seconds: float
) -> Observations:
    """Yields how far it got, and always the server's output. The runner ends the server's process group."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    values = {"{python}": sys.executable, "{model}": model, "{port}": str(port)}
    words = [re.sub(r"\{\w+\}", lambda name: values.get(name[0], name[0]), word) for word in command]
    log, started = Path(tempfile.mkdtemp(), "server.log"), time.monotonic()
    with log.open("wb") as output:
        try:
            server = subprocess.Popen(words, env={**os.environ, **env}, stdout=output, stderr=output)
        except OSError as error:
            yield "log", {"errors": [f"{words[0]}: {error.strerror}"], "tail": ""}
            yield "exit", 127
            return

    def left() -> float:
        return started + seconds - time.monotonic()

    while server.poll() is None and left() > 0:
        if _send(port, health, None, min(left(), 30))["status"] == 200:
            yield "healthy", time.monotonic() - started
            yield "answer", _send(port, path, request, left())
            break
        time.sleep(0.25)
    text = log.read_bytes()[-(2**20) :].decode(errors="replace")
    yield "log", {"errors": list(dict.fromkeys(_EXCEPTION.findall(text)))[-20:], "tail": text[-3000:]}
    yield "exit", server.poll()


def _send(port: int, path: str, request: Any, seconds: float) -> dict[str, Any]:
    """The status and body of the answer. With no answer, the status is None and the body says why."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=max(seconds, 0.1))
    try:
        if request is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(request), {"Content-Type": "application/json"})
        response = connection.getresponse()
        return {"status": response.status, "body": response.read(2**20).decode(errors="replace")}
    except (OSError, http.client.HTTPException) as error:
        return {"status": None, "body": str(error)}
    finally:
        connection.close()
