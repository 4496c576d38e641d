"""A block's weights, in shared memory as the right operand of `warpgroup_mma`."""

import itertools

from pallas_kernels import simt
from pallas_kernels.recurrence.codegen.thread_tile import Position
from pallas_kernels.recurrence.codegen.weight_tiles import WeightTiles
from pallas_kernels.recurrence.ir.operations import FLOAT
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.planning.matmul_tiling import TILE
from pallas_kernels.recurrence.planning.problem import ceil_div
from pallas_kernels.simt import WARPGROUP, Buffer, Machine, Shared, Value, split_index

_TILES_LOADED_AT_ONCE = 4


def load_weights(
    gpu: Machine, config: Config, position: Position, matrices: Buffer, shared: Shared
) -> None:
    """Lays the block's weights out as `warpgroup_mma` reads them. All its threads take part.

    The block's own columns come first, and then those of the members that follow it in its team.
    Within a tile, the columns are so ordered that a lane gets the sums of four neighbouring units.
    """
    [tiling] = config.matmuls.values()
    warpgroup, thread = split_index(gpu.thread, WARPGROUP)
    columns, stride = TILE * tiling.outer_tiles, config.row_sets * _TILES_LOADED_AT_ONCE

    def load_some(turn: Value, _: None) -> None:
        tiles = WeightTiles(gpu, config, tiling, matrices, position, thread)
        first = turn * stride + warpgroup * _TILES_LOADED_AT_ONCE
        inners = [first + each for each in range(_TILES_LOADED_AT_ONCE)]
        places = list(itertools.product(range(tiling.warp_outer_tiles), inners))
        loaded = [tiles.load(o, simt.minimum(i, tiling.inner_tiles - 1)) for o, i in places]
        for (outer, inner), fragments in zip(places, loaded, strict=True):
            tile = outer * tiling.outer_splits + (thread >> 5)
            exists = (inner < tiling.inner_tiles) & (tile < tiling.outer_tiles)
            exists &= thread < tiling.threads
            turned = tile + (tiling.team - tiles.member) * tiling.own_outer_tiles
            column = TILE * split_index(turned, tiling.outer_tiles)[1]
            column += 8 * (tiles.g & 1) + (tiles.g & 6)
            start = shared + 4 * (2 * tiling.pair_words * inner * columns + column) + tiles.q
            words = [word for fragment in fragments for word in fragment]
            words = gpu.round_to_tf32(words) if tiling.product.dtype == FLOAT else words
            for index, word in enumerate(words):
                gpu.store(start + 4 * (index // 2 * columns + index % 2), [word], exists)

    gpu.loop(ceil_div(tiling.inner_tiles, stride), load_some, None)
    gpu.fence_stores()
    gpu.sync_block()
