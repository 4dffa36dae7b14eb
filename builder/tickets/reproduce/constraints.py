"""Writing the constraints of a project that reproduces an environment."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import tomlkit

from builder.files import read_text
from builder.index.settings import index_variable
from builder.inventory.builds import driver_floor
from builder.inventory.model import Inventory
from builder.spec.fields import name_of
from builder.spec.flatten import standalone_files
from builder.spec.model import FORMAT, Spec
from builder.spec.platform import Base
from builder.spec.project import Project
from builder.spec.rules import ACTIONS
from builder.spec.select import NO_GPU, Choice
from builder.spec.target import Target
from builder.tickets.paste.model import UNLISTED
from builder.tickets.reproduce.folder import WHEELS, replace_project
from builder.tickets.reproduce.wheels import ChosenWheel

log = logging.getLogger(__name__)

FOUND = "found"
"""The name of the generated file, and of the base and the index that it declares."""

_HEADER = """\
# Written by `gpubake reproduce`: an environment as it was found, faults included.
# The rules in the other files judge it, and change nothing in it.
"""


@dataclass(frozen=True, kw_only=True)
class StackToReproduce:
    """Everything that the written project has to say about the environment."""

    target: Target
    base: Base
    wheels: Mapping[str, ChosenWheel]
    left_out: Collection[str]
    """Packages that could not be had, or are known to be absent. Nothing may bring them in."""
    complete: bool
    """Whether `wheels` is everything that is installed, so that the resolver may add nothing."""
    as_of: datetime | None
    with_private_runtime: Collection[str]
    """The packages that have a private runtime. No other gets one, since that would be a repair."""
    library_paths: tuple[str, ...]

    @property
    def choice(self) -> Choice:
        return Choice(
            arch=self.target.arch, gpu=self.target.gpu or NO_GPU, without_rules=self.target.without_rules
        )


def library_paths(inventory: Inventory, target: Target, spec: Spec) -> tuple[str, ...]:
    """Returns the image's library paths: the project's, the environment's, and the CUDA runtime's."""
    on_path = re.findall(
        r"-packages/(\w[\w.+-]*(?:/\w[\w.+-]*)*)/?(?::|$)", inventory.env.get("LD_LIBRARY_PATH", "")
    )
    # The image puts its toolkit's folder there by itself.
    toolkit = spec.cuda[target.cuda].toolkit_root if target.cuda in spec.cuda else None
    folders = [folder for folder in on_path if folder != f"{toolkit}/lib64"]
    runtime = None if inventory.lock else spec.support.runtime_folders.get(target.cuda_major)
    return tuple(dict.fromkeys(filter(None, [*spec.image.library_paths, *folders, runtime])))


def write_project(folder: Path, spec: Spec, stack: StackToReproduce) -> Project:
    """Writes `spec`'s constraints to `folder` with the stack replaced, and returns the new project."""
    local = {name: wheel.path for name, wheel in stack.wheels.items() if wheel.path}
    texts = {f"{FOUND}.toml": _HEADER + tomlkit.dumps(_found_tables(spec, stack, sorted(local)))}
    files = standalone_files(spec)
    for name in (name for name in files if "/" not in name):
        document = _without_repairs(tomlkit.parse(files[name]), stack)
        document.pop("stack", None)
        _make_indexes_portable(document, spec)
        if "image" in document and stack.library_paths != spec.image.library_paths:
            document["image"]["library-paths"] = list(stack.library_paths)
        for key in ("steps", "user", "entrypoint", "cmd") if "image" in document else ():
            document["image"].pop(key, None)  # They belong to this project's image, not to the one found.
        texts[name] = tomlkit.dumps(document)
    release = f"releases/{stack.target.release}.toml"
    texts[release] = _release_file(files.get(release, ""), stack)
    texts |= {path.name: read_text(path) for path in spec.folder.glob("schema.json")}
    wheels = {f"{WHEELS}/{path.name}": path for path in local.values()}
    replace_project(folder, {f"constraints/{name}": text for name, text in texts.items()}, wheels)
    return written_project(folder, spec)


def written_project(folder: Path, original: Spec) -> Project:
    """Returns the reproduction in `folder`, with the index credentials that were kept out of its files."""
    project = Project(folder)
    for name in project.spec.indexes.keys() & original.indexes.keys():
        project.spec.indexes[name].borrow_credentials(original.indexes[name])
    return project


def _found_tables(spec: Spec, stack: StackToReproduce, local: list[str]) -> dict[str, Any]:
    """Returns the tables of found.toml. `local` names the packages that come from the wheels folder."""
    target, wheels = stack.target, sorted(stack.wheels.items())
    as_found: dict[str, Any] = {"complete": stack.complete}
    as_found |= {"as-of": stack.as_of} if stack.as_of and not stack.complete else {}
    as_found["hashes"] = {name: wheel.sha256 for name, wheel in wheels if wheel.sha256}
    unlisted = set() if stack.complete else UNLISTED - stack.wheels.keys() - {*stack.left_out}
    roots = [f"{name}=={wheel.version}" for name, wheel in wheels]
    roots += [text for text in spec.stack.requires if name_of(text.replace("{release}", "0")) in unlisted]
    requires = tomlkit.item(roots).multiline(True)
    header = {"name": spec.stack.name, "release": target.release, "cuda": target.cuda, "base": FOUND}
    tables: dict[str, Any] = {
        "format": FORMAT,
        "stack": header | {"requires": requires, "as-found": as_found},
        "bases": {FOUND: stack.base.model_dump(mode="json", by_alias=True, exclude_defaults=True)},
    }
    if target.cuda not in spec.cuda:
        tables["cuda"] = {target.cuda: {"driver": driver_floor(target.cuda, spec) or 0}}
    if local:
        tables["indexes"] = {FOUND: {"url": WHEELS, "packages": local}}
    if stack.left_out and not stack.complete:
        drop = tomlkit.array().multiline(True)
        for name in sorted(stack.left_out):
            drop.append(tomlkit.inline_table().add("dependency", name))
        reason = "what the environment has under these names cannot be had, or is not installed"
        tables["rules"] = [{"id": "left-out", "reason": reason, "optional": True, "drop": drop}]
    return tables


def _release_file(text: str, stack: StackToReproduce) -> str:
    target = stack.target
    document = _without_repairs(tomlkit.parse(text), stack)
    entry = tomlkit.inline_table()
    entry.update({"cuda": target.cuda, "arch": target.arch} | ({"gpu": target.gpu} if target.gpu else {}))
    document.update(format=FORMAT, cuda=[target.cuda], matrix=tomlkit.array(f"[{entry.as_string()}]"))
    return tomlkit.dumps(document)


def _without_repairs(document: tomlkit.TOMLDocument, stack: StackToReproduce) -> tomlkit.TOMLDocument:
    """Removes the rules' private runtimes that the environment does not have."""
    rules: Any = document.get("rules", [])
    for number, rule in reversed(list(enumerate(rules))):
        runtime = rule.get("private-runtime", {})
        if "donor" in runtime and runtime["package"] not in stack.with_private_runtime:
            del rule["private-runtime"]
            if not any(action in rule for action in ACTIONS):
                del rules[number]
    return document


def _make_indexes_portable(document: tomlkit.TOMLDocument, spec: Spec) -> None:
    """Makes folders absolute and removes credentials, since the new project lies elsewhere and is shared."""
    indexes: Any = document.get("indexes", {})
    for name, index in indexes.items():
        address = spec.indexes[name].address
        if address is None:
            index["url"] = str(Path(spec.index_url(name)).resolve())
        elif address.has_credentials:
            index["url"] = str(address)
            advice = f"set {index_variable(name)} or ~/.netrc to build it again"
            log.warning("the reproduction leaves out the credentials of the index %s; %s", name, advice)
