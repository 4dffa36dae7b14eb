"""What a builder can reach. Its driver does not tell, so a test build fetches from a local port."""

import functools
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from builder.engine.engine import Engine
from builder.errors import EngineError


def sees_loopback(engine: Engine, builder: str | None) -> bool:
    """Returns whether 127.0.0.1 is this machine for the builder, and for its builds on the host network."""
    return _reach(engine, builder)[0]


def build_network(engine: Engine, builder: str | None, *, loopback: bool = False) -> str | None:
    """Returns the --network for a build. With `loopback`, its steps must reach a server on this machine."""
    return "host" if (loopback or engine.build_network) and _reach(engine, builder)[1] else None


def refuses_connection(engine: Engine, builder: str | None, host: str) -> bool:
    """Returns whether nothing listens at a registry's HOST:PORT, as the builder sees it."""
    return "connection refused" in _fetch(engine, builder, f"http://{host}/v2/")


@contextmanager
def serve_folder(folder: Path) -> Iterator[tuple[int, set[str]]]:
    """Serves a folder on this machine's loopback. Yields the port, and the paths that are requested."""
    asked = set()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_: object) -> None:
            asked.add(getattr(self, "path", ""))

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port, asked
        finally:
            server.shutdown()


@functools.cache
def _reach(engine: Engine, builder: str | None) -> tuple[bool, bool]:
    """Returns whether the builder shares this machine's loopback, and whether it grants --network=host."""
    if engine.builder(builder).in_engine and engine.is_local and not engine.rootless:
        return True, True
    path = f"/{uuid.uuid4().hex}"  # A 404 fails the build, which so leaves nothing in the builder's cache.
    with tempfile.TemporaryDirectory(prefix="gpubake-") as empty, serve_folder(Path(empty)) as (port, asked):
        url = f"http://127.0.0.1:{port}{path}"
        granted = "network.host is not allowed" not in _fetch(engine, builder, url, "--network=host")
        if not granted:
            _fetch(engine, builder, url)
    return path in asked, granted


def _fetch(engine: Engine, builder: str | None, url: str, *flags: str) -> str:
    """Has the builder fetch `url`, which needs no base image. Returns the error, or "" on success."""
    options = [*([f"--builder={builder}"] if builder else []), *flags, "--output=type=cacheonly"]
    with tempfile.TemporaryDirectory(prefix="gpubake-") as folder:
        Path(folder, "Dockerfile").write_text(f"FROM scratch\nADD {url} /answer\n", encoding="utf-8")
        try:
            engine.docker("buildx", "build", "--progress=plain", *options, folder, doing="ask the builder")
        except EngineError as error:
            return "\n".join(error.details)
    return ""
