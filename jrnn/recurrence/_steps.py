"""A cell's step as the scan engine takes it, with what the cell returns checked."""

from typing import Any

import jax
from jax.typing import DTypeLike

from jrnn import _checks
from jrnn.cells._cell import Cell
from jrnn.cells._gated import GatedCell, Weights, hidden_of
from jrnn.cells._layer import Params, State, takes_dtype
from jrnn.recurrence._devices import varying_alike
from jrnn.recurrence._timeline import Step


def own_step(cell: Cell, params: Params, dtype: DTypeLike) -> Step:
    """The step of any cell."""

    def step(state: State, x: jax.Array) -> tuple[State, jax.Array, None]:
        result = cell.step(params, state, x, **({"dtype": dtype} if takes_dtype(cell.step) else {}))
        output = jax.ShapeDtypeStruct((x.shape[0], cell.output_size), dtype)
        state, y = _like((state, output), result, f"{type(cell).__name__}.step()")
        return state, y, None

    return step


def gated_step(cell: GatedCell, params: Weights, keep: jax.Array | None, dtype: DTypeLike) -> Step:
    """The step of a gated cell, with recurrent dropout's mask `keep`."""

    def step(state: State, x: jax.Array) -> tuple[State, jax.Array, None]:
        from_input = cell._from_input(params, x, dtype)
        new_state = cell._advance(params, state, from_input, entering(state, keep), dtype)
        new_state = checked_new_state(cell, state, new_state)
        return new_state, hidden_of(new_state).astype(dtype), None

    return step


def entering(state: State, keep: jax.Array | None) -> jax.Array:
    """The h that enters the recurrent matmul, at one step or at all of them."""
    h = hidden_of(state)
    return h if keep is None else h * jax.lax.broadcast_to_rank(keep, h.ndim)


def checked_new_state(cell: GatedCell, state: State, new_state: State) -> State:
    """What `gates` returned, in the types of `state`."""
    return _like(state, new_state, f"{type(cell).__name__}.gates()")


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
