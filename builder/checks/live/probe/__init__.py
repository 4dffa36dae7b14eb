"""The half of the live checks that runs inside the image. It observes, and the other half judges.

It uses the image's Python, so it keeps to the standard library of Python 3.8 and to relative imports.
A task is a generator of (key, value) pairs. What it yields before a crash is not lost.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Iterator

    Observations = Iterator[tuple[str, Any]]
