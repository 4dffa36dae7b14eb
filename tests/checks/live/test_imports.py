import pytest

from builder.spec.fields import ARCHES
from builder.spec.target import host_arch
from tests.helpers.live import OFF_LOADER, only
from tests.helpers.stack import SITE, VENV
from tests.helpers.stack_elf import library

pytestmark = pytest.mark.engine


def test_one_missing_library_is_one_finding_with_the_package_to_install(sample):
    needs = library(sample.arch, needed=["libnuma.so.1"])
    files = {"sgl_kernel/libops.so": needs, "sgl_kernel/__init__.py": "import sgl_kernel.libops"}
    finding = only(sample.changed(files=files).check("imports"))
    assert finding.message.startswith(
        "import sgl_kernel, import sglang, the command sglang fails: libnuma.so.1"
    )
    assert finding.files == (f"{SITE}/sgl_kernel/libops.so",)
    assert finding.packages == ("sglang-kernel",)
    assert finding.fix == "apt-get install libnuma1"


@pytest.mark.slow
def test_each_module_gets_a_fresh_process(sample):
    """Off the loader's path, Mooncake finds the runtime only if torch has loaded it."""
    finding = only(sample.changed(OFF_LOADER).check("imports"))
    assert finding.message == "import mooncake.engine fails: libcudart.so.13 cannot be found"
    assert finding.packages == ("mooncake-transfer-engine-cuda13",)
    assert finding.fix == "put the libraries of nvidia-cuda-runtime on LD_LIBRARY_PATH"


@pytest.mark.slow
def test_modules_must_also_import_together(sample):
    jealous = "import sys\nassert 'torch' not in sys.modules, 'too late'"
    finding = only(sample.changed(files={"mooncake/engine.py": jealous}).check("imports"))
    assert "after the rest of the stack, fails: AssertionError: too late" in finding.message


@pytest.mark.slow
def test_a_crash_a_hang_and_a_need_for_a_gpu_are_told_apart(sample):
    files = {
        "sglang/__init__.py": "import ctypes; ctypes.string_at(0)",
        "mooncake/engine.py": "import time; time.sleep(600)",
        "sgl_kernel/__init__.py": "raise RuntimeError('No CUDA GPUs are available')",
    }
    findings = sample.changed(files=files).check("imports", "cudart", smoke={"seconds": 5}, deep=False)
    assert [(f.check, f.severity, f.message.split(":")[-1].strip()) for f in findings] == [
        ("cudart", "skipped", "the process that was to be read crashed (Segmentation fault)"),
        ("imports", "skipped", "No CUDA GPUs are available"),
        ("imports", "error", "it did not finish in time"),
        ("imports", "error", "it crashed (Segmentation fault)"),
    ]
    assert findings[-1].files == (f"{SITE}/sglang/__init__.py",)


def test_a_cpu_torch_is_an_error(sample):
    cpu = sample.changed(files={"torch/version.py": "__version__ = '2.14.1'\ncuda = None"})
    finding = only(cpu.check("imports"))
    assert (finding.message, finding.packages) == ("torch is a build for the CPU alone", ("torch",))


@pytest.mark.slow
def test_console_scripts_are_loaded_only_in_a_deep_check(sample):
    broken = sample.changed(files={"sglang/__init__.py": ""})
    assert broken.check("imports", deep=False) == []
    assert "the command sglang fails: AttributeError" in only(broken.check("imports")).message


@pytest.mark.parametrize(
    "arch", [arch if arch == host_arch() else pytest.param(arch, marks=pytest.mark.slow) for arch in ARCHES]
)
@pytest.mark.slow
def test_the_drivers_stub_is_there_during_the_check_only(samples, arch):
    code = "import ctypes; assert ctypes.CDLL('libcuda.so.1').cuMemMap() == 34"
    linked = samples(arch, "gb200" if arch == "arm64" else "none").changed(files={"mooncake/engine.py": code})
    symbols = {"libcuda.so.1": {"cuMemMap", *(f"cuOther{n}" for n in range(20_000))}}
    assert linked.check("imports", deep=False, driver_symbols=symbols) == []
    if arch == linked.engine.arch:
        assert "cuMemMap is undefined" in only(linked.check("imports", deep=False)).message


@pytest.mark.slow
def test_an_image_whose_python_is_gone_fails_imports_and_skips_the_rest(sample):
    findings = sample.changed(f"RUN rm {VENV}/bin/python* /usr/bin/python3*").check(deep=False)
    assert {f.check: f.severity for f in findings} == {
        "cudart": "skipped",
        "imports": "error",
        "caches": "skipped",
    }
    assert findings[0].message == "the image cannot run Python: it has no python3"


@pytest.mark.slow
def test_an_entrypoint_a_stray_script_and_a_noisy_python_are_no_faults(sample):
    files = {
        "mooncake/engine.py": "import os; assert 'eth0' not in os.listdir('/sys/class/net')",
        f"{VENV}/bin/python-gdb.py": "#!/usr/bin/python\n",
        "noisy.pth": "import sys; sys.stdout.write('hello')\n",
    }
    assert sample.changed('ENTRYPOINT ["false"]', files=files).check("imports") == []


@pytest.mark.slow
def test_a_deep_import_counts_only_where_the_module_exists(sample):
    broken = sample.changed(files={"sglang/srt/entrypoints/http_server.py": "import uvloop"})
    assert only(broken.check("imports")).fix == "install the package that has the module uvloop"


@pytest.mark.slow
def test_a_bare_assert_is_quoted_and_a_missing_cuda_home_is_named(sample):
    wants = sample.changed(files={"mooncake/engine.py": "cuda_home = None\nassert cuda_home is not None"})
    finding = only(wants.check("imports", deep=False))
    assert finding.message.endswith("AssertionError: assert cuda_home is not None")
    assert finding.fix.startswith("set CUDA_HOME")
