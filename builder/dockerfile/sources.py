"""The stages that build wheels from source, on the target platform and with no network.

As with pip, a build sees only what it requires, so that another package's upgrade does not repeat it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from builder.dockerfile import model
from builder.dockerfile.context import WORK
from builder.dockerfile.layers import CERTIFICATE, FINISH, INSTALLER, MIRRORS, Stages, source_stage_name
from builder.dockerfile.layout import Layout, plan_layers
from builder.dockerfile.model import Arg, Bind, CacheMount, Copy, Env, Instruction, Mount, Run, Stage, Workdir
from builder.dockerfile.shell import Command, Export, Statement, Var
from builder.dockerfile.source_tool import CARGO_CACHE, METADATA_ONLY, SOURCE
from builder.dockerfile.system import SYSTEM, apt_install
from builder.index.settings import default_index_url, index_variable
from builder.resolve.sources.metadata import VERSIONS_FROM_GIT
from builder.spec.direct import Direct
from builder.spec.embedded import checkout_mount
from builder.spec.fields import Arch, name_of
from builder.spec.lock import Lock, LockedPackage, LockedTree
from builder.spec.stack import GIT, MAIN_INDEX, SUPPLIED
from builder.spec.target import Base

TOOLCHAIN = "toolchain"

# Requirements of this size, such as torch, come from the image's own layers and are not installed twice.
_SHARED_ABOVE_BYTES = 100 * 2**20


def toolchain_packages(locks: Sequence[Lock], base: Base) -> list[str]:
    """Returns the Debian packages that the locks' source builds need."""
    trees = [package.tree for lock in locks for package in lock.packages if package.tree]
    return sorted({name for t in trees for name in (*t.debian_packages, *(base.rust if t.rust else ()))})


def source_stages(arches: Mapping[Arch, Stages], base: Base) -> Iterator[dict[Arch, Stage]]:
    """Yields the stages of all source builds, in order."""
    if packages := toolchain_packages([each.lock for each in arches.values()], base):
        note = "Compilers for source builds. The image does not get them."
        yield dict.fromkeys(arches, Stage(TOOLCHAIN, SYSTEM, apt_install(packages), note=note))
    for name in sorted({p.name for each in arches.values() for p in each.lock.packages if p.source}):
        built = {arch: p for arch, each in arches.items() if (p := each.lock.package(name)) and p.source}
        stages = {a: _stages(arches[a], p, TOOLCHAIN if packages else SYSTEM) for a, p in built.items()}
        for step in zip(*stages.values(), strict=True):
            if present := {arch: stage for arch, stage in zip(stages, step, strict=True) if stage}:
                yield present


def metadata_stage(dockerfile: model.Dockerfile, package: LockedPackage) -> Stage:
    """Returns the package's stage, changed to leave its back end's answers in place of a wheel."""
    build = next(stage for stage in dockerfile.stages if stage.name == source_stage_name(package))
    *before, run = build.instructions
    assert isinstance(run, Run)
    asking = replace(run, statements=(Export(METADATA_ONLY, "1"), *run.statements))
    return replace(build, instructions=(*before, asking))


def _stages(stages: Stages, package: LockedPackage, parent: str) -> tuple[Stage | None, Stage, Stage]:
    """Returns the stage that downloads an sdist, the one with the requirements, and the one that builds."""
    layout, context = stages.layout, stages.context
    tree, recipe = package.tree or LockedTree(), package.source
    assert recipe
    target, (shared, rest) = stages.lock.target, _split_requirements(stages, package)
    requirements = stages.build_requirements(f"build_requirements_{package.name}", rest)
    instructions: list[Instruction] = [
        *(Copy("/out/", "/", stage=name, link=True) for name in ("venv", *shared, requirements.name)),
        Arg("TARGETARCH"),
        Env(layout.paths()),
        Workdir(WORK),
    ]
    mounts: list[Mount] = [context.tool("source_tool.py", "source.py")]
    options, download = build_options(layout, package, layout.site_packages), None
    if package.index == GIT and package.repository and not stages.is_local(package):
        instructions.append(model.Checkout(*package.repository, str(SOURCE)))
    else:
        if stages.is_local(package):
            archive = context.file(target.arch, package)
        else:
            download = _download_stage(stages, package)
            archive = Bind(f"/out/{package.filename}", package.filename, stage=download.name)
        mounts.append(archive)
        options += archive_options(package, archive.target)
    mounts += [Bind(FINISH, FINISH)] if "--toolkit" in options else []
    if tree.editable:
        mounts.append(hook := context.tool("editable_hook.py", "editable_hook.py"))
        options += ["--editable", checkout_mount(package.name), hook.target]
    if tree.rust:
        cache = (f"gpubake-cargo-{package.name}-", Var("TARGETARCH"))
        mounts += [CacheMount(cache, CARGO_CACHE, locked=True), MIRRORS, CERTIFICATE]
    statements: tuple[Statement, ...] = (
        *(Export(name, value) for name, value in {"SOURCE_DATE_EPOCH": "0", **recipe.env}.items()),
        Command("python3", "source.py", *options),
    )
    instructions.append(Run(statements, tuple(mounts), network=None if tree.rust else "none"))
    origin = tree.describe(package.sha256) if tree.commit or package.index == SUPPLIED else package.filename
    network = "Cargo fetches its crates, and keeps what it compiled." if tree.rust else "It has no network."
    note = f"{package.name} is built from {origin}.\n{network}"
    return download, requirements, Stage(source_stage_name(package), parent, tuple(instructions), note=note)


def build_options(layout: Layout, package: LockedPackage, site_packages: str) -> list[str]:
    """Returns the options of source.py that say how to build, in a venv with this site-packages folder."""
    assert package.source
    target, options = layout.lock.target, ["--version", package.version]
    if package.tree and package.tree.subdirectory:
        options += ["--subdirectory", f"./{package.tree.subdirectory}"]
    if package.index == SUPPLIED and VERSIONS_FROM_GIT & set(map(name_of, package.source.build_requires)):
        options.append("--tracked-files")
    cuda, seen = layout.spec.cuda.get(target.cuda), [each.name for each in layout.lock.built_with(package)]
    if cuda and cuda.toolkit_root and layout.spec.support.compiler in seen and not target.base_toolkit:
        options += ["--toolkit", f"{site_packages}/{cuda.toolkit_root}"]
    return options


def archive_options(package: LockedPackage, archive: str) -> list[str]:
    """Returns the options of source.py that name the package's archive."""
    checked = [] if package.index == GIT else ["--sha256", package.sha256]
    return ["--tree" if package.index in (SUPPLIED, GIT) else "--sdist", archive, *checked]


def _split_requirements(stages: Stages, package: LockedPackage) -> tuple[list[str], list[LockedPackage]]:
    """Returns the image's own layers that a build uses, and the wheels that it needs besides."""
    needed, shared = {each.name: each for each in stages.lock.built_with(package)}, []
    for layer in plan_layers(stages.layout.spec.image, stages.lock):
        wanted = [each for each in layer.packages if each.name in needed]
        worth_it = len(wanted) == len(layer.packages) or sum(p.size for p in wanted) > _SHARED_ABOVE_BYTES
        if worth_it and all(needed[each.name] == each for each in wanted):
            shared.append(f"layer-{layer.name}")
            needed = {name: each for name, each in needed.items() if each not in wanted}
    return shared, list(needed.values())


def _download_stage(stages: Stages, package: LockedPackage) -> Stage:
    instructions: list[Instruction] = []
    if package.url:
        where = ["--url", Direct.parse(package.url).location]
    else:
        is_main = package.index == MAIN_INDEX
        variable = "PIP_INDEX_URL" if is_main else index_variable(package.index)
        instructions.append(Env({variable: default_index_url() if is_main else stages.index_url(package)}))
        where = ["--index", variable, package.name]
    with_mirrors = f'if [ -e {MIRRORS.path} ]; then . {MIRRORS.path}; fi; exec "$@"'
    fetch = ("python3", "fetch.py", f"/out/{package.filename}", *where)
    mounts = (stages.context.tool("fetch_tool.py", "fetch.py"), MIRRORS, CERTIFICATE)
    instructions.append(Run((Command("sh", "-euc", with_mirrors, "sh", *fetch),), mounts))
    return Stage(f"sdist-{package.name}", INSTALLER, tuple(instructions))
