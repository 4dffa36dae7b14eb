"""The stage with a project's own steps. Each is one layer, on top of the installed stack."""

import hashlib
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from builder.dockerfile.context import STEPS, Context
from builder.dockerfile.layout import KEYED_NOTE, Layout
from builder.dockerfile.model import Arg, Bind, Env, Instruction, Run, Secret, Stage, Workdir
from builder.dockerfile.patches import Patch, patches_for
from builder.dockerfile.project_files import project_path, read_tree
from builder.dockerfile.shell import Command, Comment
from builder.spec import embedded
from builder.spec.steps import CopyStep, Step

# Under /dev, a mount point leaves no trace in the layer.
_TOOL = "/dev/gpubake/step.py"
_INPUT = "/dev/gpubake/input"


@dataclass
class OwnSteps:
    """Makes the stage for one lock, and adds the files that it mounts to the context."""

    layout: Layout
    context: Context
    _edits: list[tuple[str | None, str]] = field(default_factory=list)
    """A checksum of each change to the venv, with its package if that is known."""

    def stage(self, parent: str) -> Stage:
        layout = self.layout
        patches = patches_for(layout.spec, layout.lock)
        instructions: list[Instruction] = [Arg("GPUBAKE_PREPARE_CACHES", "0")]
        instructions += [Workdir(layout.image.workdir)] if layout.image.workdir else []
        for number, step in layout.image.steps_for(layout.lock.target).items():
            instructions += self._step(number, step, patches)
        if keyed := self._keyed_caches():
            instructions += [Comment(KEYED_NOTE), Env(keyed)]
        note = "From [[image.steps]]. step.py zeroes the time stamps of what each one changes."
        return Stage(STEPS, parent, tuple(instructions), note=note)

    def _step(self, number: int, step: Step, patches: Mapping[int, Patch]) -> Iterator[Instruction]:
        source = f"{STEPS}/{number + 1}"
        tool = Bind(self.context.tool("step_tool.py", "step.py").source, _TOOL)
        python = (f"{self.layout.venv}/bin/python3", "-IBS", _TOOL)
        if step.copy_:
            yield Comment(f"{number + 1}. {step.name or f'Copy {step.copy_.from_}'}")
            arguments = self._copy(number, step.copy_, source)
            yield Run((Command(*python, "copy", _INPUT, *arguments),), (tool, Bind(source, _INPUT)))
        elif step.run:
            yield Comment(f"{number + 1}. {step.name or 'Run a script'}")
            secrets = (Secret(name, required=True) for name in step.secrets)
            yield Run((Command(*python, "run", *step.secrets),), (tool, *secrets), stdin=step.run)
        else:
            patch = patches[number].identity
            yield Comment(f"{number + 1}. {step.name or f'Patch {patch.package} with {patch.file}'}")
            self.context.texts[f"{source}.json"] = patches[number].plan
            self._edits.append((patch.package, patch.sha256))
            command = Command(*python, "patch", _INPUT, self.layout.site_packages, embedded.IMAGE_PATH)
            yield Run((command,), (tool, Bind(f"{source}.json", _INPUT)))

    def _copy(self, number: int, step: CopyStep, source: str) -> list[str]:
        place = self.layout.spec.place("image", "steps", number)
        top = project_path(step.from_, place)
        files = read_tree(top, place)
        self.context.copies |= {f"{source}/{name}".rstrip("/"): file for name, file in files.items()}
        if f"{posixpath.normpath(step.to)}/".startswith(f"{self.layout.venv}/"):
            self._edits += [(None, f"{step.to} {name} {file.fingerprint}") for name, file in files.items()]
        name = None if top.is_dir() else posixpath.basename(step.from_)
        options = {"name": name, "mode": step.mode, "owner": step.owner}
        return [step.to, *(f"--{key}={value}" for key, value in options.items() if value)]

    def _keyed_caches(self) -> dict[str, str]:
        """Returns the keyed caches' variables. One whose sources were edited gets a folder of its own."""
        folders = self.layout.keyed_caches()
        for cache in self.layout.image.caches.values():
            edits = [
                checksum
                for package, checksum in self._edits
                if package is None or any(fnmatchcase(package, glob) for glob in cache.keyed_by)
            ]
            for name in cache.variables.keys() & folders.keys() if edits else ():
                folders[name] += f"-{hashlib.sha256(str(edits).encode()).hexdigest()[:8]}"
        return folders
