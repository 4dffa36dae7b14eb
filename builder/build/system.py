"""The system image: a base plus Debian packages. apt is not reproducible, so it runs once and is pinned.

For another CPU than the one that writes its layers, it is an index. Its second image lends its Python.
"""

import logging
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from builder.build.buildkit import BuildKit, Job
from builder.build.caches import require_usable
from builder.build.options import BuildOptions
from builder.cache import Cache, key_of, scratch
from builder.dockerfile.system import BASE, system_dockerfile
from builder.engine.buildx import BuildRequest
from builder.engine.engine import LABEL, Engine
from builder.engine.network import build_network, sees_loopback
from builder.errors import BadInput
from builder.host import emulation
from builder.host.apt_settings import apt_access
from builder.host.base import PinnedBase, pin_base
from builder.host.bases_lock import BasesLock
from builder.host.connect import Connection
from builder.images import transfer
from builder.images.layout import is_layout
from builder.images.stored import StoredImage, cached_manifest, images_in, index_of, is_whole
from builder.inventory.debian import debian_packages, provided_packages
from builder.registry.client import Busy, Denied, Registry, Unreachable
from builder.registry.manifest import Descriptor, Manifest
from builder.registry.reference import Reference
from builder.registry.series import advance, newest
from builder.spec import embedded
from builder.spec.fields import Arch, Table
from builder.spec.image import Image
from builder.spec.target import Base

log = logging.getLogger(__name__)

LAYOUT = "oci:"
UNKNOWN_BASE = "system@"
"""With its own digest: the base of a system image whose labels name none."""
_HANDED_BASE = "gpubake-base"
_DISK_NEEDED = 2 * 10**9
_TAG_DIGITS = 12


class SystemImage(Table):
    top: Descriptor
    """Its manifest or its index, in the blob cache."""
    base: str
    """What it was built on, as NAME:TAG@sha256:..."""
    key: str
    """A checksum of its base and its recipe or, for one that the user named, of the image itself."""
    distribution: str = ""
    version: str = ""
    """ID and VERSION_ID of its /etc/os-release."""
    packages: dict[str, str] = {}
    """Each Debian package's version."""
    provides: tuple[str, ...] = ()
    python: str | None = None
    cuda: str | None = None

    @property
    def digest(self) -> str:
        return self.top.digest

    @property
    def manifest(self) -> Manifest:
        return cached_manifest(self.top)

    @property
    def glibc(self) -> str | None:
        return found[0] if (found := re.match(r"\d+\.\d+", self.packages.get("libc6", ""))) else None

    def image(self, *arches: str) -> StoredImage:
        """Returns its image for the first of these architectures that it has."""
        return _image_for(self.manifest, arches)


_SYSTEMS = Cache("systems", SystemImage, version=2)


def system_key(image: Image, base: Base, base_digest: str, arch: Arch) -> str:
    """Returns a checksum that is the same on every machine for the same base and Debian packages."""
    return key_of(str(system_dockerfile(image, base)), base_digest, arch)


def system_tag(arch: str, key: str) -> str:
    return f"system-{arch}-{key[:_TAG_DIGITS]}"


def retain_system(repository: Reference, arch: str, key: str, digest: str) -> None:
    """Sets the tags by which later builds find a pushed system image. They also keep it from deletion."""
    registry, current = Registry(), repository.tagged(system_tag(arch, key))
    own = repository.tagged(f"{current.tag}-{digest.removeprefix('sha256:')[:_TAG_DIGITS]}")
    # Building on an old one again must not undo a later --refresh-system.
    if not (registry.find(current) and registry.find(own)):
        for tag in (current, own):
            advance(registry, tag, registry.manifest(repository.at(digest)))


def open_system(text: str, arch: Arch) -> SystemImage:
    """Returns the system image of a reference or of oci:FOLDER, and brings it into the cache."""
    if text.startswith(LAYOUT):
        if not is_layout(folder := Path(text.removeprefix(LAYOUT)).expanduser()):
            raise BadInput(f"{folder} is not an OCI layout")
        manifest = transfer.from_layout(folder)
    else:
        manifest = transfer.from_registry(Reference.parse(text))
    return _describe(manifest, arch)


def with_tools(system: SystemImage, tools: SystemImage) -> SystemImage:
    """Returns an index of a system image and of the one for the CPU that installs its wheels."""
    index = index_of(image for each in (system, tools) for image in images_in(each.manifest))
    return system.model_copy(update={"top": index.descriptor})


@dataclass(frozen=True)
class SystemImages:
    """Finds or builds the system images of one architecture."""

    connection: Connection
    arch: Arch
    options: BuildOptions
    bases: BasesLock
    logs: Path

    def pin(self, base: Base) -> PinnedBase:
        """Pins the base. An engine is set up only for a base that no registry has."""
        if not self.connection.running:
            with suppress(Unreachable, Busy):
                return pin_base(None, self.bases, base, self.arch, bootstrap=False)
        work = f"finding {base.reference}, whose registry does not answer,"
        engine = self.connection.needed_for(work, "name a system image with --system")
        return pin_base(engine, self.bases, base, self.arch, bootstrap=self.options.bootstrap)

    def published(self, image: Image, base: Base) -> SystemImage | None:
        """Returns the repository's system image for this base and these packages, if it has one."""
        if not self.options.repository or self.options.fresh_system:
            return None
        key = system_key(image, base, self.pin(base).digest, self.arch)
        tag = Reference.parse(self.options.repository).tagged(system_tag(self.arch, key))
        with suppress(Denied):  # Registries also deny a repository that the push is about to create.
            tag, manifest = newest(Registry(), tag)
            if manifest:
                log.info("Reusing the system image %s", tag)
                system = _describe(transfer.from_registry(tag, manifest), self.arch)
                return system.model_copy(update={"key": key})
        return None

    def ensure(self, image: Image, base: Base) -> SystemImage:
        """Returns the system image for these packages, and builds it unless the cache has it."""
        pinned = self.pin(base)
        key = system_key(image, base, pinned.digest, self.arch)
        place = key_of("built", key, pinned.name)
        with _SYSTEMS.lock(place, f"the {self.arch} system image"):
            kept = _SYSTEMS.get(place)
            if kept and not self.options.fresh_system and is_whole(kept.top):
                return kept
            engine = self.connection.needed_for(f"the {self.arch} system image", "name one with --system")
            require_usable(engine, self.options)
            log.info("Building the %s system image on %s; this is done once", self.arch, pinned.name)
            built = self._install(engine, str(system_dockerfile(image, base)), pinned)
            system = _describe(built.manifest, self.arch).model_copy(update={"key": key})
            _SYSTEMS.put(place, system)
            return system

    def _install(self, engine: Engine, dockerfile: str, base: PinnedBase) -> StoredImage:
        """Runs apt."""
        builder = self.options.builder
        engine.require_disk(_DISK_NEEDED)
        emulation.require_for_build(engine, builder, self.arch)
        handed = self._unseen(engine, base)
        labels = {embedded.LABEL_BASE_NAME: base.name, embedded.LABEL_BASE_DIGEST: base.digest, LABEL: "1"}
        access = apt_access(base.suite, self.arch, reaches_loopback=lambda: sees_loopback(engine, builder))
        with access as apt, scratch() as folder:
            (folder / "Dockerfile").write_text(dockerfile, encoding="utf-8")
            request = BuildRequest(
                context=folder,
                platform=f"linux/{self.arch}",
                args={BASE: _HANDED_BASE if handed else base.reference},
                secrets=apt.secrets,
                network=build_network(engine, builder, loopback=apt.on_loopback),
                labels=labels,
                no_cache=self.options.fresh_system,
            )
            job = Job(
                request=request,
                images={_HANDED_BASE: handed} if handed else {},
                doing=f"build the {self.arch} system image",
                log_file=self.logs / f"system-{self.arch}.log",
                cache_suffix=f"system-{self.arch}",
            )
            return BuildKit(engine, replace(self.options, compression="gzip")).image(job, "gzip")

    def _unseen(self, engine: Engine, base: PinnedBase) -> StoredImage | None:
        """Returns the base as a stored image, if the builder cannot see it where it is."""
        builder, reference = self.options.builder, Reference.parse(base.reference)
        if base.origin != "registry" and not engine.builder(builder).in_engine:
            return transfer.from_engine(engine, base.digest, self.arch)
        if base.origin == "registry" and reference.is_loopback and not sees_loopback(engine, builder):
            manifest = Registry().image(reference, self.arch).manifest
            return StoredImage.of(transfer.from_registry(reference, manifest))
        return None


def _image_for(manifest: Manifest, arches: tuple[str, ...]) -> StoredImage:
    images = {each.arch: each for each in reversed(list(images_in(manifest)))}
    if found := next((images[arch] for arch in arches if arch in images), None):
        return found
    has = " and ".join(sorted(images)) or "none"
    raise BadInput(f"the system image has no image for {arches[0]}; it has {has}")


def _describe(manifest: Manifest, arch: Arch) -> SystemImage:
    """Returns what the image's own labels and files say about it."""
    if kept := _SYSTEMS.get(key := key_of("described", manifest.digest, arch)):
        return kept
    image = _image_for(manifest, (arch,))
    tree, labels = image.tree, image.labels
    release = dict(re.findall(r'^(\w+)="?([^"\n]*)', tree.text("/usr/lib/os-release") or "", re.M))
    folders = image.env.get("PATH", "/usr/bin").split(":")
    pythons = (tree.real(posixpath.join(folder, "python3")) for folder in folders)
    python = re.search(r"/python(3\.\d+)$", next(filter(None, pythons), ""))
    cuda = re.search(r"/cuda-(\d+\.\d+)/", tree.real("/usr/local/cuda/bin/nvcc") or "")
    name, digest = (labels.get(each) for each in (embedded.LABEL_BASE_NAME, embedded.LABEL_BASE_DIGEST))
    system = SystemImage(
        top=manifest.descriptor,
        key=key_of(manifest.digest),
        base=f"{name}@{digest}" if name and digest else UNKNOWN_BASE + manifest.digest,
        distribution=release.get("ID", ""),
        version=release.get("VERSION_ID", ""),
        packages=dict(sorted(debian_packages(tree).items())),
        provides=tuple(sorted(provided_packages(tree))),
        python=python[1] if python else None,
        cuda=cuda[1] if cuda else None,
    )
    _SYSTEMS.put(key, system)
    return system
