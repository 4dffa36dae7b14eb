"""Reading a requirements.txt, with the files that it includes."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pip_requirements_parser import RequirementsFile

from builder.adopt.stack import SUPPLY_IT, ExistingStack, written
from builder.errors import BadInput, GpubakeError
from builder.files import read_text, typing_slips
from builder.index.listing import parse_filename
from builder.resolve.sources import git
from builder.resolve.sources.metadata import read_declared
from builder.spec.direct import Direct

_MAX_FILES = 200


def read_requirements(stack: ExistingStack, path: Path) -> None:
    stack.choose((), ())
    files = [(path.resolve() if path.is_file() else path, False)]  # Each with whether -c included it.
    links: list[tuple[str, Path]] = []
    no_index = False
    for file, constrains in files:
        parsed = _parse(file)
        # A pipe is in no folder, and its name alone is a number.
        folder, name = (file.parent, file.name) if file.is_file() else (Path.cwd(), str(file))
        _add_lines(stack, parsed, name, constrains, path.resolve().parent if path.is_file() else folder)
        for line in parsed.options:
            where = f"{name}:{line.line_number}"
            for option, value in line.options.items():
                if option in ("requirements", "constraints"):
                    included = _included(stack, where, folder, value)
                    files += [e for p in included if (e := (p, option == "constraints")) not in files]
                elif option == "index_url":
                    stack.indexes = [index for index in stack.indexes if index.strategy]  # The last wins.
                    stack.add_index(value, folder)
                elif option == "extra_index_urls":
                    for url in value:
                        stack.add_index(url, folder, strategy="unsafe-first-match")
                elif option == "find_links":
                    links += [(each, folder) for each in value]
                elif option == "no_index":
                    no_index = True
                elif option == "trusted_hosts":
                    stack.note(f"{where}: --trusted-host", "set it in pip's own settings")
                elif not _add_build_option(stack, option, value):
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
            stack.add_index(link, folder, strategy=None if no_index else "unsafe-best-match")


def _add_build_option(stack: ExistingStack, option: str, value: Any) -> bool:
    """Returns whether the option is one about wheels and sdists that the project can say."""
    names = ",".join(value).split(",") if option in ("only_binary", "no_binary") else []
    if option == "only_binary" and ":none:" not in names:
        stack.add_actions("no-build", (each.replace(":all:", "*") for each in names))
    elif option == "no_binary" and not {":all:", ":none:"} & {*names}:
        stack.no_binary += names
    elif option == "prefer_binary":
        stack.add_actions("prefer-wheels", ["*"])
    else:
        return option == "require_hashes"
    return True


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


def _add_lines(stack: ExistingStack, parsed: Any, name: str, constrains: bool, folder: Path) -> None:
    for line in parsed.requirements:
        where, shown = f"{name}:{line.line_number}", line.line.partition(" --hash")[0].strip()
        if line.link is None:
            text = f"{line.req}; {line.marker}" if line.marker and not line.req.marker else str(line.req)
        elif re.match(r"[\w.-]+\s*(\[.*\])?\s*@\s*[./]", shown):
            text = shown
        else:
            url, _, marker = line.link.url.partition(" ;")
            url = url if "://" in url else quote(url, safe="/#=&+${}")
            if not (package := line.req.name if line.req else _name_at(url, folder)):
                stack.leave_out(where, f"its package's name cannot be read; {SUPPLY_IT}", line=shown)
                continue
            text = written(package, line.extras, f" @ {url}", line.marker or marker)
        if requirement := stack.add(stack.pins if constrains else stack.requires, text, where, folder):
            stack.add_hashes(requirement.name, line.hash_options)
            if line.install_options or line.global_options:
                stack.leave_out(f"{where}: the build options of {requirement.name}", "use a `build` rule")
    for line in parsed.invalid_lines:
        why = "; ".join(["it cannot be read", *typing_slips(line.line), "put what it means in constraints/"])
        stack.leave_out(f"{name}:{line.line_number}", why, line=repr(line.line[:200])[1:-1])


def _name_at(url: str, folder: Path) -> str | None:
    """Returns the name of the package at a URL or path, from a line that gives none."""
    try:
        direct = Direct.parse(url)
        if direct.ref:
            with git.cloned(direct.location, direct.ref, offline=False) as (root, _):
                return read_declared(root / direct.subdirectory).name
        if parts := parse_filename(direct.filename):
            return parts[0]
        return read_declared(folder / direct.location).name if direct.is_path else None
    except (ValueError, GpubakeError):
        return None


def _included(stack: ExistingStack, where: str, folder: Path, names: list[str]) -> Iterator[Path]:
    """Yields the local files among those that -r or -c names."""
    for name in names:
        if "://" in name:
            why = "init downloads nothing; save that file, include it and start again"
            stack.leave_out(where, why, line=name)
        elif (folder / name).is_file():
            yield (folder / name).resolve()
        else:
            raise BadInput(f"{where} includes {name}, and {folder / name} is not a file")
