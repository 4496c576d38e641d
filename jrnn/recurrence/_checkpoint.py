"""Runs either engine chunk by chunk, so that the backward pass keeps just one state a chunk.

Chunks are gathered from the inputs and added into the outputs where those lie. Nothing of the
sequence's whole length is padded or transposed, and the transposes of both operations work in
place too. When the chunks don't divide the sequence, the last overlaps the one before it, with the
shared steps masked.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jrnn import _checks
from jrnn._pytrees import where
from jrnn.cells._layer import Output, Params, State
from jrnn.cells._precision import cast_floats, state_type
from jrnn.recurrence._devices import on_each_device
from jrnn.recurrence._rows import Direction, Engine, RowInputs, one_by_one, zero_outputs

_IN_BOUNDS: dict[str, Any] = {
    "indices_are_sorted": True,
    "unique_indices": True,
    "mode": "promise_in_bounds",
}


def in_chunks(engine: Engine, size: int, dtype: DTypeLike) -> Engine:
    """`engine`, one direction after the other, recomputed `size` steps at a time for a gradient."""
    return functools.partial(one_by_one, functools.partial(_run_in_chunks, engine, size, dtype))


def _run_in_chunks(
    engine: Engine, size: int, dtype: DTypeLike, direction: Direction, xs: jax.Array
) -> tuple[State, Output]:
    steps = _checks.fixed_size("checkpoint_every", "T", xs.shape[1])
    size, reverse = min(size, steps), direction.reverse

    def start_of(done: jax.Array) -> jax.Array:
        return jnp.maximum(steps - size - done, 0) if reverse else done.clip(max=steps - size)

    def loop(params: Params, rows: tuple[jax.Array, RowInputs]) -> tuple[State, Output]:
        xs, inputs = rows

        def new_steps(done: jax.Array) -> jax.Array:
            """`[B, size]`, False where a chunk overlaps the one before it."""
            times = start_of(done) + jnp.arange(size, dtype=done.dtype)
            new = times < steps - done if reverse else times >= done
            return jnp.broadcast_to(new, (xs.shape[0], size))

        def run_chunk(state: State, done: jax.Array) -> tuple[State, Output]:
            window = functools.partial(_window, start=start_of(done), size=size)
            chunk, mask, resets, extras = jax.tree.map(
                window, (xs, inputs.mask, inputs.resets, inputs.extras)
            )
            if steps % size:
                new = new_steps(done)
                mask = new if mask is None else mask & new
                resets = None if resets is None else resets & new
            own = dataclasses.replace(inputs, state=state, mask=mask, resets=resets, extras=extras)
            [state], outputs = engine([Direction(params, own, None, reverse)], chunk)
            return state, outputs

        def body(carry: Any, done: jax.Array) -> tuple[Any, None]:
            state, ys = carry
            state, outputs = jax.checkpoint(run_chunk, prevent_cse=False)(state, done)
            write = functools.partial(_write_window, start=start_of(done), new=new_steps(done))
            return (state, jax.tree.map(write, ys, outputs)), None

        steps_done = jnp.arange(0, steps, size, dtype=jnp.int32)
        _, outputs = jax.eval_shape(run_chunk, inputs.state, steps_done[0])
        return lax.scan(body, (inputs.state, zero_outputs(xs, outputs)), steps_done)[0]

    params = cast_floats(direction.params, state_type(dtype))  # gradients add up over the chunks
    return on_each_device(loop, params, (xs, direction.inputs))


def _window(array: jax.Array, start: jax.Array, size: int) -> jax.Array:
    """`array[:, start : start + size]`."""
    axes = lax.GatherDimensionNumbers(tuple(range(array.ndim)), (), (0, 1))
    shape = (array.shape[0], size, *array.shape[2:])
    return lax.gather(array, _corner(start), axes, shape, **_IN_BOUNDS)


def _write_window(
    array: jax.Array, window: jax.Array, start: jax.Array, new: jax.Array
) -> jax.Array:
    """`array` with the `new` steps of `window` from `start` on. Its other steps are zero."""
    if not jnp.issubdtype(array.dtype, jnp.number):  # booleans and keys can't be added
        window = where(new, window, _window(array, start, window.shape[1]))
        return lax.dynamic_update_slice_in_dim(array, window, start, axis=1)
    axes = lax.ScatterDimensionNumbers(tuple(range(array.ndim)), (), (0, 1))
    return lax.scatter_add(array, _corner(start), window, axes, **_IN_BOUNDS)


def _corner(start: jax.Array) -> jax.Array:
    """Row 0 is spelled out, since XLA transposes an array whose indexed axes don't come first."""
    return jnp.stack([jnp.zeros_like(start), start])
