"""A tag's version and its variant, in anybody's scheme: v0.5.22-cu130-gb200, cu130-nightly-1a2b3c4."""

import re
from dataclasses import dataclass

_WORD = re.compile(r"x86_64|[^-_]+")
_VERSION = r"\d+(\.\d+)*(\.?(a|b|rc|post|dev)\d*)*"
_BUILD = re.compile(
    rf"v{_VERSION}|g?[0-9a-f]{{7,64}}|(alpha|beta|rc|post|dev)\.?\d*|latest|stable|nightly|main|master|sha",
    re.I,
)


@dataclass(frozen=True)
class TagParts:
    """Every word that is not recognised as a part of the version belongs to the variant."""

    tag: str
    version: tuple[re.Match[str], ...]
    variant: frozenset[str]

    @classmethod
    def of(cls, tag: str) -> "TagParts":
        words = list(_WORD.finditer(tag))
        numbered = any(re.fullmatch(f"v{_VERSION}", word[0]) for word in words)
        version: list[re.Match[str]] = []
        for word in words:
            # A later number is a variant's, as in 1.2-cuda-13.0, unless it counts builds, as in 1.2-3.
            first_number = not numbered and bool(re.fullmatch(_VERSION, word[0]))
            counter = word[0].isdecimal() and bool(version) and version[-1].end() + 1 == word.start()
            if first_number or counter or _BUILD.fullmatch(word[0]):
                version.append(word)
            numbered |= first_number
        return cls(tag, tuple(version), frozenset(word[0] for word in words if word not in version))

    def at_version_of(self, other: "TagParts") -> str:
        """Returns this variant's tag for the other's version."""
        if self.variant == other.variant:
            return other.tag
        new = [word[0] for word in other.version]
        if not self.version:
            return "-".join([*new, self.tag])
        if len(new) != len(self.version):
            new = ["-".join(new), *[""] * (len(self.version) - 1)]
        tag = self.tag
        for word, text in reversed(list(zip(self.version, new, strict=True))):
            tag = tag[: word.start() if text else max(0, word.start() - 1)] + text + tag[word.end() :]
        return tag.lstrip("-_")
