"""For `jit`, nvcc and each library compile a kernel. With --gpus, the driver and the stack launch one."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from builder.checks.live.session import HOME, ProbeSession, Task, TaskResult, last_line
from builder.checks.report import Reporter, first_few
from builder.errors import EngineError
from builder.findings import Finding
from builder.spec.smoke import Jit, Program, program_file

NVCC = "nvcc"
_LAUNCH = "driver launch"
_GONE = re.compile(r"(ImportError|ModuleNotFoundError|AttributeError|TypeError): ")
_jit, _driver = Reporter("jit"), Reporter("driver")


def tasks(session: ProbeSession, kind: str = "kernels") -> dict[str, Task]:
    """Returns a task for each program under [smoke.KIND] that fits the image and its GPU, slow ones first."""
    programs: Mapping[str, Program] = getattr(session.spec.smoke, kind)
    found = {}
    for name, program in sorted(programs.items(), key=lambda item: not item[1].slow):
        if _fits(session, program) and (session.slow or not program.slow):
            arguments = {"path": f"{HOME}/{kind}/{program_file(name)}", "sm": session.sm}
            group = program.package if program.shares_process else None
            found[name] = Task("toolkit.program", arguments, 1 + program.slow, group)
    return found


def _fits(session: ProbeSession, program: Program) -> bool:
    package = session.installed.get(program.package)
    return package is not None and program.knows(package.version) and program.supports(session.sm)


def not_run(session: ProbeSession) -> Iterator[Finding]:
    """Yields a finding for each installed library that compiled nothing, and for kernels left for later."""
    programs = session.spec.smoke.kernels
    for name in dict.fromkeys(program.package for program in programs.values()):
        own = [program for program in programs.values() if program.package == name]
        if (package := session.installed.get(name)) is None:
            continue
        if not any(program.knows(package.version) for program in own):
            message = f"no entry point is known for {name} {package.version}, so it compiled nothing"
            fix = "add a program for this version under [smoke.kernels]"
            yield _jit("skipped", message, fix=fix, packages=[name])
        elif not any(_fits(session, program) for program in own):
            yield _jit("note", f"{name} has no kernels for sm_{session.sm}", packages=[name])
    if left := [n for n, each in programs.items() if each.slow and not session.slow and _fits(session, each)]:
        message = f"slow kernels are left for `gpubake check` or `gpubake release`: {', '.join(left)}"
        yield _jit("note", message)


def judge(session: ProbeSession, name: str, result: TaskResult, kind: str = "kernels") -> Iterator[Finding]:
    if (kind, name) == ("kernels", NVCC):
        yield from _nvcc(session, result)
    elif not result.ran:
        yield _failed_program(session, name, result, kind)


def _failed_program(session: ProbeSession, name: str, result: TaskResult, kind: str) -> Finding:
    program, run = getattr(session.spec.smoke, kind)[name], result.seen.get("run")
    output, diagnostic = (run["output"], run["diagnostic"]) if run else ("", None)
    frames, said = re.findall(r'^  File "([^"]*)"', output, re.M), last_line(output)
    if frames[-1:] == [f"{HOME}/{kind}/{program_file(name)}"] and _GONE.match(said) and not diagnostic:
        package = session.installed[program.package]
        message = f"an entry point that {name} calls is gone from {package.name} {package.version}: {said}"
        why = "nothing was compiled, so whether its kernels compile is unknown"
        fix = f"end `versions` of [smoke.{kind}.{name}] before this one, and add a program for it"
        return _jit("warning", message, why, fix, [program.package])
    cause = (diagnostic or _first_error(output, last=True)) if run else f"it {result.ending}"
    needs = [f"<{header}>" for header in re.findall(r"fatal error: (\S+): No such file", cause)]
    needs += re.findall(r"cannot find (-l[\w+]+)", cause)
    message = f"{name} cannot compile a kernel for sm_{session.sm}: {cause}"
    fix = _fix(session, needs[0]) if needs else program.fix or f"reinstall {program.package}"
    finding = _error(message, fix, [program.package], [each for each in frames if "-packages/" in each][-1:])
    # A program that is tied to versions reaches into its library, which may ask for a device on the way.
    return session.warn_if_untried(finding) if program.versions and not diagnostic else finding


def _first_error(output: str, *, last: bool = False) -> str:
    """Returns the first line that names an error or, for a Python traceback, the `last`."""
    lines = [line.strip() for line in output.splitlines() if re.search(r"error|fatal", line, re.I)]
    return lines[-1 if last else 0][:300] if lines else last_line(output)


def sources_task(session: ProbeSession) -> Task | None:
    sources = session.spec.smoke.sources
    if not sources or not (packages := [p for p in sources.packages if p in session.installed]):
        return None
    unused = [*sources.unused, *session.spec.checks.inert]
    return Task("sources.unresolved", {"packages": packages, "unused": unused, "provided": sources.provided})


def judge_sources(session: ProbeSession, result: TaskResult) -> Iterator[Finding]:
    if result.ending:
        yield _jit("skipped", f"the process that was to read the stack's kernel sources {result.ending}")
    for need, named in result.seen.items():
        if need != "read":
            what = f"the linker cannot find {need}" if need[0] == "-" else f"the header {need} is missing"
            packages = result.packages(named["files"])
            message = f"{what}, and {first_few(packages)} compile{'s' * (len(packages) == 1)} against it"
            yield _error(message, _fix(session, need), packages, named["files"])


def _fix(session: ProbeSession, need: str) -> str:
    sources = session.spec.smoke.sources
    known = (fix for glob, fix in (sources.fixes if sources else {}).items() if fnmatchcase(need, glob))
    otherwise = f"install what has {need}; if no NVIDIA GPU needs it, list it under [smoke.sources] provided"
    return next(known, otherwise)


def compiler_tasks(session: ProbeSession) -> dict[str, Task]:
    """Returns a compilation task for each compiler that something in the image would use."""
    smoke, installed, known = session.spec.smoke, session.installed, session.spec.checks.jit
    found = tasks(session)
    if smoke.jit and (not known.needed_by or any(name in installed for name in known.needed_by)):
        libraries = ["cudart", *(use.library for use in smoke.jit.uses.values() if use.library)]
        arguments = {
            "source": _source(smoke.jit),
            "code": _code(session.sm),
            "libraries": libraries,
            "tools": [name for name in known.programs if name != NVCC],
            "inspectors": [each.command for each in smoke.jit.inspectors],
            "keep": f"{session.mount}/gpubake-check/kernel.so",
        }
        found[NVCC] = Task("toolkit.compile_and_link", arguments, steps=2)
    return found


def _nvcc(session: ProbeSession, result: TaskResult) -> Iterator[Finding]:
    seen, programs = result.seen, session.spec.checks.jit.programs
    broken = {name: ran for name, ran in seen.get("tools", {}).items() if ran["status"]}
    if seen.get(NVCC, {}).get("status"):
        broken[NVCC] = seen[NVCC]
    for name, ran in broken.items():
        fix = programs.get(name, "install the CUDA toolkit, and point CUDA_HOME at it")
        message = f"{name} does not run: {last_line(ran['output'])}"
        yield _error(message, fix, result.packages([ran["file"]]), [ran["file"]])
    if header := seen.get("python header"):
        fix = "apt-get install python3-dev"
        yield _error("Python.h is missing, and launchers for kernels include it", fix, files=[header])
    inspectors = session.spec.smoke.jit.inspectors if session.spec.smoke.jit else ()
    for inspector, ran in zip(inspectors, seen.get("inspectors", ()), strict=False):
        if ran["status"] and inspector.command[0] not in broken:
            message = f"`{' '.join(inspector.command)}` cannot read a kernel: {last_line(ran['output'])}"
            yield _error(message, inspector.fix, result.packages([ran["file"]]))
    if result.ending:
        yield _error(f"compiling a kernel {result.ending}", "raise `seconds` under [smoke] if it is slow")
    for step in ("compile", "link", "load"):
        if (ran := seen.get(step)) and ran["status"] and not broken.keys() & {NVCC, "g++"}:
            yield _failed_step(session, result, step)


def _failed_step(session: ProbeSession, result: TaskResult, step: str) -> Finding:
    ran, home = result.seen[step], result.seen["home"]
    uses = session.spec.smoke.jit.uses if session.spec.smoke.jit else {}
    nvcc, said = f"{home}/bin/nvcc", ran["output"]
    if header := re.search(r"fatal error: (\S+): No such file", said):
        package = next((use.package for use in uses.values() if use.header == header[1]), None)
        fix = f"install {package or 'the package that has it'}, so that it lies under {home}/include"
        return _error(f"the header {header[1]} is missing", fix, [package], [f"{home}/include/{header[1]}"])
    if names := re.findall(r"cannot find -l([\w+-]+)", said):
        packages = [use.package for use in uses.values() if use.library in names]
        files = [f"{home}/lib64/lib{name}.so" for name in names]
        fix = f"under {home}, link lib64 to lib, and each libNAME.so to its versioned library"
        return _error(f"the linker cannot find -l{', -l'.join(names)}", fix, packages, files)
    fix = f"put {home}/lib64 on LD_LIBRARY_PATH"
    if use := uses.get(ran.get("use")):
        message = f"lib{use.library} links, and `{' '.join((use.call or '').split())[:60]}` fails"
        file = f"{home}/lib64/lib{use.library}.so"
        return _error(message, f"reinstall {use.package}, and {fix}", [use.package], [file])
    if step == "load":
        return _error(f"a compiled kernel does not load: {said}", fix, files=[nvcc])
    fix = "install a toolkit whose parts are all of one version, and a g++ that it supports"
    if "Unsupported gpu architecture" in said:
        fix = f"install a toolkit that knows sm_{session.sm}"
    message = f"nvcc cannot {step} a kernel for sm_{_code(session.sm)}: {_first_error(said)}"
    return _error(message, fix, result.packages([nvcc]), [nvcc])


def _error(message: str, fix: str, packages: Iterable[str | None] = (), files: Iterable[str] = ()) -> Finding:
    why = "kernels are compiled at first use, and that will fail on the GPU host"
    return _jit("error", message, why, fix, packages, files)


def _code(sm: int) -> str:
    """Returns nvcc's name for the SM. From Hopper on, kernel libraries use its `a` variant."""
    return f"{sm}a" if sm >= 90 else str(sm)


def _source(jit: Jit) -> str:
    includes = "".join(f"#include <{use.header}>\n" for use in jit.uses.values())
    calls = (f'    if (!({use.call})) return "{name}";\n' for name, use in jit.uses.items() if use.call)
    return (
        f"{includes}\n"
        f"__global__ void kernel(float *value) {{ {jit.device_code} }}\n"
        'extern "C" void launch(float *value) { kernel<<<1, 1>>>(value); }\n'
        f'extern "C" const char *first_failure() {{\n{"".join(calls)}    return nullptr;\n}}\n'
    )


def launch(session: ProbeSession, gpus: str) -> Iterator[Finding]:
    """Yields what an allocation and a launch on a real GPU show, through the driver and then the stack."""
    try:
        results = session.run({_LAUNCH: Task("device.launch")} | tasks(session, "launches"), gpus=gpus)
    except EngineError as error:
        if not any(word in " ".join(error.details).lower() for word in ("gpu", "nvidia")):
            raise
        message = f"the engine at {session.engine.host} cannot give a container a GPU"
        ways_out = ["install the NVIDIA Container Toolkit on its machine", "leave out --gpus"]
        raise EngineError(message, details=error.details, ways_out=ways_out) from None
    if problem := results[_LAUNCH].seen.get("error", f"it {results[_LAUNCH].ending}"):
        why = "this asks nothing of the stack, only of the driver that the container sees"
        fix = "check nvidia-smi on the host, and that no compat or stub libcuda is on the loader's path"
        yield _driver("error", f"no kernel can be launched on the GPU: {problem}", why, fix)
        return
    sm = results[_LAUNCH].seen["sm"]
    other = f", and the target's is sm_{session.sm}" if session.target.gpu and sm != session.sm else ""
    yield _driver("note", f"a kernel ran on a GPU that is sm_{sm}{other}")
    for name in sorted(name for name in results if name != _LAUNCH and not results[name].ran):
        program, run = session.spec.smoke.launches[name], results[name].seen.get("run")
        cause = last_line(run["output"]) if run else f"it {results[name].ending}"
        why = "the driver works, so the fault is in the stack"
        yield _driver("error", f"{name} cannot use the GPU: {cause}", why, program.fix, [program.package])
