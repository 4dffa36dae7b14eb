"""Merging a constraints folder and its parents into one validated Spec."""

from collections.abc import Collection
from pathlib import Path

from packaging.version import Version

from builder.errors import BadInput
from builder.spec.consistency import check_consistency
from builder.spec.document import validate
from builder.spec.folder import NAMED_TABLES, read_with_parents
from builder.spec.model import Document, ReleaseDocument, Spec, WithReleases
from builder.spec.positions import Place
from builder.spec.settings import Setting, merge, remove

_SECTIONS = ("image", "checks", "smoke", "publish", "support")


def load_spec(folder: Path, stack_name: str | None = None) -> Spec:
    """Returns a folder's constraints. `stack_name` chooses among its stacks/, or must be its one stack."""
    chain = read_with_parents(folder, stack_name)
    *children, (_, settings) = chain
    if unwanted := settings.table.get("remove"):
        raise BadInput(f"{unwanted.place}: [remove] takes away what is inherited, and no file has `extends`")
    for _, own in reversed(children):
        settings = _extended(settings, own)

    tables = {key: each.data for key, each in settings.table.items() if key != "releases"}
    stack = settings.table.get("stack")
    if stack and stack.place.packaged and "name" not in stack.table:
        del tables["stack"]  # It holds only gpubake:cuda's defaults.
    document = validate(Document, tables, settings.locate)
    release_files = settings.table["releases"].table
    releases = {v: validate(ReleaseDocument, each.data, each.locate) for v, each in release_files.items()}
    if document.stack is None:
        raise BadInput(f"no file in {folder} has a [stack] table", ways_out=["start from `gpubake init`"])
    if stack_name not in (None, chain[0][0].stack, document.stack.name):
        raise BadInput(
            f"{settings.locate('stack', 'name')}: this project's only stack is {document.stack.name}, "
            f"and not {stack_name}",
            ways_out=["leave out --stack", f"start another project with `gpubake init --stack {stack_name}`"],
        )

    places: dict[tuple[str, ...], Place] = {(key,): each.place for key, each in settings.table.items()}
    for key in filter(settings.table.__contains__, (*NAMED_TABLES, "releases")):
        places |= {(key, name): each.place for name, each in settings.table[key].table.items()}
    rules = [(rule, settings.locate("rules", number)) for number, rule in enumerate(document.rules)]
    for version, release in releases.items():
        for number, rule in enumerate(release.rules):
            when = rule.when.model_copy(update={"release": version})
            rules.append(
                (rule.model_copy(update={"when": when}), release_files[version].locate("rules", number))
            )
    for rule, place in rules:
        if (first := places.setdefault(("rules", rule.id), place)) is not place:
            raise BadInput(f"{place}: rules.{rule.id} is already declared at {first}")

    spec = Spec(
        folder=folder,
        parents=tuple(path for each, _ in chain[1:] for path in each.paths),
        prefix=chain[0][0].prefix,
        stack=document.stack,
        **{name: getattr(document, name) for name in (*NAMED_TABLES, *_SECTIONS)},
        releases=dict(sorted(releases.items(), key=lambda item: Version(item[0]))),
        rules=tuple(rule for rule, _ in rules),
        places=places,
        settings=settings,
        removals=tuple(own.table["remove"] for _, own in children if "remove" in own.table),
    )
    check_consistency(spec)
    return spec


def _extended(inherited: Setting, own: Setting) -> Setting:
    """Returns a parent's settings, less what the child removes, with the child's own laid over them."""
    replaced = set(_rule_ids(own))
    if unwanted := own.table.get("remove"):
        if not isinstance(unwanted.value, dict):  # It must be a table, and this says so.
            validate(Document, {"remove": unwanted.data}, own.locate)
        rest = dict(unwanted.table)
        if rules := rest.pop("rules", None):  # They are in the release files too.
            known = Setting(dict.fromkeys(_rule_ids(inherited), rules), rules.place)
            kept = {} if rules.value is True else remove(known, rules, "remove.rules").table
            replaced |= known.table.keys() - kept.keys()
        inherited = remove(inherited, Setting(rest, unwanted.place))
    additions = {key: each for key, each in own.table.items() if key != "remove"}
    return merge(_without_rules(inherited, replaced), Setting(additions, own.place), WithReleases)


def _rule_ids(settings: Setting) -> list[str]:
    """Returns the ids of a folder's rules, those of its release files included."""
    files = [settings, *settings.table["releases"].table.values()]
    return [_id_of(rule) for each in files if "rules" in each.table for rule in each.table["rules"].items]


def _without_rules(settings: Setting, ids: Collection[str]) -> Setting:
    table = dict(settings.table)
    if rules := table.get("rules"):
        table["rules"] = Setting([rule for rule in rules.items if _id_of(rule) not in ids], rules.place)
    if releases := table.get("releases"):
        kept = {version: _without_rules(each, ids) for version, each in releases.table.items()}
        table["releases"] = Setting(kept, releases.place)
    return Setting(table, settings.place)


def _id_of(rule: Setting) -> str:
    return str(rule.table["id"].value) if "id" in rule.table else ""
