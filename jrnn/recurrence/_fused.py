"""The engine that runs a cell on the fused kernels.

What needs no state is computed first, in plain JAX. The loop that remains is one `KernelOp`.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrnn._dispatch import symbolic_reason
from jrnn._transforms import apply_kernel
from jrnn._varying import varying_alike
from jrnn.cells._cell import Cell
from jrnn.cells._key import LayerKey, cache_like_jit
from jrnn.cells._layer import Output, Params, State
from jrnn.cells._step import take_step
from jrnn.recurrence import _scan
from jrnn.recurrence._devices import on_each_device
from jrnn.recurrence._padding import with_stand_ins
from jrnn.recurrence._rows import Direction, RowInputs, constants_of, side_by_side, trace
from pallas_kernels import recurrence as compiler

Named = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class FusedEngine:
    """The `Engine` on the kernels, which take two directions at once.

    Attributes:
        options: All else that scan would be compiled for. It is a part of the cache's key, so that
            the two engines trace a step afresh on the same occasions.
    """

    key: LayerKey[Cell]
    dtype: np.dtype
    options: Hashable

    def unsupported_reason(self, direction: Direction, xs: jax.Array) -> str | None:
        """Why the kernels can't run the cell on `xs [B, T, D]`, or None if they can."""
        if self.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            return f"the kernel takes float32, bfloat16 and float16, not {self.dtype}"
        if reason := symbolic_reason(xs.shape) or compiler.size_reason(*xs.shape[:2]):
            return reason
        found = _compile(self, direction.params, xs, direction.inputs)
        return found if isinstance(found, str) else compiler.target_reason(found[0])

    def __call__(self, directions: list[Direction], xs: jax.Array) -> tuple[list[State], Output]:
        found = _compile(self, directions[0].params, xs, directions[0].inputs)
        if isinstance(found, str):  # a step that fails only on a chunk of `checkpoint_every`
            return _scan.ScanEngine(self.key, self.dtype)(directions, xs)
        compiled, outputs = found
        op = _FusedLoop(compiled, tuple(each.reverse for each in directions), xs.shape[1])
        ahead: Any = functools.partial(_compute_ahead, compiled)
        if compiler.computes_by_row(compiled):
            ahead = jax.checkpoint(ahead)  # its values are as large as the streams

        params, inputs = zip(*((each.params, each.inputs) for each in directions), strict=True)
        carries, results = on_each_device(
            lambda params, rows: apply_kernel(op, *ahead(params, *rows)), params, (xs, inputs)
        )
        state = jax.tree.structure(inputs[0].state)
        return [jax.tree.unflatten(state, own) for own in carries], outputs.unflatten(results)


@cache_like_jit(0)
def _compile(engine: FusedEngine, params: Params, xs: jax.Array, inputs: RowInputs) -> Any:
    """A cell's compiled loop and the structure of its output, or why the kernels can't run it."""
    cell, found = engine.key.layer, []

    def compile_(params: Params, rows: tuple[jax.Array, RowInputs]) -> None:
        step, outputs, closed_over = trace(
            functools.partial(take_step, cell, engine.dtype), params, *rows
        )
        if closed_over:
            raise compiler.NotFusableError("closes over a traced array; make it a parameter")
        by_row = [port.node for port in step.constants[len(jax.tree.leaves(params)) :]]
        found.extend([compiler.compile_step(step, compiler.Batch(by_row)), outputs])

    try:
        on_each_device(compile_, params, (xs, inputs))
    except compiler.NotFusableError as error:
        return f"{type(cell).__name__}'s step {error}"
    except Exception as error:  # it may yet work on scan, which raises the error if it doesn't
        summary = ": ".join([type(error).__name__, *str(error).splitlines()[:1]])
        return f"{type(cell).__name__}'s step fails when it is traced for the kernel ({summary})"
    return found


def _compute_ahead(
    compiled: compiler.CompiledLoop, params: list[Params], xs: jax.Array, inputs: list[RowInputs]
) -> tuple[list[Named], list[RowInputs]]:
    """Each direction's inputs of the loop, by name: those that all rows share, and the others.

    The streams take the place of `extras`, and the row constants that of `context`.
    """
    shared: list[Named] = []
    by_row: list[RowInputs] = []
    for own_params, own in zip(params, inputs, strict=True):
        own_xs, safe = xs, own
        if own.mask is not None and compiler.computes_by_row(compiled):
            own_params, own_xs, safe, _ = with_stand_ins(own_params, xs, own, [], reverse=False)
        constants = constants_of(own_params, safe.context, safe.dropout_mask)
        given = jax.tree.leaves((own_xs, safe.extras))
        weights, context, streams = compiler.compute_ahead(compiled, constants, given, time_axis=1)
        if by_row:  # the directions share the operands of their projections
            streams = {p.name: streams[p.name] for p in compiled.loop.streams if not p.matrix}
        state, fresh = map(jax.tree.leaves, (own.state, own.reset_state))
        shared.append(weights)
        by_row.append(RowInputs(state, own.mask, own.resets, fresh, streams, context))
    return shared, by_row


@dataclasses.dataclass(frozen=True)
class _FusedLoop:
    """A `KernelOp` from what `_compute_ahead` gives to each direction's carries and the results."""

    compiled: compiler.CompiledLoop
    reverse: tuple[bool, ...]
    steps: int

    maps_weights = True

    def unsupported_reason(self, rows: int) -> str | None:
        return compiler.size_reason(rows, self.steps)

    def output_like(self, shared: list[Named], rows: list[RowInputs]) -> Any:
        return [own.state for own in rows], self._layer(shared, rows).zeros_like_results()

    def value(self, shared: list[Named], rows: list[RowInputs]) -> Any:
        return self._layer(shared, rows).forward(save=False)[:2]

    def forward(self, shared: list[Named], rows: list[RowInputs]) -> Any:
        carries, results, saved = self._layer(shared, rows).forward(save=True)
        return (carries, results), saved

    def backward(self, shared: list[Named], rows: list[RowInputs], saved: Named, d_out: Any) -> Any:
        gradients = self._layer(shared, rows).backward(saved, *d_out)

        def of(arrays: Named, d: compiler.Direction) -> Named:
            return {name: d.inputs.get(name) for name in arrays}

        def of_rows(own: RowInputs, d: compiler.Direction) -> RowInputs:
            return RowInputs(d.carries, None, None, d.fresh, of(own.extras, d), of(own.context, d))

        return list(map(of, shared, gradients)), list(map(of_rows, rows, gradients))

    def reference(self, shared: list[Named], rows: list[RowInputs]) -> Any:
        def step(
            weights: Named, carries: Any, _: Any, streams: Any, constants: Any, __: Any
        ) -> Any:
            inputs = weights | streams | (constants or {})
            return compiler.take_step_in_jax(self.compiled.loop, inputs, carries)

        def run(weights: Named, own: RowInputs, reverse: bool) -> Any:
            own = dataclasses.replace(
                own, extras=rows[0].extras | own.extras, context=own.context or None
            )
            unread = jnp.zeros((len(own.state[0]), self.steps, 1), jnp.float32)
            return _scan.run_steps(step, reverse, *varying_alike((weights, (unread, own))))

        carries, results = zip(*map(run, shared, rows, self.reverse), strict=True)
        return list(carries), jax.tree.map(side_by_side, *results)

    def _layer(self, shared: list[Named], rows: list[RowInputs]) -> compiler.Layer:
        directions = [
            compiler.Direction(
                weights | own.context | own.extras, own.state, own.reset_state or [], own.resets
            )
            for weights, own in zip(shared, rows, strict=True)
        ]
        return compiler.Layer(self.compiled, directions, self.reverse, self.steps, rows[0].mask)
