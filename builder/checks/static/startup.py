"""What a server relies on when it starts: a compiler, its kernels, their caches and the usual programs."""

import posixpath
from collections.abc import Iterator

from builder.checks.report import Reporter, first_few
from builder.checks.static.scan import Scan
from builder.findings import Finding
from builder.images.tree import globs
from builder.spec.embedded import LABEL_CACHE_MOUNT, LABEL_LOCK

_jit, _offline, _caches, _recipe = map(Reporter, ("jit", "offline", "caches", "recipe"))


def check_jit(scan: Scan) -> Iterator[Finding]:
    """Kernels can be compiled at first use."""
    subject, known = scan.subject, scan.spec.checks.jit
    users = [name for name in known.needed_by if name in subject.distributions]
    # Which toolkit is used depends on CUDA_HOME and PATH, and only an image records those.
    if not users or subject.kind != "image":
        return
    home, files = subject.cuda_home, known.toolkit_files
    folders = [f"{home}/bin"] if home else []
    missing = {name: fix for name, fix in known.programs.items() if not subject.which(name, *folders)}
    if home:
        missing |= {name: fix for name, fix in files.items() if not subject.tree.glob(f"{home}/{name}")}
    elif unused := [path for path in scan.binaries if path.endswith("/bin/nvcc")]:
        missing["nvcc"] = f"set CUDA_HOME={unused[0].removesuffix('/bin/nvcc')}"
    if missing:
        message = f"kernels cannot be compiled: {first_few(missing, 9)} cannot be found"
        why = f"{first_few(users)} compile{'s' * (len(users) == 1)} kernels at first use"
        fix = "; ".join(dict.fromkeys(missing.values()))
        yield _jit("error", message, why, fix, users, [f"{home}/{name}" for name in missing if name in files])


def check_offline(scan: Scan) -> Iterator[Finding]:
    """No kernel is downloaded at first use."""
    installed = scan.subject.distributions
    for download in scan.spec.checks.downloads:
        absent = [name for name in download.unless if name not in installed]
        if download.package not in installed or not absent:
            continue
        message = f"{installed[download.package]} downloads kernels at first use"
        why = "a host with no way out fails or stalls on its first request, unless its cache is warm"
        fix = f"install {' and '.join(absent)} of the same version"
        if claimed := download.feature in scan.target.features:
            message += f", though this claims {download.feature}"
        elif download.feature:
            fix = f"build with --with {download.feature}, or {fix}"
        for path in download.default_paths:
            if gpus := [name for name, gpu in scan.gpus.items() if gpu.sm in path.sm]:
                message += f"; on {', '.join(gpus)} the default path does, for {path.uses}"
                fix += f"; or {path.instead}" if path.instead else ""
        yield _offline("error" if claimed else "warning", message, why, fix, [download.package])


def check_caches(scan: Scan) -> Iterator[Finding]:
    """No cache can serve a stale kernel. In gpubake's images time stamps are zero, so none expires."""
    lock, env = scan.subject.inventory.lock, scan.subject.env
    mount = scan.subject.labels.get(LABEL_CACHE_MOUNT)
    keyed = (cache for cache in scan.spec.image.caches.values() if lock and mount and cache.key(lock))
    unkeyed = ((name, f"{mount}/{folder}") for cache in keyed for name, folder in cache.variables.items())
    if shared := {name: env[name] for name, path in unkeyed if env.get(name) == posixpath.normpath(path)}:
        message = f"{first_few(shared, 9)} would serve kernels that other images compiled from other wheels"
        why = "these caches trust time stamps or version numbers, and a changed wheel need change neither"
        fix = "build the image again: each then gets a folder named after the wheels that it compiles from"
        yield _caches("error", message, why, fix, files=shared.values())
    if scan.subject.whole_system:
        yield from _build_caches(scan)


def _build_caches(scan: Scan) -> Iterator[Finding]:
    subject, known = scan.subject, scan.spec.checks.build_caches
    anything = globs(pattern for patterns in known.values() for pattern in patterns)
    present = [(path, node.size) for path, node in subject.tree.walk() if node.kind == "file"]
    files = [(path, size) for path, size in (*present, *subject.tree.hidden) if size and anything.match(path)]
    # An image that gpubake made promises to have none. What was added on top of one makes no such promise.
    promised = bool(files) and LABEL_LOCK in subject.labels and subject.untouched_lock() is not None
    for tool, patterns in known.items():
        pattern = globs(patterns)
        if left := sorted((path, size) for path, size in files if pattern.match(path)):
            paths, total = [path for path, _ in left], sum(size for _, size in left)
            hidden = not any(map(subject.tree.exists, paths))
            amount = f"{total / 1e6:.1f} MB" if total >= 1e5 else f"{total} bytes"
            message = f"{amount} of {tool}'s cache lie in a layer"
            why = "every host pulls them for nothing" + ", though a later layer deletes them" * hidden
            fix = f"give the step that runs {tool} a cache mount: RUN --mount=type=cache,target=..."
            yield _caches("error" if promised and not hidden else "warning", message, why, fix, files=paths)


def check_programs(scan: Scan) -> Iterator[Finding]:
    """The programs that launch scripts expect are there, and the entrypoint's, which no live check runs."""
    subject, programs = scan.subject, scan.spec.checks.programs
    entry = next(iter(subject.image.entrypoint), "") if subject.image else ""
    folder, _, program = entry.rpartition("/")
    found = subject.which(program, folder) if folder else subject.which(program)
    if entry[:1] not in ("", ".") and not (found and subject.tree.exists(entry if folder else found)):
        message = f"the entrypoint's program {entry} is missing or not executable"
        fix = 'correct `entrypoint` under [image], or give its `copy` step mode = "755"'
        yield _recipe("warning", message, "`docker run` cannot start the image without --entrypoint", fix)
    if not programs or not subject.whole_system:
        reason = "the folder is not a root file system" if programs else "[checks.programs] names none"
        yield _recipe("skipped", f"system programs were not looked for: {reason}", expected=not programs)
    elif missing := {name: package for name, package in programs.items() if not subject.which(name)}:
        why = "launch scripts and health checks wait for the server and watch it with these"
        fix = f"add {', '.join(dict.fromkeys(missing.values()))} to `packages` under [image]"
        promised = LABEL_LOCK in subject.labels  # Only an image of gpubake's promises them.
        yield _recipe("error" if promised else "warning", f"{', '.join(missing)} cannot be found", why, fix)
