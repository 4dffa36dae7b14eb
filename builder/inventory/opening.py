"""Opening what a user named: a folder, an archive, or an image in an engine or a registry."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from builder.errors import BadInput, EngineError, NetworkError
from builder.images.image import ImageReader, RegistryImage
from builder.images.layout import find_image, is_archive, is_layout, open_archive
from builder.images.store import FolderLayout
from builder.inventory.harmless import shareable_variables
from builder.inventory.model import Inventory, from_lock
from builder.inventory.subject import ImageOrFolder
from builder.registry.reference import ENROOT_SCHEME, Reference
from builder.spec.embedded import LABEL_BASE_DIGEST, LABEL_BASE_NAME
from builder.spec.fields import Arch
from builder.spec.target import host_arch

if TYPE_CHECKING:
    from builder.engine.engine import Engine

log = logging.getLogger(__name__)

_FILE_SUFFIXES = (".toml", ".txt", ".json", ".log", ".md", ".lock", ".freeze")
_PATH_ENDINGS = ("/", ".tar", ".tar.gz", ".tgz", ".tar.zst", ".sqsh")

# Such an image runs, and `docker inspect` shows neither its architecture nor its configuration.
LACKS_LAYERS = (
    "cannot be read from the engine: its pull skipped layers that another image has with another compression"
)


def is_subject_path(path: Path) -> bool:
    """Whether this is a folder or an archive, and not a text file."""
    return path.is_dir() or (path.is_file() and is_archive(path))


def is_text_input(name: str) -> bool:
    """Returns whether a name means standard input or a text file, and not an image or a folder."""
    exists = os.path.exists(name)  # noqa: PTH110 - Path raises on a name too long.
    if not exists and name.lower().endswith(_FILE_SUFFIXES):
        # Otherwise a mistyped file name would be sent to a registry as an image's name.
        raise BadInput(f"{name} does not exist")
    return name == "-" or (exists and not is_subject_path(Path(name)))


def inventory_of(subject: ImageOrFolder) -> Inventory:
    """Returns what is installed. Of an unmodified gpubake image, only the lock in its last layer is read."""
    if lock := subject.untouched_lock():
        inventory = replace(from_lock(lock, subject.name), kind="image", layers=dict(subject.layers))
    else:
        inventory = subject.inventory
    base = "@".join(filter(None, map(subject.labels.get, (LABEL_BASE_NAME, LABEL_BASE_DIGEST))))
    env, hidden = shareable_variables(dict(subject.env))
    return replace(inventory, base=base or None, env=env, hidden=hidden)


@contextlib.contextmanager
def open_subject(
    text: str,
    *,
    arch: Arch | None = None,
    prefer: Arch | None = None,
    binaries: bool = True,
    engine: "Engine | None" = None,
) -> Iterator[ImageOrFolder]:
    """Opens `text` as a path, else as an image in the engine, else as an image in a registry.

    `arch` chooses among the images of an index. With none given, it is `prefer` or this machine's, if there
    is such an image. Without `binaries`, no ELF file is parsed.
    """
    path, prefer = Path(text), prefer or host_arch()
    with contextlib.ExitStack() as opened:
        source: ImageReader | Path
        if not text.strip() or not os.path.exists(text):  # noqa: PTH110 - Path raises on a name too long.
            if text.startswith(("/", ".", "~")) or text.endswith(_PATH_ENDINGS):
                raise BadInput(f"{text} does not exist")
            source = _named_image(text, arch, prefer, engine)
        elif path.is_dir():
            source = find_image(FolderLayout(path), arch, prefer) if is_layout(path) else path
        elif is_subject_path(path):
            source = opened.enter_context(open_archive(path, arch, prefer, binaries=binaries))
        else:
            raise BadInput(
                f"{text} is neither a folder nor a tar archive or a squashfs file",
                ways_out=["run `gpubake diagnose` if it is a package list"],
            )
        yield ImageOrFolder(text, source, binaries=binaries)


def _named_image(text: str, arch: Arch | None, prefer: Arch, engine: "Engine | None") -> ImageReader:
    is_id, only_remote = re.fullmatch(r"(sha256:)?[0-9a-f]{64}", text), text.startswith(ENROOT_SCHEME)
    reference, local = None if is_id else Reference.parse(text), None
    if not only_remote:
        from builder.host.connect import connect  # These are slow to import.
        from builder.images.local import LocalImage

        with contextlib.suppress(EngineError):
            engine = engine or connect(set_up=False)
        if engine and (inspected := engine.image(name := str(reference or text))):
            local = LocalImage(engine, name, inspected)
    if local and local.arch and arch in (None, local.arch):
        return local
    mismatch = f"{text} is an image for {local.arch}, not for {arch}" if local else None
    if local and not local.arch:
        mismatch = f"{text} {LACKS_LAYERS}"
    if reference is None or (reference.host == "localhost" and not only_remote):
        raise BadInput(mismatch or f"there is no image {text} in the engine")
    try:
        remote = RegistryImage(reference, arch, prefer, engine.mirrors if engine and not only_remote else ())
    except (BadInput, NetworkError) as error:
        looked = mismatch or f"no folder, file or local image is named {text}"
        details = [*error.details, *([] if only_remote else [looked])]
        raise type(error)(error.message, details=details, ways_out=error.ways_out) from None
    if local and not local.arch:
        log.warning("%s; reading %s from its registry", mismatch, remote.digest)
    return remote
