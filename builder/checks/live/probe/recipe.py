"""Looking for a recipe's modules with the image's own Python."""

from __future__ import annotations

import importlib.util

from . import Observations


def modules(names: list[str]) -> Observations:
    yield "modules", {name: _is_found(name) for name in names}


def _is_found(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except Exception:  # Looking for a submodule imports its package, which may raise anything.
        return False
