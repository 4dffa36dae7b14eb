"""Where each architecture is built: its engine and its builder."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from builder.engine.engine import Engine
from builder.host import emulation
from builder.host.connect import Connection
from builder.spec.fields import Arch


@dataclass(frozen=True)
class BuildMachine:
    connection: Connection
    builder: str | None

    def engine_for(self, arch: Arch) -> Engine | None:
        """Returns the engine, if there is one already and it can be made to run images of `arch`."""
        engine = self.connection.running
        if engine and not emulation.can_run(engine, arch) and emulation.why_unavailable(engine, arch):
            return None
        return engine


@dataclass(frozen=True)
class BuildMachines:
    """The Docker context and builder of each architecture, where the key None gives the default."""

    contexts: Mapping[Arch | None, str] = field(default_factory=dict)
    builders: Mapping[Arch | None, str] = field(default_factory=dict)
    _open: dict[tuple[str | None, str | None], BuildMachine] = field(default_factory=dict)

    def names(self, arch: Arch) -> tuple[str | None, str | None]:
        """Returns the names of the Docker context and the builder for `arch`."""
        context, builder = (named.get(arch, named.get(None)) for named in (self.contexts, self.builders))
        return context, builder

    def of(self, arch: Arch) -> BuildMachine:
        """Returns the machine for `arch`."""
        context, builder = names = self.names(arch)
        if names not in self._open:
            self._open[names] = BuildMachine(Connection(context=context), builder)
        return self._open[names]
