"""How a problem is tiled over blocks, warps and threads.

A *block group* owns a few rows of the batch, in one direction, for all of time. Each of its blocks
owns some *unit tiles* of 16 units, and keeps the recurrent weights of their gates on chip. Each
thread that runs the gate function owns a pair of neighbouring units, in one row or a few.
"""

import dataclasses
from functools import cached_property

import numpy as np

from pallas_kernels.recurrence.problem import Problem, ceil_div
from pallas_kernels.simt import WARP

TILE = 16


@dataclasses.dataclass(frozen=True)
class Config:
    """One tiling of a `Problem`.

    Attributes:
        blocks: Blocks in a block group.
        rows: Rows of the batch that a block group owns.
        warps: Warps in a block.
        idle_warps: The first so many take no part in the matmul, so that their loads and stores
            overlap it.
        split_k: How many warps share each sum of the matmul.
        weight_registers: The most registers that a thread gives to weights; the rest of its weights
            stay in shared memory.
        stages: How many steps' inputs are in flight or in use.
        tile_pairs: The pairs of units in a unit tile that have a thread.
    """

    problem: Problem
    blocks: int = 1
    rows: int = 1
    warps: int = 4
    idle_warps: int = 0
    split_k: int = 1
    weight_registers: int = 128
    stages: int = 4
    tile_pairs: int = TILE // 2

    def __post_init__(self) -> None:
        if not (
            self.unit_tiles * self.tile_pairs <= self.threads
            and self.split_k <= self.warps - self.idle_warps
            and self.inner_tiles % self.split_k == 0
            and self.stages >= 2
            and self.stages.bit_count() == 1
        ):
            raise ValueError(f"The kernels can't follow {self}.")

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def block_groups(self) -> int:
        return ceil_div(self.problem.batch, self.rows) * self.problem.directions

    # Who runs the gate function

    @cached_property
    def unit_tiles(self) -> int:
        """Tiles of units that a block owns."""
        return ceil_div(self.problem.hidden, TILE * self.blocks)

    @cached_property
    def rows_per_thread(self) -> int:
        return ceil_div(self.rows, self.threads // (self.unit_tiles * self.tile_pairs))

    @property
    def row_stride(self) -> int:
        """The distance between a thread's rows."""
        return ceil_div(self.rows, self.rows_per_thread)

    @property
    def summed_rows(self) -> int:
        """How many rows the batch leaves when each thread adds its own rows up."""
        groups, rest = divmod(self.problem.batch, self.rows)
        return groups * self.row_stride + min(rest, self.row_stride)

    @property
    def gate_threads(self) -> int:
        """Threads of a block that own units. They are the first."""
        return self.unit_tiles * self.row_stride * self.tile_pairs

    # Who multiplies. Forward, a block takes all of h to its own gates; backward, it takes its own
    # gates' cotangents to a part of the sum for all of h's.

    @property
    def inner_tiles(self) -> int:
        return self.unit_tiles * (self.problem.gates if self.problem.backward else self.blocks)

    @property
    def outer_tiles(self) -> int:
        return self.unit_tiles * (self.blocks if self.problem.backward else self.problem.gates)

    @cached_property
    def outer_splits(self) -> int:
        """Among how many sets of `split_k` warps the outer tiles are shared out."""
        return min((self.warps - self.idle_warps) // self.split_k, self.outer_tiles)

    @property
    def matmul_threads(self) -> int:
        """Threads of a block that multiply. They are the last."""
        return self.outer_splits * self.split_k * WARP

    @property
    def warp_outer_tiles(self) -> int:
        return ceil_div(self.outer_tiles, self.outer_splits)

    @property
    def warp_inner_steps(self) -> int:
        """`mma` instructions along a warp's part of a sum."""
        return self.inner_tiles // self.split_k * self.problem.pair_words

    @cached_property
    def fragments(self) -> int:
        """Four-word fragments of the weights that a thread holds."""
        return self.warp_outer_tiles * self.warp_inner_steps

    @property
    def shared_fragments(self) -> int:
        return max(0, self.fragments - self.weight_registers // 4)

    # What is exchanged

    @property
    def all_gathers(self) -> bool:
        """Whether operands travel between blocks."""
        return self.blocks > 1 and not self.problem.backward

    @property
    def reduce_scatters(self) -> bool:
        """Whether partial sums travel between blocks."""
        return self.blocks > 1 and self.problem.backward

    @property
    def partial_dtype(self) -> np.dtype:
        return self.problem.dtype if self.reduce_scatters else np.dtype("float32")

    @property
    def operand_words(self) -> int:
        """The size of a block's inbox of operands."""
        return self.inner_tiles * self.rows * TILE * self.problem.dtype.itemsize // 4

    @property
    def partial_words(self) -> int:
        """The size of a block's inbox of partial sums."""
        return self.split_k * self.outer_tiles * self.rows * TILE * self.partial_dtype.itemsize // 4

    @property
    def exchanged_words(self) -> int:
        """What a block receives from its block group at each step."""
        return self.partial_words if self.problem.backward else self.operand_words
