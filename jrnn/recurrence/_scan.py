"""The engine that runs any cell anywhere, on `lax.scan`.

It traces the step as the kernels do, picks an arrangement for the machine (`_plan`), fills in the
padding (`_padding`), and runs a plain loop (`_loops`) or one with a faster derivative (`_hoisted`).
"""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrnn.cells._cell import Cell
from jrnn.cells._key import LayerKey
from jrnn.cells._layer import Output, Params, State
from jrnn.cells._precision import cast_floats, state_type
from jrnn.cells._step import take_step
from jrnn.recurrence._devices import on_each_device
from jrnn.recurrence._hoisted import HoistedLoop
from jrnn.recurrence._loops import Operands, plain_loop
from jrnn.recurrence._padding import run_on_zeros, takes_zeros, with_stand_ins
from jrnn.recurrence._plan import plan_for
from jrnn.recurrence._rows import Direction, RowInputs, Step, one_by_one, trace
from jrnn.recurrence._timeline import Timeline
from pallas_kernels.recurrence import NotFusableError
from pallas_kernels.recurrence.frontend.products import find_products, plain_dots

Loop = Callable[[Operands], tuple[State, Output]]


@dataclasses.dataclass(frozen=True)
class ScanEngine:
    """The `Engine` on `lax.scan`."""

    key: LayerKey[Cell]
    dtype: np.dtype

    def __call__(self, directions: list[Direction], xs: jax.Array) -> tuple[list[State], Output]:
        return one_by_one(self._run, directions, xs.astype(self.dtype))

    def _run(self, direction: Direction, xs: jax.Array) -> tuple[State, Output]:
        # Widened outside the loop, so that their gradients are summed over time in the wide type.
        params = cast_floats(direction.params, state_type(self.dtype))
        step = functools.partial(take_step, self.key.layer, self.dtype)
        loop = functools.partial(run_steps, step, direction.reverse)
        return on_each_device(loop, params, (xs, direction.inputs))


def run_steps(
    step: Step, reverse: bool, params: Params, rows: tuple[jax.Array, RowInputs]
) -> tuple[State, Output]:
    """Runs any step over `xs [B, T, D]`, in one direction. `rows` is `(xs, inputs)`."""
    traced = None
    with contextlib.suppress(NotFusableError):  # a step with a side effect is left as it is
        traced = trace(step, params, *rows)
        traced = traced._replace(program=find_products(traced.program, plain_dots(traced.program)))
    xs, inputs = rows
    plan = plan_for(traced and traced.program, xs.shape)
    loop: Loop = functools.partial(plain_loop, step)
    # Of a step that attends to a source, the plain loop keeps less.
    if traced and plan.hoist and all(leaf.ndim <= 2 for leaf in jax.tree.leaves(inputs.context)):
        loop = HoistedLoop.of(traced, loop, by_gate=plan.by_gate) or loop

    run = functools.partial(_run_loop, loop, reverse, plan.unroll)
    if inputs.mask is None:
        return run(params, xs, inputs)
    if takes_zeros(traced, inputs):
        return run_on_zeros(functools.partial(run, params), xs, inputs, reverse=reverse)
    closed_over = traced.closed_over if traced else None
    return run(*with_stand_ins(params, xs, inputs, closed_over, reverse=reverse))


def _run_loop(
    loop: Loop,
    reverse: bool,
    unroll: int,
    params: Params,
    xs: jax.Array,
    inputs: RowInputs,
    stand_in: State | None = None,
) -> tuple[State, Output]:
    xs, extras, mask, resets = _swap_batch_and_time((xs, inputs.extras, inputs.mask, inputs.resets))
    timeline = Timeline(mask, resets, inputs.reset_state, stand_in, reverse, unroll)
    operands = Operands(
        params, xs, inputs.state, timeline, inputs.dropout_mask, extras, inputs.context
    )
    has_leftovers = unroll > 1 and len(xs) % unroll
    state, ys = _in_two_parts(loop, operands) if has_leftovers else loop(operands)
    return state, _swap_batch_and_time(ys)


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
        own_xs, extras = jax.tree.map(operator.itemgetter(steps), (xs, operands.extras))
        part = timeline.part(steps, unroll=unroll)
        state, ys = loop(operands._replace(xs=own_xs, extras=extras, state=state, timeline=part))
        outputs.append(ys)
    return state, jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *outputs[::order])


def _swap_batch_and_time(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), tree)
