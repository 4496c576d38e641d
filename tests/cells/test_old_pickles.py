"""What version 0.1.0 pickled still loads. That version wrote the file: never write it again."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import jrnn
from tests.recurrence import reference
from tests.recurrence.helpers import normal, random_params
from tests.support import assert_close


@pytest.fixture
def stored():
    return pickle.loads(Path(__file__).with_name("release_0.1.0.pickle").read_bytes())


def test_old_layers_equal_new_ones(stored):
    both = jrnn.Bidirectional(
        jrnn.LSTMCell(4, forget_bias=1.0), backward=jrnn.GRUCell(4, reset_after=False)
    )
    others = jrnn.ElmanCell(4, activation=jax.nn.relu), jrnn.LMUCell(4, order=2, theta=3.0)
    new = jrnn.Stack([both, *others], dropout=0.25)
    assert stored["layer"] == new
    assert hash(stored["layer"]) == hash(new)
    assert repr(stored["layer"]) == repr(new)


def test_old_cells_run(stored):
    layer = stored["layer"].layers[0]
    params, xs = random_params(layer, 3), normal(2, 5, 3)
    result = jrnn.run(layer, params, xs, implementation="scan")
    assert_close(result, reference.run(layer, params, xs))


def test_an_old_onnx_import_keeps_its_activation(stored):
    """A reversed RNN node, with LeakyRelu of slope 0.5 and a clip of 3."""
    activation = stored["from_onnx"].cell.activation
    assert activation(np.float32([-8, -1, 8])).tolist() == [-1.5, -0.5, 3]


def test_an_old_state_loads(stored):
    assert stored["state"] == jrnn.LSTMState(h=1.0, c=2.0)
