"""Choosing the base and the system image of a build."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from builder.build.options import BuildOptions
from builder.build.system import SystemImage, SystemImages, open_system, with_tools
from builder.errors import BadInput, NetworkError
from builder.host import bootstrap, emulation
from builder.host.base import probe_base
from builder.host.bases_lock import BasesLock
from builder.host.connect import Connection
from builder.spec.fields import Arch
from builder.spec.model import Spec
from builder.spec.select import Choice, base_mismatch, declared_base, select_base, select_target
from builder.spec.target import Base, Target, host_arch, parse_arch

log = logging.getLogger(__name__)


def target_on_base(
    spec: Spec,
    bases: BasesLock,
    choice: Choice,
    connect: Callable[[Arch], Connection],
    system: str | None = None,
) -> tuple[Target, Base]:
    """Returns the target that `choice` asks for, and its base. Only an undeclared base needs an engine."""
    base = select_base(spec, choice)
    if base is None or (system and not choice.base):
        arch = select_target(spec, replace(choice, base=None, python=None)).arch
        if system:
            base = _base_of(spec, open_system(system, arch), system)
        else:
            engine = connect(arch).needed_for(f"probing the base {choice.base}", "declare it under [bases]")
            emulation.require(engine, arch)
            base = probe_base(engine, str(choice.base), arch, bases)
    return select_target(spec, choice, base), base


def base_for(connection: Connection, spec: Spec, bases: BasesLock, target: Target, typed: str | None) -> Base:
    """Returns the base that was typed, or else the declared one. It must fit the target."""
    if not typed:
        if base := declared_base(spec, target):
            return base
        wanted = f"Python {target.python} and glibc {target.glibc}"
        raise BadInput(f"no declared base has {wanted}, which the lock is for", ways_out=["pass --base"])
    if stand_in := re.match(rf"{bootstrap.REPOSITORY}:([a-z]+)-(?!{target.arch})", typed):
        # Stand-ins are made one architecture at a time, so the other one has a name of its own.
        typed, _ = bootstrap.stand_in(connection.engine, stand_in[1], target.arch)
    base = select_base(spec, Choice(base=typed)) or probe_base(connection.engine, typed, target.arch, bases)
    if problem := base_mismatch(base, target):
        raise BadInput(f"the base {base.reference} does not fit the lock: {problem}")
    return base


def tools_arch(connection: Connection, target: Target, options: BuildOptions) -> Arch:
    """Returns the CPU that installs the wheels: this machine's, or the builder's."""
    if options.via == "wheels":
        return host_arch()
    engine = connection.needed_for("--via dockerfile")
    native = [arches[0] for arches in engine.builder(options.builder).node_arches if arches] or [engine.arch]
    return target.arch if target.arch in native else parse_arch(native[0])


def system_for(
    connection: Connection, spec: Spec, target: Target, options: BuildOptions, bases: BasesLock, logs: Path
) -> SystemImage:
    """Returns the system image that was named, else the repository's, else the cached one or a new one."""
    image = spec.image_for(target)
    if options.system:
        system = open_system(options.system, target.arch)
        problem = base_mismatch(_base_of(spec, system, options.system), target)
        has = {*system.packages, *system.provides}
        missing = [name for name in image.packages if re.split("[=/:]", name)[0] not in has]
        if missing and not options.system_as_released:
            problem = problem or f"it lacks the Debian packages {', '.join(missing)}"
        if problem:
            raise BadInput(f"the system image {options.system} does not fit {target}: {problem}")
        return system
    base = base_for(connection, spec, bases, target, options.base)
    systems = SystemImages(connection, target.arch, options, bases, logs)
    if published := systems.published(image, base):
        return published
    system, arch = systems.ensure(image, base), tools_arch(connection, target, options)
    if arch == target.arch:
        return system
    try:
        base = base_for(connection, spec, bases, target.model_copy(update={"arch": arch}), options.base)
        native = replace(systems, arch=arch, options=replace(options, fresh_system=False))
        return with_tools(system, native.ensure(spec.image, base))
    except (BadInput, NetworkError) as error:
        log.warning("There is no %s system image to install wheels with: %s", arch, error.message)
        return system


def lent_tools(
    connection: Connection, spec: Spec, target: Target, options: BuildOptions, bases: BasesLock, logs: Path
) -> SystemImage | None:
    """Returns an existing system image for the CPU that installs the wheels. It changes no digest."""
    native = target.model_copy(update={"arch": tools_arch(connection, target, options)})
    with suppress(BadInput, NetworkError):
        if options.tools:
            tools = open_system(options.tools, native.arch)
            return tools if tools.python == target.python else None
        if options.repository and not options.system:
            base = base_for(connection, spec, bases, native, options.base)
            systems = SystemImages(connection, native.arch, options, bases, logs)
            return systems.published(spec.image_for(native), base)
    return None


def _base_of(spec: Spec, system: SystemImage, name: str) -> Base:
    """Returns the declared base with the system image's Python, glibc and toolkit, or else one like it."""
    if not (system.python and system.glibc):
        raise BadInput(f"{name} is not a system image: it has no python3, or is no Debian or Ubuntu")
    facts = (system.python, system.glibc, system.cuda)
    known = (spec.bases[spec.stack.base], *spec.bases.values())
    own = Base(reference=system.base, python=system.python, glibc=system.glibc, cuda=system.cuda)
    return next((each for each in known if (each.python, each.glibc, each.cuda) == facts), own)
