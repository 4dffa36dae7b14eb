"""gpubake's own Docker engine, for a Debian machine that has none. It outlives the command that starts it."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from builder import owned
from builder.cache import store
from builder.engine.engine import CONTAINERD_BLOBS, OWN_CONTAINERD
from builder.engine.process import failure
from builder.errors import EngineError, refuse_newer_format
from builder.files import cache_dir, exclusive, write_atomic
from builder.host import binfmt
from builder.host.apt_settings import host_suite
from builder.host.lending import lending
from builder.host.programs import docker_client, docker_programs, write_script

log = logging.getLogger(__name__)

FORMAT = 1
_START_SECONDS = 120
_STOP_SECONDS = 20
_OPT = Path("/opt/containerd")  # containerd makes this folder whatever it is told.
_MADE_OPT = "made-opt-containerd"

# In namespaces of its own, every mount and process of the engine goes when it does, however it dies.
_ISOLATE = ("unshare", "--mount", "--propagation=slave", "--pid", "--kill-child", "--mount-proc")
# dockerd would adopt a system containerd if it saw that one's socket.
# The daemons' heaps are small, so with Go's default they would collect garbage all through an unpacking.
_LAUNCH = """\
for folder in /run/containerd /run/docker; do mkdir -p $folder; mount -t tmpfs tmpfs $folder; done
exec env GOGC=400 dockerd --config-file "$0"
"""
# Scripts that start two of the engine's programs. Unpacking is the longest chain of a cold build.
_WRAPPERS = {
    # Where the kernel shares the cores by session, only this puts containerd before the layer writer.
    # It unpacks one layer at a time, and its spare threads would only wake each other.
    "containerd": """\
echo -8 2>/dev/null >/proc/self/autogroup
exec env GOMAXPROCS=$((($(nproc) + 1) / 2)) {program} "$@"
""",
    # igzip writes a megabyte at a time. Its pipes must hold that, or it and containerd would only take turns.
    "igzip": """\
exec perl -e 'fcntl($_, {set_size}, 2 << 20) for STDIN, STDOUT; exec @ARGV' {program} "$@"
""",
}


def why_unavailable() -> str | None:
    """Returns the reason that this machine cannot have a private engine, or None if it can."""
    if not host_suite():
        return "this machine does not run Debian"
    return "this user is not root" if os.geteuid() else None


@dataclass(frozen=True)
class PrivateEngine:
    home: Path = field(default_factory=lambda: cache_dir().resolve() / "engine")

    @property
    def name(self) -> str:
        """Names this engine's socket folder, control groups and emulators. Each cache folder has its own."""
        return "gpubake-" + hashlib.sha256(os.fsencode(self.home)).hexdigest()[:8]

    @property
    def runtime(self) -> Path:
        """The socket's folder. It is not under `home`, because a socket's path may be only 108 bytes long."""
        return Path("/run", self.name)

    @property
    def socket(self) -> Path:
        return self.runtime / "docker.sock"

    @property
    def client(self) -> Path:
        """A `docker` command that talks to this engine."""
        return self.home / "docker"

    @property
    def log_file(self) -> Path:
        return self.home / "dockerd.log"

    @property
    def _config(self) -> Path:
        return self.home / "daemon.json"

    def exists(self) -> bool:
        """Returns whether `home` is gpubake's own. It may be absent, or a user's folder of that name."""
        with contextlib.suppress(OSError):
            # An engine that is older than the marker may still run. Its settings prove whose it is.
            if not owned.is_owned(self.home) and os.fsencode(self.socket) in self._config.read_bytes():
                (self.home / owned.MARKER).touch()
        return owned.is_owned(self.home)

    def is_set_up(self) -> bool:
        return self.exists() and self.client.exists()

    def pid(self) -> int | None:
        """Returns the process that holds the engine's namespaces, from /proc: a PID file could be stale."""
        try:
            version = int(json.loads((self.home / "state.json").read_bytes())["format"])
        except (OSError, ValueError, KeyError, TypeError):
            version = FORMAT
        elsewhere = "set GPUBAKE_CACHE_DIR to another folder"
        if self.exists():
            refuse_newer_format(f"the engine in {self.home}", version, FORMAT, elsewhere, error=EngineError)
        start, end = f"{_ISOLATE[0]}\0".encode(), os.fsencode(f"\0{self._config}\0")
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                line, pid = (entry / "cmdline").read_bytes(), int(entry.name)
                if line.startswith(start) and line.endswith(end) and os.getsid(pid) == pid:
                    return pid
        return None

    def answers(self) -> bool:
        with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError):
            connection.settimeout(5)
            connection.connect(str(self.socket))
            connection.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
            return b" 200 " in connection.recv(64)
        return False

    def lending(self, blobs: Mapping[str, Path]) -> contextlib.AbstractContextManager[set[str]]:
        store = self.home / "data" / OWN_CONTAINERD / CONTAINERD_BLOBS
        return lending(self.runtime / "exec/containerd/containerd.sock", store, blobs)

    def emulators(self) -> list[str]:
        """Returns the architectures whose emulators this engine has registered with the kernel."""
        return [entry.name.rpartition("-")[2] for entry in binfmt.entries(self.name)]

    def start(self) -> None:
        """Returns once the engine answers, whichever run started it."""
        with self._lock():
            if self.pid() and _wait(lambda: self.answers() or not self.pid(), _START_SECONDS) and self.pid():
                return
            self._halt()
            self._prepare()
            try:
                self._launch()
            except BaseException:
                self._halt()
                raise
        log.info("Started a private engine. It keeps running; `gpubake clean` stops and removes it.")
        log.info("To use its images: %s run ...", shlex.quote(str(self.client)))

    def stop(self) -> None:
        with self._lock():
            self._halt()

    def remove(self) -> None:
        """Stops the engine, and removes its images, its emulators and every trace outside the cache."""
        with self._lock():
            self._halt()
            binfmt.unregister(self.name)
            for group in (f"*/{self.name}", self.name):
                for top in Path("/sys/fs/cgroup").glob(group):
                    _remove_if_empty(top)
            if self.exists() and (self.home / _MADE_OPT).exists():
                _remove_if_empty(_OPT)
            owned.remove(self.home)

    def _lock(self) -> contextlib.AbstractContextManager[None]:
        return exclusive(store(lambda: self.home.parent) / "engine.lock", "the private engine")

    def _prepare(self) -> None:
        owned.claim(self.home).chmod(0o700)
        programs = docker_programs().resolve()
        self.runtime.mkdir(mode=0o700)
        if not _OPT.exists():
            write_atomic(self.home / _MADE_OPT, "")
        settings = {
            "hosts": [f"unix://{self.socket}"],
            "group": "root",
            "data-root": str(self.home / "data"),
            "exec-root": str(self.runtime / "exec"),
            "pidfile": str(self.runtime / "dockerd.pid"),
            "init-path": str(programs / "tini-static"),
            "userland-proxy-path": str(programs / "docker-proxy"),
            "cgroup-parent": f"/{self.name}",
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "features": {"containerd-snapshotter": True},
            "log-level": "warn",
            # The host's network is left alone: builds share it, and checks have none.
            "bridge": "none",
            **dict.fromkeys(("iptables", "ip6tables", "ip-forward", "ip-masq"), False),
        }
        write_atomic(self.home / "state.json", json.dumps({"format": FORMAT}))
        write_atomic(self._config, json.dumps(settings, indent=2))
        for name, lines in _WRAPPERS.items():
            script = lines.format(program=shlex.quote(str(programs / name)), set_size=fcntl.F_SETPIPE_SZ)
            write_script(self.home / "bin" / name, f"#!/bin/sh\n{script}")
        client = shlex.quote(str(docker_client().resolve()))
        environment = f"unset DOCKER_CONTEXT DOCKER_TLS_VERIFY\nexport DOCKER_HOST=unix://{self.socket}"
        write_script(self.client, f'#!/bin/sh\n{environment}\nexec {client} "$@"\n')

    def _launch(self) -> None:
        programs = str(docker_programs().resolve())
        inherited = {k: v for k, v in os.environ.items() if k.lower().endswith("_proxy") or "SSL_CERT" in k}
        with self.log_file.open("wb") as output:
            process = subprocess.Popen(
                [*_ISOLATE, "tini-static", "--", "sh", "-ec", _LAUNCH, self._config],
                env={
                    **inherited,
                    "PATH": f"{self.home}/bin:{programs}:/usr/sbin:/usr/bin:/sbin:/bin",
                    "LD_LIBRARY_PATH": programs,
                },
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        if not _wait(lambda: process.poll() is not None or self.answers(), _START_SECONDS) or not self.pid():
            raise failure(
                "start a private engine",
                self.log_file.read_text(errors="replace"),
                ways_out=["inside a container, run it with --privileged", "point DOCKER_HOST at an engine"],
            )
        process.returncode = 0  # It is meant to outlive us, so Popen need not warn that it has.

    def _halt(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            if pid := self.pid():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, number)
                _wait(lambda: not self.pid(), _STOP_SECONDS)
        shutil.rmtree(self.runtime, ignore_errors=True)


def _remove_if_empty(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with contextlib.suppress(OSError):
            Path(folder).rmdir()


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
