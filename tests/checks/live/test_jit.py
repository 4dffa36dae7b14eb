"""NVIDIA's real nvcc. Only the large libraries are stood in for, by a tiny one."""

import dataclasses
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from builder.engine.buildx import BuildRequest, run_build, store_exporter
from builder.files import draft_of, exclusive
from builder.spec.smoke import Inspector, Jit, ToolkitLibrary
from tests.helpers.live import only
from tests.helpers.programs import CACHE
from tests.helpers.wheels import shared_library

pytestmark = [pytest.mark.engine, pytest.mark.real_wheels]

WHEELS = (
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-runtime==13.0.96",
)
SITE = "/usr/local/lib/python3.11/dist-packages"
HOME = f"{SITE}/nvidia/cu13"
TINY = ToolkitLibrary(header="tiny.h", library="tiny", call="answer() == 42", package="tiny-wheel")


@pytest.fixture(scope="module")
def toolkit(sample, compiler_base):
    """Someone else's image: no venv and no labels, and a toolkit from wheels."""
    wheels = CACHE / "tests/nvcc-13.0.88"
    with exclusive(wheels.with_name("nvcc.lock"), "nvcc's wheels"):
        if not wheels.exists():
            with draft_of(wheels) as draft:
                download = ["pip", "download", "--quiet", "--no-deps", "--dest", draft, *WHEELS]
                subprocess.run([sys.executable, "-m", *download], check=True)
    dockerfile = f"""\
FROM {compiler_base}
RUN --mount=from=wheels,target=/wheels for w in /wheels/*.whl; do python3 -m zipfile -e $w {SITE}; done \\
 && cd {HOME} && chmod -R +x bin nvvm/bin && ln -s lib lib64 && ln -s libcudart.so.13 lib/libcudart.so \\
 && echo 'extern "C" int answer();' > include/tiny.h
COPY libtiny.so {HOME}/lib/
ENV CUDA_HOME={HOME} LD_LIBRARY_PATH={HOME}/lib
"""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "Dockerfile").write_text(dockerfile)
        Path(folder, "libtiny.so").write_bytes(shared_library("libtiny.so"))
        build = BuildRequest(
            context=Path(folder),
            platform=f"linux/{sample.arch}",
            output=store_exporter(sample.engine, "gzip"),
            stages={"wheels": str(wheels)},
            network=sample.engine.build_network,
        )
        image = sample.using(run_build(sample.engine, build, doing="build an image with nvcc"))
    return dataclasses.replace(image, extra=("flashinfer-python",))


def check(image, jit=None, checks=("jit",), programs=("g++",), **options):
    spec = image.stack.project.spec
    tools = spec.checks.jit.model_copy(
        update={"programs": {n: spec.checks.jit.programs[n] for n in programs}}
    )
    spec = dataclasses.replace(spec, checks=spec.checks.model_copy(update={"jit": tools}), components={})
    return image.check(*checks, spec=spec, smoke={"jit": jit or Jit(uses={"tiny": TINY})}, **options)


@pytest.mark.slow
def test_an_fp8_kernel_compiles_links_and_is_loaded_by_a_second_container(toolkit):
    shipped = toolkit.stack.project.spec.smoke.jit
    uses = {"fp8": shipped.uses["fp8"], "cccl": shipped.uses["cccl"], "tiny": TINY}
    target = toolkit.lock.target.model_copy(update={"gpu": "gb200"})
    jit = shipped.model_copy(update={"uses": uses, "inspectors": ()})
    assert check(toolkit, jit, ("jit", "caches"), target=target) == []


@pytest.mark.slow
def test_a_tool_that_cannot_read_the_kernel(toolkit):
    inspectors = [Inspector(command=("objdump", flag), fix="mend it") for flag in ("-h", "--dump-sass")]
    finding = only(check(toolkit, Jit(inspectors=inspectors)))
    assert (finding.message.startswith("`objdump --dump-sass` cannot read"), finding.fix) == (True, "mend it")


def test_a_missing_header_and_a_missing_tool(toolkit):
    tool, header = check(toolkit, toolkit.stack.project.spec.smoke.jit, programs=("g++", "ninja"))
    assert (tool.severity, tool.fix) == ("error", "pip install ninja")
    assert (header.files, header.packages) == ((f"{HOME}/include/cublasLt.h",), ("nvidia-cublas",))


@pytest.mark.slow
def test_a_missing_linker_name(toolkit):
    finding = only(check(toolkit.changed(f"RUN rm {HOME}/lib/libcudart.so")))
    assert finding.message == "the linker cannot find -lcudart"
    assert finding.files == (f"{HOME}/lib64/libcudart.so",)


@pytest.mark.slow
def test_a_library_that_links_and_does_not_work(toolkit):
    finding = only(check(toolkit, Jit(uses={"tiny": TINY.model_copy(update={"call": "answer() == 7"})})))
    assert finding.packages == ("tiny-wheel",)


@pytest.mark.slow
def test_an_sm_that_the_toolkit_does_not_know(toolkit, monkeypatch):
    monkeypatch.setattr("builder.checks.live.session.ProbeSession.sm", 999)
    finding = only(check(toolkit))
    assert (finding.fix, finding.packages) == ("install a toolkit that knows sm_999", ("nvidia-cuda-nvcc",))


@pytest.mark.slow
def test_no_compiler_at_all(sample):
    findings = check(dataclasses.replace(sample, extra=("flashinfer-python",)))
    assert [f.message.split()[0] for f in findings] == ["g++", "nvcc", "Python.h"]
    assert findings[0].fix == "apt-get install g++"
