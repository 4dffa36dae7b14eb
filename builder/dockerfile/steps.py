"""The stage with a project's own steps. Each is one layer, on top of the installed stack."""

import hashlib
import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from typing import Any

from builder.dockerfile.context import STACK, STEPS, Context
from builder.dockerfile.layout import KEYED_NOTE, Layout
from builder.dockerfile.model import Arg, Bind, Copy, Env, Instruction, Run, Secret, Stage, Workdir
from builder.dockerfile.patches import Patch, patches_for
from builder.dockerfile.project_files import ProjectFile, project_path, read_tree
from builder.dockerfile.shell import Command, Comment
from builder.spec import embedded
from builder.spec.image import CopyStep, Step

# Under /dev, a mount point leaves no trace in the layer.
_TOOL = "/dev/gpubake/step.py"
_INPUT = "/dev/gpubake/input"
_FILES = "/dev/gpubake/files"


def project_stages(context: Context) -> list[Stage]:
    """Returns a stage for each project whose files the steps read. gpubake puts them in the context."""
    note = "The files that the steps read. --build-context {}=FOLDER takes this stage's place."
    return [Stage(n, "scratch", (Copy(f"{n}/", "/"),), note=note.format(n)) for n in sorted(context.projects)]


@dataclass
class OwnSteps:
    """Makes the stage for one lock, and adds the files that it mounts to the context."""

    layout: Layout
    context: Context
    _edits: list[tuple[str | None, str]] = field(default_factory=list)
    """A checksum of each change to the venv, with its package if that is known."""

    def stage(self) -> Stage:
        layout = self.layout
        patches = patches_for(layout.spec, layout.lock)
        instructions: list[Instruction] = [Arg("GPUBAKE_PREPARE_CACHES", "0")]
        instructions += [Workdir(layout.image.workdir)] if layout.image.workdir else []
        for number, step in layout.image.steps_for(layout.lock.target).items():
            instructions += self._step(number, step, patches)
        if keyed := self._keyed_caches():
            instructions += [Comment(KEYED_NOTE), Env(keyed)]
        note = "From [[image.steps]]. step.py zeroes the time stamps of what each one changes."
        return Stage(STEPS, STACK, tuple(instructions), note=note)

    def _step(self, number: int, step: Step, patches: Mapping[int, Patch]) -> Iterator[Instruction]:
        tool = Bind(self.context.tool("step_tool.py", "step.py").source, _TOOL)
        python = (f"{self.layout.venv}/bin/python3", "-IBS", _TOOL)
        if step.copy_:
            yield Comment(f"{number + 1}. {step.name or f'Copy {step.copy_.from_}'}")
            mounts, arguments = self._copy(number, step.copy_)
            yield Run((Command(*python, "copy", _INPUT, _FILES, *arguments),), (tool, *mounts))
        elif step.run:
            yield Comment(f"{number + 1}. {step.name or 'Run a script'}")
            secrets = (Secret(name, required=True) for name in step.secrets)
            yield Run((Command(*python, "run", *step.secrets),), (tool, *secrets), stdin=step.run)
        else:
            patch, applied = patches[number], patches[number].identity
            yield Comment(f"{number + 1}. {step.name or f'Patch {applied.package} with {applied.file}'}")
            mounts = self._mounts(number, patch.file.path, {"": patch.file}, patch.plan)
            self._edits.append((applied.package, applied.sha256))
            arguments = [self.layout.site_packages, embedded.IMAGE_PATH]
            yield Run((Command(*python, "patch", _INPUT, _FILES, *arguments),), (tool, *mounts))

    def _copy(self, number: int, step: CopyStep) -> tuple[list[Bind], list[str]]:
        """Returns the mounts and the arguments. Only the files that the plan lists are copied."""
        place = self.layout.spec.place("image", "steps", number)
        top = project_path(step.from_, place)
        files = read_tree(top, place)
        self.context.originals[f"{STEPS}/{number + 1}"] = top
        listed = [name + "/" * file.is_folder for name, file in files.items() if name]
        if f"{posixpath.normpath(step.to)}/".startswith(f"{self.layout.venv}/"):
            self._edits += [(None, f"{step.to} {name} {file.fingerprint}") for name, file in files.items()]
        name = None if top.is_dir() else posixpath.basename(step.from_)
        options = {"name": name, "mode": step.mode, "owner": step.owner}
        arguments = [step.to, *(f"--{key}={value}" for key, value in options.items() if value)]
        return self._mounts(number, top, files, {"files": listed}), arguments

    def _mounts(
        self, number: int, top: Path, files: Mapping[str, ProjectFile], plan: dict[str, Any]
    ) -> list[Bind]:
        """Adds a step's plan and its files under `top` to the context, and returns the mounts of both."""
        spec = self.layout.spec
        root = spec.place("image", "steps", number).project.resolve()
        parents = {each.parent.resolve(): f"parent-{n}" for n, each in enumerate(spec.parents, 1)}
        project, inner = parents.get(root, "project"), top.relative_to(root)
        self.context.projects[project] = root
        added = {(project / inner / name).as_posix(): file for name, file in files.items()}
        # A diff that is also copied keeps the fingerprint of its bytes.
        self.context.copies = self.context.copies | added if "files" in plan else added | self.context.copies
        # A mount's path cannot be quoted, so the plan holds the rest of it from the first unusual name on.
        mounted = list(takewhile(re.compile(r"[\w.-]+", re.ASCII).fullmatch, inner.parts))
        name, rest = f"{STEPS}/{number + 1}.json", "/".join(inner.parts[len(mounted) :])
        self.context.texts[name] = json.dumps({"from": rest, **plan}, indent=1) + "\n"
        return [Bind(name, _INPUT), Bind("/" + "/".join(mounted), _FILES, stage=project)]

    def _keyed_caches(self) -> dict[str, str]:
        """Returns the keyed caches' variables. One whose sources were edited gets a folder of its own."""
        folders = self.layout.caches(keyed=True)
        for cache in self.layout.image.caches.values():
            edits = [
                checksum
                for package, checksum in self._edits
                if package is None or any(fnmatchcase(package, glob) for glob in cache.keyed_by)
            ]
            for name in cache.variables.keys() & folders.keys() if edits else ():
                folders[name] += f"-{hashlib.sha256(str(edits).encode()).hexdigest()[:8]}"
        return folders
