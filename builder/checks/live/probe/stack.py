"""Importing the stack, and looking at the process afterwards."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import Observations
from .survey import loadable_runtimes, mapped_runtimes

_MAX_FILES = 5000


def import_one(module: str) -> Observations:
    yield f"import {module}", _attempt(lambda: importlib.import_module(module))


def import_all(
    modules: list[str],
    builds: dict[str, dict[str, str]],
    caches: dict[str, dict[str, str]],
    variables: list[str],
    mount: str,
    token: str,
    scripts: list[str],
) -> Observations:
    """Imports the modules in one process, then reports its CUDA runtimes, caches and console scripts."""
    at_home = _home_files(mount)
    for module in modules:
        yield from import_one(module)
    yield "mapped", {"files": mapped_runtimes()}
    yield "builds", {name: _ask(**question) for name, question in builds.items()}
    told = {name: {"answer": os.environ.get(name)} for name in variables}
    for kind, answers in (("variables", told), ("caches", {n: _ask(**q) for n, q in caches.items()})):
        yield kind, {name: _try_folder(answer, token) for name, answer in answers.items()}
    yield "mount", _try_folder({"answer": mount}, token)
    yield "strays", sorted(path for path in _home_files(mount) - at_home if not path.endswith(token))
    yield "loadable", loadable_runtimes()
    yield from _scripts(scripts)


def cache_folders(variables: list[str], token: str) -> Observations:
    """Writes to each variable's folder, and then lists the folders in the home that everyone may write to."""
    yield "variables", {name: _try_folder({"answer": os.environ.get(name)}, token) for name in variables}
    inside = (path for path in Path.home().rglob("*") if path.is_dir())
    yield "open", sorted(str(path) for path in inside if path.stat().st_mode & 0o002)


def on_gpu(folder: str, modules: list[str]) -> Observations:
    """Imports the modules once `simulated_gpu`, which lies in the folder, has made the stack see a GPU."""
    import pkgutil

    sys.path.append(folder)
    for name in ("simulated_gpu", *modules):
        package = name[:-2] if name.endswith(".*") else name
        yield from import_one(package)
        if "simulated_gpu" not in sys.modules:
            return
        if package != name and package in sys.modules:
            for inside in pkgutil.iter_modules(sys.modules[package].__path__, f"{package}."):
                yield from import_one(inside.name)


def _scripts(packages: list[str]) -> Observations:
    """Loads what each console script would call, and calls nothing."""
    from importlib import metadata

    for package in packages:
        for entry in metadata.distribution(package).entry_points:
            if entry.group == "console_scripts":
                yield f"script {package} {entry.name}", _attempt(entry.load)


def _attempt(action: Callable[[], object]) -> dict[str, Any] | None:
    """Calls the action. Returns None, or how it failed and in which file."""
    try:
        action()
    except BaseException as error:
        return _described(error)
    return None


def _described(error: BaseException) -> dict[str, Any]:
    import traceback

    # A library that wraps an ImportError in advice of its own keeps the cause behind it.
    chain = [error]
    while len(chain) < 10 and (inner := chain[-1].__cause__ or chain[-1].__context__):
        chain.append(inner)
    cause = next((each for each in chain if isinstance(each, ImportError) and each.path), error)
    frames = traceback.extract_tb(cause.__traceback__)
    installed = [frame.filename for frame in frames if "-packages/" in frame.filename]
    said = str(cause) or (frames[-1].line if frames else "")  # A bare assert says nothing but its own line.
    return {
        "error": f"{type(cause).__name__}: {said}"[:4000],
        "file": getattr(cause, "path", None) or (installed[-1] if installed else None),
        "missing": cause.name if isinstance(cause, ModuleNotFoundError) else None,
        "denied": cause.filename if isinstance(cause, OSError) and isinstance(cause.filename, str) else None,
    }


def _ask(module: str, answer: str) -> dict[str, Any]:
    try:
        loaded = importlib.import_module(module)
        value = eval(answer, {"module": loaded, "os": os})
    except (ImportError, AttributeError):
        return {}  # Not installed, or another version, which keeps this elsewhere.
    except BaseException as error:
        return _described(error)
    return {"answer": None if value is None else str(value), "file": sys.modules[module].__file__}


def _try_folder(answer: dict[str, Any], token: str) -> dict[str, Any]:
    if not answer.get("answer"):
        return answer
    folder = Path(os.path.realpath(os.path.expanduser(answer["answer"])))  # noqa: PTH111
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / token).write_text(token)
    except OSError as error:
        return {**answer, "folder": str(folder), "unwritable": error.strerror}
    return {**answer, "folder": str(folder)}


def _home_files(mount: str) -> set[str]:
    found: set[str] = set()
    home = os.path.expanduser("~")  # noqa: PTH111 - Path.home() raises for a UID with no passwd entry.
    skipped = {os.path.realpath(mount), os.path.realpath(sys.prefix), "/proc", "/sys"}
    for folder, folders, files in os.walk(home) if home != "/" else ():
        folders[:] = sorted(n for n in folders if n != "__pycache__" and f"{folder}/{n}" not in skipped)
        found.update(f"{folder}/{name}" for name in files)
        if len(found) > _MAX_FILES:
            return set()  # A home this large holds the software itself; comparing it would take too long.
    return found
