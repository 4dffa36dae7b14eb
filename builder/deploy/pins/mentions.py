"""What is found where a file names an image, and the edits that make it name another."""

import hashlib
import os.path
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from typing import Literal

from builder.deploy.reader.text import Span
from builder.registry.reference import ENROOT_SCHEME, Reference

Edits = dict[Span, str]
Consumer = Literal["docker", "enroot", "apptainer"]
"""The kind of program that reads a reference. They differ in how they take a digest."""

SHARED = "a part of it comes from a variable or an anchor that has other uses"


class CannotEdit(Exception):
    """Its message says why the file cannot hold the new reference."""


@dataclass(frozen=True)
class Mention(ABC):
    """An image whose name is known."""

    start: int
    reference: Reference
    _: KW_ONLY
    arch: str | None = None
    """The architecture that the file asks for, if it says."""
    consumer: Consumer = "docker"
    key: str = ""
    """In YAML, the dotted path of the key that holds the tag."""
    shared: frozenset[int] = frozenset()
    """Offsets whose text is used for something else too, and must stay."""
    no_tag: str = ""
    """Why its tag is not known, where a missing one does not mean `latest`."""

    @property
    @abstractmethod
    def spans(self) -> list[Span]:
        """The parts of the file that it is made of."""

    def anchors(self, edits: Edits) -> list[Span]:
        """Returns the YAML anchors that it still takes a part from after these edits."""
        return []

    def respelled(self, new: Reference) -> str:
        """Returns `new` as one string, written the way this mention is."""
        name = self.reference.name if new.full_name == self.reference.full_name else new.name
        return name + str(new).removeprefix(new.name)

    @abstractmethod
    def edits(self, new: Reference) -> Edits:
        """Returns the new text of each span that changes. Raises CannotEdit."""

    @property
    def written(self) -> str:
        return str(self.reference)


@dataclass(frozen=True, kw_only=True)
class WholeMention(Mention):
    """An image that is one string, though variables may supply parts of it."""

    runs: tuple[tuple[str, Span | None], ...]
    """Its pieces, each with its place if the file holds it as plain text."""
    digest_as_tag: bool = False
    """Whether a digest is written NAME:sha256:…, which is all that enroot 3 reads."""

    @property
    def written(self) -> str:
        return "".join(text for text, _ in self.runs)

    @property
    def spans(self) -> list[Span]:
        return [span for _, span in self.runs if span]

    def respelled(self, new: Reference) -> str:
        return self._name(new) + self._version(new)

    def _name(self, new: Reference) -> str:
        old = self.reference
        if new.full_name == old.full_name:
            return self.written[: len(self.written) - len(str(old)) + len(old.name)]
        scheme = ENROOT_SCHEME if self.written.startswith(ENROOT_SCHEME) else ""
        return scheme + (f"{new.host}#{new.path}" if "#" in self.written and new.host else new.name)

    def _version(self, new: Reference) -> str:
        if new.digest and self.digest_as_tag:
            return f":{new.digest}"
        if new.digest and self.consumer == "apptainer":
            return f"@{new.digest}"
        return str(new).removeprefix(new.name)

    def edits(self, new: Reference) -> Edits:
        after, starts = self.respelled(new), list(accumulate(len(text) for text, _ in self.runs[:-1]))
        tag_start = len(self._name(self.reference)) + 1
        in_tag = [self.written[start] for start in starts if start >= tag_start]
        if not self.reference.digest and (len(in_tag) > 1 or "".join(in_tag) in ("-", "_", ".")):
            raise CannotEdit("a variable gives a part of its tag, and a digest would silently override that")
        edges = [0, *(self._moved(start, new) for start in starts), len(after)]
        edits = {}
        for (text, span), start, end in zip(self.runs, edges, edges[1:], strict=False):
            if after[start:end] != text:
                if span is None:
                    raise CannotEdit("the part to change is set in .env, or is written with escapes")
                if span.start in self.shared or start >= end:
                    raise CannotEdit(SHARED)
                edits[span] = after[start:end]
        return edits

    def _moved(self, index: int, new: Reference) -> int:
        """Returns the place in the new string that matches the start of a run in the old one."""
        before, after = self.written, self.respelled(new)
        old_name, new_name = self._name(self.reference), self._name(new)
        landmarks = [(len(old_name), len(new_name)), *((before.find(c), after.find(c)) for c in "#@")]
        for old, now in landmarks:
            if min(old, now) >= 0 and index - old in (0, 1) and before[old : old + 1] == after[now : now + 1]:
                return now + index - old
        if index < len(old_name) and new_name.endswith(old_name[index:]):
            return len(new_name) - len(old_name) + index
        if index > len(old_name):
            kept = os.path.commonprefix([before[len(old_name) :], after[len(new_name) :]])  # noqa: RUF071
            if index <= len(old_name) + len(kept):
                return len(new_name) + index - len(old_name)
        elif new_name.startswith(old_name[:index]):
            return index
        raise CannotEdit("the new reference does not fit the variables that it is put together from")


@dataclass(frozen=True)
class LeftAlone:
    """Something in an image's place that a digest cannot be added to."""

    start: int
    written: str
    reason: str
    kind: Literal["unpinned", "exempt", "malformed"] = "unpinned"
    """`exempt` is for what no registry holds, or what is pinned elsewhere. It does not fail a check."""


Found = Mention | LeftAlone


def find_obstacles(mentions: Sequence[Mention], wanted: dict[Mention, Reference]) -> dict[Mention, str]:
    """Returns why each mention cannot become the wanted image. No digest needs to be known for that."""
    obstacles: dict[Mention, str] = {}
    edits: dict[Mention, Edits] = {}
    for mention, new in wanted.items():
        stand_in = hashlib.sha256(f"{new.full_name}:{new.version}".encode()).hexdigest()
        try:
            edits[mention] = mention.edits(new.pinned(new.digest or f"sha256:{stand_in}"))
        except CannotEdit as error:
            obstacles[mention] = str(error)
    users: defaultdict[Span, list[Mention]] = defaultdict(list)
    for mention in mentions:
        for span in (*mention.spans, *mention.anchors(edits.get(mention, {}))):
            users[span].append(mention)
    while clashing := {
        mention: "another image shares the part that would change"
        for span, group in users.items()
        if len(group) > 1 and len({edits.get(each, {}).get(span) for each in group}) > 1
        for mention in group
        if span in edits.get(mention, {})
    }:
        obstacles |= clashing
        edits = {mention: each for mention, each in edits.items() if mention not in clashing}
    return obstacles


def rewrite(text: str, edits: Edits) -> str:
    parts, done = [], 0
    for span, new in sorted(edits.items()):
        if span.start >= done:
            parts += [text[done : span.start], new]
            done = span.end
    return "".join([*parts, text[done:]])
