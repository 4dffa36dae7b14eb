"""What a command reads, writes and installs, as far as its arguments show."""

import posixpath
import re
from collections.abc import Sequence

from packaging.utils import canonicalize_name

from builder.deploy.reader.reading import CommandContext, Reading
from builder.deploy.reader.text import LocatedText

_REQUIREMENT = re.compile(r"([A-Za-z][\w.-]*)(?:\[[\w,-]+\])?\s*(?:==\s*(\d[\w.+]*)|[<>=!~@;].*)?")
_OUTPUT_OPTION = re.compile(
    r"-[oO]|-[a-zA-Z]+[oO]|--.*(out|output|log|dir|folder|target|prefix|cache|dump).*"
)
_MODEL_OPTION = re.compile(r"--.*(model|tokenizer|lora).*")
_PIP_VALUED = re.compile(
    r"-[cfit]|--(.*-url|find-links|target|prefix|python|timeout|retries|constraint|.*-binary)"
)
_INSTALLERS = {"apt": "apt", "apt-get": "apt", "dnf": "apt", "yum": "apt", "apk": "apt", "pip": "pip"}
_INSTALLERS |= dict.fromkeys(("pip3", "uv", "pipx", "conda", "mamba", "micromamba"), "pip")


def note_effects(
    reading: Reading, words: Sequence[LocatedText], context: CommandContext, stdin: LocatedText | None
) -> None:
    name, arguments = posixpath.basename(words[0].value), words[1:]
    operands = [word for word in arguments if not word.value.startswith("-")]
    verbs = [word.value for word in operands[:3]]
    if "install" in verbs:
        start = arguments.index(operands[verbs.index("install")]) + 1
        if name in _INSTALLERS or not words[0].known:
            _install(reading, _INSTALLERS.get(name, "pip"), arguments[start:], context)
        else:
            reading.note_step("script", context)
    if name in ("rm", "rmdir"):
        return
    if name in ("mkdir", "touch", "mkfifo", "venv", "virtualenv") or verbs[:1] in (["venv"], ["clone"]):
        for operand in operands:
            reading.note_created(operand.value)
    elif name == "tee":
        for operand in operands:
            note_output(reading, operand, stdin, context)
    elif name in ("cp", "mv", "ln", "install", "rsync") and len(operands) > 1:
        target = operands[-1]
        arguments = operands[:-1]
        if target.value.endswith(("/", "/bin")):
            target = target.spelled(posixpath.join(target.value, posixpath.basename(operands[0].value)))
        note_output(reading, target, None, context)
    option = ""
    for word in arguments:
        if match := re.match(r"(--[\w-]+)=", word.value):
            option, word = match[1], word.cut(match.end())
        if word.value.startswith("/") and _OUTPUT_OPTION.fullmatch(option):
            reading.note_created(word.value)
        elif reading.in_image(word.value) and not _MODEL_OPTION.fullmatch(option):
            for path in word.find(r"^[^\s:,\[{]+"):
                reading.need("path", path, context)
        option = word.value


def note_output(
    reading: Reading, path: LocatedText, content: LocatedText | None, context: CommandContext
) -> None:
    """The recipe writes a file, so its folder must be there."""
    if reading.in_image(folder := posixpath.dirname(path.value)):
        reading.need("path", path.spelled(folder), context)
    reading.note_created(path.value)
    if content and not path.value.startswith("/dev/"):
        name = posixpath.basename(path.value)
        reading.written[name] = content
        if reading.mentions_server(content.value):
            reading.pending[name] = (content, context)


def note_mounts(reading: Reading, mounts: str) -> None:
    """Takes SOURCE:TARGET[:OPTIONS], a bare target, target=TARGET, and lists of them with commas."""
    for mount in mounts.split(","):
        key, equals, value = mount.partition("=")
        if not equals:
            reading.note_created(mount.split(":")[:2][-1])
        elif key in ("target", "dst", "destination"):
            reading.note_created(value)


def note_version(reading: Reading, requirement: LocatedText) -> str | None:
    """The name in a requirement. Its pin is noted if the package is one whose version is judged."""
    if not (match := _REQUIREMENT.fullmatch(requirement.value)):
        return None
    name = canonicalize_name(match[1])
    if match[2] and name in (*reading.sources.versions.values(), *reading.sources.companions):
        reading.recipe.versions.setdefault((name, match[2]), requirement.place)
    return name


def _install(
    reading: Reading, installer: str, arguments: Sequence[LocatedText], context: CommandContext
) -> None:
    reading.note_step(installer, context)
    installs = reading.installs.setdefault(context.container, set())
    for before, word in zip([LocatedText(), *arguments], arguments, strict=False):
        if word.value.startswith("-") or (installer == "pip" and _PIP_VALUED.fullmatch(before.value)):
            continue
        if installer == "apt" and word.known:
            installs.add(word.value.partition("=")[0])
        elif before.value not in ("-r", "--requirement", "-e") and (name := note_version(reading, word)):
            installs.add(name)
        elif not any(each.value.startswith("--python") for each in arguments):
            reading.note_step("requirements" if installer == "pip" else "script", context)
