"""The engine that runs any cell anywhere, on `lax.scan`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jrnn import _checks
from jrnn.cells._cell import Cell, overrides_step
from jrnn.cells._gated import MATMUL_PARAMS, GatedCell, Gates, Weights, hidden_of
from jrnn.cells._layer import Params, State, fresh_state, takes_dtype
from jrnn.cells._precision import cast_floats, matmul, state_type
from jrnn.recurrence._devices import on_each_device, varying_alike
from jrnn.recurrence._sweep import Sweep, where_rows

Step = Callable[[State, Any], tuple[State, jax.Array]]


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
    loop = functools.partial(_loop, cell, reverse, dtype)
    return on_each_device(loop, params, (xs, mask, sweep))


def _loop(
    cell: Cell, reverse: bool, dtype: DTypeLike, params: Params, rows: Any
) -> tuple[State, jax.Array]:
    xs, mask, sweep = rows
    # A masked step is computed and dropped. Its gradient is zero only if it stays finite, and ones
    # are safer than zeros in a step that divides by x or takes its logarithm.
    xs = xs.astype(dtype) if mask is None else where_rows(mask, xs.astype(dtype), 1)
    xs, mask, resets = jax.tree.map(_swap_batch_and_time, (xs, mask, sweep.resets))
    if not isinstance(cell, GatedCell) or overrides_step(cell, GatedCell):
        step = _own_step(cell, params, dtype)
    elif cell.hidden_size >= 64 and jax.default_backend() == "cpu" and not cell._mixing_option():
        step, xs = _gate_by_gate(cell, params, xs, sweep.keep, dtype)
    else:
        step = _gated_step(cell, params, sweep.keep, dtype)

    def body(state: State, inputs: Any) -> tuple[State, jax.Array]:
        x, real, reset = inputs
        if reset is not None:
            state = where_rows(reset, fresh_state(cell, reset.shape, state_type(dtype)), state)
        new_state, y = step(state, x)
        if real is None:
            return new_state, y
        return where_rows(real, new_state, state), where_rows(real, y, 0)

    state, ys = jax.lax.scan(body, sweep.state, (xs, mask, resets), reverse=reverse)
    return state, _swap_batch_and_time(ys)


def _own_step(cell: Cell, params: Params, dtype: DTypeLike) -> Step:
    def step(state: State, x: jax.Array) -> tuple[State, jax.Array]:
        result = cell.step(params, state, x, **({"dtype": dtype} if takes_dtype(cell.step) else {}))
        output = jax.ShapeDtypeStruct((x.shape[0], cell.output_size), dtype)
        return _like((state, output), result, f"{type(cell).__name__}.step()")

    return step


def _gated_step(cell: GatedCell, params: Weights, keep: jax.Array | None, dtype: DTypeLike) -> Step:
    def step(state: State, x: jax.Array) -> tuple[State, jax.Array]:
        from_input = cell._from_input(params, x, dtype)
        new_state = cell._advance(params, state, from_input, _entering(state, keep), dtype)
        return _with_output(cell, state, new_state, dtype)

    return step


def _gate_by_gate(
    cell: GatedCell, params: Weights, xs: jax.Array, keep: jax.Array | None, dtype: DTypeLike
) -> tuple[Step, Gates]:
    """A step for a wide cell on a CPU, and what it takes in place of `xs`.

    There it is faster to multiply each gate apart, to project the inputs ahead of the loop, and to
    recompute the gates rather than store their parts. A GPU wants few launches instead.
    """
    blocks, gates = _by_gate(cell, params), jax.checkpoint(cell.gates, prevent_cse=False)

    def step(state: State, from_input: Gates) -> tuple[State, jax.Array]:
        h = _entering(state, keep)
        from_hidden = tuple(matmul(h, block["recurrent_kernel"], dtype) for block in blocks)
        new_state = gates(cell._unit_params(params, h), state, from_input, from_hidden)
        return _with_output(cell, state, new_state, dtype)

    return step, tuple(cell._from_input(block, xs, dtype) for block in blocks)


def _entering(state: State, keep: jax.Array | None) -> jax.Array:
    """The h that enters the recurrent matmul."""
    return hidden_of(state) if keep is None else hidden_of(state) * keep


def _with_output(
    cell: GatedCell, state: State, new_state: State, dtype: DTypeLike
) -> tuple[State, jax.Array]:
    new_state = _like(state, new_state, f"{type(cell).__name__}.gates()")
    return new_state, hidden_of(new_state).astype(dtype)


def _by_gate(cell: GatedCell, params: Weights) -> list[Weights]:
    """Each gate's columns of the kernels and the bias."""
    names = [name for name in MATMUL_PARAMS if name in params]
    columns = (jnp.split(params[name], cell.num_gates, axis=-1) for name in names)
    return [dict(zip(names, block, strict=True)) for block in zip(*columns, strict=True)]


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


def _swap_batch_and_time(array: jax.Array) -> jax.Array:
    return jnp.swapaxes(array, 0, 1)
