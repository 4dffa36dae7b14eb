"""`imports`: each module imports in a fresh process, and console scripts can start."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from builder.binary.cuda import cuda_major
from builder.checks.live.session import HOME, NEEDS_GPU, ProbeSession, Results, Task, TaskResult
from builder.checks.report import Reporter, first_few
from builder.findings import Finding, Severity

_finding = Reporter("imports")


class ImportFailure(NamedTuple):
    """A module or a console script that did not load."""

    what: str
    package: str
    cause: str
    fix: str
    file: str | None = None


def judge(session: ProbeSession, results: Results) -> Iterator[Finding]:
    """Each module is judged by a process that imported it first: its own, or that of the whole stack."""
    stack, survey = results["stack"], results["survey"]
    if not session.modules:
        message = "none of the packages under [components] is installed, so nothing was imported"
        yield _finding("skipped", message, expected=True)
    alone = (
        failed_import(session, results.get(f"import {module}", stack), module, package)
        for module, package in session.modules.items()
    )
    failures = [*(list(filter(None, alone)) or _together(session, stack)), *_scripts(session, stack)]
    yield from findings(session, failures, "error")
    if "on gpu" in results and not failures:
        yield from map(session.warn_if_untried, _on_gpu(session, results["on gpu"]))
    for package, built in stack.seen.get("builds", {}).items():
        if "answer" in built and built["answer"] is None:
            message, why = f"{package} is a build for the CPU alone", "it imports, and will never see a GPU"
            fix = f"install the {session.target.cuda_tag} build of {package}"
            yield _finding("error", message, why, fix, [package], [built["file"]])
    for python, found in survey.seen.get("orphaned scripts", {}).items():
        # What no package owns is no console script: Python's own gdb helper lies there, for one.
        if scripts := [file for file in found["files"] if file in survey.owners]:
            names = first_few(script.rpartition("/")[2] for script in scripts)
            message = f"the interpreter of {names} does not exist: #!{python}"
            why = "such a command cannot start"
            fix = f"keep Python at {python}; a venv cannot be moved, only made anew"
            yield _finding("error", message, why, fix, survey.packages(scripts), scripts)


def on_gpu_task(session: ProbeSession) -> Task | None:
    """Returns the task that imports what the stack only imports once it sees a GPU, if there is any."""
    listed = session.with_packages(session.spec.smoke.gpu_imports)
    modules = [module for module in listed if session.slow or not module.endswith(".*")]
    if not modules or not session.spec.smoke.simulated_gpu:
        return None
    return Task("stack.on_gpu", {"folder": f"{HOME}/kernels", "modules": modules}, 2)


def _on_gpu(session: ProbeSession, result: TaskResult) -> Iterator[Finding]:
    modules = session.with_packages(session.spec.smoke.gpu_imports)
    if error := result.seen.get("import simulated_gpu"):
        message = f"no GPU could be simulated, so the CUDA branch was not imported: {error['error'][:300]}"
        untried = not session.spec.smoke.tried.matches(session.target)
        yield _finding("skipped", message, fix="fix `simulated-gpu` under [smoke]", expected=untried)
        return
    named: list[ImportFailure] = []
    optional: list[ImportFailure] = []
    for what, error in result.seen.items():
        module = what.removeprefix("import ")
        if error:
            package = modules.get(module) or modules.get(f"{module}.*")
            parent = modules.get(f"{module.rpartition('.')[0]}.*", "")
            failure = _explained(session, result, error, what, package or parent)
            (named if package else optional).append(failure)
    if result.ending:
        package, fix = next(iter(modules.values())), "import it with --gpus on a GPU host"
        last = ["import simulated_gpu", *result.seen][-1].removeprefix("import ")
        named.append(ImportFailure(f"the import after {last}", package, f"it {result.ending}", fix))
    # A package that is imported whole, such as that of the models, holds much that few servers use.
    for finding in findings(session, named or optional, "error" if named else "warning"):
        yield replace(finding, message=f"on a simulated {session.gpu}, {finding.message}")


def failed_import(session: ProbeSession, task: TaskResult, module: str, package: str) -> ImportFailure | None:
    what = f"import {module}"
    if what in task.seen:
        error = task.seen[what]
        # A deep import that does not exist belongs to another version of its package.
        absent = error and module not in session.modules and f"{module}.".startswith(f"{error['missing']}.")
        return _explained(session, task, error, what, package) if error and not absent else None
    # faulthandler prints the innermost frame first.
    frame = re.search(r'^  File "([^"]*-packages/[^"]*)"', task.output, re.M)
    fix = f"run `python3 -X faulthandler -c '{what}'` in the image"
    if task.status is None:
        fix = "raise `seconds` under [smoke] if this machine is slow; an import that needs a network hangs"
    elif session.emulated:
        fix += f"; if qemu is older than version 8, try a newer one or an {session.target.arch} machine"
    cause = f"it {task.ending or 'ended its process'}"
    return ImportFailure(what, package, cause, fix, frame[1] if frame else None)


def findings(session: ProbeSession, failures: list[ImportFailure], severity: Severity) -> Iterator[Finding]:
    """Yields one finding for each cause, however many modules it stops."""
    by_cause: dict[str, list[ImportFailure]] = defaultdict(list)
    for failure in failures:
        by_cause[failure.cause].append(failure)
    for cause, alike in by_cause.items():
        what = first_few(dict.fromkeys(failure.what for failure in alike))
        packages, files = [each.package for each in alike], [each.file for each in alike]
        if any(text in cause for text in session.spec.smoke.needs_device):
            message = f"{what} needs a GPU: {cause}"
            yield _finding("skipped", message, fix=NEEDS_GPU, packages=packages, expected=True)
        else:
            why = "it fails before it touches a GPU, so it would on a GPU host too"
            yield _finding(severity, f"{what} fails: {cause}", why, alike[0].fix, packages, files)


def _together(session: ProbeSession, stack: TaskResult) -> Iterator[ImportFailure]:
    """Yields the modules that fail in one process with the rest of the stack."""
    for module, package in session.together.items():
        if failure := failed_import(session, stack, module, package):
            when = ", after the rest of the stack," if module in session.modules else ""
            yield failure._replace(what=failure.what + when)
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
        yield ImportFailure("loading the console scripts", package, f"it {result.ending}", fix)


def _explained(
    session: ProbeSession, result: TaskResult, error: Mapping[str, Any], what: str, package: str
) -> ImportFailure:
    text, package = " ".join(error["error"].split()), result.owners.get(error["file"]) or package
    cause, fix = text[:400], f"reinstall {package}, in a version that fits the rest of the stack"
    if library := re.search(r"([\w.+-]+\.so[\d.]*): cannot open shared object file", text):
        cause, fix = f"{library[1]} cannot be found", _how_to_get(session, library[1], package)
    elif symbol := re.search(r"undefined symbol: (\w+)", text):
        cause = f"the symbol {symbol[1]} is undefined"
        fix = f"install a build of {package} for the libraries in this image; `symbols` says which"
    elif "cuda_home" in text.lower():
        fix = "set CUDA_HOME to the folder of a CUDA toolkit; `jit` says where the image has one"
    elif error["missing"]:
        fix = f"install the package that has the module {error['missing']}"
    elif error["denied"]:
        fix = f"make {error['denied']} reachable, or point that cache under {session.mount}"
    return ImportFailure(what, package, cause, fix, error["file"])


def _how_to_get(session: ProbeSession, soname: str, package: str) -> str:
    wanted, known = session.target.cuda_major, session.spec.checks
    if cuda_major(soname) not in (None, wanted):
        return f"install a build of {package} for CUDA {wanted}"
    if name := known.deb_with(soname):
        return f"apt-get install {name}"
    if name := known.wheel_with(soname):
        there = name in session.installed
        return f"put the libraries of {name} on LD_LIBRARY_PATH" if there else f"pip install {name}"
    return f"install what provides {soname}, or add its folder to LD_LIBRARY_PATH"
