"""Which units and rows a thread owns: those of which `wgmma` leaves it the sums."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels import simt
from pallas_kernels.recurrence.codegen.arithmetic import Share
from pallas_kernels.recurrence.codegen.thread_tile import Buffers, Position, ThreadTile, Units
from pallas_kernels.recurrence.ir.operations import ROW
from pallas_kernels.recurrence.planning.kernel import Slot, padded_width
from pallas_kernels.recurrence.planning.matmul_tiling import TILE
from pallas_kernels.recurrence.planning.warpgroup_tiling import LINES, ROWS, WarpgroupTiling
from pallas_kernels.simt import WARPGROUP, Condition, Global, Machine, Value, split_index

Packed = list[list[Value]]  # the words of each of a quad's pairs, as memory has them


@dataclasses.dataclass(frozen=True)
class Quad:
    """Two neighbouring pairs of one row, which are loaded and stored together.

    Attributes:
        unit_tile: Which of its block's it is in.
        origin: The thread's first tile in this row. Addresses are constant offsets from its own.
    """

    tiles: Sequence[ThreadTile]
    unit_tile: int
    origin: ThreadTile

    def load(self, buffers: Buffers, slot: Slot, row: Value, where: Condition = True) -> Packed:
        gpu, words = self.origin.gpu, slot.words
        address, where = self._address(buffers, slot, row), self._stored(slot) & where
        if slot.width == ROW:
            return [gpu.load(address, words, where)] * 2
        if not _is_one_access(slot):
            return [gpu.load(address + unit, words, where) for unit in (0, 2)]
        both = gpu.load(address, 2 * words, where)
        return [both[:words], both[words:]]

    def encode(self, slot: Slot, shares: Sequence[Share]) -> Packed:
        return [tile.encode(slot, share) for tile, share in zip(self.tiles, shares, strict=True)]

    def store(
        self, buffers: Buffers, slot: Slot, row: Value, packed: Packed, where: Condition = True
    ) -> None:
        gpu, first = self.origin.gpu, self.tiles[0]
        address, where = self._address(buffers, slot, row), self._stored(slot) & where
        if slot.width == ROW:
            gpu.store(address, packed[0], where & first.leads_its_row)
        elif _is_one_access(slot):
            gpu.store(address, packed[0] + packed[1], where)
        else:
            gpu.store(address, packed[0], where)
            gpu.store(address + 2, packed[1], where)

    def _address(self, buffers: Buffers, slot: Slot, row: Value) -> Global:
        skipped = TILE * self.unit_tile if slot.width else 0
        return self.origin.address(buffers, slot, row) + skipped

    def _stored(self, slot: Slot) -> Condition:
        return self.tiles[0].units[slot.width].stored


def _is_one_access(slot: Slot) -> bool:
    """A row's number in the same array would leave the slices after it unaligned."""
    return all(slot.port.widths) and slot.words <= 2


class Quads(NamedTuple):
    """A thread's quads in one unit tile."""

    upper: Quad
    lower: Quad


def find_quads(
    gpu: Machine, tiling: WarpgroupTiling, position: Position, row_set: Value
) -> list[Quads]:
    """Lane `(g, q)` of a warp has the four units from `4q` of each unit tile."""
    config = tiling.config
    problem, width = config.problem, config.problem.width
    line, q = split_index(gpu.thread & WARPGROUP - 1, 4)
    earlier = position.row_group * config.row_sets + row_set
    summed_row = position.weight_set * tiling.summed_rows + earlier * LINES + line
    columns = padded_width(width, problem.alignment)

    def quads_of(row: Value) -> list[Quad]:
        in_batch = earlier * ROWS + row < problem.batch
        rows = position.weight_set * problem.batch + earlier * ROWS + row, summed_row

        def tile(unit_tile: int, pair: Value) -> ThreadTile:
            first = (position.rank * config.unit_tiles + unit_tile) * TILE + 2 * pair
            stored = in_batch if config.span(width) == columns else in_batch & (first < columns)
            units = {ROW: Units(0, True, in_batch), width: Units(first, True, stored)}
            place = simt.int32(unit_tile), row, pair
            return ThreadTile(gpu, config, position, *place, True, units, *rows)

        tiles = [[tile(each, 2 * q), tile(each, 2 * q + 1)] for each in range(config.unit_tiles)]
        return [Quad(own, unit_tile, tiles[0][0]) for unit_tile, own in enumerate(tiles)]

    return list(map(Quads, quads_of(line), quads_of(line + LINES)))
