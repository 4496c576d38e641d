"""Which units and rows a thread owns, and where those lie in global memory.

Every array is `[B, directions * slices * width]` or `[B, T, directions * slices * width]`. A slice
is a gate or a part of the state, and `width` is the hidden size rounded up by `slice_width`.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels.recurrence.config import TILE, Config
from pallas_kernels.recurrence.pairs import Pair
from pallas_kernels.simt import Buffer, Global, Machine, Value, split_index

REAL, RESET_AFTER = 1, 2  # the bits of a step's flags


class Position(NamedTuple):
    """A block's place in the grid: its block group, its rank in that, and their direction."""

    group: Value
    rank: Value
    direction: Value


@dataclasses.dataclass(frozen=True)
class ThreadTile:
    """A pair of units in one row, on which one thread runs the gate function.

    Attributes:
        unit_tile, row, pair: Where it is in its block.
        present: Whether the block has this tile. If so it must take part in the exchange, if only
            with zeros.
        valid: Whether the batch has this row, and the arrays these units.
        summed_row: Which of the config's `summed_rows` its thread has.
    """

    gpu: Machine
    config: Config
    direction: Value
    unit_tile: Value
    row: Value
    pair: Value
    present: Value | bool
    valid: Value
    unit: Value
    batch_row: Value
    summed_row: Value

    def address(self, buffer: Buffer, row: Value | int, index: int = 0) -> Global:
        """Where this pair lies in slice `index` of a row."""
        problem = self.config.problem
        column = self.direction * (buffer.shape[-1] // problem.directions) + self.unit
        return buffer.at(row, column) + index * problem.width

    def load(self, buffer: Buffer, row: Value | int) -> Pair:
        [pair] = self.load_slices(buffer, row)
        return pair

    def load_slices(
        self, buffer: Buffer | None, row: Value | int, where: Value | bool = True
    ) -> list[Pair]:
        if buffer is None:
            return []
        gpu, slices = self.gpu, range(count_slices(self.config, buffer))
        addresses = [self.address(buffer, row, index) for index in slices]
        words = [gpu.load(each, pair_words(buffer), self.valid & where) for each in addresses]
        return [gpu.unpack(each, buffer.dtype) for each in words]

    def store_slices(
        self, buffer: Buffer, row: Value, slices: Sequence[Pair], where: Value | bool = True
    ) -> None:
        for index, pair in enumerate(slices):
            words = self.gpu.pack(pair, buffer.dtype)
            self.gpu.store(self.address(buffer, row, index), words, self.valid & where)

    def real_units(self, flags: Value) -> list[Value]:
        """Whether each unit of the pair takes a step with these flags. Padding never does."""
        real, problem = self.valid & (flags & REAL != 0), self.config.problem
        if problem.hidden == 1:
            return [real, jnp.asarray(False)]
        last = problem.width - 2
        return [
            real if last + i < problem.hidden else real & (self.unit + i < problem.hidden)
            for i in (0, 1)
        ]


def count_slices(config: Config, buffer: Buffer) -> int:
    return buffer.shape[-1] // (config.problem.directions * config.problem.width)


def pair_words(buffer: Buffer) -> int:
    return buffer.dtype.itemsize // 2


def find_position(config: Config, block: Value) -> Position:
    group, rank = split_index(block, config.blocks)
    return Position(group, rank, split_index(group, config.problem.directions)[1])


def find_thread_tiles(
    gpu: Machine, config: Config, position: Position, *, all_present: bool = False
) -> list[ThreadTile]:
    """This thread's tiles, which differ only in their row.

    `all_present` promises that only threads whose block has all of these tiles will use them.
    """
    problem = config.problem
    line, pair = split_index(gpu.thread, config.tile_pairs)
    unit_tile, first_row = split_index(line, config.row_stride)
    unit = (position.rank * config.unit_tiles + unit_tile) * TILE + 2 * pair
    row_group = split_index(position.group, problem.directions)[0]
    group_row, summed_row = row_group * config.rows, row_group * config.row_stride + first_row

    def tile(row: Value) -> ThreadTile:
        present = (unit_tile < config.unit_tiles) & (row < config.rows)
        valid = present & (group_row + row < problem.batch) & (unit < problem.width)
        place = unit_tile, row, pair, all_present or present, valid, unit, group_row + row
        return ThreadTile(gpu, config, position.direction, *place, summed_row)

    return [tile(first_row + index * config.row_stride) for index in range(config.rows_per_thread)]


def time_order(tile: ThreadTile, descending: Sequence[bool], steps: int) -> tuple[Value, Value]:
    """The time at which a tile starts, and its stride, given which directions descend."""
    down = jnp.where(tile.direction == 0, descending[0], descending[-1])
    return jnp.where(down, steps - 1, 0), jnp.where(down, -1, 1)
