"""A reproduction's project: its constraints, and the hashes that prove which files `reproduce` wrote."""

import itertools
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit

from builder.checks.report import first_few
from builder.errors import BadInput
from builder.files import read_text, replacing, sha256_of, write_atomic
from builder.index.settings import index_variable
from builder.inventory.builds import driver_floor
from builder.spec.fields import name_of
from builder.spec.init import standalone_files
from builder.spec.model import FORMAT, Spec
from builder.spec.project import Project
from builder.spec.rules import ACTIONS
from builder.tickets.paste.model import UNLISTED
from builder.tickets.reproduce.plan import Plan

log = logging.getLogger(__name__)

FOUND = "found"
"""The name of the generated file, and of the base and the index that it declares."""

_HEADER = """\
# Written by `gpubake reproduce`: an environment as it was found, faults included.
# The rules in the other files judge it, and change nothing in it.
"""
WHEELS = "wheels"

_PACKAGE_FOLDER = re.compile(r"-packages/(\w[\w.+-]*(?:/\w[\w.+-]*)*)/?(?::|$)")
_LIST = ".reproduced.sha256"
_GENERATED = ("constraints/locks/*", "constraints/*.lock", "constraints/*.jsonl", "dockerfiles/**/*")
_PROJECT = ("constraints/**/*", "dockerfiles/**/*", f"{WHEELS}/**/*")


def _library_paths(plan: Plan) -> tuple[str, ...]:
    """Returns the image's library paths: the project's, the environment's, and the CUDA runtime's."""
    spec, target, inventory = plan.spec, plan.target, plan.paste.inventory
    on_path = _PACKAGE_FOLDER.findall(inventory.env.get("LD_LIBRARY_PATH", ""))
    # The image puts its toolkit's folder there by itself.
    toolkit = spec.cuda[target.cuda].toolkit_root if target.cuda in spec.cuda else None
    folders = [folder for folder in on_path if folder != f"{toolkit}/lib64"]
    runtime = None if inventory.lock else spec.support.runtime_folders.get(target.cuda_major)
    return tuple(dict.fromkeys(filter(None, [*spec.image.library_paths, *folders, runtime])))


def write_project(folder: Path, plan: Plan) -> Project:
    """Writes the project's constraints to `folder` with the stack replaced, and returns the new project."""
    spec, files, paths = plan.spec, standalone_files(plan.spec), _library_paths(plan)
    texts = {f"{FOUND}.toml": _HEADER + tomlkit.dumps(_found_tables(plan))}
    for name in (name for name in files if "/" not in name):
        document = _without_repairs(files[name], plan)
        document.pop("stack", None)
        _make_indexes_portable(document, spec)
        image = document.get("image", {})
        if paths != spec.image.library_paths:
            image["library-paths"] = list(paths)
        for key in ("steps", "user", "entrypoint", "cmd"):
            image.pop(key, None)  # They belong to this project's image, not to the one found.
        texts[name] = tomlkit.dumps(document)
    release = f"releases/{plan.target.release}.toml"
    texts[release] = _release_file(files.get(release, ""), plan)
    texts |= {path.name: read_text(path) for path in spec.folder.glob("schema.json")}
    wheels = {f"{WHEELS}/{wheel.path.name}": wheel.path for wheel in plan.wheels.values() if wheel.path}
    _replace_project(folder, {f"constraints/{name}": text for name, text in texts.items()}, wheels)
    return written_project(folder, spec)


def written_project(folder: Path, original: Spec) -> Project:
    """Returns the reproduction in `folder`, with the index credentials that were kept out of its files."""
    project = Project(folder)
    for name in project.spec.indexes.keys() & original.indexes.keys():
        project.spec.indexes[name].borrow_credentials(original.indexes[name])
    return project


def _found_tables(plan: Plan) -> dict[str, Any]:
    spec, target, wheels = plan.spec, plan.target, sorted(plan.wheels.items())
    left_out = set() if plan.complete else plan.left_out | plan.paste.inventory.absent
    as_found: dict[str, Any] = {"complete": plan.complete}
    as_found |= {"as-of": plan.as_of} if plan.as_of and not plan.complete else {}
    as_found["hashes"] = {name: wheel.sha256 for name, wheel in wheels if wheel.sha256}
    unlisted = set() if plan.complete else UNLISTED - plan.wheels.keys() - left_out
    roots = [f"{name}=={wheel.version}" for name, wheel in wheels]
    roots += [text for text in spec.stack.requires if name_of(text.replace("{release}", "0")) in unlisted]
    requires = tomlkit.item(roots).multiline(True)
    header = {"name": spec.stack.name, "release": target.release, "cuda": target.cuda, "base": FOUND}
    tables: dict[str, Any] = {
        "format": FORMAT,
        "stack": header | {"requires": requires, "as-found": as_found},
        "bases": {FOUND: plan.base.model_dump(mode="json", by_alias=True, exclude_defaults=True)},
    }
    if target.cuda not in spec.cuda:
        tables["cuda"] = {target.cuda: {"driver": driver_floor(target.cuda, spec) or 0}}
    if local := [name for name, wheel in wheels if wheel.path]:
        tables["indexes"] = {FOUND: {"url": WHEELS, "packages": local}}
    if left_out:
        drop = tomlkit.array().multiline(True)
        for name in sorted(left_out):
            drop.append(tomlkit.inline_table().add("dependency", name))
        reason = "what the environment has under these names cannot be had, or is not installed"
        tables["rules"] = [{"id": "left-out", "reason": reason, "optional": True, "drop": drop}]
    return tables


def _release_file(text: str, plan: Plan) -> str:
    target, document = plan.target, _without_repairs(text, plan)
    entry = tomlkit.inline_table()
    entry.update({"cuda": target.cuda, "arch": target.arch} | ({"gpu": target.gpu} if target.gpu else {}))
    document.update(format=FORMAT, cuda=[target.cuda], matrix=tomlkit.array(f"[{entry.as_string()}]"))
    return tomlkit.dumps(document)


def _without_repairs(text: str, plan: Plan) -> tomlkit.TOMLDocument:
    """Parses a file, without the private runtimes that the environment lacks: those would repair it."""
    document = tomlkit.parse(text)
    rules: Any = document.get("rules", [])
    for number, rule in reversed(list(enumerate(rules))):
        runtime = rule.get("private-runtime", {})
        if "donor" in runtime and runtime["package"] not in plan.paste.with_private_runtime:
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


def choose_folder(output: Path | None, default: Path) -> Path:
    """Returns `output`, or else the first of NAME, NAME-2 and so on that holds none of the user's work."""
    if output:
        _require_replaceable(output)
        return output
    numbered = (default.with_name(f"{default.name}-{number}") for number in itertools.count(2))
    folder = next(each for each in itertools.chain([default], numbered) if not _obstacle(each))
    if folder != default:
        log.warning("%s, so this run writes %s", _obstacle(default), folder.name)
    return folder


def _replace_project(folder: Path, texts: Mapping[str, str], wheels: Mapping[str, Path]) -> None:
    """Replaces an earlier reproduction's files. Both mappings are keyed by the path in `folder`."""
    _require_replaceable(folder)
    earlier = _listed(folder)
    for name, path in _files(folder, _PROJECT).items():
        # A wheel of the earlier run may be this run's input.
        if name in earlier and name not in wheels:
            path.unlink()
    try:
        for name, text in texts.items():
            write_atomic(folder / name, text)
        for name, source in wheels.items():
            with replacing(folder / name) as draft:
                shutil.copyfile(source, draft)
    finally:
        written = (name for name in (*texts, *wheels) if (folder / name).is_file())
        _write_list(folder, {name: sha256_of(folder / name) for name in written})


@contextmanager
def recording(folder: Path) -> Iterator[None]:
    """Adds the locks and Dockerfiles that the block creates to the list, even if the block fails."""
    before = _files(folder, _GENERATED)
    try:
        yield
    finally:
        made = _files(folder, _GENERATED).keys() - before.keys()
        _write_list(folder, _listed(folder) | {name: sha256_of(folder / name) for name in made})


def _require_replaceable(folder: Path) -> None:
    if obstacle := _obstacle(folder):
        ways_out = ["name a new folder with --output"]
        if (folder / _LIST).exists():
            ways_out.append(f"build it as it is with `gpubake -C {folder} image`")
        raise BadInput(obstacle, details=["nothing was overwritten"], ways_out=ways_out)


def _obstacle(folder: Path) -> str | None:
    """Returns why a new reproduction cannot go into the folder. Files beside the project's do not matter."""
    if not folder.exists():
        return None
    if not (folder / _LIST).is_file():
        return f"{folder} holds other files" if not folder.is_dir() or any(folder.iterdir()) else None
    listed = _listed(folder)
    theirs = [
        name
        for name, path in _files(folder, _PROJECT).items()
        # Editors and file managers leave hidden files, which no command reads.
        if (name in listed or not path.name.startswith("."))
        and (path.is_symlink() or listed.get(name) != sha256_of(path))
    ]
    return f"{folder} holds files that were changed or added: {first_few(theirs)}" if theirs else None


def _files(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    found = sorted(path for pattern in patterns for path in folder.glob(pattern))
    files = (path for path in found if path.is_symlink() or path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in files}


def _listed(folder: Path) -> dict[str, str]:
    lines = read_text(folder / _LIST).splitlines() if (folder / _LIST).is_file() else []
    return {name: digest for digest, _, name in (line.partition("  ") for line in lines)}


def _write_list(folder: Path, hashes: Mapping[str, str]) -> None:
    write_atomic(folder / _LIST, "".join(f"{digest}  {name}\n" for name, digest in sorted(hashes.items())))
