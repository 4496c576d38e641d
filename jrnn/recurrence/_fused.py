"""The engine that runs a cell on the fused kernels: cells and pytrees to plain arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrnn._dispatch import symbolic_reason
from jrnn._transforms import apply_kernel
from jrnn.cells._layer import Output, Params, State
from jrnn.recurrence import _scan
from jrnn.recurrence._rows import RowInputs
from jrnn.recurrence._traced_cell import TracedCell
from pallas_kernels import recurrence as kernels


def unsupported_reason(
    trace: Callable[[], TracedCell | str], shape: tuple[int, ...], dtype: DTypeLike
) -> str | None:
    """Why the kernels can't run the cell that `trace` gives on inputs `[B, T, D]`, or None."""
    if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return f"the kernel takes float32, bfloat16 and float16, not {dtype}"
    if reason := symbolic_reason(shape) or kernels.size_reason(*shape[:2]):
        return reason
    return cell if isinstance(cell := trace(), str) else kernels.target_reason(cell.step)


def run_cells(
    cell: TracedCell,
    params: tuple[Params, ...],
    xs: jax.Array,
    inputs: tuple[RowInputs, ...],
    reverse: tuple[bool, ...],
    dtype: DTypeLike,
) -> tuple[tuple[State, ...], Output]:
    """The `Engine` on the kernels, which take two directions at once."""
    return apply_kernel(_FusedLayer(cell, reverse, np.dtype(dtype)), params, (xs, inputs))


@dataclasses.dataclass(frozen=True)
class _FusedLayer:
    """A `KernelOp` from each direction's params and `(xs, inputs)` to `(states, outputs)`."""

    maps_weights = True

    cell: TracedCell
    reverse: tuple[bool, ...]
    dtype: np.dtype

    def reference(self, params: tuple[Params, ...], rows: Any) -> Any:
        xs, inputs = rows
        return _scan.run_cells(self.cell.key.layer, params, xs, inputs, self.reverse, self.dtype)

    def value(self, params: tuple[Params, ...], rows: Any) -> Any:
        return self.forward(params, rows, save=False)[0]

    def forward(self, params: tuple[Params, ...], rows: Any, save: bool = True) -> Any:
        finals, outputs, saved = self._layer(params, rows).forward(save=save)
        states = tuple(_like(rows[1][0].state, parts) for parts in finals)
        return (states, self.cell.outputs.unflatten(outputs)), saved

    def backward(self, params: tuple[Params, ...], rows: Any, saved: Any, d_out: Any) -> Any:
        xs, (first, *_) = rows
        state_tree: Any = jax.tree.structure(first.state)
        d_states = list(map(state_tree.flatten_up_to, d_out[0]))  # None stands for an integer's
        d_outputs = self.cell.outputs.flatten_up_to(d_out[1])
        directions, d_steps = self._layer(params, rows).backward(saved, d_states, d_outputs)
        d_xs, d_extras = _like((xs, first.extras), d_steps)

        def row_gradients(d: kernels.Direction, d_extras: Any) -> RowInputs:
            d_context, _ = _like((first.context, first.dropout_mask), d.rows)
            d_reset = None if first.resets is None else _like(first.state, d.reset_state)
            return RowInputs(_like(first.state, d.state), None, None, d_reset, d_extras, d_context)

        # The directions were given the same extras, whose whole gradient goes to the first.
        d_inputs = tuple(map(row_gradients, directions, (d_extras, None)))
        return tuple(_like(params[0], d.weights) for d in directions), (d_xs, d_inputs)

    def _layer(self, params: tuple[Params, ...], rows: Any) -> kernels.Layer:
        def direction(params: Params, own: RowInputs) -> kernels.Direction:
            groups = params, (own.context, own.dropout_mask), own.state, own.reset_state
            weights, by_row, state, fresh = map(jax.tree.leaves, groups)
            return kernels.Direction(weights, by_row, state, own.resets, fresh)

        xs, inputs = rows
        directions, steps = (
            list(map(direction, params, inputs)),
            jax.tree.leaves((xs, inputs[0].extras)),
        )
        return kernels.Layer(self.cell.step, self.reverse, directions, steps, inputs[0].mask)


def _like(tree: Any, leaves: Sequence[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
