"""What can be seen without importing the stack."""

from __future__ import annotations

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

from . import runtimes

if TYPE_CHECKING:
    from . import Observations


def survey() -> Observations:
    yield "prefix", os.path.realpath(sys.prefix)
    yield "python on path", shutil.which("python3")
    yield "orphaned scripts", _orphaned_scripts()
    yield "in wheels", {"files": runtimes.in_wheels()}
    loadable = runtimes.loadable()
    yield "loadable", loadable
    yield "needs library path", [soname for soname in loadable if runtimes.needs_library_path(soname)]


def read_back(paths: list[str]) -> Observations:
    for path in paths:
        yield path, Path(path).read_text() if os.access(path, os.R_OK) else None


def _orphaned_scripts() -> dict[str, dict[str, list[str]]]:
    """For each Python that scripts ask for and that is not there, those scripts."""
    found: dict[str, dict[str, list[str]]] = {}
    for script in sorted(Path(sysconfig.get_path("scripts")).glob("*")):
        if script.is_file() and os.access(script, os.R_OK):
            with script.open("rb") as stream:
                start = stream.read(1024).decode(errors="replace")
            # Installers put a long path on a second line, behind /bin/sh.
            wants = re.match(r"""#! ?(?:/bin/sh\n'''exec' ["']?)?(/[^\s"']*/python[\d.]*)["'\s]""", start)
            if wants and not os.access(wants[1], os.X_OK):
                found.setdefault(wants[1], {"files": []})["files"].append(str(script))
    return found
