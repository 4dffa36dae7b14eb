"""Which package a file belongs to."""

from __future__ import annotations

import functools
import os
import re
import sys
from pathlib import Path
from typing import Any


class Owners:
    def of_all(self, value: Any) -> dict[str, str]:
        """The owner of each path that stands under a `file` or `files` key, at any depth."""
        found: dict[str, str] = {}
        for key, inner in value.items() if isinstance(value, dict) else ():
            paths = [inner] if key == "file" else inner if key == "files" else []
            found.update((path, owner) for path in paths if path for owner in [self._of(path)] if owner)
            found.update(self.of_all(inner))
        return found

    def _of(self, path: str) -> str | None:
        for spelling in (path, os.path.realpath(path)):
            for record, text in self._records.items():
                if f"\n{os.path.relpath(spelling, self._folders[record])},".encode() in text:
                    return re.sub(r"[-_.]+", "-", record.parent.name.partition("-")[0]).lower()
        for listing in Path("/var/lib/dpkg/info").glob("*.list"):
            if os.fsencode(f"\n{path}\n") in listing.read_bytes():
                return listing.stem.partition(":")[0]
        return None

    @functools.cached_property
    def _records(self) -> dict[Path, bytes]:
        found = (record for folder in sys.path for record in Path(folder).glob("*.dist-info/RECORD"))
        return {record: b"\n" + record.read_bytes() for record in found if os.access(record, os.R_OK)}

    @functools.cached_property
    def _folders(self) -> dict[Path, str]:
        return {record: os.path.realpath(record.parent.parent) for record in self._records}
