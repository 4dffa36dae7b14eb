"""The stage that compiles one GPU's start-up kernels, on the target platform and beside the whole stack."""

from collections.abc import Iterable

from builder.dockerfile.context import WORK, Context
from builder.dockerfile.layout import Layout
from builder.dockerfile.model import Arg, Copy, Env, Instruction, Run, Stage, Workdir
from builder.dockerfile.shell import Command
from builder.errors import BadInput
from builder.spec.smoke import program_file, simulation_env

BAKED = "baked-kernels"


def bake_stage(layout: Layout, context: Context, parent: str, below: Iterable[str]) -> Stage:
    """`below` names the stages that hold the locked packages, if `parent` lacks them."""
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
    mounts = [
        context.tool("bake_tool.py", "bake.py"),
        context.tool("finish.py", "finish.py", "builder.layers"),
    ]
    mounts += [context.text(target.arch, name, code) for name, code in smoke.program_files(programs).items()]
    caches = layout.caches() | layout.keyed_caches()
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
