"""What the arguments of known programs show: the command that they run, their images, files and packages."""

import posixpath
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from builder.deploy.reader.images import Consumer, is_tagged
from builder.deploy.reader.reading import Context, Reading
from builder.deploy.reader.text import UNKNOWN, LocatedText
from builder.inventory.builds import matches_any

Options = list[tuple[str, LocatedText]]

STARTS_CONTAINER = re.compile(
    rf"--container-image|(^|[;&|\n])\s*({UNKNOWN.pattern}\s+)?(sudo|srun|sbatch|docker|podman|enroot|apptainer)\s"
)
_ENGINE = re.compile(r"(?i)(.*/)?(docker|podman|nerdctl|buildah)|\$\{?\w*(docker|engine)\w*(\[@\])?\}?")
_PRINTERS = re.compile(r"grep|sed|awk|(\w+_)?(log|die|warn|info|error|fail|usage)\w*")
_OUTPUT_FLAGS = ("-t", "--tag", "--destination", "--cache-from", "--cache-to")
_OUTPUT_OPTION = r"-[a-zA-Z]*[oO]|--.*(out|log|dir|folder|target|prefix|cache|dump).*"
_PIP_VALUED = r"-[cfit]|--(.*-url|find-links|target|prefix|python|timeout|retries|constraint|.*-binary)"
_SYSTEM_INSTALLERS = ("apt", "apt-get", "dnf", "yum", "apk")
_PYTHON_INSTALLERS = ("pip", "pip3", "uv", "pipx", "conda", "mamba", "micromamba")


@dataclass(frozen=True)
class Syntax:
    valued: str = ""
    """The options that take the next word as their value."""
    switches: str | None = None
    """For a program whose options mostly take a value, a pattern of those that take none."""
    operands: int = 0
    """How many words stand between the options and the command."""


WRAPPERS = {
    **dict.fromkeys(("nohup", "setsid", "dumb-init"), Syntax()),
    **dict.fromkeys(("chrt", "gosu", "taskset"), Syntax(operands=1)),
    "env": Syntax("-u --unset -C --chdir"),
    "flock": Syntax("-w --timeout -E", operands=1),
    "ionice": Syntax("-c -n"),
    "nice": Syntax("-n"),
    "numactl": Syntax("-N -m -C -i -p --cpunodebind --membind --physcpubind --interleave --preferred"),
    "stdbuf": Syntax("-i -o -e"),
    "sudo": Syntax("-u -g -C -D"),
    "time": Syntax("-f -o"),
    "timeout": Syntax("-s --signal -k --kill-after", operands=1),
    "tini": Syntax("-p -e"),
    "xargs": Syntax("-a -d -E -I -L -n -P -s"),
}

_DOCKER = Syntax(
    switches="-[ditPqT]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|quiet|sig-proxy"
    "|no-healthcheck|oom-kill-disable|replace|no-deps|service-ports|use-api-socket)",
    operands=1,
)
_APPTAINER = Syntax(
    "-B --bind --env --env-file --mount --pwd -H --home -W --workdir -o --overlay", operands=1
)

# These run their command somewhere else. The operand names the image, the container or the machine.
LAUNCHERS = {
    **{
        f"{engine} {verb}": _DOCKER
        for engine in ("docker", "podman", "nerdctl", "docker container", "docker compose")
        for verb in ("run", "create", "exec")
    },
    **{f"{engine} {verb}": _APPTAINER for engine in ("apptainer", "singularity") for verb in ("run", "exec")},
    "enroot start": Syntax("-c --conf -e --env -m --mount --rc", operands=1),
    "kubectl exec": Syntax("-c --container -n --namespace", operands=1),
    "ssh": Syntax("-b -c -D -E -F -i -J -l -L -o -p -R", operands=1),
    "srun": Syntax(
        switches="-[lKOuvQkXEHsZ]+|--(no-.*|overlap|exclusive|exact|label|unbuffered|pty|overcommit|verbose|quiet"
        "|oversubscribe|kill-on-bad-exit|preserve-env|contiguous|whole|multi-prog|interactive|spread-job"
        "|container-(mount-home|remap-root|writable|readonly|entrypoint|entrypoint-log))"
    ),
}


def split_options(words: Sequence[LocatedText], syntax: Syntax) -> tuple[Options, list[LocatedText]]:
    """The leading options, each with its value or an empty text, and the words after them."""
    options: Options = []
    rest = deque(words)
    while rest and re.match("-.", rest[0].value):
        name, equals, _ = (word := rest.popleft()).value.partition("=")
        if name == "--":
            break
        if syntax.switches is None:
            valued = name in syntax.valued.split()
        else:
            valued = not re.fullmatch(syntax.switches, name) and (name.startswith("--") or len(name) == 2)
            valued = valued and not (rest and rest[0].value.startswith("--"))
        options.append((name, rest.popleft() if valued and rest and not equals else word.cut(len(name) + 1)))
    return options, list(rest)


def split_launch(
    reading: Reading, words: Sequence[LocatedText], syntax: Syntax
) -> tuple[Options, list[LocatedText]]:
    """Like `split_options`, but also passes the unknown words that stand for more options."""

    def is_image(word: LocatedText) -> bool:
        shown = reading.shown(word.value)
        return is_tagged(shown) or bool(re.search(r"(?i)^\$.*(image|img)|^\S+/\S+:\S+$", shown))

    options, rest = split_options(words, syntax)
    if len(rest) < 2 or UNKNOWN.sub("", rest[0].value) or (syntax.operands and is_image(rest[0])):
        return options, rest
    if rest[1].value in ("-c", "-lc", "--") or (rest[1].value == "-m" and not syntax.operands):
        return options, rest
    more, after = split_launch(reading, rest[1:], syntax)
    if after and (more or is_image(after[0]) or matches_any(after[0].value, reading.sources.images)):
        return [*options, *more], after
    return options, rest


def read_directives(reading: Reading, script: LocatedText, context: Context) -> Context:
    """Reads a script's #SBATCH lines. Returns the context of the script's commands."""
    for line in script.find(r"""(?m)^[ \t]*#SBATCH[ \t]((?:"[^"\n]*"|'[^'\n]*'|(?<=\S)#|[^#\n])*)""", 1):
        note_images(reading, words := line.words(), context)
        for mounts in _values(words, "--container-mounts"):
            reading.note_mounts(mounts.value)
        for image in _values(words, "--container-image"):
            context = replace(context, container=reading.shown(image.value))
    return context


def note_assignment(reading: Reading, name: str, value: LocatedText, context: Context) -> None:
    """Notes the images in a variable, which may hold one image, or a command that runs elsewhere."""
    if not re.search(r"[\s\0]|^--[\w-]+=", value.value):
        if context.pulls:
            reading.images.note_setting(name, value)
    elif "\0" in value.value:
        note_images(reading, list(value.find(r"[^\0]+")), context, whole=False)
    elif ":" in value.value and (value.value.startswith("-") or STARTS_CONTAINER.search(value.value)):
        note_images(reading, value.words(), context, whole=False)


def note_images(reading: Reading, words: Sequence[LocatedText], context: Context, whole: bool = True) -> None:
    """Notes the images among the words of a command. One that is not `whole` may not have its image yet."""
    if not words or not context.pulls or _PRINTERS.fullmatch(words[0].value):
        return
    images, programs = reading.images, {posixpath.basename(word.value) for word in words}
    consumer: Consumer = "enroot" if "enroot" in programs else "docker"
    consumer = "apptainer" if programs & {"apptainer", "singularity", "skopeo"} else consumer
    if "skopeo" in programs and programs & {"copy", "sync"}:
        images.built.append(words[-1])
    if any(program.endswith("executor") for program in programs):
        images.built += _values(words, *_OUTPUT_FLAGS[2:])
    for word in _values(words, "--container-image"):
        images.add(word, consumer="enroot")
    for word in _values(words, "--image"):
        images.add(word, certain=False)
    for setting in _values(words, "--set", "--set-string") if "helm" in programs else ():
        for tag in setting.find(r"(?i)image\.?tag=([^,]+)", 1):
            images.note_override(tag)
    for index, word in enumerate(words):
        if _ENGINE.fullmatch(reading.shown(word.value)):
            _engine(reading, words[index + 1 :], whole)
        elif consumer != "docker" and word.value.startswith("docker://"):
            images.add(word, consumer=consumer)
        elif ":" in word.value:
            images.note_argument(word, "", "it is given to a program that is not known to pull it")


def _engine(reading: Reading, words: Sequence[LocatedText], whole: bool) -> None:
    """Reads the arguments of Docker, or of a program that takes the same."""
    images, words = reading.images, split_options(words, _DOCKER)[1]
    words = words[1:] if words and words[0].value in ("container", "image", "buildx", "builder") else words
    verb, arguments = words[0].value if words else "", words[1:]
    if verb in ("build", "bud"):
        images.built += _values(arguments, *_OUTPUT_FLAGS)
    elif verb in ("tag", "commit", "push", "import"):
        images.built += arguments[-1:]
        images.echoes += arguments[:-1]
    elif verb in ("run", "create", "pull"):
        options, rest = split_launch(reading, arguments, _DOCKER)
        for image in rest[:1]:
            images.add(image, certain=whole, platform=dict(options).get("--platform", LocatedText()).value)
    else:
        images.echoes += arguments


def _values(words: Sequence[LocatedText], *flags: str) -> list[LocatedText]:
    """Returns the values of some flags, whether `=` or a space comes before them."""
    found: list[LocatedText] = []
    for index, word in enumerate(words):
        name, equals, _ = word.value.partition("=")
        if name in flags:
            found += [word.cut(len(name) + 1)] if equals else words[index + 1 : index + 2]
    return [each for each in found if each.value]


def note_effects(
    reading: Reading, words: Sequence[LocatedText], context: Context, stdin: LocatedText | None = None
) -> None:
    """Notes what a command reads, writes and installs."""
    name, arguments = posixpath.basename(words[0].value), words[1:]
    operands = [word for word in arguments if not word.value.startswith("-")]
    verbs = [word.value for word in operands[:3]]
    if "install" in verbs:
        start = arguments.index(operands[verbs.index("install")]) + 1
        if name in _SYSTEM_INSTALLERS + _PYTHON_INSTALLERS or not words[0].known:
            _install(reading, "apt" if name in _SYSTEM_INSTALLERS else "pip", arguments[start:], context)
        else:
            reading.note_step("script", context)
    if name in ("rm", "rmdir"):
        return
    if name in ("mkdir", "touch", "mkfifo", "venv", "virtualenv") or verbs[:1] in (["venv"], ["clone"]):
        for operand in operands:
            reading.note_created(operand.value)
    elif name == "tee":
        for operand in operands:
            reading.note_output(operand, stdin, context)
    elif name in ("cp", "mv", "ln", "install", "rsync") and len(operands) > 1:
        *arguments, target = operands
        if target.value.endswith(("/", "/bin")):
            target = target.spelled(posixpath.join(target.value, posixpath.basename(operands[0].value)))
        reading.note_output(target, None, context)
    option = ""
    for word in arguments:
        if match := re.match(r"(--[\w-]+)=", word.value):
            option, word = match[1], word.cut(match.end())
        if word.value.startswith("/") and re.fullmatch(_OUTPUT_OPTION, option):
            reading.note_created(word.value)
        elif reading.in_image(word.value) and not re.match(r"--.*(model|tokenizer|lora)", option):
            for path in word.find(r"^[^\s:,\[{]+"):
                reading.need("path", path, context)
        option = word.value


def _install(reading: Reading, installer: str, arguments: Sequence[LocatedText], context: Context) -> None:
    reading.note_step(installer, context)
    installs = reading.installs[context.container]
    for before, word in pairwise([LocatedText(), *arguments]):
        if word.value.startswith("-") or (installer == "pip" and re.fullmatch(_PIP_VALUED, before.value)):
            continue
        if installer == "apt" and word.known:
            installs.add(word.value.partition("=")[0])
        elif before.value not in ("-r", "--requirement", "-e") and (name := reading.note_version(word)):
            installs.add(name)
        elif not any(each.value.startswith("--python") for each in arguments):
            reading.note_step("requirements" if installer == "pip" else "script", context)
