"""What .dockerignore files leave out of a build."""

import glob
import posixpath
import re
from collections.abc import Callable
from pathlib import Path

from builder.errors import BadInput
from builder.files import read_text


def folders_between(root: Path, inner: Path) -> list[Path]:
    """Returns `root`, `inner` and the folders between them, outermost first."""
    return [each for each in (*reversed(inner.parents), inner) if each.is_relative_to(root)]


class DockerIgnore:
    """The .dockerignore files of `root` and of each folder from there down to `inner`."""

    def __init__(self, root: Path, inner: Path) -> None:
        files = (folder / ".dockerignore" for folder in folders_between(root, inner))
        self._rules = {file.parent: _read_rules(file) for file in files if file.is_file()}

    def excludes(self, path: Path) -> bool:
        """In each file, the last pattern that matches the path or a folder above it decides."""
        for folder, rules in self._rules.items():
            parts = path.relative_to(folder).parts if path.is_relative_to(folder) else ()
            names = ["/".join(parts[: end + 1]) for end in range(len(parts))]
            if next((excluded for excluded, match in reversed(rules) if any(map(match, names))), False):
                return True
        return False

    def excludes_all_in(self, folder: Path) -> bool:
        """Returns whether the folder is excluded, and no `!` pattern could bring back a file in it."""
        return self.excludes(folder) and all(each for rules in self._rules.values() for each, _ in rules)


def _read_rules(file: Path) -> list[tuple[bool, Callable[[str], object]]]:
    """Returns for each pattern whether it excludes, and its matcher.

    Unlike BuildKit, docker's `PatternMatcher` ignores case, and its `**/name` misses deep folders' files.
    """
    from docker.utils.fnmatch import translate  # Slow to import.

    rules: list[tuple[bool, Callable[[str], object]]] = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if line.startswith("#") or not (line := line.strip()):
            continue
        pattern = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
        # BuildKit knows three spellings that `translate` does not: **suffix, [^set] and \escapes.
        pattern = re.sub(r"^\*\*(?=[^/*?\[\\][^*?\[\\]*$)", "**/*", pattern)
        pattern = re.sub(r"\\(.)|\[\^", lambda found: glob.escape(found[1]) if found[1] else "[!", pattern)
        pattern = pattern.replace("[[", "[\0[")  # No name holds a NUL, and `re` warns of a leading bracket.
        try:
            rules.append((line[0] != "!", re.compile(translate(pattern), re.DOTALL).match))
        except re.error as error:
            raise BadInput(f"{file}:{number}: {line} is not a valid pattern: {error.msg}") from None
    return rules
