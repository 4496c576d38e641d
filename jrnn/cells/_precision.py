"""Which type each part of a step is computed in."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrnn import _checks


def is_float(leaf: Any) -> bool:
    """Whether an array holds floating-point numbers."""
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def matmul_type(dtype: DTypeLike | None, *inputs: Any) -> np.dtype:
    """The type of matmul operands and outputs: `dtype`, or else that of `inputs`, promoted."""
    if dtype is not None:
        return _checks.float_type("dtype", dtype)
    types = {leaf.dtype for leaf in jax.tree.leaves(inputs) if is_float(leaf)}
    with jax.numpy_dtype_promotion("standard"):
        return functools.reduce(jnp.promote_types, types)


def state_type(dtype: DTypeLike) -> np.dtype:
    """The type of states, gate arithmetic and accumulation that goes with a matmul type."""
    return np.dtype(np.float64 if jnp.dtype(dtype) == np.float64 else np.float32)


def cast_floats(tree: Any, dtype: DTypeLike) -> Any:
    """Casts the floating-point leaves of a pytree, and leaves the others alone."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_float(leaf) else leaf, tree)


def matmul(x: jax.Array, kernel: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x @ kernel`, with the operands in `dtype` and the result in the state's type."""
    return jnp.dot(x.astype(dtype), kernel.astype(dtype), preferred_element_type=state_type(dtype))


def per_unit(vector: jax.Array, like: jax.Array) -> jax.Array:
    """A vector `[H]` in the shape and type of `like`, `[..., H]`."""
    return jnp.broadcast_to(vector.astype(like.dtype), like.shape)
