"""Between a step's own arrays and the kernels', whose last axis has each head's slices in turn."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.recurrence.program import padded_width
from pallas_kernels.recurrence.tracing.graph import Cut

_MOST_RUNS = 64


def places_of(cut: Cut, alignment: int) -> np.ndarray:
    """Which entry each column holds, `[heads, columns]`, or -1 for padding."""
    padded = [
        np.pad(
            places,
            [(0, 0), (0, padded_width(width, alignment) - places.shape[1])],
            constant_values=-1,
        )
        for places, width in zip(cut.places, cut.widths, strict=True)
    ]
    return np.concatenate(padded, axis=1)


def take(array: jax.Array, places: np.ndarray, axis: int = -1) -> jax.Array:
    """`jnp.take`, with zeros for -1. Runs of places become slices, which XLA fuses or drops."""
    steps = np.diff(places)
    breaks = np.where(places[1:] < 0, steps != 0, (steps != 1) | (places[:-1] < 0))
    runs = np.split(places, np.flatnonzero(breaks) + 1)
    if len(runs) > _MOST_RUNS:
        size = array.shape[axis]
        return jnp.take(array, np.where(places < 0, size, places), axis, mode="fill", fill_value=0)

    def part(run: np.ndarray) -> jax.Array:
        if run[0] >= 0:
            return jax.lax.slice_in_dim(array, run[0], run[-1] + 1, axis=axis)
        shape = list(array.shape)
        shape[axis] = len(run)
        return jnp.zeros(shape, array.dtype)

    return jnp.concatenate(list(map(part, runs)), axis)


def to_columns(array: jax.Array, places: np.ndarray, axes: int) -> jax.Array:
    """An array's entries after its first `axes`, as the kernels hold them."""
    flat = array.reshape(*array.shape[:axes], -1)
    if flat.shape[-1] == 1:
        return jnp.where(places.ravel()[*[None] * axes] < 0, 0, flat)
    return take(flat, places.ravel())


def from_columns(array: jax.Array, places: np.ndarray, shape: Sequence[int]) -> jax.Array:
    """`to_columns` undone, if the columns have every entry of `shape`."""
    columns = np.flatnonzero(places.ravel() >= 0)
    inverse = np.empty(math.prod(shape), int)
    inverse[places.ravel()[columns]] = columns
    return take(array, inverse).reshape(*array.shape[:-1], *shape)


def side_by_side(
    places: np.ndarray, shape: tuple[int, ...], directions: int
) -> tuple[np.ndarray, tuple[int, ...]]:
    """The places and the shape of the directions' arrays, joined on their last axis."""
    if directions == 1:
        return places, shape
    last = shape[-1] if shape else 1
    line, within = np.divmod(places, last)
    joined = [(line * directions + index) * last + within for index in range(directions)]
    return np.where(places < 0, -1, joined), (*shape[:-1], directions * last)
