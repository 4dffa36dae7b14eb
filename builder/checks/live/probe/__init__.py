"""The half of the live checks that runs inside the image. It observes, and the other half judges.

It uses the image's Python, so it keeps to the standard library of Python 3.8 and to relative imports.
A task is a generator of (key, value) pairs. What it yields before a crash is not lost.
"""

from typing import Any, Iterator, Tuple  # noqa: UP035

Observations = Iterator[Tuple[str, Any]]  # noqa: UP006
