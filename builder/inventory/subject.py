"""The subject of `check` and `diff`: an image, wherever it is stored, or a folder."""

import logging
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

from builder.binary.cuda import cuda_major
from builder.binary.elf import Elf
from builder.binary.fatbin import in_order
from builder.images.folder import is_root_file_system, read_folder
from builder.images.image import ImageReader
from builder.images.layer import merge_layers
from builder.images.tree import Tree
from builder.inventory.debian import debian_owners, debian_packages
from builder.inventory.harmless import shareable_variables
from builder.inventory.model import Installed, Inventory
from builder.inventory.python import Distribution, Environment, find_environment
from builder.spec.embedded import IMAGE_PATH, LABEL_BASE_NAME, LOCK_PATH, ImageFile, parse_image_file
from builder.spec.fields import ARCHES, MACHINES, Arch
from builder.spec.lock import Lock, parse_lock

log = logging.getLogger(__name__)

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class ImageOrFolder:
    """The files, variables and labels of an image or a folder. Files are read once, when first needed."""

    def __init__(self, name: str, source: ImageReader | Path, *, binaries: bool = True) -> None:
        self.name = name
        self._source = source
        self._binaries = binaries
        self.image = image = source if isinstance(source, ImageReader) else None
        self.digest = image.digest if image else None
        self.kind: Literal["image", "directory"] = "image" if self.digest else "directory"
        """A `directory` has files alone: nothing says which variables it is run with."""
        self.env: Mapping[str, str] = image.env if image else {}
        self.labels: Mapping[str, str] = image.labels if image else {}
        self.tags = image.tags if image else ()
        self.whole_system = not isinstance(source, Path) or is_root_file_system(source)
        """False for a venv or site-packages folder, whose surrounding system is unknown."""

    @property
    def layers(self) -> tuple[tuple[str, int], ...]:
        """Each layer's digest and stored size. A local image's are known only after its files were read."""
        return self.image.layers if self.image else ()

    def untouched_lock(self) -> Lock | None:
        """The embedded lock, if no layer was added after it. Reads no big layer."""
        text = self.image.top_lock() if self.image else None
        return parse_lock(text, f"{self.name}:{LOCK_PATH}") if text else None

    @cached_property
    def tree(self) -> Tree:
        if isinstance(self._source, Path):
            return read_folder(self._source, whole_system=self.whole_system, binaries=self._binaries)
        log.info("Reading the files of %s", self.name if self.tags else self.digest or self.name)
        return merge_layers(self._source.read_layers(binaries=self._binaries))

    @cached_property
    def environment(self) -> Environment:
        return find_environment(self.tree, self.env)

    @cached_property
    def distributions(self) -> dict[str, Distribution]:
        """The installed distributions by name. For a duplicate name, the first on sys.path wins."""
        return {each.name: each for each in reversed(self.environment.distributions)}

    @cached_property
    def debian(self) -> dict[str, str]:
        return debian_packages(self.tree)

    @cached_property
    def claims(self) -> dict[str, list[tuple[Distribution, str]]]:
        """For each path, the distributions whose RECORD lists it, and how they spell it."""
        found: dict[str, list[tuple[Distribution, str]]] = {}
        for distribution in self.environment.distributions:
            for path, spelling in distribution.paths():
                found.setdefault(path, []).append((distribution, spelling))
        return found

    def distribution_of(self, path: str) -> Distribution | None:
        """Returns the distribution that lists the path. If several do, the owner of the bytes on disk."""
        claims = self.claims.get(path) or self.claims.get(self.tree.real(path) or "", [])
        holders = self.holders(path) if len(claims) > 1 else []
        return next(iter(holders or [distribution for distribution, _ in claims]), None)

    def holders(self, path: str) -> list[Distribution]:
        """Returns the distributions whose RECORD matches the bytes at `path`."""
        node = self.tree.node(path)
        claims = [(each, *each.record[spelling]) for each, spelling in self.claims.get(path, ())]
        fitting = [(each, digest) for each, digest, size in claims if node and size in (None, node.size)]
        on_disk = self._sha256(path) if fitting else None
        return [each for each, digest in fitting if on_disk in (None, digest)]

    @cached_property
    def _sha256(self) -> Callable[[str], str | None]:
        return cache(self.tree.sha256)

    def content(self, path: str) -> tuple[object, ...] | None:
        """Returns a value that is equal for equal files, or None if there is no such file."""
        found = self.tree.find(path, follow=False)
        if found is None or (node := found[1]).kind == "folder":
            return None
        if node.kind == "link":
            return (node.target,)
        # A very large file is not hashed when an image is read, so RECORD's word is taken for it.
        recorded = (each.record[spelling][0] for each, spelling in self.claims.get(path, ()))
        return node.size, node.mode & 0o100, self._sha256(path) or next(recorded, None)

    def owner(self, path: str) -> str | None:
        """The distribution or Debian package that a file belongs to."""
        distribution = self.distribution_of(path)
        return distribution.name if distribution else self._debian_owners.get(self.tree.real(path) or path)

    @cached_property
    def _debian_owners(self) -> dict[str, str]:
        return debian_owners(self.tree)

    @cached_property
    def native(self) -> dict[str, dict[str, Elf]]:
        """Each distribution's ELF files, by path."""
        found: dict[str, dict[str, Elf]] = {}
        for path, elf in self.tree.binaries.items():
            if distribution := self.distribution_of(path):
                found.setdefault(distribution.name, {})[path] = elf
        return found

    @cached_property
    def arch(self) -> Arch | None:
        if self.image and self.image.arch:
            return self.image.arch if self.image.arch in ARCHES else None
        libc = [arch for arch, cpu in MACHINES.items() if self.tree.glob(f"/lib*/ld-linux-{cpu[:3]}*")]
        if len(libc) == 1:
            return libc[0]
        tags = [each.tags[0] for each in self.distributions.values() if each.tags]
        votes = Counter(arch for arch, machine in MACHINES.items() for tag in tags if tag.endswith(machine))
        machines = [elf.machine for elf in self.tree.binaries.values()]
        votes = votes or Counter(arch for arch in ARCHES for machine in machines if machine == arch)
        return votes.most_common(1)[0][0] if votes else None

    def which(self, program: str, *also: str) -> str | None:
        """Returns the path of a program on PATH, or in one of the further folders."""
        path = self.env.get("PATH", DEFAULT_PATH).split(":")
        venv = [f"{self.environment.prefix}/bin"] if self.kind == "directory" else []
        for file in (f"{folder}/{program}" for folder in (*venv, *path, *also)):
            if (node := self.tree.node(file)) and node.kind == "file" and node.mode & 0o111:
                return file
        return None

    @cached_property
    def cuda_home(self) -> str | None:
        """The CUDA toolkit's folder, found as torch's extension builder finds it."""
        if declared := self.env.get("CUDA_HOME") or self.env.get("CUDA_PATH"):
            return declared.rstrip("/")
        if nvcc := self.which("nvcc"):
            return posixpath.dirname(posixpath.dirname(nvcc))
        return "/usr/local/cuda" if self.tree.exists("/usr/local/cuda") else None

    def driver_symbols(self) -> dict[str, frozenset[str]]:
        """Returns the symbols that the files import from each of the driver's libraries."""
        imported = {symbol for elf in self.tree.binaries.values() for symbol in elf.imports.get("", ())}
        prefixes = {"libcuda.so.1": re.compile("cu[A-Z]"), "libnvidia-ml.so.1": re.compile("nvml[A-Z]")}
        return {library: frozenset(filter(prefix.match, imported)) for library, prefix in prefixes.items()}

    @cached_property
    def inventory(self) -> Inventory:
        text = self.tree.text(LOCK_PATH)
        kernels = {
            name: tuple(in_order(code for elf in files.values() for code in elf.gpu_code))
            for name, files in self.native.items()
        }
        glibc = re.match(r"[0-9]+\.[0-9]+", self.debian.get("libc6", ""))
        env, hidden = shareable_variables(dict(self.env))
        return Inventory(
            source=self.name,
            kind=self.kind,
            packages={name: self._installed(each) for name, each in sorted(self.distributions.items())},
            complete=self.environment.complete,
            arch=self.arch,
            cuda=self.torch_cuda,
            toolkit=self._toolkit(),
            python=self.environment.python or self._python_by_tags(),
            glibc=glibc[0] if glibc else None,
            base=self.labels.get(LABEL_BASE_NAME),
            env=env,
            hidden=hidden,
            labels=self.labels,
            layers=dict(self.layers),
            kernels={name: codes for name, codes in kernels.items() if codes},
            lock=parse_lock(text, f"{self.name}:{LOCK_PATH}") if text else None,
        )

    @cached_property
    def description(self) -> ImageFile | None:
        """The image.json of an image that gpubake rendered."""
        text = self.tree.text(IMAGE_PATH)
        return parse_image_file(text, f"{self.name}:{IMAGE_PATH}") if text else None

    @cached_property
    def torch_cuda(self) -> str | None:
        texts = (self.tree.text(f"{site}/torch/version.py") for site in self.environment.sites)
        found = re.search(r"""(?m)^cuda\b[^=\n]*= *['"]([0-9]+\.[0-9]+)""", next(filter(None, texts), ""))
        return found[1] if found else None

    def _installed(self, distribution: Distribution) -> Installed:
        url, editable = distribution.origin
        patches = self.description.patches if self.description else ()
        return Installed(
            name=distribution.name,
            version=distribution.version,
            requires=distribution.requires,
            cuda=cuda_of(self.native.get(distribution.name, {})),
            url=url,
            editable=editable,
            patches=tuple(f"{p.file} ({p.sha256[:8]})" for p in patches if p.package == distribution.name),
            location=distribution.location,
        )

    def _toolkit(self) -> str | None:
        nvcc = self.tree.real(f"{self.cuda_home}/bin/nvcc") if self.cuda_home else None
        if nvcc is None:
            return None
        distribution = self.distribution_of(nvcc)
        version = distribution.version if distribution else self.debian.get(self.owner(nvcc) or "")
        found = re.match(r"([0-9]+\.[0-9]+)", version or "") or re.search(r"/cuda-([0-9]+\.[0-9]+)/", nvcc)
        return found[1] if found else None

    def _python_by_tags(self) -> str | None:
        tags = (tag for each in self.distributions.values() for tag in each.tags)
        votes = Counter(f"3.{found[1]}" for tag in tags if (found := re.match(r"cp3([0-9]+)-cp3", tag)))
        return votes.most_common(1)[0][0] if votes else None


def cuda_of(files: Mapping[str, Elf]) -> int | None:
    """Returns the CUDA major that a package's files link or bundle, if there is exactly one."""
    own = {posixpath.basename(path) for path in files}
    needed = {name for elf in files.values() for name in elf.needed} - own
    majors = set(map(cuda_major, needed | {name for name in own if name.startswith("libcudart")})) - {None}
    return majors.pop() if len(majors) == 1 else None
