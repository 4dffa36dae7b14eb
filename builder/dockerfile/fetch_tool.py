#!/usr/bin/env python3
"""Downloads an sdist without running any of its code, which pip would. Part of gpubake.

It runs inside the build, so it has the standard library and nothing else.
"""

import argparse
import base64
import html
import os
import re
import shutil
import sys
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import Request, urlopen


def get(url: str, login: str = "") -> IO[bytes]:
    request = Request(url, headers={"Accept": "text/html, */*"})
    if login:
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
    response: IO[bytes] = urlopen(request, timeout=180)
    return response


def from_index(index: str, package: str, filename: str) -> IO[bytes]:
    parts = urlsplit(index)
    login = f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else ""
    host = parts.netloc.rpartition("@")[2]
    with get(f"{parts.scheme}://{host}{parts.path.rstrip('/')}/{package}/", login) as page:
        for link in re.findall(r"""(?:href=|"url":\s*)["']([^"'#]+)""", page.read().decode()):
            url = urljoin(page.url, html.unescape(link))  # type: ignore[attr-defined]
            if unquote(urlsplit(url).path).endswith(f"/{filename}"):
                return get(url, login if urlsplit(url).netloc == host else "")
    sys.exit(f"error: the index no longer has {filename}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="fetch", description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--url")
    parser.add_argument("--index", nargs=2, metavar=("VARIABLE", "PACKAGE"), help="the variable has its URL")
    arguments = parser.parse_args()
    if arguments.url:
        response = get(arguments.url)
    else:
        response = from_index(os.environ[arguments.index[0]], arguments.index[1], arguments.output.name)
    arguments.output.parent.mkdir(exist_ok=True)
    with response, arguments.output.open("wb") as output:
        shutil.copyfileobj(response, output)


if __name__ == "__main__":
    main()
