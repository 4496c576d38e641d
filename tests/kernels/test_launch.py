"""Arrays that a kernel updates in place survive whatever XLA does around the launch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.simt import WARPGROUP, Grid, launch

ROWS = np.arange(4 * WARPGROUP, dtype=np.int32).reshape(4, WARPGROUP)


def add_in_place(total, term):
    def body(gpu, term, _, total):
        [a], [b] = (gpu.load(each.at(0, gpu.thread)) for each in (total, term))
        gpu.store(total.at(0, gpu.thread), [a + b])

    unused = jax.ShapeDtypeStruct((1,), jnp.int32)
    return launch(body, Grid("add", 1, WARPGROUP, 0), inputs=term, outputs=unused, updated=total)[1]


def test_operands_that_are_slices(kernels):
    total = jax.jit(lambda rows: add_in_place(rows[1], rows[2]))(ROWS)
    np.testing.assert_array_equal(total, ROWS[1] + ROWS[2])


def test_operands_and_results_that_a_scan_slices_and_stacks(kernels):
    totals = jax.jit(lambda rows: lax.map(lambda row: add_in_place(2 * row, row), rows))(ROWS)
    np.testing.assert_array_equal(totals, 3 * ROWS)
