"""What an image says about itself: the files under /etc/gpubake, and the labels that point to them."""

import json
from typing import Literal

from pydantic import ValidationError

from builder.errors import BadInput, refuse_newer_format
from builder.spec.fields import Name, Sha256, Table
from builder.spec.lock import Lock
from builder.spec.target import Target

FORMAT = 1

FOLDER = "/etc/gpubake"
LOCK_PATH = f"{FOLDER}/lock.toml"
IMAGE_PATH = f"{FOLDER}/image.json"

WRITTEN_LAYER = "gpubake layer"
"""With the layer's name: its step in the history of an image whose layers gpubake wrote itself."""

LABEL_LOCK = "gpubake.lock"
"""The path of the embedded lock. Every image that gpubake rendered has it."""
LABEL_IMAGE = "gpubake.image"
"""The path of the image's description."""
LABEL_STACK = "org.opencontainers.image.title"
LABEL_FAMILY = "gpubake.family"
LABEL_CUDA = "gpubake.cuda"
LABEL_VENV = "gpubake.venv"
LABEL_CACHE_MOUNT = "gpubake.cache-mount"
LABEL_FEATURES = "gpubake.features"
"""Comma-separated. Absent if there is none."""
LABEL_STEPS = "gpubake.steps"
"""How many of a project's own steps lie above the lock's layer. Absent if there is none."""
LABEL_SOURCE = "gpubake.source."
"""With a package's name: the commit that it was built from, or else sha256:HASH of its tree."""
LABEL_EDITABLE = "gpubake.editable."
"""With a package's name: where to mount its checkout."""
LABEL_REVISION = "org.opencontainers.image.revision"
LABEL_REPOSITORY = "org.opencontainers.image.source"

# A plain `docker buildx build` of the Dockerfile sets none of the following.
LABEL_LOCK_CHECKSUM = "gpubake.lock.checksum"
LABEL_SYSTEM = "gpubake.system.digest"
LABEL_BASE_NAME = "org.opencontainers.image.base.name"
LABEL_BASE_DIGEST = "org.opencontainers.image.base.digest"


def checkout_mount(package: str) -> str:
    """Returns the folder at which an editable image looks for the package's checkout."""
    return f"/src/{package}"


def source_labels(lock: Lock) -> dict[str, str]:
    """Returns the labels of the lock's trees. The standard ones need the stack's own, at a commit."""
    labels = {}
    for package in lock.packages:
        if tree := package.tree:
            labels[LABEL_SOURCE + package.name] = tree.revision(package.sha256)
            labels |= {LABEL_EDITABLE + package.name: checkout_mount(package.name)} if tree.editable else {}
            if package.name == lock.target.stack and tree.commit:
                labels |= {LABEL_REVISION: tree.commit} | ({LABEL_REPOSITORY: tree.url} if tree.url else {})
    return labels


class PatchedFile(Table):
    """A file that differs from its wheel's copy, or was added. The package's RECORD has the same hash."""

    package: Name
    path: str
    """Absolute."""
    sha256: Sha256
    original_sha256: Sha256
    """Of the file in the package's wheel or, for a private runtime, in the donor's."""


class AppliedPatch(Table):
    """One of a project's `patch` steps."""

    package: Name
    file: str
    """As the project names it."""
    sha256: Sha256
    """Of the diff, less what the step excludes."""


class ImageFile(Table):
    """/etc/gpubake/image.json. The base and the system image are unknown after a plain build."""

    format: Literal[1] = 1
    target: Target
    lock: str
    """The embedded lock's checksum."""
    base: str | None = None
    """NAME@sha256:..."""
    system: str | None = None
    """The system image's digest. It has no repository, so that the image is the same wherever it goes."""
    patched: tuple[PatchedFile, ...] = ()
    patches: tuple[AppliedPatch, ...] = ()
    """Absent unless a step applied one."""

    @property
    def text(self) -> str:
        absent = None if self.patches else {"patches"}
        return self.model_dump_json(by_alias=True, indent=2, exclude=absent) + "\n"


def parse_image_file(text: str, file: str = IMAGE_PATH) -> ImageFile:
    try:
        data = json.loads(text)
        refuse_newer_format(file, isinstance(data, dict) and data.get("format"), FORMAT)
        return ImageFile.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{file}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file} is not JSON: {error}") from None
