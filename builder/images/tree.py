"""The files of an image or a folder, in memory. Paths are absolute, and no link leads out of the tree."""

import fnmatch
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from builder.binary.elf import Elf
from builder.errors import BadInput
from builder.files import sha256_of

MAX_FILES = 2_000_000
MAX_KEPT_BYTES = 32 * 2**20
_MAX_LINKS = 40  # As in Linux.
_GLOB_STARTS = {"": "", "*/": "(?s:.*/)", "*.": r"(?s:.*\.)"}


@dataclass(slots=True)
class FileNode:
    kind: Literal["file", "folder", "link"]
    size: int = 0
    mode: int = 0o755
    target: str = ""
    data: bytes | None = None
    """In an image, the bytes of the few files that are read as text."""
    sha256: str | None = None
    elf: Elf | None = None
    children: dict[str, "FileNode"] | None = None


def may_be_elf(name: str, mode: int) -> bool:
    return ".so" in name or "." not in name or bool(mode & 0o111)


def globs(patterns: Iterable[str]) -> re.Pattern[str]:
    """Returns one pattern for many globs, in which * also matches a slash. Use its `match`."""
    by_start: dict[str, list[str]] = {}
    for pattern in patterns:  # Globs that start alike share one pass over a path.
        start = pattern[:2] if pattern[:2] in _GLOB_STARTS else ""
        by_start.setdefault(start, []).append(fnmatch.translate(pattern.removeprefix(start)))
    groups = (f"{_GLOB_STARTS[start]}(?:{'|'.join(ends)})" for start, ends in by_start.items())
    return re.compile("|".join(groups) or r"(?!)")


class Tree:
    def __init__(self, disk: Path | None = None, mount: str = "/") -> None:
        """A folder on `disk` appears at `mount`. Its files are read when they are asked for."""
        self.root = FileNode("folder", children={})
        self.mount = mount
        self._disk = disk
        self.hidden: list[tuple[str, int]] = []
        """Files that a later layer removed or replaced, with their sizes."""

    def find(self, path: str, *, follow: bool = True) -> tuple[str, FileNode] | None:
        """Returns the real path and its node. Without `follow`, a final link is not resolved."""
        names: list[str] = []
        nodes = [self.root]
        pending = path.split("/")[::-1]
        links = 0
        while pending:
            name = pending.pop()
            if name in ("", "."):
                continue
            if (children := nodes[-1].children) is None:
                return None
            if name == "..":
                del names[-1:], nodes[max(1, len(nodes) - 1) :]
            elif (node := children.get(name)) is None:
                return None
            elif node.kind == "link" and (pending or follow):
                if (links := links + 1) > _MAX_LINKS:
                    return None
                if node.target.startswith("/"):
                    del names[:], nodes[1:]
                pending += node.target.split("/")[::-1]
            else:
                names.append(name)
                nodes.append(node)
        return "/" + "/".join(names), nodes[-1]

    def node(self, path: str) -> FileNode | None:
        found = self.find(path)
        return found[1] if found else None

    def real(self, path: str) -> str | None:
        found = self.find(path)
        return found[0] if found else None

    def exists(self, path: str) -> bool:
        return self.find(path) is not None

    def names(self, folder: str) -> list[str]:
        node = self.node(folder)
        return sorted(node.children or ()) if node else []

    def glob(self, pattern: str) -> list[str]:
        """Returns the paths that match. As in a shell, * does not match a slash."""
        paths = [""]
        for part in filter(None, pattern.split("/")):
            plain = not re.search(r"[*?\[]", part)
            paths = [
                f"{path}/{name}"
                for path in paths
                for name in ([part] if plain else fnmatch.filter(self.names(path), part))
            ]
        return [path for path in paths if self.exists(path)]

    def walk(self, folder: str = "/") -> Iterator[tuple[str, FileNode]]:
        """Yields everything below `folder`, by real path. Links are listed and not followed."""
        pending = list(filter(None, [self.find(folder)]))
        while pending:
            parent, holder = pending.pop()
            for name, node in (holder.children or {}).items():
                path = f"{parent.rstrip('/')}/{name}"
                yield path, node
                if node.children:
                    pending.append((path, node))

    @cached_property
    def binaries(self) -> dict[str, Elf]:
        return dict(sorted((path, node.elf) for path, node in self.walk() if node.elf))

    def covers(self, path: str) -> bool:
        """Returns whether `path` lies in the part of the file system that was read."""
        return f"{path}/".startswith(self.mount.rstrip("/") + "/")

    def read(self, path: str) -> bytes | None:
        found = self.find(path)
        if not found or found[1].kind != "file" or found[1].size > MAX_KEPT_BYTES:
            return None
        if self._disk is None:
            return found[1].data
        try:
            return self._on_disk(self._disk, found[0]).read_bytes()
        except OSError as error:
            raise BadInput(f"cannot read {error.filename}: {error.strerror}") from None

    def text(self, path: str) -> str | None:
        data = self.read(path)
        return None if data is None else data.decode("utf-8-sig", errors="replace")

    def sha256(self, path: str) -> str | None:
        """Returns a regular file's hash. None for anything else, and for a very large file of an image."""
        found = self.find(path)
        if not found or found[1].kind != "file":
            return None
        if self._disk is None:
            return found[1].sha256
        return sha256_of(self._on_disk(self._disk, found[0]))

    def _on_disk(self, disk: Path, real: str) -> Path:
        return disk / posixpath.relpath(real, self.mount)

    def folder(self, path: str) -> dict[str, FileNode]:
        """Returns the children of a folder, which is made if need be."""
        if (node := self.node(path)) and node.children is not None:
            return node.children
        children, reached = self.folder("/"), ""
        for name in filter(None, path.split("/")):
            reached += f"/{name}"
            node = children.get(name)
            if node and node.kind == "link":
                node = self.node(reached)
            if node is None or node.children is None:
                node = children[name] = FileNode("folder", children={})
            assert node.children is not None
            children = node.children
        return children
