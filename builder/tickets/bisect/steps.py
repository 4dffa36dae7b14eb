"""The image of one step: GOOD, with the files of some packages as they are in BAD.

No index is asked and nothing is installed, so private wheels, source builds and patches move like any other.
"""

import json
import math
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import PurePosixPath
from tarfile import BLOCKSIZE, DIRTYPE, TarInfo

from builder.engine.containers import unstarted
from builder.engine.uploads import END_OF_TAR, load_archive
from builder.images import loading, transfer
from builder.images.packing import LAYER, StoredLayer, packing
from builder.images.stored import StoredImage
from builder.images.stream import CHUNK, ForwardStream, members, reading
from builder.images.tree import FileNode
from builder.inventory.subject import ImageOrFolder
from builder.registry.manifest import Descriptor
from builder.tickets.bisect.changes import Group, Moves
from builder.tickets.bisect.ends import End
from builder.tickets.bisect.search import Applied

OpenTar = Callable[[str], AbstractContextManager[ForwardStream]]
"""Opens a tar of one file or folder of an image."""

_PYTHON_SHEBANG = re.compile(rb"#!/\S*/python[\d.]*(?=\s)")
_REQUEST_BYTES = 2**23
"""One more request to the engine takes about as long as reading this much."""
_OVERLAY_LAYERS = 120
_MAX_NEW_LAYERS = 24
_DISK_PER_BYTE = 2


@dataclass
class LayerWriter:
    good: ImageOrFolder
    bad: ImageOrFolder
    from_good: OpenTar
    from_bad: OpenTar

    def __post_init__(self) -> None:
        self._write, self._folder = cache(self._packed), cache(self._folder_header)
        self._moves = cache(lambda files: dict(self._with_bytecode(dict(files))))

    def layers(self, changes: Iterable[Moves]) -> Iterator[StoredLayer]:
        """Yields a layer for each change, lowest first."""
        state: dict[str, str | None] = {}
        for files in changes:
            state |= (moves := self._moves(tuple(files.items())))
            copies = tuple((path, source) for path, source in moves.items() if source)
            yield self._write(copies, self._removed(moves, state))

    def _with_bytecode(self, files: Moves) -> Iterator[tuple[str, str | None]]:
        for path, source in files.items():
            # A layer's folder would replace GOOD's link to a folder, so the path is spelled without links.
            names, path = path.split("/")[1:], ""
            for name in names:
                path = posixpath.join((path not in files and self.good.tree.real(path)) or path, name)
            yield path, source
            yield from ((each, None) for each in _bytecode(self.good, path))
            for each in _bytecode(self.bad, source or ""):
                yield f"{posixpath.dirname(path)}/__pycache__/{posixpath.basename(each)}", each

    def _removed(self, moves: Moves, state: Moves) -> tuple[str, ...]:
        """Returns what goes. So do emptied folders, or Python would import them as namespace packages."""
        added = {path for path, source in state.items() if source}
        kept = _folders(added).union(self.good.environment.sites)

        @cache
        def goes(path: str) -> bool:
            found = self.good.tree.find(path, follow=False)
            if not found or path in kept:
                return False
            names = found[1].children
            return path in state if names is None else all(goes(f"{path}/{name}") for name in names)

        gone = (path for path, source in moves.items() if not source and goes(path))
        tops = {[*filter(goes, (path, *_parents(path)))][-1] for path in gone}
        return tuple(sorted(top for top in tops if added.isdisjoint((top, *_parents(top)))))

    def _packed(self, copies: tuple[tuple[str, str], ...], removed: tuple[str, ...]) -> StoredLayer:
        with packing("zstd") as packer:
            for folder in sorted(_folders([*dict(copies), *removed])):
                packer.write(self._folder(folder).tobuf())
            for folder, name in map(posixpath.split, removed):
                packer.write(TarInfo(f"{folder}/.wh.{name}".lstrip("/")).tobuf())
            for path, source, member, content in self._read(dict(copies)):
                start = content.read(1024)
                if source != path and PurePosixPath(path).parent.name == "bin":
                    rest, start = member.size - len(start), self._for_good(start)
                    member.size = rest + len(start)
                member.name = path[1:]
                member.pax_headers = {k: v for k, v in member.pax_headers.items() if ".xattr." in k}
                packer.write(member.tobuf() + start)
                for piece in content.pieces(member.size):
                    packer.write(piece)
                packer.write(bytes(-member.size % BLOCKSIZE))
            packer.write(END_OF_TAR)
        return packer.layer

    def _read(self, copies: dict[str, str]) -> Iterator[tuple[str, str, TarInfo, ForwardStream]]:
        """Yields each copy's path, source, header and content. A hard link has content only if read alone."""
        places = {source: path for path, source in copies.items()}
        for top in _requests("", self.bad.tree.root, _folders(places).union(places))[2]:
            with self.from_bad(top) as tar:
                for name, member in members(tar):
                    path = places.get(posixpath.dirname(top).rstrip("/") + name)
                    if path and not member.islnk():
                        yield path, copies.pop(path), member, tar.substream(member.size, name)
        for path, source in copies.items():
            with self.from_bad(source) as tar:
                _, member = next(members(tar))
                yield path, source, member, tar.substream(member.size, source)

    def _folder_header(self, path: str) -> TarInfo:
        """Keeps a folder's mode and owner. A package's folder, or a new one, gets its parent's owner."""
        header, node = TarInfo(path[1:]), self.good.tree.node(path)
        exists = node and node.kind == "folder"
        if exists and set(self.good.environment.sites).isdisjoint(_parents(path)):
            with self.from_good(path) as tar:
                _, like = next(members(tar))
            header.mode = like.mode
        else:
            like = self._folder(_parents(path)[0]) if _parents(path) else header
            header.mode = node.mode if node and exists else 0o755
        header.type, header.uid, header.gid = DIRTYPE, like.uid, like.gid
        return header

    def _for_good(self, script: bytes) -> bytes:
        """Returns the start of a script from another environment, with GOOD's interpreter."""
        good, shebang = self.good, _PYTHON_SHEBANG.match(script)
        own = f"{good.environment.prefix}/bin/python{good.environment.python or 3}"
        python = own if good.tree.exists(own) else good.which("python3") or good.which("python")
        return f"#!{python}".encode() + script[shebang.end() :] if shebang and python else script


def _parents(path: str) -> list[str]:
    """Returns the folders above a path, nearest first, without the root."""
    return [path[:end] for end in range(len(path) - 1, 0, -1) if path[end] == "/"]


def _folders(paths: Iterable[str]) -> set[str]:
    return {each for folder in {path.rpartition("/")[0] for path in paths} for each in _parents(f"{folder}/")}


def _bytecode(image: ImageOrFolder, path: str) -> list[str]:
    folder, name = posixpath.split(path)
    names = image.tree.names(f"{folder}/__pycache__") if name.endswith(".py") else ()
    return [f"{folder}/__pycache__/{each}" for each in names if each.startswith(name.removesuffix("py"))]


def _requests(path: str, node: FileNode, needed: Collection[str]) -> tuple[int, int, list[str]]:
    """Returns the size of a path, the least cost of reading its needed files, and the paths to ask for."""
    parts = [_requests(f"{path}/{name}", child, needed) for name, child in (node.children or {}).items()]
    size, apart = node.size + BLOCKSIZE + sum(each[0] for each in parts), sum(each[1] for each in parts)
    if path in needed and (not parts or size + _REQUEST_BYTES < apart):
        return size, size + _REQUEST_BYTES, [path]
    return size, apart, [top for each in parts for top in each[2]]


class StepImages(ExitStack):
    """Each run of neighbouring groups is one layer. Leaving the `with` block removes the steps' images."""

    def __init__(self, good: End, bad: End, groups: Sequence[Group]) -> None:
        super().__init__()
        self._engine, self._ends, self._groups = good.engine, (good, bad), groups
        self._engine.require_disk(_DISK_PER_BYTE * sum(each.size for each in groups))
        # GOOD's layers are only named: to containerd by their blobs, and to the classic store by any name.
        assert good.subject.image
        stored = good.subject.image.layers or [(each, 0) for each in good.config["rootfs"]["diff_ids"]]
        blobs = tuple(Descriptor(media_type=LAYER, digest=digest, size=size) for digest, size in stored)
        self._good = StoredImage(json.dumps(good.config).encode(), blobs)
        self._unpacked = {blobs[:end] for end in range(len(blobs) + 1)}
        self._containers: dict[str, str] = {}
        readers = partial(self._tar, good), partial(self._tar, bad)
        self._writer = LayerWriter(good.subject, bad.subject, *readers)

    def build(self, applied: Applied) -> str:
        """Returns the ID of the image with these groups applied."""
        engine, image = self._engine, self._good
        room = max(1, min(_MAX_NEW_LAYERS, _OVERLAY_LAYERS - len(image.blobs)))
        per_layer = math.ceil(len(self._groups) / room)
        with engine.errors("build a step"), ExitStack() as opened:
            for end in self._ends:  # This also has the engine unpack GOOD.
                self._containers[end.image] = opened.enter_context(unstarted(engine, end.image, end.arch))
            runs = (run for _, run in groupby(sorted(applied), lambda number: number // per_layer))
            moves = ({k: v for number in run for k, v in self._groups[number].moves.items()} for run in runs)
            for layer in self._writer.layers(moves):
                image = image.with_layer(layer, "gpubake bisect")
        chains = {image.blobs[: end + 1] for end in range(len(image.blobs))}
        present = {chain[-1].digest for chain in chains & self._unpacked}
        engine.remember(image_id := loading.id_in(engine, image))
        self.callback(engine.remove_image, image_id)
        load_archive(engine, transfer.archive(image, without=present), "a step")
        loading.unpack(engine, image_id, image.arch)
        self._unpacked |= chains
        return image_id

    @contextmanager
    def _tar(self, end: End, path: str) -> Iterator[ForwardStream]:
        """The SDK's `get_archive` cannot hang up early, and of GOOD only a first header is wanted."""
        api = self._engine.client.api
        url = f"{api.base_url}/containers/{self._containers[end.image]}/archive"
        response = api.get(url, params={"path": path}, headers={"Accept-Encoding": "identity"}, stream=True)
        with response, reading(end.name):
            response.raise_for_status()
            yield ForwardStream(response.iter_content(CHUNK), end.name)
