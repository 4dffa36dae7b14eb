"""From an installer's or a registry's refusal to what can be had."""

import re
from collections.abc import Iterator

from packaging.utils import canonicalize_name
from packaging.version import Version

from builder.inventory.builds import major_of, matches_any, tagged_cuda
from builder.inventory.model import Installed
from builder.spec.environment import parse_requirement
from builder.tickets.clues import image_package
from builder.tickets.symptoms.ticket import Cause, Ticket
from builder.tickets.symptoms.wording import Sighting

_LONGEST_EXPLANATION = 60
# What uv concludes repeats its premises under other names.
_CONCLUSION = re.compile(r"we can conclude that .{0,400}?(?:\. |$)")
_DEPENDS = re.compile(
    r"(?:(?<!\S)(?P<name>[a-z][\w.-]{0,99})(?:\[[\w,]+\])?(?P<version>[ =<>~!]{1,2}\d\S{0,60})? depends on|"
    r"the user requested(?: \(constraint\))?|you require|your project depends on) "
    r"(?P<needed>[a-z][\w.-]{0,99})(?:\[[\w,]+\])?"
    r"(?P<range>(?:[=<>~!]{1,2}\d[\w.+*]*(?:,| and (?=[<>!]))?){0,4})",
    re.I,
)


def solved_install(ticket: Ticket, cuda: str | None, release: str | None = None) -> str | None:
    """Returns the commands that install a locked set for this CUDA, or None if the project has none.

    It is for `release` if that has a lock, or else for the default release, or the newest that has one.
    """
    spec, arch, gpu = ticket.spec, ticket.inventory.arch, ticket.inventory.gpu
    name, cuda = spec.stack.name, cuda or spec.stack.cuda
    locked = {
        (entry.cuda == cuda, number == release, number == spec.stack.release, Version(number)): entry
        for number, each in spec.releases.items()
        for entry in reversed(each.matrix)
        if major_of(entry.cuda) == major_of(cuda) and arch in (None, *entry.arch) and entry.gpu in (None, gpu)
    }
    if not (locked and any(name in line.text.lower() for line in ticket.paste.lines)):
        return None
    number, entry = max(locked)[-1], locked[max(locked)]
    target = f"--cuda {entry.cuda} --arch {arch or entry.arch[0]} --gpu {entry.gpu or 'none'}"
    return (
        f"{name} {number} is solved for CUDA {entry.cuda}. In a fresh environment: gpubake export --release "
        f"{number} {target} --format requirements -o solved.txt && pip install --no-deps -r solved.txt"
    )


def explain_conflict(cause: Cause, sighting: Sighting, ticket: Ticket) -> Cause | None:
    numbers = range(sighting.line, sighting.line + _LONGEST_EXPLANATION)
    text = _CONCLUSION.sub("", " ".join(word for n in numbers for word in ticket.text(n).split()))
    askers: dict[str, dict[str, str]] = {}
    for match in _DEPENDS.finditer(text):
        asker = canonicalize_name(match["name"]) if match["name"] else ""
        who = f"{asker} {(match['version'] or '').strip(' =')}".strip() if asker else "the command"
        needed = canonicalize_name(match["needed"])
        askers.setdefault(needed, {}).setdefault(asker, f"{who} needs {needed}{match['range'].rstrip(',.')}")
    contested = max(askers, key=lambda name: len(askers[name]), default=None)
    if contested is None:
        return cause
    sides = askers[contested]
    asked = {
        str(canonicalize_name(each.name)): next((s.version for s in each.specifier if s.operator == "=="), "")
        for command in ticket.clues.commands
        for each in command.requirements
    }
    chains = list(_chains(asked, set(sides) - set(asked), ticket))
    stack = ticket.spec.stack.name
    cuda = ticket.clues.get("wanted_cuda") or ticket.context.cuda
    # A lock has nobody else's packages, so it answers only a conflict within the GPU stack.
    on_gpu = any(ticket.spec.component_of(name) for name in (contested, *sides) if name != stack)
    solved = solved_install(ticket, cuda, asked.get(stack)) if stack in {*asked, *sides} and on_gpu else None
    return cause.refined(
        message="the requirements conflict: "
        + "; ".join([*(text for _, text in chains), *sides.values()][:5]),
        packages=dict.fromkeys([*(name for name, _ in chains), *sides, contested]),
        fix=solved or f"take versions that agree on {contested}, or use separate environments",
        lines=tuple(n for n in numbers if contested in canonicalize_name(ticket.text(n)))[:2],
    )


def _chains(asked: dict[str, str], indirect: set[str], ticket: Ticket) -> Iterator[tuple[str, str]]:
    """Yields each package that the command names and that brings in a side of the conflict, with a phrase."""
    for name, version in asked.items() if indirect else ():
        package = Installed(name=name, version=version)
        for text in ticket.finder.described(package, ticket.releases.target).requires or ():
            needed = parse_requirement(text)
            if needed and not needed.marker and canonicalize_name(needed.name) in indirect:
                yield name, f"{name} {version} needs {canonicalize_name(needed.name)}{needed.specifier}"


def explain_no_wheel(cause: Cause, sighting: Sighting, ticket: Ticket) -> Cause | None:
    wanted = parse_requirement(sighting.values.get("requirement", "").partition(";")[0])
    if wanted is None:
        return cause
    name = str(canonicalize_name(wanted.name))
    exact = next((each.version for each in wanted.specifier if each.operator == "=="), "")
    cuda = tagged_cuda(exact) or ticket.clues.get("wanted_cuda") or ticket.wanted_cuda
    used = [url for command in ticket.clues.commands for url in command.indexes]
    for index in ticket.spec.indexes.values():
        url = index.url.replace("{cuda}", "cu" + (cuda or "NNN").replace(".", ""))
        elsewhere = "+" in exact or not index.fallback
        if elsewhere and matches_any(name, index.packages) and not any(url in each for each in used):
            message = f"{name}{wanted.specifier} is not on the index that was asked"
            return cause.refined(message=message, packages=(name,), fix=f"add --extra-index-url {url}")
    return cause.refined(
        message=f"the index has no {name}{wanted.specifier} for {ticket.python} "
        f"on {ticket.inventory.arch or 'this machine'}",
        packages=(name,),
        lines=ticket.lines_of("python"),
        candidates=cause.candidates,
        ask=cause.ask,
    )


def explain_image_tag(cause: Cause, sighting: Sighting, ticket: Ticket) -> Cause | None:
    repository, _, tag = (ticket.clues.get("image") or "").rpartition(":")
    package = image_package(repository.lower(), ticket.spec)
    match = re.fullmatch(r"(v?)(\d+(?:\.\d+){1,4})([.-]?(?:post|rc)\.?\d+)?(-.*)?", tag, re.I)
    if not (package and match):
        return cause
    release = Version(match[2]).release
    release = (*release, 0)[:3] if not any(release[3:]) else release
    spelt = str(Version(".".join(map(str, release)) + (match[3] or "")))
    right = f"{'v' if package != ticket.framework else ''}{spelt}{match[4] or ''}"
    if right.lower() == tag.lower():
        return cause
    return cause.refined(
        severity="error",
        message=f"there is no tag {tag} of {repository}: the release is spelt {spelt}",
        packages=(package,),
        fix=f"use {repository}:{right}, and pin it by digest with `gpubake pin`",
        lines=ticket.lines_of("image"),
    )
