"""Between a loop's matrices and the kernels', whose rows and columns lie as their slices do."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.recurrence.host.columns import entries_of, from_columns, take
from pallas_kernels.recurrence.ir.operations import Product
from pallas_kernels.recurrence.planning.kernel import Kernel


def arrange_matrix(matrix: jax.Array, blocks: int, product: Product, kernel: Kernel) -> jax.Array:
    """A product's weights for each head, `[heads, rows, columns]`.

    `blocks` is how many the matmul has. A matrix with fewer is repeated.
    """
    layout = product.layout
    assert layout
    matrix = matrix.reshape(-1, *matrix.shape[-2:])
    if layout.block is None:
        matrix = jnp.tile(matrix, (blocks // len(matrix), 1, 1))
    else:
        matrix = matrix[layout.block % len(matrix)][None]
    inner = entries_of(layout.inner, product.inner, kernel)[0]
    outer = entries_of(layout.outer, product.outer, kernel)[0]
    rows, columns = (outer, inner) if product.transposed else (inner, outer)
    return take(take(matrix, rows, axis=1), columns).astype(product.dtype)


def matrix_gradient(
    sums: jax.Array, rows: np.ndarray, columns: np.ndarray, blocks: int, shape: tuple[int, ...]
) -> jax.Array:
    """The gradient of a matrix, from the outer products of its operand and its result's cotangent.

    Args:
        sums: Those, for each head.
        rows, columns: Which entries of the two they are of, in the first head.
        blocks: How many the matmul has.
        shape: The matrix's.
    """
    (inner, outer), per_head = shape[-2:], blocks // len(sums)
    sums = from_columns(sums, columns, [per_head * outer])
    sums = from_columns(sums.mT, rows, [per_head * inner]).mT
    diagonal = [
        sums[:, block * inner : (block + 1) * inner, block * outer : (block + 1) * outer]
        for block in range(per_head)
    ]
    return jnp.concatenate(diagonal).reshape(-1, *shape).sum(axis=0)
