"""A real registry, as a process on a loopback port."""

import json
import socket
import subprocess
from pathlib import Path

from tests.helpers.programs import registry_program
from tests.helpers.runs import wait_for_server

USER, PASSWORD = "tester", "open-sesame-7Qx"
HTPASSWD = "tester:$2b$04$WYV1R9V6/vfl095K6OGwYeXx1NjvARswqj8HTNniPxELx27dft.i."


def closed_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class LocalRegistry:
    """Keeps its port and its content across `stop` and `start`. `htpasswd` is a bcrypt line."""

    def __init__(self, folder, htpasswd=None, *, storage=None, port=None):
        self.folder = Path(folder)
        self.storage = Path(storage or self.folder / "storage")
        self.port = port or closed_port()
        self.host = f"127.0.0.1:{self.port}"
        self.log = self.folder / "registry.log"
        self._htpasswd = htpasswd
        self._process = None

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = {
            "version": "0.1",
            "log": {"level": "warn"},
            "http": {"addr": self.host, "secret": "tests"},
            "storage": {"filesystem": {"rootdirectory": str(self.storage)}, "delete": {"enabled": True}},
        }
        if self._htpasswd:
            (self.folder / "htpasswd").write_text(self._htpasswd + "\n")
            settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(self.folder / "htpasswd")}}
        (self.folder / "config.yml").write_text(json.dumps(settings))
        with self.log.open("ab") as log:
            command = [registry_program(), "serve", self.folder / "config.yml"]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            wait_for_server(self._process, self.port)
        except AssertionError:
            self.stop()
            raise AssertionError(f"the registry did not start:\n{self.log.read_text()}") from None
        return self

    def stop(self):
        """Without warning, as a crash would."""
        if self._process:
            self._process.kill()
            self._process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
