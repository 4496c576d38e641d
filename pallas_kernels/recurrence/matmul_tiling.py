"""How one product is shared out among the blocks of a group, and their warps."""

import dataclasses
import functools
from functools import cached_property

import numpy as np

from pallas_kernels.recurrence.expression import FLOAT, Product
from pallas_kernels.recurrence.problem import ceil_div
from pallas_kernels.simt import WARP

TILE = 16
PAIRS = TILE // 2


def block_tiles(width: int, blocks: int) -> int:
    """The tiles of units that each block owns of a slice."""
    return ceil_div(width, TILE * blocks)


@dataclasses.dataclass(frozen=True, eq=False)
class MatmulTiling:
    """Who does what in one product.

    Either every block gathers all the operands, and takes them to its own units of the results; or
    it takes its own operands to a part of the sum for all the units, and scatters those parts. The
    way that moves fewer numbers is taken: for a gated cell, the first forward and the second
    backward.

    `warps` are those of a block that may multiply. See `Config` for the other fields.
    """

    product: Product
    blocks: int
    rows: int
    warps: int
    split_k: int

    def tiles(self, width: int) -> int:
        return block_tiles(width, self.blocks)

    @cached_property
    def own_inner_tiles(self) -> int:
        return sum(map(self.tiles, self.product.inner))

    @cached_property
    def own_outer_tiles(self) -> int:
        return sum(map(self.tiles, self.product.outer))

    @cached_property
    def scatters(self) -> bool:
        return self.blocks > 1 and self.own_outer_tiles < self.own_inner_tiles

    @cached_property
    def operand_tiles(self) -> int:
        """The tiles of operands that a block is given."""
        return self.own_inner_tiles * (1 if self.scatters else self.blocks)

    @cached_property
    def inner_tiles(self) -> int:
        """Those that it multiplies. The last may be nothing but padding."""
        last = self.product.inner[-1]
        padding = 0 if self.scatters else self.blocks * self.tiles(last) - ceil_div(last, TILE)
        return ceil_div(self.operand_tiles - padding, self.split_k) * self.split_k

    @cached_property
    def divides_evenly(self) -> bool:
        return self.inner_tiles <= self.operand_tiles

    @cached_property
    def outer_tiles(self) -> int:
        return self.own_outer_tiles * (self.blocks if self.scatters else 1)

    @cached_property
    def outer_splits(self) -> int:
        """Among how many sets of `split_k` warps the outer tiles are shared out."""
        return min(self.warps // self.split_k, self.outer_tiles)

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
        return self.split_k * len(self.product.outer) * (self.blocks if self.scatters else 1)

    @cached_property
    def partial_dtype(self) -> np.dtype:
        return self.product.dtype if self.scatters else FLOAT

    @cached_property
    def operand_words(self) -> int:
        return self.operand_tiles * self.rows * PAIRS * self.pair_words

    @cached_property
    def partial_words(self) -> int:
        pairs = self.split_k * self.outer_tiles * self.rows * PAIRS
        return pairs * self.partial_dtype.itemsize // 2


# The planner compares thousands of configs, which share their tilings.
tile_matmul = functools.lru_cache(maxsize=2**14)(MatmulTiling)


@functools.lru_cache(maxsize=2**12)
def best_split(product: Product, blocks: int, warps: int) -> int:
    """The `split_k` that leaves a warp the least to multiply, and a thread the least to add up."""
    ways = (tile_matmul(product, blocks, 1, warps, split_k + 1) for split_k in range(warps))
    even = (each for each in ways if each.divides_evenly)
    return min(even, key=lambda each: each.fragments + 3 * each.partial_sums).split_k
