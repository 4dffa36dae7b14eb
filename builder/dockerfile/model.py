"""Dockerfile instructions as values.

Shell exists only inside `Run`: as plain words, or as a here-document that BuildKit hands over untouched.
Values are always quoted. Names and paths, for which a Dockerfile has no quoting, are checked instead.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from string import ascii_letters
from typing import Literal

from builder.dockerfile import shell
from builder.dockerfile.shell import Comment, Statement, Text, Var, checked_name, comment, parts, wrap
from builder.errors import BadInput

_BARE = re.compile(r"[A-Za-z0-9_./][A-Za-z0-9_./:@+!-]*")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_LONGEST_LINE = 65_000  # BuildKit refuses lines of 64 KiB.


@dataclass(frozen=True)
class Arg:
    name: str
    default: str | None = None

    def __str__(self) -> str:
        return f"ARG {checked_name(self.name)}" + ("" if self.default is None else f"={_value(self.default)}")


@dataclass(frozen=True)
class Env:
    values: Mapping[str, Text]

    def __str__(self) -> str:
        return _one_a_line("ENV", [f"{checked_name(k)}={_value(v)}" for k, v in self.values.items()])


@dataclass(frozen=True)
class Label:
    values: Mapping[str, str]

    def __str__(self) -> str:
        return _one_a_line("LABEL", [f"{_bare(k)}={_value(v)}" for k, v in self.values.items()])


@dataclass(frozen=True)
class Bind:
    """A file of the context, or of another stage."""

    source: Text
    target: str
    stage: str | None = None

    def __str__(self) -> str:
        origin = f"from={_bare(self.stage)}," if self.stage else ""
        return f"--mount={origin}source={_bare(self.source)},target={_bare(self.target)}"


@dataclass(frozen=True)
class CacheMount:
    id: Text
    target: str
    locked: bool = False

    def __str__(self) -> str:
        sharing = ",sharing=locked" if self.locked else ""
        return f"--mount=type=cache,id={_bare(self.id)},target={_bare(self.target)}{sharing}"


@dataclass(frozen=True)
class Secret:
    """A mounted secret, which reaches no layer, history entry or cache key."""

    id: str
    target: str | None = None
    public: bool = False
    """Whether users other than root can read it. apt downloads as one of those."""
    required: bool = False

    @property
    def path(self) -> str:
        return self.target or f"/run/secrets/{self.id}"

    def __str__(self) -> str:
        target = f",target={_bare(self.target)}" if self.target else ""
        options = (",mode=0444" if self.public else "") + (",required=true" if self.required else "")
        return f"--mount=type=secret,id={_bare(self.id)}{target}{options}"


Mount = Bind | CacheMount | Secret


@dataclass(frozen=True)
class Run:
    statements: tuple[Statement, ...]
    mounts: tuple[Mount, ...] = ()
    network: Literal["none"] | None = None
    stdin: str | None = None
    """Any text, for the one command to read. That command's words must need no quoting."""

    def __str__(self) -> str:
        flags = [f"--network={self.network}"] if self.network else []
        flags += map(str, dict.fromkeys(self.mounts))
        opening = [" ".join(["RUN", *flags[:1]]), *flags[1:]]
        commands = shell.chain(self.statements)
        if commands and self.stdin is None:
            return wrap(opening) + (" \\\n    " if flags else " ") + commands
        assert commands or self.stdin is None
        body = shell.script(self.statements) if self.stdin is None else self.stdin.rstrip("\n") + "\n"
        # dash drops a byte from a line that begins like the delimiter and goes on outside ASCII.
        risky = {line[0] for line in body.split("\n") if not line.isascii()}
        end = next((f"{first}OF" for first in f"E{ascii_letters}" if first not in risky), "EOF")
        while end in body:
            end += "_"
        reader = "" if self.stdin is None else f"{commands} "
        return wrap([*opening, f"{reader}<<'{end}'"]) + f"\n{body}{end}"


@dataclass(frozen=True)
class Copy:
    source: Text
    target: str
    stage: str | None = None
    link: bool = False
    """Whether the layer is independent of those below it, and so survives their changing."""
    mode: Literal["755"] | None = None

    def __str__(self) -> str:
        flags = ["--link"] if self.link else []
        flags += [f"--from={_bare(self.stage)}"] if self.stage else []
        flags += [f"--chmod={self.mode}"] if self.mode else []
        return " ".join(["COPY", *flags, _bare(self.source), _bare(self.target)])


@dataclass(frozen=True)
class Checkout:
    """A git repository at a commit, fetched by BuildKit."""

    url: str
    commit: str
    target: str

    def __str__(self) -> str:
        # BuildKit takes any other http address for a plain file.
        suffix = "" if self.url.startswith("git:") or self.url.endswith(".git") else ".git"
        address = f"{self.url.rstrip('/')}{suffix}#{self.commit}"
        if not re.fullmatch(r"[A-Za-z0-9_.:/~%+-]+#[0-9a-f]+", address):
            raise BadInput(f"the git address {self.url!r} cannot be written in a Dockerfile")
        return f"ADD --keep-git-dir=true {address} {_bare(self.target)}"


@dataclass(frozen=True)
class Workdir:
    path: str

    def __str__(self) -> str:
        return f"WORKDIR {_bare(self.path)}"


@dataclass(frozen=True)
class Exec:
    keyword: Literal["CMD", "ENTRYPOINT"]
    words: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.keyword} {json.dumps(self.words)}"


@dataclass(frozen=True)
class User:
    name: str

    def __str__(self) -> str:
        return f"USER {_bare(self.name)}"


Instruction = Arg | Env | Label | Run | Copy | Checkout | Workdir | Exec | User | Comment


@dataclass(frozen=True)
class Stage:
    name: str
    parent: Text
    instructions: tuple[Instruction, ...] = ()
    native: bool = False
    """Whether it runs on the build platform, whatever the target."""
    note: str = ""

    def __str__(self) -> str:
        platform = "--platform=$BUILDPLATFORM " if self.native else ""
        lines = [comment(self.note)] if self.note else []
        lines.append(f"FROM {platform}{_bare(self.parent)} AS {_bare(self.name)}")
        for each in self.instructions:
            lines.append("\n" + comment(each.text) if isinstance(each, Comment) else str(each))
        return "\n".join(lines)


@dataclass(frozen=True)
class Dockerfile:
    header: str
    args: tuple[Arg, ...]
    stages: tuple[Stage, ...]

    def __str__(self) -> str:
        # A first line of our own, or BuildKit could take the header's for a parser directive.
        header = comment(f"Written by `gpubake render`. Edit constraints/, not this file.\n\n{self.header}")
        text = "\n\n".join(filter(None, [header, "\n".join(map(str, self.args)), *map(str, self.stages)]))
        if max(len(line.encode()) for line in text.split("\n")) > _LONGEST_LINE:
            raise BadInput(f"a value is too long for a Dockerfile, whose lines end at {_LONGEST_LINE} bytes")
        return text + "\n"


def _one_a_line(keyword: str, pairs: list[str]) -> str:
    if not pairs:
        raise ValueError(f"{keyword} needs at least one value")
    return f"{keyword} " + (" \\\n" + " " * (len(keyword) + 1)).join(pairs)


def _bare(text: Text) -> str:
    if not _BARE.fullmatch("".join("x" if isinstance(part, Var) else part for part in parts(text))):
        raise BadInput(f"{text!r} cannot be a name or a path in a Dockerfile")
    return _value(text)[1:-1]


def _value(text: Text) -> str:
    escaped = []
    for part in parts(text):
        if isinstance(part, Var):
            escaped.append(f"${{{part.name}}}")
        elif _CONTROL.search(part):
            raise BadInput(f"{part!r} has a line break or control character, which a Dockerfile cannot hold")
        else:
            escaped.append(re.sub(r'[\\"$]', r"\\\g<0>", part))
    return '"' + "".join(escaped) + '"'
