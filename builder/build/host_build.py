"""Building a wheel from source on this machine, for `install`, with the tool that an image's build runs."""

import logging
import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from builder.build.assembly import keep_wheel
from builder.build.venv import Venv
from builder.cache import Cache, key_of
from builder.dockerfile.layout import Layout
from builder.dockerfile.source_tool import ROOT_VARIABLE
from builder.dockerfile.sources import archive_options, build_options
from builder.errors import BadInput
from builder.files import code_checksum
from builder.index import downloads
from builder.layers.finish import Site
from builder.layers.recipe import Recipe
from builder.spec.lock import LockedFile, LockedPackage

log = logging.getLogger(__name__)

_WHEELS = Cache("host-wheels", LockedFile)


def build_wheel(
    layout: Layout, package: LockedPackage, venv: Venv, fetch: Callable[[LockedFile], Path]
) -> LockedFile:
    """Returns the package's wheel for the Python of `venv`. It is in the download cache."""
    assert package.source
    if package.tree and package.tree.editable:
        raise BadInput("--editable is for images", ways_out=["run `install --source` again after each edit"])
    lock = layout.lock
    needed: dict[str, LockedFile] = {
        each.name: each for each in lock.installers if each.arch == lock.target.arch
    }
    needed |= {each.name: each for each in lock.built_with(package)}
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
        _run(tools, package, root, [*options, *build_options(layout, package, site.site_packages)])
        _WHEELS.put(key, wheel := keep_wheel(package, next(root.glob("work/built/*.whl"))))
        shutil.rmtree(root / "work")
    return wheel


def _run(tools: Venv, package: LockedPackage, root: Path, options: list[str]) -> None:
    assert package.source
    work = root / "work"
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
        command = [str(tools.python), "source.py", *options]
        status = subprocess.call(
            command, cwd=work, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    if status:
        needs = package.tree.debian_packages + ("cargo",) * package.tree.rust if package.tree else ()
        raise BadInput(
            f"the build back end of {package.name} failed",
            details=[
                *log_file.read_text(errors="replace").splitlines()[-15:],
                f"the whole log is {log_file}",
            ],
            ways_out=[*([f"install {', '.join(needs)}"] if needs else []), "pass a wheel with --wheel"],
        )
