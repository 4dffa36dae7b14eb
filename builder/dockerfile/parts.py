"""An image cut into parts that can be built one after another.

Their stages only fill BuildKit's cache for the image's own, so no rendered Dockerfile has them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from builder.dockerfile.context import Context
from builder.dockerfile.layers import INSTALLER
from builder.dockerfile.model import Bind, Copy, Dockerfile, Run, Stage, Workdir
from builder.dockerfile.system import SYSTEM


@dataclass(frozen=True)
class Part:
    """Neighbouring layers of an image."""

    name: str
    """That of its top layer's stage."""
    stages: frozenset[str]
    """All that it needs above the installer. No other part needs any of them."""
    alone: Stage
    """Its layers, with nothing below."""
    so_far: Stage
    """The image as far up as its last layer."""


def divide(context: Context) -> list[Part]:
    """For one architecture. Layers share a part only if a stage of one reads a stage of another."""
    runs: list[tuple[int, frozenset[str]]] = []  # Each one's first layer, and its stages.
    for start, layer in enumerate(_layers(context)):
        needed = _needed(context, [layer])
        while any(needed & earlier for _, earlier in runs):
            start, earlier = runs.pop()
            needed |= earlier
        runs.append((start, needed))
    starts = [start for start, _ in runs]
    return [_part(context, *span) for span in pairwise([*starts, len(_layers(context))])]


def undivided(context: Context) -> Part:
    return _part(context, 0, len(_layers(context)))


def with_parts(context: Context, parts: Sequence[Part]) -> Dockerfile:
    """The image is still the last stage, and so the default."""
    *stages, image = context.dockerfile.stages
    added = (stage for part in parts for stage in (part.alone, part.so_far))
    return replace(context.dockerfile, stages=(*stages, *added, image))


def _part(context: Context, start: int, end: int) -> Part:
    layers = _layers(context)[:end]
    # BuildKit installs a cached layer again, only to hash it, unless it remembers linking that layer to
    # something. Any prune makes it forget the links to a base image, but not those to this empty folder.
    # No other part or image has that folder: one that it had seen under another layer has the same cost.
    anchor = Workdir(f"/{context.checksum}-{start}")
    return Part(
        name=str(layers[-1].stage),
        stages=_needed(context, layers[start:]),
        alone=Stage(f"part-{start}", "scratch", (anchor, *layers[start:])),
        so_far=Stage(f"first-{end}", SYSTEM, tuple(layers)),
    )


def _layers(context: Context) -> list[Copy]:
    return [each for each in context.dockerfile.stages[-1].instructions if isinstance(each, Copy)]


def _needed(context: Context, layers: Sequence[Copy]) -> frozenset[str]:
    stages = {each.name: each for each in context.dockerfile.stages if each.name not in (INSTALLER, SYSTEM)}
    found, waiting = set(), [str(layer.stage) for layer in layers]
    while waiting:
        if (name := waiting.pop()) in stages and name not in found:
            found.add(name)
            waiting += _read_by(stages[name])
    return frozenset(found)


def _read_by(stage: Stage) -> Iterator[str]:
    yield str(stage.parent)
    for instruction in stage.instructions:
        for each in instruction.mounts if isinstance(instruction, Run) else (instruction,):
            if isinstance(each, Bind | Copy) and each.stage:
                yield each.stage
