"""A stand-in for a collective that awaits its peers: a kernel that holds SMs on its own stream.

JAX has no way to leave a kernel running beside a program, so this calls the CUDA driver.
"""

import contextlib
import ctypes
import time
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

_MAX_DYNAMIC_SHARED_BYTES, _NON_BLOCKING, _MAPPED, _NOT_READY = 8, 1, 2, 600

# Block i sets word i + 1 of `flags`, and then waits until word 0 is set or its time is up.
PTX = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry hold(.param .u64 flags, .param .u64 nanoseconds) {
    .reg .pred waits;
    .reg .u32 block, released;
    .reg .u64 first, own, deadline, now;
    ld.param.u64 first, [flags];
    ld.param.u64 deadline, [nanoseconds];
    mov.u64 now, %globaltimer;
    add.u64 deadline, deadline, now;
    mov.u32 block, %ctaid.x;
    mad.wide.u32 own, block, 4, first;
    st.volatile.global.u32 [own + 4], 1;
    membar.sys;
again:
    nanosleep.u32 100000;
    ld.volatile.global.u32 released, [first];
    mov.u64 now, %globaltimer;
    setp.lt.u64 waits, now, deadline;
    setp.eq.and.u32 waits, released, 0, waits;
    @waits bra again;
    ret;
}
"""


@contextlib.contextmanager
def holding(device, sms, seconds):
    """Holds so many SMs until the context ends, or for `seconds`. Gives `still_holds()`.

    Loading a kernel may wait for the whole GPU, so run each program once beforehand.
    """
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        code = getattr(driver, name)(*arguments)
        assert code == 0, f"{name} gave CUDA error {code}"

    def make(kind, name, *arguments):
        call(name, byref(result := kind()), *arguments)
        return result

    gpu = make(c_int, "cuDeviceGet", device.local_hardware_id)
    call("cuCtxSetCurrent", make(c_void_p, "cuDevicePrimaryCtxRetain", gpu))
    kernel = make(c_void_p, "cuModuleGetFunction", make(c_void_p, "cuModuleLoadData", PTX), b"hold")
    shared_bytes = device.shared_memory_per_block_optin  # so that a block has its SM to itself
    call("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    stream = make(c_void_p, "cuStreamCreate", _NON_BLOCKING)

    memory = make(c_void_p, "cuMemHostAlloc", c_size_t(4 * (1 + sms)), _MAPPED)
    flags = (c_int * (1 + sms)).from_address(memory.value)
    flags[:] = [0] * (1 + sms)
    values = make(c_uint64, "cuMemHostGetDevicePointer_v2", memory, 0), c_uint64(int(seconds * 1e9))
    parameters = (c_void_p * 2)(*map(ctypes.addressof, values))
    call("cuLaunchKernel", kernel, sms, 1, 1, 32, 1, 1, shared_bytes, stream, parameters, None)

    def still_holds():
        return driver.cuStreamQuery(stream) == _NOT_READY

    try:
        while not all(flags[1:]) and still_holds():
            time.sleep(0.001)
        yield still_holds
    finally:
        flags[0] = 1
        call("cuStreamSynchronize", stream)
