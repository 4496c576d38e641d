"""The products of scan's hoisted loop, whose derivatives are written for speed and for range."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jrnn import _checks
from pallas_kernels.recurrence.frontend.trace import multiply, product_type
from pallas_kernels.recurrence.ir.operations import Matmul

_MOST_ROWS_BY_COLUMNS = 16


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def project(matmul: Matmul, on_cpu: bool, xs: jax.Array, matrix: jax.Array) -> jax.Array:
    """`xs [T, ..., K]` times a matrix."""
    return multiply(xs, matrix, matmul)


def _project_jvp(matmul: Matmul, on_cpu: bool, primals: Any, tangents: Any) -> Any:
    (xs, matrix), (d_xs, d_matrix), terms = primals, tangents, []
    if not isinstance(d_xs, SymbolicZero):
        terms.append(multiply(d_xs, matrix, matmul))
    if not isinstance(d_matrix, SymbolicZero):
        terms.append(weight_tangent(matmul, on_cpu, xs, d_matrix))
    return project(matmul, on_cpu, xs, matrix), functools.reduce(operator.add, terms)


project.defjvp(_project_jvp, symbolic_zeros=True)


def weight_tangent(matmul: Matmul, on_cpu: bool, xs: jax.Array, d_matrix: jax.Array) -> jax.Array:
    """`xs [T, ..., K]` times a matrix's tangent, which is never rounded to the matmul's type."""
    xs = xs.astype(matmul.dtype).astype(d_matrix.dtype)
    if not on_cpu or xs.ndim != 3:
        return jnp.dot(xs, d_matrix, precision=matmul.precision)
    # XLA's CPU code for the gradient is twice as fast if xs is a matrix. The batch comes first in
    # the merged axis, so that it can stay split over devices.
    steps, batch, width = xs.shape
    flat = xs.swapaxes(0, 1).reshape(batch * steps, width)
    product = jnp.dot(flat, d_matrix, precision=matmul.precision)
    return product.reshape(batch, steps, d_matrix.shape[1]).swapaxes(0, 1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def known_total(
    matmul: Matmul, on_cpu: bool, total: jax.Array, x: jax.Array, matrix: jax.Array
) -> jax.Array:
    """A `total` that was computed from `x @ matrix`, and so takes that product's tangent by x."""
    return total


@known_total.defjvp
def _known_total_jvp(matmul: Matmul, on_cpu: bool, primals: Any, tangents: Any) -> Any:
    (total, _, matrix), (d_total, d_x, _) = primals, tangents
    few_rows = (
        d_x.ndim == 2 and not _checks.is_symbolic(d_x.shape) and len(d_x) <= _MOST_ROWS_BY_COLUMNS
    )
    product = _multiply_by_columns if on_cpu and few_rows else multiply
    return total, d_total + product(d_x, matrix, matmul)


def _multiply_by_columns(x: jax.Array, matrix: jax.Array, matmul: Matmul) -> jax.Array:
    """`multiply` as `(matrixᵀ·xᵀ)ᵀ`, whose gradient is faster on a CPU when x has few rows."""
    columns = jax.lax.optimization_barrier(x.astype(matmul.dtype).T)  # or XLA would undo that
    product = jnp.tensordot(
        matrix.astype(matmul.dtype),
        columns,
        (0, 0),
        precision=matmul.precision,
        preferred_element_type=product_type(matmul.dtype),
    )
    return jax.lax.optimization_barrier(product).T
