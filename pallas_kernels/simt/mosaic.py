"""Launches a thread's program as a Pallas Mosaic GPU kernel."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref

from pallas_kernels.simt.grid import Grid
from pallas_kernels.simt.hardware import Hardware
from pallas_kernels.simt.machine import WARPGROUP, Buffer
from pallas_kernels.simt.mlir import as_function
from pallas_kernels.simt.program import LONG, Value, record
from pallas_kernels.target import Target


def run(
    body: Callable[..., None],
    grid: Grid,
    target: Target,
    inputs: list[jax.Array],
    updated: list[jax.Array],
    outputs: list[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """Launches `body(machine, buffers)`, and returns the `updated` arrays and the `outputs`."""
    arrays: list[Any] = [*inputs, *updated, *outputs]

    def thread(shared: Value, *addresses: Value) -> None:
        pairs = enumerate(zip(addresses, arrays, strict=True))
        buffers = [Buffer(at, x.shape, x.dtype, i >= len(inputs)) for i, (at, x) in pairs]
        body(Hardware(grid, target, shared), buffers)

    program, _ = record(thread, [LONG] * (1 + len(arrays)))
    return _launch(as_function(program), grid, tuple(outputs), inputs, updated)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _launch(
    program: str,
    grid: Grid,
    outputs: Sequence[jax.ShapeDtypeStruct],
    inputs: list[jax.Array],
    updated: list[jax.Array],
) -> list[jax.Array]:
    """Under `jit`, equal kernels are lowered and compiled once, as those of equal layers are."""
    inputs, updated = _fence(inputs), _fence(updated)

    def call(updated_refs: Sequence[Any]) -> Sequence[jax.Array]:
        def kernel(*refs: Any) -> None:
            given, (*results, shared) = refs[: len(inputs)], refs[len(inputs) :]
            writable = [True] + [False] * len(given) + [True] * (len(updated) + len(results))
            inline = plgpu.inline_mgpu(arg_types=list(map(_reference_type, writable)))
            inline(functools.partial(_insert, program))(shared, *given, *updated_refs, *results)

        cluster: Any = {"cluster": (grid.cluster,), "cluster_names": ("peer",)}
        return plgpu.kernel(
            kernel,
            out_type=list(outputs),
            scratch_types=[plgpu.SMEM((max(grid.shared_words, 1),), jnp.int32)],
            grid=(grid.blocks // grid.cluster,),
            grid_names=("cluster",),
            num_threads=grid.threads // WARPGROUP,
            thread_name="warpgroup",
            kernel_name=grid.name,
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                unsafe_no_auto_barriers=True,
                reduction_scratch_bytes=0,
            ),
            **(cluster if grid.cluster > 1 else {}),
        )(*inputs)

    def call_in_place(refs: Any) -> None:
        for ref, result in zip(refs[1], call(refs[0]), strict=True):
            ref[...] = result

    if not updated:
        return _fence(call([]))
    placeholders = [jnp.zeros(output.shape, output.dtype) for output in outputs]
    updated, results = pl.run_state(call_in_place)((updated, placeholders))
    return _fence([*updated, *results])


def _reference_type(writable: bool) -> Any:
    # From JAX 0.12 on, a kernel must declare that it doesn't write to its inputs.
    access: Any = {"write": writable} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(**access)


def _insert(program: str, _: Any, *refs: ir.Value) -> None:
    """Moves the program's instructions into the kernel, with the arrays' addresses as arguments."""
    module = ir.Module.parse(program)
    block = module.body.operations[0].regions[0].blocks[0]
    for argument, ref in zip(block.arguments, refs, strict=True):
        pointer = memref.extract_aligned_pointer_as_index(ref)
        argument.replace_all_uses_with(arith.index_cast(argument.type, pointer))
    *instructions, _ = block.operations
    for instruction in instructions:
        ir.InsertionPoint.current.block.append(instruction)
    _name_module(f"jrnn_{zlib.crc32(program.encode()):08x}")


def _name_module(name: str) -> None:
    """Gives the kernel's module a name for dumps, or Mosaic would number the modules as they come.

    The name is part of every cache's key. With a number, a program would be found in JAX's
    persistent cache only if the same kernels had been lowered before it.
    """
    operation = ir.InsertionPoint.current.block.owner.operation
    while operation.parent is not None:
        operation = operation.parent
    operation.attributes["mosaic_gpu.dump_basename"] = ir.StringAttr.get(name)


def _fence(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Keeps XLA from fusing a kernel with a slice that feeds it, or an update that it feeds.

    In JAX 0.11.2, such a fusion forgets which results share an operand's memory, and leaves them
    undefined. It also passes the slice where it lies, and Mosaic refuses an address that is no
    multiple of 256. XLA looks through a barrier on a tuple, so each array has its own.
    """
    return [lax.optimization_barrier(array) for array in arrays]
