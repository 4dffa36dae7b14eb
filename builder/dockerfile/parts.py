"""An image cut into parts that can be built one after another.

Their stages only fill BuildKit's cache for the image's own, so no rendered Dockerfile has them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from builder.dockerfile.layers import INSTALLER
from builder.dockerfile.model import Bind, Copy, Dockerfile, Run, Stage, Workdir
from builder.dockerfile.system import SYSTEM


@dataclass(frozen=True)
class Part:
    """Neighbouring layers. It has more than one only if a stage of one reads a stage of another."""

    name: str
    """That of its top layer's stage."""
    stages: frozenset[str]
    """All that it needs above the installer. No other part needs any of them."""
    alone: Stage
    """Its layers, with nothing below."""
    so_far: Stage
    """The image as far up as its last layer."""


def divide(dockerfile: Dockerfile, checksum: str) -> list[Part]:
    """The Dockerfile is for one architecture. `checksum` is one that no other image has."""
    *stages, image = dockerfile.stages
    by_name = {stage.name: stage for stage in stages if stage.name not in (INSTALLER, SYSTEM)}
    copies = [each for each in image.instructions if isinstance(each, Copy)]
    runs: list[tuple[int, set[str]]] = []  # Each one's first layer, and its stages.
    for start, copy in enumerate(copies):
        needed = _needed(str(copy.stage), by_name)
        while any(needed & earlier for _, earlier in runs):
            start, earlier = runs.pop()
            needed |= earlier
        runs.append((start, needed))
    ends = [*(start for start, _ in runs[1:]), len(copies)]
    return [
        Part(
            name=str(copies[end - 1].stage),
            stages=frozenset(needed),
            # BuildKit installs a cached layer again, just to hash it, unless it remembers linking that layer
            # to something. Any prune makes it forget the links to a base image, but not those to this folder.
            alone=Stage(f"part-{start}", "scratch", (Workdir(f"/{checksum}-{start}"), *copies[start:end])),
            so_far=Stage(f"first-{end}", SYSTEM, tuple(copies[:end])),
        )
        for (start, needed), end in zip(runs, ends, strict=True)
    ]


def with_parts(dockerfile: Dockerfile, parts: Sequence[Part]) -> Dockerfile:
    """The image is still the last stage, and so the default."""
    *stages, image = dockerfile.stages
    added = (stage for part in parts for stage in (part.alone, part.so_far))
    return replace(dockerfile, stages=(*stages, *added, image))


def _needed(name: str, stages: Mapping[str, Stage]) -> set[str]:
    found, waiting = set(), [name]
    while waiting:
        if (name := waiting.pop()) in stages and name not in found:
            found.add(name)
            waiting += _read_by(stages[name])
    return found


def _read_by(stage: Stage) -> Iterator[str]:
    yield str(stage.parent)
    for instruction in stage.instructions:
        for each in instruction.mounts if isinstance(instruction, Run) else (instruction,):
            if isinstance(each, Bind | Copy) and each.stage:
                yield each.stage
