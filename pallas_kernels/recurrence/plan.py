"""How one sweep over time is laid out on the GPU.

A *team* of blocks owns a few rows of the batch, in one direction, for all of time. Each of its
blocks owns some *tiles* of 16 units, and keeps the recurrent weights of their gates on chip. Each
thread owns a pair of neighbouring units, in one row for each of its *passes*.
"""

import dataclasses
from functools import cached_property
from typing import Literal

import numpy as np

from pallas_kernels.simt import WARP, Grid

TILE = 16
_ALIGN_FROM = 128
Schedule = Literal["thread", "block", "cluster", "grid", "step"]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def aligned_size(size: int, dtype: np.dtype) -> int:
    """The length to pad a matrix's rows to. Long ones multiply far faster in whole 16 bytes."""
    return size if size < _ALIGN_FROM else size + -size % (16 // dtype.itemsize)


def plane_width(hidden: int, dtype: np.dtype) -> int:
    """The columns that a gate or a part of the state takes in the kernels' arrays."""
    return aligned_size(hidden + hidden % 2, dtype)


@dataclasses.dataclass(frozen=True)
class Work:
    """The sizes of a sweep.

    Attributes:
        streamed_words: What a thread reads from global memory at each step of each pass.
    """

    batch: int
    directions: int
    hidden: int
    gates: int
    dtype: np.dtype
    backward: bool
    streamed_words: int

    @property
    def pair_words(self) -> int:
        return self.dtype.itemsize // 2

    @property
    def width(self) -> int:
        return plane_width(self.hidden, self.dtype)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A way to do some `Work`.

    Attributes:
        schedule: How a team shares h: not at all (a thread has a whole row), in one block's shared
            memory, across a cluster's, through L2, or by ending the launch at each step.
        blocks: Blocks in a team.
        rows: Rows of the batch that a team owns.
        warps: Warps in a block.
        idle_warps: The first so many take no part in the product, so that their seats' loads and
            stores overlap it.
        splits: How many warps share each sum of the recurrent product.
        weight_registers: The most registers that a thread gives to weights; the rest of its weights
            stay in shared memory.
        stages: How many steps' inputs are in flight or in use.
    """

    work: Work
    schedule: Schedule
    blocks: int = 1
    rows: int = 1
    warps: int = 4
    idle_warps: int = 0
    splits: int = 1
    weight_registers: int = 128
    stages: int = 4

    def __post_init__(self) -> None:
        if self.schedule == "thread":
            sound = self.work.hidden <= 2 and self.blocks == 1
        elif self.schedule == "step":
            sound = self.tiles * self.tile_threads <= self.threads
        else:
            sound = (
                (self.schedule == "block") == (self.blocks == 1)
                and (self.rows <= 4 or self.rows % 2 == 0)
                and self.tiles * self.tile_threads <= self.threads
                and self.splits <= self.warps - self.idle_warps
                and self.inner_tiles % self.splits == 0
            )
        if not sound or self.stages.bit_count() != 1 or self.stages < 2:
            raise ValueError(f"The kernels can't follow {self}.")

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def uses_tensor_cores(self) -> bool:
        return self.schedule not in ("thread", "step")

    @property
    def teams(self) -> int:
        return ceil_div(self.work.batch, self.rows) * self.work.directions

    # Who runs the gate function

    @cached_property
    def tiles(self) -> int:
        """Tiles of units that a block owns."""
        return ceil_div(self.work.hidden, TILE * self.blocks)

    @property
    def tile_threads(self) -> int:
        """Threads across one row of a tile."""
        return 1 if self.schedule == "thread" else TILE // 2

    @cached_property
    def passes(self) -> int:
        return ceil_div(self.rows, self.threads // (self.tiles * self.tile_threads))

    @property
    def pass_rows(self) -> int:
        return ceil_div(self.rows, self.passes)

    @property
    def thread_rows(self) -> int:
        """How many rows the batch leaves when each thread adds up those of its passes."""
        teams, rest = divmod(self.work.batch, self.rows)
        return teams * self.pass_rows + min(rest, self.pass_rows)

    @property
    def seats(self) -> int:
        """Threads of a block that own units."""
        return self.tiles * self.pass_rows * self.tile_threads

    # Who multiplies. Forward, a block takes all of h to its own gates; backward, it takes its own
    # gates' cotangents to a part of the sum for all of h's.

    @property
    def inner_tiles(self) -> int:
        return self.tiles * (self.work.gates if self.work.backward else self.blocks)

    @property
    def outer_tiles(self) -> int:
        return self.tiles * (self.blocks if self.work.backward else self.work.gates)

    @property
    def groups(self) -> int:
        """Groups of `splits` warps, which share the outer tiles out."""
        return min((self.warps - self.idle_warps) // self.splits, self.outer_tiles)

    @property
    def multiplying_threads(self) -> int:
        return self.groups * self.splits * WARP

    @property
    def warp_outer_tiles(self) -> int:
        return ceil_div(self.outer_tiles, self.groups)

    @property
    def warp_inner_steps(self) -> int:
        """`mma` instructions along a warp's part of a sum."""
        return self.inner_tiles // self.splits * self.work.pair_words

    @property
    def fragments(self) -> int:
        """Four-word fragments of the weights that a thread holds."""
        return self.warp_outer_tiles * self.warp_inner_steps

    @property
    def shared_fragments(self) -> int:
        return max(0, self.fragments - self.weight_registers // 4)

    # What is exchanged

    @property
    def gathers(self) -> bool:
        """Whether operands travel between blocks."""
        return self.blocks > 1 and not self.work.backward

    @property
    def scatters(self) -> bool:
        """Whether partial sums travel between blocks."""
        return self.blocks > 1 and self.work.backward

    @property
    def partial_dtype(self) -> np.dtype:
        return self.work.dtype if self.scatters else np.dtype("float32")

    @property
    def operand_words(self) -> int:
        """The size of a block's inbox of operands."""
        return self.inner_tiles * self.rows * TILE * self.work.dtype.itemsize // 4

    @property
    def partial_words(self) -> int:
        """The size of a block's inbox of partial sums."""
        return self.splits * self.outer_tiles * self.rows * TILE * self.partial_dtype.itemsize // 4

    @property
    def shared_words(self) -> int:
        words = self.stages * self.passes * self.work.streamed_words * (self.seats + self.seats % 2)
        if self.uses_tensor_cores:
            words += self.operand_words * (2 if self.scatters or self.schedule == "cluster" else 1)
            words += self.partial_words * (2 if self.scatters and self.schedule == "cluster" else 1)
            words += 4 * self.shared_fragments * self.multiplying_threads
        return words + 8 * WARP  # barriers, and rounding up to lines

    @property
    def grid(self) -> Grid:
        name = "recurrence_backward" if self.work.backward else "recurrence_forward"
        shared_words = 0 if self.schedule == "step" else self.shared_words
        cluster = self.blocks if self.schedule == "cluster" else 1
        return Grid(name, self.teams * self.blocks, self.threads, shared_words, cluster)
