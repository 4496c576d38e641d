"""A gated cell's loop, differentiated so that `h·R` is the only matmul left inside it.

JAX's own derivative of a scan adds each step's share to the weights' gradients, which takes two
thin matmuls and a pass over all the weights at every step. But in the tangent of a step's products,

    d(x·W + b + h·R) = (dx·W + x·dW + db + h·dR) + dh·R,

only the last term must wait for the step before. The rule here runs the loop and keeps its states,
computes the bracket for all steps at once, and runs a second loop for the tangents. JAX transposes
that into backpropagation through time, with the weights' gradients as large products after it. The
rule is plain JAX, so it has derivatives of its own, in both modes.

A gate's *total* is `from_input + from_hidden` if its equation uses only that sum, as all of an
LSTM's do. Otherwise the total is `from_hidden`, and `from_input` is held *apart*. The states, the
totals and what is apart are all that is kept: the second loop computes the gates again.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jrnn import _checks
from jrnn.cells._gated import (
    MATMUL_PARAMS,
    GatedCell,
    Gates,
    Weights,
    add_bias,
    entering,
    hidden_of,
)
from jrnn.cells._layer import State
from jrnn.cells._precision import matmul, state_type
from jrnn.recurrence._loops import Operands, plain_loop
from jrnn.recurrence._timeline import recomputed
from jrnn.recurrence._traced_gates import TracedGates, unit_params_of

MAX_MEMORY_GROWTH = 1.2
MAX_FEW_ROWS = 16

Blocks = list[jax.Array]  # an array [..., G·H], in one piece or in one for each gate
Matmul = Callable[[jax.Array, jax.Array, DTypeLike], jax.Array]
Apart = dict[int, jax.Array]  # by the gate's index


class _Kept(NamedTuple):
    """The arguments of the gates at every step. `states` are those before each step."""

    states: State
    totals: Blocks
    apart: Apart


@dataclasses.dataclass(frozen=True, eq=False)
class HoistedLoop:
    """The loop of one cell. With `by_gate`, each gate has matmuls of its own."""

    cell: GatedCell
    gates: TracedGates
    dtype: DTypeLike
    by_gate: bool

    def __call__(self, operands: Operands) -> tuple[State, jax.Array]:
        """The last state, and the outputs `[T, B, H]`."""
        if not self._takes_rule():
            return self._value(operands)
        # JAX may trace the rule after the caller has left the context that set the precision.
        with_precision = jax.default_matmul_precision(jax.default_matmul_precision.value)
        loop = jax.custom_jvp(self._value)
        loop.defjvp(with_precision(self._value_and_tangent), symbolic_zeros=True)
        # jax.grad of a checkified custom_jvp fails unless each kind of check that it holds has come
        # up before it. A division has both kinds of float check, and XLA drops this one.
        jax.lax.div(1.0, 1.0)
        return loop(operands)

    def _takes_rule(self) -> bool:
        """Whether the rule covers the cell, and needs little more memory than JAX's derivative."""
        if self.gates.residuals is None:
            return False
        # In arrays [T, B, H]: all that goes into the first loop or comes out, against what JAX
        # would keep of the gates, and h. By gate, the value alone already has x·W for every step.
        inputs_and_totals = 2 * (self.cell.num_gates + self.gates.summed.count(False))
        needed = inputs_and_totals + len(self.gates.jaxpr.out_avals) + 1
        return self.by_gate or needed <= MAX_MEMORY_GROWTH * (self.gates.residuals + 1)

    def _value(self, operands: Operands) -> tuple[State, jax.Array]:
        if self.by_gate:
            return self._forward(operands, self._advance)[:2]
        # With no gradient to keep anything for, x·W for all steps would be most of the memory.
        return plain_loop(self.cell, self.dtype, operands)

    def _value_and_tangent(self, primals: tuple[Operands], tangents: tuple[Operands]) -> Any:
        def advance(*arguments: Any) -> State:
            """Under differentiation, a `custom_jvp` in the gates gives their value too."""
            return jax.jvp(self._advance, arguments, arguments)[0]

        state, ys, kept = self._forward(*primals, advance)
        return (state, ys), self._tangent(*primals, *tangents, kept)

    def _forward(
        self, operands: Operands, advance: Callable[..., State]
    ) -> tuple[State, jax.Array, _Kept]:
        params, xs, state, timeline, dropout_mask, *_ = operands
        blocks, advance = self._blocks(params), recomputed(advance)

        def step(state: State, inputs: tuple[Blocks, Apart]) -> tuple[State, jax.Array, Any]:
            added, apart = inputs
            totals = self._totals(added, entering(state, dropout_mask), blocks, matmul)
            new_state = advance(unit_params_of(params), state, totals, apart)
            # XLA fills loop buffers of one shape together. Unless these are flat, it allocates
            # that of their gradient at the same time, a whole pass too early.
            flat_totals = [total.ravel() for total in totals]
            return new_state, hidden_of(new_state).astype(self.dtype), (state, flat_totals)

        added, apart = self._sort(
            [add_bias(each, matmul(xs, each["input_kernel"], self.dtype)) for each in blocks]
        )
        state, ys, (states, flat_totals) = timeline.scan(step, state, (added, apart))
        totals = [flat.reshape(added[0].shape) for flat in flat_totals]
        return state, ys, _Kept(states, totals, apart)

    def _tangent(self, operands: Operands, d: Operands, kept: _Kept) -> tuple[State, jax.Array]:
        params, _, state, timeline, dropout_mask, *_ = operands
        blocks, unit_params = self._blocks(params), unit_params_of(params)
        d_unit_params, d_state, d_reset_state, d_stand_in = jax.tree.map(
            lambda primal, tangent: jnp.zeros_like(primal) if _is_zero(tangent) else tangent,
            (unit_params, state, timeline.reset_state, timeline.stand_in),
            (unit_params_of(d.params), d.state, d.timeline.reset_state, d.timeline.stand_in),
        )
        d_timeline = dataclasses.replace(timeline, reset_state=d_reset_state, stand_in=d_stand_in)
        batch = hidden_of(state).shape[0]
        few_rows = not _checks.is_symbolic((batch,)) and batch <= MAX_FEW_ROWS
        product = _matmul_by_columns if self.by_gate and few_rows else matmul

        @recomputed
        def step(d_state: State, inputs: Any) -> tuple[State, jax.Array, None]:
            kept, (d_added, d_apart) = inputs
            d_totals = self._totals(d_added, entering(d_state, dropout_mask), blocks, product)
            _, d_state = jax.jvp(
                self._advance, (unit_params, *kept), (d_unit_params, d_state, d_totals, d_apart)
            )
            return d_state, hidden_of(d_state).astype(self.dtype), None

        inputs = (kept, self._bracket(operands, d, kept))
        return d_timeline.scan(step, d_state, inputs)[:2]

    def _bracket(self, operands: Operands, d: Operands, kept: _Kept) -> tuple[Blocks, Apart]:
        """`dx·W + x·dW + db + h·dR` at every step, without the terms that are known to be zero."""
        moved = {name: tangent for name, tangent in d.params.items() if not _is_zero(tangent)}
        blocks, d_blocks = self._blocks(operands.params), self._blocks(moved)

        def d_from_input(block: Weights, d_block: Weights, total: jax.Array) -> jax.Array:
            terms = [] if _is_zero(d.xs) else [matmul(d.xs, block["input_kernel"], self.dtype)]
            if "input_kernel" in moved:
                terms.append(self._wide_product(operands.xs, d_block["input_kernel"]))
            if "bias" in moved:
                terms.append(jnp.broadcast_to(d_block["bias"], total.shape))
            return functools.reduce(operator.add, terms) if terms else jnp.zeros_like(total)

        d_added, d_apart = self._sort(list(map(d_from_input, blocks, d_blocks, kept.totals)))
        if "recurrent_kernel" in moved:
            hs = entering(kept.states, operands.dropout_mask).astype(self.dtype)
            d_added = [
                part + self._wide_product(hs, d_block["recurrent_kernel"])
                for part, d_block in zip(d_added, d_blocks, strict=True)
            ]
        return d_added, d_apart

    def _wide_product(self, x: jax.Array, d_kernel: jax.Array) -> jax.Array:
        """`x [T, B, K]` times a kernel's tangent, which is never rounded to the type of `x`."""
        x = x.astype(d_kernel.dtype)
        if not self.by_gate:
            return x @ d_kernel
        # XLA's CPU code for the gradient is twice as fast if x is a matrix. The batch comes first
        # in the merged axis, so that it can stay split over devices.
        steps, batch, width = x.shape
        product = x.swapaxes(0, 1).reshape(batch * steps, width) @ d_kernel
        return product.reshape(batch, steps, d_kernel.shape[1]).swapaxes(0, 1)

    def _totals(
        self, added: Blocks, h: jax.Array, blocks: list[Weights], product: Matmul
    ) -> Blocks:
        return [
            part + product(h, block["recurrent_kernel"], self.dtype)
            for part, block in zip(added, blocks, strict=True)
        ]

    def _advance(self, unit_params: Weights, state: State, totals: Blocks, apart: Apart) -> State:
        """The new state. A gate that only adds its two inputs is given their sum and zero."""
        from_hidden = self._per_gate(totals)
        zero = jnp.zeros_like(from_hidden[0])
        from_input = tuple(apart.get(gate, zero) for gate in range(self.cell.num_gates))
        return self.gates(from_input, from_hidden, unit_params, state)

    def _sort(self, from_input: Blocks) -> tuple[Blocks, Apart]:
        """What of `from_input` is added to the totals, and what is held apart."""
        if all(self.gates.summed):
            return from_input, {}
        parts = dict(enumerate(self._per_gate(from_input)))
        apart = {gate: part for gate, part in parts.items() if not self.gates.summed[gate]}
        added = [jnp.zeros_like(part) if gate in apart else part for gate, part in parts.items()]
        return (added if self.by_gate else [jnp.concatenate(added, axis=-1)]), apart

    def _per_gate(self, blocks: Blocks) -> Gates:
        return tuple(blocks if self.by_gate else jnp.split(blocks[0], self.cell.num_gates, axis=-1))

    def _blocks(self, params: Weights) -> list[Weights]:
        """Each block's columns of the kernels and the bias, as far as `params` has them."""
        count = self.cell.num_gates if self.by_gate else 1
        names = [name for name in MATMUL_PARAMS if name in params]
        pieces = {name: jnp.split(params[name], count, axis=-1) for name in names}
        return [{name: pieces[name][index] for name in names} for index in range(count)]


def _matmul_by_columns(x: jax.Array, kernel: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`matmul` as `(kernelᵀ·xᵀ)ᵀ`, whose gradient is faster on a CPU when x has few rows."""
    columns = jax.lax.optimization_barrier(x.astype(dtype).T)  # or XLA would undo the transposes
    product = jnp.tensordot(
        kernel.astype(dtype), columns, (0, 0), preferred_element_type=state_type(dtype)
    )
    return jax.lax.optimization_barrier(product).T


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero)
