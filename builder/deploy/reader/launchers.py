"""Programs that run another command, and how to find that command and its image among their arguments."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from builder.deploy.pins.mentions import Consumer, is_tagged
from builder.deploy.reader.effects import note_mounts
from builder.deploy.reader.reading import CommandContext, Reading
from builder.deploy.reader.text import UNKNOWN, LocatedText
from builder.inventory.builds import matches_any

Options = list[tuple[str, LocatedText]]

STARTS_CONTAINER = re.compile(
    rf"--container-image|(^|[;&|\n])\s*({UNKNOWN.pattern}\s+)?(sudo|srun|sbatch|docker|podman|enroot|apptainer)\s"
)
_ENGINE = re.compile(r"(?i)(.*/)?(docker|podman|nerdctl|buildah)|\$\{?\w*(docker|engine)\w*(\[@\])?\}?")
_PRINTERS = re.compile(r"grep|sed|awk|(\w+_)?(log|die|warn|info|error|fail|usage)\w*")
_OUTPUT_FLAGS = ("-t", "--tag", "--destination", "--cache-from", "--cache-to")


@dataclass(frozen=True)
class WrapperSyntax:
    valued: str = ""
    """The options that take the next word as their value."""
    switches: str | None = None
    """For a program whose options mostly take a value, a pattern of those that take none."""
    operands: int = 0
    """How many words stand between the options and the command."""


WRAPPERS = {
    "chrt": WrapperSyntax(operands=1),
    "env": WrapperSyntax("-u --unset -C --chdir"),
    "flock": WrapperSyntax("-w --timeout -E", operands=1),
    "gosu": WrapperSyntax(operands=1),
    "ionice": WrapperSyntax("-c -n"),
    "nice": WrapperSyntax("-n"),
    "nohup": WrapperSyntax(),
    "numactl": WrapperSyntax("-N -m -C -i -p --cpunodebind --membind --physcpubind --interleave --preferred"),
    "setsid": WrapperSyntax(),
    "stdbuf": WrapperSyntax("-i -o -e"),
    "sudo": WrapperSyntax("-u -g -C -D"),
    "taskset": WrapperSyntax(operands=1),
    "time": WrapperSyntax("-f -o"),
    "timeout": WrapperSyntax("-s --signal -k --kill-after", operands=1),
    "tini": WrapperSyntax("-p -e"),
    "dumb-init": WrapperSyntax(),
    "xargs": WrapperSyntax("-a -d -E -I -L -n -P -s"),
}

_DOCKER = WrapperSyntax(
    switches="-[ditPqT]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|quiet|sig-proxy"
    "|no-healthcheck|oom-kill-disable|replace|no-deps|service-ports|use-api-socket)",
    operands=1,
)
_APPTAINER = WrapperSyntax(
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
    "enroot start": WrapperSyntax("-c --conf -e --env -m --mount --rc", operands=1),
    "kubectl exec": WrapperSyntax("-c --container -n --namespace", operands=1),
    "ssh": WrapperSyntax("-b -c -D -E -F -i -J -l -L -o -p -R", operands=1),
    "srun": WrapperSyntax(
        switches="-[lKOuvQkXEHsZ]+|--(no-.*|overlap|exclusive|exact|label|unbuffered|pty|overcommit|verbose|quiet"
        "|oversubscribe|kill-on-bad-exit|preserve-env|contiguous|whole|multi-prog|interactive|spread-job"
        "|container-(mount-home|remap-root|writable|readonly|entrypoint|entrypoint-log))"
    ),
}


def split_options(words: Sequence[LocatedText], syntax: WrapperSyntax) -> tuple[Options, list[LocatedText]]:
    """The leading options, each with its value or an empty text, and the words after them."""
    options: Options = []
    index = 0
    while index < len(words) and re.match("-.", words[index].value):
        word = words[index]
        name, equals, _ = word.value.partition("=")
        index += 1
        if name == "--":
            break
        if syntax.switches is None:
            valued = name in syntax.valued.split()
        else:
            valued = not re.fullmatch(syntax.switches, name) and (name.startswith("--") or len(name) == 2)
            valued = valued and not (index < len(words) and words[index].value.startswith("--"))
        if valued and not equals and index < len(words):
            options.append((name, words[index]))
            index += 1
        else:
            options.append((name, word.cut(len(name) + 1)))
    return options, list(words[index:])


def split_launch(
    reading: Reading, words: Sequence[LocatedText], syntax: WrapperSyntax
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


def read_directives(reading: Reading, script: LocatedText, context: CommandContext) -> CommandContext:
    """Reads a script's #SBATCH lines. Returns the context of the script's commands."""
    for line in script.find(r"""(?m)^[ \t]*#SBATCH[ \t]((?:"[^"\n]*"|'[^'\n]*'|(?<=\S)#|[^#\n])*)""", 1):
        note_images(reading, words := line.words(), context)
        for mounts in _values(words, "--container-mounts"):
            note_mounts(reading, mounts.value)
        for image in _values(words, "--container-image"):
            context = replace(context, container=reading.shown(image.value))
    return context


def note_assignment(reading: Reading, name: str, value: LocatedText, context: CommandContext) -> None:
    """Notes the images in a variable, which may hold one image, or a command that runs elsewhere."""
    if not re.search(r"[\s\0]|^--[\w-]+=", value.value):
        if context.pulls:
            reading.images.note_setting(name, value)
    elif "\0" in value.value:
        note_images(reading, list(value.find(r"[^\0]+")), context, whole=False)
    elif ":" in value.value and (value.value.startswith("-") or STARTS_CONTAINER.search(value.value)):
        note_images(reading, value.words(), context, whole=False)


def note_images(
    reading: Reading, words: Sequence[LocatedText], context: CommandContext, *, whole: bool = True
) -> None:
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
