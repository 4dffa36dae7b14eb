"""A package index on the loopback interface, with switches for the ways that real ones misbehave."""

import base64
import functools
import hashlib
import html
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from packaging.utils import canonicalize_name

from builder.files import sha256_of
from tests.helpers.certificates import serve_tls
from tests.helpers.wheels import make_wheel


class LocalIndex:
    """Serves every wheel and sdist under `folder`. Use it as a context manager."""

    def __init__(self, folder, tls=()):
        self._tls = tls  # the arguments of serve_tls
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.json = True
        self.ranges = True
        self.hashes = True
        self.etags = False
        self.credentials = None  # "user:password"
        self.details = {}  # file name -> further keys of its JSON entry, such as "yanked"
        self.intercept = None  # called with each request's handler; returns True if it has answered
        self.requests = []
        self.bytes_sent = 0

    def add(self, name, version, **wheel):
        return make_wheel(self.folder, name, version, **wheel)

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.request_queue_size = 128
        self._server.server_bind()
        self._server.server_activate()
        self._server.index = self
        if self._tls:
            serve_tls(self._server, *self._tls)
        self._server.handle_error = lambda *_: None  # Clients hang up once they have read enough.
        self.url = f"http{'s' if self._tls else ''}://127.0.0.1:{self._server.server_port}/simple/"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def entries(self, project):
        for path in sorted([*self.folder.rglob("*.whl"), *self.folder.rglob("*.tar.gz")]):
            if canonicalize_name(re.split(r"-\d", path.name)[0]) == project:
                yield {
                    "filename": path.name,
                    "url": f"/files/{quote(str(path.relative_to(self.folder)))}",
                    "hashes": {"sha256": _sha256(path)} if self.hashes else {},
                    "size": path.stat().st_size,
                    "upload-time": "2020-01-01T00:00:00Z",
                    **self.details.get(path.name, {}),
                }


def _sha256(path):
    """A link leads to a large wheel that tests share, and that never changes."""
    return _sha256_once(path.resolve()) if path.is_symlink() else sha256_of(path)


_sha256_once = functools.cache(sha256_of)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.index.bytes_sent += len(body)
            self.wfile.write(body)
        return True

    def do_GET(self):
        index = self.server.index
        index.requests.append(self.path)
        if index.intercept and index.intercept(self):
            return
        expected = index.credentials and "Basic " + base64.b64encode(index.credentials.encode()).decode()
        kind, _, name = unquote(urlsplit(self.path).path).strip("/").partition("/")
        if expected and self.headers["Authorization"] != expected:
            self.answer(401, headers={"WWW-Authenticate": "Basic"})
        elif kind == "simple" and (entries := list(index.entries(name))):
            self._page(name, entries, index.json)
        elif kind == "files" and (index.folder / name).is_file():
            self._file((index.folder / name).read_bytes(), index.ranges)
        else:
            self.answer(404)

    do_HEAD = do_CONNECT = do_GET

    def _page(self, name, entries, as_json):
        if as_json:
            page = json.dumps({"meta": {"api-version": "1.1"}, "name": name, "files": entries})
            headers = {"Content-Type": "application/vnd.pypi.simple.v1+json"}
            if self.server.index.etags:
                headers["ETag"] = f'W/"{hashlib.sha256(page.encode()).hexdigest()}"'
                if self.headers["If-None-Match"] == headers["ETag"]:
                    return self.answer(304, headers=headers)
            return self.answer(200, page.encode(), headers)
        links = []
        for entry in entries:
            fragment = "".join(f"#{name}={value}" for name, value in entry["hashes"].items())
            yanked = ' data-yanked=""' if entry.get("yanked") else ""
            links.append(f'<a href="{entry["url"]}{fragment}"{yanked}>{html.escape(entry["filename"])}</a>')
        return self.answer(200, "\n".join(links).encode(), {"Content-Type": "text/html"})

    def _file(self, data, ranges):
        match = ranges and re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "")
        if not match:
            return self.answer(200, data, {"Accept-Ranges": "bytes"} if ranges else {})
        start = int(match[1]) if match[1] else max(0, len(data) - int(match[2]))
        end = min(len(data), int(match[2]) + 1) if match[1] and match[2] else len(data)
        return self.answer(206, data[start:end], {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"})
