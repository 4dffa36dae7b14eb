"""A project's constraints as files that stand alone."""

from typing import Any

from builder.files import read_text
from builder.spec.folder import stacks_in, toml_files
from builder.spec.model import FORMAT, Spec


def standalone_files(spec: Spec) -> dict[str, str]:
    """Returns each file's text by its path under constraints/. What is inherited is written out."""
    import tomlkit  # Slow to import.

    if not spec.parents and not stacks_in(spec.folder):
        paths = [*toml_files(spec.folder), *toml_files(spec.folder / "releases")]
        return {path.relative_to(spec.folder).as_posix(): read_text(path) for path in paths}
    inheriting = ("extends", "default-stack")
    tables = {key: each for key, each in spec.settings.data.items() if key not in inheriting}
    files = {f"releases/{version}.toml": release for version, release in tables.pop("releases").items()}
    files["constraints.toml"] = tables
    for each in files.values():
        each["rules"] = [rule for rule in each.get("rules", ()) if _can_apply(spec, rule)]
    return {name: tomlkit.dumps({"format": FORMAT} | each) for name, each in files.items()}


def _can_apply(spec: Spec, written: dict[str, Any]) -> bool:
    """Returns False for an inherited rule about a feature or GPU that the project has removed."""
    (when,) = (rule.when for rule in spec.rules if rule.id == written["id"])
    return when.feature in (None, *spec.features) and set(when.gpu) <= spec.gpus.keys()
