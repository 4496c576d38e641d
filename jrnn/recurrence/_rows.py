"""What an engine is given and what it returns. There are two: `_scan` and `_fused`.

Resets, to an engine, belong to steps: True at t replaces the state just before step t is taken,
whichever way time runs, and whether or not that step is masked. The caller's resets are boundaries
between steps, which a reverse pass meets one step later. `_engines._across_boundaries` turns those
into these, and nothing else needs to know of the difference.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jrnn._varying import varying_alike
from jrnn.cells._layer import Output, Params, State
from pallas_kernels.recurrence import TracedStep, trace_step

# From `(params, state, x, extras, context, dropout_mask)` to the new state and the output.
Step = Callable[..., tuple[State, Output]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowInputs:
    """One direction's inputs beside `xs`. Every array is `[B, ...]`, and what is absent is None.

    Attributes:
        state: The state to start from, with its floats in float32 or float64.
        mask: `[B, T]`, False at the steps that pass the state on and give zeros. Both directions
            of one call have the same.
        resets: `[B, T]`, True where the state becomes `reset_state`.
        reset_state: Like `state`. An engine is given it exactly when there are resets.
        extras: A pytree of `[B, T, ...]`. An engine is given it only if the cell takes it.
        context: A pytree of `[B, ...]`, likewise.
        dropout_mask: `[B, H]`, recurrent dropout's factor for each unit of h.
    """

    state: State
    mask: jax.Array | None = None
    resets: jax.Array | None = None
    reset_state: State | None = None
    extras: Any = None
    context: Any = None
    dropout_mask: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Direction:
    """One pass of a layer over time. `key` is for its dropout, and no engine reads it."""

    params: Params
    inputs: RowInputs
    key: jax.Array | None
    reverse: bool = dataclasses.field(metadata={"static": True})

    def with_inputs(self, **changes: Any) -> "Direction":
        return dataclasses.replace(self, inputs=dataclasses.replace(self.inputs, **changes))


# Repeats a cell's step over `xs [B, T, D]`, in one direction or in two. B and T aren't 0. It gives
# each direction's last state, and outputs `[B, T, ...]` in which the directions are `side_by_side`.
Engine = Callable[[list[Direction], jax.Array], tuple[list[State], Output]]


def one_by_one(
    run: Callable[..., tuple[State, Output]], directions: list[Direction], xs: jax.Array
) -> tuple[list[State], Output]:
    """An `Engine`, from a function that takes a single direction."""
    states, outputs = zip(*(run(direction, xs) for direction in directions), strict=True)
    return list(states), jax.tree.map(side_by_side, *outputs)


def side_by_side(*directions: jax.Array) -> jax.Array:
    """Joins outputs on their last axis. Two that are `[B, T]` become `[B, T, 2]`."""
    if len(directions) == 1:
        return directions[0]
    return (jnp.stack if directions[0].ndim == 2 else jnp.concatenate)(directions, axis=-1)


def step_types(params: Params, xs: jax.Array, inputs: RowInputs) -> tuple[Any, ...]:
    """The types of a `Step`'s arguments. No rows count as one."""
    batch = 1 if xs.shape[0] == 0 else xs.shape[0]

    def types(tree: Any, axes: int) -> Any:
        def of_leaf(leaf: jax.Array) -> Any:
            aval, shape = jax.typeof(leaf), (batch, *leaf.shape[axes:]) if axes else leaf.shape
            whole = aval.sharding.update(spec=jax.sharding.PartitionSpec())
            return aval.update(shape=shape, sharding=whole)

        return jax.tree.map(of_leaf, tree)

    x, extras = types((xs, inputs.extras), 2)
    state, context, dropout_mask = types((inputs.state, inputs.context, inputs.dropout_mask), 1)
    return types(params, 0), state, x, extras, context, dropout_mask


def trace(step: Step, params: Params, xs: jax.Array, inputs: RowInputs) -> TracedStep:
    """A step as the compiler's program, from which both engines start.

    Its constants are `constants_of` the arguments, and its streams the leaves of `(xs, extras)`.

    Raises:
        NotFusableError: If the step has a side effect.
    """

    def as_scan_takes_it(constants: Any, state: State, at_step: Any) -> Any:
        params, context, dropout_mask = constants
        return step(params, state, *at_step, context, jax.lax.stop_gradient(dropout_mask))

    params, state, x, extras, context, dropout_mask = step_types(params, xs, inputs)
    return trace_step(as_scan_takes_it, (params, context, dropout_mask), state, (x, extras))


def constants_of(params: Params, context: Any, dropout_mask: jax.Array | None) -> list[jax.Array]:
    return jax.tree.leaves((params, context, dropout_mask))


def zero_outputs(xs: jax.Array, like: Output, axes: int = 2) -> Output:
    """Zeros for every step of `xs`, shaped as the leaves of `like` are after their first `axes`."""
    zeros = jax.tree.map(lambda a: jnp.zeros((*xs.shape[:2], *a.shape[axes:]), a.dtype), like)
    return varying_alike((zeros, xs))[0]
