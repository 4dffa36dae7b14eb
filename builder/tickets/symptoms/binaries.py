"""From a missing library, symbol or GPU architecture, or a refusing driver, to the build that fits."""

import re
from dataclasses import replace

from packaging.version import Version

from builder.binary.cuda import cuda_major
from builder.checks.rules.cuda import right_build
from builder.checks.rules.requirements import install_advice
from builder.inventory.builds import (
    base_name,
    build_of,
    cuda_of_driver,
    cuda_variants,
    driver_floor,
    first_driver,
    major_of,
    matches_any,
    pinned,
    with_version,
)
from builder.spec.environment import parsed
from builder.spec.fields import name_of
from builder.tickets.symptoms.installing import solved_install
from builder.tickets.symptoms.names import Lack
from builder.tickets.symptoms.releases import Question, Wheel
from builder.tickets.symptoms.ticket import ASK_FOR_LIST, ASK_TO_COLLECT, Basis, Cause, Ticket
from builder.tickets.symptoms.wording import Sighting

_TORCH_SYMBOL = re.compile(
    r"_Z(?:N[KR]?|T[VI]N)\d(c10d?|at|torch|caffe2)|(c10|at|torch)$|(?:aoti_)?torch_", re.I
)
# A library's names come before its code, and a compiler's are anywhere.
_LIBRARY_BYTES, _COMPILER_BYTES = 8 * 2**20, 64 * 2**20
_CHAINED_LINES = 30
_REINSTALL = "pip install --force-reinstall --no-deps"
# Below these, today's kernel wheels and then CUDA 13 itself have no code.
_OLDEST_KERNEL_SM, _OLDEST_CUDA_13_SM = 80, 75


def _binary_owner(line: int, ticket: Ticket) -> str | None:
    """Returns the package whose binary failed to load. A pure Python wheel has none, whatever it imports."""
    chained = [n for n in ticket.clues.errors if line < n < line + _CHAINED_LINES]
    files = [path for n in (line, *chained) for path in re.findall(r"[\w./+-]+\.so\b", ticket.text(n))]
    suspects = [*map(ticket.owner_of, files), *(name for n in (line, *chained) for name in ticket.traced(n))]
    # A library's own name often holds its package's, as in libonnxruntime_providers_cuda.so.
    suspects += [n for n in ticket.non_libraries if any(f"lib{n.split('-')[0]}_" in path for path in files)]
    launchers = {ticket.framework} | ({ticket.spec.stack.name} - ticket.spec.needs_cuda)
    spoken = [name for name in ticket.spoken_of(line) if name not in launchers]
    for name in filter(None, dict.fromkeys([*suspects, *spoken])):
        wheel = ticket.finder.shipped(ticket.package(name), ticket.releases.target)
        file = wheel or ticket.releases.read(name, lambda each: each.parts[-1].file)
        if not (file and file.filename.endswith("-any.whl")):
            return name
    return None


def _providers(word: str, ticket: Ticket) -> list[str]:
    """Returns the packages that a library or symbol is named after: those shown, or else the framework's."""
    word = re.sub(r"^(?:lib|_+|p(?=nccl))|[-_]", "", word.lower())

    def is_named(name: str) -> bool:
        parts = base_name(name).split("-")
        return any(len(end := "".join(parts[n:])) > 3 and word.startswith(end) for n in range(len(parts)))

    shown = list(filter(is_named, ticket.inventory.packages))
    return shown or list(filter(is_named, ticket.releases.read(ticket.framework, lambda w: w.required) or ()))


def explain_library(cause: Cause, sighting: Sighting, ticket: Ticket) -> Cause | None:
    library, checks = sighting.values.get("library", "").rpartition("/")[2], ticket.spec.checks
    if matches_any(library, checks.driver_libraries):
        return None  # The driver's libraries have a symptom of their own.
    owner, wheel = _binary_owner(sighting.line, ticket), checks.wheel_with(library)
    who = ticket.named(owner)
    if major := cuda_major(library):
        return _cuda_library(cause, library, major, owner, ticket)
    if apt := checks.deb_with(library):
        message = f"the system library {library} is missing, and {who} needs it"
        return cause.refined(message=message, packages=[owner], fix=f"apt-get install -y {apt}")
    if wheel == ticket.framework:
        return cause.refined(
            message=f"{who} needs {library}, which this {ticket.named(wheel)} does not provide",
            packages=[owner, wheel],
            fix=f"import {wheel} first; failing that, install a CUDA build of the {wheel} that it is for",
            candidates=(f"{wheel} is a build without CUDA", f"it was built for another {wheel}"),
            ask=f'python -c "import {wheel}; print({wheel}.__version__, {wheel}.version.cuda)"',
        )
    has = Question(("file", library), lambda w: any(p.endswith(f"/{library}") for p in w.own_files.paths))
    for name in _providers(library, ticket):
        if ticket.releases.read(name, has) is False and (change := ticket.releases.change(name, has)):
            return Lack(cause, ticket, library).changed(change)
    message = f"{who} needs the library {library}, and the loader does not find it"
    fix = f"pip install {wheel}" if wheel else cause.finding.fix
    return cause.refined(message=message, packages=[owner], fix=fix)


def _cuda_library(cause: Cause, library: str, major: int, owner: str | None, ticket: Ticket) -> Cause:
    spec, cuda, lead, releases = ticket.spec, ticket.context.cuda, ticket.framework, ticket.releases

    def is_of_major(name: str) -> bool:
        package = ticket.package(name)
        build = build_of(replace(package, version=package.version or "1"), ticket.inventory, spec)
        return bool(build and build.major == major) and not matches_any(name, spec.support.libraries)

    def majors(wheel: Wheel) -> tuple[int, ...]:
        return ticket.finder.client.facts(wheel.file).majors

    of_major = list(filter(is_of_major, ticket.inventory.packages))
    is_foreign = cuda is not None and major_of(cuda) != major
    if is_foreign and len(of_major) == 1 and (owner is None or owner in ticket.inventory.packages):
        owner = of_major[0]
    if owner not in ticket.inventory.packages:
        twins = map(name_of, spec.variants.get(spec.groups.get(owner or "", ""), ()))
        owner = next(filter(is_of_major, twins), owner)
    who, wheel = ticket.named(owner), spec.checks.wheel_with(library)
    provide = f"pip install {wheel}" if wheel else f"install CUDA {major}'s {library}"
    if wheel and wheel in ticket.inventory.packages:
        provide = f"{_REINSTALL} {pinned(ticket.package(wheel))}"
    lines = ticket.lines_of(owner, lead, "cuda")
    if cuda and is_foreign and owner != lead:
        why = f"it needs {library}. Adding that library would put two CUDA majors in one process"
        fix, basis = f"install its build for CUDA {major_of(cuda)}", Basis.WORDED
        if owner:
            fix = right_build(ticket.package(owner), ticket.context)
        if owner and (built := releases.read(owner, lambda w: w if major in majors(w) else None)):
            basis = Basis.PROVED if releases.is_exact(built) and ticket.package(lead).version else Basis.READ
            fits = Question(("cuda", major_of(cuda)), lambda wheel: major_of(cuda) in majors(wheel))
            change = None if "pip " in fix else releases.change(owner, fits)
            if change and (command := releases.install_command(change)):
                fix += f". Or take {change.requirement}, whose plain wheel is one: {command}"
        return cause.refined(
            message=f"{who} is a CUDA {major} build, in a CUDA {cuda} environment",
            packages=[owner],
            why=why,
            fix=fix,
            lines=lines,
            basis=basis,
            candidates=() if owner else tuple(map(ticket.named, of_major)),
            ask=ASK_TO_COLLECT,
        )
    absent = f"{wheel or library} is missing, or its folder is not on LD_LIBRARY_PATH"
    if cuda or owner == lead:
        fix = f"{provide}, and put its folder under site-packages/nvidia on LD_LIBRARY_PATH"
        message = f"{who} needs CUDA {major}'s {library}, and the loader does not find it"
        return cause.refined(message=message, packages=[owner], why=absent, fix=fix, lines=lines)
    return cause.refined(
        message=f"{who} is a CUDA {major} build, and this environment has no {library}",
        packages=[owner],
        fix=f"if {lead} is for another CUDA, install that build of {owner or 'it'}; otherwise {provide}",
        candidates=(f"{lead} is a build for another CUDA major, or for none", absent),
        ask=f'python -c "import {lead}; print({lead}.version.cuda)"',
    )


def _spells(pattern: str, word: str, length: int) -> Question:
    """Returns the question whether a binary whose name matches `pattern` holds this string."""

    def test(wheel: Wheel) -> bool | None:
        paths = sorted(path for path in wheel.own_files.paths if re.match(pattern, path.rpartition("/")[2]))
        starts = [wheel.releases.finder.client.read_start(wheel.file, path, length) for path in paths[:4]]
        if any(word.encode() + b"\0" in start for start in starts):
            return True
        # The names of a library stand beside libc's, unless patchelf has moved them to its end.
        return False if starts and all(len(e) < length or b"\0libc.so.6\0" in e for e in starts) else None

    return Question(("spells", pattern, word), test)


def _library_symbol(cause: Cause, symbol: str, ticket: Ticket) -> Cause:
    question = _spells(r"lib[\w.-]+\.so", symbol, _LIBRARY_BYTES)
    for name in _providers(symbol, ticket):
        if name in ticket.inventory.packages and (change := ticket.releases.change(name, question)):
            cause = Lack(cause, ticket, f"the symbol {symbol}").changed(change)
            if twins := cuda_variants(name, ticket.inventory):
                why = f"it owns the same files as {with_version(twins[0])}, and its copy is on disk"
                fix = f"pip uninstall -y {name} && {_REINSTALL} {pinned(twins[0])}"
                return cause.refined(why=why, fix=fix, basis=Basis.READ, ask=ASK_TO_COLLECT)
            break
    return cause


def explain_symbol(cause: Cause, sighting: Sighting, ticket: Ticket) -> Cause | None:
    symbol, lead = sighting.values.get("symbol", ""), ticket.framework
    owner = ticket.owner_of(sighting.values.get("file", "")) or _binary_owner(sighting.line, ticket)
    if not _TORCH_SYMBOL.match(symbol):
        return _library_symbol(cause, symbol, ticket)
    if owner == lead:
        return cause.refined(
            message=f"files of two {lead} builds are loaded together",
            why="an upgrade left files behind, or LD_LIBRARY_PATH leads to another copy",
            fix=f"take other copies off LD_LIBRARY_PATH, and {_REINSTALL} {pinned(ticket.package(lead))}",
        )
    package, have = ticket.package(owner or "an extension"), parsed(ticket.package(lead).version)
    pairs = [p for rule in ticket.spec.rules for p in rule.pair if name_of(p.of) == package.name]
    ruled = (each.with_ for each in pairs if ticket.meets(each.of) and name_of(each.with_) == lead)
    wanted = next(ruled, ticket.requirement(owner, lead))
    built, basis = f"another {lead}", Basis.WORDED
    fix = f"install a build of {owner or 'it'} for the installed {lead}, or rebuild it here"
    if re.search(r"[=~]=|<", wanted) and not ticket.meets(wanted):
        built, basis = wanted, Basis.PROVED if have else Basis.READ
        fix = install_advice(wanted, ticket.context)
        if fitting := next((pair.of for pair in pairs if ticket.meets(pair.with_)), None):
            fix = f"keep {lead}, and install {fitting} with the release that pins it. Or {fix}"
    elif have and "c10" in symbol[:9]:  # The other namespaces are in libraries too large to read.
        change = ticket.releases.change(lead, _spells(r"libc10\w*\.so", symbol, _LIBRARY_BYTES))
        built, basis = (change.requirement, Basis.READ) if change else (built, basis)
    if have and re.search(r"(?:RK|[EP])Ss" if have.release >= (2, 6) else "cxx11", symbol):
        built += f" and the {'old C++' if have.release >= (2, 6) else 'C++11'} ABI"
    return cause.refined(
        message=f"{ticket.named(package.name)} was built for {built}, and "
        + (f"{ticket.named(lead)} is installed" if have else f"does not fit the installed {lead}"),
        packages=[owner, lead],
        why=f"{lead}'s C++ symbols change with each release, and this one lacks {symbol[:60]}",
        fix=fix,
        lines=ticket.lines_of(lead, owner),
        basis=basis,
        ask=ASK_FOR_LIST,
    )


def explain_library_version(cause: Cause, sighting: Sighting, ticket: Ticket) -> Cause | None:
    """A library has found that its caller was built with another version of it."""
    library, lead = sighting.values.get("name", ""), ticket.framework
    provider = next(iter(_providers(library, ticket)), None)
    if provider is None:
        return None
    owner = _binary_owner(sighting.line, ticket)
    provider = provider if provider in ticket.inventory.packages else base_name(provider)
    return cause.refined(
        message=f"{ticket.named(owner)} was built with another {library} than the {ticket.named(provider)} "
        f"that {ticket.named(lead)} brings",
        packages=[owner, provider],
        fix=f"rebuild {owner or 'it'} against the installed {provider}, or match the two",
        lines=ticket.lines_of(lead, provider),
        candidates=(f"{provider} moved with {lead}", f"another {library} comes first on LD_LIBRARY_PATH"),
        ask=ASK_TO_COLLECT,
    )


def explain_compiler_target(cause: Cause, sighting: Sighting, ticket: Ticket) -> Cause | None:
    """Asks the published copies of ptxas which toolkit first knows an architecture."""
    spec, toolkit = ticket.spec, ticket.inventory.toolkit
    number = re.search(r"\d+[a-z]?$", sighting.values.get("target", "").replace(".", ""))
    majors = sorted({major_of(each) for each in spec.cuda})
    names = [spec.support.compiler, *(f"{spec.support.compiler}-cu{major}" for major in majors)]
    wheels = sorted((each for name in names for each in ticket.releases.of(name)), key=lambda w: w.version)
    first = number and ticket.releases.first(wheels, _spells("ptxas$", f"sm_{number[0]}", _COMPILER_BYTES))
    if not (number and first):
        return cause
    least = f"{first.version.major}.{first.version.minor}"
    fix = cause.finding.fix
    if not cause.finding.packages:
        is_there = toolkit and Version(toolkit) >= Version(least)
        fix = f"point CUDA_HOME and PATH at the CUDA {toolkit} toolkit, since an older nvcc is used"
        fix = fix if is_there else f"install a CUDA toolkit of {least} or later, and point CUDA_HOME at it"
    message = f"{cause.finding.message}, which needs CUDA {least} or later"
    why = f"the first ptxas that knows sm_{number[0]} is that of {first}"
    return cause.refined(message=message, why=why, fix=fix, basis=Basis.READ, ask=cause.ask)


def explain_gpu_code(cause: Cause, sighting: Sighting, ticket: Ticket) -> Cause | None:
    spec, lead, cuda = ticket.spec, ticket.framework, ticket.context.cuda
    sm = int(sighting.values.get("sm") or 0) or ticket.sm
    named = [name for name in sighting.symptom.packages if "{" not in name]
    shown = [name for name in named if name in ticket.inventory.packages]
    # The stack's own Python launches other packages' kernels.
    blameable = (*ticket.traced(sighting.line), ticket.culprit(sighting.line))
    traced = [name for name in blameable if name and name != spec.stack.name]
    suspects = [n for n in ticket.inventory.packages if n in spec.needs_cuda] or [lead, "a kernel package"]
    only = suspects[0] if len(suspects) == 1 else None
    blamed = next(iter(shown or (named if len(named) == 1 else traced or named)), only)
    first = max((gpu.first_cuda for gpu in spec.gpus.values() if gpu.sm == sm), key=Version, default=None)
    rebuild = f"={sm // 10}.{sm % 10}" if sm else " set to the GPU's compute capability"
    rebuild = f"build it with TORCH_CUDA_ARCH_LIST{rebuild}"
    why, fix = cause.finding.why, f"install a build of {blamed or 'it'} that has it, or {rebuild}"
    if first and not (cuda and Version(cuda if "." in cuda else f"{cuda}.99") >= Version(first)):
        why = f"builds for CUDA {first} or later have it" + (f", and this is CUDA {cuda}" if cuda else "")
        tag = "+cu" + first.replace(".", "")
        fix = f"move {lead} and the kernel packages to their {tag} builds, or later ones"
        command = right_build(ticket.package(blamed), ticket.context, first) if blamed else ""
        fix += f". For {blamed}: {command}" * command.startswith("pip")
    elif sm and sm < _OLDEST_KERNEL_SM:
        why = "recent builds have dropped this GPU" + ", as CUDA 13 has" * (sm < _OLDEST_CUDA_13_SM)
        fix = f"use an older build, such as one for CUDA 12.6, or {rebuild}"
    return cause.refined(
        message=f"{ticket.named(blamed)} has no code for " + (f"sm_{sm}" if sm else "this GPU"),
        packages=[blamed],
        why=why,
        fix=fix,
        lines=ticket.lines_of(blamed, "gpu", "sm", "named_sm"),
        candidates=() if blamed else tuple(map(ticket.named, suspects)),
        ask="the failing command again, with CUDA_LAUNCH_BLOCKING=1" if sm and not blamed else cause.ask,
    )


def explain_driver(cause: Cause, sighting: Sighting, ticket: Ticket) -> Cause | None:
    spec, driver = ticket.spec, parsed(ticket.inventory.driver or "")
    cuda = sighting.values.get("needed") or ticket.context.cuda
    cuda = cuda if cuda and parsed(cuda) else None
    has = cuda_of_driver(spec, driver.major) if driver else None
    if (found := sighting.values.get("found", "")).isdigit():  # As CUDA numbers it: 12040 for 12.4.
        has = f"{int(found) // 1000}.{int(found) % 1000 // 10}"
    if not (cuda or has):
        return cause
    if cuda and has and Version(has) >= Version(cuda):
        return cause.refined(
            severity="warning",
            message=f"code for a later CUDA than the driver's {has} is loaded, beside CUDA {cuda}",
            fix="take stubs and compat folders off LD_LIBRARY_PATH, and replace any build for a later CUDA",
            candidates=("a package is a build for a later CUDA", "an old or stub libcuda hides the host's"),
            ask=ASK_TO_COLLECT,
            lines=ticket.lines_of("driver", ticket.framework),
        )
    least = cuda and max(first_driver(spec, cuda) or 0, driver_floor(cuda, spec) or 0)
    same_major = cuda and has and major_of(has) == major_of(cuda)
    older = has and ((not same_major and solved_install(ticket, has)) or f"install builds for CUDA {has}")
    which = f" {ticket.inventory.driver}" * bool(driver) + f" (CUDA {has})" * bool(has)
    return cause.refined(
        message=f"the driver{which} is too old for {f'CUDA {cuda}' if cuda else 'the installed builds'}",
        fix=f"upgrade the driver{f' to {least} or later' if least else ''}"
        + (f". Or keep it: {older}" if older else ""),
        lines=ticket.lines_of("driver", ticket.framework, "cuda"),
        ask=cause.ask,
    )
