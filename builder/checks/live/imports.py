"""`imports`: each module imports in a fresh process, and console scripts can start."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from builder.binary.cuda import cuda_major
from builder.checks.live.session import HOME, ProbeSession, Task, TaskResult
from builder.checks.report import first_few
from builder.findings import Finding


@dataclass(frozen=True, kw_only=True)
class ImportFailure:
    """A module or a console script that did not load."""

    what: str
    package: str
    cause: str
    fix: str
    file: str | None = None
    owner: str | None = None


def judge(
    session: ProbeSession,
    survey: TaskResult,
    fresh: Mapping[str, TaskResult],
    stack: TaskResult,
    on_gpu: TaskResult | None,
) -> Iterator[Finding]:
    """Yields the findings of `imports`. `fresh` has, for each module, a process that imported it first."""
    if not session.modules:
        message = "none of the packages under [components] is installed, so nothing was imported"
        yield Finding(check="imports", severity="skipped", message=message, expected=True)
    failures = [
        failure
        for module, package in session.modules.items()
        if (failure := failed_import(session, fresh[module], module, package))
    ]
    if not failures:
        failures += _together(session, stack)
    failures += _scripts(session, stack)
    yield from findings(session, failures)
    if on_gpu and not failures:
        yield from map(session.warn_if_untried, _on_gpu(session, on_gpu))
    yield from _cpu_builds(session, stack)
    yield from _orphaned_scripts(survey)


def on_gpu_task(session: ProbeSession) -> Task | None:
    """Returns the task that imports what the stack only imports once it sees a GPU, if there is any."""
    modules = [module for module in _gpu_modules(session) if session.slow or not module.endswith(".*")]
    if not modules or not session.spec.smoke.simulated_gpu:
        return None
    return Task("stack.on_gpu", {"folder": f"{HOME}/kernels", "modules": modules}, 2)


def _gpu_modules(session: ProbeSession) -> dict[str, str]:
    """The modules to import on the simulated GPU, each with its package."""
    listed = session.spec.smoke.gpu_imports
    return {module: name for name in listed if name in session.inventory.packages for module in listed[name]}


def _on_gpu(session: ProbeSession, result: TaskResult) -> Iterator[Finding]:
    modules, where = _gpu_modules(session), f"on a simulated {session.gpu}, "
    if error := result.seen.get("import simulated_gpu"):
        message = f"no GPU could be simulated, so the CUDA branch was not imported: {error['error'][:300]}"
        fix = "fix `simulated-gpu` under [smoke]"
        untried = not session.spec.smoke.tried.matches(session.target)
        yield Finding(check="imports", severity="skipped", message=message, fix=fix, expected=untried)
        return
    named: list[ImportFailure] = []
    optional: list[ImportFailure] = []
    for what, error in result.seen.items():
        module = what.removeprefix("import ")
        if error:
            package = modules.get(module) or modules.get(f"{module}.*")
            parent = modules.get(f"{module.rpartition('.')[0]}.*", "")
            (named if package else optional).append(
                _explained(session, result, error, what, package or parent)
            )
    if result.ending:
        package, fix = next(iter(modules.values())), "import it with --gpus on a GPU host"
        last = ["import simulated_gpu", *result.seen][-1].removeprefix("import ")
        named.append(
            ImportFailure(
                what=f"the import after {last}", package=package, cause=f"it {result.ending}", fix=fix
            )
        )
    for finding in findings(session, named):
        yield replace(finding, message=where + finding.message)
    # A package that is imported whole, such as that of the models, holds much that few servers use.
    for finding in findings(session, [] if named else optional):
        severity = "warning" if finding.severity == "error" else finding.severity
        yield replace(finding, severity=severity, message=where + finding.message)


def _orphaned_scripts(survey: TaskResult) -> Iterator[Finding]:
    for python, found in survey.seen.get("orphaned scripts", {}).items():
        # What no package owns is no console script: Python's own gdb helper lies there, for one.
        if scripts := tuple(file for file in found["files"] if file in survey.owners):
            names = first_few(script.rpartition("/")[2] for script in scripts)
            yield Finding(
                check="imports",
                severity="error",
                message=f"the interpreter of {names} does not exist: #!{python}",
                packages=survey.packages(scripts),
                files=scripts,
                why="such a command cannot start",
                fix=f"keep Python at {python}; a venv cannot be moved, only made anew",
            )


def failed_import(
    session: ProbeSession, result: TaskResult, module: str, package: str
) -> ImportFailure | None:
    what = f"import {module}"
    if what in result.seen:
        error = result.seen[what]
        # A deep import that does not exist belongs to another version of its package.
        absent = error and module not in session.modules and f"{module}.".startswith(f"{error['missing']}.")
        return _explained(session, result, error, what, package) if error and not absent else None
    # faulthandler prints the innermost frame first.
    frame = re.search(r'^  File "([^"]*-packages/[^"]*)"', result.output, re.M)
    fix = f"run `python3 -X faulthandler -c '{what}'` in the image"
    if result.status is None:
        fix = "raise `seconds` under [smoke] if this machine is slow; an import that needs a network hangs"
    elif session.target.arch != session.engine.arch:
        fix += f"; if qemu is older than version 8, try a newer one or an {session.target.arch} machine"
    cause = f"it {result.ending or 'ended its process'}"
    return ImportFailure(what=what, package=package, cause=cause, fix=fix, file=frame[1] if frame else None)


def findings(session: ProbeSession, failures: list[ImportFailure]) -> Iterator[Finding]:
    """Yields one finding for each cause, however many modules it stops."""
    by_cause: dict[str, list[ImportFailure]] = defaultdict(list)
    for failure in failures:
        by_cause[failure.cause].append(failure)
    for cause, alike in by_cause.items():
        what = first_few(dict.fromkeys(failure.what for failure in alike))
        packages = tuple(dict.fromkeys(each.owner or each.package for each in alike))
        if any(text in cause for text in session.spec.smoke.needs_device):
            message, fix = f"{what} needs a GPU: {cause}", "check it with --gpus on a GPU host"
            yield Finding(
                check="imports",
                severity="skipped",
                message=message,
                packages=packages,
                fix=fix,
                expected=True,
            )
            continue
        yield Finding(
            check="imports",
            severity="error",
            message=f"{what} fails: {cause}",
            packages=packages,
            files=tuple(dict.fromkeys(each.file for each in alike if each.file)),
            why="it fails before it touches a GPU, so it would on a GPU host too",
            fix=alike[0].fix,
        )


def _together(session: ProbeSession, stack: TaskResult) -> Iterator[ImportFailure]:
    """Yields the modules that fail in one process with the rest of the stack."""
    for module, package in session.together.items():
        if failure := failed_import(session, stack, module, package):
            alone = module in session.modules
            yield replace(failure, what=f"{failure.what}, after the rest of the stack,") if alone else failure
            if failure.what not in stack.seen:
                return


def _scripts(session: ProbeSession, result: TaskResult) -> Iterator[ImportFailure]:
    for key, error in result.seen.items():
        if key.startswith("script ") and error:
            _, package, name = key.split(" ", 2)
            yield _explained(session, result, error, f"the command {name}", package)
    if result.ending and "loadable" in result.seen:  # Only the scripts come after that.
        package = next(reversed(session.modules.values()))
        fix = "run each of the stack's commands in the image"
        yield ImportFailure(
            what="loading the console scripts", package=package, cause=f"it {result.ending}", fix=fix
        )


def _cpu_builds(session: ProbeSession, stack: TaskResult) -> Iterator[Finding]:
    for package, built in stack.seen.get("builds", {}).items():
        if "answer" in built and built["answer"] is None:
            yield Finding(
                check="imports",
                severity="error",
                message=f"{package} is a build for the CPU alone",
                packages=(package,),
                files=(built["file"],),
                why="it imports, and will never see a GPU",
                fix=f"install the {session.target.cuda_tag} build of {package}",
            )


def _explained(
    session: ProbeSession, result: TaskResult, error: Mapping[str, Any], what: str, package: str
) -> ImportFailure:
    text, owner = " ".join(error["error"].split()), result.owners.get(error["file"])
    cause, fix = text[:400], f"reinstall {owner or package}, in a version that fits the rest of the stack"
    if library := re.search(r"([\w.+-]+\.so[\d.]*): cannot open shared object file", text):
        cause, fix = f"{library[1]} cannot be found", _how_to_get(session, library[1], owner or package)
    elif symbol := re.search(r"undefined symbol: (\w+)", text):
        cause = f"the symbol {symbol[1]} is undefined"
        fix = f"install a build of {owner or package} for the libraries in this image; `symbols` says which"
    elif "cuda_home" in text.lower():
        fix = "set CUDA_HOME to the folder of a CUDA toolkit; `jit` says where the image has one"
    elif error["missing"]:
        fix = f"install the package that has the module {error['missing']}"
    elif error["denied"]:
        fix = f"make {error['denied']} reachable, or point that cache under {session.mount}"
    return ImportFailure(what=what, package=package, cause=cause, fix=fix, file=error["file"], owner=owner)


def _how_to_get(session: ProbeSession, soname: str, package: str) -> str:
    wanted, known = session.target.cuda_major, session.spec.checks
    if cuda_major(soname) not in (None, wanted):
        return f"install a build of {package} for CUDA {wanted}"
    if name := known.deb_with(soname):
        return f"apt-get install {name}"
    if name := known.wheel_with(soname):
        there = name in session.inventory.packages
        return f"put the libraries of {name} on LD_LIBRARY_PATH" if there else f"pip install {name}"
    return f"install what provides {soname}, or add its folder to LD_LIBRARY_PATH"
