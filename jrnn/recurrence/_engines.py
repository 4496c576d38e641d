"""Chooses an engine for a cell, and runs it in one direction or in both."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jrnn._dispatch import choose
from jrnn.cells._cell import Cell, overrides_step
from jrnn.cells._gated import GatedCell, kernel_obstacle
from jrnn.cells._key import LayerKey
from jrnn.cells._layer import Params, State, fresh_state
from jrnn.cells._precision import cast_floats, state_type
from jrnn.recurrence import _fused, _scan
from jrnn.recurrence._checkpoint import run_in_chunks
from jrnn.recurrence._dropout import dropout
from jrnn.recurrence._sweep import Sweep, where_rows
from jrnn.recurrence._traced_cell import TracedCell, trace_cell


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """What all the layers of one `run` share.

    `mask` and `resets` are `[B, T]` or None. `given_axes` is B and T as the caller had them.
    """

    mask: jax.Array | None
    resets: jax.Array | None
    given_axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    checkpoint_every: int | None = dataclasses.field(metadata={"static": True})
    implementation: str | None = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Direction:
    """One pass of a layer over time. `key` is None when dropout is off."""

    params: Params
    state: State
    key: jax.Array | None
    reverse: bool = dataclasses.field(metadata={"static": True})


def run_cell(
    cell: Cell, directions: tuple[Direction, ...], xs: jax.Array, call: Call
) -> tuple[tuple[State, ...], jax.Array]:
    """Runs a cell over `xs [B, T, D]` once for each direction, and concatenates the outputs."""
    key, params, state = LayerKey(cell), directions[0].params, directions[0].state

    @functools.cache
    def trace() -> TracedCell | str:
        return trace_cell(key, params, state, directions, xs, call)

    implementation = choose(
        "run",
        layer=cell,
        shape=(*call.given_axes, xs.shape[-1]),
        requested=call.implementation,
        reason=lambda: (
            kernel_obstacle(cell, params) or _fused.unsupported_reason(trace, xs.shape, call.dtype)
        ),
        expects_kernel=isinstance(cell, GatedCell),
    )
    traced = trace() if implementation == "pallas" else None
    return _compute(key, traced, directions, xs, dataclasses.replace(call, implementation=None))


# The choice is made outside this jit, so that it is reported even when the trace is cached.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _compute(
    key: LayerKey[Cell],
    traced: TracedCell | None,
    directions: tuple[Direction, ...],
    xs: jax.Array,
    call: Call,
) -> tuple[tuple[State, ...], jax.Array]:
    """Runs a cell on the kernel if it comes `traced`, and otherwise on scan."""
    cell = key.layer
    if 0 in xs.shape[:2]:
        shape = (*xs.shape[:2], len(directions) * cell.output_size)
        return tuple(each.state for each in directions), jnp.zeros_like(xs, call.dtype, shape)

    sweeps = tuple(_sweep(cell, each, xs.shape[0], call) for each in directions)
    if traced and call.checkpoint_every is None:
        params = tuple(each.params for each in directions)
        reverse = tuple(each.reverse for each in directions)
        states, ys = _fused.run_cells(
            traced, params, xs, call.mask, sweeps, reverse=reverse, dtype=call.dtype
        )
    else:
        pairs = zip(directions, sweeps, strict=True)
        results = (_run_alone(cell, traced, *pair, xs, call) for pair in pairs)
        states, outputs = zip(*results, strict=True)
        ys = jnp.concatenate(outputs, axis=-1)

    if call.resets is not None:  # reading backwards ends by crossing the boundary before step 0
        fresh = fresh_state(cell, (xs.shape[0],), state_type(call.dtype))
        states = tuple(
            where_rows(call.resets[:, 0], fresh, state) if each.reverse else state
            for each, state in zip(directions, states, strict=True)
        )
    return states, ys


def _sweep(cell: Cell, direction: Direction, batch: int, call: Call) -> Sweep:
    resets, keep = call.resets, None
    if resets is not None and direction.reverse:  # the boundary before t is met just before t - 1
        resets = jnp.pad(resets[:, 1:], ((0, 0), (0, 1)))
    if direction.key is not None and isinstance(cell, GatedCell) and cell.recurrent_dropout:
        if overrides_step(cell, GatedCell):
            raise ValueError(
                f"recurrent_dropout can't reach the matmul of {type(cell).__name__}, which "
                "overrides step. Override gates instead, or leave recurrent_dropout at 0."
            )
        ones = jnp.ones((batch, cell.output_size), state_type(call.dtype))
        keep = dropout(direction.key, ones, cell.recurrent_dropout)
    return Sweep(direction.state, resets, keep)


def _run_alone(
    cell: Cell,
    traced: TracedCell | None,
    direction: Direction,
    sweep: Sweep,
    xs: jax.Array,
    call: Call,
) -> tuple[State, jax.Array]:
    """One direction, on either engine."""
    reverse, dtype = direction.reverse, call.dtype

    def engine(
        params: Params, xs: jax.Array, mask: jax.Array | None, sweep: Sweep
    ) -> tuple[State, jax.Array]:
        if traced is None:
            return _scan.run_cell(cell, params, xs, mask, sweep, reverse=reverse, dtype=dtype)
        (state,), ys = _fused.run_cells(
            traced, (params,), xs, mask, (sweep,), reverse=(reverse,), dtype=dtype
        )
        return state, ys

    if call.checkpoint_every is None:
        return engine(direction.params, xs, call.mask, sweep)
    params = cast_floats(direction.params, state_type(dtype))  # gradients add up over the chunks
    return run_in_chunks(
        engine, params, xs, call.mask, sweep, reverse=reverse, size=call.checkpoint_every
    )
