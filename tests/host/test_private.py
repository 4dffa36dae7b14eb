"""The private engine's life: set-up, two runs at once, kills, interruptions and a full disk."""

import json
import os
import signal
import socket
from pathlib import Path

import pytest

from builder.cache import store
from builder.engine import containers
from builder.errors import DiskError, EngineError, NetworkError
from builder.host.base import pull
from builder.host.connect import connect
from builder.host.private import PrivateEngine
from builder.host.programs import unpack_programs
from tests.helpers.registry import closed_port
from tests.helpers.runs import spawn, wait_until

pytestmark = pytest.mark.engine

CONNECT = "from builder.host.connect import connect; print(connect().private.pid())"


def processes_of(private):
    def mentions(entry):
        try:
            line = (entry / "cmdline").read_bytes()
        except OSError:
            return False
        return private.name.encode() in line or os.fsencode(private.home) in line

    return [entry.name for entry in Path("/proc").glob("[0-9]*") if mentions(entry)]


def test_two_runs_at_once_start_one_engine_that_outlives_them(own_cache):
    runs = [spawn(CONNECT), spawn(CONNECT)]
    said = [run.communicate() for run in runs]
    assert [run.returncode for run in runs] == [0, 0], said
    assert "".join(err for _, err in said).count("Started a private engine") == 1
    assert {int(out) for out, _ in said} == {PrivateEngine().pid()}
    engine = connect(set_up=False, restart=False)
    assert engine.containerd_store
    assert engine.info["DockerRootDir"].startswith(str(own_cache))


@pytest.mark.slow
def test_an_engine_that_is_killed_under_a_container_is_reported_and_comes_back_whole(own_cache, base):
    engine = connect()
    pull(engine, base, engine.arch)
    job = f"ContainerConfig(image={base!r}, arch={engine.arch!r}, command=['sleep', '600'], seconds=600)"
    run = spawn(f"{CONNECT}\nfrom builder.engine.containers import *\nrun(connect(), {job})")
    wait_until(engine.client.api.containers)
    os.kill(engine.private.pid(), signal.SIGKILL)

    _, said = run.communicate()
    assert run.returncode == 3
    assert "stopped answering" in said
    assert "run the command again, which restarts it" in said
    assert "Traceback" not in said
    wait_until(lambda: not processes_of(engine.private))
    assert str(own_cache) not in Path("/proc/mounts").read_text()
    with pytest.raises(EngineError):
        connect(set_up=False, restart=False)

    job = containers.ContainerConfig(image=base, arch=engine.arch, command=["echo", "back"], seconds=60)
    assert containers.run(connect(set_up=False), job).stdout == "back\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interrupted_start_leaves_no_process(own_cache, number):
    private = PrivateEngine()
    # The engine starts as usual, and the run is kept waiting for it.
    run = spawn(f"from builder.host.private import *\nPrivateEngine.answers = lambda _: False\n{CONNECT}")
    wait_until(private.socket.exists)
    run.send_signal(number)
    assert "Traceback" not in run.communicate()[1]
    assert run.returncode == 128 + number
    wait_until(lambda: not processes_of(private))
    assert not private.runtime.exists()


@pytest.mark.slow
def test_a_damaged_state_file_does_not_start_a_second_engine_on_the_same_data(own_cache):
    private = connect().private
    before = private.pid()
    (private.home / "state.json").write_text("{")
    assert connect().private.pid() == before
    (private.home / "state.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(EngineError, match="is in format 2"):
        connect()
    (private.home / "state.json").unlink()


@pytest.mark.slow
def test_an_interrupted_download_leaves_no_files_and_no_apt(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as stalled:
        stalled.settimeout(120)
        monkeypatch.setenv("GPUBAKE_APT_MIRROR", f"http://127.0.0.1:{stalled.getsockname()[1]}/debian")
        run = spawn("from builder.host.programs import *; docker_programs()")
        with stalled.accept()[0] as connection:
            run.terminate()
            run.communicate()
            connection.settimeout(10)
            while connection.recv(4096):  # The end of the stream shows that apt's helper has gone.
                pass
    assert run.returncode == 128 + signal.SIGTERM
    assert not [path for path in (store() / "programs").iterdir() if path.suffix != ".lock"]


def test_a_mirror_that_does_not_answer_is_named_without_its_password(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("GPUBAKE_APT_MIRROR", f"http://me:hunter2@127.0.0.1:{closed_port()}/debian")
    with pytest.raises(NetworkError, match="cannot fetch packages from the Debian mirror") as raised:
        unpack_programs("runc", {"runc": ["runc"]})
    assert "127.0.0.1" in str(raised.value)
    assert "hunter2" not in str(raised.value)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.slow
def test_a_full_disk_during_set_up(tmp_path, monkeypatch, small_disk):
    small_disk(tmp_path / "cache", "1m")
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(DiskError, match=r"needs about 0\.6 GB in .*cache, and 0\.0 GB is free"):
        unpack_programs("runc", {"runc": ["runc"]})
    assert not (store() / "programs/runc").exists()


@pytest.mark.slow
def test_a_full_disk_in_the_engine(own_cache, small_disk, import_tiny):
    small_disk(own_cache / "engine/data", "16m")
    engine = connect()
    engine.require_disk(10**6)
    with pytest.raises(DiskError, match=r"needs about 2\.0 GB in .*engine/data, and 0\.0 GB is free"):
        engine.require_disk(2 * 10**9)
    with pytest.raises(DiskError, match="cannot import large: the disk is full"):
        import_tiny(engine, "large", os.urandom(20 * 2**20))
    engine.private.stop()
