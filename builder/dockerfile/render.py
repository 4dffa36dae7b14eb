"""From the locks of one family to its Dockerfile and build context."""

import os
import shlex
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from builder.dockerfile import model
from builder.dockerfile.context import STACK, STEPS, WORK, Context, IsLocal
from builder.dockerfile.layer_tool import PATCHES
from builder.dockerfile.layers import CERTIFICATE, FINISH, INSTALLER, METADATA, MIRRORS, SEAL, TOOL, Stages
from builder.dockerfile.layout import KEYED_NOTE, Layout, plan_layers
from builder.dockerfile.model import Arg, Bind, Copy, Env, Exec, Instruction, Label, Run, Stage, User, Workdir
from builder.dockerfile.shell import WIDTH, Command, Comment, Text, Var
from builder.dockerfile.sources import source_stages
from builder.dockerfile.steps import OwnSteps, project_stages
from builder.dockerfile.system import BASE, SYSTEM, system_stage, tools_stage
from builder.errors import BadInput
from builder.spec.embedded import ImageFile
from builder.spec.fields import Arch
from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.smoke import program_file, simulation_env
from builder.spec.target import Base

IMAGE = "image"
"""The last stage."""
BAKED = "baked-kernels"

_LAYERS = (
    "One stage per layer, from the one that changes least to the one that changes most. `layer seal`\n"
    "adds bytecode and zeroes time stamps, so that the same wheels always give the same bytes."
)
_KEYED = "cache-keys"
_LINK_NOTE = "--link lets each layer outlive a change below it."


def render(
    spec: Spec,
    locks: Sequence[Lock],
    base: Base,
    is_local: IsLocal,
    *,
    folder: Path | None = None,
    pinned_base: str | None = None,
    system_digest: str | None = None,
) -> Context:
    """Returns the build context. `is_local` says which files the build must be handed.

    `folder` is where the Dockerfile will be kept, for the paths in its header. `pinned_base` and
    `system_digest` go into image.json.
    """
    context = Context()
    context.tool("layer_tool.py", TOOL)
    context.tool(FINISH, FINISH, "builder.layers")
    arches = {
        lock.target.arch: Stages(Layout(spec, lock), context, is_local)
        for lock in sorted(locks, key=lambda each: each.target.arch)
    }
    plans = {arch: plan_layers(spec.image, each.lock) for arch, each in arches.items()}
    order = sorted({(layer.position, layer.name) for plan in plans.values() for layer in plan})
    stages = [system_stage(spec.image_for(locks[0].target), base), tools_stage(spec.image, base)]
    stages += _merge({arch: each.installer() for arch, each in arches.items()}, arches)
    stages += _merge({arch: each.skeleton() for arch, each in arches.items()}, arches, _LAYERS)
    late: list[Stage] = []  # A stage can refer only to those above it, and source builds need the others.
    patched: dict[Arch, list[Copy]] = {arch: [] for arch in arches}
    for _, name in order:
        layers = {arch: layer for arch, plan in plans.items() for layer in plan if layer.name == name}
        built = any(package.source for layer in layers.values() for package in layer.packages)
        made = {arch: arches[arch].layer(layer) for arch, layer in layers.items()}
        (late if built else stages).extend(_merge(made, arches))
        for arch in (arch for arch, layer in layers.items() if arches[arch].patches(layer)):
            patched[arch].append(Copy(f"{PATCHES}/", "/", stage=f"layer-{name}"))
    stages += [stage for each in source_stages(arches, base) for stage in _merge(each, arches)] + late
    if any(patched.values()):
        stages += _merge({a: Stage("patched", "scratch", tuple(c)) for a, c in patched.items() if c}, arches)
    described = {}
    for arch, each in arches.items():
        lock = each.lock
        file = ImageFile(target=lock.target, lock=lock.checksum, base=pinned_base, system=system_digest)
        described[arch] = each.metadata(file, bool(patched[arch]))
    stages += _merge(described, arches)
    last = _with_own_steps if any(spec.image.steps_for(each.target) for each in locks) else _without_own_steps
    layouts = {arch: each.layout for arch, each in arches.items()}
    stages += last(layouts, context, ["venv", *(f"layer-{name}" for _, name in order)])
    header = _header([each.lock for each in arches.values()], context, folder)
    context.dockerfile = model.Dockerfile(header, (Arg(BASE, base.reference),), tuple(stages))
    context.texts["Dockerfile"] = str(context.dockerfile)
    return context


def _merge(stages: Mapping[Arch, Stage], arches: Collection[Arch], note: str = "") -> list[Stage]:
    """Returns one stage if all architectures have the same. Otherwise one each, and one that picks."""
    first = next(iter(stages.values()))
    if len(stages) == len(arches) and all(stage == first for stage in stages.values()):
        return [replace(first, note=note or first.note)]
    nothing = Stage(first.name, INSTALLER, (Run((SEAL,)),), note="This architecture has nothing here.")
    each = [replace(stages.get(arch, nothing), name=f"{first.name}.{arch}") for arch in arches]
    each[0] = replace(each[0], note=note or each[0].note)
    return [*each, Stage(first.name, (f"{first.name}.", Var("TARGETARCH")))]


def _without_own_steps(layouts: Mapping[Arch, Layout], context: Context, layers: list[str]) -> list[Stage]:
    """Returns the last stages of an image that ends with its metadata."""
    arches, stages = list(layouts), []
    if any(each.bakes for each in layouts.values()):
        baking = {arch: _bake_stage(each, context, SYSTEM, layers) for arch, each in layouts.items()}
        stages += _merge(baking, arches)
        layers = [*layers, BAKED]
    keyed = {arch: (Env(values),) for arch, each in layouts.items() if (values := each.caches(keyed=True))}
    if keyed:
        stages += _merge({a: Stage(_KEYED, SYSTEM, keyed.get(a, ())) for a in arches}, arches, KEYED_NOTE)
    parent, layers = _KEYED if keyed else SYSTEM, [*layers, METADATA]
    images = {a: Stage(IMAGE, parent, (*_stack(each, layers), *_start(each))) for a, each in layouts.items()}
    return stages + _merge(images, arches, _LINK_NOTE)


def _with_own_steps(layouts: Mapping[Arch, Layout], context: Context, layers: list[str]) -> list[Stage]:
    """Returns the last stages of an image with steps. Kernels are baked last, from the patched sources."""
    arches, baked = list(layouts), []
    stacks = {a: Stage(STACK, SYSTEM, _stack(each, [*layers, METADATA])) for a, each in layouts.items()}
    stages = _merge(stacks, arches, _LINK_NOTE)
    steps = _merge({a: OwnSteps(each, context).stage() for a, each in layouts.items()}, arches)
    stages += [*project_stages(context), *steps]
    if any(each.bakes for each in layouts.values()):
        stages += _merge({a: _bake_stage(each, context, STEPS, ()) for a, each in layouts.items()}, arches)
        baked = [Copy("/out/", "/", stage=BAKED, link=True)]
    images = {arch: Stage(IMAGE, STEPS, (*baked, *_start(each))) for arch, each in layouts.items()}
    return stages + _merge(images, arches)


def _stack(layout: Layout, layers: list[str]) -> tuple[Instruction, ...]:
    """Returns the instructions that add the layers and set the variables."""
    image = layout.image
    volume = f"Mount a volume at {image.cache_mount} to keep compiled kernels between containers."
    groups: list[tuple[str, Mapping[str, Text]]] = [
        ("The host's driver comes first on the loader's path, wherever it is mounted.", layout.paths()),
        ("For the NVIDIA container runtime.", layout.runtime()),
        (volume, layout.caches(keyed=False)),
        ("From [image.env].", image.env),
    ]
    instructions: list[Instruction] = [Copy("/out/", "/", stage=name, link=True) for name in layers]
    names = [name for _, values in groups[:3] for name in values] + list(layout.caches(keyed=True))
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise BadInput(f"{repeated[0]} cannot be a cache's variable, because the image sets it for itself")
    for note, values in groups:
        instructions += [Comment(note), Env(values)] if values else []
    return tuple(instructions)


def _start(layout: Layout) -> Iterator[Instruction]:
    """Yields the instructions that say how a container starts, and the labels."""
    image = layout.image
    if image.workdir:
        yield Workdir(image.workdir)
    yield Comment("Schedulers skip the entrypoint, so nothing may depend on one.")
    yield Exec("ENTRYPOINT", image.entrypoint)
    yield Exec("CMD", image.cmd if image.cmd is not None else () if image.entrypoint else ("bash",))
    if image.user:
        yield User(image.user)
    yield Label(layout.labels())


def _header(locks: list[Lock], context: Context, folder: Path | None) -> str:
    target = locks[0].target
    paths = {n: os.path.relpath(root, folder.resolve()) for n, root in context.projects.items() if folder}
    named = "".join(f" --build-context {shlex.quote(f'{name}={path}')}" for name, path in paths.items())
    platforms = ",".join(lock.target.platform for lock in locks)
    variant = f" ({', '.join(target.variant)})" if target.variant else ""
    mirrors = (
        f"Behind a mirror, add --secret id={MIRRORS.id},src=FILE, where FILE exports PIP_INDEX_URL and "
        f"UV_DEFAULT_INDEX. For a private certificate, add --secret id={CERTIFICATE.id},src=BUNDLE and "
        f"export PIP_CERT and SSL_CERT_FILE as {CERTIFICATE.path}."
    )
    paragraphs = [
        f"{target.stack} {target.release} on CUDA {target.cuda}{variant}. It builds without gpubake:",
        f"    docker buildx build --platform {platforms} --tag {target.stack}:{target.family}{named} .",
        textwrap.fill(mirrors, WIDTH - 2, break_on_hyphens=False),
    ]
    if context.files:
        listed = "".join(f"\n    {path}" for path in sorted(context.files))
        how = "gpubake has copied them here" if context.copies_files else "Copy them here first"
        paragraphs.append(f"No index serves these to the build. {how}:{listed}")
    return "\n\n".join(paragraphs)


def _bake_stage(layout: Layout, context: Context, parent: str, below: Iterable[str]) -> Stage:
    """Returns the stage that compiles one GPU's start-up kernels, on the target platform.

    `below` names the stages that hold the locked packages, if `parent` lacks them.
    """
    smoke, target = layout.spec.smoke, layout.lock.target
    gpu = str(target.gpu)
    sm = layout.spec.gpus[gpu].sm
    programs = {
        name: program
        for name, program in smoke.baked.items()
        if (package := layout.lock.package(program.package))
        and program.knows(package.version)
        and program.supports(sm)
    }
    if not programs:
        raise BadInput(
            f"no program under [smoke.baked] fits {target}, so there is nothing to bake",
            ways_out=["add one for these versions", "leave out that feature"],
        )
    mounts = [context.tool("bake_tool.py", "bake.py"), Bind(FINISH, FINISH)]
    mounts += [context.text(target.arch, name, code) for name, code in smoke.program_files(programs).items()]
    caches = layout.caches(keyed=False) | layout.caches(keyed=True)
    settings = {**layout.paths(), **caches, **layout.image.env, **smoke.env, **simulation_env(gpu, sm)}
    bake = Command(
        "python3", "bake.py", *map(program_file, programs), "--into", layout.baked, "--caches", *caches
    )
    instructions: tuple[Instruction, ...] = (
        *(Copy("/out/", "/", stage=name, link=True) for name in below),
        Arg("TARGETARCH"),
        Env(settings | {"GPUBAKE_PREPARE_CACHES": "0"}),
        Workdir(WORK),
        Run((bake,), tuple(mounts), network="none"),
    )
    note = f"Kernels that every model needs, for sm_{sm}. Python copies them into the caches when it starts."
    return Stage(BAKED, parent, instructions, note=note)
