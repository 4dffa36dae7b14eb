"""`recipe`, with or without a recipe: the programs that every launch script takes for granted are there."""

from collections.abc import Iterator

from builder.checks.static.scan import Scan
from builder.findings import Finding
from builder.inventory.subject import ImageOrFolder
from builder.spec.embedded import LABEL_LOCK


def check_programs(scan: Scan) -> Iterator[Finding]:
    subject, programs = scan.subject, scan.spec.checks.programs
    yield from _entrypoint(subject)
    if not programs or not subject.whole_system:
        reason = "the folder is not a root file system" if programs else "[checks.programs] names none"
        yield Finding(
            check="recipe",
            severity="skipped",
            message=f"system programs were not looked for: {reason}",
            expected=not programs,
        )
    elif missing := {name: package for name, package in programs.items() if not subject.which(name)}:
        yield Finding(
            check="recipe",
            # Only an image of gpubake's promises them.
            severity="error" if LABEL_LOCK in subject.labels else "warning",
            message=f"{', '.join(missing)} cannot be found",
            why="launch scripts and health checks wait for the server and watch it with these",
            fix=f"add {', '.join(dict.fromkeys(missing.values()))} to `packages` under [image]",
        )


def _entrypoint(subject: ImageOrFolder) -> Iterator[Finding]:
    """Looks for the entrypoint's program, which no live check runs."""
    program = next(iter(subject.image.entrypoint), "") if subject.image else ""
    folder, _, name = program.rpartition("/")
    found = subject.which(name, folder) if folder else subject.which(name)
    if (
        program
        and not program.startswith(".")
        and not (found and subject.tree.exists(program if folder else found))
    ):
        yield Finding(
            check="recipe",
            severity="warning",
            message=f"the entrypoint's program {program} is missing or not executable",
            why="`docker run` cannot start the image without --entrypoint",
            fix='correct `entrypoint` under [image], or give its `copy` step mode = "755"',
        )
