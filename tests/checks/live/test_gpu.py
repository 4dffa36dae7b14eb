"""--gpus with no GPU at hand: the driver is a C program that checks each call's arguments."""

import pytest

from builder.engine import containers
from builder.errors import BadInput, EngineError
from tests.helpers.live import only
from tests.helpers.wheels import shared_library

pytestmark = pytest.mark.engine

DRIVER = """
typedef unsigned long long pointer;
static unsigned memory;
static void *current;
#define HANDLE(n) ((void *)(0x700000000000ull + n))
int cuInit(unsigned flags) { return STATUS; }
int cuDeviceGet(int *device, int number) { *device = 3; return number; }
int cuDeviceGetAttribute(int *out, int name, int device) { *out = name == 75 ? 10 : 3; return device != 3; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = HANDLE(1); return device != 3; }
int cuCtxSetCurrent(void *context) { current = context; return 0; }
int cuMemAlloc_v2(pointer *at, unsigned long size) { *at = (pointer)&memory; return current != HANDLE(1); }
int cuModuleLoadData(void **module, const char *ptx) { *module = HANDLE(2); return ptx[0] != '.'; }
int cuModuleGetFunction(void **f, void *module, char *name) { *f = HANDLE(3); return module != HANDLE(2); }
int cuLaunchKernel(void *f, int a, int b, int c, int x, int y, int z, int shared, void *stream, pointer **p,
                   void **extra) {
    *(unsigned *)*p[0] = 42;
    return f != HANDLE(3) || a * b * c * x * y * z != 1 || stream || extra;
}
int cuMemcpyDtoH_v2(unsigned *to, pointer from, long size) { *to = *(unsigned *)from; return size != 4; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_NO_DEVICE"; return 0; }
"""


@pytest.fixture
def with_driver(sample, monkeypatch):
    """The engine is not asked for a device, and the image has the driver where a GPU host would put it."""
    monkeypatch.setattr(containers, "gpu_requests", lambda gpus: None)

    def image(status):
        driver = shared_library("libcuda.so.1", source=DRIVER.replace("STATUS", str(status)))
        return sample.changed(files={"/usr/local/nvidia/lib64/libcuda.so.1": driver})

    return image


def test_a_launch_is_reported_and_then_the_stack_is_tried(with_driver):
    ran, torch = with_driver(0).check("driver", gpus="all")
    assert (ran.severity, ran.message) == ("note", "a kernel ran on a GPU that is sm_103")
    assert (torch.check, torch.severity, torch.packages) == ("driver", "error", ("torch",))
    assert "has no attribute 'ones'" in torch.message


@pytest.mark.slow
def test_a_driver_that_fails_is_named_with_its_call(with_driver):
    finding = only(with_driver(100).check("driver", gpus="all"))
    assert finding.message.endswith("cuInit returned CUDA_ERROR_NO_DEVICE")


def test_the_stub_never_passes_for_a_gpu(sample, with_driver):
    assert "libcuda.so.1: cannot open" in only(sample.check("driver", gpus="all")).message


@pytest.mark.slow
def test_an_engine_that_has_no_such_gpu_says_so_and_keeps_no_container(sample):
    with pytest.raises(EngineError, match="cannot give a container a GPU"):
        sample.check("driver", gpus="device=GPU-absent")
    assert not sample.engine.client.containers.list(
        all=True, filters={"ancestor": sample.image, "status": "created"}
    )
    with pytest.raises(BadInput, match="use all, a count"):
        sample.check("driver", gpus="some")
