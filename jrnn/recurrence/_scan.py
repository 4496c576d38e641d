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
from jrnn.cells._gated import GatedCell
from jrnn.cells._layer import Output, Params, State
from jrnn.cells._precision import cast_floats, state_type
from jrnn.recurrence._devices import on_each_device
from jrnn.recurrence._hoisted import HoistedLoop
from jrnn.recurrence._loops import Operands, plain_loop
from jrnn.recurrence._padding import fill_padding
from jrnn.recurrence._plan import Plan, plan_for
from jrnn.recurrence._rows import RowInputs, one_by_one, step_shapes
from jrnn.recurrence._timeline import Timeline
from jrnn.recurrence._traced_gates import TracedGates, has_gated_step

Loop = Callable[[Operands], tuple[State, Output]]


def run_cells(
    cell: Cell,
    params: tuple[Params, ...],
    xs: jax.Array,
    inputs: tuple[RowInputs, ...],
    reverse: tuple[bool, ...],
    dtype: DTypeLike,
) -> tuple[tuple[State, ...], Output]:
    """The `Engine` on `lax.scan`."""
    return one_by_one(_run_direction, cell, params, xs, inputs, reverse, dtype)


def _run_direction(
    cell: Cell, params: Params, xs: jax.Array, inputs: RowInputs, reverse: bool, dtype: DTypeLike
) -> tuple[State, Output]:
    # Widened outside the loop, so that their gradients are summed over time in the wide type.
    params = cast_floats(params, state_type(dtype))
    loop = functools.partial(_run_rows, cell, reverse, dtype)
    return on_each_device(loop, params, (xs, inputs))


def _run_rows(
    cell: Cell, reverse: bool, dtype: DTypeLike, params: Params, rows: tuple[jax.Array, RowInputs]
) -> tuple[State, Output]:
    params, xs, inputs, stand_in = fill_padding(cell, dtype, params, *rows, reverse=reverse)
    # The plans are made for steps that read x alone.
    plan = plan_for(cell, xs.shape) if inputs.extras is None and inputs.context is None else Plan()
    loop = _choose_loop(cell, dtype, plan, params, xs, inputs)
    xs, extras, mask, resets = _swap_batch_and_time(
        (xs.astype(dtype), inputs.extras, inputs.mask, inputs.resets)
    )
    timeline = Timeline(mask, resets, inputs.reset_state, stand_in, reverse, plan.unroll)
    operands = Operands(
        params, xs, inputs.state, timeline, inputs.dropout_mask, extras, inputs.context
    )
    has_leftovers = plan.unroll > 1 and len(xs) % plan.unroll
    state, ys = _in_two_parts(loop, operands) if has_leftovers else loop(operands)
    return state, _swap_batch_and_time(ys)


def _choose_loop(
    cell: Cell, dtype: DTypeLike, plan: Plan, params: Params, xs: jax.Array, inputs: RowInputs
) -> Loop:
    arguments = step_shapes(params, xs, inputs)
    if plan.hoist and isinstance(cell, GatedCell) and has_gated_step(cell, dtype, arguments):
        return HoistedLoop(cell, TracedGates.of(cell, params, inputs.state), dtype, plan.by_gate)
    return functools.partial(plain_loop, cell, dtype)


def _in_two_parts(loop: Loop, operands: Operands) -> tuple[State, Output]:
    """Runs the steps that fill the unrolled body in one loop, and those left over in another.

    `lax.scan` can take the leftovers itself, but then copies all that the gradient keeps.
    """
    _, xs, state, timeline, *_ = operands
    split = len(xs) - len(xs) % timeline.unroll
    parts = [(slice(split), timeline.unroll), (slice(split, None), 1)]
    order = -1 if timeline.reverse else 1
    outputs = []
    for steps, unroll in parts[::order]:
        part = timeline.part(steps, unroll=unroll)
        state, ys = loop(operands._replace(xs=xs[steps], state=state, timeline=part))
        outputs.append(ys)
    return state, jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *outputs[::order])


def _swap_batch_and_time(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), tree)
