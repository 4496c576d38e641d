"""The plain loop, which takes any whole step at a time."""

from typing import Any, NamedTuple

import jax

from jrnn._varying import varying_alike
from jrnn.cells._layer import Output, Params, State
from jrnn.recurrence._rows import Step
from jrnn.recurrence._timeline import Timeline, recomputed


class Operands(NamedTuple):
    """What a loop runs on. `xs` and the arrays of `extras` are `[T, B, ...]`."""

    params: Params
    xs: jax.Array
    state: State
    timeline: Timeline
    dropout_mask: jax.Array | None
    extras: Any
    context: Any


def plain_loop(take_step: Step, operands: Operands) -> tuple[State, Output]:
    """The last state, and the outputs `[T, B, ...]`."""
    params, xs, state, timeline, dropout_mask, extras, context = operands

    def step(state: State, at_step: tuple[jax.Array, Any]) -> tuple[State, Output, None]:
        result = take_step(params, state, *at_step, context, dropout_mask)
        (state, output), _ = varying_alike((result, state))
        return state, output, None

    if context is not None:
        # A step that reads a whole context, as attention does, has large elementwise values. The
        # backward pass computes them again from the products, which are all that it keeps.
        step = recomputed(step, policy=jax.checkpoint_policies.dots_saveable)
    return timeline.scan(step, state, (xs, extras), fenced=True)[:2]
