"""from_keras, against Keras on its JAX backend."""

import jax
import keras
import numpy as np
import pytest
from keras import layers

import jrnn
from jrnn.interop import from_keras
from jrnn.interop._keras import _ACTIVATIONS
from tests.interop.arrays import UNITS, XS, normal, randomized
from tests.promotion import default_promotion
from tests.support import assert_close

ALL = {"return_sequences": True, "return_state": True}
MASK = np.array([[1, 0, 1, 1, 0], [0, 1, 1, 1, 1]], bool)


@pytest.fixture(autouse=True)
def promotion_that_keras_needs():
    with default_promotion():
        yield


def built(layer):
    layer.build(XS.shape)
    for variable, value in zip(
        layer.trainable_weights, randomized(layer.trainable_weights), strict=True
    ):
        variable.assign(value)
    return layer


@keras.saving.register_keras_serializable("tests")  # Bidirectional copies its layer
class Keras2LSTM(layers.LSTM):
    """What it takes to load a file from Keras 2."""

    def __init__(self, *arguments, time_major=False, **options):
        super().__init__(*arguments, **options)

    def get_config(self):
        return super().get_config() | {"time_major": False}


LAYERS = {
    "a subclass": lambda: layers.Bidirectional(Keras2LSTM(UNITS, **ALL)),
    "a subclass of a cell": lambda: layers.RNN(type("Cell", (layers.GRUCell,), {})(UNITS), **ALL),
    "lstm, relu": lambda: layers.LSTM(UNITS, activation="relu", **ALL),
    "lstm, hard gates": lambda: layers.LSTM(UNITS, recurrent_activation="hard_sigmoid", **ALL),
    "gru, others": lambda: layers.GRU(UNITS, "elu", "hard_sigmoid", **ALL),
    "gru, others, reset before": lambda: layers.GRU(
        UNITS, None, "softsign", reset_after=False, **ALL
    ),
    "lstm": lambda: layers.LSTM(UNITS, **ALL),
    "lstm, no bias": lambda: layers.LSTM(UNITS, use_bias=False, **ALL),
    "lstm, recurrent dropout": lambda: layers.LSTM(UNITS, recurrent_dropout=0.25, **ALL),
    "lstm, stateful": lambda: layers.LSTM(UNITS, stateful=True, **ALL),
    "gru": lambda: layers.GRU(UNITS, **ALL),
    "gru, no bias": lambda: layers.GRU(UNITS, use_bias=False, **ALL),
    "gru, reset before": lambda: layers.GRU(UNITS, reset_after=False, **ALL),
    "simple": lambda: layers.SimpleRNN(UNITS, **ALL),
    "simple, linear": lambda: layers.SimpleRNN(UNITS, activation=None, use_bias=False, **ALL),
    "a cell in an RNN": lambda: layers.RNN(layers.GRUCell(UNITS), **ALL),
    "stacked cells": lambda: layers.RNN([layers.LSTMCell(6), layers.GRUCell(UNITS)], **ALL),
    "unlike directions": lambda: layers.Bidirectional(
        layers.LSTM(UNITS, **ALL), backward_layer=layers.GRU(6, go_backwards=True, **ALL)
    ),
} | {
    merge: lambda merge=merge: layers.Bidirectional(layers.LSTM(UNITS, **ALL), merge_mode=merge)
    for merge in ("concat", "sum", "ave", "mul")
}


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_states(name):
    layer = built(LAYERS[name]())
    state, ys = jrnn.run(*from_keras(layer), XS)
    assert_close([ys, *jax.tree.leaves(state)], jax.tree.leaves(layer(XS)))


@pytest.mark.filterwarnings("ignore:.*will therefore destroy the mask")
@pytest.mark.parametrize("name", ["gru", "concat"])
def test_a_mask_with_holes(name):
    layer = built(LAYERS[name]())
    state, ys = jrnn.run(*from_keras(layer), XS, mask=MASK)
    expected, *expected_state = layer(XS, mask=MASK)
    assert_close([ys, *jax.tree.leaves(state)], [expected * MASK[..., None], *expected_state])


@pytest.mark.parametrize("name", _ACTIVATIONS)
def test_every_activation_is_kerass(name):
    cell, _ = from_keras(built(layers.SimpleRNN(UNITS, activation=name)))
    x = 8 * normal(64)
    assert_close(cell.activation(x), keras.activations.get(name)(x))


def test_recurrent_dropout_is_kept():
    cell, _ = from_keras(built(layers.GRU(UNITS, recurrent_dropout=0.25)))
    assert cell == jrnn.GRUCell(UNITS, recurrent_dropout=0.25)


@pytest.mark.parametrize("dtype", ["mixed_float16", "bfloat16"])
def test_half_precision(dtype):
    layer = built(layers.LSTM(UNITS, dtype=dtype, recurrent_initializer="zeros"))
    twin = built(layers.LSTM(UNITS))
    twin.set_weights(layer.get_weights())
    assert_close(jrnn.run(*from_keras(layer), XS)[0].h, twin(XS))


def test_the_advice_for_go_backwards_and_dropout_works():
    layer = built(layers.GRU(UNITS, go_backwards=True, dropout=0.5, return_sequences=True))
    expected = layer(XS)
    layer.go_backwards, layer.cell.dropout = False, 0.0
    _, ys = jrnn.run(*from_keras(layer), XS, reverse=True)
    assert_close(ys[:, ::-1], expected)


class OwnStart(layers.LSTM):
    def get_initial_state(self, batch_size):
        return [state + 1 for state in super().get_initial_state(batch_size)]


class OwnStep(layers.GRUCell):
    def call(self, inputs, states, training=False):
        return super().call(2 * inputs, states, training)


class OwnMerge(layers.Bidirectional):
    def call(self, sequences):
        return -super().call(sequences)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.LSTM(UNITS, activation="softmax"), "is softmax.*state_activation="),
        (lambda: layers.GRU(UNITS, recurrent_activation=abs), "is abs.*gate_activation="),
        (lambda: layers.SimpleRNN(UNITS, activation=lambda x: x), "activation is <lambda>"),
        (lambda: layers.LSTM(UNITS, go_backwards=True), "go_backwards=True"),
        (lambda: layers.LSTM(UNITS, dropout=0.2), "dropout=0.2"),
        (lambda: layers.Bidirectional(layers.GRU(UNITS), merge_mode=None), "merge_mode=None"),
        (lambda: OwnStart(UNITS), "OwnStart overrides 'get_initial_state'.*plain LSTM"),
        (lambda: layers.RNN(OwnStep(UNITS)), "OwnStep overrides 'call'"),
        (lambda: OwnMerge(layers.GRU(UNITS)), "OwnMerge overrides 'call'"),
        (lambda: layers.Dense(UNITS), "Dense"),
    ],
)
def test_refuses(make, message):
    with pytest.raises(ValueError, match=message):
        from_keras(built(make()))


def test_refuses_what_has_no_weights():
    with pytest.raises(ValueError, match="not built"):
        from_keras(layers.LSTM(UNITS))
    with pytest.raises(TypeError, match="Keras 3 layer"):
        from_keras([XS])
