"""The limits of the card itself: how fast it moves memory, and how fast it multiplies."""

from functools import partial

import jax
import jax.numpy as jnp
from harness import Measure, milliseconds, normal


def copy_job(words: int = 2**28) -> Measure:
    """The bytes that the GPU reads and writes in a millisecond, when it does little else."""
    fill = jax.jit(lambda: jnp.arange(words, dtype=jnp.int32)).lower().compile()
    copy = jax.jit(jnp.negative).lower(fill.out_info).compile()

    def measure() -> dict[str, float]:
        array = fill()
        return {"bytes_per_ms": 2 * array.nbytes / milliseconds(lambda: copy(array))}

    return measure


def matmul_job(dtype: str, size: int = 8192) -> Measure:
    """The operations of a millisecond in XLA's product of two large matrices.

    They are random, as tensor cores run faster on zeros. The rate depends on how they are laid
    out, so this is the better of two layouts.
    """
    matrices = [normal((size, size), seed).astype(dtype) for seed in range(2)]
    products = [jax.jit(each).lower(*matrices).compile() for each in (jnp.inner, jnp.matmul)]

    def measure() -> dict[str, float]:
        on_device = jax.device_put(matrices)
        best = min(milliseconds(partial(multiply, *on_device)) for multiply in products)
        return {"flops_per_ms": 2 * size**3 / best}

    return measure
