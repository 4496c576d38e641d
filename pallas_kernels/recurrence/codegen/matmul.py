"""One product of a stage, such as `h · R` forward and `d_gates · Rᵀ` backward.

Thread tiles send operands; each warp multiplies some of them by the weights that it keeps, and
sends the partial sums back to the tiles. The weights are the tensor core's left operand, so that
the batch is its narrow side, of 8 rows.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pallas_kernels import simt
from pallas_kernels.recurrence.codegen.arithmetic import Share, total
from pallas_kernels.recurrence.codegen.exchange import Exchange
from pallas_kernels.recurrence.codegen.thread_tile import Position, ThreadTile
from pallas_kernels.recurrence.codegen.weights import ThreadWeights, WeightMemory
from pallas_kernels.recurrence.ir.operations import FLOAT
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.planning.matmul_tiling import (
    PAIRS,
    WARPGROUP_DEPTH,
    MatmulTiling,
    Pieces,
)
from pallas_kernels.recurrence.planning.problem import ceil_div
from pallas_kernels.simt import WARP, Machine, Shared, Value, split_index

_CHAINS = 4  # enough independent sums to keep a tensor core busy
_MOST_KEPT_OPERANDS = 32  # words of a lane


class Region(NamedTuple):
    """The part of an exchange's inbox from a word on."""

    exchange: Exchange
    start: int

    def inbox(self, step: Value) -> Shared:
        return self.exchange.inbox(step) + self.start

    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        self.exchange.post(step, to, place + self.start, words)


class TensorCoreMatmul:
    """Operands lie as `[tile, row, unit]`, and partial sums as `[part, tile]` of `_place`."""

    def __init__(
        self,
        gpu: Machine,
        config: Config,
        tiling: MatmulTiling,
        position: Position,
        weights: WeightMemory,
        operands: Region,
        partials: Region,
    ) -> None:
        self.gpu, self.tiling, self.config, self.rank = gpu, tiling, config, position.rank
        self.operands, self.partials = operands, partials
        index = gpu.thread - (self.config.threads - tiling.threads)
        self.multiplies = self.config.threads == tiling.threads or index >= 0
        warp, lane = split_index(simt.maximum(index, 0), WARP)
        self.split, self.outer_split = split_index(warp, tiling.outer_splits)
        self.g, self.q = split_index(lane, 4)
        self.rows_a_lane = 1 if self.config.rows <= 4 else 2
        self.row_words = PAIRS * tiling.pair_words
        self.partial_pair_words = tiling.partial_dtype.itemsize // 2
        self.partial_tile_words = self.config.rows * PAIRS * self.partial_pair_words
        self.weights = ThreadWeights(gpu, config, tiling, weights, position, index)

    def send(self, step: Value, tile: ThreadTile, slices: Sequence[Share]) -> None:
        """Gives the product of `step` a tile's operands."""
        config, tiling, widths = self.config, self.tiling, self.tiling.product.inner
        senders, (sender, _) = tiling.senders, split_index(self.rank, tiling.team)
        starts = list(itertools.accumulate((senders * config.tiles(w) for w in widths), initial=0))

        def post(width: int) -> None:
            first = tile.unit_tile + (sender * config.tiles(width) if senders > 1 else 0)
            place = Shared(first * (config.rows * self.row_words) + self._within_tile(tile))
            span = config.span(width)
            for index in (index for index, each in enumerate(widths) if each == width):
                words = self._operand_words(tile.without_padding(slices[index], width, span))
                offset = starts[index] * config.rows * self.row_words
                self.operands.post(step, None, place + offset, words)

        for width in dict.fromkeys(widths):
            self.gpu.when(tile.units[width].owned, functools.partial(post, width))

    def multiply(self, step: Value) -> None:
        """Multiplies the operands that have arrived, and posts the partial sums."""
        self.gpu.when(self.multiplies, lambda: self._multiply(step))

    def receive(self, step: Value, tile: ThreadTile, wanted: Sequence[int]) -> list[Share]:
        """A tile's share of some slices of the result."""
        gpu, config, tiling = self.gpu, self.config, self.tiling
        tiles = list(map(config.tiles, tiling.product.outer))
        inbox, row = self.partials.inbox(step), simt.minimum(tile.row, config.rows - 1)
        part_words = tiling.own_outer_tiles * self.partial_tile_words

        def slice_total(index: int) -> Share:
            first = inbox + self._place(
                simt.minimum(tile.unit_tile, tiles[index] - 1), row, tile.pair
            )
            start = sum(tiles[:index]) * self.partial_tile_words
            offsets = range(start, tiling.partial_words, part_words)
            parts = [gpu.load(first + offset, self.partial_pair_words) for offset in offsets]
            pairs = [gpu.unpack(words, tiling.partial_dtype) for words in parts]
            return [total(terms) for terms in zip(*pairs, strict=True)]

        return list(map(slice_total, wanted))

    def finish(self) -> None:
        """Called after the last step."""

    def _within_tile(self, tile: ThreadTile) -> Value:
        """Where a thread's operands lie among those of their unit tile."""
        return (tile.row * PAIRS + tile.pair) * self.tiling.pair_words

    def _operand_words(self, pair: Share) -> list[Value]:
        words = self.gpu.pack(pair, self.tiling.product.dtype)
        return self.gpu.round_to_tf32(words) if self.tiling.product.dtype == FLOAT else words

    def _place(self, tile: Value, row: Value, pair: Value) -> Value:
        """Where a pair's partial sum lies. A lane's rows are adjacent, and no banks conflict."""
        line, within = split_index(row, self.rows_a_lane)
        index = (line * PAIRS + (pair ^ 2 * (line & 3))) * self.rows_a_lane + within
        return tile * self.partial_tile_words + index * self.partial_pair_words

    def _own_operands(self, step: Value) -> Shared:
        """Where this lane's four units of its warp's first tile lie, in the first row."""
        return (
            self.operands.inbox(step)
            + self.split * self._split_words
            + self.q * (self.row_words // 4)
        )

    @property
    def _split_words(self) -> int:
        return self.tiling.inner_tiles // self.tiling.split_k * self.config.rows * self.row_words

    def _rounds(self, at_once: int) -> list[range]:
        """A warp's outer tiles, so many at a time."""
        outers = range(self.tiling.warp_outer_tiles)
        return [outers[start : start + at_once] for start in outers[::at_once]]

    def _fragments(self, rounds: Sequence[range]) -> Iterator[list[Value]]:
        """For each round, and each step along the inner axis, those of the round's outer tiles."""
        depth = self.tiling.warp_inner_steps
        order = [o * depth + inner for outers in rounds for inner in range(depth) for o in outers]
        return self.weights.in_order(order)

    def _multiply(self, step: Value) -> None:
        """One warp's part: its outer tiles, times its split of the inner ones, for every row."""
        gpu, config, tiling, row_words = self.gpu, self.config, self.tiling, self.row_words
        # A few outer tiles at a time; if they are too few, each sum is taken as several chains.
        row_tiles, dtype = ceil_div(config.rows, 8), tiling.product.dtype
        fewest_rounds = ceil_div(tiling.warp_outer_tiles * row_tiles, _CHAINS)
        at_once = ceil_div(tiling.warp_outer_tiles, fewest_rounds)
        chains = max(1, min(_CHAINS // (at_once * row_tiles), tiling.warp_inner_steps // 2))
        rounds = self._rounds(at_once)
        fragments, inbox = self._fragments(rounds), self._own_operands(step)
        # With four rows or fewer, each is read twice, so that every lane ends up with one.
        first_row = self.g >> (2 - self.rows_a_lane)
        lines = [
            inbox + simt.minimum(first_row + rows, config.rows - 1) * row_words
            for rows in range(0, config.rows, 8)
        ]
        for outers in rounds:
            # The compiler would keep the last round's operands in registers, however many.
            if outers[0] and 2 * row_tiles * tiling.warp_inner_steps > _MOST_KEPT_OPERANDS:
                gpu.sync_warp()
            zeros = [simt.float32(0)] * 4
            sums = {(o, n): [zeros] * chains for o in outers for n in range(len(lines))}
            for inner in range(tiling.warp_inner_steps):
                tile, half = divmod(inner, tiling.pair_words)
                if half == 0:
                    offset = tile * config.rows * row_words
                    operands = [gpu.load(line + offset, row_words // 4) for line in lines]
                for outer in outers:
                    a = next(fragments)
                    for n, words in enumerate(operands):
                        chain, b = sums[outer, n], words[2 * half : 2 * half + 2]
                        chain[inner % chains] = gpu.mma(dtype, a, b, chain[inner % chains])
            for n in range(len(lines)):
                totals = {o: [total(c) for c in zip(*sums[o, n], strict=True)] for o in outers}
                self._post_rows(step, 8 * n, totals)

    def _post_rows(self, step: Value, first_row: int, sums: dict[int, list[Value]]) -> None:
        """Posts eight rows of some outer tiles, which lanes hold as `mma` leaves them."""
        tiling, rows = self.tiling, self.config.rows - first_row

        def post_tiles() -> None:
            for outer, values in sums.items():
                left = tiling.outer_tiles - outer * tiling.outer_splits
                post = functools.partial(self._post_tile, step, outer, first_row, values)
                self.gpu.when(left >= tiling.outer_splits or self.outer_split < left, post)

        self.gpu.when(rows >= 4 * self.rows_a_lane or self.q * self.rows_a_lane < rows, post_tiles)

    def _post_tile(self, step: Value, outer: int, first_row: int, sums: list[Value]) -> None:
        tiling, row = self.tiling, self.q * self.rows_a_lane
        # As much of each address as can be is a constant, which saves registers.
        to, part, tile, skipped = None, self.split, self.outer_split, outer * tiling.outer_splits
        if tiling.scatters:
            blocks, rest = divmod(skipped, tiling.own_outer_tiles)
            (to, tile), skipped = split_index(self.outer_split + rest, tiling.own_outer_tiles), 0
            member = split_index(self.rank, tiling.team)[1] if tiling.gathers else self.rank
            to, part = to + blocks, member * tiling.split_k + self.split
        place = Shared(self._place(part * tiling.own_outer_tiles + tile, row, self.g))
        place += skipped * self.partial_tile_words + first_row * PAIRS * self.partial_pair_words
        values = [sums[0], sums[2], sums[1], sums[3]][: 2 * self.rows_a_lane]
        self.partials.post(step, to, place, self.gpu.pack(values, tiling.partial_dtype))


class WarpgroupMatmul(TensorCoreMatmul):
    """The same with `warpgroup_mma`, for whole eights of rows.

    With many rows, single warps would wait for shared memory, as each reads every operand for
    itself. Operands lie as `[tile, four words, row, word]`.
    """

    def finish(self) -> None:
        self.weights.keep()

    def _within_tile(self, tile: ThreadTile) -> Value:
        four, word = split_index(tile.pair * self.tiling.pair_words, 4)
        return (four * self.config.rows + tile.row) * 4 + word

    def _multiply(self, step: Value) -> None:
        gpu, tiling, rows = self.gpu, self.tiling, self.config.rows
        fragments, depth = self._fragments(self._rounds(1)), tiling.warp_inner_steps
        # Coming from a shuffle, it is known to the compiler to be the same in a whole warp.
        inbox = self.operands.inbox(step) + gpu.shuffle(self.split, 0) * self._split_words
        for outer in range(tiling.warp_outer_tiles):
            sums = [simt.float32(0)] * (rows // 2)
            for inner in range(0, depth, WARPGROUP_DEPTH):
                some = list(itertools.islice(fragments, min(WARPGROUP_DEPTH, depth - inner)))
                sums = gpu.warpgroup_mma(tiling.product.dtype, some, inbox + 8 * rows * inner, sums)
            for row in range(0, rows, 8):
                self._post_rows(step, row, {outer: sums[row // 2 : row // 2 + 4]})


class PiecewiseMatmul(WarpgroupMatmul):
    """The same for operands that come in `Pieces`. All of a warp's sums are under way at once."""

    def __init__(self, pieces: Pieces, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.pieces = pieces

    def _multiply(self, step: Value) -> None:
        gpu, tiling, pieces, rows = self.gpu, self.tiling, self.pieces, self.config.rows
        outers, depth = range(tiling.warp_outer_tiles), tiling.warp_inner_steps
        order = [o * depth + inner for steps in pieces.steps for o in outers for inner in steps]
        fragments = self.weights.in_order(order)
        own_part = gpu.shuffle(self.split, 0) * (pieces.slot_words // tiling.split_k)
        sums = [[simt.float32(0)] * (rows // 2) for _ in outers]
        for steps, piece in zip(pieces.steps, self.operands.exchange.pieces(step), strict=True):
            for outer in outers:
                some = list(itertools.islice(fragments, len(steps)))
                arguments = some, piece + own_part, sums[outer]
                sums[outer] = gpu.warpgroup_mma(tiling.product.dtype, *arguments)
        for outer, row in itertools.product(outers, range(0, rows, 8)):
            self._post_rows(step, row, {outer: sums[outer][row // 2 : row // 2 + 4]})


class ExactMatmul(TensorCoreMatmul):
    """The same in float32 multiply-adds, for at most eight rows.

    A lane multiplies the weights that it would give to `mma`, for every row. Then the four lanes
    that have the same outer units add their sums up, and each keeps the rows that `mma` would leave
    it.
    """

    def _operand_words(self, pair: Share) -> list[Value]:
        return self.gpu.pack(pair)

    def _multiply(self, step: Value) -> None:
        gpu, tiling, rows = self.gpu, self.tiling, range(self.config.rows)
        rounds = self._rounds(at_once=max(1, 8 // len(rows)))
        fragments, inbox = self._fragments(rounds), self._own_operands(step)
        for outers in rounds:
            sums = dict.fromkeys(itertools.product(outers, (0, 1), rows), simt.float32(0))
            for tile in range(tiling.warp_inner_steps // 2):
                halves = [{outer: next(fragments) for outer in outers} for _ in range(2)]
                weights = {o: gpu.unpack(halves[0][o] + halves[1][o]) for o in outers}
                for row in rows:
                    xs = gpu.unpack(gpu.load(inbox + (tile * len(rows) + row) * self.row_words, 4))
                    for k, outer, unit in itertools.product(range(4), outers, (0, 1)):
                        key = outer, unit, row
                        sums[key] = gpu.multiply_add(weights[outer][2 * k + unit], xs[k], sums[key])
            by_unit = {
                outer: [self._own_rows([sums[outer, unit, row] for row in rows]) for unit in (0, 1)]
                for outer in outers
            }
            totals = {o: [a[0], a[-1], b[0], b[-1]] for o, (a, b) in by_unit.items()}
            self._post_rows(step, 0, totals)

    def _own_rows(self, sums: list[Value]) -> list[Value]:
        """Adds each row's sum over four lanes, halving at each turn the rows that a lane keeps."""
        sums = sums + [simt.float32(0)] * (4 * self.rows_a_lane - len(sums))
        for bit in (2, 1):
            upper, half = self.gpu.has_bit(self.q, bit), len(sums) // 2
            sums = [
                simt.where(upper, high, low)
                + self.gpu.shuffle(simt.where(upper, low, high), self.gpu.thread ^ bit)
                for low, high in zip(sums[:half], sums[half:], strict=True)
            ]
        return sums
