"""A running engine: its two clients, its buildx builders, and what it can do."""

import re
import shutil
import socket
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

import docker
from docker.errors import DockerException, ImageNotFound
from requests import RequestException
from urllib3.exceptions import HTTPError

from builder.address import is_loopback
from builder.engine import ledger
from builder.engine.process import failure, run
from builder.errors import CannotRun, DiskError, EngineError
from builder.registry.reference import Reference
from builder.spec.fields import Arch
from builder.spec.target import parse_arch

LABEL = "gpubake.made"
"""On the images, containers and volumes that gpubake makes for its own use."""
OWN_CONTAINERD = "containerd/daemon"
"""Under the data-root of an engine that starts its own containerd."""
CONTAINERD_BLOBS = "io.containerd.content.v1.content/blobs"
SYSTEM_CONTAINERD = "/var/lib/containerd"


@dataclass(frozen=True, kw_only=True)
class Builder:
    name: str
    driver: str
    buildkit: str
    """BuildKit's version."""
    node_arches: list[list[str]]
    """For each node, the architectures that it can run. The first is native."""
    running: bool
    classic: bool
    """Whether it is the BuildKit of a classic image store, which knows no OCI layout and links no layers."""

    @property
    def in_engine(self) -> bool:
        """Whether this is the engine's own BuildKit. No other builder sees the engine's images."""
        return self.driver == "docker"

    def runs(self, arch: str) -> bool:
        return any(arch in node for node in self.node_arches)


def parse_builder(text: str, engine_version: str, *, containerd_store: bool) -> Builder:
    """Returns the builder in the output of `docker buildx inspect`, which succeeds even for a broken one."""

    def values(key: str) -> list[str]:
        return [each.strip() for each in re.findall(rf"^{key}:[ \t]*(\S.*)", text, re.M | re.I)]

    name, driver = ("".join(values(key)[:1]) for key in ("Name", "Driver"))
    if errors := values("Error"):
        ways_out = ["see `docker buildx ls`", "choose another with --builder"]
        raise EngineError(f"the builder {name} does not answer", details=errors, ways_out=ways_out)
    # Debian's engine does not number the BuildKit inside it, so the engine's own version stands for it.
    versions = [each for each in values("BuildKit(?: version)?") if not each.startswith("v0.0.0")]
    unnumbered = f"docker-{engine_version}" if driver == "docker" else "unknown"
    return Builder(
        name=name,
        driver=driver,
        buildkit=versions[0] if versions else unnumbered,
        node_arches=[re.findall(r"linux/(\w+)", each) for each in values("Platforms")],
        running=all(status == "running" for status in values("Status")),
        classic=driver == "docker" and not containerd_store,
    )


class PrivateDaemon(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def log_file(self) -> Path: ...

    def lending(self, blobs: Mapping[str, Path]) -> AbstractContextManager[set[str]]:
        """Yields the digests of the blobs that it took without an upload, and has for this block."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Engine:
    host: str
    client: docker.DockerClient
    command: tuple[str, ...]
    """The `docker` command that talks to this engine and has buildx."""
    private: PrivateDaemon | None = None
    """Set if gpubake started this engine itself."""
    context: str = "default"
    """Its Docker context. buildx gives the engine's own builder the same name."""
    _builders: dict[str | None, Builder] = field(default_factory=dict, repr=False)

    @cached_property
    def info(self) -> dict[str, Any]:
        with self.errors("ask the engine about itself"):
            return dict(self.client.info())

    @property
    def version(self) -> str:
        return str(self.info["ServerVersion"])

    @property
    def arch(self) -> Arch:
        return parse_arch(self.info["Architecture"])

    @property
    def containerd_store(self) -> bool:
        """Whether images are kept by containerd, and so have a digest before they are pushed."""
        return any("io.containerd.snapshotter" in value for _, value in self.info["DriverStatus"] or ())

    @property
    def rootless(self) -> bool:
        return "name=rootless" in (self.info.get("SecurityOptions") or ())

    @property
    def maps_users(self) -> bool:
        """Whether the engine maps a container's UIDs to other UIDs on its machine."""
        return self.rootless or "name=userns" in (self.info.get("SecurityOptions") or ())

    @cached_property
    def build_network(self) -> str | None:
        """The --network that builds need: the host's if the engine has no bridge, like a private one."""
        with self.errors("list the networks"):
            networks = self.client.api.networks(names=["bridge"])
        return None if any(each["Name"] == "bridge" for each in networks) else "host"

    @property
    def is_local(self) -> bool:
        """Whether the engine sees this machine's files. A socket may lead into a VM or out of a container."""
        return self.host.startswith("unix://") and self.info["Name"] == socket.gethostname()

    @property
    def mirrors(self) -> list[str]:
        """Its `registry-mirrors`, without those on another machine's loopback."""
        listed = (self.info.get("RegistryConfig") or {}).get("Mirrors") or ()
        return [url for url in listed if self.is_local or not is_loopback(urlsplit(url).hostname or "")]

    def builder(self, name: str | None = None, *, start: bool = True) -> Builder:
        """Returns the named buildx builder, or the current one. `start` starts a stopped builder."""
        if name in self._builders:
            return self._builders[name]
        # python-on-whales would run `buildx ls`, which needs buildx 0.13 and waits for every other builder.
        named = [name] if name else []
        doing = " ".join(["inspect the builder", *named])
        text = self.docker("buildx", "inspect", *(["--bootstrap"] if start else []), *named, doing=doing)
        found = parse_builder(text, self.version, containerd_store=self.containerd_store)
        if found.running:
            self._builders[name] = found
        return found

    @property
    def data_folders(self) -> list[str]:
        """Where its images and build cache are. The system's containerd has a folder of its own."""
        address = (self.info.get("Containerd") or {}).get("Address")
        shared = self.containerd_store and address == "/run/containerd/containerd.sock"
        return [*([SYSTEM_CONTAINERD] if shared else []), self.info["DockerRootDir"]]

    def free_disk(self) -> int | None:
        """Free bytes where images are stored. None if that cannot be seen from here."""
        for folder in self.data_folders if self.is_local else ():
            with suppress(OSError):
                return shutil.disk_usage(folder).free
        return None

    def require_disk(self, needed: int) -> None:
        free = self.free_disk()
        if free is not None and free < needed:
            move = "set GPUBAKE_CACHE_DIR" if self.private else "move the engine's data-root"
            raise DiskError(
                f"this needs about {needed / 1e9:.1f} GB in {self.data_folders[0]}, "
                f"and {free / 1e9:.1f} GB is free",
                ways_out=["run `gpubake clean --images`", f"{move} to a larger disk"],
            )

    def image(self, reference: str) -> dict[str, Any] | None:
        """Returns `docker inspect`'s data for an image, or None if the engine lacks it. Never pulls."""
        with self.errors(f"inspect {reference}"), suppress(ImageNotFound):
            return dict(self.client.images.get(reference).attrs)
        return None

    def image_ids(self) -> list[str]:
        with self.errors("list the images"):
            return [str(each) for each in self.client.api.images(quiet=True)]

    def remember(self, image_id: str, name: str = "") -> None:
        """Records that gpubake put the image into this engine, so that `clean` may remove it and its name."""
        if image_id:
            ledger.note(self.info["ID"], image_id, name)

    def tag(self, image_id: str, name: str) -> None:
        """Gives one of gpubake's images this NAME:TAG, which `clean` may then remove."""
        reference = Reference.parse(name)
        with self.errors(f"tag {name}"):
            self.client.api.tag(image_id, reference.name, reference.tag)
        self.remember(image_id, name)

    def remove_image(self, reference: str) -> bool:
        """Returns whether the image was removed. It stays if a container uses it, or the engine is down."""
        with suppress(DockerException, OSError):
            self.client.api.remove_image(reference)
            return True
        return False

    def docker(self, *arguments: str, doing: str) -> str:
        """Runs the `docker` command, for what the SDK cannot do, and returns its output."""
        try:
            return run([*self.command, *arguments], doing=doing)
        except EngineError as error:
            raise self.failure(doing, "\n".join(error.details)) from None

    def answers(self) -> bool:
        with suppress(DockerException, OSError):
            return bool(self.client.ping())
        return False

    def failure(self, doing: str, output: str) -> CannotRun:
        """Returns the error for any failure on this engine, which may have died or filled its disk."""
        if self.answers():
            return failure(doing, output)
        details = [f"its log is {self.private.log_file}"] if self.private else []
        again = "run the command again, which restarts it" if self.private else "start it and try again"
        message = f"cannot {doing}: the engine at {self.host} stopped answering"
        return EngineError(message, details=details, ways_out=[again])

    @contextmanager
    def errors(self, doing: str) -> Iterator[None]:
        """Turns the SDK's exceptions into gpubake's errors. `doing` completes "cannot ..."."""
        try:
            yield
        except (DockerException, RequestException, HTTPError, ConnectionError) as error:
            raise self.failure(doing, str(getattr(error, "explanation", None) or error)) from None
