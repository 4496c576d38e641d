"""Runs either engine chunk by chunk, so that the backward pass keeps just one state a chunk.

Chunks are gathered from the inputs and added into the outputs where those lie. Nothing of the
sequence's whole length is padded or transposed, and the transposes of both operations work in
place too. When the chunks don't divide the sequence, the last overlaps the one before it, with the
shared steps masked.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jrnn import _checks
from jrnn.cells._layer import Params, State
from jrnn.recurrence._devices import on_each_device
from jrnn.recurrence._sweep import Sweep

Engine = Callable[[Params, jax.Array, jax.Array | None, Sweep], tuple[State, jax.Array]]

_IN_BOUNDS: dict[str, Any] = {
    "indices_are_sorted": True,
    "unique_indices": True,
    "mode": "promise_in_bounds",
}


def run_in_chunks(
    engine: Engine,
    params: Params,
    xs: jax.Array,
    mask: jax.Array | None,
    sweep: Sweep,
    *,
    reverse: bool,
    size: int,
) -> tuple[State, jax.Array]:
    """`engine(params, xs, mask, sweep)`, recomputed `size` steps at a time for the gradient."""
    steps = _checks.fixed_size("checkpoint_every", "T", xs.shape[1])
    size = min(size, steps)

    def loop(params: Params, rows: Any) -> tuple[State, jax.Array]:
        xs, mask, sweep = rows

        def start_of(done: jax.Array) -> jax.Array:
            return jnp.maximum(steps - size - done, 0) if reverse else done.clip(max=steps - size)

        def run_chunk(state: State, done: jax.Array) -> tuple[State, jax.Array]:
            start = start_of(done)
            chunk, real, resets = jax.tree.map(
                lambda array: _window(array, start, size), (xs, mask, sweep.resets)
            )
            if steps % size:
                times = start + jnp.arange(size, dtype=start.dtype)
                new = times < steps - done if reverse else times >= done
                new = jnp.broadcast_to(new, chunk.shape[:2])
                real = new if real is None else real & new
                resets = None if resets is None else resets & new
            return engine(
                params, chunk, real, dataclasses.replace(sweep, state=state, resets=resets)
            )

        def body(carry: Any, done: jax.Array) -> tuple[Any, None]:
            state, ys = carry
            state, outputs = jax.checkpoint(run_chunk, prevent_cse=False)(state, done)
            return (state, _add_window(ys, start_of(done), outputs)), None

        steps_done = jnp.arange(0, steps, size, dtype=jnp.int32)
        _, outputs = jax.eval_shape(run_chunk, sweep.state, steps_done[0])
        ys = jnp.zeros_like(xs, outputs.dtype, shape=(xs.shape[0], steps, outputs.shape[-1]))
        return lax.scan(body, (sweep.state, ys), steps_done)[0]

    return on_each_device(loop, params, (xs, mask, sweep))


def _window(array: jax.Array, start: jax.Array, size: int) -> jax.Array:
    """`array[:, start : start + size]`."""
    axes = lax.GatherDimensionNumbers(tuple(range(array.ndim)), (), (0, 1))
    shape = (array.shape[0], size, *array.shape[2:])
    return lax.gather(array, _corner(start), axes, shape, **_IN_BOUNDS)


def _add_window(array: jax.Array, start: jax.Array, window: jax.Array) -> jax.Array:
    """`array` with `window` added to the steps from `start` on."""
    axes = lax.ScatterDimensionNumbers(tuple(range(array.ndim)), (), (0, 1))
    return lax.scatter_add(array, _corner(start), window, axes, **_IN_BOUNDS)


def _corner(start: jax.Array) -> jax.Array:
    """Row 0 is spelled out, since XLA transposes an array whose indexed axes don't come first."""
    return jnp.stack([jnp.zeros_like(start), start])
