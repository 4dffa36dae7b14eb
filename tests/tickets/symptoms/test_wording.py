import os
import subprocess
import sys
from pathlib import Path

import pytest

from builder.errors import BadInput
from builder.spec.project import Project
from builder.tickets.paste.lines import clean_lines
from builder.tickets.symptoms.wording import TicketText, fill, find_sightings, symptoms_of

# Each program fails here and now, so its words are its own.
FAILURES = {
    "library-missing": "python -c \"import ctypes; ctypes.CDLL('libabsent.so.12')\"",
    "module-missing": "python -c 'import absent.inner'",
    "name-missing": "python -c 'from json import absent'",
    "damaged-library": "seq 999 > a.so; python -c \"import ctypes; ctypes.CDLL('./a.so')\"",
    "undefined-symbol": "echo 'extern int gone; int *p = &gone;' | gcc -shared -fPIC -xc - -o a.so; "
    "python -c \"import ctypes; ctypes.CDLL('./a.so')\"",
    "header-missing": "echo '#include <cublas_absent.h>' | gcc -E -xc -",
    "python-headers": "echo '#include <Python.h>' | gcc -E -nostdinc -I. -xc -",
    "link-library-missing": "echo 'int main() {}' | gcc -xc - -lcudart_absent",
    "link-symbol-missing": "echo 'int ncclGone(); int main() { return ncclGone(); }' | gcc -xc -",
    "ninja-missing": "python -c \"import subprocess; subprocess.run(['ninja'], env={'PATH': '.'})\"",
    "disk-full": "python -c \"open('/dev/full', 'wb', 0).write(b'x')\"",
    "unknown-uid": "python -c 'import pwd; pwd.getpwuid(1000670000)'",
}
# Lines of programs that need a GPU host, as tickets quote them.
QUOTED = {
    "nvcc-unknown-gpu": "nvcc fatal   : Unsupported gpu architecture 'compute_103a'",
    "ptxas-unknown-gpu": "ptxas fatal   : Value 'sm_103a' is not defined for option 'gpu-name'",
    "driver-too-old": "RuntimeError: The NVIDIA driver on your system is too old (found version 12080).",
    "driver-mismatch": "Failed to initialize NVML: Driver/library version mismatch",
    "torch-without-cuda": "AssertionError: Torch not compiled with CUDA enabled",
    "no-kernel-image": "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    "glibc-too-old": "ImportError: /lib64/libc.so.6: version `GLIBC_2.34' not found (required by /x/a.so)",
    "static-tls": "ImportError: /x/libgomp.so.1: cannot allocate memory in static TLS block",
    "no-distribution": "ERROR: No matching distribution found for torch==2.14.1+cu130",
    "page-size": "<jemalloc>: Unsupported system page size",
}


def sighted(text, spec):
    return {each.name for each in find_sightings(tuple(clean_lines(text)), symptoms_of(spec))}


@pytest.mark.parametrize("name", FAILURES)
def test_a_real_failure_is_recognized(spec, tmp_path, name):
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "LC_ALL": "C"}
    done = subprocess.run(FAILURES[name], shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert name in sighted(done.stderr, spec), done.stderr


@pytest.mark.parametrize("name", QUOTED)
def test_a_quoted_failure_is_recognized(spec, name):
    assert name in sighted(QUOTED[name], spec)


@pytest.mark.parametrize(
    "text",
    [
        "Error: part 'libx.so.1' needs 2.34.",
        "error: PART \u2018libx.so.1\u2019\n    needs  2.34",
        "[rank3]: first\n[rank3]: **Error:** part `libx.so.1` wants 2.34, sadly",
    ],
)
def test_quotes_case_and_wrapping_change_nothing(text):
    (found,) = TicketText(clean_lines(text)).find("Error: part '{library}' {needs|wants} {needed:version}")
    assert found.values == {"library": "libx.so.1", "needed": "2.34"}


def test_a_value_stays_one_word_of_a_command_and_unknown_ones_drop_their_phrase():
    assert fill("run {a}[[ on {b}]][[ for {a}]]", {"a": "x;y"}, quote=True) == "run 'x;y' for 'x;y'"


def write(root, text):
    (root / "constraints").mkdir()
    (root / "constraints/own.toml").write_text(text)
    return Project(root).spec


_OWN = '[symptoms.own]\ncheck = "host"\nfix = "renew it"\n'


def test_a_project_with_no_parent_still_gets_the_packaged_symptoms(tmp_path, spec):
    stack = '[stack]\nname = "a"\nrelease = "1"\ncuda = "13.0"\nbase = "b"\nrequires = "a"\n'
    base = '[cuda."13.0"]\ndriver = 580\n[bases.b]\nreference = "b"\nglibc = "2.36"\npython = "3.11"\n'
    own = write(tmp_path, stack + base + _OWN + 'lines = "licence expired"\ncause = "it expired"')
    assert symptoms_of(own).keys() == {*spec.symptoms, "own"}


def test_a_child_adds_wordings_and_removes_symptoms(tmp_path):
    text = 'extends = "gpubake:cuda"\n[stack]\nname = "a"\nrelease = "1"\nrequires = "a"\n'
    text += '[symptoms.transformers-interface]\nlines = "cache is gone"\n'
    text += '[symptoms.disk-full]\nlines = "volume is full"\n[remove]\nsymptoms = "page-size"'
    symptoms = symptoms_of(write(tmp_path, text))
    assert {"No space left on device", "volume is full"} <= {*symptoms["disk-full"].lines}
    assert symptoms.keys().isdisjoint({"page-size", "kernel-not-loaded"})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('lines = "{a} {b}"\ncause = "x"', "at least 3 plain characters"),
        ('lines = "lost {a:path}"\ncause = "x"', "has the kind path"),
        ('lines = "lost {a} {a}"\ncause = "x"', "one placeholder twice"),
        ('lines = "lost {a}"\ncause = "{b}"', "{b} is in none of its wordings"),
    ],
)
def test_a_faulty_symptom_is_refused_with_its_place(tmp_path, keys, message):
    with pytest.raises(BadInput, match=r"own\.toml:2") as refusal:
        write(tmp_path, 'extends = "gpubake:sglang"\n' + _OWN + keys)
    assert message in refusal.value.message
