"""`fuse` runs Equinox's and Keras's own loops on the kernels, with the same results."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from keras import layers

import jrnn
from tests.interop.arrays import normal, randomized
from tests.loops.helpers import assert_same
from tests.promotion import default_promotion
from tests.support import assert_close

B, T, D, H = 4, 9, 3, 4  # B = H, which could hide a mistake of axes
XS, KEY = jnp.asarray(normal(B, T, D)), jax.random.key(0)
# A whole row, one padded at the end, one with holes and left padding, and an empty one.
MASK = np.array([[1] * T, [1] * 5 + [0] * 4, [0, 0, 1, 1, 0, 1, 0, 1, 1], [0] * T], bool)

# Keras says this of a Bidirectional with a mask, with or without `fuse`.
pytestmark = pytest.mark.filterwarnings("ignore:.*will therefore destroy the mask")


@pytest.fixture(autouse=True)
def kernels_and_users_promotion(kernels):
    with default_promotion():
        yield


def check(function, *arguments):
    """Every scan takes the kernels, in both passes, and the values and gradients are the same."""
    fused = jrnn.fuse(function)
    assert {each.implementation for each in jrnn.explain(fused, *arguments)} == {"pallas"}
    gradient = jax.grad(lambda *each: sum(map(jnp.sum, jax.tree.leaves(fused(*each)))))
    program = str(jax.make_jaxpr(gradient)(*arguments))
    assert "jrnn_kernel_forward" in program
    assert "jrnn_kernel_backward" in program
    assert_same(fused, function, *arguments)


# Equinox


def read_row(cell, xs, mask):
    """The loop over one sequence, as Equinox's users write it."""

    def step(state, inputs):
        x, is_real = inputs
        state = jax.tree.map(lambda new, old: jnp.where(is_real, new, old), cell(x, state), state)
        return state, state

    zeros = jnp.zeros(H)
    start = (zeros, zeros) if isinstance(cell, eqx.nn.LSTMCell) else zeros
    return jax.lax.scan(step, start, (xs, mask))


def read_rows(cell, xs):
    return jax.vmap(read_row, (None, 0, 0))(cell, xs, MASK)


@pytest.mark.parametrize("kind", [eqx.nn.LSTMCell, eqx.nn.GRUCell])
def test_an_equinox_cell_under_vmap(kind):
    check(read_rows, kind(D, H, key=KEY), XS)


def test_an_ensemble_of_equinox_cells():
    cells = eqx.filter_vmap(lambda key: eqx.nn.GRUCell(D, H, key=key))(jax.random.split(KEY))
    check(eqx.filter_vmap(read_rows, in_axes=(0, None)), cells, XS)


def test_an_equinox_model_with_a_function_among_its_leaves_and_vmap_outside_fuse():
    class Classifier(eqx.Module):
        cell: eqx.nn.GRUCell
        head: eqx.nn.MLP

        def __call__(self, xs, mask):
            return self.head(read_row(self.cell, xs, mask)[0])

    def training(wrap):
        return eqx.filter_value_and_grad(lambda model: jax.vmap(wrap(model))(XS, MASK).var())

    model = Classifier(eqx.nn.GRUCell(D, H, key=KEY), eqx.nn.MLP(H, 2, H, 1, jnp.tanh, key=KEY))
    fused, plain = training(jrnn.fuse), training(lambda model: model)
    assert "jrnn_kernel_backward" in str(eqx.filter_make_jaxpr(fused)(model)[0])
    assert_close(eqx.filter_jit(fused)(model), eqx.filter_jit(plain)(model))


# Keras

ALL = {"return_sequences": True, "return_state": True}
LSTM = functools.partial(layers.LSTM, use_cudnn=False)  # on a GPU, cuDNN would replace its scan
LAYERS = {
    "lstm": lambda: LSTM(H, **ALL),
    "lstm, last output, backwards": lambda: LSTM(H, go_backwards=True),
    "gru": lambda: layers.GRU(H, **ALL),
    "gru, reset before": lambda: layers.GRU(H, reset_after=False, **ALL),
    "simple": lambda: layers.SimpleRNN(H, **ALL),
    "bidirectional lstm": lambda: layers.Bidirectional(LSTM(H, **ALL)),
    "bidirectional gru": lambda: layers.Bidirectional(layers.GRU(H, **ALL), merge_mode="sum"),
}


def check_keras(layer, xs, **options):
    others = [variable.value for variable in layer.non_trainable_variables]

    def apply(weights, xs):
        return layer.stateless_call(weights, others, xs, **options)[0]

    check(apply, randomized([variable.value for variable in layer.trainable_variables]), xs)


@pytest.mark.parametrize("mask", [MASK, None], ids=["mask", "no mask"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_keras_layer(name, mask):
    layer = LAYERS[name]()
    layer.build(XS.shape)
    check_keras(layer, XS, mask=mask)


def test_a_keras_model_that_makes_its_own_mask():
    model = keras.Sequential(
        [
            keras.Input((T, D)),
            layers.Masking(),
            layers.Bidirectional(LSTM(H, return_sequences=True)),
            layers.GRU(H),
            layers.Dense(2),
        ]
    )
    check_keras(model, XS * MASK[..., None])
