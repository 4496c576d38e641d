"""The weights' gradients, at sizes where they are cut into pieces or transposed."""

import jax
import numpy as np
import pytest

from pallas_kernels.recurrence.host.large_products import weight_gradient
from pallas_kernels.recurrence.ir.operations import Matmul
from pallas_kernels.target import TARGETS, pin_target


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("sets", [1, 2])
@pytest.mark.parametrize(("inner", "outer"), [(8, 32), (512, 1024)])
def test_a_weight_gradient_sums_the_outer_products_of_each_set_and_head(inner, outer, sets, heads):
    # Small whole numbers, which TF32 holds exactly.
    random, matmul = np.random.default_rng(0), Matmul(np.dtype(np.float32))
    operand, cotangent = (
        random.integers(-3, 4, (sets, 32, 64, heads, size)).astype(np.float32)
        for size in (inner, outer)
    )
    with pin_target(TARGETS["H100"]):
        found = jax.vmap(lambda a, b: weight_gradient(matmul, a, b, heads))(
            operand.reshape(sets, 32, 64, -1), cotangent.reshape(sets, 32, 64, -1)
        )
    for index, head in np.ndindex(sets, heads):
        left, right = operand[index, :, :, head], cotangent[index, :, :, head]
        np.testing.assert_array_equal(found[index, head], np.tensordot(left, right, [(0, 1)] * 2))
