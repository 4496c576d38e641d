"""The product, with the rows as `wgmma`'s left operand, in registers, and the weights as its right.

A lane's part of the result is then just the part of the next step's operand that the same lane of
every other block needs. So words pass from lane to lane through L2, and a warp waits only for the
warps that have its rows.
"""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from pallas_kernels import simt
from pallas_kernels.recurrence.codegen.arithmetic import Share, total
from pallas_kernels.recurrence.codegen.thread_tile import Position
from pallas_kernels.recurrence.codegen.warpgroup.quads import Quads
from pallas_kernels.recurrence.ir.operations import FLOAT
from pallas_kernels.recurrence.planning.matmul_tiling import TILE
from pallas_kernels.recurrence.planning.warpgroup_tiling import (
    FRAGMENT_WORDS,
    PIECES_IN_FLIGHT,
    WarpgroupTiling,
)
from pallas_kernels.simt import WARP, Buffer, Global, Machine, Shared, Value, split_index
from pallas_kernels.simt.across_blocks import from_packets, to_packets, turn_tag

Result = TypeVar("Result")
QuadShares = Sequence[Sequence[Share]]  # of the upper and the lower row, and then of each pair


class Mail(NamedTuple):
    """The global memory that a warp shares with its peers. Each message takes two rows in turn.

    Attributes:
        counter: How many messages the warps that share its operands have sent.
        operands, operand_row: Where those lie.
        partials, partial_row: Where the partial sums lie for the first member of its team.
    """

    counter: Global
    operands: Buffer
    operand_row: Value
    partials: Buffer
    partial_row: Value


class Turns(NamedTuple):
    """The order in which a block's warpgroups multiply. Left alone, all would do so at once.

    Attributes:
        own, takers: This warpgroup's turn, and how many warpgroups have rows.
    """

    gpu: Machine
    own: Value
    takers: Value

    def take(self, is_first_step: Value) -> None:
        self.gpu.take_turn(self.own, (self.own > 0) | (self.takers > 1) & ~is_first_step)

    def pass_on(self, is_last_step: Value) -> None:
        following = simt.where(self.own + 1 < self.takers, self.own + 1, 0)
        self.gpu.pass_turn(following, (following > 0) | (self.takers > 1) & ~is_last_step)


class LaneProduct:
    """One thread's part. Its warpgroup's sums have a column for each unit of the team."""

    def __init__(
        self,
        gpu: Machine,
        tiling: WarpgroupTiling,
        position: Position,
        weights: Shared,
        mail: Mail,
        turns: Turns,
    ) -> None:
        self.gpu, self.tiling, self.matmul, self.config = gpu, tiling, tiling.matmul, tiling.config
        self.weights, self.mail, self.turns = weights, mail, turns
        self.sender, self.member = split_index(position.rank, self.matmul.team)
        self.lane = gpu.thread & WARP - 1

    def post(self, step: Value, quads: Quads, index: int, shares: QuadShares) -> None:
        """Gives the product one unit tile of the `index`-th slice of its operand."""
        gpu, config, matmul, dtype = self.gpu, self.config, self.matmul, self.matmul.product.dtype
        width, tiles = config.problem.width, config.unit_tiles
        rows = []
        for quad, own in zip(quads, shares, strict=True):
            pairs = zip(quad.tiles, own, strict=True)
            units = [x for t, s in pairs for x in t.without_padding(s, width, config.span(width))]
            words = gpu.pack(units, dtype)
            rows.append(gpu.round_to_tf32(words) if dtype == FLOAT else words)
        words = [word for column in zip(*rows, strict=True) for word in column]
        tile_words = matmul.pair_words * FRAGMENT_WORDS
        target = self._operands(step) + self.sender * (tiles * tile_words)
        target += (index * matmul.senders * tiles + quads.upper.unit_tile) * tile_words
        for half in range(matmul.pair_words):
            gpu.store(target + half * FRAGMENT_WORDS, words[4 * half : 4 * half + 4])

    def send(self) -> None:
        self.gpu.sync_warp()
        self.gpu.arrive(self.mail.counter, self.lane == 0)

    def multiply(
        self, step: Value, is_last: Value, meanwhile: Callable[[], Result]
    ) -> tuple[list[Value], Result]:
        """The thread's sums. `meanwhile` is called once registers are free, and may start loads."""
        gpu, matmul, steps = self.gpu, self.matmul, self.matmul.warp_inner_steps
        columns, depth, source = TILE * matmul.outer_tiles, self.tiling.depth, self._operands(step)
        gpu.wait_for_count(self.mail.counter, (step + 1) * matmul.senders, self.lane == 0)
        loads = (gpu.load(source + each * FRAGMENT_WORDS, 4) for each in range(steps))
        in_flight = collections.deque(itertools.islice(loads, PIECES_IN_FLIGHT * depth))
        sums, starts = [simt.float32(0)] * (columns // 2), range(0, steps, depth)
        has_room = not self.tiling.missing_registers
        self.turns.take(step == 0)
        for start in starts:
            # The next warpgroup starts early, and fills the gaps between this one's pieces.
            if start == starts[len(starts) // 2]:
                self.turns.pass_on(is_last)
            if start == starts[-min(1 + has_room, len(starts))] and not matmul.scatters:
                result = meanwhile()
            if has_room or len(in_flight) == PIECES_IN_FLIGHT * depth:
                gpu.sync_warp()  # or ptxas would put off each load until just before its use
            piece = [in_flight.popleft() for _ in range(min(depth, steps - start))]
            weights = self.weights + 8 * columns * start
            sums = gpu.warpgroup_mma(matmul.product.dtype, piece, weights, sums)
            in_flight.extend(itertools.islice(loads, depth))
        if not matmul.scatters:
            return sums, result
        own = len(sums) // matmul.team
        self._scatter(step, sums[own:])
        result = meanwhile()
        terms = sums[:own] + self._collect(step)
        return [total(terms[index::own]) for index in range(own)], result

    def shares(self, sums: list[Value], index: int, unit_tile: int) -> QuadShares:
        """One unit tile of the `index`-th slice of the result."""
        start = 8 * (index * self.config.unit_tiles + unit_tile)
        return [[sums[start + at : start + at + 2] for at in (row, row + 4)] for row in (0, 2)]

    def _operands(self, step: Value) -> Global:
        return self.mail.operands.at(self.mail.operand_row + (step & 1), 4 * self.lane)

    def _partials(self, step: Value, member: Value) -> Global:
        row = self.mail.partial_row + 2 * member + (step & 1)
        return self.mail.partials.at(row, 4 * self.lane)

    def _scatter(self, step: Value, sums: Sequence[Value]) -> None:
        """Sends each other member its sums, as packets."""
        team = self.matmul.team
        packets = to_packets(self.gpu.pack(sums), turn_tag(step), dense=True)
        inboxes = [self._partials(step, split_index(self.member + n, team)[1]) for n in range(team)]
        for start in range(0, len(packets), 4):
            inbox = inboxes[1 + start * (team - 1) // len(packets)]
            self.gpu.store_packets(inbox + WARP * start, packets[start : start + 4])

    def _collect(self, step: Value) -> list[Value]:
        inbox = self._partials(step, self.member)
        sources = [inbox + each for each in range(0, self.tiling.partial_words, FRAGMENT_WORDS)]
        packets = self.gpu.poll_packets(sources, turn_tag(step))
        return self.gpu.unpack(from_packets(packets, dense=True))
