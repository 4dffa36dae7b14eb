"""Finding an adequate engine, or setting one up."""

import logging
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import docker
from docker.context import ContextAPI
from docker.errors import DockerException
from requests import RequestException

from builder.engine.engine import Engine
from builder.errors import BadInput, EngineError
from builder.host import private
from builder.host.private import PrivateEngine
from builder.host.programs import docker_client, has_docker_programs

log = logging.getLogger(__name__)

OLDEST_DOCKER = 24
_TIMEOUT_SECONDS = 900  # Exporting or removing a large image is one silent request.
_INSTALL = (
    f"install Docker {OLDEST_DOCKER} or later with buildx (Ubuntu 24.04: `apt install docker.io "
    "docker-buildx`; Debian 13: `apt install docker.io docker-cli docker-buildx`; macOS: Docker Desktop)"
)


def connect(*, context: str | None = None, set_up: bool = True, restart: bool = True) -> Engine:
    """Connects to the named Docker context, else the user's engine if adequate, else the private engine.

    `set_up` allows making a private engine, and `restart` allows starting a private engine that has stopped.
    """
    problem = EngineError("GPUBAKE_ENGINE asks for the private engine")
    if context or _choice() != "private":
        try:
            return _users_engine(context, set_up)
        except EngineError as error:
            if context or not wants_private():
                raise
            problem = error
    if reason := private.why_unavailable():
        raise EngineError(
            problem.message,
            details=[*problem.details, f"gpubake cannot set up an engine of its own: {reason}"],
            ways_out=problem.ways_out or [_INSTALL],
        )
    engine = PrivateEngine()
    if not (engine.pid() and engine.answers()):
        if restart and engine.is_set_up():
            log.info("The private engine in %s has stopped; starting it again", engine.home)
        elif set_up:
            log.info("Setting up a private engine in %s, because %s", engine.home, problem.message)
        else:
            raise EngineError(problem.message, ways_out=["run `gpubake image`, which starts a private one"])
        engine.start()
    return open_private(engine)


class Connection:
    """An engine that is connected to, or set up, only when some work needs it."""

    def __init__(self, engine: Engine | None = None, *, context: str | None = None) -> None:
        self._engine, self._context = engine, context

    @property
    def engine(self) -> Engine:
        self._engine = self._engine or connect(context=self._context)
        return self._engine

    @property
    def running(self) -> Engine | None:
        """The engine, if there is one already. A context that was passed must answer."""
        if self._context:
            return self.engine
        with suppress(EngineError):
            self._engine = self._engine or connect(set_up=False)
        return self._engine

    def needed_for(self, work: str, *ways_out: str) -> Engine:
        try:
            return self.engine
        except EngineError as error:
            message = f"{work} needs an engine, and {error.message}"
            raise EngineError(message, details=error.details, ways_out=[*ways_out, *error.ways_out]) from None


def wants_private() -> bool:
    """Returns whether a private engine may be used. An engine that the user named is never replaced."""
    return _choice() == "private" or (_choice() == "auto" and not names_engine())


def names_engine() -> bool:
    """Returns whether the environment names the engine to use."""
    return _choice() != "private" and bool(os.environ.get("DOCKER_HOST") or os.environ.get("DOCKER_CONTEXT"))


def _choice() -> str:
    choice = os.environ.get("GPUBAKE_ENGINE", "").strip().lower() or "auto"
    if choice not in ("auto", "system", "private"):
        raise BadInput(f"GPUBAKE_ENGINE is {choice!r}", ways_out=["use auto, system or private"])
    return choice


def open_private(engine: PrivateEngine) -> Engine:
    """Returns a connection to a private engine that is running."""
    host = f"unix://{engine.socket}"
    try:
        client = docker.DockerClient(base_url=host, timeout=_TIMEOUT_SECONDS)
    except DockerException as error:
        raise EngineError(f"the private engine does not answer: {error}") from None
    return Engine(host=host, client=client, command=(str(engine.client),), private=engine)


def _users_engine(context: str | None, set_up: bool) -> Engine:
    name, host, client = _client(context)
    described = client.version()
    version = described["Version"]
    if any("Podman" in each["Name"] for each in described.get("Components") or ()):
        raise EngineError(f"the engine at {host} is Podman, which has no BuildKit", ways_out=[_INSTALL])
    if int(re.split(r"\D", version)[0] or OLDEST_DOCKER) < OLDEST_DOCKER:
        raise EngineError(f"the engine at {host} is Docker {version}, which is too old", ways_out=[_INSTALL])
    program = shutil.which("docker")
    if not program or subprocess.run([program, "buildx", "version"], capture_output=True).returncode:
        if private.why_unavailable() or not (set_up or has_docker_programs()):
            missing = "buildx plugin" if program else "`docker` command"
            raise EngineError(f"the engine at {host} answers, but there is no {missing}", ways_out=[_INSTALL])
        program = str(docker_client())
    selection = ("env", "-u", "DOCKER_HOST", f"DOCKER_CONTEXT={context}") if context else ()
    return Engine(host=host, client=client, command=(*selection, program), context=name)


def _client(name: str | None) -> tuple[str, str, docker.DockerClient]:
    """Returns the context, the address and a client of the engine that the `docker` command would talk to."""
    host = None if name else os.environ.get("DOCKER_HOST")
    try:
        if host:
            client = docker.from_env(timeout=_TIMEOUT_SECONDS, use_ssh_client=host.startswith("ssh:"))
            return "default", host, client
        name = name or os.environ.get("DOCKER_CONTEXT")
        if (context := ContextAPI.get_context(name)) is None:
            which = f"named {name!r}" if name else "of the name that Docker's config.json makes current"
            raise BadInput(f"there is no Docker context {which}", ways_out=["see `docker context ls`"])
        host = str(context.Host).replace("http+unix://", "unix://")
        _check_socket(host)
        tls, by_ssh = context.TLSConfig or False, host.startswith("ssh:")
        client = docker.DockerClient(base_url=host, tls=tls, timeout=_TIMEOUT_SECONDS, use_ssh_client=by_ssh)
        return context.Name, host, client
    except (DockerException, RequestException) as error:
        _check_socket(host or "")
        raise EngineError(
            f"no Docker engine answers at {host}",
            details=[str(error)],
            ways_out=["start it", "point DOCKER_HOST at one that runs"],
        ) from None


def _check_socket(host: str) -> None:
    if not host.startswith("unix://"):
        return
    path = Path(host.removeprefix("unix://"))
    if not os.path.lexists(path):
        raise EngineError(f"no Docker engine runs at {host}", ways_out=["start it", _INSTALL])
    if path.exists() and not os.access(path, os.W_OK):
        raise EngineError(
            f"this user may not use the engine at {host}",
            ways_out=["run `sudo usermod -aG docker $USER` and log in again"],
        )
