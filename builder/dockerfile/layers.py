"""The stages that each fill one layer, for one architecture. Every one leaves its files under /out."""

import json
import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from builder.dockerfile.context import WORK, Context, IsLocal, requirements
from builder.dockerfile.layer_tool import PATCHES, UV_CACHE
from builder.dockerfile.layout import LOADER_CONFIG, LOGIN_SCRIPT, Layout, PlannedLayer
from builder.dockerfile.model import (
    Arg,
    Bind,
    CacheMount,
    Copy,
    Env,
    Instruction,
    Mount,
    Run,
    Secret,
    Stage,
    Workdir,
)
from builder.dockerfile.shell import Command, Statement
from builder.dockerfile.system import TOOLS
from builder.errors import BadInput
from builder.index.settings import index_variable
from builder.layers.finish import Site
from builder.layers.recipe import Recipe
from builder.spec import embedded
from builder.spec.lock import Lock, LockedFile, LockedPackage
from builder.spec.stack import MAIN_INDEX

MIRRORS = Secret("mirrors")
"""Shell settings: the addresses of indexes and proxies, with their credentials."""
CERTIFICATE = Secret("certificate")
TOOL = "layer.py"
FINISH = "finish.py"
METADATA = "metadata"
SEAL = Command("layer", "seal")
INSTALLER = "installer"
BUILT = "/built"
"""Where a source build's stage leaves its wheel."""

_OUT = "/out"
_HOOK = "gpubake_caches"
_UV_CACHE = CacheMount("gpubake-uv", UV_CACHE)


def source_stage_name(package: LockedPackage) -> str:
    return f"build-{package.name}"


@dataclass
class _Step:
    """A RUN instruction in the making."""

    statements: list[Statement] = field(default_factory=list)
    mounts: list[Mount] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def mount(self, bind: Bind) -> str:
        self.mounts.append(bind)
        return bind.target

    def done(self, *last: Statement) -> tuple[Instruction, ...]:
        mounts = sorted(
            self.mounts, key=lambda mount: (isinstance(mount, Secret), not isinstance(mount, Bind))
        )
        run = Run((*self.statements, *last), tuple(mounts))
        return (Env(self.env), run) if self.env else (run,)


@dataclass(frozen=True)
class Stages:
    """Makes the stages for one lock, and adds the files that they mount to the context."""

    layout: Layout
    context: Context
    is_local: IsLocal

    @property
    def lock(self) -> Lock:
        return self.layout.lock

    @property
    def site(self) -> Site:
        layout, machine = self.layout, self.lock.target.machine
        return Site(layout.venv, layout.site_packages, machine, layout.toolkit, tuple(layout.library_folders))

    def installer(self) -> Stage:
        """Returns the stage that has uv, the `layer` tool and the empty venv. It is not part of the image."""
        files, layout, step = self.lock.installers, self.layout, _Step()
        if not files:
            raise BadInput("the lock names no installer", ways_out=["run `gpubake lock`"])
        listing = step.mount(self.context.text(self.lock.target.arch, "uv.txt", requirements(files)))
        settings = {
            "VENV": layout.venv,
            "SITE_PACKAGES": layout.site_packages,
            **({"TOOLKIT": layout.toolkit} if layout.toolkit else {}),
            **({"LIBRARY_FOLDERS": ":".join(folders)} if (folders := layout.library_folders) else {}),
            "GLIBC": self.lock.target.glibc,
        }
        instructions = (
            Arg("TARGETARCH"),
            Workdir(WORK),
            Copy(TOOL, "/usr/local/bin/layer", mode="755"),
            Copy(FINISH, "/usr/local/bin/"),
            *step.done(Command("layer", "install-uv", listing, *self._origin(step, files))),
            Env(settings),
            Run((Command("python3", "-m", "venv", "--without-pip", layout.venv),)),
        )
        return Stage(INSTALLER, TOOLS, instructions)

    def skeleton(self) -> Stage:
        """Returns the lowest layer: the empty venv, the cache mount with its hook, and the links."""
        layout, step, hook = self.layout, _Step(), []
        if line := layout.start_up_line(_HOOK):
            hook = [
                step.mount(self.context.tool("cache_hook.py", f"{_HOOK}.py")),
                step.mount(self.context.text(self.lock.target.arch, f"{_HOOK}.pth", line)),
            ]
        folders = step.mount(self.context.text(self.lock.target.arch, "ld.so.conf", layout.loader_config()))
        login = step.mount(self.context.text(self.lock.target.arch, "profile.sh", layout.login_script()))
        step.statements += [
            Command("layer", "venv", *hook, "--cache-mount", layout.spec.image.cache_mount),
            Command("install", "-D", "--mode=644", folders, _OUT + LOADER_CONFIG),
            Command("install", "-D", "--mode=644", login, _OUT + LOGIN_SCRIPT),
            *(Command("layer", "link", link, to) for link, to in layout.links().items()),
            *([Command("mkdir", "-p", _OUT + layout.image.workdir)] if layout.image.workdir else []),
        ]
        site, texts = self.site, self.context.texts
        hook_files = {f"{_HOOK}.py": texts[f"{_HOOK}.py"], f"{_HOOK}.pth": line} if line else {}
        folders_made = {
            posixpath.normpath(layout.image.workdir or "/"): 0o755,
            layout.image.cache_mount: 0o1777,
        }
        recipe = self._recipe(
            "venv",
            venv=True,
            folders={path: mode for path, mode in folders_made.items() if path != "/"},
            texts={f"{site.site_packages}/{name}": text for name, text in hook_files.items()}
            | {LOADER_CONFIG: layout.loader_config(), LOGIN_SCRIPT: layout.login_script()},
            links={
                posixpath.normpath(link.replace("{machine}", site.machine)): to.replace(
                    "{machine}", site.machine
                )
                for link, to in layout.links().items()
            },
        )
        return Stage(recipe.name, INSTALLER, step.done(SEAL))

    def layer(self, layer: PlannedLayer) -> Stage:
        step = _Step()
        wheels = [package for package in layer.packages if not package.source]
        self._install(step, layer.name, wheels, cached=layer.download_cache)
        for package in layer.packages:
            if package.source:
                step.mounts.append(Bind(BUILT, BUILT, stage=source_stage_name(package)))
                step.statements.append(
                    Command("layer", "install", f"{package.name}=={package.version}", "--folder", BUILT)
                )
            self._give_up(step, package)
            self._privatize(step, package)
        recipe = self._recipe(f"layer-{layer.name}", keep_wheels=layer.download_cache)
        self.context.recipes[recipe.name] = recipe.of_packages(self.lock, layer.packages)
        return Stage(recipe.name, INSTALLER, step.done(SEAL), note="\n".join(step.notes))

    def patches(self, layer: PlannedLayer) -> bool:
        return any(each.package == p.name for each in self.lock.private_runtimes for p in layer.packages)

    def build_requirements(self, name: str, files: Sequence[LockedFile]) -> Stage:
        """Returns a stage with these files for a source build, and uv unless it is among them."""
        taken = {file.name for file in files}
        uv = [each for each in self.lock.installers if each.arch == self.lock.target.arch]
        step = _Step()
        recipe = self._recipe(name, wheels=(*files, *(each for each in uv if each.name not in taken)))
        self._install(step, name, recipe.wheels)
        return Stage(name, INSTALLER, step.done(SEAL))

    def metadata(self, description: embedded.ImageFile, patched: bool) -> Stage:
        arch, step = self.lock.target.arch, _Step()
        lock = step.mount(self.context.text(arch, "lock.toml", self.lock.text))
        image = step.mount(self.context.text(arch, "image.json", description.text))
        step.mounts += [Bind("/", PATCHES, stage="patched")] if patched else []
        statements = (
            Command("install", "-D", "--mode=644", lock, _OUT + embedded.LOCK_PATH),
            Command("layer", "describe", image, _OUT + embedded.IMAGE_PATH),
        )
        self._recipe(
            METADATA, texts={embedded.LOCK_PATH: self.lock.text, embedded.IMAGE_PATH: description.text}
        )
        return Stage(METADATA, INSTALLER, step.done(*statements, SEAL))

    def _recipe(self, name: str, **content: Any) -> Recipe:
        """Notes what the stage of this name holds, so that the writer can make the same layer."""
        self.context.recipes[name] = recipe = Recipe(name=name, site=self.site, **content)
        return recipe

    def _install(
        self, step: _Step, name: str, files: Iterable[LockedFile], cached: bool = True, into: str = ""
    ) -> None:
        """Adds one command for each index, so that no index is ever asked for another's package."""

        def origin(file: LockedFile) -> str:
            return (
                "files" if self.is_local(file) else "" if file.index == MAIN_INDEX else f"from-{file.index}"
            )

        for suffix, each in groupby(sorted(files, key=origin), key=origin):
            group = list(each)
            listing = ".".join(filter(None, [name, suffix, "txt"]))
            text = requirements(group, by_url=suffix != "files")
            step.mount(self.context.text(self.lock.target.arch, listing, text))
            step.mounts += [_UV_CACHE] if cached and suffix != "files" else []
            place = ("--into", into) if into else ()
            step.statements.append(Command("layer", "install", listing, *place, *self._origin(step, group)))

    def _origin(self, step: _Step, files: Sequence[LockedFile]) -> tuple[str, ...]:
        """Returns the options that say where these files, all from one place, are found."""
        if self.is_local(files[0]):
            step.mounts += [self.context.file(self.lock.target.arch, file) for file in files]
            return "--folder", "files"
        step.mounts += [MIRRORS, CERTIFICATE]
        if files[0].index == MAIN_INDEX or files[0].url:
            return ()
        variable = index_variable(files[0].index)
        step.env[variable] = self.index_url(files[0])
        return "--index", variable

    def index_url(self, file: LockedFile) -> str:
        index = self.layout.spec.indexes.get(file.index)
        if index is None:
            raise BadInput(
                f"the lock takes {file.name} from the index {file.index}, which constraints/ does not declare"
            )
        return index.url.replace("{cuda}", self.lock.target.cuda_tag)

    def _give_up(self, step: _Step, package: LockedPackage) -> None:
        for number, clash in enumerate(c for c in self.lock.clashes if package.name in c.losers):
            name = f"{package.name}.lost{number or ''}.json"
            listing = self.context.text(self.lock.target.arch, name, json.dumps(clash.paths, indent=2) + "\n")
            reason, flags = (f"rule {clash.rule}", []) if clash.rule else ("as found", ["--keep-record"])
            step.notes.append(f"{package.name} gives up shared paths to {clash.winner} ({reason}).")
            step.statements.append(Command("layer", "give-up", package.name, step.mount(listing), *flags))

    def _privatize(self, step: _Step, package: LockedPackage) -> None:
        for runtime in self.lock.private_runtimes:
            if runtime.package == package.name:
                step.notes.append(
                    f"{package.name} links {runtime.library} (rule {runtime.rule}).\n"
                    "It gets a renamed copy, so that nothing else can load that CUDA major by name."
                )
                self._install(step, f"donor_{runtime.donor.name}", [runtime.donor], into="/tmp/donor")
                donor = f"/tmp/donor/{runtime.member}"
                step.statements.append(Command("layer", "privatize", package.name, runtime.library, donor))
