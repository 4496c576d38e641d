"""The engine that runs any cell anywhere, on `lax.scan`.

It picks an arrangement for the machine (`_plan`), fills in the padding (`_padding`), and runs a
plain loop (`_loops`) or one with a faster derivative (`_hoisted`).
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jrnn.cells._cell import Cell
from jrnn.cells._layer import Params, State, fresh_state
from jrnn.cells._precision import cast_floats, state_type
from jrnn.recurrence._devices import on_each_device
from jrnn.recurrence._hoisted import HoistedLoop
from jrnn.recurrence._loops import Operands, gated_loop, own_loop
from jrnn.recurrence._padding import find_stand_in, is_always_finite, without_gradient_unless
from jrnn.recurrence._plan import Plan, is_gated, plan_for
from jrnn.recurrence._sweep import Sweep, where_rows
from jrnn.recurrence._timeline import Timeline
from jrnn.recurrence._traced_gates import TracedGates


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
    loop = functools.partial(_run_rows, cell, reverse, dtype)
    return on_each_device(loop, params, (xs, mask, sweep))


def _run_rows(
    cell: Cell, reverse: bool, dtype: DTypeLike, params: Params, rows: Any
) -> tuple[State, jax.Array]:
    xs, mask, sweep = rows
    steps = xs.shape[1]
    plan = plan_for(cell, steps)
    if plan.unroll > 1 and steps % plan.unroll:
        # lax.scan can take the steps left over, but then copies all that the gradient keeps.
        xs, mask, sweep = _lengthened(xs, mask, sweep, -steps % plan.unroll)

    fresh = None if sweep.resets is None else fresh_state(cell, xs.shape[:1], state_type(dtype))
    keep, stand_in = sweep.keep, None
    if mask is not None and is_always_finite(cell):
        xs = where_rows(mask, xs, 0)
    elif mask is not None:
        (x, stand_in, keep), any_real = find_stand_in(xs, mask, sweep, fresh, reverse=reverse)
        xs = where_rows(mask, xs, x[:, None])
        params = without_gradient_unless(any_real, params)

    xs, mask, resets = jax.tree.map(_swap_batch_and_time, (xs.astype(dtype), mask, sweep.resets))
    timeline = Timeline(mask, resets, fresh, stand_in, reverse, plan.unroll)
    state, ys = _loop(cell, dtype, plan, Operands(params, xs, sweep.state, keep, timeline))
    return state, _swap_batch_and_time(ys[:steps])


def _loop(cell: Cell, dtype: DTypeLike, plan: Plan, operands: Operands) -> tuple[State, jax.Array]:
    if not is_gated(cell):
        return own_loop(cell, dtype, operands)
    if not plan.hoist:
        return gated_loop(cell, dtype, operands)
    gates = TracedGates.of(cell, operands.params, operands.state)
    return HoistedLoop(cell, gates, dtype, plan.by_gate)(operands)


def _lengthened(
    xs: jax.Array, mask: jax.Array | None, sweep: Sweep, extra: int
) -> tuple[jax.Array, jax.Array, Sweep]:
    """Adds `extra` masked steps at the end."""

    def lengthen(array: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(array, shape=(array.shape[0], extra, *array.shape[2:]))
        return jnp.concatenate([array, zeros], axis=1)

    mask = jnp.ones_like(xs, bool, shape=xs.shape[:2]) if mask is None else mask
    xs, mask, resets = jax.tree.map(lengthen, (xs, mask, sweep.resets))
    return xs, mask, dataclasses.replace(sweep, resets=resets)


def _swap_batch_and_time(array: jax.Array) -> jax.Array:
    return jnp.swapaxes(array, 0, 1)
