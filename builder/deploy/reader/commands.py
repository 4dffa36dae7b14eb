"""What one command means: a server, a wrapper around another command, a builtin, or a program."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from builder.deploy.reader.arguments import (
    LAUNCHERS,
    STARTS_CONTAINER,
    WRAPPERS,
    Syntax,
    note_effects,
    note_images,
    split_launch,
    split_options,
)
from builder.deploy.reader.expansion import as_array, fields
from builder.deploy.reader.python import read_python
from builder.deploy.reader.reading import FLAG, Context
from builder.deploy.reader.text import UNKNOWN, LocatedText, join
from builder.surface.flags import top_module
from builder.surface.imports import Import

if TYPE_CHECKING:
    from builder.deploy.reader.shell import Shell

_PYTHON = re.compile(r"python[\d.]*")
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
# These take a server's command as text to look for or to print.
_MENTIONING = re.compile(r"p?kill(all)?|[pef]?grep|rg|ps|pidof|[gm]?awk|sed|cat|tee|logger|curl|git|jq")
_SUBMITS = re.compile(r"\b(kubectl|oc)\b.*\b(apply|create|replace)\b|(?<![\w.-])(sbatch|bash|sh|ssh)(?!\S)")
_NAMES = """
    . : [ [[ alias bg break builtin caller cd command compgen complete continue coproc declare dirs disown
    echo enable eval exec exit export false fc fg getopts hash help history jobs kill let local logout mapfile
    popd printf pushd pwd read readarray readonly return set shift shopt source suspend test time times trap
    true type typeset ulimit umask unalias unset wait which
"""
_BUILTINS = frozenset(_NAMES.split())


class Command:
    def __init__(
        self, shell: "Shell", words: Sequence[LocatedText], context: Context, stdin: LocatedText | None = None
    ) -> None:
        self.shell, self.reading, self.context, self.stdin = shell, shell.reading, context, stdin
        self.words, self.program, self.arguments = words, words[0], list(words[1:])
        self.name = posixpath.basename(words[0].value)

    def run(self) -> LocatedText | None:
        """Follows a command that is no function. Returns its output, where that is plain to see."""
        if self.program.value in _BUILTINS:
            return self._builtin()
        reading, program, name = self.reading, self.program, self.name
        note_images(reading, self.words, self.context)
        if FLAG.match(program.value):
            reading.note_loose_flags(*self.words)
            if reading.servers:
                message = f"{program.value} starts a command, so the line before lacks its \\"
                reading.note_unread(program.place, message)
            return None
        if self._launch():
            return None
        if re.fullmatch(r"(?s)/.*|\w[\w.+-]*", program.value):
            reading.need("path" if "/" in program.value else "program", program, self.context)
        if name in WRAPPERS:
            return self._wrapper(WRAPPERS[name])
        if name in _SHELLS:
            self.read_shell()
        elif self._server():
            pass
        elif _PYTHON.fullmatch(name):
            self._python()
        else:
            note_effects(reading, self.words, self.context, self.stdin)
            if not _MENTIONING.fullmatch(name):
                self._other()
        return self.stdin if name == "tee" or (name == "cat" and not self.arguments) else None

    def _wrapper(self, syntax: Syntax) -> LocatedText | None:
        rest = split_options(self.arguments, syntax)[1][syntax.operands :]
        inner = self.shell.child() if rest and "=" in rest[0].value else self.shell
        while rest and inner.export(rest[0], self.context):
            del rest[0]
        is_script = not rest or rest[0].value == "-c" or " " in rest[0].value
        if is_script and Command(inner, self.words, self.context)._wrapped_server():
            return None
        return inner.run(rest, self.context, self.stdin)

    def _server(self) -> bool:
        """Reads the command if it starts the server: by name, with `python -m`, or as that module's file."""
        reading, words = self.reading, self.words
        target = _python_target(words) if _PYTHON.fullmatch(self.name) or not self.program.known else []
        module = target[0].value if target else ""
        for command in reading.sources.commands:
            parts, has_model = command.split(), False
            if module == command or module.endswith(command.replace(".", "/") + ".py"):
                start, *arguments = target
                reading.need("path" if "/" in module else "module", start, self.context)
            elif "." not in self.name and [self.name, *(w.value for w in words[1 : len(parts)])] == parts:
                start, arguments = self.program, list(words[len(parts) :])
                if arguments and not arguments[0].value.startswith("-") and not reading.is_list(arguments[0]):
                    has_model = bool(arguments.pop(0).value)
            else:
                continue
            if not any(word.value in ("-h", "--help") for word in arguments):
                reading.note_server(start.place, self.context, arguments, after_model=has_model)
                note_effects(reading, [start, *arguments], self.context)
            return True
        return False

    def _python(self) -> None:
        shell, reading, context = self.shell, self.reading, self.context
        if "/" in self.program.value and not reading.in_image(self.program.value):
            context = replace(context, caveat="it is for a Python that may not be the image's")
        if not (words := _python_target(self.words)):
            codes = (b for a, b in pairwise(self.words) if re.fullmatch("-[a-zA-Z]*c", a.value))
            if code := next(codes, self.stdin):
                read_python(shell, code, context)
            return
        target, is_file = words[0], words[0].value.endswith(".py") or "/" in words[0].value
        if not is_file:
            reading.need("module", target, context)
            if target.known:
                reading.note_import(Import(target.value, "", *target.place), context)
            elif words[1:]:
                reading.note_unread(target.place, f"cannot tell whether {target.value} is the server")
        elif not (text := reading.find_file(target)):
            reading.need("path", target, context)
        elif reading.mentions_server(text.value):
            read_python(shell, text, context)
        elif reading.sources.parser and top_module(reading.sources) in text.value:
            read_python(shell, text, context, only_imports=True)
        note_effects(reading, words, context)
        inner = Command(shell, words, context)
        (inner._other if is_file else inner._wrapped_server)()

    def read_shell(self) -> None:
        """Follows the script that a shell is given: after -c, as a file, or as its input."""
        options, rest = split_options(self.arguments, Syntax("-o -O -eo -euo -euxo -exo -xeo -uo"))
        if any(re.fullmatch("-[a-z]*c[a-z]*", name) for name, _ in options) and rest:
            self.shell.child(rest[2:]).read(rest[0], self.context)
        elif rest and "-s" not in dict(options):
            self.reading.note_loose_flags(*rest)
            self._script(self.shell.child(rest[1:]), rest[0])
        elif self.stdin:
            self.shell.child(rest).read(self.stdin, self.context)
        else:
            self._unread_script(self.program, f"the script that {self.program.value} is given was not read")

    def _script(self, shell: "Shell", name: LocatedText, *, sourced: bool = False) -> None:
        """Follows a file that the recipe sources or runs, if it can be found."""
        reading = self.reading
        if not (text := reading.find_file(name)):
            reading.need("path", name, self.context)
            if sourced or not reading.in_image(name.value):
                self._unread_script(name, f"{name.value} was not read: it is not beside the recipe")
        elif text not in reading.open_files:
            reading.open_files.append(text)
            if re.match(r"#!.*python", text.value):
                read_python(shell, text, self.context)
            else:
                shell.read(text, self.context)
            reading.open_files.pop()

    def _unread_script(self, word: LocatedText, message: str) -> None:
        self.reading.note_step("script", self.context)
        self.reading.note_unread(word.place, message, self.context)

    def _other(self) -> None:
        """Follows an unknown program, which may be a script beside the recipe or a wrapper of the server."""
        reading, program, context, stdin = self.reading, self.program, self.context, self.stdin
        if self._wrapped_server():
            return
        line = " ".join(word.value for word in self.words)
        if stdin and (reading.mentions_server(stdin.value) or _SUBMITS.search(line)):
            self.shell.child().read_as("", stdin, context)
        elif program.value.endswith(".sh") or self.name in reading.written:
            reading.note_loose_flags(*self.words)
            self._script(self.shell.child(self.arguments), program)
        elif UNKNOWN.search(self.name):
            reading.note_loose_flags(*self.words)
            if self.arguments and self.arguments[0].value in (*WRAPPERS, *_SHELLS, "python", "python3"):
                self.shell.run(self.arguments, context, stdin)
            reading.note_unread(program.place, f"cannot tell which program {program.value} is", context)

    def _wrapped_server(self) -> bool:
        """Finds the server among the arguments of a wrapper whose options are not known."""
        shell, reading, context = self.shell, self.reading, self.context
        if not reading.mentions_server(" ".join(word.value for word in self.words)):
            for script in (word.without(r"^--[\w-]+=") for word in self.arguments if " " in word.value):
                if STARTS_CONTAINER.search(script.value):
                    shell.child().read(script, context)
            return False
        for index, word in enumerate(self.arguments):
            reading.step()
            name, rest = posixpath.basename(word.value), self.arguments[index:]
            if re.search(r"\s", word.value) and reading.mentions_server(word.value):
                shell.child().read(word.without(r"^--[\w-]+="), context)
                return True
            if name in (*_SHELLS, "docker", "srun") or _PYTHON.fullmatch(name):
                shell.run(rest, context)
                return True
            if Command(shell, [LocatedText("python"), *rest] if name == "-m" else rest, context)._server():
                return True
        return False

    def _launch(self) -> bool:
        """Follows the command if it runs another in a container or on another machine."""
        reading, start = self.reading, [self.name, *(word.value for word in self.arguments[:2])]
        launcher = next((name for n in (3, 2, 1) if (name := " ".join(start[:n])) in LAUNCHERS), None)
        if launcher is None:
            return False
        syntax = LAUNCHERS[launcher]
        options, rest = split_launch(reading, self.words[len(launcher.split()) :], syntax)
        given, operands, command = dict(options), rest[: syntax.operands], rest[syntax.operands :]
        image = given.get("--container-image") or given.get("--container-name") or next(iter(operands), None)
        container = reading.shown(image.value) if image else reading.image_of(self.context) or launcher
        container = reading.containers.setdefault(container, container)
        for name in given.keys() & {"--name", "--container-name"}:
            reading.containers.setdefault(reading.shown(given[name].value), container)
        inner, context = self.shell.child(), replace(self.context, container=container)
        for name, value in options:
            if name in ("-e", "--env", "--export", "--container-env"):
                for setting in [value] if name in ("-e", "--env") else value.find(r"[^,]+"):
                    if not inner.export(setting, context, name="[^=]*"):
                        reading.variable(setting)
            elif name in ("-v", "--volume", "--mount", "--tmpfs", "--container-mounts", "-B", "--bind", "-m"):
                reading.note_mounts(value.value)
            elif name == "--health-cmd":
                inner.read(value, context)
        command = command[1:] if command and command[0].value == "--" else command
        if launcher == "ssh":
            inner.read(join(command, " ") if command else self.stdin or LocatedText(), context)
        else:
            entrypoint = [given["--entrypoint"]] if given.get("--entrypoint", LocatedText()).value else []
            inner.run_entrypoint([*entrypoint, *command], context, self.stdin)
        return True

    def _builtin(self) -> LocatedText | None:
        shell, reading, context, stdin = self.shell, self.reading, self.context, self.stdin
        name, arguments = self.name, self.arguments
        valued = {"exec": "-a", "read": "-d -n -N -p -t -u", "printf": "-v", "mapfile": "-d -n -s -u"}
        options, operands = split_options(arguments, Syntax(valued.get(name, "")))
        given = dict(options)
        if name == "echo":
            return join(arguments[bool(arguments and re.fullmatch("-[neE]+", arguments[0].value)) :], " ")
        if name in ("which", "type", "hash") or (name == "command" and given.keys() & {"-v", "-V"}):
            for program in operands:
                reading.note_tested("program", program, context)
            return operands[0] if len(operands) == 1 and name in ("which", "command") else None
        if name == "test" and given.keys() & {"-e", "-f", "-d", "-x"} and operands:
            reading.note_tested("path", operands[0], context)
        elif name in ("exec", "command") and operands and operands[0].value not in _BUILTINS:
            return Command(shell, operands, context, stdin).run()
        elif name in ("builtin", "command", "time", "coproc"):
            return shell.run(operands, context, stdin)
        elif name == "eval":
            shell.read(join(arguments, " "), context)
        elif name == "trap" and len(operands) > 1 and operands[0].value != "-":
            shell.read(operands[0], replace(context, testing=False, required=False))
        elif name in ("source", ".") and operands:
            self._script(shell, operands[0], sourced=True)
        elif name in ("cd", "pushd") and operands:
            reading.need("path", operands[0], context)
            reading.note_step("PYTHONPATH", context)  # Python also imports from the working folder.
        elif name == "set" and arguments and re.match(r"--\Z|[^-+]", arguments[0].value):
            shell.variables["@"] = as_array(arguments[arguments[0].value == "--" :])
        elif name == "shift" and "@" in shell.variables:
            count = int(operands[0].value[:9]) if operands and operands[0].value.isdecimal() else 1
            shell.variables["@"] = tuple(as_array(fields(each)[count:])[0] for each in shell.variables["@"])
        elif name == "printf" and "-v" in given:
            shell.variables[given["-v"].value] = (reading.unknown(join(self.words, " ")),)
        elif name == "read" and stdin and len(operands) == 1 and given.keys() & {"-a", "-ra", "-d"}:
            is_array = given.keys() & {"-a", "-ra"}
            shell.variables[operands[0].value] = as_array(stdin.find(r"\S+")) if is_array else (stdin,)
        elif name in ("read", "mapfile", "readarray"):
            for variable in operands:
                shell.variables[variable.value] = (reading.unknown(variable.spelled(f"${variable.value}")),)
        return None


def _python_target(words: Sequence[LocatedText]) -> list[LocatedText]:
    """Returns the module or the file that Python runs, and then its arguments."""
    for index, word in enumerate(words[1:], start=1):
        rest = list(words[index + 1 :])
        if re.fullmatch("-[a-zA-Z]*m", word.value) and rest:
            return rest
        if word.value.startswith("-m"):
            return [word.cut(2), *rest]
        if re.fullmatch("-|-[a-zA-Z]*c", word.value):
            break
        if not word.value.startswith("-") and words[index - 1].value not in ("-W", "-X"):
            return [word, *rest]
    return []
