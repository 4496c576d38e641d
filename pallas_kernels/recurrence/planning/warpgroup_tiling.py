"""How the warpgroup schedule shares out a problem, and what that takes of memory and registers."""

import dataclasses
from functools import cached_property

from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.planning.kernel import padded_width
from pallas_kernels.recurrence.planning.matmul_tiling import MatmulTiling
from pallas_kernels.recurrence.planning.problem import Problem, StageShape, ceil_div
from pallas_kernels.simt import WARP, WARPGROUP
from pallas_kernels.target import SM_REGISTERS, THREAD_REGISTERS, Feature

ROWS = 64  # of a warpgroup
LINES = ROWS // 2  # A thread has two rows, this far apart.
WARPS = WARPGROUP // WARP
FRAGMENT_WORDS = 4 * WARP
# ptxas has three scoreboards for them. Waiting for one of more pieces would mean waiting for two.
PIECES_IN_FLIGHT = 3
_DEPTHS = (8, 6, 4)


def suits_warpgroups(problem: Problem) -> bool:
    """A step must have one product and no other stage, and its slices one width, in whole fours."""
    products = tuple(problem.products)
    return (
        problem.target.has(Feature.WARPGROUP_MMA)
        and len(products) == 1
        and problem.stages == (StageShape(products),)
        and problem.uses_tensor_cores(products[0])
        and {*problem.widths, *products[0].inner, *products[0].outer} == {problem.width}
        and padded_width(problem.width, problem.alignment) % 4 == 0
    )


@dataclasses.dataclass(frozen=True)
class WarpgroupTiling:
    """The config's rows and warps are one warpgroup's, and a block has `row_sets` of those."""

    config: Config

    @cached_property
    def matmul(self) -> MatmulTiling:
        [matmul] = self.config.matmuls.values()
        return matmul

    @property
    def threads(self) -> int:
        return WARPGROUP * self.config.row_sets

    @property
    def row_warps(self) -> int:
        """The warps in all blocks of one rank. Each has other rows."""
        return self.config.block_groups * self.config.row_sets * WARPS

    @property
    def summed_rows(self) -> int:
        """How many rows the batch leaves when each thread adds its two up."""
        sets, rest = divmod(self.config.problem.batch, ROWS)
        return sets * LINES + min(rest, LINES)

    @property
    def weight_words(self) -> int:
        return self.matmul.outer_tiles * self.matmul.warp_inner_steps * FRAGMENT_WORDS

    @property
    def operand_words(self) -> int:
        """What a warp gathers at each step."""
        return self.matmul.operand_tiles * self.matmul.pair_words * FRAGMENT_WORDS

    @property
    def partial_words(self) -> int:
        """What a warp gets from the rest of its team."""
        return (self.matmul.team - 1) * self.matmul.own_outer_tiles * 2 * FRAGMENT_WORDS

    @cached_property
    def depth(self) -> int:
        """The fragments in a piece of the operand: as many as registers safely allow."""
        return next((each for each in _DEPTHS if self._spare_registers(each) >= 8), _DEPTHS[-1])

    @property
    def missing_registers(self) -> int:
        return max(0, -self._spare_registers(self.depth))

    def _spare_registers(self, depth: int) -> int:
        """About how many a thread has left while it multiplies."""
        problem = self.config.problem
        of_a_tile = 2 * problem.input_words + problem.slices + problem.vectors
        product = 8 * self.matmul.outer_tiles + 4 * PIECES_IN_FLIGHT * depth
        limit = min(THREAD_REGISTERS, SM_REGISTERS // self.threads // 8 * 8)
        return limit - (32 + product + self.config.unit_tiles * of_a_tile)

    @property
    def waves(self) -> int:
        config = self.config
        return ceil_div(config.block_groups, config.problem.target.sms // config.blocks)
