"""What a recipe sets and uses. It is read, never run."""

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

from builder.checks.report import first_few
from builder.deploy.reader.text import LocatedText, Location
from builder.errors import BadInput
from builder.findings import Finding, Severity
from builder.inventory.builds import matches_any
from builder.inventory.harmless import shareable
from builder.registry.reference import Reference
from builder.spec.support import RecipeSources
from builder.surface.imports import Import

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
    after_model: bool = False
    """Whether its command has the model before the flags."""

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
    image: str = ""
    """The image that it runs in, as written. Empty if the file does not say."""
    is_override: bool = False
    """Whether it only changes some flags of another server in the file."""

    def to_json(self) -> dict[str, Any]:
        return self.place._asdict() | {"flags": [flag.to_json() for flag in self.flags]}


@dataclass(frozen=True)
class Assignment:
    """One of the stack's variables with a value. The `span` of each text is where an edit goes."""

    name: LocatedText
    value: LocatedText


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
    image: str = ""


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
    assignments: list[Assignment] = field(default_factory=list)
    """Each value that it gives to one of those variables."""
    expanded: set[str] = field(default_factory=set)
    """Variables that the recipe itself reads, which may be no concern of the server's."""
    inherited: dict[str, Location] = field(default_factory=dict)
    """Variables that it reads without setting them or giving a default."""
    versions: dict[tuple[str, str], Location] = field(default_factory=dict)
    """The companions that it installs, each with a version or a commit."""
    imports: list[Import] = field(default_factory=list)
    """What its Python code imports from the stack."""
    has_other_servers: bool = False
    """Whether some of its servers run in an image that is not the one in question."""

    @property
    def flags(self) -> list[Flag]:
        return list(dict.fromkeys(flag for server in self.servers for flag in server.flags))

    @property
    def images(self) -> dict[str, Reference]:
        return _references(server.image for server in self.servers)

    def all_needs(self, sources: RecipeSources) -> Iterator[Need]:
        """Yields its needs, and the modules of the backends that its flags and keys select."""
        yield from self.needs
        for server in self.servers:
            settings = [(f.name, " ".join(f.values), f.place) for f in server.flags if not f.off]
            settings += self.settings
            for backend in sources.backends:
                chosen = [_setting(settings, *each) for each in backend.when.items()]
                if all(chosen) and not any(_setting(settings, *each) for each in backend.unless.items()):
                    for cause, place in filter(None, chosen[:1]):
                        yield Need("module", backend.module, place, caveat=backend.optional, cause=cause)

    def run_in(self, names: Iterable[str], digest: str | None = None) -> "Recipe":
        """Returns the part that runs in the image with these names.

        Servers are chosen by digest or tag, and failing that by repository. If the file names the image for
        no server, the image is taken for a replacement, and all servers count.
        """
        images, wanted = self.images, _references(names).values()
        related = {name for name, ref in images.items() if any(ref.full_name == w.full_name for w in wanted)}
        tags = {(each.full_name, each.tag or "latest") for each in wanted if each.tag or not each.digest}
        same = {name for name, ref in images.items() if ref.digest and ref.digest == digest}
        same |= {name for name, ref in images.items() if (ref.full_name, ref.tag or "latest") in tags}
        if not images:
            return self
        others = images.keys() - (same or related or images.keys())
        passed = [
            UnreadPart(each.place, f"this server was not judged: it runs in {each.image}", hides_flags=False)
            for each in self.servers
            if each.image in others
        ]
        return replace(self.without(others), unread=[*self.unread, *passed])

    def without(self, images: Container[str]) -> "Recipe":
        """Returns the recipe without the servers of these images, and without what only those use."""
        servers = [server for server in self.servers if server.image not in images]
        used = {"", *(server.image for server in servers)}
        return replace(self, servers=servers, needs=[need for need in self.needs if need.image in used])

    def summary(self) -> str:
        """Returns a phrase such as "1 server command (line 4) with 12 flags"."""
        places = [server.place for server in self.servers]
        lines = first_few((str(each.line if each.file == self.source else each) for each in places), 8)
        where = f" (line{'s' * (len(places) > 1)} {lines})" if places else ""
        flags = sum(len({flag.name for flag in server.flags}) for server in self.servers)
        return f"{counted(len(places), 'server command')}{where} with {counted(flags, 'flag')}"


def _setting(settings: list[tuple[str, str, Location]], key: str, glob: str) -> tuple[str, Location] | None:
    """The first setting that fits, as it is written, and its place."""
    for name, value, place in settings:
        if matches_any(name, (key, f"*.{key}")) and fnmatchcase(value.lower(), glob):
            return f"{name}{'' if name.startswith('-') else ':'} {value}".strip(), place
    return None


def _references(names: Iterable[str]) -> dict[str, Reference]:
    references = {}
    for name in names:
        with suppress(BadInput):  # An image that is made of unknown variables may be any.
            references[name] = Reference.parse(name)
    return references


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def finding(severity: Severity, message: str, why: str = "", fix: str = "", *, package: str = "") -> Finding:
    packages = (package,) if package else ()
    return Finding(check="recipe", severity=severity, message=message, packages=packages, why=why, fix=fix)
