"""Which units and rows a thread owns, and where those lie in global memory."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pallas_kernels import simt
from pallas_kernels.recurrence.codegen.arithmetic import Share, as_pair
from pallas_kernels.recurrence.codegen.layout import TimeMajor
from pallas_kernels.recurrence.ir.operations import BOOL, ROW
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.planning.kernel import Slot, padded_width
from pallas_kernels.recurrence.planning.matmul_tiling import TILE
from pallas_kernels.simt import Buffer, Global, Machine, Value, split_index

Buffers = Mapping[str, Buffer]  # by their ports' names


class Position(NamedTuple):
    """A block's place in the grid.

    Attributes:
        group, rank: Its block group, and its rank in that.
        weight_set, row_group, head: What the block group works on.
    """

    group: Value
    rank: Value
    weight_set: Value
    row_group: Value
    head: Value

    def matrix(self, config: Config) -> Value:
        """Which of a product's `[sets, heads]` matrices the block group multiplies by."""
        return self.weight_set * config.problem.heads + self.head


class Units(NamedTuple):
    """A thread's pair in the slices of one width.

    Attributes:
        first: The index of the pair's first unit.
        owned: Whether the block has this tile. If so it must take part in the exchanges.
        stored: Whether the batch has this row, and the arrays these units.
    """

    first: Value | int
    owned: Value | bool
    stored: Value | bool


@dataclasses.dataclass(frozen=True)
class ThreadTile:
    """A pair of units of each slice, in one row, on which one thread does the elementwise work.

    Attributes:
        unit_tile, row, pair: Where it is in its block.
        present: Whether the block has this tile, in the widest slices.
        batch_row: Its row, counted through all the sets of weights.
        summed_row: Likewise, which of the config's `summed_rows` its thread has.
    """

    gpu: Machine
    config: Config
    position: Position
    unit_tile: Value
    row: Value
    pair: Value
    present: Value | bool
    units: Mapping[int, Units]
    batch_row: Value
    summed_row: Value

    def address(self, buffers: Buffers, slot: Slot, row: Value | int) -> Global:
        """Where this pair lies in a row of an array."""
        problem, buffer, port = self.config.problem, buffers[slot.port.name], slot.port
        column = self.position.head * (buffer.shape[-1] // problem.heads)
        before = sum(padded_width(w, problem.alignment) for w in port.widths[: slot.position])
        if port.heads_first:
            row, column = self.row_by_head(row), simt.int32(0)
        elif isinstance(buffer, TimeMajor):
            weight_set, before = self.position.weight_set, before * problem.batch
            row -= (self.batch_row - weight_set) * buffer.shape[1]
            own = self.batch_row - weight_set * problem.batch
            column += own * padded_width(slot.width, problem.alignment)
        address = buffer.at(row, column + self.units[slot.width].first) + before
        # It is used once, so it shouldn't push streamed weights out of L2.
        return dataclasses.replace(address, evict_first=self.config.streamed > 0)

    def row_by_head(self, row: Value | int) -> Value:
        """What a row of the batch is in an array `[heads, B, ...]` for each set of weights."""
        problem, position = self.config.problem, self.position
        return row + (position.weight_set * (problem.heads - 1) + position.head) * problem.batch

    def load(
        self, buffers: Buffers, slot: Slot, row: Value | int, where: Value | bool = True
    ) -> Share:
        stored = self.units[slot.width].stored & where
        return self.decode(
            slot, self.gpu.load(self.address(buffers, slot, row), slot.words, stored)
        )

    def decode(self, slot: Slot, words: Sequence[Value]) -> Share:
        share = self.gpu.unpack(words, slot.port.dtype)[: 2 if slot.width else 1]
        return [word != 0 for word in share] if slot.node.dtype == BOOL else share

    def store(
        self, buffers: Buffers, slot: Slot, row: Value, share: Share, where: Value | bool = True
    ) -> None:
        where = self.units[slot.width].stored & where
        if slot.width == ROW:
            where &= self.leads_its_row
        words = self.encode(slot, share)
        self.gpu.store(self.address(buffers, slot, row), words, where)

    @property
    def leads_its_row(self) -> Value:
        """Whether it is the one to store a number that every tile of the row has."""
        return (self.position.rank == 0) & (self.unit_tile == 0) & (self.pair == 0)

    def encode(self, slot: Slot, share: Share) -> list[Value]:
        columns = padded_width(slot.width, self.config.problem.alignment)
        pair = self.without_padding(share, slot.width, columns)[:columns]
        numbers = [simt.int32(x) if x.dtype == BOOL else x for x in pair]
        return self.gpu.pack(numbers, slot.port.dtype)

    def real(self, share: Share, width: int) -> Share:
        """Its part of a slice, with zeros for the units and the rows that don't exist."""
        units = self.without_padding(
            share, width, padded_width(width, self.config.problem.alignment)
        )
        return [simt.where(self.units[width].stored, x, 0) for x in units[: 2 if width else 1]]

    def without_padding(
        self, share: Share, width: int, span: int, fill: Value | None = None
    ) -> Share:
        """A pair, with zero or `fill` for the units from `width` on. Only `span` units matter."""
        pair = as_pair(share)
        fill = simt.constant(0, pair[0].dtype) if fill is None else fill
        for index in (0, 1):
            if index >= max(width, 1):
                pair[index] = fill
            elif width and span - 2 + index >= width:
                pair[index] = simt.where(self.units[width].first + index < width, pair[index], fill)
        return pair


def find_position(config: Config, block: Value) -> Position:
    group, rank = split_index(block, config.blocks)
    rows, head = split_index(group, config.problem.heads)
    if config.problem.weight_sets == 1:
        return Position(group, rank, simt.int32(0), rows, head)
    return Position(group, rank, *split_index(rows, config.row_groups), head)


def find_thread_tiles(
    gpu: Machine, config: Config, position: Position, row_set: int = 0, *, all_present: bool = False
) -> list[ThreadTile]:
    """This thread's tiles in one set of rows, which differ only in their row.

    `all_present` promises that only threads whose block has all of these tiles will use them.
    """
    problem = config.problem
    line, pair = split_index(gpu.thread, config.tile_pairs)
    # Such a pass is bound by its loads and stores, so a warp takes longer runs of fewer rows.
    if problem.backward and config.rows_per_thread > 1:
        first_row, unit_tile = split_index(line, config.unit_tiles)
    else:
        unit_tile, first_row = split_index(line, config.row_stride)
    earlier = position.row_group * config.row_sets + row_set
    group_row = earlier * config.rows
    summed_row = position.weight_set * config.summed_rows + earlier * config.row_stride

    def tile(row: Value) -> ThreadTile:
        exists = (line < config.unit_tiles * config.row_stride) & (row < config.rows)
        in_batch, present = exists & (group_row + row < problem.batch), all_present or exists
        units = {ROW: Units(0, present, in_batch)}
        for width in problem.widths:
            tiles = config.tiles(width)
            first = (position.rank * tiles + unit_tile) * TILE + 2 * pair
            owned, stored = present, in_batch & (first < padded_width(width, problem.alignment))
            if tiles < config.unit_tiles:
                owned, stored = (unit_tile < tiles) & owned, (unit_tile < tiles) & stored
            units[width] = Units(first, owned, stored)
        rows = position.weight_set * problem.batch + group_row + row, summed_row + first_row
        return ThreadTile(gpu, config, position, unit_tile, row, pair, present, units, *rows)

    return [tile(first_row + index * config.row_stride) for index in range(config.rows_per_thread)]
