"""`gpubake bump`: moving files to a new image, if their recipes survive the move."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from builder.bump.diff import compare_sides
from builder.bump.report import Report
from builder.bump.sides import Side, Wheels, image_side
from builder.deploy.pins.image_files import read_files
from builder.deploy.pins.pin import UNCHANGED, Pinner, PinReport
from builder.deploy.reader.formats import read_recipe
from builder.deploy.recipes.recipe import Recipe, finding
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
    pinner: Pinner,
    *,
    keys: Sequence[str] = (),
    arch: Arch | None = None,
    force: bool = False,
    write: bool = True,
) -> Report:
    """Tries each recipe against the digest that will be written. All files are changed, or none."""
    keys, paths = (*spec.publish.image_keys, *keys), list({path.resolve(): path for path in paths}.values())
    pins = pinner.plan(read_files([path for path in paths if path.suffix != ".py"], keys))
    recipes = [read_recipe(path, spec.support.recipe, keys) for path in paths]
    moved = [each for each in pins.pins if each.old]
    images = list(filter(None, [pinner.to, *(each.old for each in moved)]))
    report = Report([], [each for each in pins.findings if _concerns(each, images)], moved)
    wheels = Wheels(spec)

    @cache
    def side(reference: Reference, preferred: str) -> Side:
        return image_side(ImageOrFolder(str(reference), RegistryImage(reference, arch, preferred)), wheels)

    for (old, new), tried in _by_move(recipes, report).items():
        after, before = side(new, host_arch()), None
        try:
            before = side(old, (after.subject.arch if after.subject else None) or host_arch())
            if old.tag and old.digest:
                pinner.digest(old.tagged(old.tag))
        except (NotFound, Denied) as error:
            outcome = "it was read by its digest" if before else "the new one is judged alone"
            name = old.tagged(old.tag) if before and old.tag else old
            message = f"the old image {name} has been deleted, or cannot be read, so {outcome}"
            unknown = "" if before else "; changed defaults and renamed variables cannot be told without it"
            why = error.message + unknown
            report.findings.append(Finding(check="pin", severity="warning", message=message, why=why))
        report.comparisons.append(compare_sides(spec, before, after, tried))
    if any(recipe.servers for recipe in recipes):
        _excuse_bare_pins(report)
    if write and (force or not has_errors(report.all_findings)):
        _write(pins, report)
    return report


def _write(pins: PinReport, report: Report) -> None:
    by_name = {str(file.path): file for file in pins.files}
    for edit in report.edits:
        file = by_name[edit.place.file]
        if any(file.text[span.start : span.end] != old for span, old, _ in edit.parts):
            way_out = "save the file as UTF-8, and run it again"
            raise Refused(f"{edit.place}: cannot edit {edit.before}", details=[UNCHANGED], ways_out=[way_out])
        pins.edits[file.path] |= {span: new for span, _, new in edit.parts}
    if saved := pins.write():
        raise Refused(f"{saved} was saved meanwhile", details=[UNCHANGED], ways_out=["run it again"])
    report.written = True


def _concerns(found: Finding, images: list[Reference]) -> bool:
    """Returns whether a finding of `pin` is neither about another image nor about a file that names none."""
    said = found.message.removeprefix(found.place)
    is_other = found.code == "left-alone" and not any(image.path in said for image in images)
    return found.code != "no-image" and found.severity != "skipped" and not is_other


def _by_move(recipes: list[Recipe], report: Report) -> dict[Move, list[Recipe]]:
    """Returns the servers of each move. A server in no known image follows its file, or else all files."""
    made = [(pin.place.file, (pin.old, pin.reference)) for pin in report.pins if pin.old]
    moves: dict[Move, list[Recipe]] = {move: [] for _, move in made}
    for recipe in recipes:
        own = dict.fromkeys(move for file, move in made if file == recipe.source)
        # A bare word is a cluster's alias, which may stand for any image.
        named = {name: ref for name, ref in recipe.images.items() if ref.tag or ref.digest or "/" in name}
        staying = {name for name, image in named.items() if not any(_is(image, old) for old, _ in moves)}
        recipe.has_other_servers = bool(staying)
        for server in (each for each in recipe.servers if each.image in staying):
            message = f"this server was not judged: it stays in {server.image}"
            report.findings.append(finding("skipped", message).at(server.place))
        for move in own or moves:
            part = recipe.without({name for name, image in named.items() if not _is(image, move[0])})
            moves[move] += [part] if part.servers or not recipe.servers else []
    return moves


def _is(image: Reference, other: Reference) -> bool:
    return image.full_name == other.full_name and image.version == other.version


def _excuse_bare_pins(report: Report) -> None:
    """Beside files with a server, one that names the image and sets nothing is skipped, and is no error."""
    pinned = {pin.place.file for pin in report.pins}
    for verdict in report.verdicts:
        if verdict.recipe.source in pinned and not verdict.recipe.loose_flags:
            verdict.findings = [
                replace(each, severity="skipped") if each.code == "no-server" else each
                for each in verdict.findings
            ]
