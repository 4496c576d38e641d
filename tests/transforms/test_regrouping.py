"""A kernel's schedule depends on the batch size, which may change between the two passes.

Under `vmap(grad(...))` the forward pass sees all the rows, and the backward pass one at a time.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrnn
from tests.support import assert_close
from tests.transforms.problems import normal_like


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cell", "examples"),
    [(jrnn.GRUCell(20), 300), (jrnn.LSTMCell(200), 40), (jrnn.GRUCell(650), 20)],
    ids=str,
)
def test_per_example_gradients_at_real_sizes(cell, examples):
    params = jax.jit(cell.init, static_argnums=1)(jax.random.key(0), 16)
    xs = normal_like(np.empty((examples, 12, 16)), seed=0)

    def gradients(implementation):
        def loss(params, xs):
            return jnp.sin(jrnn.run(cell, params, xs, implementation=implementation)[1]).sum()

        return jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(params, xs)

    with jax.default_matmul_precision("highest"):
        expected = gradients("scan")
    assert_close(gradients("pallas"), expected)
