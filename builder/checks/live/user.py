"""`user`: the stack works for a UID with no passwd entry, on a read-only root."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from builder.checks.live import caches, imports, jit
from builder.checks.live.session import Result, Session
from builder.findings import Finding

UID = "54321:54321"
_WHO = "as an unknown UID on a read-only root"
_WHY = "Kubernetes, OpenShift and Slurm often run containers that way"


def judge(session: Session, usual: Mapping[str, Result], stranger: Mapping[str, Result]) -> Iterator[Finding]:
    """Only what works for the image's own user counts: the other checks report the rest."""
    whole = stranger["whole"]
    failures: list[imports.Failure] = []
    for module, package in session.together.items():
        if any(module.startswith(f"{each.what.removeprefix('import ')}.") for each in failures):
            continue  # Its package is half imported in this process, so its own error would mislead.
        failure = imports.failed_import(session, whole, module, package)
        if failure and not imports.failed_import(session, usual["whole"], module, package):
            failures.append(failure)
        if f"import {module}" not in whole.seen:
            break
    for name, seen in whole.seen.get("caches", {}).items():
        if "error" in seen and "error" not in usual["whole"].seen.get("caches", {}).get(name, seen):
            owner, fix = whole.owners.get(seen["file"]), f"point that cache under {session.mount}"
            what, cause = f"finding the {name} cache", seen["error"][:400]
            failures += [
                imports.Failure(what=what, package=owner or name, cause=cause, fix=fix, file=seen["file"])
            ]
    found = list(imports.findings(session, failures))
    stuck = list(caches.unwritable(session, whole, "user", _WHO)) if "mount" in whole.seen else []
    for name in stranger.keys() - {"whole"}:
        if not stuck and not any(jit.judge(session, name, usual[f"compile {name}"])):
            found += jit.judge(session, name, stranger[name])
    yield from stuck
    for finding in found:
        nameless = "getpwuid" in finding.message or "No username" in finding.message
        yield replace(
            finding,
            check="user",
            # Only an image of gpubake's promises that any UID works.
            severity="warning" if finding.severity == "error" and not session.venv else finding.severity,
            message=f"{_WHO}, {finding.message}",
            why=_WHY,
            fix="set USER and HOME in the image's environment" if nameless else finding.fix,
        )
