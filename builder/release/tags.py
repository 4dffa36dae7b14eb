"""A release's targets and their tags. Tags are set so that a rerun finishes an interrupted run."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import date
from typing import NamedTuple

from packaging.version import Version
from pydantic import ValidationError

from builder.errors import BadInput, Refused
from builder.registry.client import Registry
from builder.registry.manifest import Manifest
from builder.registry.reference import TAG, Reference
from builder.registry.series import Immutable, put_tag
from builder.spec.environment import parsed
from builder.spec.fields import ARCHES
from builder.spec.model import Spec
from builder.spec.publish import Publish
from builder.spec.select import NO_GPU, Choice
from builder.spec.target import Target, parse_arch

REVISION_DIGITS = 8


class Tag(NamedTuple):
    name: str
    fixed: bool
    """Whether it takes --force to move it."""


class TagMove(NamedTuple):
    tag: Tag
    manifest: Manifest


def release_targets(spec: Spec, choice: Choice, select: Callable[[Choice], Target]) -> list[Target]:
    """Returns the release's matrix, narrowed by --arch and --gpu.

    With no matrix, that is each CPU, plain and with its default GPU.
    """
    arch = parse_arch(choice.arch) if choice.arch else None
    sample = select(choice if arch or choice.gpu else replace(choice, gpu=NO_GPU))
    matrix = spec.releases[sample.release].matrix if sample.release in spec.releases else ()
    shapes = [
        (cpu, entry.gpu or NO_GPU) for entry in matrix if entry.cuda == sample.cuda for cpu in entry.arch
    ]
    if not shapes:
        shapes = [(cpu, NO_GPU) for cpu in ARCHES]
        shapes += [(gpu.default_for, name) for name, gpu in spec.gpus.items() if gpu.default_for]
    if sample.gpu and choice.gpu:
        shapes = [(cpu, sample.gpu) for cpu in spec.gpus[sample.gpu].arch]
    elif choice.gpu:
        shapes = [(cpu, gpu) for cpu, gpu in shapes if gpu == NO_GPU]
    if arch:  # It may be outside the matrix, since it was asked for by name.
        shapes = [(cpu, gpu) for cpu, gpu in shapes if cpu == arch] or [(arch, sample.gpu or NO_GPU)]
    if not shapes:
        raise BadInput(f"every image of {sample.family} is for a particular GPU", ways_out=["pass --arch"])
    by_name: dict[str, Target] = {}
    for target in (select(replace(choice, arch=cpu, gpu=gpu)) for cpu, gpu in shapes):
        by_name.setdefault(target.name, target)
    return list(by_name.values())


def index_order(target: Target) -> tuple[str, str]:
    return target.family, target.arch


def _fields(target: Target) -> dict[str, object]:
    return {
        "stack": target.stack,
        "release": re.sub(r"[+!]", "-", target.release),
        "cuda": target.cuda_tag,
        "cuda_major": target.cuda_major,
        "variant": target.suffix,
    }


def release_tags(
    publish: Publish, target: Target, revision: str | None, day: date, overrides: tuple[str, ...] = ()
) -> list[Tag]:
    """Returns the target's tags: a nightly's if there is a revision. `overrides` replace the templates."""
    templates = publish.nightly if revision else publish.release
    if overrides:
        try:
            templates = type(templates)(fixed=overrides)
        except ValidationError as error:
            raise BadInput(f"--tag: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    fields = _fields(target) | {"date": f"{day:%Y%m%d}", "revision": (revision or "")[:REVISION_DIGITS]}
    names = dict.fromkeys(template.format_map(fields) for template in (*templates.fixed, *templates.moving))
    fixed = {template.format_map(fields) for template in templates.fixed}
    tags = [Tag(name, name in fixed) for name in names]
    if not tags:
        raise BadInput(f"constraints/ gives a {'nightly' if revision else 'release'} no tag under [publish]")
    for tag in tags:
        if not re.fullmatch(TAG, tag.name):
            raise BadInput(f"{tag.name!r} cannot be a tag, which has at most 128 letters, digits, _, . and -")
    return tags


def previous_tag(publish: Publish, target: Target, nightly: bool, day: date, tags: list[str]) -> str | None:
    """Returns the tag to compare with: for a nightly the last nightly, else the highest earlier release."""

    def matching(templates: tuple[str, ...], field: str) -> list[tuple[str, str]]:
        open_fields = {"release": r"\d[\w.-]*", "date": r"\d{8}", "revision": "[0-9a-f]+"}
        open_fields[field] = f"({open_fields[field]})"
        fields = {name: re.escape(str(value)) for name, value in _fields(target).items()} | open_fields
        patterns = [
            each.replace(".", r"\.").format_map(fields) for each in templates if f"{{{field}}}" in each
        ]
        return [(match[1], tag) for each in patterns for tag in tags if (match := re.fullmatch(each, tag))]

    nightlies = [each for each in matching(publish.nightly.fixed, "date") if each[0] <= f"{day:%Y%m%d}"]
    if nightly and nightlies:
        return max(nightlies)[1]
    releases = [(parsed(text), tag) for text, tag in matching(publish.release.fixed, "release")]
    earlier = [(version, tag) for version, tag in releases if version and version <= Version(target.release)]
    return max(earlier)[1] if earlier else None


def require_distinct(tags: Iterable[tuple[str, Tag]]) -> None:
    """Raises if two families would get the same tag. Takes (family, tag) pairs."""
    owners: dict[str, str] = {}
    for family, tag in tags:
        if (other := owners.setdefault(tag.name, family)) != family:
            raise BadInput(
                f"{other} and {family} would both be tagged {tag.name}",
                ways_out=["put {variant} in each tag's template", "release one at a time"],
            )


def tag_taken(tag: Reference, digest: str, why: str) -> Refused:
    return Refused(
        f"{tag} is released already, and a release tag is not moved",
        details=[f"it is {digest}", why],
        ways_out=["pass --force to move it", "give this one another name with --tag"],
    )


def pending_moves(
    registry: Registry, repository: Reference, moves: Sequence[TagMove], force: bool
) -> list[TagMove]:
    """Returns the moves still to be made. Without `force`, raises if one would move a fixed tag."""
    left = []
    for move in moves:
        tag = repository.tagged(move.tag.name)
        now = registry.find_digest(tag)
        if now != move.manifest.digest:
            if now and move.tag.fixed and not force:
                raise tag_taken(tag, now, f"this release is {move.manifest.digest}")
            left.append(move)
    return left


def set_tags(
    registry: Registry, repository: Reference, moves: Sequence[TagMove], force: bool
) -> list[Immutable]:
    """Sets the tags in order, and returns the registry's refusals of moving tags.

    Registries cannot compare and swap. So each tag is read just before it is set, and all are read back.
    """
    stuck: dict[str, Immutable] = {}
    for move in pending_moves(registry, repository, moves, force):
        try:
            if pending_moves(registry, repository, [move], force):
                put_tag(registry, repository.tagged(move.tag.name), move.manifest)
        except Immutable as error:
            if move.tag.fixed:
                way_out = "give this release another name with --tag"
                raise Refused(error.message, details=error.details, ways_out=[way_out]) from None
            stuck[move.tag.name] = error
    if lost := pending_moves(registry, repository, [m for m in moves if m.tag.name not in stuck], force=True):
        raise Refused(
            f"something else moved {repository.tagged(lost[0].tag.name)} while this release was tagged",
            details=[f"this release is {lost[0].manifest.digest}"],
            ways_out=["find out what else pushes to this repository, and run again"],
        )
    return list(stuck.values())
