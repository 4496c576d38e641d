"""The loop over time, and what masks and resets do to the state between its steps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jrnn._pytrees import where
from jrnn.cells._layer import Output, State

# From a state and one step's inputs to the new state, the output, and anything else to be kept.
Step = Callable[[State, Any], tuple[State, Output, Any]]

# Marks a part of a step that the backward pass computes again, so that only its arguments are kept.
recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Timeline:
    """Everything about a loop but its step.

    Attributes:
        real: `[T, B]`, False at the steps whose results are dropped.
        resets: `[T, B]`, True where the state becomes `reset_state` just before the step.
        reset_state: What resets return to, if there are any.
        stand_in: The state that a dropped step starts from, if not from the row's own.
        reverse: Whether the steps run last to first.
        unroll: The number of steps in the loop's body.
    """

    real: jax.Array | None
    resets: jax.Array | None
    reset_state: State | None
    stand_in: State | None
    reverse: bool = dataclasses.field(metadata={"static": True})
    unroll: int = dataclasses.field(metadata={"static": True})

    def scan(
        self, step: Step, state: State, inputs: Any, *, fenced: bool = False
    ) -> tuple[State, Output, Any]:
        """The last state, the outputs `[T, B, ...]`, and what each step kept.

        With `fenced`, XLA can't merge the steps of an unrolled body, and hold all their values.
        """

        def fenced_body(state: State, at_step: Any) -> tuple[State, Any]:
            state, at_step = jax.lax.optimization_barrier((state, at_step))
            return jax.lax.optimization_barrier(body(state, at_step))

        def body(state: State, at_step: Any) -> tuple[State, Any]:
            x, real, reset = at_step
            if reset is not None:
                state = _select(reset, self.reset_state, state)
            if real is None:
                state, y, kept = step(state, x)
                return state, (y, kept)
            start = state if self.stand_in is None else _select(real, state, self.stand_in)
            new_state, y, kept = step(start, x)
            state, y = _select(real, (new_state, y), (state, jax.tree.map(jnp.zeros_like, y)))
            return state, (y, kept)

        steps = (inputs, self.real, self.resets)
        chosen = fenced_body if fenced and self.unroll > 1 else body
        state, (ys, kept) = jax.lax.scan(
            chosen, state, steps, reverse=self.reverse, unroll=self.unroll
        )
        return state, ys, kept

    def part(self, steps: slice, *, unroll: int) -> "Timeline":
        """The timeline of some of the steps."""
        real, resets = jax.tree.map(lambda flags: flags[steps], (self.real, self.resets))
        return dataclasses.replace(self, real=real, resets=resets, unroll=unroll)


@recomputed
def _select(condition: jax.Array, chosen: Any, other: Any) -> Any:
    """`where`, for whose gradient one flag a row is stored, and not one a unit."""
    return where(condition, chosen, other)
