import pytest

from tests.helpers.live import only
from tests.helpers.stack import VENV, with_cache_outside_mount, with_moved_venv

pytestmark = pytest.mark.engine

# A compiler whose cache key is whatever the image's KEY expression gives.
COMPILER = """\
import os, pathlib, socket, sys
kernel = pathlib.Path(os.environ["TRITON_CACHE_DIR"], eval(os.environ.get("KEY", "sys.argv[1]")))
if not kernel.exists() or os.environ.get("FORGETFUL"):
    kernel.parent.mkdir(parents=True, exist_ok=True)
    kernel.write_text("compiled")
print(kernel)
"""
KERNELS = {"kernels": {"tiny": {"package": "tinydep", "code": COMPILER}}}


def test_a_cache_outside_the_mount(sample):
    finding = only(sample.using(with_cache_outside_mount(sample.engine, sample.image)).check("caches"))
    assert finding.files == ("/tmp/triton",)
    assert finding.fix == "set TRITON_CACHE_DIR=/root/.cache/triton"


@pytest.mark.slow
def test_that_is_only_a_warning_in_an_image_that_promises_no_mount(sample):
    foreign = sample.changed('LABEL gpubake.venv=""\nENV TRITON_CACHE_DIR=/tmp/triton HF_HOME=')
    assert [(f.severity, f.files) for f in foreign.check("caches")] == [("warning", ("/tmp/triton",))]


@pytest.mark.slow
def test_a_moved_venv(sample):
    findings = sample.using(with_moved_venv(sample.engine, sample.image)).check("caches", "imports")
    scripts, venv = findings
    assert venv.message == f"the venv is at /opt/elsewhere, and the image declares {VENV}"
    assert f"#!{VENV}/bin/python" in scripts.message
    assert "/opt/elsewhere/bin/sglang" in scripts.files
    assert "sglang" in scripts.packages


@pytest.mark.slow
def test_a_library_is_believed_over_its_variable(sample):
    knobs = "class cache:\n    dir = {!r}"
    moved = sample.changed(packages={"triton": {"triton/knobs.py": knobs.format("~/.triton")}})
    finding = only(moved.check("caches", deep=False))
    assert (finding.packages, finding.files) == (("triton",), ("/root/.triton",))
    kept = sample.changed(packages={"triton": {"triton/knobs.py": knobs.format("/root/.cache/triton")}})
    assert kept.check("caches", deep=False) == []


@pytest.mark.slow
def test_a_variable_that_an_import_overwrites_and_a_cache_that_nobody_declared(sample):
    code = "import os; os.environ['DG_JIT_CACHE_DIR'] = '/var/dg'; open('/root/.unknown', 'w')"
    findings = sample.changed(files={"sglang/__init__.py": code}).check("caches", deep=False)
    assert only(findings).files == ("/var/dg",)
    assert only(findings, "warning").files == ("/root/.unknown",)


@pytest.mark.slow
def test_a_volume_that_hides_part_of_the_mount(sample):
    finding = only(sample.changed("VOLUME /root/.cache/triton").check("caches"))
    assert "a second container does not see" in finding.message
    assert finding.files == ("/root/.cache/triton",)


@pytest.mark.slow
def test_a_mount_that_the_images_user_cannot_write(sample):
    assert sample.changed("USER 1000").check("caches") == []
    finding = only(sample.changed("RUN chmod 700 /root\nUSER 1000").check("caches"))
    assert "cannot be written by the image's user: Permission denied" in finding.message


def test_a_compiled_kernel_is_reused_by_a_second_container(sample):
    assert sample.check("caches", "jit", smoke=KERNELS) == []


@pytest.mark.parametrize(
    ("setting", "problem"),
    [("KEY=socket.gethostname()", "the second compiled /root/.cache/triton/"), ("FORGETFUL=1", "it again")],
)
@pytest.mark.slow
def test_a_kernel_that_is_compiled_again(sample, setting, problem):
    finding = only(sample.changed(f"ENV {setting}").check("caches", smoke=KERNELS))
    assert problem in finding.message
    assert finding.packages == ("tinydep",)


@pytest.mark.slow
def test_a_compiler_that_fails_is_reported_under_jit(sample):
    code = "import sys; sys.exit(f'ptxas fatal: sm_{sys.argv[1]}a is not defined')"
    kernels = {"kernels": {"tiny": {"package": "tinydep", "code": code, "fix": "upgrade it"}}}
    target = sample.lock.target.model_copy(update={"gpu": "b300"})
    finding = only(sample.check("jit", "caches", "user", smoke=kernels, target=target))
    assert finding.message == "tiny cannot compile a kernel for sm_103: ptxas fatal: sm_103a is not defined"
    assert (finding.check, finding.fix) == ("jit", "upgrade it")


@pytest.mark.slow
def test_the_checks_own_kernel_is_not_blamed_on_the_stack(sample):
    at_home = COMPILER.replace('os.environ["TRITON_CACHE_DIR"]', "'/root/.tiny'")
    assert at_home != COMPILER
    # The import is still under way when the kernel is written. A container without the kernel goes on.
    waits = "import os, time\nfor _ in range(200):\n    os.path.exists('/root/.tiny') or time.sleep(0.01)"
    slow = sample.changed(files={"mooncake/engine.py": waits})
    finding = only(slow.check("caches", smoke={"kernels": {"tiny": {"package": "tinydep", "code": at_home}}}))
    assert finding.message.endswith("it lies outside the mount")
