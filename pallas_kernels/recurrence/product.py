"""The recurrent product: `h · R` forward, and `d_gates · Rᵀ` backward.

Seats send operands; every warp multiplies some of them by the weights that it keeps, and sends the
partial sums back to the seats. The weights are the tensor core's left operand, so that the batch is
its narrow side, of 8 rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.mailboxes import Mailbox
from pallas_kernels.recurrence.plan import TILE, Plan, ceil_div
from pallas_kernels.recurrence.seats import Pair, Position, Seat
from pallas_kernels.simt import WARP, Buffer, Machine, Shared, SharedMemory, Value, split_index

Result = TypeVar("Result")
_PAIRS = TILE // 2
_ACCUMULATORS = 4  # enough independent sums to keep a tensor core busy


def arrange_weights(recurrent_kernel: jax.Array, plan: Plan) -> jax.Array:
    """Puts `[directions, H, gates, H]` weights in the order in which threads load them."""
    work, units = plan.work, plan.tiles * TILE
    if plan.schedule == "thread":
        padding = (0, 2 - work.hidden)
        weights = jnp.pad(recurrent_kernel.astype(work.dtype), [(0, 0), padding, (0, 0), padding])
        return weights.reshape(work.directions, -1)
    padding = (0, plan.blocks * units - work.hidden)
    weights = jnp.pad(recurrent_kernel.astype(work.dtype), [(0, 0), padding, (0, 0), padding])
    weights = weights.reshape(work.directions, -1, work.gates, plan.blocks, units)
    weights = jnp.einsum("digbu->dbigu" if work.backward else "digbu->dbgui", weights)
    weights = weights.reshape(-1, plan.outer_tiles * TILE, plan.inner_tiles * TILE)
    unused = plan.warp_outer_tiles * plan.groups - plan.outer_tiles
    weights = jnp.pad(weights, [(0, 0), (0, unused * TILE), (0, 0)])
    # A lane (g, q) takes the outer units 2g + r, and the four inner units from 4q.
    outer = plan.warp_outer_tiles, plan.groups, 8, 2
    inner = plan.splits, plan.inner_tiles // plan.splits, 4, work.pair_words, 2, -1
    weights = jnp.einsum("boGgrsiqwke->boiwGsgqkre", weights.reshape(len(weights), *outer, *inner))
    return weights.reshape(len(weights) * plan.fragments, -1)


class ThreadProduct:
    """For one or two units, where a thread has the whole row and sends it to itself."""

    def __init__(self, gpu: Machine, plan: Plan, weights: Buffer, position: Position) -> None:
        self.work = work = plan.work
        pairs = [
            gpu.load(weights.at(position.direction, 2 * index), work.pair_words)
            for index in range(2 * work.gates)
        ]
        pairs = [gpu.unpack(words, work.dtype) for words in pairs]
        self.weights = pairs[: work.gates], pairs[work.gates :]  # from unit, gate, to unit

    def send(self, step: Value, seat: Seat, planes: Sequence[Pair]) -> Any:
        return [list(pair) for pair in planes]

    def multiply(self, step: Value, meanwhile: Callable[[], Result]) -> Result:
        return meanwhile()

    def receive(self, step: Value, seat: Seat, sent: Any) -> list[Pair]:
        weights, units, gates = self.weights, range(self.work.hidden), range(self.work.gates)
        if self.work.backward:
            terms = [[sent[g][j] * weights[i][g][j] for g in gates for j in units] for i in (0, 1)]
            return [[_total(terms[0]), _total(terms[1])]]
        return [
            [_total([sent[0][i] * weights[i][g][j] for i in units]) for j in (0, 1)] for g in gates
        ]

    def close(self, step: Value) -> None:
        """Nothing is in flight."""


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
        first = plan.threads - plan.multiplying_threads
        self.multiplies = first == 0 or gpu.thread >= first
        self.thread = jnp.maximum(gpu.thread - first, 0)
        warp, lane = split_index(self.thread, WARP)
        self.group, self.split = split_index(warp, plan.splits)
        self.g, self.q = split_index(lane, 4)
        self.rows_a_lane = 1 if plan.rows <= 4 else 2
        self.partial_pair_words = plan.partial_dtype.itemsize // 2
        self.partial_tile_words = plan.rows * _PAIRS * self.partial_pair_words
        self.weights = self._load_weights(weights, position, memory)

    def _load_weights(
        self, weights: Buffer, position: Position, memory: SharedMemory
    ) -> list[list[Value] | Shared]:
        gpu, plan, dtype = self.gpu, self.plan, self.plan.work.dtype
        first = (position.direction * plan.blocks + position.member) * plan.fragments
        column = self.thread * (16 // dtype.itemsize)
        spare = (
            memory.reserve(4 * plan.shared_fragments * plan.multiplying_threads) + 4 * self.thread
        )
        fragments: list[list[Value] | Shared] = []
        for index in range(plan.fragments):
            words = gpu.load(weights.at(first + index, column), 4)
            words = gpu.round_to_tf32(words) if dtype == jnp.float32 else words
            # Spread evenly, the loads from shared memory hide behind the other fragments' products.
            if (index * plan.shared_fragments) % plan.fragments < plan.shared_fragments:
                gpu.store(spare, words, self.multiplies)
                fragments.append(spare)
                spare += 4 * plan.multiplying_threads
            else:
                fragments.append(words)
        return fragments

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

        def total(plane: int) -> Pair:
            offsets = range(plane * plane_words, plan.partial_words, planes * plane_words)
            parts = [gpu.load(first + offset, self.partial_pair_words) for offset in offsets]
            pairs = [gpu.unpack(words, plan.partial_dtype) for words in parts]
            return [_total(terms) for terms in zip(*pairs, strict=True)]

        return [total(plane) for plane in range(planes)]

    def close(self, step: Value) -> None:
        self.operands.close(step)
        self.partials.close(step)

    def _place(self, tile: Value, row: Value, pair: Value) -> Value:
        """Where a pair's partial sum lies. A lane's rows are adjacent, and no banks conflict."""
        line, within = split_index(row, self.rows_a_lane)
        index = (line * _PAIRS + (pair ^ 2 * (line & 3))) * self.rows_a_lane + within
        return tile * self.partial_tile_words + index * self.partial_pair_words

    def _multiply(self, step: Value) -> None:
        inbox = self.operands.collect(step)
        gpu, plan, work = self.gpu, self.plan, self.plan.work
        row_words, inner_tiles = _PAIRS * work.pair_words, plan.inner_tiles // plan.splits
        inbox += self.split * (inner_tiles * plan.rows * row_words) + self.q * (row_words // 4)
        # With four rows or fewer, each is read twice, so that every lane ends up with one.
        first_row = self.g >> (2 - self.rows_a_lane)
        lines = [
            inbox + jnp.minimum(first_row + rows, plan.rows - 1) * row_words
            for rows in range(0, plan.rows, 8)
        ]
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
                totals = {o: [_total(c) for c in zip(*sums[o, n], strict=True)] for o in outers}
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


def _total(terms: Sequence[Value]) -> Value:
    """A sum as a tree, whose additions don't wait for one another."""
    half = len(terms) // 2
    return terms[0] if len(terms) == 1 else _total(terms[:half]) + _total(terms[half:])
