"""The engine that runs any cell anywhere, on `lax.scan`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jrnn.cells._cell import Cell, overrides_step
from jrnn.cells._gated import GatedCell, Weights
from jrnn.cells._layer import Params, State, fresh_state
from jrnn.cells._precision import cast_floats, state_type
from jrnn.recurrence._devices import on_each_device
from jrnn.recurrence._hoisted import HoistedLoop, Operands
from jrnn.recurrence._plan import plan_for
from jrnn.recurrence._steps import gated_step, own_step
from jrnn.recurrence._sweep import Sweep, where_rows
from jrnn.recurrence._timeline import Timeline

Loop = Callable[[jax.Array, State, Timeline], tuple[State, jax.Array]]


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
    xs = xs.astype(dtype) if mask is None else where_rows(mask, xs.astype(dtype), 1)
    fresh = None if sweep.resets is None else fresh_state(cell, xs.shape[:1], state_type(dtype))
    xs, mask, resets = jax.tree.map(_swap_batch_and_time, (xs, mask, sweep.resets))
    timeline = Timeline(mask, resets, fresh, reverse)
    if isinstance(cell, GatedCell) and not overrides_step(cell, GatedCell):
        state, ys = _run_gated(cell, params, xs, sweep, timeline, dtype)
    else:
        state, ys, _ = timeline.scan(own_step(cell, params, dtype), sweep.state, xs)
    return state, _swap_batch_and_time(ys)


def _run_gated(
    cell: GatedCell,
    params: Weights,
    xs: jax.Array,
    sweep: Sweep,
    timeline: Timeline,
    dtype: DTypeLike,
) -> tuple[State, jax.Array]:
    plan = plan_for(xs.shape[0], cell.hidden_size)
    hoisted = None
    if plan.hoist:
        hoisted = HoistedLoop.of(cell, params, sweep.state, dtype, by_gate=plan.by_gate)

    def loop(xs: jax.Array, state: State, timeline: Timeline) -> tuple[State, jax.Array]:
        if hoisted:
            return hoisted(Operands(params, xs, state, sweep.keep, timeline))
        return timeline.scan(gated_step(cell, params, sweep.keep, dtype), state, xs)[:2]

    return _unrolled(loop, xs, sweep.state, timeline, plan.unroll)


def _unrolled(
    loop: Loop, xs: jax.Array, state: State, timeline: Timeline, unroll: int
) -> tuple[State, jax.Array]:
    """Runs the steps that fill an unrolled body in one loop, and those left over in another.

    `lax.scan` can take the leftovers itself, but then copies all that the backward pass keeps.
    """
    if unroll == 1:
        return loop(xs, state, timeline)
    whole = xs.shape[0] // unroll * unroll
    parts = [(slice(whole), unroll)]
    if whole < xs.shape[0]:
        parts.append((slice(whole, None), 1))
    order = -1 if timeline.reverse else 1
    outputs = []
    for steps, factor in parts[::order]:
        state, ys = loop(xs[steps], state, timeline.part(steps, unroll=factor))
        outputs.append(ys)
    return state, jnp.concatenate(outputs[::order])


def _swap_batch_and_time(array: jax.Array) -> jax.Array:
    return jnp.swapaxes(array, 0, 1)
