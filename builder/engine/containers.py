"""Short-lived containers: no network, a deadline, and always removed."""

import contextlib
import logging
import os
import signal
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from docker.errors import DockerException, NotFound
from docker.models.containers import Container
from docker.types import DeviceRequest, LogConfig, Mount

from builder.engine.engine import LABEL, Engine
from builder.engine.uploads import by_volume, tar_of
from builder.errors import BadInput, EngineError
from builder.spec.fields import Arch

log = logging.getLogger(__name__)

_EXPIRES = "gpubake.expires"
_READING_SECONDS = 3600
_KILL_SECONDS = 30
_GRACE_SECONDS = 600  # Another run may still be reading the container, and clocks differ.
# qemu's default CPU emulates pointer authentication and wide vectors, which only cost time here.
_QEMU_ENVIRONMENT: dict[Arch, dict[str, str]] = {"amd64": {}, "arm64": {"QEMU_CPU": "neoverse-n1"}}
# Runs its arguments if its input closes with no line. It tries again: a volume is in use until its container
# is gone, and the engine may still be creating either.
_REAPER = 'read -r _ || for _ in 1 2 3 4 5 6 7 8 9 10; do "$@" && break; sleep 1; done'
_environment_lock = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class ContainerConfig:
    image: str
    """An image in the engine's store. It is never pulled."""
    arch: Arch
    command: Sequence[str]
    """Runs in place of the image's entrypoint."""
    seconds: float
    env: Mapping[str, str] = field(default_factory=dict)
    user: str | None = None
    read_only: bool = False
    scratch: Sequence[str] = ()
    """Folders to cover with an empty file system in memory."""
    volumes: Mapping[str, str] = field(default_factory=dict)
    """For each mount point, the name of a volume. An empty volume takes the folder's owner and mode."""
    binds: Mapping[str, Path] = field(default_factory=dict)
    """For each mount point, a local path. The path is copied if `can_bind` refuses it."""
    gpus: str | None = None
    """As for `docker run --gpus`: all, a count, or device=ID[,ID]."""


@dataclass(frozen=True)
class CompletedContainer:
    status: int | None
    """None if the deadline passed."""
    stdout: str
    stderr: str


def run(engine: Engine, config: ContainerConfig) -> CompletedContainer:
    with started(engine, config) as (_, wait):
        return wait()


@contextlib.contextmanager
def started(
    engine: Engine, config: ContainerConfig
) -> Iterator[tuple[Container, Callable[[], CompletedContainer]]]:
    """Yields the running container, and a function that waits for its end. It is removed after the block."""
    image = engine.image(config.image)
    if image is None:
        raise BadInput(f"the engine at {engine.host} has no image {config.image}")
    remove_expired(engine)
    doing = f"run a container of {config.image}"

    def wait() -> CompletedContainer:
        status = _wait(container, config.seconds)
        streams = [container.logs(stdout=first, stderr=not first) for first in (True, False)]
        if not engine.answers():  # An engine that is shutting down stops its containers first.
            raise engine.failure(doing, "")
        return CompletedContainer(status, *(data.decode(errors="replace") for data in streams))

    with contextlib.ExitStack() as made:
        if config.binds and not can_bind(engine, config.binds.values()):
            config = _with_copies(engine, config, made)
        with _removed_after(engine, "container") as name, engine.errors(doing):
            with _uninterrupted():
                container = _start(engine, config, image["Id"], name)
            yield container, wait


def can_bind(engine: Engine, files: Iterable[Path]) -> bool:
    """Returns whether a container can read these files where they are, as their owner if need be."""
    return engine.is_local and (not engine.maps_users or all(path.stat().st_mode & 0o004 for path in files))


def _with_copies(engine: Engine, config: ContainerConfig, made: contextlib.ExitStack) -> ContainerConfig:
    """Returns `config` with volumes of copied files in place of its binds. They last as long as `made`."""
    copies, volumes = by_volume(config.binds), dict(config.volumes)
    size = sum(path.stat().st_size for files in copies.values() for path in files.values())
    log.info("Copying %d MB to the engine at %s, which cannot read them here", size / 1e6, engine.host)
    engine.require_disk(size)
    for folder, files in copies.items():
        volumes[folder] = made.enter_context(volume(engine, config.seconds + _READING_SECONDS))
        # A new volume starts with what the image has in that folder, so a file's neighbours stay.
        holder = unstarted(engine, config.image, config.arch, [Mount(folder, volumes[folder])])
        with engine.errors("copy files to the engine"), holder as name:
            engine.client.api.put_archive(name, folder, tar_of(files))
    return replace(config, binds={}, volumes=volumes)


@contextlib.contextmanager
def unstarted(engine: Engine, image: str, arch: str, mounts: Sequence[Mount] = ()) -> Iterator[str]:
    """Yields the name of a container to copy files with, and no emulation. The SDK's errors pass through."""
    api, labels = engine.client.api, _labels(_READING_SECONDS)
    settings = api.create_host_config(mounts=list(mounts), network_mode="none")
    with _removed_after(engine, "container") as name:
        with _uninterrupted():
            api.create_container(
                image, ["none"], name=name, labels=labels, host_config=settings, platform=f"linux/{arch}"
            )
        yield name


@contextlib.contextmanager
def volume(engine: Engine, seconds: float) -> Iterator[str]:
    """Yields the name of an empty volume, for containers that finish within `seconds`."""
    with _removed_after(engine, "volume") as name:
        with engine.errors("create a volume"), _uninterrupted():
            engine.client.volumes.create(name, labels=_labels(seconds))
        yield name


def remove_expired(engine: Engine, *, now: float | None = None) -> int:
    """Removes containers and volumes that outlived their run, as after a power cut. Returns how many."""
    api, filters, limit = engine.client.api, {"label": _EXPIRES}, time.time() if now is None else now
    with engine.errors("remove what an earlier run left"):
        listed = api.containers(all=True, filters=filters)
        found = [("container", name.lstrip("/"), each) for each in listed for name in each["Names"]]
        found += [("volume", each["Name"], each) for each in api.volumes(filters=filters)["Volumes"] or ()]
    return sum(
        _remove(engine, kind, name)
        for kind, name, each in found
        if name.startswith("gpubake-") and (due := each["Labels"][_EXPIRES]).isdecimal() and int(due) < limit
    )


def _remove(engine: Engine, kind: str, name: str) -> bool:
    with contextlib.suppress(DockerException, OSError):  # Another run may be removing it too.
        if kind == "container":
            engine.client.api.remove_container(name, force=True, v=True)
        else:
            engine.client.api.remove_volume(name, force=True)
        return True
    return False


@contextlib.contextmanager
def _removed_after(engine: Engine, kind: Literal["container", "volume"]) -> Iterator[str]:
    """Yields a name for a container or volume, and removes that after. If gpubake is killed, a watcher does.

    The watcher does the job of testcontainers' Ryuk, which needs an image from Docker Hub and a network.
    """
    name = f"gpubake-{uuid.uuid4().hex[:12]}"
    flags = ["--force", "--volumes"] if kind == "container" else ["--force"]
    reaper = subprocess.Popen(
        ["sh", "-c", _REAPER, "gpubake-reaper", *engine.command, kind, "rm", *flags, name],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield name
    finally:
        with _uninterrupted():
            _remove(engine, kind, name)
            reaper.communicate(b"\n")


def _start(engine: Engine, config: ContainerConfig, image_id: str, name: str) -> Container:
    from testcontainers.core.config import testcontainers_config
    from testcontainers.core.container import DockerContainer

    testcontainers_config.ryuk_disabled = True
    if os.environ.get("DOCKER_AUTH_CONFIG"):  # It would log in to a registry, and nothing is pulled here.
        testcontainers_config.docker_auth_config = ""
    # It makes a client of its own, which we replace, and writes the host it guessed into the environment.
    unused = {"version": engine.client.api.api_version, "environment": {"DOCKER_HOST": "unix:///dev/null"}}
    with _environment_lock:
        host = os.environ.get("DOCKER_HOST")
        container = DockerContainer(image_id, docker_client_kw=unused, name=name)
        if host is None:
            os.environ.pop("DOCKER_HOST", None)
        else:
            os.environ["DOCKER_HOST"] = host
    container.get_docker_client().client = engine.client
    container.image = image_id  # Without the prefix of TESTCONTAINERS_HUB_IMAGE_NAME_PREFIX.
    emulated = _QEMU_ENVIRONMENT[config.arch] if config.arch != engine.arch else {}
    container.with_envs(**{**emulated, **config.env}).with_command(list(config.command[1:]))
    for folder in config.scratch:
        container.with_tmpfs_mount(folder, "exec,mode=1777")
    container.with_kwargs(
        entrypoint=[config.command[0]],
        platform=f"linux/{config.arch}",
        network=None,  # Otherwise testcontainers may join it to the network that gpubake itself runs in.
        network_mode="none",
        use_config_proxy=False,
        user=config.user,
        read_only=config.read_only,
        mounts=[
            *(Mount(target, source) for target, source in config.volumes.items()),
            *(Mount(target, str(source), "bind", read_only=True) for target, source in config.binds.items()),
        ],
        device_requests=gpu_requests(config.gpus) if config.gpus else None,
        healthcheck={"test": ["NONE"]},
        security_opt=["no-new-privileges"],
        log_config=LogConfig(type="json-file", config={"max-size": "32m"}),
        labels=_labels(config.seconds),
    )
    running: Container = container.start().get_wrapped_container()
    return running


def _labels(seconds: float) -> dict[str, str]:
    return {LABEL: "1", _EXPIRES: str(int(time.time() + seconds + _GRACE_SECONDS))}


def gpu_requests(text: str) -> list[DeviceRequest]:
    wanted = text.strip().strip("\"'")
    if wanted == "all" or wanted.isdecimal():
        return [DeviceRequest(count=-1 if wanted == "all" else int(wanted), capabilities=[["gpu"]])]
    if wanted.startswith("device=") and (devices := wanted.removeprefix("device=")):
        return [DeviceRequest(device_ids=devices.split(","), capabilities=[["gpu"]])]
    raise BadInput(f"--gpus {text!r} is not understood", ways_out=["use all, a count, or device=0,1"])


def _wait(container: Container, seconds: float) -> int | None:
    """Returns the exit status, or None at the deadline. Over ssh, the SDK's own timeout has no effect."""
    late = threading.Event()

    def kill() -> None:
        late.set()
        with contextlib.suppress(DockerException, OSError):
            container.kill()

    timer = threading.Timer(seconds, kill)
    timer.daemon = True
    timer.start()
    try:
        status = int(container.wait(timeout=seconds + _KILL_SECONDS)["StatusCode"])
    except NotFound:
        raise EngineError(f"something else removed the container {container.name}") from None
    except OSError:
        if not late.is_set():
            raise
        return None
    finally:
        timer.cancel()
    return None if late.is_set() else status


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C and SIGTERM. A request cut short would still create what we then fail to remove."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)

    def hold(number: int, _: object) -> None:
        if held:
            raise KeyboardInterrupt
        held.append(number)
        log.info("Stopping once the engine has answered; interrupt again to stop now")

    handlers = [signal.signal(each, hold) for each in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])
