"""Where `image --output` and `image --push` put an image. It appears whole, and only after its checks."""

import json
import logging
import os
import shutil
import tarfile
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from builder.build.options import BuildResult
from builder.errors import BadInput, DiskError
from builder.files import replacing
from builder.images import squashfs, transfer
from builder.images.stored import WRITER, StoredImage, write_layout
from builder.registry.reference import Reference

log = logging.getLogger(__name__)

_KINDS = {"oci": "oci:DIR", "oci-archive": "oci-archive:FILE", "squashfs": "squashfs:FILE"}


@dataclass(frozen=True)
class Output:
    kind: str
    path: Path

    @classmethod
    def parse(cls, text: str) -> "Output":
        """Raises for a path that could not be written, so that this shows before the build."""
        kind, _, path = text.partition(":")
        if kind not in _KINDS or not path:
            raise BadInput(f"--output {text!r} is none of {', '.join(_KINDS.values())}")
        output = cls(kind, Path(path).expanduser().resolve())
        if kind == "squashfs":
            squashfs.require_writer()
        output._require_replaceable()
        if not os.access(folder := next(each for each in output.path.parents if each.exists()), os.W_OK):
            raise DiskError(f"cannot write to {folder}")
        return output

    def __str__(self) -> str:
        return f"{self.kind}:{self.path}"

    def write(self, image: StoredImage, name: str) -> None:
        """`name` is the NAME:TAG that the image gets where it is loaded. It may be empty."""
        log.info("Writing %s", self)
        self._require_replaceable()
        try:
            if self.kind == "oci":
                self._write_folder(image, name)
            elif self.kind == "squashfs":
                with replacing(self.path) as draft:
                    squashfs.write_squashfs(image, draft)
            else:
                with replacing(self.path) as draft, draft.open("wb") as file:
                    file.writelines(transfer.archive(image, name))
        except OSError as error:
            raise DiskError(f"cannot write {self.path}: {error.strerror}") from None

    def _write_folder(self, image: StoredImage, name: str) -> None:
        """The folder itself stays, since it may be a mount point. Its index is replaced last."""
        (blobs := self.path / "blobs/sha256").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".gpubake-", dir=self.path) as draft:
            write_layout(image, Path(draft), shutil.copyfile, name)
            new = {path.replace(blobs / path.name) for path in list(Path(draft, "blobs/sha256").iterdir())}
            for file in ("oci-layout", "index.json"):
                Path(draft, file).replace(self.path / file)
        for path in set(blobs.iterdir()) - new:
            path.unlink()

    def _require_replaceable(self) -> None:
        if self.path.exists() and not self._is_empty_or_ours():
            raise BadInput(
                f"{self.path} exists, and is not gpubake's own {self.kind} output",
                ways_out=["name another path", "remove it"],
            )

    def _is_empty_or_ours(self) -> bool:
        with suppress(OSError, tarfile.TarError, KeyError, ValueError, TypeError):
            if self.kind == "squashfs":
                return squashfs.is_our_squashfs(self.path)
            if self.kind == "oci":
                files = (path.relative_to(self.path) for path in self.path.rglob("*") if not path.is_dir())
                if self.path.is_dir() and all(path.parts[0].startswith(".gpubake-") for path in files):
                    return True
                index = json.loads((self.path / "index.json").read_bytes())
            else:
                with tarfile.open(self.path, "r:") as archive:
                    index = json.load(archive.extractfile("index.json"))  # type: ignore[arg-type]
            return bool(index["annotations"] == WRITER and len(index["manifests"]) == 1)
        return False


def push(built: BuildResult, repository: Reference) -> None:
    """Pushes an image and its system image, by digest."""
    log.info("Pushing to %s", repository.name)
    transfer.push(built.system.manifest, repository)
    transfer.push(built.stored.manifest, repository)
