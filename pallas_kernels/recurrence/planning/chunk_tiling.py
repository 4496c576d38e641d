"""How the chunk schedule spreads columns and chunks of time over blocks, and what that costs.

A *column* is what one thread owns at a step: a pair of units in one row of one head, or a whole row
that is written out in scalars. A block has some neighbouring columns, with a thread for each in
each of a few consecutive chunks.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Self

from pallas_kernels.recurrence.passes.replay import FEWEST_TO_REPLAY
from pallas_kernels.recurrence.planning.chunk_shape import ChunkShape, StepCost, padded_words
from pallas_kernels.recurrence.planning.kernel import padded_width
from pallas_kernels.recurrence.planning.problem import Problem, ceil_div, round_up
from pallas_kernels.simt import WARP, WARPGROUP, SharedMemory

_MOST_THREADS = 256  # of an SM, so that each may have all the registers that a thread can
# In nanoseconds: a load from memory; an instruction of a lone warp, and of one among many; a
# launch; a word of a summary that is chained; and the further wait for a span's summary.
_LATENCY, _INSTRUCTION, _ISSUE, _LAUNCH, _CHAINED, _SPAN = 900, 1.2, 0.18, 8000, 3, 35
# Likewise a word from memory, on an SM's share of the bandwidth, and on an SM that has it all.
_WORD, _LONE_WORD = 0.117, 0.085
_SECTOR, _LINE = 32, 128  # bytes


@dataclasses.dataclass(frozen=True)
class ChunkTiling:
    """One tiling of an affine `Problem`.

    Attributes:
        lanes: The columns of a block.
        chunks: The chunks that a block takes side by side.
        spans: The blocks that share the same columns, each with its own span of time. With one
            span and several chunks, a chunk is one batch of steps, and the block goes through time
            in *tiles* of so many chunks.
    """

    problem: Problem
    lanes: int
    chunks: int = 1
    spans: int = 1

    @classmethod
    def all(cls, problem: Problem) -> Iterator[Self]:
        """Those worth comparing. A kernel with checkpoints has no other schedule to turn to."""
        one_warp = cls(problem, WARP)
        shape, widest = one_warp.shape, 2 * one_warp.columns - 1
        has_batches = shape.at_once >= 4 and shape.steps >= FEWEST_TO_REPLAY
        in_order = has_batches or shape.checkpoint_every
        in_tiles = has_batches and shape.allows_short_chunks
        shortest = 1 if shape.allows_short_chunks else math.isqrt(shape.steps // 2)
        for lanes, chunks in itertools.product([2**power for power in range(9)], repeat=2):
            tiling = cls(problem, lanes, chunks)
            has_columns = lanes <= widest or tiling == one_warp
            fewest_threads = WARPGROUP if chunks > 1 else WARP
            if not (has_columns and fewest_threads <= tiling.threads <= _MOST_THREADS):
                continue
            if (chunks > 1 and in_tiles) or (chunks == 1 and in_order):
                yield tiling
            most = ceil_div(shape.steps, chunks * max(shortest, shape.shortest_chunk))
            to_fill = problem.target.sms / tiling.column_groups
            counts = {min(most, max(2, int(to_fill * 2**power))) for power in range(-3, 2)}
            yield from (cls(problem, lanes, chunks, spans) for spans in sorted(counts - {1}))

    @property
    def shape(self) -> ChunkShape:
        assert self.problem.chunk_shape
        return self.problem.chunk_shape

    @property
    def team(self) -> int:
        """The lanes that add up their units (`codegen/unit_sums.py`)."""
        whole_row = 2 ** (self.pairs - 1).bit_length()
        return min(self.lanes, WARP, whole_row) if self.shape.unit_sums else 1

    @property
    def pairs(self) -> int:
        """Those of the widest slices."""
        return ceil_div(padded_width(self.problem.width, self.problem.alignment), 2)

    @property
    def row_columns(self) -> int:
        """Those of one head of a row, in whole teams."""
        return round_up(self.pairs, self.team)

    @property
    def columns(self) -> int:
        problem = self.problem
        return problem.weight_sets * problem.batch * problem.heads * self.row_columns

    @property
    def column_groups(self) -> int:
        return ceil_div(self.columns, self.lanes)

    @property
    def threads(self) -> int:
        """Those of a block that have work."""
        return self.lanes * self.chunks

    @property
    def in_tiles(self) -> bool:
        return self.spans == 1 and self.chunks > 1

    @property
    def length(self) -> int:
        """The steps of a chunk."""
        unit = self.shape.shortest_chunk
        units = 1 if self.in_tiles else ceil_div(self.shape.steps, self.spans * self.chunks * unit)
        return units * unit

    @property
    def memory(self) -> SharedMemory:
        shape, threads = self.shape, self.threads
        return SharedMemory(
            replayed=threads * shape.checkpoint_every * padded_words(shape.replayed_words),
            summaries=threads * padded_words(shape.summary_words) if self.chunks > 1 else 0,
            starts=threads * padded_words(shape.state_words) if self.in_tiles else 0,
            verdicts=self.lanes if self.in_tiles else 0,
        )

    def nanoseconds(self) -> float:
        """About how long the whole pass takes."""
        shape = self.shape
        chain = _CHAINED * (shape.summary_words + shape.state_words) * self.chunks
        if self.in_tiles:
            instructions = shape.step.instructions + 3 * shape.summary_words
            return self._launch(shape.step._replace(instructions=instructions), chain)
        if self.spans == 1:
            return self._launch(shape.step)
        across = self.spans * (_SPAN + 2 * _CHAINED * shape.summary_words)
        return self._launch(shape.summary_step) + 2 * chain + across + self._launch(shape.step)

    def _launch(self, step: StepCost, chain: float = 0) -> float:
        """Latency, the SMs' arithmetic or memory's bandwidth bounds it. They overlap in part."""
        shape, target = self.shape, self.problem.target
        blocks = ceil_div(self.column_groups * self.spans, target.sms)
        by_memory = target.shared_words // max(1, self.memory.words)
        resident = max(1, min(blocks, _MOST_THREADS // max(WARPGROUP, self.threads), by_memory))
        instruction = max(_INSTRUCTION, _ISSUE * resident * self.threads / WARP)
        batch = max(_LATENCY, shape.at_once * step.instructions * instruction + chain)
        batches = ceil_div(shape.steps, self.spans * self.chunks * shape.at_once)
        on_chip = ceil_div(blocks, resident) * (batches + 1) * batch
        # Memory is slower for short runs of bytes, and far slower for parts of a sector, unless
        # the next step has the rest.
        run = min(_LINE, self.lanes * shape.column_bytes)
        word = _WORD * (7 / 8 + _SECTOR / 2 / max(run, _SECTOR))
        if run < _SECTOR and self.column_groups > 1:
            word = _WORD * 3 * _SECTOR / run
        words = step.words * self.columns * shape.steps
        memory = words * max(word / target.sms, _LONE_WORD / (self.column_groups * self.spans))
        return _LAUNCH + max(on_chip, memory) + min(on_chip, memory) / 4
