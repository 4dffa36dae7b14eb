"""Fixtures for tests on a real engine. Each sets up what it needs, and fails if it cannot: none skips."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from builder.cache import store
from builder.host import emulation, private
from builder.host.connect import connect, open_private
from builder.host.private import PrivateEngine
from builder.host.programs import docker_programs
from builder.spec.fields import ARCHES
from builder.spec.target import host_arch
from tests.helpers import bases
from tests.helpers.daemons import Daemon, link_programs
from tests.helpers.programs import CACHE, STORE
from tests.helpers.registry import HTPASSWD, LocalRegistry


@pytest.fixture(scope="session")
def engine():
    """The engine that the product would take, able to run both architectures."""
    found = connect()
    for arch in ARCHES:
        emulation.require(found, arch)
    return found


@pytest.fixture
def registry(tmp_path):
    """An empty registry: `.host`, `.stop()`, `.start()`."""
    with LocalRegistry(tmp_path / "registry") as served:
        yield served


@pytest.fixture
def locked_registry(tmp_path):
    """An empty registry that wants registry.USER and registry.PASSWORD."""
    with LocalRegistry(tmp_path / "locked-registry", HTPASSWD) as served:
        yield served


@pytest.fixture(scope="session")
def base_registry(tmp_path_factory):
    """Serves the bases, which are cached between runs. Push nothing else to it."""
    with LocalRegistry(tmp_path_factory.mktemp("base-registry"), storage=bases.STORAGE) as served:
        yield served


@pytest.fixture(scope="session")
def base(base_registry):
    """127.0.0.1:PORT/python:12, for both architectures: Debian 12 with Python 3.11, venv and patchelf."""
    return bases.publish(base_registry.host, "python", bases.PYTHON, ARCHES)


@pytest.fixture(scope="session")
def compiler_base(base_registry):
    """`base` with g++ and Python's headers, for this machine's architecture only."""
    return bases.publish(base_registry.host, "compiler", bases.COMPILER, [host_arch()])


@contextlib.contextmanager
def throwaway_cache(shared=()):
    """A cache folder with no engine yet. It shares the fetched programs, and its engine is removed after."""
    assert not private.why_unavailable(), (
        f"this test starts an engine of its own, but {private.why_unavailable()}"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUBAKE_CACHE_DIR", str(CACHE))
        docker_programs()
    folder = Path(tempfile.mkdtemp(prefix="throwaway-", dir=CACHE.parent)).resolve()
    for name in ("programs", *shared):
        (STORE / name).mkdir(exist_ok=True)
        (store(lambda: folder) / name).symlink_to(STORE / name)
    try:
        yield folder
    finally:
        PrivateEngine(folder / "engine").remove()
        shutil.rmtree(folder)


def has_own_engine():
    """Whether this process has an engine to itself, which goes with all that is in it."""
    return "PYTEST_XDIST_WORKER" in os.environ and not private.why_unavailable()


@pytest.fixture(scope="session", autouse=True)
def _cache_of_this_worker():
    """Tests prune an engine and count what it holds, so processes that run side by side share none."""
    if not has_own_engine():
        yield
        return
    with throwaway_cache(shared=("apt", "bases")) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUBAKE_CACHE_DIR", str(folder))
        patch.setenv("GPUBAKE_ENGINE", "private")
        yield


@pytest.fixture
def own_cache(monkeypatch):
    """Points gpubake, and any command started from here, at a cache and a private engine of its own."""
    with throwaway_cache() as folder:
        monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(folder))
        monkeypatch.setenv("GPUBAKE_ENGINE", "private")
        yield folder


@pytest.fixture
def docker_config(tmp_path, monkeypatch):
    """An empty stand-in for ~/.docker, for contexts and logins. The user's plugins are still found."""
    folder = tmp_path / "docker-config"
    folder.mkdir()
    plugins = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "cli-plugins")
    (folder / "config.json").write_text(json.dumps({"cliPluginsExtraDirs": [str(plugins)]}))
    monkeypatch.setenv("DOCKER_CONFIG", str(folder))
    return folder


@pytest.fixture
def second_engine(docker_config):
    """Another engine, empty, and removed afterwards. `connect(context="second")` reaches it too."""
    with throwaway_cache() as folder:
        started = PrivateEngine(folder / "engine")
        started.start()
        found = open_private(started)
        create = [*found.command, "context", "create", "second", "--docker", f"host={found.host}"]
        subprocess.run(create, check=True, capture_output=True)
        yield found


@pytest.fixture
def classic_engine(monkeypatch):
    """An empty engine with the classic image store. gpubake, and any command started from here, takes it."""
    with tempfile.TemporaryDirectory(prefix="classic-") as folder:  # Short, for its sockets.
        daemon = Daemon(Path(folder, "engine"), link_programs(Path(folder, "bin")), classic=True)
        try:
            monkeypatch.setenv("DOCKER_HOST", daemon.start().host)
            monkeypatch.setenv("GPUBAKE_ENGINE", "system")
            found = connect()
            assert not found.containerd_store
            yield found
        finally:
            daemon.stop()
