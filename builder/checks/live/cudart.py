"""`cudart`, in a process: only the target's CUDA major loads by name, before and after the imports."""

from collections.abc import Iterator
from dataclasses import replace
from posixpath import basename, dirname

from builder.binary.cuda import cuda_major, is_renamed
from builder.checks.live.session import ProbeSession, TaskResult
from builder.checks.report import Reporter, first_few
from builder.checks.static.cudart import declaring_rule
from builder.findings import Finding

_finding = Reporter("cudart")


def judge(session: ProbeSession, survey: TaskResult, stack: TaskResult) -> Iterator[Finding]:
    spec, target, wanted = session.spec, session.target, session.target.cuda_major
    if "loadable" not in survey.seen or "loadable" not in stack.seen:
        ending = survey.ending or stack.ending or "ended early"
        yield _finding("skipped", f"the process that was to be read {ending}")
        return
    both = replace(stack, owners={**survey.owners, **stack.owners})
    before, after = _loadable(survey), _loadable(stack)
    mapped, private = _majors(stack.seen["mapped"]["files"])
    named = mapped | before | after | _majors(survey.seen["in wheels"]["files"])[0]
    if set(named.values()) - {wanted}:
        yield _wrong_major(named, both, wanted, before | after | mapped)
    elif not after or (session.venv and not before):
        soname = f"libcudart.so.{wanted}"
        message = f"{soname} does not load by name" + " until the stack is imported" * bool(after)
        why = "a module that links it fails unless something else has loaded it first"
        wheel = spec.checks.wheels.get(soname, "the CUDA runtime")
        fix = next((f"add {dirname(file)} to LD_LIBRARY_PATH" for file in named), f"install {wheel}")
        # Only an image of gpubake's promises a loader path. Others may link the runtime statically.
        promised = session.venv and any(package.cuda for package in session.installed.values())
        yield _finding("error" if promised else "warning", message, why, fix, both.packages(named), named)
    elif fragile := survey.seen.get("needs library path"):
        file = survey.seen["loadable"][fragile[0]]["file"]
        message = f"{fragile[0]} does not load by name once LD_LIBRARY_PATH is replaced"
        why = "GKE's recipes replace it, and a module that links the runtime then fails as a first import"
        configure = f"name {dirname(file)} in /etc/ld.so.conf.d, and run ldconfig"
        fix = "build the image again" if session.venv else configure
        yield _finding(session.broken_promise, message, why, fix, survey.packages([file]), [file])
    for file, major in private.items():
        if major != wanted:
            yield _private_copy(session, file, major, both.owners.get(file))
    for package, built in stack.seen["builds"].items():
        if (version := built.get("answer")) and version.partition(".")[0] != str(wanted):
            message = f"{package} was built for CUDA {version}, and the target is CUDA {wanted}"
            why = "extensions built for the target would bring a second runtime into its process"
            fix = f"install the {target.cuda_tag} build of {package}"
            yield _finding("error", message, why, fix, [package], [built["file"]])


def _loadable(result: TaskResult) -> dict[str, int]:
    return {found["file"]: int(soname.split(".")[2]) for soname, found in result.seen["loadable"].items()}


def _majors(files: list[str]) -> tuple[dict[str, int], dict[str, int]]:
    """Returns the major of each runtime that has its usual name, and of each that is renamed."""
    majors = {file: major for file in files if (major := cuda_major(basename(file)))}
    renamed = {file: major for file, major in majors.items() if is_renamed(basename(file))}
    return {file: major for file, major in majors.items() if file not in renamed}, renamed


def _wrong_major(named: dict[str, int], result: TaskResult, wanted: int, loaded: dict[str, int]) -> Finding:
    stray = sorted(file for file, major in named.items() if major != wanted)
    blamed, major = result.packages(stray), named[stray[0]]
    does = "loads" if loaded.keys() & stray else "lies where torch and cuda-pathfinder look for it"
    runtime = f"the CUDA {major} runtime of {first_few(blamed or stray)}"
    message = f"the target is CUDA {wanted}, and {runtime} {does}"
    why = "some libraries abort when they find two runtimes, and others take the older"
    if wanted not in named.values():
        fix = f"install the stack's CUDA {wanted} builds, or check it with --cuda {major}"
    elif len(blamed) == len(stray) and all("-packages/" in file for file in stray):
        fix = f"do without {first_few(blamed)}, and leave the other CUDA libraries alone"
    else:
        fix = f"remove {first_few(stray)}, or take its folder off the loader's path"
    return _finding("error", message, why, fix, result.packages(named), [*stray, *sorted(named)])


def _private_copy(session: ProbeSession, file: str, major: int, package: str | None) -> Finding:
    wanted = session.target.cuda_major
    message = f"{package or file} maps a private CUDA {major} runtime beside CUDA {wanted}"
    why = "nothing else can load it by name, but one process holds two runtimes"
    if rule := declaring_rule(session.spec, session.target, session.inventory.lock, package, major):
        message += f", as rule {rule} declares"
        fix = f"to do without it, build with --without-rule {rule}"
    else:
        message += ", and no rule declares it"
        fix = f"install its CUDA {wanted} build, or declare a private-runtime for it in a rule"
    return _finding("warning" if rule else "error", message, why, fix, [package], [file], rule=rule)
