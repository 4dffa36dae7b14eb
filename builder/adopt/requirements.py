"""Reading a requirements.txt, with the files that it includes."""

import tempfile
from pathlib import Path
from typing import Any

from pip_requirements_parser import RequirementsFile

from builder.adopt.stack import NOT_FROM_AN_INDEX, ExistingStack
from builder.errors import BadInput
from builder.files import read_text, typing_slips

_MAX_FILES = 200
_ALREADY_SO = ("require_hashes", "prefer_binary", "only_binary")
"""Options that ask for what gpubake always does."""


def read_requirements(path: Path) -> ExistingStack:
    stack = ExistingStack()
    files = [(path.resolve() if path.is_file() else path, False)]  # Each with whether -c included it.
    links: list[tuple[str, Path]] = []
    no_index = False
    for file, constrains in files:
        parsed = _parse(file)
        # A pipe is in no folder, and its name alone is a number.
        folder, name = (file.parent, file.name) if file.is_file() else (Path.cwd(), str(file))
        _add_lines(stack, parsed, name, constrains)
        for line in parsed.options:
            where = f"{name}:{line.line_number}"
            for option, value in line.options.items():
                if option in ("requirements", "constraints"):
                    included = _included(stack, where, folder, value)
                    files += [e for p in included if (e := (p, option == "constraints")) not in files]
                elif option == "index_url":
                    stack.indexes = [index for index in stack.indexes if index.fallback]  # The last wins.
                    stack.add_index(value, folder)
                elif option == "extra_index_urls":
                    for url in value:
                        stack.add_index(url, folder, fallback=True)
                elif option == "find_links":
                    links += [(each, folder) for each in value]
                elif option == "no_index":
                    no_index = True
                elif option == "trusted_hosts":
                    stack.note(f"{where}: --trusted-host", "set it in pip's own settings")
                elif option not in _ALREADY_SO:
                    stack.leave_out(where, "gpubake has no such option", line=line.line)
        if len(files) > _MAX_FILES:
            raise BadInput(f"{path} includes more than {_MAX_FILES} files")
    if no_index:
        stack.indexes.clear()
        if not links:
            stack.leave_out("--no-index", "the file names no folder of wheels; declare one under [indexes]")
    for link, folder in links:
        if link.startswith(("http://", "https://")):
            why = "a page of links is not an index; declare a folder of its wheels under [indexes]"
            stack.leave_out("--find-links", why, line=link)
        else:
            stack.add_index(link, folder, fallback=not no_index)
    return stack


def _parse(file: Path) -> Any:
    text = read_text(file, errors="replace")
    if "\0" in text:
        raise BadInput(f"{file} is not text", ways_out=["save it as UTF-8"])
    # The parser takes only a file's name. The byte-order mark keeps it from guessing an encoding.
    with tempfile.NamedTemporaryFile(buffering=0) as copy:
        copy.write(text.encode("utf-8-sig"))
        try:
            return RequirementsFile.from_file(copy.name)
        except ValueError as error:
            raise BadInput(f"{file} cannot be read as a requirements file: {error}") from None


def _add_lines(stack: ExistingStack, parsed: Any, name: str, constrains: bool) -> None:
    for line in parsed.requirements:
        where = f"{name}:{line.line_number}"
        if line.link or line.req is None:
            named = {"package": line.req.name, "optional": constrains} if line.req else {}
            stack.leave_out(where, NOT_FROM_AN_INDEX, line=line.line.partition(" --hash")[0].strip(), **named)
            continue
        text = f"{line.req}; {line.marker}" if line.marker and not line.req.marker else str(line.req)
        if requirement := stack.add(stack.pins if constrains else stack.requires, text, where):
            stack.add_hashes(requirement.name, line.hash_options)
            if line.install_options or line.global_options:
                stack.leave_out(f"{where}: the build options of {requirement.name}", "use a `build` rule")
    for line in parsed.invalid_lines:
        why = "; ".join(["it cannot be read", *typing_slips(line.line), "put what it means in constraints/"])
        stack.leave_out(f"{name}:{line.line_number}", why, line=repr(line.line[:200])[1:-1])


def _included(stack: ExistingStack, where: str, folder: Path, names: list[str]) -> list[Path]:
    """Returns the local files among those that -r or -c names."""
    found = []
    for name in names:
        if "://" in name:
            stack.leave_out(
                where, "init downloads nothing; save that file, include it and start again", line=name
            )
        elif (folder / name).is_file():
            found.append((folder / name).resolve())
        else:
            raise BadInput(f"{where} includes {name}, and {folder / name} is not a file")
    return found
