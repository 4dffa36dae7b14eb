"""`jit` and `offline`, from the files: kernels can be compiled at first use, and need no download."""

from collections.abc import Iterator

from builder.checks.report import first_few
from builder.checks.static.scan import Scan
from builder.findings import Finding


def check_jit(scan: Scan) -> Iterator[Finding]:
    subject, known = scan.subject, scan.spec.checks.jit
    users = tuple(name for name in known.needed_by if name in subject.distributions)
    # Which toolkit is used depends on CUDA_HOME and PATH, and only an image records those.
    if not users or subject.kind != "image":
        return
    home = subject.cuda_home
    folders = [f"{home}/bin"] if home else []
    missing = {name: fix for name, fix in known.programs.items() if not subject.which(name, *folders)}
    if home:
        missing |= {
            name: fix for name, fix in known.toolkit_files.items() if not subject.tree.glob(f"{home}/{name}")
        }
    elif unused := [path for path in scan.binaries if path.endswith("/bin/nvcc")]:
        missing["nvcc"] = f"set CUDA_HOME={unused[0].removesuffix('/bin/nvcc')}"
    if missing:
        yield Finding(
            check="jit",
            severity="error",
            message=f"kernels cannot be compiled: {first_few(missing, 9)} cannot be found",
            packages=users,
            files=tuple(f"{home}/{name}" for name in missing if name in known.toolkit_files),
            why=f"{first_few(users)} compile{'s' * (len(users) == 1)} kernels at first use",
            fix="; ".join(dict.fromkeys(missing.values())),
        )


def check_offline(scan: Scan) -> Iterator[Finding]:
    installed = scan.subject.distributions
    for download in scan.spec.checks.downloads:
        absent = [name for name in download.unless if name not in installed]
        if download.package in installed and absent:
            claimed = download.feature in scan.target.features
            feature = f"build with --with {download.feature}, or " if download.feature and not claimed else ""
            paths = [(path, gpus) for path in download.default_paths if (gpus := _gpus_with(scan, path.sm))]
            default = "".join(
                f"; on {', '.join(gpus)} the default path does, for {p.uses}" for p, gpus in paths
            )
            instead = "".join(f"; or {path.instead}" for path, _ in paths if path.instead)
            yield Finding(
                check="offline",
                severity="error" if claimed else "warning",
                message=f"{installed[download.package]} downloads kernels at first use"
                + (f", though this claims {download.feature}" if claimed else "")
                + default,
                packages=(download.package,),
                why="a host with no way out fails or stalls on its first request, unless its cache is warm",
                fix=f"{feature}install {' and '.join(absent)} of the same version{instead}",
            )


def _gpus_with(scan: Scan, sms: tuple[int, ...]) -> list[str]:
    """Returns the GPUs with one of these SMs: the target's GPU if it names one, else all that fit it."""
    target = scan.target
    return [
        name
        for name, gpu in scan.spec.gpus.items()
        if gpu.sm in sms and (name == target.gpu if target.gpu else gpu.fits(target.arch, target.cuda))
    ]
