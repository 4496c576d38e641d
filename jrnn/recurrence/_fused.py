"""The engine that runs a gated cell on the fused kernels: cells and pytrees to plain arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrnn._dispatch import symbolic_reason
from jrnn._transforms import apply_kernel
from jrnn.cells._gated import MATMUL_PARAMS, Weights
from jrnn.cells._layer import State, fresh_state
from jrnn.recurrence import _scan
from jrnn.recurrence._rows import RowInputs
from jrnn.recurrence._traced_cell import TracedCell
from pallas_kernels import recurrence as kernels

_TF32_OR_LESS = (None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32")


def unsupported_reason(
    trace: Callable[[], TracedCell | str], shape: tuple[int, ...], dtype: DTypeLike
) -> str | None:
    """Why the kernels can't run the cell that `trace` gives on inputs `[B, T, D]`, or None."""
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    if dtype == jnp.float32 and precision not in _TF32_OR_LESS:
        return f'the matmul precision is "{precision}", and the kernel multiplies float32 as TF32'
    if reason := symbolic_reason(shape) or kernels.size_reason(*shape[:2]):
        return reason
    if isinstance(cell := trace(), str):
        return cell
    return kernels.Layer(cell.gates, (False,), np.dtype(dtype)).unsupported_reason()


def run_cells(
    cell: TracedCell,
    params: tuple[Weights, ...],
    xs: jax.Array,
    inputs: tuple[RowInputs, ...],
    reverse: tuple[bool, ...],
    dtype: DTypeLike,
) -> tuple[tuple[State, ...], jax.Array]:
    """The `Engine` on the kernels, which take two directions at once."""
    return apply_kernel(_FusedLayer(cell, reverse, np.dtype(dtype)), params, (xs, inputs))


@dataclasses.dataclass(frozen=True)
class _FusedLayer:
    """A `KernelOp` from each direction's params and `(xs, inputs)` to `(states, ys)`."""

    cell: TracedCell
    reverse: tuple[bool, ...]
    dtype: np.dtype

    def reference(self, params: tuple[Weights, ...], rows: Any) -> Any:
        xs, inputs = rows
        return _scan.run_cells(self.cell.key.layer, params, xs, inputs, self.reverse, self.dtype)

    def value(self, params: tuple[Weights, ...], rows: Any) -> Any:
        return self.forward(params, rows, save=False)[0]

    def forward(self, params: tuple[Weights, ...], rows: Any, save: bool = True) -> Any:
        gates = self.cell.gates.differentiated() if save else self.cell.gates
        layer = kernels.Layer(gates, self.reverse, self.dtype)
        states, ys, saved = layer.forward(*self._arguments(params, rows), save=save)
        return (tuple(map(self.cell.layout.from_parts, states)), ys), saved

    def backward(self, params: tuple[Weights, ...], rows: Any, saved: Any, d_out: Any) -> Any:
        layout, names = self.cell.layout, (*MATMUL_PARAMS, *self.cell.unit_names)
        layer = kernels.Layer(self.cell.gates, self.reverse, self.dtype)
        d_final = list(map(layout.to_parts, d_out[0]))
        arguments = *self._arguments(params, rows), saved, d_final, d_out[1]
        d_weights, d_xs, d_states = layer.backward(*arguments)
        d_params = []
        for weights, (*matrices, unit_params) in zip(params, d_weights, strict=True):
            named = dict(zip(names, [*matrices, *unit_params], strict=True))
            d_params.append({name: named[name] for name in weights})
        d_inputs = tuple(RowInputs(layout.from_parts(parts)) for parts in d_states)
        return tuple(d_params), (d_xs, d_inputs)

    def _arguments(
        self, params: tuple[Weights, ...], rows: Any
    ) -> tuple[list[kernels.Weights], jax.Array, jax.Array | None, list[kernels.Start]]:
        cell, (xs, inputs) = self.cell, rows

        def weights(named: Weights) -> kernels.Weights:
            matrices = named["input_kernel"], named["recurrent_kernel"]
            return kernels.Weights(
                *matrices, named.get("bias"), [named[n] for n in cell.unit_names]
            )

        def start(own: RowInputs) -> kernels.Start:
            fresh = None
            if own.resets is not None:
                fresh = cell.layout.to_parts(fresh_state(cell.key.layer, (len(xs),), jnp.float32))
            state = cell.layout.to_parts(own.state)
            return kernels.Start(state, own.resets, fresh, own.dropout_mask)

        return list(map(weights, params)), xs, inputs[0].mask, list(map(start, inputs))
