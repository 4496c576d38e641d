"""Which units and rows a thread owns, and where those lie in global memory.

Every array is `[B, directions * planes * width]` or `[B, T, directions * planes * width]`. A plane
is a gate or a part of the state, and `width` is the hidden size rounded up by `plane_width`.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels.recurrence.pairs import Pair
from pallas_kernels.recurrence.plan import TILE, Plan, ceil_div
from pallas_kernels.simt import WARP, Buffer, Global, Machine, Value, split_index

REAL, RESET_AFTER = 1, 2  # the bits of a step's flags


class Position(NamedTuple):
    """A block's place in the grid."""

    team: Value
    member: Value
    direction: Value


@dataclasses.dataclass(frozen=True)
class Seat:
    """A pair of units in one row.

    Attributes:
        tile, row, pair: Where the seat is in its block.
        present: Whether the block has this seat, given that the warp has any. If so it must take
            part in the exchange, if only with zeros.
        valid: Whether the batch has this row, and the arrays these units.
        thread_row: Which of the plan's `thread_rows` the seat's thread has.
    """

    gpu: Machine
    plan: Plan
    direction: Value
    tile: Value
    row: Value
    pair: Value
    present: Value | bool
    valid: Value
    unit: Value
    batch_row: Value
    thread_row: Value

    def address(self, buffer: Buffer, row: Value | int, plane: int = 0) -> Global:
        column = self.direction * (buffer.shape[-1] // self.plan.work.directions) + self.unit
        return buffer.at(row, column) + plane * self.plan.work.width

    def load(self, buffer: Buffer, row: Value | int) -> Pair:
        [pair] = self.load_planes(buffer, row)
        return pair

    def load_planes(
        self, buffer: Buffer | None, row: Value | int, where: Value | bool = True
    ) -> list[Pair]:
        if buffer is None:
            return []
        gpu, planes = self.gpu, range(count_planes(self.plan, buffer))
        addresses = [self.address(buffer, row, plane) for plane in planes]
        words = [gpu.load(each, pair_words(buffer), self.valid & where) for each in addresses]
        return [gpu.unpack(each, buffer.dtype) for each in words]

    def store_planes(
        self, buffer: Buffer, row: Value, planes: Sequence[Pair], where: Value | bool = True
    ) -> None:
        for plane, pair in enumerate(planes):
            words = self.gpu.pack(pair, buffer.dtype)
            self.gpu.store(self.address(buffer, row, plane), words, self.valid & where)

    def real_units(self, flags: Value) -> list[Value]:
        """Whether each unit of the pair takes a step with these flags. Padding never does."""
        real, work = self.valid & (flags & REAL != 0), self.plan.work
        if work.hidden == 1:
            return [real, jnp.asarray(False)]
        last = work.width - 2
        return [
            real if last + i < work.hidden else real & (self.unit + i < work.hidden) for i in (0, 1)
        ]


def count_planes(plan: Plan, buffer: Buffer) -> int:
    return buffer.shape[-1] // (plan.work.directions * plan.work.width)


def pair_words(buffer: Buffer) -> int:
    return buffer.dtype.itemsize // 2


def find_position(plan: Plan, block: Value) -> Position:
    team, member = split_index(block, plan.blocks)
    return Position(team, member, split_index(team, plan.work.directions)[1])


def find_seats(gpu: Machine, plan: Plan, position: Position) -> list[Seat]:
    """This thread's seat in each pass. They differ only in their row."""
    line, pair = split_index(gpu.thread, plan.tile_threads)
    tile, first_row = split_index(line, plan.pass_rows)
    unit = (position.member * plan.tiles + tile) * TILE + 2 * pair
    team = split_index(position.team, plan.work.directions)[0]
    team_row, thread_row = team * plan.rows, team * plan.pass_rows + first_row
    whole_warps = plan.uses_tensor_cores and plan.seats % WARP == 0 == plan.rows % plan.passes

    def seat(row: Value) -> Seat:
        present = (tile < plan.tiles) & (row < plan.rows)
        valid = present & (team_row + row < plan.work.batch) & (unit < plan.work.width)
        place = tile, row, pair, whole_warps or present, valid, unit, team_row + row
        return Seat(gpu, plan, position.direction, *place, thread_row)

    return [seat(first_row + index * plan.pass_rows) for index in range(plan.passes)]


def time_order(seat: Seat, descending: Sequence[bool], steps: int) -> tuple[Value, Value]:
    """The time at which a seat starts, and its stride, given which directions descend."""
    down = jnp.where(seat.direction == 0, descending[0], descending[-1])
    return jnp.where(down, steps - 1, 0), jnp.where(down, -1, 1)


def warp_is_seated(gpu: Machine, plan: Plan) -> Value | bool:
    warps = ceil_div(plan.seats, WARP)
    return plan.schedule == "thread" or warps == plan.warps or gpu.thread < warps * WARP
