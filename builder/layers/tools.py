"""The system image's Python and patchelf, run on this machine by that image's own loader.

So a layer's bytes do not depend on this machine's Python, and need no engine and no root.
"""

import os
import posixpath
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from builder.binary.elf import Elf
from builder.binary.ldcache import read_ld_cache
from builder.binary.loader import Loader
from builder.cache import Cache, key_of
from builder.errors import BadInput, CannotRun
from builder.files import code_checksum, draft_of
from builder.images import blob_cache
from builder.images.stored import StoredImage
from builder.images.stream import ForwardStream, members, reading, unpacked
from builder.images.tree import Tree
from builder.layers.finish import Site
from builder.layers.recipe import PATCHER
from builder.spec.fields import MACHINES, Table
from builder.spec.target import parse_arch

_LIBRARIES = "/.libraries"
_NOT_NEEDED = re.compile(r"/(__pycache__|test|idlelib|ensurepip|site-packages|config-[^/]*)/")
_BY_DOCKERFILE = "build with --via dockerfile"


class Tools(Table):
    root: Path
    """The folder that the programs are unpacked in, each under its path in the image."""
    loader: str
    programs: dict[str, str]
    identity: str
    """A checksum of every file that they consist of."""

    def command(self, program: str) -> list[str]:
        if program not in self.programs:
            way_out = f'add "{program}" to `packages` under [image] in constraints/'
            raise BadInput(f"this image needs {program}, which the system image lacks", ways_out=[way_out])
        # The loader cuts its search path at any : or ;, so it is given relative to the loader's program.
        up = posixpath.relpath(_LIBRARIES, posixpath.dirname(self.programs[program]))
        search = ["--inhibit-cache", "--library-path", f"$ORIGIN/{up}"]
        return [f"{self.root}{self.loader}", *search, f"{self.root}{self.programs[program]}"]

    def venv(self, site: Site) -> Iterator[tuple[str, bytes | str | None]]:
        """Yields each path of an empty venv with its content, its link's target, or None for a folder."""
        with tempfile.TemporaryDirectory() as scratch:
            top = Path(scratch).resolve()
            self._python("-B", "-m", "venv", "--without-pip", f"{top}{site.venv}")
            for path in sorted(Path(f"{top}{site.venv}").rglob("*")):
                name = str(path).removeprefix(str(top))
                if path.is_symlink():
                    yield name, str(path.readlink()).removeprefix(str(self.root))
                elif path.is_dir():
                    yield name, None
                else:
                    yield name, path.read_bytes().replace(bytes(self.root), b"").replace(bytes(top), b"")

    def _python(self, *arguments: str) -> None:
        command = [*self.command("python3"), "-sS", *arguments]
        try:
            done = subprocess.run(command, capture_output=True, env={"PYTHONUTF8": "1"}, cwd=self.root)
            said = done.stderr.decode(errors="replace").strip().splitlines()[-5:] if done.returncode else None
        except OSError as error:
            said = [str(error.strerror)]
        if said is not None:
            ways_out = ["give --system an index with an image for this machine's CPU too", _BY_DOCKERFILE]
            raise CannotRun(
                "this machine cannot run the system image's Python", details=said, ways_out=ways_out
            )


_TOOLS = Cache("tools", Tools)


def tools_of(system: StoredImage) -> Tools:
    """Returns the tools of a system image, and unpacks them if this is the first time."""
    key = key_of(system.digest, code_checksum("layers/tools.py"))
    root = _TOOLS.path(f"root {key}").resolve()
    with _TOOLS.lock(f"root {key}", "the system image's Python"):
        if (kept := _TOOLS.get(key)) and kept.root == root and root.is_dir():
            os.utime(root)
            return kept
        tools, wanted = _plan(system, root)
        with draft_of(root) as draft:
            _unpack(system, wanted, draft)
        tools._python("-c", "pass")  # This leaves bytecode for the codecs, as the image has it.
        _TOOLS.put(key, tools)
        return tools


def _plan(system: StoredImage, root: Path) -> tuple[Tools, dict[str, str]]:
    """Returns the tools, and the image's file for each path that they need."""
    tree, folders = system.tree, system.env.get("PATH", "/usr/local/bin:/usr/bin").split(":")
    programs = {}
    for name in ("python3", PATCHER):
        # A venv's Python is a link to the real one, which is the one to make a venv from.
        paths = (f"{folder}/{name}" for folder in folders if not tree.exists(f"{folder}/../pyvenv.cfg"))
        if found := next(filter(tree.exists, paths), None):
            programs[name] = found
    opened = _elf(tree, programs.get("python3", "/"))
    library = opened and tree.glob(posixpath.dirname(posixpath.dirname(opened[0])) + "/lib*/python3.*/os.py")
    if not (opened and opened[1].interpreter and library):
        message = "the system image has no python3 on its PATH that is a dynamically linked program"
        raise BadInput(message, ways_out=[_BY_DOCKERFILE])
    python, elf = opened
    standard = next((each for each in library if f"/{posixpath.basename(python)}/" in each), library[0])
    below = (path for path, _ in tree.walk(posixpath.dirname(standard)) if not _NOT_NEEDED.search(path))
    wanted = {path: path for path in (*programs.values(), python, str(elf.interpreter), *below)}
    loader = Loader(
        open=lambda path: _elf(tree, path),
        machine=elf.machine,
        platform=MACHINES[parse_arch(elf.machine)],
        library_path=system.env.get("LD_LIBRARY_PATH", "").split(":"),
        cache=read_ld_cache(tree.read("/etc/ld.so.cache") or b""),
    )
    for path in [each for each in wanted if _elf(tree, each)]:
        needed = loader.load(path).names.items()
        wanted |= {f"{_LIBRARIES}/{name}": file.path for name, file in needed if "/" not in name}
    hashes = {path: sha256 for path, source in wanted.items() if (sha256 := tree.sha256(source))}
    if programs["python3"] != python:
        hashes[programs["python3"]] = f"-> {python}"
    return Tools(root=root, loader=str(elf.interpreter), programs=programs, identity=key_of(hashes)), hashes


def _elf(tree: Tree, path: str) -> tuple[str, Elf] | None:
    found = tree.find(path)
    return (found[0], found[1].elf) if found and found[1].elf else None


def _unpack(system: StoredImage, wanted: dict[str, str], root: Path) -> None:
    """Writes each path with the file of that sha256, whichever layer holds it, or as a link."""
    places: dict[str | None, list[Path]] = {}
    for path, sha256 in wanted.items():
        place = root / posixpath.normpath(f"/{path}").lstrip("/")
        place.parent.mkdir(parents=True, exist_ok=True)
        if sha256.startswith("-> "):
            place.symlink_to(posixpath.relpath(sha256[3:], posixpath.dirname(path)))
        else:
            places.setdefault(sha256, []).append(place)
    for layer, scanned in zip(system.layers, system.scanned_layers(), strict=True):
        files = {path: node.sha256 for path, node in scanned if not isinstance(node, str)}
        if places.keys().isdisjoint(files.values()):
            continue
        with blob_cache.path_of(layer.blob).open("rb") as file, reading(layer.blob.digest):
            stream = unpacked(ForwardStream.of(file, layer.blob.digest))
            for path, member in members(stream):
                if member.isreg() and (copies := places.pop(files.get(path), None)):
                    copies[0].write_bytes(b"".join(stream.pieces(member.size)))
                    copies[0].chmod(0o755 if member.mode & 0o111 else 0o644)
                    for copy in copies[1:]:
                        shutil.copy(copies[0], copy)
