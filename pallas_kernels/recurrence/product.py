"""The recurrent product: `h · R` forward, and `d_gates · Rᵀ` backward.

Seats send operands; every warp multiplies some of them by the weights that it keeps, and sends the
partial sums back to the seats. The weights are the tensor core's left operand, so that the batch is
its narrow side, of 8 rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp

from pallas_kernels.recurrence.mailboxes import Mailbox
from pallas_kernels.recurrence.pairs import Pair, total
from pallas_kernels.recurrence.plan import TILE, Plan, ceil_div
from pallas_kernels.recurrence.seats import Position, Seat
from pallas_kernels.recurrence.weights import load_fragments
from pallas_kernels.simt import WARP, Buffer, Machine, Shared, SharedMemory, Value, split_index

Result = TypeVar("Result")
_PAIRS = TILE // 2
_ACCUMULATORS = 4  # enough independent sums to keep a tensor core busy


class TensorCoreProduct:
    """Operands lie as `[tile, row, unit]`, and partial sums as `[part, tile]` of `_place`."""

    def __init__(
        self,
        gpu: Machine,
        plan: Plan,
        weights: Buffer,
        position: Position,
        memory: SharedMemory,
        mailboxes: tuple[Mailbox, Mailbox],
    ) -> None:
        self.gpu, self.plan = gpu, plan
        self.operands, self.partials = mailboxes
        # The last warps multiply, and the first have the seats.
        rank = gpu.thread - (plan.threads - plan.multiplying_threads)
        self.multiplies = plan.threads == plan.multiplying_threads or rank >= 0
        warp, lane = split_index(jnp.maximum(rank, 0), WARP)
        self.group, self.split = split_index(warp, plan.splits)
        self.g, self.q = split_index(lane, 4)
        self.rows_a_lane = 1 if plan.rows <= 4 else 2
        self.partial_pair_words = plan.partial_dtype.itemsize // 2
        self.partial_tile_words = plan.rows * _PAIRS * self.partial_pair_words
        self.weights = load_fragments(gpu, plan, memory, weights, position, rank)

    def send(self, step: Value, seat: Seat, planes: Sequence[Pair]) -> Any:
        """Gives the product of `step` a seat's operands: h, or each gate's cotangent."""
        gpu, plan, work = self.gpu, self.plan, self.plan.work
        place = Shared(((seat.tile * plan.rows + seat.row) * _PAIRS + seat.pair) * work.pair_words)

        def post() -> None:
            for plane, pair in enumerate(planes):
                words = gpu.pack(pair, work.dtype)
                words = gpu.round_to_tf32(words) if work.dtype == jnp.float32 else words
                offset = plane * plan.tiles * plan.rows * _PAIRS * work.pair_words
                self.operands.post(step, None, place + offset, words)

        gpu.when(seat.present, post)

    def multiply(self, step: Value, meanwhile: Callable[[], Result]) -> Result:
        """Multiplies what was sent, and calls `meanwhile` where threads would wait the longest."""

        def multiply() -> None:
            self.gpu.when(self.multiplies, lambda: self._multiply(step))
            self.partials.dispatch(step)

        self.operands.dispatch(step)
        if self.plan.scatters:
            multiply()
            result = meanwhile()
        else:
            result = meanwhile()
            multiply()
        return result

    def receive(self, step: Value, seat: Seat, sent: Any) -> list[Pair]:
        """A seat's results of the product of `step`: each gate's, or h's cotangent."""
        gpu, plan = self.gpu, self.plan
        planes = 1 if plan.work.backward else plan.work.gates
        plane_words = plan.tiles * self.partial_tile_words
        tile, row = jnp.minimum(seat.tile, plan.tiles - 1), jnp.minimum(seat.row, plan.rows - 1)
        first = self.partials.collect(step) + self._place(tile, row, seat.pair)

        def plane_total(plane: int) -> Pair:
            offsets = range(plane * plane_words, plan.partial_words, planes * plane_words)
            parts = [gpu.load(first + offset, self.partial_pair_words) for offset in offsets]
            pairs = [gpu.unpack(words, plan.partial_dtype) for words in parts]
            return [total(terms) for terms in zip(*pairs, strict=True)]

        return [plane_total(plane) for plane in range(planes)]

    def close(self, step: Value) -> None:
        self.operands.close(step)
        self.partials.close(step)

    def _place(self, tile: Value, row: Value, pair: Value) -> Value:
        """Where a pair's partial sum lies. A lane's rows are adjacent, and no banks conflict."""
        line, within = split_index(row, self.rows_a_lane)
        index = (line * _PAIRS + (pair ^ 2 * (line & 3))) * self.rows_a_lane + within
        return tile * self.partial_tile_words + index * self.partial_pair_words

    def _multiply(self, step: Value) -> None:
        """One warp's part: its outer tiles, times its split of the inner ones, for every row."""
        gpu, plan, work = self.gpu, self.plan, self.plan.work
        inbox = self.operands.collect(step)
        row_words, inner_tiles = _PAIRS * work.pair_words, plan.inner_tiles // plan.splits
        inbox += self.split * (inner_tiles * plan.rows * row_words) + self.q * (row_words // 4)
        # With four rows or fewer, each is read twice, so that every lane ends up with one.
        first_row = self.g >> (2 - self.rows_a_lane)
        lines = [
            inbox + jnp.minimum(first_row + rows, plan.rows - 1) * row_words
            for rows in range(0, plan.rows, 8)
        ]
        # A few outer tiles at a time; if they are too few, each sum is taken as several chains.
        rounds = ceil_div(plan.warp_outer_tiles * len(lines), _ACCUMULATORS)
        at_once = ceil_div(plan.warp_outer_tiles, rounds)
        chains = max(1, min(_ACCUMULATORS // (at_once * len(lines)), plan.warp_inner_steps // 2))

        for start in range(0, plan.warp_outer_tiles, at_once):
            outers = range(start, min(start + at_once, plan.warp_outer_tiles))
            zeros = [jnp.float32(0)] * 4
            sums = {(o, n): [zeros] * chains for o in outers for n in range(len(lines))}
            for inner in range(plan.warp_inner_steps):
                tile, half = divmod(inner, work.pair_words)
                if half == 0:
                    offset = tile * plan.rows * row_words
                    operands = [gpu.load(line + offset, row_words // 4) for line in lines]
                for outer in outers:
                    fragment = self.weights[outer * plan.warp_inner_steps + inner]
                    a = gpu.load(fragment, 4) if isinstance(fragment, Shared) else fragment
                    for n, words in enumerate(operands):
                        chain, b = sums[outer, n], words[2 * half : 2 * half + 2]
                        chain[inner % chains] = gpu.mma(work.dtype, a, b, chain[inner % chains])
            for n in range(len(lines)):
                totals = {o: [total(c) for c in zip(*sums[o, n], strict=True)] for o in outers}
                self._post_rows(step, 8 * n, totals)

    def _post_rows(self, step: Value, first_row: int, sums: dict[int, list[Value]]) -> None:
        plan, rows = self.plan, self.plan.rows - first_row

        def post_tiles() -> None:
            for outer, values in sums.items():
                groups = plan.outer_tiles - outer * plan.groups
                post = functools.partial(self._post_tile, step, outer, first_row, values)
                self.gpu.when(groups >= plan.groups or self.group < groups, post)

        self.gpu.when(rows >= 4 * self.rows_a_lane or self.q * self.rows_a_lane < rows, post_tiles)

    def _post_tile(self, step: Value, outer: int, first_row: int, sums: list[Value]) -> None:
        plan, row = self.plan, self.q * self.rows_a_lane
        # As much of each address as can be is a constant, which saves registers.
        parcel_tiles = plan.tiles if plan.scatters else plan.outer_tiles
        to, tile, skipped = None, self.group, outer * plan.groups
        if plan.scatters:
            blocks, rest = divmod(skipped, plan.tiles)
            (to, tile), skipped = split_index(self.group + rest, plan.tiles), 0
            to += blocks
        place = Shared(self._place(self.split * parcel_tiles + tile, row, self.g))
        place += skipped * self.partial_tile_words + first_row * _PAIRS * self.partial_pair_words
        values = [sums[0], sums[2], sums[1], sums[3]][: 2 * self.rows_a_lane]
        self.partials.post(step, to, place, self.gpu.pack(values, plan.partial_dtype))
