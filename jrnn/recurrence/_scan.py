"""The engine that runs any cell anywhere, on `lax.scan`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jrnn import _checks
from jrnn.cells._cell import Cell, overrides_step
from jrnn.cells._gated import GatedCell, hidden_of
from jrnn.cells._layer import Params, State, fresh_state, takes_dtype
from jrnn.cells._precision import cast_floats, state_type
from jrnn.recurrence._devices import on_each_device, varying_alike
from jrnn.recurrence._sweep import Sweep, where_rows


def run_cell(
    cell: Cell,
    params: Params,
    xs: jax.Array,
    mask: jax.Array | None,
    sweep: Sweep,
    *,
    reverse: bool,
    dtype: DTypeLike,
) -> tuple[State, jax.Array]:
    """Runs a cell over `xs [B, T, D]`, skipping the steps where `mask [B, T]` is False."""
    # Widened outside the loop, so that their gradients are summed over time in the wide type.
    params = cast_floats(params, state_type(dtype))
    loop = functools.partial(_loop, cell, reverse, dtype)
    return on_each_device(loop, params, (xs, mask, sweep))


def _loop(
    cell: Cell, reverse: bool, dtype: DTypeLike, params: Params, rows: Any
) -> tuple[State, jax.Array]:
    xs, mask, sweep = rows

    def body(state: State, inputs: Any) -> tuple[State, jax.Array]:
        x, real, reset = inputs
        if reset is not None:
            state = where_rows(reset, fresh_state(cell, reset.shape, state_type(dtype)), state)
        if real is None:
            return _step(cell, params, state, x, sweep.keep, dtype)
        # A masked step is computed and dropped. Its gradient is zero only if it stays finite, and
        # ones are safer than zeros in a step that divides by x or takes its logarithm.
        new_state, y = _step(cell, params, state, where_rows(real, x, 1), sweep.keep, dtype)
        return where_rows(real, new_state, state), where_rows(real, y, 0)

    inputs = jax.tree.map(_swap_batch_and_time, (xs.astype(dtype), mask, sweep.resets))
    state, ys = jax.lax.scan(body, sweep.state, inputs, reverse=reverse)
    return state, _swap_batch_and_time(ys)


def _step(
    cell: Cell, params: Params, state: State, x: jax.Array, keep: jax.Array | None, dtype: DTypeLike
) -> tuple[State, jax.Array]:
    name = type(cell).__name__
    if isinstance(cell, GatedCell) and not overrides_step(cell, GatedCell):
        h = hidden_of(state) if keep is None else hidden_of(state) * keep
        new_state = cell._advance(params, state, cell._from_input(params, x, dtype), h, dtype)
        new_state = _like(state, new_state, f"{name}.gates()")
        return new_state, hidden_of(new_state).astype(dtype)

    result = cell.step(params, state, x, **({"dtype": dtype} if takes_dtype(cell.step) else {}))
    output = jax.ShapeDtypeStruct((x.shape[0], cell.output_size), dtype)
    return _like((state, output), result, f"{name}.step()")


def _like(expected: Any, result: Any, source: str) -> Any:
    """What a cell returned, in the types of `expected`, if it has that structure and shape."""
    template = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), expected)
    fix = "A step keeps the layout of initial_state, and its output has output_size units."
    result = _checks.tree(source, result, template, "the next step", fix)
    result = jax.tree.map(
        lambda leaf, like: leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype),
        result,
        template,
    )
    return varying_alike((result, expected))[0]


def _swap_batch_and_time(array: jax.Array) -> jax.Array:
    return jnp.swapaxes(array, 0, 1)
