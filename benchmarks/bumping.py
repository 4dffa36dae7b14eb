"""`gpubake bump` between two images in a local registry, against `docker pull` of both."""

import compileall
import hashlib
import os
import random
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from isal import igzip

import builder
from benchmarks.measure import GPUBAKE, Figure, measured, median, run
from builder.host.connect import connect
from builder.index.indexes import Indexes
from builder.registry.client import Registry
from builder.registry.manifest import Descriptor
from builder.registry.reference import Reference
from builder.spec.lock import read_lock
from builder.spec.project import Project
from builder.surface.source import from_wheel
from builder.surface.variables import read_variables
from tests.helpers.engine import throwaway_cache
from tests.helpers.registry import LocalRegistry
from tests.helpers.subjects import SITE, tar_of
from tests.helpers.upstream import LAYER, editable, metadata, put_layers

RELEASES = ("0.5.21", "0.5.22")
RECIPES = 50
CUDA_MB, PACKAGES_MB, TOOLS_MB = 1200, 1350, 450
"""The compressed filler of each image. Both have the same CUDA layer."""
SMALL_FILES = 15_000
_FLAGS = """tp-size: 8, mem-fraction-static: 0.85, kv-cache-dtype: fp8_e4m3, context-length: 9600,
    page-size: 64, chunked-prefill-size: 8192, trust-remote-code: true, disable-radix-cache: true,
    stream-interval: 10, attention-backend: trtllm_mla, max-prefill-tokens: 32768, watchdog-timeout: 1000,
    model-path: /model"""


def bumping(project: Project, scratch: Path, runs: int) -> Iterator[Figure]:
    compileall.compile_dir(Path(builder.__file__).parent, quiet=1)  # As an installed gpubake is.
    with LocalRegistry(scratch / "upstream") as registry:
        old, new = (f"{registry.host}/upstream/sglang:v{release}" for release in RELEASES)
        cuda = _filler(old, scratch, "/usr/local/cuda", CUDA_MB, {})
        variables = [
            _put_release(project, *each, scratch, cuda) for each in zip((old, new), RELEASES, strict=True)
        ]
        recipes = [_recipe(scratch / f"{n}.yaml", old, variables[0], n) for n in range(RECIPES + 1)]
        first, again = [], []
        for number in range(runs):
            env = dict.fromkeys(
                ("GPUBAKE_CACHE_DIR", "GPUBAKE_INDEX_CACHE_DIR"), str(scratch / f"cache-{number}")
            )
            command = [*GPUBAKE, "-C", project.root, "bump", "--to", new, "--dry-run"]
            first.append(run([*command, recipes[0]], env))
            again.append(run([*command, *recipes[1:]], env))
        with (
            throwaway_cache() as folder,
            mock.patch.dict(os.environ, GPUBAKE_CACHE_DIR=str(folder), GPUBAKE_ENGINE="private"),
        ):
            engine = connect()
            with measured() as pull:
                for image in (old, new):
                    engine.docker("pull", "--quiet", image, doing=f"pull {image}")
    seconds = median(first).seconds
    yield Figure("First bump between two images", seconds, "s", pull.seconds, "docker pull of both", 0.3)
    work = f"The same pair again, with {RECIPES} recipes"
    yield Figure(work, median(again).seconds, "s", seconds, "that first bump", 0.1)


def _put_release(project: Project, image: str, release: str, scratch: Path, cuda: Any) -> list[str]:
    """Pushes a release's real source and package list over filler. Returns the variables that it reads."""
    lock = read_lock(project.constraints / f"locks/v{release}-cu130-amd64.toml")
    wheel = Indexes(project.spec, lock.target).fetch(next(p for p in lock.packages if p.name == "sglang"))
    with zipfile.ZipFile(wheel) as archive:
        source = {path: archive.read(path) for path in archive.namelist() if path.startswith("sglang/")}
    source["sglang/nightly.py"] = b""  # So nothing that gpubake ships is about this source.
    others = [each for each in lock.packages if each.name != "sglang"]
    files = {path: text for each in others for path, text in metadata(each.name, each.version).items()}
    for number in range(SMALL_FILES):
        package = others[number % len(others)]
        files[f"{SITE}/{package.name.replace('-', '_')}/{number // len(others)}.py"] = (
            f"{package.version}\n" * 999
        )
    layers = [
        ("RUN apt-get install cuda-libraries", cuda),
        ("RUN python3 -m venv /opt/venv", {"/opt/venv/pyvenv.cfg": "", "/opt/venv/bin/python3": ""}),
        (
            "RUN pip install -r requirements.txt",
            _filler(image, scratch, f"{SITE}/nvidia", PACKAGES_MB, files),
        ),
        ("RUN apt-get install nsight-systems-cli", _filler(image, scratch, f"/opt/{release}", TOOLS_MB, {})),
        *editable("sglang", f"{release}.dev1+gabcdef0", source),
    ]
    put_layers(image, layers)
    table = read_variables(from_wheel("", wheel), project.spec.support.recipe).table
    return [name for name, each in table.items() if each.declared and each.read]


def _filler(image: str, scratch: Path, folder: str, megabytes: int, files: dict[str, Any]) -> Any:
    """Pushes a layer of libraries that pack about 2.5 to 1, as a GPU stack does, and of `files`."""
    noise = random.Random(image + folder).randbytes
    library = b"".join(noise(48) + bytes(80) for _ in range(2**19))
    packed, path, diff_id = igzip.compress(library, 1), scratch / "layer", hashlib.sha256()
    with path.open("wb") as blob:
        for number in range(round(megabytes * 1e6 / len(packed))):
            member = tarfile.TarInfo(f"{folder[1:]}/lib{number}.so")
            member.size = len(library)
            blob.writelines([igzip.compress(header := member.tobuf()), packed])
            diff_id.update(header + library)
        blob.write(igzip.compress(rest := tar_of(files)))
        diff_id.update(rest)
    with path.open("rb") as blob:
        digest = hashlib.file_digest(blob, "sha256").hexdigest()
    descriptor = Descriptor(media_type=LAYER, digest=f"sha256:{digest}", size=path.stat().st_size)
    Registry().put_files(Reference.parse(image), [(descriptor, path)])
    path.unlink()
    return descriptor, f"sha256:{diff_id.hexdigest()}"


def _recipe(path: Path, image: str, variables: list[str], number: int) -> Path:
    """Writes a recipe for srt-slurm with two servers, each with 14 flags and 8 variables."""
    chosen = random.Random(number).sample
    lines = ["model:", f"  container: {image}", "engine: sglang", "roles:"]
    for role in ("prefill", "decode"):
        lines += [
            f"  {role}:",
            "    env:",
            *(f'      {name}: "1"' for name in chosen(variables, 8)),
            "    args:",
        ]
        lines += [
            f"      {flag.strip()}" for flag in [*_FLAGS.split(","), f"max-running-requests: {number + 8}"]
        ]
    path.write_text("\n".join(lines) + "\n")
    return path
