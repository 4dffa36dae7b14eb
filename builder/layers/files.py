"""The files of a layer in the making, and writing them as a tar. The checks' facts are taken on the way."""

import posixpath
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from builder.engine.buildx import Compression
from builder.engine.uploads import END_OF_TAR
from builder.images.layer import Layer, scan_file
from builder.images.layer_cache import keep_layer
from builder.images.packing import Packer, StoredLayer, packing, tar_header
from builder.images.stream import ForwardStream
from builder.images.tree import FileNode
from builder.layers import finish
from builder.layers.recipe import Recipe
from builder.layers.wheel import File, Member, install, read_member

Entry = File | str | int
"""A file, a link's target or a folder's mode."""

# Smaller files are compressed together, which gains more than compressing them again costs.
_SPLICED_ABOVE_BYTES = 2**15


class LayerFiles:
    """What `finish.Files` asks for, with each file left in its wheel until it is changed."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.hashes: dict[str, str] = {}
        """The sha256 of each file that has been written."""

    def follow(
        self, recipe: Recipe, wheels: Mapping[str, zipfile.ZipFile], patchelf: Sequence[str]
    ) -> list[dict[str, str]]:
        """Adds the recipe's files, given its downloads by hash. Returns what `finish.privatize` patched."""
        site, patched = recipe.site, []
        self.entries |= recipe.folders
        self.entries |= recipe.links
        self.entries |= {path: File(text.encode()) for path, text in recipe.texts.items()}
        for wheel in recipe.wheels:
            installed = install(wheels[wheel.sha256], site)
            self.entries |= installed.files
            finish.Record(self, installed.record, installed.rows).save()
        for lost in recipe.lost:
            finish.give_up(self, site, lost.package, lost.paths, keep_record=lost.keep_record)
        for runtime in recipe.runtimes:
            donor = read_member(wheels[runtime.donor.sha256], runtime.member)
            patched += finish.privatize(self, site, runtime.package, runtime.library, donor, patchelf)
        finish.add_links(self, site)
        return patched

    def paths(self) -> list[str]:
        return [path for path, entry in self.entries.items() if not isinstance(entry, int)]

    def exists(self, path: str) -> bool:
        return path in self.entries

    def read(self, path: str) -> bytes:
        return self._file(path).read()

    def measure(self, path: str) -> tuple[str, int]:
        return self.hashes[path], self._file(path).size

    def write(self, path: str, data: bytes, *, executable: bool = False) -> None:
        before = self.entries.get(path)
        self.entries[path] = File(data, executable or (isinstance(before, File) and before.executable))

    def link(self, path: str, to: str) -> None:
        self.entries[path] = to

    def remove(self, path: str) -> None:
        self.entries.pop(path, None)

    def _file(self, path: str) -> File:
        entry = self.entries[path]
        assert isinstance(entry, File)
        return entry


class Tar:
    """Every member belongs to root and has the time stamp zero."""

    def __init__(self, files: LayerFiles, packer: Packer, spool: IO[bytes]) -> None:
        self._files, self._packer, self._spool = files, packer, spool
        self._folders = {"/"}
        self.facts: Layer = []

    @property
    def layer(self) -> StoredLayer:
        return self._packer.layer

    def add(self, path: str, entry: Entry | None = None) -> int:
        """Writes an entry, by default the one in the layer's files, and returns its size."""
        entry = self._files.entries[path] if entry is None else entry
        if (parent := posixpath.dirname(path)) not in self._folders:
            if not isinstance(mode := self._files.entries.get(parent, 0o755), int):
                raise finish.CannotFinish(f"{parent} would be both a file and a folder")
            self.add(parent, mode)
        member = tarfile.TarInfo(path[1:])
        if isinstance(entry, int):
            self._folders.add(path)
            member.type, member.mode = tarfile.DIRTYPE, entry
            node = FileNode("folder", mode=entry)
        elif isinstance(entry, str):
            member.type, member.mode, member.linkname = tarfile.SYMTYPE, 0o777, entry
            node = FileNode("link", target=entry)
        else:
            member.size, member.mode = entry.size, 0o755 if entry.executable else 0o644
        self._packer.write(tar_header(member))
        if isinstance(entry, File):
            stream, hashed = ForwardStream(self._content(entry), path), path in self._files.entries
            node = scan_file(path, member, stream, self._spool, hashed=hashed, again=entry.pieces)
            stream.drain()
            self._packer.write(bytes(-member.size % tarfile.BLOCKSIZE))
            self._files.hashes[path] = node.sha256 or ""
        self.facts.append((path, node))
        return member.size

    def _content(self, file: File) -> Iterator[bytes]:
        if isinstance(member := file.content, Member) and self._is_spliced(member):
            yield from self._packer.splice(member.pieces, member.info.CRC)
            return
        for piece in file.pieces():
            self._packer.write(piece)
            yield piece

    def _is_spliced(self, member: Member) -> bool:
        large = member.info.file_size > _SPLICED_ABOVE_BYTES
        return large and member.is_deflated and self._packer.compression == "gzip"


@contextmanager
def writing_tar(files: LayerFiles, compression: Compression) -> Iterator[Tar]:
    """Yields a Tar. After the block its `layer` is in the cache, and no check has to read that."""
    with packing(compression) as packer, tempfile.TemporaryFile() as spool:
        tar = Tar(files, packer, spool)
        yield tar
        packer.write(END_OF_TAR)
    keep_layer(tar.layer.blob.digest, tar.facts)


def pack_folder(folder: Path, compression: Compression) -> StoredLayer:
    """Returns a layer with the files under `folder`, which stands for the root."""
    with writing_tar(LayerFiles(), compression) as tar:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            tar.add(
                f"/{path.relative_to(folder)}", File(path.read_bytes(), bool(path.stat().st_mode & 0o100))
            )
    return tar.layer
