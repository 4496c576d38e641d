"""`SLSTMCell` against the paper's equations without their stabiliser, and where those overflow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.special import expit

import jrnn
from tests.recurrence.helpers import all_finite, differentiator, normal, random_params
from tests.support import assert_close, tolerance

CELL = jrnn.SLSTMCell(6, num_heads=2)
XS, LENGTHS = normal(3, 7, 4), np.array([7, 0, 3])
differentiate = differentiator(CELL, implementation="scan")


def unstabilised(params, xs):
    """The outputs, in float64, whose range reaches exp(±700)."""
    params, xs = jax.tree.map(lambda leaf: np.asarray(leaf, float), (params, xs))
    recurrent = np.hstack(
        [block_diag(*gate) for gate in np.split(params["recurrent_kernel"], 4, -1)]
    )
    h = c = n = np.zeros((len(xs), CELL.hidden_size))
    ys = []
    for x in xs.swapaxes(0, 1):
        i, f, g, o = np.split(x @ params["input_kernel"] + params["bias"] + h @ recurrent, 4, -1)
        c, n = expit(f) * c + np.exp(i) * np.tanh(g), expit(f) * n + np.exp(i)
        h = expit(o) * c / n
        ys.append(h)
    return np.stack(ys, axis=1) * (np.arange(xs.shape[1]) < LENGTHS[:, None])[..., None]


@pytest.mark.parametrize(("input_bias", "forget_bias"), [(0, 0), (200, 0), (-200, 0), (0, -200)])
def test_outputs_and_finite_gradients(input_bias, forget_bias):
    params = random_params(CELL, 4)
    params["bias"] += np.repeat([input_bias, forget_bias, 0, 0], CELL.hidden_size)
    (state, ys), gradients = differentiate(params, XS, lengths=LENGTHS)
    assert_close(ys, unstabilised(params, XS), max(tolerance(), 1e-4))  # 200 + x rounds x
    assert all_finite((state, gradients))


def test_a_step_runs_in_bfloat16():
    params = random_params(CELL, 4)
    step = jax.jit(CELL.step, static_argnames="dtype")
    _, y = step(params, CELL.initial_state((3,)), XS[:, 0], dtype=jnp.bfloat16)
    assert_close(y[0], unstabilised(params, XS)[0, 0], tolerance(jnp.bfloat16))


def test_the_heads_must_divide_the_units():
    with pytest.raises(jrnn.ShapeError, match="num_heads must divide hidden_size, 6, but is 4"):
        jrnn.SLSTMCell(6, num_heads=4)
