"""`gpubake install`: a venv on this machine with the lock's packages, and the image's links and variables."""

import logging
import os
import posixpath
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from subprocess import DEVNULL, call
from typing import Any

from packaging import tags
from packaging.utils import parse_wheel_filename

from builder.build.assembly import keep_wheel
from builder.build.venv import OWN, Changes, Venv
from builder.cache import Cache, key_of
from builder.checks.check import check
from builder.checks.options import CheckOptions
from builder.checks.report import Report
from builder.dockerfile.layout import CUDA_LINK, Layout
from builder.dockerfile.source_tool import ROOT_VARIABLE
from builder.dockerfile.sources import archive_options, build_options
from builder.errors import BadInput, CannotRun
from builder.files import code_checksum, exclusive, read_text, write_atomic
from builder.index import downloads
from builder.index.indexes import Indexes
from builder.layers.finish import Site
from builder.layers.recipe import PATCHER, Recipe
from builder.resolve.locks import ensure_lock
from builder.resolve.options import LockOptions
from builder.resolve.sources import reader
from builder.spec.lock import Lock, LockedFile, LockedPackage
from builder.spec.project import Project
from builder.spec.select import Choice, select_target
from builder.spec.target import host_arch

log = logging.getLogger(__name__)

_WHEELS = Cache("host-wheels", LockedFile)
_HOOK = "gpubake_variables"
_ABOUT_THE_USER = ("HOME", "LNAME")
_DEACTIVATE = "deactivate () {\n"
_UNDO = '    eval "${_GPUBAKE_UNDO-}"; unset _GPUBAKE_UNDO\n'
_EXPORT = f"""
# Added by `gpubake install`.
eval "$("$VIRTUAL_ENV/bin/python" -IS "$VIRTUAL_ENV/{OWN}/shell.py")"
"""


@dataclass(frozen=True, kw_only=True)
class InstallResult:
    folder: Path
    lock: Lock
    changes: Changes
    report: Report

    def to_json(self) -> dict[str, Any]:
        changes = {"installed": list(self.changes.installed), "removed": list(self.changes.removed)}
        return {"folder": str(self.folder), "lock": self.lock.checksum, **changes, **self.report.to_json()}


def install(project: Project, folder: Path, choice: Choice, options: LockOptions) -> InstallResult:
    venv, spec = Venv.at(folder), project.spec
    if venv.exists and not (choice.python or choice.base):
        choice = replace(choice, python=venv.minor)
    target = select_target(spec, choice)
    if sys.platform != "linux" or target.arch != host_arch():
        raise BadInput(
            f"a venv for {target.platform} cannot run on this machine", ways_out=["build an image"]
        )
    if venv.exists and venv.minor != target.python:
        raise BadInput(f"{folder} has Python {venv.minor}, and the target is Python {target.python}")
    lock = ensure_lock(project, target, options).lock
    changes = install_lock(project, lock, venv, offline=options.offline)
    log.info("Checking %s", venv.folder)
    report = check(spec, str(venv.folder), CheckOptions(target=target, depth="static"))
    return InstallResult(folder=venv.folder, lock=lock, changes=changes, report=report)


def install_lock(project: Project, lock: Lock, venv: Venv, *, offline: bool = False) -> Changes:
    """Makes the venv if need be, and gives it the lock's packages. It runs no check."""
    layout = _VenvLayout(project.spec, lock, str(venv.folder))
    indexes = Indexes(project.spec, lock.target, offline)
    _require_fitting_wheels(lock)
    patchelf = shutil.which(PATCHER)
    if lock.private_runtimes and not patchelf:
        message = f"the private runtime of {lock.private_runtimes[0].package} needs {PATCHER}"
        raise CannotRun(message, ways_out=[f"install it, as with `apt install {PATCHER}`"])
    if layout.image.steps_for(lock.target) or layout.bakes:
        log.warning("Steps and baked kernels are for images, and the venv gets neither")
    if not venv.exists:
        venv.create(lock.target.python)
    empty = Recipe(name="links and variables", site=layout.site)
    fetch = partial(reader.fetch, indexes)
    wheels = [_build_wheel(layout, each, venv, fetch) if each.source else each for each in lock.packages]
    recipes = [replace(empty, name=each.name).of_packages(lock, [each]) for each in wheels]
    recipes.append(replace(empty, texts=layout.texts(), links=layout.own_links()))
    with exclusive(venv.folder / ".gpubake.lock", str(venv.folder)):
        changes = venv.sync(recipes, fetch, [patchelf or PATCHER])
        script = read_text(activate := venv.folder / "bin/activate")
        if _EXPORT not in script:
            write_atomic(activate, script.replace(_DEACTIVATE, _DEACTIVATE + _UNDO, 1) + _EXPORT)
    return changes


def _require_fitting_wheels(lock: Lock) -> None:
    platforms = {"any", *tags.platform_tags()}
    for file in (each.filename for each in lock.packages if not each.source):
        if platforms.isdisjoint(tag.platform for tag in parse_wheel_filename(file)[3]):
            ways_out = ["pass a --base with this machine's glibc, so that the lock takes older wheels"]
            raise BadInput(f"{file} needs a newer glibc than this machine has", ways_out=ways_out)


def _build_wheel(
    layout: Layout, package: LockedPackage, venv: Venv, fetch: Callable[[LockedFile], Path]
) -> LockedFile:
    """Returns a wheel in the download cache, built for `venv` by the tool that an image's build runs."""
    assert package.source
    if package.tree and package.tree.editable:
        raise BadInput("--editable is for images", ways_out=["run `install --source` again after each edit"])
    lock = layout.lock
    installers = (each for each in lock.installers if each.arch == lock.target.arch)
    needed: dict[str, LockedFile] = {each.name: each for each in (*installers, *lock.built_with(package))}
    machine = (venv.version, lock.target.arch, os.confstr("CS_GNU_LIBC_VERSION"))
    inputs = (package.model_dump(exclude={"why", "rules"}), [each.sha256 for each in needed.values()])
    key = key_of(*machine, *inputs, code_checksum("dockerfile/source_tool.py"))
    # One folder for all versions of a package, so that its build requirements and cargo's work are reused.
    root = _WHEELS.path(folder := f"{package.name} {machine}").resolve()
    with _WHEELS.lock(folder, f"the wheel of {package.name}"):
        if (kept := _WHEELS.get(key)) and downloads.cached_file(kept.sha256, kept.filename):
            return kept
        log.info("Building %s %s from source, on this machine", package.name, package.version)
        shutil.rmtree(root / "work", ignore_errors=True)
        (root / "work").mkdir(parents=True)
        if not (tools := Venv(root / "venv")).exists:
            tools.create(venv.minor, venv.python)
        site = Site(str(tools.folder), str(tools.site_packages), lock.target.machine)
        recipes = [Recipe(name=name, site=site).of_packages(lock, [each]) for name, each in needed.items()]
        tools.sync([replace(each, runtimes=()) for each in recipes], fetch, ())
        options = archive_options(package, str(fetch(package).resolve()))
        _run_source_tool(tools, package, root, options + build_options(layout, package, site.site_packages))
        _WHEELS.put(key, wheel := keep_wheel(package, next(root.glob("work/built/*.whl"))))
        shutil.rmtree(root / "work")
    return wheel


def _run_source_tool(tools: Venv, package: LockedPackage, root: Path, options: list[str]) -> None:
    assert package.source
    work, command = root / "work", [str(tools.python), "source.py", *options]
    shutil.copy(str(files("builder.dockerfile") / "source_tool.py"), work / "source.py")
    shutil.copy(str(files("builder.layers") / "finish.py"), work)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env |= {"PATH": f"{tools.folder}/bin:{env.get('PATH', os.defpath)}", "VIRTUAL_ENV": str(tools.folder)}
    env |= {ROOT_VARIABLE: str(work), "SOURCE_DATE_EPOCH": "0", **package.source.env}
    if package.tree and package.tree.rust:
        (root / "cargo").mkdir(exist_ok=True)
        (work / "var/cache").mkdir(parents=True)
        (work / "var/cache/cargo").symlink_to(root / "cargo")
    with (log_file := root / "build.log").open("wb") as output:
        status = call(command, cwd=work, env=env, stdin=DEVNULL, stdout=output, stderr=output)
    if status:
        needs = package.tree.debian_packages + ("cargo",) * package.tree.rust if package.tree else ()
        said = log_file.read_text(errors="replace").splitlines()[-15:]
        raise BadInput(
            f"the build back end of {package.name} failed",
            details=[*said, f"the whole log is {log_file}"],
            ways_out=[*([f"install {', '.join(needs)}"] if needs else []), "pass a wheel with --wheel"],
        )


@dataclass(frozen=True)
class _VenvLayout(Layout):
    """The image's layout, moved into a folder. What the image has under /usr goes into the venv too."""

    folder: str

    @property
    def venv(self) -> str:
        return self.folder

    @property
    def site(self) -> Site:
        return Site(self.venv, self.site_packages, self.lock.target.machine, self.toolkit)

    @property
    def _libraries(self) -> str:
        return f"{self.venv}/{OWN}/lib"

    def own_links(self) -> dict[str, str]:
        links = {}
        for pair in self.links().items():
            link, to = (each.replace("{machine}", self.site.machine) for each in pair)
            folder, name = posixpath.split(link)
            if link.startswith(f"{self.venv}/"):
                links[link] = to
            elif ".so" in name:
                links[f"{self._libraries}/{name}"] = posixpath.join(folder, to)
            elif link != CUDA_LINK:
                log.warning("The link %s lies outside the venv, and is not made", link)
        return links

    def texts(self) -> dict[str, str]:
        image, home = self.image, self.cuda_home
        env = {
            name: value.replace(self.spec.image.venv, self.venv).replace(CUDA_LINK, home or CUDA_LINK)
            for name, value in image.env.items()
            if name not in _ABOUT_THE_USER
        }
        first = {
            "PATH": [f"{self.venv}/bin", *([f"{home}/bin"] if home else [])],
            "LD_LIBRARY_PATH": [*self.library_folders, self._libraries],
            "LIBRARY_PATH": [*filter(None, env.pop("LIBRARY_PATH", "").split(":")), self._libraries],
        }
        values = {
            "FIRST": first,
            "FIXED": {"CUDA_HOME": home} if home else {},
            "DEFAULTS": env,
            "CACHES": {name: (folder, key) for name, folder, key in self.cache_folders()},
        }
        hook = files("builder.build").joinpath("venv_hook.py").read_text(encoding="utf-8")
        hook += "\n\n" + "".join(f"{name} = {value!a}\n" for name, value in values.items())
        return {
            f"{self.site_packages}/{_HOOK}.py": hook,
            f"{self.site_packages}/{_HOOK}.pth": f"import {_HOOK}; {_HOOK}.apply()\n",
            f"{self.venv}/{OWN}/shell.py": f"{hook}print_for_shell()\n",
            f"{self.venv}/{OWN}/lock.toml": self.lock.text,
        }
