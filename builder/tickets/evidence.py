"""Joining what a ticket lists, what its error lines prove, and what its story suggests."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from builder.inventory.builds import framework_name
from builder.inventory.harmless import shareable_line
from builder.inventory.model import Installed, Inventory
from builder.spec.model import Spec
from builder.spec.symptoms import MACHINE_FACTS
from builder.tickets.clues import Clues
from builder.tickets.paste.host import minor
from builder.tickets.paste.lines import Line
from builder.tickets.paste.model import Paste, same_release
from builder.tickets.paste.urls import public_url
from builder.tickets.symptoms.model import Sighting
from builder.tickets.symptoms.sightings import proved_versions

_MOST_LINES, _LONGEST_QUOTE = 6, 240
_URL = re.compile(r"(?<![\w+.-])[a-z][\w+.-]{0,20}://[^\s'\"]+", re.I)
_TITLES = {"arch": "the CPU is", "python": "Python is", "gpu": "the GPU is", "cuda": "CUDA is"}


@dataclass(frozen=True)
class Evidence:
    inventory: Inventory
    shown_at: Mapping[str, int]
    """For each package and fact, the number of the line that shows it."""
    guesses: tuple[str, ...] = ()


def with_public_urls(lines: Iterable[Line]) -> tuple[Line, ...]:
    """Returns the lines without URLs' credentials, so that a finding can name any of their addresses."""
    return tuple(line._replace(text=_URL.sub(lambda url: public_url(url[0]), line.text)) for line in lines)


def quoted_lines(paste: Paste, numbers: Sequence[int]) -> dict[int, str]:
    """Returns the first few of these lines in the ticket's order, shareable and cut to a readable length."""
    wanted = set(list(dict.fromkeys(numbers))[:_MOST_LINES])
    lines = (line for line in paste.lines if line.number in wanted)
    texts = {line.number: shareable_line(" ".join(line.text.split())) for line in lines}
    half = _LONGEST_QUOTE // 2
    return {n: t if len(t) <= _LONGEST_QUOTE else f"{t[:half]} ... {t[-half:]}" for n, t in texts.items()}


def with_proofs(evidence: Evidence, sightings: Iterable[Sighting]) -> Evidence:
    """Adds the versions and facts that error lines state. A version there is the one that really loaded."""
    packages, shown_at = dict(evidence.inventory.packages), dict(evidence.shown_at)
    facts: dict[str, Any] = {}
    for sighting in sightings:
        for name, version in proved_versions(sighting).items():
            if name not in packages or not same_release(packages[name].version, version):
                packages[name] = Installed(name=name, version=version, presumed=True)
                shown_at[name] = sighting.lines[-1]
        for fact in MACHINE_FACTS:
            value = sighting.values.get(fact, "")
            if minor(value) and not getattr(evidence.inventory, fact):
                facts[fact], shown_at[fact] = value if fact == "driver" else minor(value), sighting.line
    return Evidence(replace(evidence.inventory, packages=dict(sorted(packages.items())), **facts), shown_at)


def with_clues(evidence: Evidence, clues: Clues, spec: Spec) -> Evidence:
    """Adds each clue about something that the ticket does not state, with a guess that says so."""
    stated = evidence.inventory
    packages, guesses = dict(stated.packages), []
    shown_at = {fact: clue.line for fact, clue in clues.facts.items()} | dict(evidence.shown_at)
    for name, clue in clues.versions.items():
        twins = spec.components[part].packages if (part := spec.component_of(name)) else ()
        renamed = name in spec.needs_cuda | spec.groups.keys() and any(each in packages for each in twins)
        if not (name in packages or name in stated.absent or stated.complete or renamed):
            packages[name] = Installed(name=name, version=clue.value, presumed=True)
            shown_at[name] = clue.line
            guesses.append(f"{name} is {clue.value}, from line {clue.line}")
    found = {key: clues.facts.get(key) for key in ("arch", "python", "gpu", "driver", "toolkit", "glibc")}
    if framework_name(spec) not in packages:  # Its wheel brings its own CUDA, whatever else is said.
        found["cuda"] = clues.facts.get("image_cuda") or clues.facts.get("wanted_cuda")
    facts: dict[str, Any] = {}
    for key, hint in found.items():
        if hint and not getattr(stated, key):
            facts[key], shown_at[key] = hint.value, hint.line
            guesses.append(f"{_TITLES.get(key, f'the {key} is')} {hint.value}, from line {hint.line}")
    gpu = spec.gpus.get(facts.get("gpu", ""))
    if gpu and len(gpu.arch) == 1 and not stated.arch:
        facts.setdefault("arch", gpu.arch[0])
    return Evidence(
        replace(stated, packages=dict(sorted(packages.items())), **facts), shown_at, tuple(guesses)
    )
