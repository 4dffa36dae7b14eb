"""An image as one squashfs file, in enroot's format. It is written and read as a stream, never unpacked."""

import contextlib
import json
import logging
import os
import re
import shlex
import subprocess
import tarfile
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

from builder.engine.process import require_program
from builder.errors import BadInput, CannotRun, DiskError
from builder.files import sha256_of
from builder.images import blob_cache
from builder.images.image import ImageReader
from builder.images.layer import Layer, merge_layers
from builder.images.layer_cache import read_layer
from builder.images.layout import SQUASHFS_MAGIC
from builder.images.packing import tar_header
from builder.images.stored import StoredImage, pack
from builder.images.stream import ForwardStream, members, reading, unpacked
from builder.images.tree import MAX_FILES, FileNode
from builder.registry.manifest import variables

if TYPE_CHECKING:
    from builder.engine.engine import Engine

log = logging.getLogger(__name__)

OPTIONS = ("-comp", "zstd", "-Xcompression-level", "1", "-no-duplicates", "-no-xattrs", "-all-root", "-quiet")

_WRITTEN_BY = "# Written by gpubake from "
_INSTALL = "`apt install squashfs-tools` or `micromamba install -c conda-forge squashfs-tools`"
_KINDS = {b"D": tarfile.DIRTYPE, b"R": tarfile.REGTYPE, b"S": tarfile.SYMTYPE, b"L": tarfile.LNKTYPE}
_START_OF_DATA = b"#\n# START OF DATA - DO NOT MODIFY\n#\n"
_PSEUDO_ENTRY = re.compile(rb"((?:\\.|[^\\ ])+) (\w) (.*)\n", re.DOTALL)


def require_writer() -> None:
    require_program("mksquashfs", "--output squashfs:FILE", _INSTALL)
    said = subprocess.run(["mksquashfs", "-version"], capture_output=True, errors="replace").stdout
    if (found := re.search(r"version (\d+)\.(\d+)", said)) and (int(found[1]), int(found[2])) < (4, 5):
        raise CannotRun(f"mksquashfs is {found[0]}, and reads a tar from 4.5", ways_out=[f"use {_INSTALL}"])


def write_squashfs(image: StoredImage, path: Path) -> None:
    """Every file belongs to root, as after `enroot import`. Devices and extended attributes are dropped."""
    command = ["mksquashfs", "-", str(path), "-tar", *OPTIONS, "-mem", "256M", "-exit-on-error"]
    command += ["-root-mode", "755", "-root-time", "0", "-mkfs-time", "0"]
    with (
        _running(command, DiskError, f"write {path.parent}") as process,
        contextlib.suppress(BrokenPipeError),
    ):
        assert process.stdin
        with process.stdin:
            process.stdin.writelines(_flattened(image))


def _flattened(image: StoredImage) -> Iterator[bytes | memoryview]:
    """Yields one tar of what a container sees. The scanned layers tell which members a higher one hides."""
    layers, added = list(image.scanned_layers()), _start_files(image)
    made = [(path, FileNode("file")) for path in added]
    tree = merge_layers([*layers, [*made]])
    tree.folder(image.settings.get("WorkingDir") or "/")
    places = defaultdict(list)
    for path, node in sorted(tree.walk(), key=lambda entry: entry[0]):
        if node.kind == "file":
            places[id(node)].append(path)  # Hard links share a node.
        else:  # enroot unpacks with no privilege, so the owner must be able to fill and read everything.
            kind = tarfile.DIRTYPE if node.kind == "folder" else tarfile.SYMTYPE
            yield _header(path, kind, node.mode | 0o700, link=node.target)
    for path, node in made:
        yield from _file(places[id(node)], 0o755, 0, len(added[path]), [added[path]])
    for blob, layer in zip(image.blobs, layers, strict=True):
        nodes = defaultdict[str, deque[FileNode | str]](deque)
        for path, entry in layer:
            nodes[path].append(entry)
        with blob_cache.path_of(blob).open("rb") as file, reading(name := f"the layer {blob.digest[:19]}"):
            for path, member in members(stream := unpacked(ForwardStream.of(file, name))):
                if member.issparse():
                    raise BadInput(f"{name} holds {path} as a sparse file, which gpubake cannot copy")
                entry = nodes[path].popleft() if nodes[path] else ""
                if member.isreg() and (paths := places.get(id(entry))):
                    content = stream.pieces(member.size)
                    yield from _file(paths, member.mode | 0o400, int(member.mtime), member.size, content)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _start_files(image: StoredImage) -> dict[str, bytes]:
    """Returns the files in which enroot and Apptainer look for the variables, the folder and the command."""
    settings, quote = image.settings, shlex.quote
    # In /etc/environment, enroot expands ${NAME} and drops surrounding quotes. A value is one line.
    plain = {name: value for name, value in image.env.items() if not re.search(r"""\n|\$\{|^["']""", value)}
    if special := sorted(image.env.keys() - plain.keys()):
        log.warning("pyxis sets %s only with --container-entrypoint", ", ".join(special))

    def exports(names: Iterable[str]) -> str:
        return "".join(f"export {name}={quote(image.env[name])}\n" for name in names if name.isidentifier())

    entrypoint, folder = shlex.join(settings.get("Entrypoint") or ()), settings.get("WorkingDir") or "/"
    command = shlex.join(settings.get("Cmd") or ([] if entrypoint else ["/bin/sh"]))
    start = f'[ $# -gt 0 ] || set -- {command}\nexec {entrypoint} "$@"\n'
    labels = "".join(f"# {' '.join(' '.join(each).splitlines())}\n" for each in sorted(image.labels.items()))
    setup = f"{exports(special)}cd {quote(folder)} || exit 1\n"
    files = {
        "/etc/environment": "".join(f"{name}={value}\n" for name, value in plain.items()),
        "/etc/rc": f"{_WRITTEN_BY}{image.digest}\n{labels}\n{setup}{start}",
        "/etc/fstab": "",
        # enroot starts a login shell, in which Debian's /etc/profile replaces PATH.
        "/etc/profile.d/00-image-path.sh": exports(image.env.keys() & {"PATH"}),
        "/.singularity.d/env/10-docker2singularity.sh": exports(image.env),
        "/.singularity.d/runscript": f"#!/bin/sh\n{start}",
    }
    return {path: text.encode() for path, text in files.items()}


def _header(path: str, kind: bytes, mode: int, *, mtime: int = 0, size: int = 0, link: str = "") -> bytes:
    member = tarfile.TarInfo(path.lstrip("/") or ".")
    member.type, member.mode, member.mtime, member.size, member.linkname = kind, mode, mtime, size, link
    return tar_header(member)


def _file(
    paths: Sequence[str], mode: int, mtime: int, size: int, content: Iterable[bytes | memoryview]
) -> Iterator[bytes | memoryview]:
    yield _header(paths[0], tarfile.REGTYPE, mode, mtime=mtime, size=size)
    yield from content
    yield bytes(-size % tarfile.BLOCKSIZE)
    yield from (_header(path, tarfile.LNKTYPE, mode, link=paths[0].lstrip("/")) for path in paths[1:])


def is_our_squashfs(path: Path) -> bool:
    """A container that was exported again has gpubake's /etc/rc too, but a later time in its superblock."""
    with path.open("rb") as file:
        start = file.read(12)
    return (
        start[:4] == SQUASHFS_MAGIC
        and start[8:] == bytes(4)
        and _text(path, "etc/rc").startswith(_WRITTEN_BY)
    )


class SquashfsImage(ImageReader):
    """Anyone's. Its settings are those that enroot would read, and its digest is the file's."""

    def __init__(self, path: Path) -> None:
        require_program("unsquashfs", f"reading {path}", _INSTALL)
        self._path, script = path.absolute(), _text(path, "etc/rc")
        lines = re.findall(r"(?m)^\s*(\w+=)(?:[\"'](.*)[\"']|(.*))$", _text(path, "etc/environment"))
        entrypoint = re.search(r'(?m)^\s*exec (.*)"\$@"$', script)
        with reading(f"{path}:/etc/rc"):
            super().__init__(
                digest=f"sha256:{sha256_of(path)}",
                arch=None,
                env=variables(map("".join, lines)),
                labels=dict(re.findall(r"(?m)^# (\S+\.\S+) (.*)$", script.partition("\n\n")[0])),
                entrypoint=shlex.split(entrypoint[1]) if entrypoint else [],
            )

    def read_layers(self, *, binaries: bool) -> Iterator[Layer]:
        yield read_layer(self.digest, self._tar, binaries=binaries)

    def archives(self, folder: str, wanted: Callable[[Layer], bool]) -> Generator[ForwardStream, None, None]:
        with self._tar() as stream:
            yield stream

    @contextlib.contextmanager
    def runnable(self, engine: "Engine") -> Iterator[str]:
        from builder.images.loading import loaded  # Slow to import.

        is_arm = merge_layers(self.read_layers(binaries=True)).glob("/lib/ld-*-aarch64*")
        settings = {"Env": [f"{name}={value}" for name, value in self.env.items()], "Labels": self.labels}
        config = {"os": "linux", "architecture": "arm64" if is_arm else "amd64", "rootfs": {"diff_ids": ()}}
        log.info("Loading %s to run it", self._path)
        with self._tar() as stream:
            image = StoredImage(json.dumps(config).encode(), ()).with_layer(
                pack(stream, "zstd"), self._path.name
            )
        with loaded(engine, image.with_settings(settings | {"Entrypoint": self.entrypoint})) as image_id:
            yield image_id

    @contextlib.contextmanager
    def _tar(self) -> Iterator[ForwardStream]:
        command = [
            "unsquashfs",
            "-quiet",
            "-no-progress",
            "-no-xattrs",
            "-pf",
            "/dev/stdout",
            str(self._path),
        ]
        with _running(command, BadInput, f"read {self._path}") as process:
            assert process.stdout
            yield ForwardStream(_pseudo_as_tar(process.stdout, str(self._path)), str(self._path))


def _pseudo_as_tar(pseudo: IO[bytes], name: str) -> Iterator[bytes]:
    """Converts unsquashfs's pseudo file: a line for each entry, and then the files' bytes in that order."""
    entries, text = [], b""
    for line in pseudo:
        if (text := text + line) == _START_OF_DATA:
            break
        if entry := not _START_OF_DATA.startswith(text) and _PSEUDO_ENTRY.fullmatch(text):
            rest, text = _unescaped(entry[3]) if entry[2] == b"L" else os.fsdecode(entry[3]), b""
            entries.append((_unescaped(entry[1]), entry[2], rest))
        if len(text) > 2**16 or len(entries) > MAX_FILES:
            raise BadInput(f"{name} holds too long a name, or more than the limit of {MAX_FILES:,} files")
    data = ForwardStream.of(pseudo, name)
    for path, kind, rest in (each for each in entries if each[1] in _KINDS):
        if kind == b"L":
            yield _header(path, tarfile.LNKTYPE, 0, link=rest)
            continue
        mtime, mode, _, _, last = f"{rest} ".split(" ", 4)
        if kind == b"R":
            size = int(last.split()[0])
            yield from map(bytes, _file([path], int(mode, 8), int(mtime), size, data.pieces(size)))
        else:
            yield _header(path, _KINDS[kind], int(mode, 8), mtime=int(mtime), link=last[:-1])
    yield bytes(2 * tarfile.BLOCKSIZE)


def _unescaped(text: bytes) -> str:
    return os.fsdecode(re.sub(rb"(?s)\\(.)", rb"\1", text))


def _text(image: Path, path: str) -> str:
    """Returns a small file's text, or "" if there is none."""
    return subprocess.run(
        ["unsquashfs", "-cat", image.absolute(), path], capture_output=True, errors="replace"
    ).stdout


@contextlib.contextmanager
def _running(
    command: list[str], error: type[BadInput | DiskError], doing: str
) -> Iterator[subprocess.Popen[bytes]]:
    """Yields a program with pipes for its input and output. If it fails, its own words are the error."""
    with tempfile.TemporaryFile() as said:
        output = said if command[0] == "mksquashfs" else subprocess.PIPE
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=said) as process:
            try:
                yield process
                process.wait()
            except BaseException as problem:
                # If the program has failed, that is the cause of an error in reading what it sent.
                if not (isinstance(problem, BadInput) and process.poll()):
                    process.kill()
                    raise
        if process.returncode:
            said.seek(0)
            raise error(
                f"cannot {doing}", details=said.read().decode(errors="replace").strip().splitlines()[-5:]
            )
