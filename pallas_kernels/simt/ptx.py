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

from pallas_kernels.simt.machine import Global, Value

# Mosaic keeps a scalar in one register of each thread and never moves it between threads, so the
# threads are free to hold different values there.
_SCALAR = plgpu.Layout.WG_SPLAT(())
_CONSTRAINTS = {"i1": "b", "i32": "r", "i64": "l", "f32": "f"}


def inline(
    emit: Callable[..., Sequence[ir.Value]], results: Sequence[DTypeLike], *operands: Value | Global
) -> list[Value]:
    """Calls `emit` on the operands' MLIR values. An address comes without its constant offset."""
    types = [_address_type(x) if isinstance(x, Global) else _SCALAR for x in operands]
    scalars = [plgpu.ShapeDtypeStruct((), np.dtype(dtype), _SCALAR) for dtype in results]

    @plgpu.inline_mgpu(arg_types=types, return_type=scalars)
    def lower(_: Any, *arguments: Any) -> list[mgpu.FragmentedArray]:
        values = emit(*(_address(*x) if isinstance(x, tuple) else _register(x) for x in arguments))
        return [
            mgpu.FragmentedArray.splat(value, (), is_signed=True if dtype == jnp.int32 else None)
            for value, dtype in zip(values, results, strict=True)
        ]

    def parts(address: Global) -> tuple[Any, Value, Value]:
        return address.buffer.handle, jnp.asarray(address.row), jnp.asarray(address.column)

    return lower(*(parts(x) if isinstance(x, Global) else x for x in operands))


def ptx(
    text: str, results: Sequence[DTypeLike] = (), *, pure: bool = False, **operands: Any
) -> list[Value]:
    """Runs `text`, in which `$name` stands for an operand and `$out` for the results.

    A Python int becomes an immediate, and a list a vector. `$out0`, `$out1`
    and so on name single results. Instructions keep their order unless they are `pure`.
    """
    numbers = itertools.count()
    registers: list[Value | Global] = []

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
        inline_asm: Any = llvm.inline_asm  # its signature differs between releases
        result = inline_asm(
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


def _address_type(address: Global) -> tuple[Any, ...]:
    # From JAX 0.12 on, a kernel must declare that it doesn't write to its inputs.
    access: Any = {"write": address.buffer.writable} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(**access), _SCALAR, _SCALAR


def _register(scalar: mgpu.FragmentedArray) -> ir.Value:
    return scalar.registers.item()


def _address(ref: Any, row: mgpu.FragmentedArray, column: mgpu.FragmentedArray) -> ir.Value:
    """Computed outside the assembly, where the compiler can share it and take it out of loops."""
    wide, size = ir.IntegerType.get_signless(64), mgpu.bytewidth(ref.type.element_type)
    address = arith.index_cast(wide, memref.extract_aligned_pointer_as_index(ref))
    for index, stride in (column, size), (row, size * ref.type.shape[-1]):
        offset = arith.muli(arith.extui(wide, _register(index)), mgpu.c(stride, wide))
        address = arith.addi(address, offset)
    return address
