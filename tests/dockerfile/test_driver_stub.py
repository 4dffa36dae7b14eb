import ctypes
import subprocess
import sys

import pytest

from builder.layers.finish import driver_functions, driver_stub
from builder.spec.fields import MACHINES
from builder.spec.target import host_arch

HEADER = b"#define cuMemAlloc cuMemAlloc_v2\nCUresult CUDAAPI cuInit(unsigned int flags);\n"
MACHINE = MACHINES[host_arch()]


def test_a_kernel_links_against_the_stub_and_then_asks_for_the_real_driver(tmp_path):
    (tmp_path / "libcuda.so").write_bytes(driver_stub(MACHINE, driver_functions(HEADER), loadable=False))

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


@pytest.mark.parametrize(("soname", "status"), [("libcuda.so.1", 34), ("libnvidia-ml.so.1", 9)])
def test_every_function_of_a_loadable_stub_reports_that_there_is_no_driver(tmp_path, soname, status):
    names = driver_functions(HEADER)
    (tmp_path / soname).write_bytes(driver_stub(MACHINE, names, loadable=True, soname=soname))
    program = "import ctypes, sys; stub = ctypes.CDLL(sys.argv[1]); assert not hasattr(stub, 'cuMadeUp'); "
    program += "print(*{stub[name]() for name in sys.argv[2:]})"
    command = [sys.executable, "-c", program, tmp_path / soname, *names]
    assert subprocess.check_output(command, text=True) == f"{status}\n"
