"""`init --from`: read another tool's file, and write the project."""

import logging
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit
from packaging.pylock import PylockValidationError
from packaging.utils import canonicalize_name
from packaging.version import Version

from builder.adopt.constraints import Evidence, NewConstraints, Versions, detect_cuda
from builder.adopt.locks import read_pylock, read_uv_lock
from builder.adopt.pyproject import read_project
from builder.adopt.requirements import read_requirements
from builder.adopt.stack import ExistingStack
from builder.errors import BadInput, GpubakeError
from builder.files import read_text, write_atomic
from builder.index.indexes import Indexes
from builder.resolve.finder import Finder
from builder.resolve.policy import Policy
from builder.resolve.request import Request
from builder.resolve.solve import cuda_with_solution, find_solution
from builder.spec.document import parse_toml
from builder.spec.fields import ARCHES, Arch
from builder.spec.init import HEADER, OWN_FILE, new_constraints
from builder.spec.load import load_spec, packaged_constraints
from builder.spec.model import FORMAT, Spec
from builder.spec.select import NO_GPU, Choice, select_target
from builder.spec.target import host_arch

log = logging.getLogger(__name__)

PINS_FILE = "pins.toml"
_KINDS = "a requirements.txt, pyproject.toml, uv.lock or pylock.toml"


def adopt(source: Path, root: Path, extras: Iterable[str], groups: Iterable[str]) -> tuple[list[str], bool]:
    """Writes a project with the stack of `source`. Returns lines to show, and whether it can be locked."""
    chosen = [list(map(canonicalize_name, each)) for each in (extras, groups)]
    stack = ExistingStack(root, load_spec(packaged_constraints()), chosen[0], chosen[1])
    _read(stack, source)
    if not (stack.requires or any(each.package for each in stack.unsettled if not each.optional)):
        message = f"{source} names no package to install"
        raise BadInput(message, details=stack.left_out[:10], ways_out=[f"give {_KINDS}"])
    with new_constraints(root) as draft:
        new, trials = NewConstraints(stack, source.name), {}
        settled = all(each.optional for each in stack.unsettled)
        if settled and not (new.is_sure or stack.is_lock):
            by_marker = any("platform_machine" in str(each.marker) for each in stack.requirements)
            arches = ARCHES if by_marker or any("arch" in i.when for i in stack.indexes) else [host_arch()]
            # Paths in the constraints start at the folder above them.
            with tempfile.TemporaryDirectory(dir=root, prefix=".gpubake-") as folder:
                spec = _write(new, Path(folder), source)
                trials = {arch: _trial(spec, arch) for arch in arches}
        _write(new := NewConstraints(stack, source.name, trials), draft, source)
    sections = {"Chosen:": new.choices, "Not carried over:": list(dict.fromkeys(stack.left_out))}
    return ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines], settled


def _write(new: NewConstraints, folder: Path, source: Path) -> Spec:
    write_atomic(folder / OWN_FILE, HEADER + tomlkit.dumps(_laid_out(new.tables)))
    if new.rules:
        pins = {"format": FORMAT, "rules": new.rules}
        write_atomic(folder / PINS_FILE, HEADER + tomlkit.dumps(_laid_out(pins)))
    try:
        return load_spec(folder)
    except BadInput as error:
        details = [error.message, *error.details]
        raise BadInput(f"{source} does not make a valid project", details=details) from None


def _trial(spec: Spec, arch: Arch) -> tuple[Versions, Evidence | None]:
    """Solves as an installer that ignores CUDA would, to see which CUDA and release the file means."""
    free = replace(
        spec,
        rules=tuple(rule for rule in spec.rules if not rule.when.cuda),
        indexes={name: index for name, index in spec.indexes.items() if not index.fallback},
        cuda={name: each.model_copy(update={"toolkit": ()}) for name, each in spec.cuda.items()},
    )
    target = select_target(spec, Choice(arch=arch, gpu=NO_GPU))
    try:
        finder = Finder(Policy(free, target), Indexes(free, target), Request(any_cuda=True))
        solution = find_solution(finder, explain=False).packages
    except GpubakeError as error:
        log.warning("Only the file itself tells CUDA on %s, since a trial failed: %s", arch, error.message)
        return {}, None
    versions = {name: each.dist.version for name, each in solution.items()}
    facts = ((str(each.dist), finder.facts(each.dist)) for each in solution.values())
    majors = {dist: each.majors for dist, each in facts if each and each.majors}
    cuda = detect_cuda(spec, versions, []) or next(((str(max(m)), dist) for dist, m in majors.items()), None)
    if cuda and any(int(cuda[0].partition(".")[0]) not in each for each in majors.values()):
        order = sorted(spec.cuda, key=lambda each: (each != cuda[0], Version(each)))
        fitting = cuda_with_solution(spec, finder, Request(), order)
        if fitting and fitting != cuda[0]:
            return {}, (fitting, "the wheels that there are")
    return versions, cuda


def _read(stack: ExistingStack, path: Path) -> None:
    name = path.name.lower()
    if (preferred := path.parent / ".python-version").is_file():
        stack.python = ".".join(read_text(preferred, errors="replace").strip().split(".")[:2])
    if not name.endswith((".toml", ".lock")) or name.startswith("requirements"):
        return read_requirements(stack, path)
    data = parse_toml(read_text(path), str(path), FORMAT)
    if "lock-version" in data:
        reader = read_pylock
    elif "version" in data and "package" in data:
        reader = read_uv_lock
    elif data.keys() & {"project", "tool", "dependency-groups"}:
        reader = read_project
    else:
        raise BadInput(f"{path} is not {_KINDS}", ways_out=["export it as one, with the tool that wrote it"])
    stack.is_lock = reader is not read_project
    try:
        return reader(stack, data, path.resolve())
    except KeyError as error:
        raise BadInput(f"{path} is not valid: {error} is missing") from None
    except (PylockValidationError, ValueError, TypeError, AttributeError) as error:
        raise BadInput(f"{path} is not valid: {error}") from None


def _laid_out(value: Any) -> Any:
    """Returns the value with each long list of texts set to one item a line."""
    if isinstance(value, dict):
        return {key: _laid_out(each) for key, each in value.items()}
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        array = tomlkit.array()
        array.extend(value)
        return array.multiline(len(str(value)) > 80)
    return [_laid_out(each) for each in value] if isinstance(value, list) else value
