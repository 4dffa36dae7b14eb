"""One volume under several images and UIDs, and kernels that are baked in.

The library here judges as ninja does: a kernel is kept unless its source has a later time stamp.
"""

import shutil

import pytest

from builder.checks.check import check
from builder.checks.options import CheckOptions
from builder.engine import containers
from tests.helpers.stack import SITE, SmallStack, derive
from tests.helpers.stack_probe import layers, python

pytestmark = pytest.mark.engine

LIBRARY = """\
import os, pathlib
def kernel(sm, name="page"):
    source = pathlib.Path(__file__).with_name("kernel.cu")
    folder = pathlib.Path(os.environ["FLASHINFER_WORKSPACE_BASE"], str(sm))
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "jit.log").open("a") as log:
        log.write("asked")
    built = folder / f"{name}.so"
    if built.exists() and built.stat().st_mtime >= source.stat().st_mtime:
        return f"kept {built.read_text()}"
    built.write_text(f"{source.read_text()} sm_{sm}")
    return f"compiled {built.read_text()}"
"""


def publish(stack, source):
    files = {"jitlib/__init__.py": LIBRARY, "jitlib/kernel.cu": source}
    stack.index.add("jitlib", "1.0", files=files)
    stack.set("image.toml", "image", "caches", "flashinfer", "keyed-by", ["jitlib"])
    shutil.rmtree(stack.constraints / "locks", ignore_errors=True)


def ask(engine, image, volume, arguments="90", **job):
    code = f"import jitlib; print(jitlib.kernel({arguments}))"
    return python(engine, image, code, volumes={"/root/.cache": volume}, **job)


@pytest.mark.slow
def test_a_kept_volume_serves_the_same_sources_to_any_uid_and_never_other_sources(stack, engine):
    stack.require("jitlib")
    publish(stack, "first")
    first = stack.build(engine).digest
    stack.add_sglang(body="bumped = True")
    publish(stack, "first")
    bumped = stack.build(engine).digest
    publish(stack, "patched")
    patched = stack.build(engine).digest
    assert len({first, bumped, patched}) == 3
    stranger = {"user": "12345", "read_only": True}
    with containers.volume(engine, 600) as volume:
        assert ask(engine, first, volume) == "compiled first sm_90"
        assert ask(engine, bumped, volume) == "kept first sm_90"
        assert ask(engine, patched, volume) == "compiled patched sm_90"
        assert ask(engine, first, volume, **stranger) == "kept first sm_90"
        assert ask(engine, first, volume, "90, 'new'", **stranger) == "compiled first sm_90"
        assert ask(engine, first, volume, "90, 'new'", user="777") == "kept first sm_90"
    with containers.volume(engine, 600) as volume:
        # As on a file system without ACLs: root's folders are its own, so another UID gets others.
        ask(engine, first, volume, env={"GPUBAKE_PREPARE_CACHES": "0"})
        assert ask(engine, first, volume, **stranger) == "compiled first sm_90"
        assert ask(engine, first, volume, **stranger) == "kept first sm_90"

    unkeyed = derive(engine, first, "ENV FLASHINFER_WORKSPACE_BASE=/root/.cache/flashinfer")
    (finding,) = check(stack.project.spec, unkeyed, CheckOptions(only=["caches"], depth="static")).findings[
        :1
    ]
    assert (finding.severity, finding.files) == ("error", ("/root/.cache/flashinfer",))


@pytest.mark.slow
def test_baked_kernels_hit_under_an_empty_volume_and_only_on_their_own_gpu(
    tmp_path, index, compiler_base, engine
):
    stack = SmallStack(tmp_path / "project", index, compiler_base)
    stack.require("jitlib")
    publish(stack, "first")
    code = (
        "import ctypes, sys, simulated_gpu, jitlib; ctypes.CDLL('libcuda.so.1'); jitlib.kernel(sys.argv[1])"
    )
    stack.set("smoke.toml", "smoke", "baked", {"tiny": {"package": "jitlib", "code": code}})
    stack.set("smoke.toml", "smoke", "simulated-gpu", "import torch")
    gpu = {"amd64": "h100", "arm64": "gh200"}[engine.arch]
    plain = stack.build(engine, gpu=gpu).digest
    baked = stack.build(engine, gpu=gpu, features=("baked-kernels",)).digest
    assert layers(engine, baked)[:-2] == layers(engine, plain)[:-1]
    with containers.volume(engine, 600) as volume:
        assert ask(engine, baked, volume, user="12345", read_only=True) == "kept first sm_90"
        assert ask(engine, baked, volume, "100") == "compiled first sm_100"
    find = "import subprocess; subprocess.run(['find', '/', '-xdev', '-name', 'libcuda.so.1'])"
    assert python(engine, baked, find) == ""

    assert check(stack.project.spec, baked, CheckOptions(only=["caches"])).findings == ()
    unhooked = derive(engine, baked, f"RUN rm {SITE}/gpubake_caches.pth")
    (finding,) = check(stack.project.spec, unhooked, CheckOptions(only=["caches"])).findings
    assert finding.message == "baked kernels were compiled again under an empty volume: page.so"
