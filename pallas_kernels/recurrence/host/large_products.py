"""The products that don't depend on the order of time: XLA takes each for all steps at once."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.recurrence.host.weight_sets import over_weight_sets
from pallas_kernels.recurrence.ir.operations import Matmul
from pallas_kernels.recurrence.planning.problem import round_up
from pallas_kernels.recurrence.planning.xla_products import XLA_TILE, Sums, padded, stored
from pallas_kernels.target import Feature, current_target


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
    wanted = max(1, min(sms, sms * XLA_TILE**2 // sums.size, terms // max(64, 2 * sums.rows)))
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


def _einsum(matmul: Matmul, subscripts: str, *operands: jax.Array, dtype: DTypeLike) -> jax.Array:
    precision = "highest" if matmul.exact else "default"
    return jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type=dtype)
