"""Choices, orderings and running totals, as comparisons and reductions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.recurrence.frontend.expansions.indexing import positions, take_along
from pallas_kernels.recurrence.ir.operations import INTEGER, is_float, register_type

Array = jax.Array


def arg_extreme(is_max: bool, x: Array, *, axes: Sequence[int], index_dtype: Any) -> Array | None:
    """The first NaN, or else the first of the largest or the smallest, as an argmax of int32."""
    [axis] = axes
    if is_max and x.dtype == index_dtype == INTEGER:
        return None
    if x.dtype.itemsize == 8 or x.dtype == np.uint32:
        keys = x == (jnp.max if is_max else jnp.min)(x, axis, keepdims=True)
    else:
        keys = _in_total_order(jnp.where(x == 0, jnp.zeros_like(x), x))
        keys = keys if is_max else ~keys
    keys = jnp.where(jnp.isnan(x), np.iinfo(INTEGER).max, keys.astype(INTEGER))
    return lax.argmax(keys, axis, INTEGER).astype(index_dtype)


def reduce_logical(reduction: Callable[..., Array], x: Array, *, axes: Sequence[int]) -> Array:
    if x.dtype != bool:
        raise NotImplementedError("on the bits of integers")
    return reduction(x.astype(INTEGER), tuple(axes)) != 0


def accumulate(
    combine: Callable[[Array, Array], Array], x: Array, *, axis: int, reverse: bool
) -> Array:
    """Each round doubles the number of entries that a result covers (Hillis and Steele, 1986)."""
    x, size, covered = jnp.flip(x, axis) if reverse else x, x.shape[axis], 1
    while covered < size:
        done, rest = jnp.split(x, [covered], axis)
        earlier = lax.slice_in_dim(x, 0, size - covered, axis=axis)
        x, covered = jnp.concatenate([done, combine(earlier, rest)], axis), 2 * covered
    return jnp.flip(x, axis) if reverse else x


def compare_in_total_order(compare: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    return compare(_in_total_order(x), _in_total_order(y))


def next_after(x: Array, towards: Array) -> Array:
    """Neighbouring floats of one sign have neighbouring bits. Zero takes the goal's sign."""
    integer = np.dtype(f"i{x.dtype.itemsize}")
    bits, goal = (lax.bitcast_convert_type(each, integer) for each in (x, towards))
    sign = integer.type(np.iinfo(integer).min)
    size, goal_size = bits & ~sign, goal & ~sign
    grows = ((bits ^ goal) >= 0) & (goal_size > size)
    moved = jnp.where(size == 0, goal & sign | 1, jnp.where(grows, bits + 1, bits - 1))
    moved = jnp.where((bits == goal) | (size | goal_size == 0), goal, moved)
    is_nan = jnp.isnan(x) | jnp.isnan(towards)
    return jnp.where(is_nan, jnp.nan, lax.bitcast_convert_type(moved, x.dtype))


def sort(*arrays: Array, dimension: int, num_keys: int) -> list[Array]:
    """Always stable. The two zeros are equal, and NaN comes last."""

    def as_key(x: Array) -> Array:
        if is_float(x):
            x = jnp.where(jnp.isnan(x), jnp.nan, jnp.where(x == 0, 0, x))
        return _in_total_order(x)

    order = _order(list(map(as_key, arrays[:num_keys])), dimension, arrays[0].shape[dimension])
    return [take_along(x, order, dimension) for x in arrays]


def top_k(x: Array, *, k: int, axis: int = -1) -> list[Array]:
    order = _order([~_in_total_order(x)], axis % x.ndim, k)
    return [take_along(x, order, axis % x.ndim), order]


def _order(keys: Sequence[Array], axis: int, count: int) -> Array:
    """The indices of the `count` smallest entries. An entry's rank is how many come before it."""
    shape = *keys[0].shape[: axis + 1], *keys[0].shape[axis:]
    comes_first = positions(shape, axis) < positions(shape, axis + 1)
    for key in reversed(keys):
        other, own = jnp.expand_dims(key, axis + 1), jnp.expand_dims(key, axis)
        comes_first = jnp.where(comes_first, other <= own, other < own)
    ranks = jnp.expand_dims(comes_first.sum(axis, dtype=INTEGER), axis + 1)
    shape = *shape[: axis + 1], count, *shape[axis + 2 :]
    has_rank = ranks == positions(shape, axis + 1)
    return jnp.where(has_rank, positions(shape, axis), 0).sum(axis, dtype=INTEGER)


def _in_total_order(x: Array) -> Array:
    """Integers that are ordered as IEEE 754's `totalOrder` orders these numbers."""
    if not is_float(x):
        return x if x.dtype != bool else x.astype(INTEGER)
    x = x.astype(register_type(x.dtype))
    bits = lax.bitcast_convert_type(x, f"i{x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
