"""The plain loops, which take a whole step at a time and check what the cell returns."""

from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from jrnn import _checks
from jrnn._varying import varying_alike
from jrnn.cells._cell import Cell
from jrnn.cells._gated import GatedCell, hidden_of
from jrnn.cells._layer import Params, State, takes_dtype
from jrnn.recurrence._timeline import Timeline


class Operands(NamedTuple):
    """What a loop runs on. `xs` is `[T, B, D]`, and `keep` is recurrent dropout's mask."""

    params: Params
    xs: jax.Array
    state: State
    keep: jax.Array | None
    timeline: Timeline


def own_loop(cell: Cell, dtype: DTypeLike, operands: Operands) -> tuple[State, jax.Array]:
    """The last state and the outputs `[T, B, H]`, from any cell's `step`."""
    params, xs, state, _, timeline = operands

    def step(state: State, x: jax.Array) -> tuple[State, jax.Array, None]:
        result = cell.step(params, state, x, **({"dtype": dtype} if takes_dtype(cell.step) else {}))
        output = jax.ShapeDtypeStruct((x.shape[0], cell.output_size), dtype)
        state, y = _like((state, output), result, f"{type(cell).__name__}.step()")
        return state, y, None

    return timeline.scan(step, state, xs)[:2]


def gated_loop(cell: GatedCell, dtype: DTypeLike, operands: Operands) -> tuple[State, jax.Array]:
    """The same from the two halves of a gated cell's step, between which dropout can act."""
    params, xs, state, keep, timeline = operands

    def step(state: State, x: jax.Array) -> tuple[State, jax.Array, None]:
        from_input = cell._from_input(params, x, dtype)
        new_state = cell._advance(params, state, from_input, entering(state, keep), dtype)
        new_state = checked_new_state(cell, state, new_state)
        return new_state, hidden_of(new_state).astype(dtype), None

    return timeline.scan(step, state, xs, fenced=True)[:2]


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
