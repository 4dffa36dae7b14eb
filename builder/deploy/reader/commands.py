"""What one command means: a server, a wrapper around another command, a builtin, or a program."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from builder.deploy.reader.effects import note_effects, note_mounts
from builder.deploy.reader.expansion import as_array, fields
from builder.deploy.reader.launchers import (
    LAUNCHERS,
    STARTS_CONTAINER,
    WRAPPERS,
    WrapperSyntax,
    note_images,
    split_launch,
    split_options,
)
from builder.deploy.reader.python import read_python
from builder.deploy.reader.reading import FLAG, CommandContext, Reading
from builder.deploy.reader.text import UNKNOWN, LocatedText, join
from builder.inventory.builds import matches_any
from builder.surface.flags import top_module
from builder.surface.imports import Import

if TYPE_CHECKING:
    from builder.deploy.reader.shell import Shell

_PYTHON = re.compile(r"python[\d.]*")
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
# These take a server's command as text to look for or to print.
_MENTIONING = re.compile(r"p?kill(all)?|[pef]?grep|rg|ps|pidof|[gm]?awk|sed|cat|tee|logger|curl|git|jq")
_SUBMITS = re.compile(r"\b(kubectl|oc)\b.*\b(apply|create|replace)\b|(?<![\w.-])(sbatch|bash|sh|ssh)(?!\S)")


def run_program(
    shell: "Shell", words: Sequence[LocatedText], context: CommandContext, stdin: LocatedText | None
) -> LocatedText | None:
    """Follows a command that is no function or builtin. Returns its output, where that is plain to see."""
    reading, program = shell.reading, words[0]
    name = posixpath.basename(program.value)
    note_images(reading, words, context)
    if FLAG.match(program.value):
        reading.note_loose_flags(join(words, " "))
        if reading.has_server:
            reading.note_unread(
                program.place, f"{program.value} starts a command, so the line before lacks its \\"
            )
        return None
    if _launch(shell, words, context, stdin):
        return None
    if program.value.startswith("/"):
        reading.need("path", program, context)
    elif re.fullmatch(r"\w[\w.+-]*", program.value):
        reading.need("program", program, context)
    if name in WRAPPERS:
        rest = split_options(words[1:], WRAPPERS[name])[1][WRAPPERS[name].operands :]
        inner = shell.child() if rest and "=" in rest[0].value else shell
        while rest and (match := re.match(r"(\w+)=", rest[0].value)):
            inner.assign(rest[0].cut(0, match.end(1)), (rest.pop(0).cut(match.end()),), context)
        if (not rest or rest[0].value == "-c" or " " in rest[0].value) and _wrapped_server(
            inner, words, context
        ):
            return None
        return inner.run(rest, context, stdin)
    if name in _SHELLS:
        _shell(shell, words, context, stdin)
    elif _server(reading, words, context):
        pass
    elif _PYTHON.fullmatch(name):
        _python(shell, words, context, stdin)
    else:
        note_effects(reading, words, context, stdin)
        if not _MENTIONING.fullmatch(name):
            _other(shell, words, context, stdin)
        return stdin if name == "tee" or (name == "cat" and len(words) == 1) else None
    return None


def run_entrypoint(
    shell: "Shell", words: Sequence[LocatedText], context: CommandContext, stdin: LocatedText | None = None
) -> None:
    """Follows a container's command. Bare flags for one of the stack's images are taken for the server's."""
    if words and FLAG.match(words[0].value) and matches_any(context.container, shell.reading.sources.images):
        if words[0].value in ("-c", "-lc"):
            _shell(shell, [LocatedText("sh"), *words], context, stdin)
        else:
            shell.reading.command_line(shell.reading.server(words[0].place, context), words)
    elif words and FLAG.match(words[0].value):
        shell.reading.note_loose_flags(join(words, " "))
    else:
        shell.run(words, context, stdin)


def run_file(shell: "Shell", name: LocatedText, context: CommandContext, *, sourced: bool = False) -> None:
    """Follows a script that the recipe sources or runs, if it can be found."""
    reading = shell.reading
    text = reading.find_file(name)
    if text is None:
        reading.need("path", name, context)
        if sourced or not reading.in_image(name.value):
            reading.note_step("script", context)
            reading.note_unread(
                name.place, f"{name.value} was not read: it is not beside the recipe", context
            )
    elif text not in reading.open_files:
        reading.open_files.append(text)
        if re.match(r"#!.*python", text.value):
            read_python(shell, text, context)
        else:
            shell.read(text, context)
        reading.open_files.pop()


def _server(reading: Reading, words: Sequence[LocatedText], context: CommandContext) -> bool:
    """Reads the command if it starts the server: as `python -m MODULE`, as that module's file, or by name."""
    name = posixpath.basename(words[0].value)
    is_python = bool(_PYTHON.fullmatch(name)) or not words[0].known
    module, rest = _python_target(words) if is_python else (None, [])
    for command in reading.sources.commands:
        parts, has_model = command.split(), False
        if module and (module.value == command or module.value.endswith(command.replace(".", "/") + ".py")):
            reading.need("path" if "/" in module.value else "module", module, context)
            start, arguments = module, rest
        elif "." not in name and [name, *(word.value for word in words[1 : len(parts)])] == parts:
            start, arguments = words[0], list(words[len(parts) :])
            if arguments and not arguments[0].value.startswith("-") and not reading.is_list(arguments[0]):
                has_model = bool(arguments.pop(0).value)
        else:
            continue
        if not any(word.value in ("-h", "--help") for word in arguments):
            reading.command_line(server := reading.server(start.place, context), arguments)
            server.flags = [replace(flag, after_model=has_model) for flag in server.flags]
            note_effects(reading, [start, *arguments], context, None)
        return True
    return False


def _python_target(words: Sequence[LocatedText]) -> tuple[LocatedText | None, list[LocatedText]]:
    """The module or the file that Python runs, and its arguments."""
    for index, word in enumerate(words[1:], start=1):
        if re.fullmatch("-[a-zA-Z]*m", word.value) and index + 1 < len(words):
            return words[index + 1], list(words[index + 2 :])
        if word.value.startswith("-m"):
            return word.cut(2), list(words[index + 1 :])
        if re.fullmatch("-|-[a-zA-Z]*c", word.value):
            break
        if not word.value.startswith("-") and words[index - 1].value not in ("-W", "-X"):
            return word, list(words[index + 1 :])
    return None, []


def _python(
    shell: "Shell", words: Sequence[LocatedText], context: CommandContext, stdin: LocatedText | None
) -> None:
    reading = shell.reading
    if "/" in words[0].value and not reading.in_image(words[0].value):
        context = replace(context, caveat="it is for a Python that may not be the image's")
    target, rest = _python_target(words)
    if target is None:
        codes = (b for a, b in pairwise(words) if re.fullmatch("-[a-zA-Z]*c", a.value))
        if code := next(codes, stdin):
            read_python(shell, code, context)
    elif target.value.endswith(".py") or "/" in target.value:
        text = reading.find_file(target)
        if text is None:
            reading.need("path", target, context)
        elif reading.mentions_server(text.value):
            read_python(shell, text, context)
        elif reading.sources.parser and top_module(reading.sources) in text.value:
            read_python(shell, text, context, only_imports=True)
        note_effects(reading, [target, *rest], context, None)
        _other(shell, [target, *rest], context, None)
    else:
        if not target.known and rest:
            reading.note_unread(target.place, f"cannot tell whether {target.value} is the server")
        reading.need("module", target, context)
        if target.known:
            reading.note_import(Import(target.value, "", *target.place), context)
        note_effects(reading, [target, *rest], context, None)
        _wrapped_server(shell, [target, *rest], context)


def _shell(
    shell: "Shell", words: Sequence[LocatedText], context: CommandContext, stdin: LocatedText | None
) -> None:
    options, rest = split_options(words[1:], WrapperSyntax("-o -O -eo -euo -euxo -exo -xeo -uo"))
    if any(re.fullmatch("-[a-z]*c[a-z]*", name) for name, _ in options) and rest:
        shell.child(rest[2:]).read(rest[0], context)
    elif rest and not any(name == "-s" for name, _ in options):
        shell.reading.note_loose_flags(join(rest, " "))
        run_file(shell.child(rest[1:]), rest[0], context)
    elif stdin:
        shell.child(rest).read(stdin, context)
    else:
        shell.reading.note_step("script", context)
        shell.reading.note_unread(
            words[0].place, f"the script that {words[0].value} is given was not read", context
        )


def _other(
    shell: "Shell", words: Sequence[LocatedText], context: CommandContext, stdin: LocatedText | None
) -> None:
    """Follows an unknown program, which may be a script beside the recipe or a wrapper of the server."""
    reading, program = shell.reading, words[0]
    if _wrapped_server(shell, words, context):
        return
    if stdin and (reading.mentions_server(stdin.value) or _SUBMITS.search(" ".join(w.value for w in words))):
        shell.child().read_as("", stdin, context)
    elif program.value.endswith(".sh") or posixpath.basename(program.value) in reading.written:
        reading.note_loose_flags(join(words, " "))
        run_file(shell.child(words[1:]), program, context)
    elif UNKNOWN.search(posixpath.basename(program.value)):
        reading.note_loose_flags(join(words, " "))
        if len(words) > 1 and words[1].value in (*WRAPPERS, *_SHELLS, "python", "python3"):
            shell.run(words[1:], context, stdin)
        reading.note_unread(program.place, f"cannot tell which program {program.value} is", context)


def _wrapped_server(shell: "Shell", words: Sequence[LocatedText], context: CommandContext) -> bool:
    """Finds the server among the arguments of a wrapper whose options are not known."""
    reading = shell.reading
    if not reading.mentions_server(" ".join(word.value for word in words)):
        for script in (word.without(r"^--[\w-]+=") for word in words[1:] if " " in word.value):
            if STARTS_CONTAINER.search(script.value):
                shell.child().read(script, context)
        return False
    for index, word in enumerate(words[1:], start=1):
        reading.step()
        name = posixpath.basename(word.value)
        if re.search(r"\s", word.value) and reading.mentions_server(word.value):
            shell.child().read(word.without(r"^--[\w-]+="), context)
            return True
        if name in (*_SHELLS, "docker", "srun") or _PYTHON.fullmatch(name):
            shell.run(words[index:], context)
            return True
        if _server(
            reading, [LocatedText("python"), *words[index:]] if name == "-m" else words[index:], context
        ):
            return True
    return False


def _launch(
    shell: "Shell", words: Sequence[LocatedText], context: CommandContext, stdin: LocatedText | None
) -> bool:
    """Follows the command if it runs another in a container or on another machine."""
    reading = shell.reading
    start = [posixpath.basename(words[0].value), *(word.value for word in words[1:3])]
    launcher = next((name for length in (3, 2, 1) if (name := " ".join(start[:length])) in LAUNCHERS), None)
    if launcher is None:
        return False
    syntax = LAUNCHERS[launcher]
    options, rest = split_launch(reading, words[len(launcher.split()) :], syntax)
    given = dict(options)
    image = (
        given.get("--container-image")
        or given.get("--container-name")
        or next(iter(rest[: syntax.operands]), None)
    )
    container = (
        reading.shown(image.value)
        if image
        else context.container
        if context.container in reading.images.names
        else launcher
    )
    container = reading.containers.setdefault(container, container)
    for name in given.keys() & {"--name", "--container-name"}:
        reading.containers.setdefault(reading.shown(given[name].value), container)
    inner, context = shell.child(), replace(context, container=container)
    for name, value in options:
        if name in ("-e", "--env", "--export", "--container-env"):
            for setting in value.find(r"[^,]+" if name in ("--export", "--container-env") else r"(?s).+"):
                variable, equals, _ = setting.value.partition("=")
                reading.variable(setting.cut(0, len(variable)))
                if equals:
                    inner.assign(setting.cut(0, len(variable)), (setting.cut(len(variable) + 1),), context)
        elif name in ("-v", "--volume", "--mount", "--tmpfs", "--container-mounts", "-B", "--bind", "-m"):
            note_mounts(reading, value.value)
        elif name == "--health-cmd":
            inner.read(value, context)
    command = rest[syntax.operands :]
    command = command[1:] if command and command[0].value == "--" else command
    if launcher == "ssh":
        inner.read(join(command, " ") if command else stdin or LocatedText(), context)
    else:
        entrypoint = [given["--entrypoint"]] if given.get("--entrypoint", LocatedText()).value else []
        run_entrypoint(inner, [*entrypoint, *command], context, stdin)
    return True


_NAMES = """
    . : [ [[ alias bg break builtin caller cd command compgen complete continue coproc declare dirs disown
    echo enable eval exec exit export false fc fg getopts hash help history jobs kill let local logout mapfile
    popd printf pushd pwd read readarray readonly return set shift shopt source suspend test time times trap
    true type typeset ulimit umask unalias unset wait which
"""
BUILTINS = frozenset(_NAMES.split())


def run_builtin(
    shell: "Shell", words: Sequence[LocatedText], context: CommandContext, stdin: LocatedText | None
) -> LocatedText | None:
    """Follows one builtin. Returns its output, where that is plain to see."""
    reading, name, arguments = shell.reading, words[0].value, words[1:]
    valued = {"exec": "-a", "read": "-d -n -N -p -t -u", "printf": "-v", "mapfile": "-d -n -s -u"}
    options, operands = split_options(arguments, WrapperSyntax(valued=valued.get(name, "")))
    given = dict(options)
    if name == "echo":
        return join(arguments[bool(arguments and re.fullmatch("-[neE]+", arguments[0].value)) :], " ")
    if name in ("which", "type", "hash") or (name == "command" and given.keys() & {"-v", "-V"}):
        for program in operands:
            reading.note_tested("program", program, context)
        return operands[0] if len(operands) == 1 and name in ("which", "command") else None
    if name == "test" and given.keys() & {"-e", "-f", "-d", "-x"} and operands:
        reading.note_tested("path", operands[0], context)
    elif name in ("exec", "command") and operands and operands[0].value not in BUILTINS:
        return run_program(shell, operands, context, stdin)
    elif name in ("builtin", "command", "time", "coproc"):
        return shell.run(operands, context, stdin)
    elif name == "eval":
        shell.read(join(arguments, " "), context)
    elif name == "trap" and len(operands) > 1 and operands[0].value != "-":
        shell.read(operands[0], replace(context, testing=False, required=False))
    elif name in ("source", ".") and operands:
        run_file(shell, operands[0], context, sourced=True)
    elif name in ("cd", "pushd") and operands:
        reading.need("path", operands[0], context)
        reading.note_step("PYTHONPATH", context)  # Python also imports from the working folder.
    elif name == "set" and arguments and (arguments[0].value == "--" or arguments[0].value[:1] not in "-+"):
        shell.variables["@"] = as_array(arguments[arguments[0].value == "--" :])
    elif name == "shift" and "@" in shell.variables:
        count = int(operands[0].value[:9]) if operands and operands[0].value.isdecimal() else 1
        shell.variables["@"] = tuple(as_array(fields(each)[count:])[0] for each in shell.variables["@"])
    elif name == "printf" and "-v" in given:
        shell.variables[given["-v"].value] = (reading.unknown(join(words, " ")),)
    elif name in ("read", "mapfile", "readarray"):
        for variable in operands:
            value = stdin if stdin and len(operands) == 1 else None
            if value and name == "read" and given.keys() & {"-a", "-ra"}:
                shell.variables[variable.value] = as_array(value.find(r"\S+"))
            elif value and name == "read" and "-d" in given:
                shell.variables[variable.value] = (value,)
            else:
                unknown = reading.unknown(variable.spelled(f"${variable.value}"))
                shell.variables[variable.value] = (unknown,)
    return None
