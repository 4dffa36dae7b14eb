"""Follows the Dockerfile's stages on this machine. The writer makes the layers that `layer.py` would.

BuildKit gets only a stage that runs something, on an image that already has that stage's layers.
"""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from builder.build.jobs import Jobs
from builder.cache import Cache, key_of, scratch, store
from builder.dockerfile.layers import BUILT, METADATA, source_stage_name
from builder.dockerfile.model import Copy, Env, Exec, Instruction, Label, Run, Stage, User, Workdir
from builder.dockerfile.render import BAKED
from builder.dockerfile.shell import Text, Var, parts
from builder.errors import BadInput, DiskError, EngineError
from builder.files import sha256_of
from builder.images import blob_cache, loading
from builder.images.stored import StoredImage
from builder.index import downloads
from builder.index.settings import index_cache_dir
from builder.layers import finish
from builder.layers.files import pack_folder
from builder.layers.recipe import Recipe
from builder.layers.writer import Writer, WrittenLayer
from builder.spec import embedded
from builder.spec.fields import Table
from builder.spec.lock import LockedFile, LockedPackage
from builder.spec.stack import SUPPLIED

log = logging.getLogger(__name__)

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CACHE_PER_WHEEL_BYTE = 1.6
_SENT_EARLY_ABOVE_BYTES = 64 * 2**20
_BELOW = "gpubake-below"


class _Output(Table):
    """What a stage gave when BuildKit ran it: a wheel or a layer."""

    buildkit: str
    wheel: LockedFile | None = None
    written: WrittenLayer | None = None


_OUTPUTS = Cache("stage-outputs", _Output)


@dataclass
class Assembly:
    jobs: Jobs
    writer: Writer
    systems: Mapping[str, Callable[[], StoredImage]]
    """The stages that apt fills."""
    buildkit: str = ""
    """BuildKit's version, once a layer has come from it."""
    _patched: dict[str, tuple[dict[str, str], ...]] = field(default_factory=dict)

    def image(self, name: str, send: Callable[[StoredImage], object] | None = None) -> StoredImage:
        """Returns a stage that runs nothing as an image. `send` gets the lower layers as they are ready."""
        if name in self.systems:
            return self.systems[name]()
        stage = self._stage(name)
        image = self.image(str(stage.parent))
        names = _layer_names(stage)
        started = self._start(names, loaded=bool(send) and self.jobs.options.load)
        unsent = 0
        for layer, above in zip(names, [*names[1:], ""], strict=False):
            written = started[layer].result() if layer in started else self._late(layer)
            self._patched[layer] = written.patched
            image = image.with_layer(written.layer, f"{embedded.WRITTEN_LAYER} {layer}")
            unsent += written.layer.blob.size
            if send and unsent > _SENT_EARLY_ABOVE_BYTES and above in started and not started[above].done():
                send(image)
                unsent = 0
        for instruction in () if _runs(stage) else stage.instructions:
            image = image.with_settings(_settings(image, instruction))
        return image

    @contextmanager
    def files_of(self, stage: Stage, folder: str, given: Sequence[LockedFile] = ()) -> Iterator[Path]:
        """Has BuildKit run a stage that mounts the `given` files, and yields a copy of its `folder`."""
        below, stages = self.image(stage.name), _on_given_layers(stage, folder)
        buildkit = self.jobs.buildkit(f"the stage {stage.name}")
        with self.jobs.job(stages, {_BELOW: below}, given, stage.name) as job, scratch() as output:
            buildkit.files(job, output)
            self.buildkit = buildkit.version
            yield output

    def _stage(self, name: str) -> Stage:
        return next(each for each in self.jobs.context.dockerfile.stages if each.name == name)

    def _start(self, names: Sequence[str], *, loaded: bool) -> dict[str, Future[WrittenLayer]]:
        """Starts the layers that depend on nothing but locked wheels, if there is room for them."""
        recipes = {name: self.jobs.context.recipes.get(name) for name in names if name != METADATA}
        plain = {
            name: recipe for name, recipe in recipes.items() if recipe and not _built_from_source(recipe)
        }
        size = sum(
            wheel.size for each in plain.values() if not self.writer.has(each) for wheel in each.wheels
        )
        needed, free = size * _CACHE_PER_WHEEL_BYTE, shutil.disk_usage(store()).free
        if free < needed:
            raise DiskError(
                f"this needs about {needed / 1e9:.1f} GB in {store()}, and {free / 1e9:.1f} GB is free",
                ways_out=["run `gpubake clean --images`", "set GPUBAKE_CACHE_DIR to a larger disk"],
            )
        if loaded and size:
            self.jobs.connection.engine.require_disk(int(size * (loading.ROOM_PER_LOADED_BYTE + 1)))
        return {name: self.writer.start(recipe) for name, recipe in plain.items()}

    def _late(self, name: str) -> WrittenLayer:
        """Returns a layer that depends on the layers below it, or on BuildKit."""
        if name == BAKED:
            return self._baked()
        recipe = self.jobs.context.recipes[name]
        if name == METADATA:
            patched = (entry for entries in self._patched.values() for entry in entries)
            description = finish.describe(recipe.texts[embedded.IMAGE_PATH], patched).decode()
            recipe = replace(recipe, texts=recipe.texts | {embedded.IMAGE_PATH: description})
        built = {package.name: self._wheel(package) for package in _built_from_source(recipe)}
        wheels = tuple(built.get(each.name, each) for each in recipe.wheels)
        return self.writer.start(replace(recipe, wheels=wheels, keep_wheels=True)).result()

    def _baked(self) -> WrittenLayer:
        key, kept = self._kept(stage := self._stage(BAKED), [self.image(BAKED).digest])
        if not (kept and kept.written and blob_cache.find(kept.written.layer.blob)):
            with self.files_of(stage, "/out") as folder:
                written = WrittenLayer(layer=pack_folder(folder, self.jobs.options.compression))
            _OUTPUTS.put(key, kept := _Output(buildkit=self.buildkit, written=written))
        assert kept.written
        self.buildkit = kept.buildkit
        return kept.written

    def _wheel(self, package: LockedPackage) -> LockedFile:
        """Returns a source build's wheel. Only the wheels that the build sees count for its cache."""
        stage = self._stage(source_stage_name(package))
        below = [each.sha256 for each in self.jobs.lock.built_with(package)]
        key, kept = self._kept(
            _on_given_layers(stage, BUILT)[0], [self.image(str(stage.parent)).digest, *below]
        )
        if not (kept and kept.wheel and downloads.cached_file(kept.wheel.sha256, kept.wheel.filename)):
            log.info("Building %s %s from source", package.name, package.version)
            with explaining_failure(package), self.files_of(stage, BUILT, [package]) as folder:
                wheel = keep_wheel(package, next(folder.glob("*.whl")))
            _OUTPUTS.put(key, kept := _Output(buildkit=self.buildkit, wheel=wheel))
        assert kept.wheel
        self.buildkit = kept.buildkit
        return kept.wheel

    def _kept(self, stage: Stage, below: Sequence[str]) -> tuple[str, _Output | None]:
        """Returns a checksum of all that a stage's output depends on, and that output if it is known."""
        mounted = self.jobs.context.mounted_by(stage, self.jobs.lock.target.arch)
        key = key_of(*below, str(stage), mounted)
        options = self.jobs.options
        return key, None if options.no_cache or options.cache_to else _OUTPUTS.get(key)


@contextmanager
def explaining_failure(package: LockedPackage) -> Iterator[None]:
    """Turns the failure of a package's own build into an error that says how to adjust it."""
    try:
        yield
    except EngineError as error:
        if f"(at {source_stage_name(package)})" not in error.message:
            raise
        rule = f'tree-build = {{ package = "{package.name}", … }}'
        raise BadInput(
            f"the build back end of {package.name} failed",
            details=error.details,
            ways_out=[f"give the build what it lacks in a rule with {rule}", "pass a wheel with --wheel"],
        ) from None


def _layer_names(stage: Stage) -> list[str]:
    return [each.stage for each in stage.instructions if isinstance(each, Copy) and each.link and each.stage]


def _runs(stage: Stage) -> bool:
    return any(isinstance(each, Run) for each in stage.instructions)


def _built_from_source(recipe: Recipe) -> list[LockedPackage]:
    return [each for each in recipe.wheels if isinstance(each, LockedPackage) and each.source]


def _on_given_layers(stage: Stage, folder: str) -> tuple[Stage, Stage]:
    """Returns the stage without the copies of its layers, and a last stage that holds one folder of it."""
    rest = tuple(each for each in stage.instructions if not (isinstance(each, Copy) and each.link))
    output = Stage("output", "scratch", (Copy(f"{folder}/", "/", stage=stage.name),))
    return Stage(stage.name, _BELOW, rest), output


def keep_wheel(package: LockedPackage, path: Path) -> LockedFile:
    """Moves the wheel that was built of a package into the download cache."""
    name, version, _, _ = parse_wheel_filename(path.name)
    if name != package.name or Version(package.version).public != version.public:
        raise BadInput(f"{package.name} was locked as version {package.version}, and built {path.name}")
    sha256, size = sha256_of(path), path.stat().st_size
    with scratch(index_cache_dir) as folder:
        downloads.keep(sha256, Path(shutil.move(path, folder)))
    return LockedFile(
        name=package.name,
        version=package.version,
        index=SUPPLIED,
        filename=path.name,
        sha256=sha256,
        size=size,
    )


def _settings(image: StoredImage, instruction: Instruction) -> dict[str, Any]:
    """Returns what an instruction changes in an image's configuration."""
    env = {"PATH": _DEFAULT_PATH} | image.env

    def expanded(text: Text) -> str:
        return "".join(env.get(part.name, "") if isinstance(part, Var) else part for part in parts(text))

    match instruction:
        case Env(values):
            changed = env | {name: expanded(text) for name, text in values.items()}
            return {"Env": [f"{name}={value}" for name, value in changed.items()]}
        case Label(values):
            return {"Labels": {**image.labels, **values}}
        case Exec(keyword, words):
            return {keyword.capitalize(): list(words)}
        case Workdir(path):
            return {"WorkingDir": path}
        case User(name):
            return {"User": name}
    return {}
