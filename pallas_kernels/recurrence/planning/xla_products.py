"""What XLA does to a product, and what it takes to keep it from copying the factors.

If a product has too few tiles to fill the GPU, XLA cuts its sums into a power of two of pieces. It
pads, and so copies, both factors until each piece is whole 16 bytes. If the product has a batch
axis, it copies them for cuBLAS too. So jrnn cuts the sums, into pieces that XLA leaves alone.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.recurrence.planning.problem import ceil_div
from pallas_kernels.target import Feature, current_target

XLA_TILE = 128  # the rows and the columns that XLA expects an SM to take
_MOST_PIECES = 4096
_LAUNCH = 3_000_000  # bytes that could be moved in the time of a launch


@dataclasses.dataclass(frozen=True)
class Sums:
    """The results of some products, `[count, rows, columns]`, and the ways to cut their terms.

    A cost is in bytes moved. An SM adds a term to one sum in about the time of one byte.
    """

    count: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.count * self.rows * self.columns

    @property
    def _tile(self) -> int:
        return min(self.rows, XLA_TILE) * min(self.columns, XLA_TILE)

    @property
    def _waves(self) -> float:
        """How many times the tiles fill the GPU."""
        tiles = self.count * ceil_div(self.rows, XLA_TILE) * ceil_div(self.columns, XLA_TILE)
        return tiles * self._tile / (current_target().sms * XLA_TILE**2)

    def xla_pieces(self, terms: int) -> int:
        """XLA's choice, by its prices for Hopper. On other GPUs it is less eager to cut."""
        if not current_target().has(Feature.TF32):  # it has no Triton there, and cuts nothing
            return 1

        def price(pieces: int) -> float:
            adding = 218_000 + 3.86 * (pieces + 0.5) * self.size if pieces > 1 else 0
            return self._tile * ceil_div(terms, pieces) * max(1, pieces * self._waves) + adding

        return min((2**power for power in range(12)), key=price)

    def cuts(self, terms: int, unit: int) -> list[int]:
        """Each count of equal pieces, all multiples of `unit` long, that XLA won't cut further."""
        counts = (count for count in range(1, _MOST_PIECES) if terms % (count * unit) == 0)
        pieces = ((count, Sums(count * self.count, self.rows, self.columns)) for count in counts)
        return [count for count, sums in pieces if sums.xla_pieces(terms // count) == 1]

    def cost(self, terms: int, pieces: int) -> float:
        """That of multiplying, and of writing and reading each piece's sums."""
        multiplying = self._tile * terms / pieces * math.ceil(pieces * self._waves)
        return multiplying + 8 * pieces * self.size

    def padding_cost(self, terms: int, dtype: np.dtype) -> int:
        return 2 * (_LAUNCH + dtype.itemsize * terms * self.count * (self.rows + self.columns))


def stored(array: jax.Array) -> jax.Array:
    """The array in row-major order. Only while it is flat can XLA not choose another."""
    return jax.lax.optimization_barrier(array.ravel()).reshape(array.shape)


def padded(array: jax.Array, axis: int, size: int) -> jax.Array:
    """The array with zeros after it, until the axis has that size."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = 0, size - array.shape[axis]
    return jnp.pad(array, padding)
