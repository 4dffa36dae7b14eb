"""Reading and writing images in registries, by the OCI distribution specification."""

import hashlib
import io
import json
import logging
import re
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlencode, urlsplit

import requests

from builder import http, progress
from builder.errors import BadInput, NetworkError
from builder.registry.manifest import MANIFEST_TYPES, Descriptor, Manifest, digest_of
from builder.registry.reference import DIGEST, DOCKER_HUB, Reference
from builder.registry.transport import Body, Busy, Denied, Invalid, Rejected, Transport, Unreachable, linked

__all__ = ["Busy", "Denied", "NotFound", "Registry", "RemoteImage", "Unreachable"]

log = logging.getLogger(__name__)

MAX_DOCUMENT_BYTES = 64 * 2**20
_CHUNK = 2**20
_UPLOADS = 4
_ACCEPT = {"Accept": ", ".join(MANIFEST_TYPES)}


class NotFound(BadInput):
    """The registry answered, and has no such image."""


@dataclass(frozen=True)
class RemoteImage:
    """One platform's image."""

    reference: Reference
    """NAME@DIGEST of that platform's manifest."""
    manifest: Manifest
    config: dict[str, Any]

    @property
    def arch(self) -> str:
        return str(self.config.get("architecture"))

    @property
    def labels(self) -> dict[str, str]:
        return (self.config.get("config") or {}).get("Labels") or {}


class Registry:
    """A client for any number of registries. Whatever it fetches by digest is checked against it."""

    def __init__(
        self, *, attempts: int = http.ATTEMPTS, timeout: float = 120, mirrors: Sequence[str] = ()
    ) -> None:
        """`mirrors` are URLs that mirror Docker Hub. They may be stale, so a client that pushes has none."""
        self._request = Transport(attempts, timeout).request
        urls = (url.rstrip("/").removesuffix("/v2") for url in mirrors)
        self._mirrors = {url: Transport(attempts, timeout, url) for url in urls}

    def _pull(self, method: str, repository: Reference, path: str, **options: Any) -> requests.Response:
        """Asks each mirror and then the registry, as Docker does. A mirror gets only its own login."""
        for url, mirror in list(self._mirrors.items()) if repository.registry == DOCKER_HUB else ():
            there = replace(repository, host=urlsplit(url).netloc, path=repository.repository)
            try:
                if (response := mirror.request(method, there, path, **options)).ok:
                    return response
            except (Denied, Invalid):  # So a mirror answers for a private repository.
                continue
            except NetworkError as error:
                log.warning("A mirror of %s is passed over: %s", DOCKER_HUB, error.message)
                self._mirrors.pop(url, None)
        return self._request(method, repository, path, **options)

    def find_digest(self, reference: Reference) -> str | None:
        """Asks by HEAD, which Docker Hub does not count as a pull.

        Any answer but a digest is left to a GET, since only a body tells an absent image from a fault.
        """
        with suppress(Denied, Invalid):
            response = self._pull("HEAD", reference, f"manifests/{reference.version}", headers=_ACCEPT)
            stated = _stated_digest(response) or ""
            if response.ok and re.fullmatch(reference.digest or DIGEST, stated):
                return stated
        return found.digest if (found := self.find(reference)) else None

    def digest(self, reference: Reference) -> str:
        if (found := self.find_digest(reference)) is None:
            raise _not_found(reference)
        return found

    def find(self, reference: Reference) -> Manifest | None:
        response = self._pull("GET", reference, f"manifests/{reference.version}", headers=_ACCEPT)
        if not response.ok:
            return None
        if reference.digest not in (None, digest_of(response.content)):
            raise NetworkError(f"the registry sent other bytes than those of {reference}")
        manifest = _parse(response, str(reference))
        if _stated_digest(response) not in (None, manifest.digest):
            raise NetworkError(f"the registry sent other bytes than those of {reference}")
        return manifest

    def manifest(self, reference: Reference) -> Manifest:
        if (found := self.find(reference)) is None:
            raise _not_found(reference)
        return found

    def architectures(self, reference: Reference) -> list[str]:
        manifest = self.manifest(reference)
        return sorted(manifest.platforms) if manifest.is_index else [self._image(reference, manifest).arch]

    def image(self, reference: Reference, arch: str | None = None) -> RemoteImage:
        """Returns the image for `arch`. Without one, the only image or the index's first."""
        manifest = self.manifest(reference)
        if manifest.is_index:
            offered = manifest.platforms
            if entry := offered.get(arch or next(iter(offered), "")):
                return self._image(reference, self.manifest(reference.at(entry.digest)))
            found = " and ".join(offered) or "none"
        else:
            image = self._image(reference, manifest)
            if arch in (None, image.arch):
                return image
            found = image.arch
        raise NotFound(f"{reference} has no image for {arch or 'Linux'}; it has {found}")

    def _image(self, repository: Reference, manifest: Manifest) -> RemoteImage:
        reference = repository.at(manifest.digest)
        try:
            config = manifest.content.config and json.loads(self.blob(reference, manifest.content.config))
        except ValueError:
            config = None
        if not isinstance(config, dict) or "architecture" not in config:
            raise BadInput(f"{reference} is not a container image")
        return RemoteImage(reference, manifest, config)

    def tags(self, repository: Reference) -> list[str]:
        found: list[str] = []
        for page in self._pages(repository, "tags/list"):
            try:
                found += page.json()["tags"] or []
            except (ValueError, KeyError, TypeError):
                raise NetworkError(f"the registry's answer is no list of {repository.name}'s tags") from None
        return list(dict.fromkeys(found))

    def referrers(self, subject: Reference) -> Manifest | None:
        """Returns an index of what is attached to NAME@DIGEST, or None if the registry lacks this API."""
        responses = self._pages(subject, f"referrers/{subject.digest}")
        pages = [_parse(page, f"what refers to {subject}") for page in responses]
        if len(pages) < 2:
            return next(iter(pages), None)
        entries = tuple(entry for page in pages for entry in page.manifests)
        return Manifest.of(pages[0].content.model_copy(update={"manifests": entries}))

    def _pages(self, repository: Reference, path: str) -> Iterator[requests.Response]:
        """Yields every page of a list, or none if there is no such list. It raises if a part is missing."""
        asked: set[str] = set()
        while path not in asked and (response := self._request("GET", repository, path)).ok:
            yield response
            if "next" not in response.links:
                return
            asked.add(path)
            path = linked(response, response.links["next"].get("url"))
        if asked:
            raise NetworkError(
                f"the registry's list for {repository.name} breaks off at page {len(asked) + 1}"
            )

    def blob(self, repository: Reference, descriptor: Descriptor) -> bytes:
        """Returns a small blob's bytes."""
        if descriptor.size > MAX_DOCUMENT_BYTES:
            limit = MAX_DOCUMENT_BYTES // 2**20
            raise BadInput(f"{repository.at(descriptor.digest)} is larger than the limit of {limit} MiB")
        return b"".join(self._chunks(repository, descriptor))

    def open_blob(self, repository: Reference, descriptor: Descriptor) -> BinaryIO:
        """Returns a stream of a blob. Reading its last bytes raises unless the digest is right."""
        return io.BufferedReader(_ChunkReader(self._chunks(repository, descriptor)), _CHUNK)

    def _chunks(self, repository: Reference, descriptor: Descriptor) -> Generator[bytes, None, None]:
        """Yields a blob's bytes. A download that breaks off resumes where it stopped."""
        name = repository.at(descriptor.digest)
        if descriptor.size <= 0 and descriptor.digest != digest_of(b""):
            raise NetworkError(f"the manifest gives {name} a size of {descriptor.size}")
        checksum, done = hashlib.sha256(), 0
        rest = self._chunks_from(name, 0)

        def next_chunk() -> bytes:
            nonlocal rest
            try:
                return next(rest)
            except requests.RequestException:
                rest = self._chunks_from(name, done)
                raise

        with _bar("Downloading", descriptor) as bar:
            while done < descriptor.size:
                try:
                    chunk = http.retrying(next_chunk)
                except requests.RequestException:
                    raise Unreachable(f"the download of {name} keeps breaking off at byte {done}") from None
                checksum.update(chunk)
                done += len(chunk)
                if done >= descriptor.size and f"sha256:{checksum.hexdigest()}" != name.digest:
                    raise NetworkError(f"the registry sent other bytes than those of {name}")
                bar.advance(len(chunk))
                yield chunk

    def _chunks_from(self, blob: Reference, start: int) -> Iterator[bytes]:
        """Yields the bytes of one response. Reading past its end is an error, since the size is known."""
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        with self._pull("GET", blob, f"blobs/{blob.digest}", headers=headers, stream=True) as response:
            if not response.ok:
                raise Rejected(f"the registry has lost the blob {blob}")
            skip = 0 if response.status_code == 206 else start
            for chunk in response.iter_content(_CHUNK):
                if len(chunk) > skip:
                    yield chunk[skip:]
                skip = max(0, skip - len(chunk))
        raise requests.ConnectionError

    def put_blob(self, repository: Reference, data: bytes, media_type: str) -> Descriptor:
        descriptor = Descriptor(media_type=media_type, digest=digest_of(data), size=len(data))
        self._upload(repository, descriptor, data)
        return descriptor

    def put_manifest(self, reference: Reference, manifest: Manifest) -> None:
        """Stores it by digest or, if `reference` has a tag, moves the tag to it."""
        path, kind = f"manifests/{reference.tag or manifest.digest}", {"Content-Type": manifest.media_type}
        response = self._write("PUT", reference, path, kind, manifest.raw)
        if (stored := _stated_digest(response)) not in (None, manifest.digest):
            raise Rejected(f"the registry stored {reference} as {stored}, and not as {manifest.digest}")

    def put_files(self, repository: Reference, blobs: Sequence[tuple[Descriptor, Path]]) -> None:
        """Pushes the blobs that the repository lacks, a few at a time."""
        stop = threading.Event()

        def upload(blob: Descriptor, path: Path) -> None:
            def chunks() -> Iterator[bytes]:
                with path.open("rb") as file, _bar("Pushing", blob) as bar:
                    while chunk := file.read(_CHUNK):
                        if stop.is_set():
                            raise CancelledError
                        bar.advance(len(chunk))
                        yield chunk

            self._upload(repository, blob, _SizedBody(chunks, blob.size))

        pool = ThreadPoolExecutor(_UPLOADS)
        try:
            for done in as_completed(pool.submit(upload, *each) for each in blobs):
                done.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)

    def copy(self, source: Reference, repository: Reference) -> Manifest:
        """Copies an image or a whole index, by digest and byte for byte. No tag is set."""
        manifest = self.manifest(source)
        if self.find_digest(repository.at(manifest.digest)):
            return manifest
        for entry in manifest.manifests:
            self.copy(source.at(entry.digest), repository)
        for blob in filter(None, (manifest.content.config, *manifest.layers)):
            self._copy_blob(source, repository, blob)
        self.put_manifest(repository.at(manifest.digest), manifest)
        return manifest

    def _copy_blob(self, source: Reference, repository: Reference, blob: Descriptor) -> None:
        mount = {"mount": blob.digest, "from": source.repository}
        query = "?" + urlencode(mount) if source.registry == repository.registry else ""
        self._upload(repository, blob, _SizedBody(lambda: self._chunks(source, blob), blob.size), query)

    def _upload(self, repository: Reference, blob: Descriptor, body: Body, query: str = "") -> None:
        with suppress(Denied):  # Registries also deny a repository that the push is about to create.
            if self._request("HEAD", repository, f"blobs/{blob.digest}").ok:
                return
        # An upload that broke off cannot be sent to the same address again, so it starts from the POST.
        http.retrying(lambda: self._upload_once(repository, blob, body, query), (Rejected,))

    def _upload_once(self, repository: Reference, blob: Descriptor, body: Body, query: str) -> None:
        opened = self._write("POST", repository, f"blobs/uploads/{query}", {}, b"")
        if query and opened.status_code == 201:  # Mounted from the other repository.
            return
        location = linked(opened, opened.headers.get("Location"))
        location += ("&" if "?" in location else "?") + urlencode({"digest": blob.digest})
        try:
            self._write("PUT", repository, location, {"Content-Type": "application/octet-stream"}, body, 2)
            return
        except Unreachable as error:  # A registry may hang up on an expired token, which the POST renews.
            cause = error.message
        raise Rejected(f"the upload of {blob.digest} keeps breaking off: {cause}")

    def _write(
        self,
        method: str,
        repository: Reference,
        path: str,
        headers: dict[str, str],
        body: Body,
        attempts: int = http.ATTEMPTS,
    ) -> requests.Response:
        response = self._request(method, repository, path, headers=headers, body=body, attempts=attempts)
        if not response.ok:
            raise Rejected(
                f"the registry answers 404 to a push to {repository.name}",
                ways_out=["create the repository, if this registry does not do so by itself", "run again"],
            )
        return response


def _not_found(reference: Reference) -> NotFound:
    return NotFound(f"{reference} is not in the registry {reference.registry}")


def _parse(response: requests.Response, name: str) -> Manifest:
    try:
        json.loads(response.content)
    except (ValueError, RecursionError):
        raise NetworkError(f"the registry's answer for {name} is not JSON, or was cut short") from None
    return Manifest.parse(response.content, name)


def _stated_digest(response: requests.Response) -> str | None:
    """Returns the digest in the header, which a registry may leave out or give in another algorithm."""
    digest = response.headers.get("Docker-Content-Digest", "")
    return digest if digest.startswith("sha256:") else None


def _bar(verb: str, blob: Descriptor) -> AbstractContextManager[progress.Bar]:
    """Returns a progress bar, or an invisible one for a blob that takes a single read."""
    if blob.size <= _CHUNK:
        return nullcontext(progress.Bar())
    return progress.bar(f"{verb} {blob.digest[:19]}", blob.size, "bytes")


@dataclass(frozen=True)
class _SizedBody:
    """A stream of known length, so that requests sends it with a Content-Length and not in chunks."""

    chunks: Callable[[], Iterator[bytes]]
    size: int

    def __iter__(self) -> Iterator[bytes]:
        return self.chunks()

    def __len__(self) -> int:
        return self.size


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Generator[bytes, None, None]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._chunks.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
