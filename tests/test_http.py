"""The shared session: retries, certificates, proxies, and the progress of a download."""

import os
import pty
import random
import select
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest
import requests

from builder import http
from tests.helpers.certificates import self_signed
from tests.helpers.index import LocalIndex
from tests.helpers.registry import closed_port


def fetch(index):
    def transfer():
        response = http.SESSION.get(index.url, timeout=30)
        response.raise_for_status()
        return response.content

    return http.retrying(transfer)


FAILURES = {
    "busy": lambda request: request.answer(503),
    "a Retry-After that is no time": lambda request: request.answer(429, b"", {"Retry-After": "soon"}),
    "hangs up": lambda request: True,
    "cut short": lambda request: request.answer(200, b"half", {"Content-Length": 8}),
}


@pytest.mark.parametrize("fail", FAILURES.values(), ids=FAILURES)
def test_every_temporary_failure_gets_the_same_attempts(index, fail):
    index.intercept = lambda r: fail(r) if len(index.requests) < http.ATTEMPTS else r.answer(200, b"whole")
    assert fetch(index) == b"whole"
    index.intercept = fail
    for attempts in (1, http.ATTEMPTS):
        index.requests.clear()
        with http.limit_attempts(attempts), pytest.raises(requests.RequestException):
            fetch(index)
        assert len(index.requests) == attempts


def test_a_refusal_is_not_repeated(index):
    index.intercept = lambda request: request.answer(403)
    with pytest.raises(requests.HTTPError):
        fetch(index)
    assert len(index.requests) == 1


def test_pauses_grow_unless_the_server_names_one(index, monkeypatch):
    pauses = []
    monkeypatch.setattr(http.RETRY, "backoff_factor", 0.5)
    monkeypatch.setattr("time.sleep", pauses.append)
    asked = [{"Retry-After": 3600}, {}, {}, {}]
    index.intercept = lambda request: request.answer(503, b"", asked.pop(0))
    assert http.SESSION.get(index.url, timeout=30).status_code == 503
    assert pauses == [60, 1, 2]


@pytest.fixture
def tls_server(tmp_path):
    """The address of a server that answers 404 over TLS, and its self-signed certificate."""
    certificate = self_signed(tmp_path / "server.crt")
    with LocalIndex(tmp_path / "empty", [certificate]) as server:
        yield server.url.split("/")[2], certificate


def test_pips_certificate_is_trusted_for_indexes_alone(project, tls_server, monkeypatch):
    host, certificate = tls_server
    monkeypatch.setenv("GPUBAKE_INDEX_PYPI", f"https://{host}/simple/")
    assert "certificate verify failed" in project.refusal(status=3)
    monkeypatch.setenv("PIP_CERT", str(certificate))
    assert "app" in project.refusal(status=1)
    with pytest.raises(requests.exceptions.SSLError):
        http.SESSION.get(f"https://{host}/", timeout=30)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    assert http.SESSION.get(f"https://{host}/", timeout=30).status_code == 404
    monkeypatch.setenv("PIP_CERT", f"{certificate}.missing")
    assert "cannot use the certificate" in project.refusal(status=2)


def test_pips_trusted_hosts_and_client_certificate(project, tmp_path, monkeypatch):
    server, client = (self_signed(tmp_path / f"{name}.crt") for name in ("server", "client"))
    (tmp_path / "client.pem").write_text(client.read_text() + client.with_suffix(".key").read_text())
    with LocalIndex(tmp_path / "guarded", [server, client]) as index:
        index.add("app", "1")
        monkeypatch.setenv("GPUBAKE_INDEX_PYPI", index.url)
        monkeypatch.setenv("PIP_TRUSTED_HOST", index.url.split("/")[2])
        assert "verify failed" not in project.refusal(status=3)
        monkeypatch.setenv("PIP_CLIENT_CERT", str(tmp_path / "client.pem"))
        assert project.versions() == {"app": "1"}
        monkeypatch.setenv("PIP_TRUSTED_HOST", "127.0.0.1:1")
        assert "PIP_CERT" in project.refusal("--upgrade", status=3)


def test_the_proxy_and_its_login_are_chosen_again_after_a_redirect(index, tmp_path, monkeypatch):
    seen = []
    index.intercept = lambda r: seen.append(r.headers["Proxy-Authorization"]) or r.answer(200)
    with LocalIndex(tmp_path / "proxy") as proxy:
        moved = {"Location": index.url}
        proxy.intercept = lambda r: seen.append(r.headers["Proxy-Authorization"]) or r.answer(302, b"", moved)
        monkeypatch.setenv("http_proxy", "me:p#é/[@" + proxy.url.split("/")[2])
        monkeypatch.setenv("no_proxy", index.url.split("/")[2])
        assert http.SESSION.get(proxy.url, timeout=30).status_code == 200
    assert seen == [http.basic(b"me", "p#é/[".encode()), None]


def test_a_redirect_to_no_url_is_an_error_of_the_request(index):
    index.intercept = lambda request: request.answer(302, b"", {"Location": "http://[oops/"})
    with pytest.raises(requests.RequestException, match="not a URL"):
        fetch(index)


def test_pips_proxy_is_used_for_indexes(project, index, monkeypatch):
    monkeypatch.setenv("GPUBAKE_INDEX_PYPI", wanted := f"http://127.0.0.1:{closed_port()}/simple/")
    monkeypatch.setenv("PIP_PROXY", index.url.removesuffix("/simple/"))
    project.refusal()
    assert f"{wanted}app/" in index.requests


def tunnel(request, port):
    """Answers CONNECT as a proxy does, for one port on loopback."""
    with socket.create_connection(("127.0.0.1", port)) as server:
        request.answer(200, headers={"Content-Length": None})
        other = {server: request.connection, request.connection: server}
        while data := (ready := select.select(other, [], [])[0][0]).recv(2**16):
            other[ready].sendall(data)
    return True


def test_https_goes_through_a_proxys_tunnel_and_each_login_stays_on_its_side(project, tmp_path, monkeypatch):
    certificate, outside, inside = self_signed(tmp_path / "server.crt"), set(), set()
    with LocalIndex(tmp_path / "secure", [certificate]) as index, LocalIndex(tmp_path / "proxy") as proxy:
        index.add("app", "1")
        index.credentials, host = "me:for-index", index.url.split("/")[2]
        index.intercept = lambda request: inside.add(request.headers["Proxy-Authorization"])

        def intercept(request):
            outside.add((request.command, request.path, request.headers["Authorization"]))
            if request.headers["Proxy-Authorization"] != http.basic(b"me", b"for#proxy"):
                return request.answer(407)
            return tunnel(request, int(host.partition(":")[2]))

        proxy.intercept = intercept
        monkeypatch.setenv("GPUBAKE_INDEX_PYPI", f"https://{index.credentials}@{host}/simple/")
        monkeypatch.setenv("PIP_CERT", str(certificate))
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("https_proxy", "me:for#proxy@" + proxy.url.split("/")[2])
        assert project.versions() == {"app": "1"}
        monkeypatch.setenv("https_proxy", "me:mistyped@" + proxy.url.split("/")[2])
        refusal = project.refusal("--upgrade", status=3)
    assert "407" in refusal and "HTTPS_PROXY" in refusal and "mistyped" not in refusal
    assert (outside, inside) == ({("CONNECT", host, None)}, {None})


def test_a_download_has_a_bar_in_a_terminal_and_none_in_a_log(project, index, tmp_path):
    index.ranges = False
    wheel = index.add("app", "1", files={"app/weights.bin": random.Random(0).randbytes(2**20)})
    command = [sys.executable, "-m", "builder", "-C", project.root, "lock", "--upgrade"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}

    log = subprocess.run(command, env=env | {"FORCE_COLOR": "1"}, capture_output=True, check=True).stderr
    assert f"Downloading all of {wheel.name}".encode() in log
    assert not set(log) & set(b"\x1b\r")

    screen, (ours, theirs) = b"", pty.openpty()
    env["GPUBAKE_INDEX_CACHE_DIR"] = str(tmp_path / "empty")
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=theirs) as run:
        os.close(theirs)
        with suppress(OSError):  # Linux ends a terminal's output with EIO.
            while chunk := os.read(ours, 2**16):
                screen += chunk
    os.close(ours)
    assert run.returncode == 0
    assert any(wheel.name in line and "/1.0 MB" in line for line in screen.decode().split("\r"))


def test_a_burst_of_connections_asks_the_name_server_once_and_a_later_one_asks_again(index, monkeypatch):
    asked, now, real = [], [100.2], socket.getaddrinfo

    def name_server(host, *rest):
        if not host.endswith(".test"):
            return real(host, *rest)
        asked.append(host)
        if host == "late.test" and now[0] < 101:
            raise socket.gaierror(socket.EAI_AGAIN, "temporary failure")
        return [*real("127.0.0.2", *rest), *real("127.0.0.1", *rest)]  # Only the second one listens.

    def host_header(host):
        url = index.url.replace("127.0.0.1", host)
        return http.SESSION.get(url, timeout=30, headers={"Connection": "close"}).text.partition(":")[0]

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(socket, "getaddrinfo", name_server)
    monkeypatch.setattr(http, "time", SimpleNamespace(monotonic=lambda: now[0]))
    index.intercept = lambda request: request.answer(200, request.headers["Host"].encode())
    with ThreadPoolExecutor(32) as pool:
        assert set(pool.map(host_header, ["index.test"] * 32)) == {"index.test"}
    with pytest.raises(requests.ConnectionError) as failure:
        host_header("late.test")
    assert http.root_cause(failure.value) == "temporary failure"
    now[0] += 1
    assert host_header("late.test") == "late.test"
    assert asked == ["index.test", "late.test", "late.test"]
