"""What a recipe sets and uses. It is read, never run."""

from dataclasses import dataclass, field
from typing import Any, Literal

from builder.deploy.recipes.text import Location
from builder.inventory.harmless import shareable

Kind = Literal["program", "path", "module"]


@dataclass(frozen=True)
class Flag:
    name: str
    values: tuple[str, ...]
    """Where `known` is off, these spell the unknown parts as the recipe does."""
    place: Location
    known: bool = True
    """Whether its values can be told without running the recipe."""
    attached: bool = False
    """Whether it is written as --name=value, or as a key."""
    off: bool = False
    """Whether it is a key set to false or null, which launchers leave out of the command."""

    def __str__(self) -> str:
        return " ".join([self.name, *self.values])

    def to_json(self) -> dict[str, Any]:
        values = [shareable(self.name, value) for value in self.values]
        return {"name": self.name, "values": values, **self.place._asdict()}


@dataclass
class Server:
    """A server command, or a table that gives its flags as keys."""

    place: Location
    flags: list[Flag] = field(default_factory=list)
    """Those of every branch."""


@dataclass(frozen=True)
class Need:
    """Something that the recipe uses inside the server's container."""

    kind: Kind
    name: str
    place: Location
    caveat: str = ""
    """Why the recipe may work without it."""
    guarded: bool = False
    """Whether the recipe looks for it first."""
    after: frozenset[str] = frozenset()
    """Earlier steps that may bring it: "apt", "pip", "requirements", "script", "PATH" or "PYTHONPATH"."""
    cause: str = ""
    """For a backend's module, the setting that selects it."""


@dataclass(frozen=True)
class UnreadPart:
    """A part that cannot be known without running the recipe."""

    place: Location
    message: str
    hides_flags: bool = True
    """Otherwise it can only hide programs, paths and modules."""


@dataclass
class Recipe:
    source: str
    servers: list[Server] = field(default_factory=list)
    needs: list[Need] = field(default_factory=list)
    unread: list[UnreadPart] = field(default_factory=list)
    installs: set[str] = field(default_factory=set)
    """The Debian and Python packages that it installs itself."""
    search_path: list[str] = field(default_factory=list)
    """The folders that it adds to PATH."""
    loose_flags: dict[str, Location] = field(default_factory=dict)
    """Flags that stand with no program that is known."""
    keys: dict[str, Location] = field(default_factory=dict)
    """Every YAML key, spelled as a flag."""
    settings: list[tuple[str, str, Location]] = field(default_factory=list)
    """Every YAML value outside the tables of flags, after its dotted path."""
    variables: dict[str, Location] = field(default_factory=dict)
    """The stack's own variables that it sets."""
    expanded: set[str] = field(default_factory=set)
    """Variables that the recipe itself reads, which may be no concern of the server's."""
    inherited: dict[str, Location] = field(default_factory=dict)
    """Variables that it reads without setting them or giving a default."""
    versions: dict[str, tuple[str, Location]] = field(default_factory=dict)

    @property
    def flags(self) -> list[Flag]:
        return list(dict.fromkeys(flag for server in self.servers for flag in server.flags))

    def summary(self) -> str:
        """Returns a phrase such as "1 server command (line 4) with 12 flags"."""
        places = [server.place for server in self.servers]
        lines = ", ".join(str(each.line if each.file == self.source else each) for each in places)
        where = f" (line{'s' * (len(places) > 1)} {lines})" if places else ""
        flags = sum(len({flag.name for flag in server.flags}) for server in self.servers)
        return f"{counted(len(places), 'server command')}{where} with {counted(flags, 'flag')}"

    def servers_json(self) -> list[dict[str, Any]]:
        return [
            server.place._asdict() | {"flags": [flag.to_json() for flag in server.flags]}
            for server in self.servers
        ]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
