"""The limits of the card itself: how fast it moves memory, and how fast it multiplies."""

import jax
import jax.numpy as jnp
from harness import Measure, compile_quickly, milliseconds, normal


def copy_job(words: int = 2**28) -> Measure:
    """The bytes that the GPU reads and writes in a millisecond, when it does little else."""
    fill = jax.jit(lambda: jnp.arange(words, dtype=jnp.int32)).lower().compile()
    copy = jax.jit(jnp.negative).lower(fill.out_info).compile()

    def measure() -> dict[str, float]:
        array = fill()
        return {"bytes_per_ms": 2 * array.nbytes / milliseconds(lambda: copy(array))}

    return measure


def matmul_job(dtype: str, size: int = 8192) -> Measure:
    """The operations of a millisecond in cuBLAS's product of two large matrices.

    They are random, as tensor cores run faster on zeros. Both are summed along their last axis,
    which is the one layout that Hopper's fastest TF32 instructions take.
    """
    matrices = [normal((size, size), seed).astype(dtype) for seed in range(2)]
    multiply = compile_quickly(jnp.inner, *matrices)

    def measure() -> dict[str, float]:
        on_device = jax.device_put(matrices)
        return {"flops_per_ms": 2 * size**3 / milliseconds(lambda: multiply(*on_device))}

    return measure
