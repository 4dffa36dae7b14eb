"""Images in files: an OCI layout, or what `docker save` writes, as a folder or as an archive."""

import contextlib
import functools
import posixpath
import re
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import IO, TYPE_CHECKING

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from builder.engine.registry_manifest import Descriptor, Manifest, digest_of
from builder.errors import BadInput, EngineError
from builder.inventory.image import SMALL_LAYER_BYTES, Image, lock_in, parse_json, settings
from builder.inventory.layer import Layer, scan_layer
from builder.inventory.layer_cache import read_layer
from builder.inventory.stream import Stream, is_compressed, is_tar, member_path, members, reading, unpacked
from builder.inventory.tree import MAX_FILES

if TYPE_CHECKING:
    from builder.engine.engine import Engine

INDEX, DOCKER_INDEX = "/index.json", "/manifest.json"

_BLOB = re.compile(r"/blobs/sha256/([0-9a-f]{64})")
_MAX_DOCUMENT_BYTES = 16 * 2**20
_MAX_DOCUMENTS = 4096
_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


class Store(ABC):
    """Named files, such as /index.json and /blobs/sha256/HEX."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def size(self, path: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def open(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]: ...

    def document(self, path: str) -> bytes:
        if self.require(path) > _MAX_DOCUMENT_BYTES:
            limit = _MAX_DOCUMENT_BYTES // 2**20
            raise BadInput(f"{self.name}{path} is larger than the limit of {limit} MiB")
        with reading(self.name), self._stream(path) as stream:
            return stream.read(_MAX_DOCUMENT_BYTES)

    def layer(self, path: str, *, binaries: bool) -> Layer:
        self.require(path)
        return read_layer(_digest_in(path), functools.partial(self._stream, path), binaries=binaries)

    def require(self, path: str) -> int:
        if (size := self.size(path)) is None:
            raise BadInput(f"{self.name} is incomplete: it has no {path.lstrip('/')}")
        return size

    @contextlib.contextmanager
    def _stream(self, path: str) -> Iterator[Stream]:
        with self.open(path) as file:
            yield _checked(Stream.of(file, self.name + path), path)


def _digest_in(path: str) -> str | None:
    return f"sha256:{match[1]}" if (match := _BLOB.fullmatch(path)) else None


def _checked(stream: Stream, path: str) -> Stream:
    return stream.checked(digest) if (digest := _digest_in(path)) else stream


def _link_target(path: str, member: tarfile.TarInfo) -> str:
    """`docker save` writes a repeated layer as a link. The result only ever names another member."""
    return posixpath.normpath(
        posixpath.join(posixpath.dirname(path) if member.issym() else "/", member.linkname)
    )


class FolderStore(Store):
    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self._folder = folder.resolve()

    def size(self, path: str) -> int | None:
        file = (self._folder / path.lstrip("/")).resolve()
        return file.stat().st_size if file.is_relative_to(self._folder) and file.is_file() else None

    def open(self, path: str) -> IO[bytes]:
        return (self._folder / path.lstrip("/")).open("rb")


class TarStore(Store):
    """An archive that is not compressed, so that only what is needed of it is read."""

    def __init__(self, archive: tarfile.TarFile, name: str) -> None:
        super().__init__(name)
        self._archive = archive
        self._members: dict[str, tarfile.TarInfo] = {}
        for number, member in enumerate(archive):
            if number > MAX_FILES:
                raise BadInput(f"{name} holds more than the limit of {MAX_FILES:,} files")
            self._members[member_path(member.name, name)] = member

    def _member(self, path: str) -> tarfile.TarInfo | None:
        member = self._members.get(path)
        if member and (member.issym() or member.islnk()):
            member = self._members.get(_link_target(path, member))
        return member if member and member.isreg() and not member.issparse() else None

    def size(self, path: str) -> int | None:
        return member.size if (member := self._member(path)) else None

    def open(self, path: str) -> IO[bytes]:
        file = self._archive.extractfile(self._member(path) or path)
        assert file is not None
        return file


class StreamedStore(Store):
    """An archive that goes by once. Its index comes last, so whatever looks like a layer is scanned."""

    def __init__(self, packed: Stream, *, binaries: bool) -> None:
        super().__init__(packed.name)
        self._sizes: dict[str, int] = {}
        self._links: dict[str, str] = {}
        self._documents: dict[str, bytes] = {}
        self._layers: dict[str, Layer] = {}
        with reading(self.name):
            stream = unpacked(packed)
            for path, member in members(stream):
                if member.issym() or member.islnk():
                    self._links[path] = _link_target(path, member)
                elif member.isreg():
                    self._sizes[path] = member.size
                    self._take(path, _checked(stream.part(member.size, self.name + path), path), binaries)
                if len(self._sizes) + len(self._links) > _MAX_DOCUMENTS:
                    raise BadInput(f"{self.name} holds more than {_MAX_DOCUMENTS} files, so it is no image")

    def _take(self, path: str, part: Stream, binaries: bool) -> None:
        start = part.peek(512)
        if is_compressed(start) or is_tar(start):
            digest = _digest_in(path)
            self._layers[path] = read_layer(digest, lambda: contextlib.nullcontext(part), binaries=binaries)
        elif self._sizes[path] + sum(map(len, self._documents.values())) <= 4 * _MAX_DOCUMENT_BYTES:
            self._documents[path] = part.read(self._sizes[path])

    def size(self, path: str) -> int | None:
        return self._sizes.get(self._links.get(path, path))

    def open(self, path: str) -> IO[bytes]:
        return BytesIO(self._documents.get(self._links.get(path, path), b""))

    def layer(self, path: str, *, binaries: bool) -> Layer:
        found = self._layers.get(self._links.get(path, path))
        return super().layer(path, binaries=binaries) if found is None else found


class _Saved(BaseModel):
    """An entry of `docker save`'s own manifest.json."""

    config: str = Field(alias="Config")
    tags: list[str] | None = Field(None, alias="RepoTags")
    layers: list[str] = Field(alias="Layers")


class StoredImage(Image):
    def __init__(
        self, store: Store, config: str, paths: list[str], digest: str | None, tags: tuple[str, ...]
    ) -> None:
        self._store, self._paths = store, paths
        raw = store.document(config)
        data = parse_json(raw, store.name + config)
        data = data if isinstance(data, dict) else {}
        self._id = digest_of(raw)
        super().__init__(
            digest=digest or self._id,
            arch=data.get("architecture") if data.get("os", "linux") == "linux" else None,
            tags=tags,
            layers=tuple((_digest_in(path) or path, store.size(path) or 0) for path in paths),
            **settings(data.get("config"), store.name),
        )

    def read_layers(self, *, binaries: bool) -> Iterator[Layer]:
        return (self._store.layer(path, binaries=binaries) for path in self._paths)

    def top_lock(self) -> str | None:
        small = self.layers and self.layers[-1][1] <= SMALL_LAYER_BYTES
        return lock_in(self._store.layer(self._paths[-1], binaries=False)) if small else None

    @contextlib.contextmanager
    def runnable(self, engine: "Engine") -> Iterator[str]:
        # Loading a file sets the tags that it names, which may be tags of the user's own images.
        for known in filter(None, (self.digest, self._id)):
            if engine.image(known):
                yield known
                return
        raise EngineError(
            "the image is in a file, and not in the engine", ways_out=["`docker load` it, and check it again"]
        )


def find_image(store: Store, arch: str | None, preferred: str) -> StoredImage:
    """The one image for `arch`. With none given, for `preferred` if there is such an image."""
    found = {image.digest: image for image in _images(store) if image.arch not in (None, "unknown")}
    arches = sorted({str(image.arch) for image in found.values()})
    wanted = arch or (preferred if preferred in arches else next(iter(arches), "Linux"))
    fitting = [image for image in found.values() if image.arch == wanted]
    if not fitting:
        raise BadInput(f"{store.name} has no image for {wanted}; it has {' and '.join(arches) or 'none'}")
    if len(fitting) > 1:
        raise BadInput(
            f"{store.name} holds {len(fitting)} images for {wanted}",
            details=[", ".join(image.tags) or str(image.digest) for image in fitting[:10]],
            ways_out=["save one of them alone"],
        )
    return fitting[0]


def _images(store: Store) -> Iterator[StoredImage]:
    if store.size(INDEX) is not None:
        yield from _oci_images(store)
        return
    try:
        saved = TypeAdapter(list[_Saved]).validate_json(store.document(DOCKER_INDEX))
    except ValidationError:
        raise BadInput(f"{store.name}{DOCKER_INDEX} is not what `docker save` writes") from None
    for entry in saved[:_MAX_DOCUMENTS]:
        config, *layers = (member_path(name, store.name) for name in (entry.config, *entry.layers))
        yield StoredImage(store, config, layers, None, tuple(entry.tags or ()))


def _oci_images(store: Store) -> Iterator[StoredImage]:
    def path(descriptor: Descriptor) -> str:
        return "/blobs/" + descriptor.digest.replace(":", "/")

    top = Manifest.parse(store.document(INDEX), store.name + INDEX).manifests
    pending = [(entry, _names(entry)) for entry in top]
    seen: set[str] = set()
    while pending and len(seen) < _MAX_DOCUMENTS:
        entry, tags = pending.pop()
        # An engine saves a whole index, with the blobs of only those platforms that it has.
        if entry.digest in seen or (store.size(path(entry)) is None and entry not in top):
            continue
        seen.add(entry.digest)
        manifest = Manifest.parse(store.document(path(entry)), store.name + path(entry))
        pending += [(each, tags) for each in manifest.platforms.values()]
        config = manifest.content.config
        if config and not manifest.content.subject and (entry in top or store.size(path(config))):
            yield StoredImage(store, path(config), list(map(path, manifest.layers)), manifest.digest, tags)


def _names(entry: Descriptor) -> tuple[str, ...]:
    return tuple(name for key in _NAME_ANNOTATIONS if (name := (entry.annotations or {}).get(key)))[:1]


class ExportedRoot(Image):
    """A root file system in a tar, as `docker export` writes it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        super().__init__(digest=None, arch=None, env={}, labels={})

    def read_layers(self, *, binaries: bool) -> Iterator[Layer]:
        with self._path.open("rb") as file:
            yield scan_layer(Stream.of(file, str(self._path)), binaries=binaries)

    def top_lock(self) -> None:
        return None

    def runnable(self, engine: "Engine") -> contextlib.AbstractContextManager[str]:
        raise EngineError("a root file system is no image that could be run")


def is_layout(folder: Path) -> bool:
    return (folder / "oci-layout").is_file() or (folder / "repositories").is_file()


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(512)
    return is_tar(start) or is_compressed(start)


@contextlib.contextmanager
def open_archive(path: Path, arch: str | None, preferred: str, *, binaries: bool) -> Iterator[Image]:
    with path.open("rb") as file, contextlib.ExitStack() as opened:
        with reading(str(path)):
            if not _holds_image(path):
                image: Image = ExportedRoot(path)
            elif is_compressed(file.peek(8)):
                image = find_image(
                    StreamedStore(Stream.of(file, str(path)), binaries=binaries), arch, preferred
                )
            else:
                archive = opened.enter_context(tarfile.open(fileobj=file, mode="r:"))
                image = find_image(TarStore(archive, str(path)), arch, preferred)
        yield image


def _holds_image(path: Path) -> bool:
    """Told from the first member that is not the top folder itself."""
    with path.open("rb") as file:
        names = (name for name, _ in members(unpacked(Stream.of(file, str(path)))) if name != "/")
        first = next(names, "/").split("/")[1]
        names.close()
    return bool(re.fullmatch(r"blobs|oci-layout|repositories|(index|manifest)\.json|[0-9a-f]{64}.*", first))
