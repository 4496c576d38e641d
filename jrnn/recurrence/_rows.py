"""What an engine is given and what it returns. There are two: `_scan` and `_fused`.

Resets, to an engine, belong to steps: True at t replaces the state just before step t is taken,
whichever way time runs, and whether or not that step is masked. The caller's resets are boundaries
between steps, which a reverse pass meets one step later. `_engines._across_boundaries` turns those
into these, and nothing else needs to know of the difference.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jrnn._varying import varying_alike
from jrnn.cells._layer import Output, Params, State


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


class Engine(Protocol):
    """Repeats `take_step` over `xs [B, T, D]`, in one direction or in two. B and T aren't 0.

    It returns each direction's last state, and a pytree of outputs `[B, T, ...]` in which the
    directions are `side_by_side`.
    """

    def __call__(
        self,
        cell: Any,
        params: tuple[Params, ...],
        xs: jax.Array,
        inputs: tuple[RowInputs, ...],
        reverse: tuple[bool, ...],
        dtype: DTypeLike,
        /,
    ) -> tuple[tuple[State, ...], Output]: ...


def one_by_one(
    run_direction: Callable[..., tuple[State, Output]],
    cell: Any,
    params: tuple[Params, ...],
    xs: jax.Array,
    inputs: tuple[RowInputs, ...],
    reverse: tuple[bool, ...],
    dtype: DTypeLike,
) -> tuple[tuple[State, ...], Output]:
    """An `Engine`, from a function that takes the same arguments for a single direction."""
    results = [
        run_direction(cell, own_params, xs, own_inputs, own_reverse, dtype)
        for own_params, own_inputs, own_reverse in zip(params, inputs, reverse, strict=True)
    ]
    states, outputs = zip(*results, strict=True)
    return states, jax.tree.map(side_by_side, *outputs)


def side_by_side(*directions: jax.Array) -> jax.Array:
    """Joins outputs on their last axis. Two that are `[B, T]` become `[B, T, 2]`."""
    if len(directions) == 1:
        return directions[0]
    return (jnp.stack if directions[0].ndim == 2 else jnp.concatenate)(directions, axis=-1)


def step_shapes(params: Params, xs: jax.Array, inputs: RowInputs) -> tuple[Any, ...]:
    """The arguments of `take_step` from `params` on, as shapes and types. No rows count as one."""
    batch = 1 if xs.shape[0] == 0 else xs.shape[0]

    def rows(tree: Any, axes: int) -> Any:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((batch, *a.shape[axes:]), a.dtype), tree)

    params = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)
    x, extras = rows((xs, inputs.extras), 2)
    state, context, dropout_mask = rows((inputs.state, inputs.context, inputs.dropout_mask), 1)
    return params, state, x, extras, context, dropout_mask


def zero_outputs(xs: jax.Array, like: Output, axes: int = 2) -> Output:
    """Zeros for every step of `xs`, shaped as the leaves of `like` are after their first `axes`."""
    zeros = jax.tree.map(lambda a: jnp.zeros((*xs.shape[:2], *a.shape[axes:]), a.dtype), like)
    return varying_alike((zeros, xs))[0]


def where_rows(condition: jax.Array, chosen: Any, other: Any) -> Any:
    """`jnp.where` over two pytrees, with a condition on the leading axes of their leaves."""

    def where(chosen: jax.Array, other: jax.Array) -> jax.Array:
        rows = jnp.expand_dims(condition, range(condition.ndim, chosen.ndim))
        return jnp.where(rows, chosen, other)

    return jax.tree.map(where, chosen, other)
