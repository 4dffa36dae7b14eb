"""Reading a Dockerfile: the images that it takes from, its steps, and the command that it starts."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from builder.deploy.reader.reading import Context, Reading
from builder.deploy.reader.shell import Shell
from builder.deploy.reader.text import UNKNOWN, LocatedText, join

_ESCAPE = re.compile(r"(?:[ \t]*#[ \t]*\w+[ \t]*=.*\n)*?[ \t]*#[ \t]*(?i:escape)[ \t]*=[ \t]*`")
_TAKES_HEREDOCS = re.compile(r"(?i)\s*(ONBUILD\s+)?(RUN|COPY|ADD)\s")
_HEREDOC = re.compile(
    r"""(?<!\S)\d*<<(?P<chomp>-?)[ \t]*(?P<quote>["']?)(?P<name>[^\s<>"'|&;()]+)(?P=quote)"""
    r"""|"(?:[^"\\]|\\.)*"|'[^']*'|\$\(\([^()]*\)\)"""
)
_PARTS = re.compile(r"(?i)\s*(ONBUILD\s+)?(\w+)\s+((?:--[a-z]\S*\s+)*)")


@dataclass
class _Stage:
    shell: Shell
    context: Context
    commands: dict[str, list[LocatedText]] = field(default_factory=dict)
    """Its ENTRYPOINT and CMD."""


def read_dockerfile(reading: Reading, text: LocatedText) -> None:
    stages = {"": (stage := _Stage(Shell(reading), Context(pulls=False)))}
    taken: list[tuple[LocatedText, bool]] = []
    for deferred, keyword, options, rest, heredoc in _instructions(reading, text):
        shell, context = stage.shell, stage.context
        for name in options.without("[\"']").find(r"--(?:mount=(?:\S*,)?)?from=([^,\s]+)", 1):
            taken += [(each, deferred) for each in shell.interpolate(name)]
        if deferred:
            continue
        if keyword == "FROM" and (words := rest.words()):
            image = stages[""].shell.interpolate(words[0])[-1]
            if not _is_stage(image, stages):
                reading.images.add(image, platform=options.value.partition("=")[2].strip(), strict=True)
            base = reading.shown(image.value)
            parent = stages.get(base.lower()) or _Stage(stages[""].shell, Context(base, pulls=False))
            reading.containers[parent.context.container] = parent.context.container
            stage = replace(parent, shell=parent.shell.child(), commands=dict(parent.commands))
            stages[words[-1].value.lower() if len(words) > 2 else str(rest.place)] = stage
        elif keyword in ("ENV", "ARG"):
            # In the old form, `ENV NAME value`, the rest of the line is the value.
            settings = rest.replace(r"^(\w+)\s+(?!\w+=)(.*)", lambda m: f'{m[1]}="{m[2].strip(chr(34))}"')
            shell.read(join([LocatedText("export "), rest if keyword == "ARG" else settings]), context)
        elif keyword == "RUN":
            for mount in re.findall(r"--mount=(\S+)", options.value):
                reading.note_mounts(mount)
            if heredoc and _HEREDOC.fullmatch(rest.value.partition("\n")[0].strip()):
                shell.child().read(heredoc, context)
            else:
                _run(shell.child(), rest, context)
        elif keyword == "HEALTHCHECK" and (match := re.match(r"(?i)CMD\s+", rest.value)):
            _run(shell.child(), rest.cut(match.end()), context)
        elif keyword in ("ENTRYPOINT", "CMD"):
            stage.commands[keyword] = _exec_form(rest) or [rest.spelled("sh"), LocatedText("-c"), rest]
        elif keyword in ("COPY", "ADD", "WORKDIR", "VOLUME"):
            paths = _exec_form(rest) or list(next(rest.find(".*")).find(r"\S+"))
            if heredoc and paths:
                reading.note_output(paths[-1], heredoc, context)
            elif paths:
                target = shell.interpolate(paths[-1])[0].value
                into = paths[:-1] if target.endswith("/") else []
                for file in [posixpath.basename(each.value) for each in into] or [""]:
                    reading.note_created(posixpath.join(target, file))
                reading.note_step("PYTHONPATH", context)
    for name, deferred in (each for each in taken if not _is_stage(each[0], stages)):
        if re.search("[:/]", name.value) or not name.known:
            reading.images.add(name, strict=True)
        elif not name.value.isdecimal():
            reason = "it is no stage of this file and has no tag, so it may be a build context"
            reading.images.leave(name, reason, exempt=deferred)
    for each in stages.values():
        command = [*each.commands.get("ENTRYPOINT", []), *each.commands.get("CMD", [])]
        each.shell.child().run_entrypoint(command, each.context)


def _is_stage(name: LocatedText, stages: Iterable[str]) -> bool:
    """Returns whether a word names a stage, as `base-${TARGETARCH}` may."""
    parts = UNKNOWN.split(name.value.lower(), maxsplit=3)
    return any(parts) and any(re.fullmatch(".*".join(map(re.escape, parts)), stage) for stage in stages)


def _run(shell: Shell, command: LocatedText, context: Context) -> None:
    if words := _exec_form(command):
        shell.run(words, context)
    else:
        shell.read(command, context)


def _exec_form(text: LocatedText) -> list[LocatedText] | None:
    """The words of a JSON list of strings. Docker takes anything else for shell."""
    try:
        words = json.loads(text.value)
    except ValueError:
        return None
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        return None
    return [each.decoded(word) for each, word in zip(text.find(r'"(?:[^"\\]|\\.)*"'), words, strict=True)]


def _instructions(
    reading: Reading, text: LocatedText
) -> Iterator[tuple[bool, str, LocatedText, LocatedText, LocatedText | None]]:
    """Yields each instruction's ONBUILD, keyword, options, rest with heredocs, and first heredoc."""
    escape = "`" if _ESCAPE.match(text.value) else "\\"
    lines, parts = re.finditer(r".+", text.value), []
    for line in lines:
        content = line[0].rstrip()
        if not content or content.lstrip().startswith("#"):
            continue
        parts.append(text.cut(line.start(), line.start() + len(content.removesuffix(escape))))
        if content.endswith(escape) and text.value[line.end() : line.end() + 99].strip():
            continue
        whole, parts, end, bodies = join(parts), [], line.end(), []
        for heredoc in _HEREDOC.finditer(whole.value) if _TAKES_HEREDOCS.match(whole.value) else ():
            if name := heredoc["name"]:
                indent = "\t " if heredoc["chomp"] else ""
                last = next((each for each in lines if each[0].rstrip().lstrip(indent) == name), None)
                bodies.append(text.cut(end + 1, last.start() if last else None))
                end = last.end() if last else len(text.value)
                if not last:
                    reason = f"its heredoc has no closing {name}"
                    reading.images.leave(whole.spelled("the rest of the file"), reason)
        if match := _PARTS.match(whole.value):
            rest = join([whole.cut(match.end()), text.cut(line.end(), end + bool(bodies))])
            yield bool(match[1]), match[2].upper(), whole.cut(*match.span(3)), rest, next(iter(bodies), None)
