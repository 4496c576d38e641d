"""The step schedule: one launch for each step, with XLA's matmul between launches.

When both the batch and the cell are large, passing h among the blocks that hold the weights costs
more than reading the weights anew. And weights that fit on no chip have no other way. The kernels
are the same, and keep their carries in global memory. An idle step before the first gives the first
matmul its operands.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.recurrence.config import TILE, Config
from pallas_kernels.recurrence.pairs import Pair
from pallas_kernels.recurrence.problem import Problem, ceil_div
from pallas_kernels.recurrence.schedules import costs
from pallas_kernels.recurrence.schedules.base import Schedule
from pallas_kernels.recurrence.thread_tile import (
    REAL,
    ThreadTile,
    find_position,
    find_thread_tiles,
    pair_words,
    time_order,
)
from pallas_kernels.recurrence.time_loop import Advance, Arrays, Kernel, Prepare
from pallas_kernels.simt import WARPGROUP, Buffer, Global, Grid, Machine, Value, launch

_UNROLL = 8  # enough launches in a row for XLA to replay them as a CUDA graph


class _Handover(NamedTuple):
    """What a launch is given, or gives: a step's index, and its matmul's result or operands.

    The slices are `[directions, B, slices·width]`.
    """

    step: Any
    slices: Any


class StepSchedule(Schedule):
    name = "step"

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[Self]:
        yield cls(Config(problem, blocks=ceil_div(problem.hidden, 2 * WARPGROUP), rows=4))

    @property
    def grid(self) -> Grid:
        return self._grid(shared_words=0)

    def nanoseconds(self) -> float:
        """Two launches, XLA's matmul, and a kernel that memory's bandwidth bounds."""
        problem, target = self.config.problem, self.config.problem.target
        units = problem.batch * problem.directions * problem.hidden
        column_words = problem.hidden * problem.gates * problem.pair_words
        slower_mma = target.mma_cycles / costs.FITTED_ON.mma_cycles
        launches: dict[str, float] = {
            "launches in float32" if problem.pair_words == 2 else "launches in 16 bits": 1,
            "backward": problem.backward,
        }
        work: dict[str, float] = {
            "word multiplied": units * column_words * slower_mma,
            "weight read": problem.directions * problem.hidden * column_words,
            "word of a unit": units * (6 + problem.input_words),
        }
        fewer_sms = costs.FITTED_ON.sms / target.sms
        return costs.price(self.name, launches) + costs.price(self.name, work) * fewer_sms

    def launch(
        self, kernel: Kernel, recurrent_kernel: jax.Array, steps: int, arrays: Arrays
    ) -> Arrays:
        config = self.config
        problem, width = config.problem, _width(config)
        padding = (0, width - problem.hidden)
        weights = jnp.pad(recurrent_kernel, [(0, 0), padding, (0, 0), padding])
        weights = weights.reshape(problem.directions, width, -1)
        weights = (
            weights if problem.backward else weights.mT
        )  # TF32 is fastest along both last axes
        rows = problem.directions, problem.batch
        first = _Handover(jnp.int32([-1]), jnp.zeros((*rows, weights.shape[1]), problem.dtype))
        sent = _Handover(
            jax.ShapeDtypeStruct((1,), jnp.int32),
            jax.ShapeDtypeStruct((*rows, weights.shape[2]), problem.dtype),
        )

        def body(gpu: Machine, inputs: Any, sent: _Handover, updated: Any) -> None:
            (read, given), (rewritten, written, carried) = inputs, updated
            begin = functools.partial(SingleStep, gpu, config, given, sent)
            kernel(gpu, begin, Arrays(read, rewritten, written, carried, carried))

        @jax.jit  # so that the unrolled launches are lowered once
        def take_step(_: jax.Array, state: Any) -> Any:
            given, updated = state
            inputs = arrays.read, given
            (step, operands), updated = launch(
                body, self.grid, inputs=inputs, outputs=sent, updated=updated
            )
            return _Handover(step, jnp.einsum("rbi,roi->rbo", operands, weights)), updated

        def start(final: jax.ShapeDtypeStruct, initial: jax.Array | None) -> jax.Array:
            return jnp.zeros_like(final) if initial is None else initial.astype(final.dtype)

        written = jax.tree.map(lambda each: jnp.empty(each.shape, each.dtype), arrays.written)
        state = (
            first,
            (arrays.rewritten, written, jax.tree.map(start, arrays.final, arrays.initial)),
        )
        _, (rewritten, written, final) = lax.fori_loop(-1, steps, take_step, state, unroll=_UNROLL)
        return arrays._replace(rewritten=rewritten, written=written, final=final)


def _width(config: Config) -> int:
    """Whole tiles, so that XLA needn't pad each matmul."""
    return ceil_div(config.problem.hidden, TILE) * TILE


class SingleStep:
    """A `TimeLoop` over one step."""

    def __init__(
        self,
        gpu: Machine,
        config: Config,
        given: _Handover,
        sent: _Handover,
        sources: Sequence[Buffer],
        flags: Buffer | None,
        descending: Sequence[bool],
    ) -> None:
        self.gpu, self.config, self.given, self.sent = gpu, config, given, sent
        self.sources, self.flags, self.descending = sources, flags, descending
        self.tiles = find_thread_tiles(gpu, config, find_position(config, gpu.block))

    def run(
        self,
        carries: list[Any],
        first_operands: Sequence[Sequence[Pair]],
        prepare: Prepare,
        advance: Advance,
        targets: Sequence[Buffer],
    ) -> list[Any]:
        gpu, tiles, steps = self.gpu, self.tiles, self.sources[0].shape[1]
        [step] = gpu.load(self.given.step.at(0))
        live = (step >= 0) & (step < steps)
        first, stride = time_order(tiles[0], self.descending, steps)
        rows = [tile.batch_row * steps + first + step * stride for tile in tiles]

        # Every load comes before any store, so that all are in flight together.
        inputs = [self._read(tile, row, live) for tile, row in zip(tiles, rows, strict=True)]
        products = [self._receive(tile) for tile in tiles]
        taken = [
            advance(index, carry, prepare(step, *inputs[index]), products[index])
            for index, carry in enumerate(carries)
        ]
        for tile, row, (_, operands, results) in zip(tiles, rows, taken, strict=True):
            self._send(tile, operands)
            for target, slices in zip(targets, results, strict=True):
                tile.store_slices(target, row, slices, live)
        gpu.store(self.sent.step.at(0), [step + 1], (gpu.block == 0) & (gpu.thread == 0))
        return [each.carry for each in taken]

    def _read(self, tile: ThreadTile, row: Value, live: Value) -> tuple[Value, list[list[Pair]]]:
        """A step's flags, and each source's slices."""
        flags = jnp.where(live, REAL, 0)
        if self.flags is not None:
            [flags] = self.gpu.load(self.flags.at(row, tile.direction), where=tile.valid & live)
        return flags, [tile.load_slices(source, row, live) for source in self.sources]

    def _places(self, tile: ThreadTile, buffer: Buffer) -> list[Global]:
        first = buffer.at(tile.direction * self.config.problem.batch + tile.batch_row, tile.unit)
        return [first + column for column in range(0, buffer.shape[-1], _width(self.config))]

    def _receive(self, tile: ThreadTile) -> list[Pair]:
        gpu, product = self.gpu, self.given.slices
        places = self._places(tile, product)
        words = [gpu.load(place, pair_words(product), tile.valid) for place in places]
        return [gpu.unpack(each, product.dtype) for each in words]

    def _send(self, tile: ThreadTile, slices: Sequence[Pair]) -> None:
        """The tiles of the padding send too, and only zeros."""
        gpu, config, operands = self.gpu, self.config, self.sent.slices
        inside = (
            tile.present & (tile.batch_row < config.problem.batch) & (tile.unit < _width(config))
        )
        for place, pair in zip(self._places(tile, operands), slices, strict=True):
            gpu.store(place, gpu.pack(pair, operands.dtype), inside)
