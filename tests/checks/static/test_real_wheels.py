import pytest

from tests.helpers.subjects import install_real, problems, report

pytestmark = pytest.mark.real_wheels

RUNTIME_13, RUNTIME_12 = "nvidia-cuda-runtime==13.0.96", "nvidia-cuda-runtime-cu12==12.9.79"


def test_both_runtime_majors(tmp_path):
    found = report(install_real(tmp_path, RUNTIME_13))
    assert (found["ok"], found["inferred"], "CUDA 13.0" in found["target"]) == (True, True, True)
    [error] = [
        each for each in report(install_real(tmp_path, RUNTIME_12))["findings"] if each["severity"] == "error"
    ]
    assert (error["check"], error["packages"]) == (
        "cudart",
        ["nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12"],
    )


@pytest.mark.slow
def test_a_cuda_12_mooncake_beside_the_cuda_13_runtime(tmp_path):
    twin = install_real(tmp_path / "twin", RUNTIME_13, "mooncake-transfer-engine-cuda13==0.3.13.post1")
    assert problems(twin, "cudart,linkage,symbols,files") == []
    broken = install_real(tmp_path / "broken", RUNTIME_13, "mooncake-transfer-engine==0.3.7.post2")
    [error] = problems(broken, "cudart,linkage,symbols,files")
    assert (error["check"], error["packages"]) == ("linkage", ["mooncake-transfer-engine"])
    assert "libcudart.so.12" in error["message"]
    assert str(broken / "mooncake/engine.so") in error["files"]
    assert error["fix"].endswith("pip install mooncake-transfer-engine-cuda13")


@pytest.mark.slow
def test_nccl_cu12_beside_nccl_cu13(tmp_path):
    assert problems(install_real(tmp_path, RUNTIME_13, "nvidia-nccl-cu13==2.27.7"), "files") == []
    [error] = problems(install_real(tmp_path, "nvidia-nccl-cu12==2.20.5"), "files")
    assert error["message"].endswith("nvidia-nccl-cu12's copy is on disk")
    assert error["fix"].startswith("pip install --force-reinstall --no-deps nvidia-nccl-cu13==2.27.7")
