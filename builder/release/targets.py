"""Which targets make up a release, and on which machine each is built."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from builder.engine.engine import Engine
from builder.errors import BadInput
from builder.host import emulation
from builder.host.connect import Connection
from builder.spec.fields import ARCHES, Arch
from builder.spec.model import Spec
from builder.spec.select import NO_GPU, Choice
from builder.spec.target import Target, parse_arch

Select = Callable[[Choice], Target]


def release_choices(spec: Spec, choice: Choice, select: Select) -> dict[Target, Choice]:
    """Returns the release's matrix, narrowed by --arch and --gpu: each target with its choice."""
    arch = parse_arch(choice.arch) if choice.arch else None
    sample = select(choice if arch or choice.gpu else replace(choice, gpu=NO_GPU))
    shapes = [shape for shape in _matrix_entries(spec, sample) if arch in (None, shape[0])]
    if sample.gpu and choice.gpu:
        shapes = [(each, sample.gpu) for each in spec.gpus[sample.gpu].arch if arch in (None, each)]
    elif choice.gpu:
        shapes = [shape for shape in shapes if shape[1] == NO_GPU]
    if not shapes and arch:  # Outside the matrix, and asked for by name.
        shapes = [(arch, sample.gpu or NO_GPU)]
    if not shapes:
        raise BadInput(f"every image of {sample.family} is for a particular GPU", ways_out=["pass --arch"])
    chosen: dict[str, tuple[Target, Choice]] = {}
    for shape_arch, gpu in shapes:
        narrowed = replace(choice, arch=shape_arch, gpu=gpu)
        target = select(narrowed)
        chosen.setdefault(target.name, (target, narrowed))
    return dict(chosen.values())


def _matrix_entries(spec: Spec, sample: Target) -> list[tuple[str, str]]:
    """Returns (architecture, GPU) pairs. With no matrix: each CPU, plain and with its default GPU."""
    release = spec.releases.get(sample.release)
    entries = [entry for entry in (release.matrix if release else ()) if entry.cuda == sample.cuda]
    if entries:
        return [(arch, entry.gpu or NO_GPU) for entry in entries for arch in entry.arch]
    defaults = [(gpu.default_for, name) for name, gpu in spec.gpus.items() if gpu.default_for]
    return [*((arch, NO_GPU) for arch in ARCHES), *defaults]


def families(targets: Iterable[Target]) -> dict[str, list[Target]]:
    """Groups the targets that share an index by their family's name, in the index's order."""
    grouped: dict[str, list[Target]] = {}
    for target in sorted(targets, key=lambda each: (each.family, each.arch)):
        grouped.setdefault(target.family, []).append(target)
    return grouped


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
