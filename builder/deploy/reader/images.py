"""The words of one file that stand where an image may, and the edits that make one name another image."""

import os.path
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any, Literal

from builder.deploy.reader.text import MIXED, LocatedText, Source, Span, Use
from builder.errors import BadInput
from builder.registry.reference import DIGEST, ENROOT_SCHEME, Reference

Edits = dict[Span, str]
Consumer = Literal["docker", "enroot", "apptainer"]
"""The kind of program that reads a reference. They differ in how they take a digest."""

SHARED = "a part of it comes from a variable or an anchor that has other uses"
MAX_SHOWN = 300
BUILT = "this file builds it"

_LOCAL_FILE = re.compile(r"^[/.~]|^[A-Za-z]:[\\/]|\.(sqsh|sif|squashfs)$|^[^:]*\.(tar|img|qcow2|iso)$")
_LOCAL_STORE = re.compile(r"(dockerd|podman|docker-daemon|docker-archive|oci-archive|oci-layout):/")
_NO_IMAGE = re.compile(
    r"[-+]?[\d_]*\.?\d+(e[-+]?\d+)?|\d+x[\da-f]+|\d{4}-\d\d-\d\d|true|false|yes|no|on|off|null|none|~|scratch|"
    r"|(?!docker://)[a-z][\w+.-]*://.*|data:\w+/.*|[^:]*\.(png|jpe?g|gif|webp|svg|bmp|tiff?|ico|avif)",
    re.IGNORECASE | re.DOTALL,
)
_VARIABLE = re.compile(
    r"(?m)^[ \t]*#.*|(?:\$\{\{\s*(?=env\.|matrix\.|inputs\.)|\$\{?[#!]?|\b(?=env\.|matrix\.|inputs\.))"
    r"(?:env\.)?((?:matrix|inputs)\.[\w.-]+|\w+)((?:##\*:|%:\*)\})?"
)
"""A comment, or a variable's name, and then whether its value is cut at the last colon."""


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


@dataclass(frozen=True)
class Candidate:
    """A word that stands where an image may."""

    word: LocatedText
    certain: bool = True
    """If not, it counts only when it has a tag or a digest."""
    consumer: Consumer = "docker"
    platform: str = ""
    key: str = ""
    no_tag: str = ""
    """Why a name without a tag does not mean `latest` here."""
    strict: bool = False
    """Whether a value that is no reference makes the whole file bad input."""


class Images:
    def __init__(self, source: Source, keys: Collection[str], shown: Callable[[str], str]) -> None:
        self.source, self.keys, self.shown = source, {plain_key(key) for key in keys}, shown
        self.names: set[str] = set()
        """The images that containers are started from, as written."""
        self.candidates: list[Candidate] = []
        self.found: list[Found] = []
        self.built: list[LocatedText] = []
        """The names that the file gives to images that it builds, tags or pushes."""
        self.strays: list[tuple[LocatedText, str, str]] = []
        """Other values, each with its key and the reason to give if it is an image after all."""
        self.echoes: list[LocatedText] = []
        """Words that follow an image, if the file pulls the same one: `docker save`'s, for example."""

    def names_image(self, key: str) -> bool:
        """Returns whether a key or a variable ends in one of the keys of images, as `BASE_IMAGE` does."""
        return not _endings(key).isdisjoint({*self.keys, "img"})

    def add(self, word: LocatedText, **details: Any) -> None:
        self.candidates.append(candidate := Candidate(word, **details))
        if candidate.certain:
            self.names.add(self.shown(word.value))

    def leave(self, word: LocatedText, reason: str, *, exempt: bool = False) -> None:
        self.found.append(self._left(word, reason, exempt=exempt))

    def note_override(self, tag: LocatedText) -> None:
        """Notes a tag that is handed to a chart as a parameter."""
        reason = "the image that this tag belongs to is named in a chart"
        if "@" not in tag.value:
            self.leave(tag.spelled(f"the tag {tag.value}"), reason)

    def note_setting(self, name: str, value: LocatedText) -> None:
        """Notes a variable's value, which is an image if the variable's name says so."""
        if ":" in value.value and self.names_image(name):
            self.add(value.through(Use(-1, name)), certain=False)
        elif ":" in value.value:
            self.strays.append((value, name, f"nothing shows that {name} is pulled; name it with --key"))

    def note_argument(self, word: LocatedText, key: str, reason: str) -> None:
        """Notes a word that may be NAME=IMAGE, or an image in a place that is not known to hold one."""
        name = re.match(r"(?:([\w./-]+)=)?", word.value)
        value = word.cut(name.end() if name else 0).strip()
        if name and name[1] and self.names_image(name[1]):
            self.add(value, certain=False)
        self.strays.append((value, key, reason))

    def finish(self) -> list[Found]:
        """Returns what was found, in the file's order."""
        built = {_identity(self.shown(word.value)) for word in self.built}
        pulled = {each.word.value for each in self.candidates}
        self.candidates += [Candidate(word, certain=False) for word in self.echoes if word.value in pulled]
        texts = [(_bare(each.word.strip(), each.consumer), each) for each in self.candidates]
        read = [(text, result) for text, each in texts if (result := self._read(text, each, built))]
        shared = frozenset(self._shared([text for text, _ in read]))
        # All mentions of the same text have to agree on its spelling.
        mentions = [each for _, each in read if isinstance(each, Mention)]
        consumers = {each.start: each.consumer for each in mentions if each.consumer != "docker"}
        found: list[Found] = []
        for _, each in read:
            consumer: Consumer = consumers.get(each.start, "docker")
            found += [replace(each, shared=shared, consumer=consumer) if isinstance(each, Mention) else each]
        found += self.found
        taken = {span.end for each in found if isinstance(each, Mention) for span in each.spans}
        names = {each.reference.name for each in found if isinstance(each, Mention)}
        for word, key, reason in self.strays:
            hinted = word.value.rpartition(":")[0] in names or re.search("(?i)image|container", key)
            if is_tagged(word.value) and (has_host(word.value) or (hinted and "/" in word.value)):
                end = word.cut(len(word.value) - 1).first.offset + 1
                if end not in taken and _identity(word.value) not in built and "@" not in word.value:
                    found.append(self._left(word, reason))
                    taken.add(end)
        return sorted(dict.fromkeys(found), key=lambda each: each.start)

    def _shared(self, texts: list[LocatedText]) -> Iterator[int]:
        """Yields the offsets of the parts of images that come from a variable with other uses."""
        followed = {use.offset for text in texts for mark in text.marks for use in mark.uses}
        uses = [use for use in _VARIABLE.finditer(self.source.text) if use[1]] if followed else []
        elsewhere = {MIXED.name, *(use[1] for use in uses if use.start() not in followed)}
        taken_apart = {use[1] for use in uses if use[2]}
        for text in texts:
            for mark in text.marks:
                # A variable that holds the whole reference still holds one afterwards.
                partial = {use.name for use in mark.uses if any(use not in m.uses for m in text.marks)}
                if partial & elsewhere or any(use.name in taken_apart for use in mark.uses):
                    yield mark.offset

    def _left(self, word: LocatedText, reason: str, *, exempt: bool = False) -> LeftAlone:
        written = " ".join(self.shown(word.value[:MAX_SHOWN]).split())
        start = next((use.offset for use in reversed(word.first.uses) if use.offset >= 0), word.first.offset)
        written = re.sub(r"[^\s/]*:[^\s/]*@(?!sha256:|\$)", "***@", written)
        return LeftAlone(start, written, reason, "exempt" if exempt else "unpinned")

    def _read(self, text: LocatedText, candidate: Candidate, built: set[str]) -> Found | None:
        value, word = self.shown(text.value), candidate.word
        has_variable_tag = re.match(r"[\w.:-]+[/#][\w./-]+:\S*[$]", value)
        if not (candidate.certain or has_variable_tag or is_tagged(value)):
            return None
        if _identity(value) in built:
            return self._left(word, BUILT, exempt=True)
        if _LOCAL_STORE.match(value):
            return self._left(word, "it is in a local store", exempt=True)
        if _NO_IMAGE.fullmatch(value):
            return None
        if _LOCAL_FILE.search(value):
            return self._left(word, "it is a local file", exempt=True)
        if not text.known or re.search(r"[${}%<`]", value):
            if re.search(f"[@:]{DIGEST}$", value):
                reason = "it has a digest, but its name is not known, so it cannot be looked up"
                return self._left(word, reason, exempt=True)
            if re.search(r"(?<!\$)\{[{%]", value):
                return self._left(word, "it is filled in by a template")
            return self._left(word, "it is put together from variables whose values this file does not give")
        try:
            reference = Reference.parse(value)
        except BadInput as error:
            if candidate.strict and not any(mark.uses for mark in text.marks):
                return LeftAlone(word.first.offset, "", error.message, "malformed")
            return self._left(word, error.message) if candidate.certain else None
        runs = tuple((r.value, r.span if r.first.source is self.source else None) for r in text.runs())
        arch = re.fullmatch(r"linux/(amd64|arm64)(/v\d)?", candidate.platform)
        return WholeMention(
            start=runs[-1][1].start if runs[-1][1] else self._left(word, "").start,
            runs=runs,
            reference=reference,
            arch=arch[1] if arch else None,
            consumer=candidate.consumer,
            key=candidate.key,
            digest_as_tag=bool(reference.digest) and "@" not in value,
            no_tag="" if reference.tag or reference.digest else candidate.no_tag,
        )


def is_tagged(value: str) -> bool:
    """Returns whether a value has the shape of NAME:TAG or NAME@DIGEST, and not of HOST:PORT or a time."""
    return bool(
        re.fullmatch(r"(docker://)?[a-z0-9][\w.:/#-]*(:\w[\w.-]*|@sha256:\w+)", value)
        and not re.fullmatch(r"[\d:.]+|[\w.-]+:\d{4,5}|sha256:\w+|(?!docker:)\w+://.*", value)
    )


def has_host(value: str) -> bool:
    """Returns whether a name starts with a registry's host. Those of git hosting do not count."""
    host = r"(?!git(hub|lab)\.com/)([\w-]+(\.[\w-]+)+|localhost)(:\d+)?"
    return bool(re.match(rf"(docker://)?{host}[/#]\w", value))


@cache
def _endings(key: str) -> frozenset[str]:
    words = re.findall(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+(?![a-z])", key)[-8:]
    words = words[:-1] if words and words[-1].lower() in ("name", "ref", "uri", "url") else words
    return frozenset("".join(words[start:]).lower() for start in range(len(words)))


@cache
def plain_key(key: str) -> str:
    return re.sub(r"[-_]", "", key).strip().lower()


def _identity(value: str) -> str:
    """Returns the same string for every spelling of an image."""
    try:
        reference = Reference.parse(value)
    except BadInput:
        return re.sub(r"[{}\s]", "", value)
    return f"{reference.full_name}:{reference.version}"


def _bare(text: LocatedText, consumer: Consumer) -> LocatedText:
    """Returns the text without the prefixes that an edit never touches."""
    prefix = r"docker-image://" + (r"|(docker://)?[^@/#]+@(?!sha256:)" if consumer == "enroot" else "")
    if match := re.match(prefix, text.value):
        return text.cut(match.end())
    if text.value.startswith(ENROOT_SCHEME) and text.runs()[0].value == ENROOT_SCHEME != text.value:
        return text.cut(len(ENROOT_SCHEME))
    return text
