"""`gpubake bump`: moving files to a new image, if their recipes survive the move."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from builder.bump.diff import NO_SERVER, compare_sides
from builder.bump.report import Report
from builder.bump.sides import Side, Wheels, image_side
from builder.deploy.pins.image_files import read_files
from builder.deploy.pins.pin import Lookup, PinReport, plan, write_edits
from builder.deploy.reader.formats import read_recipe
from builder.deploy.recipes.recipe import Recipe, parse_references
from builder.errors import Refused
from builder.findings import Finding, has_errors
from builder.images.image import RegistryImage
from builder.inventory.subject import ImageOrFolder
from builder.registry.client import Denied, NotFound
from builder.registry.reference import Reference
from builder.spec.fields import Arch
from builder.spec.model import Spec
from builder.spec.target import host_arch

Move = tuple[Reference, Reference]


def bump(
    spec: Spec,
    paths: Sequence[Path],
    to: Reference,
    *,
    replacing: Reference | None = None,
    keys: Sequence[str] = (),
    arch: Arch | None = None,
    enroot_version: int | None = None,
    force: bool = False,
    write: bool = True,
) -> Report:
    """Tries each recipe against the digest that will be written. All files are changed, or none."""
    keys, paths = (*spec.publish.image_keys, *keys), list({path.resolve(): path for path in paths}.values())
    files, lookup = read_files([path for path in paths if path.suffix != ".py"], keys), Lookup()
    pins, edits = plan(files, lookup, to=to, replacing=replacing, enroot_version=enroot_version)
    recipes = [read_recipe(path, spec.support.recipe, keys) for path in paths]
    moved = [each for each in pins.pins if each.old]
    report = Report(
        [], pins=moved, findings=list(_about(pins, [to, *(each.old for each in moved if each.old)]))
    )
    wheels = Wheels(spec)

    @cache
    def side(reference: Reference, preferred: str) -> Side:
        return image_side(ImageOrFolder(str(reference), RegistryImage(reference, arch, preferred)), wheels)

    for (old, new), tried in _by_move(recipes, pins, report).items():
        after, before = side(new, host_arch()), None
        try:
            before = side(old, (after.subject.arch if after.subject else None) or host_arch())
            if old.tag and old.digest:
                lookup.digest(old.tagged(old.tag))
        except (NotFound, Denied) as error:
            outcome = "it was read by its digest" if before else "the new one is judged alone"
            name = old.tagged(old.tag) if before and old.tag else old
            message = f"the old image {name} has been deleted, or cannot be read, so {outcome}"
            unknown = "" if before else "; changed defaults and renamed variables cannot be told without it"
            report.findings.append(
                Finding(check="pin", severity="warning", message=message, why=error.message + unknown)
            )
        report.comparisons.append(compare_sides(spec, before, after, tried))
    if any(recipe.servers for recipe in recipes):
        _excuse_bare_pins(report)
    if write and (force or not has_errors(report.all_findings)):
        by_name = {str(file.path): file for file in files}
        for edit in report.edits:
            file = by_name[edit.place.file]
            if any(file.text[span.start : span.end] != old for span, old, _ in edit.parts):
                raise Refused(
                    f"{edit.place}: cannot edit {edit.before}",
                    details=["no file was changed"],
                    ways_out=["save the file as UTF-8, and run it again"],
                )
            edits[file.path] |= {span: new for span, _, new in edit.parts}
        if saved := write_edits(files, edits):
            raise Refused(
                f"{saved} was saved meanwhile", details=["no file was changed"], ways_out=["run it again"]
            )
        report.written = True
    return report


def _about(pins: PinReport, images: list[Reference]) -> Iterator[Finding]:
    """Yields what `pin` has to say, but for its remarks on other images and on files that name none."""
    for each in pins.findings:
        is_remark = " is left alone: " in each.message or each.message.endswith("names no image")
        if not is_remark or (each.severity != "skipped" and any(i.path in each.message for i in images)):
            yield each


def _by_move(recipes: list[Recipe], pins: PinReport, report: Report) -> dict[Move, list[Recipe]]:
    """Returns the servers of each move. A server in no known image follows its file, or else all files."""
    moves: dict[Move, list[Recipe]] = {(pin.old, pin.reference): [] for pin in pins.pins if pin.old}
    for recipe in recipes:
        own = {
            (pin.old, pin.reference): None for pin in pins.pins if pin.old and str(pin.file) == recipe.source
        }
        named = parse_references(server.image for server in recipe.servers)
        # A bare word is a cluster's alias, which may stand for any image.
        named = {name: image for name, image in named.items() if image.tag or image.digest or "/" in name}
        staying = {name for name, image in named.items() if not any(_is(image, old) for old, _ in moves)}
        recipe.has_other_servers = bool(staying)
        for server in (each for each in recipe.servers if each.image in staying):
            message = f"{server.place}: this server was not judged: it stays in {server.image}"
            report.findings.append(Finding(check="recipe", severity="skipped", message=message))
        for move in own or moves:
            part = recipe.without({name for name, image in named.items() if not _is(image, move[0])})
            moves[move] += [part] if part.servers or not recipe.servers else []
    return moves


def _is(image: Reference, other: Reference) -> bool:
    return image.full_name == other.full_name and image.version == other.version


def _excuse_bare_pins(report: Report) -> None:
    """Beside files with a server, one that names the image and sets nothing is skipped, and is no error."""
    pinned = {str(pin.file) for pin in report.pins}
    for verdict in (each for comparison in report.comparisons for each in comparison.verdicts):
        recipe = verdict.recipe
        if recipe.source in pinned and not (recipe.servers or recipe.loose_flags):
            verdict.findings = [
                replace(each, severity="skipped") if each.message.endswith(NO_SERVER) else each
                for each in verdict.findings
            ]
