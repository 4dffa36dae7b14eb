"""`jit`: each library compiles a kernel, and the headers and libraries that its sources name are there."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from builder.checks.live.command import program_path
from builder.checks.live.session import ProbeSession, Task, TaskResult, last_line
from builder.checks.report import first_few
from builder.findings import Finding
from builder.spec.smoke import Program

WHY = "kernels are compiled at first use, and that will fail on the GPU host"
_GONE = re.compile(r"(ImportError|ModuleNotFoundError|AttributeError|TypeError): ")


def tasks(session: ProbeSession, kind: str = "kernels") -> dict[str, Task]:
    """A task for each program under [smoke.KIND] that fits the image and its GPU, the slow ones first."""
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
    cause = (diagnostic or first_error(output, last=True)) if run else f"it {result.ending}"
    needs = [f"<{header}>" for header in re.findall(r"fatal error: (\S+): No such file", cause)]
    needs += re.findall(r"cannot find (-l[\w+]+)", cause)
    finding = Finding(
        check="jit",
        severity="error",
        message=f"{name} cannot compile a kernel for sm_{session.sm}: {cause}",
        packages=(program.package,),
        files=tuple(frame for frame in frames if "-packages/" in frame)[-1:],
        why=WHY,
        fix=_fix(session, needs[0]) if needs else program.fix or f"reinstall {program.package}",
    )
    # A program that is tied to versions reaches into its library, which may ask for a device on the way.
    yield session.unless_untried(finding) if program.versions and not diagnostic else finding


def first_error(output: str, *, last: bool = False) -> str:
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
            yield Finding(
                check="jit",
                severity="error",
                message=f"{what}, and {first_few(packages)} compile{'s' * (len(packages) == 1)} against it",
                packages=packages,
                files=tuple(named["files"]),
                why=WHY,
                fix=_fix(session, need),
            )


def _fix(session: ProbeSession, need: str) -> str:
    sources = session.spec.smoke.sources
    known = (fix for glob, fix in (sources.fixes if sources else {}).items() if fnmatchcase(need, glob))
    otherwise = f"install what has {need}; if no NVIDIA GPU needs it, list it under [smoke.sources] provided"
    return next(known, otherwise)
