"""What a ticket suggests outside its listings: in error lines, sentences, commands and image tags."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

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
from builder.tickets.paste.model import Paste, same_release
from builder.tickets.symptoms.wording import Sighting

_LONGEST_LINE = 4000
_TITLES = {"arch": "the CPU is", "python": "Python is", "gpu": "the GPU is", "cuda": "CUDA is"}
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
    r"(?<!not )(?<!n't )(?<!longer )\bwork(?:s|ed|ing)\b|\b(?:fine|downgrad\w+|"
    r"previous\w*|before|fixed|requir\w+|"
    r"depends|needs|expect\w*|should|pins?|pinn\w+|older|newer|collecting|downloading|discarding|cached|"
    r"uninstall\w*|existing|available|supports?|tried|at least|minimum|versions)\b|[<>]=",
    re.I,
)
_CLAUSE_END = re.compile(r"[.;!?] |,? (?:but|while|whereas) ")
_INSTALL = re.compile(r"\b(?:pip[3x]? install|uv add)\s(?P<arguments>[^&|;`#]*)", re.I)
_IMAGE = re.compile(
    r"(?<![\w./:@-])(?P<name>(?:[\w.-]{1,99}[/#]){1,5}[\w.-]{1,99}):(?P<tag>\w(?:[\w.-]{0,126}\w)?)"
)
_CUDA_TAG = re.compile(r"(?<![a-z])cu(?:da)?[-_]?(1[1-9])(?:\.?(\d))?(?!\d)", re.I)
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


@dataclass(frozen=True)
class Clue:
    value: str
    line: int


@dataclass(frozen=True)
class InstallCommand:
    line: int
    requirements: tuple[Requirement, ...]
    indexes: tuple[str, ...]

    @property
    def key(self) -> tuple[frozenset[str], frozenset[str]]:
        """Equal for two commands that ask the same indexes for the same things."""
        wanted = (f"{canonicalize_name(each.name)}{each.specifier}" for each in self.requirements)
        return frozenset(wanted), frozenset(each.rstrip("/") for each in self.indexes)


@dataclass
class Clues:
    versions: dict[str, Clue] = field(default_factory=dict)
    facts: dict[str, Clue] = field(default_factory=dict)
    """Fields of an inventory, `sm`, `named_sm` (by the GPU's name), `image`, `build_cuda`, `wanted_cuda`."""
    commands: list[InstallCommand] = field(default_factory=list)
    errors: list[int] = field(default_factory=list)
    """The numbers of the lines that report an error."""
    shown_at: dict[str, int] = field(default_factory=dict)
    """For each package and fact that counts, the number of the line that shows it."""
    guesses: list[str] = field(default_factory=list)

    def get(self, fact: str) -> str | None:
        return self.facts[fact].value if fact in self.facts else None

    def note(self, fact: str, value: str | None, line: Line) -> None:
        if value:
            self.facts.setdefault(fact, Clue(value, line.number))


def read_clues(paste: Paste, spec: Spec, sightings: Sequence[Sighting], packages: Iterable[str]) -> Clues:
    """Returns the clues. A sentence gives the version of the constraints' packages, and of `packages`."""
    clues, symptom_lines = Clues(shown_at=dict(paste.shown_at)), {each.line for each in sightings}
    traced = (root for line in paste.lines for root in re.findall(r"-packages/(\w+)", line.text))
    missed = (each.values.get("module", "").partition(".")[0] for each in sightings)
    names = {name: name for name in map(canonicalize_name, (*packages, *traced, *missed))} | _known_names(
        spec
    )
    listed = {paste.shown_at.get(name) for name in paste.inventory.packages}
    unread = set(paste.unread)
    for line in _joined(paste.lines):
        if line.number in listed and line.number not in unread:
            continue
        error = _ERROR.search(line.text)
        is_error = bool(error) or "error" in line.prefix.lower()
        is_story = not is_error and line.number not in symptom_lines
        if is_error:
            clues.errors.append(line.number)
        _machine(clues, line, spec, is_story=is_story)
        _images(clues, line, spec)
        if commands := list(install_commands(line)):
            clues.commands += commands if not is_error else []
            _versions(clues, line._replace(text=re.sub(r"install .*?(?:\. |`|$)", "", line.text)), names)
        elif error:  # An error names the versions that it wants. What leads up to it is the user's story.
            _versions(clues, line._replace(text=line.text[: error.start()]), names)
        elif is_story and not re.match(r"[-+~] \S+==", line.text):  # That is a row of a log.
            _versions(clues, line, names)
    for command in reversed(clues.commands):
        asked = " ".join([*command.indexes, *(str(each.specifier) for each in command.requirements)])
        if cuda := _cuda_tag(asked):
            clues.facts["wanted_cuda"] = Clue(cuda, command.line)
            break
    return clues


def with_proofs(inventory: Inventory, clues: Clues, sightings: Iterable[Sighting]) -> Inventory:
    """Adds the versions and facts that error lines state. A version there is the one that really loaded."""
    packages = dict(inventory.packages)
    facts: dict[str, Any] = {}
    for sighting in sightings:
        for name, version in sighting.proved_versions.items():
            if name not in packages or not same_release(packages[name].version, version):
                packages[name] = Installed(name=name, version=version, presumed=True)
                clues.shown_at[name] = sighting.lines[-1]
        for fact in MACHINE_FACTS:
            value = sighting.values.get(fact, "")
            if minor(value) and not getattr(inventory, fact):
                facts[fact], clues.shown_at[fact] = value if fact == "driver" else minor(value), sighting.line
    return replace(inventory, packages=dict(sorted(packages.items())), **facts)


def with_clues(stated: Inventory, clues: Clues, spec: Spec) -> Inventory:
    """Adds each clue about something that the ticket does not state, with a guess that says so."""
    packages = dict(stated.packages)
    clues.shown_at = {fact: clue.line for fact, clue in clues.facts.items()} | clues.shown_at
    for name, clue in clues.versions.items():
        twins = spec.components[part].packages if (part := spec.component_of(name)) else ()
        renamed = name in spec.needs_cuda | spec.groups.keys() and any(each in packages for each in twins)
        if not (name in packages or name in stated.absent or stated.complete or renamed):
            packages[name] = Installed(name=name, version=clue.value, presumed=True)
            clues.shown_at[name] = clue.line
            clues.guesses.append(f"{name} is {clue.value}, from line {clue.line}")
    found = {key: clues.facts.get(key) for key in ("arch", "python", "gpu", "driver", "toolkit", "glibc")}
    # A listed framework brings its own CUDA, whatever else is said. A sentence often leaves out its tag.
    lead = packages.get(framework_name(spec) or "")
    if lead is None or (lead.name not in stated.packages and "+" not in lead.version):
        found["cuda"] = clues.facts.get("build_cuda") or (None if lead else clues.facts.get("wanted_cuda"))
    facts: dict[str, Any] = {}
    for key, hint in found.items():
        if hint and not getattr(stated, key):
            facts[key], clues.shown_at[key] = hint.value, hint.line
            clues.guesses.append(f"{_TITLES.get(key, f'the {key} is')} {hint.value}, from line {hint.line}")
    gpu = spec.gpus.get(facts.get("gpu", ""))
    if gpu and len(gpu.arch) == 1 and not stated.arch:
        facts.setdefault("arch", gpu.arch[0])
    return replace(stated, packages=dict(sorted(packages.items())), **facts)


def install_commands(line: Line) -> Iterator[InstallCommand]:
    for match in _INSTALL.finditer(line.text):
        words = re.sub(r"['\"]", "", match["arguments"]).split()
        indexes = re.findall(r"https?://\S+(?<!\.whl)(?!\S)|(?<=torch-backend[= ])cu\d+", " ".join(words))
        wanted = [
            requirement
            for before, word in pairwise(["", *words])
            if not re.fullmatch(r"-[a-z]|--(?:prerelease|python|index-strategy|torch-backend)", before)
            if (requirement := parse_requirement(word))
        ]
        yield InstallCommand(line.number, tuple(wanted), tuple(indexes))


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


def _versions(clues: Clues, line: Line, names: dict[str, str]) -> None:
    text = re.sub(r"[`*]|\bfrom v?\d\S* (?=to )", "", line.text)
    for clause in _CLAUSE_END.split(text):
        for match in _MENTION.finditer(clause):
            written = canonicalize_name(match["name"])
            name = names.get(
                written, written if "==" in match["joint"] and written not in HOST_LABELS else None
            )
            moved_from = clause.endswith("from ", 0, match.start())
            if name and not moved_from and not _NOT_NOW.search(clause):
                clues.versions.setdefault(name, Clue(match["version"].lower(), line.number))


def _machine(clues: Clues, line: Line, spec: Spec, *, is_story: bool) -> None:
    text = line.text
    if _NOT_NOW.search(text) and not re.search(r"capability|driver", text, re.I):
        return
    for fact, pattern in _FACTS.items():
        if fact not in clues.facts and (match := pattern.search(text)):
            clues.note(fact, re.sub(r"\D", "", match[1]) if fact == "sm" else match[1], line)
    if "arch" not in clues.facts:
        clues.note("arch", arch_in(text), line)
    if "gpu" not in clues.facts and (is_story or re.match(r"gpu|\|", text, re.I)) and "/" not in text[:1]:
        _gpu(clues, line, spec)
    if banner := re.fullmatch(r"CUDA Version (1\d\.\d)\.\d+", text, re.I):
        clues.note("build_cuda", banner[1], line)
    elif is_story and "nvidia-smi" not in text.lower() and (said := _CUDA_WORDS.search(text)):
        in_image = re.match(r"\S* (?:docker )?(?:image|container)", text[said.end() :], re.I)
        clues.note("build_cuda" if in_image else "wanted_cuda", said[1], line)
    elif is_story and (tag := re.search(r"\bcu1\d\d? (?:build|wheel|image|install)", text, re.I)):
        clues.note("build_cuda", _cuda_tag(tag[0]), line)


def _gpu(clues: Clues, line: Line, spec: Spec) -> None:
    """Notes a GPU that is written as "H100", "8xH100", "H100s" or "RTX 5090"."""
    words = re.findall(r"(?:\d+x)?([a-z0-9]+)", line.text[:400].lower())
    for word in (*words, *(a + b for a, b in pairwise(words))):
        if (name := word.removesuffix("s")) in spec.gpus:
            clues.note("gpu", name, line)
        elif sm := _sm_of(word, tuple(spec.support.gpu_names.items())):
            clues.note("named_sm", str(sm), line)


@lru_cache(maxsize=2**14)
def _sm_of(word: str, names: tuple[tuple[int, tuple[str, ...]], ...]) -> int | None:
    return next((sm for sm, globs in names if _any_of(globs).match(word)), None)


@cache
def _any_of(globs: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")


def _images(clues: Clues, line: Line, spec: Spec) -> None:
    if "/" not in line.text or ":" not in line.text:
        return
    for match in _IMAGE.finditer(line.text):
        name, tag = match["name"].lower(), match["tag"]
        package = next((each for repo, each in spec.support.images.items() if name.endswith(repo)), None)
        introduced = re.search(r"image|docker|podman|container|^from ", line.text[: match.start()], re.I)
        if not (package or introduced) or re.search(r"\.\w{1,4}$", name) or _NOT_NOW.search(line.text):
            continue
        clues.note("image", match[0], line)
        clues.note("build_cuda", minor(tag) if name.endswith("/cuda") else _cuda_tag(tag), line)
        if package and (version := re.match(r"v?(\d+\.\d+\.\d+(?:\.?(?:post|rc)\d+)?)(?:-|$)", tag, re.I)):
            clues.versions.setdefault(package, Clue(version[1].lower(), line.number))


def _cuda_tag(text: str) -> str | None:
    match = _CUDA_TAG.search(text)
    return ".".join(filter(None, match.groups())) if match else None
