import dataclasses

import pytest

from builder.inventory.model import from_lock
from tests.helpers.live import OFF_LOADER, only
from tests.helpers.stack import SITE, cudart, with_orphaned_runtime

pytestmark = pytest.mark.engine


def test_a_healthy_image_passes_every_check_that_it_has_something_for(sample):
    assert [(f.check, f.severity) for f in sample.check()] == [("jit", "skipped"), ("serve", "note")]


def test_an_orphaned_runtime_is_named_with_its_package(sample):
    broken = sample.using(with_orphaned_runtime(sample.engine, sample.stack, sample.image))
    finding = only(broken.check("cudart"))
    assert finding.files[0] == f"{SITE}/nvidia/cuda_runtime/lib/libcudart.so.12"
    assert finding.packages == ("nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12")
    assert finding.message.endswith("runtime of nvidia-cuda-runtime-cu12 loads")
    assert "do without nvidia-cuda-runtime-cu12" in finding.fix


@pytest.mark.slow
def test_a_runtime_that_only_an_import_loads_is_found(sample):
    hidden = {"hidden/libcudart.so.12": cudart(sample.arch, 12090)}
    assert sample.changed(packages={"hidden": hidden}).check("cudart") == []
    loads = {"sglang/__init__.py": f"import ctypes; ctypes.CDLL('{SITE}/hidden/libcudart.so.12')"}
    finding = only(sample.changed(files=loads, packages={"hidden": hidden}).check("cudart"))
    assert "hidden" in finding.packages
    assert finding.files[0] == f"{SITE}/hidden/libcudart.so.12"


@pytest.mark.slow
def test_a_runtime_off_the_loaders_path_and_a_torch_for_another_major(sample):
    broken = sample.changed(OFF_LOADER, files={"torch/version.py": "__version__ = cuda = '12.8'"})
    path, torch = broken.check("cudart")
    assert path.message == "libcudart.so.13 does not load by name until the stack is imported"
    assert path.fix == f"add {SITE}/nvidia/cu13/lib to LD_LIBRARY_PATH"
    assert (torch.severity, torch.packages) == ("error", ("torch",))
    assert "built for CUDA 12.8" in torch.message


@pytest.mark.slow
def test_a_private_runtime_is_a_warning_if_declared_and_an_error_if_not(samples):
    pinned = samples("arm64", "gb200")
    findings = pinned.check(deep=False)
    assert len(findings) == 1
    declared = only(findings, "warning")
    assert declared.packages == ("mooncake-transfer-engine",)
    assert "as rule gb200-mooncake declares" in declared.message
    assert ".libs/libcudart" in declared.files[0]

    unlocked = dataclasses.replace(from_lock(pinned.lock), lock=None)
    elsewhere = pinned.lock.target.model_copy(update={"gpu": "gb300"})
    undeclared = only(pinned.check("cudart", inventory=unlocked, target=elsewhere))
    assert undeclared.files == declared.files
    assert "no rule declares it" in undeclared.message
    assert all(" maps a private CUDA " in each.message for each in (declared, undeclared))
