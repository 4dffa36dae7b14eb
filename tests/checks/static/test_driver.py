"""The verdicts of `check --driver`, against NVIDIA's tables. docs/drivers.md names the sources."""

import json
import struct
from dataclasses import replace
from pathlib import Path

import pytest

from builder.binary.compat import CompatNote, read_compat_note
from builder.checks.check import check
from builder.checks.options import CheckOptions
from builder.checks.static.nvidia_require import Host, holds, requirements
from builder.spec.load import load_spec, packaged_constraints
from builder.spec.select import Choice
from tests.helpers.subjects import (
    GPUS,
    Link,
    image,
    kernel_library,
    own_results,  # noqa: F401
    package,
    runtime,
)
from tests.helpers.wheels import shared_library

SPEC = load_spec(packaged_constraints())
BRANCHES = (535, 545, 550, 560, 565, 570, 575, 580, 590, 595, 610)
COMPAT = "/usr/local/cuda/compat"
ON_PATH = {"LD_LIBRARY_PATH": f"{COMPAT}:/usr/local/nvidia/lib64"}
DATA_CENTRE = [1, 2, 7, 8, 9, 10, 11, 12, 13, 14]
# What the notes of NVIDIA's own libraries list.
LIBRARIES = {
    "12.9": ("575.57.08", [535, 550, 560, 565, 570, 575]),
    "13.1": ("590.44.01", [535, 550, 570, 575, 580, 590]),
    "13.2": ("595.45.04", [535, 570, 580, 590, 595]),
}


def note(content):
    text = content if isinstance(content, bytes) else json.dumps(content).encode() + b"\0"
    return struct.pack("<III", 19, len(text), 0) + b"NVIDIA Corporation\0\0" + text + bytes(-len(text) % 4)


def compat(cuda, listing=True):
    version, branches = LIBRARIES[cuda]
    data = ",".join(
        map(str, note({"format": 1, "CUDA version": cuda, "driver": branches, "device": DATA_CENTRE}))
    )
    source = f'asm(".section .note.cuda.fwd_compatibility,\\"a\\",%note\\n.byte {data}\\n.text");'
    return {
        f"{COMPAT}/libcuda.so.{version}": shared_library("libcuda.so.1", source=source * listing),
        f"{COMPAT}/libcuda.so.1": Link(f"libcuda.so.{version}"),
    }


@pytest.fixture
def host(tmp_path):
    """Makes an image, and returns a function from a driver and a GPU to the findings that are no notes."""

    def make(cuda, *layers, env=None, spec=SPEC):
        env = {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64", **(env or {})}
        path = str(image(tmp_path, runtime(int(cuda[:2])), *layers, env=env))

        def findings(driver, gpu=None):
            choice, driver = Choice(cuda=cuda, gpu=gpu), driver and str(driver)
            options = CheckOptions(only=["driver"], depth="static", driver=driver, choice=choice)
            return [each for each in check(spec, path, options).findings if each.severity != "note"]

        return findings

    return make


def verdicts(findings, gpu=None):
    """A letter for each of BRANCHES: the first of its worst severity, or a dot."""
    return "".join(found[0].severity[0] if (found := findings(each, gpu)) else "." for each in BRANCHES)


@pytest.mark.parametrize(
    ("cuda", "expected"), [("12.8", "wwwww......"), ("12.9", "wwwwww....."), ("13.0", "eeeeeee....")]
)
def test_minor_version_compatibility(host, cuda, expected):
    assert verdicts(host(cuda)) == expected


def test_a_library_with_only_ptx_for_the_gpu_is_named(host):
    kernels = {"ptx": kernel_library("sm_80", "compute_80"), "cubin": kernel_library("sm_90", "compute_90")}
    findings = host("12.9", *(package(name, "1", {f"{name}/k.so": data}) for name, data in kernels.items()))
    [warning] = findings(550, GPUS[90])
    assert (warning.packages, warning.fix) == (("ptx",), "upgrade the driver to 575 or later")
    assert findings(575, GPUS[90]) == []


def test_a_gpu_needs_a_driver_that_knows_it_whatever_the_image_holds(host):
    assert verdicts(host("12.9", compat("12.9")), GPUS[100]) == "eeeee......"


@pytest.mark.parametrize(
    ("library", "expected"), [("13.1", "weweeww...."), ("13.2", "weeeewe...."), ("12.9", "eeeeeee....")]
)
def test_the_toolkit_enables_a_compat_library_for_the_branches_in_its_note(host, library, expected):
    assert verdicts(host("13.0", compat(library))) == expected


def test_a_compat_library_lifts_the_limit_on_ptx(host):
    assert verdicts(host("12.9", compat("12.9"))) == ".w........."


def test_a_compat_library_on_the_path_shadows_a_newer_driver(host):
    findings = host("12.9", compat("12.9"), env=ON_PATH)
    assert verdicts(findings) == "wewwwwweeee"
    assert "error 803" in findings("580.65.06")[0].why
    assert [each.severity for each in findings(None)] == ["error"]


@pytest.mark.parametrize("listing", [True, False])
def test_geforce_has_no_forward_compatibility(host, listing):
    findings = host("13.0", compat("13.1", listing))
    assert verdicts(findings, "rtx5090") == "eeeeeeee..."
    assert "error 804" in findings(580, "rtx5090")[0].why
    assert ("does not list the drivers" in findings(570, GPUS[90])[0].why) == (not listing)


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"\xff", {"format": 2, "CUDA version": "13.0"}, {"format": 1, "driver": 580}],
)
def test_a_note_that_is_not_understood_says_nothing(content):
    assert read_compat_note(note(content)) is None
    assert read_compat_note(note({"format": 1, "CUDA Version": "13.2"})) == CompatNote((), ())


def test_the_variables_of_nvidias_images_decide_where_they_start(host):
    terms = (f"brand={b},driver>={n},driver<{n + 1}" for n in (535, 550, 570) for b in ("tesla", "nvidia"))
    findings = host("12.9", compat("12.9"), env={"NVIDIA_REQUIRE_CUDA": f"cuda>=12.9 {' '.join(terms)}"})
    assert verdicts(findings, GPUS[90]) == ".e.ee......"
    assert verdicts(findings) == "sesees....."


@pytest.mark.parametrize(
    ("env", "driver", "expected"),
    [
        ({"CUDA_VERSION": "13.1.0"}, 580, ["error"]),
        ({"CUDA_VERSION": "13.1.0", "NVIDIA_REQUIRE_CUDA": "cuda>=13.0"}, 580, []),
        ({"CUDA_VERSION": "13.1.0", "NVIDIA_DISABLE_REQUIRE": "true"}, 580, []),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=12.0"}, None, ["warning"]),
        ({"NVIDIA_REQUIRE_CUDA": "cuda >= 13.0"}, None, ["error"]),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=13.9"}, 610, ["skipped"]),
        ({"NVIDIA_REQUIRE_DRIVER": "driver>=580.82"}, 580, ["skipped"]),
        ({"NVIDIA_REQUIRE_DRIVER": "driver>=580.82"}, "580.65.06", ["error"]),
        ({"NVIDIA_REQUIRE_DRIVER": "driver>=580.82"}, "580.126.09", []),
        ({"NVIDIA_REQUIRE_JETPACK": "csv-mounts=all"}, 580, []),
    ],
)
def test_what_the_container_toolkit_reads(host, env, driver, expected):
    assert [each.severity for each in host("13.0", env=env)(driver)] == expected


@pytest.mark.parametrize("cuda", SPEC.cuda)
def test_the_rendered_variables_admit_just_the_drivers_that_pass(host, cuda):
    line = f'NVIDIA_REQUIRE_CUDA="cuda>={cuda[:2]}.0"'
    for path in Path(__file__).parents[3].glob(f"dockerfiles/*-cu{cuda.replace('.', '')}*/Dockerfile"):
        text = path.read_text()
        assert line in text or "nvidia/cuda:" in text
    env = {"NVIDIA_REQUIRE_CUDA": f"cuda>={cuda[:2]}.0", "CUDA_VERSION": cuda}
    findings, [expression] = host(cuda, env=env), requirements(env).values()
    for branch, has in SPEC.drivers.items():
        version = tuple(int(each) for each in has.removesuffix(".0").split("."))
        passes = all(each.severity != "error" for each in findings(branch))
        assert holds(expression, Host(cuda=(version, version))) == passes
    assert findings(None) == []


def test_constraints_with_no_table_of_drivers_judge_by_the_floor_alone(host):
    old = load_spec(Path(__file__).parents[2] / "formats/1/constraints")
    spec = replace(old, cuda=SPEC.cuda)
    assert verdicts(host("12.9", spec=spec, env={"NVIDIA_REQUIRE_CUDA": "cuda>=12.0"})) == "..........."
    assert verdicts(host("13.0", spec=spec, env={"NVIDIA_REQUIRE_CUDA": "cuda>=13.0"})) == "eeeeeee...."
