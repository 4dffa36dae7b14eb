"""Fetches pages and wheels for one run. Targets share it, so a matrix reads each page and wheel once."""

import logging
import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from packaging.utils import canonicalize_name

from builder.address import Address
from builder.binary.reader import ByteReader
from builder.cache import OncePerKey, key_of
from builder.errors import BadInput, NetworkError
from builder.index.archive import Archive, Member
from builder.index.downloads import CACHED, Delivery, download
from builder.index.facts import READINGS, FactStore, NotAWheel, Reading, WheelFacts
from builder.index.listing import IndexFile, list_folder, local_sha256
from builder.index.page import read_page
from builder.index.ranges import NoRanges, remote_archive
from builder.index.transport import IndexTransport
from builder.index.wheel import MEMBERS, OnRequires, directory_checksum, files_by_root, read_facts

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_MEMBER_MIB = 256


class IndexClient:
    def __init__(
        self, shipped_facts: Iterable[Path], *, offline: bool = False, upgrade: Collection[str] | None = None
    ) -> None:
        """`upgrade` has ranged readings confirmed again, and the named packages' shipped facts ignored."""
        self._upgrade = None if upgrade is None else set(map(canonicalize_name, upgrade))
        self.offline = offline
        self._transport = IndexTransport(offline=offline)
        self.store = FactStore(shipped_facts)
        self._once = OncePerKey()
        self._readings: dict[str, Reading] = {}
        """Those that this run has used."""
        self._kept: dict[str, Archive] = {}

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
        return self._sha256(file), self._local_copy(file).stat().st_size

    def facts(
        self, file: IndexFile, *, files_under: Collection[str] = (), on_requires: OnRequires = None
    ) -> WheelFacts:
        """Returns a wheel's facts, with the file lists of at least the roots in `files_under`.

        If this call opens the wheel, `on_requires` gets its requirements before its libraries are read.
        """
        sha256 = self._sha256(file)

        def find() -> WheelFacts:
            doubted = file.name in (self._upgrade or ()) and not self.offline
            shipped = None if doubted else self.store.get_shipped(sha256)
            return shipped or self._reading(file, sha256, on_requires).facts

        facts = self._once.get(("facts", sha256), find)
        if facts.files.keys() >= set(files_under):
            return facts
        files = self._once.get(("files", sha256), lambda: files_by_root(self._members(file, sha256)))
        return facts.model_copy(update={"files": files})

    def confirm(self, file: IndexFile) -> bool:
        """Reads a wheel's directory a second time, if its facts rest on one ranged reading.

        Raises if the two differ. Returns False if it cannot be done, because the client is offline.
        """
        sha256 = self._sha256(file)
        first = self._readings.get(sha256)
        if first is None or first.confirmed or self.offline:
            return first is None or first.confirmed
        if self._read(file, sha256).directory != first.directory:
            message = f"the index {file.index} gave two different answers for {file.filename}"
            raise NetworkError(message, ways_out=["try again"])
        return True

    def read_members(self, file: IndexFile, wanted: Callable[[str], bool]) -> dict[str, bytes]:
        """Returns the wanted members of a wheel, by name. Only their byte ranges are downloaded."""

        def read(archive: Archive) -> dict[str, bytes]:
            members = [member for member in archive.members if wanted(member.filename)]
            if sum(member.file_size for member in members) > _MAX_MEMBER_MIB * 2**20:
                raise BadInput(f"{file.filename}: more than {_MAX_MEMBER_MIB} MiB of it would be read")
            return archive.read_all(members)

        return self._with_archive(file, read, keep=True)

    def read_start(self, file: IndexFile, name: str, length: int) -> bytes:
        """Returns up to `length` bytes from the start of a wheel's member."""

        def read(archive: Archive) -> bytes:
            with archive.open(next(each for each in archive.members if each.filename == name)) as stream:
                return stream.read(length)

        return self._with_archive(file, read, keep=True)

    def download(self, file: IndexFile, sha256: str | None, delivery: Delivery = CACHED) -> Path:
        """Returns the file's path in the cache, SHA256/FILENAME. It must match `sha256`, if that is given."""
        path = download(self._transport, file, sha256, delivery)
        earlier = READINGS.get(sha256) if sha256 else None
        if earlier and earlier.page:
            checked = self._read(replace(file, location=path), earlier.facts.sha256)
            if checked.facts != earlier.facts:
                message = "%s is not what its index showed of it before; run `gpubake lock --upgrade %s`"
                log.warning(message, file.filename, file.name)
        return path

    def _sha256(self, file: IndexFile) -> str:
        return file.sha256 or self._once.get(("hash", file.url), lambda: local_sha256(self._local_copy(file)))

    def _local_copy(self, file: IndexFile) -> Path:
        if isinstance(file.location, Path):
            return file.location

        def fetch() -> Path:
            lacks = "ranged reads" if file.sha256 else "hash for it"
            log.info("Downloading all of %s: the index %s offers no %s", file.filename, file.index, lacks)
            return download(self._transport, file, file.sha256)

        return self._once.get(("whole", file.url), fetch)

    def _reading(self, file: IndexFile, sha256: str, on_requires: OnRequires = None) -> Reading:
        """Returns the cached reading if it can be relied on, and otherwise opens the wheel.

        A reading by ranges holds only for its own index, and once a later run has confirmed it.
        """
        reading = READINGS.get(sha256)
        settled = self.offline or (reading and reading.confirmed and self._upgrade is None)
        if not reading or (reading.page and not (settled and reading.page == _page_of(file))):
            reading = self._read(file, sha256, on_requires)
        self._readings[sha256] = reading
        return reading

    def _read(self, file: IndexFile, sha256: str, on_requires: OnRequires = None) -> Reading:
        """Returns a new reading, and caches it. One that confirms the last needs only the directory."""

        def read(archive: Archive) -> Reading:
            directory, page = directory_checksum(archive), None if archive.verified else _page_of(file)
            last = READINGS.get(sha256)
            if last and (last.directory, last.page) == (directory, page):
                return last.model_copy(update={"confirmed": True})
            facts = read_facts(archive, file.filename, sha256, on_requires)
            MEMBERS.put(directory, archive.members)
            return Reading(facts=facts, directory=directory, page=page, confirmed=archive.verified)

        READINGS.put(sha256, reading := self._with_archive(file, read))
        return reading

    def _members(self, file: IndexFile, sha256: str) -> list[Member]:
        reading = self._readings.get(sha256) or self._reading(file, sha256)
        members = MEMBERS.get(reading.directory)
        if members is None:
            archive = self._with_archive(file, lambda archive: archive)
            MEMBERS.put(directory_checksum(archive), members := archive.members)
        return members

    def _with_archive(self, file: IndexFile, read: Callable[[Archive], T], *, keep: bool = False) -> T:
        """With `keep`, the next such call does not fetch the archive's directory again."""
        kept = self._kept if keep else {}

        def by_ranges() -> T:
            archive = kept.pop(file.url, None) or remote_archive(self._transport, file)
            result = read(archive)
            kept[file.url] = archive
            return result

        local = isinstance(file.location, Path)
        what = str(file.location) if local else f"{file.filename} from the index {file.index}"
        try:
            if file.sha256 and not local:
                with suppress(NoRanges):
                    return self._transport.transfer(what, by_ranges)
            path = self._local_copy(file)
            with path.open("rb") as stream:
                return read(Archive(ByteReader(path.stat().st_size, partial(os.pread, stream.fileno()))))
        except (NotAWheel, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
            raise (BadInput if local else NetworkError)(f"{what} is not a valid wheel: {error}") from None


def _page_of(file: IndexFile) -> str:
    return key_of(str(file.location))
