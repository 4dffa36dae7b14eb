"""Fetches pages and wheels for one run. Targets share it, so a matrix reads each page and wheel once."""

import logging
import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from builder.address import Address
from builder.binary.reader import ByteReader
from builder.errors import BadInput, NetworkError
from builder.files import sha256_of
from builder.index.archive import Archive, Member
from builder.index.contents import MEMBERS, files_by_root
from builder.index.downloads import download
from builder.index.facts import FactStore, NotAWheel, WheelFacts
from builder.index.listing import IndexFile, list_folder
from builder.index.page import read_page
from builder.index.prefetch import OncePerKey
from builder.index.ranges import NoRanges, remote_reader
from builder.index.transport import IndexTransport

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_MEMBER_BYTES = 256 * 2**20


class IndexClient:
    def __init__(self, shipped_facts: Iterable[Path], *, offline: bool = False) -> None:
        self._transport = IndexTransport(offline=offline)
        self.store = FactStore(shipped_facts)
        self._once = OncePerKey()

    def releases(
        self, index: str, where: Address | Path, package: str, may_fit: Callable[[str], bool] | None = None
    ) -> Iterator[list[IndexFile]]:
        """Fetches a package's page now, and returns its files in one batch for each release, newest first."""
        if isinstance(where, Path):
            return iter([self._once.get((index, where), lambda: list_folder(index, where)).get(package, [])])
        page = self._once.get(
            (index, where.url, package), lambda: read_page(self._transport, index, where, package)
        )
        return page.releases(index, package, may_fit)

    def identify(self, file: IndexFile) -> tuple[str, int]:
        """Returns a file's sha256 and size."""
        if file.sha256 and file.size:
            return file.sha256, file.size
        if file.sha256 and file.tags:
            return file.sha256, self.facts(file).size
        path = self._local_copy(file)
        return self._sha256(file), path.stat().st_size

    def facts(
        self,
        file: IndexFile,
        *,
        files_under: Collection[str] = (),
        on_requires: Callable[[tuple[str, ...]], None] | None = None,
    ) -> WheelFacts:
        """Returns a wheel's facts, with the file lists of at least the roots in `files_under`.

        If this call opens the wheel, `on_requires` gets its requirements before its libraries are read.
        """
        sha256 = self._sha256(file)
        facts = self._once.get(
            ("facts", sha256), lambda: self.store.get(sha256) or self._read(file, sha256, on_requires)
        )
        if facts.files.keys() >= set(files_under):
            return facts
        files = self._once.get(("files", sha256), lambda: files_by_root(self._members(file, sha256)))
        return facts.model_copy(update={"files": files})

    def read_members(self, file: IndexFile, wanted: Callable[[str], bool]) -> dict[str, bytes]:
        """Returns the wanted members of a wheel, by name. Only their byte ranges are downloaded."""

        def read(archive: Archive) -> dict[str, bytes]:
            members = [member for member in archive.members if wanted(member.filename)]
            if sum(member.file_size for member in members) > _MAX_MEMBER_BYTES:
                raise BadInput(
                    f"{file.filename}: more than {_MAX_MEMBER_BYTES // 2**20} MiB of it would be read"
                )
            return {member.filename: archive.read(member) for member in members}

        return self._with_archive(file, read)

    def download(self, file: IndexFile, sha256: str | None) -> Path:
        """Returns the file's path in the cache, SHA256/FILENAME. It must match `sha256`, if that is given."""
        return download(self._transport, file, sha256)

    def _sha256(self, file: IndexFile) -> str:
        return file.sha256 or self._once.get(("sha256", file.url), lambda: sha256_of(self._local_copy(file)))

    def _local_copy(self, file: IndexFile) -> Path:
        if isinstance(file.location, Path):
            return file.location

        def fetch() -> Path:
            lacks = "ranged reads" if file.sha256 else "hash for it"
            log.info("Downloading all of %s: the index %s offers no %s", file.filename, file.index, lacks)
            return self.download(file, file.sha256)

        return self._once.get(("whole", file.url), fetch)

    def _read(
        self, file: IndexFile, sha256: str, on_requires: Callable[[tuple[str, ...]], None] | None
    ) -> WheelFacts:
        from builder.index.wheel import read_facts  # Slow to import, and known wheels do not need it.

        def read(archive: Archive) -> WheelFacts:
            facts = read_facts(archive, filename=file.filename, sha256=sha256, on_requires=on_requires)
            MEMBERS.put(sha256, archive.members)
            return facts

        facts = self._with_archive(file, read)
        self.store.put(facts)
        return facts

    def _members(self, file: IndexFile, sha256: str) -> list[Member]:
        members = MEMBERS.get(sha256)
        if members is None:
            members = self._with_archive(file, lambda archive: archive.members)
            MEMBERS.put(sha256, members)
        return members

    def _with_archive(self, file: IndexFile, read: Callable[[Archive], T]) -> T:
        def by_ranges() -> T | None:
            try:
                return read(Archive(remote_reader(self._transport, file)))
            except NoRanges:
                return None

        local = isinstance(file.location, Path)
        what = str(file.location) if local else f"{file.filename} from the index {file.index}"
        try:
            if file.sha256 and (result := self._transport.transfer(what, by_ranges)) is not None:
                return result
            path = self._local_copy(file)
            with path.open("rb") as stream:
                return read(Archive(ByteReader(path.stat().st_size, partial(os.pread, stream.fileno()))))
        except (NotAWheel, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
            raise (BadInput if local else NetworkError)(f"{what} is not a valid wheel: {error}") from None
