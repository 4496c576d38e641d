"""The step schedule: one launch for each step, with XLA's matrix product between launches.

When both the batch and the cell are large, passing h among the blocks that hold the weights costs
more than reading the weights anew. The kernels are the same, and keep their carries in global
memory. An idle step before the first gives the first product its operands.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.recurrence.pairs import Pair
from pallas_kernels.recurrence.plan import TILE, Plan, ceil_div
from pallas_kernels.recurrence.seats import (
    REAL,
    Seat,
    find_position,
    find_seats,
    pair_words,
    time_order,
)
from pallas_kernels.recurrence.sweep import Advance, Arrays, Kernel, Prepare
from pallas_kernels.simt import Buffer, Global, Machine, Value, launch

_UNROLL = 8  # enough launches in a row for XLA to replay them as a CUDA graph


class _Exchange(NamedTuple):
    """What a launch is given, or gives: a step's index, and its product or that one's operands.

    The planes are `[directions, B, planes·width]`.
    """

    step: Any
    planes: Any


def launch_steps(
    kernel: Kernel, plan: Plan, recurrent_kernel: jax.Array, steps: int, arrays: Arrays
) -> Arrays:
    """`launch_sweep` for the step schedule."""
    work, width = plan.work, _width(plan)
    padding = (0, width - work.hidden)
    weights = jnp.pad(recurrent_kernel, [(0, 0), padding, (0, 0), padding])
    weights = weights.reshape(work.directions, width, -1)
    weights = weights if work.backward else weights.mT  # TF32 is fastest along both last axes
    rows = work.directions, work.batch
    first = _Exchange(jnp.int32([-1]), jnp.zeros((*rows, weights.shape[1]), work.dtype))
    sent = _Exchange(
        jax.ShapeDtypeStruct((1,), jnp.int32),
        jax.ShapeDtypeStruct((*rows, weights.shape[2]), work.dtype),
    )

    def body(gpu: Machine, inputs: Any, sent: _Exchange, updated: Any) -> None:
        (read, given), (rewritten, written, carried) = inputs, updated
        begin = functools.partial(SingleStep, gpu, plan, given, sent)
        kernel(gpu, begin, Arrays(read, rewritten, written, carried, carried))

    @jax.jit  # so that the unrolled launches are lowered once
    def take_step(_: jax.Array, state: Any) -> Any:
        given, updated = state
        inputs = arrays.read, given
        (step, operands), updated = launch(
            body, plan.grid, inputs=inputs, outputs=sent, updated=updated
        )
        return _Exchange(step, jnp.einsum("rbi,roi->rbo", operands, weights)), updated

    def start(final: jax.ShapeDtypeStruct, initial: jax.Array | None) -> jax.Array:
        return jnp.zeros_like(final) if initial is None else initial.astype(final.dtype)

    written = jax.tree.map(lambda each: jnp.empty(each.shape, each.dtype), arrays.written)
    state = first, (arrays.rewritten, written, jax.tree.map(start, arrays.final, arrays.initial))
    _, (rewritten, written, final) = lax.fori_loop(-1, steps, take_step, state, unroll=_UNROLL)
    return arrays._replace(rewritten=rewritten, written=written, final=final)


def _width(plan: Plan) -> int:
    """Whole tiles, so that XLA needn't pad each product."""
    return ceil_div(plan.work.hidden, TILE) * TILE


class SingleStep:
    """A `Sweep` over one step."""

    def __init__(
        self,
        gpu: Machine,
        plan: Plan,
        given: _Exchange,
        sent: _Exchange,
        sources: Sequence[Buffer],
        flags: Buffer | None,
        descending: Sequence[bool],
    ) -> None:
        self.gpu, self.plan, self.given, self.sent = gpu, plan, given, sent
        self.sources, self.flags, self.descending = sources, flags, descending
        self.seats = find_seats(gpu, plan, find_position(plan, gpu.block))

    def run(
        self,
        carries: list[Any],
        first_operands: Sequence[Sequence[Pair]],
        prepare: Prepare,
        advance: Advance,
        targets: Sequence[Buffer],
    ) -> list[Any]:
        gpu, seats, steps = self.gpu, self.seats, self.sources[0].shape[1]
        [step] = gpu.load(self.given.step.at(0))
        live = (step >= 0) & (step < steps)
        first, stride = time_order(seats[0], self.descending, steps)
        rows = [seat.batch_row * steps + first + step * stride for seat in seats]

        # Every load comes before any store, so that all are in flight together.
        inputs = [self._read(seat, row, live) for seat, row in zip(seats, rows, strict=True)]
        products = [self._receive(seat) for seat in seats]
        taken = [
            advance(index, carry, prepare(step, *inputs[index]), products[index])
            for index, carry in enumerate(carries)
        ]
        for seat, row, (_, operands, results) in zip(seats, rows, taken, strict=True):
            self._send(seat, operands)
            for target, planes in zip(targets, results, strict=True):
                seat.store_planes(target, row, planes, live)
        gpu.store(self.sent.step.at(0), [step + 1], (gpu.block == 0) & (gpu.thread == 0))
        return [each.carry for each in taken]

    def _read(self, seat: Seat, row: Value, live: Value) -> tuple[Value, list[list[Pair]]]:
        """A step's flags, and each source's planes."""
        flags = jnp.where(live, REAL, 0)
        if self.flags is not None:
            [flags] = self.gpu.load(self.flags.at(row, seat.direction), where=seat.valid & live)
        return flags, [seat.load_planes(source, row, live) for source in self.sources]

    def _places(self, seat: Seat, buffer: Buffer) -> list[Global]:
        first = buffer.at(seat.direction * self.plan.work.batch + seat.batch_row, seat.unit)
        return [first + column for column in range(0, buffer.shape[-1], _width(self.plan))]

    def _receive(self, seat: Seat) -> list[Pair]:
        gpu, product = self.gpu, self.given.planes
        places = self._places(seat, product)
        words = [gpu.load(place, pair_words(product), seat.valid) for place in places]
        return [gpu.unpack(each, product.dtype) for each in words]

    def _send(self, seat: Seat, planes: Sequence[Pair]) -> None:
        """The seats of the padding send too, and only zeros."""
        gpu, plan, operands = self.gpu, self.plan, self.sent.planes
        inside = seat.present & (seat.batch_row < plan.work.batch) & (seat.unit < _width(plan))
        for place, pair in zip(self._places(seat, operands), planes, strict=True):
            gpu.store(place, gpu.pack(pair, operands.dtype), inside)
