"""Where things are in the image: each package's layer, each folder, and the variables and labels."""

import posixpath
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from builder.dockerfile.shell import Text, Var
from builder.spec import embedded
from builder.spec.fields import name_of
from builder.spec.image import Image, Layer
from builder.spec.lock import Lock, LockedPackage
from builder.spec.model import Spec

KEYED_NOTE = "Caches that cannot tell when a source has changed get a folder for each set of wheels."
CUDA_LINK = "/usr/local/cuda"
LOADER_CONFIG = "/etc/ld.so.conf.d/gpubake.conf"
LOGIN_SCRIPT = "/etc/profile.d/gpubake.sh"
# Where GKE, and container runtimes before it, mount the host's driver.
_DRIVER_FOLDERS = ("/usr/local/nvidia/lib", "/usr/local/nvidia/lib64")
_DRIVER_PROGRAMS = "/usr/local/nvidia/bin"
_REST = Layer(name="packages")


@dataclass(frozen=True)
class Layout:
    spec: Spec
    lock: Lock

    @cached_property
    def image(self) -> Image:
        image = self.spec.image_for(self.lock.target)
        added = {k: v for p in self.lock.packages if p.tree for k, v in p.tree.image_env.items()}
        versions = {package.name: package.version for package in self.lock.packages}
        rules = () if self.spec.stack.as_found else self.spec.rules_for(self.lock.target)
        defaults = {k: v for rule in rules for k, v in rule.env_beside(versions).items()}
        caches = {name: cache for name, cache in image.caches.items() if cache.is_used(self.lock)}
        return image.model_copy(update={"env": defaults | image.env | added, "caches": caches})

    @property
    def bakes(self) -> bool:
        return self.spec.bakes(self.lock.target)

    @property
    def baked(self) -> str:
        """The folder for baked kernels. It lies outside the cache mount, which a volume would hide."""
        return f"{self.venv}/baked"

    @property
    def venv(self) -> str:
        return self.spec.image.venv

    @property
    def site_packages(self) -> str:
        return f"{self.venv}/lib/python{self.lock.target.python}/site-packages"

    @cached_property
    def toolkit(self) -> str | None:
        """The toolkit's folder, if the lock's wheels supply it."""
        cuda = self.spec.cuda.get(self.lock.target.cuda)
        if self.lock.target.base_toolkit or not cuda or not cuda.toolkit_root:
            return None
        present = any(self.lock.package(name_of(requirement)) for requirement in cuda.toolkit)
        return f"{self.site_packages}/{cuda.toolkit_root}" if present else None

    @property
    def _library_paths(self) -> list[str]:
        """Those of [image] and, in an image with no toolkit, the folder of the CUDA runtime's wheel."""
        spec, target = self.spec, self.lock.target
        runtime, names = spec.support.runtime_folders.get(target.cuda_major), ("", f"-cu{target.cuda_major}")
        is_needed = not (self.toolkit or target.base_toolkit or spec.stack.as_found)
        is_there = any(self.lock.package(spec.support.runtime + suffix) for suffix in names)
        first = [runtime] if runtime and is_needed and is_there else []
        return list(dict.fromkeys([*first, *spec.image.library_paths]))

    @property
    def library_folders(self) -> list[str]:
        """The wheels' folders whose libraries must load by name, whatever LD_LIBRARY_PATH holds."""
        own = (posixpath.normpath(f"{self.site_packages}/{each}") for each in self._library_paths)
        return [*([f"{self.toolkit}/lib"] if self.toolkit else []), *own]

    def loader_config(self) -> str:
        """Returns the text of LOADER_CONFIG, for the ldconfig that a container runtime or a recipe runs."""
        return "".join(f"{folder}\n" for folder in (*_DRIVER_FOLDERS, *self.library_folders))

    def links(self) -> dict[str, str]:
        """Returns each symbolic link, with what it points to."""
        links = {CUDA_LINK: self.toolkit, f"{self.toolkit}/lib64": "lib"} if self.toolkit else {}
        for pair in self.image.links.items():
            link, to = (each.replace("{site-packages}", self.site_packages) for each in pair)
            links[link] = to
        return links

    @property
    def cuda_home(self) -> str | None:
        return CUDA_LINK if self.lock.target.base_toolkit else self.toolkit

    @property
    def _programs(self) -> str:
        """The folders that come first on PATH."""
        toolkit = [f"{CUDA_LINK}/bin"] if self.cuda_home else []
        return ":".join([f"{self.venv}/bin", *toolkit, _DRIVER_PROGRAMS])

    def login_script(self) -> str:
        """Returns the text of LOGIN_SCRIPT. enroot starts a login shell, where Debian resets PATH."""
        folders = shlex.quote(self._programs)
        return f'case ":$PATH:" in *:{folders}:*) ;; *) export PATH={folders}:"$PATH" ;; esac\n'

    def paths(self) -> dict[str, Text]:
        home = self.cuda_home
        libraries = [*_DRIVER_FOLDERS, *([f"{home}/lib64"] if home else [])]
        libraries += [f"{self.site_packages}/{folder}" for folder in self._library_paths]
        paths: dict[str, Text] = {
            "VIRTUAL_ENV": self.venv,
            "PATH": (f"{self._programs}:", Var("PATH")),
            "LD_LIBRARY_PATH": ":".join(libraries),
        }
        return paths | ({"CUDA_HOME": home} if home else {})

    def runtime(self) -> dict[str, str]:
        target = self.lock.target
        variables = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
        if not target.base_toolkit:  # Such a base has more exact values of its own.
            variables |= {"NVIDIA_REQUIRE_CUDA": f"cuda>={target.cuda_major}.0", "CUDA_VERSION": target.cuda}
        return variables

    def cache_folders(self) -> Iterator[tuple[str, str, str]]:
        """Yields each cache's variable, its folder below the mount, and any checksum that ends its name."""
        mount = self.image.cache_mount
        for cache in self.image.caches.values():
            key = cache.key(self.lock) or ""
            for name, folder in cache.variables.items():
                joint = "/" if posixpath.normpath(posixpath.join(mount, folder)) == mount else "-"
                yield name, posixpath.normpath(folder) + (joint if key else ""), key

    def caches(self, *, keyed: bool) -> dict[str, str]:
        """Returns the variables of the caches that are named after their sources' wheels, or of the rest."""
        return {
            name: posixpath.normpath(posixpath.join(self.image.cache_mount, folder + key))
            for name, folder, key in self.cache_folders()
            if bool(key) == keyed
        }

    def start_up_line(self, module: str) -> str | None:
        """Returns the .pth line that calls the cache hook, or None if this image needs no hook.

        It is the same with and without baked kernels, so that the two images share every layer below those.
        """
        image = self.image
        variables = [(name, each.disposable) for each in image.caches.values() for name in each.variables]
        disposable = " ".join(name for name, is_disposable in variables if is_disposable)
        precious = " ".join(name for name, is_disposable in variables if not is_disposable)
        settings = f"{disposable=}, {precious=}, share={image.share_caches}, baked={self.baked!r}"
        line = f"import {module}; {module}.prepare({image.cache_mount!r}, {settings})\n"
        return line if image.caches else None

    def labels(self) -> dict[str, str]:
        target = self.lock.target
        steps = len(self.image.steps_for(target))
        return {
            embedded.LABEL_STACK: target.stack,
            "org.opencontainers.image.version": target.family,
            "org.opencontainers.image.description": f"{target.stack} {target.release} on CUDA {target.cuda}",
            embedded.LABEL_FAMILY: target.family,
            embedded.LABEL_CUDA: target.cuda,
            **({embedded.LABEL_FEATURES: ",".join(target.features)} if target.features else {}),
            **({embedded.LABEL_STEPS: str(steps)} if steps else {}),
            embedded.LABEL_VENV: self.venv,
            embedded.LABEL_CACHE_MOUNT: self.spec.image.cache_mount,
            embedded.LABEL_LOCK: embedded.LOCK_PATH,
            embedded.LABEL_IMAGE: embedded.IMAGE_PATH,
            **embedded.source_labels(self.lock),
            **self.spec.image.labels,
        }


@dataclass(frozen=True, kw_only=True)
class PlannedLayer:
    name: str
    position: tuple[int, str]
    """Sorts layers from the bottom of the image to its top, across architectures too."""
    packages: tuple[LockedPackage, ...]
    download_cache: bool


def plan_layers(image: Image, lock: Lock) -> list[PlannedLayer]:
    """Returns the non-empty layers, bottom first. Names alone decide, so an upgrade moves nothing."""
    declared = list(image.layers)
    if all(layer.packages for layer in declared):
        declared.insert(0, _REST)
    home = {package.name: _home(declared, package.name) for package in lock.packages}
    # An installer writes one layer's files in no fixed order, so a loser never shares its winner's layer.
    apart = {
        loser
        for clash in lock.clashes
        for loser in clash.losers
        if loser in home and home[loser] == home.get(clash.winner)
    }
    members: dict[tuple[int, str], list[LockedPackage]] = {}
    for package in sorted(lock.packages, key=lambda each: each.name):
        alone = package.source is not None or package.name in apart
        members.setdefault((home[package.name], package.name if alone else ""), []).append(package)
    return [
        PlannedLayer(
            # No declared name has an underscore, so these cannot collide with one.
            name=declared[number].name + (f"_{alone}" if alone else ""),
            position=(number, alone),
            packages=tuple(packages),
            download_cache=declared[number].download_cache,
        )
        for (number, alone), packages in sorted(members.items())
    ]


def _home(layers: list[Layer], name: str) -> int:
    matches = [
        (-len(pattern), number)
        for number, layer in enumerate(layers)
        for pattern in layer.packages or ("",)
        if not pattern or fnmatchcase(name, pattern.lower().replace("_", "-").replace(".", "-"))
    ]
    return min(matches)[1]
