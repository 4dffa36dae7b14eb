"""The image under what GKE, Apptainer, enroot and hardened pods do to it."""

import pytest

from tests.helpers.stack_elf import library
from tests.helpers.stack_probe import python

pytestmark = pytest.mark.engine

LOADS = """\
import ctypes, os, subprocess
def loads(name):
    return not subprocess.call(["python", "-c", f"import ctypes; ctypes.CDLL({name!r})"])
def report():
    print(*filter(loads, ["libcudart.so.13", "libcudart.so.12", "libcuda.so", "libcuda.so.1"]))
import mooncake.engine
report()
subprocess.check_call("ldconfig")
report()
os.makedirs("/usr/local/nvidia/lib64")
subprocess.check_call(["cp", "/driver", "/usr/local/nvidia/lib64/libcuda.so.1"])
subprocess.check_call("ldconfig")
report()
"""


def test_the_runtime_loads_without_the_library_path_before_and_after_ldconfig(sample):
    image = sample.changed(files={"/driver": library(sample.arch, soname="libcuda.so.1")}).image
    said = python(sample.engine, image, LOADS, env={"LD_LIBRARY_PATH": "/elsewhere"})
    assert said.splitlines() == ["libcudart.so.13", "libcudart.so.13", "libcudart.so.13 libcuda.so.1"]
