"""The stages that build wheels: of source trees, and of what rules say to build.

As with pip, a tree's build sees only what it requires. A new commit changes its last step alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from builder.dockerfile.context import WORK
from builder.dockerfile.layers import CERTIFICATE, MIRRORS, Stages
from builder.dockerfile.model import (
    Arg,
    CacheMount,
    Copy,
    Dockerfile,
    Env,
    Instruction,
    Mount,
    Run,
    Stage,
    Workdir,
)
from builder.dockerfile.plan import plan_layers
from builder.dockerfile.shell import Command, Export, Statement, Var
from builder.dockerfile.source_tool import CARGO_CACHE, METADATA_ONLY
from builder.dockerfile.sources import source_stage, source_stage_name
from builder.dockerfile.system import SYSTEM, apt_install
from builder.errors import BadInput
from builder.resolve.sources.metadata import VERSIONS_FROM_GIT
from builder.spec.embedded import checkout_mount
from builder.spec.fields import Arch, name_of
from builder.spec.lock import Lock, LockedPackage, asker_of
from builder.spec.platform import Base

TOOLCHAIN = "toolchain"

_FOR_RULES = "build_requirements"
# Requirements of this size, such as torch, come from the image's own layers and are not installed twice.
_SHARED_ABOVE_BYTES = 100 * 2**20


def toolchain_packages(locks: Sequence[Lock], base: Base) -> list[str]:
    """Returns the Debian packages that the locks' trees need for their builds."""
    trees = [package.tree for lock in locks for package in lock.packages if package.tree]
    return sorted({name for t in trees for name in (*t.debian_packages, *(base.rust if t.rust else ()))})


def source_stages(
    arches: Mapping[Arch, Stages], base: Base, wheels: Sequence[str]
) -> Iterator[dict[Arch, Stage]]:
    """Yields the stages of all source builds in order. `wheels` names the stages with the locked wheels."""
    built = {(p.name, arch): p for arch, each in arches.items() for p in each.lock.packages if p.source}
    if by_rule := {arch: arches[arch] for (_, arch), package in built.items() if not package.tree}:
        yield {
            arch: each.build_requirements(_FOR_RULES, each.lock.build_packages, each.lock.packages)
            for arch, each in by_rule.items()
        }
    if packages := toolchain_packages([each.lock for each in arches.values()], base):
        note = "Compilers for source trees. The image does not get them."
        yield dict.fromkeys(arches, Stage(TOOLCHAIN, SYSTEM, apt_install(packages), note=note))
    for name in sorted({name for name, _ in built}):
        found = {arch: built[name, arch] for arch in arches if (name, arch) in built}
        if all(package.tree for package in found.values()):
            pairs = {
                a: _tree_stages(arches[a], p, TOOLCHAIN if packages else SYSTEM) for a, p in found.items()
            }
            yield {arch: requirements for arch, (requirements, _) in pairs.items()}
            yield {arch: build for arch, (_, build) in pairs.items()}
        else:
            below = ["venv", *wheels, _FOR_RULES]
            yield {a: source_stage(arches[a].layout, arches[a].context, p, below) for a, p in found.items()}


def metadata_stage(dockerfile: Dockerfile, package: LockedPackage) -> Stage:
    """Returns the tree's stage, changed to leave its back end's METADATA in place of a wheel."""
    build = next(stage for stage in dockerfile.stages if stage.name == source_stage_name(package))
    *before, run = build.instructions
    assert isinstance(run, Run)
    asking = replace(run, statements=(Export(METADATA_ONLY, "1"), *run.statements))
    return replace(build, instructions=(*before, asking))


def _tree_stages(stages: Stages, package: LockedPackage, parent: str) -> tuple[Stage, Stage]:
    """Returns the stage with the build's requirements, and the one that builds."""
    lock, context, tree, recipe = stages.lock, stages.context, package.tree, package.source
    assert tree
    assert recipe
    needed, shared = _build_environment(lock, package), []
    if stages.layout.spec.stack.as_found:  # A copy of an environment does not say what requires what.
        needed |= {each.name: each for each in lock.packages if not each.source}
    for layer in plan_layers(stages.layout.spec.image, lock):
        if sum(each.size for each in layer.packages if each.name in needed) > _SHARED_ABOVE_BYTES:
            shared.append(f"layer-{layer.name}")
            needed = {name: each for name, each in needed.items() if each not in layer.packages}
    requirements = stages.build_requirements(f"{_FOR_RULES}_{package.name}", list(needed.values()))

    archive = context.file(lock.target.arch, package)
    mounts: list[Mount] = [context.tool("source_tool.py", "source.py"), archive]
    options = ["--sha256", package.sha256, "--version", package.version]
    options += ["--subdirectory", f"./{tree.subdirectory}"] if tree.subdirectory else []
    options += ["--tracked-files"] if VERSIONS_FROM_GIT & set(map(name_of, recipe.build_requires)) else []
    if tree.editable:
        hook = context.tool("editable_hook.py", "editable_hook.py")
        mounts.append(hook)
        options += ["--editable", checkout_mount(package.name), hook.target]
    if tree.rust:
        cache = (f"gpubake-cargo-{package.name}-", Var("TARGETARCH"))
        mounts += [CacheMount(cache, CARGO_CACHE, locked=True), MIRRORS, CERTIFICATE]
    statements: tuple[Statement, ...] = (
        *(Export(name, value) for name, value in {"SOURCE_DATE_EPOCH": "0", **recipe.env}.items()),
        Command("python3", "source.py", archive.target, *options),
    )
    instructions: tuple[Instruction, ...] = (
        *(Copy("/out/", "/", stage=name, link=True) for name in ("venv", *shared, requirements.name)),
        Arg("TARGETARCH"),
        Env(stages.layout.paths()),
        Workdir(WORK),
        Run(statements, tuple(mounts), network=None if tree.rust else "none"),
    )
    network = "Cargo fetches its crates, and keeps what it compiled." if tree.rust else "It has no network."
    note = f"{package.name} is built from {tree.describe(package.sha256)}.\n{network}"
    return requirements, Stage(source_stage_name(package), parent, instructions, note=note)


def _build_environment(lock: Lock, package: LockedPackage) -> dict[str, LockedPackage]:
    """Returns the package's build requirements, with all that they require."""
    assert package.source
    locked = {each.name: each for each in (*lock.packages, *lock.build_packages)}
    names = list(dict.fromkeys(map(name_of, package.source.build_requires)))
    for name in names:
        if locked[name].source:
            raise BadInput(
                f"building {package.name} requires {name}, which is itself built from source",
                ways_out=[f"build a wheel of {name}, and pass it with --wheel"],
            )
        names += [n for n, each in locked.items() if name in map(asker_of, each.why) and n not in names]
    return {name: locked[name] for name in names}
