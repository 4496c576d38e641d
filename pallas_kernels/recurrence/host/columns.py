"""Between a row's own arrays and the kernels', whose last axis has each head's slices in turn."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.recurrence.ir.index_maps import IndexMap, without_repeats
from pallas_kernels.recurrence.planning.kernel import Kernel, padded_width

_MOST_RUNS = 64


def entries_of(maps: Sequence[IndexMap], widths: Sequence[int], kernel: Kernel) -> np.ndarray:
    """Which entry of its array each column holds, `[heads, columns]`, or -1 for padding."""
    parts = []
    for indices, width in zip(maps, widths, strict=True):
        part = np.full((kernel.heads, padded_width(width, kernel.numerics.alignment)), -1)
        part[:, : max(width, 1)] = indices.positions().reshape(-1, max(width, 1))
        parts.append(part)
    return np.concatenate(parts, axis=1)


def take(array: jax.Array, entries: np.ndarray, axis: int = -1) -> jax.Array:
    """`jnp.take`, with zeros for -1. Runs of entries become slices, which XLA fuses or drops."""
    steps = np.diff(entries)
    breaks = np.where(entries[1:] < 0, steps != 0, (steps != 1) | (entries[:-1] < 0))
    if breaks.sum() >= _MOST_RUNS:
        outside = np.where(entries < 0, array.shape[axis], entries)
        return jnp.take(array, outside, axis, mode="fill", fill_value=0)

    def part(run: np.ndarray) -> jax.Array:
        if run[0] >= 0:
            return jax.lax.slice_in_dim(array, run[0], run[-1] + 1, axis=axis)
        shape = list(array.shape)
        shape[axis] = len(run)
        return jnp.zeros(shape, array.dtype)

    return jnp.concatenate(list(map(part, np.split(entries, np.flatnonzero(breaks) + 1))), axis)


def read_through(array: jax.Array, indices: IndexMap) -> jax.Array:
    """A view of an array's last axis. What it repeats is broadcast, which costs XLA no loads."""
    sizes = [size if stride else 1 for size, stride in indices.axes]
    distinct = take(array, without_repeats(indices).positions())
    leading = array.shape[:-1]
    repeated = jnp.broadcast_to(distinct.reshape((*leading, *sizes)), (*leading, *indices.sizes))
    return repeated.reshape(*leading, -1)


def to_columns(array: jax.Array, entries: np.ndarray, axes: int) -> jax.Array:
    """An array's entries after its first `axes`, as the kernels hold them."""
    flat = array.reshape(*array.shape[:axes], -1)
    if flat.shape[-1] == 1:
        return jnp.where(entries.ravel()[*[None] * axes] < 0, 0, flat)
    return take(flat, entries.ravel())


def from_columns(array: jax.Array, entries: np.ndarray, shape: Sequence[int]) -> jax.Array:
    """`to_columns` undone, if the columns have every entry of `shape`."""
    columns = np.flatnonzero(entries.ravel() >= 0)
    inverse = np.empty(math.prod(shape), int)
    inverse[entries.ravel()[columns]] = columns
    return take(array, inverse).reshape(*array.shape[:-1], *shape)


def joined_shape(shape: tuple[int, ...], directions: int) -> tuple[int, ...]:
    """That of the directions' arrays, joined on their last axis. Numbers become a vector."""
    return shape if directions == 1 else (*shape[:-1], directions * math.prod(shape[-1:]))


def side_by_side(entries: np.ndarray, shape: tuple[int, ...], directions: int) -> np.ndarray:
    """Where each direction's entries lie in that joined array."""
    last = math.prod(shape[-1:])
    line, within = np.divmod(entries, last)
    joined = [(line * directions + index) * last + within for index in range(directions)]
    return np.where(entries < 0, -1, joined)
