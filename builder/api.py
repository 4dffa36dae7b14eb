"""The Python API: resolve, render and check. docs/api.md describes it, and it stays compatible.

Each function takes the TARGET options of the command line as keywords, in the same spellings.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack

from builder.errors import BadInput, CannotRun, GpubakeError, NoSolution
from builder.findings import Finding
from builder.resolve.locks import ensure_lock
from builder.resolve.options import LockOptions
from builder.spec.project import Project
from builder.spec.select import Choice, select_target

__all__ = [
    "BadInput",
    "CannotRun",
    "Finding",
    "GpubakeError",
    "NoSolution",
    "Package",
    "Report",
    "Resolution",
    "check",
    "render",
    "resolve",
]

_Path = str | os.PathLike[str]


class _Target(TypedDict, total=False):
    release: str
    arch: str
    cuda: str
    gpu: str
    python: str
    base: str
    features: tuple[str, ...]
    without_rules: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Package:
    name: str
    version: str
    filename: str
    sha256: str
    cuda: int | None


@dataclass(frozen=True, kw_only=True)
class Resolution:
    path: Path
    """The lock's file."""
    packages: Mapping[str, Package]


@dataclass(frozen=True, kw_only=True)
class Report:
    ok: bool
    """Whether no finding is an error. A skipped check does not make it False."""
    findings: tuple[Finding, ...]


def resolve(
    project: _Path = ".",
    *,
    stack: str | None = None,
    require: Iterable[str] = (),
    wheels: Iterable[_Path] = (),
    sources: Iterable[_Path] = (),
    editable: bool = False,
    offline: bool = False,
    **target: Unpack[_Target],
) -> Resolution:
    """As `gpubake lock`: reads the target's lock if it is fresh, and otherwise solves and writes it."""
    folder = Project.find(Path(project), stack)
    options = LockOptions(
        require=_many(require), wheels=tuple(map(Path, _many(wheels))), offline=offline, follow_gpubake=True
    )
    choice, trees = _choice(target), _many(sources)
    options = replace(options, ask_backend=partial(_ask_backend, folder, choice.base))
    if trees or editable:
        from builder.build.sources import with_sources

        choice, options = with_sources(folder, choice, options, trees, editable)
    locked = ensure_lock(folder, select_target(folder.spec, choice), options)
    packages = {
        p.name: Package(name=p.name, version=p.version, filename=p.filename, sha256=p.sha256, cuda=p.cuda)
        for p in locked.lock.packages
    }
    return Resolution(path=locked.path, packages=packages)


def _ask_backend(*asked: Any) -> Any:
    from builder.build.sources import ask_backend  # Slow to import, and most locks need no engine.

    return ask_backend(*asked)


def render(project: _Path = ".", *, stack: str | None = None, **target: Unpack[_Target]) -> Path:
    """As `gpubake render`: writes the Dockerfile beside the files that it needs, and returns its path."""
    from builder.dockerfile.folder import render_locks

    folder = Project.find(Path(project), stack)
    lock = ensure_lock(folder, select_target(folder.spec, _choice(target))).lock
    return render_locks(folder, [lock]) / "Dockerfile"


def check(
    subject: _Path,
    project: _Path = ".",
    *,
    stack: str | None = None,
    only: Iterable[str] = (),
    static: bool = False,
    **target: Unpack[_Target],
) -> Report:
    """As `gpubake check`. A fault in the subject is a finding, and raises nothing."""
    from builder.checks.check import check as run_checks
    from builder.checks.options import CheckOptions

    options = CheckOptions(choice=_choice(target), only=_many(only), depth="static" if static else "full")
    report = run_checks(Project.find(Path(project), stack).spec, os.fspath(subject), options)
    return Report(ok=report.ok, findings=report.findings)


def _choice(target: _Target) -> Choice:
    lists: _Target = {
        "features": _many(target.get("features", ())),
        "without_rules": _many(target.get("without_rules", ())),
    }
    return Choice(**(target | lists))


def _many(values: _Path | Iterable[_Path]) -> tuple[str, ...]:
    """Accepts a single string or path, or a list of them."""
    return (os.fspath(values),) if isinstance(values, str | os.PathLike) else tuple(map(str, values))
