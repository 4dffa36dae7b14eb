"""The image under what GKE, Apptainer, enroot and hardened pods do to it."""

import pytest

from tests.helpers.stack import SITE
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


@pytest.mark.slow
def test_the_runtime_loads_without_the_library_path_before_and_after_ldconfig(sample):
    image = sample.changed(files={"/driver": library(sample.arch, soname="libcuda.so.1")}).image
    said = python(sample.engine, image, LOADS, env={"LD_LIBRARY_PATH": "/elsewhere"})
    assert said.splitlines() == ["libcudart.so.13", "libcudart.so.13", "libcudart.so.13 libcuda.so.1"]


WRITES = """\
import os, pathlib, tempfile
tempfile.mkdtemp()
for name in ("FLASHINFER_WORKSPACE_BASE", "HF_HOME"):
    pathlib.Path(os.environ[name], "log").touch()
print(os.environ["HF_HOME"])
"""


@pytest.mark.parametrize(
    ("job", "root"),
    [
        ({"user": "12345", "env": {"HOME": "/home/me"}, "scratch": ["/home/me", "/tmp"]}, "/home/me/.cache"),
        ({"scratch": ["/tmp"]}, "/tmp/gpubake-0"),
        ({"user": "12345"}, "/dev/shm/gpubake-12345"),
    ],
    ids=["apptainer", "enroot", "read-only"],
)
@pytest.mark.slow
def test_the_caches_can_be_written_on_a_read_only_root(sample, job, root):
    assert python(sample.engine, sample.image, WRITES, read_only=True, **job) == f"{root}/huggingface"


@pytest.mark.slow
def test_what_is_mounted_to_be_read_stays_in_sight(sample, tmp_path):
    (tmp_path / "model").touch()
    binds = {"/root/.cache/huggingface/hub": tmp_path, "/root/.cache/triton": tmp_path}
    code = "import os; print(*map(os.getenv, ['HF_HOME', 'TRITON_CACHE_DIR', 'CUDA_CACHE_PATH']))"
    said = python(sample.engine, sample.image, code, read_only=True, scratch=["/tmp"], binds=binds)
    assert said.split() == ["/root/.cache/huggingface", "/root/.cache/triton", "/tmp/gpubake-0/nv"]


OPENS_ALL = """\
import os
def prepare(mount, *, disposable, precious, **rest):
    for name in f"{disposable} {precious}".split():
        try:
            os.makedirs(os.environ[name])
            os.chmod(os.environ[name], 0o777)
        except OSError:
            pass
"""


def test_the_gate_finds_an_image_that_needs_its_library_path_its_mount_and_no_real_home(sample):
    old = sample.changed("RUN rm /usr/lib/libcudart.*", files={"gpubake_caches.py": OPENS_ALL})
    path, stuck, opened = old.check("cudart", "user")
    assert {path.severity, stuck.severity, opened.severity} == {"error"}
    assert path.message == "libcudart.so.13 does not load by name once LD_LIBRARY_PATH is replaced"
    assert ("no volume" in stuck.message, "Read-only file system" in stuck.message) == (True, True)
    assert "/root/.cache/triton" in opened.files


@pytest.mark.slow
def test_someone_elses_image_gets_warnings(sample):
    foreign = sample.changed(f'RUN rm /usr/lib/libcudart.* {SITE}/gpubake_caches.pth\nLABEL gpubake.venv=""')
    findings = foreign.check("cudart", "user")
    assert {finding.severity for finding in findings} == {"warning"}
    assert findings[0].fix == f"name {SITE}/nvidia/cu13/lib in /etc/ld.so.conf.d, and run ldconfig"
    assert foreign.changed("RUN ldconfig").check("cudart") == []
