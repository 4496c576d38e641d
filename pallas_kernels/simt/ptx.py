"""Inline PTX in a Pallas Mosaic GPU kernel, on one scalar a thread."""

import itertools
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

from pallas_kernels.simt.machine import Buffer, Value

# Mosaic keeps a scalar in one register of each thread and never moves it between threads, so the
# threads are free to hold different values there.
_SCALAR = plgpu.Layout.WG_SPLAT(())
_CONSTRAINTS = {"i1": "b", "i32": "r", "i64": "l", "f32": "f"}


def inline(
    emit: Callable[..., Sequence[ir.Value]], results: Sequence[DTypeLike], *operands: Value | Buffer
) -> list[Value]:
    """Calls `emit` on the operands' MLIR values, with a buffer's address in place of the buffer."""
    types = [plgpu.RefType() if isinstance(x, Buffer) else _SCALAR for x in operands]
    scalars = [plgpu.ShapeDtypeStruct((), np.dtype(dtype), _SCALAR) for dtype in results]

    @plgpu.inline_mgpu(arg_types=types, return_type=scalars)
    def lower(_: Any, *arguments: Any) -> list[mgpu.FragmentedArray]:
        values = emit(*map(_register, arguments))
        return [
            mgpu.FragmentedArray.splat(value, (), is_signed=True if dtype == jnp.int32 else None)
            for value, dtype in zip(values, results, strict=True)
        ]

    return lower(*(x.handle if isinstance(x, Buffer) else x for x in operands))


def ptx(
    text: str, results: Sequence[DTypeLike] = (), *, pure: bool = False, **operands: Any
) -> list[Value]:
    """Runs `text`, in which `$name` stands for an operand and `$out` for the results.

    A Python int becomes an immediate, a list a vector, and a buffer its address. `$out0`, `$out1`
    and so on name single results. Instructions keep their order unless they are `pure`.
    """
    numbers = itertools.count()
    registers: list[Value | Buffer] = []

    def vector(parts: list[str]) -> str:
        return parts[0] if len(parts) == 1 else "{" + ", ".join(parts) + "}"

    def spell(operand: Any) -> str:
        if isinstance(operand, int):
            return str(operand)
        if isinstance(operand, list | tuple):
            return vector([spell(part) for part in operand])
        registers.append(operand)
        return f"${next(numbers)}"

    outputs = [f"${next(numbers)}" for _ in results]
    names = {"out": vector(outputs), **{f"out{i}": name for i, name in enumerate(outputs)}}
    names |= {name: spell(operand) for name, operand in operands.items()}
    assembly = "{ " + string.Template(text).substitute(names) + " }"

    def emit(*values: ir.Value) -> list[ir.Value]:
        types = ["f32" if dtype == jnp.float32 else "i32" for dtype in results]
        constraints = ["=" + _CONSTRAINTS[name] for name in types]
        constraints += [_CONSTRAINTS[str(value.type)] for value in values]
        returned = f"!llvm.struct<({', '.join(types)})>" if types else "!llvm.void"
        result = llvm.inline_asm(
            ir.Type.parse(types[0] if len(types) == 1 else returned),
            values,
            assembly,
            ",".join(constraints),
            has_side_effects=not pure,
            convergent=not pure,
        )
        if len(types) == 1:
            return [result]
        return [llvm.extractvalue(ir.Type.parse(t), result, [i]) for i, t in enumerate(types)]

    return inline(emit, results, *registers)


def _register(argument: Any) -> ir.Value:
    if isinstance(argument, mgpu.FragmentedArray):
        return argument.registers.item()
    address = memref.extract_aligned_pointer_as_index(argument)
    return arith.index_cast(ir.IntegerType.get_signless(64), address)
