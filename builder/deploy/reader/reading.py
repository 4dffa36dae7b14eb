"""Collects the images, servers, flags and needs that the readers of all formats find in one file."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from builder.deploy.reader.images import Images
from builder.deploy.reader.text import FIRST_UNKNOWN, LAST_UNKNOWN, UNKNOWN, LocatedText, Location, PastLimit
from builder.deploy.recipes.recipe import Assignment, Flag, Kind, Need, Recipe, Server, UnreadPart
from builder.errors import BadInput
from builder.files import read_text
from builder.inventory.builds import matches_any
from builder.spec.support import RecipeSources
from builder.surface.flags import top_module
from builder.surface.imports import Import

MAX_RECIPE_BYTES = 2**20
MAX_STEPS = 100_000

FLAG = re.compile(r"--?[A-Za-z][\w.-]*(?==|$)")
_NAMES_IMAGE = re.compile(
    r"""(?im)^[\s-]*["']?\w*(image|container|repository)["']?:|docker(://|\s+(run|pull))|--container-image"""
)
_REQUIREMENT = re.compile(r"([A-Za-z][\w.-]*)(?:\[[\w,-]+\])?\s*(?:==\s*(\d[\w.+]*)|[<>=!~@;].*)?")
_PLACEHOLDER = re.compile(r"\$[({A-Za-z_]|\{\{|^\{\w+\}$|^<[\w -]+>$|^$")


@dataclass(frozen=True)
class Context:
    """Where and when a command runs."""

    container: str = ""
    """Its image, or another name for it. Empty for wherever the file itself runs."""
    conditional: bool = False
    caveat: str = ""
    """Why the recipe may work even if the command is missing."""
    testing: bool = False
    """Whether the command is a condition, and the recipe goes on if it fails."""
    required: bool = False
    """Whether the command is a condition, and the recipe exits if it fails."""
    pulls: bool = True
    """Whether the images in its arguments count. Those in prose or in a Dockerfile's steps do not."""


class Reading:
    def __init__(self, text: LocatedText, sources: RecipeSources, keys: Collection[str]) -> None:
        self.text, self.sources = text, sources
        self.recipe = Recipe(text.place.file)
        self.images = Images(text.first.source, keys, self.shown)
        self.containers: dict[str, str] = {}
        """The containers that the recipe starts: for each name, the image."""
        self.steps_taken = defaultdict[str, frozenset[str]](frozenset)
        """For each container, the steps so far that may bring programs and modules."""
        self.installs = defaultdict[str, set[str]](set)
        self.created: set[str] = set()
        """Paths that it mounts or writes, and the names of those that are programs."""
        self.guarded: set[str] = set()
        self.written: dict[str, LocatedText] = {}
        """Files whose text the recipe holds, by name."""
        self.pending: dict[str, tuple[LocatedText, Context]] = {}
        """Of those, the ones that mention a server and have not been read."""
        self.configs: list[tuple[Server, LocatedText]] = []
        """Files of flags that server commands name."""
        self.open_files = [text]
        self._needs: dict[tuple[str, Need], None] = {}
        self._unread: dict[tuple[str | None, UnreadPart], None] = {}
        self._imports: dict[tuple[str, Import], None] = {}
        self.servers: dict[tuple[Location, str], Server] = {}
        self._serving: set[str] = set()
        self._unknowns: dict[str, str] = {}
        self._spellings: dict[str, str] = {}
        self._steps = 0

    def step(self, number: int = 1) -> None:
        self._steps += number
        if self._steps > (limit := max(MAX_STEPS, len(self.text.value))):
            raise PastLimit(
                f"{self.recipe.source} takes more than the limit of {limit:,} steps to read",
                ways_out=["if it only starts other scripts, give the one that starts the server"],
            )

    def unknown(self, spelling: LocatedText) -> LocatedText:
        """Returns a placeholder for a value that only a run could tell, one for each spelling."""
        character = chr(min(FIRST_UNKNOWN + len(self._unknowns), LAST_UNKNOWN))
        character = self._unknowns.setdefault(spelling.value, character)
        self._spellings.setdefault(character, " ".join(self.shown(spelling.value).split())[:200])
        return spelling.spelled(character)

    def masked(self, text: LocatedText, pattern: str) -> LocatedText:
        """Returns the text with a placeholder for each match."""
        return text.replace(pattern, lambda match: self.unknown(text.cut(*match.span())))

    def shown(self, value: str) -> str:
        """The value with its unknown parts spelled as the recipe spells them."""
        return UNKNOWN.sub(lambda match: self._spellings.get(match[0], "?"), value)

    def is_list(self, word: LocatedText) -> bool:
        """Whether an unknown word stands for a whole list, as "$@" does."""
        return not word.known and bool(re.search(r"[@*]\]?\}?$", self.shown(word.value)))

    def mentions_server(self, value: str) -> bool:
        patterns = (r"\W+".join(map(re.escape, command.split())) for command in self.sources.commands)
        return any(re.search(pattern, value) for pattern in patterns)

    def find_file(self, name: LocatedText) -> LocatedText | None:
        """The file that `name` most likely means: one that the recipe wrote, or one found from its folder."""
        base = posixpath.basename(name.value)
        if base in self.written:
            self.pending.pop(base, None)
            return self.written[base]
        folder = Path(name.place.file).parent
        parts = UNKNOWN.split(name.value)[-1].strip("/").split("/")
        # Other files are read only in search of a server. Longer names make stat fail.
        if not self.sources.commands or len(name.value.encode(errors="replace")) > 250:
            return None
        paths = [folder.joinpath(*parts[start:]) for start in range(len(parts))]
        tails = [parts[start:] for start in range(max(1, len(parts) - 1))]
        paths += [above.joinpath(*tail) for above in _up_to_repository(folder) for tail in tails]
        return next((load(Path(posixpath.normpath(path))) for path in paths if path.is_file()), None)

    def variable(self, name: LocatedText, value: LocatedText | None = None) -> None:
        if name.value.startswith(self.sources.prefixes) and re.fullmatch(r"\w+", name.value):
            self.recipe.variables.setdefault(name.value, name.place)
            if value is not None:
                self.recipe.assignments.append(Assignment(name, value))

    def note_loose_flags(self, *words: LocatedText) -> None:
        for flag in (flag for word in words for flag in word.find(r"(?<![\w-])--[A-Za-z][\w-]*")):
            self.recipe.loose_flags.setdefault(flag.value, flag.place)

    def note_unread(self, place: Location, message: str, only_in: Context | None = None) -> None:
        """Records an unreadable part. With `only_in`, it counts only if that container is the server's."""
        entry = UnreadPart(place, self.shown(message), hides_flags=only_in is None)
        self._unread[only_in.container if only_in else None, entry] = None

    def note_missed(self, text: LocatedText, reason: str) -> None:
        """Records a part that was not read, if it seems to name an image."""
        if _NAMES_IMAGE.search(text.value):
            self.images.leave(text.spelled("this part"), reason)

    def note_step(self, step: str, context: Context) -> None:
        self.steps_taken[context.container] |= {step}

    def need(self, kind: Kind, name: LocatedText, context: Context) -> None:
        value = posixpath.normpath(name.value) if kind == "path" else name.value
        created_as = {"path": _with_parents(value), "program": [value], "module": []}[kind]
        if not name.known or not value or self.created.intersection(created_as):
            return
        caveat = context.caveat
        if not caveat and context.conditional and name.place.file != self.recipe.source:
            caveat = "a file that the recipe reads uses it, on a branch that may not be taken"
        after = self.steps_taken[context.container]
        guarded = not self.guarded.isdisjoint(_with_parents(value))
        need = Need(kind, value, name.place, caveat, guarded, after, image=self.image_of(context))
        self._needs[context.container, need] = None

    def note_import(self, wanted: Import, context: Context) -> None:
        """Records an import from the stack. A command whose failure the recipe goes on after is a guard."""
        if self.sources.parser and wanted.module.partition(".")[0] == top_module(self.sources):
            is_guard = not wanted.guard and (context.testing or context.caveat)
            self._imports[context.container, replace(wanted, guard=-1) if is_guard else wanted] = None

    def note_tested(self, kind: Kind, name: LocatedText, context: Context) -> None:
        """Records that the recipe tests for something. It is a need only if the recipe exits without it."""
        if not context.required:
            self.guarded.add(posixpath.normpath(name.value))
        elif kind != "path" or self.in_image(name.value):
            self.need(kind, name, context)

    def in_image(self, path: str) -> bool:
        """Whether a path lies where images keep their files, and mounts are not expected."""
        return path.startswith("/") and not set(self.sources.image_paths).isdisjoint(_with_parents(path))

    def note_created(self, path: str) -> None:
        if path.strip("/."):
            self.created.add(posixpath.normpath(path))
        if posixpath.dirname(path).endswith("bin"):
            self.created.add(posixpath.basename(path))

    def note_output(self, path: LocatedText, content: LocatedText | None, context: Context) -> None:
        """The recipe writes a file, so its folder must be there."""
        if self.in_image(folder := posixpath.dirname(path.value)):
            self.need("path", path.spelled(folder), context)
        self.note_created(path.value)
        if content and not path.value.startswith("/dev/"):
            name = posixpath.basename(path.value)
            self.written[name] = content
            if self.mentions_server(content.value):
                self.pending[name] = (content, context)

    def note_mounts(self, mounts: str) -> None:
        """Takes SOURCE:TARGET[:OPTIONS], a bare target, target=TARGET, and lists of them with commas."""
        for mount in mounts.split(","):
            key, equals, value = mount.partition("=")
            if not equals:
                self.note_created(mount.split(":")[:2][-1])
            elif key in ("target", "dst", "destination"):
                self.note_created(value)

    def note_version(self, requirement: LocatedText) -> str | None:
        """The name in a requirement. Its pin is noted if the package is one whose version is judged."""
        if not (match := _REQUIREMENT.fullmatch(requirement.value)):
            return None
        name = canonicalize_name(match[1])
        if match[2] and name in (*self.sources.versions.values(), *self.sources.companions):
            self.recipe.versions.setdefault((name, match[2]), requirement.place)
        return name

    def server(self, place: Location, context: Context) -> Server:
        self._serving.add(context.container)
        image = self.image_of(context)
        return self.servers.setdefault((place, image), Server(place, image=image))

    def image_of(self, context: Context) -> str:
        return context.container if context.container in self.images.names else ""

    def flag(self, server: Server, name: LocatedText, values: Sequence[LocatedText], **form: bool) -> None:
        known = all(each.known and not _PLACEHOLDER.search(each.value) for each in values)
        shown = tuple(self.shown(each.value) for each in values)
        server.flags.append(Flag(name.value, shown, name.place, known, **form))
        if name.value == self.sources.config_flag and values:
            self.configs.append((server, values[0]))

    def note_server(
        self, place: Location, context: Context, words: Sequence[LocatedText], *, after_model: bool = False
    ) -> None:
        """Adds a server with the flags among its arguments, and notes the words that may hide more."""
        server = self.server(place, context)
        groups: list[tuple[LocatedText | None, bool, list[LocatedText]]] = [(None, True, [])]
        for word in words:
            self.step()
            name, attached, values = groups[-1]
            if match := FLAG.match(word.value):
                value = [word.cut(match.end() + 1)] if match.end() < len(word.value) else []
                groups.append((word.cut(0, match.end()), bool(value), value))
            elif not word.known and (attached or values or word.value[0] == "-" or self.is_list(word)):
                self.note_unread(word.place, f"cannot tell which flags {word.value} gives the server")
            elif re.match(r"[\u2010-\u2015]|\S*\xa0-", word.value) or (name is None and word.value):
                self.note_unread(word.place, f"the server is given {word.value!a}, which is no flag")
            else:
                values.append(word)
        for name, attached, values in groups:
            if name:
                self.flag(server, name, values, attached=attached, after_model=after_model)

    def finish(self) -> Recipe:
        """Returns the recipe, with only the needs of containers that run the stack's image."""
        started = set(self.containers.values())
        ours = self._serving | {image for image in started if matches_any(image, self.sources.images)}
        ours = ours or (set() if started else {""})
        recipe = self.recipe
        recipe.servers = [replace(s, flags=list(dict.fromkeys(s.flags))) for s in self.servers.values()]
        recipe.needs = list(dict.fromkeys(need for container, need in self._needs if container in ours))
        recipe.unread = list(dict.fromkeys(each for where, each in self._unread if where in (None, *ours)))
        recipe.assignments = list({(a.name.place, a): a for a in recipe.assignments}.values())
        recipe.imports = [wanted for container, wanted in self._imports if container in ours]
        recipe.installs = {name for container in ours for name in self.installs[container]}
        return recipe


def load(path: Path) -> LocatedText:
    value = read_text(path, MAX_RECIPE_BYTES, errors="replace")
    if "\0" in value:
        raise BadInput(f"{path} is not UTF-8 text", ways_out=["save it as UTF-8"])
    return LocatedText.of_file(str(path), value)


def _up_to_repository(folder: Path) -> list[Path]:
    """The folders above this one in its git repository. Scripts often name files from the top of it."""
    above = [folder.joinpath(*[".."] * count) for count in range(len(folder.absolute().parts))]
    top = next((index for index, each in enumerate(above) if (each / ".git").exists()), 0)
    return above[1 : top + 1]


def _with_parents(path: str) -> list[str]:
    parts = path.split("/", 40)
    return ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
