"""The engine that runs any cell anywhere, on `lax.scan`.

It picks an arrangement for the machine (`_plan`), fills in the padding (`_padding`), and runs a
plain loop (`_loops`) or one with a faster derivative (`_hoisted`).
"""

import functools
from collections.abc import Callable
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

Loop = Callable[[Operands], tuple[State, jax.Array]]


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
    plan = plan_for(cell, xs.shape)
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
    operands = Operands(params, xs, sweep.state, keep, timeline)
    loop = _choose_loop(cell, dtype, plan, operands)
    has_leftovers = plan.unroll > 1 and len(xs) % plan.unroll
    state, ys = _in_two_parts(loop, operands) if has_leftovers else loop(operands)
    return state, _swap_batch_and_time(ys)


def _choose_loop(cell: Cell, dtype: DTypeLike, plan: Plan, operands: Operands) -> Loop:
    if not is_gated(cell):
        return functools.partial(own_loop, cell, dtype)
    if not plan.hoist:
        return functools.partial(gated_loop, cell, dtype)
    gates = TracedGates.of(cell, operands.params, operands.state)
    return HoistedLoop(cell, gates, dtype, plan.by_gate)


def _in_two_parts(loop: Loop, operands: Operands) -> tuple[State, jax.Array]:
    """Runs the steps that fill the unrolled body in one loop, and those left over in another.

    `lax.scan` can take the leftovers itself, but then copies all that the gradient keeps.
    """
    _, xs, state, _, timeline = operands
    split = len(xs) - len(xs) % timeline.unroll
    parts = [(slice(split), timeline.unroll), (slice(split, None), 1)]
    order = -1 if timeline.reverse else 1
    outputs = []
    for steps, unroll in parts[::order]:
        part = timeline.part(steps, unroll=unroll)
        state, ys = loop(operands._replace(xs=xs[steps], state=state, timeline=part))
        outputs.append(ys)
    return state, jnp.concatenate(outputs[::order])


def _swap_batch_and_time(array: jax.Array) -> jax.Array:
    return jnp.swapaxes(array, 0, 1)
