"""`jit`: nvcc and each library compile a kernel, and the headers and libraries in their sources exist."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from builder.checks.live.session import ProbeSession, Task, TaskResult, last_line, program_path
from builder.checks.report import first_few
from builder.findings import Finding
from builder.spec.smoke import Jit, Program

NVCC = "nvcc"
_GONE = re.compile(r"(ImportError|ModuleNotFoundError|AttributeError|TypeError): ")


def tasks(session: ProbeSession, kind: str = "kernels") -> dict[str, Task]:
    """Returns a task for each program under [smoke.KIND] that fits the image and its GPU, slow ones first."""
    programs: Mapping[str, Program] = getattr(session.spec.smoke, kind)
    return {
        name: Task(
            "toolkit.program",
            {"path": program_path(kind, name), "sm": session.sm},
            steps=1 + program.slow,
            group=program.package if program.shares_process else None,
        )
        for name, program in sorted(programs.items(), key=lambda item: not item[1].slow)
        if _fits(session, program) and (session.slow or not program.slow)
    }


def _fits(session: ProbeSession, program: Program) -> bool:
    package = session.inventory.packages.get(program.package)
    return package is not None and program.knows(package.version) and program.supports(session.sm)


def not_run(session: ProbeSession) -> Iterator[Finding]:
    """Yields a finding for each installed library that compiled nothing, and for kernels left for later."""
    programs = session.spec.smoke.kernels
    for name in dict.fromkeys(program.package for program in programs.values()):
        own = [program for program in programs.values() if program.package == name]
        if (package := session.inventory.packages.get(name)) is None:
            continue
        if not any(program.knows(package.version) for program in own):
            yield Finding(
                check="jit",
                severity="skipped",
                message=f"no entry point is known for {name} {package.version}, so it compiled nothing",
                packages=(name,),
                fix="add a program for this version under [smoke.kernels]",
            )
        elif not any(_fits(session, program) for program in own):
            message = f"{name} has no kernels for sm_{session.sm}"
            yield Finding(check="jit", severity="note", message=message, packages=(name,))
    if left := [n for n, each in programs.items() if each.slow and not session.slow and _fits(session, each)]:
        message = f"slow kernels are left for `gpubake check` or `gpubake release`: {', '.join(left)}"
        yield Finding(check="jit", severity="note", message=message)


def judge(session: ProbeSession, name: str, result: TaskResult, kind: str = "kernels") -> Iterator[Finding]:
    if (kind, name) == ("kernels", NVCC):
        yield from _nvcc(session, result)
        return
    program, run = getattr(session.spec.smoke, kind)[name], result.seen.get("run")
    if run and not run["status"]:
        return
    output, diagnostic = (run["output"], run["diagnostic"]) if run else ("", None)
    frames = re.findall(r'^  File "([^"]*)"', output, re.M)
    if frames[-1:] == [program_path(kind, name)] and _GONE.match(last_line(output)) and not diagnostic:
        package = session.inventory.packages[program.package]
        yield Finding(
            check="jit",
            severity="warning",
            message=f"an entry point that {name} calls is gone from {package.name} {package.version}: "
            + last_line(output),
            packages=(program.package,),
            why="nothing was compiled, so whether its kernels compile is unknown",
            fix=f"end `versions` of [smoke.{kind}.{name}] before this one, and add a program for it",
        )
        return
    cause = (diagnostic or _first_error(output, last=True)) if run else f"it {result.ending}"
    needs = [f"<{header}>" for header in re.findall(r"fatal error: (\S+): No such file", cause)]
    needs += re.findall(r"cannot find (-l[\w+]+)", cause)
    message = f"{name} cannot compile a kernel for sm_{session.sm}: {cause}"
    fix = _fix(session, needs[0]) if needs else program.fix or f"reinstall {program.package}"
    installed = [frame for frame in frames if "-packages/" in frame]
    finding = _error(message, fix, (program.package,), *installed[-1:])
    # A program that is tied to versions reaches into its library, which may ask for a device on the way.
    yield session.warn_if_untried(finding) if program.versions and not diagnostic else finding


def _first_error(output: str, *, last: bool = False) -> str:
    """Returns the first line that names an error or, for a Python traceback, the `last`."""
    lines = [line.strip() for line in output.splitlines() if re.search(r"error|fatal", line, re.I)]
    return lines[-1 if last else 0][:300] if lines else last_line(output)


def sources_task(session: ProbeSession) -> Task | None:
    sources = session.spec.smoke.sources
    if not sources or not (packages := [p for p in sources.packages if p in session.inventory.packages]):
        return None
    unused = [*sources.unused, *session.spec.checks.inert]
    return Task("sources.unresolved", {"packages": packages, "unused": unused, "provided": sources.provided})


def judge_sources(session: ProbeSession, result: TaskResult) -> Iterator[Finding]:
    if result.ending:
        message = f"the process that was to read the stack's kernel sources {result.ending}"
        yield Finding(check="jit", severity="skipped", message=message)
    for need, named in result.seen.items():
        if need != "read":
            what = (
                f"the linker cannot find {need}" if need.startswith("-l") else f"the header {need} is missing"
            )
            packages = result.packages(named["files"])
            message = f"{what}, and {first_few(packages)} compile{'s' * (len(packages) == 1)} against it"
            yield _error(message, _fix(session, need), packages, *named["files"])


def _fix(session: ProbeSession, need: str) -> str:
    sources = session.spec.smoke.sources
    known = (fix for glob, fix in (sources.fixes if sources else {}).items() if fnmatchcase(need, glob))
    otherwise = f"install what has {need}; if no NVIDIA GPU needs it, list it under [smoke.sources] provided"
    return next(known, otherwise)


def compiler_tasks(session: ProbeSession) -> dict[str, Task]:
    """Returns a compilation task for each compiler that something in the image would use."""
    smoke, installed, known = session.spec.smoke, session.inventory.packages, session.spec.checks.jit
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
        yield _error(message, fix, result.packages([ran["file"]]), *filter(None, [ran["file"]]))
    if header := seen.get("python header"):
        fix = "apt-get install python3-dev"
        yield _error("Python.h is missing, and launchers for kernels include it", fix, (), header)
    inspectors = session.spec.smoke.jit.inspectors if session.spec.smoke.jit else ()
    for inspector, ran in zip(inspectors, seen.get("inspectors", ()), strict=False):
        if ran["status"] and inspector.command[0] not in broken:
            message = f"`{' '.join(inspector.command)}` cannot read a kernel: {last_line(ran['output'])}"
            yield _error(message, inspector.fix, result.packages([ran["file"]]))
    if result.ending:
        yield _error(f"compiling a kernel {result.ending}", "raise `seconds` under [smoke] if it is slow", ())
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
        return _error(
            f"the header {header[1]} is missing", fix, _named(package), f"{home}/include/{header[1]}"
        )
    if names := re.findall(r"cannot find -l([\w+-]+)", said):
        packages = [use.package for use in uses.values() if use.library in names]
        files = [f"{home}/lib64/lib{name}.so" for name in names]
        fix = f"under {home}, link lib64 to lib, and each libNAME.so to its versioned library"
        return _error(f"the linker cannot find -l{', -l'.join(names)}", fix, _named(*packages), *files)
    if use := uses.get(ran.get("use")):
        fix = f"reinstall {use.package}, and put {home}/lib64 on LD_LIBRARY_PATH"
        message = f"lib{use.library} links, and `{' '.join((use.call or '').split())[:60]}` fails"
        return _error(message, fix, (use.package,), f"{home}/lib64/lib{use.library}.so")
    if step == "load":
        return _error(
            f"a compiled kernel does not load: {said}", f"put {home}/lib64 on LD_LIBRARY_PATH", (), nvcc
        )
    fix = "install a toolkit whose parts are all of one version, and a g++ that it supports"
    if "Unsupported gpu architecture" in said:
        fix = f"install a toolkit that knows sm_{session.sm}"
    message = f"nvcc cannot {step} a kernel for sm_{_code(session.sm)}: {_first_error(said)}"
    return _error(message, fix, result.packages([nvcc]), nvcc)


def _error(message: str, fix: str, packages: tuple[str, ...], *files: str) -> Finding:
    why = "kernels are compiled at first use, and that will fail on the GPU host"
    return Finding(
        check="jit", severity="error", message=message, packages=packages, files=files, why=why, fix=fix
    )


def _named(*packages: str | None) -> tuple[str, ...]:
    return tuple(filter(None, packages))


def _code(sm: int) -> str:
    """Returns nvcc's name for the SM. From Hopper on, kernel libraries use its `a` variant."""
    return f"{sm}a" if sm >= 90 else str(sm)


def _source(jit: Jit) -> str:
    includes = "".join(f"#include <{use.header}>\n" for use in jit.uses.values())
    calls = "".join(
        f'    if (!({use.call})) return "{name}";\n' for name, use in jit.uses.items() if use.call
    )
    return (
        f"{includes}\n"
        f"__global__ void kernel(float *value) {{ {jit.device_code} }}\n"
        'extern "C" void launch(float *value) { kernel<<<1, 1>>>(value); }\n'
        f'extern "C" const char *first_failure() {{\n{calls}    return nullptr;\n}}\n'
    )
