"""Chooses an engine for a cell, and runs it in one direction or in both."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrnn._dispatch import choose, default_implementation
from jrnn.cells import LMUCell, MinGRUCell, SLSTMCell
from jrnn.cells._all_states import unwrapped
from jrnn.cells._cell import Cell
from jrnn.cells._gated import GatedCell
from jrnn.cells._key import LayerKey
from jrnn.cells._layer import Output, Params, State, fresh_state
from jrnn.cells._precision import state_type
from jrnn.cells._step import take_step
from jrnn.recurrence import _fused, _scan
from jrnn.recurrence._bidirectional import MERGES
from jrnn.recurrence._checkpoint import in_chunks
from jrnn.recurrence._dropout import dropout
from jrnn.recurrence._rows import (
    Engine,
    RowInputs,
    one_by_one,
    step_shapes,
    where_rows,
    zero_outputs,
)
from jrnn.recurrence._traced_cell import TracedCell, trace_cell

_MADE_FOR_THE_KERNEL = (GatedCell, LMUCell, MinGRUCell, SLSTMCell)


@dataclasses.dataclass(frozen=True)
class Options:
    """What all the layers of one `run` share. `given_axes` is B and T as the caller had them."""

    given_axes: tuple[int, ...]
    dtype: np.dtype
    checkpoint_every: int | None
    implementation: str | None


@dataclasses.dataclass(frozen=True)
class Direction:
    """One pass of a layer over time, as the caller asked for it. `key` is None without dropout."""

    params: Params
    inputs: RowInputs
    key: jax.Array | None
    reverse: bool


def run_cell(
    cell: Cell,
    directions: tuple[Direction, ...],
    xs: jax.Array,
    options: Options,
    merge: str = "concat",
) -> tuple[tuple[State, ...], Output]:
    """Runs a cell over `xs [B, T, D]` once for each direction, and merges the outputs."""
    key = LayerKey(cell)
    params = tuple(each.params for each in directions)
    inputs = tuple(_own_inputs(cell, each, xs.shape[0], options.dtype) for each in directions)
    reverse = tuple(each.reverse for each in directions)

    wanted = options.implementation or default_implementation()
    scan_is_faster = wanted is None and xs.shape[1] == 1
    trace = functools.cache(lambda: trace_cell(key, options, reverse, params, xs, inputs))

    def reason() -> str | None:
        if scan_is_faster:
            return "scan is faster, as one step doesn't repay arranging the weights for the kernel"
        return _fused.unsupported_reason(trace, xs.shape, options.dtype)

    implementation = choose(
        "run",
        layer=cell,
        shape=(*options.given_axes, xs.shape[-1]),
        requested=options.implementation,
        reason=reason,
        expects_kernel=isinstance(unwrapped(cell), _MADE_FOR_THE_KERNEL) and not scan_is_faster,
    )
    traced = trace() if implementation == "pallas" else None
    chosen = dataclasses.replace(options, implementation=implementation)
    return _compute(key, traced, chosen, reverse, merge, params, xs, inputs)


def _own_inputs(cell: Cell, direction: Direction, batch: int, dtype: np.dtype) -> RowInputs:
    """The caller's inputs, without those that this cell doesn't take, and with its defaults."""
    inputs, reset_state = direction.inputs, direction.inputs.reset_state
    if inputs.resets is not None and reset_state is None:
        reset_state = fresh_state(cell, (batch,), state_type(dtype))
    return dataclasses.replace(
        inputs,
        reset_state=reset_state,
        extras=inputs.extras if cell._takes("extras") else None,
        context=inputs.context if cell._takes("context") else None,
        dropout_mask=_dropout_mask(unwrapped(cell), direction.key, batch, dtype),
    )


def _dropout_mask(
    cell: Cell, key: jax.Array | None, batch: int, dtype: np.dtype
) -> jax.Array | None:
    if key is None or not isinstance(cell, GatedCell) or not cell.recurrent_dropout:
        return None
    if not cell._takes("dropout_mask"):
        raise ValueError(
            f"recurrent_dropout can't reach the matmul of {type(cell).__name__}, which overrides "
            "step. Give that step a keyword dropout_mask=None, and pass it on to super().step."
        )
    ones = jnp.ones((batch, cell.output_size), state_type(dtype))
    return dropout(key, ones, cell.recurrent_dropout)


# The choice is made outside this jit, so that it is reported even when the trace is cached.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _compute(
    key: LayerKey[Cell],
    traced: TracedCell | None,
    options: Options,
    reverse: tuple[bool, ...],
    merge: str,
    params: tuple[Params, ...],
    xs: jax.Array,
    inputs: tuple[RowInputs, ...],
) -> tuple[tuple[State, ...], Output]:
    """Runs a cell on the kernel if it comes `traced`, and otherwise on scan."""
    cell, dtype = key.layer, options.dtype
    if 0 in xs.shape[:2]:
        states, ys = one_by_one(_no_steps, cell, params, xs, inputs, reverse, dtype)
    else:
        engine: Engine = _scan.run_cells if traced is None else _fused.run_cells
        if options.checkpoint_every is not None:
            engine = in_chunks(engine, options.checkpoint_every)
        states, ys = _across_boundaries(engine, traced or cell, params, xs, inputs, reverse, dtype)
    if merge == "concat":
        return states, ys

    def merge_halves(both: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        merged = MERGES[merge](*jnp.split(both, 2, axis=-1))
        return merged[..., 0] if like.ndim == 1 else merged

    output = _output_shapes(cell, params[0], xs, inputs[0], dtype)
    return states, jax.tree.map(merge_halves, ys, output)


def _across_boundaries(
    engine: Engine,
    cell: Any,
    params: tuple[Params, ...],
    xs: jax.Array,
    inputs: tuple[RowInputs, ...],
    reverse: tuple[bool, ...],
    dtype: np.dtype,
) -> tuple[tuple[State, ...], Output]:
    """Runs an engine on the caller's resets, for whom True at t is a boundary before step t.

    A reverse pass meets that boundary just before step t - 1, and the one at 0 after its last step.
    """

    def before_steps(own: RowInputs, backwards: bool) -> RowInputs:
        if own.resets is None or not backwards:
            return own
        return dataclasses.replace(own, resets=jnp.pad(own.resets[:, 1:], ((0, 0), (0, 1))))

    def at_the_end(state: State, own: RowInputs, backwards: bool) -> State:
        if own.resets is None or not backwards:
            return state
        return where_rows(own.resets[:, 0], own.reset_state, state)

    states, ys = engine(cell, params, xs, tuple(map(before_steps, inputs, reverse)), reverse, dtype)
    return tuple(map(at_the_end, states, inputs, reverse)), ys


def _no_steps(
    cell: Cell, params: Params, xs: jax.Array, inputs: RowInputs, reverse: bool, dtype: np.dtype
) -> tuple[State, Output]:
    """The result when B or T is 0."""
    return inputs.state, zero_outputs(xs, _output_shapes(cell, params, xs, inputs, dtype), axes=1)


def _output_shapes(
    cell: Cell, params: Params, xs: jax.Array, inputs: RowInputs, dtype: np.dtype
) -> Output:
    """The shapes and types of one step's output."""
    step = functools.partial(take_step, cell, dtype)
    return jax.eval_shape(step, *step_shapes(params, xs, inputs))[1]
