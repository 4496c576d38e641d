"""Calls a NumPy function from a compiled JAX program, on the CPU.

`jax.pure_callback` can't serve: inside `custom_partitioning`, where kernels end up under a sharded
`jit`, JAX loses the callback and the process crashes. So this is a handler for XLA's foreign
function interface. The structures are the leading fields of those in `xla/ffi/api/c_api.h`.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax
import numpy as np

_TARGET = "pallas_kernels_host_call"
_METADATA_EXTENSION, _ABORTED = 1, 10

# Nothing tells when a compiled program is dropped, so its functions are kept for good.
_calls: dict[int, Callable[[list[int]], None]] = {}


def host_call(
    function: Callable[[list[np.ndarray]], None],
    inputs: Sequence[jax.Array],
    updated: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """Calls `function` on the bytes of all the arrays, and returns the `updated` and the `outputs`.

    If it raises, so does the program, with the same message: a `JaxRuntimeError` or a `ValueError`.
    """
    arrays: list[Any] = [*inputs, *updated, *outputs]
    first, last = len(inputs), len(inputs) + len(updated)
    sizes = [x.size * x.dtype.itemsize for x in arrays]
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays[first:]]

    def call(addresses: list[int]) -> None:
        del addresses[first:last]  # the updated arrays come again among the results
        pairs = zip(sizes, addresses, strict=True)
        function([np.frombuffer((ctypes.c_byte * n).from_address(at), np.int8) for n, at in pairs])

    _calls[id(call)] = call
    key = np.array([id(call)], np.uint64).view(np.int32)
    aliases = {1 + first + index: index for index in range(len(updated))}
    foreign = jax.ffi.ffi_call(_TARGET, results, input_output_aliases=aliases)
    return list(foreign(key, *inputs, *updated))


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Version = _structure(size=c_size_t, extension=c_void_p, major=c_int, minor=c_int)
_Metadata = _structure(size=c_size_t, version=_Version)
_Extension = _structure(size=c_size_t, type=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_Error = _structure(size=c_size_t, extension=c_void_p, message=c_char_p, code=c_int)
_Api = _structure(
    size=c_size_t,
    extension=c_void_p,
    version=_Version,
    internal=c_void_p,
    create_error=CFUNCTYPE(c_void_p, POINTER(_Error)),
)
_Buffer = _structure(size=c_size_t, extension=c_void_p, dtype=c_int, data=c_void_p)
_Buffers = _structure(
    size=c_size_t, extension=c_void_p, count=c_int64, types=c_void_p, at=POINTER(POINTER(_Buffer))
)
_Frame = _structure(
    size=c_size_t,
    extension=POINTER(_Extension),
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    operands=_Buffers,
    results=_Buffers,
)


@CFUNCTYPE(c_void_p, POINTER(_Frame))
def _handle(pointer: Any) -> int | None:
    frame = pointer[0]
    api = frame.api[0]
    if frame.extension and frame.extension[0].type == _METADATA_EXTENSION:
        frame.extension[0].metadata[0].version = api.version
        return None
    try:
        groups = frame.operands, frame.results
        key, *addresses = (group.at[i][0].data or 0 for group in groups for i in range(group.count))
        _calls[ctypes.c_uint64.from_address(key).value](addresses)
    except BaseException as error:  # ctypes would only print it
        message = f"{type(error).__name__}: {error}".encode()
        return api.create_error(_Error(ctypes.sizeof(_Error), None, message, _ABORTED))
    return None


jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handle), platform="cpu")
