"""Between a step's arrays at the caller's shapes and the kernels', which have the rows first."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.ir.index_maps import row_major
from pallas_kernels.recurrence.ir.program import Port


def row_shape(port: Port, batch_shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of one row's part of a port's array. An axis that has only rows is left out."""
    shape: list[int | None] = list(port.shape)
    for size, stride in zip(batch_shape, port.row_strides, strict=True):
        if stride:
            axis = next(a for a, unit in enumerate(row_major(port.shape)) if unit <= stride)
            left = (shape[axis] or 1) // size
            shape[axis] = left if left > 1 else None
    return tuple(size for size in shape if size is not None)


def to_rows(array: jax.Array, port: Port, batch_shape: Sequence[int]) -> jax.Array:
    """From `port.shape` to `[B, *row_shape]`. What the rows share is repeated."""
    if has_rows_first(port, batch_shape):
        return array
    factors, axes = _factors(port, batch_shape)
    array = jnp.moveaxis(array.reshape(factors), axes, range(len(axes)))
    present = [
        size if stride else 1 for size, stride in zip(batch_shape, port.row_strides, strict=True)
    ]
    own = row_shape(port, batch_shape)
    return jnp.broadcast_to(array.reshape((*present, *own)), (*batch_shape, *own)).reshape(
        math.prod(batch_shape), *own
    )


def from_rows(array: jax.Array, port: Port, batch_shape: Sequence[int]) -> jax.Array:
    """`to_rows` undone. What the rows share is taken from the first."""
    if has_rows_first(port, batch_shape) and array.shape == port.shape:
        return array
    factors, axes = _factors(port, batch_shape)
    array = array.reshape((*batch_shape, -1))
    for axis in reversed([axis for axis, stride in enumerate(port.row_strides) if not stride]):
        # By a sum, since a sharded axis can't be indexed.
        is_first = jax.lax.broadcasted_iota(jnp.int32, array.shape, axis) == 0
        array = jnp.where(is_first, array, jnp.zeros_like(array)).sum(axis).astype(array.dtype)
    others = [size for axis, size in enumerate(factors) if axis not in axes]
    array = array.reshape((*array.shape[:-1], *others))
    return jnp.moveaxis(array, range(len(axes)), axes).reshape(port.shape)


def has_rows_first(port: Port, batch_shape: Sequence[int]) -> bool:
    """Whether the port's array is `[B, *row_shape]` already."""
    is_first = port.row_strides == (math.prod(port.shape[1:]),)
    return is_first and port.shape[:1] == tuple(batch_shape)


def _factors(port: Port, batch_shape: Sequence[int]) -> tuple[list[int], list[int]]:
    """A shape for the array in which its rows have axes of their own, and those axes."""
    rows = {
        stride: size for size, stride in zip(batch_shape, port.row_strides, strict=True) if stride
    }
    bounds = [math.prod(port.shape)]
    for stride in sorted(rows, reverse=True):
        bounds += [stride * rows[stride], stride]
    factors = [high // low for high, low in itertools.pairwise([*bounds, 1])]
    ranks = sorted(rows, reverse=True)
    return factors, [2 * ranks.index(stride) + 1 for stride in rows]
