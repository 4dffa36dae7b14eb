"""Which engine is taken. The user's engine is a throwaway one, or a socket that only tells its version."""

import json
import os
import socketserver
import threading
from http.server import BaseHTTPRequestHandler

import pytest
from docker.context import ContextAPI

from builder.errors import BadInput, EngineError
from builder.host import emulation, private
from builder.host.connect import connect
from tests.helpers.cli import gpubake


@pytest.fixture
def current(docker_config, monkeypatch, tmp_path):
    """current(host) makes that the engine of the user's current Docker context."""
    for name in ("DOCKER_HOST", "DOCKER_CONTEXT", "GPUBAKE_ENGINE"):
        monkeypatch.delenv(name, raising=False)

    def choose(host=f"unix://{tmp_path}/absent.sock"):
        ContextAPI.create_context("users", host=host)
        ContextAPI.set_current_context("users")
        return host

    return choose


@pytest.fixture
def old_engine(tmp_path_factory, request):
    version = getattr(request, "param", {"Version": "20.10.24+dfsg1"})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({**version, "ApiVersion": "1.41"}).encode())

        def log_message(self, *_):
            pass

    path = tmp_path_factory.mktemp("old") / "s"
    with socketserver.UnixStreamServer(str(path), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"unix://{path}"
        server.shutdown()


@pytest.fixture
def ordinary_user(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)


@pytest.mark.engine
@pytest.mark.slow
def test_an_engine_that_is_too_old_is_replaced_and_the_reason_is_given(
    own_cache, current, old_engine, caplog
):
    current(old_engine)
    with caplog.at_level("INFO", "builder"):
        assert connect().private
    assert "Setting up a private engine" in caplog.text
    assert "is Docker 20.10.24+dfsg1, which is too old" in caplog.text


@pytest.mark.engine
def test_an_adequate_engine_is_used_and_nothing_asks_for_root(second_engine, current, monkeypatch, request):
    current(second_engine.host)
    assert connect(context="second").info["ID"] == second_engine.info["ID"]
    monkeypatch.setenv("PATH", f"{second_engine.private.home}:{os.environ['PATH']}")
    request.getfixturevalue("ordinary_user")
    engine = connect()
    assert (engine.host, engine.private) == (second_engine.host, None)
    assert engine.command == (str(second_engine.private.client),)
    emulation.require(engine, engine.arch)
    monkeypatch.setattr(emulation, "can_run", lambda *_: False)
    with pytest.raises(EngineError, match="apt install qemu-user-static"):
        emulation.require(engine, "arm64")
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(EngineError, match="there is no `docker` command"):
        connect()


def test_an_ordinary_user_with_no_engine_is_told_what_to_install(current, ordinary_user, tmp_path):
    current()
    with pytest.raises(EngineError) as raised:
        connect()
    assert "no Docker engine runs at" in raised.value.message
    assert "install Docker 24 or later with buildx" in str(raised.value)

    result = gpubake("-C", tmp_path, "doctor", "--offline", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (3, False)
    assert "docker-buildx" in report["items"][0]["fix"]


def test_another_system_gets_no_private_engine(current, old_engine, monkeypatch):
    current(old_engine)
    monkeypatch.setattr(private, "host_suite", lambda: None)
    with pytest.raises(EngineError, match=r"(?s)too old.*does not run Debian.*install Docker 24"):
        connect()


@pytest.mark.parametrize(
    "old_engine", [{"Version": "5.4.2", "Components": [{"Name": "Podman Engine"}]}], indirect=True
)
def test_podman_is_called_by_its_name(current, old_engine, ordinary_user):
    current(old_engine)
    with pytest.raises(EngineError, match="is Podman, which has no BuildKit"):
        connect()


def test_a_socket_that_the_user_may_not_open_names_the_group(current, old_engine, ordinary_user, monkeypatch):
    current(old_engine)
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(EngineError, match="usermod -aG docker"):
        connect()


def test_an_engine_that_was_asked_for_by_name_is_never_swapped(current, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", current())
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(EngineError, match=r"absent\.sock"):
        connect()
    assert not (tmp_path / "cache").exists()


def test_bad_choices(current, monkeypatch):
    with pytest.raises(BadInput, match="no Docker context named 'nowhere'"):
        connect(context="nowhere")
    monkeypatch.setenv("GPUBAKE_ENGINE", "podman")
    with pytest.raises(BadInput, match="use auto, system or private"):
        connect()
