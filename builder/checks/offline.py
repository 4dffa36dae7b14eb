"""`offline`: no kernel has to be downloaded at first use."""

from collections.abc import Iterator

from builder.checks.case import Case
from builder.findings import Finding


def check_offline(case: Case) -> Iterator[Finding]:
    installed = case.subject.distributions
    for download in case.spec.checks.downloads:
        absent = [name for name in download.unless if name not in installed]
        if download.package in installed and absent:
            claimed = download.feature in case.aim.target.features
            feature = f"build with --with {download.feature}, or " if download.feature and not claimed else ""
            yield Finding(
                check="offline",
                severity="error" if claimed else "warning",
                message=f"{installed[download.package]} downloads kernels at first use"
                + (f", though this claims {download.feature}" if claimed else ""),
                packages=(download.package,),
                why="a host with no way out fails or stalls on its first request, unless its cache is warm",
                fix=f"{feature}install {' and '.join(absent)} of the same version",
            )
