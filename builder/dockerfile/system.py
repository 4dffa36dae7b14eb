"""The stages that apt fills: the system image, and the tools that assemble layers on the build platform."""

from builder.dockerfile.model import Arg, CacheMount, Dockerfile, Instruction, Run, Secret, Stage
from builder.dockerfile.shell import Command, Comment, Export, Var
from builder.host.apt_settings import APT_SECRETS
from builder.layers.recipe import PATCHER
from builder.spec.image import Image
from builder.spec.target import Base

SYSTEM = "system"
TOOLS = "tools"
BASE = "BASE"

_CACHE = "/var/cache/apt-mount"
_APT = ("-o", f"Dir::Cache={_CACHE}", "-o", f"Dir::State::Lists={_CACHE}/lists")
_SECRETS = tuple(Secret(name, target, public=True) for name, target in APT_SECRETS.items())


def system_packages(image: Image, base: Base) -> list[str]:
    return sorted({*base.packages, *image.packages})


def system_stage(image: Image, base: Base) -> Stage:
    note = "The base plus Debian packages. gpubake builds this once, and then passes it in by digest."
    return Stage(SYSTEM, Var(BASE), apt_install(system_packages(image, base)), note=note)


def tools_stage(image: Image, base: Base) -> Stage:
    packages = sorted({*base.packages, *({PATCHER} & set(image.packages))})
    note = (
        "Wheels are unpacked on the build platform, so another architecture costs no emulation.\n"
        "Bytecode does not depend on the CPU, only on this being the same Python."
    )
    install = (
        Command("apt-get", "update", "--error-on=any"),
        Command("apt-get", "install", "--yes", "--no-install-recommends", "--", *packages),
    )
    instructions = (Arg("DEBIAN_FRONTEND", "noninteractive"), Run(install, _SECRETS)) if packages else ()
    return Stage(TOOLS, Var(BASE), instructions, native=True, note=note)


def system_dockerfile(image: Image, base: Base) -> Dockerfile:
    """Returns the system image's own Dockerfile. Its base has no default, so no mirror changes the text."""
    return Dockerfile("The system image.", (Arg(BASE),), (system_stage(image, base),))


def apt_install(packages: list[str]) -> tuple[Instruction, ...]:
    """A change to this text changes `system_key`, and so builds every system image again."""
    if not packages:
        return ()
    cache = CacheMount(("gpubake-apt-", Var("TARGETARCH")), _CACHE, locked=True)
    statements = (
        Export("DEBIAN_FRONTEND", "noninteractive"),
        Comment("Not apt's usual folders, which Debian's images empty after every install."),
        Command("mkdir", "-p", f"{_CACHE}/archives/partial", f"{_CACHE}/lists/partial"),
        Command("apt-get", *_APT, "update", "--error-on=any"),
        Command("apt-get", *_APT, "install", "--yes", "--no-install-recommends", "--", *packages),
        Command("rm", "-rf", "/var/log/apt", "/var/log/dpkg.log", "/var/cache/ldconfig/aux-cache"),
    )
    return Arg("TARGETARCH"), Run(statements, (cache, *_SECRETS))
