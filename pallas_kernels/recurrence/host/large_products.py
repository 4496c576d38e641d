"""The products that don't depend on the order of time: XLA takes each for all steps at once.

If a product has too few tiles to fill the GPU, XLA cuts its sums into a power of two of pieces. It
pads, and so copies, both factors until each piece is whole 16 bytes. If the product has a batch
axis, it copies them for cuBLAS too. So the sums are cut here, into pieces that XLA leaves alone.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.recurrence.host.weight_sets import over_weight_sets
from pallas_kernels.recurrence.ir.operations import Matmul
from pallas_kernels.recurrence.planning.problem import ceil_div
from pallas_kernels.target import Feature, current_target

_TILE = 128  # the rows and the columns that XLA expects an SM to take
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
        return min(self.rows, _TILE) * min(self.columns, _TILE)

    @property
    def _waves(self) -> float:
        """How many times the tiles fill the GPU."""
        tiles = self.count * ceil_div(self.rows, _TILE) * ceil_div(self.columns, _TILE)
        return tiles * self._tile / (current_target().sms * _TILE**2)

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


def project(matmul: Matmul, operand: jax.Array, weights: jax.Array, dtype: np.dtype) -> jax.Array:
    """`[B, T, inner]` times `[inner, outer]`, in `dtype`."""
    features = _features(matmul, operand, weights.shape[1])
    operand = padded(operand.astype(matmul.dtype), 2, features)
    weights = padded(weights.astype(matmul.dtype), 0, features)
    # Here the copy saves only a fifth of the product's time, so it takes more rows to repay it.
    if _repays_transposing(matmul, operand.shape[0] * operand.shape[1] // 4, *weights.shape):
        return _multiply(matmul, operand, stored(weights.T), "cs", dtype)
    return _multiply(matmul, operand, weights, "sc", dtype)


def operand_gradient(
    matmul: Matmul, operand: jax.Array, weights: jax.Array, cotangent: jax.Array
) -> jax.Array:
    """That of `project`."""
    dtype = matmul.dtype if operand.dtype == matmul.dtype else jnp.float32
    weights = padded(weights.astype(matmul.dtype), 0, _features(matmul, operand, weights.shape[1]))
    gradient = _multiply(matmul, cotangent, weights, "cs", dtype)
    return gradient[..., : operand.shape[-1]].astype(operand.dtype)


def projection_gradient(matmul: Matmul, operand: jax.Array, cotangent: jax.Array) -> jax.Array:
    """That of the weights of `project`, as `[pieces, inner, outer]`. Rows may follow as padding."""
    features = _features(matmul, operand, cotangent.shape[-1])
    operand = padded(operand.astype(matmul.dtype), 2, features)
    sums = functools.partial(_outer_sums, matmul, 1, apart=True)
    return over_weight_sets(sums, operand, cotangent)[:, 0]


def weight_gradient(
    matmul: Matmul, operand: jax.Array, cotangent: jax.Array, heads: int
) -> jax.Array:
    """Sums the outer products of all rows and steps, to `[pieces, heads, inner, outer]`."""
    return over_weight_sets(functools.partial(_outer_sums, matmul, heads), operand, cotangent)


def _features(matmul: Matmul, operand: jax.Array, outer: int) -> int:
    """How long an operand's rows are made. Long ones multiply far faster in whole 16 bytes.

    If they are padded anyway, one copy also serves for the pieces of the projection.
    """
    (batch, steps, inner), unit = operand.shape, 16 // matmul.dtype.itemsize
    if inner < 128 or inner % unit == 0:
        return inner
    return round_up(inner, unit * Sums(1, batch * steps, outer).xla_pieces(inner))


def _multiply(
    matmul: Matmul, left: jax.Array, right: jax.Array, axes: str, dtype: DTypeLike
) -> jax.Array:
    """`[B, T, s]` times a matrix with these `axes`, to `[B, T, c]`. In pieces, if XLA would pad."""
    (batch, steps, terms), columns = left.shape, right.shape[axes.index("c")]
    pieces = _cut_rows(matmul, Sums(1, batch * steps, columns), terms)
    whole = functools.partial(_einsum, matmul, f"bts,{axes}->btc", dtype=dtype)

    @jax.custom_batching.custom_vmap
    def in_pieces(left: jax.Array, right: jax.Array) -> jax.Array:
        cut, sizes = axes.replace("s", "ps"), {"p": pieces, "s": terms // pieces, "c": columns}
        left, right = left.reshape(batch, steps, pieces, -1), right.reshape(*map(sizes.get, cut))
        sums = _einsum(matmul, f"btps,{cut}->pbtc", left, right, dtype=jnp.float32)
        return sums.sum(axis=0).astype(dtype)

    @in_pieces.def_vmap
    def for_many_sets(_: int, batched: Any, *factors: jax.Array) -> Any:
        """These have more tiles than the pieces were chosen for."""
        return jax.vmap(whole, [0 if each else None for each in batched])(*factors), True

    return (in_pieces if pieces > 1 else whole)(left, right)


def _cut_rows(matmul: Matmul, sums: Sums, terms: int) -> int:
    """Into how many pieces, each as well aligned as a whole row. One leaves the choice to XLA."""
    unit, theirs = 16 // matmul.dtype.itemsize, sums.xla_pieces(terms)
    if theirs == 1 or terms % (theirs * unit) == 0:
        return 1
    costs = {count: sums.cost(terms, count) for count in sums.cuts(terms, math.gcd(terms, unit))}
    costs[1] = sums.cost(terms, theirs) + sums.padding_cost(terms, matmul.dtype)
    return min(costs, key=costs.__getitem__)


def _outer_sums(
    matmul: Matmul, heads: int, left: jax.Array, right: jax.Array, *, apart: bool = False
) -> jax.Array:
    """`apart` keeps XLA from merging this product with another that has the same `right`.

    That would copy both left factors, which costs memory and saves no time.
    """
    (sets, batch, steps), inner, outer = (
        left.shape[:3],
        *(x.shape[-1] // heads for x in (left, right)),
    )
    terms, pieces = _cut_over_steps(matmul, Sums(sets * heads, inner, outer), batch * steps)
    left, right = (padded(jax.lax.collapse(array, 1, 3), 1, terms) for array in (left, right))
    right = jax.lax.optimization_barrier(right) if apart else right
    rows: tuple[int, ...]
    if heads == 1:
        axes, rows = "ps", (sets * pieces, -1)
    else:  # the pieces take turns, to form one axis with the heads, or XLA would transpose both
        axes, rows = "nsp", (sets, -1, pieces * heads)
    left, right = left.reshape(*rows, inner), right.reshape(*rows, outer)
    left_axes, kept = axes + "a", axes.replace("s", "")  # s is summed over
    if _repays_transposing(matmul, batch * steps, inner, outer) and terms // pieces % 4 == 0:
        left, left_axes = stored(jnp.moveaxis(left, 1, -1)), kept + "as"
    found = _einsum(matmul, f"{left_axes},{axes}b->{kept}ab", left, right, dtype=jnp.float32)
    return found.reshape(sets, pieces, heads, inner, outer)


def _cut_over_steps(matmul: Matmul, sums: Sums, terms: int) -> tuple[int, int]:
    """The terms of a weight gradient with any padding, and into how many pieces to cut them.

    Ideally the pieces just fill the GPU, and a piece's sum takes less memory than its terms.
    Failing that there are more. Padding is the last resort, and is the same for all of a layer's
    products, so that they can share the copy of a cotangent.
    """
    sms = current_target().sms
    wanted = max(1, min(sms, sms * _TILE**2 // sums.size, terms // max(64, 2 * sums.rows)))
    # A transposed factor is fast only if its rows are whole 16 bytes.
    unit = 4 if _repays_transposing(matmul, terms, sums.rows, sums.columns) else 1
    if few := [count for count in sums.cuts(terms, unit) if count <= wanted]:
        # Without Triton, XLA pads both factors until a piece is a multiple of 8 long.
        aligned = [count for count in few if terms // count % 8 == 0 and 3 * count > few[-1]]
        return terms, max(aligned or few)

    def cost(cut: tuple[int, int]) -> float:
        length, count = cut
        padding = sums.padding_cost(terms, matmul.dtype) if length > terms else 0
        untransposed = sums.size * terms / sms if length // count % unit else 0
        return sums.cost(length, count) + padding + untransposed

    lengths = terms, round_up(terms, 2 ** min(10, max(3, terms.bit_length() - 6)))
    cuts = [(length, count) for length in lengths for count in sums.cuts(length, 1)]
    return min(cuts, key=cost, default=(terms, 1))


def _repays_transposing(matmul: Matmul, terms: int, inner: int, outer: int) -> bool:
    """Whether a product is faster from a transposed copy of one factor.

    `wgmma` takes TF32 only with the summed axis last. If neither factor lies that way, cuBLAS
    takes 1.7 times as long. A small or narrow product doesn't make up for the copy.
    """
    is_tf32 = matmul.dtype == jnp.float32 and not matmul.exact
    is_large = terms >= 2048 and inner >= 128 and outer >= 1024 and inner * outer >= 2**19
    return is_tf32 and is_large and current_target().has(Feature.WARPGROUP_MMA)


def stored(array: jax.Array) -> jax.Array:
    """The array in row-major order. Only while it is flat can XLA not choose another."""
    return jax.lax.optimization_barrier(array.ravel()).reshape(array.shape)


def padded(array: jax.Array, axis: int, size: int) -> jax.Array:
    """The array with zeros after it, until the axis has that size."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = 0, size - array.shape[axis]
    return jnp.pad(array, padding)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def _einsum(matmul: Matmul, subscripts: str, *operands: jax.Array, dtype: DTypeLike) -> jax.Array:
    precision = "highest" if matmul.exact else "default"
    return jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type=dtype)
