"""The context of a row with no real step reaches no derivative, whatever that is taken by."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jrnn
from tests.recurrence.helpers import bits, normal
from tests.support import assert_close

B, T, S, H = 3, 4, 2, 3
MASK = bits("1110", "0000", "0111")
SOURCE_MASK = bits("11", "00", "10")
FILLED = np.array([0, 2])
ARRAYS = {
    "kernel": normal(H, H),
    "xs": normal(B, T, H, seed=1),
    "state": normal(B, H, seed=2),
    "source": normal(B, S, H, seed=3),
    "gain": np.float32(0.5),
}
WITH_NAN = ARRAYS | {
    "xs": np.where(MASK[..., None], ARRAYS["xs"], np.nan),
    "source": np.where(MASK.any(1)[:, None, None], ARRAYS["source"], np.nan),
}


@dataclasses.dataclass(frozen=True)
class Attending(jrnn.Cell):
    """`gain` is a function, which may close over an array that is being differentiated."""

    gain: object

    output_size = H

    def init(self, key, input_size):
        return jnp.eye(H)

    def initial_state(self, batch_shape):
        return jnp.zeros((*batch_shape, H))

    def step(self, kernel, h, x, *, context):
        source, source_mask = context
        scores = jnp.where(source_mask, jnp.exp(jnp.einsum("bh,bsh->bs", h, source)), 0)
        read = jnp.einsum("bs,bsh->bh", scores / scores.sum(-1, keepdims=True), source)
        h = jnp.tanh(x + self.gain() * read @ kernel)
        return h, h


def loss(arrays, rows=np.s_[:], **options):
    xs, state, source = (arrays[name][rows] for name in ("xs", "state", "source"))
    options |= {
        "mask": MASK[rows],
        "context": (source, SOURCE_MASK[rows]),
        "implementation": "scan",
    }
    _, ys = jrnn.run(Attending(lambda: arrays["gain"]), arrays["kernel"], xs, state, **options)
    return jnp.sin(ys).sum()


def grad_of_checkified(function):
    return jax.grad(lambda value: checkify.checkify(function, checkify.float_checks)(value)[1])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "derivative", "options"),
    [
        ("gain", jax.grad, {}),
        slow("kernel", jax.grad, {"checkpoint_every": 3}),
        slow("kernel", jax.hessian, {}),
        slow("kernel", grad_of_checkified, {}),
        slow("xs", jax.jacfwd, {}),
        slow("state", jax.grad, {}),
        slow("source", jax.grad, {}),
    ],
)
def test_a_derivative_by_one_array_alone(name, derivative, options):
    # The inner jit is traced before anything tells it that it will be differentiated.
    padded = jax.jit(lambda value: loss(WITH_NAN | {name: value}, **options))
    expected = jax.jit(derivative(lambda value: loss(ARRAYS | {name: value}, FILLED)))(ARRAYS[name])
    assert_close(jax.jit(derivative(padded))(WITH_NAN[name]), expected)


@pytest.mark.slow
def test_the_value_alone_ignores_nan_in_an_empty_row():
    assert_close(jax.jit(loss)(WITH_NAN), jax.jit(lambda arrays: loss(arrays, FILLED))(ARRAYS))


@pytest.mark.slow
def test_an_empty_source_in_an_empty_row_sets_off_no_alarm():
    error, value = jax.jit(checkify.checkify(loss, checkify.float_checks))(ARRAYS)
    error.throw()
    assert np.isfinite(value)
