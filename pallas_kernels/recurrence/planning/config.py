"""How a problem is tiled over blocks, warps and threads.

A *block group* owns a few rows of the batch, on one head of one set of weights, for all of time.
Each of its blocks owns some *unit tiles* of 16 units in every slice, and keeps their weights on
chip. Each thread that does elementwise work owns a pair of neighbouring units, in one row or a few.
"""

import dataclasses
from functools import cached_property
from typing import NamedTuple

from pallas_kernels.recurrence.ir.operations import FLOAT, Product
from pallas_kernels.recurrence.planning.matmul_tiling import (
    PAIRS,
    TILE,
    MatmulTiling,
    Pieces,
    best_split,
    block_tiles,
    one_way_team,
    tile_matmul,
)
from pallas_kernels.recurrence.planning.problem import (
    FoldShape,
    Problem,
    StageShape,
    ceil_div,
    round_up,
)
from pallas_kernels.simt import WARP

FRAGMENT_BYTES = 16
_MOST_FOLD_PARTS = 32
_MOST_TERMS_A_THREAD = 24  # of a narrow fold. With more, it pays to scatter it.
_OPERATIONS_A_PART = 2  # what it costs to add one more to a fold's result
# The most registers that hold the folds' tables, if weights need the others and if they don't
_KEPT_BESIDE_WEIGHTS, _KEPT_ALONE = 16, 128


@dataclasses.dataclass(frozen=True)
class Config:
    """One tiling of a `Problem`.

    Attributes:
        blocks: Blocks in a block group.
        rows: Rows of the batch that a block group owns.
        warps: Warps in a block.
        idle_warps: The first so many take no part in the matmuls, so that their loads and stores
            overlap them.
        split_k: How many warps share each sum of the largest matmul.
        weight_registers: The most registers that a thread gives to weights; the rest of its weights
            stay in shared memory.
        prefetch: How many steps' inputs are in flight or in use.
        tile_pairs: The pairs of units in a unit tile that have a thread.
        team: Blocks in a team (see `MatmulTiling`), or 0 for each product's `one_way_team`.
        row_sets: How many sets of `rows` a block group owns. Two take turns (`ping_pong.py`).
        streamed: The fragments of a thread's weights that find no room on chip, and are read anew
            for each product.
        by_warpgroups: Whether four warps multiply together, and read their operands only once.
        pieces_held: If warpgroups multiply their operands as those arrive, the most `Pieces` that
            an inbox holds.
        teams_are_clusters: Whether a team's partial sums go straight into its shared memory.
    """

    problem: Problem
    blocks: int = 1
    rows: int = 1
    warps: int = 4
    idle_warps: int = 0
    split_k: int = 1
    weight_registers: int = 128
    prefetch: int = 4
    tile_pairs: int = PAIRS
    team: int = 0
    row_sets: int = 1
    streamed: int = 0
    by_warpgroups: bool = False
    pieces_held: int = 0
    teams_are_clusters: bool = False

    def __post_init__(self) -> None:
        if not (
            self.unit_tiles * self.tile_pairs <= self.threads
            and self.split_k <= self.warps - self.idle_warps
            and all(matmul.divides_evenly for matmul in self.matmuls.values())
            and self.prefetch.bit_count() == 1
        ):
            raise ValueError(f"The kernels can't follow {self}.")

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def row_groups(self) -> int:
        """The block groups that share a batch."""
        return ceil_div(self.problem.batch, self.rows * self.row_sets)

    @property
    def block_groups(self) -> int:
        return self.problem.weight_sets * self.row_groups * self.problem.heads

    @property
    def needs_teams(self) -> bool:
        """Whether it has a setting that only the team schedule follows."""
        return self.team > 0 or self.row_sets > 1 or self.by_warpgroups

    # Who does the elementwise work

    def tiles(self, width: int) -> int:
        """The tiles that a block owns of a slice."""
        return block_tiles(width, self.blocks)

    def span(self, width: int) -> int:
        """The units of all the tiles of a slice, its padding included."""
        return self.blocks * self.tiles(width) * TILE

    @cached_property
    def unit_tiles(self) -> int:
        return self.tiles(self.problem.width)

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
    def unit_threads(self) -> int:
        """Threads of a block that own units. They are the first."""
        return self.unit_tiles * self.row_stride * self.tile_pairs

    # Who multiplies, and what is exchanged

    @cached_property
    def matmuls(self) -> dict[Product, MatmulTiling]:
        largest = self.problem.largest_product
        warps, together = self.warps - self.idle_warps, self.by_warpgroups

        def tiling(product: Product, stage: StageShape) -> MatmulTiling:
            team = self.team or one_way_team(product, self.blocks)
            if self.team and stage.reaches_every_tile:  # which all blocks gather, with the operands
                team = 1
            split_k = self.split_k
            if product is not largest:
                split_k = best_split(product, self.blocks, team, warps, together)
            return tile_matmul(product, self.blocks, team, self.rows, warps, split_k, together)

        return {each: tiling(each, s) for s in self.problem.stages for each in s.products}

    @cached_property
    def fragments(self) -> int:
        return sum(matmul.fragments for matmul in self.matmuls.values())

    def shared_fragments(self, tiling: MatmulTiling) -> int:
        """A product's fragments in shared memory. Every product has the same share there."""
        spilled = max(0, self.fragments - self.weight_registers // 4)
        outside = ceil_div(tiling.fragments * spilled, self.fragments)
        return max(0, outside - self.streamed_fragments(tiling))

    def streamed_fragments(self, tiling: MatmulTiling) -> int:
        return ceil_div(tiling.fragments * self.streamed, self.fragments)

    @property
    def streamed_megabytes(self) -> float:
        """The weights that a block group reads from L2 at each step."""
        return FRAGMENT_BYTES * self.streamed * self.threads * self.blocks / 1e6

    @cached_property
    def folds(self) -> list["FoldTiling"]:
        return [each for stage in self.stages for each in stage.folds]

    @cached_property
    def table_registers(self) -> int:
        """Those in which a thread keeps all that its folds read from tables, or 0 if it can't."""
        words = sum(each.terms * max(1, each.fold.table_words) for each in self.folds)
        have_one_turn = self.row_sets == 1 and all(x.tasks <= self.threads for x in self.folds)
        most = _KEPT_BESIDE_WEIGHTS if self.problem.products else _KEPT_ALONE
        return words if have_one_turn and words <= most else 0

    @cached_property
    def stages(self) -> list["StageTiling"]:
        return [StageTiling(self, shape) for shape in self.problem.stages]

    def stage_of(self, channel: "Channel") -> "StageTiling":
        [stage] = [each for each in self.stages if channel in (each.gathered, each.scattered)]
        return stage

    @cached_property
    def channels(self) -> list["Channel"]:
        """What travels among the blocks of a group in one step."""
        found = [each for stage in self.stages for each in (stage.gathered, stage.scattered)]
        return [channel for channel in found if channel.words]


class FoldTiling(NamedTuple):
    """How threads share a fold. A *task* is one part of the terms of a pair of units in one row.

    A block takes the tasks of its own units. But few blocks own a narrow result, and they would
    read all of its tables. So all share its terms instead, and scatter their sums to the owners.

    Attributes:
        blocks: Those that share each sum.
        pairs, parts: A block has tasks for so many parts of so many pairs of each row.
        own_pairs: Those whose sums it gets.
    """

    fold: FoldShape
    rows: int
    blocks: int
    pairs: int
    parts: int
    own_pairs: int

    @classmethod
    def of(cls, fold: FoldShape, config: Config, *, may_scatter: bool) -> "FoldTiling":
        pairs, own_pairs = max(1, ceil_div(fold.width, 2)), PAIRS * config.tiles(fold.width)
        is_narrow = fold.width > 0 and 2 * ceil_div(pairs, own_pairs) <= config.blocks
        is_long = config.rows * own_pairs * fold.terms > _MOST_TERMS_A_THREAD * config.threads
        blocks = config.blocks
        if not (may_scatter and is_narrow and is_long and blocks <= fold.terms // 2):
            blocks = 1
            pairs = own_pairs = max(1, min(own_pairs, pairs))
        terms = fold.terms // blocks
        most = min(_MOST_FOLD_PARTS // blocks, config.threads // (config.rows * pairs), terms // 2)
        parts = min(
            range(1, max(1, most) + 1),
            key=lambda n: ceil_div(terms, n) * fold.operations + _OPERATIONS_A_PART * n * blocks,
        )
        return cls(fold, config.rows, blocks, pairs, parts, own_pairs)

    @property
    def scatters(self) -> bool:
        return self.blocks > 1

    @property
    def tasks(self) -> int:
        """Those of a block."""
        return self.parts * self.rows * self.pairs

    @property
    def all_parts(self) -> int:
        return self.blocks * self.parts

    @property
    def terms(self) -> int:
        """The most that a task has."""
        return ceil_div(self.fold.terms, self.all_parts)

    @property
    def words(self) -> int:
        """Of the partial sums that a block gets."""
        return self.all_parts * self.rows * self.own_pairs * self.fold.result_words


@dataclasses.dataclass(frozen=True, eq=False)
class Channel:
    """What each block of a group receives from its peers, in one stage.

    Attributes:
        peers: The blocks that it receives from, itself included: its team if the channel scatters,
            and otherwise one block of each team.
        scatters: Whether each block gets other words, where otherwise all get the same.
        spare_bit: Whether the words are float32 that are rounded anyway, and can spare their last
            bit.
        has_products, has_reductions: What the words are for. Gathers count as reductions.
    """

    words: int
    peers: int
    scatters: bool
    spare_bit: bool
    has_products: bool
    has_reductions: bool


@dataclasses.dataclass(frozen=True, eq=False)
class StageTiling:
    """A stage's inboxes in shared memory.

    `gathered` has the operands of the products that gather, then the reductions, and then the
    gathers' slices. `scattered` has the partial sums of the products or the folds that scatter.
    The other operands and sums stay in the block.
    """

    config: Config = dataclasses.field(repr=False)
    shape: StageShape

    @cached_property
    def gathering(self) -> list[MatmulTiling]:
        return [each for each in self.matmuls if each.gathers]

    @cached_property
    def scattering(self) -> list[MatmulTiling]:
        return [each for each in self.matmuls if each.scatters]

    @property
    def reduction_words(self) -> int:
        """What one tile of one row gives to the reductions. All tiles make whole 16 bytes.

        A tile that reads a gather must send something too, or a peer could get two steps ahead of
        it and overwrite the inbox.
        """
        words, config = self.shape.reduction_words, self.config
        senders = max(map(config.tiles, self.shape.gathered), default=config.unit_tiles)
        words = max(words, int(config.blocks > 1 and senders < config.unit_tiles))
        if words in (1, 2) and config.rows * config.blocks * config.unit_tiles % 2 == 0:
            return 2
        return round_up(words, 4)

    @property
    def all_reduction_words(self) -> int:
        return self.config.rows * self.config.blocks * self.config.unit_tiles * self.reduction_words

    @cached_property
    def gathered(self) -> Channel:
        config = self.config
        reduced = self.all_reduction_words + config.rows * sum(
            map(config.span, self.shape.gathered)
        )
        words = sum(each.operand_words for each in self.gathering) + reduced
        rounded = all(m.product.dtype == FLOAT and not m.product.exact for m in self.gathering)
        peers = self.gathering[0].senders if self.gathering else config.blocks
        return Channel(
            words, peers, False, rounded and not reduced, bool(self.gathering), bool(reduced)
        )

    @cached_property
    def pieces(self) -> Pieces | None:
        """Only a message that is all one product's operands can come in pieces."""
        if not self.config.pieces_held or len(self.gathering) != 1 or self.gathered.has_reductions:
            return None
        return Pieces(self.gathering[0], self.config.pieces_held)

    @cached_property
    def scattered(self) -> Channel:
        if words := sum(each.words for each in self.folds if each.scatters):
            return Channel(words, self.config.blocks, True, False, True, False)
        words = sum(each.partial_words for each in self.scattering)
        peers = self.scattering[0].team if self.scattering else 1
        spare_bit = all(m.partial_dtype == FLOAT and not m.product.exact for m in self.scattering)
        return Channel(words, peers, True, spare_bit, True, False)

    @property
    def own_operand_words(self) -> int:
        return sum(each.operand_words for each in self.matmuls if not each.gathers)

    @property
    def own_partial_words(self) -> int:
        products = sum(each.partial_words for each in self.matmuls if not each.scatters)
        return products + sum(each.words for each in self.folds if not each.scatters)

    @cached_property
    def folds(self) -> list[FoldTiling]:
        """Only where no product or team has other peers to scatter to may a fold scatter."""
        is_free = not self.shape.products and not self.config.needs_teams
        return [FoldTiling.of(x, self.config, may_scatter=is_free) for x in self.shape.folds]

    @property
    def matmuls(self) -> list[MatmulTiling]:
        return [self.config.matmuls[product] for product in self.shape.products]
