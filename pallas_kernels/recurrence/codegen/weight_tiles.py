"""Reads a product's matrix as it lies in memory, a lane's part of 16 × 16 weights at a time."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels import simt
from pallas_kernels.recurrence.codegen.thread_tile import Position
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.planning.kernel import padded_width
from pallas_kernels.recurrence.planning.matmul_tiling import TILE, MatmulTiling
from pallas_kernels.simt import WARP, Buffer, Condition, Machine, Value, split_index


class _Units(NamedTuple):
    """A place along an axis of the matrix, and how many of its slice's units lie from there on.

    `left` is None if no tile of that axis reaches past the end of its slice.
    """

    start: Value
    left: Value | None

    def skipping(self, units: Value | int) -> "_Units":
        return _Units(self.start + units, None if self.left is None else self.left - units)

    @property
    def exist(self) -> Condition:
        return self.left is None or self.left > 0


class WeightTiles:
    """The tiles of one thread that multiplies.

    Of each tile, lane `(g, q)` takes the outer units `2g` and `2g + 1`, and four inner units. Those
    are the four from `4q` if the lane loads its own operands, and else lie where `wgmma` has them.
    """

    def __init__(
        self,
        gpu: Machine,
        config: Config,
        tiling: MatmulTiling,
        matrices: Buffer,
        position: Position,
        thread: Value,
    ) -> None:
        self.gpu, self.config, self.tiling, self.matrices = gpu, config, tiling, matrices
        self.first_row = position.matrix(config) * matrices.shape[-2]
        warp, lane = split_index(thread, WARP)
        self.split, self.outer_split = split_index(warp, tiling.outer_splits)
        self.g, self.q = split_index(lane, 4)
        self.team, self.member = split_index(position.rank, tiling.team)
        self._outer = functools.cache(self._find_outer)
        self._inner = functools.cache(self._find_inner)

    def load(self, outer: int, inner: Value | int) -> list[list[Value]]:
        """The fragments of the warp's `outer`-th and `inner`-th tile: one for each `mma`."""
        read = self._along_inner if self.tiling.product.transposed else self._along_outer
        by_outer_unit = read(self._outer(outer), self._inner(inner))
        words = [word for pair in zip(*by_outer_unit, strict=True) for word in pair]
        return [words[start : start + 4] for start in range(0, len(words), 4)]

    def _along_inner(self, outer: _Units, inner: _Units) -> list[list[Value]]:
        widths = map(self._padded, self.tiling.product.inner)
        longest = 2 if any(width % 4 for width in widths) else 4
        run = min(longest, self._inner_run)
        columns = [inner.skipping(unit) for unit in self._inner_units[::run]]
        return [
            [word for column in columns for word in self._read(outer.skipping(unit), column, run)]
            for unit in (0, 1)
        ]

    def _along_outer(self, outer: _Units, inner: _Units) -> list[list[Value]]:
        pairs = [self._read(inner.skipping(unit), outer, 2) for unit in self._inner_units]
        if self.tiling.pair_words == 2:
            return list(map(list, zip(*pairs, strict=True)))
        # A word has both outer units of one inner unit, and `mma` takes it the other way round.
        words = [(a, b) for [a], [b] in zip(pairs[::2], pairs[1::2], strict=True)]
        return [[self.gpu.join_halves(a, b, upper) for a, b in words] for upper in (False, True)]

    def _read(self, row: _Units, column: _Units, count: int) -> list[Value]:
        """The words of so many neighbouring weights. Padding reads as zeros."""
        source = self.matrices.at(self.first_row + row.start, column.start)
        words = count * self.tiling.product.dtype.itemsize // 4
        return self.gpu.load(source, words, row.exist & column.exist)

    @property
    def _inner_run(self) -> int:
        """How many of a lane's inner units are neighbours."""
        return 2 // self.tiling.pair_words if self.tiling.by_warpgroups else 4

    @property
    def _inner_units(self) -> list[int]:
        """Where a lane's four lie, from its first."""
        return [unit + 3 * (unit - unit % self._inner_run) for unit in range(4)]

    def _find_outer(self, number: int) -> _Units:
        """A block's outer tiles are those of each member of its team in turn."""
        tiling = self.tiling
        tile = number * tiling.outer_splits + self.outer_split
        # A warp without a tile multiplies the last one again, and drops the sums.
        member, own = split_index(
            simt.minimum(tile, tiling.outer_tiles - 1), tiling.own_outer_tiles
        )
        owner = self.team * tiling.team + member
        return self._find(tiling.product.outer, own, owner, owners=1).skipping(2 * self.g)

    def _find_inner(self, number: Value | int) -> _Units:
        """A block's inner tiles are, for each slice, those of one member of every team."""
        tiling = self.tiling
        tile = simt.int32(number)
        if tiling.split_k > 1:
            tile += self.split * (tiling.inner_tiles // tiling.split_k)
        units = self._find(tiling.product.inner, tile, self.member, tiling.senders)
        return units.skipping(self._inner_run * self.q)

    def _find(self, widths: Sequence[int], tile: Value, first_owner: Value, owners: int) -> _Units:
        """Where a tile starts, if each slice has those of so many blocks, a team apart."""
        first_tile, first_column = 0, 0
        found: list[Value] = []
        for width, run in itertools.groupby(widths):
            slices, tiles, columns = len(list(run)), self.config.tiles(width), self._padded(width)
            number, within = _split(tile - first_tile, slices, owners * tiles)
            if self.tiling.team > 1:
                owner, own = _split(within, owners, tiles)
                within = owner * (self.tiling.team * tiles) + own
            unit = (first_owner * tiles + within) * TILE
            here = [first_column + number * columns + unit, columns - unit]
            earlier = tile < first_tile
            found = [simt.where(earlier, *pair) for pair in zip(found, here, strict=False)] or here
            first_tile += slices * owners * tiles
            first_column += slices * columns
        is_whole = all(self.config.span(width) == self._padded(width) for width in widths)
        return _Units(found[0], None if is_whole else found[1])

    def _padded(self, width: int) -> int:
        return padded_width(width, self.config.problem.alignment)


def _split(index: Value, parts: int, size: int) -> tuple[Value | int, Value]:
    """`split_index`, with no division if there is only one part."""
    return (0, index) if parts == 1 else split_index(index, size)
