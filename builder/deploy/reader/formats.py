"""Reading a file in the format that its name or its first line shows."""

import re
from collections.abc import Collection
from pathlib import Path, PurePath

from builder.deploy.reader.dockerfile import read_dockerfile
from builder.deploy.reader.documents import read_documents
from builder.deploy.reader.python import read_python
from builder.deploy.reader.reading import Context, Reading, load
from builder.deploy.reader.shell import Shell
from builder.deploy.reader.text import LocatedText
from builder.deploy.recipes.recipe import Recipe
from builder.errors import BadInput
from builder.spec.support import RecipeSources

_YAML_START = re.compile(r"""---|(- +)?["']?[\w./-]+["']?:(\s|$)|[{[]\s*($|["{]|\w+:)|\{[{%]|%YAML""")
_SHELL_NAME = re.compile(r"(?i)\.(sh|bash|sbatch|slurm|env)(\.|$)")


def read_recipe(path: Path, sources: RecipeSources, keys: Collection[str]) -> Recipe:
    """Returns what the file sets and uses. Raises BadInput for binary data, broken YAML, or past a limit."""
    read_file(reading := Reading(load(path), sources, keys))
    return reading.finish()


def read_file(reading: Reading) -> None:
    """Adds the images and the commands of the whole file to `reading`."""
    text = reading.text
    try:
        read_as(Shell(reading), PurePath(text.place.file).name, text, Context())
        while reading.pending:
            name, (content, context) = reading.pending.popitem()
            if not any(flag.value.endswith(name) for _, flag in reading.configs):
                read_as(Shell(reading), name, content, context)
        for server, given in list(reading.configs):
            if config := reading.find_file(given):
                read_documents(reading, config, server)
            else:
                message = f"the flags in {given.value} were not read: it is not beside the recipe"
                reading.note_unread(given.place, message)
    except RecursionError:
        raise BadInput(f"{text.place.file} is nested too deeply to read") from None


def read_as(shell: Shell, name: str, text: LocatedText, context: Context) -> None:
    reading, suffix = shell.reading, PurePath(name).suffix.lower()
    first = next(text.find(r"(?m)^[ \t]*([^#\s].*)", 1), LocatedText()).value
    is_script = text.value.startswith("#!") or _SHELL_NAME.search(name)
    if suffix == ".py" or re.match(r"#!.*python", text.value):
        read_python(shell, text, context)
    elif suffix in (".yaml", ".yml", ".json") or (not is_script and _YAML_START.match(first)):
        read_documents(reading, text)
    elif not is_script and (
        re.search("(?i)dockerfile|containerfile", name) or re.match(r"(?i)(FROM|ARG)\s", first)
    ):
        read_dockerfile(reading, text)
    else:
        shell.read_whole(reading.masked(text, r"\$?\{\{-? .*? -?\}\}"), context)
