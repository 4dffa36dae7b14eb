"""A small stack under the shipped constraints: the real names and rules, in wheels of a few kilobytes.

Its libraries really load on both architectures. Release 0.5.22 on CUDA 13.0 is on the index, with the native
Mooncake and with the GB200 pin. There is no compiler in it, and so no flashinfer or DeepGEMM.
"""

import pickle
import shutil
import tempfile
import tomllib
from functools import cache
from importlib.metadata import version as installed_version
from pathlib import Path

import pytest
import tomlkit
import uv

from builder.build.options import BuildOptions
from builder.build.pipeline import build_lock
from builder.engine.buildx import BuildRequest, run_build, store_exporter
from builder.files import exclusive
from builder.resolve.locks import ensure_lock
from builder.resolve.options import LockOptions
from builder.spec.fields import ARCHES, MACHINES
from builder.spec.load import load_spec, packaged_constraints
from builder.spec.project import Project
from builder.spec.select import Choice, select_target
from builder.spec.target import host_arch
from tests.helpers.cli import gpubake
from tests.helpers.programs import CACHE
from tests.helpers.stack_elf import library
from tests.helpers.subjects import write_folder
from tests.helpers.wheels import make_wheel

RELEASE = "0.5.22"
VENV = "/opt/sglang"
SITE = f"{VENV}/lib/python3.11/site-packages"
UNREACHABLE_BASE = "base.invalid/python:12"

_LOAD = """\
import ctypes, os
library = ctypes.CDLL(os.path.join(os.path.dirname(__file__), {name!r}))
"""
SERVER = """\
import argparse, http.server, json, pathlib
parser = argparse.ArgumentParser()
parser.add_argument("--model-path", type=pathlib.Path)
parser.add_argument("--port", type=int)
options, rest = parser.parse_known_args()
config = json.loads((options.model_path / "config.json").read_text())
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self, body=b""):
        self.send_response(200 if self.path in ("/health", "/generate") else 404)
        self.end_headers()
        self.wfile.write(body)
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.do_GET(json.dumps(answer(asked)).encode())
def answer(asked):
    tokens = [config["vocab_size"] - 1] * asked["sampling_params"]["max_new_tokens"]
    return {"output_ids": tokens, "text": config.get("says", "")}
# MORE
http.server.HTTPServer(("127.0.0.1", options.port), Handler).serve_forever()
"""
_TORCH = """\
from torch import version
__version__ = version.__version__
class cuda:
    is_available = staticmethod(lambda: False)
class backends:
    class cuda:
        is_built = staticmethod(lambda: True)
"""


def platform_tag(arch):
    return f"py3-none-manylinux_2_28_{MACHINES[arch]}"


def uv_wheel():
    """The uv that these tests were installed with, as a wheel for this machine."""
    folder = CACHE / "tests" / f"uv-{installed_version('uv')}"
    with exclusive(folder.with_name(f"{folder.name}.lock"), "uv's wheel"):
        if not (folder / "ready").exists():
            files = {f"{folder.name}.data/scripts/uv": Path(uv.find_uv_bin()).read_bytes()}
            make_wheel(folder, "uv", installed_version("uv"), files=files, tag=platform_tag(host_arch()))
            (folder / "ready").touch()
    return next(folder.glob("*.whl"))


@cache
def flat_constraints():
    """The default stack as a flat folder with one release and no indexes. Most files hold one table."""
    tables = load_spec(packaged_constraints()).settings.data
    files = {f"releases/{RELEASE}.toml": tables["releases"][RELEASE]}
    files["stack.toml"] = {key: tables[key] for key in ("stack", "variants", "components", "features")}
    files["platforms.toml"] = {key: tables[key] for key in ("gpus", "drivers", "cuda")}
    for key in ("bases", "checks", "image", "publish", "rules", "smoke", "support", "symptoms"):
        files[f"{key}.toml"] = {key: tables[key]}
    return {name: tomlkit.dumps({"format": 1} | each) for name, each in files.items()}


@cache
def _edited(text, pickled_keys_and_value):
    """Most tests make the same edits, and tomlkit is slow."""
    *tables, key, value = pickle.loads(pickled_keys_and_value)
    document = table = tomllib.loads(text)
    for name in tables:
        table = table.setdefault(name, {})
    table[key] = value
    return tomlkit.dumps(document)


class SmallStack:
    """A project folder and the index that serves it. Its only base is `base`, and no build runs apt."""

    def __init__(self, folder, index, base=UNREACHABLE_BASE):
        self.folder, self.index, self.base = Path(folder), index, base
        self.constraints = self.folder / "constraints"
        write_folder(self.constraints, flat_constraints())
        self.set("stack.toml", "stack", "release", RELEASE)
        self.set("stack.toml", "stack", "requires", ["sglang=={release}", "mooncake"])
        self.set("bases.toml", "bases", {"debian12": {"reference": base, "glibc": "2.36", "python": "3.11"}})
        self.set("platforms.toml", "cuda", "13.0", "toolkit", ["cuda-toolkit==13.0.*"])
        self.set("image.toml", "image", "packages", [])
        self.set("image.toml", "image", "links", {})
        self.set("checks.toml", "checks", "programs", {"sh": "dash"})
        self.set("smoke.toml", "smoke", "tried", {})
        self.set("smoke.toml", "smoke", "gpu-imports", {})
        self.set("smoke.toml", "smoke", "kernels", {})
        self._publish()

    @property
    def project(self):
        """Read afresh, so that it sees every edit."""
        return Project(self.folder)

    def set(self, file, *keys_and_value):
        """set("image.toml", "image", "venv", "/opt/other")"""
        path = self.constraints / file
        path.write_text(_edited(path.read_text(), pickle.dumps(keys_and_value)))

    def write(self, file, text):
        """One more constraints file, for rules or indexes."""
        (self.constraints / file).write_text(text)

    def require(self, *requirements):
        self.set("stack.toml", "stack", "requires", [*self.project.spec.stack.requires, *requirements])

    def add_native(self, name, version, files, **wheel):
        """A wheel for each architecture. `files` is called with the architecture."""
        return [self.index.add(name, version, files=files(a), tag=platform_tag(a), **wheel) for a in ARCHES]

    def add_sglang(self, version=RELEASE, body="", requires=()):
        """Publishes sglang, or replaces it. `body` runs when it is imported."""
        code = f"import torch, sgl_kernel\n__version__ = {version!r}\n{body}\ndef main(): pass\n"
        files = {"sglang/__init__.py": code, "sglang/launch_server.py": SERVER}
        requires = ["torch==2.14.1", "sglang-kernel==0.4.9", "tinydep", *requires]
        return self.index.add(
            "sglang", version, files=files, requires=requires, scripts={"sglang": "sglang:main"}
        )

    def add_mooncake(self, name, version, major):
        def files(arch):
            return {
                "mooncake/__init__.py": f"__version__ = {version!r}\n",
                "mooncake/engine.py": _LOAD.format(name="libengine.so"),
                "mooncake/libengine.so": library(arch, needed=[f"libcudart.so.{major}"]),
            }

        return self.add_native(name, version, files)

    def lock(self, arch=None, options=None, **choice):
        """arm64 gets the GB200 pin, unless gpu="none"."""
        project = self.project
        target = select_target(project.spec, Choice(arch=arch, **choice))
        return ensure_lock(project, target, options or LockOptions()).lock

    def build(self, engine, arch=None, options=None, **choice):
        """Unchecked and untagged. `.digest` runs."""
        return build_lock(self.project, self.lock(arch, **choice), engine, options or BuildOptions())

    def run(self, *arguments):
        return gpubake("-C", self.folder, *arguments)

    def break_import(self):
        """From the next lock on, `import sglang` fails for want of a library, and so `image` does."""
        self.add_sglang(body="import ctypes; ctypes.CDLL('libabsent.so.1')")
        shutil.rmtree(self.constraints / "locks", ignore_errors=True)

    def _publish(self):
        (self.index.folder / uv_wheel().name).symlink_to(uv_wheel())
        for name, version, folder, number in (
            ("nvidia-cuda-runtime", "13.0.96", "cu13", 13000),
            ("nvidia-cuda-runtime-cu12", "12.9.79", "cuda_runtime", 12090),
        ):
            for arch in ARCHES:
                soname = f"libcudart.so.{number // 1000}"
                files = {f"nvidia/{folder}/lib/{soname}": cudart(arch, number)}
                files[f"nvidia/{folder}/include/cuda.h"] = "int cuInit(unsigned int flags);\n"
                self.index.add(name, version, files=files, tag=platform_tag(arch))
        self.index.add("cuda-toolkit", "13.0.3", files={}, requires=["nvidia-cuda-runtime==13.0.96"])
        self.index.add("tinydep", "1.0")
        self.add_native("torch", "2.14.1", _torch, requires=["nvidia-cuda-runtime==13.0.96"])
        self.add_native("sglang-kernel", "0.4.9", _kernel, requires=["torch==2.14.1"])
        self.add_mooncake("mooncake-transfer-engine-cuda13", "0.3.13.post1", 13)
        self.add_mooncake("mooncake-transfer-engine", "0.3.7.post2", 12)
        self.add_sglang()


def cudart(arch, number):
    """A runtime that reports this version: 13000 is CUDA 13.0."""
    return library(arch, soname=f"libcudart.so.{number // 1000}", functions={"cudaRuntimeGetVersion": number})


def _torch(arch):
    needs = {"needed": ["libcudart.so.13"], "runpath": "$ORIGIN/../../nvidia/cu13/lib"}
    return {
        "torch/__init__.py": _LOAD.format(name="lib/libtorch_global_deps.so") + _TORCH,
        "torch/version.py": "__version__ = '2.14.1+cu130'\ncuda = '13.0'\n",
        "torch/lib/libtorch_global_deps.so": library(arch, soname="libtorch_global_deps.so", **needs),
    }


def _kernel(arch):
    return {
        "sgl_kernel/__init__.py": "import torch\n" + _LOAD.format(name="libops.so"),
        "sgl_kernel/libops.so": library(arch, needed=["libcudart.so.13"]),
    }


def derive(engine, image, instructions, files=None):
    """The ID of `image` with these Dockerfile lines on top. `files` maps names in the context to content."""
    details = engine.image(image)
    parent = f"localhost/gpubake/test-parent:{details['Id'].removeprefix('sha256:')}"
    engine.client.api.tag(details["Id"], *parent.split(":"))
    with tempfile.TemporaryDirectory() as folder:
        for name, content in {"Dockerfile": f"FROM {parent}\n{instructions}\n", **(files or {})}.items():
            Path(folder, name).write_bytes(content.encode() if isinstance(content, str) else content)
        platform, network = f"linux/{details['Architecture']}", engine.build_network
        build = BuildRequest(
            context=Path(folder), platform=platform, output=store_exporter(engine, "gzip"), network=network
        )
        return run_build(engine, build, doing="build a broken image")


def with_orphaned_runtime(engine, stack, image):
    """nvidia-cuda-runtime-cu12 installed on top and put on the loader's path, with nothing that needs it."""
    machine = MACHINES[engine.image(image)["Architecture"]]
    wheel = next(stack.index.folder.glob(f"nvidia_cuda_runtime_cu12-*{machine}.whl"))
    instructions = (
        f"RUN --mount=source=orphan.whl,target=/orphan.whl python -m zipfile -e /orphan.whl {SITE}\n"
        f"ENV LD_LIBRARY_PATH=$LD_LIBRARY_PATH:{SITE}/nvidia/cuda_runtime/lib"
    )
    return derive(engine, image, instructions, {"orphan.whl": wheel.read_bytes()})


def with_cache_outside_mount(engine, image):
    return derive(engine, image, "ENV TRITON_CACHE_DIR=/tmp/triton")


def with_moved_venv(engine, image):
    moved = "/opt/elsewhere"
    libraries = f"{SITE.replace(VENV, moved)}/nvidia/cu13/lib"
    paths = f"PATH={moved}/bin:$PATH VIRTUAL_ENV={moved} LD_LIBRARY_PATH={libraries}"
    return derive(engine, image, f"RUN mv {VENV} {moved}\nENV {paths}")


@pytest.fixture
def stack(tmp_path, index, base):
    """The small stack, ready to build."""
    return SmallStack(tmp_path / "project", index, base)


@pytest.fixture
def unbuilt_stack(tmp_path, index):
    """The small stack with no base or engine behind it: enough to lock and render."""
    return SmallStack(tmp_path / "project", index)
