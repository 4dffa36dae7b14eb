import ctypes
import subprocess

import pytest

from builder.layers.finish import driver_stub
from builder.spec.fields import MACHINES
from builder.spec.target import host_arch

HEADER = "#define cuMemAlloc cuMemAlloc_v2\nCUresult CUDAAPI cuInit(unsigned int flags);\n"


def test_a_kernel_links_against_the_stub_and_then_asks_for_the_real_driver(tmp_path):
    (tmp_path / "libcuda.so").write_bytes(driver_stub(HEADER, MACHINES[host_arch()]))

    def link(*functions):
        code = "".join(f"int {name}(); int use_{name}() {{ return {name}(); }}" for name in functions)
        flags = ["-shared", "-fPIC", "-Wl,--no-undefined,--as-needed,--fatal-warnings", "-L.", "-lcuda"]
        command = ["gcc", "-xc", "-", "-o", "out.so", *flags]
        return subprocess.run(command, input=code, text=True, cwd=tmp_path, capture_output=True)

    assert "cuMadeUp" in link("cuMadeUp").stderr
    assert link("cuInit", "cuMemAlloc_v2", "cuMemAlloc_v2_ptds").stderr == ""
    assert "[libcuda.so.1]" in subprocess.check_output(["readelf", "-d", tmp_path / "out.so"], text=True)
    with pytest.raises(OSError):
        ctypes.CDLL(tmp_path / "libcuda.so")
