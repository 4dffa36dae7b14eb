"""What a ticket suggests outside its listings: in error lines, sentences, commands and image tags."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from builder.inventory.builds import framework_name
from builder.inventory.model import Installed, Inventory
from builder.spec.environment import parse_requirement
from builder.spec.fields import name_of
from builder.spec.model import Spec
from builder.spec.symptoms import MACHINE_FACTS
from builder.tickets.paste.host import HOST_LABELS, arch_in, minor
from builder.tickets.paste.lines import Line
from builder.tickets.paste.model import TITLES, Paste, same_release
from builder.tickets.symptoms.wording import Sighting

_LONGEST_LINE = 4000
_ERROR = re.compile(
    r"\b\w{0,60}(?:Error|Exception)(?::|\()|\berror:|\bfatal\b.{0,20}:|segmentation fault|terminate called|"
    r"core dumped|\bErrImagePull\b|BackOff\b|^FAILED: |"
    r"did not run successfully|(?-i:\b[A-Z]\w{0,60}Error) (?:on|when|in|while|during)\b",
    re.I,
)
_MENTION = re.compile(
    r"(?<![\w./-])(?P<name>[a-z][\w-]{1,60}?)(?:\[[\w,]+\])?"
    r"(?P<joint> ?==? ?|-|:? +(?:(?:version|is|to|at):? +){0,2}\(?)"
    r"v?(?P<version>\d+\.\d+(?:\.\d+){0,2}(?:\.?(?:a|b|rc|post|dev)\d+){0,2}(?:\+[a-z0-9]+(?:\.[a-z0-9]+)*)?)"
    r"(?!\w|\.[\w*]|\+)",
    re.I,
)
# A version in such a clause is not the one that fails.
_NOT_NOW = re.compile(
    r"(?<!not )(?<!n't )(?<!longer )\bwork(?:s|ed|ing)\b|\b(?:fine|downgrad\w+|previous\w*|"
    r"before|fixed|requir\w+|depends|needs|expect\w*|should|pins?|pinn\w+|older|newer|collecting|downloading|"
    r"discarding|cached|uninstall\w*|existing|available|supports?|tried|at least|minimum|versions)\b|[<>]=",
    re.I,
)
_CLAUSE_END = re.compile(r"[.;!?] |,? (?:but|while|whereas) ")
_INSTALL = re.compile(r"\b(?:pip[3x]? install|uv add)\s(?P<arguments>[^&|;`#]*)", re.I)
_TAKES_VALUE = re.compile(r"-[a-z]|--(?:prerelease|python|index-strategy|torch-backend)")
_IMAGE = re.compile(
    r"(?<![\w./:@-])(?P<name>(?:[\w.-]{1,99}[/#]){1,5}[\w.-]{1,99}):(?P<tag>\w(?:[\w.-]{0,126}\w)?)"
)
_CUDA_TAG = re.compile(r"(?<![a-z])cu(?:da)?[-_]?(1[1-9])(?:\.?(\d))?(?!\d)", re.I)
_RELEASE_TAG = re.compile(r"v?(\d+\.\d+\.\d+(?:\.?(?:post|rc)\d+)?)(?:-|$)", re.I)
_CUDA_WORDS = re.compile(r"\bcuda(?: version| toolkit)?(?: is)?:? ?v?(1[1-9](?:\.\d)?)(?!\d)", re.I)
_FACTS = {
    "driver": re.compile(
        r"(?:driver(?: version)?(?: is)?|nvidia-smi)[:|*` ]+r?([3-9]\d\d(?:\.\d+){0,2})\b", re.I
    ),
    "toolkit": re.compile(r"(?:compilation tools, release|\bnvcc(?: version)?(?: is)?) v?(1\d\.\d)", re.I),
    "python": re.compile(r"\bpython ?(?:version)?:? ?(3\.\d\d?)\b", re.I),
    "glibc": re.compile(r"\bglibc(?: version| is)?[ -](2\.\d\d)\b", re.I),
    "sm": re.compile(
        r"(?:compute.capability[:= (]{1,4}|cuda capability (?:sm_)?|(?<![=/\w-])sm[ _]?)"
        r"(\d\d?(?:\.|, ?)\d|[5-9]\d|1[0-2]\d)(?![\d/])",
        re.I,
    ),
}


class Clue(NamedTuple):
    value: str
    line: int


class InstallCommand(NamedTuple):
    line: int
    requirements: tuple[Requirement, ...]
    indexes: tuple[str, ...]

    @property
    def key(self) -> tuple[frozenset[str], frozenset[str]]:
        """Equal for two commands that ask the same indexes for the same things."""
        wanted = (f"{canonicalize_name(each.name)}{each.specifier}" for each in self.requirements)
        return frozenset(wanted), frozenset(each.rstrip("/") for each in self.indexes)


class Clues:
    def __init__(self, paste: Paste, spec: Spec, sightings: Sequence[Sighting], known: Iterable[str]) -> None:
        """A sentence gives the version of the constraints' packages, and of those that are `known`."""
        self._spec = spec
        self.versions: dict[str, Clue] = {}
        self.facts: dict[str, Clue] = {}
        """An inventory's fields, `sm`, `named_sm` (by a GPU's name), `image`, `build_cuda`, `wanted_cuda`."""
        self.commands: list[InstallCommand] = []
        self.errors: list[int] = []
        """The numbers of the lines that report an error."""
        self.shown_at = dict(paste.shown_at)
        """For each package and fact that counts, the number of the line that shows it."""
        self.guesses: list[str] = []
        traced = (root for line in paste.lines for root in re.findall(r"-packages/(\w+)", line.text))
        missed = (each.values.get("module", "").partition(".")[0] for each in sightings)
        self._names = {n: n for n in map(canonicalize_name, (*known, *traced, *missed))} | _known_names(spec)
        by_sm = {sm: "|".join(map(fnmatch.translate, globs)) for sm, globs in spec.support.gpu_names.items()}
        self._gpu_name = re.compile("|".join(f"(?P<sm{sm}>{names})" for sm, names in by_sm.items() if names))
        listed = {paste.shown_at.get(name) for name in paste.inventory.packages} - {*paste.unread}
        symptom_lines = {each.line for each in sightings}
        for line in _joined(paste.lines):
            if line.number not in listed:
                self._read(line, is_symptom=line.number in symptom_lines)
        for command in self.commands:
            asked = " ".join([*command.indexes, *(str(each.specifier) for each in command.requirements)])
            if cuda := _cuda_tag(asked):
                self.facts["wanted_cuda"] = Clue(cuda, command.line)

    def get(self, fact: str) -> str | None:
        return self.facts[fact].value if fact in self.facts else None

    def with_proofs(self, inventory: Inventory, sightings: Iterable[Sighting]) -> Inventory:
        """Adds the versions and facts that error lines state. Such a version is the one that loaded."""
        packages, facts = dict(inventory.packages), dict[str, Any]()
        for sighting in sightings:
            for name, version in sighting.proved_versions.items():
                if name not in packages or not same_release(packages[name].version, version):
                    packages[name] = Installed(name=name, version=version, presumed=True)
                    self.shown_at[name] = sighting.lines[-1]
            for fact, value in sighting.values.items():
                if fact in MACHINE_FACTS and minor(value) and not getattr(inventory, fact):
                    facts[fact] = value if fact == "driver" else minor(value)
                    self.shown_at[fact] = sighting.line
        return replace(inventory, packages=dict(sorted(packages.items())), **facts)

    def with_guesses(self, stated: Inventory) -> Inventory:
        """Adds each clue about something that the ticket does not state, with a guess that says so."""
        spec, packages = self._spec, dict(stated.packages)
        self.shown_at = {fact: clue.line for fact, clue in self.facts.items()} | self.shown_at

        def guess(key: str, title: str, clue: Clue) -> str:
            self.shown_at[key] = clue.line
            self.guesses.append(f"{title} is {clue.value}, from line {clue.line}")
            return clue.value

        for name, clue in self.versions.items():
            twins = spec.components[part].packages if (part := spec.component_of(name)) else ()
            renamed = name in spec.needs_cuda | spec.groups.keys() and any(each in packages for each in twins)
            if not (name in packages or name in stated.absent or stated.complete or renamed):
                packages[name] = Installed(name=name, version=guess(name, name, clue), presumed=True)
        found = {key: self.facts.get(key) for key in ("arch", "python", "gpu", "driver", "toolkit", "glibc")}
        # A listed framework brings its own CUDA, whatever else is said. A sentence often leaves out its tag.
        lead = packages.get(framework_name(spec) or "")
        if lead is None or (lead.name not in stated.packages and "+" not in lead.version):
            found["cuda"] = self.facts.get("build_cuda") or (None if lead else self.facts.get("wanted_cuda"))
        new = {key: clue for key, clue in found.items() if clue and not getattr(stated, key)}
        facts: dict[str, Any] = {key: guess(key, TITLES.get(key, f"the {key}"), new[key]) for key in new}
        gpu = spec.gpus.get(facts.get("gpu", ""))
        if gpu and len(gpu.arch) == 1 and not stated.arch:
            facts.setdefault("arch", gpu.arch[0])
        return replace(stated, packages=dict(sorted(packages.items())), **facts)

    def _note(self, fact: str, value: str | None, line: Line) -> None:
        if value:
            self.facts.setdefault(fact, Clue(value, line.number))

    def _read(self, line: Line, *, is_symptom: bool) -> None:
        error = _ERROR.search(line.text)
        is_error = bool(error) or "error" in line.prefix.lower()
        is_story = not is_error and not is_symptom
        if is_error:
            self.errors.append(line.number)
        self._machine(line, is_story=is_story)
        self._images(line)
        if commands := list(install_commands(line.text, line.number)):
            self.commands += commands if not is_error else []
            self._versions(re.sub(r"install .*?(?:\. |`|$)", "", line.text), line.number)
        elif error:  # An error names the versions that it wants. What leads up to it is the user's story.
            self._versions(line.text[: error.start()], line.number)
        elif is_story and not re.match(r"[-+~] \S+==", line.text):  # That is a row of a log.
            self._versions(line.text, line.number)

    def _versions(self, text: str, number: int) -> None:
        for clause in _CLAUSE_END.split(re.sub(r"[`*]|\bfrom v?\d\S* (?=to )", "", text)):
            for match in _MENTION.finditer(clause):
                written = canonicalize_name(match["name"])
                is_pin = "==" in match["joint"] and written not in HOST_LABELS
                name = self._names.get(written, written if is_pin else None)
                if name and not clause.endswith("from ", 0, match.start()) and not _NOT_NOW.search(clause):
                    self.versions.setdefault(name, Clue(match["version"].lower(), number))

    def _machine(self, line: Line, *, is_story: bool) -> None:
        text = line.text
        if _NOT_NOW.search(text) and not re.search(r"capability|driver", text, re.I):
            return
        for fact, pattern in _FACTS.items():
            if fact not in self.facts and (match := pattern.search(text)):
                self._note(fact, re.sub(r"\D", "", match[1]) if fact == "sm" else match[1], line)
        if "arch" not in self.facts:
            self._note("arch", arch_in(text), line)
        if "gpu" not in self.facts and (is_story or re.match(r"gpu|\|", text, re.I)) and text[:1] != "/":
            self._gpu(line)
        if banner := re.fullmatch(r"CUDA Version (1\d\.\d)\.\d+", text, re.I):
            self._note("build_cuda", banner[1], line)
        elif is_story and "nvidia-smi" not in text.lower() and (said := _CUDA_WORDS.search(text)):
            in_image = re.match(r"\S* (?:docker )?(?:image|container)", text[said.end() :], re.I)
            self._note("build_cuda" if in_image else "wanted_cuda", said[1], line)
        elif is_story and (tag := re.search(r"\bcu1\d\d? (?:build|wheel|image|install)", text, re.I)):
            self._note("build_cuda", _cuda_tag(tag[0]), line)

    def _gpu(self, line: Line) -> None:
        """Notes a GPU that is written as "H100", "8xH100", "H100s" or "RTX 5090"."""
        words = re.findall(r"(?:\d+x)?([a-z0-9]+)", line.text[:400].lower())
        for word in (*words, *(a + b for a, b in pairwise(words))):
            if (name := word.removesuffix("s")) in self._spec.gpus:
                self._note("gpu", name, line)
            elif (match := self._gpu_name.match(word)) and match.lastgroup:
                self._note("named_sm", match.lastgroup.removeprefix("sm"), line)

    def _images(self, line: Line) -> None:
        if "/" not in line.text or ":" not in line.text:
            return
        for match in _IMAGE.finditer(line.text):
            name, tag = match["name"].lower(), match["tag"]
            package = image_package(name, self._spec)
            introduced = re.search(r"(?i)image|docker|podman|container|^from ", line.text[: match.start()])
            if not (package or introduced) or re.search(r"\.\w{1,4}$", name) or _NOT_NOW.search(line.text):
                continue
            self._note("image", match[0], line)
            self._note("build_cuda", minor(tag) if name.endswith("/cuda") else _cuda_tag(tag), line)
            if package and (version := _RELEASE_TAG.match(tag)):
                self.versions.setdefault(package, Clue(version[1].lower(), line.number))


def image_package(repository: str, spec: Spec) -> str | None:
    """Returns the package whose version the repository's tags are."""
    return next((name for known, name in spec.support.images.items() if repository.endswith(known)), None)


def install_commands(text: str, line: int = 0) -> Iterator[InstallCommand]:
    for match in _INSTALL.finditer(text):
        words = re.sub(r"['\"]", "", match["arguments"]).split()
        indexes = re.findall(r"https?://\S+(?<!\.whl)(?!\S)|(?<=torch-backend[= ])cu\d+", " ".join(words))
        named = (word for before, word in pairwise(["", *words]) if not _TAKES_VALUE.fullmatch(before))
        yield InstallCommand(line, tuple(filter(None, map(parse_requirement, named))), tuple(indexes))


def _joined(lines: tuple[Line, ...]) -> Iterator[Line]:
    """Yields the lines that hold text, each with those that a backslash continues it on."""
    pending: Line | None = None
    for line in lines:
        if pending:
            line = pending._replace(text=f"{pending.text[:-1]} {line.text}")
        pending = line if line.text.endswith("\\") and len(line.text) < _LONGEST_LINE else None
        if line.text and not pending:
            yield line._replace(text=line.text[:_LONGEST_LINE])
    yield from [pending] if pending else ()


def _known_names(spec: Spec) -> dict[str, str]:
    """Returns the packages whose versions count in a sentence, by each name that people use for them."""
    ruled = [text for rule in spec.rules for pair in rule.pair for text in (pair.of, pair.with_)]
    ruled += [text for rule in spec.rules for text in (*rule.pin, *rule.forbid, *rule.together)]
    parts = [name for part in spec.components.values() for name in part.packages]
    names = {name: name for name in (*map(name_of, ruled), *parts, spec.stack.name, *spec.support.mentioned)}
    short = {name: min(part.packages, key=len) for name, part in spec.components.items()}
    short |= {name: part.packages[0] for name, part in spec.components.items() if name not in spec.variants}
    return short | names | spec.support.reported_as


def _cuda_tag(text: str) -> str | None:
    match = _CUDA_TAG.search(text)
    return ".".join(filter(None, match.groups())) if match else None
