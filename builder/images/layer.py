"""Scans an image layer in one pass, and merges layers into a Tree."""

import dataclasses
import functools
import hashlib
import os
import posixpath
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from builder.binary.elf import MAGIC, Elf, read_elf
from builder.binary.excerpts import NotKept, read_passing_elf
from builder.binary.reader import ByteReader
from builder.errors import BadInput
from builder.images.stream import ForwardStream, member_path, members, reading, unpacked
from builder.images.tree import MAX_FILES, MAX_KEPT_BYTES, FileNode, Tree, globs, may_be_elf

Layer = list[tuple[str, FileNode | str]]
"""Paths, each with its node or, for a hard link, the path that it repeats."""
Scan = Callable[[str, tarfile.TarInfo, ForwardStream], FileNode]

# A layer is streamed once, so the content of files that are later read as text is kept.
_TEXT_FILES = globs(
    [
        *(f"*.dist-info/{n}" for n in ("METADATA", "RECORD", "WHEEL", "INSTALLER", "direct_url.json")),
        *(f"*.dist-info/{n}" for n in ("licenses/*", "LICEN[CS]E*", "COPYING*")),
        "*.egg-info",
        "*.egg-info/PKG-INFO",
        "*/pyvenv.cfg",
        "*/torch/version.py",
        "/etc/gpubake/*",
        "/etc/ld.so.*",
        "/etc/os-release",
        "/usr/lib/os-release",
        "/usr/share/doc/*/copyright",
        "/var/lib/dpkg/status",
        "/var/lib/dpkg/info/*.list",
    ]
)
_MAX_KEPT_PER_LAYER = 256 * 2**20
_MAX_HASHED_BYTES = 128 * 2**20
_MAX_IN_MEMORY = 16 * 2**20
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"


def scan_layer(packed: ForwardStream, *, binaries: bool) -> Layer:
    """Returns a layer's files. It needs no more scratch space than the largest ELF file among them."""
    with tempfile.TemporaryFile() as spool:
        return list_layer(packed, functools.partial(scan_file, spool=spool if binaries else None))


def list_layer(packed: ForwardStream, scan: Scan, max_kept: int = _MAX_KEPT_PER_LAYER) -> Layer:
    """Returns a layer's files, with what `scan` makes of each regular one."""
    layer: Layer = []
    kept = 0
    with reading(packed.name):
        stream = unpacked(packed)
        for path, member in members(stream):
            if member.isdir():
                layer.append((path, FileNode("folder", mode=member.mode)))
            elif member.issym():
                layer.append((path, FileNode("link", target=member.linkname[:4096])))
            elif member.islnk():
                layer.append((path, member_path(member.linkname, packed.name)))
            elif member.isreg() and not member.issparse():
                node = scan(path, member, stream)
                kept += len(node.data or b"")
                layer.append((path, node))
            else:
                layer.append((path, FileNode("file", member.size, member.mode)))
            if len(layer) > MAX_FILES:
                raise BadInput(f"{packed.name} holds more than the limit of {MAX_FILES:,} files")
            if kept > max_kept:
                limit = max_kept // 2**20
                raise BadInput(f"{packed.name} holds more than the limit of {limit} MiB of package metadata")
        packed.drain()
    return layer


def scan_file(
    path: str,
    member: tarfile.TarInfo,
    stream: ForwardStream,
    spool: IO[bytes] | None,
    *,
    hashed: bool = False,
    again: Callable[[], Iterable[bytes]] | None = None,
) -> FileNode:
    """Returns a file's facts. Bytecode and very large files get no sha256, unless `hashed` is set.

    A large ELF file is copied to `spool`. If `again` can yield its content once more, that is rarely needed.
    """
    node = FileNode("file", member.size, member.mode)
    if path.endswith(".pyc") and not hashed:
        return node
    keep = member.size <= MAX_KEPT_BYTES and bool(_TEXT_FILES.match(path))
    wanted = spool is not None and may_be_elf(posixpath.basename(path), member.mode)
    is_elf = wanted and member.size > len(MAGIC) and stream.peek(len(MAGIC)) == MAGIC
    if keep or (is_elf and member.size <= _MAX_IN_MEMORY):
        data = stream.read(member.size)
        node.sha256 = hashlib.sha256(data).hexdigest()
        node.data = data if keep else None
        node.elf = read_elf(ByteReader.of(data)) if is_elf else None
        return node
    checksum = hashlib.sha256() if hashed or member.size <= _MAX_HASHED_BYTES else None

    def passing() -> Iterator[memoryview]:
        for piece in stream.pieces(member.size):
            if checksum:
                checksum.update(piece)
            yield piece

    pieces = passing()
    if spool and is_elf:
        try:
            node.elf = read_passing_elf(pieces, member.size) if again else _read_copy(pieces, spool)
        except NotKept:
            assert again
            node.elf = _read_copy(again(), spool)
    for _ in pieces:
        pass
    node.sha256 = checksum.hexdigest() if checksum else None
    return node


def _read_copy(pieces: Iterable[bytes | memoryview], spool: IO[bytes]) -> Elf | None:
    spool.seek(0)
    spool.writelines(pieces)
    spool.flush()
    return read_elf(ByteReader(spool.tell(), functools.partial(os.pread, spool.fileno())))


def merge_layers(layers: Iterable[Layer]) -> Tree:
    """Returns the file system that a container would see, by the OCI rules for changesets."""
    tree = Tree()
    count = 0
    for layer in layers:
        if (count := count + len(layer)) > MAX_FILES:
            raise BadInput(f"the image holds more than the limit of {MAX_FILES:,} files")
        # A whiteout hides what lower layers hold, wherever in its own layer it stands.
        for path, _ in layer:
            if _WHITEOUT in path:
                _white_out(tree, *posixpath.split(path))
        place = functools.lru_cache(1)(tree.folder)  # A folder's files follow each other.
        for path, entry in layer:
            folder, name = posixpath.split(path)
            if name and not name.startswith(_WHITEOUT) and (node := _linked(tree, entry)):
                _add(tree, place(folder), folder, name, node)
    return tree


def _white_out(tree: Tree, folder: str, marker: str) -> None:
    holder = tree.node(folder)
    if holder and holder.children and marker.startswith(_WHITEOUT):
        for name in list(holder.children) if marker == _OPAQUE else [marker.removeprefix(_WHITEOUT)]:
            _remove(tree, holder.children, folder, name)


def _remove(tree: Tree, children: dict[str, FileNode], folder: str, name: str) -> None:
    if node := children.get(name):
        path = posixpath.join(folder, name)
        gone = tree.walk(path) if node.kind == "folder" else [(path, node)]
        tree.hidden += [(each, file.size) for each, file in gone if file.kind == "file"]
        del children[name]


def _linked(tree: Tree, entry: FileNode | str) -> FileNode | None:
    """Returns the entry's node. For a hard link, that is the file that it repeats, if there is one."""
    if not isinstance(entry, str):
        return entry
    original = tree.find(entry, follow=False)
    return original[1] if original and original[1].kind != "folder" else None


def _add(tree: Tree, children: dict[str, FileNode], folder: str, name: str, node: FileNode) -> None:
    if node.kind == "folder":
        if (present := children.get(name)) and present.kind == "folder":
            present.mode = node.mode
            return
        node = dataclasses.replace(node, children={})
    _remove(tree, children, folder, name)
    children[name] = node
