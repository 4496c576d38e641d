"""The engine that runs a gated cell on the fused kernels: cells and pytrees to plain arrays."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrnn._dispatch import symbolic_reason
from jrnn._transforms import apply_kernel
from jrnn.cells._gated import MATMUL_PARAMS, GatedCell, Weights, hidden_of
from jrnn.cells._layer import State, fresh_state
from jrnn.recurrence import _scan
from jrnn.recurrence._sweep import Sweep
from pallas_kernels import recurrence as kernels

_TF32_OR_LESS = (None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32")


def unsupported_reason(
    cell: GatedCell, params: Weights, shape: tuple[int, ...], dtype: DTypeLike
) -> str | None:
    """Why the kernels can't run this cell on `[B, T, D]` inputs in this type, or None."""
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    if dtype == jnp.float32 and precision not in _TF32_OR_LESS:
        return f'the matmul precision is "{precision}", and the kernel multiplies float32 as TF32'
    return (
        symbolic_reason(shape)
        or kernels.size_reason(*shape[:2])
        or _cell_reason(cell, _unit_names(params), np.dtype(dtype))
    )


def run_cells(
    cell: GatedCell,
    params: tuple[Weights, ...],
    xs: jax.Array,
    mask: jax.Array | None,
    sweeps: tuple[Sweep, ...],
    *,
    reverse: tuple[bool, ...],
    dtype: DTypeLike,
) -> tuple[tuple[State, ...], jax.Array]:
    """Runs one direction or two at once, and returns their states and outputs side by side."""
    op = _FusedLayer(cell, _unit_names(params[0]), reverse, np.dtype(dtype))
    return apply_kernel(op, params, (xs, mask, sweeps))


def _cell_reason(cell: GatedCell, unit_names: tuple[str, ...], dtype: np.dtype) -> str | None:
    name = type(cell).__name__
    parts = jax.tree.leaves(_state_layout(cell))
    if any(part.shape != (1, cell.hidden_size) or part.dtype != jnp.float32 for part in parts):
        return f"{name}'s state has a part that isn't one float a unit"
    try:
        gates = _trace_gates(cell, unit_names)
    except kernels.NotElementwiseError as error:
        return f"{name}.gates {error}"
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        return f"{name}.gates can't be traced on one row of units ({str(error).splitlines()[0]})"
    return kernels.Layer(gates, (False,), dtype).unsupported_reason()


@functools.lru_cache(maxsize=256)
def _trace_gates(cell: GatedCell, unit_names: tuple[str, ...]) -> kernels.Gates:
    def function(operands: kernels.Operands) -> list[jax.Array]:
        unit_params = dict(zip(unit_names, operands.unit_params, strict=True))
        state = _from_parts(cell, operands.state)
        products = tuple(operands.from_input), tuple(operands.from_hidden)
        return _to_parts(cell, cell.gates(unit_params, state, *products))

    sizes = {"states": len(_part_order(cell)), "unit_params": len(unit_names)}
    # The trace is cached, so it must not depend on the caller's mesh.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return kernels.Gates(function, hidden=cell.hidden_size, count=cell.num_gates, **sizes)


def _unit_names(params: Weights) -> tuple[str, ...]:
    return tuple(sorted(params.keys() - set(MATMUL_PARAMS)))


@functools.lru_cache(maxsize=256)
def _state_layout(cell: GatedCell) -> Any:
    return jax.eval_shape(lambda: fresh_state(cell, (1,), jnp.float32))


def _state_tree(cell: GatedCell) -> Any:
    return jax.tree.structure(_state_layout(cell))


def _part_order(cell: GatedCell) -> list[int]:
    """The indices of the state's leaves, with h's first."""
    tree = _state_tree(cell)
    numbered = tree.unflatten(range(tree.num_leaves))
    h = numbered if isinstance(numbered, int) else hidden_of(numbered)
    return sorted(range(tree.num_leaves), key=lambda index: index != h)


def _to_parts(cell: GatedCell, state: State) -> list[jax.Array]:
    leaves = _state_tree(cell).flatten_up_to(state)
    return [jnp.asarray(leaves[index]) for index in _part_order(cell)]


def _from_parts(cell: GatedCell, parts: Sequence[jax.Array]) -> State:
    leaves = [parts[index] for index in np.argsort(_part_order(cell))]
    return _state_tree(cell).unflatten(leaves)


@dataclasses.dataclass(frozen=True)
class _FusedLayer:
    """A `KernelOp` from each direction's params and `(xs, mask, sweeps)` to `(states, ys)`."""

    cell: GatedCell
    unit_names: tuple[str, ...]
    reverse: tuple[bool, ...]
    dtype: np.dtype

    def reference(self, params: tuple[Weights, ...], rows: Any) -> Any:
        xs, mask, sweeps = rows
        results = [
            _scan.run_cell(self.cell, weights, xs, mask, sweep, reverse=reverse, dtype=self.dtype)
            for weights, sweep, reverse in zip(params, sweeps, self.reverse, strict=True)
        ]
        states, ys = zip(*results, strict=True)
        return states, jnp.concatenate(ys, axis=-1)

    def value(self, params: tuple[Weights, ...], rows: Any) -> Any:
        return self.forward(params, rows, save=False)[0]

    def forward(self, params: tuple[Weights, ...], rows: Any, save: bool = True) -> Any:
        states, ys, saved = self._layer.forward(*self._arguments(params, rows), save=save)
        return (tuple(_from_parts(self.cell, parts) for parts in states), ys), saved

    def backward(self, params: tuple[Weights, ...], rows: Any, saved: Any, d_out: Any) -> Any:
        d_final = [_to_parts(self.cell, state) for state in d_out[0]]
        arguments = *self._arguments(params, rows), saved, d_final, d_out[1]
        d_weights, d_xs, d_states = self._layer.backward(*arguments)
        d_params = []
        for weights, (*matrices, unit_params) in zip(params, d_weights, strict=True):
            named = dict(
                zip((*MATMUL_PARAMS, *self.unit_names), [*matrices, *unit_params], strict=True)
            )
            d_params.append({name: named[name] for name in weights})
        d_sweeps = tuple(Sweep(_from_parts(self.cell, parts)) for parts in d_states)
        return tuple(d_params), (d_xs, None, d_sweeps)

    @property
    def _layer(self) -> kernels.Layer:
        return kernels.Layer(_trace_gates(self.cell, self.unit_names), self.reverse, self.dtype)

    def _arguments(
        self, params: tuple[Weights, ...], rows: Any
    ) -> tuple[list[kernels.Weights], jax.Array, jax.Array | None, list[kernels.Start]]:
        cell, (xs, mask, sweeps) = self.cell, rows

        def weights(named: Weights) -> kernels.Weights:
            matrices = named["input_kernel"], named["recurrent_kernel"]
            return kernels.Weights(
                *matrices, named.get("bias"), [named[n] for n in self.unit_names]
            )

        def start(sweep: Sweep) -> kernels.Start:
            fresh = None
            if sweep.resets is not None:
                fresh = _to_parts(cell, fresh_state(cell, (len(xs),), jnp.float32))
            return kernels.Start(_to_parts(cell, sweep.state), sweep.resets, fresh, sweep.keep)

        return list(map(weights, params)), xs, mask, list(map(start, sweeps))
