"""gpubake in a process of its own, for tests that signal it or run two at once."""

import socket
import subprocess
import sys
import time

# The code runs as a command would: with gpubake's signal handling, progress and exit statuses.
_AS_COMMAND = """\
import signal, sys, types, click
from builder.cli.main import main
code = sys.argv.pop()
command = click.command()(lambda: exec(code, {}))
sys.modules["builder.cli.doctor"] = types.SimpleNamespace(command=command)
main()
"""


def spawn(code):
    command = [sys.executable, "-c", _AS_COMMAND, "doctor", code]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.02)
    return value


def wait_for_server(process, port):
    def listens():
        assert process.poll() is None, "the server ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(listens)
