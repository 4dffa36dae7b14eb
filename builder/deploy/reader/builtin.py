"""The shell's own commands. They need nothing from an image, and some change what later commands mean."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from builder.deploy.reader.commands import run_file, run_program
from builder.deploy.reader.expansion import as_array, fields
from builder.deploy.reader.launchers import WrapperSyntax, split_options
from builder.deploy.reader.reading import CommandContext
from builder.deploy.reader.text import LocatedText, join

if TYPE_CHECKING:
    from builder.deploy.reader.shell import Shell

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
