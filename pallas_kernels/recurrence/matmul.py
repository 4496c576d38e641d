"""The recurrent matmul on tensor cores: `h · R` forward, and `d_gates · Rᵀ` backward.

Thread tiles send operands; each warp multiplies some of them by the weights that it keeps, and
sends the partial sums back to the tiles. The weights are the tensor core's left operand, so that
the batch is its narrow side, of 8 rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp

from pallas_kernels.recurrence.config import TILE, Config
from pallas_kernels.recurrence.exchange import Exchange
from pallas_kernels.recurrence.pairs import Pair, total
from pallas_kernels.recurrence.problem import ceil_div
from pallas_kernels.recurrence.thread_tile import Position, ThreadTile
from pallas_kernels.recurrence.weights import load_fragments
from pallas_kernels.simt import WARP, Buffer, Machine, Shared, Value, split_index

Result = TypeVar("Result")
_PAIRS = TILE // 2
_ACCUMULATORS = 4  # enough independent sums to dropout_mask a tensor core busy


class TensorCoreMatmul:
    """Operands lie as `[tile, row, unit]`, and partial sums as `[part, tile]` of `_place`."""

    def __init__(
        self,
        gpu: Machine,
        config: Config,
        position: Position,
        weights: Buffer,
        shared_weights: Shared,
        operands: Exchange,
        partials: Exchange,
    ) -> None:
        self.gpu, self.config, self.operands, self.partials = gpu, config, operands, partials
        index = gpu.thread - (config.threads - config.matmul_threads)
        self.multiplies = config.threads == config.matmul_threads or index >= 0
        warp, lane = split_index(jnp.maximum(index, 0), WARP)
        self.outer_split, self.split = split_index(warp, config.split_k)
        self.g, self.q = split_index(lane, 4)
        self.rows_a_lane = 1 if config.rows <= 4 else 2
        self.partial_pair_words = config.partial_dtype.itemsize // 2
        self.partial_tile_words = config.rows * _PAIRS * self.partial_pair_words
        self.weights = load_fragments(gpu, config, weights, shared_weights, position, index)

    def send(self, step: Value, tile: ThreadTile, slices: Sequence[Pair]) -> Any:
        """Gives the matmul of `step` a tile's operands: h, or each gate's cotangent."""
        gpu, config, problem = self.gpu, self.config, self.config.problem
        place = Shared(
            ((tile.unit_tile * config.rows + tile.row) * _PAIRS + tile.pair) * problem.pair_words
        )

        def post() -> None:
            for index, pair in enumerate(slices):
                words = gpu.pack(pair, problem.dtype)
                words = gpu.round_to_tf32(words) if problem.dtype == jnp.float32 else words
                offset = index * config.unit_tiles * config.rows * _PAIRS * problem.pair_words
                self.operands.post(step, None, place + offset, words)

        gpu.when(tile.present, post)

    def multiply(self, step: Value, meanwhile: Callable[[], Result]) -> Result:
        """Multiplies what was sent, and calls `meanwhile` where threads would wait the longest."""

        def exchange(messages: Exchange, *, overlapped: bool) -> Any:
            messages.send(step)
            result = meanwhile() if overlapped else None
            messages.receive(step)
            return result

        scatters = self.config.reduce_scatters
        before = exchange(self.operands, overlapped=not scatters)
        self.gpu.when(self.multiplies, lambda: self._multiply(step))
        after = exchange(self.partials, overlapped=scatters)
        return after if scatters else before

    def receive(self, step: Value, tile: ThreadTile, sent: Any) -> list[Pair]:
        """A tile's results of the matmul of `step`: each gate's, or h's cotangent."""
        gpu, config = self.gpu, self.config
        slices = 1 if config.problem.backward else config.problem.gates
        slice_words = config.unit_tiles * self.partial_tile_words
        unit_tile = jnp.minimum(tile.unit_tile, config.unit_tiles - 1)
        row = jnp.minimum(tile.row, config.rows - 1)
        first = self.partials.inbox(step) + self._place(unit_tile, row, tile.pair)

        def slice_total(index: int) -> Pair:
            offsets = range(index * slice_words, config.partial_words, slices * slice_words)
            parts = [gpu.load(first + offset, self.partial_pair_words) for offset in offsets]
            pairs = [gpu.unpack(words, config.partial_dtype) for words in parts]
            return [total(terms) for terms in zip(*pairs, strict=True)]

        return [slice_total(index) for index in range(slices)]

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
        gpu, config, problem = self.gpu, self.config, self.config.problem
        inbox = self.operands.inbox(step)
        row_words, inner_tiles = _PAIRS * problem.pair_words, config.inner_tiles // config.split_k
        inbox += self.split * (inner_tiles * config.rows * row_words) + self.q * (row_words // 4)
        # With four rows or fewer, each is read twice, so that every lane ends up with one.
        first_row = self.g >> (2 - self.rows_a_lane)
        lines = [
            inbox + jnp.minimum(first_row + rows, config.rows - 1) * row_words
            for rows in range(0, config.rows, 8)
        ]
        # A few outer tiles at a time; if they are too few, each sum is taken as several chains.
        rounds = ceil_div(config.warp_outer_tiles * len(lines), _ACCUMULATORS)
        at_once = ceil_div(config.warp_outer_tiles, rounds)
        chains = max(1, min(_ACCUMULATORS // (at_once * len(lines)), config.warp_inner_steps // 2))

        for start in range(0, config.warp_outer_tiles, at_once):
            outers = range(start, min(start + at_once, config.warp_outer_tiles))
            zeros = [jnp.float32(0)] * 4
            sums = {(o, n): [zeros] * chains for o in outers for n in range(len(lines))}
            for inner in range(config.warp_inner_steps):
                tile, half = divmod(inner, problem.pair_words)
                if half == 0:
                    offset = tile * config.rows * row_words
                    operands = [gpu.load(line + offset, row_words // 4) for line in lines]
                for outer in outers:
                    fragment = self.weights[outer * config.warp_inner_steps + inner]
                    a = gpu.load(fragment, 4) if isinstance(fragment, Shared) else fragment
                    for n, words in enumerate(operands):
                        chain, b = sums[outer, n], words[2 * half : 2 * half + 2]
                        chain[inner % chains] = gpu.mma(problem.dtype, a, b, chain[inner % chains])
            for n in range(len(lines)):
                totals = {o: [total(c) for c in zip(*sums[o, n], strict=True)] for o in outers}
                self._post_rows(step, 8 * n, totals)

    def _post_rows(self, step: Value, first_row: int, sums: dict[int, list[Value]]) -> None:
        config, rows = self.config, self.config.rows - first_row

        def post_tiles() -> None:
            for outer, values in sums.items():
                left = config.outer_tiles - outer * config.outer_splits
                post = functools.partial(self._post_tile, step, outer, first_row, values)
                self.gpu.when(left >= config.outer_splits or self.outer_split < left, post)

        self.gpu.when(rows >= 4 * self.rows_a_lane or self.q * self.rows_a_lane < rows, post_tiles)

    def _post_tile(self, step: Value, outer: int, first_row: int, sums: list[Value]) -> None:
        config, row = self.config, self.q * self.rows_a_lane
        # As much of each address as can be is a constant, which saves registers.
        message_tiles = config.unit_tiles if config.reduce_scatters else config.outer_tiles
        to, tile, skipped = None, self.outer_split, outer * config.outer_splits
        if config.reduce_scatters:
            blocks, rest = divmod(skipped, config.unit_tiles)
            (to, tile), skipped = split_index(self.outer_split + rest, config.unit_tiles), 0
            to += blocks
        place = Shared(self._place(self.split * message_tiles + tile, row, self.g))
        place += skipped * self.partial_tile_words + first_row * _PAIRS * self.partial_pair_words
        values = [sums[0], sums[2], sums[1], sums[3]][: 2 * self.rows_a_lane]
        self.partials.post(step, to, place, self.gpu.pack(values, config.partial_dtype))
