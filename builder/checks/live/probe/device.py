"""An allocation and a kernel launch through the driver alone."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from . import Observations

ANSWER = 42
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*

_PTX = f"""\
.version 7.0
.target sm_75
.address_size 64
.visible .entry answer(.param .u64 where)
{{
    .reg .b64 %address;
    .reg .b32 %value;
    ld.param.u64 %address, [where];
    cvta.to.global.u64 %address, %address;
    mov.u32 %value, {ANSWER};
    st.global.u32 [%address], %value;
    ret;
}}
"""


def launch() -> Observations:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        yield "error", str(error)
        return
    device, major, minor, result = c_int(), c_int(), c_int(), c_uint()
    context, module, function, memory = c_void_p(), c_void_p(), c_void_p(), c_uint64()
    parameters = (c_void_p * 1)(ctypes.addressof(memory))
    # Each handle is read when its call is made, after an earlier call has filled it in.
    calls: list[tuple[str, tuple[object, ...]]] = [
        ("cuInit", (0,)),
        ("cuDeviceGet", (byref(device), 0)),
        ("cuDeviceGetAttribute", (byref(major), _MAJOR, device)),
        ("cuDeviceGetAttribute", (byref(minor), _MINOR, device)),
        ("cuDevicePrimaryCtxRetain", (byref(context), device)),
        ("cuCtxSetCurrent", (context,)),
        ("cuMemAlloc_v2", (byref(memory), c_size_t(4))),
        ("cuModuleLoadData", (byref(module), _PTX.encode())),
        ("cuModuleGetFunction", (byref(function), module, b"answer")),
        ("cuLaunchKernel", (function, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)),
        ("cuMemcpyDtoH_v2", (byref(result), memory, c_size_t(4))),
    ]
    for name, arguments in calls:
        status = getattr(driver, name)(*arguments)
        if status:
            text = c_char_p()
            driver.cuGetErrorName(status, byref(text))
            yield "error", f"{name} returned {text.value.decode() if text.value else status}"
            return
    yield "sm", major.value * 10 + minor.value
    yield "error", None if result.value == ANSWER else f"the kernel wrote {result.value}, and not {ANSWER}"
