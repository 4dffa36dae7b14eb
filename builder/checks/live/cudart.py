"""`cudart`, in a process: only the target's CUDA major loads by name, before and after the imports."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from builder.binary.cuda import cuda_major, is_renamed
from builder.checks.live.session import ProbeSession, TaskResult
from builder.checks.report import first_few
from builder.checks.static.cudart import declaring_rule
from builder.findings import Finding


def judge(session: ProbeSession, survey: TaskResult, stack: TaskResult) -> Iterator[Finding]:
    wanted = session.target.cuda_major
    if "loadable" not in survey.seen or "loadable" not in stack.seen:
        ending = survey.ending or stack.ending or "ended early"
        yield Finding(check="cudart", severity="skipped", message=f"the process that was to be read {ending}")
        return
    before, after = _loadable(survey), _loadable(stack)
    mapped = _majors(stack.seen["mapped"]["files"])
    private = {file: major for file, major in mapped.items() if is_renamed(PurePosixPath(file).name)}
    named = {file: major for file, major in mapped.items() if file not in private} | before | after
    in_wheels = _majors(survey.seen["in wheels"]["files"])
    named |= {file: major for file, major in in_wheels.items() if not is_renamed(PurePosixPath(file).name)}
    owners = {**survey.owners, **stack.owners}

    if set(named.values()) - {wanted}:
        yield _wrong_major(named, owners, wanted, before | after | mapped)
    elif not after or (session.venv and not before):
        yield _unreachable(session, named, owners, after=bool(after))
    elif fragile := survey.seen.get("needs library path"):
        file = survey.seen["loadable"][fragile[0]]["file"]
        yield Finding(
            check="cudart",
            severity="error" if session.venv else "warning",
            message=f"{fragile[0]} does not load by name once LD_LIBRARY_PATH is replaced",
            packages=survey.packages([file]),
            files=(file,),
            why="GKE's recipes replace it, and a module that links the runtime then fails as a first import",
            fix="build the image again"
            if session.venv
            else f"name {PurePosixPath(file).parent} in /etc/ld.so.conf.d, and run ldconfig",
        )
    for file, major in private.items():
        if major != wanted:
            yield _private_copy(session, file, major, owners.get(file))
    for package, built in stack.seen["builds"].items():
        if (version := built.get("answer")) and version.partition(".")[0] != str(wanted):
            yield Finding(
                check="cudart",
                severity="error",
                message=f"{package} was built for CUDA {version}, and the target is CUDA {wanted}",
                packages=(package,),
                files=(built["file"],),
                why="extensions built for the target would bring a second runtime into its process",
                fix=f"install the {session.target.cuda_tag} build of {package}",
            )


def _loadable(result: TaskResult) -> dict[str, int]:
    return {found["file"]: int(soname.split(".")[2]) for soname, found in result.seen["loadable"].items()}


def _majors(files: list[str]) -> dict[str, int]:
    return {file: major for file in files if (major := cuda_major(PurePosixPath(file).name))}


def _wrong_major(
    named: dict[str, int], owners: Mapping[str, str], wanted: int, loaded: dict[str, int]
) -> Finding:
    stray = sorted(file for file, major in named.items() if major != wanted)
    blamed = sorted({owners[file] for file in stray if file in owners})
    does = "loads" if loaded.keys() & stray else "lies where torch and cuda-pathfinder look for it"
    if wanted not in named.values():
        fix = f"install the stack's CUDA {wanted} builds, or check it with --cuda {named[stray[0]]}"
    elif len(blamed) == len(stray) and all("-packages/" in file for file in stray):
        fix = f"do without {first_few(blamed)}, and leave the other CUDA libraries alone"
    else:
        fix = f"remove {first_few(stray)}, or take its folder off the loader's path"
    return Finding(
        check="cudart",
        severity="error",
        message=f"the target is CUDA {wanted}, and the CUDA {named[stray[0]]} runtime of "
        f"{first_few(blamed or stray)} {does}",
        packages=tuple(sorted({owners[file] for file in named if file in owners})),
        files=(*stray, *sorted(named.keys() - stray)),
        why="some libraries abort when they find two runtimes, and others take the older",
        fix=fix,
    )


def _unreachable(
    session: ProbeSession, named: dict[str, int], owners: Mapping[str, str], *, after: bool
) -> Finding:
    soname = f"libcudart.so.{session.target.cuda_major}"
    wheel = session.spec.checks.wheels.get(soname, "the CUDA runtime")
    folders = [str(PurePosixPath(file).parent) for file in named]
    # Only an image of gpubake's promises a loader path. Others may link the runtime statically, or by RPATH.
    promised = session.venv and any(package.cuda for package in session.inventory.packages.values())
    return Finding(
        check="cudart",
        severity="error" if promised else "warning",
        message=f"{soname} does not load by name" + " until the stack is imported" * after,
        packages=tuple(sorted({owners[file] for file in named if file in owners})),
        files=tuple(named),
        why="a module that links it fails unless something else has loaded it first",
        fix=f"add {folders[0]} to LD_LIBRARY_PATH" if folders else f"install {wheel}",
    )


def _private_copy(session: ProbeSession, file: str, major: int, package: str | None) -> Finding:
    rule = declaring_rule(session.spec, session.target, session.inventory.lock, package or "", major)
    wanted = session.target.cuda_major
    undeclared = f"install its CUDA {wanted} build, or declare a private-runtime for it in a rule"
    return Finding(
        check="cudart",
        severity="warning" if rule else "error",
        message=f"{package or file} maps a private CUDA {major} runtime beside CUDA {wanted}, "
        + (f"as rule {rule} declares" if rule else "and no rule declares it"),
        packages=(package,) if package else (),
        files=(file,),
        why="nothing else can load it by name, but one process holds two runtimes",
        fix=f"to do without it, build with --without-rule {rule}" if rule else undeclared,
        rule=rule,
    )
