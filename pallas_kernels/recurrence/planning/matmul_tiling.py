"""How one product is shared out among the blocks of a group, and their warps."""

import dataclasses
import functools
from functools import cached_property

import numpy as np

from pallas_kernels.recurrence.ir.operations import FLOAT, Product
from pallas_kernels.recurrence.planning.problem import ceil_div, round_up
from pallas_kernels.simt import WARP, WARPGROUP

TILE = 16
PAIRS = TILE // 2
WARPGROUP_DEPTH = 8  # fragments that are multiplied at once, and so held in registers


def block_tiles(width: int, blocks: int) -> int:
    """The tiles of units that each block owns of a slice."""
    return ceil_div(width, TILE * blocks)


@dataclasses.dataclass(frozen=True, eq=False)
class MatmulTiling:
    """Who does what in one product.

    The blocks of a *team*, whose ranks are consecutive, share the sums for all of the team's units.
    Each gathers the operands of one block of every team, multiplies them, and scatters its parts of
    the sums among its own team. So a block that is a team by itself only gathers, and a team of all
    the blocks only scatters. Teams of a size between the two do both, but move the fewest numbers.

    `warps` are those of a block that may multiply. See `Config` for the other fields.
    """

    product: Product
    blocks: int
    team: int
    rows: int
    warps: int
    split_k: int
    by_warpgroups: bool = False

    def tiles(self, width: int) -> int:
        return block_tiles(width, self.blocks)

    @cached_property
    def own_inner_tiles(self) -> int:
        return sum(map(self.tiles, self.product.inner))

    @cached_property
    def own_outer_tiles(self) -> int:
        return sum(map(self.tiles, self.product.outer))

    @cached_property
    def senders(self) -> int:
        """The blocks whose operands a block multiplies."""
        return self.blocks // self.team

    @cached_property
    def scatters(self) -> bool:
        return self.team > 1

    @cached_property
    def gathers(self) -> bool:
        return self.senders > 1 or not self.scatters

    @cached_property
    def operand_tiles(self) -> int:
        """The tiles of operands that a block is given."""
        return self.own_inner_tiles * self.senders

    @cached_property
    def inner_tiles(self) -> int:
        """Those that it multiplies. The last may be nothing but padding."""
        last = self.product.inner[-1]
        padding = 0 if self.scatters else self.blocks * self.tiles(last) - ceil_div(last, TILE)
        return round_up(self.operand_tiles - padding, self.split_k)

    @cached_property
    def divides_evenly(self) -> bool:
        return (
            self.inner_tiles <= self.operand_tiles
            and self.blocks % self.team == 0
            and self.outer_splits % self._warps_together == 0
        )

    @property
    def _warps_together(self) -> int:
        return WARPGROUP // WARP if self.by_warpgroups else 1

    @cached_property
    def outer_tiles(self) -> int:
        return self.own_outer_tiles * self.team

    @cached_property
    def outer_splits(self) -> int:
        """Among how many sets of `split_k` warps the outer tiles are shared out."""
        useful = round_up(self.outer_tiles, self._warps_together)
        return min(self.warps // self.split_k, useful)

    @cached_property
    def threads(self) -> int:
        """Threads of a block that multiply. They are the last."""
        return self.outer_splits * self.split_k * WARP

    @cached_property
    def pair_words(self) -> int:
        """The 32-bit words that two operands take."""
        return self.product.dtype.itemsize // 2

    @cached_property
    def warp_outer_tiles(self) -> int:
        return ceil_div(self.outer_tiles, self.outer_splits)

    @cached_property
    def warp_inner_steps(self) -> int:
        """`mma` instructions along a warp's part of a sum."""
        return self.inner_tiles // self.split_k * self.pair_words

    @cached_property
    def fragments(self) -> int:
        """Four-word fragments of the weights that a thread holds."""
        return self.warp_outer_tiles * self.warp_inner_steps

    @cached_property
    def partial_sums(self) -> int:
        """How many a thread adds up for each of its rows."""
        return self.split_k * len(self.product.outer) * self.team

    @cached_property
    def partial_dtype(self) -> np.dtype:
        return FLOAT if self.gathers else self.product.dtype

    @cached_property
    def operand_words(self) -> int:
        return self.operand_tiles * self.rows * PAIRS * self.pair_words

    @cached_property
    def partial_words(self) -> int:
        pairs = self.split_k * self.outer_tiles * self.rows * PAIRS
        return pairs * self.partial_dtype.itemsize // 2


@dataclasses.dataclass(frozen=True)
class Pieces:
    """A product's operands, cut along the sum so that each piece is multiplied as it arrives.

    The inbox then needs room for only a few, and more weights stay on chip. A piece has a *part*
    for each split of the sum.
    """

    tiling: MatmulTiling
    most_held: int

    @cached_property
    def steps(self) -> list[range]:
        """For each piece, which of a warp's `mma` instructions along the sum take it."""
        steps = range(self.tiling.warp_inner_steps)
        return [steps[start : start + WARPGROUP_DEPTH] for start in steps[::WARPGROUP_DEPTH]]

    @property
    def held(self) -> int:
        return min(self.most_held, len(self.steps))

    def part_words(self, steps: int) -> int:
        return 8 * self.tiling.rows * steps

    @property
    def slot_words(self) -> int:
        """The room for one piece."""
        return self.tiling.split_k * self.part_words(len(self.steps[0]))


# The planner compares thousands of configs, which share their tilings.
tile_matmul = functools.lru_cache(maxsize=2**14)(MatmulTiling)


@functools.lru_cache(maxsize=2**12)
def one_way_team(product: Product, blocks: int) -> int:
    """The team that only gathers or the one that only scatters, whichever moves fewer numbers.

    For a gated cell, that is the first in the forward pass and the second in the backward pass.
    """
    tiling = tile_matmul(product, blocks, 1, 1, 1, 1)
    return blocks if tiling.own_outer_tiles < tiling.own_inner_tiles else 1


@functools.lru_cache(maxsize=2**12)
def best_split(product: Product, blocks: int, team: int, warps: int, by_warpgroups: bool) -> int:
    """The `split_k` that leaves a warp the least to multiply, and a thread the least to add up."""
    splits = range(1, warps + 1)
    ways = (tile_matmul(product, blocks, team, 1, warps, each, by_warpgroups) for each in splits)
    even = (each for each in ways if each.divides_evenly)
    return min(even, key=lambda each: each.fragments + 3 * each.partial_sums).split_k
